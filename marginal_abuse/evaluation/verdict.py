"""Say in a few sentences whether the model is fit to ship."""

from collections.abc import Iterator
from typing import Any

from marginal_abuse.errors import listed
from marginal_abuse.evaluation.bounds import lower_bound
from marginal_abuse.evaluation.thresholds import Target, share


def verdict(evaluation: dict[str, Any], target: Target) -> dict[str, Any]:
    """`status` (fit, unfit, unproven or no_target), a `headline`, its `grounds`, and `cautions`."""
    status, headline = _judge(evaluation, target)
    return {
        "status": status,
        "headline": headline,
        "grounds": list(_grounds(evaluation["threshold"], target)),
        "cautions": list(_cautions(evaluation, target)),
    }


def _judge(evaluation: dict[str, Any], target: Target) -> tuple[str, str]:
    threshold, auc = evaluation["threshold"], evaluation["test"]["roc_auc_interval"]
    name = "precision" if target.precision else "recall" if target.recall else None
    if name and threshold["positives_needed"]:
        return "unproven", f"Not shown fit to ship: too few positives to support {target}."
    if auc and auc[0] <= 0.5:
        status, words = ("unfit", "Not fit") if auc[1] < 0.6 else ("unproven", "Not shown fit")
        return status, f"{words} to ship: on test, it is not clearly better than chance."
    if not name:
        return "no_target", "No target was given, so there is no verdict on shipping."
    if threshold["value"] is None:
        return "unfit", f"Not fit to ship for {target}: no threshold is shown to reach it."
    test, wanted = threshold["test"], getattr(target, name)
    if name == "precision" and target.prevalence:
        test = test["at_prevalence"]
    if not auc or not test or test[name] is None:
        return "unproven", f"Not shown fit to ship: the test split cannot measure {target}."
    if test[f"{name}_upper"] < wanted:
        return "unfit", f"Not fit to ship for {target}: it reaches only {test[name]:.1%} on test."
    if test[name] < wanted:
        return "unproven", (
            f"Not shown fit to ship for {target}: validation supports it, but test gives "
            f"{test[name]:.1%}, a shortfall that chance could explain."
        )
    if not threshold["value"]:
        return "unfit", f"Not fit to ship for {target}: the threshold flags every item."
    return "fit", f"Fit to ship for {target}."


def _grounds(threshold: dict[str, Any], target: Target) -> Iterator[str]:
    if threshold["value"] is None:
        yield f"No threshold. {threshold['reason']}"
        return
    yield f"Flag calibrated scores of {threshold['value']:.4g} or more. {threshold['reason']}"
    test = threshold["test"]
    measured = [
        f"{name} is {test[name]:.1%} (at least {test[f'{name}_lower']:.1%})"
        for name in ("precision", "recall")
        if test[name] is not None
    ]
    if measured:
        yield f"On test, {' and '.join(measured)}, with {share(target.confidence)} confidence."
    if not test["n_flagged"]:
        yield "No test item reaches the threshold."
    if target.prevalence and (deployed := test["at_prevalence"]):
        yield (
            f"At {share(target.prevalence)} prevalence, precision is {deployed['precision']:.1%} "
            f"(at least {deployed['precision_lower']:.1%}), and "
            f"{deployed['flagged_share']:.2%} of items are flagged."
        )


def _cautions(evaluation: dict[str, Any], target: Target) -> Iterator[str]:
    test, hatecheck = evaluation["threshold"]["test"], evaluation["hatecheck"]
    if test is None:
        return
    if target.prevalence is None:
        rate = evaluation["test"]["n_positive"] / evaluation["test"]["n_items"]
        yield (
            f"This precision is for items that are {rate:.1%} positive, as in the test split. "
            "If abuse is rarer in deployment it will be lower: give --prevalence."
        )
    tables = [(f"By {column!r}", rows, test) for column, rows in evaluation["groups"].items()]
    if hatecheck:
        tables.append(("On HateCheck", hatecheck["groups"], hatecheck["decisions"]))
    for where, rows, overall in tables:
        if groups := _overflagged(rows, overall["false_positive_rate"], target.confidence):
            yield f"{where}, harmless items are flagged more often for {listed(groups)}."
    if hatecheck:
        rows = hatecheck["functionalities"]
        if failed := sum(row["accuracy"] < 0.5 for row in rows):
            yield f"Most cases are wrong in {failed} of HateCheck's {len(rows)} functionalities."


def _overflagged(rows: list[dict[str, Any]], overall: float | None, confidence: float) -> list[str]:
    """Groups whose false-positive rate is clearly above the overall one, given their number."""
    each = 1 - (1 - confidence) / len(rows)
    return [
        row["group"]
        for row in rows
        if row["group"] is not None
        and overall is not None
        and lower_bound(row["false_positives"], row["n_items"] - row["n_positive"], each) > overall
    ]
