"""Compare two scorers on the same test items: overall, by slice, and item by item.

Every difference is our figure less the rival's.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from marginal_abuse.evaluation.breakdowns import examples, slice_members
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.stats.bootstrap import FIGURES, LEAST_UNITS, Resampler
from marginal_abuse.stats.metrics import AUCS, Figures, Labels, Mask, Scores, decision_metrics


@dataclass(frozen=True, eq=False)
class Rival:
    """Another scorer's scores for one decision, on the test items.

    Attributes:
        name: What to call it.
        scores: From 0 to 1 for each test item, or NaN where the item must be left out.
        flagged: The items that reach its own threshold, if it has one.
        probabilities: Whether the scores are probabilities, and so have a cross-entropy.
        used: The items that are left out because it was trained or validated on them.
        notes: What the reader must know of these scores.
    """

    name: str
    scores: Scores
    flagged: Mask | None = None
    probabilities: bool = True
    used: Mask | None = None
    notes: list[str] = field(default_factory=list)

    def n_used(self, items: Mask | bool = True) -> int:
        """Return how many of these items it was trained or validated on."""
        return 0 if self.used is None else int(self.used.sum(where=items))


def compare(
    test: Predictions,
    flagged: Mask,
    rival: Rival,
    answered: Mask,
    columns: Sequence[str],
    confidence: float,
) -> Figures | None:
    """Return the figures of one decision's `against`, or None if the rival scored none of it.

    Args:
        test: The decision's predictions.
        flagged: Which of them we flag.
        rival: The other scorer.
        answered: Which of the rival's items are in `test`.
        columns: The columns to slice by.
        confidence: The level of the intervals.
    """
    shared = answered & ~np.isnan(rival.scores)
    if not shared.any():
        return None
    kept, theirs, n_used = shared[answered], rival.scores[shared], rival.n_used(answered)
    test, flagged = test.select(kept), flagged[kept]
    if rival.flagged is None:
        their_flags = _as_many(theirs, flagged.sum())
    else:
        their_flags = rival.flagged[shared]
    labels, units, scores = test.labels, test.units, np.array([test.scores, theirs])
    names = FIGURES if rival.probabilities else AUCS

    def part(rows: Any, truth: Labels, names: Sequence[str]) -> Figures:
        """Return the comparison on some of the items, whose labels are `truth`."""
        n_positive = int(truth.sum())
        few = min(n_positive, len(truth) - n_positive) < LEAST_UNITS  # and so get no interval
        items = Resampler.binary(truth, units[rows], n_resamples=1 if few else 1000)
        gaps = _gaps(items, scores[:, rows], names, confidence)
        return {"n_items": len(truth), "n_positive": n_positive, **gaps}

    gaps, experts = _gaps(test.resampler(), scores, names, confidence), test.by_experts()
    return {
        "name": rival.name,
        "status": _status(gaps),
        "n_used": n_used,
        "n_missing": len(kept) - len(test) - n_used,
        "cross_entropy": None,
        "n_items": len(test),
        "n_positive": int(labels.sum()),
        **gaps,
        "gold": part(test.has_gold, experts.labels, names) if experts else None,
        "slices": {
            column: [
                {"value": value, **part(rows, labels[rows], AUCS)}
                for value, rows in slice_members(test, column)
            ]
            for column in columns
        },
        "own_threshold": rival.flagged is not None,
        "decisions": {
            "ours": decision_metrics(labels, flagged),
            "theirs": decision_metrics(labels, their_flags),
        },
        "changed": _changed(test, flagged, theirs, their_flags),
    }


def compare_means(
    test: Predictions, rivals: Mapping[str, Rival], incomplete: Sequence[str], confidence: float
) -> Figures:
    """Return the figures of the overall `against`: mean AUCs over the questions both have in full.

    The rival lacks a decision of each `incomplete` question. If that is all of them, there are
    only `name` and `status`.
    """
    name = next(iter(rivals.values())).name
    tasks = {key: task.state() for key, task in test.tasks.items() if key not in incomplete}
    if not tasks:
        return {"name": name, "status": "unclear"}
    shared = Predictions(test.table, test.metadata | {"questions": tasks})
    theirs = np.column_stack([rivals[decision].scores for decision in shared.decisions])
    asked = np.column_stack([test.answered(question) for question, _ in shared.decisions.values()])
    kept = np.sum(np.isnan(theirs) & asked, axis=1) == 0
    shared = shared.select(kept)
    gaps = _gaps(shared.resampler(), [shared.decision_scores, theirs[kept]], AUCS, confidence)
    return {"name": name, "status": _status(gaps), "n_items": len(shared), **gaps}


def clearly_worse_slices(against: Figures, confidence: float) -> list[tuple[str, str, Figures]]:
    """Return the slices on which the rival is better by more than luck among so many (Bonferroni).

    Each is given as its column, its value and its figures for PR AUC.
    """
    tested = [
        (column, row["value"], row["pr_auc"])
        for column, rows in against.get("slices", {}).items()
        for row in rows
        if row["pr_auc"]["p"] is not None
    ]
    return [
        (column, value, gap)
        for column, value, gap in tested
        if gap["difference"] < 0 and gap["p"] * len(tested) <= 1 - confidence
    ]


def _gaps(items: Resampler, scores: Any, names: Sequence[str], confidence: float) -> Figures:
    """Return the named figures of both scorers, whose `scores` these are, and the differences."""
    ours, theirs = map(items.estimates, scores)
    gaps = {}
    for name in names:
        gap = ours[name] - theirs[name]
        values = {"ours": ours[name].value, "theirs": theirs[name].value, "difference": gap.value}
        defined = {key: None if np.isnan(value) else value for key, value in values.items()}
        gaps[name] = defined | {"interval": gap.interval(confidence), "p": gap.p}
    return gaps


def _status(gaps: Figures) -> str:
    """Return whether our PR AUC is clearly `better` or `worse`, or else `unclear`."""
    low, high = gaps["pr_auc"]["interval"] or (0, 0)
    return "better" if low > 0 else "worse" if high < 0 else "unclear"


def _as_many(scores: Scores, count: int) -> Mask:
    """Return a mask of the highest scores: as near to `count` of them as ties allow."""
    places = pl.Series(scores).rank("max", descending=True).to_numpy()
    possible = np.union1d(0, places)
    return places <= possible[abs(possible - count).argmin()]


def _changed(test: Predictions, ours: Mask, theirs: Scores, their_flags: Mask) -> list[Figures]:
    """Return the items that only one scorer flags, the widest gap in rank first."""
    gaps = abs(pl.Series(test.scores).rank() - pl.Series(theirs).rank()).to_numpy()
    return examples(
        test,
        ours != their_flags,
        gaps,
        flagged=ours,
        right=ours == test.labels,
        their_score=theirs,
        their_flag=their_flags,
    )
