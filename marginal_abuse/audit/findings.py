"""Say in plain words what matters in an audit."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import polars as pl

from marginal_abuse.audit.candidates import LEAST_ITEMS
from marginal_abuse.audit.verdicts import FALSE_ALARM
from marginal_abuse.errors import listed
from marginal_abuse.evaluation.gap_words import describe
from marginal_abuse.evaluation.metrics import LEAST_POSITIVES

_AGREEMENT = (  # by the least alpha. The first two bounds are Krippendorff's own.
    (0.8, "good", "Raters agree well", ""),
    (0.667, "good", "Raters agree fairly well", ""),
    (
        0.2,
        "note",
        "Raters often disagree",
        " A single vote is unreliable here, so collect several.",
    ),
    (
        -float("inf"),
        "problem",
        "Raters barely agree",
        " Check the guidelines, and the columns read.",
    ),
)
_TIES = {
    "binary": "counts as positive",
    "classes": "goes to the last class",
    "grades": "between the two middle votes goes to the higher grade",
}
_NOTABLE_SHARE = 0.05
_LEAST_FOR_ALPHA = 10  # items with a vote for anything but the commonest answer
_MOSTLY = 0.9

EXCLUDING = (
    "To train without flagged raters, give `fit` --data.exclude_raters flagged, or name those you "
    'choose: --data.exclude_raters "[a,b]".'
)

Summary = Mapping[str, Any]


class Finding(NamedTuple):
    topic: str  # such as raters, candidates, rater_groups, gold, leaks or agreement
    level: str  # problem, note or good
    headline: str
    detail: str  # its figures, and what to do about it


CANNOT_JUDGE = Finding(
    "raters",
    "note",
    "The raters cannot be judged",
    "They labelled too few of the same items, or agree too little on those. Have several raters "
    "label the same items.",
)


def list_findings(summary: Summary, raters: pl.DataFrame) -> list[Finding]:
    """The findings, problems first."""
    findings = [
        *_candidates(summary),
        *_rater_groups(summary),
        *_rare(summary),
        *_groups(summary),
        *_raters(summary, raters),
        *_strictness(summary, raters),
        *_gold(summary, raters),
        *leak_findings(summary),
        *_agreement(summary),
        *_data(summary),
        *_aggregators(summary),
    ]
    return sorted(findings, key=lambda finding: finding.level != "problem")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _candidates(summary: Summary) -> Iterator[Finding]:
    tested = {name: own for name, own in summary["candidates"].items() if own["n_raters"]}
    if untested := [name for name in summary["candidates"] if name not in tested]:
        detail = (
            f"The test takes {LEAST_ITEMS} items that were labelled by the candidate, by one and "
            "the same rater, and by at least one other rater."
        )
        yield Finding("candidates", "note", f"{listed(untested)} cannot be tested", detail)
    if not tested:
        return
    passed = [name for name in tested if tested[name]["passed"]]
    failed = [name for name in tested if name not in passed]
    detail = "".join(
        f"{outcome}: {listed(names, 20)}. "
        for outcome, names in (("Passed", passed), ("Not passed", failed))
        if names
    )
    detail += (
        "A candidate passes if it is shown to be about as close to the other raters as at least "
        f"half of the raters are, with an epsilon of {next(iter(tested.values()))['epsilon']:g}."
    )
    if any(own["n_raters"] < 3 for own in tested.values()):
        detail += " Fewer than three raters could be compared, which makes the result weak."
    headline = f"{len(passed)} of {counted(len(tested), 'candidate')} could stand in for a rater"
    yield Finding("candidates", "note", headline, detail)
    if empty := [name for name in passed if tested[name]["constant_passes"]]:
        yield Finding(
            "candidates",
            "problem",
            "A candidate's pass says little on these items",
            f"Always giving the commonest answer would pass too, on the items of {listed(empty)}. "
            "Test on items among which the other answers are common, or lower --epsilon.",
        )


def _rater_groups(summary: Summary) -> Iterator[Finding]:
    for column, rows in summary["rater_groups"].items():
        yield Finding("rater_groups", "note", *describe(column, rows, summary["kind"]))


def _rare(summary: Summary) -> Iterator[Finding]:
    if summary["judged"]:
        return
    commonest = max(summary["classes"], key=lambda entry: entry["n_items"])
    side, rest = (
        f"other than {listed([commonest['name']])}",
        summary["n_items"] - commonest["n_items"],
    )
    if summary["kind"] == "binary":
        side = "positive" if commonest["name"] == "0" else "negative"
    detail = (
        f"The vote gives that label to {rest} of {counted(summary['n_items'], 'item')}. With fewer "
        f"than {LEAST_POSITIVES}, the figures on agreement, raters and aggregators say little."
    )
    yield Finding("rare", "note", f"Too few items are labelled {side}", detail)


def _groups(summary: Summary) -> Iterator[Finding]:
    if not (groups := summary["groups"]):
        return
    detail = ""
    for group in groups:
        rate = group["positive_rate"]
        votes = "" if rate is None else f" votes positive on {rate:.0%} of items"
        if group["mean_grade"] is not None:
            votes = f" gives a mean grade of {group['mean_grade']:.2f}, where the lowest is 0"
        detail += f"Group {group['group']} ({listed(group['raters'], 3)}){votes}. "
    detail += "They hold different views, so decide whose view the model should learn."
    yield Finding("groups", "note", f"The raters form {len(groups)} consistent groups", detail)


def _raters(summary: Summary, raters: pl.DataFrame) -> Iterator[Finding]:
    verdicts, flagged = summary["verdicts"], raters.filter("flagged")
    unclear, suspects = verdicts["unclear"], verdicts["suspect"]
    rest = (
        f" {counted(suspects, 'rater')} may be poor, but the evidence is too thin for a flag."
        if suspects
        else ""
    )
    if unclear:
        rest += f" It would take more votes to judge {counted(unclear, 'rater')}."
    if len(flagged):
        kinds = flagged["verdict"].value_counts().sort("count", "verdict", descending=True)
        share = flagged["n_votes"].sum() / summary["n_votes"]
        yield Finding(
            "raters",
            "problem",
            f"{len(flagged):,} of {len(raters):,} raters {'is' if len(flagged) == 1 else 'are'} "
            f"flagged ({', '.join(f'{n:,} {kind}' for kind, n in kinds.rows())})",
            f"Review {listed(flagged['rater'].reverse(), 3)}, who cast {share:.1%} of the votes. "
            f"{EXCLUDING}{rest}",
        )
    elif unclear == len(raters):
        yield CANNOT_JUDGE
    else:
        if (leaning := verdicts["strict"] + verdicts["lenient"]) and summary["kind"] == "binary":
            are = f"{counted(leaning, 'rater')} {'is' if leaning == 1 else 'are'}"
            rest = f" {are} strict or lenient, which is no reason for a flag.{rest}"
        detail = rest.strip() or "Each follows the others' votes closely enough."
        yield Finding("raters", "good", "No rater is flagged", detail)


def _strictness(summary: Summary, raters: pl.DataFrame) -> Iterator[Finding]:
    leaning = raters.filter(pl.col("verdict").is_in(["strict", "lenient"]))
    if summary["kind"] != "grades" or leaning.is_empty():
        return
    furthest = leaning.sort(-pl.col("shift").abs(), maintain_order=True).head(3)
    cases = (f"{listed([row['rater']])} by {row['shift']:+.2f}" for row in furthest.to_dicts())
    yield Finding(
        "raters",
        "note",
        f"Some raters use the scale differently ({summary['verdicts']['strict']:,} strict, "
        f"{summary['verdicts']['lenient']:,} lenient)",
        "They follow the others, but give higher or lower grades to the same items: "
        f"{', '.join(cases)} grades on average. Shared examples of each grade may close the gap.",
    )


def _gold(summary: Summary, raters: pl.DataFrame) -> Iterator[Finding]:
    if not (gold := summary["gold"]):
        return
    vote, floor = gold["majority"], gold["commonest_class_accuracy"]
    detail = (
        f"The 95% interval is {vote['accuracy_low']:.1%} to {vote['accuracy_high']:.1%}. A single "
        f"vote matches {gold['one_vote']['accuracy']:.1%}, and always answering with the "
        f"commonest class would match {floor:.1%}."
    )
    rivals = {t["method"]: t["gold"] for t in summary["aggregators"] if t["gold"]}
    rivals.pop("majority", None)
    better = [
        f"{method} ({found['accuracy']:.1%})"
        for method, found in rivals.items()
        if found["n_mended"] > found["n_spoilt"] and found["p"] < FALSE_ALARM / len(rivals)
    ]
    if better:
        detail += (
            f" These aggregators are clearly more accurate than the vote: {', '.join(better)}."
        )
    elif rivals:
        detail += " These items do not show any aggregator to be more accurate than the vote."
    yield Finding(
        "gold",
        "note",
        f"{'The median' if summary['kind'] == 'grades' else 'Majority'} vote matches the experts "
        f"on {vote['accuracy']:.1%} of "
        f"{counted(gold['n_items'], 'gold item')}",
        detail,
    )
    typical = max(gold["one_vote"]["accuracy"], floor)
    right = raters.filter("flagged", pl.col("gold_accuracy_low") > typical)["rater"]
    if len(right):
        yield Finding(
            "gold",
            "problem",
            f"The experts side with {counted(len(right), 'flagged rater')}",
            f"Against the gold labels, {listed(right, 3)} did better than the average rater. They "
            "may differ from the others because they are right, so do not remove them.",
        )


def leak_findings(summary: Summary) -> Iterator[Finding]:
    leaks = [leak for leak in summary["leaks"] if leak["earlier"] == "train" and leak["n_leaked"]]
    if leaks:
        worst = max(leak["n_leaked"] / leak["n_items"] for leak in leaks)
        same = " with the same context" if summary["context"] else ""
        counts = (f"{x['n_leaked']:,} of {x['n_items']:,} {x['split']} texts" for x in leaks)
        yield Finding(
            "leaks",
            "problem" if worst >= 0.01 else "note",
            f"{'Texts' if worst >= 0.01 else 'A few texts'} leak across splits",
            f"Training also holds {' and '.join(counts)}{same}, "
            "so a model may look better on them than it is.",
        )


def _agreement(summary: Summary) -> Iterator[Finding]:
    alpha = summary["krippendorff_alpha"]
    if summary["n_single_vote"] == summary["n_items"]:
        detail = "No item has two votes. Have a sample of the items labelled again by other raters."
        yield Finding("agreement", "problem", "Agreement cannot be measured", detail)
        return
    if alpha is None:
        detail = "Every vote on a shared item is for one class. Check how the labels were read."
        yield Finding("agreement", "problem", "Agreement cannot be measured", detail)
        return
    _, level, words, advice = next(grade for grade in _AGREEMENT if alpha >= grade[0])
    name = "Krippendorff's ordinal alpha" if summary["kind"] == "grades" else "Krippendorff's alpha"
    usual, n_other = summary["commonest_share"], summary["n_with_other_answer"]
    # Alpha rests on the votes for the rarer answers, however many the others are.
    if level != "good" and n_other < _LEAST_FOR_ALPHA:
        level, words = "note", "Too few votes differ to measure agreement"
        advice = (
            f" That says little here: {usual:.0%} of the votes give the same answer, and any other "
            f"answer appears on only {counted(n_other, 'item')}."
        )
    elif level == "problem" and usual >= _MOSTLY:
        words = "Raters agree on the usual answer, but rarely on the exceptions"
        advice = f" {usual:.0%} of the votes give the same answer.{advice}"
    detail = f"{name} is {alpha:z.2f}, where 0 is chance and 1 is perfect.{advice}"
    yield Finding("agreement", level, words, detail)


def _data(summary: Summary) -> Iterator[Finding]:
    n_items, dropped = summary["n_items"], summary["dropped"]
    if total := sum(dropped.values()):
        reasons = "; ".join(f"{reason} ({count:,})" for reason, count in dropped.items())
        yield Finding(
            "data",
            "note",
            f"{counted(total, 'row')} gave no vote",
            f"They were skipped for these reasons: {reasons}.",
        )
    if (tied := summary["n_tied"]) >= _NOTABLE_SHARE * n_items:
        detail = f"A tie {_TIES[summary['kind']]}, and one more vote would settle it."
        yield Finding("data", "note", f"{tied / n_items:.0%} of the items are tied", detail)
    if _NOTABLE_SHARE * n_items <= (single := summary["n_single_vote"]) < n_items:
        detail = "No second vote confirms their labels, so they cannot help to judge a rater."
        yield Finding("data", "note", f"{single / n_items:.0%} of the items have one vote", detail)


def _aggregators(summary: Summary) -> Iterator[Finding]:
    trials = summary["aggregators"]
    alarmed = [trial["method"] for trial in trials if trial["alarms"]]
    failed = [trial["method"] for trial in trials if trial["error"]]
    if alarmed:
        detail = (
            "An aggregator turns votes into labels, and an alarm says why its labels may be wrong. "
            f"Read the alarms before you use {', '.join(alarmed)}."
        )
        headline = f"{counted(len(alarmed), 'aggregator')} set off an alarm"
        yield Finding("aggregators", "note", headline, detail)
    if failed:
        headline = f"{counted(len(failed), 'aggregator')} cannot run on these labels"
        yield Finding("aggregators", "note", headline, f"Left out: {', '.join(failed)}.")
