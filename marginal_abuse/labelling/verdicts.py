"""Compare the plans at equal cost: for training a model, and for telling two models apart.

A decision is `items` or `votes`; `unclear` if luck could explain the differences; or `unknown` if
these labels cannot answer.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from marginal_abuse.data import Questions
from marginal_abuse.labelling.curves import Point
from marginal_abuse.labelling.judging import Figures, Judge, estimate
from marginal_abuse.labelling.plans import Plan

Json = dict[str, Any]
_CLEAR_GAP = 4  # two models must differ by this many standard errors, to measure tests by them


def for_training(points: list[Point], learns: bool) -> Json:
    """Each plan's PR AUC at the highest cost that all of them can reach."""
    equal = [point for point in points if point.is_equal_cost]
    rows = [
        {
            "votes_per_item": point.plan.votes_per_item,
            "n_items": round(point.n_items),
            "pr_auc": float(point.pr_auc[:, 0].mean()),
        }
        for point in equal
    ]
    return {"cost": equal[0].cost, **_decided(rows, [point.pr_auc for point in equal], learns)}


def for_testing(
    points: list[Point],
    plans: Sequence[tuple[Plan, list[Questions]]],
    judge: Judge,
    test_share: float,
    learns: bool,
) -> Json:
    """How clearly a test set bought under each plan tells the best model from a weak one.

    `clarity` is the gap between the two, in standard errors of that gap. Both errors and margins
    are measured on all of the items, and scaled to the number that the cost buys.
    """
    weak, best = points[0], points[-1]
    n_items = len(best.plan.counts)
    cost = test_share * n_items * best.plan.cost_per_item
    rows: list[Json] = []
    clarities: list[Figures] = []
    for plan, draws in plans:
        size = cost / plan.cost_per_item
        figures = judge.pr_auc(best.answers, draws)
        gaps = figures - judge.pr_auc(weak.answers, draws)
        clarities.append(gaps / _error(gaps) * np.sqrt(size / n_items))
        rows.append(
            {
                "votes_per_item": plan.votes_per_item,
                "n_items": round(size),
                "pr_auc": float(figures[:, 0].mean()),
                "margin": float(1.96 * _error(figures) * np.sqrt(n_items / size)),
                "clarity": float(clarities[-1][:, 0].mean()),
            }
        )
    gap = (best.pr_auc - weak.pr_auc).mean(axis=0, keepdims=True)
    differ = gap[0, 0] > _CLEAR_GAP * _error(gap)
    usable = learns and differ and min(row["clarity"] for row in rows) > 0
    for row in rows:
        row["cost_ratio"] = (rows[0]["clarity"] / row["clarity"]) ** 2 if usable else None
    return {"cost": cost, **_decided(rows, clarities, usable)}


def _error(figures: Figures) -> float:
    """The standard error of one draw's figure."""
    return max(float(np.sqrt(figures[:, 1:].var(axis=1, ddof=1).mean())), 1e-9)


def _decided(rows: list[Json], figures: list[Figures], usable: bool) -> Json:
    """Add each plan's `gain` over the first. `rival` is the plan that the decision rests on."""
    gains = [estimate(own - figures[0], len(figures) - 1) for own in figures[1:]]
    plans = [row | {"gain": gain} for row, gain in zip(rows, [None, *gains], strict=True)]
    if not (usable and gains):
        return {"decision": "unknown", "rival": None, "plans": plans}
    if better := [place for place, gain in enumerate(gains) if gain["low"] > 0]:
        decision, rival = "votes", max(better, key=lambda place: gains[place]["value"])
    else:
        decision, rival = "items" if gains[-1]["high"] < 0 else "unclear", len(gains) - 1
    return {"decision": decision, "rival": rival + 1, "plans": plans}
