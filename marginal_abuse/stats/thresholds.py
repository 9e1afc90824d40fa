"""Choose a threshold on validation, so that a target holds on new items at a stated confidence.

Trying every threshold and keeping the lowest whose bound passes would overstate the confidence:
one of many passes by luck. Thresholds are tested in a fixed order instead, and a failure ends the
run of tests, which costs no correction for their number.

An item is flagged if its score reaches the threshold. `alpha` is always the allowed chance of
claiming a target that is not met. A threshold *shows* a precision if a one-sided test at that level
finds its precision to be higher. `units` numbers each item's unit, such as its group. With None,
the items are independent.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import polars as pl

from marginal_abuse.errors import UserError
from marginal_abuse.stats.bounds import (
    Units,
    at_prevalence,
    effective_counts,
    effective_units,
    p_value,
)
from marginal_abuse.stats.metrics import Labels, Scores, sweep

LEAST_RECALL = 0.1  # a threshold that catches fewer of the positives is of no use


@dataclass(frozen=True)
class Target:
    """What the threshold must achieve. With neither figure, the best F1.

    Attributes:
        precision: The least share of flagged items that are positive.
        recall: The least share of positive items that are flagged.
        confidence: How sure each one-sided bound is.
        prevalence: The share of positives in deployment, at which precision and F1 are meant.
    """

    precision: float | None = None
    recall: float | None = None
    confidence: float = 0.95
    prevalence: float | None = None

    def __post_init__(self) -> None:
        if self.precision is not None and self.recall is not None:
            raise UserError(
                "Give a target precision or a target recall, not both: "
                "one sets the threshold, and the other is then measured."
            )
        for name, value, least, example in (
            ("target precision", self.precision, 0, 0.9),
            ("target recall", self.recall, 0, 0.8),
            ("confidence", self.confidence, 0.5, 0.95),
            ("prevalence", self.prevalence, 0, 0.02),
        ):
            if value is not None and not least < value < 1:
                raise UserError(
                    f"The {name} must be above {least} and below 1, "
                    f"such as {example} for {example:.0%}; it is {value:g}."
                )

    @property
    def figure(self) -> str:
        """The name of the figure that must be reached."""
        return "precision" if self.precision else "recall"

    @property
    def least(self) -> float:
        """What it must reach, or 0 if no target was given."""
        return self.precision or self.recall or 0

    def __str__(self) -> str:
        where = f" at {share(self.prevalence)} prevalence" if self.prevalence else ""
        if self.precision:
            return f"{share(self.precision)} precision{where}"
        return f"{share(self.recall)} recall" if self.recall else f"the best F1{where}"


def share(value: float) -> str:
    """Return a setting as a percentage, unrounded: `90%`, `99.95%`."""
    return f"{100 * value:.10g}%"


@dataclass(frozen=True)
class Choice:
    """A threshold, or what stands in the way of one.

    Attributes:
        value: Flag an item whose score is at least this. None if the data supports no threshold.
        obstacle: Why there is none.
        positives_needed: If they are too few, how many would do for a model that makes no mistake.
        positives_likely: The same, for one that makes half the mistakes that the target allows.
        n_positive_units: How many independent positives the items are worth.
        rate: What a target precision that was missed means at these items' share of positives.
        supported: The highest target precision, in percent, that these items do support.
    """

    value: float | None = None
    obstacle: Literal["no items", "no negatives", "no positives", "too few", "mistakes"] | None = (
        None
    )
    positives_needed: int | None = None
    positives_likely: float = 0
    n_positive_units: float = 0
    rate: float | None = None
    supported: int | None = None


class _Evidence:
    """What the items show at each threshold, from the top score down.

    Attributes:
        values: The thresholds, which are the distinct scores.
        flagged: The number of items that each flags.
        hits: The number of positives among those.
        precision: Its hits and trials at each threshold, counted in independent items.
        recall: The same for recall.
        worth: How many independent items the flagged ones are worth, whatever their labels.
        n_positive_units: How many independent items all the positives are worth.
    """

    def __init__(self, labels: Labels, scores: Scores, units: Units | None) -> None:
        self.values, self.flagged, self.hits = sweep(labels, scores)
        order = np.argsort(-scores, kind="stable")
        hit = labels[order]
        unit = order if units is None else units[order]
        positives = np.bincount(unit, hit)
        self.n_positive_units = effective_units(positives)
        # For each item, its unit's positives and items so far, with itself.
        so_far = pl.cum_sum("hit").over("unit"), pl.cum_count("unit").over("unit")
        h, t = pl.DataFrame({"hit": hit, "unit": unit}).select(so_far).to_numpy().T
        # What each item adds to the sums over units that `effective_counts` takes, as the threshold
        # falls past it: h is a unit's hits, t its flagged items, and p all of its positives.
        steps = hit * (2 * h - 1), h + hit * (t - 1), 2 * t - 1, hit * positives[unit]
        hh, ht, tt, hp = (np.cumsum(step, dtype=float)[self.flagged - 1] for step in steps)
        self.worth = self.flagged**2 / tt
        self.precision = effective_counts(self.hits, self.flagged, hh, ht, tt)
        n_positive = max(self.hits[-1], 1)
        pp = max(positives @ positives, 1)
        self.recall = effective_counts(self.hits, n_positive, hh, hp, pp)


def rules_out(labels: Labels, scores: Scores, target: Target, units: Units | None = None) -> bool:
    """Return whether precision is shown to be below the target at every useful threshold.

    A useful one catches at least `LEAST_RECALL` of the positives. Every one of those tests must
    pass, so their number needs no correction.
    """
    if not target.precision or labels.all() or not labels.any():
        return False
    evidence = _Evidence(labels, scores, units)
    (hits, trials) = evidence.precision
    rate = _on_these_items(target.precision, labels, target)
    below = p_value(trials - hits, trials, 1 - rate) <= 1 - target.confidence
    return bool(below[evidence.hits >= LEAST_RECALL * evidence.hits[-1]].all())


def choose_threshold(
    labels: Labels, scores: Scores, target: Target, units: Units | None = None
) -> Choice:
    """Return a `Choice`: the threshold that meets the target on validation, or why none does."""
    if not len(labels):
        return Choice(obstacle="no items", positives_needed=1)
    if labels.all():
        return Choice(obstacle="no negatives")
    evidence = _Evidence(labels, scores, units)
    alpha = 1 - target.confidence
    if target.precision:
        return _for_precision(labels, evidence, target)
    if target.recall:
        # Recall only grows as the threshold falls, so one run of tests from the bottom is exact.
        passed = p_value(*evidence.recall, target.recall) <= alpha
        if run := passed[::-1].cumprod().sum():
            return Choice(_below(evidence.values, len(passed) - run))
        return _too_few(evidence, target.recall, alpha)
    if not labels.any():
        return Choice(obstacle="no positives", positives_needed=1)
    hits = evidence.hits
    precision = at_prevalence(hits / evidence.flagged, labels.mean(), target.prevalence)
    recall = hits / hits[-1]
    half_f1 = precision * recall / np.where(hits, precision + recall, 1)
    return Choice(_below(evidence.values, half_f1.argmax()))


def _for_precision(labels: Labels, evidence: _Evidence, target: Target) -> Choice:
    """Return a `Choice` with the lowest threshold that shows the target precision.

    If none does, it has no `value`, and its obstacle is `too few` positives or else the model's
    `mistakes`. It then has `rate`, and `supported` if a lower target would be of use.
    """
    alpha = 1 - target.confidence
    rate = _on_these_items(target.least, labels, target)
    if (lowest := _lowest_passing(evidence, rate, alpha)) is not None:
        return Choice(_below(evidence.values, lowest))

    def fails(percent: int) -> bool:
        """Return whether no threshold shows a precision of this many per cent."""
        lower = _on_these_items(percent / 100, labels, target)
        return _lowest_passing(evidence, lower, alpha) is None

    most = bisect_left(range(1, math.ceil(100 * target.least)), True, key=fails)
    useful = most / 100 > (target.prevalence or labels.mean())  # better than flagging everything
    choice = Choice(obstacle="mistakes")
    if evidence.n_positive_units < _least_trials(rate, alpha / 2):
        choice = _too_few(evidence, rate, alpha / 2)
    return replace(choice, rate=rate, supported=most if useful else None)


def _on_these_items(precision: float, labels: Labels, target: Target) -> float:
    """Return what a precision in deployment means at these items' share of positives."""
    if target.prevalence is None or not labels.any():
        return precision
    return min(at_prevalence(precision, target.prevalence, labels.mean()), 1 - 1e-12)


def _lowest_passing(evidence: _Evidence, rate: float, alpha: float) -> int | None:
    """Return the index in `evidence.values` of the lowest threshold that shows `rate`, or None.

    These are fixed-sequence tests of "precision ≤ rate", from the top score down.
    One mistake among the few highest scores would end a single run of tests. So start j, at twice
    as many flagged items as the one before, adds alpha / (j(j+1)) to the level, and a failure
    forfeits only the level gathered so far. The shares sum to alpha. The starts do not depend on
    which items are positive.
    """
    lowest = None
    level = 0.0
    flagged = evidence.flagged
    (hits, trials) = evidence.precision
    size = _least_trials(rate, alpha / 2)
    start = 1
    if not (enough := evidence.worth >= size).any():
        return None
    first = enough.argmax()
    if first and flagged[first - 1] >= size:  # in groups, it takes more items to be worth so many
        size = int(flagged[first])
    while size <= flagged[-1]:
        level += alpha / (start * (start + 1))
        first, last = np.searchsorted(flagged, [size, 2 * size])
        passed = p_value(hits[first:last], trials[first:last], rate) <= level
        if run := passed.cumprod().sum():  # the tests before the first failure
            lowest = first + run - 1
        if not passed.all():
            level = 0.0
        size = 2 * size
        start = start + 1
    return lowest


def _least_trials(rate: float, alpha: float) -> int:
    """Return how many hits in a row show that a rate is above `rate`."""
    return math.ceil(math.log(alpha) / math.log(rate))


def _too_few(evidence: _Evidence, rate: float, alpha: float) -> Choice:
    """Return a `Choice` with no threshold, and how many positives it would take to show `rate`."""
    needed = _least_trials(rate, alpha)
    halfway = (1 + rate) / 2
    trials = np.geomspace(needed, 100 * needed, 400)
    likely = halfway * trials[np.argmax(p_value(halfway * trials, trials, rate) <= alpha)]
    return Choice(None, "too few", needed, likely, evidence.n_positive_units)


def _below(values: Scores, position: int) -> float:
    """Return the point halfway from `values[position]` to the next lower score, or 0 if none is.

    There, rounding flips no decision. `values` has the distinct scores, highest first.
    """
    if position + 1 == len(values):
        return 0.0
    upper, lower = values[position : position + 2]
    return float(max((upper + lower) / 2, np.nextafter(lower, 1)))
