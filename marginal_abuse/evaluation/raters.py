"""The model against the raters: each one's votes, their disagreement, and groups of them."""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from marginal_abuse.data import Annotations
from marginal_abuse.errors import UserError, listed
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.stats.metrics import Labels, Scores, aucs
from marginal_abuse.stats.rater_groups import RaterGroups, Rows

_N_BINS = 5


def rater_accuracy(predictions: Predictions) -> dict[str, Any] | None:
    """Return how often a score's side of 0.5 is a rater's vote: `overall`, and in `by_rater`.

    `accuracy` uses the item's score and `head_accuracy` that rater's own head, if the model has
    heads. Two yardsticks stand beside them. `floor_accuracy` is that of always giving
    `floor_answer`, the commonest vote. `others_accuracy` is how often the majority of the item's
    other raters gives the same vote (a tie counts half).
    """
    table = predictions.table
    if table.is_empty() or not {"raters", "votes"} <= set(table.columns):
        return None
    heads = ["vote_scores"] if "vote_scores" in table.columns else []
    votes = (
        table.select(
            "score",
            "raters",
            "votes",
            *heads,
            n=pl.col("votes").list.len().cast(pl.Int64),
            positives=pl.col("votes").list.sum().cast(pl.Int64),
        )
        .filter(pl.col("n") > 0)
        .explode("raters", "votes", *heads)
    )
    vote = pl.col("votes").cast(pl.Int64)
    lead = (2 * (pl.col("positives") - vote) - (pl.col("n") - 1)).sign()  # of the other raters
    commonest = int(2 * votes["votes"].cast(pl.Int64).sum() > len(votes))
    figures = {
        "n_votes": pl.len(),
        "positive_rate": vote.mean(),
        "floor_accuracy": (vote == commonest).mean(),
        "accuracy": ((pl.col("score") >= 0.5) == (vote == 1)).mean(),
        "head_accuracy": ((pl.col(heads) >= 0.5) == (vote == 1)).mean() if heads else pl.lit(None),
        "others_accuracy": pl.when(pl.col("n") > 1).then((1 + lead * (2 * vote - 1)) / 2).mean(),
    }
    by_rater = votes.group_by(rater=pl.col("raters").cast(pl.String)).agg(**figures)
    return {
        "floor_answer": "yes" if commonest else "no",
        "overall": votes.select(**figures).row(0, named=True),
        "by_rater": by_rater.sort("n_votes", "rater", descending=[True, False]).to_dicts(),
    }


def uncertainty(predictions: Predictions) -> dict[str, Any] | None:
    """Return how well the model's doubt follows the raters' disagreement, where several voted.

    Disagreement is the share of an item's pairs of raters who voted differently. Doubt is
    score · (1 − score), and also `rater_variance` if the model has a head for each rater.
    """
    if not {"n_votes", "soft_label"} <= set(predictions.table.columns):
        return None
    table = predictions.table.filter(pl.col("n_votes") > 1)
    if table.is_empty():
        return None
    n, soft, scores = (
        table[name].cast(pl.Float64).to_numpy() for name in ("n_votes", "soft_label", "score")
    )
    positives = np.rint(n * soft)  # whole counts, so that 1 of 5 ties with 4 of 5
    disagreement = 2 * positives * (n - positives) / (n * (n - 1))
    doubts = {"score": scores * (1 - scores)}
    if "rater_variance" in table.columns:
        doubts["rater_variance"] = table["rater_variance"].cast(pl.Float64).to_numpy()
    return {
        "n_items": len(table),
        "n_disputed": int(np.sum(disagreement > 0)),
        "measures": {name: _tracking(doubt, disagreement) for name, doubt in doubts.items()},
    }


def _tracking(doubt: Scores, disagreement: Scores) -> dict[str, Any]:
    """Return the correlations of one measure of doubt, and the disagreement in each fifth of it."""
    ranks = pl.Series(doubt).rank().to_numpy()
    which = ((ranks - 0.5) * _N_BINS // len(ranks)).astype(np.int64)
    return {
        "spearman": _correlation(ranks, pl.Series(disagreement).rank().to_numpy()),
        "pearson": _correlation(doubt, disagreement),
        "disputed_auc": aucs((disagreement > 0).astype(np.int64), doubt)["roc_auc"],
        "bins": [
            {
                "fifth": int(fifth) + 1,
                "n_items": int(np.sum(which == fifth)),
                "disagreement": float(disagreement[which == fifth].mean()),
            }
            for fifth in np.unique(which)
        ],
    }


def _correlation(a: Scores, b: Scores) -> float | None:
    """Return Pearson's correlation, or None if either side never varies."""
    return float(np.corrcoef(a, b)[0, 1]) if np.ptp(a) > 1e-100 and np.ptp(b) else None


def agreement_by_group(
    test: Predictions, answers: Labels, backgrounds: pl.DataFrame | None, confidence: float
) -> dict[str, Rows]:
    """Return, for each background, how often the model's answer is the vote of each group.

    Args:
        test: One question's predictions.
        answers: The position of the class that the model gives each item.
        backgrounds: `rater`, and a column for each background.
        confidence: The level of the intervals.
    """
    if backgrounds is None or backgrounds.width < 2 or not len(test):
        return {}
    votes = _votes(test)
    if not backgrounds["rater"].is_in(votes.raters).any():
        raise UserError(
            "The backgrounds name none of the test items' raters, such as "
            f"{listed(votes.raters[:3])}. Give a file that does as --backgrounds."
        )
    answers = answers[votes.items["row"].to_numpy()][votes.item_index]
    agrees = (answers == votes.label_index).astype(np.float64)
    means = {"agreement": agrees}
    if votes.is_binary:
        means["recall"] = np.where(votes.label_index == 1, answers, np.nan)
        means["false_positive_rate"] = np.where(votes.label_index == 0, answers, np.nan)
    elif votes.ordered:
        means["model_mean_grade"] = answers.astype(np.float64)
    return RaterGroups(votes, {None: agrees}, means, confidence).by(backgrounds)


def _votes(test: Predictions) -> Annotations:
    """Return the votes that predictions hold. Each item has its `row` among them."""
    if "raters" not in test.table or "votes" not in test.table:
        raise UserError("These predictions hold no raters' votes. Run `test` again.")
    table, task = test.table.select("item", "raters", "votes").with_row_index("row"), test.tasks[""]
    rows, raters, labels = table.drop("item").explode("raters", "votes").drop_nulls()
    names, index = np.unique(raters.cast(pl.String).to_numpy(), return_inverse=True)
    items = table.select("item", "row")
    votes = Annotations.build(
        items, [*names], task.classes, rows.to_numpy(), index, labels.to_numpy()
    )
    return replace(votes, ordered=task.ordered)
