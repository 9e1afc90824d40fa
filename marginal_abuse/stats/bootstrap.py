"""Intervals for PR AUC, ROC AUC and cross-entropy, and for the difference between two scorers.

A `Resampler` holds the items that judge, and turns a scorer's scores into `Estimate`s. One estimate
less another is a `Gap`. A resample draws whole split units, and is a weight for each item, so the
scores are sorted once however many are drawn.

A plain bootstrap is too sure of itself on little data, so three things are added:

- The evidence is counted in units that hold the rarer class. That number sets the degrees of
  freedom, and below `LEAST_UNITS` there is no interval.
- Resamples cannot show a mistake that the sample lacks, which makes a nearly perfect scorer look
  certain. So the variance gains that of one more wrong unit, divided by 1 + the wrong units seen.
- One scorer's interval is not symmetric, because its figure has limits.

`benchmarks/intervals.py` measures the result. The intervals describe these trained models, and
leave out the luck of the training seed.

A scorer is anything that gives each item a score, such as a model. A figure's "draws" are its
values in the resamples.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import gammaincinv, ndtri, stdtr, stdtrit

from marginal_abuse.stats.bounds import Units, clopper_pearson, effective_units
from marginal_abuse.stats.metrics import (
    AUCS,
    EPSILON,
    Labels,
    Mask,
    Ranking,
    Scores,
    can_be_judged,
    counted_decisions,
)
from marginal_abuse.tasks import Binary, Classes, Task

FIGURES = (*AUCS, "cross_entropy")
LEAST_UNITS = 4
# A positive that looks like a negative costs all of its precision, and half of its pairs.
_COSTS = {"pr_auc": 1.0, "roc_auc": 0.5}
_BLOCK_CELLS = 250_000  # weights drawn at a time: small enough to stay in the CPU's cache


@dataclass(frozen=True, eq=False)
class Gap:
    """One scorer's figure less another's, on the same items.

    Attributes:
        value: The difference. NaN if the items lack a class that the figure needs.
        error: Its standard error, or None if the items are too few to give an honest one.
        df: The degrees of freedom of `error`.
        draws: The difference in each resample. Their own spread is smaller than `error`, and a
            resample that lacks a class is NaN.
        limit: The most by which the figure can differ.
    """

    value: float
    error: float | None
    df: float
    draws: Scores
    limit: float

    def interval(self, confidence: float = 0.95) -> list[float] | None:
        """Return the difference's two-sided interval as [low, high], or None if too few items."""
        if self.error is None:
            return None
        margin = float(stdtrit(self.df, (1 + confidence) / 2)) * self.error
        return [max(self.value - margin, -self.limit), min(self.value + margin, self.limit)]

    @property
    def p(self) -> float | None:
        """The two-sided p-value of "no difference", or None if the items are too few."""
        if not self.error:
            return None if self.error is None else 1.0
        return float(2 * stdtr(self.df, -abs(self.value) / self.error))


@dataclass(frozen=True, eq=False)
class Estimate:
    """An area under one scorer's curve. Subtract another's from the same `Resampler` for a `Gap`.

    Attributes:
        value: The figure on all items. NaN if they lack a class that it needs.
        draws: The figure in each resample.
        n_units: How many independent units of the rarer class the items are worth.
        influence: How far one more wrong unit would move the figure. Of an array, the root mean
            square counts.
        n_wrong: How many wrong units the figure amounts to.
    """

    value: float
    draws: Scores
    n_units: float
    influence: Any
    n_wrong: float

    def interval(self, confidence: float = 0.95) -> list[float] | None:
        """Return the figure's two-sided interval as [low, high], or None if too few items."""
        error = self._error(self.draws, self.influence, self.n_wrong)
        level = (1 + confidence) / 2
        if error is None:
            return None
        # The error of a normal distribution whose interval is as wide as Student's.
        error *= stdtrit(self.n_units - 1, level) / ndtri(level)
        unseen = np.sqrt(np.mean(self.influence**2)) / (1 + self.n_wrong)
        return [float(end) for end in self._ends(error, unseen, level)]

    def __sub__(self, other: "Estimate") -> Gap:
        return self._gap(other, self.influence, limit=1.0)

    def _ends(self, error: float, unseen: float, level: float) -> Iterable[Any]:
        """Return the low and high ends of the exact binomial interval of a rate with this error.

        This is Korn and Graubard's method. `unseen` is how far a mistake that the sample lacks may
        move the figure, and `level` is the one-sided confidence of each end.
        """
        value = np.clip(self.value, 0, 1)
        trials = (value * (1 - value) + unseen) / error**2
        return clopper_pearson(value * trials, trials, level)

    def _gap(self, other: "Estimate", influence: Any, limit: float) -> Gap:
        """Return this figure less another, given one more wrong unit's influence on that."""
        draws = self.draws - other.draws
        error = self._error(draws, influence, min(self.n_wrong, other.n_wrong))
        return Gap(self.value - other.value, error, self.n_units - 1, draws, limit)

    def _error(self, draws: Scores, influence: Any, n_wrong: float) -> float | None:
        """Return the standard error of some draws, widened for a mistake that was not seen."""
        if self.n_units < LEAST_UNITS:
            return None
        seen = np.nanvar(draws, ddof=1) * self.n_units / (self.n_units - 1)
        return float(np.sqrt(seen + np.mean(influence**2) / (1 + n_wrong)))


class Loss(Estimate):
    """A cross-entropy.

    What a wrong label costs depends on the item's score, so `influence` is an array, with an entry
    for each item and class. Two scorers' influences cancel where they give the same scores.
    """

    def __sub__(self, other: Estimate) -> Gap:
        return self._gap(other, self.influence - other.influence, limit=np.inf)

    def _ends(self, error: float, unseen: float, level: float) -> Iterable[Any]:
        """Return the low and high ends of the exact Poisson interval with this error.

        The loss is treated as a count, since a few mistakes may be all of it.
        """
        scale = max(error**2 / (self.value + unseen), 1e-15)
        count = self.value / scale
        return scale * gammaincinv([count, count + 1], [1 - level, level])


def satterthwaite(variances: ArrayLike, dfs: ArrayLike) -> float:
    """Return the degrees of freedom of a sum of independent variances, given those of each."""
    return float(np.sum(variances) ** 2 / np.sum(np.square(variances) / dfs))


def mean_of(parts: Sequence[Estimate]) -> Estimate:
    """Return the mean of several decisions' or questions' figures, which share their resamples.

    Where a resample lacks one part's rarer class, that part's own value stands in. The degrees of
    freedom are Satterthwaite's, up to those of the largest part, since the parts share items. A
    part with too few units for an interval widens the mean's, and does not take it away.
    """
    if len(parts) == 1:
        return parts[0]
    draws = np.mean([np.where(np.isnan(p.draws), p.value, p.draws) for p in parts], axis=0)
    units = np.array([part.n_units for part in parts])
    df = satterthwaite(1 / np.maximum(units, 1), np.maximum(units - 1, 1))
    n_units = float(min(max(df + 1, LEAST_UNITS), units.max()))
    squares = np.array([np.mean(part.influence**2) for part in parts])
    novelty = [1 / (1 + part.n_wrong) for part in parts]
    n_wrong = 1 / np.average(novelty, weights=squares + np.finfo(float).tiny) - 1
    # Scaled so that their mean square is the sum of the parts', as for independent figures.
    size = sum(np.size(part.influence) for part in parts)
    influence = np.hstack([p.influence * np.sqrt(size / np.size(p.influence)) for p in parts])
    value = float(np.mean([part.value for part in parts]))
    return type(parts[0])(value, draws, n_units, influence / len(parts), n_wrong)


def resample_weights(units: Units, n_resamples: int, seed: int = 0) -> Iterator[Scores]:
    """Yield blocks `[resamples, items]` of how often each item's unit is drawn, with replacement.

    `units` numbers each item's unit from 0, with no number left out.
    """
    rng = np.random.default_rng(seed)
    n_units = int(units.max()) + 1
    block = max(1, _BLOCK_CELLS // len(units))
    for done in range(0, n_resamples, block):
        rows = min(block, n_resamples - done)
        draws = rng.integers(n_units, size=(rows, n_units)) + n_units * np.arange(rows)[:, None]
        counts = np.bincount(draws.ravel(), minlength=rows * n_units)
        yield counts.reshape(rows, n_units).astype(float).take(units, axis=1)


@dataclass(frozen=True, eq=False)
class Truth:
    """The answers to one question, by which scorers are judged.

    Attributes:
        task: The kind of question.
        rows: The items that have an answer, as positions among all the items.
        positions: Each one's class, as its position among the task's classes.
        shares: Each one's shares of the votes, as [rows, classes], for cross-entropy.
    """

    task: Task
    rows: Labels
    positions: Labels
    shares: Scores

    @property
    def labels(self) -> list[Labels]:
        """The 0 or 1 of each row, for each decision."""
        return [decision.labels(self.positions) for decision in self.task.decisions]


@dataclass(frozen=True, eq=False)
class Resampler:
    """The items on which scorers are judged. Every scorer sees the same resamples of them.

    Attributes:
        questions: Each question's answers.
        units: Each item's split unit, numbered from 0 with no number left out.
        n_resamples: How many resamples to draw.
    """

    questions: Sequence[Truth]
    units: Units
    n_resamples: int = 1000

    @classmethod
    def binary(
        cls, labels: ArrayLike, units: ArrayLike | None = None, n_resamples: int = 1000
    ) -> "Resampler":
        """Return the resampler of one yes/no question. By default each item is a unit.

        `labels` has a 0 or 1 for each item, and `units` any id of each item's unit.
        """
        labels = np.asarray(labels, dtype=int)
        rows = np.arange(len(labels))
        truth = Truth(Binary(), rows, labels, np.eye(2)[labels])
        numbered = np.unique(rows if units is None else units, return_inverse=True)[1]
        return cls([truth], numbered, n_resamples)

    def within(self, keep: Mask) -> "Resampler":
        """Return a resampler that judges by some of the items, for figures without intervals.

        It still takes scores for all of the items.
        """
        questions = []
        for q in self.questions:
            kept = keep[q.rows]
            questions.append(Truth(q.task, q.rows[kept], q.positions[kept], q.shares[kept]))
        return replace(self, questions=questions, n_resamples=1)

    def estimates(
        self, scores: ArrayLike, probabilities: ArrayLike | None = None
    ) -> dict[str, Estimate]:
        """Return each of `FIGURES`, as a mean over runs, counted decisions, and then questions.

        Args:
            scores: The probability of yes, as [items, decisions] or [runs, items, decisions], with
                the questions side by side. One decision needs no axis of its own.
            probabilities: The same for each class of each question, for cross-entropy. By default
                they are worked out from `scores`, which is right unless each decision took its
                score from another window of a long text.
        """
        by_question = self._split(scores, [len(q.task.decisions) for q in self.questions])
        if probabilities is None:
            distributions = list(map(_distribution, self.questions, by_question))
        else:
            distributions = self._split(
                probabilities, [len(q.task.classes) for q in self.questions]
            )
        labels = [question.labels for question in self.questions]
        judged = any(map(can_be_judged, chain(*labels)))
        question_estimates = [
            self._of_question(question, decisions, *arrays)
            for question, decisions, *arrays in zip(
                self.questions, counted_decisions(labels), by_question, distributions, strict=True
            )
            if decisions or (len(question.rows) and not judged)  # one class has a loss, if no AUC
        ]
        nothing = Estimate(np.nan, np.full(self.n_resamples, np.nan), 0, 0.0, 0)
        return {
            name: mean_of([e[name] for e in question_estimates if name in e] or [nothing])
            for name in FIGURES
        }

    def _split(self, values: ArrayLike, widths: list[int]) -> list[Scores]:
        """Return each question's columns of `values`, as [runs, items, columns].

        `widths` has the number of columns of each question.
        """
        runs = np.reshape(values, (-1, max(len(self.units), 1), sum(widths))).astype(float)
        return np.split(runs, np.cumsum(widths)[:-1], axis=2)

    def _of_question(
        self, question: Truth, decisions: list[int], scores: Scores, probabilities: Scores
    ) -> dict[str, Estimate]:
        """Return one question's `cross_entropy`, and its decisions' mean `pr_auc` and `roc_auc`.

        `decisions` has the positions of those that count. With none, the AUCs are left out.
        `scores` is [runs, items, decisions], and `probabilities` is [runs, items, classes].
        """
        rows = question.rows
        labels = question.labels
        units = self.units[question.rows]
        rankings = [[Ranking(labels[k], run[rows, k], rows) for run in scores] for k in decisions]
        probabilities = np.maximum(probabilities[:, rows], EPSILON)
        by_class = -np.log(probabilities).mean(axis=0)
        losses, answered = np.zeros((2, len(self.units)))
        losses[rows] = (question.shares * by_class).sum(axis=1)
        answered[rows] = 1

        def figures(weights: Scores) -> Scores:
            """Return [figures, resamples]: the loss, and both AUCs of each decision in turn."""
            aucs = [[ranking.aucs(weights) for ranking in runs] for runs in rankings]
            areas = [np.mean([run[name] for run in runs], axis=0) for runs in aucs for name in AUCS]
            with np.errstate(invalid="ignore"):  # a resample may hold no answer
                return np.array([weights @ losses / (weights @ answered), *areas])

        values = figures(np.ones((1, len(losses)))).ravel().tolist()
        resamples = resample_weights(self.units, self.n_resamples)
        # Each figure's value and draws, in the order of `figures`.
        drawn = zip(values, np.hstack([*map(figures, resamples)]), strict=True)
        n_all = effective_units(np.bincount(units))
        n_classes = len(question.task.classes)
        # What an item's loss would gain with another label. For yes or no, that is its logit.
        centred = (by_class - by_class.mean(axis=1, keepdims=True)).ravel()
        loss = Loss(
            *next(drawn),
            n_units=max(
                _rarer(units, side.scores(question.shares)) for side in question.task.decisions
            ),
            influence=centred * np.sqrt(2 * n_classes / (n_classes - 1)) / n_all,
            n_wrong=n_all * abs(probabilities - question.shares).sum(axis=-1).mean() / 2,
        )
        parts = defaultdict(list)
        for k, name in product(decisions, AUCS):
            (value, draws) = next(drawn)
            n_units = _rarer(units, labels[k])
            cost = _COSTS[name]
            n_wrong = (1 - value) * n_units / cost
            parts[name].append(Estimate(value, draws, n_units, cost / max(n_units, 1), n_wrong))
        return {name: mean_of(areas) for name, areas in parts.items()} | {"cross_entropy": loss}


def _distribution(question: Truth, scores: Scores) -> Scores:
    """Return [runs, items, classes] probabilities from [runs, items, decisions] scores."""
    if question.task.harmless:  # the first class, which has no decision
        return np.dstack([1 - scores.sum(axis=-1), scores])
    if isinstance(question.task, Classes):
        return scores
    return -np.diff(scores, axis=-1, prepend=1.0, append=0.0)  # from "at least this grade"


def _rarer(units: Units, positive: Scores | Labels) -> float:
    """Return how many independent units the rarer of yes and no is worth.

    `positive` is each item's 0 or 1, or its share of yes.
    """
    return min(effective_units(np.bincount(units, w)) for w in (positive, 1 - positive))
