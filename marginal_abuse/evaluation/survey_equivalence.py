"""How many raters a model is worth: survey equivalence (Resnick et al., 2021).

One vote on an item is hidden. The model predicts it from the text, and a panel of k other raters
predicts it from their votes. The k at which the panel's squared error falls to the model's is the
model's worth. Every choice of hidden vote and panel is counted exactly, so nothing is sampled.
"""

import numpy as np
import polars as pl
from scipy.special import binom, stdtrit

from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.stats.calibration import Calibrator
from marginal_abuse.stats.metrics import LEAST_POSITIVES, Figures, Labels, Scores

LEAST_ITEMS = 30
_LARGEST_PANEL = 10


def survey_equivalence(validation: Predictions, test: Predictions, confidence: float) -> Figures:
    """Return the model's worth in raters as `value`, with `low`, `high`, `most` and `curve`.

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
