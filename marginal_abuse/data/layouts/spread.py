"""Roles that take several columns: one for each rater, item or option, or pairs by number."""

import logging
import re
from dataclasses import replace

import polars as pl

from marginal_abuse.data import columns
from marginal_abuse.data.columns import COLUMN, ITEM, ROW, own
from marginal_abuse.data.layouts import NOT_RATED, Layout, dropping, joined
from marginal_abuse.data.layouts.options import merge_options, option_columns
from marginal_abuse.data.source import Source, as_list
from marginal_abuse.data.tables.cells import check_shape, is_blank, stacked
from marginal_abuse.errors import UserError, listed

logger = logging.getLogger(__name__)

_VERDICT = re.compile(r"(?i)(?<![a-z])(gold|maj|majority|final|consensus|truth|mean|avg)(?![a-z])")


def one_column_a_role(layout: Layout, source: Source, voting: bool) -> Layout:
    """Where the settings name several columns for one role, combine them into one column."""
    table, names = layout.rows, own(layout.rows.columns)
    keys = [key for key in as_list(source.item, names) if key != "none" and "*" not in key]
    if len(keys) > 1 or (source.items and keys):
        parts = [table[columns.named_column(names, "item", key)] for key in keys]
        layout = _settle(layout, "item", joined(parts), keys)
    given = {role: getattr(source, role) for role in columns.ROLES}
    globs = {r: g for r, g in given.items() if isinstance(g, str) and "*" in g and g not in names}
    question = source.label if voting and not globs else None
    if isinstance(question, str) and columns.plain(question) not in map(columns.plain, names):
        options = option_columns(names, question)
        # `OUTPUT:hate` is the question `hate` itself, even beside `OUTPUT:hate_race` and the like.
        others = [name for name in layout.roles.get("label", names) if name not in options]
        ends = [columns.plain(re.split("[.:]", name)[-1]) for name in others]
        is_a_column = columns.plain(question) in ends
        if not is_a_column and (answers := merge_options(table, options, source)) is not None:
            layout = _settle(layout, "label", answers, list(options))
            return replace(layout, internal=[*layout.internal, *options])
    differs = (table[name].n_unique() > 1 for name in names if name not in layout.internal)
    if layout.tool == "mturk" and source.items and not source.item and any(differs):
        raise UserError(
            "The HITs in this Mechanical Turk file have different inputs, so one column may hold "
            "several items. If so, give --item HITId. If each column is one item in every HIT, "
            "give --item none."
        )
    if wide := source.items or (voting and source.raters):
        globs["label"] = wide
    elif globs.keys() == {"label"} and voting:
        raise UserError(
            f"`label` is the pattern {source.label!r}, so `rater`, `item` or `text` must be a "
            "pattern too. If each of these columns is a rater or an item, give the pattern as "
            "--raters or --items. If each is an option of one question, leave out the *."
        )
    holds_items = source.items or globs.keys() & {"item", "text"}
    if table.is_empty() or not (holds_items or (voting and globs)):
        return layout
    found = {role: _matches(layout, role, glob, source) for role, glob in globs.items()}
    return _spread(layout, _paired(found, globs) if len(found) > 1 else found, source)


def _spread(layout: Layout, taken: dict[str, list[str]], source: Source) -> Layout:
    """Give each filled cell a row of its own, so that there is one row for each vote."""
    table, labels, wording = layout.rows, taken.get("label", []), None
    is_qualtrics = layout.tool == "qualtrics" and labels and len(table) > 1
    if is_qualtrics and "responseid" in (columns.plain(cell or "") for cell in table.row(0)):
        wording, table = stacked(table[:1][labels]), table[1:]
    elif source.items and any(name.count(" ") > 1 for name in labels):  # as in Google Forms
        wording = pl.Series(labels)
    cells = {role: stacked(table[group]) for role, group in taken.items()}
    filled = pl.select(pl.any_horizontal(~is_blank(part) for part in cells.values())).to_series()
    unrated = pl.Series(filled.to_numpy().reshape(-1, len(table)).sum(axis=0) == 0)
    kept = pl.concat([filled.arg_true(), unrated.arg_true()])
    kept = kept.gather((kept % len(table)).to_numpy().argsort(kind="stable"))
    row, place = kept % len(table), kept // len(table)
    rest = table.drop(pl.selectors.by_name({name for group in taken.values() for name in group}))
    check_shape(len(kept), rest.width + len(cells))

    rows = dropping(rest[row] if rest.width else row.to_frame(ROW), unrated.gather(row), NOT_RATED)
    if "rater" in taken:
        rows = rows.with_columns(pl.Series(COLUMN, taken["rater"]).gather(place))
    if source.raters or source.items:
        rows = rows.with_columns(row.alias(ROW))
    # Where texts are numbered, the tool's own id is that of a page of items.
    roles = dict(layout.roles, item=[]) if "text" in taken else dict(layout.roles)
    roles |= {"text": []} if source.items else {}  # no one column holds the texts of all items
    layout = replace(layout, rows=rows, roles=roles)
    for role, group in taken.items():
        layout = _settle(layout, role, cells[role].gather(kept), group)
    if source.raters or source.items:
        heads = pl.Series(labels).gather(place)
        if (
            source.items and "item" in layout.settled
        ):  # the same columns hold other items in other rows
            heads = layout.rows[ITEM] if "item" in taken else joined([layout.rows[ITEM], heads])
        layout = _settle(layout, "item" if source.items else "rater", heads, [])
    if source.items and wording is not None and not source.text:
        layout = _settle(layout, "text", wording.gather(place), [])
    if source.raters and (verdicts := [name for name in labels if _VERDICT.search(name)]):
        logger.warning(
            f"The column {listed(verdicts)} is read as a rater, but is named like a summary of "
            "the others. If it is one, give --raters a pattern that does not match it."
        )
    return layout


def _settle(layout: Layout, role: str, values: pl.Series, group: list[str]) -> Layout:
    rows = layout.rows.with_columns(values.alias(f" {role}"))
    origin = listed(group, 12) or "the header"
    return replace(layout, rows=rows, settled=layout.settled | {role: origin})


def _matches(layout: Layout, role: str, glob: str, source: Source) -> list[str]:
    names = own(layout.rows.columns)
    # A tool's questions come first, since the columns for their options may match too.
    known = layout.roles.get(role, []) if role == "label" else []
    found = columns.globbed_columns(known, glob) or columns.globbed_columns(names, glob)
    named = [key for key in (*as_list(source.item, names), source.rater, source.text) if key]
    spared = [n for key in named if "*" not in key for n in columns.matching_columns(found, key)]
    if len(found) == len(names):
        keys = ("rater",) if source.items else ("item", "text")
        spared += [name for key in keys for name in columns.usual_columns(names, key)]
    if not (found := [name for name in found if name not in spared]):
        raise UserError(f"No column matches {glob!r}. The columns are {listed(names, 30)}.")
    if twice := [n[:-4] for n in found if n.endswith(" (2)") and n[:-4] in found]:
        raise UserError(
            f"More than one column is named {listed(twice)}, which may be for one rater or item, "
            "or for several. Give each column its own name."
        )
    return found


def _paired(found: dict[str, list[str]], globs: dict[str, str]) -> dict[str, list[str]]:
    """Each role's columns, in an order in which those that belong together are at one position."""
    keyed = {role: {_wild_part(name, globs[role]): name for name in found[role]} for role in found}
    leader = keyed.get("label") or next(iter(keyed.values()))
    for role, group in keyed.items():
        if lonely := [name for key, name in leader.items() if key not in group]:
            raise UserError(
                f"{listed(lonely)} has no partner among the columns for `{role}`: "
                f"{listed(found[role])}. Columns are paired by what the * matches."
            )
    return {role: [group[key] for key in leader] for role, group in keyed.items()}


def _wild_part(name: str, glob: str) -> str:
    fixed = re.split(r"\*|\?|\[[^]]*\]", columns.loose(glob))
    return columns.loose(name).removeprefix(fixed[0]).removesuffix(fixed[-1]).strip("_.-")
