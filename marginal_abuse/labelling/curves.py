"""Learning curves of the quick model, and what they say to buy: more items, or more votes.

A `Plan` says how many votes an item gets. A `Learner` replays a purchase several times, with other
items and votes, and a `Judge` measures the models. `weigh` compares the plans at equal cost, and
extends the curves by a `PowerLawFit`. It returns `Tradeoffs`, which `report.py` puts into words.

Every point is solved to convergence under a penalty of its own, so a point with few items is not
held back by few steps. Each item is judged by a head that saw nothing of its fold.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from marginal_abuse.aggregation import hard_labels
from marginal_abuse.data import Annotations, Questions, subsample
from marginal_abuse.errors import UserError, silenced
from marginal_abuse.labelling.head import N_FOLDS, Answers, Features, Whitening, nested_heads
from marginal_abuse.stats.bootstrap import (
    LEAST_UNITS,
    Estimate,
    Gap,
    Resampler,
    Truth,
    mean_of,
    satterthwaite,
)
from marginal_abuse.stats.metrics import LEAST_POSITIVES, can_be_judged
from marginal_abuse.tasks import Binary, Task
from marginal_abuse.tasks.kinds import Floats

logger = logging.getLogger(__name__)

Replays = list[Estimate]  # a figure in each replay of a purchase, on the same resamples of items
_Decision = Literal["items", "votes", "unclear", "unknown"]
_Set = TypeVar("_Set")

_LIMITS = (1, 2, 3, 5, 10)  # the votes an item that are tried
_APART = 1.15  # a plan must hold this many times the votes of the one before it
_FEWEST_ITEMS = 25
_RESAMPLES = 200
_CLEAR_GAP = 4  # two models must differ by this many standard errors, to measure tests by them
# The pairs of `power` and `shared` that `PowerLawFit` tries.
_POWERS, _SHARED = np.reshape(
    np.meshgrid(np.linspace(0.1, 1, 19), np.linspace(0.05, 1, 20)), (2, -1)
)


# The result. Its fields are the keys of budget.json.


@dataclass(frozen=True)
class Interval:
    """A figure, and the range that luck allows it."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Purchase:
    """Some items with some votes each, and the PR AUC that they give or measure."""

    votes_per_item: float
    n_items: int
    pr_auc: float


@dataclass(frozen=True)
class CurvePoint(Purchase):
    """A point of the chart. `low` and `high` bound its PR AUC."""

    cost: float
    low: float
    high: float


@dataclass(frozen=True)
class TrainingSet(Purchase):
    """A training set. Its `gain` in PR AUC is over the first plan, which has none."""

    gain: Interval | None


@dataclass(frozen=True)
class TestSet(Purchase):
    """A test set, on which the best model has `pr_auc` ± `margin`.

    Attributes:
        clarity: The gap between the best model and a weak one, in standard errors of that gap.
        cost_ratio: What the first plan's clarity costs here, as a multiple of its own cost.
        gain: The gain in clarity over the first plan, which has none.
    """

    margin: float
    clarity: float
    cost_ratio: float | None
    gain: Interval | None


@dataclass(frozen=True)
class PlanComparison(Generic[_Set]):
    """Each plan at one cost, and which to choose.

    Attributes:
        decision: `unclear` if luck could explain the differences, and `unknown` if these labels
            cannot answer.
        rival: The position of the plan whose gain the decision rests on.
    """

    cost: float
    decision: _Decision
    rival: int | None
    plans: list[_Set]


@dataclass(frozen=True)
class Forecast:
    """The labels after spending as much again, and the gain in PR AUC with its range."""

    n_items: int
    votes_per_item: float
    gain: float
    low: float
    high: float


@dataclass(frozen=True)
class Doubling:
    """A forecast for each way to reach twice the present cost."""

    cost: float
    pr_auc_now: float
    ways: dict[str, Forecast]


@dataclass(frozen=True)
class Tradeoffs:
    """All that `budget` measures.

    Attributes:
        cost: That of the labels as they are.
        draws: How often each purchase was replayed.
        judged: For each question, the titles of the decisions that count in PR AUC.
        left_out: The questions with no such decision.
        chance: The PR AUC of guessing.
        learns: Whether the best model clearly beats that.
        doubling: None if it does not, or if the curves are too short to extend.
    """

    simulated: bool
    n_items: int
    votes_per_item: float
    vote_cost: float
    item_cost: float
    cost: float
    draws: int
    seed: int
    judged: dict[str, list[str]]
    left_out: list[str]
    chance: float
    learns: bool
    training: PlanComparison[TrainingSet]
    testing: PlanComparison[TestSet]
    doubling: Doubling | None
    points: list[CurvePoint]


# Buying labels, and training on them.


@dataclass(frozen=True)
class Prices:
    """What a vote costs, and what an item costs before anyone has voted on it."""

    vote: float = 1.0
    item: float = 0.0

    def __post_init__(self) -> None:
        if not (1e-9 <= self.vote <= 1e9 and 0 <= self.item <= 1e9):
            raise UserError(
                f"`vote_cost` is {self.vote:g} and `item_cost` is {self.item:g}. A vote must cost "
                "more than 0, an item 0 or more, and neither more than a billion."
            )


@dataclass(frozen=True, eq=False)
class Plan:
    """Each item gets `limit` votes, or all that it has if those are fewer.

    Attributes:
        counts: The votes on each item. A rater's answers to several questions are one vote.
    """

    limit: int
    counts: NDArray[np.int64]
    prices: Prices

    @property
    def votes_per_item(self) -> float:
        return float(self.counts.mean())

    @property
    def cost_per_item(self) -> float:
        return self.prices.item + self.prices.vote * self.votes_per_item

    def bought(self, labels: Questions, seed: int) -> Questions:
        """Return every item with a random choice of its votes. A larger plan adds to these."""
        with silenced(subsample.__module__):
            return Questions.of(
                {name: subsample(own, 1, self.limit, seed) for name, own in labels.votes.items()}
            )


def plans_for(labels: Questions, prices: Prices) -> list[Plan]:
    """Return plans from one vote an item to all. With hardly any second votes, there is one."""
    counts = np.zeros(labels.n_items, dtype=np.int64)
    for name, own in labels.votes.items():
        np.maximum.at(counts, labels.rows[name], own.votes_per_item())
    whole, plans = Plan(int(counts.max()), counts, prices), list[Plan]()
    for plan in (Plan(limit, counts.clip(max=limit), prices) for limit in _LIMITS):
        before = plans[-1].votes_per_item if plans else 0
        if _APART * before <= plan.votes_per_item <= whole.votes_per_item / _APART:
            plans.append(plan)
    return [*plans, whole]


class Judge:
    """Measures PR AUC as `evaluate` does: the mean over decisions, and then over questions.

    Attributes:
        units: Each item's split unit. A unit is resampled whole, and lies in one fold.
        decisions: For each question, the decisions that have enough items on each side. They are
            chosen once, so that test sets with fewer votes are measured on the same ones.
    """

    def __init__(self, labels: Questions, units: NDArray[np.int64], seed: int) -> None:
        self._labels, self.units, self.seed = labels, units, seed
        self.decisions = {}
        for name, votes in labels.votes.items():
            majority = votes.majority()
            if judged := [d for d in Task.of(votes).decisions if can_be_judged(d.labels(majority))]:
                self.decisions[name] = judged
        if not self.decisions:
            raise UserError(
                "Nearly all items have the same majority label, so models cannot be compared. "
                f"At least {LEAST_POSITIVES} items must have another."
            )

    def pr_auc(self, answers: Sequence[Answers], by: Sequence[Questions] = ()) -> Replays:
        """Return each replay's PR AUC against the majority of all votes, or of its votes in `by`.

        The answers have a row for every item, even one that has no vote on that question.
        """
        by_question = []
        for name, decisions in self.decisions.items():
            rng, rows = np.random.default_rng(self.seed), self._labels.rows[name]
            majorities = [_fair_majority(bought.votes[name], rng) for bought in by]
            majorities = majorities or [self._labels.votes[name].majority()] * len(answers)
            replays = []
            for replay, majority in zip(answers, majorities, strict=True):
                pairs = [(d.labels(majority), d.scores(replay[name])) for d in decisions]
                replays.append(mean_of([self._estimate(rows, *pair) for pair in pairs]))
            by_question.append(replays)
        return [mean_of(questions) for questions in zip(*by_question, strict=True)]

    def chance(self) -> Estimate:
        """Return the PR AUC of a model that gives every text the same answer."""
        n_items, votes = self._labels.n_items, self._labels.votes
        constant = {name: np.zeros((n_items, votes[name].n_classes)) for name in votes}
        return self.pr_auc([constant])[0]

    def _estimate(self, rows: NDArray[Any], labels: NDArray[np.int64], scores: Floats) -> Estimate:
        """Return one decision's PR AUC, with no gaps even if the votes bought lack its class."""
        truth = Truth(Binary(), rows, labels, np.eye(2)[labels])
        found = Resampler([truth], self.units, _RESAMPLES, self.seed).estimates(scores)["pr_auc"]
        value = float(np.nan_to_num(found.value))
        draws = np.nan_to_num(found.draws, nan=value)
        return replace(found, value=value, draws=draws, n_units=max(found.n_units, LEAST_UNITS))


def _fair_majority(votes: Annotations, rng: np.random.Generator) -> NDArray[np.int64]:
    """Return the majority, with ties broken at random.

    By the usual rule, two votes would mean "either rater says yes". That is another question, and
    often an easier one, so two votes would seem to make a better test than three.
    """
    counts = votes.class_counts()
    return hard_labels(counts * rng.uniform(1, 1 + 1e-4, counts.shape), votes.ordered)


@dataclass(frozen=True, eq=False)
class Point:
    """The models that one plan buys for one cost.

    Attributes:
        n_items: How many items a model trains on, on average over the folds.
        is_equal_cost: Whether it costs what the first plan does with all of the items. That is the
            highest cost at which the plans can be compared.
        answers: Each replay's out-of-fold answers.
        pr_auc: Their PR AUC.
    """

    plan: Plan
    n_items: float
    is_equal_cost: bool
    answers: list[Answers]
    pr_auc: Replays

    @property
    def cost(self) -> float:
        return self.n_items * self.plan.cost_per_item


class Learner:
    """Trains on a part of the labels. Within a replay, a larger part holds every smaller one."""

    def __init__(self, labels: Questions, features: Features, judge: Judge, n_replays: int) -> None:
        self._labels, self._judge, rng = labels, judge, np.random.default_rng(judge.seed)
        self._features = Whitening.of(features)(features)
        self.seeds: list[int] = rng.integers(2**32, size=n_replays).tolist()
        self._turns = [rng.permutation(labels.n_items) for _ in self.seeds]
        units = judge.units
        self._folds = [rng.permutation(units.max() + 1)[units] % N_FOLDS for _ in self.seeds]

    def curves(self, plans: list[Plan]) -> list[Point]:
        """Return each plan's points at costs that double, up to all of the items."""
        points, n_items = [], self._labels.n_items
        for number, plan in enumerate(plans, 1):
            logger.info(f"Training the models of plan {number} of {len(plans)}.")
            equal = n_items * plans[0].cost_per_item / plan.cost_per_item
            doubled = [equal * 2.0**power for power in range(-3, 8)]
            sizes = [size for size in doubled if size <= 0.8 * n_items or size == equal]
            for size in sorted({round(size) for size in (*sizes, n_items)}):
                if size >= _FEWEST_ITEMS:
                    points.append(self.point(plan, size, is_equal_cost=size == round(equal)))
        return points

    def point(self, plan: Plan, size: int, is_equal_cost: bool = False) -> Point:
        """Return the models that `size` items buy. Each trains on those outside its fold."""
        answers = [
            self._answers(plan.bought(self._labels, seed), turns < size, folds)
            for seed, turns, folds in zip(self.seeds, self._turns, self._folds, strict=True)
        ]
        n_items = size * (N_FOLDS - 1) / N_FOLDS
        return Point(plan, n_items, is_equal_cost, answers, self._judge.pr_auc(answers))

    def _answers(
        self, labels: Questions, bought: NDArray[np.bool_], folds: NDArray[np.int64]
    ) -> Answers:
        """Return every item's answers from the head that was fitted outside its fold."""
        answers, features = {}, self._features[bought]
        for name in self._judge.decisions:
            votes, rows = labels.votes[name], labels.rows[name]
            targets = np.zeros((labels.n_items, votes.n_classes))
            targets[rows] = votes.class_shares()
            heads = nested_heads(Task.of(votes), features, targets[bought], folds[bought])
            held_out = np.empty(targets.shape)
            for fold, head in enumerate(heads):
                held_out[folds == fold] = head(self._features[folds == fold])
            answers[name] = held_out
        return answers


# Comparing the plans.


def weigh(
    labels: Questions,
    features: Features,
    judge: Judge,
    prices: Prices,
    draws: int | None = None,
    test_share: float = 0.15,
) -> Tradeoffs:
    """Return the curves and what they say, from features that have a row for each item."""
    draws = draws or int(np.clip(round(20_000 / labels.n_items), 5, 10))
    plans, learner = plans_for(labels, prices), Learner(labels, features, judge, draws)
    points, chance = learner.curves(plans), judge.chance()
    learns = difference(points[-1].pr_auc, [chance] * draws).low > 0
    test_sets = {plan: [plan.bought(labels, seed) for seed in learner.seeds] for plan in plans}
    return Tradeoffs(
        simulated=labels.first.report.simulated,
        n_items=labels.n_items,
        votes_per_item=plans[-1].votes_per_item,
        vote_cost=prices.vote,
        item_cost=prices.item,
        cost=labels.n_items * plans[-1].cost_per_item,
        draws=draws,
        seed=judge.seed,
        judged={name: [d.title for d in judged] for name, judged in judge.decisions.items()},
        left_out=[name for name in labels.votes if name not in judge.decisions],
        chance=chance.value,
        learns=learns,
        training=_for_training([point for point in points if point.is_equal_cost], learns),
        testing=_for_testing(points[-1], points[0], test_sets, judge, test_share, learns),
        doubling=doubling(points, judge.seed) if learns else None,
        points=[_charted(point) for point in points],
    )


def difference(first: Replays, second: Replays, n_claims: int = 1) -> Interval:
    """Return the mean difference, with the luck of the replays added to that of the items.

    The intervals of `n_claims` differences hold together 95% of the time.
    """
    gap = mean_of(first) - mean_of(second)
    values = [a.value - b.value for a, b in zip(first, second, strict=True)]
    variances = np.array([gap.error or 1e-9, np.std(values, ddof=1) / len(values) ** 0.5]) ** 2
    df = satterthwaite(variances, [gap.df, len(values) - 1])
    widened = replace(gap, error=float(variances.sum() ** 0.5), df=df, limit=np.inf)
    return Interval(gap.value, *widened.interval(1 - 0.05 / n_claims) or ())


def _charted(point: Point) -> CurvePoint:
    zeros = [replace(e, value=0.0, draws=0 * e.draws) for e in point.pr_auc]
    figure = difference(point.pr_auc, zeros)
    return CurvePoint(
        point.plan.votes_per_item,
        round(point.n_items),
        figure.value,
        point.cost,
        figure.low,
        figure.high,
    )


def _for_training(points: list[Point], learns: bool) -> PlanComparison[TrainingSet]:
    """Return the comparison of one point from each plan, all at the same cost."""
    gains, decision, rival = _decide([point.pr_auc for point in points], learns)
    plans = [
        TrainingSet(
            point.plan.votes_per_item, round(point.n_items), mean_of(point.pr_auc).value, gain
        )
        for point, gain in zip(points, gains, strict=True)
    ]
    return PlanComparison(points[0].cost, decision, rival, plans)


def _for_testing(
    best: Point,
    weak: Point,
    test_sets: dict[Plan, list[Questions]],
    judge: Judge,
    test_share: float,
    learns: bool,
) -> PlanComparison[TestSet]:
    """Return how clearly a test set bought under each plan tells the best model from a weak one.

    Errors are measured on all of the items, and scaled to the number that the cost buys.
    """
    n_items = len(best.plan.counts)
    cost = test_share * n_items * best.plan.cost_per_item
    plans, clarities = [], []
    for plan, bought in test_sets.items():
        size = cost / plan.cost_per_item
        figures = judge.pr_auc(best.answers, bought)
        gaps = [a - b for a, b in zip(figures, judge.pr_auc(weak.answers, bought), strict=True)]
        shrink = (size / n_items) ** 0.5
        scale = shrink / _typical_error(gaps)
        clarities.append([Estimate(scale * g.value, scale * g.draws, g.df + 1, 0, 0) for g in gaps])
        pr_auc, clarity = mean_of(figures).value, mean_of(clarities[-1]).value
        margin = 1.96 * _typical_error(figures) / shrink
        plans.append(TestSet(plan.votes_per_item, round(size), pr_auc, margin, clarity, None, None))
    gap = mean_of(best.pr_auc) - mean_of(weak.pr_auc)
    differ = gap.value > _CLEAR_GAP * _typical_error([gap])
    usable = learns and differ and min(row.clarity for row in plans) > 0
    gains, decision, rival = _decide(clarities, usable)
    plans = [
        replace(
            row, gain=gain, cost_ratio=(plans[0].clarity / row.clarity) ** 2 if usable else None
        )
        for row, gain in zip(plans, gains, strict=True)
    ]
    return PlanComparison(cost, decision, rival, plans)


def _typical_error(figures: Sequence[Estimate | Gap]) -> float:
    """Return the bootstrap standard error of one replay's figure."""
    return max(float(np.mean([figure.draws.var(ddof=1) for figure in figures]) ** 0.5), 1e-9)


def _decide(
    figures: list[Replays], usable: bool
) -> tuple[list[Interval | None], _Decision, int | None]:
    """Return each plan's gain over the first, the decision, and the plan that it rests on."""
    last = len(figures) - 1
    gains = {k: difference(figures[k], figures[0], n_claims=last) for k in range(1, last + 1)}
    by_plan = [None, *gains.values()]
    if not (usable and gains):
        return by_plan, "unknown", None
    if better := [k for k, gain in gains.items() if gain.low > 0]:
        return by_plan, "votes", max(better, key=lambda k: gains[k].value)
    return by_plan, "items" if gains[last].high < 0 else "unclear", last


# Extending the curves.


def doubling(points: list[Point], seed: int) -> Doubling | None:
    """Return the gain from each way to spend as much again, or None if the curves are too short."""
    plan, has_votes = points[-1].plan, points[0].plan is not points[-1].plan
    if len(points) < (4 if has_votes else 3):
        return None
    law, counts, prices = PowerLawFit(points, seed), plan.counts, plan.prices
    spent = len(counts) * plan.cost_per_item
    ways: dict[str, NDArray[Any]] = {"items": np.tile(counts, 2)}
    if has_votes:
        singles = np.ones(round(spent / (prices.item + prices.vote)))
        ways["items_with_one_vote"] = np.append(counts, singles)
        ways["votes"] = counts + plan.cost_per_item / prices.vote
    now, forecasts = law.pr_auc(counts), {}
    for name, then in ways.items():
        gain, *resampled = (law.pr_auc(then) - now).tolist()
        low, high = np.quantile(resampled, [0.025, 0.975]).tolist()
        forecasts[name] = Forecast(
            len(then), float(then.mean()), gain, min(low, gain), max(high, gain)
        )
    return Doubling(2 * spent, float(now[0]), forecasts)


class PowerLawFit:
    """One law for all of the curves, by least squares over a grid of `power` and `shared`.

        PR AUC = top − slope · worth^(−power),   worth = items / (shared + (1 − shared) / votes)

    `worth` is how many items with one vote the labels are worth. `shared` is the part of a vote's
    error that the item's other votes have too, so that more of them cannot remove it. Where items
    differ in their votes, 1 / votes is the mean over the items.

    It is fitted once to the measured curves, and once to each resample of their items and replays.
    """

    def __init__(self, points: list[Point], seed: int) -> None:
        figures = np.array(
            [[np.append(e.value, e.draws) for e in point.pr_auc] for point in points]
        )
        _, n_replays, n_fits = figures.shape
        mix = np.random.default_rng(seed).multinomial(
            n_replays, [1 / n_replays] * n_replays, n_fits
        )
        mix[0] = 1
        measured = (figures * mix.T).mean(axis=1)
        weights = np.array([point.n_items for point in points])  # small models vary more
        weights = weights / weights.sum()
        terms = np.column_stack([_term(point.n_items, point.plan.counts) for point in points])
        terms -= (terms @ weights)[:, None]
        spreads = (terms**2 @ weights)[:, None].clip(1e-30)
        slopes = (-(terms * weights) @ measured / spreads).clip(0)
        self._best = (slopes**2 * spreads).argmax(axis=0)  # which leaves the least squared error
        self._slope = slopes[self._best, np.arange(n_fits)]
        self._last, self._last_figure = points[-1], measured[-1]

    def pr_auc(self, counts: NDArray[Any]) -> Floats:
        """Return each fit's forecast for items with these numbers of votes, from the last point."""
        fall = _term(self._last.n_items, self._last.plan.counts) - _term(len(counts), counts)
        return (self._last_figure + self._slope * fall[self._best]).clip(max=1)


def _term(n_items: float, counts: NDArray[Any]) -> Floats:
    """Return worth^(−power), for each pair of `power` and `shared` that is tried."""
    return (n_items / (_SHARED + (1 - _SHARED) * np.mean(1 / counts))) ** -_POWERS
