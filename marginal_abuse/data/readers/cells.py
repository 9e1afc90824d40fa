"""Tables in which every cell is a string or null, and the limits on their size.

Every reader produces such tables, so that an id or a label stays exactly as it was written.
A list becomes one cell, with `AND` between its values.
"""

import ast
import json
import math
import os
import re
from contextlib import suppress
from typing import Any

import polars as pl

from marginal_abuse.errors import UserError
from marginal_abuse.text import mend_surrogates

MOST_CELL_BYTES = 2**20
MOST_COLUMNS = 20_000
MOST_NESTING = 32

# What can be read in 4 GB of memory. These grow with the memory that the user allows.
SIZE_LIMITS = {
    "rows": 8_000_000,
    "cells": 40_000_000,
    "answers (rows × questions)": 16_000_000,
    "votes in a wide table": 4_000_000,
    "votes by unknown raters": 2_000_000,
    "items × questions": 4_000_000,
    "simulated items × questions": 2_000_000,
    "simulated items × raters": 2_000_000_000,  # where each item draws a lot for every rater
    "bytes": 512 * 2**20,
    "cells in a workbook": 20_000_000,
    "bytes in one line or JSON document": 128 * 2**20,
    "values in one JSON document": 10_000_000,
}
Record = dict[str, Any]  # a JSON object, which may be nested
Row = dict[str, str | None]  # a flat record: each column's cell
Rows = pl.DataFrame | list[Record]  # a batch, as a parser gives it

AND = "\x1f"  # between the values of a list in one cell, such as a rater's several choices
THEN = "\x1e"  # between the levels of a path through a taxonomy
NOTHING_TICKED = "(none)"  # where any number of options may be ticked, this is an answer
TOO_DEEP = f"Its JSON is nested more deeply than the limit of {MOST_NESTING} levels."
_BRACKETED = r"^\[(.*)\]$|^\((.*,.*)\)$|^\{([^:]*)\}$"  # bare words, a tuple or an SQL array
# What may stand between the values in one cell. The first pattern that occurs in a column counts.
_SEPARATORS = (AND, r" *\| *", "\n", " *; *", " *, *", r"\b#\b", r"(?<=\d) +(?=-?\d)")
_LIST = r"""(?s)\[\s*(\]|(['"\[0-9-]|None|null|nan|array\().*\])"""
_TOKEN = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\[\]]|[^\s,\[\]()]+"""
_SPELLED = {"[": "[", "]": "],", "None": "None,", "null": "None,", "nan": "None,", "array": ""}


def check_size(amount: float, what: str) -> None:
    """Refuse an amount that is past its limit. `what` is a key of `SIZE_LIMITS`."""
    allowed = os.environ.get("MARGINAL_ABUSE_MEMORY_GB") or "4"
    if not allowed.isdecimal():
        raise UserError(f"MARGINAL_ABUSE_MEMORY_GB must be a whole number, and is {allowed!r}.")
    if amount > (most := SIZE_LIMITS[what] * int(allowed) // 4):
        raise UserError(
            f"The data is past the limit of {most:,} {what}, which is what {allowed} GB of memory "
            "can hold. If this machine has more, set MARGINAL_ABUSE_MEMORY_GB to that many GB."
        )


def check_cells(table: pl.DataFrame, rows_before: int) -> None:
    """Refuse a table that has too long a cell. `rows_before` numbers the row in the message."""
    # One call on the columns joined end to end is far quicker than a call on each.
    if table.width and (too_long := pl.concat(table).str.len_bytes() > MOST_CELL_BYTES).any():
        column, row = divmod(too_long.arg_true()[0], len(table))
        raise UserError(
            f"In row {rows_before + row + 1:,}, the {table.columns[column].strip()!r} cell is past "
            f"the limit of {MOST_CELL_BYTES:,} bytes."
        )


def check_shape(rows: int, columns: int) -> None:
    """Refuse a table that has too many rows, columns or cells."""
    if columns > MOST_COLUMNS:
        raise UserError(f"It has more columns than the limit of {MOST_COLUMNS:,}.")
    check_size(rows, "rows")
    check_size(rows * columns, "cells")


def nulls(length: int) -> pl.Series:
    """Return a column of strings that are all null."""
    return pl.repeat(None, length, dtype=pl.String, eager=True)


def is_blank(column: pl.Series) -> pl.Series:
    """Return which cells are null, empty or only spaces."""
    return ~column.str.contains(r"\S").fill_null(False)


def trimmed(column: pl.Series) -> pl.Series:
    """Return the cells without spaces around them, and with null as the empty string."""
    return column.fill_null("").str.strip_chars()


def lower(column: pl.Series) -> pl.Series:
    """Return the cells trimmed and in lower case."""
    return trimmed(column).str.to_lowercase()


def without_empty_rows(table: pl.DataFrame) -> pl.DataFrame:
    """Return the rows that have something in a cell. A lone column keeps its empty texts."""
    if table.width < 2 or not is_blank(table.to_series()).any():
        return table
    return table.filter(pl.any_horizontal(pl.all().str.contains(r"\S")))


def is_objects(value: Any) -> bool:
    """Return whether a value is a list of one or more JSON objects."""
    return isinstance(value, list) and bool(value) and all(isinstance(v, dict) for v in value)


def flatten(record: Record, prefix: str = "", depth: int = 1) -> Row:
    """Return a record's cells by column. A nested field is named `outer.inner`.

    `prefix` goes before every name. `depth` is the record's own level of nesting.
    """
    if depth > MOST_NESTING:
        raise UserError(TOO_DEEP)
    row: Row = {}
    for key, value in record.items():
        if isinstance(value, dict):
            row |= flatten(value, f"{prefix}{key}.", depth + 1)
        else:
            row[f"{prefix}{key}".strip()] = cell(value, depth)
    return row


def cell(value: Any, depth: int = 1) -> str | None:
    """Return a value as a string, or None if it is missing.

    The values of a list or an object are joined by `AND`, but a list of spans or of editing steps
    stays JSON. `depth` is the value's level of nesting.
    """
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return None if math.isnan(value) else repr(value).removesuffix(".0")
    if not isinstance(value, dict | list):
        return str(value)
    if depth > MOST_NESTING:
        raise UserError(TOO_DEEP)
    if is_objects(value) and {"start", "action"} & value[0].keys():  # spans or a history
        return json.dumps(value, default=str)
    if isinstance(value, dict) and isinstance(paths := value.get("taxonomy"), list):
        return AND.join((cell(path, depth + 1) or "").replace(AND, THEN) for path in paths)
    values = value.values() if isinstance(value, dict) else value
    return AND.join(cell(part, depth + 1) or "" for part in values)


def separated(column: pl.Series) -> dict[str, str]:
    """Return {cell: its values, joined by `AND`}, for a column of labels that may hold lists.

    A comma may belong to a label, so it separates only where nothing else does.
    """
    values = column.drop_nulls().unique()
    lists = {value: parsed for value in values if (parsed := parse_list(value)) is not None}
    cells = {value: cell(lists.get(value, value)) or "" for value in values}
    marks = (mark for mark in _SEPARATORS if re.search(mark, "\0".join(cells.values())))
    mark = AND if lists else next(marks, AND)
    return {
        value: re.sub(mark, AND, re.sub(_BRACKETED, r"\1\2\3", text))
        for value, text in cells.items()
    }


def parse_list(text: str) -> list[Any] | None:
    """Return the values of a list that JSON, Python or NumPy printed; or None if it is no list.

    NumPy prints no commas, so Python's own parser would read `['a' 'b']` as one string.
    """
    if re.fullmatch(_LIST, text.strip()):
        tokens = [token for token in re.findall(_TOKEN, text) if not token.startswith("dtype=")]
        spelled = (_SPELLED.get(t, f"{t}," if t[0] in "'\"{" else f"{t!r},") for t in tokens)
        with suppress(ValueError, SyntaxError, TypeError, MemoryError):
            (values,) = ast.literal_eval("".join(spelled))
            return values
    return None


def to_table(rows: list[Row]) -> pl.DataFrame:
    """Return a table with a column for every key that some row has."""
    names = dict.fromkeys(name for row in rows for name in row)
    check_shape(len(rows), len(names))
    columns = []
    for name in names:
        cells = [(text := row.get(name)) and mend_surrogates(text) for row in rows]
        columns.append(pl.Series(mend_surrogates(name), cells, pl.String))
    return pl.DataFrame(columns)
