"""The headline figures of some predictions, as metrics.json holds them, and their intervals."""

from typing import Any

from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.stats.bootstrap import FIGURES
from marginal_abuse.stats.metrics import LEAST_POSITIVES, Labels, Scores, sweep  # noqa  # SHIM
from marginal_abuse.stats.metrics import (
    aucs,
    can_be_judged,
    cross_entropy,
    decision_metrics,
    distribution_metrics,
    js_distance,
    mean,
    mean_aucs,
)
from marginal_abuse.tasks import Binary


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


def _of_question(predictions: Predictions) -> dict[str, Any]:
    task = predictions.tasks[""]
    if isinstance(task, Binary):
        return _of_decision(predictions)
    if not len(predictions):
        return {"n_items": 0, **dict.fromkeys(FIGURES)}
    decisions = {decision.name: predictions.view(decision) for decision in task.decisions}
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


def judged_means(parts: Any) -> dict[str, Any]:  # SHIM: use stats.metrics.mean_aucs
    counted = [part for part in parts if part["judged"]] or parts
    return {name: mean(part[name] for part in counted) for name in ("roc_auc", "pr_auc")}


def view_aucs(task: Any, labels: Any, probabilities: Any) -> Any:  # SHIM: use mean_aucs
    sides = [(view.labels(labels), view.scores(probabilities)) for view in task.decisions]
    return mean_aucs([sides]) | {"judged": any(can_be_judged(y) for y, _ in sides)}
