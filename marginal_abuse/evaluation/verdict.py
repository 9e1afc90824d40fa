"""The rules that decide whether a model is fit to ship. report.yaml words each cause."""

from marginal_abuse.evaluation.summary import DecisionResult, Status
from marginal_abuse.stats.bounds import at_prevalence
from marginal_abuse.stats.metrics import LEAST_POSITIVES, Figures
from marginal_abuse.stats.thresholds import LEAST_RECALL, Target

_NEAR_CHANCE = 0.6  # of ROC AUC


def judge(decision: DecisionResult, target: Target) -> tuple[Status, str, Figures | None]:
    """Return (a decision's status, its cause, the figures at the threshold that it rests on).

    The first rule that applies decides. The cause is a key of `headlines` in report.yaml. Only
    evidence makes a model unfit. A lack of evidence leaves it unproven.
    """
    if target.actions:  # and none of them covers this decision
        return "no_target", "no action", None
    status, cause = _on_all_items(decision, target)
    if status in ("fit", "unproven") and target.least:
        if (new := decision.new_items) and (figures := new["decisions"]):
            if achieved(figures, target.figure, target.prevalence)[1] < target.least:
                return "unfit", "short on new items", figures
            if status == "fit" and _catches_too_few(figures, new["n_positive"]):
                return "unproven", "catches too few new items", figures
        # Experts are often given the hard items, so a shortfall there is no proof of one elsewhere.
        if status == "fit" and (gold := decision.gold):
            checked = gold["with_validation" if "with_validation" in gold else "experts"]
            figures = checked["decisions"]
            measured, _ = achieved(figures, target.figure, target.prevalence)
            is_short = measured is not None and measured < target.least
            if is_short or _catches_too_few(figures, checked["n_positive"]):
                return "unproven", "experts disagree", figures
    return status, cause, decision.threshold.test


def _on_all_items(decision: DecisionResult, target: Target) -> tuple[Status, str]:
    """Return the status and its cause, by the figures of the whole test split."""
    threshold = decision.threshold
    auc = decision.ranking_interval
    figures = threshold.test or {}
    measured, most = achieved(figures, target.figure, target.prevalence)
    recall, most_recall = achieved(figures, "recall")
    if auc and auc[1] < _NEAR_CHANCE:
        return "unfit", "near chance"
    if threshold.ruled_out:
        return "unfit", "ruled out"
    if target.least and threshold.positives_needed:
        return "unproven", "too few positives"
    if most < target.least:
        return "unfit", "clearly short"
    if target.least and most_recall < LEAST_RECALL:
        return "unfit", "catches too few"
    if auc and auc[0] <= 0.5:
        return "unproven", "maybe chance"
    if not target.least:
        return "no_target", "no target"
    if threshold.value is None:
        return "unproven", "no threshold"
    if not auc or measured is None or recall is None:
        return "unproven", "unmeasured"
    if measured < target.least:
        return "unproven", "maybe short"
    if recall < LEAST_RECALL:
        return "unproven", "may catch too few"
    chance = target.prevalence or decision.test["n_positive"] / decision.test["n_items"]
    if target.precision and target.precision <= chance and figures["false_positive_rate"] > 0.5:
        return "unfit", "flags most"
    if not threshold.value:  # more positives would let the threshold rise
        return "unproven", "flags all"
    return "fit", "met"


def _catches_too_few(figures: Figures, n_positive: int) -> bool:
    """Return whether under `LEAST_RECALL` is caught, of positives that are enough to tell."""
    return n_positive >= LEAST_POSITIVES and figures["recall"] < LEAST_RECALL


def achieved(
    figures: Figures | None, name: str, prevalence: float | None = None
) -> tuple[float | None, float]:
    """Return the measured `precision` or `recall`, as `name` says, and its upper bound.

    `figures` is from `bounded_metrics`. Precision is at the target's `prevalence`, if it has one,
    whichever one `figures` shows. A figure that was not measured gives (None, 1.0).
    """
    if not figures or figures[name] is None:
        return None, 1.0
    if name == "precision" and prevalence:
        if not (moved := figures["at_prevalence"]):  # items of one class cannot tell
            return None, 1.0
        shown = moved.get("prevalence", prevalence)
        return (
            at_prevalence(moved["precision"], shown, prevalence),
            at_prevalence(moved["precision_upper"], shown, prevalence),
        )
    return figures[name], figures[f"{name}_upper"]
