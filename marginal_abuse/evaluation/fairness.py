"""Whether the model's mistakes fall on some groups more than on others."""

from typing import Any

import numpy as np
import polars as pl

from marginal_abuse.errors import UserError, listed
from marginal_abuse.evaluation.bounds import rate_bounds
from marginal_abuse.stats.metrics import Scores, aucs, decision_metrics, ratio
from marginal_abuse.evaluation.predictions import Predictions

Members = list[tuple[str | None, list[int]]]  # each group's name and row numbers

SEPARATOR = "|"
_SCHEMA = {
    "group": pl.String,
    **dict.fromkeys(("n_items", "n_positive", "n_flagged", "false_positives"), pl.Int64),
    **dict.fromkeys(("subgroup_auc", "bpsn_auc", "bnsp_auc", "overall_auc"), pl.Float64),
    **dict.fromkeys(("pr_auc", "mean_score"), pl.Float64),
    **dict.fromkeys(("false_positive_rate", "recall", "precision", "accuracy"), pl.Float64),
}


def group_metrics(predictions: Predictions, column: str, threshold: float | None) -> pl.DataFrame:
    """One row for each group in `column`, by name. Items in no group make a last, null group.

    An item is in several groups if its cell is a list, or names them with `|` in between. A
    group's background is every other item. `bpsn_auc` ranks background positives against the
    group's negatives (low: its harmless items get flagged); `bnsp_auc` ranks the group's positives
    against background negatives (low: its abuse gets missed). `threshold` is on the scale of the
    predictions' scores; without one, the figures that need it are null.
    """
    return member_metrics(predictions, group_members(predictions.table, column), threshold)


def fairness_rows(
    predictions: Predictions, column: str, threshold: float | None, confidence: float
) -> list[dict[str, Any]]:
    """`group_metrics`, with each group's false-positive rate held against that of the rest.

    A group is `overflagged` if its rate is clearly the higher, allowing for the number of groups.
    The two exact bounds are combined as Newcombe (1998) combines them.
    """
    groups = group_members(predictions.table, column)
    rows = member_metrics(predictions, groups, threshold).to_dicts()
    harmless, units = predictions.labels == 0, predictions.units
    flagged = predictions.scores >= (np.inf if threshold is None else threshold)
    level = 1 - (1 - confidence) / max(len(rows), 1)
    for row, (name, members) in zip(rows, groups, strict=True):
        own, rate = np.zeros(len(harmless), dtype=bool), row["false_positive_rate"]
        own[members] = True
        own, rest = harmless & own, harmless & ~own
        others = None if threshold is None else ratio(flagged[rest].sum(), rest.sum())
        row |= {"rest_false_positive_rate": others, "overflagged": False}
        if name is not None and rate is not None and others is not None and rate > others:
            least = rate_bounds(flagged[own], units[own], level)[0]
            most = rate_bounds(flagged[rest], units[rest], level)[1]
            row["overflagged"] = bool(rate - others > np.hypot(rate - least, most - others))
    return rows


def member_metrics(
    predictions: Predictions, groups: Members, threshold: float | None
) -> pl.DataFrame:
    """The rows of `group_metrics`, for groups that are given by their row numbers."""
    labels, scores = predictions.labels, predictions.scores
    positives, negatives = np.sort(scores[labels == 1]), np.sort(scores[labels == 0])
    overall = aucs(labels, scores)["roc_auc"]
    rows: list[dict[str, Any]] = []
    for group, members in groups:
        own_labels, own_scores = labels[members], scores[members]
        own_positives = own_scores[own_labels == 1]
        own_negatives = np.sort(own_scores[own_labels == 0])
        # Pairs against the background are pairs against everyone, less those within the group.
        within = _wins(own_positives, own_negatives)
        over_own = len(positives) * len(own_negatives) - _wins(own_negatives, positives) - within
        over_others = _wins(own_positives, negatives) - within
        n_positive, n_negative = len(own_positives), len(own_negatives)
        rows.append(
            {
                "group": group,
                "n_items": len(members),
                "n_positive": n_positive,
                "subgroup_auc": ratio(within, n_positive * n_negative),
                "bpsn_auc": ratio(over_own, (len(positives) - n_positive) * n_negative),
                "bnsp_auc": ratio(over_others, n_positive * (len(negatives) - n_negative)),
                "overall_auc": overall,
                "pr_auc": aucs(own_labels, own_scores)["pr_auc"],
                "mean_score": float(own_scores.mean()),
            }
        )
        if threshold is not None:
            rows[-1] |= decision_metrics(own_labels, own_scores >= threshold)
    return pl.DataFrame(rows, schema=_SCHEMA)


def group_members(table: pl.DataFrame, column: str) -> Members:
    """Each group with its row numbers."""
    if column not in table.columns:
        raise UserError(f"The predictions have no column {column!r}: {listed(table.columns, 30)}.")
    cells = table[column]
    try:
        if isinstance(cells.dtype, pl.List | pl.Array):
            names = cells.cast(pl.List(pl.String))
        else:
            names = cells.cast(pl.String).str.split(SEPARATOR)
    except pl.exceptions.PolarsError as error:
        raise UserError(f"Column {column!r} holds {cells.dtype}, which names no groups.") from error
    name = pl.element().str.strip_chars()
    names = names.list.eval(name.filter(name != "")).list.unique()
    return (
        pl.DataFrame({"group": names})
        .with_row_index("row")
        .explode("group", empty_as_null=True, keep_nulls=True)
        .group_by("group")
        .agg("row")
        .sort("group", nulls_last=True)
        .rows()
    )


def _wins(scores: Scores, sorted_others: Scores) -> float:
    """The number of pairs in which `scores` has the higher one, a tie counting half."""
    below = np.searchsorted(sorted_others, scores, side="left")
    return float(np.sum(below + np.searchsorted(sorted_others, scores, side="right")) / 2)
