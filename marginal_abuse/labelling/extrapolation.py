"""What doubling the budget is likely to bring, from one law fitted to all of the learning curves.

    PR AUC = top − slope · worth^(−power),   worth = items / (shared + (1 − shared) / votes)

`worth` is how many items with one vote the labels are worth. `shared` is the part of a vote's error
that the item's other votes have too, so that more of them cannot remove it. Where items differ in
their votes, 1 / votes is the mean over the items.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from marginal_abuse.labelling.curves import Point
from marginal_abuse.labelling.head import Floats

_POWERS, _SHARED = (
    grid.ravel() for grid in np.meshgrid(np.linspace(0.1, 1, 19), np.linspace(0.05, 1, 20))
)


class Law:
    """Fitted once to the measured curves, and once to each resample of their items and draws."""

    def __init__(self, points: list[Point], seed: int) -> None:
        n_draws, n_columns = points[0].pr_auc.shape
        mix = np.random.default_rng(seed).multinomial(n_draws, [1 / n_draws] * n_draws, n_columns)
        mix[0] = 1
        measured = np.array([(point.pr_auc * mix.T).mean(axis=0) for point in points])
        weights = np.array([point.n_items for point in points])  # small models vary more
        weights = weights / weights.sum()
        terms = np.column_stack([_term(point.n_items, point.plan.counts) for point in points])
        terms -= (terms @ weights)[:, None]
        spreads = (terms**2 @ weights)[:, None].clip(1e-30)
        slopes = (-(terms * weights) @ measured / spreads).clip(0)
        self._best = (slopes**2 * spreads).argmax(axis=0)  # which leaves the least squared error
        self._slope = slopes[self._best, np.arange(n_columns)]
        self._last, self._last_figure = points[-1], measured[-1]

    def pr_auc(self, counts: NDArray[Any]) -> Floats:
        """For items with these numbers of votes, going on from the last measured point."""
        fall = _term(self._last.n_items, self._last.plan.counts) - _term(len(counts), counts)
        return (self._last_figure + self._slope * fall[self._best]).clip(max=1)


def doubling(points: list[Point], seed: int) -> dict[str, Any] | None:
    """The gain from each way to spend as much again. None if the curves are too short to go on."""
    plan, has_votes = points[-1].plan, points[0].plan is not points[-1].plan
    if len(points) < 3 + has_votes:
        return None
    law, counts, prices = Law(points, seed), plan.counts, plan.prices
    spent = len(counts) * plan.cost_per_item
    ways: dict[str, NDArray[Any]] = {"items": np.tile(counts, 2)}
    if has_votes:
        singles = np.ones(round(spent / (prices.item + prices.vote)))
        ways["items_with_one_vote"] = np.append(counts, singles)
        ways["votes"] = counts + plan.cost_per_item / prices.vote
    now, found = law.pr_auc(counts), {}
    for name, then in ways.items():
        gains = law.pr_auc(then) - now
        low, high = np.quantile(gains[1:], [0.025, 0.975]).tolist()
        found[name] = {
            "n_items": len(then),
            "votes_per_item": float(then.mean()),
            "gain": (gain := float(gains[0])),
            "low": min(low, gain),
            "high": max(high, gain),
        }
    return {"extrapolated": True, "cost": 2 * spent, "pr_auc_now": float(now[0]), "ways": found}


def _term(n_items: float, counts: NDArray[Any]) -> Floats:
    """worth^(−power), for each pair of `power` and `shared` that is tried."""
    return (n_items / (_SHARED + (1 - _SHARED) * np.mean(1 / counts))) ** -_POWERS
