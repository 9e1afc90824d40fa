"""The figures for parts of the test items: groups, slices, HateCheck's cases and single items.

A group is the items that are about some people, and is checked for fairness. A slice is the items
that have one value in any column.

HateCheck is a public set of test cases for hate speech classifiers. Each case tests one
"functionality", such as negation.
"""

from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from marginal_abuse.data.annotations import joined_context
from marginal_abuse.data.suggested_rows import BOOKKEEPING
from marginal_abuse.errors import UserError, listed
from marginal_abuse.evaluation.predictions import COLUMNS, Predictions
from marginal_abuse.stats.bounds import rate_bounds
from marginal_abuse.stats.metrics import (
    Figures,
    Mask,
    Ranking,
    Scores,
    decision_metrics,
    ranking_metrics,
    ratio,
)

Members = list[tuple[str | None, list[int]]]  # each group's name and row numbers

_AT_THRESHOLD = (
    "n_flagged",
    "false_positives",
    "false_positive_rate",
    "recall",
    "precision",
    "accuracy",
)
HATECHECK_COLUMNS = ("functionality", "target_ident", "label_gold")
_MOST_VALUES = 20  # a column with more is no default slice, and its numbers are cut into ranges
_N_RANGES = 5
_GOLD = {"hateful": 1, "non-hateful": 0}
_MOST_MISTAKES = 20


def group_metrics(
    predictions: Predictions, column: str, threshold: float | None, confidence: float | None = None
) -> list[Figures]:
    """Return a row for each group in `column`, by name. Items in none make a last, null group.

    A row has `group`, the `_part_metrics` with `roc_auc` renamed `subgroup_auc`, `bpsn_auc`,
    `bnsp_auc` and `overall_auc`, the ROC AUC of all items.

    An item is in several groups if its cell is a list, or names them with `|` in between. A group's
    background is every other item. `bpsn_auc` ranks background positives against the group's
    negatives (low: its harmless items get flagged); `bnsp_auc` ranks the group's positives against
    background negatives (low: its abuse gets missed). `threshold` is on the scale of the
    predictions' scores; without one, the figures that need it are null.

    With a `confidence`, a row also has `rest_false_positive_rate`, that of its background, and
    `overflagged`: whether the group's rate is clearly the higher, allowing for the number of
    groups. The two exact bounds are combined as Newcombe (1998) combines them.
    """
    units = predictions.units
    groups = _group_members(predictions.table, column)
    ranking = Ranking(predictions.labels, predictions.scores)
    harmless = predictions.labels == 0
    flagged = predictions.flags(threshold)
    overall = ranking.among(np.ones_like(harmless))["roc_auc"]
    rows = _part_metrics(predictions, "group", groups, threshold)
    for row, (group, members) in zip(rows, groups, strict=True):
        inside = np.zeros_like(harmless)
        inside[members] = True
        row.update(
            subgroup_auc=row.pop("roc_auc"),
            bpsn_auc=ranking.among(inside == harmless)["roc_auc"],
            bnsp_auc=ranking.among(inside != harmless)["roc_auc"],
            overall_auc=overall,
        )
        if confidence:
            rate = row["false_positive_rate"]
            ours = harmless & inside
            rest = harmless & ~inside
            others = None if threshold is None else ratio(flagged[rest].sum(), rest.sum())
            row.update(rest_false_positive_rate=others, overflagged=False)
            if group and rate and others is not None and rate > others:
                level = 1 - (1 - confidence) / len(groups)
                least, _ = rate_bounds(flagged[ours], units[ours], level)
                _, most = rate_bounds(flagged[rest], units[rest], level)
                row["overflagged"] = bool(rate - others > np.hypot(rate - least, most - others))
    return rows


def _part_metrics(
    predictions: Predictions, kind: str, parts: Members, threshold: float | None
) -> list[Figures]:
    """Return a row for each group or slice, which starts with its name under the key `kind`.

    `n_items`, `n_positive`, `roc_auc`, `pr_auc` and `mean_score` follow, and then the keys of
    `_AT_THRESHOLD`, which are None without a threshold.
    """
    labels = predictions.labels
    scores = predictions.scores
    flagged = predictions.flags(threshold)
    rows = []
    for name, members in parts:
        decided = {} if threshold is None else decision_metrics(labels[members], flagged[members])
        rows.append(
            {
                kind: name,
                **ranking_metrics(labels[members], scores[members]),
                "mean_score": float(scores[members].mean()),
                **{key: decided.get(key) for key in _AT_THRESHOLD},
            }
        )
    return rows


def _group_members(table: pl.DataFrame, column: str) -> Members:
    """Return each group's name and row numbers, sorted by name. Rows in none are under None."""
    if column not in table:
        raise UserError(
            f"The predictions have no column {column!r}: {listed(table.columns, 30)}. If you added "
            "it to the labels after a `build`, run the same `build` again."
        )
    cells = table[column]
    try:
        if isinstance(cells.dtype, pl.List | pl.Array):
            names = cells.cast(pl.List(pl.String))
        else:
            names = cells.cast(pl.String).str.split("|")
    except pl.exceptions.PolarsError as error:
        raise UserError(f"Column {column!r} holds {cells.dtype}, which names no groups.") from error
    name = pl.element().str.strip_chars()
    names = names.list.eval(name.filter(name != "")).list.unique()
    rows = names.to_frame("group").with_row_index("row").explode("group", empty_as_null=True)
    return rows.group_by("group").agg("row").sort("group", nulls_last=True).rows()


def default_slices(predictions: Predictions) -> list[str]:
    """Return the data's columns that look like categories, and `truncated` if any text was."""
    hidden = {*COLUMNS, "text", *BOOKKEEPING} - {"truncated"}
    return [
        column.name
        for column in predictions.table
        if column.name not in hidden
        and not (column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Duration))
        and 1 < column.n_unique() <= min(_MOST_VALUES, len(column) // 2)
    ]


def slice_metrics(predictions: Predictions, column: str, threshold: float | None) -> list[Figures]:
    """Return a row for each slice of `column`: its `value` and its `_part_metrics`."""
    return _part_metrics(predictions, "value", slice_members(predictions, column), threshold)


def slice_members(predictions: Predictions, column: str) -> Members:
    """Return each slice's name and row numbers. Rows with no value come last, under None.

    A slice is one value of `column`, or a range if it holds many numbers or dates.
    """
    table = predictions.table
    if column not in table or (values := _ordered(table[column])) is None:
        return _group_members(table, column)
    names = _ranges(values) if values.n_unique() > _MOST_VALUES else table[column]
    names = names.cast(pl.String).str.strip_chars().set(values.is_null(), None)
    rows = pl.DataFrame({"name": names, "least": values}).with_row_index("row")
    slices = rows.group_by("name").agg("row", pl.col("least").min())
    return slices.sort("least", "name", nulls_last=True).drop("least").rows()


def holds_hatecheck(path: Path) -> bool:
    """Return whether a file has HateCheck's columns. Its rows, maybe millions, are not read."""
    try:
        return set(HATECHECK_COLUMNS) <= set(pl.scan_parquet(path, glob=False).collect_schema())
    except (OSError, pl.exceptions.PolarsError):
        return False


def hatecheck_metrics(
    predictions: Predictions, threshold: float | None, confidence: float
) -> Figures:
    """Return the figures on HateCheck (Röttger et al., ACL 2021), against its gold labels.

    They are `n_items`, `n_positive`, `roc_auc`, `pr_auc`, `decisions` (the `decision_metrics` at
    the threshold, or None), and the rows of `group_metrics` for `functionalities` and target
    `groups`. `is_sample` says that these are only some of its cases.
    """
    table = predictions.table
    if missing := [name for name in HATECHECK_COLUMNS if name not in table]:
        raise UserError(f"These are not HateCheck's predictions: no column {listed(missing)}.")
    gold = table["label_gold"].cast(pl.String).str.strip_chars().str.to_lowercase()
    if unknown := [value for value in gold.unique().sort() if value not in _GOLD]:
        raise UserError(f"HateCheck's `label_gold` is {listed(_GOLD)}, not {listed(unknown)}.")
    cases = predictions.with_columns(label=gold.replace_strict(_GOLD))
    decided = None if threshold is None else decision_metrics(cases.labels, cases.flags(threshold))
    return {
        **ranking_metrics(cases.labels, cases.scores),
        "is_sample": "is_sample" in predictions.metadata,
        "decisions": decided,
        "functionalities": group_metrics(cases, "functionality", threshold),
        "groups": group_metrics(cases, "target_ident", threshold, confidence),
    }


def _ordered(cells: pl.Series) -> pl.Series | None:
    """Return the column as numbers or dates, if it holds them, perhaps as text."""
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
    """Return the name of each value's range, such as `3 to 7`.

    Ranges hold about equally many items, and split no ties.
    """
    if values.dtype.is_float():
        values = values.round_sig_figs(6)
    value = pl.col("value")
    which = (value.rank("min").cast(pl.Int64) - 1) * _N_RANGES // value.count()
    least, most = (end.over(which).cast(pl.String) for end in (value.min(), value.max()))
    name = pl.when(least == most).then(least).otherwise(least + " to " + most)
    return values.to_frame("value").select(name).to_series()


def worst_mistakes(test: Predictions, flagged: Mask) -> Figures:
    """Return the flagged negatives scoring highest, and the missed positives scoring lowest.

    `false_positives` and `false_negatives` each list up to `_MOST_MISTAKES` of them, as `examples`.
    `n_false_positives` and `n_false_negatives` count them all.
    """
    positive = test.labels == 1
    scores = test.scores
    wrongly = flagged & ~positive
    missed = ~flagged & positive
    return {
        "n_false_positives": int(wrongly.sum()),
        "n_false_negatives": int(missed.sum()),
        "false_positives": examples(test, wrongly, scores, _MOST_MISTAKES),
        "false_negatives": examples(test, missed, -scores, _MOST_MISTAKES),
    }


def examples(
    test: Predictions, chosen: Mask, priority: Scores, most: int | None = None, **columns: Any
) -> list[Figures]:
    """Return a dict for each `chosen` item, highest `priority` first, and at most `most` of them.

    Each has `item`, `score`, the `columns`, `label`, `positive_votes`, `n_votes`, `gold` and
    `text`, with None for what is not known, and `context` if the model reads any. `chosen`,
    `priority` and each of `columns` have an entry for every item of `test`.
    """
    table = test.table
    votes = pl.col("votes").list
    rows = table.select(
        "item",
        "score",
        **columns,
        label=test.labels,
        positive_votes=votes.sum() if "votes" in table else None,
        n_votes=votes.len() if "votes" in table else None,
        gold=table.get_column("gold", default=None),
        text=table.get_column("text", default=None),
        priority=priority,
    )
    if test.context:
        rows = rows.with_columns(context=joined_context(test.inputs(), test.context))
    rows = rows.filter(chosen).sort("priority", "item", descending=[True, False])
    return rows.drop("priority")[:most].to_dicts()
