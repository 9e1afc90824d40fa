"""Choose a threshold on validation, so that a target holds on new items at a stated confidence.

Trying every threshold and keeping the lowest whose bound passes would overstate the confidence:
one of many passes by luck. Thresholds are tested in a fixed order instead, and a failure ends the
run of tests, which costs no correction for their number.

An item is flagged if its score reaches the threshold. A score of 0 stands for an item that was not
scored, which no threshold flags. `alpha` is always the allowed chance of claiming a target that is
not met. A threshold *shows* a precision if a one-sided test at that level finds its precision to be
higher. `units` numbers each item's unit, such as its group. With None, the items are independent.

The promise holds for new items that are drawn like the validation items, so drift breaks it, and so
do groups that nobody named. A `prevalence` assumes that recall and the false-positive rate carry
over to deployment. Trying targets until one passes weakens it too.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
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
from marginal_abuse.stats.calibration import Calibrator
from marginal_abuse.stats.metrics import Figures, Labels, Scores, sweep

LEAST_RECALL = 0.1  # a threshold that catches fewer of the positives is of no use
_AIMED = 0.8  # the share of alpha for the run of tests that starts where it is likeliest to pass
_USUAL_PERCENTS = (30, 50, 60, 70, 80, 90, 95)  # target precisions that a user may choose among
_Obstacle = Literal[
    "no action",
    "no items",
    "no negatives",
    "no positives",
    "too few",
    "mistakes",
    "unscored",
    "shipped",
]


@dataclass(frozen=True)
class Target:
    """What the threshold must achieve. With neither figure and no actions, the best F1.

    Attributes:
        precision: The least share of flagged items that are positive.
        recall: The least share of positive items that are flagged.
        confidence: How sure each one-sided bound is.
        prevalence: The share of positives in deployment, at which precision and F1 are meant.
        actions: In place of either figure, the entries of an actions file, which each have their
            own. A decision that none of them covers gets no threshold.
    """

    precision: float | None = None
    recall: float | None = None
    confidence: float = 0.95
    prevalence: float | None = None
    actions: list[Figures] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.precision is not None and self.recall is not None:
            raise UserError(
                "Give a target precision or a target recall, not both: "
                "one sets the threshold, and the other is then measured. To have both, list "
                "two entries in a file, and give it as --actions."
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

    @property
    def entries(self) -> list[Figures]:
        """`actions`, or the one that a figure stands for: remove by precision, review by recall."""
        if self.least:
            return [{"name": "remove" if self.precision else "review", self.figure: self.least}]
        return self.actions

    def of(self, action: Figures) -> "Target":
        """Return one action's own target, with this confidence and prevalence."""
        return Target(
            action.get("precision"), action.get("recall"), self.confidence, self.prevalence
        )

    def __str__(self) -> str:
        if self.actions:
            return "the actions"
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
        obstacle: Why there is none, or `shipped` if the model came with `value` as it is.
        positives_needed: If they are too few, how many would do for a model that makes no mistake.
        positives_likely: The same, for one that makes half the mistakes that the target allows.
        n_positive_units: How many independent positives the items are worth.
        scored_share: If too few of the positives have a score for a target recall, their share.
        rate: What a target precision that was missed means at these items' share of positives.
        supported: If a target precision was missed, or catches too few, the highest one that these
            items show to catch `LEAST_RECALL`: (that target in percent, the recall that it has).
    """

    value: float | None = None
    obstacle: _Obstacle | None = None
    positives_needed: int | None = None
    positives_likely: float = 0
    n_positive_units: float = 0
    scored_share: float = 1
    rate: float | None = None
    supported: tuple[int, float] | None = None


class _Evidence:
    """What the items show at each threshold, from the top score down.

    Attributes:
        values: The thresholds, which are the distinct scores above 0.
        flagged: The number of items that each flags.
        hits: The number of positives among those.
        caught: Their share of all positives.
        precision: Its hits and trials at each threshold, counted in independent items.
        recall: The same for recall.
        worth: How many independent items the flagged ones are worth, whatever their labels.
        n_positive_units: How many independent items all the positives are worth.
    """

    def __init__(self, labels: Labels, scores: Scores, target: Target, units: Units | None) -> None:
        self._labels = labels
        self._target = target
        self._scores = scores
        self.values, self.flagged, self.hits = sweep(labels[scores > 0], scores[scores > 0])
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
        n_positive = max(labels.sum(), 1)
        pp = max(positives @ positives, 1)
        self.recall = effective_counts(self.hits, n_positive, hh, hp, pp)
        self.caught = self.hits / n_positive

    @cached_property
    def _expected(self) -> Scores:
        """The precision that the calibrated scores promise at each threshold."""
        scores = self._scores
        calibrator = Calibrator.fit(self._labels[scores > 0], scores[scores > 0])
        return calibrator(np.sort(scores)[::-1]).cumsum()[self.flagged - 1] / self.flagged

    def cut(self, position: int) -> float:
        """Return the threshold for flagging the scores down to `values[position]`.

        It rises past the negatives at the end of those, and falls past the positives that come
        next, since neither step costs anything. It then lies halfway to the next score, where
        rounding flips no decision. If it flags every item, it is 0.
        """
        false = self.flagged - self.hits
        last_gain = self.hits.searchsorted(self.hits[position])
        last = false.searchsorted(false[last_gain], "right") - 1
        if last + 1 == len(false) and self._scores.all():
            return 0.0
        upper, lower = np.append(self.values, 0)[last : last + 2]
        return float(max((upper + lower) / 2, np.nextafter(lower, 1)))

    def rate(self, precision: float) -> float:
        """Return what a precision in deployment means at these items' share of positives."""
        prevalence = self._target.prevalence
        if prevalence is None or not self._labels.any():
            return precision
        return min(at_prevalence(precision, prevalence, self._labels.mean()), 1 - 1e-12)

    def beats_chance(self, precision: float) -> bool:
        """Return whether a precision in deployment is above that of flagging everything."""
        return bool(self.rate(precision) > self._labels.mean())

    def lowest_passing(self, precision: float) -> int | None:
        """Return the index in `values` of the lowest threshold that shows a precision, or None.

        These are two runs of fixed-sequence tests, down the scores, which share alpha. One starts
        at the top, where a few mistakes would end it. The other starts where the calibrated scores
        promise the strongest evidence. That start depends on the labels only through a
        calibrator's two numbers; benchmarks/thresholds.py measures what that costs.

        A large unit, such as a much repeated text, weakens the evidence where it comes in, and
        would end a run that started above it. So the second run starts within the longest stretch
        of thresholds that promise to pass.
        """
        rate = self.rate(precision)
        alpha = 1 - self._target.confidence
        promise = p_value(self._expected * self.worth, self.worth, rate)
        if (promising := promise <= _AIMED * alpha).any():
            stretch = np.cumsum(~promising)
            promise[stretch != np.bincount(stretch, promising).argmax()] = 1
        hits, trials = self.precision
        lowest = []
        for share, order in ((1 - _AIMED, self.flagged), (_AIMED, promise)):
            enough = self.worth >= _least_trials(rate, share * alpha)
            first = np.where(enough, order, np.inf).argmin()
            passed = p_value(hits[first:], trials[first:], rate) <= share * alpha
            if run := passed.cumprod().sum():  # the tests before the first failure
                lowest.append(first + run - 1)
        return max(lowest, default=None)


def rules_out(labels: Labels, scores: Scores, target: Target, units: Units | None = None) -> bool:
    """Return whether the target is shown to be missed at every useful threshold.

    A useful one catches at least `LEAST_RECALL` of the positives. Every one of those tests must
    pass, so their number needs no correction.
    """
    if not target.least or labels.all() or not labels.any():
        return False
    evidence = _Evidence(labels, scores, target, units)
    hits, trials = evidence.precision if target.precision else evidence.recall
    rate = evidence.rate(target.precision) if target.precision else target.least
    below = p_value(trials - hits, trials, 1 - rate) <= 1 - target.confidence
    return bool(below[evidence.caught >= LEAST_RECALL].all())


def choose_threshold(
    labels: Labels, scores: Scores, target: Target, units: Units | None = None
) -> Choice:
    """Return a `Choice`: the threshold that meets the target on validation, or why none does."""
    if target.actions:
        return Choice(obstacle="no action")
    if not scores.any():
        return Choice(obstacle="no items", positives_needed=1)
    if labels.all():
        return Choice(obstacle="no negatives")
    evidence = _Evidence(labels, scores, target, units)
    alpha = 1 - target.confidence
    if target.precision:
        return _for_precision(evidence, target.precision, alpha)
    if target.recall:
        # Recall only grows as the threshold falls, so one run of tests from the bottom is exact.
        passed = p_value(*evidence.recall, target.recall) <= alpha
        if run := passed[::-1].cumprod().sum():
            return Choice(evidence.cut(len(passed) - run))
        if labels[scores == 0].any():
            return Choice(obstacle="unscored", scored_share=evidence.caught[-1])
        return _too_few(evidence, target.recall, alpha)
    if not labels.any():
        return Choice(obstacle="no positives", positives_needed=1)
    hits = evidence.hits
    precision = at_prevalence(hits / evidence.flagged, labels.mean(), target.prevalence)
    half_f1 = precision * evidence.caught / np.where(hits, precision + evidence.caught, 1)
    return Choice(evidence.cut(half_f1.argmax()))


def recall_by_target(
    labels: Labels, scores: Scores, target: Target, units: Units | None = None
) -> dict[str, float]:
    """Return the share of these positives that each usual target precision would catch.

    The keys are such as `80%`. A target that has no threshold, or that flagging everything meets,
    is left out. `target` gives the confidence and the prevalence.
    """
    if labels.all() or not labels.any():
        return {}
    evidence = _Evidence(labels, scores, target, units)
    return {
        f"{percent}%": float(evidence.caught[lowest])
        for percent in _USUAL_PERCENTS
        if evidence.beats_chance(percent / 100)
        and (lowest := evidence.lowest_passing(percent / 100)) is not None
    }


def _for_precision(evidence: _Evidence, precision: float, alpha: float) -> Choice:
    """Return a `Choice` with the threshold that catches the most, of those that show `precision`.

    If none does, it has no `value`, and its obstacle is `too few` positives or else the model's
    `mistakes`. It then has `rate`.
    """
    rate = evidence.rate(precision)
    if (lowest := evidence.lowest_passing(precision)) is not None:
        choice = Choice(evidence.cut(lowest))
    elif evidence.n_positive_units < _least_trials(rate, _AIMED * alpha):
        choice = replace(_too_few(evidence, rate, _AIMED * alpha), rate=rate)
    else:
        choice = Choice(obstacle="mistakes", rate=rate)
    # The bound, so that a target which is suggested catches enough on other items too.
    catches_enough = p_value(*evidence.recall, LEAST_RECALL) <= alpha
    if lowest is not None and catches_enough[lowest]:
        return choice
    for percent in reversed(range(1, math.ceil(100 * precision))):
        if not evidence.beats_chance(percent / 100):
            break
        lowest = evidence.lowest_passing(percent / 100)
        if lowest is not None and catches_enough[lowest]:
            return replace(choice, supported=(percent, evidence.caught[lowest]))
    return choice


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
