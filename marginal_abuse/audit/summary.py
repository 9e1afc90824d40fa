"""The counts that describe a set of labels and its groups of raters."""

from typing import Any

import numpy as np
import polars as pl

from marginal_abuse.aggregation.base import median_range
from marginal_abuse.audit.agreement import Floats, Ints, krippendorff_alpha, uses_one_class
from marginal_abuse.data.annotations import SPLITS, Annotations
from marginal_abuse.evaluation.metrics import LEAST_POSITIVES
from marginal_abuse.evaluation.rater_groups import Comparison, Rows
from marginal_abuse.tasks import Task

_MOST_CLASSES = 10  # on which backgrounds are compared


def describe_data(annotations: Annotations) -> dict[str, Any]:
    """Counts, class shares, ties and agreement, overall and for each split."""
    counts, report = annotations.class_counts(), annotations.report
    n_votes, most = counts.sum(axis=1), counts.max(axis=1)
    labelled = np.bincount(annotations.majority(), minlength=annotations.n_classes)
    sizes, n_sized = np.unique(n_votes, return_counts=True)
    repeats = report.repeats
    tied = (counts == most[:, None]).sum(axis=1) > 1
    if annotations.ordered:
        tied = np.not_equal(*median_range(counts))
    return {
        "kind": Task.of(annotations).kind,
        "context": list(annotations.context),
        "judged": bool(annotations.n_items - labelled.max() >= LEAST_POSITIVES),
        **_counts(annotations),
        "simulated": report.simulated,
        "dropped": {reason: int(count) for reason, count in report.dropped.items() if count},
        "columns": {role: list(taken) for role, taken in report.columns.items()},
        "mapping": dict(report.mapping),
        "classes": [
            {"name": name, "n_votes": int(votes), "n_items": int(items)}
            for name, votes, items in zip(
                annotations.classes, counts.sum(axis=0), labelled, strict=True
            )
        ],
        "n_single_vote": int((n_votes == 1).sum()),
        "n_unanimous": int(((most == n_votes) & (n_votes > 1)).sum()),
        "n_tied": int(tied.sum()),
        **_commonest(counts[n_votes > 1]),
        "votes_per_item": _spread(n_votes),
        "votes_per_rater": _spread(annotations.votes_per_rater()),
        "items_by_votes": [
            {"n_votes": int(size), "n_items": int(n)}
            for size, n in zip(sizes, n_sized, strict=True)
        ],
        "n_repeated": 0 if repeats is None else int(repeats["repeated"].sum()),
        "n_repeated_alike": 0 if repeats is None else int(repeats["consistent"].sum()),
        "splits": _splits(annotations),
    }


def describe_groups(annotations: Annotations, groups: Ints) -> list[dict[str, Any]]:
    """Each group's raters, their agreement among themselves, and their share of positive votes."""
    described = []
    for group in range(1, groups.max() + 1):
        votes = annotations.select_raters(groups == group)
        described.append(
            {
                "group": group,
                "raters": list(votes.raters),
                "n_votes": votes.n_votes,
                "positive_rate": float(votes.label_index.mean()) if votes.is_binary else None,
                "mean_grade": float(votes.label_index.mean()) if votes.ordered else None,
                "krippendorff_alpha": krippendorff_alpha(votes),
            }
        )
    return described


def compare_groups(annotations: Annotations, backgrounds: pl.DataFrame) -> dict[str, Rows]:
    """How the raters of each background vote, beside the others on the same items."""
    if backgrounds.width < 2:
        return {}
    labels = annotations.label_index
    compared: dict[str | None, Floats] = {None: labels.astype(np.float64)}
    if not (annotations.is_binary or annotations.ordered):
        commonest = np.argsort(-np.bincount(labels), kind="stable")[:_MOST_CLASSES]
        compared = {annotations.classes[k]: (labels == k).astype(np.float64) for k in commonest}
    return Comparison(annotations, compared, {}).by(backgrounds)


def _counts(annotations: Annotations) -> dict[str, Any]:
    binary = annotations.is_binary
    return {
        "n_items": annotations.n_items,
        "n_raters": annotations.n_raters,
        "n_votes": annotations.n_votes,
        "n_one_class_raters": int(uses_one_class(annotations).sum()),
        "krippendorff_alpha": krippendorff_alpha(annotations),
        "prevalence": float(annotations.majority().mean()) if binary else None,
    }


def _commonest(counts: Ints) -> dict[str, Any]:
    """On items with several votes: the commonest answer's share, and the items with another."""
    usual = counts[:, counts.sum(axis=0).argmax()]
    return {
        "commonest_share": float(usual.sum() / counts.sum()) if len(counts) else None,
        "n_with_other_answer": int((usual < counts.sum(axis=1)).sum()),
    }


def _spread(counts: Ints) -> dict[str, float]:
    return {"min": int(counts.min()), "median": float(np.median(counts)), "max": int(counts.max())}


def _splits(annotations: Annotations) -> list[dict[str, Any]]:
    present = set(annotations.items.get_column("split", default=pl.Series([])).unique())
    splits = {split: annotations.select_split(split) for split in SPLITS if split in present}
    trained = set(splits["train"].raters) if "train" in splits else None
    return [
        {
            "split": split,
            **_counts(votes),
            "n_unseen_raters": None if trained is None else len(set(votes.raters) - trained),
        }
        for split, votes in splits.items()
    ]
