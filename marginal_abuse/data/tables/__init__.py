"""The first step of reading: from bytes, or from a frame, to batches of rows."""

from typing import Any

import polars as pl

from marginal_abuse.data.columns import only_column, usual_columns
from marginal_abuse.data.source import Source
from marginal_abuse.data.tables.cells import Size, flatten, to_table
from marginal_abuse.data.tables.files import input_files, is_missing, naming, read_batches
from marginal_abuse.errors import UserError, listed

__all__ = ["input_files", "is_missing", "item_column", "naming", "read_table"]


def read_table(given: Any, encoding: str | None = None) -> pl.DataFrame:
    """A file or a frame as one table of strings. An empty cell is null or an empty string.

    The rows of split files or sheets get a `split` column.
    """
    tables, size = [], Size()
    for rows, file, split, _ in read_batches(given, Source(encoding=encoding)):
        with naming(file):
            table = size.add(to_table(map(flatten, rows)) if isinstance(rows, list) else rows)
        tables.append(table.with_columns(split=pl.lit(split)) if split else table)
    return pl.concat(tables, how="diagonal")


def item_column(table: pl.DataFrame) -> str:
    """The column of item ids, by its usual names."""
    if found := only_column(usual_columns(table.columns, "item"), "item"):
        return found
    raise UserError(f"There is no column of item ids. The columns are {listed(table.columns, 30)}.")
