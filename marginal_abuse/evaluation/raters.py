"""The model against the raters: how many it is worth, each one's votes, their doubt and groups."""

import numpy as np
import polars as pl
from scipy.special import binom, stdtrit

from marginal_abuse.data import Annotations
from marginal_abuse.errors import UserError, listed
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.stats.calibration import Calibrator
from marginal_abuse.stats.metrics import LEAST_POSITIVES, Figures, Labels, Scores, aucs
from marginal_abuse.stats.rater_groups import RaterGroups, Rows

LEAST_ITEMS = 30  # with several votes, to measure a model's worth in raters
_LARGEST_PANEL = 10
_N_BINS = 5


def rater_accuracy(predictions: Predictions) -> Figures | None:
    """Return how often a score's side of 0.5 is a rater's vote, or None if there are no votes.

    The keys are `floor_answer` (the commonest vote, `yes` or `no`), `overall`, and `by_rater`,
    which has a row for each `rater`, the busiest first. `overall` and each row have `n_votes`,
    `positive_rate` and four accuracies.

    `accuracy` uses the item's score and `head_accuracy` that rater's own head, if the model has
    heads. Two yardsticks stand beside them. `floor_accuracy` is that of always giving
    `floor_answer`. `others_accuracy` is how often the majority of the item's other raters gives the
    same vote (a tie counts half).
    """
    table = predictions.table
    if table.is_empty() or not {"raters", "votes"} <= set(table.columns):
        return None
    vote = pl.col("votes")
    votes = (
        table.select("score", "raters", "votes", "^vote_scores$")
        .with_row_index("row")
        .explode(pl.selectors.exclude("row", "score"))
        .drop_nulls("votes")
        .with_columns(vote.cast(pl.Int64))
        # The share of the item's other raters who say yes. It is NaN if there are none.
        .with_columns(others=(vote.sum().over("row") - vote) / (pl.len().over("row") - 1))
    )
    commonest = int(2 * votes["votes"].sum() > len(votes))
    heads = pl.col("vote_scores") if "vote_scores" in table else pl.lit(None)
    lead = (pl.col("others").fill_nan(None) - 0.5).sign()
    figures = {
        "n_votes": pl.len(),
        "positive_rate": vote.mean(),
        "floor_accuracy": (vote == commonest).mean(),
        "accuracy": ((pl.col("score") >= 0.5) == vote).mean(),
        "head_accuracy": ((heads >= 0.5) == vote).mean(),
        "others_accuracy": (0.5 + lead * (vote - 0.5)).mean(),
    }
    by_rater = votes.group_by(rater=pl.col("raters").cast(pl.String)).agg(**figures)
    return {
        "floor_answer": "yes" if commonest else "no",
        "overall": votes.select(**figures).row(0, named=True),
        "by_rater": by_rater.sort("n_votes", "rater", descending=[True, False]).to_dicts(),
    }


def uncertainty(predictions: Predictions) -> Figures | None:
    """Return how well the model's doubt follows the raters' disagreement, where several voted.

    Disagreement is the share of an item's pairs of raters who voted differently. Doubt is
    score · (1 − score), and also `rater_variance` if the model has a head for each rater.

    `n_items` counts the items with several votes, and `n_disputed` those whose votes differ.
    `measures` has the `_tracking` of each kind of doubt, under `score` and `rater_variance`. The
    result is None if no item has two votes.
    """
    if not {"n_votes", "soft_label"} <= set(predictions.table.columns):
        return None
    table = predictions.table.filter(pl.col("n_votes") > 1)
    if table.is_empty():
        return None
    n = pl.col("n_votes").cast(pl.Float64)
    score = pl.col("score").cast(pl.Float64)
    yeses = (n * pl.col("soft_label")).round()  # whole counts, so that 1 of 5 ties with 4 of 5
    disagreement, *doubts = table.select(
        (2 * yeses * (n - yeses) / (n * (n - 1))).alias("disagreement"),
        score * (1 - score),
        "^rater_variance$",
    )
    return {
        "n_items": len(table),
        "n_disputed": (disagreement > 0).sum(),
        "measures": {doubt.name: _tracking(doubt, disagreement) for doubt in doubts},
    }


def _tracking(doubt: pl.Series, disagreement: pl.Series) -> Figures:
    """Return how closely one measure of doubt follows the raters' disagreement, item by item.

    `spearman` and `pearson` are their correlations, and `disputed_auc` is the doubt's ROC AUC at
    finding items with any disagreement. `bins` has `fifth` (1 is the least doubt), `n_items` and
    the mean `disagreement` for each fifth of the items.
    """
    ranks = doubt.rank()
    fifth = ((ranks - 0.5) * _N_BINS // len(ranks)).cast(pl.Int64) + 1
    bins = disagreement.to_frame().group_by(fifth=fifth)
    return {
        "spearman": _correlation(ranks, disagreement.rank()),
        "pearson": _correlation(doubt, disagreement),
        "disputed_auc": aucs((disagreement > 0).to_numpy(), doubt.to_numpy())["roc_auc"],
        "bins": bins.agg(pl.len().alias("n_items"), pl.mean("disagreement"))
        .sort("fifth")
        .to_dicts(),
    }


def _correlation(a: pl.Series, b: pl.Series) -> float | None:
    """Return Pearson's correlation, or None if either side never varies."""
    return (
        float(np.corrcoef(a, b)[0, 1])
        if np.ptp(a.to_numpy()) > 1e-100 and b.n_unique() > 1
        else None
    )


def agreement_by_group(
    test: Predictions, answers: Labels, backgrounds: pl.DataFrame | None, confidence: float
) -> dict[str, Rows]:
    """Return, for each background, how often the model's answer is the vote of each group.

    A background is a fact about each rater, such as their age. The result is {background: {group:
    figures}}, from `RaterGroups.by`. Its gaps are in `agreement`. A yes/no question adds `recall`
    and `false_positive_rate` against the group's votes, and grades add `model_mean_grade`.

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
    table = test.table["item", "raters", "votes"].with_row_index("row")
    task = test.tasks[""]
    rows, raters, labels = table.drop("item").explode("raters", "votes").drop_nulls()
    names, index = np.unique(raters.cast(pl.String), return_inverse=True)
    return Annotations.build(
        table["item", "row"],
        names.tolist(),
        task.classes,
        rows.to_numpy(),
        index,
        labels.to_numpy(),
        ordered=task.ordered,
    )


# How many raters the model is worth


def survey_equivalence(validation: Predictions, test: Predictions, confidence: float) -> Figures:
    """Return the model's worth in raters as `value`, with `low`, `high`, `most` and `curve`.

    This is survey equivalence (Resnick et al., 2021). One vote on an item is hidden. The model
    predicts it from the text, and a panel of k other raters predicts it from their votes. The k at
    which the panel's squared error falls to the model's is the model's worth. Every choice of
    hidden vote and panel is counted exactly, so nothing is sampled.

    The interval allows for the choice of test items, and takes the raters as given. An item's
    number of votes must not depend on the votes: where only disputed items get more, the panels
    look worse than they are.

    `low` and `high` are the ends of its interval. A figure that is above `most`, the largest panel,
    is None. `curve` has `n_raters`, `n_items`, `panel_error` and `model_error` for each size of
    panel. With too few votes it is empty, and the rest are None.
    """
    sizes, yeses = _counts(test)
    val_sizes, val_yeses = _counts(validation)
    units = test.units
    panels = sizes[sizes > 1]
    # A panel's size is measured only if most items can seat it, and one more rater.
    usual = int(np.quantile(panels, 0.5, method="lower")) if len(panels) else 2
    most = min(usual - 1, _LARGEST_PANEL)
    used = sizes > most
    rarer = min(len(set(units[used & side])) for side in (yeses > 0, yeses < sizes))
    if len(set(units[used])) < LEAST_ITEMS or rarer < LEAST_POSITIVES or not val_sizes.any():
        return dict.fromkeys(("value", "low", "high", "most")) | {"curve": []}

    chances = _chance_of_yes(validation, val_sizes, val_yeses)(test.scores)
    model = chances**2 + (1 - 2 * chances) * yeses / sizes.clip(1)
    known = np.r_[sizes, val_sizes], np.r_[yeses, val_yeses]
    curve = []
    leads = []
    for k in range(most + 1):
        rows = sizes > max(k, 1)
        panel = _panel_errors(*known, k)[: len(test)][rows]
        leads.append(_mean(panel - model[rows], units[rows], confidence))
        errors = {"panel_error": float(panel.mean()), "model_error": float(model[rows].mean())}
        curve.append({"n_raters": k, "n_items": len(panel), **errors})
    value, low, high = map(_crossing, np.array(leads).T)
    return {"value": value, "low": low, "high": high, "most": most, "curve": curve}


def _counts(predictions: Predictions) -> Scores:
    """Return each item's number of votes, and of yeses, as two rows."""
    if "votes" not in predictions.table:
        return np.zeros((2, len(predictions)))
    votes = predictions.table["votes"].cast(pl.List(pl.Int64)).list
    return np.nan_to_num([votes.len(), votes.sum()]) * 1.0


def _chance_of_yes(validation: Predictions, sizes: Scores, yeses: Scores) -> Calibrator:
    """Return the map from a score to the chance of one rater's yes, as against a majority's.

    `sizes` and `yeses` are the validation items' `_counts`.
    """
    seats = np.minimum(sizes, 2 * _LARGEST_PANEL)  # an item with thousands of votes is one item
    ayes = np.rint(yeses * seats / sizes.clip(1))
    times = np.r_[ayes, seats - ayes].astype(np.int64)
    labels = np.repeat([1, 0], len(sizes))
    return Calibrator.fit(labels.repeat(times), np.tile(validation.scores, 2).repeat(times))


def _panel_errors(sizes: Scores, yeses: Scores, k: int) -> Scores:
    """Return each item's mean squared error when k of its votes predict another; 0 if too few.

    `sizes` and `yeses` count each item's votes and yeses. A panel with j yeses predicts the share
    of hidden votes that are yes after such panels.
    """
    rows = sizes > max(k, 1)
    j = np.arange(k + 1)
    n = sizes[rows, None]
    yes = yeses[rows, None]
    panels = binom(yes, j) * binom(n - yes, k - j) / binom(n, k)  # the chance of j yeses
    hidden = ((yes - j) / (n - k)).clip(0, 1)  # and then of a hidden yes
    prior = (yes / n).mean()  # one imagined item, for a panel that never occurs
    predicted = ((panels * hidden).sum(axis=0) + prior) / (panels.sum(axis=0) + 1)
    errors = np.zeros(len(sizes))
    errors[rows] = (panels * (predicted**2 + (1 - 2 * predicted) * hidden)).sum(axis=1)
    return errors


def _mean(values: Scores, units: Labels, confidence: float) -> list[float]:
    """Return a mean over items, and the ends of its interval. A unit's items go together.

    A few confident mistakes make up much of a squared error, and a sample that lacks them looks
    both good and steady. So Student's interval is widened on that side, as in Hall (1992).
    """
    mean = float(values.mean())
    n_units = len(set(units))
    sums = np.bincount(units, values - mean)
    spread = np.sqrt((sums**2).sum() * n_units / (n_units - 1))
    plain = stdtrit(n_units - 1, (1 + confidence) / 2) * np.array([1, -1])
    skew = ((sums / max(spread, 1e-12)) ** 3).sum()
    root = np.cbrt(1 + skew * (plain - skew / 6))
    skewed = 3 * (plain - skew / 6) / (root**2 + root + 1)
    ends = mean - np.r_[plain, skewed] * spread / len(values)
    return [mean, ends.min(), ends.max()]


def _crossing(leads: Scores) -> float | None:
    """Return the panel size, interpolated, at which the model's lead ends; None if it never does.

    `leads[k]` is the error of a panel of k raters less the model's.
    """
    if leads[-1] > 0:
        return None
    if not len(ahead := np.flatnonzero(leads > 0)):
        return 0.0
    k = ahead[-1]
    return float(k + leads[k] / (leads[k] - leads[k + 1]))
