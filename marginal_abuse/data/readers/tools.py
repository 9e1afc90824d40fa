"""Recognise the export of a labelling tool, and read it as a `Layout`.

Mechanical Turk, Toloka, Appen, Qualtrics and Label Studio export tables. Each has a function
in `TABLE_TOOLS`, which returns the layout. Label Studio, Prodigy, Argilla and the LeWiDi tasks have
records. Each has two functions in `RECORD_TOOLS`: one recognises a record, and the other returns
its item's fields and a row for each answer.
"""

import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import polars as pl

from marginal_abuse.data.columns import DROPPED, ITEM, RATER, plain, user_columns, usual_columns
from marginal_abuse.data.readers.cells import (
    AND,
    NOTHING_TICKED,
    Record,
    Row,
    Rows,
    cell,
    flatten,
    is_blank,
    is_objects,
    lower,
    parse_list,
    to_table,
)
from marginal_abuse.data.readers.formats import json_value
from marginal_abuse.data.readers.layouts import (
    NOT_RATED,
    Layout,
    by_vote,
    filled_columns,
    joint_id,
    likely_text,
    mark_dropped,
    merge_options,
    nested_record,
    vote_fields,
    with_role,
    with_unticked,
)
from marginal_abuse.data.source import Source
from marginal_abuse.errors import UserError, listed

logger = logging.getLogger(__name__)

_STUDIO_COLUMNS = {"id", "annotator", "annotationid", "createdat", "updatedat", "leadtime"}
_STUDIO_COLUMNS |= {"agreement", "history"}  # from the Enterprise edition
_SPANS = r'^\[?\{.*"(start|x)": ?["0-9]'
_PACKED_CHOICES = r'^\[?\{"(choices|rating|number|taxonomy)":.*\}\]?$'
_DIALOGUE, _STATUS = " dialogue", " status"
_LEWIDI_OWN = "annotation task|annotators|(number of )?annotations|(hard|soft)_label|other_info"
_PRODIGY_OWN = re.compile(
    "_.*|answer|accept|label|options|spans|tokens|versions|sessions|view_id|config|flagged|score"
    "|priority|image|audio|video"
)
_ARGILLA_OWN = re.compile(
    r"\.responses|[.-]suggestion|^((_server_|external_)?id|status|(inserted|updated)_at"
    r"|responses|metadata)$"
)
_ASKED = " asked:"  # marks the columns of an answer, since a field may have a question's name
_SHARED = (RATER, DROPPED, _STATUS)
_CONVABUSE = (["-1", "-2", "-3"], ["0", "1"])


def records_to_table(rows: Rows, source: Source, voting: bool) -> tuple[pl.DataFrame, str | None]:
    """Return a batch as a table, and the tool's name if the batch is a tool's records.

    A record gives a row for each of its answers if `voting`, and otherwise one for its item.
    """
    if isinstance(rows, pl.DataFrame):
        if not any(name.endswith(".responses.users") for name in rows.columns):
            return rows, None
        rows = [{name: _listed(name, row[name]) for name in row} for row in rows.to_dicts()]
    wanted = source.format if source.format in LAYOUTS else None
    fitting = (name for name, (fits, _) in RECORD_TOOLS.items() if any(map(fits, rows[:1000])))
    tool = next((name for name in fitting if wanted in (None, name)), None)
    if not tool and wanted in (None, "nested") and any(vote_fields(row, source) for row in rows):
        tool = "nested"
    if not tool:
        return to_table(map(flatten, rows)), None
    read = RECORD_TOOLS[tool][1] if tool in RECORD_TOOLS else partial(nested_record, source=source)
    table: list[Row] = []
    try:
        for fields, answers in map(read, rows):
            unrated: list[Row] = [{RATER: None, DROPPED: NOT_RATED}]
            for place, answer in enumerate(answers if voting and answers else unrated):
                marked = {n if n in _SHARED else _ASKED + n.strip(): answer[n] for n in answer}
                table.append({RATER: None, " place": str(place)} | fields | marked)
    except (AttributeError, TypeError, KeyError) as error:
        raise UserError(f"A record is not in the {tool} format, as others are: {error}.") from error
    return to_table(table), tool


def find_layout(table: pl.DataFrame, tool: str | None, source: Source) -> Layout:
    """Return the layout of what `records_to_table` gave. `source.format` may name it."""
    if tool:
        return replace(_of_records(table, tool, source), tool=tool)
    tool = source.format if source.format in LAYOUTS else None
    tool = tool or (None if source.raters else _table_tool(user_columns(table.columns)))
    if tool in TABLE_TOOLS and len(table):
        return replace(TABLE_TOOLS[tool][1](table, source), tool=tool)
    if tool in (*RECORD_TOOLS, "nested") and len(table):
        raise UserError(
            f"It is not in the {tool} format. It has {listed(user_columns(table.columns))}."
        )
    return Layout(table)


# Tools that export a table


def mturk_table(table: pl.DataFrame, source: Source) -> Layout:
    """Return the layout of Mechanical Turk's results: `Input.*` data and `Answer.*` answers."""
    for packed in _named(table, "Answer.taskAnswers"):  # a crowd-form's answers, as JSON
        forms = [json_value(text) for text in table[packed]]
        rows = [flatten(form[0], "Answer.") if is_objects(form) else {} for form in forms]
        table = table.drop(packed).with_columns(to_table(rows))
    questions = _prefixed(table, "answer.")
    table = table.with_columns(table[name].replace("{}", "") for name in questions)  # left empty
    flags = [name for name in questions if lower(table[name]).is_in(["true", "false", ""]).all()]
    for question, options in _by_question(filled_columns(table, flags)).items():
        answers = merge_options(table, options, source)
        ticks = pl.select(pl.sum_horizontal(lower(table[name]) == "true" for name in options))
        # With no name in common, they may be yes-or-no questions of their own.
        if answers is not None and ("." in question or (ticks.to_series() == 1).all()):
            table = table.with_columns(answers.alias(question))
            questions = [*(name for name in questions if name not in options), question]
    table = _dropping_status(table, "AssignmentStatus", "rejected")
    return _crowd(table, _named(table, "HITId"), "WorkerId", questions, _prefixed(table, "input."))


def _by_question(flags: list[str]) -> dict[str, dict[str, str]]:
    """Return each question's columns `Answer.question.option`, with their options.

    An option may hold dots too, so the question is the longest name that columns share.
    """

    def stems(name: str) -> list[str]:
        dots = re.finditer(r"\.(?![\s)]|$)(?![^(]*\))", name)
        found = [name[: dot.start()] for dot in dots]
        return found[:2] + [stem for stem in found[2:] if not re.search(r"\.(-?\d+|\w)$", stem)]

    shared = Counter(stem for name in flags for stem in stems(name))
    groups: dict[str, dict[str, str]] = {}
    for name in flags:
        stem = max((stem for stem in stems(name) if shared[stem] > 1), key=len, default=name)
        groups.setdefault(stem, {})[name] = name[len(stem) + 1 :]
    return groups


def toloka_table(table: pl.DataFrame, source: Source) -> Layout:
    """Return the layout of Toloka's assignments: `INPUT:*` data and `OUTPUT:*` answers."""
    inputs, questions = _prefixed(table, "input:"), _prefixed(table, "output:")
    if not inputs:
        raise UserError("A Toloka export needs its `INPUT:` columns: together they are the item.")
    together = joint_id([table[name] for name in inputs]).alias(ITEM)
    item = [n for n in usual_columns(inputs, "item") if table[n].n_unique() == together.n_unique()]
    table = _dropping_status(table, "ASSIGNMENT:status", "rejected", "skipped", "expired")
    for name in _prefixed(table, "golden:"):
        table = mark_dropped(table, ~is_blank(table[name]), "control item")
    for name in questions:  # a group of check boxes is an object, such as {"insult": true}
        if table[name].str.contains(r'^\{.*":\s*(true|false)\s*\}$').any():
            ticked = table[name].fill_null("").str.extract_all(r'"[^"]*":\s*true').list.join(AND)
            ticked = ticked.str.replace_all(r'"([^"]*)":\s*true', "$1")
            table = table.with_columns(ticked.replace("", NOTHING_TICKED))
    table = table.with_columns(together)
    return _crowd(table, item[:1] or [ITEM], "ASSIGNMENT:worker_id", questions, inputs)


def appen_table(table: pl.DataFrame, source: Source) -> Layout:
    """Return the layout of Appen's full report, whose own columns start with `_`."""
    item = _named(table, "_unit_id")
    theirs = [name for name in user_columns(table.columns) if not re.search("(?i)^_|_gold$", name)]
    with_gold = [name for name in theirs if _named(table, f"{name}_gold")]
    questions = filled_columns(table, with_gold) or _questions(table, item, theirs)
    table = table.with_columns(table[name].str.replace_all("\n", AND) for name in questions)
    for name in _named(table, "_tainted"):
        table = mark_dropped(table, lower(table[name]).is_in(["true", "1"]), "tainted")
    table = with_unticked(table, questions, source)
    uploaded = [name for name in theirs if name not in questions]
    return _crowd(table, item, "_worker_id", questions, uploaded, *_named(table, "_golden"))


def label_studio_table(table: pl.DataFrame, source: Source) -> Layout:
    """Return the layout of Label Studio's CSV, TSV or JSON-MIN."""
    item = ["id"] if "id" in table.columns else _named(table, "id")  # the upload may have an `ID`
    rater = next(iter(_named(table, "annotator", "annotator.id")), "annotator")
    for name in _named(table, "history"):
        rejected = [text for text in table[name].unique() if "rejected" in (text or "")]
        rejected = [text for text in rejected if _is_rejected(json_value(text))]
        table = mark_dropped(table, table[name].is_in(rejected), "rejected")
    # JSON-MIN gives one choice as a string, and several as {"choices": [...]}.
    for name in [name for name in table.columns if name.endswith(".choices")]:
        question = name.removesuffix(".choices")
        single = table.get_column(question, default=table[name])
        table = table.with_columns(single.fill_null(table[name]).alias(question)).drop(name)
    theirs = [
        n for n in user_columns(table.columns) if plain(n.split(".")[0]) not in _STUDIO_COLUMNS
    ]
    theirs = [name for name in theirs if not table[name].str.contains(_SPANS).any()]
    table = table.with_columns(_unpacked(table[name]) for name in theirs)
    # A task that nobody rated has a row with no annotation. An upload that has a question's name
    # is written as `_data_<name>`.
    marks = [*_named(table, rater), *_named(table, "annotation_id")]
    unrated = is_blank(joint_id([table[name] for name in marks or item]))
    asked = [name for name in theirs if is_blank(table[name].filter(unrated)).all()]
    questions = _questions(table, item, [name for name in asked if not name.startswith("_data_")])
    table = mark_dropped(table, unrated, NOT_RATED)
    # Without these, the table may not be Label Studio's.
    if _named(table, "annotation_id", "lead_time"):
        table = with_unticked(table, questions, source)
    uploaded = [name for name in theirs if name not in questions and f"_data_{name}" not in theirs]
    return _crowd(table, item, rater, questions, uploaded)


def _is_rejected(history: Any) -> bool:
    """Return whether the last step in a Label Studio annotation's history was to reject it."""
    steps = history if is_objects(history) else [{}]
    return max(steps, key=lambda step: step.get("created_at") or "").get("action") == "rejected"


def qualtrics_table(table: pl.DataFrame, source: Source) -> Layout:
    """Return the layout of a Qualtrics survey, which has a row for each rater.

    Below the header come a row of the questions' texts and, in CSV, a row of import ids.
    """
    rater = _named(table, "ResponseId")
    if rater:
        table = table.filter(~lower(table[rater[0]]).str.starts_with('{"importid"'))
    for name in _named(table, "Status"):  # as words, or as their codes
        trial = lower(table[name]).str.contains("preview|test|spam|^(1|2|8|9|12|17)$")
        table = mark_dropped(table, trial, "preview or spam")
    return Layout(table, {"rater": usual_columns(table.columns, "rater") or rater})


TABLE_TOOLS: dict[str, tuple[set[str], Callable[[pl.DataFrame, Source], Layout]]] = {
    "mturk": ({"hitid", "workerid"}, mturk_table),
    "toloka": ({"assignmentworkerid"}, toloka_table),
    "appen": ({"_unitid", "_workerid"}, appen_table),
    "label_studio": ({"id", "annotator", "annotationid"}, label_studio_table),
    "qualtrics": ({"responseid", "startdate"}, qualtrics_table),
}


def _table_tool(columns: Sequence[str]) -> str | None:
    """Return the tool whose own columns are all there, or None."""
    names = {plain(name) for name in columns} | {name[:1] + plain(name) for name in columns}
    if "hitid" in names and not any(name.lower().startswith("answer.") for name in columns):
        return None  # someone has tidied the export into a plain table
    if {"id", "annotator"} <= names:
        other_item = usual_columns([name for name in columns if plain(name) != "id"], "item")
        if other_item and "leadtime" not in names:
            return None  # a database's table, whose `id` may only number the rows
        if "leadtime" in names or not usual_columns(columns, "label"):
            return "label_studio"  # older releases write no annotation_id
    return next((tool for tool, (marks, _) in TABLE_TOOLS.items() if marks <= names), None)


def _crowd(
    table: pl.DataFrame,
    item: list[str],
    rater: str,
    asked: list[str],
    uploaded: list[str],
    *kept: str,
) -> Layout:
    """Return the layout of a table in which only `uploaded` and `kept` describe the item."""
    roles = {"item": item, "rater": _named(table, rater), "label": filled_columns(table, asked)}
    internal = [name for name in user_columns(table.columns) if name not in (*uploaded, *kept)]
    return Layout(table, roles | {"text": likely_text(uploaded)}, internal)


def _questions(table: pl.DataFrame, item: list[str], columns: Sequence[str]) -> list[str]:
    """Return the columns of answers, which differ within an item, unlike the uploaded data."""
    columns = filled_columns(table, columns)
    data = [*usual_columns(columns, "text"), *usual_columns(columns, "item")]
    filled = {name: (~is_blank(table[name])).sum() for name in columns}
    columns = [name for name in columns if name not in data]
    if item:
        ids = table[item[0]]
        varying = [n for n in columns if pl.DataFrame([ids, table[n]]).n_unique() > ids.n_unique()]
        # An optional note differs within an item too, even where the raters all agree.
        if any(2 * filled[name] > max(filled.values()) for name in varying):
            return varying
    return columns


def _unpacked(column: pl.Series) -> pl.Series:
    """Return a column whose JSON, such as `{"choices": [...]}`, is replaced by the choices."""
    packed = column.filter(column.str.contains(_PACKED_CHOICES)).unique()
    return column.replace({text: cell(json_value(text)) for text in packed})


def _dropping_status(table: pl.DataFrame, column: str, *statuses: str) -> pl.DataFrame:
    """Return the table with the rows that have one of these statuses marked as skipped."""
    for name in _named(table, column):
        for status in statuses:
            table = mark_dropped(table, lower(table[name]) == status, status)
    return table


def _named(table: pl.DataFrame, *names: str) -> list[str]:
    """Return the columns with these names, whatever their case, but minding a leading `_`."""
    wanted = {(name[:1] == "_", plain(name)) for name in names}
    return [
        name for name in user_columns(table.columns) if (name[:1] == "_", plain(name)) in wanted
    ]


def _prefixed(table: pl.DataFrame, prefix: str) -> list[str]:
    return [name for name in table.columns if name.lower().startswith(prefix)]


# Tools that export records


def is_label_studio(record: Record) -> bool:
    given: Any = record.get("annotations", record.get("completions"))
    is_task = given == [] or (is_objects(given) and "result" in given[0])
    is_annotation = "task" in record and isinstance(record.get("result"), list)
    return is_annotation or (is_task and isinstance(record.get("data"), dict))


def label_studio_record(record: Record) -> tuple[Row, list[Row]]:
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
        elif action == "rejected" or (not action and _is_rejected(annotation.get("history"))):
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


def prodigy_record(task: Record) -> tuple[Row, list[Row]]:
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


def argilla_record(record: Record) -> tuple[Row, list[Row]]:
    answers: dict[tuple[str | None, str | None, int], Row] = {}
    for question, response in _argilla_responses(record):
        rater, status, again = cell(response.get("user_id")), response.get("status"), 0
        while question in answers.get((rater, status, again), ()):
            again += 1
        row = {RATER: rater, _STATUS: status, DROPPED: None if status == "submitted" else status}
        answers.setdefault((rater, status, again), row)[question] = cell(response.get("value"))
    fields = record.get("fields") or {
        name: value
        for name, value in record.items()
        if not _ARGILLA_OWN.search(name) and not _is_question(name, record)
    }
    if isinstance(metadata := record.get("metadata"), str):  # Argilla 1 writes it as JSON
        metadata = json_value(metadata) if metadata.startswith("{") else None
    ids = (cell(record.get(name)) for name in ("id", "external_id", "_server_id"))
    fields = flatten(fields) | flatten(metadata or {}, "metadata.")
    return fields | {ITEM: next(filter(None, ids), None)}, list(answers.values())


def _argilla_responses(record: Record) -> Iterator[tuple[str, Record]]:
    """Yield each question with a `user_id`, `value` and `status`, from any of Argilla's forms."""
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
    """Return whether a field of an Argilla 1 record holds a question's responses."""
    first = record[name][0] if is_objects(record[name]) else record[name]
    is_answered = isinstance(first, dict) and first.keys() == {"user_id", "value", "status"}
    return is_answered or (not first and f"{name}-suggestion" in record)


def is_lewidi(record: Record) -> bool:
    return isinstance(record.get("annotators"), str) and "annotations" in record


def lewidi_record(record: Record) -> tuple[Row, list[Row]]:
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
        fields["text"], mark = text.pop("user"), {_DIALOGUE: ""}
        fields = text | fields  # the turns before it, which `context` may name
    votes = by_vote(lists, record.get("id"))
    return flatten(fields) | mark, [{name: cell(vote[name]) for name in vote} for vote in votes]


def _parts(value: Any) -> list[str]:
    """Return the values of a list, or of a string with commas between them."""
    text = cell(value)
    return text.split(AND if isinstance(value, list) else ",") if text else []


RECORD_TOOLS = {
    "label_studio": (is_label_studio, label_studio_record),
    "prodigy": (is_prodigy, prodigy_record),
    "argilla": (is_argilla, argilla_record),
    "lewidi": (is_lewidi, lewidi_record),
}
LAYOUTS = ("long", "wide", "nested", *{**RECORD_TOOLS, **TABLE_TOOLS})


def _of_records(table: pl.DataFrame, tool: str, source: Source) -> Layout:
    """Return the layout of a tool's records, with the steps that need them all at once."""
    fields = user_columns(table.columns)
    asked = [name.removeprefix(_ASKED) for name in table.columns if name.startswith(_ASKED)]
    names = {_ASKED + name: f"answer.{name}" if name in fields else name for name in asked}
    table, questions = table.rename(names), list(names.values())
    if tool == "nested":
        holders = {name.split(".")[0] for name in asked}
        if strays := filled_columns(table, [name for name in fields if name in holders]):
            raise UserError(
                f"In some records, {listed(strays)} does not hold votes with their raters, as it "
                "does in the others."
            )
        raters = with_role(questions, "rater", source) or usual_columns(questions, "item")
        others = [name for name in questions if name not in raters]
        labels = with_role(others, "label", source) or others
        return Layout(table, {"rater": raters or [RATER], "label": labels}, questions)

    roles = {"item": [ITEM], "rater": [RATER], "label": filled_columns(table, questions)}
    layout = Layout(table, roles | {"text": likely_text(fields)}, questions)
    if tool == "lewidi":
        roles = {"item": [name for name in fields if name == "id"], "label": ["annotations"]}
        classes = _CONVABUSE if _DIALOGUE in table.columns else None
        return replace(layout, roles=layout.roles | roles, classes=classes)
    if _STATUS in table.columns and table[_STATUS].is_null().all():
        logger.warning(
            "This Argilla export does not say which responses were submitted, so drafts and "
            "discarded ones count as votes. Export with `flatten=True` to leave them out."
        )
    if tool == "argilla" and table[ITEM].has_nulls():  # Argilla 1 needs no ids
        numbers = (pl.col(" place") == "0").cum_sum().cast(pl.String)
        table = table.with_columns(pl.col(ITEM).fill_null(numbers))
    if tool == "prodigy":
        if "text" in fields:  # the hash has 32 bits, so two texts of a large set may share one
            words = pl.col("text").str.strip_chars().str.replace_all(r"\s+", " ")
            nth = words.replace("", None).rank("dense").over(ITEM)
            apart = pl.when(nth > 1).then(pl.format("{} ({})", ITEM, nth)).otherwise(ITEM)
            table = table.with_columns(apart.alias(ITEM))
        if "accept" not in questions:
            return replace(layout, rows=table, classes=(["accept"], ["reject"]))
    if tool != "argilla":  # where an empty question is one that was not answered
        table = with_unticked(table, roles["label"], source)
    return replace(layout, rows=table)


def _listed(name: str, value: str | None) -> Any:
    """Return a cell, as a list if it holds Argilla's responses as pandas prints them."""
    if ".responses" not in name or not value:
        return value
    values = parse_list(value)
    if values is None and "{" not in value:  # objects are spans or rankings, and no labels
        raise UserError(f"The {name!r} cell {listed([value])} is not a list.")
    return values
