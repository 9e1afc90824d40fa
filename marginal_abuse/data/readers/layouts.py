"""`Layout`, and the general ways to bring a table into it: one row for each answer.

These are a column for each rater or item, numbered groups of columns, a 0/1 column for each option,
and votes nested inside a record. The exports of particular labelling tools are in `tools`.
"""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import polars as pl

from marginal_abuse.data.columns import (
    COLUMN,
    DROPPED,
    ITEM,
    ROLES,
    ROW,
    glob_form,
    globbed_columns,
    matching_columns,
    named_column,
    plain,
    user_columns,
    usual_columns,
)
from marginal_abuse.data.readers.cells import (
    AND,
    NOTHING_TICKED,
    Record,
    Row,
    check_shape,
    flatten,
    is_blank,
    is_objects,
    lower,
    stacked,
)
from marginal_abuse.data.source import Source, as_list
from marginal_abuse.errors import UserError, listed

logger = logging.getLogger(__name__)

NOT_RATED = "not rated"
_VERDICT = re.compile(r"(?i)(?<![a-z])(gold|maj|majority|final|consensus|truth|mean|avg)(?![a-z])")
_TICKED = ["true", "1", "1.0", "1,0", "yes", "on", "x", "checked"]
_UNTICKED = ["", "false", "0", "0.0", "0,0", "no", "off", "unchecked", "na", "nan"]
_VOTE_FIELDS = "annotations|annotators|raters|workers|votes|labels|ratings|judge?ments|responses"


@dataclass(frozen=True)
class Layout:
    """A table of strings with a row for each answer, and one for each item that has none.

    Attributes:
        rows: The table.
        roles: The columns that could be the `item`, `rater`, `label` or `text`, where the layout
            knows. Other roles are guessed from the usual names, and the user's word beats both.
        internal: Columns that describe an answer or the tool, and never the item.
        classes: The positive and negative values of the layout's own question, if it has any.
        built: The roles whose columns are built already, each with where it came from.
        tool: The name of the labelling tool's format, if it is one.
    """

    rows: pl.DataFrame
    roles: dict[str, list[str]] = field(default_factory=dict)
    internal: Sequence[str] = ()
    classes: tuple[list[str], list[str]] | None = None
    built: dict[str, str] = field(default_factory=dict)
    tool: str | None = None


def filled_columns(table: pl.DataFrame, questions: Sequence[str]) -> list[str]:
    """Return those of the columns that have something in a cell."""
    return [name for name in questions if not is_blank(table[name]).all()]


def likely_text(fields: Sequence[str]) -> list[str]:
    """Return the fields with a text's usual name, or else the only one that is no id."""
    others = [name for name in fields if not usual_columns([name], "item")]
    others = [name for name in others if not name.startswith("metadata.")]
    return usual_columns(fields, "text") or (others if len(others) == 1 else [])


def joint_id(parts: Sequence[pl.Series]) -> pl.Series:
    """Return one id from several columns. It is null if they are all empty."""
    cells = [part.fill_null("") for part in parts]
    empty = pl.all_horizontal(map(is_blank, cells))
    return pl.select(pl.when(~empty).then(pl.concat_str(cells, separator=" | "))).to_series()


def mark_dropped(table: pl.DataFrame, which: pl.Series | pl.Expr, reason: str) -> pl.DataFrame:
    """Return the table with these rows marked as skipped, unless they have a reason already."""
    before = pl.col(DROPPED) if DROPPED in table.columns else pl.lit(None, pl.String)
    return table.with_columns(before.fill_null(pl.when(which).then(pl.lit(reason))).alias(DROPPED))


# Roles that take several columns


def combine_columns(layout: Layout, source: Source, voting: bool) -> Layout:
    """Return the layout with one column for each role for which the settings name several."""
    table, names = layout.rows, user_columns(layout.rows.columns)
    keys = [key for key in as_list(source.item, names) if key != "none" and "*" not in key]
    if len(keys) > 1 or (source.items and keys):
        parts = [table[named_column(names, "item", key)] for key in keys]
        layout = _with_role_column(layout, "item", joint_id(parts), keys)
    given = {role: getattr(source, role) for role in ROLES}
    globs = {r: g for r, g in given.items() if isinstance(g, str) and "*" in g and g not in names}
    question = source.label if voting and not globs else None
    if isinstance(question, str) and plain(question) not in map(plain, names):
        options = _option_columns(names, question)
        # `OUTPUT:hate` is the question `hate` itself, even beside `OUTPUT:hate_race` and the like.
        others = [name for name in layout.roles.get("label", names) if name not in options]
        ends = [plain(re.split("[.:]", name)[-1]) for name in others]
        is_a_column = plain(question) in ends
        if not is_a_column and (answers := merge_options(table, options, source)) is not None:
            layout = _with_role_column(layout, "label", answers, list(options))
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
    return _melt(layout, _paired(found, globs) if len(found) > 1 else found, source)


def _melt(layout: Layout, taken: dict[str, list[str]], source: Source) -> Layout:
    """Return the layout with a row for each filled cell of the columns that `taken` gives."""
    table, labels, wording = layout.rows, taken.get("label", []), None
    is_qualtrics = layout.tool == "qualtrics" and labels and len(table) > 1
    if is_qualtrics and "responseid" in (plain(cell or "") for cell in table.row(0)):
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

    rows = mark_dropped(
        rest[row] if rest.width else row.to_frame(ROW), unrated.gather(row), NOT_RATED
    )
    if "rater" in taken:
        rows = rows.with_columns(pl.Series(COLUMN, taken["rater"]).gather(place))
    if source.raters or source.items:
        rows = rows.with_columns(row.alias(ROW))
    # Where texts are numbered, the tool's own id is that of a page of items.
    roles = dict(layout.roles, item=[]) if "text" in taken else dict(layout.roles)
    roles |= {"text": []} if source.items else {}  # no one column holds the texts of all items
    layout = replace(layout, rows=rows, roles=roles)
    for role, group in taken.items():
        layout = _with_role_column(layout, role, cells[role].gather(kept), group)
    if source.raters or source.items:
        heads = pl.Series(labels).gather(place)
        # The same columns may hold other items in other rows.
        if source.items and "item" in layout.built:
            heads = layout.rows[ITEM] if "item" in taken else joint_id([layout.rows[ITEM], heads])
        layout = _with_role_column(layout, "item" if source.items else "rater", heads, [])
    if source.items and wording is not None and not source.text:
        layout = _with_role_column(layout, "text", wording.gather(place), [])
    if source.raters and (verdicts := [name for name in labels if _VERDICT.search(name)]):
        logger.warning(
            f"The column {listed(verdicts)} is read as a rater, but is named like a summary of "
            "the others. If it is one, give --raters a pattern that does not match it."
        )
    return layout


def _with_role_column(layout: Layout, role: str, values: pl.Series, group: list[str]) -> Layout:
    """Return the layout with a role's column, which was built from the columns in `group`."""
    rows = layout.rows.with_columns(values.alias(f" {role}"))
    origin = listed(group, 12) or "the header"
    return replace(layout, rows=rows, built=layout.built | {role: origin})


def _matches(layout: Layout, role: str, glob: str, source: Source) -> list[str]:
    """Return the columns that a role's glob matches, apart from those that have another role."""
    names = user_columns(layout.rows.columns)
    # A tool's questions come first, since the columns for their options may match too.
    known = layout.roles.get(role, []) if role == "label" else []
    found = globbed_columns(known, glob) or globbed_columns(names, glob)
    named = [key for key in (*as_list(source.item, names), source.rater, source.text) if key]
    spared = [n for key in named if "*" not in key for n in matching_columns(found, key)]
    if len(found) == len(names):
        keys = ("rater",) if source.items else ("item", "text")
        spared += [name for key in keys for name in usual_columns(names, key)]
    if not (found := [name for name in found if name not in spared]):
        raise UserError(f"No column matches {glob!r}. The columns are {listed(names, 30)}.")
    if twice := [n[:-4] for n in found if n.endswith(" (2)") and n[:-4] in found]:
        raise UserError(
            f"More than one column is named {listed(twice)}, which may be for one rater or item, "
            "or for several. Give each column its own name."
        )
    return found


def _paired(found: dict[str, list[str]], globs: dict[str, str]) -> dict[str, list[str]]:
    """Return each role's columns, ordered so that partners are at the same position."""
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
    """Return the part of a name that a glob's wildcards match."""
    fixed = re.split(r"\*|\?|\[[^]]*\]", glob_form(glob))
    return glob_form(name).removeprefix(fixed[0]).removesuffix(fixed[-1]).strip("_.-")


# Ticked options


def _option_columns(names: Sequence[str], question: str) -> dict[str, str]:
    """Return the option in each column such as `tone.rude`, `tone:::rude` or `tone [rude]`."""
    stem = re.escape(question.rstrip("._: "))
    pattern = re.compile(rf"(?is)(?:\w+[.:])?{stem}(?: ?\[(.+)\]|(?::+|[._/ =-]) ?(.+))")
    return {name: found[1] or found[2] for name in names if (found := pattern.fullmatch(name))}


def merge_options(
    table: pl.DataFrame, options: Mapping[str, str], source: Source
) -> pl.Series | None:
    """Return one answer a row from a 0/1 column for each option; None if they are not 0/1."""
    cells = {option: lower(table[name]) for name, option in options.items()}
    # A ticked cell may also repeat its option, or the number in one such as `scale_3`.
    marks = {o: {*_TICKED, o.lower(), o.rpartition("_")[2]} - {"0", ""} for o in cells}
    ticks = {option: part.is_in(marks[option]) for option, part in cells.items()}
    if len(cells) < 2 or not all((ticks[o] | cells[o].is_in(_UNTICKED)).all() for o in cells):
        return None
    ticked = [pl.when(which).then(pl.lit(option)) for option, which in ticks.items()]
    answers = pl.select(pl.concat_str(ticked, separator=AND, ignore_nulls=True)).to_series()
    # Where unticked options are written out, a row of empty cells was never asked.
    written = pl.select(pl.any_horizontal((cells[o] != "") & ~ticks[o] for o in cells)).to_series()
    return _or_nothing(answers, written | ~is_blank(answers) | (not written.any()), source, 0.25)


def with_unticked(table: pl.DataFrame, questions: Sequence[str], source: Source) -> pl.DataFrame:
    """Return the table with `NOTHING_TICKED` where a tool left a row of check boxes empty."""
    asked = table[DROPPED].is_null() if DROPPED in table.columns else pl.Series([True] * len(table))
    return table.with_columns(_or_nothing(table[name], asked, source, 0.5) for name in questions)


def _or_nothing(answers: pl.Series, asked: pl.Series, source: Source, seldom: float) -> pl.Series:
    """Return the answers, with `NOTHING_TICKED` in the empty ones if the options are boxes.

    Exports do not say whether options were check boxes or radio buttons, where nothing ticked is
    no answer. They count as boxes if an answer ticks several, if every option is positive, or if
    more than the share `seldom` tick none and no option is a `no` or a number.
    """
    unticked = asked & is_blank(answers)
    options = set(lower(answers.filter(asked & ~unticked).unique()))
    named = {value.lower() for value in as_list(source.negative)}
    grades = {value.lower() for value in as_list(source.grades)}
    if options and options <= grades and NOTHING_TICKED not in grades:
        return answers  # a scale is no set of boxes, however few answer it
    has_negative = any(re.fullmatch(r"no|false|-?[0-9.]+", option) for option in options)
    are_boxes = (
        any(AND in option for option in options)
        or NOTHING_TICKED in named
        or bool(source.options)
        or (not has_negative and unticked.sum() > seldom * int(asked.sum()))
        or (
            bool(options)
            and options <= {value.lower() for value in as_list(source.positive, options)}
        )
    )
    return answers.clone().scatter(unticked.arg_true(), NOTHING_TICKED) if are_boxes else answers


# Votes inside a record


def nested_record(record: Record, source: Source) -> tuple[Row, list[Row]]:
    """Return the item's fields and a row for each vote, from a record that holds its votes.

    They may be a list of objects, an object by rater, or parallel lists.
    """
    holders = vote_fields(record, source)
    item = next((record[key] for key in usual_columns(record, "item")), None)
    if holders and _is_plain_list(record[holders[0]]):
        lists = [name for name in record if isinstance(record[name], list)]
        holders += [name for name in lists if with_role([name], "label", source)]
        votes = [flatten(vote) for vote in by_vote({name: record[name] for name in holders}, item)]
    else:
        if len(holders) > 1 and source.label:
            parts = ".".join(as_list(source.label, holders)).split(".")
            holders = [name for name in holders if name in parts] or holders
        if len(holders) > 1:
            raise UserError(
                f"The votes could be in any of {listed(holders)}. "
                f"Choose one with the `label` setting, as in '{holders[0]}.label'."
            )
        votes = [flatten(v, f"{n}.") for n in holders for v in _votes(record[n], item, source)]
    fields = {name: value for name, value in record.items() if name not in holders and value != []}
    return flatten(fields), votes


def vote_fields(record: Record, source: Source) -> list[str]:
    """Return the fields that hold votes, or else those that list the raters."""
    filled = {name: part for name, part in record.items() if isinstance(part, list | dict) and part}
    return [name for name, value in filled.items() if _holds_votes(name, value, source)] or [
        name
        for name, value in filled.items()
        if _is_plain_list(value) and with_role([name], "rater", source)
    ]


def by_vote(lists: dict[str, list[Any]], item: object) -> list[Record]:
    """Return a record for each vote, from parallel lists of which the first has the raters."""
    raters, *others = map(len, lists.values())
    if unequal := [length for length in others if length != raters]:
        raise UserError(f"Item {item!r} has {raters} raters but {unequal[0]} labels.")
    return [dict(zip(lists, vote, strict=True)) for vote in zip(*lists.values(), strict=True)]


def with_role(names: Iterable[str], role: str, source: Source) -> list[str]:
    """Return the names that the user gave for a role, or else its usual names or their plurals."""
    given = [name.rpartition(".")[2] for name in as_list(getattr(source, role), names)]
    if found := [name for key in given for name in matching_columns(names, key)]:
        return found
    singular = {str(name).removesuffix("s"): name for name in names}
    return usual_columns(names, role) or [singular[name] for name in usual_columns(singular, role)]


def _is_plain_list(value: Any) -> bool:
    return isinstance(value, list) and not is_objects(value)


def _holds_votes(name: str, value: Any, source: Source) -> bool:
    if _is_plain_list(value):
        return False
    usual = bool(re.fullmatch(_VOTE_FIELDS, plain(name))) or name in as_list(source.label, [name])
    if isinstance(value, list):
        return any(with_role(vote, "rater", source) or (usual and "id" in vote) for vote in value)
    if all(isinstance(part, list) for part in value.values()) and with_role(value, "rater", source):
        return True
    return usual and not source.raters


def _votes(held: Any, item: object, source: Source) -> list[Record]:
    """Return a record for each vote in a field that holds votes."""
    if isinstance(held, list):
        return held
    if all(isinstance(part, list) for part in held.values()) and with_role(held, "rater", source):
        return by_vote(held, item)
    return [
        {"rater": rater, **(vote if isinstance(vote, dict) else {"label": vote})}
        for rater, vote in held.items()
        if vote is not None
    ]
