"""Tell which layout some rows are in, and bring them into the shared one."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

import polars as pl

from marginal_abuse.data.columns import DROPPED, ITEM, RATER, own, usual_columns
from marginal_abuse.data.layouts import NOT_RATED, Layout, answered, likely_text
from marginal_abuse.data.layouts import tool_records as tools
from marginal_abuse.data.layouts.nested import nested, vote_fields, with_role
from marginal_abuse.data.layouts.options import with_unticked
from marginal_abuse.data.layouts.tool_tables import TABLE_TOOLS, table_tool
from marginal_abuse.data.source import Source
from marginal_abuse.data.tables.cells import Row, Rows, flatten, parse_list, to_table
from marginal_abuse.errors import UserError, listed

logger = logging.getLogger(__name__)

RECORD_TOOLS = {
    "label_studio": (tools.is_label_studio, tools.label_studio),
    "prodigy": (tools.is_prodigy, tools.prodigy),
    "argilla": (tools.is_argilla, tools.argilla),
    "lewidi": (tools.is_lewidi, tools.lewidi),
}
LAYOUTS = ("long", "wide", "nested", *{**RECORD_TOOLS, **TABLE_TOOLS})
_ASKED = " asked:"  # marks the columns of an answer, since a field may have a question's name
_SHARED = (RATER, DROPPED, tools.STATUS)
_CONVABUSE = (["-1", "-2", "-3"], ["0", "1"])


def unfold(rows: Rows, source: Source, voting: bool) -> tuple[pl.DataFrame, str | None]:
    """A batch as a table, and the tool if it is a tool's records.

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
    read = RECORD_TOOLS[tool][1] if tool in RECORD_TOOLS else partial(nested, source=source)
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
    """The layout of an unfolded table. `source.format` may name it."""
    if tool:
        return replace(_of_records(table, tool, source), tool=tool)
    tool = source.format if source.format in LAYOUTS else None
    tool = tool or (None if source.raters else table_tool(own(table.columns)))
    if tool in TABLE_TOOLS and len(table):
        return replace(TABLE_TOOLS[tool][1](table, source), tool=tool)
    if tool in (*RECORD_TOOLS, "nested") and len(table):
        raise UserError(f"It is not in the {tool} format. It has {listed(own(table.columns))}.")
    return Layout(table)


def _of_records(table: pl.DataFrame, tool: str, source: Source) -> Layout:
    """Do the part of reading a tool's export that needs all of its records at once."""
    fields = own(table.columns)
    asked = [name.removeprefix(_ASKED) for name in table.columns if name.startswith(_ASKED)]
    names = {_ASKED + name: f"answer.{name}" if name in fields else name for name in asked}
    table, questions = table.rename(names), list(names.values())
    if tool == "nested":
        holders = {name.split(".")[0] for name in asked}
        if strays := answered(table, [name for name in fields if name in holders]):
            raise UserError(
                f"In some records, {listed(strays)} does not hold votes with their raters, as it "
                "does in the others."
            )
        raters = with_role(questions, "rater", source) or usual_columns(questions, "item")
        others = [name for name in questions if name not in raters]
        labels = with_role(others, "label", source) or others
        return Layout(table, {"rater": raters or [RATER], "label": labels}, questions)

    roles = {"item": [ITEM], "rater": [RATER], "label": answered(table, questions)}
    layout = Layout(table, roles | {"text": likely_text(fields)}, questions)
    if tool == "lewidi":
        roles = {"item": [name for name in fields if name == "id"], "label": ["annotations"]}
        classes = _CONVABUSE if tools.DIALOGUE in table.columns else None
        return replace(layout, roles=layout.roles | roles, classes=classes)
    if tools.STATUS in table.columns and table[tools.STATUS].is_null().all():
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
    """A list of Argilla's responses that pandas wrote into a CSV cell."""
    if ".responses" not in name or not value:
        return value
    values = parse_list(value)
    if values is None and "{" not in value:  # objects are spans or rankings, and no labels
        raise UserError(f"The {name!r} cell {listed([value])} is not a list.")
    return values
