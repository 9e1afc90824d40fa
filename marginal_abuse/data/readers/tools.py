"""Recognise the export of a labelling tool, and read it as a `Layout`.

Mechanical Turk, Toloka, Appen, Qualtrics and Label Studio export tables. Each has a function in
`TABLE_TOOLS`, which returns the layout. `data/columns.yaml` has the columns that mark its table,
and the statuses of rows that are no votes.

Label Studio, Prodigy, Argilla and the LeWiDi tasks have records. Each has two functions in
`RECORD_TOOLS`: one recognises a record, and the other returns its item's fields and its answers.

A role is what a column holds: the `item`, `rater`, `label` or `text`. A name that starts with a
space, such as `RATER`, is an internal column. `DROPPED` says why a row is no vote.
"""

import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import polars as pl

from marginal_abuse.data.columns import (
    DROPPED,
    ITEM,
    NAMES,
    RATER,
    filled,
    plain,
    user_columns,
    usual_columns,
    without,
)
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
    combine_columns,
    held_votes,
    joint_id,
    mark_dropped,
    merge_options,
    nested_record,
    rater_lists,
    with_role,
    with_unticked,
)
from marginal_abuse.data.source import Source
from marginal_abuse.errors import UserError, listed

logger = logging.getLogger(__name__)

Answered = tuple[Row, list[Record]]  # an item's fields, and each answer to it

# The last two are from the Enterprise edition.
_STUDIO_COLUMNS = (
    r" (id|annotator|annotation id|created at|updated at|lead time|agreement|history) (\..*)?"
)
_SPANS = r'^\[?\{.*"(start|x)": ?["0-9]'
_PACKED_CHOICES = r'^\[?\{"(choices|rating|number|taxonomy)":.*\}\]?$'
_DIALOGUE = " dialogue"  # a column that only ConvAbuse has
_STATUS = " status"  # of an Argilla response
_PLACE = " place"  # of an answer among those in its record
# The fields that each tool writes itself, unlike those that the user uploaded.
_LEWIDI_FIELDS = "annotation task|annotators|(number of )?annotations|(hard|soft)_label|other_info"
_PRODIGY_FIELDS = (
    "_.*|answer|accept|label|options|spans|tokens|versions|sessions|view_id|config|flagged|score"
    "|priority|image|audio|video"
)
_ARGILLA_FIELDS = (
    r"\.responses|[.-]suggestion|^((_server_|external_)?id|status|(inserted|updated)_at"
    r"|responses|metadata)$"
)
_ASKED = " asked:"  # marks the columns of an answer, since a field may have a question's name
_SHARED = (RATER, DROPPED, _STATUS)


def records_to_table(rows: Rows, source: Source, voting: bool) -> tuple[pl.DataFrame, str | None]:
    """Return a batch as a table of strings, and the name of the tool whose records it held.

    The name is `nested` for other records that hold their votes, and otherwise None.

    A record gives a row for each of its answers if `voting`, and otherwise one for its item.
    """
    if isinstance(rows, pl.DataFrame):
        if not _named(rows, r".*\.responses\.users"):
            return rows, None
        rows = [{name: _listed(name, row[name]) for name in row} for row in rows.to_dicts()]
    allowed = [source.format] if source.format in LAYOUTS else LAYOUTS
    for tool, (fits, read) in RECORD_TOOLS.items():
        if tool in allowed and any(map(fits, rows[:1000])):
            return _unfolded(map(read, rows), tool, voting), tool
    if "nested" in allowed and any(held_votes(r, source) or rater_lists(r, source) for r in rows):
        return _unfolded((nested_record(r, source) for r in rows), "nested", voting), "nested"
    return to_table([*map(flatten, rows)]), None


def _unfolded(items: Iterable[Answered], tool: str, voting: bool) -> pl.DataFrame:
    """Return a row for each answer, or for each item if it has none or the caller is not `voting`.

    The columns are `RATER`, `_PLACE`, the item's fields, and the answer's fields. Those get the
    prefix `_ASKED`, unless they are `_SHARED`. `items` reads records as it goes.
    """
    rows: list[Row] = []
    try:
        for fields, answers in items:
            for place, answer in enumerate(
                answers if voting and answers else [{DROPPED: NOT_RATED}]
            ):
                marked = {
                    n if n in _SHARED else _ASKED + n.strip(): cell(answer[n]) for n in answer
                }
                rows.append({RATER: None, _PLACE: str(place)} | fields | marked)
    except (AttributeError, TypeError, KeyError) as error:
        raise UserError(f"A record is not in the {tool} format, as others are: {error}.") from error
    return to_table(rows)


def find_layout(table: pl.DataFrame, tool: str | None, source: Source, voting: bool) -> Layout:
    """Return the layout of what `records_to_table` gave, with one column for each role.

    `table` and `tool` are its two results. `voting` says whether votes are read, or only texts.
    """
    layout = Layout(table)
    if tool:
        layout = _of_records(table, tool, source)
    elif len(table) and source.format not in ("long", "wide"):
        if source.format in LAYOUTS:
            tool = source.format
        elif not (source.raters or source.counts):
            tool = _table_tool(table)
        if tool in TABLE_TOOLS:
            layout = TABLE_TOOLS[tool](_mark_skipped(table, tool), source)
        elif tool:
            raise UserError(f"It is not in the {tool} format. It has {listed(layout.names)}.")
    layout.tool = tool
    combine_columns(layout, source, voting)
    return layout


# Tools that export a table


def mturk_table(table: pl.DataFrame, source: Source) -> Layout:
    """Return the layout of Mechanical Turk's results: `Input.*` data and `Answer.*` answers."""
    for packed in _named(table, "answer task answers"):  # a crowd-form's answers, as JSON
        forms = map(json_value, table[packed])
        rows = [flatten(form[0], "Answer.") if is_objects(form) else {} for form in forms]
        table = table.drop(packed).with_columns(to_table(rows))
    questions = _named(table, r"answer\..*")
    table = table.with_columns(table[name].replace("{}", "") for name in questions)  # left empty
    flags = [name for name in questions if lower(table[name]).is_in(["true", "false", ""]).all()]
    for question, options in _by_question(_filled(table, flags)).items():
        answers = merge_options(table, options, source)
        # With no name in common, they are one question only if each row ticks just one.
        if answers is not None and ("." in question or answers.is_in([*options.values()]).all()):
            table = table.with_columns(answers.alias(question))
            questions = [*without(questions, options), question]
    # Text boxes are answers too, and most stay empty, so that alone is no sign of check boxes.
    table = with_unticked(table, _filled(table, questions), source, seldom=1)
    return _tool_layout(
        table, _named(table, "hit id"), "worker id", questions, _named(table, r"input\..*")
    )


def _by_question(flags: list[str]) -> dict[str, dict[str, str]]:
    """Return {question: {column: option}} for columns named `Answer.question.option`.

    An option may hold dots too, so the question is the longest name that columns share.

    `flags` names the columns that hold only true and false.
    """

    def stems(name: str) -> list[str]:
        """Return each start of a name, up to a dot, that could be its question."""
        dots = re.finditer(r"\.(?![\s)]|$)(?![^(]*\))", name)
        starts = [name[: dot.start()] for dot in dots]
        return starts[:2] + [stem for stem in starts[2:] if not re.search(r"\.(-?\d+|\w)$", stem)]

    shared = Counter(stem for name in flags for stem in stems(name))
    groups: dict[str, dict[str, str]] = {}
    for name in flags:
        stem = max((stem for stem in stems(name) if shared[stem] > 1), key=len, default=name)
        groups.setdefault(stem, {})[name] = name[len(stem) + 1 :]
    return groups


def toloka_table(table: pl.DataFrame, source: Source) -> Layout:
    """Return the layout of Toloka's assignments: `INPUT:*` data and `OUTPUT:*` answers."""
    inputs = _named(table, "input:.*")
    questions = _named(table, "output:.*")
    if not inputs:
        raise UserError("A Toloka export needs its `INPUT:` columns: together they are the item.")
    table = table.with_columns(joint_id(table[inputs]).alias(ITEM))
    item = [n for n in usual_columns(inputs, "item") if table.n_unique(n) == table.n_unique(ITEM)]
    for name in questions:  # a group of check boxes is an object, such as {"insult": true}
        if table[name].str.contains(r'^\{.*":\s*(true|false)\s*\}$').any():
            ticked = table[name].fill_null("").str.extract_all(r'"[^"]*":\s*true').list.join(AND)
            ticked = ticked.str.replace_all(r'"([^"]*)":\s*true', "$1")
            table = table.with_columns(ticked.replace("", NOTHING_TICKED))
    return _tool_layout(table, item[:1] or [ITEM], "assignment worker id", questions, inputs)


def appen_table(table: pl.DataFrame, source: Source) -> Layout:
    """Return the layout of Appen's full report, whose own columns start with `_`."""
    item = _named(table, "_unit id")
    users_columns = _named(table, "(?!_|.*_gold$).*")
    with_gold = [
        name for name in users_columns if plain(f"{name}_gold") in map(plain, table.columns)
    ]
    questions = _filled(table, with_gold) or _questions(table, item, users_columns)
    table = table.with_columns(table[name].str.replace_all("\n", AND) for name in questions)
    table = with_unticked(table, questions, source)
    layout = _tool_layout(table, item, "_worker id", questions, without(users_columns, questions))
    layout.internal = without(layout.internal, _named(table, "_golden"))
    return layout


def label_studio_table(table: pl.DataFrame, source: Source) -> Layout:
    """Return the layout of Label Studio's CSV, TSV or JSON-MIN."""
    item = ["id"] if "id" in table else _named(table, "id")  # the upload may have an `ID`
    for name in _named(table, "history"):
        histories = [text for text in table[name].unique() if "rejected" in (text or "")]
        rejected = [text for text in histories if _last_action(json_value(text)) == "rejected"]
        table = mark_dropped(table, table[name].is_in(rejected), "rejected")
    # JSON-MIN gives one choice as a string, and several as {"choices": [...]}.
    for name in [name for name in table.columns if name.endswith(".choices")]:
        question = name.removesuffix(".choices")
        single = table.get_column(question, default=table[name])
        table = table.with_columns(single.fill_null(table[name]).alias(question)).drop(name)
    candidates = without(user_columns(table.columns), _named(table, _STUDIO_COLUMNS))
    candidates = [name for name in candidates if not table[name].str.contains(_SPANS).any()]
    for name in candidates:  # in CSV, several choices are JSON
        packed = table[name].filter(table[name].str.contains(_PACKED_CHOICES)).unique()
        table = table.with_columns(table[name].replace({t: cell(json_value(t)) for t in packed}))
    # A task that nobody rated has a row with no annotation. An upload that has a question's name
    # is written as `_data_<name>`.
    rater = "annotator" if _named(table, "annotator") else "annotator id"
    unrated = is_blank(joint_id(table[_named(table, f"{rater}|annotation id") or item]))
    asked = without(
        candidates, _filled(table.filter(unrated), candidates) + _named(table, "_data_.*")
    )
    questions = _questions(table, item, asked)
    table = mark_dropped(table, unrated, NOT_RATED)
    if _named(table, "annotation id|lead time"):  # without these, it may not be Label Studio's
        table = with_unticked(table, questions, source)
    uploaded = [
        name for name in without(candidates, questions) if f"_data_{name}" not in candidates
    ]
    return _tool_layout(table, item, rater, questions, uploaded)


def _last_action(history: Any) -> str | None:
    """Return the newest step in a Label Studio annotation's history, such as `rejected`."""
    steps = history if is_objects(history) else [{}]
    return max(steps, key=lambda step: step.get("created_at") or "").get("action")


def qualtrics_table(table: pl.DataFrame, source: Source) -> Layout:
    """Return the layout of a Qualtrics survey, which has a row for each rater.

    Below the header come a row of the questions' texts and, in CSV, a row of import ids.
    """
    rater = _named(table, "response id")
    wording = {}
    for name in rater:
        table = table.remove(lower(table[name]).str.starts_with('{"importid"'))
    if len(table) > 1 and "responseid" in map(plain, filled(table.row(0))):
        wording = table.row(0, named=True)
        table = table[1:]
    return Layout(table, {"rater": usual_columns(table.columns, "rater") or rater}, wording=wording)


TABLE_TOOLS = {
    "mturk": mturk_table,
    "toloka": toloka_table,
    "appen": appen_table,
    "label_studio": label_studio_table,
    "qualtrics": qualtrics_table,
}


def _table_tool(table: pl.DataFrame) -> str | None:
    """Return the key in `TABLE_TOOLS` of the tool whose own columns are all there, or None."""
    if (ids := _named(table, " id")) and _named(table, "annotator"):
        is_timed = _named(table, "lead time")
        if not is_timed and usual_columns(without(table.columns, ids), "item"):
            return None  # a database's table, whose `id` may only number the rows
        if is_timed or not usual_columns(table.columns, "label"):
            return "label_studio"  # older releases write no annotation_id
    for tool, marks in NAMES["tools"].items():
        if all(_named(table, mark) for mark in marks):
            return tool
    return None


def _tool_layout(
    table: pl.DataFrame, item: list[str], rater: str, asked: list[str], uploaded: list[str]
) -> Layout:
    """Return the layout of a tool's table, in which only `uploaded` describe the item.

    `rater` is a pattern for `_named`, and the lists hold columns. The labels are those of `asked`
    that are not empty. The text is the uploaded column with a text's usual name, or else the only
    one that is no id.
    """
    others = [
        n for n in uploaded if not usual_columns([n], "item") and not n.startswith("metadata.")
    ]
    roles = {
        "item": item,
        "rater": [RATER] if RATER in table else _named(table, rater),
        "label": _filled(table, asked),
        "text": usual_columns(uploaded, "text") or (others if len(others) == 1 else []),
    }
    return Layout(table, roles, without(table.columns, uploaded))


def _questions(table: pl.DataFrame, item: list[str], columns: list[str]) -> list[str]:
    """Return those of the columns that may hold answers, and not uploaded data.

    They are the ones that differ within an item, whose id is in the column `item[0]`. If none does,
    or only sparse ones do, they are all that are filled and not named like a text or an id.
    """
    columns = _filled(table, columns)
    counts = {name: (~is_blank(table[name])).sum() for name in columns}
    columns = without(columns, usual_columns(columns, "text") + usual_columns(columns, "item"))
    varying = [
        n for n in columns if item and table.n_unique([item[0], n]) > table.n_unique(item[0])
    ]
    # An optional note differs within an item too, even where the raters all agree.
    return varying if any(2 * counts[name] > max(counts.values()) for name in varying) else columns


def _filled(table: pl.DataFrame, columns: list[str]) -> list[str]:
    """Return those of the columns that have something in a cell."""
    return [name for name in columns if not is_blank(table[name]).all()]


def _mark_skipped(table: pl.DataFrame, tool: str) -> pl.DataFrame:
    """Return a tool's table, with a reason in `DROPPED` where a row's status says it is no vote."""
    for rule in NAMES["skipped"].get(tool, []):
        for name in _named(table, rule["column"]):
            cells = lower(table[name])
            table = mark_dropped(
                table, cells.str.contains(rule["cells"]), rule.get("reason", cells)
            )
    return table


def _named(table: pl.DataFrame, pattern: str) -> list[str]:
    """Return the columns whose whole name a regex matches, whatever its case.

    A space in the pattern stands for any punctuation or none: `hit id` finds `HITId` and `hit_id`.
    """
    loose = re.compile(rf"(?is)\W*({pattern})\W*".replace(" ", r"[\W_]*"))
    return list(filter(loose.fullmatch, user_columns(table.columns)))


# Tools that export records


def is_label_studio(record: Record) -> bool:
    """Return whether a record is a Label Studio task, or one annotation from its storage."""
    given: Any = record.get("annotations", record.get("completions"))
    is_task = given == [] or (is_objects(given) and "result" in given[0])
    is_annotation = "task" in record and isinstance(record.get("result"), list)
    return is_annotation or (is_task and isinstance(record.get("data"), dict))


def label_studio_record(record: Record) -> Answered:
    """Return a task's data, and each annotation's choices, ratings and taxonomy paths."""
    task = record
    annotations = record.get("annotations") or record.get("completions") or []
    if "result" in record and "task" in record:  # a target storage has a file for each annotation
        task = record["task"]
        annotations = [record]
        task = task if isinstance(task, dict) else {"id": task}
    answers = []
    for annotation in annotations:
        rater = annotation.get("completed_by")
        rater = rater.get("id", rater.get("email")) if isinstance(rater, dict) else rater
        answer = {RATER: rater}
        action = annotation.get("last_action") or _last_action(annotation.get("history"))
        if annotation.get("was_cancelled") or annotation.get("skipped"):
            answer[DROPPED] = "cancelled"
        elif action == "rejected":
            answer[DROPPED] = "rejected"
        for result in annotation.get("result") or []:
            value = result.get("value") or {}
            name = result.get("from_name")
            for kind in value.keys() & {"choices", "rating", "number", "taxonomy"}:
                if name and "start" not in value:  # else it is a choice about a span
                    answer[name] = {kind: value[kind]}
        answers.append(answer)
    fields = flatten(task.get("data") or {}) | flatten(task.get("meta") or {}, "meta.")
    return fields | {ITEM: cell(task.get("id"))}, answers


def is_prodigy(record: Record) -> bool:
    """Return whether a record is an answered Prodigy task."""
    return "_input_hash" in record and "answer" in record


def prodigy_record(task: Record) -> Answered:
    """Return a task's uploaded fields, and its answer or those that it reviews."""
    fields = {name: task[name] for name in task if not re.fullmatch(_PRODIGY_FIELDS, name)}
    return flatten(fields) | {ITEM: cell(task.get("_input_hash"))}, _prodigy_answers(task)


def _prodigy_answers(task: Record, sessions: Any = None) -> list[Record]:
    """Return a dict for each rater of a task: `RATER`, and {question: answer} or `DROPPED`.

    A review gives the dicts of the versions that it reviews. `sessions` are one version's raters.
    """
    if versions := task.get("versions"):  # a review, whose own answer is no rater's vote
        return [
            row
            for version in versions
            for row in _prodigy_answers(version, version.get("sessions"))
        ]
    verdict = task.get("answer")
    view = str(task.get("_view_id"))
    answer: Row = {}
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
    raters = sessions or [task.get("_annotator_id") or task.get("_session_id")]
    return [{RATER: rater} | answer for rater in raters]


def is_argilla(record: Record) -> bool:
    """Return whether a record is Argilla's: nested, flattened, or as in Argilla 1."""
    return (
        (isinstance(record.get("fields"), dict) and "responses" in record)
        or any(str(name).endswith(".responses.users") for name in record)
        or ("external_id" in record and bool(_argilla_1_questions(record)))
    )


def argilla_record(record: Record) -> Answered:
    """Return a record's fields and metadata, and a row for each rater's responses."""
    answers: dict[Any, Record] = {}
    for question, response in _argilla_responses(record):
        rater = cell(response.get("user_id"))
        status = response.get("status")
        again = 0
        while question in answers.get((rater, status, again), ()):
            again += 1
        row = {RATER: rater, _STATUS: status, DROPPED: None if status == "submitted" else status}
        answers.setdefault((rater, status, again), row)[question] = response.get("value")
    fields = record.get("fields") or {
        name: record[name]
        for name in without(record, _argilla_1_questions(record))
        if not re.search(_ARGILLA_FIELDS, name)
    }
    if isinstance(metadata := record.get("metadata"), str):  # Argilla 1 writes it as JSON
        metadata = json_value(metadata) if metadata.startswith("{") else None
    ids = (cell(record.get(name)) for name in ("id", "external_id", "_server_id"))
    fields = flatten(fields) | flatten(metadata or {}, "metadata.")
    return fields | {ITEM: next(filter(None, ids), None)}, list(answers.values())


def _argilla_responses(record: Record) -> Iterator[tuple[str, Record]]:
    """Yield (question, response) from any of Argilla's forms.

    A response is a dict with `user_id`, `value` and `status`.
    """
    responses = record.get("responses") or _argilla_1_questions(record)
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
        for response in by_vote(given, record) if isinstance(given, dict) else given or []:
            yield question, response


def _argilla_1_questions(record: Record) -> Record:
    """Return {question: its responses}, where each question is a field, as in Argilla 1."""
    questions = {}
    for name, given in record.items():
        first = given[0] if is_objects(given) else given
        is_answered = isinstance(first, dict) and first.keys() == {"user_id", "value", "status"}
        if is_answered or (not first and f"{name}-suggestion" in record):
            questions[name] = given
    return questions


def is_lewidi(record: Record) -> bool:
    """Return whether a record lists its raters in one string, as the LeWiDi tasks do."""
    return isinstance(record.get("annotators"), str) and "annotations" in record


def lewidi_record(record: Record) -> Answered:
    """Return an item's fields, and each rater's annotation and answers to further questions."""
    raters = _parts(record.get("annotators"))
    labels = record.get("annotations")
    if isinstance(labels, dict):  # here a comma is between one rater's several choices
        raters = list(labels)
        labels = [AND.join(_parts(given)) for given in labels.values()]
    lists = {RATER: raters, "annotations": labels if isinstance(labels, list) else _parts(labels)}
    fields = {name: record[name] for name in record if not re.fullmatch(_LEWIDI_FIELDS, name)}
    for name, value in (record.get("other_info") or {}).items():
        if isinstance(value, dict):  # further questions, parallel to the raters
            lists |= {q: given for q in value if len(given := _parts(value[q])) == len(raters)}
        elif not name.startswith(("annotators", "group")):  # these describe the raters
            fields[name] = value
    text = fields.get("text")
    if isinstance(text, str) and text.startswith("{"):
        with suppress(ValueError, RecursionError):
            text = json.loads(text)
    if not (isinstance(text, dict) and "user" in text):
        return flatten(fields), by_vote(lists, record)
    fields["text"] = text.pop("user")  # ConvAbuse's rated turn; `context` may name those before it
    return flatten(text | fields) | {_DIALOGUE: ""}, by_vote(lists, record)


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
    """Return the layout of a table that `_unfolded` made from the records of `tool`.

    The steps that need all the records at once are done here.
    """
    fields = user_columns(table.columns)
    asked = [name.removeprefix(_ASKED) for name in table.columns if name.startswith(_ASKED)]
    names = {_ASKED + name: f"answer.{name}" if name in fields else name for name in asked}
    table = table.rename(names)
    questions = list(names.values())
    if tool == "nested":
        holders = {name.split(".")[0] for name in asked}
        if strays := _filled(table, sorted(holders.intersection(fields))):
            raise UserError(
                f"In some records, {listed(strays)} does not hold votes with their raters, as it "
                "does in the others."
            )
        raters = with_role(questions, "rater", source) or usual_columns(questions, "item")
        others = without(questions, raters)
        labels = with_role(others, "label", source) or others
        return Layout(table, {"rater": raters or [RATER], "label": labels}, questions)

    layout = _tool_layout(table, [ITEM], RATER, questions, fields)
    if tool == "lewidi":
        layout.roles |= {"item": ["id"], "label": ["annotations"]}
        if _DIALOGUE in table:
            layout.classes = {"positive": "[-1,-2,-3]", "negative": "[0,1]"}
    elif tool == "argilla":
        if _STATUS in table and table[_STATUS].is_null().all():
            logger.warning(
                "This Argilla export does not say which responses were submitted, so drafts and "
                "discarded ones count as votes. Export with `flatten=True` to leave them out."
            )
        numbers = (table[_PLACE] == "0").cum_sum().cast(pl.String)  # Argilla 1 needs no ids
        layout.rows = table.with_columns(table[ITEM].fill_null(numbers))
    elif tool == "prodigy" and "accept" not in questions:
        layout.classes = {"positive": "accept", "negative": "reject"}
    else:
        layout.rows = with_unticked(table, layout.roles["label"], source)
    if tool == "prodigy" and "text" in fields:  # two texts of a large set may share a 32-bit hash
        words = pl.col("text").str.strip_chars().str.replace_all(r"\s+", " ")
        nth = words.replace("", None).rank("dense").over(ITEM)
        apart = pl.when(nth > 1).then(pl.format("{} ({})", ITEM, nth)).otherwise(ITEM)
        layout.rows = layout.rows.with_columns(apart.alias(ITEM))
    return layout


def _listed(name: str, value: str | None) -> Any:
    """Return a cell of the column `name`, as a list if it holds Argilla's responses.

    pandas prints those as text. A list of spans or rankings may give None.
    """
    if ".responses" not in name or not value:
        return value
    values = parse_list(value)
    if values is None and "{" not in value:  # objects are spans or rankings, and no labels
        raise UserError(f"The {name!r} cell {listed([value])} is not a list.")
    return values
