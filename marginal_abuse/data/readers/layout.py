"""What every layout is turned into: a row for each answer, and what is known of its columns."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import polars as pl

# No trimmed header starts with a space, so these names cannot meet a user's.
ITEM, RATER, LABEL, TEXT, SPLIT, DROPPED = (
    " item",
    " rater",
    " label",
    " text",
    " split",
    " dropped",
)
NOT_RATED = "not rated"
NOTHING_CHOSEN = "(none)"  # where any number of options may be ticked, this is an answer


@dataclass(frozen=True)
class Layout:
    """A table of strings with a row for each answer, and one for each item that has none.

    Attributes:
        rows: The table. `DROPPED`, if it is there, says why a row is no vote.
        roles: The columns that could be the `item`, `rater`, `label` or `text`, where the layout
            knows. Other roles are guessed from the usual names, and the user's word beats both.
        internal: Columns that describe an answer or the tool, and never the item.
        classes: The layout's own positive and negative values, if it has any.
        tool: The name of the labelling tool's format, if it is one.
        note: Which columns were taken, for the log.
    """

    rows: pl.DataFrame
    roles: dict[str, list[str]] = field(default_factory=dict)
    internal: Sequence[str] = ()
    classes: tuple[list[str], list[str]] | None = None
    tool: str | None = None
    note: str = ""


def is_blank(column: pl.Series) -> pl.Series:
    return ~column.str.contains(r"\S").fill_null(False)


def without_empty_rows(table: pl.DataFrame) -> pl.DataFrame:
    """Remove the rows that have nothing in any cell."""
    first = table.to_series().str.strip_chars().str.len_bytes()  # it usually settles the matter
    empty = (first.fill_null(0) == 0).arg_true()
    for column in table:
        empty = empty.filter(is_blank(column.gather(empty)))
    if empty.is_empty():
        return table
    return table.filter(pl.repeat(True, len(table), eager=True).scatter(empty, False))
