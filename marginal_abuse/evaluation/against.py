"""Compare two scorers on the same test items: overall, by slice, and item by item.

Every difference is our figure less the rival's.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl

from marginal_abuse.evaluation.breakdowns import examples, slice_members
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.evaluation.summary import DecisionResult, Figures
from marginal_abuse.stats.bootstrap import FIGURES, LEAST_UNITS, Resampler
from marginal_abuse.stats.metrics import AUCS, Labels, Mask, Scores, decision_metrics, sweep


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

    @property
    def n_used(self) -> int:
        return 0 if self.used is None else int(self.used.sum())

    def select(self, rows: Mask) -> "Rival | None":
        """Return the same for some of the items, or None if it has scored none of those."""
        if np.isnan(self.scores[rows]).all():
            return None
        flagged, used = (None if mask is None else mask[rows] for mask in (self.flagged, self.used))
        return replace(self, scores=self.scores[rows], flagged=flagged, used=used)


def compare(
    test: Predictions, flagged: Mask, rival: Rival, columns: Sequence[str], confidence: float
) -> Figures:
    """Return the figures of one decision's `against`. `flagged` are the items that we flag."""
    kept = ~np.isnan(rival.scores)
    test, flagged, theirs = test.select(kept), flagged[kept], rival.scores[kept]
    their_flags = _as_many(theirs, flagged.sum()) if rival.flagged is None else rival.flagged[kept]
    labels, units, scores = test.labels, test.units, np.array([test.scores, theirs])
    names = FIGURES if rival.probabilities else AUCS

    def part(rows: Any, truth: Labels, names: Sequence[str], shares: Any = None) -> Figures:
        n_positive = int(truth.sum())
        few = shares is None and min(n_positive, len(truth) - n_positive) < LEAST_UNITS
        items = Resampler.binary(truth, units[rows], shares, n_resamples=1 if few else 1000)
        gaps = _gaps(items, scores[:, rows], names, confidence)
        return {"n_items": len(truth), "n_positive": n_positive, **gaps}

    overall = part(slice(None), labels, names, test.soft_labels)
    judged, gold = test.gold
    return {
        "name": rival.name,
        "status": _status(overall["pr_auc"]),
        "n_used": rival.n_used,
        "n_missing": int(np.sum(~kept)) - rival.n_used,
        "cross_entropy": None,
        **overall,
        "gold": part(judged, gold, names) if len(gold) else None,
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
    test: Predictions,
    rivals: Mapping[str, Rival],
    decisions: Sequence[DecisionResult],
    confidence: float,
) -> Figures:
    """Return the figures of the overall `against`: mean AUCs over the questions both have in full.

    If there is no such question, it has only `name` and `status`.
    """
    name = next(iter(rivals.values())).name
    partial = {decision.question for decision in decisions if not decision.against}
    tasks = {key: task.state() for key, task in test.tasks.items() if key not in partial}
    if not tasks:
        return {"name": name, "status": "unclear"}
    shared = replace(test, metadata=test.metadata | {"questions": tasks})
    theirs = np.column_stack([rivals[decision].scores for decision in shared.decisions])
    asked = np.column_stack([test.answered(question) for question, _ in shared.decisions.values()])
    kept = ~(np.isnan(theirs) & asked).any(axis=1)
    shared = shared.select(kept)
    gaps = _gaps(shared.resampler(), [shared.decision_scores, theirs[kept]], AUCS, confidence)
    return {"name": name, "status": _status(gaps["pr_auc"]), "n_items": len(shared), **gaps}


def clearly_worse_slices(
    slices: dict[str, list[Figures]], confidence: float
) -> list[tuple[str, Figures]]:
    """Return the slices on which the rival is better by more than luck among so many (Bonferroni).

    Each is given as its column and its row.
    """
    tested = [
        (column, row)
        for column, rows in slices.items()
        for row in rows
        if row["pr_auc"]["p"] is not None
    ]
    return [
        (column, row)
        for column, row in tested
        if row["pr_auc"]["difference"] < 0 and row["pr_auc"]["p"] * len(tested) <= 1 - confidence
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


def _status(gap: Figures) -> str:
    low, high = gap["interval"] or (0, 0)
    return "better" if low > 0 else "worse" if high < 0 else "unclear"


def _as_many(scores: Scores, count: int) -> Mask:
    """Return a mask of the highest scores: as near to `count` of them as ties allow."""
    values, flagged, _ = sweep(np.zeros(len(scores), dtype=np.int64), scores)
    return scores >= np.r_[np.inf, values][np.abs(np.r_[0, flagged] - count).argmin()]


def _changed(test: Predictions, ours: Mask, theirs: Scores, their_flags: Mask) -> list[Any]:
    """Return the items that only one scorer flags, the widest gap in rank first."""
    ranks = pl.DataFrame({"a": test.scores, "b": theirs}).select(pl.all().rank())
    gaps = (ranks["a"] - ranks["b"]).abs().to_numpy()
    right = ours == (test.labels == 1)
    columns = {"flagged": ours, "right": right, "their_score": theirs, "their_flag": their_flags}
    return examples(test, ours != their_flags, gaps, **columns)
