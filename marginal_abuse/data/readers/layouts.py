"""`Layout`, and the general ways to bring a table into it: one row for each answer.

These are a column for each rater, item or class, numbered groups of columns, a 0/1 column for each
option, and votes nested inside a record. The exports of particular labelling tools are in `tools`.

A role is what a column holds: the `item`, `rater`, `label` or `text`. A name that starts with a
space, such as `DROPPED`, is one of the internal columns in `data/columns.py`.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, combinations
from typing import Any

import numpy as np
import polars as pl

from marginal_abuse.data.columns import (
    COLUMN,
    DROPPED,
    HEADING,
    ITEM,
    NAMES,
    ROLES,
    ROW,
    glob_form,
    globbed_columns,
    last_part,
    matching_columns,
    named_by,
    named_column,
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
    check_shape,
    check_size,
    flatten,
    is_blank,
    is_objects,
    lower,
    nulls,
)
from marginal_abuse.data.source import Source, as_list, flag
from marginal_abuse.errors import UserError, listed

ColumnsByRole = dict[str, list[str]]

NOT_RATED = "not rated"
_VOTE_FIELDS = "annotations|annotators|raters|workers|votes|labels|ratings|judge?ments|responses"


@dataclass
class Layout:
    """A table of strings with a row for each answer, and one for each item that has none.

    Attributes:
        rows: The table.
        roles: The columns that could be the `item`, `rater`, `label` or `text`, where the layout
            knows. Other roles are guessed from the usual names, and the user's word beats both.
        internal: Columns that describe an answer or the tool, and never the item.
        classes: The settings `positive` and `negative`, if the tool itself says what its labels
            mean.
        built: The roles whose columns are built already, each with where it came from.
        tool: The name of the labelling tool's format, if it is one.
        wording: Each column's question, if a survey has them below its header.
    """

    rows: pl.DataFrame
    roles: ColumnsByRole = field(default_factory=dict)
    internal: Sequence[str] = ()
    classes: dict[str, str] | None = None
    built: dict[str, str] = field(default_factory=dict)
    tool: str | None = None
    wording: Row = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        """The columns that came with the data."""
        return user_columns(self.rows.columns)

    def build(self, role: str, values: pl.Series, origin: Iterable[str] = ()) -> None:
        """Add `values` as a role's internal column.

        `origin` names the columns that they were made from. Without it, they came from the header.
        """
        self.rows = self.rows.with_columns(values.alias(f" {role}"))
        self.built[role] = listed(origin, 12) or "the header"


def joint_id(parts: Iterable[pl.Series]) -> pl.Series:
    """Return each row's cells in several columns, joined by ` | `. Null if they are all empty."""
    cells = [part.fill_null("") for part in parts]
    empty = pl.all_horizontal(map(is_blank, cells))
    return pl.select(pl.when(~empty).then(pl.concat_str(cells, separator=" | "))).to_series()


def mark_dropped(table: pl.DataFrame, which: pl.Series, reason: str | pl.Series) -> pl.DataFrame:
    """Return the table with `reason` in `DROPPED`, in the rows where the mask `which` is true.

    Such a row gives no vote. One that has a reason already keeps it.
    """
    before = table.get_column(DROPPED, default=None)
    return table.with_columns(
        pl.coalesce(before, pl.when(which).then(pl.lit(reason))).alias(DROPPED)
    )


# Roles that take several columns


def combine_columns(layout: Layout, source: Source, voting: bool) -> None:
    """Give the layout one column for each role for which the settings name several.

    The layout is changed in place. `voting` says whether votes are read, or only texts.
    """
    table = layout.rows
    names = layout.names
    keys = [key for key in as_list(source.item, names) if key != "none" and "*" not in key]
    if len(keys) > 1 or (source.items and keys):
        layout.build("item", joint_id(table[named_column(names, "item", k)] for k in keys), keys)
    globs: dict[str, Any] = {
        role: glob
        for role in ROLES
        if isinstance(glob := getattr(source, role), str) and "*" in glob and glob not in names
    }
    if voting and not globs and isinstance(source.label, str):
        options = _option_columns(layout, source.label)
        if (answers := merge_options(table, options, source)) is not None:
            layout.build("label", answers, options)
            layout.internal = [*layout.internal, *options]
            return
    differs = (table[name].n_unique() > 1 for name in without(names, layout.internal))
    if layout.tool == "mturk" and source.items and not source.item and any(differs):
        raise UserError(
            "The HITs in this Mechanical Turk file have different inputs, so one column may hold "
            "several items. If so, give --item HITId. If each column is one item in every HIT, "
            "give --item none."
        )
    if wide := source.items or (voting and (source.raters or source.counts)):
        globs["label"] = wide  # each of these columns holds labels
    elif globs.keys() == {"label"} and voting:
        raise UserError(
            f"`label` is the pattern {source.label!r}, so `rater`, `item` or `text` must be a "
            "pattern too. If each of these columns is a rater or an item, give the pattern as "
            "--raters or --items. If each counts the votes for a class, give it as --counts. If "
            "each is an option of one question, leave out the *. If several questions each have a "
            "column for each seat, list their patterns and add --rater none."
        )
    if len(table) and (source.items or globs.keys() & {"item", "text"} or (voting and globs)):
        groups = {role: _matches(layout, role, globs[role], source) for role in globs}
        if source.raters and voting and source.asks:
            refuse_counts(table, groups["label"])
        _melt(layout, _paired(groups, globs) if len(groups) > 1 else groups, source)


def _melt(layout: Layout, groups: ColumnsByRole, source: Source) -> None:
    """Turn groups of columns into rows, in place: `label_1` and `label_2` become two rows.

    `groups` has each role's columns, with partners at the same position. A position whose cells are
    all empty gives no row. A row with no filled position stays, marked as `NOT_RATED`.
    """
    table = layout.rows
    labels = groups.get("label", [])
    cells = {role: pl.concat(table[group]) for role, group in groups.items()}
    empty = np.all([*map(is_blank, cells.values())], axis=0).reshape(-1, len(table))
    unrated = empty.all(axis=0)
    empty[0, unrated] = False  # such a row stays, so that it is counted
    row, place = np.nonzero(~empty.T)
    rest = table.with_row_index(ROW).drop(pl.selectors.by_name({*chain(*groups.values())}))
    check_size(len(row), "votes in a wide table")
    check_shape(len(row), rest.width)

    layout.rows = mark_dropped(rest[row], pl.Series(unrated[row]), NOT_RATED)
    for role, group in groups.items():
        layout.build(role, cells[role][place * len(table) + row], group)
    if "rater" in groups:
        layout.rows = layout.rows.with_columns(pl.Series(COLUMN, groups["rater"])[place])
    if "text" in groups:  # where texts are numbered, the tool's own id is that of a page of items
        layout.roles["item"] = []
    if not (source.items or source.raters or source.counts):
        layout.rows = layout.rows.drop(ROW)
    elif labels:
        items = heads = pl.Series(HEADING, labels)[place]
        layout.rows = layout.rows.with_columns(heads)
        if source.raters:
            layout.build("rater", heads)
    if source.items:
        if "item" in layout.built:  # the same columns may hold other items in other rows
            items = layout.rows[ITEM] if "item" in groups else joint_id([layout.rows[ITEM], heads])
        layout.build("item", items)
        layout.roles["text"] = []  # no one column holds the texts of all items
        # In Google Forms, a column's name is its question.
        if not source.text and (layout.wording or any(name.count(" ") > 1 for name in labels)):
            layout.build("text", heads.replace(layout.wording))


def _matches(layout: Layout, role: str, glob: str, source: Source) -> list[str]:
    """Return the columns that a role's glob matches, apart from those that have another role."""
    names = layout.names
    # A tool's questions come first, since the columns for their options may match too.
    questions = layout.roles.get(role, []) if role == "label" else []
    matches = globbed_columns(questions, glob) or globbed_columns(names, glob)
    spared = []
    for key in (*as_list(source.item, names), source.rater, source.text):
        if key and "*" not in key:
            spared += matching_columns(matches, key)
    if len(matches) == len(names):
        for other in ["rater"] if source.items else ["item", "text"]:
            spared += usual_columns(names, other)
    # A rater may be absent from one file, but a class that is left out would skew every item.
    is_partial = source.counts and not all(named_by(names, glob))
    if is_partial or not (matches := without(matches, spared)):
        raise UserError(f"No column matches {glob!r}. The columns are {listed(names, 30)}.")
    if twice := [n[:-4] for n in matches if n.endswith(" (2)") and n[:-4] in matches]:
        raise UserError(
            f"More than one column is named {listed(twice)}, which may be "
            "for one rater or item, or for several. Give each column its own name, in a header."
        )
    return matches


def _paired(groups: ColumnsByRole, globs: dict[str, str]) -> ColumnsByRole:
    """Return each role's columns, ordered so that partners are at the same position.

    `globs` has each role's pattern. Partners, such as `coder_2` and `rude_2`, have the same part of
    their names matched by its wildcards.
    """
    keyed = {}  # each role's columns, by the part of the name that the glob's wildcards match
    for role, names in groups.items():
        fixed = re.split(r"\*|\?|\[[^]]*\]", glob_form(globs[role]))
        keyed[role] = {
            glob_form(name).removeprefix(fixed[0]).removesuffix(fixed[-1]).strip("_.-"): name
            for name in names
        }
    leader = keyed.get("label") or next(iter(keyed.values()))
    for role in groups:
        if lonely := without(leader, keyed[role]):
            raise UserError(
                f"{listed(map(leader.get, lonely))} has no partner among the columns for `{role}`: "
                f"{listed(groups[role])}. Columns are paired by what the * matches."
            )
    return {role: [keyed[role][key] for key in leader] for role in groups}


def refuse_counts(table: pl.DataFrame, labels: list[str]) -> None:
    """Refuse columns that count the votes for each class, if one of them is among `labels`.

    They are neighbours, hold whole numbers, and add up to a constant or to another column. So may
    raters' grades, but those rise together, whereas one class's count rises as another's falls.
    """
    sample = table.remove(table.to_series().str.contains(NAMES["summary row"]))[:1000]
    numbers = sample.cast(pl.Float64, strict=False).to_numpy().T
    whole = np.flatnonzero((numbers > 0).any(axis=1) & ~(numbers % 1 > 0).any(axis=1))[:40]
    for start, end in combinations(range(len(whole) + 1), 2):
        run = whole[start:end]
        counts = np.nan_to_num(numbers[run])
        total = counts.sum(axis=0)
        compete = (
            total.var() < 0.9 * counts.var(axis=1).sum() and counts.max() > 1 and len(total) > 2
        )
        # With gaps, these may be the grades of raters who took turns, beside their sum.
        if compete and (not total.var() or (numbers == numbers[run].sum(axis=0)).all(axis=1).any()):
            names = table[:, run].columns
            if set(names) & set(labels):
                raise UserError(
                    f"The columns {listed(names, 20)} add up to a constant or to another column, "
                    "so each counts the votes for one class, and none is a rater or a label. In "
                    f"place of --raters or --label, give {flag('counts', names)}, and name those "
                    "to flag with --positive. If they only happen to add up, give --doubts ignore."
                )


# Ticked options


def _option_columns(layout: Layout, question: str) -> dict[str, str]:
    """Return {column: option} for a question's columns, such as `tone.rude` or `tone [rude]`.

    There are none if the question has a column itself, as `OUTPUT:hate` beside `OUTPUT:hate_race`.
    """
    names = layout.names
    stem = re.escape(question.rstrip("._: "))
    pattern = rf"(?is)(?:\w+[.:])?{stem}(?: ?\[(.+)\]|(?::+|[._/ =-]) ?(.+))"
    options = {name: hit[1] or hit[2] for name in names if (hit := re.fullmatch(pattern, name))}
    others = without(layout.roles.get("label", names), options)
    return {} if plain(question) in map(plain, [*names, *map(last_part, others)]) else options


def merge_options(table: pl.DataFrame, options: dict[str, str], source: Source) -> pl.Series | None:
    """Return each row's ticked options, joined by `AND`, from a 0/1 column for each option.

    `options` is {column: option}. Return None if there are fewer than two, or they are not 0/1.
    """
    if len(options) < 2:
        return None
    ticked = []
    written = pl.Series([False])
    for name, option in options.items():
        cells = lower(table[name])
        # A ticked cell may also repeat its option, or the number in one such as `scale_3`.
        ticks = cells.is_in(
            {*NAMES["ticked"], option.lower(), option.rpartition("_")[2]} - {"0", ""}
        )
        if not (ticks | cells.is_in(NAMES["unticked"])).all():
            return None
        ticked.append(pl.when(ticks).then(pl.lit(option)))
        written |= (cells != "") & ~ticks
    answers = pl.select(pl.concat_str(ticked, separator=AND, ignore_nulls=True)).to_series()
    # Where unticked options are written out, a row of empty cells was never asked.
    return _or_nothing(answers, written | (answers != "") | (not written.any()), source, 0.25)


def with_unticked(
    table: pl.DataFrame, questions: Sequence[str], source: Source, seldom: float = 0.5
) -> pl.DataFrame:
    """Return the table with `NOTHING_TICKED` where a rater saw check boxes and left them empty.

    `questions` names the columns of answers to look at. `seldom` is as in `_or_nothing`.

    A follow-up question was hidden by an answer to another if nobody who gave that answer ticked
    anything, and that is no chance: it explains every gap, or five ticks were to be expected.
    """
    submitted = table.get_column(DROPPED, default=nulls(len(table))).is_null()
    answers = [table[name].replace(["", NOTHING_TICKED], None) for name in questions]
    gates = [gate for gate in answers if gate.n_unique() <= min(10, len(gate) / 2)][:20]
    for given in answers:
        ticked = given.is_not_null()
        seen = submitted
        for gate in [] if NOTHING_TICKED in str(source.negative) else gates:
            shown = gate.is_in(gate.filter(ticked).implode()).fill_null(True)
            if int((~shown).sum()) * given.count() >= 5 * len(table) or shown.equals(
                ticked | ~submitted
            ):
                seen &= shown
        kept = table[given.name].set(submitted & ~seen, None)
        table = table.with_columns(_or_nothing(kept, seen, source, seldom))
    return table


def _or_nothing(answers: pl.Series, asked: pl.Series, source: Source, seldom: float) -> pl.Series:
    """Return the answers, with `NOTHING_TICKED` in the empty ones if the options are boxes.

    Exports do not say whether options were check boxes or radio buttons, where nothing ticked is
    no answer. They count as boxes if an answer ticks several, if every option is positive, or if
    more than the share `seldom` tick none and no option is a `no` or a number. `asked` marks the
    rows whose rater saw the question, and only those are filled.
    """
    unticked = asked & is_blank(answers)
    options = set(lower(answers.filter(asked & ~unticked).unique()))
    positive, negative, grades = (
        set(map(str.lower, as_list(setting, options)))
        for setting in (source.positive, source.negative, source.grades)
    )
    if options and options <= grades and NOTHING_TICKED not in grades:
        return answers  # a scale is no set of boxes, however few answer it
    has_negative = any(re.fullmatch(r"no|false|-?[0-9.]+", option) for option in options)
    are_boxes = (
        re.search(f"[|{AND}]", "".join(options))
        or NOTHING_TICKED in negative
        or source.options
        or (not has_negative and unticked.sum() > seldom * int(asked.sum()))
        or (options and options <= positive)
    )
    return answers.set(unticked, NOTHING_TICKED) if are_boxes else answers


# Votes inside a record


def nested_record(record: Record, source: Source) -> tuple[Row, list[Record]]:
    """Return the item's cells, and a list with each vote's, from a record that holds its votes."""
    votes_in = held_votes(record, source)
    if len(votes_in) > 1 and source.label:
        parts = ".".join(as_list(source.label, votes_in)).split(".")
        votes_in = {name: votes_in[name] for name in votes_in if name in parts} or votes_in
    if len(votes_in) > 1:
        raise UserError(
            f"The votes could be in any of {listed(votes_in)}. "
            f"Choose one with the `label` setting, as in '{next(iter(votes_in))}.label'."
        )
    holders = list(votes_in)
    votes = [flatten(v, f"{name}.") for name in votes_in for v in votes_in[name]]
    if not votes_in and (holders := rater_lists(record, source)):
        holders += [
            n for n in record if isinstance(record[n], list) and with_role([n], "label", source)
        ]
        votes = [*map(flatten, by_vote({name: record[name] for name in holders}, record))]
    return flatten({n: record[n] for n in without(record, holders) if record[n] != []}), votes


def held_votes(record: Record, source: Source) -> dict[str, list[Record]]:
    """Return {field: its votes, as a record each}, for the fields of a record that hold votes.

    Such a field is a list of objects, an object of parallel lists, or an object by rater.
    """
    votes_in = {}
    for name, part in record.items():
        if not (isinstance(part, list | dict) and part):
            continue
        usual = re.fullmatch(_VOTE_FIELDS, plain(name)) or name in as_list(source.label, [name])
        if isinstance(part, list):
            if is_objects(part) and any(
                with_role(vote, "rater", source) or (usual and "id" in vote) for vote in part
            ):
                votes_in[name] = part
        elif all(isinstance(v, list) for v in part.values()) and with_role(part, "rater", source):
            votes_in[name] = by_vote(part, record)
        elif usual and not source.raters:
            votes_in[name] = [
                {"rater": rater, **(vote if isinstance(vote, dict) else {"label": vote})}
                for rater, vote in part.items()
                if vote is not None
            ]
    return votes_in


def rater_lists(record: Record, source: Source) -> list[str]:
    """Return the fields that list the raters, where a record has its labels in a parallel list."""
    return [
        name
        for name, part in record.items()
        if isinstance(part, list)
        and part
        and not is_objects(part)
        and with_role([name], "rater", source)
    ]


def by_vote(lists: dict[str, list[Any]], record: Record) -> list[Record]:
    """Return a dict for each vote, with its value from each of the parallel `lists`.

    The first list has the raters. `record` only serves to name the item in an error.
    """
    raters, *others = map(len, lists.values())
    if unequal := set(others) - {raters}:
        item = next(map(record.get, usual_columns(record, "item")), None)
        raise UserError(f"Item {item!r} has {raters} raters but {min(unequal)} labels.")
    return [{name: lists[name][place] for name in lists} for place in range(raters)]


def with_role(names: Collection[str], role: str, source: Source) -> list[str]:
    """Return those of `names` that the user gave for a role, or else that are usual for it.

    Failing both, a plural of a usual name counts.
    """
    given = as_list(getattr(source, role), names)
    if named := [name for key in given for name in matching_columns(names, key.split(".")[-1])]:
        return named
    singular = {str(name).removesuffix("s"): name for name in names}
    return usual_columns(names, role) or [singular[name] for name in usual_columns(singular, role)]
