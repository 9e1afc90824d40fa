"""The records that Label Studio, Prodigy and Argilla export, and those of the LeWiDi tasks.

Each reader takes one record, and returns the item's fields and a row for each answer.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from marginal_abuse.data.columns import DROPPED, ITEM, RATER
from marginal_abuse.data.labels import NOTHING_TICKED
from marginal_abuse.data.layouts.nested import by_vote
from marginal_abuse.data.layouts.tool_tables import is_rejected
from marginal_abuse.data.tables.cells import AND, Record, Row, cell, flatten, is_objects
from marginal_abuse.data.tables.records import json_values

DIALOGUE, STATUS = " dialogue", " status"
_LEWIDI_OWN = "annotation task|annotators|(number of )?annotations|(hard|soft)_label|other_info"
_PRODIGY_OWN = re.compile(
    "_.*|answer|accept|label|options|spans|tokens|versions|sessions|view_id|config|flagged|score"
    "|priority|image|audio|video"
)
_ARGILLA_OWN = re.compile(
    r"\.responses|[.-]suggestion|^((_server_|external_)?id|status|(inserted|updated)_at"
    r"|responses|metadata)$"
)


def is_label_studio(record: Record) -> bool:
    given: Any = record.get("annotations", record.get("completions"))
    is_task = given == [] or (is_objects(given) and "result" in given[0])
    is_annotation = "task" in record and isinstance(record.get("result"), list)
    return is_annotation or (is_task and isinstance(record.get("data"), dict))


def label_studio(record: Record) -> tuple[Row, list[Row]]:
    task, annotations = record, record.get("annotations") or record.get("completions") or []
    if "result" in record and "task" in record:  # a target storage has a file for each annotation
        task, annotations = record["task"], [record]
        task = task if isinstance(task, dict) else {"id": task}
    answers = []
    for annotation in annotations:
        rater = annotation.get("completed_by")
        rater = rater.get("id", rater.get("email")) if isinstance(rater, dict) else rater
        answer = {RATER: cell(rater)}
        action = annotation.get("last_action")
        if annotation.get("was_cancelled") or annotation.get("skipped"):
            answer[DROPPED] = "cancelled"
        elif action == "rejected" or (not action and is_rejected(annotation.get("history"))):
            answer[DROPPED] = "rejected"
        for result in annotation.get("result") or []:
            value, name = result.get("value") or {}, result.get("from_name")
            for kind in value.keys() & {"choices", "rating", "number", "taxonomy"}:
                if name and "start" not in value:  # else it is a choice about a span
                    answer[name] = cell({kind: value[kind]})
        answers.append(answer)
    fields = flatten(task.get("data") or {}) | flatten(task.get("meta") or {}, "meta.")
    return fields | {ITEM: cell(task.get("id"))}, answers


def is_prodigy(record: Record) -> bool:
    return "_input_hash" in record and "answer" in record


def prodigy(task: Record) -> tuple[Row, list[Row]]:
    fields = {name: value for name, value in task.items() if not _PRODIGY_OWN.fullmatch(name)}
    return flatten(fields) | {ITEM: cell(task.get("_input_hash"))}, list(_prodigy_answers(task))


def _prodigy_answers(task: Record) -> Iterator[Row]:
    if versions := task.get("versions"):  # a review, whose own answer is no rater's vote
        for version in versions:
            for answer in _prodigy_answers(version):
                sessions = None if version.get("versions") else version.get("sessions")
                yield from (answer | {RATER: cell(name)} for name in sessions or [answer[RATER]])
        return
    verdict, view = task.get("answer"), str(task.get("_view_id"))
    answer = {RATER: cell(task.get("_annotator_id") or task.get("_session_id"))}
    choosing = "options" in task or "accept" in task
    # Where a rater marks spans, accepting only saves the marks.
    marking = view.endswith("_manual") or (view in ("blocks", "review") and "tokens" in task)
    if verdict != "accept" and (choosing or marking or verdict != "reject"):
        answer[DROPPED] = "skipped"
    elif choosing:
        boxes = (task.get("config") or {}).get("choice_style") == "multiple"
        answer["accept"] = cell(task.get("accept")) or (NOTHING_TICKED if boxes else None)
    elif marking:
        answer["any span"] = "accept" if task.get("spans") else "reject"
    else:
        answer[cell(task.get("label")) or "answer"] = verdict
    yield answer


def is_argilla(record: Record) -> bool:
    return (
        (isinstance(record.get("fields"), dict) and "responses" in record)
        or any(str(name).endswith(".responses.users") for name in record)
        or ("external_id" in record and any(_is_question(name, record) for name in record))
    )


def argilla(record: Record) -> tuple[Row, list[Row]]:
    answers: dict[tuple[str | None, str | None, int], Row] = {}
    for question, response in _argilla_responses(record):
        rater, status, again = cell(response.get("user_id")), response.get("status"), 0
        while question in answers.get((rater, status, again), ()):
            again += 1
        row = {RATER: rater, STATUS: status, DROPPED: None if status == "submitted" else status}
        answers.setdefault((rater, status, again), row)[question] = cell(response.get("value"))
    fields = record.get("fields") or {
        name: value
        for name, value in record.items()
        if not _ARGILLA_OWN.search(name) and not _is_question(name, record)
    }
    if isinstance(metadata := record.get("metadata"), str):  # Argilla 1 writes it as JSON
        metadata = next(json_values(metadata), None) if metadata.startswith("{") else None
    ids = (cell(record.get(name)) for name in ("id", "external_id", "_server_id"))
    fields = flatten(fields) | flatten(metadata or {}, "metadata.")
    return fields | {ITEM: next(filter(None, ids), None)}, list(answers.values())


def _argilla_responses(record: Record) -> Iterator[tuple[str, Record]]:
    """Each question with a `user_id`, `value` and `status`, from any of Argilla's forms."""
    responses = record.get("responses") or {  # Argilla 1 has a column for each question
        name: given for name, given in record.items() if _is_question(name, record)
    }
    if isinstance(responses, list):  # as the server has them
        for response in responses:
            for question, given in (response.get("values") or {}).items():
                yield question, response | given
        return
    for name, values in record.items():
        if name.endswith(".responses") and values:  # flattened
            responses[name.removesuffix(".responses")] = {
                "user_id": record.get(f"{name}.users") or [],
                "value": values,
                "status": record.get(f"{name}.status") or [None] * len(values),
            }
    for question, given in responses.items():
        votes = by_vote(given, record.get("id")) if isinstance(given, dict) else given or []
        yield from ((question, response) for response in votes)


def _is_question(name: str, record: Record) -> bool:
    first = record[name][0] if is_objects(record[name]) else record[name]
    is_answered = isinstance(first, dict) and first.keys() == {"user_id", "value", "status"}
    return is_answered or (not first and f"{name}-suggestion" in record)


def is_lewidi(record: Record) -> bool:
    return isinstance(record.get("annotators"), str) and "annotations" in record


def lewidi(record: Record) -> tuple[Row, list[Row]]:
    raters, labels = _parts(record.get("annotators")), record.get("annotations")
    if isinstance(labels, dict):  # here a comma is between one rater's several choices
        raters, labels = list(labels), [AND.join(_parts(given)) for given in labels.values()]
    lists = {RATER: raters, "annotations": labels if isinstance(labels, list) else _parts(labels)}
    fields = {name: value for name, value in record.items() if not re.fullmatch(_LEWIDI_OWN, name)}
    for name, value in (record.get("other_info") or {}).items():
        if isinstance(value, dict):  # further questions, parallel to the raters
            others = {question: _parts(given) for question, given in value.items()}
            lists |= {q: given for q, given in others.items() if len(given) == len(raters)}
        elif not name.startswith(("annotators", "group")):  # these describe the raters
            fields[name] = value
    text = fields.get("text")
    if isinstance(text, str) and text.startswith("{"):
        with suppress(ValueError, RecursionError):
            text = json.loads(text)
    mark: Row = {}
    if isinstance(text, dict) and "user" in text:  # ConvAbuse's dialogue, and its rated turn
        fields["text"], mark = text.pop("user"), {DIALOGUE: ""}
        fields = text | fields  # the turns before it, which `context` may name
    votes = by_vote(lists, record.get("id"))
    return flatten(fields) | mark, [{name: cell(vote[name]) for name in vote} for vote in votes]


def _parts(value: Any) -> list[str]:
    text = cell(value)
    return text.split(AND if isinstance(value, list) else ",") if text else []
