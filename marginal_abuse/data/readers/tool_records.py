"""The records that Label Studio, Prodigy and Argilla export, and those of the LeWiDi tasks."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from marginal_abuse.data.readers.layout import DROPPED, ITEM, NOT_RATED, RATER, Layout
from marginal_abuse.data.readers.records import (
    AND,
    Record,
    Row,
    cell,
    flatten,
    is_objects,
    to_table,
)
from marginal_abuse.data.readers.tool_tables import answered, likely_text
from marginal_abuse.errors import UserError

_CONVABUSE = (["-1", "-2", "-3"], ["0", "1"])
_LEWIDI_OWN = (
    "annotation task",
    "annotators",
    "annotations",
    "hard_label",
    "soft_label",
    "number of annotations",
)


class Answers:
    """Collects a row for each answer, with its item's fields."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.fields: dict[str, None] = {}
        self.questions: dict[str, None] = {}

    def add(self, fields: Row, answers: list[Row]) -> None:
        self.fields |= dict.fromkeys(fields)
        for answer in answers or [{DROPPED: NOT_RATED}]:
            self.questions |= dict.fromkeys(answer)
            # A question may have the name of a field, as `label` often does.
            self.rows.append(fields | {_asked(name): value for name, value in answer.items()})

    def layout(
        self, classes: tuple[list[str], list[str]] | None = None, **roles: list[str]
    ) -> Layout:
        table = to_table(self.rows)
        questions = [_asked(name) for name in self.questions if name[:1] != " "]
        own = [name for name in self.fields if name[:1] != " "]
        known = {
            "item": [ITEM],
            "rater": [RATER],
            "label": answered(table, questions),
            "text": likely_text(own),
        }
        known |= {"label": [_asked(name) for name in roles.pop("label", [])] or known["label"]}
        return Layout(table, known | roles, questions, classes)


def _asked(name: str) -> str:
    return name if name[:1] == " " else f"answer.{name}"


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
        if verdict != "accept" and (choosing or verdict != "reject"):
            answer[DROPPED] = "skipped"
        elif choosing:  # where any number may be ticked, ticking nothing is an answer
            answer["accept"] = cell(task.get("accept")) or ("(none)" if several else None)
        else:
            answer[cell(task.get("label")) or "answer"] = verdict
        fields = {ITEM: cell(task.get("_input_hash")), "text": cell(task.get("text"))}
        collected.add(flatten(task.get("meta") or {}, "meta.") | fields, [answer])
    return collected.layout(None if choosing else (["accept"], ["reject"]))


def argilla(records: list[Record]) -> Layout:
    collected = Answers()
    for record in records:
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
            if not any(part in name for part in (".responses", ".suggestion", "_server_id"))
            and name not in ("id", "status", "inserted_at", "updated_at", "responses")
        }
        fields = flatten(fields) | flatten(record.get("metadata") or {}, "metadata.")
        collected.add(fields | {ITEM: cell(record.get("id"))}, list(answers.values()))
    return collected.layout()


def _argilla_responses(record: Record) -> Iterator[tuple[str, Any, Any, str | None]]:
    """Question, rater, value and status, from the nested, flattened or server form."""
    responses = record.get("responses") or {}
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


def check_parallel(item: Any, raters: list[Any], *answers: list[Any]) -> None:
    for given in answers:
        if len(given) != len(raters):
            raise UserError(f"Item {item!r} has {len(raters)} raters but {len(given)} labels.")


def _is_label_studio(record: Record) -> bool:
    given: Any = record.get("annotations", record.get("completions"))
    return isinstance(record.get("data"), dict) and (
        given == [] or (is_objects(given) and "result" in given[0])
    )


def _is_argilla(record: Record) -> bool:
    nested = isinstance(record.get("fields"), dict) and "responses" in record
    return nested or any(name.endswith(".responses.users") for name in map(str, record))


RECORD_LAYOUTS: dict[str, tuple[Callable[[Record], bool], Callable[[list[Record]], Layout]]] = {
    "label_studio": (_is_label_studio, label_studio),
    "prodigy": (lambda record: "_input_hash" in record and "answer" in record, prodigy),
    "argilla": (_is_argilla, argilla),
    "lewidi": (
        lambda record: isinstance(record.get("annotators"), str) and "annotations" in record,
        lewidi,
    ),
}
