"""The records that Label Studio, Prodigy and Argilla export, and those of the LeWiDi tasks."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from marginal_abuse.data.readers.collector import Answers, check_parallel
from marginal_abuse.data.readers.layout import (
    DROPPED,
    ITEM,
    NOTHING_CHOSEN,
    RATER,
    Layout,
)
from marginal_abuse.data.readers.records import (
    AND,
    Record,
    Row,
    cell,
    flatten,
    is_objects,
)

_CONVABUSE = (["-1", "-2", "-3"], ["0", "1"])
_LEWIDI_OWN = (
    "annotation task",
    "annotators",
    "annotations",
    "hard_label",
    "soft_label",
    "number of annotations",
)
_PRODIGY_OWN = (
    *("answer", "accept", "label", "options", "spans", "tokens", "versions", "sessions"),
    *("config", "flagged", "score", "priority", "image", "audio", "video"),
)
_ARGILLA_OWN = re.compile(
    r"\.responses|[.-]suggestion|^((_server_|external_)?id|status|(inserted|updated)_at"
    r"|responses|metadata)$"
)


def label_studio(tasks: list[Record]) -> Layout:
    collected = Answers()
    for task in tasks:
        answers = []
        for annotation in task.get("annotations") or task.get("completions") or []:
            rater = annotation.get("completed_by")
            if isinstance(rater, dict):
                rater = rater.get("id", rater.get("email"))
            answer = {RATER: cell(rater)}
            if annotation.get("was_cancelled") or annotation.get("skipped"):
                answer[DROPPED] = "cancelled"
            elif annotation.get("last_action") == "rejected":
                answer[DROPPED] = "rejected"
            for result in annotation.get("result") or []:
                value, name = result.get("value") or {}, result.get("from_name")
                if "start" in value or not name:
                    continue  # a span, or a choice about one
                for kind in ("choices", "rating", "number", "taxonomy"):
                    if kind in value:
                        answer[name] = cell(value[kind])
            answers.append(answer)
        fields = flatten(task.get("data") or {}) | flatten(task.get("meta") or {}, "meta.")
        collected.add(fields | {ITEM: cell(task.get("id"))}, answers)
    return collected.layout()


def prodigy(tasks: list[Record]) -> Layout:
    collected = Answers()
    choosing = any("options" in task or "accept" in task for task in tasks)
    several = any(
        len(task.get("accept") or []) > 1
        or (task.get("config") or {}).get("choice_style") == "multiple"
        for task in tasks
    )
    for task in tasks:
        verdict = task.get("answer")
        answer = {RATER: cell(task.get("_annotator_id") or task.get("_session_id"))}
        # Where a rater marks spans, accepting only saves the marks.
        view = str(task.get("_view_id"))
        marking = view.endswith("_manual") or (view in ("blocks", "review") and "tokens" in task)
        if verdict != "accept" and (choosing or marking or verdict != "reject"):
            answer[DROPPED] = "skipped"
        elif choosing:
            answer["accept"] = cell(task.get("accept")) or (NOTHING_CHOSEN if several else None)
        elif marking:
            answer["any span"] = "accept" if task.get("spans") else "reject"
        else:
            answer[cell(task.get("label")) or "answer"] = verdict
        fields = {name: task[name] for name in task if name[:1] != "_" and name not in _PRODIGY_OWN}
        collected.add(flatten(fields) | {ITEM: cell(task.get("_input_hash"))}, [answer])
    return collected.layout(None if choosing else (["accept"], ["reject"]))


def argilla(records: list[Record]) -> Layout:
    collected = Answers()
    for number, record in enumerate(records, 1):
        answers: dict[tuple[str | None, str, int], Row] = {}
        for question, rater, value, status in _argilla_responses(record):
            key = (cell(rater), status or "submitted", 0)
            while question in answers.get(key, ()):
                key = (*key[:2], key[2] + 1)
            reason = None if key[1] == "submitted" else key[1]
            answers.setdefault(key, {RATER: key[0], DROPPED: reason})[question] = cell(value)
        fields = record.get("fields") or {
            name: value
            for name, value in record.items()
            if not _ARGILLA_OWN.search(name) and not _is_argilla_question(value)
        }
        if isinstance(metadata := record.get("metadata"), dict):
            fields = {**fields, "metadata": metadata}
        ids = (cell(record.get(name)) for name in ("id", "external_id", "_server_id"))
        item = next(filter(None, ids), str(number))  # Argilla 1 needs no id, and repeats no record
        collected.add(flatten(fields) | {ITEM: item}, list(answers.values()))
    return collected.layout()


def _argilla_responses(record: Record) -> Iterator[tuple[str, Any, Any, str | None]]:
    """Question, rater, value and status, from the nested, flattened or server form."""
    responses = record.get("responses") or {  # Argilla 1 has a column for each question
        name: given if isinstance(given, list) else _by_row(given)
        for name, given in record.items()
        if _is_argilla_question(given)
    }
    if isinstance(responses, dict):
        for question, given in responses.items():
            for response in given or []:
                yield (
                    question,
                    response.get("user_id"),
                    response.get("value"),
                    response.get("status"),
                )
    else:
        for response in responses:
            for question, given in (response.get("values") or {}).items():
                yield question, response.get("user_id"), given.get("value"), response.get("status")
    for name, values in record.items():
        if name.endswith(".responses") and values:
            raters = record.get(f"{name}.users") or []
            statuses = record.get(f"{name}.status") or [None] * len(values)
            check_parallel(record.get("id"), raters, values, statuses)
            for response in zip(raters, values, statuses, strict=True):
                yield name.removesuffix(".responses"), *response


def _is_argilla_question(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and first.keys() == {"user_id", "value", "status"}


def _by_row(lists: dict[str, list[Any]]) -> list[Record]:
    check_parallel("of Argilla", *lists.values())
    return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]


def lewidi(records: list[Record]) -> Layout:
    collected, dialogue = Answers(), False
    for record in records:
        raters, labels = _parts(record.get("annotators")), record.get("annotations")
        if isinstance(labels, dict):
            raters, labels = list(labels), list(labels.values())
        questions = {"annotations": _parts(labels)}
        check_parallel(record.get("id"), raters, questions["annotations"])
        fields = {name: value for name, value in record.items() if name not in _LEWIDI_OWN}
        for name, value in (fields.pop("other_info", None) or {}).items():
            if isinstance(value, dict):  # further questions, parallel to the raters
                others = {question: _parts(given) for question, given in value.items()}
                questions |= {q: given for q, given in others.items() if len(given) == len(raters)}
            elif not name.startswith(("annotators", "group")):  # these describe the raters
                fields[name] = value
        if (turn := _user_turn(fields.get("text"))) is not None:
            fields["text"], dialogue = turn, True
        answers: list[Row] = [
            {RATER: rater, **{question: given[seat] for question, given in questions.items()}}
            for seat, rater in enumerate(raters)
        ]
        collected.add(flatten(fields), answers)
    item = [name for name in ("id",) if name in collected.fields]
    return collected.layout(_CONVABUSE if dialogue else None, item=item, label=["annotations"])


def _user_turn(text: Any) -> Any:
    """ConvAbuse's text is a dialogue as JSON, whose `user` field is the rated turn."""
    if isinstance(text, str) and text.startswith("{"):
        with suppress(ValueError, RecursionError):
            text = json.loads(text)
    return text.get("user") if isinstance(text, dict) else None


def _parts(value: Any) -> list[str]:
    text = cell(value)
    return text.split(AND if isinstance(value, list) else ",") if text else []


def _is_label_studio(record: Record) -> bool:
    given: Any = record.get("annotations", record.get("completions"))
    return isinstance(record.get("data"), dict) and (
        given == [] or (is_objects(given) and "result" in given[0])
    )


def _is_argilla(record: Record) -> bool:
    nested = isinstance(record.get("fields"), dict) and "responses" in record
    flat = any(name.endswith(".responses.users") for name in map(str, record))
    return (
        nested
        or flat
        or ("external_id" in record and any(map(_is_argilla_question, record.values())))
    )


RECORD_LAYOUTS: dict[str, tuple[Callable[[Record], bool], Callable[[list[Record]], Layout]]] = {
    "label_studio": (_is_label_studio, label_studio),
    "prodigy": (lambda record: "_input_hash" in record and "answer" in record, prodigy),
    "argilla": (_is_argilla, argilla),
    "lewidi": (
        lambda record: isinstance(record.get("annotators"), str) and "annotations" in record,
        lewidi,
    ),
}
