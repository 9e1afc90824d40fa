"""Choose the columns of the item, rater, label and text, and check those that are guessed."""

import re
from dataclasses import replace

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
    globbed_columns,
    matching_columns,
    named_column,
    named_context,
    only_column,
    plain,
    user_columns,
    usual_columns,
)
from marginal_abuse.data.readers.cells import AND, NOTHING_TICKED, THEN, is_blank, nulls, trimmed
from marginal_abuse.data.readers.layouts import Layout, joint_id, mark_dropped
from marginal_abuse.data.source import Source
from marginal_abuse.errors import UserError, listed

_SAMPLE = 2000
_SENTENCE = r"\S\s+\S+\s+\S|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]{5}"
_TOTALS = r"(?i)^\W*((grand )?totals?|sum|mean|average)\W*$"
_ADVICE = {
    "rater": " If each rater has a column, give a pattern such as --raters 'label_[0-9]*'. If each "
    "rater has a row, give the items' columns as --items. If each file is one rater's, give "
    "--rater file. If nobody knows who gave the votes, set `rater` to none.",
    "label": " If each option has a 0/1 column, give the name that those columns start with.",
}


def find_roles(layout: Layout, source: Source, voting: bool) -> dict[str, str]:
    """Return the column of each role that has one. Unless `voting`, only a text is needed."""
    names, roles = user_columns(layout.rows.columns), ROLES if voting else ("item", "text")
    found = {role: name for role in roles if (name := _column(layout, role, source))}
    context = named_context(names, source, strict=False)
    if both := [role for role in found if role != "item" and found[role] in context]:
        raise UserError(
            f"The column {found[both[0]]!r} is the {both[0]}, so it cannot be `context` too."
        )
    if "text" in found and not (source.text or source.texts or "text" in layout.built):
        _check_text(replace(layout, internal=[*layout.internal, *context]), found, voting)
    if "item" not in found and "text" in found and (voting or _vote_columns(layout, source)):
        found["item"] = found["text"]
    if not voting:
        needed = [] if source.texts else ["text"]
    elif source.rater in ("none", "file") or source.items:
        needed = ["item", "label"]
    else:
        needed = ["item", "rater", "label"]
    if missing := next((role for role in needed if role not in found), None):
        raise UserError(
            f"Cannot tell which column holds the {missing}; the columns are {listed(names, 30)}. "
            f"Name it with the `{missing}` setting (--{missing}).{_ADVICE.get(missing, '')}"
        )
    if "rater" in found and not source.rater and "rater" not in layout.roles | layout.built:
        _check_rater(layout.rows[found["rater"]], layout.rows[found["item"]])
    return found


def select_roles(layout: Layout, found: dict[str, str], source: Source) -> pl.DataFrame:
    """Return the roles' columns under their internal names, and the items' further columns."""
    rows = layout.rows
    absent = nulls(len(rows))  # from a batch of records
    chosen = {f" {role}": rows.get_column(name, default=absent) for role, name in found.items()}
    if found.get("text", "").lower().endswith("tokens"):
        chosen[TEXT] = chosen[TEXT].str.replace_all(AND, " ")
    context = named_context(rows.columns, source, strict=False)
    rows = rows.with_columns(rows[name].str.replace_all(AND, "\n") for name in context)
    if TEXT in chosen and found.get("item") == found["text"]:
        chosen[ITEM] = joint_id([*rows[context], chosen[TEXT]]) if context else chosen[TEXT]
    if source.options and LABEL in chosen and "label" not in layout.built and not layout.tool:
        chosen[LABEL] = trimmed(chosen[LABEL]).replace("", NOTHING_TICKED)
    spent = {*found.values(), *layout.internal}
    spent.update([] if "label" in found else _vote_columns(layout, source))
    for given in filter(None, (source.split, source.time, source.group)):
        spent -= set(matching_columns(user_columns(rows.columns), given))
    further = [name for name in user_columns(rows.columns) if name not in spent or name in context]
    places = [name for name in (SPLIT, DROPPED, FILE, COLUMN, ROW, KIND) if name in rows.columns]
    rows = pl.DataFrame(chosen | {name: rows[name] for name in (*further, *places)})
    if source.raters and ROW in places:  # a sheet's sums of the raters' columns are no votes
        totals = (rows[ROW] == rows[ROW].max()) & rows[ITEM].str.contains(_TOTALS)
        rows = mark_dropped(rows, totals & is_blank(chosen.get(TEXT, absent)), "in a totals row")
    if source.rater == "none" and LABEL in chosen and rows[LABEL].str.contains(AND).any():
        # A list that holds a label twice is several people's votes, not one person's choices.
        lists = rows[LABEL].str.split(AND)
        if (lists.list.n_unique() < lists.list.len()).any():
            rows = rows.with_columns(lists).explode(LABEL)
    return rows


def examples(layout: Layout, found: dict[str, str]) -> dict[str, tuple[str, str]]:
    """Return where each role was taken from, with its first value."""
    shown = {}
    for role in filter(found.get, ROLES):
        name, rows = found[role], layout.rows.head(_SAMPLE)
        value = next(iter(rows[name].filter(~is_blank(rows[name]))), "")
        made = layout.built.get(name[1:], f"the {layout.tool} format")
        origin = made if name.startswith(" ") else repr(name)
        shown[role] = (origin, value[:200].replace(AND, ", ").replace(THEN, "/"))
    return shown


def _column(layout: Layout, role: str, source: Source) -> str | None:
    """Return the user's column for a role, else the layout's, else the one with a usual name."""
    names, known, given = (
        user_columns(layout.rows.columns),
        layout.roles.get(role),
        getattr(source, role),
    )
    if role in layout.built:
        return f" {role}"
    if given not in names and (given == "none" or (role, given) == ("rater", "file")):
        return None
    if given:
        if role == "text" and source.texts and not matching_columns(names, given):
            return None
        likely = matching_columns(user_columns(known or []), given)
        return named_column(likely or names, role, given)
    context = named_context(names, source, strict=False)
    if known is None:
        # A column that the user gave one role has no other, but the item may be the text.
        others = ("rater", "label") if role in ("item", "text") else ROLES
        named = {plain(str(getattr(source, other) or "")) for other in others} - {""}
        free = [
            name
            for name in names
            if plain(name) not in named and name not in layout.internal and name not in context
        ]
        known = usual_columns(free, role)
        if role == "item" and len(known) > 1 and usual_columns(names, "rater"):
            # An id that never repeats only numbers the votes.
            known = [name for name in known if layout.rows[name].is_duplicated().any()] or known
        if role == "text" and source.texts:  # the second file's texts replace these
            known = known[:1]
    present = [name for name in known if name in layout.rows.columns and name not in context]
    return only_column(present, role)


def _vote_columns(layout: Layout, source: Source) -> list[str]:
    """Return the columns of raters and labels, where texts are read from a table of votes."""
    names = user_columns(layout.rows.columns)
    if source.raters or "text" in layout.built:
        return globbed_columns(names, source.raters) if source.raters else [TEXT]
    raters = matching_columns(names, source.rater) if source.rater else None
    raters = raters or layout.roles.get("rater") or usual_columns(names, "rater")
    return raters and [*raters, *usual_columns(names, "label")]


def _check_text(layout: Layout, found: dict[str, str], voting: bool) -> None:
    """Refuse a guessed text column if another may be the text, such as a reply to it.

    A column of codes is no text, so it is moved in `found` to the role of item.
    """
    name, rows = found["text"], layout.rows
    is_plain = plain(name) == "text"
    others = [
        n for n in user_columns(rows.columns) if n not in (*found.values(), *layout.internal)
    ][:100]
    reply = "(?i)(.*[.:])?" + ("reply" if is_plain else "(reply|response|comment)")
    rivals = [n for n in others if re.fullmatch(f"{reply}.?(text|body)?", n)]
    rivals = [n for n in rivals if "reply" in n.lower() or not _is_note(rows, n, found)]
    rivals += [n for n in others if n.startswith("text.") and name.startswith("text.")]
    rivals = [other for other in rivals if _share(rows[other], rf"\S\s\S|{_SENTENCE}") > 0.5]
    if _share(rows[name], rf"\S\s+\S|{_SENTENCE}") < 0.1 and (voting or not is_plain):
        rivals += [other for other in others if _share(rows[other], _SENTENCE) > 0.5]
        if not rivals and not is_plain and _share(rows[name], "[0-9]|://") > 0.9:
            found.setdefault("item", found.pop("text"))  # codes are not texts, but they may be ids
    if rivals:
        both = {n: f"{n!r} (such as {listed(rows[n].drop_nulls()[:1])})" for n in (name, *rivals)}
        raise UserError(
            f"The text could be in {' or '.join(both.values())}. Choose one with --text."
        )


def _is_note(rows: pl.DataFrame, name: str, found: dict[str, str]) -> bool:
    """Return whether each rater of an item has a value of their own. A rated text is shared."""
    if not found.keys() >= {"item", "rater"}:
        return False
    table = pl.DataFrame({"item": rows[found["item"]], "rater": rows[found["rater"]]})
    table = table.with_columns(note=rows[name])
    n_items, n_notes = table["item"].n_unique(), table.n_unique(["item", "note"])
    n_votes = table.n_unique(["item", "rater"])
    return n_votes == table.n_unique() and n_notes > max(0.8 * n_votes, 1.5 * n_items)


def _check_rater(raters: pl.Series, items: pl.Series) -> None:
    """Refuse a guessed rater column that may be the text's author, or a turn in a dialogue."""
    is_vague = "user" in plain(raters.name)
    if not is_vague and _share(raters, _SENTENCE) < 0.5:
        return
    n_items, n_raters = items.n_unique(), raters.n_unique()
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
