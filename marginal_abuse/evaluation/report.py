"""An evaluation in words and tables, which the terminal, the page and the model card all show.

The first half writes the sentences that a result stores: its verdicts, and what it says of
thresholds, other scorers and raters. The second half lays a finished result out as `Table`s.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, get_args

from marginal_abuse.errors import listed
from marginal_abuse.evaluation.against import Rival, clearly_worse_slices
from marginal_abuse.evaluation.summary import (
    DecisionResult,
    EvaluationResult,
    Figures,
    FileThreshold,
    QuestionResult,
    Status,
    Verdict,
)
from marginal_abuse.evaluation.survey_equivalence import LEAST_ITEMS
from marginal_abuse.evaluation.verdict import achieved, judge
from marginal_abuse.reports import Cell, Finding, Table, integer, number, percent, signed
from marginal_abuse.stats.metrics import LEAST_POSITIVES, Labels
from marginal_abuse.stats.rater_groups import LEAST_RATERS, Rows
from marginal_abuse.stats.thresholds import LEAST_RECALL, Choice, Target, share

# Verdicts

_OPENINGS = {"fit": "Fit to ship", "unfit": "Not fit to ship", "unproven": "Not shown fit to ship"}
_NO_TARGET = "No target was given, so there is no verdict on shipping."
_HEADLINES = {
    "near chance": "{opening}: on test, it is at best barely better than chance.",
    "ruled out": "{opening} for {target}: it clearly falls short at every threshold that catches "
    f"{share(LEAST_RECALL)} of the positives or more.",
    "too few positives": "{opening}: too few positives to support {target}.",
    "clearly short": "{opening} for {target}: it reaches only {measured:.1%} on test.",
    "maybe chance": "{opening}: on test, it is not clearly better than chance.",
    "no target": _NO_TARGET,
    "no threshold": "{opening} for {target}: no threshold is shown to reach it, but it is not "
    "ruled out.",
    "unmeasured": "{opening}: the test split cannot measure {target}.",
    "maybe short": "{opening} for {target}: validation supports it, but test gives {measured:.1%}, "
    "a shortfall that chance could explain.",
    "flags all": "{opening} for {target}: the threshold flags every item.",
    "met": "{opening} for {target}.",
}
_OUTCOMES = {
    "fit": "Fit to ship",
    "not fit": "Not fit to ship",
    "unproven": "Not shown fit to ship",
    "too few positives": "Too few positives to support the target",
    "too few to judge": f"Too few to judge, with under {LEAST_POSITIVES} positive or negative "
    "test items",
}


def verdict(decision: DecisionResult, target: Target, frozen: bool, scale_name: str) -> Verdict:
    """Return the verdict on one decision. `scale_name` names its file of scores, if it has one."""
    status, cause = judge(decision, target)
    measured, _ = achieved(decision.threshold.test, target)
    headline = _HEADLINES[cause].format(
        opening=_OPENINGS.get(status), target=target, measured=measured
    )
    grounds = [
        threshold_line(decision),
        *_at_the_threshold(decision, target, scale_name),
        *_by_the_experts(decision.gold),
    ]
    if (worth := decision.survey_equivalence) and worth["curve"]:
        grounds.append(worth["sentence"])
    cautions, test = list(_faults(decision, target)), decision.test
    if decision.threshold.test and test["n_items"] and target.prevalence is None:
        cautions.append(
            f"This precision is for items that are {test['n_positive'] / test['n_items']:.1%} "
            "positive, as in the test split. If positives are rarer in your live content, it will "
            "be lower. To see by how much, give their share as --prevalence."
        )
    return _verdict(status, headline, grounds, cautions, frozen)


def overall_verdict(
    decisions: Mapping[str, DecisionResult], target: Target, frozen: bool
) -> Verdict:
    """Return one verdict on several decisions, given by name. Its status is the worst of theirs."""
    statuses = [decision.verdict.status for decision in decisions.values()]
    status, n_fit = min(statuses, key=get_args(Status).index), statuses.count("fit")
    of_them = f"of the {len(decisions)} yes/no decisions."
    if status == "no_target":
        headline = _NO_TARGET
    elif not target.least:
        n_doubtful = len(statuses) - statuses.count("no_target")
        headline = f"Not clearly better than chance on {n_doubtful} {of_them}"
    elif n_fit:
        count = "all" if status == "fit" else f"only {n_fit}"
        headline = f"Fit to ship for {target} on {count} {of_them}"
    else:
        opening = _OPENINGS["unproven" if "unproven" in statuses else "unfit"]
        headline = f"{opening} for {target} on any {of_them}"
    grounds = [
        f"{words}: {listed(names, 20)}."
        for word, words in _OUTCOMES.items()
        if (names := [name for name, decision in decisions.items() if outcome(decision) == word])
    ]
    cautions = [
        f"Every decision is measured at {share(target.prevalence)} prevalence, though their "
        "real shares of positives may differ."
        if target.prevalence
        else "Each precision is for the test split's share of positives. If positives are rarer "
        "in your live content, it will be lower."
    ]
    for name, decision in decisions.items():
        if decision.judged:
            cautions += [f"{name}: {line}" for line in _faults(decision, target)]
    return _verdict(status, headline, grounds, cautions, frozen)


def outcome(decision: DecisionResult) -> str:
    """Return a decision's verdict in a word or three, for a table."""
    status = decision.verdict.status
    if status in ("fit", "unfit"):
        return "fit" if status == "fit" else "not fit"
    if not decision.judged:
        return "too few to judge"
    return "too few positives" if decision.threshold.positives_needed else status.replace("_", " ")


def not_as_shipped(n_texts: int) -> str:
    """Return the caution for scores that are not those that a bundle would give."""
    return (
        f"{n_texts:,} validation and test texts were not scored as a bundle scores them, which is "
        "whole and in float32. It may flag more texts than these figures say."
    )


def summary_lines(result: EvaluationResult) -> list[str]:
    """Return the verdict, its grounds and the test figures, as a notebook shows them."""
    test, mean = result.test, "mean " if is_plural(result) else ""
    lines = [
        result.verdict.headline,
        *result.verdict.grounds,
        f"{test['n_items']:,} test items: {mean}PR AUC {number(test['pr_auc'])}, "
        f"ROC AUC {number(test['roc_auc'])}.",
    ]
    if result.against:
        lines.append(result.against["headline"])
    return lines


def is_plural(result: EvaluationResult) -> bool:
    """Return whether the decisions have names, so that a report starts with a table of them."""
    return "" not in result.thresholds


def _verdict(
    status: Status, headline: str, grounds: list[str], cautions: list[str], frozen: bool
) -> Verdict:
    if frozen:
        headline = f"Preview, with a frozen encoder. {headline}"
        cautions = [
            "Only the last layer of this model was trained. The figures hold for it, but training "
            "without --model.frozen often gives a better model.",
            *cautions,
        ]
    return Verdict(status, headline, grounds, cautions)


def _by_the_experts(gold: Figures | None) -> Iterator[str]:
    if gold is None:
        return
    line = (
        f"{gold['n_items']:,} test items have experts' labels, and the raters' vote agrees with "
        f"{gold['raters']['accuracy']:.1%} of them."
    )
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


def _faults(decision: DecisionResult, target: Target) -> Iterator[str]:
    """Yield a caution for each thing that is wrong, whether or not the target is met."""
    auc = decision.test["roc_auc_interval"]
    if auc and auc[1] < 0.5:
        yield "Negative items score above positive ones. Is the scale, or `positive`, reversed?"
    if decision.threshold.value is None:
        return
    measured, most = achieved(decision.gold and decision.gold["experts"]["decisions"], target)
    if most < target.least:
        yield (
            f"Judged by the experts, {target.figure} is only {measured:.1%}, clearly below the "
            "target. The threshold and the verdict rest on the raters' vote."
        )
    tables = {f"By {column!r}": rows for column, rows in decision.public_groups.items()}
    if decision.hatecheck:
        tables["On HateCheck"] = decision.hatecheck["groups"]
    for where, rows in tables.items():
        if groups := [row["group"] for row in rows if row["overflagged"]]:
            yield (
                f"{where}, harmless items are flagged more often for {listed(groups)} "
                "than for the rest."
            )
    if decision.hatecheck:
        rows = decision.hatecheck["functionalities"]
        if failed := sum(row["accuracy"] < 0.5 for row in rows):
            yield f"Most cases are wrong in {failed} of HateCheck's {len(rows)} functionalities."


# Thresholds

_OBSTACLES = {
    "no items": "No validation item has a vote on this.",
    "no negatives": "The validation split has no negative item to tell positives from.",
    "no positives": "The validation split has no positive item.",
    "mistakes": "Too many of the highest scores on validation belong to negative items to show {}.",
}


def threshold_reason(choice: Choice, labels: Labels, target: Target) -> str:
    """Return how a threshold was chosen on these validation labels, or why none was."""
    shown = f"{target} with {share(target.confidence)} confidence"
    if choice.obstacle is None:
        if not target.least:
            return f"No target was given, so this threshold has {target} on validation."
        which = "lowest" if target.precision else "highest"
        return f"This is the {which} threshold at which the validation split shows {shown}."
    if choice.obstacle in _OBSTACLES:
        reason = _OBSTACLES[choice.obstacle].format(shown)
    else:
        reason = (
            f"Too few positives: the validation split has {labels.sum():,} among "
            f"{len(labels):,} items."
        )
        if (worth := round(choice.n_positive_units)) < labels.sum():
            reason += f" They come in groups, and so count as {worth:,} separate ones."
        perfect = (
            "all are flagged with no mistake" if target.precision else "none of them is missed"
        )
        reason += (
            f" Showing {shown} takes at least {choice.positives_needed:,} if {perfect}, and about "
            f"{float(f'{choice.positives_likely:.2g}'):,.0f} if the model makes half the mistakes "
            "that the target allows."
        )
    if choice.rate not in (None, target.precision):
        reason += (
            f" Validation is {labels.mean():.1%} positive, "
            f"so there the target means {choice.rate:.2%} precision."
        )
    if choice.supported:
        reason += f" These data support a target of {choice.supported}%."
    return reason


def threshold_line(decision: DecisionResult) -> str:
    """Return the sentences that give a decision's threshold and its reason."""
    threshold = decision.threshold
    if threshold.value is None:
        return f"No threshold is set. {threshold.reason}"
    return f"Flag calibrated scores of {threshold.value:.4g} or more. {threshold.reason}"


def _at_the_threshold(decision: DecisionResult, target: Target, scale_name: str) -> Iterator[str]:
    threshold = decision.threshold
    if not (test := threshold.test):
        return
    if isinstance(threshold, FileThreshold):
        yield f"On the scale of {scale_name}, that means scores of {threshold.original!r} or more."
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


# Another scorer

_COMPARED = {
    "better": "Better than",
    "worse": "Worse than",
    "unclear": "Not clearly different from",
}


def comparison(figures: Figures, rival: Rival, n_items: int, target: Target) -> dict[str, Any]:
    """Return the `headline` and `notes` of one decision's comparison, out of `n_items` items."""
    notes = [*rival.notes, *_left_out(figures, rival, n_items)]
    for column, row in clearly_worse_slices(figures["slices"], target.confidence):
        notes.append(
            f"Where {column!r} is {row['value'] or '(none)'!r}, {rival.name} is clearly better: "
            f"its PR AUC is {row['pr_auc']['theirs']:.3f} against {row['pr_auc']['ours']:.3f}."
        )
    return {"headline": _compared(figures, "PR AUC", target), "notes": notes}


def mean_comparison(
    figures: Figures,
    rivals: Mapping[str, Rival],
    decisions: Sequence[DecisionResult],
    n_items: int,
    target: Target,
) -> dict[str, Any]:
    """Return the `headline` and `notes` of the comparison of several decisions' mean AUCs."""
    name = figures["name"]
    statuses = {d.name: d.against["status"] if d.against else None for d in decisions}
    compared = [decision for decision, status in statuses.items() if status]
    openings = {
        "better": f"Better than {name} on",
        "worse": f"Worse than {name} on",
        None: f"{name} has no scores for",
    }
    notes = [
        f"{opening} {listed(names, 20)}."
        for wanted, opening in openings.items()
        if (names := [decision for decision, status in statuses.items() if status == wanted])
    ]
    if len(compared) > 1 and {"better", "worse"} & set(statuses.values()):
        notes.append(
            f"Each decision is compared alone, so one of {len(compared)} may differ by luck."
        )
    notes += dict.fromkeys(note for rival in rivals.values() for note in rival.notes)
    if "pr_auc" not in figures:
        count = f"{len(compared)} of the {len(decisions)}"
        return {"headline": f"Compared with {name} on {count} yes/no decisions.", "notes": notes}
    notes += _left_out(figures, rivals[compared[0]], n_items)
    return {"headline": _compared(figures, "mean PR AUC", target), "notes": notes}


def disagreement(against: Figures) -> Iterator[str]:
    """Yield a sentence on the items that only one scorer flags, if the comparison lists them."""
    if "changed" in against:
        count, right = len(against["changed"]), sum(row["right"] for row in against["changed"])
        yield f"The two disagree on {count:,} items, and this model is right on {right:,}."


def _compared(figures: Figures, title: str, target: Target) -> str:
    name, area = figures["name"], figures["pr_auc"]
    if area["interval"] is None:
        return f"Cannot be told apart from {name}: too few items of one class to compare them."
    return (
        f"{_COMPARED[figures['status']]} {name}: {title} is {area['ours']:.3f} against "
        f"{area['theirs']:.3f}, a difference of {signed(area['difference'])} "
        f"({_ends(area['interval'], signed)}, with {share(target.confidence)} confidence)."
    )


def _left_out(figures: Figures, rival: Rival, n_items: int) -> Iterator[str]:
    because = f"of the {n_items:,} test items were left out of the comparison, because {rival.name}"
    if rival.n_used:
        yield f"{rival.n_used:,} {because} was trained or validated on them."
    if (n_missing := n_items - figures["n_items"] - rival.n_used) > 0:
        yield f"{n_missing:,} {because} has no score for them."


# Raters

_GAPS = {
    "binary": "The group {group} votes positive {size} points {way} often than the others",
    "classes": "The group {group} answers {answer} {size} points {way} often than the others",
    "grades": "The group {group} grades {size} steps {way} than the others",
    "agreement": "The model agrees with the group {group} {size} points {way} often than with the "
    "others",
}
_MOST_NAMED = 4


def worth_in_raters(worth: Figures, confidence: float) -> dict[str, str | None]:
    """Return a survey equivalence in words: as `text`, `interval_text` and `sentence`."""
    if not worth["curve"]:
        sentence = (
            f"The model's worth in raters cannot be measured. That takes {LEAST_ITEMS} test items "
            f"with two or more votes, {LEAST_POSITIVES} of them with a yes and as many with a no."
        )
        return {"text": None, "interval_text": None, "sentence": sentence}
    text, low, high = (
        f"more than {worth['most']}" if worth[key] is None else f"{worth[key]:.1f}"
        for key in ("value", "low", "high")
    )
    ends, sure = f"{low} to {high}", f" ({share(confidence)} interval: {low} to {high})"
    if worth["low"] is None:  # the whole interval lies beyond what these votes can measure
        ends, sure = low, f", with {share(confidence)} confidence"
    sentence = (
        f"The model is worth {text} rater{'' if text.endswith(' 1') else 's'}{sure}. It takes that "
        "many raters' votes to predict another rater's vote as well as the model does from the "
        "text."
    )
    return {"text": text, "interval_text": ends, "sentence": sentence}


def group_finding(column: str, rows: Rows, kind: str, confidence: float = 0.95) -> Finding:
    """Return how the groups of raters of one background differ.

    `kind` says what their gaps are in: a question's kind, or `agreement` with a model.
    """
    name, of_model = listed([column]), kind == "agreement"
    compared = {group: row for group, row in rows.items() if row["gap"] is not None}
    clear = [group for group, row in compared.items() if row["differs"]]
    if not compared:
        headline = f"Raters cannot be compared by {name}"
        apart = len(rows) > 1 and not any(row["n_shared_items"] for row in rows.values())
        lines = [
            "No item has votes from two of the groups. Have them label some of the same items."
            if apart
            else "That takes two groups who voted on some of the same items, each with at least "
            f"{LEAST_RATERS} raters. Smaller groups are pooled, so that nobody can be singled out."
        ]
    elif not clear:
        words = "the model takes no clear side" if of_model else "raters do not clearly differ"
        headline = f"By {name}, {words}"
        near = [group for group, row in compared.items() if row["gap_low"] * row["gap_high"] > 0]
        lines = [
            "On the same items, no group's gap to the others is larger than chance could make it.",
            f"The interval leaves out 0 for {listed(near)}, but that can happen by luck when "
            "several groups are compared. More raters would settle it."
            if near
            else "A group with few raters may still differ: its interval shows by how much.",
        ]
    else:
        words = (
            "the model follows some raters more closely" if of_model else "raters vote differently"
        )
        headline = f"By {name}, {words}"
        clear.sort(key=lambda group: -abs(rows[group]["gap"]))
        lines = [_gap(group, rows[group], kind, confidence) for group in clear[:_MOST_NAMED]]
        if rest := clear[_MOST_NAMED:]:
            lines.append(f"The gap is also clear for {listed(rest)}.")
    return Finding("note", headline, " ".join(lines), "rater_groups")


def _gap(group: str, row: Figures, kind: str, confidence: float) -> str:
    scale, spec = (1, ".2f") if kind == "grades" else (100, ".1f")
    size, *ends = (abs(row[key]) * scale for key in ("gap", "gap_low", "gap_high"))
    down, up = ("lower", "higher") if kind == "grades" else ("less", "more")
    words = _GAPS[kind].format(
        group=listed([group]),
        answer=listed([row["gap_class"]]),
        size=format(size, spec),
        way=up if row["gap"] > 0 else down,
    )
    interval = f"{share(confidence)} interval: {min(ends):{spec}} to {max(ends):{spec}}"
    return f"{words} on the same items ({interval})."


# Tables

TITLES = {
    "n_items": "Items",
    "n_positive": "Positive",
    "n_votes": "Votes",
    "n_flagged": "Flagged",
    "false_positives": "Wrongly flagged",
    "pr_auc": "PR AUC",
    "roc_auc": "ROC AUC",
    "cross_entropy": "Cross-entropy",
    "js_distance": "Jensen-Shannon",
    "wasserstein": "Wasserstein",
    "macro_f1": "Macro F1",
    "overall_auc": "Overall AUC",
    "subgroup_auc": "Subgroup AUC",
    "bpsn_auc": "BPSN AUC",
    "bnsp_auc": "BNSP AUC",
    "mean_score": "Mean score",
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1",
    "accuracy": "Accuracy",
    "false_positive_rate": "False-positive rate",
    "rest_false_positive_rate": "The same for all other items",
    "positive_rate": "Positive votes",
    "head_accuracy": "Predicting this rater",
    "others_accuracy": "Other raters' accuracy",
    "mean_grade": "Mean grade (lowest is 0)",
}
_OF_MODEL = {  # the figures of a group of raters that only an evaluation has
    "agreement": "Model agrees",
    "recall": "Their yeses flagged",
    "false_positive_rate": "Their noes flagged",
    "model_mean_grade": "Model's mean grade",
}
_MAIN = ("pr_auc", "roc_auc", "cross_entropy")
TONES = {"fit": "good", "unfit": "bad", "unproven": "warn", "better": "good", "worse": "bad"}
MEAN_NOTE = (
    "In the mean, every question counts equally, however many decisions it has. It leaves out "
    f"decisions with under {LEAST_POSITIVES} positive or negative items, as too few to judge. "
    "Worth is the number of raters whose votes predict another rater's as well as the model does."
)
FAIRNESS_NOTE = (
    "Compare each AUC with the overall one, since even a model that guesses treats all groups "
    "alike. A low subgroup AUC means poor ranking within the group. A low BPSN AUC means that its "
    "harmless items score like abuse elsewhere, and a low BNSP AUC that its abuse scores like "
    "harmless items elsewhere."
)
_LONGEST_NAME = 80  # a longer value is a text, which may be abusive


def figures_table(result: EvaluationResult) -> Table:
    """Return the main figures on validation and on test. Of several decisions, they are means."""
    validation, test = result.validation, result.test
    rows: list[list[object]] = []
    for key in ("n_items", "n_positive", *_MAIN):
        if key in test:
            interval = ""
            if f"{key}_interval" in test:
                ends = test[f"{key}_interval"]
                interval = _ends(ends) if ends else "too little data for one"
            rows.append([TITLES[key], validation[key], test[key], interval])
    if not is_plural(result):
        [decision] = result.decisions
        if (chosen := decision.threshold.validation) and (tested := decision.threshold.test):
            for key in ("precision", "recall", "f1", "false_positive_rate"):
                rows.append([f"{TITLES[key]} at the threshold", chosen[key], tested[key], ""])
        rows.append(["Calibration error", "", decision.calibration["calibrated"]["ece"], ""])
    header = [
        "Figure",
        "#Validation",
        "#Test",
        f"{share(result.target.confidence)} interval on test",
    ]
    title = "Means over the decisions" if is_plural(result) else "Figures"
    return Table(f"{title}, on simulated items" if result.simulated else title, header, rows)


def decisions_table(result: EvaluationResult) -> Table:
    """Return a row for each decision, on test, and a last one for their mean."""
    prevalence, records = result.target.prevalence, []
    precision = f"#Precision at {share(prevalence)}" if prevalence else "#Precision"
    for position, decision in enumerate(result.decisions, 1):
        test, status = decision.test, decision.verdict.status
        flags, worth = decision.threshold.test or {}, decision.survey_equivalence or {}
        sure = decision.judged or status in ("fit", "unfit")
        record = {
            "Decision": Cell(decision.name, link=f"#view-{position}"),
            "Verdict": Cell(outcome(decision), badge=TONES.get(status if sure else "", "plain")),
            "#Positive": Cell(integer(test["n_positive"]), f"of {test['n_items']:,}"),
            "#PR AUC": _estimate(test, "pr_auc"),
            "#PR AUC by the experts": decision.gold
            and _estimate(decision.gold["experts"], "pr_auc"),
            "#Gain over theirs": decision.against and _difference(decision.against["pr_auc"]),
            "#ROC AUC": _estimate(test, "roc_auc"),
            "#Threshold": decision.threshold.value,
            precision: _bounded(flags.get("at_prevalence") if prevalence else flags, "precision"),
            "#Recall": _bounded(flags, "recall"),
            "#False-positive rate": percent(flags.get("false_positive_rate")),
            "#Worth, in raters": worth.get("text"),
        }
        if worth.get("low") is not None:
            record["#Worth, in raters"] = Cell(worth["text"], worth["interval_text"])
        records.append(record)
    mean: dict[str, object] = dict.fromkeys(records[0], "") | {
        "Decision": "Mean",
        "#PR AUC": _estimate(result.test, "pr_auc"),
        "#ROC AUC": _estimate(result.test, "roc_auc"),
    }
    if result.against and "pr_auc" in result.against:
        mean["#Gain over theirs"] = _difference(result.against["pr_auc"])
    optional = ("#PR AUC by the experts", "#Gain over theirs")
    empty = [name[1:] for name in optional if not any(record[name] for record in records)]
    table = Table.of("Each decision, on test", [*records, mean]).without(empty)
    return replace(table, highlight=-1)


def distribution_table(question: QuestionResult) -> Table:
    """Return how close the model's probabilities of classes or grades are to the raters' shares."""
    judges = {"Validation": question.validation, "Test": question.test}
    if question.gold:
        judges["Test, by the experts"] = question.gold["experts"]
    keys = ("cross_entropy", "js_distance", "wasserstein", "accuracy", "macro_f1")
    return Table(
        titled(question.name, f"The {question.task.kind} {listed(question.task.classes, 20)}"),
        ["Figure", *(f"#{name}" for name in judges)],
        [
            [TITLES[key], *(figures.get(key) for figures in judges.values())]
            for key in keys
            if key in question.test
        ],
    )


def experts_table(gold: Figures) -> Table:
    """Return a decision's figures on the items that have experts' labels."""
    experts, vote = gold["experts"], gold["vote"]
    rows: list[list[object]] = [
        [TITLES[key], _estimate(experts, key), _estimate(vote, key), ""] for key in _MAIN
    ]
    for key in ("precision", "recall", "accuracy"):
        judges = experts["decisions"], vote["decisions"], gold["raters"]
        rows.append([TITLES[key], *(percent(figures and figures[key]) for figures in judges)])
    header = [
        "Figure",
        "#Model, by the experts",
        "#Model, by the vote",
        "#The vote, by the experts",
    ]
    title = f"On the {gold['n_items']:,} test items that have experts' labels"
    if gold["n_left_out"]:
        title += f" ({gold['n_left_out']:,} more are not in the test split)"
    return Table(title, header, rows)


def comparison_table(against: Figures) -> Table:
    """Return both scorers' figures and their differences, for a decision or for the means."""
    rows: list[list[object]] = [
        [TITLES[key] + suffix, gap["ours"], gap["theirs"], _difference(gap, key == "cross_entropy")]
        for part, suffix in ((against, ""), (against.get("gold") or {}, ", by the experts"))
        for key in _MAIN
        if (gap := part.get(key))
    ]
    if flags := against.get("decisions"):
        for key in ("precision", "recall"):
            rates = (percent(flags[scorer][key]) for scorer in ("ours", "theirs"))
            rows.append([f"{TITLES[key]} at the threshold", *rates, ""])
    header = ["Figure", "#This model", f"#{against['name']}", "#Difference"]
    return Table(f"On the same {against['n_items']:,} test items", header, rows)


def compared_slices_table(column: str, rows: list[Figures], most: int) -> Table:
    """Return both scorers' PR AUC and their differences, for each slice of one column."""
    shown, note = _largest(rows, most)
    records = [
        {
            _text_column(column): _name(column, row["value"]),
            "#Items": row["n_items"],
            "#Positive": row["n_positive"],
            "#PR AUC": row["pr_auc"]["ours"],
            "#Their PR AUC": row["pr_auc"]["theirs"],
            "#Difference": _difference(row["pr_auc"]),
            "#Difference in ROC AUC": _difference(row["roc_auc"]),
        }
        for row in shown
    ]
    return Table.of(column, records, note)


def breakdown_table(
    column: str,
    rows: list[Figures],
    keys: Sequence[str],
    most: int | None = None,
    overall: Figures | None = None,
    **titles: str,
) -> Table:
    """Return a table of groups, slices or raters.

    Args:
        column: What names the rows.
        rows: The figures of each, with its name first.
        keys: The figures to show.
        most: Of more rows than this, only the largest are shown.
        overall: The figures of all items, for a first row to hold the others against.
        **titles: The titles of keys that are not in `TITLES`.
    """

    def cells(row: Figures) -> list[object]:
        rates = ("precision", "recall", "accuracy", "_rate")
        return [percent(row.get(key)) if key.endswith(rates) else row.get(key) for key in keys]

    shown, note = _largest(rows, most)
    body = [[_name(column, next(iter(row.values()))), *cells(row)] for row in shown]
    header = [_text_column(column), *(f"#{(TITLES | titles)[key]}" for key in keys)]
    if overall is None:
        return Table(column, header, body, note)
    return Table(column, header, [["All", *cells(overall)], *body], note, highlight=0)


def fairness_tables(
    decision: DecisionResult, keys: Sequence[str], most: int | None = None, public: bool = False
) -> list[Table]:
    """Return a decision's table for each column of groups, and for HateCheck's target groups.

    With `public`, the columns that are raters' backgrounds are left out.
    """
    groups = decision.public_groups if public else decision.groups
    tables = {f"Fairness by {column}": (column, rows) for column, rows in groups.items()}
    if decision.hatecheck:
        tables["HateCheck by target group"] = "Target group", decision.hatecheck["groups"]
    return [
        replace(
            breakdown_table(column, rows, keys, most),
            title=titled(decision.name, f"{title} (overall AUC {number(rows[0]['overall_auc'])})"),
        )
        for title, (column, rows) in tables.items()
        if rows
    ]


def group_table(column: str, rows: Rows, confidence: float = 0.95) -> Table:
    """Return the table of one background's groups of raters, in an audit or an evaluation."""
    titles = {key: TITLES[key] for key in ("positive_rate", "mean_grade")} | _OF_MODEL
    records = []
    for group, row in rows.items():
        record = {"Group": group, "#Raters": row["n_raters"], "#Votes": row["n_votes"]}
        for key, title in titles.items():
            show = partial(number, digits=2) if key.endswith("grade") else percent
            record[f"#{title}"] = _ranged(row, key, show)
        record["Answer with the clearest gap"] = row["gap_class"]
        if row["mean_grade"] is not None and "agreement" not in row:
            record["#Gap, in grades"] = _ranged(row, "gap", partial(signed, digits=2))
        else:
            record["#Gap, in points"] = _ranged(row, "gap", lambda gap: signed(100 * gap, 1))
        if row["gap"] is not None:
            record["Clear gap"] = "yes" if row["differs"] else "no"
        records.append(record)
    note = (
        f"A point is a percentage point. Under each figure is its {share(confidence)} interval, "
        "which is wide for a group of few people, however many votes they cast. A gap is called "
        "clear only if it stands out after allowing for the number of groups. Groups of fewer "
        "than five raters are shown together as “(pooled)”, so that nobody can be singled out."
    )
    return Table.of(f"Raters by {column}", records, note).without_empty()


def titled(name: str, text: str) -> str:
    """Return the text after the name of its question or decision, if that has one."""
    return f"{name}: {text}" if name else text


def _largest(rows: list[Figures], most: int | None) -> tuple[list[Figures], str]:
    """Return the rows to show, and a note if some are left out."""
    if most is None or len(rows) <= most:
        return rows, ""
    largest = sorted(rows, key=lambda row: -(row.get("n_items") or row["n_votes"]))[:most]
    return largest, f"The largest {most} of {len(rows):,} rows. All are in evaluation.json."


def _text_column(name: str) -> str:
    """Return a header that cannot be taken for that of a column of figures."""
    return f" {name}" if name.startswith("#") else name


def _name(column: str, value: str | None) -> Cell:
    if value is None:
        return Cell("(none)")
    return Cell(value, hidden=column == "text" or len(value) > _LONGEST_NAME)


def _ends(interval: Sequence[float] | None, show: Callable[[float], str] = number) -> str:
    return " to ".join(map(show, interval)) if interval else "too few items"


def _estimate(figures: Figures, key: str) -> Cell | None:
    if figures[key] is None:
        return None
    return Cell(number(figures[key]), _ends(figures[f"{key}_interval"]))


def _bounded(figures: Figures | None, key: str) -> Cell | None:
    if not figures or figures[key] is None:
        return None
    return Cell(percent(figures[key]), f"at least {figures[f'{key}_lower']:.1%}")


def _ranged(row: Figures, key: str, show: Callable[[float], str]) -> Cell | None:
    if row.get(key) is None:
        return None
    return Cell(show(row[key]), _ends([row[f"{key}_low"], row[f"{key}_high"]], show))


def _difference(gap: Figures, lower_wins: bool = False) -> Cell:
    """Return a difference with its interval. It is coloured if that leaves out zero."""
    interval, badge = gap["interval"], ""
    if interval and interval[0] * interval[1] > 0:
        badge = "good" if (gap["difference"] < 0) == lower_wins else "bad"
    return Cell(signed(gap["difference"]), _ends(interval, signed), badge)
