"""Exact binomial bounds for items that come in units, and precision at another prevalence.

Items of one split unit tend to be right or wrong together. So counts are divided by their design
effect before an exact bound is taken (Korn and Graubard, 1998). Single items are left as they are.
"""

from typing import Any

import numpy as np
from scipy.special import betainc, betaincinv

from marginal_abuse.stats.metrics import Figures, Labels, Mask, Scores, decision_metrics

Units = Labels  # the number of each item's split unit


def clopper_pearson(hits: Any, trials: Any, confidence: float) -> tuple[Scores, Scores]:
    """Return exact lower and upper bounds on a rate, for numbers or arrays.

    Each is one-sided, so a confidence of 0.975 gives a 95% interval. No trials give 0 and 1.
    """

    def lower(count: Any) -> Scores:
        """Return the lower bound on a rate that gave `count` hits in the trials."""
        return np.where(count > 0, betaincinv(count, trials - count + 1, 1 - confidence), 0.0)

    return lower(hits), 1 - lower(trials - hits)


def p_value(hits: Any, trials: Any, rate: float) -> Scores:
    """Return the chance of at least so many hits at this true rate."""
    return np.where(hits > 0, betainc(hits, trials - hits + 1, rate), 1.0)


def effective_units(sizes: np.ndarray) -> float:
    """Return how many units of equal size are worth as much as these sizes (Kish, 1965).

    `sizes` has the number of items in each unit.
    """
    return float(sizes.sum() ** 2 / np.sum(sizes**2)) if sizes.any() else 0.0


def effective_counts(hits: Any, trials: Any, hh: Any, ht: Any, tt: Any) -> tuple[Any, Any]:
    """Return hits and trials, scaled down to the number of independent items that they are worth.

    `hh`, `ht` and `tt` are the sums over units of hits², hits × trials and trials². The design
    effect is estimated as if one more unit had been wholly wrong, since a sample with few mistakes
    cannot show whether they come in groups.
    """
    rate = hits / trials
    size = tt / trials
    between_units = hh - 2 * rate * ht + rate**2 * tt
    effect = np.clip((between_units + size**2) / (hits * (1 - rate) + size), 1, size)
    return hits / effect, trials / effect


def rate_bounds(hit: Mask, units: Units, confidence: float) -> list[float]:
    """Return [lower, upper] bounds on the share of these items that are hits.

    Each bound is one-sided. `hit` and `units` have an entry for each item.
    """
    h = np.bincount(units, hit)
    t = np.bincount(units)
    hits, trials = effective_counts(h.sum(), t.sum(), h @ h, h @ t, t @ t)
    return [float(end) for end in clopper_pearson(hits, trials, confidence)]


def at_prevalence(precision: Any, measured_at: float, prevalence: float | None) -> Any:
    """Return the precision that the same recall and false-positive rate give at `prevalence`.

    A prevalence is a share of positives, and `measured_at` is the one at which `precision` was
    measured. With a `prevalence` of None, `precision` comes back as it is.
    """
    if prevalence is None:
        return precision
    true = precision * prevalence / measured_at
    return true / (true + (1 - precision) * (1 - prevalence) / (1 - measured_at))


def bounded_metrics(
    labels: Labels,
    flagged: Mask,
    confidence: float,
    prevalence: float | None,
    units: Units | None = None,
) -> Figures:
    """Return `decision_metrics`, with one-sided bounds on precision and recall.

    The bounds are `precision_lower`, `precision_upper`, `recall_lower` and `recall_upper`. They
    hold if these labels played no part in choosing what to flag. By default each item is a unit.

    The key `at_prevalence` has `precision`, its two bounds and `flagged_share`, as they would be if
    `prevalence`, which it also has, were the share of positives. It is None without a prevalence, a
    flagged item or both classes.
    """
    figures = decision_metrics(labels, flagged)
    positive = labels == 1
    units = np.arange(len(labels)) if units is None else units
    for name, hit, tried in (("precision", positive, flagged), ("recall", flagged, positive)):
        ends = rate_bounds(hit[tried], units[tried], confidence) if tried.any() else (None, None)
        figures[f"{name}_lower"], figures[f"{name}_upper"] = ends
    deployed = None
    if prevalence and flagged.any() and 0 < (rate := float(positive.mean())) < 1:
        names = ("precision", "precision_lower", "precision_upper")
        deployed = {name: at_prevalence(figures[name], rate, prevalence) for name in names}
        deployed["prevalence"] = prevalence
        deployed["flagged_share"] = (
            prevalence * figures["recall"] + (1 - prevalence) * figures["false_positive_rate"]
        )
    return figures | {"at_prevalence": deployed}
