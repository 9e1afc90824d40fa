"""The tables that Mechanical Turk, Toloka, Appen, Qualtrics and Label Studio export."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import polars as pl

from marginal_abuse.data.columns import ITEM, own, plain, usual_columns
from marginal_abuse.data.labels import NOTHING_TICKED
from marginal_abuse.data.layouts import NOT_RATED, Layout, answered, dropping, joined, likely_text
from marginal_abuse.data.layouts.options import merge_options, with_unticked
from marginal_abuse.data.source import Source
from marginal_abuse.data.tables.cells import (
    AND,
    cell,
    flatten,
    is_blank,
    is_objects,
    lower,
    to_table,
)
from marginal_abuse.data.tables.records import json_values
from marginal_abuse.errors import UserError

_STUDIO_COLUMNS = {"id", "annotator", "annotationid", "createdat", "updatedat", "leadtime"}
_STUDIO_COLUMNS |= {"agreement", "history"}  # from the Enterprise edition
_SPANS = r'^\[?\{.*"(start|x)": ?["0-9]'
_PACKED_CHOICES = r'^\[?\{"(choices|rating|number|taxonomy)":.*\}\]?$'


def mturk(table: pl.DataFrame, source: Source) -> Layout:
    for packed in _named(table, "Answer.taskAnswers"):  # a crowd-form's answers, as JSON
        forms: list[Any] = [next(json_values(text or "[]"), None) for text in table[packed]]
        rows = [flatten(form[0], "Answer.") if is_objects(form) else {} for form in forms]
        table = table.drop(packed).with_columns(to_table(rows))
    questions = _prefixed(table, "answer.")
    table = table.with_columns(table[name].replace("{}", "") for name in questions)  # left empty
    flags = [name for name in questions if lower(table[name]).is_in(["true", "false", ""]).all()]
    for question, options in _by_question(answered(table, flags)).items():
        answers = merge_options(table, options, source)
        ticks = pl.select(pl.sum_horizontal(lower(table[name]) == "true" for name in options))
        # With no name in common, they may be yes-or-no questions of their own.
        if answers is not None and ("." in question or (ticks.to_series() == 1).all()):
            table = table.with_columns(answers.alias(question))
            questions = [*(name for name in questions if name not in options), question]
    table = _dropping_status(table, "AssignmentStatus", "rejected")
    return _crowd(table, _named(table, "HITId"), "WorkerId", questions, _prefixed(table, "input."))


def _by_question(flags: list[str]) -> dict[str, dict[str, str]]:
    """Group `Answer.question.option` by the longest name shared. An option may hold dots too."""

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


def toloka(table: pl.DataFrame, source: Source) -> Layout:
    inputs, questions = _prefixed(table, "input:"), _prefixed(table, "output:")
    if not inputs:
        raise UserError("A Toloka export needs its `INPUT:` columns: together they are the item.")
    together = joined([table[name] for name in inputs]).alias(ITEM)
    item = [n for n in usual_columns(inputs, "item") if table[n].n_unique() == together.n_unique()]
    table = _dropping_status(table, "ASSIGNMENT:status", "rejected", "skipped", "expired")
    for name in _prefixed(table, "golden:"):
        table = dropping(table, ~is_blank(table[name]), "control item")
    for name in questions:  # a group of check boxes is an object, such as {"insult": true}
        if table[name].str.contains(r'^\{.*":\s*(true|false)\s*\}$').any():
            ticked = table[name].fill_null("").str.extract_all(r'"[^"]*":\s*true').list.join(AND)
            ticked = ticked.str.replace_all(r'"([^"]*)":\s*true', "$1")
            table = table.with_columns(ticked.replace("", NOTHING_TICKED))
    table = table.with_columns(together)
    return _crowd(table, item[:1] or [ITEM], "ASSIGNMENT:worker_id", questions, inputs)


def appen(table: pl.DataFrame, source: Source) -> Layout:
    item = _named(table, "_unit_id")
    theirs = [name for name in own(table.columns) if not re.search("(?i)^_|_gold$", name)]
    with_gold = [name for name in theirs if _named(table, f"{name}_gold")]
    questions = answered(table, with_gold) or _questions(table, item, theirs)
    table = table.with_columns(table[name].str.replace_all("\n", AND) for name in questions)
    for name in _named(table, "_tainted"):
        table = dropping(table, lower(table[name]).is_in(["true", "1"]), "tainted")
    table = with_unticked(table, questions, source)
    uploaded = [name for name in theirs if name not in questions]
    return _crowd(table, item, "_worker_id", questions, uploaded, *_named(table, "_golden"))


def label_studio(table: pl.DataFrame, source: Source) -> Layout:
    """Label Studio's CSV, TSV and JSON-MIN."""
    item = ["id"] if "id" in table.columns else _named(table, "id")  # the upload may have an `ID`
    rater = next(iter(_named(table, "annotator", "annotator.id")), "annotator")
    for name in _named(table, "history"):
        rejected = [text for text in table[name].unique() if "rejected" in (text or "")]
        rejected = [text for text in rejected if is_rejected(next(json_values(text)))]
        table = dropping(table, table[name].is_in(rejected), "rejected")
    # JSON-MIN gives one choice as a string, and several as {"choices": [...]}.
    for name in [name for name in table.columns if name.endswith(".choices")]:
        question = name.removesuffix(".choices")
        single = table.get_column(question, default=table[name])
        table = table.with_columns(single.fill_null(table[name]).alias(question)).drop(name)
    theirs = [n for n in own(table.columns) if plain(n.split(".")[0]) not in _STUDIO_COLUMNS]
    theirs = [name for name in theirs if not table[name].str.contains(_SPANS).any()]
    table = table.with_columns(_unpacked(table[name]) for name in theirs)
    # A task that nobody rated has a row with no annotation. An upload that has a question's name
    # is written as `_data_<name>`.
    marks = [*_named(table, rater), *_named(table, "annotation_id")]
    unrated = is_blank(joined([table[name] for name in marks or item]))
    asked = [name for name in theirs if is_blank(table[name].filter(unrated)).all()]
    questions = _questions(table, item, [name for name in asked if not name.startswith("_data_")])
    table = dropping(table, unrated, NOT_RATED)
    # Without these, the table may not be Label Studio's.
    if _named(table, "annotation_id", "lead_time"):
        table = with_unticked(table, questions, source)
    uploaded = [name for name in theirs if name not in questions and f"_data_{name}" not in theirs]
    return _crowd(table, item, rater, questions, uploaded)


def is_rejected(history: Any) -> bool:
    """Whether the last thing done to an annotation was to reject it. The newest step is first."""
    steps = history if is_objects(history) else [{}]
    return max(steps, key=lambda step: step.get("created_at") or "").get("action") == "rejected"


def qualtrics(table: pl.DataFrame, source: Source) -> Layout:
    """Below the header come a row of the questions' texts and, in CSV, a row of import ids."""
    rater = _named(table, "ResponseId")
    if rater:
        table = table.filter(~lower(table[rater[0]]).str.starts_with('{"importid"'))
    for name in _named(table, "Status"):  # as words, or as their codes
        trial = lower(table[name]).str.contains("preview|test|spam|^(1|2|8|9|12|17)$")
        table = dropping(table, trial, "preview or spam")
    return Layout(table, {"rater": usual_columns(table.columns, "rater") or rater})


TABLE_TOOLS: dict[str, tuple[set[str], Callable[[pl.DataFrame, Source], Layout]]] = {
    "mturk": ({"hitid", "workerid"}, mturk),
    "toloka": ({"assignmentworkerid"}, toloka),
    "appen": ({"_unitid", "_workerid"}, appen),
    "label_studio": ({"id", "annotator", "annotationid"}, label_studio),
    "qualtrics": ({"responseid", "startdate"}, qualtrics),
}


def table_tool(columns: Sequence[str]) -> str | None:
    """The tool whose own columns are all there."""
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
    """The layout of a table in which only the uploaded columns describe the item."""
    roles = {"item": item, "rater": _named(table, rater), "label": answered(table, asked)}
    internal = [name for name in own(table.columns) if name not in (*uploaded, *kept)]
    return Layout(table, roles | {"text": likely_text(uploaded)}, internal)


def _questions(table: pl.DataFrame, item: list[str], columns: Sequence[str]) -> list[str]:
    """Tell answers from the uploaded data beside them: only answers differ within an item."""
    columns = answered(table, columns)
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
    """Several choices, or a rating, are JSON in a cell: `{"choices": [...]}`, `[{"rating": 3}]`."""
    packed = column.filter(column.str.contains(_PACKED_CHOICES)).unique()
    return column.replace({text: cell(next(json_values(text))) for text in packed})


def _dropping_status(table: pl.DataFrame, column: str, *statuses: str) -> pl.DataFrame:
    for name in _named(table, column):
        for status in statuses:
            table = dropping(table, lower(table[name]) == status, status)
    return table


def _named(table: pl.DataFrame, *names: str) -> list[str]:
    wanted = {(name[:1] == "_", plain(name)) for name in names}
    return [name for name in own(table.columns) if (name[:1] == "_", plain(name)) in wanted]


def _prefixed(table: pl.DataFrame, prefix: str) -> list[str]:
    return [name for name in table.columns if name.lower().startswith(prefix)]
