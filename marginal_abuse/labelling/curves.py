"""Learning curves of the quick model, and what they say to buy: more items, or more votes.

A `Plan` says how many votes an item gets. A `Learner` replays a purchase several times, with other
items and votes, and a `Judge` measures the models. `Tradeoffs` compares the plans at equal cost,
and extends the curves by `fit_power_law`. `report.py` puts it into words.

Every point is solved to convergence under a penalty of its own, so a point with few items is not
held back by few steps. Each item is judged by a head that saw nothing of its fold.

The *quick model* is the linear head of `head.py`. A *point* is one plan with one number of items. A
*replay* is one random draw of those items and their votes.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import stdtrit

from marginal_abuse.aggregation import hard_labels
from marginal_abuse.data import Annotations, Questions, subsample
from marginal_abuse.data.annotations import Ints, Mask
from marginal_abuse.errors import UserError, silenced
from marginal_abuse.labelling.head import N_FOLDS, Answers, Features, Whitening, nested_heads
from marginal_abuse.stats.bootstrap import resample_weights
from marginal_abuse.stats.metrics import LEAST_POSITIVES, Ranking, can_be_judged
from marginal_abuse.tasks.kinds import Floats, Task

logger = logging.getLogger(__name__)

# A figure as [replays, 1 + resamples]: on the items as they are, and then on each bootstrap
# resample of them. All figures share the resamples, so their differences are paired.
Replays = Floats

_LIMITS = (1, 2, 3, 5, 10)  # the votes an item that are tried
_APART = 1.15  # a plan must hold this many times the votes of the one before it
_FEWEST_ITEMS = 25
_RESAMPLES = 200
_CLEAR_GAP = 4  # two models must differ by this many standard errors, to measure tests by them
# The pairs of `power` and `shared` that `fit_power_law` tries.
_POWERS, _SHARED = np.reshape(
    np.meshgrid(np.linspace(0.1, 1, 19), np.linspace(0.05, 1, 20)), (2, -1)
)


# The parts of the result. Their fields are keys of budget.json.


@dataclass
class Interval:
    """A figure, and the range that luck allows it."""

    value: float
    low: float
    high: float


@dataclass
class Purchase:
    """Some items with some votes each, and the PR AUC that they give or measure."""

    votes_per_item: float
    n_items: int
    pr_auc: float


@dataclass
class CurvePoint(Purchase):
    """A point of the chart. `low` and `high` bound its PR AUC."""

    cost: float
    low: float
    high: float


@dataclass
class TrainingSet(Purchase):
    """A training set. Its `gain` in PR AUC is over the first plan, which has none."""

    gain: Interval | None


@dataclass
class TestSet(TrainingSet):
    """A test set, on which the best model has `pr_auc` ± `margin`. Its `gain` is in clarity.

    Attributes:
        clarity: The gap between the best model and a weak one, in standard errors of that gap.
        cost_ratio: What the first plan's clarity costs here, as a multiple of its own cost.
    """

    margin: float
    clarity: float
    cost_ratio: float | None = None


@dataclass
class PlanComparison:
    """Each plan at one cost, and which to choose.

    Attributes:
        decision: What to pay for, `items` or `votes`. It is `unclear` if luck could explain the
            differences, and `unknown` if these labels cannot answer.
        rival: The position of the plan whose gain the decision rests on. None if it is `unknown`.
        plans: What each plan buys for `cost`, from the fewest votes an item to the most.
    """

    cost: float
    decision: Literal["items", "votes", "unclear", "unknown"]
    rival: int | None
    plans: Sequence[TrainingSet]


@dataclass
class Forecast:
    """The labels after spending as much again, and the gain in PR AUC with its range."""

    n_items: int
    votes_per_item: float
    gain: float
    low: float
    high: float


@dataclass
class Doubling:
    """A forecast for each way to reach twice the present cost.

    Attributes:
        cost: Twice the present cost.
        pr_auc_now: The PR AUC that the curves give for all of the present labels.
        ways: The forecast for `items` (new ones, labelled as now) and, if the labels have second
            votes, for `items_with_one_vote` and `votes` (more on the same items).
    """

    cost: float
    pr_auc_now: float
    ways: dict[str, Forecast]


# Buying labels, and training on them.


class Prices(NamedTuple):
    """What a vote costs, and what an item costs before anyone has voted on it."""

    vote: float = 1.0
    item: float = 0.0


class Plan:
    """Each item gets `limit` votes, or all that it has if those are fewer.

    Args:
        limit: The most votes an item.
        available: How many votes each item has.
        prices: What a vote and an item cost.

    Attributes:
        counts: The votes on each item. A rater's answers to several questions are one vote.
    """

    def __init__(self, limit: int, available: Floats, prices: Prices) -> None:
        self.limit = limit
        self.counts = available.clip(max=limit)
        self.prices = prices
        self.votes_per_item = float(self.counts.mean())
        self.cost_per_item = prices.item + prices.vote * self.votes_per_item

    def bought(self, labels: Questions, seed: int) -> Questions:
        """Return every item with a random choice of its votes. A larger plan adds to these."""
        with silenced(subsample.__module__):
            return Questions.of(
                {
                    name: subsample(votes, 1, self.limit, seed)
                    for name, votes in labels.votes.items()
                }
            )


def plans_for(labels: Questions, prices: Prices) -> list[Plan]:
    """Return plans from one vote an item to all. With hardly any second votes, there is one."""
    counts = np.zeros(labels.n_items)
    for name, votes in labels.votes.items():
        np.maximum.at(counts, labels.rows[name], votes.votes_per_item())
    whole = Plan(int(counts.max()), counts, prices)
    plans = []
    least = 0.0
    for limit in _LIMITS:
        plan = Plan(limit, counts, prices)
        if least <= plan.votes_per_item <= whole.votes_per_item / _APART:
            plans.append(plan)
            least = _APART * plan.votes_per_item
    return [*plans, whole]


class Judge:
    """Measures PR AUC as `evaluate` does: the mean over decisions, and then over questions.

    Attributes:
        units: Each item's split unit. A unit is resampled whole, and lies in one fold.
        decisions: For each question, the decisions that have enough items on each side. They are
            chosen once, so that test sets with fewer votes are measured on the same ones.
    """

    def __init__(self, labels: Questions, units: Ints, seed: int) -> None:
        self.labels = labels
        self.units = units
        self.seed = seed
        self.decisions = {}
        for name, votes in labels.votes.items():
            decisions = Task.of(votes).decisions
            if judged := [d for d in decisions if can_be_judged(d.labels(votes.majority()))]:
                self.decisions[name] = judged
        if not self.decisions:
            raise UserError(
                "Nearly all items have the same majority label, so models cannot be compared. "
                f"At least {LEAST_POSITIVES} items must have another."
            )
        self._weights = [np.ones((1, len(units))), *resample_weights(units, _RESAMPLES, seed)]

    def pr_auc(self, answers: Sequence[Answers], by: Sequence[Questions] = ()) -> Replays:
        """Return each replay's PR AUC, as [replays, 1 + resamples].

        Args:
            answers: Each replay's class probabilities for each question. They have a row for every
                item, even one that has no vote on that question.
            by: Each replay's votes, whose majority is taken as right. By default, all of the votes.
        """
        figures = np.zeros((len(answers), 1 + _RESAMPLES))
        for name, decisions in self.decisions.items():
            rng = np.random.default_rng(self.seed)
            rows = self.labels.rows[name]
            majority = self.labels.votes[name].majority()
            for replay, answer in enumerate(answers):
                if by:
                    majority = _fair_majority(by[replay].votes[name], rng)
                for decision in decisions:
                    scores = decision.scores(answer[name][rows])
                    ranking = Ranking(decision.labels(majority), scores, rows)
                    areas = np.hstack([ranking.aucs(block)["pr_auc"] for block in self._weights])
                    # A resample that lacks a rare class takes the figure of the whole sample.
                    whole = np.nan_to_num(areas[0])
                    figures[replay] += np.nan_to_num(areas, nan=whole) / len(decisions)
        return figures / len(self.decisions)


def _fair_majority(votes: Annotations, rng: np.random.Generator) -> Ints:
    """Return each item's majority class, with ties broken at random.

    By the usual rule, two votes would mean "either rater says yes". That is another question, and
    often an easier one, so two votes would seem to make a better test than three.
    """
    counts = votes.class_counts()
    return hard_labels(counts * rng.uniform(1, 1 + 1e-4, counts.shape), votes.ordered)


class Point(NamedTuple):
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

    def charted(self) -> CurvePoint:
        """Return it as a point of the chart, with its mean PR AUC over the replays."""
        plan = self.plan
        figure = interval(self.pr_auc)
        cost = self.n_items * plan.cost_per_item
        size = round(self.n_items)
        return CurvePoint(plan.votes_per_item, size, figure.value, cost, figure.low, figure.high)


class Learner:
    """Trains on a part of the labels. Within a replay, a larger part holds every smaller one."""

    def __init__(self, labels: Questions, features: Features, judge: Judge, n_replays: int) -> None:
        self.labels = labels
        self.judge = judge
        rng = np.random.default_rng(judge.seed)
        self._features = Whitening(features)(features)
        self.seeds = rng.integers(2**32, size=n_replays).tolist()
        self._turns = [rng.permutation(labels.n_items) for _ in self.seeds]
        units = judge.units
        self._folds = [rng.permutation(units.max() + 1)[units] % N_FOLDS for _ in self.seeds]

    def curves(self, plans: list[Plan]) -> list[Point]:
        """Return each plan's points at costs that double, up to all of the items.

        They come plan by plan, smallest first. So the last has the last plan and every item.
        """
        points = []
        n_items = self.labels.n_items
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
        """Return the models that `size` items give under a plan, with their answers and PR AUC.

        Each model trains on those of the items that are outside its fold. `is_equal_cost` is passed
        on to the `Point`.
        """
        answers = [
            self._answers(plan.bought(self.labels, seed), turns < size, folds)
            for seed, turns, folds in zip(self.seeds, self._turns, self._folds, strict=True)
        ]
        n_items = size * (N_FOLDS - 1) / N_FOLDS
        return Point(plan, n_items, is_equal_cost, answers, self.judge.pr_auc(answers))

    def _answers(self, labels: Questions, bought: Mask, folds: Ints) -> Answers:
        """Return each question's probabilities [items, classes], from heads fitted out of fold.

        `bought` marks the items to train on, and `folds` holds every item's fold.
        """
        answers = {}
        features = self._features[bought]
        for name in self.judge.decisions:
            votes = labels.votes[name]
            targets = np.zeros((labels.n_items, votes.n_classes))
            targets[labels.rows[name]] = votes.class_shares()
            heads = nested_heads(Task.of(votes), features, targets[bought], folds[bought])
            answers[name] = np.empty(targets.shape)
            for fold, head in enumerate(heads):
                answers[name][folds == fold] = head(self._features[folds == fold])
        return answers


# Comparing the plans.


class Tradeoffs:
    """All that `budget` measures, from features that have a row for each item.

    Its attributes are the keys of budget.json.

    Attributes:
        cost: That of the labels as they are.
        draws: How often each purchase was replayed.
        judged: For each question, the titles of the decisions that count in PR AUC.
        left_out: The questions with no such decision.
        chance: The PR AUC of guessing.
        learns: Whether the best model clearly beats that.
        training: The plans compared for training.
        testing: The same for testing, on `test_share` of the cost.
        doubling: None if the model does not learn, or if the curves are too short to extend.
        points: Those of the chart.
    """

    def __init__(
        self,
        labels: Questions,
        features: Features,
        judge: Judge,
        prices: Prices,
        draws: int | None = None,
        test_share: float = 0.15,
    ) -> None:
        plans = plans_for(labels, prices)
        self.simulated = labels.first.report.simulated
        self.n_items = labels.n_items
        self.votes_per_item = plans[-1].votes_per_item
        self.vote_cost, self.item_cost = prices
        self.cost = self.n_items * plans[-1].cost_per_item
        self.draws = draws or min(max(round(20_000 / self.n_items), 5), 10)
        self.seed = judge.seed
        self.judged = {
            name: [d.title for d in decisions] for name, decisions in judge.decisions.items()
        }
        self.left_out = [name for name in labels.votes if name not in self.judged]

        learner = Learner(labels, features, judge, self.draws)
        points = learner.curves(plans)
        constant = {name: np.zeros_like(answer) for name, answer in points[0].answers[0].items()}
        chance = judge.pr_auc([constant])
        self.chance = _value(chance)
        self.learns = learns = interval(points[-1].pr_auc - chance).low > 0
        self.training = _for_training([point for point in points if point.is_equal_cost], learns)
        self.testing = _for_testing(points, plans, learner, test_share * self.cost, learns)
        self.doubling = doubling(points, self.seed) if learns else None
        self.points = [point.charted() for point in points]


def interval(figures: Replays, n_claims: int = 1) -> Interval:
    """Return the mean over the replays, with a 95% interval for their luck and that of the items.

    The intervals of `n_claims` figures hold together 95% of the time. Their degrees of freedom
    are Satterthwaite's.
    """
    value = _value(figures)
    of_replays = figures[:, 0].var(ddof=1) / len(figures)
    variance = of_replays + figures[:, 1:].mean(axis=0).var(ddof=1)
    df = (len(figures) - 1) * ((variance + 1e-12) / (of_replays + 1e-12)) ** 2
    margin = float(stdtrit(df, 1 - 0.025 / n_claims) * variance**0.5)
    return Interval(value, value - margin, value + margin)


def _value(figures: Replays) -> float:
    """Return the mean over the replays, on the items as they are."""
    return float(figures[:, 0].mean())


def _standard_error(figures: Replays) -> float:
    """Return the bootstrap standard error of one replay's figure."""
    return max(float(figures[:, 1:].var(axis=1, ddof=1).mean() ** 0.5), 1e-9)


def _for_training(points: list[Point], learns: bool) -> PlanComparison:
    """Return the comparison of one point from each plan, all at the same cost.

    `learns` says whether the model beats guessing. If not, the decision is `unknown`.
    """
    charted = [point.charted() for point in points]
    plans = [TrainingSet(row.votes_per_item, row.n_items, row.pr_auc, None) for row in charted]
    return _compare(charted[0].cost, plans, [point.pr_auc for point in points], learns)


def _for_testing(
    points: list[Point], plans: list[Plan], learner: Learner, cost: float, learns: bool
) -> PlanComparison:
    """Return how clearly a test set bought under each plan tells the best model from a weak one.

    Errors are measured on all of the items, and scaled to the number that the cost buys.

    The first of `points` is the weak model, and the last is the best. `cost` is what a test set may
    cost. `learns` says whether the best model beats guessing. If not, the decision is `unknown`.
    """
    weak = points[0]
    best = points[-1]
    rows = []
    clarities = []
    for plan in plans:
        size = cost / plan.cost_per_item
        bought = [plan.bought(learner.labels, seed) for seed in learner.seeds]
        figures = learner.judge.pr_auc(best.answers, bought)
        gaps = figures - learner.judge.pr_auc(weak.answers, bought)
        shrink = (size / len(plan.counts)) ** 0.5
        clarities.append(clarity := shrink * gaps / _standard_error(gaps))
        margin = 1.96 * _standard_error(figures) / shrink
        rows.append(
            TestSet(
                plan.votes_per_item, round(size), _value(figures), None, margin, _value(clarity)
            )
        )
    gap = (best.pr_auc - weak.pr_auc).mean(axis=0, keepdims=True)
    differ = _value(gap) > _CLEAR_GAP * _standard_error(gap)
    if usable := learns and differ and all(row.clarity > 0 for row in rows):
        for row in rows:
            row.cost_ratio = (rows[0].clarity / row.clarity) ** 2
    return _compare(cost, rows, clarities, usable)


def _compare(
    cost: float, plans: Sequence[TrainingSet], figures: list[Replays], usable: bool
) -> PlanComparison:
    """Return the plans with their gains over the first, and the decision if they are `usable`.

    `figures` holds what each plan is compared by, where more is better. Each plan's `gain` is set
    in place.
    """
    last = len(plans) - 1
    gains = {}
    for k in range(1, len(plans)):
        plans[k].gain = gains[k] = interval(figures[k] - figures[0], n_claims=last)
    if not (usable and gains):
        return PlanComparison(cost, "unknown", None, plans)
    if better := [k for k, gain in gains.items() if gain.low > 0]:
        return PlanComparison(cost, "votes", max(better, key=lambda k: gains[k].value), plans)
    return PlanComparison(cost, "items" if gains[last].high < 0 else "unclear", last, plans)


# Extending the curves.


def doubling(points: list[Point], seed: int) -> Doubling | None:
    """Return the gain from each way to spend as much again, or None if the curves are too short.

    `points` are from `Learner.curves`, and `seed` draws the resamples of their replays.
    """
    plan = points[-1].plan
    has_votes = points[0].plan is not points[-1].plan
    if len(points) < (4 if has_votes else 3):
        return None
    law = fit_power_law(points, seed)
    counts = plan.counts
    prices = plan.prices
    spent = len(counts) * plan.cost_per_item
    ways = {"items": np.tile(counts, 2)}
    if has_votes:
        singles = np.ones(round(spent / (prices.item + prices.vote)))
        ways["items_with_one_vote"] = np.append(counts, singles)
        ways["votes"] = counts + plan.cost_per_item / prices.vote
    now = law(counts)
    forecasts = {}
    for name, later_counts in ways.items():
        gain, *resampled = (law(later_counts) - now).tolist()
        low, high = np.quantile(resampled, [0.025, 0.975]).tolist()
        forecasts[name] = Forecast(
            len(later_counts), float(later_counts.mean()), gain, min(low, gain), max(high, gain)
        )
    return Doubling(2 * spent, float(now[0]), forecasts)


def fit_power_law(points: list[Point], seed: int) -> Callable[[Floats], Floats]:
    """Return a function from some items' numbers of votes to the PR AUC that they would give.

    One law is fitted to all of the curves, by least squares over a grid of `power` and `shared`:

        PR AUC = top − slope · worth^(−power),   worth = items / (shared + (1 − shared) / votes)

    `worth` is how many items with one vote the labels are worth. `shared` is the part of a vote's
    error that the item's other votes have too, so that more of them cannot remove it. Where items
    differ in their votes, 1 / votes is the mean over the items.

    The function goes on from the last point. Its first figure is from a fit to the measured
    curves, and each of the others from a fit to a resample of their items and replays.
    """
    n_replays, n_fits = points[0].pr_auc.shape
    mix = np.random.default_rng(seed).multinomial(n_replays, [1 / n_replays] * n_replays, n_fits)
    mix[0] = 1
    measured = np.array([(point.pr_auc * mix.T).mean(axis=0) for point in points])
    weights = np.array([point.n_items for point in points])  # small models vary more
    weights /= weights.sum()
    terms = np.column_stack([_term(point.n_items, point.plan.counts) for point in points])
    centred = terms - (terms @ weights)[:, None]
    spreads = (centred**2 @ weights)[:, None].clip(1e-30)
    slopes = (-(centred * weights) @ measured / spreads).clip(0)
    best = (slopes**2 * spreads).argmax(axis=0)  # which leaves the least squared error

    def forecast(counts: Floats) -> Floats:
        """Return each fit's PR AUC for items that have these numbers of votes."""
        fall = terms[:, -1] - _term(len(counts), counts)
        return (measured[-1] + slopes[best, range(n_fits)] * fall[best]).clip(max=1)

    return forecast


def _term(n_items: float, counts: Floats) -> Floats:
    """Return worth^(−power), for each pair of `power` and `shared` that is tried.

    `counts` are the items' numbers of votes. `fit_power_law` defines worth.
    """
    return (n_items / (_SHARED + (1 - _SHARED) * np.mean(1 / counts))) ** -_POWERS
