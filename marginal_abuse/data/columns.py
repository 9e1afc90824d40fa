"""Find columns by name: by the user's word, or by the names that are usual for a role.

A role is one of item, rater, label and text. Once a role's column is found it gets an internal
name, such as `ITEM`, by which the later steps of reading know it.
"""

import re
from collections.abc import Iterable, Sequence
from fnmatch import translate
from functools import lru_cache
from itertools import islice, product
from statistics import median_low
from typing import Any

import polars as pl

from marginal_abuse.data.source import Source, as_list
from marginal_abuse.errors import UserError, listed

# No trimmed header starts with a space, so these names cannot meet a user's.
ITEM, RATER, LABEL, TEXT, SPLIT = " item", " rater", " label", " text", " split"
DROPPED = " dropped"  # why a row is no vote
KIND = " kind"  # why `suggest` asked for a row, if it did
# Where in the data a vote was, which may tell two raters apart.
FILE, COLUMN, ROW = " file", " column", " row"

HEAD_ROWS = 40  # the header is looked for in this many first rows
ROLES = ("item", "rater", "label", "text")
# Each role's usual names, as `plain` writes them. A later tier counts only if no earlier one does.
_THINGS = "comment|post|tweet|text|message|case|doc|document|example|instance|sample|content|unit"
_PEOPLE = "rater|annotator|worker|labell?er|coder|judge|reviewer|moderator|contributor"
_USUAL = {
    "item": (
        "item(id)?",
        f"id|task(id)?|({_THINGS}|sentence|review|record|question|rev|rewire)id",
        "uid|uuid|unit|idx",
    ),
    "rater": (
        f"({_PEOPLE}|performer)(id)?|completedby|(labell?ed|annotated|rated|reviewed)by",
        f"({_PEOPLE})(name|email)",
        "user(id|name)?|(participant|respondent)(id)?",
    ),
    "label": (
        "label",
        "annotation|vote|rating|answer|response|judge?ment|class|decision|verdict|choice|labels",
        "(is)?(toxic|abusive|hateful|offensive|sexist)|toxicity|abuse|hate(speech)?",
    ),
    "text": (
        "text",
        "(comment|post|tweet|message|full)text|testcase",
        "tweet|post|message|content|body|sentence|document|utterance|posttokens|displayedtext",
        "comment|tokens",
    ),
}
_SPLIT_WORDS = {
    "train": "train(ing)?",
    "val": "dev(el(opment)?)?|val(id(ation)?)?",
    "test": "test(ing)?",
}


def plain(name: str) -> str:
    """Return a name without case, spaces or punctuation: `Worker ID` matches `worker_id`."""
    return re.sub(r"[\W_]", "", name.casefold())


def user_columns(columns: Iterable[str]) -> list[str]:
    """Return the columns that came with the data, without the internal ones."""
    return [name for name in columns if not name.startswith(" ")]


def usual_columns(columns: Iterable[str], role: str) -> list[str]:
    """Return the columns with the role's most usual names, perhaps after a prefix like `Input.`."""
    columns = list(columns)
    ranks = [_rank(column, role) for column in columns]
    best = min(filter(None, ranks), default=0)
    return [column for column, rank in zip(columns, ranks, strict=True) if best and rank == best]


@lru_cache(maxsize=4096)
def _rank(column: str, role: str) -> int:
    """Return how usual a name is for a role: 1 for the most usual, and 0 if it is not usual."""
    name = _base_name(column)
    options = product((plain(name), plain(re.split("[.:]", name)[-1])), _USUAL[role])
    return next((n for n, (form, tier) in enumerate(options, 1) if re.fullmatch(tier, form)), 0)


def find_header(rows: Sequence[Sequence[str]], source: Source) -> tuple[int, set[str]]:
    """Return the header's position, and the roles that it names. Some row must hold something.

    The table starts at the first row that is as full as the rows below it. A later row is the
    header only if it names more roles than one text could.
    """
    filled = {
        n: count for n, row in enumerate(rows) if (count := sum(map(bool, map(str.strip, row))))
    }
    places, counts = list(filled), list(filled.values())
    start = next(k for k, count in enumerate(counts) if count >= median_low(counts[k + 1 :] or [0]))
    roles = {n: roles_named(rows[n], source) for n in places[: start + 1]}
    # A lone word such as `Labels` is a title, unless it heads a column of texts.
    roles = {n: named for n, named in roles.items() if named and (filled[n] > 1 or "text" in named)}
    position, best = max(roles.items(), key=lambda row: len(row[1]), default=(places[start], set()))
    for n in places[start + 1 :][:3]:  # a title may be as full as the table
        named = roles_named(rows[n], source)
        is_lone_text = not best and [*map(plain, rows[n])] == [plain(source.text or "text")]
        if is_lone_text or len(named) > (max(len(best), 2) if best else 1):
            return n, named
    return position, best


def roles_named(cells: Iterable[str], source: Source) -> set[str]:
    """Return the roles that a row's first cells name, by their usual names or by the settings."""
    names = [cell.strip() for cell in islice(cells, 100) if 0 < len(cell) < 80]
    given = {role: as_list(getattr(source, role), names) for role in (*ROLES, "raters", "items")}
    return {role for role in ROLES if usual_columns(names, role)} | {
        role
        for role, settings in given.items()
        for setting in settings
        if matching_columns(names, setting) or globbed_columns(names, setting)
    }


def globbed_columns(columns: Iterable[str], globs: Any) -> list[str]:
    """Return the columns that a glob matches, or any of several globs with commas between them."""
    patterns = [translate(glob_form(glob)) for glob in (globs, *globs.split(","))]
    pattern = re.compile("|".join(patterns))
    return [column for column in columns if pattern.match(glob_form(_base_name(column)))]


def glob_form(name: str) -> str:
    """Return a name or a glob in the form in which the two are compared."""
    return name.strip().casefold().replace(" ", "_")


def split_named(name: str) -> str | None:
    """Return the split that a value, sheet or file name says: `dev` is val, `contest` is None."""
    for word in reversed(re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)):
        for split, pattern in _SPLIT_WORDS.items():
            if re.fullmatch(f"({pattern})(set|data|split)?", word.lower()):
                return split
    return None


def matching_columns(columns: Iterable[str], name: str) -> list[str]:
    """Return the columns that a name matches: exactly, else loosely, else as `Answer.name.x`."""
    columns = list(columns)
    bare = plain(name) or name
    return (
        [column for column in columns if name.strip() in (column, _base_name(column))]
        or [column for column in columns if plain(column) == bare]
        or [column for column in columns if bare in map(plain, re.split(r"[.:]", column))]
    )


def named_column(columns: Sequence[str], role: str, name: str) -> str:
    """Return the one column that the user named for a role, or refuse the name."""
    if found := only_column(matching_columns(columns, name), role):
        return found
    raise UserError(
        f"There is no column {name!r} for `{role}`. The columns are {listed(columns, 30)}."
    )


def named_context(columns: Iterable[str], source: Source, strict: bool = True) -> list[str]:
    """Return the columns that `context` names. Unless `strict`, absent ones are left out."""
    columns, found = user_columns(columns), {}
    for name in as_list(source.context, columns):
        forms = (name, kept_name(name), name.removesuffix("_original"))
        matches = (matching_columns(columns, form) for form in forms)
        found[name] = only_column(next(filter(None, matches), []), "context")
    if strict and (missing := [name for name in found if not found[name]]):
        raise UserError(
            f"There is no column {listed(missing)} for `context`. "
            f"The other columns are {listed(columns, 30) or 'none'}."
        )
    return list(dict.fromkeys(filter(None, found.values())))


def borrowing(source: Source, like: Source | None, columns: Iterable[str] | None = None) -> Source:
    """Return `source`, with the column names that it lacks taken from `like`.

    Given the `columns` of a table, only the names that occur among them are taken.
    """
    if like is None:
        return source
    settings = ["item", "text"]
    if not (source.rater or source.raters or source.items):  # these exclude each other
        settings += ["rater", "raters", "items"]
    borrowed = {
        setting: getattr(like, setting)
        for setting in settings
        if not getattr(source, setting)
        and (columns is None or _all_present(columns, getattr(like, setting)))
    }
    return Source.of(source, **borrowed)


def _all_present(columns: Iterable[str], setting: Any) -> bool:
    """Return whether every name or pattern in a setting matches a column."""
    columns = user_columns(columns)
    return all(
        matching_columns(columns, name) or globbed_columns(columns, name)
        for name in as_list(setting, columns)
    )


def kept_name(column: str) -> str:
    """Return a column's name in a table of items, where `item`, `split` and `text` are taken."""
    return f"{column}_original" if column in ("item", "split", "text") else column


def only_column(candidates: Sequence[str], role: str) -> str | None:
    """Return the only candidate. Two are refused, since a guess could be silently wrong."""
    if len(candidates) > 1:
        raise UserError(
            f"The {role} could be in any of {listed(candidates, 30)}. "
            f"Choose one with the `{role}` setting (--{role})."
        )
    return candidates[0] if candidates else None


def is_unnamed(column: str) -> bool:
    """Return whether a column had no name, such as the index that pandas writes."""
    return bool(re.fullmatch(r"(?i)unnamed:? \d+", column))


def distinct_names(header: Iterable[object]) -> list[str]:
    """Return a header trimmed, with its blank cells named and repeats numbered as `name (2)`."""
    names: dict[str, None] = {}
    seen: dict[str, int] = {}
    for position, cell in enumerate(header, 1):
        name = base = ("" if cell is None else str(cell).strip()) or f"unnamed {position}"
        if name == "*" or (name[0], name[-1]) == ("^", "$"):  # polars would take it for a pattern
            name = base = f"({name})"
        while name in names:
            seen[base] = seen.get(base, 1) + 1
            name = f"{base} ({seen[base]})"
        names[name] = None
    return list(names)


def _base_name(column: str) -> str:
    """Return a column's name without the number that `distinct_names` gave a repeat."""
    return re.sub(r" \([0-9]+\)$", "", column)


def context_columns(items: pl.DataFrame, source: Source) -> list[str]:
    """Return the columns of a table of items that `context` names."""
    further = [name for name in items.columns if kept_name(name) == name]
    return named_context(further, source)
