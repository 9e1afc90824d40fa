"""Choose a threshold on validation, so that a target holds on new items at a stated confidence.

Trying every threshold and keeping the lowest whose bound passes would overstate the confidence:
one of many passes by luck. Thresholds are tested in a fixed order instead, and a failure ends the
run of tests, which costs no correction for their number.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass

import numpy as np

from marginal_abuse.errors import UserError
from marginal_abuse.evaluation.bounds import at_prevalence, p_value
from marginal_abuse.evaluation.metrics import Labels, Scores, sweep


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

    def __str__(self) -> str:
        where = f" at {share(self.prevalence)} prevalence" if self.prevalence else ""
        if self.precision:
            return f"{share(self.precision)} precision{where}"
        return f"{share(self.recall)} recall" if self.recall else f"the best F1{where}"


@dataclass(frozen=True)
class Threshold:
    """Flag an item whose score is at least `value`. None means that the data supports none.

    `positives_needed` is set if too few positives are the reason.
    """

    value: float | None
    reason: str
    positives_needed: int | None = None


def choose_threshold(labels: Labels, scores: Scores, target: Target) -> Threshold:
    """Choose from the validation split's labels and scores."""
    if labels.all():
        return Threshold(None, "The validation split has no negative item to tell positives from.")
    if target.precision:
        return _for_precision(labels, scores, target.precision, target)
    if target.recall:
        return _for_recall(labels, scores, target.recall, target)
    if not labels.any():
        return Threshold(None, "The validation split has no positive item.", positives_needed=1)
    values, flagged, hits = sweep(labels, scores)
    precision = at_prevalence(hits / flagged, labels.mean(), target.prevalence)
    recall = hits / hits[-1]
    best = int(np.argmax(precision * recall / np.where(hits, precision + recall, 1)))
    reason = f"No target was given, so this threshold has {target} on validation."
    return Threshold(_below(values, best), reason)


def share(value: float) -> str:
    """A setting as a percentage, unrounded: `90%`, `99.95%`."""
    return f"{100 * value:.10g}%"


def _for_recall(labels: Labels, scores: Scores, recall: float, target: Target) -> Threshold:
    """Recall only grows as the threshold falls, so one run of tests from the bottom is exact."""
    values, _, hits = sweep(labels, scores)
    alpha = 1 - target.confidence
    passed = p_value(hits, hits[-1], recall) <= alpha
    if not passed.any():
        return _too_few(labels, target, recall, alpha, "none of them is missed")
    return Threshold(_below(values, int(np.argmax(passed))), _supported(target, "highest"))


def _for_precision(labels: Labels, scores: Scores, precision: float, target: Target) -> Threshold:
    alpha = 1 - target.confidence
    values, flagged, hits = sweep(labels, scores)

    def on_validation(deployed: float) -> float:
        if target.prevalence is None or not labels.any():
            return deployed
        return min(at_prevalence(deployed, target.prevalence, float(labels.mean())), 1 - 1e-12)

    rate = on_validation(precision)
    if (lowest := _lowest_passing(flagged, hits, rate, alpha)) is not None:
        return Threshold(_below(values, lowest), _supported(target, "lowest"))

    def fails(percent: int) -> bool:
        return _lowest_passing(flagged, hits, on_validation(percent / 100), alpha) is None

    most = bisect_left(range(1, math.ceil(100 * precision)), True, key=fails)
    useful = most / 100 > (target.prevalence or labels.mean())  # better than flagging everything
    notes = f" These data support a target of {most}%." if useful else ""
    if rate != precision:
        notes = (
            f" Validation is {labels.mean():.1%} positive, "
            f"so there the target means {rate:.2%} precision.{notes}"
        )
    if hits[-1] < _least_trials(rate, alpha / 2):
        few = _too_few(labels, target, rate, alpha / 2, "all are flagged with no mistake")
        return Threshold(None, few.reason + notes, few.positives_needed)
    return Threshold(
        None,
        f"No threshold shows {target} with {share(target.confidence)} confidence: too many of "
        f"the highest scores on validation belong to negative items.{notes}",
    )


def _lowest_passing(flagged: Labels, hits: Labels, rate: float, alpha: float) -> int | None:
    """Fixed-sequence tests of "precision ≤ rate", from the top score down, with fresh starts.

    One mistake among the few highest scores would end a single run of tests. So start j, at twice
    as many flagged items as the one before, adds alpha / (j(j+1)) to the level, and a failure
    forfeits only the level gathered so far. The shares sum to alpha. The starts do not depend on
    which items are positive.
    """
    lowest, level = None, 0.0
    size, start = _least_trials(rate, alpha / 2), 1
    while size <= flagged[-1]:
        level += alpha / (start * (start + 1))
        first, last = np.searchsorted(flagged, [size, 2 * size])
        passed = p_value(hits[first:last], flagged[first:last], rate) <= level
        if run := int(np.logical_and.accumulate(passed).sum()):
            lowest = int(first) + run - 1
        if not passed.all():
            level = 0.0
        size, start = 2 * size, start + 1
    return lowest


def _least_trials(rate: float, alpha: float) -> int:
    """How many hits in a row show that a rate is above `rate`."""
    return math.ceil(math.log(alpha) / math.log(rate))


def _too_few(labels: Labels, target: Target, rate: float, alpha: float, perfect: str) -> Threshold:
    needed, halfway = _least_trials(rate, alpha), (1 + rate) / 2
    trials = np.geomspace(needed, 100 * needed, 400)
    likely = halfway * trials[np.argmax(p_value(halfway * trials, trials, rate) <= alpha)]
    return Threshold(
        None,
        f"Too few positives: the validation split has {labels.sum():,} among {len(labels):,} "
        f"items. Showing {target} with {share(target.confidence)} confidence takes at least "
        f"{needed:,} if {perfect}, and about {float(f'{likely:.2g}'):,.0f} if the model makes "
        "half the mistakes that the target allows.",
        needed,
    )


def _supported(target: Target, which: str) -> str:
    return (
        f"This is the {which} threshold at which the validation split shows {target} "
        f"with {share(target.confidence)} confidence."
    )


def _below(values: Scores, position: int) -> float:
    """Halfway to the next lower score, so that another runtime's rounding flips no decision."""
    if position + 1 == len(values):
        return 0.0
    upper, lower = values[position : position + 2]
    return float(max((upper + lower) / 2, np.nextafter(lower, 1)))
