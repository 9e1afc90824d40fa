"""The same figures for parts of the items: by any column, and by HateCheck's categories."""

from typing import Any

import polars as pl

from marginal_abuse.data.marks import BOOKKEEPING
from marginal_abuse.errors import UserError, listed
from marginal_abuse.evaluation.fairness import (
    Members,
    fairness_rows,
    group_members,
    group_metrics,
    member_metrics,
)
from marginal_abuse.evaluation.metrics import aucs, decision_metrics
from marginal_abuse.evaluation.predictions import COLUMNS, Predictions

HATECHECK_COLUMNS = ("functionality", "target_ident", "label_gold")
_MOST_VALUES = 20  # a column with more is no default slice, and its numbers are cut into ranges
_N_RANGES = 5
_GOLD = {"hateful": 1, "non-hateful": 0}
_FAIRNESS_ONLY = ("bpsn_auc", "bnsp_auc", "overall_auc")


def default_slices(predictions: Predictions) -> list[str]:
    """The data's own columns that look like categories, and `truncated` if any text was."""
    ours = {*COLUMNS, "text"} - {"truncated"}
    hidden = {*BOOKKEEPING, *predictions.backgrounds}
    return [
        column.name
        for column in predictions.table
        if (column.name not in ours or not predictions.has(column.name))
        and column.name not in hidden
        and not (column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Duration))
        and 1 < column.n_unique() <= min(_MOST_VALUES, len(column) // 2)
    ]


def slice_metrics(predictions: Predictions, column: str, threshold: float | None) -> pl.DataFrame:
    """One row for each slice of `column`."""
    rows = member_metrics(predictions, slice_members(predictions, column), threshold)
    return rows.drop(_FAIRNESS_ONLY).rename({"group": "value", "subgroup_auc": "roc_auc"})


def slice_members(predictions: Predictions, column: str) -> Members:
    """The rows with each value of `column`, or in each range of it if it holds many numbers."""
    table = predictions.table
    if column not in table.columns or (values := _ordered(table[column])) is None:
        return group_members(table, column)
    names = _ranges(values) if values.n_unique() > _MOST_VALUES else table[column]
    names = names.cast(pl.String).str.strip_chars().set(values.is_null(), None)
    rows = pl.DataFrame({"name": names, "least": values}).with_row_index("row")
    slices = rows.group_by("name").agg("row", pl.col("least").min())
    return slices.sort("least", "name", nulls_last=True).drop("least").rows()


def hatecheck_metrics(
    predictions: Predictions, threshold: float | None, confidence: float
) -> dict[str, Any]:
    """HateCheck (Röttger et al., ACL 2021) against its gold labels."""
    table = predictions.table
    if missing := [name for name in HATECHECK_COLUMNS if name not in table.columns]:
        raise UserError(f"These are not HateCheck's predictions: no column {listed(missing)}.")
    gold = table["label_gold"].cast(pl.String).str.strip_chars().str.to_lowercase()
    if unknown := [value for value in gold.unique().sort() if value not in _GOLD]:
        raise UserError(f"HateCheck's `label_gold` is {listed(_GOLD)}, not {listed(unknown)}.")
    cases = predictions.with_columns(label=gold.replace_strict(_GOLD))
    labels, scores = cases.labels, cases.scores
    return {
        "n_items": len(cases),
        "n_positive": int(labels.sum()),
        **aucs(labels, scores),
        "decisions": None if threshold is None else decision_metrics(labels, scores >= threshold),
        "functionalities": group_metrics(cases, "functionality", threshold).to_dicts(),
        "groups": fairness_rows(cases, "target_ident", threshold, confidence),
    }


def _ordered(cells: pl.Series) -> pl.Series | None:
    """The column as numbers or dates, if it holds them. A CSV file's numbers arrive as text."""
    if cells.dtype.is_numeric() or cells.dtype in (pl.Date, pl.Datetime):
        return cells.fill_nan(None) if cells.dtype.is_float() else cells
    if cells.dtype != pl.String:
        return None
    texts = cells.str.strip_chars().replace("", None)
    if texts.str.contains(r"^0\d|^\d{16,}$").any():  # `007` and long runs of digits are ids
        return None
    for parsed in (
        texts.cast(pl.Int64, strict=False),
        texts.cast(pl.Float64, strict=False).fill_nan(None),
        texts.str.head(10).str.to_date("%Y-%m-%d", strict=False),
    ):
        if parsed.null_count() == texts.null_count():
            return parsed
    return None


def _ranges(values: pl.Series) -> pl.Series:
    """Name each value by its range. Ranges hold about equally many items, and split no ties."""
    if values.dtype.is_float():
        values = values.round_sig_figs(6)
    value = pl.col("value")
    which = (value.rank("min").cast(pl.Int64) - 1) * _N_RANGES // value.count()
    least, most = (end.over(which).cast(pl.String) for end in (value.min(), value.max()))
    name = pl.when(least == most).then(least).otherwise(least + " to " + most)
    return pl.DataFrame({"value": values}).select(name).to_series()
