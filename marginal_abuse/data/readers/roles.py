"""Choose the columns of the item, rater, label and text, and check those that are guessed.

These four are the roles. `voting` says whether votes are read, or only texts. Names such as `ITEM`
are the internal columns in `data/columns.py`.
"""

import re

import polars as pl

from marginal_abuse.data.columns import (
    COLUMN,
    DROPPED,
    FILE,
    ITEM,
    KIND,
    LABEL,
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
from marginal_abuse.data.readers.cells import AND, NOTHING_TICKED, THEN, is_blank, trimmed
from marginal_abuse.data.readers.layouts import Layout, joint_id, mark_dropped
from marginal_abuse.data.source import Source
from marginal_abuse.errors import UserError, listed

Roles = dict[str, str]  # for each role that has one, its column
Taken = dict[str, tuple[str, str]]  # for each role, its origin in words and an example value

_SAMPLE = 2000
_SENTENCE = r"\S\s+\S+\s+\S|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]{5}"
_TOTALS = r"(?i)^\W*((grand )?totals?|sum|mean|average)\W*$"
_ADVICE = {
    "rater": " If each rater has a column, give a pattern such as --raters 'label_[0-9]*'. If each "
    "rater has a row, give the items' columns as --items. If each file is one rater's, give "
    "--rater file. If nobody knows who gave the votes, set `rater` to none.",
    "label": " If each option has a 0/1 column, give the name that those columns start with.",
}


def find_roles(layout: Layout, source: Source, voting: bool) -> Roles:
    """Return {role: column name} for the roles that have a column.

    Votes need an item, a label and usually a rater. Unless `voting`, only a text is needed.
    """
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
    if not voting:
        needed = [] if source.texts else ["text"]
    elif source.rater in ("none", "file") or source.items:
        needed = ["item", "label"]
    else:
        needed = ["item", "rater", "label"]
    if missing := without(needed, roles):
        raise UserError(
            f"Cannot tell which column holds the {missing[0]}; the columns are "
            f"{listed(layout.names, 30)}. Name it with the `{missing[0]}` setting "
            f"(--{missing[0]}).{_ADVICE.get(missing[0], '')}"
        )
    if "rater" in roles and not source.rater and "rater" not in layout.roles | layout.built:
        _check_rater(layout.rows[roles["rater"]], layout.rows[roles["item"]])
    return roles


def select_roles(layout: Layout, roles: Roles, source: Source) -> pl.DataFrame:
    """Return the layout's rows, with the columns that the later steps of reading need.

    These are `ITEM`, `RATER`, `LABEL` and `TEXT` for the roles that were found, the data's further
    columns under their own names, and whichever of `SPLIT`, `DROPPED`, `FILE`, `COLUMN`, `ROW` and
    `KIND` the layout has.
    """
    table = layout.rows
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
    if source.raters and ROW in rows:  # a sheet's sums of the raters' columns are no votes
        totals = (rows[ROW] == rows[ROW].max()) & rows[ITEM].str.contains(_TOTALS)
        rows = mark_dropped(
            rows, totals & is_blank(rows[TEXT]) if TEXT in rows else totals, "in a totals row"
        )
    if source.rater == "none" and LABEL in rows and rows[LABEL].str.contains(AND).any():
        # A list that holds a label twice is several people's votes, not one person's choices.
        lists = rows[LABEL].str.split(AND)
        if (lists.list.n_unique() < lists.list.len()).any():
            rows = rows.with_columns(lists).explode(LABEL)
    return rows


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
    if source.raters:
        return globbed_columns(names, source.raters)
    if "text" in layout.built:
        return [TEXT]
    raters = source.rater and matching_columns(names, source.rater)
    raters = raters or layout.roles.get("rater") or usual_columns(names, "rater")
    return raters and raters + usual_columns(names, "label")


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
