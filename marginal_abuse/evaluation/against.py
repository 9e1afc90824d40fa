"""Compare two scorers on the same test items: overall, by slice, and item by item.

"Ours" is the scorer being evaluated, and "theirs" is the rival. Every difference is our figure less
the rival's. A slice is the items that have one value in a column. The results become `against` in
evaluation.json.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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
        unknown: The items that it never met in any split, if it records that.
    """

    name: str
    scores: Scores
    flagged: Mask | None
    probabilities: bool
    used: Mask
    notes: list[str]
    unknown: Mask | None = None


def compare(
    test: Predictions,
    probabilities: Scores,
    flagged: Mask,
    rival: Rival,
    answered: Mask,
    columns: Sequence[str],
    confidence: float,
) -> Figures | None:
    """Return the figures of one decision's `against`, or None if the rival scored none of it.

    The keys are those of `overall_gaps`, `n_positive`, and these:

    - `n_used`, `n_missing`: how many items are left out, because the rival had seen them or has no
      score for them.
    - `gold`: the comparison by the experts' labels, or None if there are none.
    - `slices`: for each column, a list of comparisons, each with its slice's `value`.
    - `own_threshold`: whether the rival has one. If not, it flags about as many items as we do.
    - `decisions`: the `decision_metrics` of `ours` and `theirs`.
    - `changed`: the `examples` that only one scorer flags.

    Args:
        test: The decision's predictions.
        probabilities: Their calibrated scores.
        flagged: Which of them we flag.
        rival: The other scorer.
        answered: Which of the rival's items are in `test`.
        columns: The columns to slice by.
        confidence: The level of the intervals.
    """
    shared = answered & ~np.isnan(rival.scores)
    if not shared.any():
        return None
    kept = shared[answered]
    theirs = rival.scores[shared]
    n_used = int(rival.used[answered].sum())
    test = test.select(kept)
    flagged = flagged[kept]
    if rival.flagged is None:
        their_flags = _as_many(theirs, flagged.sum())
    else:
        their_flags = rival.flagged[shared]
    labels = test.labels
    units = test.units
    scores = np.array([test.scores, theirs])
    names = FIGURES if rival.probabilities else AUCS

    def part(rows: Any, truth: Labels, names: Sequence[str]) -> Figures:
        """Return `n_items`, `n_positive` and `_gaps` of some `rows`, whose labels are `truth`."""
        n_positive = int(truth.sum())
        few = min(n_positive, len(truth) - n_positive) < LEAST_UNITS  # and so get no interval
        items = Resampler.binary(truth, units[rows], n_resamples=1 if few else 1000)
        gaps = _gaps(items, scores[:, rows], names, confidence)
        return {"n_items": len(truth), "n_positive": n_positive, **gaps}

    experts = test.by_experts()
    rank_gaps = abs(pl.Series(test.scores).rank() - pl.Series(theirs).rank()).to_numpy()
    return {
        "cross_entropy": None,  # unless it is among the `names`
        **overall_gaps(rival.name, test, scores, names, confidence),
        "n_positive": int(labels.sum()),
        "n_used": n_used,
        "n_missing": len(kept) - len(test) - n_used,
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
        "changed": examples(  # the items that only one scorer flags, the widest gap in rank first
            test,
            flagged != their_flags,
            rank_gaps,
            flagged=flagged,
            right=flagged == labels,
            their_score=theirs,
            their_flag=their_flags,
            probability=probabilities[kept],
        ),
    }


def compare_means(
    test: Predictions, rivals: Mapping[str, Rival], incomplete: Sequence[str], confidence: float
) -> Figures:
    """Return the `overall_gaps` comparison of mean AUCs, over the questions that both have in full.

    `rivals` has the other scorer's scores by each decision's name. It lacks a decision of each
    `incomplete` question. If that is all of them, there are only `name` and `status`.
    """
    name = next(iter(rivals.values())).name
    tasks = {key: task.state() for key, task in test.tasks.items() if key not in incomplete}
    if not tasks:
        return {"name": name, "status": "unclear"}
    shared = Predictions(test.table, test.metadata | {"questions": tasks})
    theirs = np.column_stack([rivals[decision].scores for decision in shared.decisions])
    asked = np.column_stack([test.answered(question) for question, _ in shared.decisions.values()])
    kept = ~np.any(np.isnan(theirs) & asked, axis=1)
    shared = shared.select(kept)
    return overall_gaps(name, shared, [shared.decision_scores, theirs[kept]], AUCS, confidence)


def clearly_worse_slices(against: Figures, confidence: float) -> list[tuple[str, str, Figures]]:
    """Return the slices on which the rival is better by more than luck among so many (Bonferroni).

    `against` is from `compare`. Each slice is its column, its value and its `_gaps` for PR AUC.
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
    """Return `ours`, `theirs`, `difference`, its `interval` and `p`, under each figure's name.

    `scores` is a pair: our scores and the rival's. `names` are the figures, such as `pr_auc`.
    """
    ours, theirs = map(items.estimates, scores)
    gaps = {}
    for name in names:
        gap = ours[name] - theirs[name]
        values = {"ours": ours[name].value, "theirs": theirs[name].value, "difference": gap.value}
        defined = {key: None if np.isnan(value) else value for key, value in values.items()}
        gaps[name] = defined | {"interval": gap.interval(confidence), "p": gap.p}
    return gaps


def overall_gaps(
    name: str, test: Predictions, scores: Any, names: Sequence[str], confidence: float
) -> Figures:
    """Return `_gaps` on all items, with `n_items`, the rival's `name` and a `status`.

    The status is `better` or `worse` if our PR AUC clearly is, and otherwise `unclear`.
    """
    gaps = _gaps(test.resampler(), scores, names, confidence)
    low, high = gaps["pr_auc"]["interval"] or (0, 0)
    status = "better" if low > 0 else "worse" if high < 0 else "unclear"
    return {"name": name, "status": status, "n_items": len(test), **gaps}


def _as_many(scores: Scores, count: int) -> Mask:
    """Return a mask of the highest scores: as near to `count` of them as ties allow.

    A score of 0 is never among them, since it may stand for an item that was not scored.
    """
    places = pl.Series(scores).rank("max", descending=True).to_numpy()
    possible = np.union1d(0, places[scores > 0])
    return places <= possible[abs(possible - count).argmin()]
