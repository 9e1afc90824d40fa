"""The second step of reading: from rows, in any layout, to a row for each answer."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import polars as pl

from marginal_abuse.data.columns import DROPPED, usual_columns
from marginal_abuse.data.tables.cells import is_blank

NOT_RATED = "not rated"


@dataclass(frozen=True)
class Layout:
    """A table of strings with a row for each answer, and one for each item that has none.

    Attributes:
        rows: The table.
        roles: The columns that could be the `item`, `rater`, `label` or `text`, where the layout
            knows. Other roles are guessed from the usual names, and the user's word beats both.
        internal: Columns that describe an answer or the tool, and never the item.
        classes: The positive and negative values of the layout's own question, if it has any.
        settled: The roles whose columns are made already, each with where it came from.
        tool: The name of the labelling tool's format, if it is one.
    """

    rows: pl.DataFrame
    roles: dict[str, list[str]] = field(default_factory=dict)
    internal: Sequence[str] = ()
    classes: tuple[list[str], list[str]] | None = None
    settled: dict[str, str] = field(default_factory=dict)
    tool: str | None = None


def answered(table: pl.DataFrame, questions: Sequence[str]) -> list[str]:
    return [name for name in questions if not is_blank(table[name]).all()]


def likely_text(fields: Sequence[str]) -> list[str]:
    """The fields with a text's usual name, or else the only one that is no id."""
    others = [name for name in fields if not usual_columns([name], "item")]
    others = [name for name in others if not name.startswith("metadata.")]
    return usual_columns(fields, "text") or (others if len(others) == 1 else [])


def joined(parts: Sequence[pl.Series]) -> pl.Series:
    """One id from several columns. It is empty if they all are."""
    cells = [part.fill_null("") for part in parts]
    empty = pl.all_horizontal(map(is_blank, cells))
    return pl.select(pl.when(~empty).then(pl.concat_str(cells, separator=" | "))).to_series()


def dropping(table: pl.DataFrame, which: pl.Series | pl.Expr, reason: str) -> pl.DataFrame:
    """Mark rows to be skipped for this reason, unless they have a reason already."""
    before = pl.col(DROPPED) if DROPPED in table.columns else pl.lit(None, pl.String)
    return table.with_columns(before.fill_null(pl.when(which).then(pl.lit(reason))).alias(DROPPED))
