"""Learning curves: how good the quick model gets for each cost, under each plan.

Every point is solved to convergence under a penalty of its own, so a point with few items is not
held back by few steps. Each item is judged by a head that saw nothing of its fold.
"""

import logging
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from marginal_abuse.data import Questions
from marginal_abuse.labelling.advisers import Answers
from marginal_abuse.labelling.head import Features, Whitening, heads_to_judge
from marginal_abuse.labelling.judging import Figures, Judge
from marginal_abuse.labelling.plans import Plan
from marginal_abuse.tasks import Task

logger = logging.getLogger(__name__)

N_FOLDS = 5
_FEWEST_ITEMS = 25


@dataclass(frozen=True, eq=False)
class Point:
    """The models that one plan buys for one cost.

    Attributes:
        n_items: How many items a model trains on, on average over the folds.
        is_equal_cost: Whether it costs what the first plan does with all of the items. That is the
            highest cost at which the plans can be compared.
        answers: Each draw's out-of-fold answers.
    """

    plan: Plan
    n_items: float
    is_equal_cost: bool
    answers: list[Answers]
    pr_auc: Figures

    @property
    def cost(self) -> float:
        return self.n_items * self.plan.cost_per_item


class Learner:
    """Trains on a part of the labels. Within a draw, a larger part holds every smaller one."""

    def __init__(
        self,
        labels: Questions,
        features: Features,
        units: NDArray[np.int64],
        judge: Judge,
        n_draws: int,
        seed: int,
    ) -> None:
        self._labels, self._judge, rng = labels, judge, np.random.default_rng(seed)
        self._features = Whitening.of(features)(features)
        self.seeds: list[int] = rng.integers(2**32, size=n_draws).tolist()
        self._turns = [rng.permutation(labels.n_items) for _ in self.seeds]
        self._folds = [rng.permutation(units.max() + 1)[units] % N_FOLDS for _ in self.seeds]

    def curves(self, plans: list[Plan]) -> list[Point]:
        """Each plan at costs that double, up to all of the items."""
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
        """Buy `size` items. Each model trains on those that are not in its fold."""
        answers = [
            self._answers(plan.bought(self._labels, seed), turns < size, folds)
            for seed, turns, folds in zip(self.seeds, self._turns, self._folds, strict=True)
        ]
        n_items = size * (N_FOLDS - 1) / N_FOLDS
        return Point(plan, n_items, is_equal_cost, answers, self._judge.pr_auc(answers))

    def _answers(
        self, labels: Questions, bought: NDArray[np.bool_], folds: NDArray[np.int64]
    ) -> Answers:
        answers, features = {}, self._features[bought]
        for name in self._judge.views:
            votes, rows = labels.votes[name], labels.rows[name]
            targets = np.zeros((labels.n_items, votes.n_classes))
            targets[rows] = votes.class_shares()
            heads = heads_to_judge(
                Task.of(votes), features, targets[bought], folds[bought], N_FOLDS
            )
            held_out = np.empty(targets.shape)
            for fold, head in enumerate(heads):
                held_out[folds == fold] = head(self._features[folds == fold])
            answers[name] = held_out[rows]
        return answers
