"""Every figure of one yes/no view. Only the validation split decides anything."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from marginal_abuse.evaluation.against import Rival, compare
from marginal_abuse.evaluation.bounds import at_prevalence, bounded_metrics
from marginal_abuse.evaluation.calibration import Calibrator, reliability
from marginal_abuse.evaluation.examples import worst_mistakes
from marginal_abuse.evaluation.experts import gold_metrics
from marginal_abuse.evaluation.fairness import fairness_rows
from marginal_abuse.evaluation.intervals import metrics_with_intervals
from marginal_abuse.evaluation.metrics import (
    Labels,
    Scores,
    can_be_judged,
    compute_metrics,
    cross_entropy,
    decision_metrics,
    sweep,
)
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.evaluation.raters import rater_accuracy, uncertainty
from marginal_abuse.evaluation.slices import default_slices, hatecheck_metrics, slice_metrics
from marginal_abuse.evaluation.target import Target
from marginal_abuse.evaluation.thresholds import choose_threshold, rules_out
from marginal_abuse.evaluation.verdict import threshold_reason, verdict
from marginal_abuse.evaluation.worth import survey_equivalence

_CURVE_POINTS = 200


def evaluate_view(
    validation: Predictions,
    test: Predictions,
    target: Target,
    slices: Sequence[str] | None,
    groups: Sequence[str],
    hatecheck: Predictions | None,
    against: Rival | None,
) -> dict[str, Any]:
    """`evaluate` for yes/no predictions. A split is empty if no rater answered there."""
    calibrator = Calibrator.fit(validation.labels, validation.scores)
    calibrated, confidence = _calibrated(test, calibrator), target.confidence
    threshold = _threshold(_calibrated(validation, calibrator), calibrated, target)
    value, labels = threshold["value"], test.labels
    flagged = calibrated.scores >= (0.5 if value is None else value)
    if slices is None:
        slices = [column for column in default_slices(test) if column not in groups]
    evaluation = {
        **heading(test, target),
        "judged": can_be_judged(labels),
        "calibrator": calibrator.state(),
        "threshold": threshold,
        "slices": {name: slice_metrics(calibrated, name, value).to_dicts() for name in slices},
        "groups": {name: fairness_rows(calibrated, name, value, confidence) for name in groups},
        "private_groups": [name for name in groups if name in test.backgrounds],
        "hatecheck": (
            hatecheck_metrics(_calibrated(hatecheck, calibrator), value, confidence)
            if hatecheck
            else None
        ),
        "validation": compute_metrics(validation),
        "test": metrics_with_intervals(test, confidence) | {"n_units": len(set(test.units))},
        "gold": gold_metrics(test, None if value is None else flagged, target),
        "calibration": {
            name: {"log_loss": cross_entropy(labels, scores), **reliability(labels, scores)}
            for name, scores in (("raw", test.scores), ("calibrated", calibrated.scores))
        },
        "raters": rater_accuracy(test),
        "survey_equivalence": survey_equivalence(validation, test, confidence),
        "uncertainty": uncertainty(test),
        "curves": _curves(labels, test.scores, target.prevalence),
        "mistakes": worst_mistakes(calibrated, flagged),
        "against": against and compare(test, flagged, against, [*slices, *groups], confidence),
    }
    return {"verdict": verdict(evaluation, target)} | evaluation


def heading(test: Predictions, target: Target) -> dict[str, Any]:
    """Which model is evaluated, and for what."""
    return {
        **{key: test.metadata.get(key) for key in ("weights", "method", "encoder", "simulated")},
        "frozen": bool(test.metadata.get("frozen")),
        "target": asdict(target),
    }


def _calibrated(predictions: Predictions, calibrator: Calibrator) -> Predictions:
    return predictions.with_columns(score=calibrator(predictions.scores))


def _threshold(validation: Predictions, test: Predictions, target: Target) -> dict[str, Any]:
    """The threshold with its figures, or else whether the target is out of reach."""
    chosen = choose_threshold(validation.labels, validation.scores, target, validation.units)
    reason = threshold_reason(chosen, validation.labels, target)
    found = {
        "value": chosen.value,
        "reason": reason,
        "positives_needed": chosen.positives_needed,
    } | {"ruled_out": False, "validation": None, "test": None}
    if chosen.value is None:  # nothing is chosen, so the test items may add their evidence
        labels, scores = (
            np.r_[validation.labels, test.labels],
            np.r_[validation.scores, test.scores],
        )
        units = np.r_[validation.units, test.units + len(validation)]
        return found | {"ruled_out": rules_out(labels, scores, target, units)}
    # No bounds on validation: these labels chose the threshold, so plain ones would not hold.
    return found | {
        "validation": decision_metrics(validation.labels, validation.scores >= chosen.value),
        "test": bounded_metrics(
            test.labels,
            test.scores >= chosen.value,
            target.confidence,
            target.prevalence,
            test.units,
        ),
    }


def _curves(labels: Labels, scores: Scores, prevalence: float | None) -> dict[str, Any] | None:
    """Points of the PR and ROC curves from the top score down, evenly spread along both axes."""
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
