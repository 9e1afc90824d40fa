"""Figures that compare scores with labels, in float64. One that the data leaves undefined is None.

A decision is a yes/no side of a question, so its labels are 0 or 1.
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import rel_entr

Labels = NDArray[np.int64]
Scores = NDArray[np.float64]
Mask = NDArray[np.bool_]
Figures = dict[str, Any]  # figures by name, or a part of a JSON file that holds rows of them

AUCS = ("pr_auc", "roc_auc")
LEAST_POSITIVES = 5
EPSILON = np.finfo(float).eps  # probabilities are clipped here, as scikit-learn clips them


class Ranking:
    """One scorer's order of the items, sorted once, to be scored under many item weights.

    Args:
        labels: 0 or 1 for each item.
        scores: Each item's score.
        rows: Each item's column in the weights, if those cover other items too.
    """

    def __init__(self, labels: Labels, scores: Scores, rows: Labels | None = None) -> None:
        keys = -np.asarray(scores, dtype=float)
        order = keys.argsort(kind="stable")
        positive = labels[order] == 1
        keys = keys[order]
        columns = order if rows is None else rows[order]
        self._positives = columns[positive]
        self._negatives = columns[~positive]
        of_positives = keys[positive]
        of_negatives = keys[~positive]
        # For each positive item, how many items score above it, or at least as high.
        self._positives_at_least = of_positives.searchsorted(of_positives, "right")
        self._negatives_at_least = of_negatives.searchsorted(of_positives, "right")
        self._negatives_above = of_negatives.searchsorted(of_positives)

    def aucs(self, weights: Scores) -> dict[str, Scores]:
        """Return `roc_auc` and `pr_auc` for each row of `weights[resamples, items]`.

        Both are NaN in a resample that lacks one of the classes.
        """
        positives = weights.take(self._positives, axis=1)
        hits = _running_total(positives)
        misses = _running_total(weights.take(self._negatives, axis=1))
        n_positive = hits[:, -1]
        n_negative = misses[:, -1]
        n_positive = np.where((n_positive > 0) & (n_negative > 0), n_positive, np.nan)
        true = hits.take(self._positives_at_least, axis=1)
        false = misses.take(self._negatives_at_least, axis=1)
        precision = true / np.maximum(true + false, np.finfo(float).tiny)
        false += misses.take(self._negatives_above, axis=1)  # a tie counts once, a loss twice
        return {
            "roc_auc": 1 - np.einsum("ij,ij->i", positives, false) / (2 * n_positive * n_negative),
            "pr_auc": np.einsum("ij,ij->i", positives, precision) / n_positive,
        }

    def among(self, items: Mask) -> Figures:
        """Return `roc_auc` and `pr_auc` of the marked items. Both are None if they lack a class."""
        areas = self.aucs(items[None].astype(float))
        return {name: None if np.isnan(area) else float(area) for name, [area] in areas.items()}


def _running_total(weights: Scores) -> Scores:
    """Return each row's cumulative sums, starting with 0."""
    totals = np.zeros((len(weights), weights.shape[1] + 1))
    np.cumsum(weights, axis=1, out=totals[:, 1:])
    return totals


def aucs(labels: Labels, scores: Scores) -> Figures:
    """Return `roc_auc` and `pr_auc` (average precision). Both need items of both classes."""
    return Ranking(labels, scores).among(np.full(len(labels), True))


def ranking_metrics(labels: Labels, scores: Scores) -> Figures:
    """Return `n_items`, `n_positive` and both `aucs`."""
    return {"n_items": len(labels), "n_positive": int(labels.sum()), **aucs(labels, scores)}


def can_be_judged(labels: Labels, least: int = LEAST_POSITIVES) -> bool:
    """Return whether a decision has enough items on each side for its figures to mean anything."""
    return least <= int(labels.sum()) <= len(labels) - least


def counted_decisions(questions: Sequence[Sequence[Labels]]) -> list[list[int]]:
    """Return, for each question, the positions of the decisions that count in a mean.

    They are those that can be judged or, if no question has one, those with both classes.
    `questions` holds each decision's labels.
    """
    least = LEAST_POSITIVES if any(map(can_be_judged, chain(*questions))) else 1
    return [[k for k, y in enumerate(labels) if can_be_judged(y, least)] for labels in questions]


def mean_aucs(questions: Sequence[Sequence[tuple[Labels, Scores]]]) -> Figures:
    """Return `pr_auc` and `roc_auc`, as means over `counted_decisions` and then over questions.

    `questions` holds, for each question, each decision's labels and scores.
    """
    counted = counted_decisions([[labels for labels, _ in pairs] for pairs in questions])
    areas = [[aucs(*pairs[k]) for k in ks] for pairs, ks in zip(questions, counted, strict=True)]
    return {
        name: mean(mean(decision[name] for decision in question) for question in areas)
        for name in AUCS
    }


def decision_metrics(labels: Labels, flagged: Mask) -> Figures:
    """Return how well the `flagged` items match the positive `labels`.

    The counts are `n_flagged`, `true_positives` and `false_positives`. The rates are `precision`,
    `recall`, `false_positive_rate`, `f1` and `accuracy`.
    """
    n_items = len(labels)
    n_positive = int(labels.sum())
    n_flagged = int(flagged.sum())
    true = int(labels[flagged].sum())
    false = n_flagged - true
    return {
        "n_flagged": n_flagged,
        "true_positives": true,
        "false_positives": false,
        "precision": ratio(true, n_flagged),
        "recall": ratio(true, n_positive),
        "false_positive_rate": ratio(false, n_items - n_positive),
        "f1": ratio(2 * true, n_flagged + n_positive),
        "accuracy": ratio(n_items - n_positive - false + true, n_items),
    }


def sweep(labels: Labels, scores: Scores) -> tuple[Scores, Labels, Labels]:
    """Return three arrays, with an entry for each distinct score from the highest down.

    They hold the score, the number of items that score at least that, and the positives among them.
    """
    values, which, counts = np.unique(-scores, return_inverse=True, return_counts=True)
    positives = np.bincount(which[labels == 1], minlength=len(values))
    return -values, np.cumsum(counts), np.cumsum(positives)


def cross_entropy(targets: Scores | Labels, scores: Scores) -> float | None:
    """Return the mean cross-entropy, in nats, of probabilities of yes against shares of yes."""
    losses = class_losses(np.c_[1 - targets, targets], np.c_[1 - scores, scores])
    return ratio(losses.sum(), len(scores))


def reliability(labels: Labels, scores: Scores) -> Figures:
    """Return how well the scores serve as probabilities: `log_loss`, `ece`, `brier` and `bins`.

    `ece` is the expected calibration error over ten bins of equal width. `bins` lists those that
    hold an item, lowest first, each with `n_items`, `mean_score` and `positive_rate`.
    """
    which = (10 * scores).astype(int).clip(max=9)
    counts, totals, positives = (np.bincount(which, w).tolist() for w in (None, scores, labels))
    return {
        "log_loss": cross_entropy(labels, scores),
        "ece": ratio(abs(np.subtract(totals, positives)).sum(), len(scores)),
        "brier": ratio(np.sum((scores - labels) ** 2), len(scores)),
        "bins": [
            {"n_items": n, "mean_score": total / n, "positive_rate": hits / n}
            for n, total, hits in zip(counts, totals, positives, strict=True)
            if n
        ],
    }


def class_losses(shares: Scores, probabilities: Scores) -> Scores:
    """Return each item's cross-entropy in nats. Both arguments are [items, classes]."""
    return -(shares * np.log(np.maximum(probabilities, EPSILON))).sum(axis=1)


def js_distance(shares: Scores, probabilities: Scores) -> float:
    """Return the items' mean Jensen-Shannon distance in base 2, which runs from 0 to 1."""
    # SciPy's `jensenshannon` gives NaN where rounding takes a divergence below 0.
    middle = (shares + probabilities) / 2
    divergence = (rel_entr(shares, middle) + rel_entr(probabilities, middle)).sum(axis=1) / 2
    return float(np.sqrt(np.maximum(divergence, 0) / np.log(2)).mean())


def ratio(part: float, whole: float) -> float | None:
    """Return `part / whole`, or None if there is nothing to divide by."""
    return float(part / whole) if whole else None


def mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are defined, or None if none is."""
    defined = [value for value in values if value is not None]
    return ratio(sum(defined), len(defined))
