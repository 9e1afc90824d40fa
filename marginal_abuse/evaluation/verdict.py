"""Say in a few sentences whether the model is fit to ship."""

from collections.abc import Iterator
from typing import Any

from marginal_abuse.errors import listed
from marginal_abuse.evaluation.metrics import LEAST_POSITIVES
from marginal_abuse.evaluation.target import Target, share
from marginal_abuse.stats.metrics import Labels
from marginal_abuse.stats.thresholds import LEAST_RECALL, Choice

_NEAR_CHANCE = 0.6  # of ROC AUC
_WORST_FIRST = ("unfit", "unproven", "no_target", "fit")
_TOO_FEW = "too few to judge"
_OUTCOMES = {
    "fit": "Fit to ship",
    "not fit": "Not fit to ship",
    "unproven": "Not shown fit to ship",
    "too few positives": "Too few positives to support the target",
    _TOO_FEW: f"Too few to judge, with under {LEAST_POSITIVES} positive or negative test items",
}


def verdict(evaluation: dict[str, Any], target: Target) -> dict[str, Any]:
    """`status` (fit, unfit, unproven or no_target), a `headline`, its `grounds`, and `cautions`."""
    status, headline = _judge(evaluation, target)
    grounds = [*_grounds(evaluation["threshold"], target), *_experts(evaluation["gold"])]
    if (worth := evaluation["survey_equivalence"])["curve"]:
        grounds.append(worth["sentence"])
    cautions = [*_faults(evaluation, target), *_prevalence(evaluation, target)]
    return _verdict(status, headline, grounds, cautions, evaluation["frozen"])


def overall_verdict(views: dict[str, dict[str, Any]], target: Target) -> dict[str, Any]:
    """One verdict on several views, which are given by name. Its status is the worst of theirs."""
    statuses = [view["verdict"]["status"] for view in views.values()]
    status = min(statuses, key=_WORST_FIRST.index)
    headline = "No target was given, so there is no verdict on shipping."
    if target.precision or target.recall:
        n_fit = statuses.count("fit")
        start = "Fit to ship" if n_fit else "Not shown fit to ship"
        start = "Not fit to ship" if set(statuses) == {"unfit"} else start
        count = "all" if status == "fit" else f"only {n_fit}" if n_fit else "any"
        headline = f"{start} for {target} on {count} of the {len(views)} yes/no decisions."
    elif status != "no_target":
        count = str(len(views) - statuses.count("no_target"))
        headline = (
            f"Not clearly better than chance on {count} of the {len(views)} yes/no decisions."
        )
    grounds = [
        f"{words}: {listed(names, 20)}."
        for word, words in _OUTCOMES.items()
        if (names := [name for name, view in views.items() if outcome(view) == word])
    ]
    cautions = [
        f"Every decision is measured at {share(target.prevalence)} prevalence, though their "
        "real shares of positives may differ."
        if target.prevalence
        else "Each precision is for the test split's share of positives. If positives are rarer "
        "in your live content, it will be lower.",
        *(
            f"{name}: {line}"
            for name, view in views.items()
            if view["judged"]
            for line in _faults(view, target)
        ),
    ]
    return _verdict(status, headline, grounds, cautions, next(iter(views.values()))["frozen"])


def outcome(view: dict[str, Any]) -> str:
    """A view's verdict in a word or three, for a table."""
    status = view["verdict"]["status"]
    if status in ("fit", "unfit"):
        return "fit" if status == "fit" else "not fit"
    if not view["judged"]:
        return _TOO_FEW
    return (
        "too few positives" if view["threshold"]["positives_needed"] else status.replace("_", " ")
    )


def public_groups(view: dict[str, Any]) -> dict[str, Any]:
    """A view's fairness tables, but for those by a rater's background, which no bundle may hold."""
    private = view.get("private_groups", ())
    return {column: rows for column, rows in view["groups"].items() if column not in private}


def _verdict(
    status: str, headline: str, grounds: list[str], cautions: list[str], frozen: bool
) -> dict[str, Any]:
    if frozen:
        headline = f"Preview, with a frozen encoder. {headline}"
        cautions = [
            "Only the last layer of this model was trained. The figures hold for it, but training "
            "without --model.frozen often gives a better model.",
            *cautions,
        ]
    return {"status": status, "headline": headline, "grounds": grounds, "cautions": cautions}


def _judge(evaluation: dict[str, Any], target: Target) -> tuple[str, str]:
    """Only evidence makes a model unfit. A lack of evidence leaves it unproven."""
    threshold, auc = evaluation["threshold"], evaluation["test"]["roc_auc_interval"]
    name = "precision" if target.precision else "recall" if target.recall else None
    unfit, unproven = f"Not fit to ship for {target}:", f"Not shown fit to ship for {target}:"
    if auc and auc[1] < _NEAR_CHANCE:
        return "unfit", "Not fit to ship: on test, it is at best barely better than chance."
    if threshold["ruled_out"]:
        return "unfit", (
            f"{unfit} it clearly falls short at every threshold that catches "
            f"{share(LEAST_RECALL)} of the positives or more."
        )
    if name and threshold["positives_needed"]:
        return "unproven", f"Not shown fit to ship: too few positives to support {target}."
    test = threshold["test"]
    if test and name == "precision" and target.prevalence:
        test = test["at_prevalence"]
    measured = test[name] if test and name else None
    if name and measured is not None and test[f"{name}_upper"] < getattr(target, name):
        return "unfit", f"{unfit} it reaches only {measured:.1%} on test."
    if auc and auc[0] <= 0.5:
        return "unproven", "Not shown fit to ship: on test, it is not clearly better than chance."
    if not name:
        return "no_target", "No target was given, so there is no verdict on shipping."
    if threshold["value"] is None:
        return "unproven", f"{unproven} no threshold is shown to reach it, but it is not ruled out."
    if not auc or measured is None:
        return "unproven", f"Not shown fit to ship: the test split cannot measure {target}."
    if measured < getattr(target, name):
        return "unproven", (
            f"{unproven} validation supports it, but test gives {measured:.1%}, "
            "a shortfall that chance could explain."
        )
    if not threshold["value"]:  # for recall, more positives would let the threshold rise
        status, words = ("unfit", unfit) if name == "precision" else ("unproven", unproven)
        return status, f"{words} the threshold flags every item."
    return "fit", f"Fit to ship for {target}."


def _grounds(threshold: dict[str, Any], target: Target) -> Iterator[str]:
    if threshold["value"] is None:
        yield f"No threshold is set. {threshold['reason']}"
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


def _experts(gold: dict[str, Any] | None) -> Iterator[str]:
    if gold is None:
        return
    line = f"{gold['n_items']:,} test items have experts' labels, and the raters' vote agrees with "
    line += f"{gold['raters']['accuracy']:.1%} of them."
    experts, vote = gold["experts"]["pr_auc"], gold["vote"]["pr_auc"]
    if experts is not None and vote is not None:
        line += (
            f" There, PR AUC is {experts:.3f} against the experts and {vote:.3f} against the vote."
        )
    yield line
    if gold["n_left_out"]:
        yield (
            f"{gold['n_left_out']:,} other gold items were left out, because they are not in the "
            "test split. An item that trained the model or set its threshold cannot judge it."
        )


def _prevalence(evaluation: dict[str, Any], target: Target) -> Iterator[str]:
    test = evaluation["test"]
    if evaluation["threshold"]["test"] and test["n_items"] and target.prevalence is None:
        yield (
            f"This precision is for items that are {test['n_positive'] / test['n_items']:.1%} "
            "positive, as in the test split. If positives are rarer in your live content, it will "
            "be lower. To see by how much, give their share as --prevalence."
        )


def _faults(evaluation: dict[str, Any], target: Target) -> Iterator[str]:
    auc = evaluation["test"]["roc_auc_interval"]
    if auc and auc[1] < 0.5:
        yield "Negative items score above positive ones. Is the scale, or `positive`, reversed?"
    if evaluation["threshold"]["test"] is None:
        return
    if gold := evaluation["gold"]:
        yield from _short_of_experts(gold["experts"]["decisions"], target)
    tables = {f"By {column!r}": rows for column, rows in public_groups(evaluation).items()}
    if hatecheck := evaluation["hatecheck"]:
        tables["On HateCheck"] = hatecheck["groups"]
    for where, rows in tables.items():
        if groups := [row["group"] for row in rows if row["overflagged"]]:
            yield (
                f"{where}, harmless items are flagged more often for {listed(groups)} "
                "than for the rest."
            )
    if hatecheck:
        rows = hatecheck["functionalities"]
        if failed := sum(row["accuracy"] < 0.5 for row in rows):
            yield f"Most cases are wrong in {failed} of HateCheck's {len(rows)} functionalities."


def _short_of_experts(decisions: dict[str, Any], target: Target) -> Iterator[str]:
    by_figure = {"recall": decisions}
    by_figure["precision"] = decisions["at_prevalence"] if target.prevalence else decisions
    for name, found in by_figure.items():
        wanted = getattr(target, name)
        if wanted and found and found[name] is not None and found[f"{name}_upper"] < wanted:
            yield (
                f"Judged by the experts, {name} is only {found[name]:.1%}, clearly below the "
                "target. The threshold and the verdict rest on the raters' vote."
            )


def threshold_reason(choice: Choice, labels: Labels, target: Target) -> str:
    """Return how a threshold was chosen on these validation labels, or why none was."""
    shown = f"{target} with {share(target.confidence)} confidence"
    if choice.obstacle is None:
        if not (target.precision or target.recall):
            return f"No target was given, so this threshold has {target} on validation."
        which = "lowest" if target.precision else "highest"
        return f"This is the {which} threshold at which the validation split shows {shown}."
    if choice.obstacle == "too few":
        lines = [
            f"Too few positives: the validation split has {labels.sum():,} among "
            f"{len(labels):,} items."
        ]
        if (worth := round(choice.n_positive_units)) < labels.sum():
            lines.append(f"They come in groups, and so count as {worth:,} separate ones.")
        perfect = (
            "all are flagged with no mistake" if target.precision else "none of them is missed"
        )
        lines.append(
            f"Showing {shown} takes at least {choice.positives_needed:,} if {perfect}, and about "
            f"{float(f'{choice.positives_likely:.2g}'):,.0f} if the model makes half the mistakes "
            "that the target allows."
        )
    else:
        reasons = {
            "no items": "No validation item has a vote on this.",
            "no negatives": "The validation split has no negative item to tell positives from.",
            "no positives": "The validation split has no positive item.",
            "mistakes": "Too many of the highest scores on validation belong to negative items to "
            f"show {shown}.",
        }
        lines = [reasons[choice.obstacle]]
    if choice.rate not in (None, target.precision):
        lines.append(
            f"Validation is {labels.mean():.1%} positive, "
            f"so there the target means {choice.rate:.2%} precision."
        )
    if choice.supported:
        lines.append(f"These data support a target of {choice.supported}%.")
    return " ".join(lines)
