"""An evaluation in words: its verdicts, and what it says of thresholds, other scorers and raters.

A result stores these sentences. Headlines and other fixed words are in report.yaml.

A verdict's grounds are the sentences that support it, and its cautions warn of anything else. A
rival is another scorer that the model is compared with. A background is a fact about each rater,
such as their age.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import get_args

from marginal_abuse.errors import listed
from marginal_abuse.evaluation.against import Rival, clearly_worse_slices
from marginal_abuse.evaluation.raters import LEAST_ITEMS
from marginal_abuse.evaluation.summary import (
    DecisionResult,
    EvaluationResult,
    FileThreshold,
    Status,
    Threshold,
    Verdict,
)
from marginal_abuse.evaluation.verdict import achieved, judge
from marginal_abuse.presets import fixed_data
from marginal_abuse.reports import Cell, Finding, counted, integer, number, percent, signed, titled
from marginal_abuse.stats.metrics import LEAST_POSITIVES, Figures, Labels
from marginal_abuse.stats.rater_groups import LEAST_RATERS, Rows
from marginal_abuse.stats.thresholds import LEAST_RECALL, Choice, Target, share

WORDS = fixed_data(__file__)
_LEAST_KEPT = 0.75  # of the flags, under a disguise
_MOST_WRONG = 0.1  # of the harmless items, that a disguise may get flagged

# Verdicts


def verdict(decision: DecisionResult, target: Target, model: Figures, scale_name: str) -> Verdict:
    """Return the verdict on one decision.

    `model` is the test predictions' metadata. `scale_name` names the file that the scores came
    from, if they did.
    """
    words = _evidence_words(model)
    status, cause, figures = judge(decision, target)
    headline = WORDS["headlines"][cause].format(
        target=target, least_recall=share(LEAST_RECALL), **words
    )
    where = words["opening"]
    test = decision.test
    if decision.threshold.by_experts:
        where += ", by the experts' labels"
        test = decision.gold or test
    headline += _precision_and_recall(WORDS["measured on"].get(cause, where), [figures], target)
    cautions = [*_faults(decision, status, cause, words)]
    decided = decision.threshold.test
    if decided and test["n_items"] and not decided["at_prevalence"]:
        cautions.append(
            f"This precision is for items that are {test['n_positive'] / test['n_items']:.1%} "
            f"positive, {words['likewise']}. If positives are rarer in your live content, it will "
            "be lower. To see by how much, give their share as --prevalence."
        )
    grounds = [*_grounds(decision, target, scale_name, words)]
    return _verdict(status, headline, grounds, cautions, model)


def _evidence_words(model: Figures) -> Figures:
    """Return the words for the items that measure a `model`, from `evidence` in report.yaml."""
    kind = "cross-validation" if model.get("out_of_fold") else "test"
    return WORDS["evidence"]["retest" if model.get("model_id") else kind]


def _precision_and_recall(where: str, parts: Sequence[Figures | None], target: Target) -> str:
    """Return a headline's second sentence, after a space, or nothing if nothing was measured.

    `parts` has the `bounded_metrics` of each decision. Several give a range.
    """

    def span(figure: str) -> str:
        """Return the least and the greatest precision or recall, in words."""
        measured = (achieved(part, figure, target.prevalence)[0] for part in parts)
        values = [value for value in measured if value is not None]
        ends = (min(values), max(values)) if values else ()
        return " to ".join(dict.fromkeys(map(percent, ends)))

    if not (recall := span("recall")):
        return ""
    flags = "it flags nothing"
    if precision := span("precision"):
        flags = f"{precision} of its flags are right"
        if target.prevalence:
            flags += f" at {share(target.prevalence)} prevalence"
        flags += " (precision)"
    return f" {where}, {flags}, and it catches {recall} of the positives (recall)."


def overall_verdict(
    decisions: Mapping[str, DecisionResult],
    target: Target,
    prevalence: float | None,
    model: Figures,
) -> Verdict:
    """Return one verdict on several decisions, given by name. Its status is the worst of theirs.

    For an actions file, each action counts as a decision, and a decision that has none is left out.
    `prevalence` is the share of positives at which their precision is shown, if any.
    """
    words = _evidence_words(model)
    statuses = [decision.verdict.status for decision in decisions.values()]
    if target.actions:
        statuses = [status for status in statuses if status != "no_target"] or statuses
    status = min(statuses, key=get_args(Status).index)
    n_fit = statuses.count("fit")
    of_them = f"of the {len(statuses)} {'targets' if target.actions else 'yes/no decisions'}."
    if status == "no_target":
        headline = WORDS["headlines"]["no target"].format_map(words)
    elif not target.entries:
        n_doubtful = len(statuses) - statuses.count("no_target")
        headline = f"Not clearly better than chance on {n_doubtful} {of_them}"
    elif n_fit:
        count = "each" if status == "fit" else f"only {n_fit}"
        headline = f"Fit to ship for {target} on {count} {of_them}"
    else:
        opening = "Not shown fit to ship" if "unproven" in statuses else "Not fit to ship"
        headline = f"{opening} for {target} on any {of_them}"
    outcomes = {name: outcome(decision) for name, decision in decisions.items()}
    if target.actions:  # whose figures differ by design, so each gets a line
        grounds = [WORDS["action note"]]
        for name, decision in decisions.items():
            test = decision.threshold.test or {}
            shown = _with_bounds(test | (test.get("at_prevalence") or {}))
            grounds.append(f"{name} ({outcomes[name]}): {shown or decision.threshold.reason}")
    else:
        measured = [decision.threshold.test for decision in decisions.values() if decision.judged]
        where = words["opening"] + ("" if all(measured) else ", where there is a threshold")
        headline += _precision_and_recall(where, measured, target)
        grounds = _listings(WORDS["outcomes"], outcomes, least=LEAST_POSITIVES)
    cautions = [
        f"Every decision is measured at {share(prevalence)} prevalence, though their "
        "real shares of positives may differ."
        if prevalence
        else f"Each precision is for {words['whose']} share of positives. If positives are rarer "
        "in your live content, it will be lower."
    ]
    for name, decision in decisions.items():
        _, cause, _ = judge(decision, target)
        if cause in WORDS["measured on"]:  # which the table does not show
            grounds.append(f"{name}: {decision.verdict.headline}")
        if decision.judged:
            faults = _faults(decision, decision.verdict.status, cause, words)
            cautions += [f"{name}: {line}" for line in faults]
    return _verdict(status, headline, grounds, cautions, model)


def outcome(decision: DecisionResult) -> str:
    """Return a decision's verdict in a few words, for a table.

    It is `fit`, `not fit`, `too few to judge`, `too few positives`, `unproven` or `no target`.
    """
    status = decision.verdict.status
    if status in ("fit", "unfit"):
        return "fit" if status == "fit" else "not fit"
    if not decision.judged:
        return "too few to judge"
    return "too few positives" if decision.threshold.positives_needed else status.replace("_", " ")


def not_as_shipped(n_texts: int) -> str:
    """Return the caution for scores that are not those that a bundle would give."""
    return (
        f"{counted(n_texts, 'validation or test text was', 'validation and test texts were')} not "
        "scored as a bundle scores them, which is whole and in float32. It may flag more texts "
        "than these figures say."
    )


def summary_lines(result: EvaluationResult) -> list[str]:
    """Return the verdict, its grounds and the test figures, as a notebook shows them."""
    test = result.test
    mean = "mean " if result.is_plural else ""
    lines = [
        result.verdict.headline,
        *result.serious,
        *result.verdict.grounds,
        f"{counted(test['n_items'], 'test item')}: {mean}PR AUC {number(test['pr_auc'])}, "
        f"ROC AUC {number(test['roc_auc'])}.",
    ]
    if result.against:
        lines.append(result.against["headline"])
    return lines


def _listings(
    sentences: Mapping[str, str], kinds: Mapping[str, str], **values: object
) -> list[str]:
    """Return the sentence for each kind that some decisions are of, filled in with their names.

    `sentences` has a format for each kind, and `kinds` has each decision's kind by its name.
    `values` fill the formats' other fields.
    """
    return [
        sentence.format(names=listed(names, 20), **values)
        for kind, sentence in sentences.items()
        if (names := [name for name in kinds if kinds[name] == kind])
    ]


def _verdict(
    status: Status, headline: str, grounds: list[str], cautions: list[str], model: Figures
) -> Verdict:
    """Return the verdict, with what must be said of a `model` that is out of fold or frozen."""
    if model.get("out_of_fold"):
        grounds.append(WORDS["out of fold"])
    if model.get("frozen"):
        headline = f"Preview, with a frozen encoder. {headline}"
        cautions.insert(
            0,
            "Only the last layer of this model was trained. The figures hold for it, but training "
            "without --model.frozen often gives a better model.",
        )
    return Verdict(status, headline, grounds, cautions)


def _grounds(
    decision: DecisionResult, target: Target, scale_name: str, words: Figures
) -> Iterator[str]:
    """Yield the threshold, its figures on test, and what new items and the experts add."""
    threshold = decision.threshold
    yield threshold_line(decision)
    if test := threshold.test:
        if isinstance(threshold, FileThreshold):
            yield (
                f"On the scale of {scale_name}, that means scores of {threshold.original!r} or "
                "more."
            )
        if measured := _with_bounds(test):
            yield f"{words['opening']}, {measured}, with {share(target.confidence)} confidence."
        if deployed := test["at_prevalence"]:
            yield (
                f"At {share(deployed['prevalence'])} prevalence, precision is "
                f"{deployed['precision']:.1%} (at least {deployed['precision_lower']:.1%}), and "
                f"{deployed['flagged_share']:.2%} of items are flagged."
            )
    if new := decision.new_items:
        line = (
            f"{counted(new['n_items'], 'test item is', 'test items are')} new, with "
            f"{counted(new['n_positive'], 'positive')}. PR AUC is {number(new['pr_auc'])} on them, "
            f"and {number(new['earlier_pr_auc'])} on the rest."
        )
        if measured := _with_bounds(new["decisions"] or {}):
            line += f" On them, {measured}."
        yield line
    if gold := decision.gold:
        line = (
            f"{counted(gold['n_items'], 'test item has', 'test items have')} experts' labels, and "
            f"the raters' vote agrees with {gold['raters']['accuracy']:.1%} of them."
        )
        if (experts := gold["experts"]["pr_auc"]) and (vote := gold["vote"]["pr_auc"]):
            line += (
                f" There, PR AUC is {experts:.3f} against the experts and {vote:.3f} against the "
                "vote."
            )
        yield line
        if count := gold["n_left_out"]:
            yield (
                f"{counted(count, 'other gold item was', 'other gold items were')} left out, "
                f"because {'it is' if count == 1 else 'they are'} not {words['among']}. An item "
                "that trained the model or set its threshold cannot judge it."
            )


def _with_bounds(figures: Figures) -> str:
    """Return a clause with the precision and the recall of `bounded_metrics`, where they exist."""
    cells = {name: figure_cell(figures, name) for name in ("precision", "recall")}
    return " and ".join(f"{name} is {cell}" for name, cell in cells.items() if cell)


def _faults(decision: DecisionResult, status: Status, cause: str, words: Figures) -> Iterator[str]:
    """Yield a caution for each thing that is wrong, whether or not the target is met."""
    auc = decision.ranking_interval
    if auc and auc[1] < 0.5:
        yield "Negative items score above positive ones. Is the scale, or `positive`, reversed?"
    if status == "fit" and (decided := decision.threshold.test):
        n_items = decision.test["n_items"]
        chance = decision.test["n_positive"] / n_items
        if decided["precision_lower"] <= chance and not decision.threshold.by_experts:
            yield WORDS["like chance"].format(decided["n_flagged"] / n_items, chance)
    if cause == "experts disagree":
        yield (
            f"{words['by_vote']} if they are a random sample. To say that they are, give "
            "`--gold_sample random` beside `--gold` where the labels are read, as in `fit`. If you "
            "did, they need more positives."
        )


def serious_faults(decisions: Sequence[DecisionResult], disguises: list[Figures]) -> list[str]:
    """Return a caution for each clear failure under disguises, by group, and on HateCheck."""
    lines = []
    for key, (least, most) in {
        "kept_rate": (_LEAST_KEPT, 1),
        "wrong_rate": (0, _MOST_WRONG),
    }.items():
        if failed := [
            f"{row[key]:.0%} with {row['disguise']!r}"
            for row in disguises
            if (ends := row[f"{key}_interval"]) and (ends[1] < least or ends[0] > most)
        ]:
            lines.append(WORDS["disguise faults"][key].format(", ".join(failed)))
    flagging = [decision for decision in decisions if decision.threshold.value is not None]
    unfair = defaultdict(list)
    for decision in flagging:
        tables = {f"By {column!r}": rows for column, rows in decision.public_groups.items()}
        if decision.hatecheck:
            tables["On HateCheck"] = decision.hatecheck["groups"]
        for where, rows in tables.items():
            if groups := [row["group"] for row in rows if row["overflagged"]]:
                line = f"{where}, harmless items are flagged more often for {listed(groups)}"
                unfair[f"{line} than for the rest."].append(decision.name)
    lines += [titled(", ".join(names), line) for line, names in unfair.items()]
    # Other decisions, such as one on spam, are not meant to find hate.
    if tested := {d.name: d.hatecheck for d in flagging if d.hatecheck}:
        name = max(tested, key=lambda name: tested[name]["roc_auc"] or 0)
        rows = tested[name]["functionalities"]
        if count := sum(row["accuracy"] < 0.5 for row in rows):
            line = f"Most cases are wrong in {count} of HateCheck's {len(rows)} functionalities."
            lines.append(titled(name, line))
    return lines


# Thresholds


def threshold_reason(
    choice: Choice, labels: Labels, target: Target, by_experts: bool = False
) -> str:
    """Return how a threshold was chosen on these validation labels, or why none was."""
    shown = f"{target} with {share(target.confidence)} confidence"
    if choice.obstacle != "too few":
        cause = choice.obstacle or ("met" if target.least else "best")
        reason = WORDS["reasons"][cause].format(shown, target=target, scored=choice.scored_share)
    else:
        reason = (
            f"Too few positives: the validation split has {labels.sum():,} among "
            f"{counted(len(labels), 'item')}."
        )
        if (worth := round(choice.n_positive_units)) < labels.sum():
            reason += f" They come in groups, and so count as {counted(worth, 'separate one')}."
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
        most, recall = choice.supported
        lower = "These data support a target of" if choice.value is None else "To catch more, try"
        reason += f" {lower} {most}%, which catches {recall:.0%} there."
    if by_experts and len(labels):
        reason += f" This goes by the experts' labels on {counted(len(labels), 'validation item')}."
    return reason


def threshold_line(decision: DecisionResult) -> str:
    """Return the sentences that give a decision's threshold and its reason."""
    threshold = decision.threshold
    if threshold.value is None:
        return f"No threshold is set. {threshold.reason}"
    return f"Flag calibrated scores of {threshold.value:.4g} or more. {threshold.reason}"


# Another scorer


def comparison(
    figures: Figures, notes: Sequence[str], n_used: int, n_items: int, target: Target
) -> Figures:
    """Return the `figures` of `against.compare` or `compare_means`, with `headline` and `notes`.

    The given `notes` come first. Of the `n_items` test items, `n_used` were left out because the
    rival had seen them.
    """
    name = figures["name"]
    area = figures["pr_auc"]
    notes = list(notes)
    for count, why in (
        (n_used, "was trained or validated on"),
        (n_items - figures["n_items"] - n_used, "has no score for"),
    ):
        if count > 0:
            notes.append(
                f"{count:,} of the {n_items:,} test items {'was' if count == 1 else 'were'} left "
                f"out of the comparison, because {name} {why} {'it' if count == 1 else 'them'}."
            )
    for column, value, gap in clearly_worse_slices(figures, target.confidence):
        notes.append(
            f"Where {column!r} is {value or '(none)'!r}, {name} is clearly better: its PR AUC is "
            f"{gap['theirs']:.3f} against {gap['ours']:.3f}."
        )
    headline = f"Cannot be told apart from {name}: too few items of one class to compare them."
    if area["interval"]:
        title = "PR AUC" if "decisions" in figures else "mean PR AUC"
        headline = (
            f"{WORDS['compared'][figures['status']]} {name}: {title} is {area['ours']:.3f} "
            f"against {area['theirs']:.3f}, a difference of {signed(area['difference'])} "
            f"({_ends(area['interval'], signed)}, with {share(target.confidence)} confidence)."
        )
    return figures | {"headline": headline, "notes": notes}


def flagging_rule(against: Figures, threshold: Threshold) -> str:
    """Return the sentences that say which items each side of a decision's comparison flags."""
    words: dict[str, str] = WORDS["flagging"]
    rule = words["own" if against["own_threshold"] else "as many"].format_map(against)
    return rule if threshold.test else f"{words['half']} {rule}"


def mean_comparison(
    figures: Figures,
    rivals: Mapping[str, Rival],
    decisions: Sequence[DecisionResult],
    n_items: int,
    target: Target,
) -> Figures:
    """Return the `figures` of `against.compare_means`, with a `headline` and `notes`.

    The notes say on which decisions the scorers differ. `rivals` has the other scorer's scores by
    each decision's name, and `n_items` counts the test items.
    """
    name = figures["name"]
    statuses = {}
    for decision in decisions:
        lack = "untested" if decision.name in rivals else "unscored"
        statuses[decision.name] = decision.against["status"] if decision.against else lack
    notes = _listings(WORDS["compared decisions"], statuses, rival=name)
    n_compared = sum(bool(decision.against) for decision in decisions)
    if n_compared > 1 and {"better", "worse"} & set(statuses.values()):
        notes.append(f"Each decision is compared alone, so one of {n_compared} may differ by luck.")
    notes += dict.fromkeys(note for rival in rivals.values() for note in rival.notes)
    if "pr_auc" in figures:
        n_used = max(rival.used.sum() for rival in rivals.values())
        return comparison(figures, notes, n_used, n_items, target)
    headline = f"Compared with {name} on {n_compared} of the {len(decisions)} yes/no decisions."
    return figures | {"headline": headline, "notes": notes}


# Raters

_MOST_NAMED = 4


def worth_in_raters(worth: Figures, confidence: float) -> Figures:
    """Return in words how many raters the model is worth. `worth` is from `survey_equivalence`.

    `text` is the number, such as `2.3` or `more than 4`, or None if it cannot be measured.
    `sentence` says it in full.
    """
    if not worth["curve"]:
        return {
            "text": None,
            "sentence": f"The model's worth in raters cannot be measured. That takes {LEAST_ITEMS} "
            f"test items with two or more votes, {LEAST_POSITIVES} of them with a yes and as many "
            "with a no.",
        }
    text, low, high = (
        f"more than {worth['most']}" if worth[key] is None else f"{worth[key]:.1f}"
        for key in ("value", "low", "high")
    )
    sure = f" ({share(confidence)} interval: {low} to {high})"
    if worth["low"] is None:  # the whole interval lies beyond what these votes can measure
        sure = f", with {share(confidence)} confidence"
    return {
        "text": text,
        "sentence": f"The model is worth {text} rater{'' if text.endswith(' 1') else 's'}{sure}. "
        "It takes that many raters' votes to predict another rater's vote as well as the model "
        "does from the text.",
    }


def whom_it_follows(backgrounds: dict[str, Rows], confidence: float) -> list[Figures]:
    """Return, for each background, the `headline` and `detail` on whom the model agrees with.

    `backgrounds` is from `raters.agreement_by_group`.
    """
    findings = (
        group_finding(*background, "agreement", confidence) for background in backgrounds.items()
    )
    return [{"headline": finding.headline, "detail": finding.detail} for finding in findings]


def group_finding(column: str, rows: Rows, kind: str, confidence: float = 0.95) -> Finding:
    """Return a finding on how the groups of raters of one background differ.

    `column` names the background, and `rows` is its part of `RaterGroups.by`. `kind` says what the
    gaps are in: votes on a `binary`, `classes` or `grades` question, or `agreement` with a model.
    """
    name = listed([column])
    words = WORDS["rater groups"][kind]
    gaps = {group: row for group, row in rows.items() if row["gap"] is not None}
    if clear := [group for group in gaps if gaps[group]["differs"]]:
        clear.sort(key=lambda group: -abs(gaps[group]["gap"]))
        headline = words["unlike"].format(name)
        detail = " ".join(
            _gap(group, gaps[group], kind, confidence) for group in clear[:_MOST_NAMED]
        )
        if rest := clear[_MOST_NAMED:]:
            detail += f" The gap is also clear for {listed(rest)}."
    elif gaps:
        headline = words["alike"].format(name)
        detail = (
            "On the same items, no group's gap to the others is larger than chance could make it. "
        )
        if near := [group for group, row in gaps.items() if row["gap_low"] * row["gap_high"] > 0]:
            detail += (
                f"The interval leaves out 0 for {listed(near)}, but that can happen by luck when "
                "several groups are compared. More raters would settle it."
            )
        else:
            detail += "A group with few raters may still differ: its interval shows by how much."
    else:
        headline = f"Raters cannot be compared by {name}"
        detail = (
            "That takes two groups who voted on some of the same items, each with at least "
            f"{LEAST_RATERS} raters. Smaller groups are pooled, so that nobody can be singled out."
        )
        if len(rows) > 1 and not any(row["n_shared_items"] for row in rows.values()):
            detail = (
                "No item has votes from two of the groups. Have them label some of the same items."
            )
    return Finding("note", headline, detail, "rater_groups")


def _gap(group: str, row: Figures, kind: str, confidence: float) -> str:
    """Return the sentence on one group's clear gap."""
    scale = 1 if kind == "grades" else 100
    low, size, high = sorted(abs(row[key]) * scale for key in ("gap_low", "gap", "gap_high"))
    sentence: str = WORDS["rater groups"][kind]["above" if row["gap"] > 0 else "below"]
    return sentence.format(
        group=listed([group]),
        answer=listed([row["gap_class"]]),
        size=size,
        low=low,
        high=high,
        level=share(confidence),
    )


# Figures

_RATES = ("precision", "recall", "accuracy", "_rate", "agreement")  # how their keys end


def figure_cell(figures: Figures, path: str, show: Callable[[float], str] = number) -> Cell | None:
    """Return the figure at a path such as `test.recall` as a cell, with any interval or bound.

    A missing figure gives None. `show` formats the number, unless it is a rate or a count. Two
    scorers' difference is coloured if its interval leaves out zero.
    """
    *levels, key = path.split(".")
    for level in levels:
        figures = figures.get(level) or {}
    if (value := figures.get(key)) is None:
        return None
    if isinstance(value, dict):
        gap = value["difference"]
        interval = value["interval"]
        badge = ""
        if interval and interval[0] * interval[1] > 0:
            badge = "good" if (gap < 0) == (key == "cross_entropy") else "bad"
        return Cell(signed(gap), _ends(interval, signed), badge)
    if key.endswith(_RATES):
        show = percent
    if f"{key}_lower" in figures:
        return Cell(show(value), f"at least {figures[f'{key}_lower']:.1%}")
    if f"{key}_low" in figures:
        return Cell(show(value), _ends([figures[f"{key}_low"], figures[f"{key}_high"]], show))
    if f"{key}_interval" in figures:
        return Cell(show(value), _ends(figures[f"{key}_interval"], show))
    return Cell(integer(value) if isinstance(value, int) else show(value))


def _ends(interval: Sequence[float] | None, show: Callable[[float], str]) -> str:
    """Return an interval in words, or why there is none."""
    return " to ".join(map(show, interval)) if interval else "too few items"
