"""Choose the columns of the item, rater, label and text, and check those that are guessed.

These four are the roles. `voting` says whether votes are read, or only texts. Names such as `ITEM`
are the internal columns in `data/columns.py`.
"""

import re

import numpy as np
import polars as pl

from marginal_abuse.data.columns import (
    COLUMN,
    DROPPED,
    FILE,
    HEADING,
    ITEM,
    KIND,
    LABEL,
    NAMES,
    RATER,
    ROLES,
    ROW,
    SPLIT,
    TEXT,
    filled,
    globbed_columns,
    matching_columns,
    named_column,
    named_context,
    only_column,
    plain,
    user_columns,
    usual_columns,
    without,
)
from marginal_abuse.data.readers.cells import (
    AND,
    NOTHING_TICKED,
    THEN,
    check_shape,
    check_size,
    lower,
    separated,
    trimmed,
)
from marginal_abuse.data.readers.layouts import Layout, joint_id, mark_dropped, refuse_counts
from marginal_abuse.data.source import Source, flag
from marginal_abuse.errors import UserError, listed

Roles = dict[str, str]  # for each role that has one, its column
Taken = dict[str, tuple[str, str]]  # for each role, its origin in words and an example value

_SAMPLE = 2000
_SENTENCE = r"\S\s+\S+\s+\S|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]{5}"
_DECIMAL_COMMA = r"^\s*-?[0-9]+,[0-9]+\s*$"  # `0,0` is one number
# A name's start and end, as in `r1_insult` or `Insult (Ann)`. `staff_1` may well be a rater.
_TWO_PARTS = (r"^(.*[\W_])[^\W_]+\W*$", r"[\W_](\pL[^\W_]*\W*)$")
_LIKE_A_CELL = r"^-?[0-9.]+$|(\S+\s+){2}"  # a number or a sentence
_ADVICE = {
    "item": " If each row is an item of its own, give --item none. If those are cells "
    "and not names, add a header first.",
    "rater": " If each rater has a column, give a pattern such as --raters 'label_[0-9]*'. If each "
    "rater has a row, give the items' columns as --items. If each file is one rater's, give "
    "--rater file. If columns count the votes for each class, list them as --counts. If nobody "
    "knows who gave the votes, set `rater` to none.",
    "label": " If each option has a 0/1 column, give the name that those columns start with.",
}


def find_roles(layout: Layout, source: Source, voting: bool, may_be_lone: bool = False) -> Roles:
    """Return {role: column name} for the roles that have a column.

    Votes need an item, a label and usually a rater. Unless `voting`, only a text is needed. If
    `may_be_lone`, a table with one label for each item needs no rater.
    """
    if voting and source.asks and not (layout.tool or layout.built):
        _check_header(layout.rows[layout.names])
    context = named_context(layout.names, source, strict=False)
    roles = {
        role: name
        for role in (ROLES if voting else ("item", "text"))
        if (name := _column(layout, role, source, context))
    }
    for role, name in roles.items():
        if role != "item" and name in context:
            raise UserError(f"The column {name!r} is the {role}, so it cannot be `context` too.")
    if "text" in roles and not (source.text or source.texts or "text" in layout.built):
        others = without(layout.names, {*roles.values(), *layout.internal, *context})
        _check_text(layout.rows, roles, others[:100], voting)
    if "text" in roles and (voting or _vote_columns(layout, source)):
        roles.setdefault("item", roles["text"])
    if voting and source.asks and not ("rater" in roles or layout.built):
        refuse_counts(
            layout.rows, [roles["label"]] if source.rater and "label" in roles else layout.names
        )
    is_needed = {
        "item": voting and (source.item != "none" or layout.tool),
        "rater": voting and not (source.rater in ("none", "file") or source.items),
        "label": voting,
        "text": not (voting or source.texts),
    }
    missing = without(filter(is_needed.get, ROLES), roles)
    if missing and not (may_be_lone and missing == ["rater"] and _is_lone(layout, roles, source)):
        raise UserError(
            f"Cannot tell which column holds the {missing[0]}; the columns are "
            f"{listed(layout.names, 30)}. Name it with the `{missing[0]}` setting "
            f"(--{missing[0]}).{_ADVICE.get(missing[0], '')}"
        )
    if (
        {"item", "rater"} <= roles.keys()
        and not source.rater
        and "rater" not in layout.roles | layout.built
    ):
        _check_rater(layout.rows[roles["rater"]], layout.rows[roles["item"]])
    return roles


def _is_lone(layout: Layout, roles: Roles, source: Source) -> bool:
    """Return whether a plain table has one row for nearly every item, and so one label.

    Unless the user named the label, no other column may hold the same values, as a rater's would.
    """
    rows = layout.rows
    key = roles.get("item")
    if layout.tool or layout.built or not key or rows[key].n_unique() < 0.9 * len(rows):
        return False
    others = [] if source.label else without(layout.names, [roles["label"], key])
    values = {"", None, *rows[roles["label"]]}
    return not any(set() < {*rows[name].unique()} - {"", None} <= values for name in others)


def select_roles(layout: Layout, roles: Roles, source: Source) -> pl.DataFrame:
    """Return the layout's rows, with the columns that the later steps of reading need.

    These are `ITEM`, `RATER`, `LABEL` and `TEXT` for the roles that were found, the data's further
    columns under their own names, and whichever of `SPLIT`, `DROPPED`, `FILE`, `COLUMN`, `ROW` and
    `KIND` the layout has.
    """
    table = layout.rows
    if "label" in roles and (HEADING in table or "rater" not in roles):
        table = _without_summaries(layout, roles["label"], source)
    names = layout.names
    context = named_context(names, source, strict=False)
    spent = {*roles.values(), *layout.internal}
    if "label" not in roles:
        spent.update(_vote_columns(layout, source))
    for given in filter(None, (source.split, source.time, source.group)):
        spent -= set(matching_columns(names, given))
    places = [name for name in (SPLIT, DROPPED, FILE, COLUMN, ROW, KIND) if name in table]
    columns = {f" {role}": table[name] for role, name in roles.items()}
    columns |= {name: table[name] for name in (*without(names, spent - set(context)), *places)}
    columns |= {name: table[name].str.replace_all(AND, "\n") for name in context}

    if roles.get("text", "").lower().endswith("tokens"):
        columns[TEXT] = columns[TEXT].str.replace_all(AND, " ")
    if "text" in roles and roles.get("item") == roles["text"]:
        columns[ITEM] = joint_id(columns[n] for n in (*context, TEXT)) if context else columns[TEXT]
    if ITEM in columns:
        columns[ITEM] = trimmed(columns[ITEM])
    if source.options and LABEL in columns and "label" not in layout.built and not layout.tool:
        columns[LABEL] = trimmed(columns[LABEL]).replace("", NOTHING_TICKED)
    rows = pl.DataFrame(columns)
    if source.counts and LABEL in rows:
        return _counted_votes(rows, table[HEADING])
    if LABEL in rows and (source.rater == "none" or RATER in rows):
        return _listed_votes(rows, source)
    return rows


def _listed_votes(rows: pl.DataFrame, source: Source) -> pl.DataFrame:
    """Return a row for each value in the lists of labels and raters, if they are several votes.

    They are if a list holds a label twice, as one person's choices never do, and if any raters are
    in lists of the same length. Otherwise the rows come back as they are.
    """
    column = rows[LABEL].unique()
    if "1,1" not in column or column.str.contains("[2-9]").any():  # else two votes, and not 1.1
        column = column.filter(~column.str.contains(_DECIMAL_COMMA))
    if any(len(set(cell.split(AND))) <= cell.count(AND) for cell in separated(column).values()):
        names = [LABEL] if source.rater == "none" else [LABEL, RATER]
        lists = [rows[name].replace(separated(rows[name])).str.split(AND) for name in names]
        sums = lists[0].cast(pl.List(float), strict=False).list.sum().to_numpy()
        if source.asks and len(sums) > 3 and sums.std() < 0.01 * sums.mean():
            raise UserError(
                "The lists in the label column all add up to the same, so they hold each class's "
                "count or share, and no votes. Give each class's count a column of its own, and "
                "list those as --counts. If the lists are votes, give --doubts ignore."
            )
        if (lengths := lists[0].list.len()).equals(lists[-1].list.len()):
            check_shape(int(lengths.sum()), rows.width)
            return rows.with_columns(lists).explode(names)
    return rows


def _without_summaries(layout: Layout, label: str, source: Source) -> pl.DataFrame:
    """Return the layout's rows, with those of totals and means marked as dropped.

    `label` is the column of labels. A column of totals or majorities is refused if a pattern took
    it in. A row's name is the first of its other cells that is filled.
    """
    table = layout.rows
    cells = table.with_columns(table[label].alias(LABEL))
    if HEADING not in table:  # then each file has one column of labels
        file = pl.col(FILE) if FILE in table else pl.lit("")
        cells = cells.with_row_index(ROW).with_columns(file.alias(HEADING))
    setting = "counts" if source.counts else "items" if source.items else "raters"
    if source.asks and re.search(r"[*[]", getattr(source, setting) or ""):
        headings = cells[HEADING]
        if summaries := set(headings.filter(_is_summary(cells, HEADING, pl.col(HEADING)))):
            raise UserError(
                f"The column {listed(sorted(summaries))} seems computed from the others. If so, "
                f"leave it out: {flag(setting, sorted(set(headings) - summaries))}. If it does "
                "hold votes, add it to that list."
            )
        if source.raters:
            _refuse_grid(headings.unique())
    others = [table[name].replace("", None) for name in without(layout.names, [label])[:5]]
    return mark_dropped(
        table, _is_summary(cells, ROW, pl.coalesce(*others, pl.lit(""))), "in a totals row"
    )


def _is_summary(cells: pl.DataFrame, line: str, name: pl.Expr) -> pl.Series:
    """Return which cells are in a row or column that is named like a summary and holds one.

    `cells` has each cell's `LABEL`, `ROW` and `HEADING`. `line` is `ROW` to judge rows, or
    `HEADING` to judge columns, and `name` gives the name of each cell's line.

    A summary holds a number that no vote has. Or else nearly each of its cells is a word that no
    vote has, or what its name says of the votes across it. The names are in `data/columns.yaml`.
    """
    cells = cells.with_columns(is_vote=~name.str.contains(NAMES[f"summary{line}"]))
    if cells["is_vote"].n_unique() < 2:
        return cells["is_vote"] & False
    across = HEADING if line == ROW else ROW
    is_vote = pl.col("is_vote")
    number = pl.col(LABEL).cast(pl.Float64, strict=False)
    votes = number.filter(is_vote)
    statistics = {
        "sum": number == votes.sum().over(across),
        "mean": number == votes.mean().over(across),
        "median": number == votes.median().over(across),
        "majority": 3 * is_vote.sum().over(across, LABEL) > is_vote.sum().over(across),
    }
    novel = ~is_vote.any().over(LABEL)
    is_as_named = (equal & name.str.contains(NAMES[key]) for key, equal in statistics.items())
    cells = cells.with_columns(lower(cells[LABEL])).select(
        line,
        is_vote,
        computed=novel & pl.col(LABEL).str.contains("[0-9]"),
        agrees=pl.any_horizontal(novel, *is_as_named).fill_null(False),
    )
    holds_one = pl.col("computed").any() | (pl.mean("agrees") > 0.8)
    return cells.select(~is_vote & holds_one.over(line)).to_series()


def _refuse_grid(names: pl.Series) -> None:
    """Refuse raters' columns that pair every one of some words with every one of some others."""
    starts, ends = (names.str.extract(part).drop_nulls().unique().sort() for part in _TWO_PARTS)
    if 1 < len(starts) < len(names) == len(starts) * len(ends):
        raise UserError(
            "The raters' columns may be the same people's answers to several questions. If so, "
            "give --rater none and a pattern for each question in place of --raters: either "
            f"{flag('label', starts + '*')} or {flag('label', '*' + ends)}. If each column is a "
            "rater, list them by name in --raters."
        )


def _counted_votes(rows: pl.DataFrame, classes: pl.Series) -> pl.DataFrame:
    """Return each row as often as its `LABEL` says, with its one of `classes` as the label.

    A row that gives no votes anyway, such as one of totals, stays one row.
    """
    counts = trimmed(rows[LABEL]).set(rows[DROPPED].is_not_null(), "1")
    if len(strays := classes.filter(~counts.str.contains(r"^[0-9]{1,9}([.,]0*)?$"))):
        raise UserError(
            f"The column {listed(strays[:1])} holds more than whole numbers, so it does not count "
            "votes. Correct it, or leave it out of --counts."
        )
    times = counts.str.extract("([0-9]+)").cast(pl.Int64)
    check_size(n_votes := int(times.sum()), "votes by unknown raters")
    check_shape(n_votes, rows.width)
    return rows.with_columns(classes.alias(LABEL))[np.arange(len(rows)).repeat(times)]


def examples(layout: Layout, roles: Roles) -> Taken:
    """Return {role: (where it was taken from, in words; its first filled value)}, to log."""
    taken = {}
    for role in filter(roles.get, ROLES):
        name = roles[role]
        value = next(iter(filled(layout.rows[name][:_SAMPLE])), "")
        made = layout.built.get(name[1:], f"the {layout.tool} format")
        origin = made if name.startswith(" ") else repr(name)
        taken[role] = (origin, value[:200].replace(AND, ", ").replace(THEN, "/"))
    return taken


def _column(layout: Layout, role: str, source: Source, context: list[str]) -> str | None:
    """Return the user's column for a role, else the layout's, else the one with a usual name.

    Return its name, or None if there is none. The `context` columns are never guessed.
    """
    names = layout.names
    known = layout.roles.get(role)
    given = getattr(source, role)
    if role in layout.built:
        return f" {role}"
    if given not in names and (given == "none" or (role, given) == ("rater", "file")):
        return None
    is_elsewhere = role == "text" and source.texts  # the second file's texts replace these
    if given:
        if is_elsewhere and not matching_columns(names, given):
            return None
        return named_column(
            matching_columns(user_columns(known or []), given) or names, role, given
        )
    if known is None:
        # A column that the user gave one role has no other, but the item may be the text.
        others = ("rater", "label") if role in ("item", "text") else ROLES
        named = {plain(str(getattr(source, other) or "")) for other in others} - {""}
        free = without(names, {*layout.internal, *context})
        known = usual_columns((name for name in free if plain(name) not in named), role)
        if role == "item" and len(known) > 1 and usual_columns(names, "rater"):
            # An id that never repeats only numbers the votes.
            known = [name for name in known if layout.rows[name].is_duplicated().any()] or known
        if is_elsewhere:
            known = known[:1]
    return only_column([name for name in without(known, context) if name in layout.rows], role)


def _vote_columns(layout: Layout, source: Source) -> list[str]:
    """Return the columns of raters and labels, for a caller that reads only texts.

    The list is empty unless the table holds votes. If the texts were built from several columns, it
    is just `TEXT`.
    """
    names = layout.names
    if wide := source.raters or source.counts:
        return globbed_columns(names, wide)
    if "text" in layout.built:
        return [TEXT]
    raters = source.rater and matching_columns(names, source.rater)
    raters = raters or layout.roles.get("rater") or usual_columns(names, "rater")
    return raters and raters + usual_columns(names, "label")


def _check_header(rows: pl.DataFrame) -> None:
    """Refuse a table in which most columns' names are like the cells below them.

    The names 0, 1, 2 are those that pandas gives.
    """
    like_cells = [
        column
        for column in rows[:_SAMPLE]
        if column.name in column
        or (re.search(_LIKE_A_CELL, column.name) and _share(column, _LIKE_A_CELL) > 0.5)
    ]
    is_named = usual_columns(rows.columns, "item") or rows.columns[:2] == ["0", "1"]
    if 2 * len(like_cells) > rows.width and not is_named:
        raise UserError(
            f"It seems to have no header: its first row is {listed(rows.columns)}. Add a line "
            "above it that names each column, such as item, rater, label or text, with the file's "
            "own separator. If these are the columns' names, give --doubts ignore."
        )


def _check_text(rows: pl.DataFrame, roles: Roles, others: list[str], voting: bool) -> None:
    """Refuse a guessed text column if one of the `others` may be the text, such as a reply to it.

    A column of codes is no text, so it is moved in `roles` to the role of item.
    """
    name = roles["text"]
    is_plain = plain(name) == "text"
    reply = "reply" if is_plain else "(reply|response|comment)"
    rivals = [n for n in others if re.fullmatch(f"(?i)(.*[.:])?{reply}.?(text|body)?", n)]
    rivals = [n for n in rivals if "reply" in n.lower() or not _is_note(rows, n, roles)]
    rivals += [n for n in others if n.startswith("text.") and name.startswith("text.")]
    rivals = [other for other in rivals if _share(rows[other], rf"\S\s\S|{_SENTENCE}") > 0.5]
    if _share(rows[name], rf"\S\s+\S|{_SENTENCE}") < 0.1 and (voting or not is_plain):
        rivals += [other for other in others if _share(rows[other], _SENTENCE) > 0.5]
        if not rivals and not is_plain and _share(rows[name], "[0-9]|://") > 0.9:
            roles.setdefault("item", roles.pop("text"))  # codes are not texts, but they may be ids
    if rivals:
        both = {n: f"{n!r} (such as {listed(rows[n].drop_nulls()[:1])})" for n in (name, *rivals)}
        raise UserError(
            f"The text could be in {' or '.join(both.values())}. Choose one with --text."
        )


def _is_note(rows: pl.DataFrame, name: str, roles: Roles) -> bool:
    """Return whether the column `name` holds raters' notes: a value for each vote.

    A rated text, by contrast, is shared by all of an item's raters.
    """
    if not roles.keys() >= {"item", "rater"}:
        return False
    table = rows.select(item=roles["item"], rater=roles["rater"], note=name)
    n_votes = table.n_unique(["item", "rater"])
    n_notes = table.n_unique(["item", "note"])
    return n_votes == table.n_unique() and n_notes > max(
        0.8 * n_votes, 1.5 * table.n_unique("item")
    )


def _check_rater(raters: pl.Series, items: pl.Series) -> None:
    """Refuse a guessed rater column that may be the text's author, or a turn in a dialogue."""
    is_vague = "user" in plain(raters.name)
    if not is_vague and _share(raters, _SENTENCE) < 0.5:
        return
    n_items = items.n_unique()
    n_raters = raters.n_unique()
    n_pairs = pl.DataFrame({"item": items, "rater": raters}).n_unique()
    if n_pairs == n_items and n_raters > 1 and len(raters) >= 1.5 * n_items:
        doubt = "it never differs within an item"
    elif _share(raters, r"(\S+\s+){4}") > 0.5:
        doubt = "it holds sentences"
    elif is_vague and n_pairs == n_raters and n_items >= 20:
        doubt = "none of its values comes with more than one item"
    else:
        return
    raise UserError(
        f"The column {raters.name!r} is named like a column of raters, but {doubt} (one value is "
        f"{listed(raters.drop_nulls()[:1])}). Name the raters' column with the `rater` setting "
        "(--rater), or set `rater` to none if nobody knows who gave the votes."
    )


def _share(column: pl.Series, pattern: str) -> float:
    """Return the share of cells that match, in a sample."""
    sample = column.gather_every(len(column) // _SAMPLE + 1)
    return int(sample.str.contains(pattern).sum()) / max(len(sample), 1)
