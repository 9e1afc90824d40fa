"""Ways to spend on labels, which differ in how many votes each item gets."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from marginal_abuse.data import Questions, subsample
from marginal_abuse.errors import UserError, silenced

_LIMITS = (1, 2, 3, 5, 10)
_APART = 1.15  # a plan must hold this many times the votes of the one before it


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
        """Every item, with a random choice of its votes. A larger plan adds to a smaller one's."""
        with silenced(subsample.__module__):
            return Questions.of(
                {name: subsample(own, 1, self.limit, seed) for name, own in labels.votes.items()}
            )


def plans_for(labels: Questions, prices: Prices) -> list[Plan]:
    """From one vote an item to all of them. Labels with hardly any second vote allow one plan."""
    counts = np.zeros(labels.n_items, dtype=np.int64)
    for name, own in labels.votes.items():
        np.maximum.at(counts, labels.rows[name], own.votes_per_item())
    whole, plans = Plan(int(counts.max()), counts, prices), list[Plan]()
    for plan in (Plan(limit, counts.clip(max=limit), prices) for limit in _LIMITS):
        before = plans[-1].votes_per_item if plans else 0
        if _APART * before <= plan.votes_per_item <= whole.votes_per_item / _APART:
            plans.append(plan)
    return [*plans, whole]
