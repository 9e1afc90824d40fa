"""The main figures of some predictions: by the raters' votes, by experts' labels, and as curves."""

from collections.abc import Collection

import numpy as np

from marginal_abuse.data.suggested_rows import CAME_LATER
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.stats.bootstrap import FIGURES
from marginal_abuse.stats.bounds import at_prevalence, bounded_metrics
from marginal_abuse.stats.metrics import (
    AUCS,
    Figures,
    Labels,
    Scores,
    aucs,
    can_be_judged,
    class_losses,
    cross_entropy,
    decision_metrics,
    js_distance,
    mean,
    ranking_metrics,
    sweep,
)
from marginal_abuse.stats.thresholds import Target

_CURVE_POINTS = 200


def compute_metrics(predictions: Predictions) -> Figures:
    """Return the figures against the majority vote. A score of 0.5 or more counts as positive.

    There are always `n_items`, `pr_auc`, `roc_auc` and `cross_entropy` (natural log), which is
    against the shares of the votes. A yes/no question adds the other keys of `_of_decision`, and
    classes or grades those of `_of_classes`. Named questions are listed under `questions`, beside
    the means over those that have enough items to be `judged`.
    """
    if "" in predictions.decisions:
        return _of_decision(predictions)
    if "" in predictions.tasks:
        return _of_classes(predictions)
    by_question = {}
    for name, task in predictions.tasks.items():
        question = predictions.question(name)
        judged = any(can_be_judged(side.labels(question.positions)) for side in task.decisions)
        by_question[name] = compute_metrics(question) | {"judged": judged}
    counted = [figures for figures in by_question.values() if figures["judged"]]
    return {
        "n_items": len(predictions),
        **_means(counted or by_question.values(), FIGURES),
        "questions": by_question,
    }


def metrics_with_intervals(predictions: Predictions, confidence: float) -> Figures:
    """Return `compute_metrics`, with `<figure>_interval` for both AUCs and cross-entropy."""
    estimates = predictions.resampler(n_resamples=2000).estimates(
        predictions.decision_scores, predictions.probabilities
    )
    intervals = {f"{name}_interval": estimates[name].interval(confidence) for name in FIGURES}
    return compute_metrics(predictions) | intervals


def gold_distribution(test: Predictions) -> Figures | None:
    """Return the figures of classes or grades on the items with an expert's label, or None.

    `n_items` counts those items. `experts` and `vote` judge the model by each kind of label, with
    the keys of `_of_distribution`. `raters` has the `accuracy` of the vote against the experts.
    """
    experts = test.by_experts()
    vote = test.select(test.has_gold)
    if not experts:
        return None
    return {
        "n_items": len(experts),
        "experts": _of_distribution(experts),
        "vote": _of_distribution(vote),
        "raters": {"accuracy": float(np.mean(vote.positions == experts.positions))},
    }


def threshold_metrics(
    items: Predictions, threshold: float | None, target: Target
) -> Figures | None:
    """Return the `bounded_metrics` of calibrated predictions at a threshold, if there is one."""
    if threshold is None:
        return None
    return bounded_metrics(
        items.labels, items.flags(threshold), target.confidence, target.prevalence, items.units
    )


def gold_metrics(
    test: Predictions,
    calibrated: Predictions,
    threshold: float | None,
    target: Target,
    n_labelled: int,
) -> Figures | None:
    """Return a decision's figures on the items that have an expert's label, or None if none has.

    `experts` and `vote` judge the model by each kind of label: each has `metrics_with_intervals` of
    `test`, and as `decisions` the `threshold_metrics` of the same items `calibrated`. `raters` has
    the `decision_metrics` of the vote against the experts. `n_items` and `n_positive` count these
    items, and `n_left_out` the experts' items in other splits.

    `n_labelled` counts the experts' items in all splits, or is 0 if that is not known.
    """
    experts = test.by_experts()
    vote = test.select(test.has_gold)
    if not experts:
        return None

    def figures(items: Predictions) -> Figures:
        scaled = items.with_columns(score=calibrated.scores[test.has_gold])
        decisions = threshold_metrics(scaled, threshold, target)
        return metrics_with_intervals(items, target.confidence) | {"decisions": decisions}

    return {
        "n_items": len(experts),
        "n_positive": int(experts.labels.sum()),
        "n_left_out": max(n_labelled - len(experts), 0),
        "experts": figures(experts),
        "vote": figures(vote),
        "raters": decision_metrics(experts.labels, vote.labels == 1),
    }


def new_item_metrics(test: Predictions, threshold: float | None, target: Target) -> Figures | None:
    """Return a decision's figures on the test items that came later, if only some of them did.

    Many old items can hide a failure on a new kind of text. The figures are the `ranking_metrics`,
    `decisions` (the `threshold_metrics`) and `earlier_pr_auc`, which is that of the other items.
    """
    if CAME_LATER not in test.table:
        return None
    is_new = test.table[CAME_LATER].fill_null(True).to_numpy()  # null: added since it was marked
    if is_new.all() or not is_new.any():
        return None
    new = test.select(is_new)
    return ranking_metrics(new.labels, new.scores) | {
        "decisions": threshold_metrics(new, threshold, target),
        "earlier_pr_auc": aucs(test.labels[~is_new], test.scores[~is_new])["pr_auc"],
    }


def curves(labels: Labels, scores: Scores, prevalence: float | None) -> Figures | None:
    """Return points of the PR and ROC curves, or None if the labels are all of one class.

    `recall`, `false_positive_rate`, `precision` and `precision_at_prevalence` are parallel lists,
    from the highest threshold down and evenly spread along both axes. The last is None without a
    `prevalence`, the share of positives in deployment.
    """
    if labels.all() or not labels.any():
        return None
    _, flagged, hits = sweep(labels, scores)
    recall = hits / hits[-1]
    false_rate = (flagged - hits) / (flagged[-1] - hits[-1])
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


def _of_classes(predictions: Predictions) -> Figures:
    """Return the figures of one question with classes or grades.

    They are `n_items`, those of `_of_distribution`, the decisions' mean `pr_auc` and `roc_auc`, and
    `views`: by each decision's name, its `_of_decision` and `js_distance`.
    """
    if not predictions:
        return {"n_items": 0, **dict.fromkeys(FIGURES)}
    views = {}
    counted = []
    for name in predictions.decisions:
        side = predictions.decision(name)
        views[name] = _of_decision(side) | {
            "js_distance": js_distance(side.shares, side.probabilities)
        }
        if can_be_judged(side.labels):
            counted.append(views[name])
    return {
        "n_items": len(predictions),
        **_of_distribution(predictions),
        **_means(counted or views.values(), AUCS),
        "views": views,
    }


def _means(parts: Collection[Figures], names: Collection[str]) -> Figures:
    """Return each named figure's mean over the questions or decisions in which it is defined."""
    return {name: mean(part[name] for part in parts) for name in names}


def _of_distribution(predictions: Predictions) -> Figures:
    """Return how close the probabilities of classes or grades are to the raters' votes.

    `cross_entropy` and `js_distance` are against the votes' shares, and `accuracy` and `macro_f1`
    against their majority. Grades also get `wasserstein`, a distance in grades.
    """
    from sklearn.metrics import f1_score  # slow to import, and a yes/no question never needs it

    task = predictions.tasks[""]
    probabilities = predictions.probabilities
    shares = predictions.shares
    labels = predictions.positions
    predicted = task.decide(probabilities)
    figures = {
        "cross_entropy": class_losses(shares, probabilities).mean(),
        "js_distance": js_distance(shares, probabilities),
        "accuracy": np.mean(predicted == labels),
        "macro_f1": f1_score(labels, predicted, average="macro"),
    }
    if task.ordered:
        figures["wasserstein"] = abs((shares - probabilities).cumsum(axis=1)).sum(axis=1).mean()
    return {name: float(value) for name, value in figures.items()}


def _of_decision(predictions: Predictions) -> Figures:
    """Return the figures of one yes/no question.

    They are `n_items`, `n_positive`, `roc_auc`, `pr_auc` and `cross_entropy`, and `f1`,
    `precision`, `recall` and `accuracy` at a threshold of 0.5.
    """
    labels = predictions.labels
    scores = predictions.scores
    at_half = decision_metrics(labels, scores >= 0.5)
    return {
        **ranking_metrics(labels, scores),
        **{name: at_half[name] for name in ("f1", "precision", "recall", "accuracy")},
        "cross_entropy": cross_entropy(predictions.soft_labels, scores),
    }
