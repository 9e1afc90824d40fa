"""The main figures of some predictions: by the raters' votes, by experts' labels, and as curves."""

from typing import Any

import numpy as np

from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.stats.bootstrap import FIGURES
from marginal_abuse.stats.bounds import at_prevalence, bounded_metrics
from marginal_abuse.stats.metrics import (
    Labels,
    Mask,
    Scores,
    aucs,
    can_be_judged,
    cross_entropy,
    decision_metrics,
    distribution_metrics,
    js_distance,
    mean,
    mean_aucs,
    sweep,
)
from marginal_abuse.stats.thresholds import Target
from marginal_abuse.tasks import Binary

_CURVE_POINTS = 200


def compute_metrics(predictions: Predictions) -> dict[str, Any]:
    """Return the figures against the majority vote. A score of 0.5 or more counts as positive.

    `cross_entropy` (natural log) is against the shares of the votes. Classes and grades get the
    figures of their whole distribution, and each decision's under `views`. Named questions are
    listed under `questions`, beside the means over those that have enough items to be `judged`.
    """
    if "" in predictions.tasks:
        return _of_question(predictions)
    sides = predictions.labelled_scores()
    each = {
        name: _of_question(predictions.question(name))
        | {"judged": any(can_be_judged(labels) for labels, _ in decisions)}
        for name, decisions in zip(predictions.tasks, sides, strict=True)
    }
    counted = [figures for figures in each.values() if figures["judged"]] or each.values()
    return {
        "n_items": len(predictions),
        **mean_aucs(sides),
        "cross_entropy": mean(figures["cross_entropy"] for figures in counted),
        "questions": each,
    }


def metrics_with_intervals(predictions: Predictions, confidence: float) -> dict[str, Any]:
    """Return `compute_metrics`, with `<figure>_interval` for both AUCs and cross-entropy."""
    estimates = predictions.resampler(n_resamples=2000).estimates(
        predictions.decision_scores, predictions.class_probabilities
    )
    intervals = {f"{name}_interval": estimates[name].interval(confidence) for name in FIGURES}
    return compute_metrics(predictions) | intervals


def gold_distribution(test: Predictions) -> dict[str, Any] | None:
    """Return what `gold_metrics` does, for the distribution over classes or grades."""
    task, (judged, gold) = test.tasks[""], test.gold
    if not len(gold):
        return None
    votes, probabilities = test.positions[judged], test.probabilities[judged]
    return {
        "n_items": len(gold),
        "experts": distribution_metrics(task, gold, np.eye(len(task.classes))[gold], probabilities),
        "vote": distribution_metrics(task, votes, test.shares[judged], probabilities),
        "raters": {"accuracy": float(np.mean(votes == gold))},
    }


def gold_metrics(test: Predictions, flagged: Mask | None, target: Target) -> dict[str, Any] | None:
    """Return a decision's figures on the items that have an expert's label, or None if none has.

    `experts` and `vote` judge the model by each kind of label. `raters` judges the vote itself.
    """
    judged, gold = test.gold
    if not len(gold):
        return None
    by_vote = test.select(judged)

    def figures(items: Predictions) -> dict[str, Any]:
        decisions = None
        if flagged is not None:
            decisions = bounded_metrics(
                items.labels, flagged[judged], target.confidence, target.prevalence, items.units
            )
        return metrics_with_intervals(items, target.confidence) | {"decisions": decisions}

    return {
        "n_items": len(gold),
        "n_positive": int(np.sum(gold)),
        "n_left_out": (test.metadata.get("n_gold") or {"": len(gold)})[""] - len(gold),
        "experts": figures(by_vote.with_columns(label=gold, soft_label=gold)),
        "vote": figures(by_vote),
        "raters": decision_metrics(gold, by_vote.labels == 1),
    }


def curves(labels: Labels, scores: Scores, prevalence: float | None) -> dict[str, Any] | None:
    """Return points of the PR and ROC curves, evenly spread along both axes, if there are any."""
    if labels.all() or not labels.any():
        return None
    _, flagged, hits = sweep(labels, scores)
    recall, false_rate = hits / hits[-1], (flagged - hits) / (flagged[-1] - hits[-1])
    keep = np.unique(np.searchsorted(recall + false_rate, np.linspace(0, 2, 2 * _CURVE_POINTS)))
    precision = (hits / flagged)[keep]
    return {
        "recall": recall[keep].tolist(),
        "false_positive_rate": false_rate[keep].tolist(),
        "precision": precision.tolist(),
        "precision_at_prevalence": (
            at_prevalence(precision, labels.mean(), prevalence).tolist() if prevalence else None
        ),
    }


def _of_question(predictions: Predictions) -> dict[str, Any]:
    task = predictions.tasks[""]
    if isinstance(task, Binary):
        return _of_decision(predictions)
    if not len(predictions):
        return {"n_items": 0, **dict.fromkeys(FIGURES)}
    decisions = {name: predictions.decision(name) for name in predictions.decisions}
    return {
        "n_items": len(predictions),
        **distribution_metrics(
            task, predictions.positions, predictions.shares, predictions.probabilities
        ),
        **mean_aucs(predictions.labelled_scores()),
        "views": {
            name: _of_decision(side) | {"js_distance": js_distance(side.shares, side.probabilities)}
            for name, side in decisions.items()
        },
    }


def _of_decision(predictions: Predictions) -> dict[str, Any]:
    labels, scores = predictions.labels, predictions.scores
    at_half = decision_metrics(labels, scores >= 0.5)
    return {
        "n_items": len(labels),
        "n_positive": int(labels.sum()),
        **aucs(labels, scores),
        **{name: at_half[name] for name in ("f1", "precision", "recall", "accuracy")},
        "cross_entropy": cross_entropy(predictions.soft_labels, scores),
    }
