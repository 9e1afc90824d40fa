"""Find columns by name: by the user's word, or by a role's usual names in `columns.yaml`.

A role is one of item, rater, label and text. Once a role's column is found it gets an internal
name, such as `ITEM`, by which the later steps of reading know it.
"""

import re
from collections.abc import Collection, Container, Iterable, Sequence
from fnmatch import translate
from functools import lru_cache
from itertools import islice, product
from statistics import median_low
from typing import Any

import polars as pl

from marginal_abuse.data.source import Source, as_list
from marginal_abuse.errors import UserError, listed
from marginal_abuse.presets import fixed_data

# No trimmed header starts with a space, so these names cannot meet a user's.
ITEM = " item"
RATER = " rater"
LABEL = " label"
TEXT = " text"
SPLIT = " split"
DROPPED = " dropped"  # why a row is no vote
KIND = " kind"  # why `suggest` asked for a row, if it did
# Where in the data a vote was, which may tell two raters apart.
FILE = " file"
COLUMN = " column"
ROW = " row"
HEADING = " heading"  # the name of the column that a label was in, where many columns hold labels

_RESERVED = ("item", "split", "text")  # in a table of items
HEAD_ROWS = 40  # the header is looked for in this many first rows
ROLES = ("item", "rater", "label", "text")
NAMES = fixed_data(__file__)
_SPLIT_WORD = (
    "(?i)(?:(?P<train>train(ing)?)|(?P<val>dev(el(opment)?)?|val(id(ation)?)?)"
    "|(?P<test>test(ing)?))(?:set|data|split)?"
)


def plain(name: str) -> str:
    """Return a name without case, spaces or punctuation: `Worker ID` matches `worker_id`."""
    return re.sub(r"[\W_]", "", name.casefold())


def last_part(name: str) -> str:
    """Return a name without any prefix such as `Input.` or `OUTPUT:`."""
    return re.split("[.:]", name)[-1]


def user_columns(columns: Iterable[str]) -> list[str]:
    """Return the columns that came with the data, without the internal ones."""
    return [name for name in columns if not name.startswith(" ")]


def without(names: Iterable[str], others: Container[str]) -> list[str]:
    """Return the names that are not among the others, in order."""
    return [name for name in names if name not in others]


def filled(cells: Iterable[str | None]) -> list[str]:
    """Return the cells of a row that hold more than spaces."""
    return [cell for cell in cells if cell and cell.strip()]


def usual_columns(columns: Iterable[str], role: str) -> list[str]:
    """Return those of the columns that have the role's most usual names; perhaps none.

    A name also counts after a prefix like `Input.`.
    """
    ranks = {column: rank for column in columns if (rank := _rank(column, role))}
    best = min(ranks.values(), default=0)
    return [column for column in ranks if ranks[column] == best]


@lru_cache(maxsize=4096)
def _rank(column: str, role: str) -> int:
    """Return how usual a name is for a role: 1 for the most usual, and 0 if it is not usual."""
    name = _base_name(column)
    options = product((plain(name), plain(last_part(name))), NAMES["roles"][role])
    return next((n for n, (form, tier) in enumerate(options, 1) if re.fullmatch(tier, form)), 0)


def find_header(rows: Sequence[Sequence[str]], source: Source) -> tuple[int, set[str]]:
    """Return the header's position in `rows`, and the roles that it names.

    `rows` are a file's first rows that hold something, each as a list of cells.

    The table starts at the first row that is as full as the rows below it. A later row is the
    header only if it names more roles than one text could.
    """
    counts = [len(filled(row)) for row in rows]
    start = next(n for n, count in enumerate(counts) if count >= median_low(counts[n + 1 :] or [0]))
    position = start
    best = set[str]()
    for n, row in enumerate(rows[: start + 4]):
        named = roles_named(filled(row), source)
        if n > start:  # a title may be as full as the table
            is_lone_text = not best and [*map(plain, row)] == [plain(source.text or "text")]
            if is_lone_text or len(named) > (max(len(best), 2) if best else 1):
                return n, named
        # A lone word such as `Labels` is a title, unless it heads a column of texts.
        elif len(named) > len(best) and (counts[n] > 1 or "text" in named):
            position = n
            best = named
    return position, best


def roles_named(cells: Iterable[str], source: Source) -> set[str]:
    """Return the roles that a row's first cells name, by their usual names or by the settings."""
    names = [cell.strip() for cell in islice(cells, 100) if len(cell) < 80]
    return {role for role in ROLES if usual_columns(names, role)} | {
        role
        for role in (*ROLES, "raters", "items", "counts")
        if any(named_by(names, getattr(source, role)))
    }


def named_by(columns: Sequence[str], setting: Any) -> list[list[str]]:
    """Return a list of the matching columns for each name or glob in a setting's value."""
    return [
        matching_columns(columns, name) or globbed_columns(columns, name)
        for name in as_list(setting, columns)
    ]


def globbed_columns(columns: Iterable[str], globs: Any) -> list[str]:
    """Return the columns that a glob matches, or any of several globs with commas between them."""
    pattern = "|".join(translate(glob_form(glob)) for glob in (globs, *globs.split(",")))
    return [column for column in columns if re.match(pattern, glob_form(_base_name(column)))]


def glob_form(name: str) -> str:
    """Return a name or a glob in the form in which the two are compared."""
    return name.strip().casefold().replace(" ", "_")


def split_named(name: str) -> str | None:
    """Return the split that a value, sheet or file name says: `dev` is val, `contest` is None."""
    for word in reversed(re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)):
        if match := re.fullmatch(_SPLIT_WORD, word):
            return match.lastgroup
    return None


def matching_columns(columns: Collection[str], name: str) -> list[str]:
    """Return the columns that a name matches: exactly, else loosely, else as `Answer.name.x`."""
    bare = plain(name) or name
    return (
        [column for column in columns if name.strip() in (column, _base_name(column))]
        or [column for column in columns if plain(column) == bare]
        or [column for column in columns if bare in map(plain, re.split(r"[.:]", column))]
    )


def named_column(columns: Sequence[str], role: str, name: str) -> str:
    """Return the one column that the user named for a role, or refuse the name."""
    if column := only_column(matching_columns(columns, name), role):
        return column
    raise UserError(
        f"There is no column {name!r} for `{role}`. The columns are {listed(columns, 30)}."
    )


def named_context(columns: Iterable[str], source: Source, strict: bool = True) -> list[str]:
    """Return the columns that `context` names. Unless `strict`, absent ones are left out."""
    columns = user_columns(columns)
    context = {}
    for name in as_list(source.context, columns):
        context[name] = only_column(
            matching_columns(columns, name)
            or matching_columns(columns, kept_name(name))
            or matching_columns(columns, name.removesuffix("_original")),
            "context",
        )
    if strict and (missing := [name for name in context if not context[name]]):
        raise UserError(
            f"There is no column {listed(missing)} for `context`. "
            f"The other columns are {listed(columns, 30) or 'none'}."
        )
    return list(dict.fromkeys(filter(None, context.values())))


def borrowing(source: Source, like: Source | None, columns: Sequence[str] | None = None) -> Source:
    """Return `source`, with the column settings that it lacks taken from `like`.

    These are `item`, `text`, and one of `rater`, `raters` and `items`. Given the `columns` of a
    table, only the names that occur among them are taken.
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
        and (columns is None or all(named_by(columns, getattr(like, setting))))
    }
    return Source.of(source, **borrowed)


def kept_name(column: str) -> str:
    """Return a column's name in a table of items: `item`, `split` and `text` gain `_original`."""
    return f"{column}_original" if column in _RESERVED else column


def only_column(candidates: Sequence[str], role: str) -> str | None:
    """Return the only candidate for a role's column, or None if there is none.

    Two are refused, since a guess could be silently wrong.
    """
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
    uses: dict[str, int] = {}
    for position, cell in enumerate(header, 1):
        name = ("" if cell is None else str(cell).strip()) or f"unnamed {position}"
        name = base = re.sub(r"(?s)\A(\*|\^.*\$)\Z", r"(\1)", name)  # else a pattern, to polars
        while name in uses:
            uses[base] += 1
            name = f"{base} ({uses[base]})"
        uses[name] = 1
    return list(uses)


def _base_name(column: str) -> str:
    """Return a column's name without the number that `distinct_names` gave a repeat."""
    return re.sub(r" \([0-9]+\)$", "", column)


def context_columns(items: pl.DataFrame, source: Source) -> list[str]:
    """Return the columns of a table of items that `context` names."""
    return named_context(without(items.columns, _RESERVED), source)
