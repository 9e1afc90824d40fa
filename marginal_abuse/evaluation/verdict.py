"""The rules that decide whether a model is fit to ship. report.yaml words each cause."""

from marginal_abuse.evaluation.summary import DecisionResult, Status
from marginal_abuse.stats.metrics import Figures
from marginal_abuse.stats.thresholds import Target

_NEAR_CHANCE = 0.6  # of ROC AUC


def judge(decision: DecisionResult, target: Target) -> tuple[Status, str]:
    """Return a decision's status and its cause, by the first rule that applies.

    The cause is a key of `headlines` in report.yaml. Only evidence makes a model unfit. A lack of
    evidence leaves it unproven.
    """
    threshold = decision.threshold
    auc = decision.test["roc_auc_interval"]
    measured, most = achieved(threshold.test, target)
    if auc and auc[1] < _NEAR_CHANCE:
        return "unfit", "near chance"
    if threshold.ruled_out:
        return "unfit", "ruled out"
    if target.least and threshold.positives_needed:
        return "unproven", "too few positives"
    if most < target.least:
        return "unfit", "clearly short"
    if auc and auc[0] <= 0.5:
        return "unproven", "maybe chance"
    if not target.least:
        return "no_target", "no target"
    if threshold.value is None:
        return "unproven", "no threshold"
    if not auc or measured is None:
        return "unproven", "unmeasured"
    if measured < target.least:
        return "unproven", "maybe short"
    if not threshold.value:  # for recall, more positives would let the threshold rise
        return ("unfit", "flags all") if target.precision else ("unproven", "must flag all")
    return "fit", "met"


def achieved(figures: Figures | None, target: Target) -> tuple[float | None, float]:
    """Return the measured precision or recall, whichever the target is for, and its upper bound.

    `figures` is from `bounded_metrics`. Precision is at the target's prevalence, if it has one. A
    figure that was not measured gives (None, 1.0).
    """
    if figures and target.precision and target.prevalence:
        figures = figures["at_prevalence"]
    if not figures or figures[target.figure] is None:
        return None, 1.0
    return figures[target.figure], figures[f"{target.figure}_upper"]
