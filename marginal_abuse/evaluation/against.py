"""Compare two scorers on the same test items: overall, by slice, and item by item."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl

from marginal_abuse.errors import listed
from marginal_abuse.evaluation.bounds import Mask
from marginal_abuse.evaluation.examples import examples
from marginal_abuse.evaluation.intervals import FIGURES, LEAST_UNITS, Gap
from marginal_abuse.stats.bootstrap import Resampler
from marginal_abuse.evaluation.metrics import Scores, decision_metrics, sweep
from marginal_abuse.evaluation.predictions import Key, Predictions
from marginal_abuse.evaluation.slices import slice_members
from marginal_abuse.evaluation.target import share
from marginal_abuse.tasks import dotted

_AREAS = ("pr_auc", "roc_auc")


@dataclass(frozen=True, eq=False)
class Rival:
    """Another scorer's view of the test items.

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
        """The same for some of the items, or None if it has scored none of those."""
        if np.isnan(self.scores[rows]).all():
            return None
        flagged, used = (None if own is None else own[rows] for own in (self.flagged, self.used))
        return replace(self, scores=self.scores[rows], flagged=flagged, used=used)


def compare(
    test: Predictions, flagged: Mask, rival: Rival, columns: Sequence[str], confidence: float
) -> dict[str, Any]:
    """The `against` part of an evaluation. Every difference is our figure less the rival's."""
    kept = ~np.isnan(rival.scores)
    test, flagged, theirs = (
        replace(test, table=test.table.filter(kept)),
        flagged[kept],
        rival.scores[kept],
    )
    their_flags = _as_many(theirs, flagged.sum()) if rival.flagged is None else rival.flagged[kept]
    labels, units, scores = test.labels, test.units, np.array([test.scores, theirs])
    names = FIGURES if rival.probabilities else _AREAS

    def part(rows: Any, truth: Any, names: Sequence[str], shares: Any = None) -> dict[str, Any]:
        n_positive = int(truth.sum())
        few = shares is None and min(n_positive, len(truth) - n_positive) < LEAST_UNITS
        items = Resampler.binary(truth, units[rows], shares, n_resamples=1 if few else 1000)
        one, other = map(items.estimates, scores[:, rows])
        return {"n_items": len(truth), "n_positive": n_positive} | {
            name: _figures(one[name].value, other[name].value, one[name] - other[name], confidence)
            for name in names
        }

    overall = part(slice(None), labels, names, test.soft_labels if test.has("soft_label") else None)
    judged, gold = test.gold
    n_missing = int(np.sum(~kept)) - rival.n_used
    slices = {
        column: [
            {"value": value, **part(rows, labels[rows], _AREAS)}
            for value, rows in slice_members(test, column)
        ]
        for column in columns
    }
    return {
        "name": rival.name,
        **_judge(overall["pr_auc"], rival.name, confidence),
        "notes": [*rival.notes, *_notes(rival, n_missing, len(kept), slices, confidence)],
        "n_used": rival.n_used,
        "n_missing": n_missing,
        "cross_entropy": None,
        **overall,
        "gold": part(judged, gold, names) if len(gold) else None,
        "slices": slices,
        "own_threshold": rival.flagged is not None,
        "decisions": {
            "ours": decision_metrics(labels, flagged),
            "theirs": decision_metrics(labels, their_flags),
        },
        "changed": _changed(test, flagged, theirs, their_flags),
    }


def compare_means(
    views: Mapping[Key, Any], test: Predictions, rivals: Mapping[Key, Rival], confidence: float
) -> dict[str, Any]:
    """The overall `against`: the mean AUCs of the questions that the rival has in full.

    `views` are the views' evaluations, which hold their own comparisons.
    """
    name = next(iter(rivals.values())).name
    found = {key: view["against"] for key, view in views.items() if view["against"]}
    partial = {question for question, view in views if (question, view) not in found}
    tasks = {own: task.state() for own, task in test.tasks.items() if own not in partial}
    notes = list(dict.fromkeys(note for rival in rivals.values() for note in rival.notes))
    lists = {
        f"{words} {name} on": [key for key, own in found.items() if own["status"] == status]
        for status, words in (("better", "Better than"), ("worse", "Worse than"))
    }
    lists[f"{name} has no scores for"] = [key for key in views if key not in found]
    sides = [f"{w} {listed([dotted(*k) for k in keys], 20)}." for w, keys in lists.items() if keys]
    if len(found) > 1 and any(own["status"] in ("better", "worse") for own in found.values()):
        sides.append(f"Each decision is compared alone, so one of {len(found)} may differ by luck.")
    if not tasks:
        headline = f"Compared with {name} on {len(found)} of the {len(views)} yes/no decisions."
        return {"name": name, "status": "unclear", "headline": headline, "notes": sides + notes}
    shared = replace(test, metadata=test.metadata | {"questions": tasks})
    theirs = np.column_stack([rivals[key].scores for key in shared.views])
    asked = np.column_stack([shared.answered(question) for question, _ in shared.views])
    kept = (np.isnan(theirs) & asked).sum(axis=1) == 0
    shared = replace(shared, table=shared.table.filter(kept))
    one, other = map(shared.resampler().estimates, (shared.view_scores, theirs[kept]))
    figures = {
        area: _figures(one[area].value, other[area].value, one[area] - other[area], confidence)
        for area in _AREAS
    }
    rival = rivals[next(iter(shared.views))]
    n_missing = int(np.sum(~kept)) - rival.n_used
    return {
        "name": name,
        **_judge(figures["pr_auc"], name, confidence, "mean PR AUC"),
        "notes": [*sides, *notes, *_notes(rival, n_missing, len(kept), {}, confidence)],
        "n_items": len(shared),
        **figures,
    }


def _figures(ours: float, theirs: float, gap: Gap, confidence: float) -> dict[str, Any]:
    values = {"ours": ours, "theirs": theirs, "difference": gap.value}
    defined = {name: None if np.isnan(value) else value for name, value in values.items()}
    return defined | {"interval": gap.interval(confidence), "p": gap.p}


def _as_many(scores: Scores, count: int) -> Mask:
    """Flag the highest scores: as near to `count` of them as ties allow."""
    values, flagged, _ = sweep(np.zeros(len(scores), dtype=np.int64), scores)
    return scores >= np.r_[np.inf, values][np.abs(np.r_[0, flagged] - count).argmin()]


def _changed(test: Predictions, ours: Mask, theirs: Scores, their_flags: Mask) -> list[Any]:
    """The items that one scorer flags and the other does not, the widest gap in rank first."""
    ranks = pl.DataFrame({"a": test.scores, "b": theirs}).select(pl.all().rank())
    gaps = (ranks["a"] - ranks["b"]).abs().to_numpy()
    right = ours == (test.labels == 1)
    columns = {"flagged": ours, "right": right, "their_score": theirs, "their_flag": their_flags}
    return examples(test, ours != their_flags, gaps, **columns)


def _judge(
    figure: dict[str, Any], name: str, confidence: float, title: str = "PR AUC"
) -> dict[str, str]:
    if figure["interval"] is None:
        headline = f"Cannot be told apart from {name}: too few items of one class to compare them."
        return {"status": "unclear", "headline": headline}
    low, high = figure["interval"]
    status = "better" if low > 0 else "worse" if high < 0 else "unclear"
    words = "Not clearly different from" if status == "unclear" else f"{status.capitalize()} than"
    return {
        "status": status,
        "headline": f"{words} {name}: {title} is {figure['ours']:.3f} against "
        f"{figure['theirs']:.3f}, a difference of {figure['difference']:+z.3f} "
        f"({low:+z.3f} to {high:+z.3f}, with {share(confidence)} confidence).",
    }


def _notes(
    rival: Rival, n_missing: int, n_items: int, slices: dict[str, Any], confidence: float
) -> Iterator[str]:
    left_out = f"of the {n_items:,} test items were left out of the comparison, because"
    if rival.n_used:
        yield f"{rival.n_used:,} {left_out} {rival.name} was trained or validated on them."
    if n_missing:
        yield f"{n_missing:,} {left_out} {rival.name} has no score for them."
    rows = [(c, row) for c, own in slices.items() for row in own if row["pr_auc"]["p"] is not None]
    for column, row in rows:  # Bonferroni: among many slices, some differ by luck
        figure = row["pr_auc"]
        if figure["difference"] < 0 and figure["p"] * len(rows) <= 1 - confidence:
            yield (
                f"Where {column!r} is {row['value'] or '(none)'!r}, {rival.name} is clearly "
                f"better: its PR AUC is {figure['theirs']:.3f} against {figure['ours']:.3f}."
            )
