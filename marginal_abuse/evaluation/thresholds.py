"""Choose a threshold on validation, so that a target holds on new items at a stated confidence.

Trying every threshold and keeping the lowest whose bound passes would overstate the confidence:
one of many passes by luck. Thresholds are tested in a fixed order instead, and a failure ends the
run of tests, which costs no correction for their number.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass

import numpy as np

from marginal_abuse.evaluation.bounds import (
    Units,
    at_prevalence,
    effective_counts,
    effective_units,
    p_value,
    running_totals,
)
from marginal_abuse.evaluation.metrics import Labels, Scores, sweep
from marginal_abuse.evaluation.target import Target, share

LEAST_RECALL = 0.1  # a threshold that catches fewer of the positives is of no use


@dataclass(frozen=True)
class Threshold:
    """Flag an item whose score is at least `value`. None means that the data supports none.

    `positives_needed` is set if too few positives are the reason.
    """

    value: float | None
    reason: str
    positives_needed: int | None = None


class _Evidence:
    """What the items show at each threshold, from the top score down.

    `precision` and `recall` are hits and trials, counted in independent items. `worth` is the
    number of independent items that the flagged ones are worth at least, whatever their labels.
    """

    def __init__(self, labels: Labels, scores: Scores, units: Units | None) -> None:
        self.labels = labels
        self.values, self.flagged, self.hits = sweep(labels, scores)
        order = np.argsort(-scores, kind="stable")
        hit, unit = labels[order], order if units is None else units[order]
        positives = np.bincount(unit, hit)
        self.n_positive_units = effective_units(positives)
        h, t = running_totals(hit, unit), running_totals(np.ones_like(hit), unit)
        # What each item adds to the sums over units, as the threshold falls past it.
        steps = hit * (2 * h - 1), h + hit * (t - 1), 2 * t - 1, hit * positives[unit]
        hh, ht, tt, hp = (np.cumsum(step, dtype=np.float64)[self.flagged - 1] for step in steps)
        self.worth = self.flagged**2 / tt
        self.precision = effective_counts(self.hits, self.flagged, hh, ht, tt)
        n_positive, pp = max(self.hits[-1], 1), max(positives @ positives, 1)
        self.recall = effective_counts(self.hits, n_positive, hh, hp, pp)


def rules_out(labels: Labels, scores: Scores, target: Target, units: Units | None = None) -> bool:
    """Whether precision is shown to be below the target at every threshold that is of any use.

    Every one of those tests must pass, so their number needs no correction.
    """
    if not target.precision or labels.all() or not labels.any():
        return False
    found = _Evidence(labels, scores, units)
    (hits, trials), rate = found.precision, _on_these_items(target.precision, labels, target)
    below = p_value(trials - hits, trials, 1 - rate) <= 1 - target.confidence
    return bool(below[found.hits >= LEAST_RECALL * found.hits[-1]].all())


def choose_threshold(
    labels: Labels, scores: Scores, target: Target, units: Units | None = None
) -> Threshold:
    """Choose from the validation split's labels, scores and split units."""
    if not len(labels):
        return Threshold(None, "No validation item has a vote on this.", positives_needed=1)
    if labels.all():
        return Threshold(None, "The validation split has no negative item to tell positives from.")
    if target.precision:
        return _for_precision(_Evidence(labels, scores, units), target.precision, target)
    if target.recall:
        return _for_recall(_Evidence(labels, scores, units), target.recall, target)
    if not labels.any():
        return Threshold(None, "The validation split has no positive item.", positives_needed=1)
    values, flagged, hits = sweep(labels, scores)
    precision = at_prevalence(hits / flagged, labels.mean(), target.prevalence)
    recall = hits / hits[-1]
    best = int(np.argmax(precision * recall / np.where(hits, precision + recall, 1)))
    reason = f"No target was given, so this threshold has {target} on validation."
    return Threshold(_below(values, best), reason)


def _for_recall(found: _Evidence, recall: float, target: Target) -> Threshold:
    """Recall only grows as the threshold falls, so one run of tests from the bottom is exact."""
    alpha = 1 - target.confidence
    passed = p_value(*found.recall, recall) <= alpha
    if not (run := int(np.logical_and.accumulate(passed[::-1]).sum())):
        return _too_few(found, target, recall, alpha, "none of them is missed")
    return Threshold(_below(found.values, len(passed) - run), _supported(target, "highest"))


def _on_these_items(precision: float, labels: Labels, target: Target) -> float:
    """What a precision in deployment means at these items' share of positives."""
    if target.prevalence is None or not labels.any():
        return precision
    return min(at_prevalence(precision, target.prevalence, float(labels.mean())), 1 - 1e-12)


def _for_precision(found: _Evidence, precision: float, target: Target) -> Threshold:
    alpha, labels = 1 - target.confidence, found.labels
    rate = _on_these_items(precision, labels, target)
    if (lowest := _lowest_passing(found, rate, alpha)) is not None:
        return Threshold(_below(found.values, lowest), _supported(target, "lowest"))

    def fails(percent: int) -> bool:
        return _lowest_passing(found, _on_these_items(percent / 100, labels, target), alpha) is None

    most = bisect_left(range(1, math.ceil(100 * precision)), True, key=fails)
    useful = most / 100 > (target.prevalence or labels.mean())  # better than flagging everything
    notes = f" These data support a target of {most}%." if useful else ""
    if rate != precision:
        notes = (
            f" Validation is {labels.mean():.1%} positive, "
            f"so there the target means {rate:.2%} precision.{notes}"
        )
    if found.n_positive_units < _least_trials(rate, alpha / 2):
        few = _too_few(found, target, rate, alpha / 2, "all are flagged with no mistake")
        return Threshold(None, few.reason + notes, few.positives_needed)
    return Threshold(
        None,
        "Too many of the highest scores on validation belong to negative items to show "
        f"{target} with {share(target.confidence)} confidence.{notes}",
    )


def _lowest_passing(found: _Evidence, rate: float, alpha: float) -> int | None:
    """Fixed-sequence tests of "precision ≤ rate", from the top score down, with fresh starts.

    One mistake among the few highest scores would end a single run of tests. So start j, at twice
    as many flagged items as the one before, adds alpha / (j(j+1)) to the level, and a failure
    forfeits only the level gathered so far. The shares sum to alpha. The starts do not depend on
    which items are positive.
    """
    lowest, level = None, 0.0
    flagged, (hits, trials) = found.flagged, found.precision
    size, start = _least_trials(rate, alpha / 2), 1
    if not (enough := found.worth >= size).any():
        return None
    first = int(np.argmax(enough))
    if first and flagged[first - 1] >= size:  # in groups, it takes more items to be worth so many
        size = int(flagged[first])
    while size <= flagged[-1]:
        level += alpha / (start * (start + 1))
        first, last = np.searchsorted(flagged, [size, 2 * size])
        passed = p_value(hits[first:last], trials[first:last], rate) <= level
        if run := int(np.logical_and.accumulate(passed).sum()):
            lowest = int(first) + run - 1
        if not passed.all():
            level = 0.0
        size, start = 2 * size, start + 1
    return lowest


def _least_trials(rate: float, alpha: float) -> int:
    """How many hits in a row show that a rate is above `rate`."""
    return math.ceil(math.log(alpha) / math.log(rate))


def _too_few(
    found: _Evidence, target: Target, rate: float, alpha: float, perfect: str
) -> Threshold:
    needed, halfway = _least_trials(rate, alpha), (1 + rate) / 2
    trials = np.geomspace(needed, 100 * needed, 400)
    likely = halfway * trials[np.argmax(p_value(halfway * trials, trials, rate) <= alpha)]
    labels, worth = found.labels, round(found.n_positive_units)
    grouped = (
        f" They come in groups, and so count as {worth:,} separate ones."
        if worth < labels.sum()
        else ""
    )
    return Threshold(
        None,
        f"Too few positives: the validation split has {labels.sum():,} among {len(labels):,} "
        f"items.{grouped} Showing {target} with {share(target.confidence)} confidence takes at "
        f"least {needed:,} if {perfect}, and about {float(f'{likely:.2g}'):,.0f} if the model "
        "makes half the mistakes that the target allows.",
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
