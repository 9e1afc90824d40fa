"""An audit in words: its findings and tables, and how the terminal and the page lay them out.

Each question's findings are worded once. With several questions, the overall findings are gathered
from those, so a finding that a question gets alone cannot be lost among several.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import polars as pl

from marginal_abuse.audit import plots
from marginal_abuse.audit.agreement import Row
from marginal_abuse.audit.candidates import LEAST_ITEMS
from marginal_abuse.audit.results import Measurements, QuestionAudit, Summary
from marginal_abuse.audit.verdicts import FALSE_ALARM
from marginal_abuse.errors import listed
from marginal_abuse.evaluation.report import group_finding, group_table, titled
from marginal_abuse.reports import (
    Cell,
    Finding,
    Table,
    counted,
    number,
    percent,
    print_findings,
    print_text,
    render_page,
    signed,
)
from marginal_abuse.reports.elements import Level
from marginal_abuse.stats.metrics import LEAST_POSITIVES

# Past these sizes a browser grows slow. The CSV files hold every row, and the page says so.
PAGE_RATERS = 2000
PAGE_ITEMS = 200
PAGE_TEXT = 2000
_TERMINAL_RATERS = 10

_NOTABLE_SHARE = 0.05  # of items that are tied, or have one vote
_LEAST_FOR_ALPHA = 10  # items with a vote for anything but the commonest answer
_MOSTLY = 0.9
_EXCLUDING = (
    "To train without flagged raters, give `fit` --data.exclude_raters flagged, or name those you "
    'choose: --data.exclude_raters "[a,b]".'
)


class _Words(NamedTuple):
    """The wording that depends on the kind of question. `rates` titles columns of raters.csv."""

    tie: str
    rates: dict[str, str]
    vote: str = "majority vote"
    alpha: str = "Krippendorff's alpha"


_WORDS = {
    "binary": _Words(
        "counts as positive",
        {
            "positive_rate": "#says yes",
            "sensitivity": "#agrees on yes",
            "specificity": "#agrees on no",
        },
    ),
    "classes": _Words("goes to the last class", {"agreement": "#agreement"}),
    "grades": _Words(
        "between the two middle votes goes to the higher grade",
        {"within_one": "#within one grade", "shift": "#grades above others"},
        "the median vote",
        "Krippendorff's ordinal alpha",
    ),
}

# A question's finding, and its gist: the finding without its figures, which all questions that
# have it share. Only what `findings` reports in full over all questions has no gist.
_Found = tuple[Finding, Finding | None]


def _found(
    topic: str, level: Level, headline: str, detail: str, gist: str = "", advice: str = ""
) -> _Found:
    """Return a finding and its gist, whose headline is `gist` or else the finding's own."""
    return Finding(level, headline, detail, topic), Finding(level, gist or headline, advice, topic)


def findings(audit: Measurements) -> list[Finding]:
    """Return what the terminal and the page say first, problems first."""
    if audit.lone:
        return question_findings(audit.lone)
    questions: dict[Finding, list[str]] = {}
    for result in audit.results:
        for _, gist in _findings_and_gists(result):
            if gist:
                questions.setdefault(gist, []).append(result.name)
    gathered = [
        gist._replace(
            headline=f"{gist.headline} on {counted(len(names), 'question')}",
            detail=f"See {listed(names, 20)}. {gist.detail}".strip(),
        )
        for gist, names in questions.items()
    ]
    return _problems_first(
        *_overall_candidates(audit),
        *_overall_raters(audit),
        *_leaks(audit.leaks, audit.votes.first.context),
        *sorted(gathered, key=lambda finding: finding.level == "good"),
    )


def question_findings(result: QuestionAudit) -> list[Finding]:
    """Return one question's findings, problems first."""
    return _problems_first(*(finding for finding, _ in _findings_and_gists(result)))


def _problems_first(*findings: Finding) -> list[Finding]:
    return sorted(findings, key=lambda finding: finding.level != "problem")


def _findings_and_gists(result: QuestionAudit) -> list[_Found]:
    summary, raters = result.summary, result.raters
    gaps = (group_finding(*entry, summary.kind) for entry in summary.rater_groups.items())
    return [
        *_candidates(summary),
        *((finding, finding._replace(detail="")) for finding in gaps),
        *_rare(summary),
        *_camps(summary),
        *_raters(summary, raters),
        *_gold(summary, raters),
        *((finding, None) for finding in _leaks(summary.leaks, summary.context)),
        _agreement(summary),
        *_data(summary),
        *_aggregators(summary),
    ]


def _candidates(summary: Summary) -> Iterator[_Found]:
    tested = {name: result for name, result in summary.candidates.items() if result.n_raters}
    if untested := [name for name in summary.candidates if name not in tested]:
        detail = (
            f"The test takes {LEAST_ITEMS} items that were labelled by the candidate, by one and "
            "the same rater, and by at least one other rater."
        )
        yield Finding("note", f"{listed(untested)} cannot be tested", detail, "candidates"), None
    if not tested:
        return
    passed = [name for name in tested if tested[name].passed]
    detail = f"Passed: {listed(passed, 20)}. " if passed else ""
    if failed := [name for name in tested if name not in passed]:
        detail += f"Not passed: {listed(failed, 20)}. "
    detail += (
        "A candidate passes if it is shown to be about as close to the other raters as at least "
        f"half of the raters are, with an epsilon of {next(iter(tested.values())).epsilon:g}."
    )
    if any(result.n_raters < 3 for result in tested.values()):
        detail += " Fewer than three raters could be compared, which makes the result weak."
    headline = f"{len(passed)} of {counted(len(tested), 'candidate')} could stand in for a rater"
    yield Finding("note", headline, detail, "candidates"), None
    if empty := [name for name in passed if tested[name].constant_passes]:
        yield _found(
            "candidates",
            "problem",
            "A candidate's pass says little on these items",
            f"Always giving the commonest answer would pass too, on the items of {listed(empty)}. "
            "Test on items among which the other answers are common, or lower --epsilon.",
            "Always giving one answer would pass as a candidate",
        )


def _overall_candidates(audit: Measurements) -> Iterator[Finding]:
    for name, result in audit.candidates.items():
        outcome, detail = "is not shown fit to", ""
        if result.passed:
            outcome, detail = "could", "It passed on every question that could be tested. "
        elif result.failed_on:
            detail = f"It did not pass on {listed(result.failed_on, 20)}. "
        if untested := result.untested_on:
            detail += f"It shares too few items with the raters on {listed(untested, 20)}."
        headline = f"{listed([name])} {outcome} stand in for a rater"
        yield Finding("note", headline, detail.strip(), "candidates")


def _rare(summary: Summary) -> Iterator[_Found]:
    if summary.judged:
        return
    commonest = max(summary.classes, key=lambda entry: entry["n_items"])
    side = f"other than {listed([commonest['name']])}"
    if summary.kind == "binary":
        side = "positive" if commonest["name"] == "0" else "negative"
    yield _found(
        "rare",
        "note",
        f"Too few items are labelled {side}",
        f"The vote gives that label to {summary.n_items - commonest['n_items']} of "
        f"{counted(summary.n_items, 'item')}. With fewer than {LEAST_POSITIVES}, the figures on "
        "agreement, raters and aggregators say little.",
        "There are too few positive items to judge the labels",
    )


def _camps(summary: Summary) -> Iterator[_Found]:
    if not summary.groups:
        return
    detail = ""
    for camp in summary.groups:
        detail += f"Group {camp['group']} ({listed(camp['raters'], 3)})"
        if camp["positive_rate"] is not None:
            detail += f" votes positive on {camp['positive_rate']:.0%} of items"
        if camp["mean_grade"] is not None:
            detail += f" gives a mean grade of {camp['mean_grade']:.2f}, where the lowest is 0"
        detail += ". "
    yield _found(
        "groups",
        "note",
        f"The raters form {len(summary.groups)} consistent groups",
        f"{detail}They hold different views, so decide whose view the model should learn.",
        "The raters form groups with different views",
    )


def _raters(summary: Summary, raters: pl.DataFrame) -> Iterator[_Found]:
    verdicts, flagged = summary.verdicts, raters.filter("flagged")
    leaning = raters.filter(pl.col("verdict").is_in(["strict", "lenient"]))
    graded, rest = summary.kind == "grades", ""
    if suspects := verdicts["suspect"]:
        rest = (
            f" {counted(suspects, 'rater')} may be poor, but the evidence is too thin for a flag."
        )
    if unclear := verdicts["unclear"]:
        rest += f" It would take more votes to judge {counted(unclear, 'rater')}."
    if len(flagged):
        kinds = flagged["verdict"].value_counts().sort("count", "verdict", descending=True)
        headline = (
            f"{len(flagged):,} of {len(raters):,} raters {_are(len(flagged))} flagged "
            f"({', '.join(f'{n:,} {kind}' for kind, n in kinds.rows())})"
        )
        detail = (
            f"Review {listed(summary.flagged_raters, 3)}, who cast "
            f"{flagged['n_votes'].sum() / summary.n_votes:.1%} of the votes. {_EXCLUDING}{rest}"
        )
        yield Finding("problem", headline, detail, "raters"), None
    elif unclear == len(raters):
        advice = (
            "They labelled too few of the same items, or agree too little on those. Have several "
            "raters label the same items."
        )
        yield _found("raters", "note", "The raters cannot be judged", advice, advice=advice)
    else:
        if (n := len(leaning)) and not graded:
            rest = (
                f" {counted(n, 'rater')} {_are(n)} strict or lenient, which is no reason for a "
                f"flag.{rest}"
            )
        detail = rest.strip() or "Each follows the others' votes closely enough."
        yield Finding("good", "No rater is flagged", detail, "raters"), None
    if graded and len(leaning):
        furthest = leaning.sort(-pl.col("shift").abs(), maintain_order=True).head(3)
        cases = (f"{listed([row['rater']])} by {row['shift']:+.2f}" for row in furthest.to_dicts())
        gist = "Some raters use the scale differently"
        yield _found(
            "raters",
            "note",
            f"{gist} ({verdicts['strict']:,} strict, {verdicts['lenient']:,} lenient)",
            "They follow the others, but give higher or lower grades to the same items: "
            f"{', '.join(cases)} grades on average. Shared examples of each grade may close the "
            "gap.",
            gist,
        )


def _overall_raters(audit: Measurements) -> Iterator[Finding]:
    raters, unclear = audit.raters, audit.raters["verdict"] == "unclear"
    if flagged := audit.flagged_raters:
        cases = (
            f"{listed([rater])} on {listed(raters.filter('flagged', rater=rater)['question'], 3)}"
            for rater in flagged[:3]
        )
        yield Finding(
            "problem",
            f"{len(flagged):,} of {audit.votes.n_raters:,} raters {_are(len(flagged))} flagged on "
            "at least one question",
            f"{'Review' if len(flagged) <= 3 else 'Review first'} {'; '.join(cases)}. {_EXCLUDING}",
            "raters",
        )
    elif not unclear.all():  # or else each question says that its raters cannot be judged
        detail = "Each follows the others' votes closely enough."
        if unclear.any():
            detail = "It would take more votes to judge those whom the table counts as unclear."
        yield Finding("good", "No rater is flagged on any question", detail, "raters")


def _are(count: int) -> str:
    return "is" if count == 1 else "are"


def _gold(summary: Summary, raters: pl.DataFrame) -> Iterator[_Found]:
    if not (gold := summary.gold):
        return
    vote, single = gold["majority"], gold["one_vote"]["accuracy"]
    floor = gold["commonest_class_accuracy"]
    detail = (
        f"The 95% interval is {vote['accuracy_low']:.1%} to {vote['accuracy_high']:.1%}. A single "
        f"vote matches {single:.1%}, and always answering with the commonest class would match "
        f"{floor:.1%}."
    )
    rivals = _rivals_to_the_vote(summary)
    better = [
        f"{method} ({rates['accuracy']:.1%})"
        for method, rates in rivals.items()
        if rates["n_mended"] > rates["n_spoilt"] and rates["p"] < FALSE_ALARM / len(rivals)
    ]
    gist = "The vote is measured against the experts"
    if better:
        gist = "An aggregator matches the experts better than the vote does"
        detail += (
            f" These aggregators are clearly more accurate than the vote: {', '.join(better)}."
        )
    elif rivals:
        detail += " These items do not show any aggregator to be more accurate than the vote."
    headline = (
        f"{_WORDS[summary.kind].vote.capitalize()} matches the experts on {vote['accuracy']:.1%} "
        f"of {counted(gold['n_items'], 'gold item')}"
    )
    yield _found("gold", "note", headline, detail, gist)
    right = raters.filter("flagged", pl.col("gold_accuracy_low") > max(single, floor))["rater"]
    if len(right):
        yield _found(
            "gold",
            "problem",
            f"The experts side with {counted(len(right), 'flagged rater')}",
            f"Against the gold labels, {listed(right, 3)} did better than the average rater. They "
            "may differ from the others because they are right, so do not remove them.",
            "The experts side with a flagged rater",
        )


def _rivals_to_the_vote(summary: Summary) -> dict[str, Row]:
    """Return the rates on the gold items of each aggregator that ran, but for the vote itself."""
    return {t.method: t.gold for t in summary.aggregators if t.gold and t.method != "majority"}


def _leaks(leaks: list[Row], context: Sequence[str]) -> Iterator[Finding]:
    if leaks := [leak for leak in leaks if leak["earlier"] == "train" and leak["n_leaked"]]:
        many = any(leak["n_leaked"] / leak["n_items"] >= 0.01 for leak in leaks)
        counts = map("{n_leaked:,} of {n_items:,} {split} texts".format_map, leaks)
        yield Finding(
            "problem" if many else "note",
            f"{'Texts' if many else 'A few texts'} leak across splits",
            f"Training also holds {' and '.join(counts)}"
            f"{' with the same context' if context else ''}, "
            "so a model may look better on them than it is.",
            "leaks",
        )


def _agreement(summary: Summary) -> _Found:
    alpha, usual = summary.krippendorff_alpha, summary.commonest_share
    if alpha is None or usual is None:
        advice = "Every vote on a shared item is for one class. Check how the labels were read."
        if summary.n_single_vote == summary.n_items:
            advice = (
                "No item has two votes. Have a sample of the items labelled again by other raters."
            )
        return _found("agreement", "problem", "Agreement cannot be measured", advice, advice=advice)
    level: Level = "note"
    figures = advice = ""
    if alpha >= 0.667:  # this bound and 0.8 are Krippendorff's own
        level, headline = "good", f"Raters agree {'well' if alpha >= 0.8 else 'fairly well'}"
    elif summary.n_with_other_answer < _LEAST_FOR_ALPHA:
        # Alpha rests on the votes for the rarer answers, however many the others are.
        headline = "Too few votes differ to measure agreement"
        figures = (
            f" That says little here: {usual:.0%} of the votes give the same answer, and any other "
            f"answer appears on only {counted(summary.n_with_other_answer, 'item')}."
        )
    elif alpha >= 0.2:
        headline = "Raters often disagree"
        advice = "A single vote is unreliable here, so collect several."
    else:
        level, headline = "problem", "Raters barely agree"
        advice = "Check the guidelines, and the columns read."
        if usual >= _MOSTLY:
            headline = "Raters agree on the usual answer, but rarely on the exceptions"
            figures = f" {usual:.0%} of the votes give the same answer."
    detail = (
        f"{_WORDS[summary.kind].alpha} is {alpha:z.2f}, where 0 is chance and 1 is perfect."
        f"{figures} {advice}"
    )
    return _found("agreement", level, headline, detail.strip(), advice=advice)


def _data(summary: Summary) -> Iterator[_Found]:
    if total := sum(summary.dropped.values()):
        reasons = "; ".join(f"{reason} ({count:,})" for reason, count in summary.dropped.items())
        yield _found(
            "data",
            "note",
            f"{counted(total, 'row')} gave no vote",
            f"They were skipped for these reasons: {reasons}.",
            "Some rows gave no vote",
        )
    if (tied := summary.n_tied / summary.n_items) >= _NOTABLE_SHARE:
        yield _found(
            "data",
            "note",
            f"{tied:.0%} of the items are tied",
            f"A tie {_WORDS[summary.kind].tie}, and one more vote would settle it.",
            "Many items are tied",
        )
    if _NOTABLE_SHARE <= (single := summary.n_single_vote / summary.n_items) < 1:
        yield _found(
            "data",
            "note",
            f"{single:.0%} of the items have one vote",
            "No second vote confirms their labels, so they cannot help to judge a rater.",
            "Many items have one vote",
        )


def _aggregators(summary: Summary) -> Iterator[_Found]:
    alarmed, failed = _troubled_aggregators(summary)
    if alarmed:
        yield _found(
            "aggregators",
            "note",
            f"{counted(len(alarmed), 'aggregator')} set off an alarm",
            "An aggregator turns votes into labels, and an alarm says why its labels may be wrong. "
            f"Read the alarms before you use {', '.join(alarmed)}.",
            "An aggregator set off an alarm",
        )
    if failed:
        yield _found(
            "aggregators",
            "note",
            f"{counted(len(failed), 'aggregator')} cannot run on these labels",
            f"Left out: {', '.join(failed)}.",
            "An aggregator cannot run",
        )


def _troubled_aggregators(summary: Summary) -> tuple[list[str], list[str]]:
    """Return the aggregators that set off an alarm, and those that cannot run."""
    trials = summary.aggregators
    return [t.method for t in trials if t.alarms], [t.method for t in trials if t.error]


# The tables


def _question_table(audit: Measurements) -> Table:
    """Return one row for each question."""
    rows = []
    for result in audit.results:
        summary, notes = result.summary, []
        alarmed, failed = _troubled_aggregators(summary)
        if not summary.judged:
            notes.append("too few positives")
        if summary.groups:
            notes.append(f"{len(summary.groups)} groups of raters")
        if failed:
            notes.append(f"{', '.join(failed)} cannot run")
        if alarmed and summary.judged:
            notes.append(f"alarm from {', '.join(alarmed)}")
        kind, verdicts = summary.kind, summary.verdicts
        positive = leaning = None
        if kind != "classes":
            positive = 1 - summary.classes[0]["n_items"] / summary.n_items
            leaning = verdicts["strict"] + verdicts["lenient"]
        rows.append(
            {
                "Question": result.name,
                "Kind": "yes/no" if kind == "binary" else f"{len(summary.classes)} {kind}",
                "#Items": summary.n_items,
                "#Positive": percent(positive),
                "#Alpha": number(summary.krippendorff_alpha, 2),
                "#Vote right on gold": summary.gold
                and percent(summary.gold["majority"]["accuracy"]),
                "#Flagged": len(summary.flagged_raters),
                "#Strict or lenient": leaning,
                "#Unclear": verdicts["unclear"],
                "Notes": "; ".join(notes),
            }
        )
    title = f"{_labels(audit)}: {audit.votes.n_items:,} items, {audit.votes.n_raters:,} raters"
    return Table.of(title, rows).without_empty()


def _labels(audit: Measurements) -> str:
    return "Simulated labels" if audit.results[0].summary.simulated else "Labels"


def _standouts_table(raters: pl.DataFrame) -> Table:
    """Return the raters who stand out, with the questions that find them flagged and so on."""
    kinds = {"Flagged": pl.col("flagged")}
    kinds |= {kind.title(): pl.col("verdict") == kind for kind in ("suspect", "strict", "lenient")}
    table = (
        raters.filter(pl.any_horizontal(kinds.values()))
        .group_by(Rater="rater")
        .agg(**{kind: pl.col("question").filter(has) for kind, has in kinds.items()})
        .sort(*(-pl.col(kind).list.len().cast(int) for kind in kinds), "Rater")
        .with_columns(pl.col(*kinds).list.join(", ").replace("", None))
    )
    return Table("", table.columns, table.head(PAGE_RATERS).rows())


def _candidate_table(summary: Summary) -> Table:
    rows = []
    for name, result in summary.candidates.items():
        outcome = "passed" if result.passed else "not passed"
        beaten = sum(rater["beaten"] for rater in result.raters)
        rows.append(
            {
                "Candidate": name,
                "Result": outcome if result.n_raters else "too few items",
                "#Items": result.n_items,
                "#Raters beaten": f"{beaten:,} of {result.n_raters:,}",
                "#Winning rate": number(result.winning_rate, 2),
                "#Advantage probability": number(result.advantage_probability, 2),
                "#Matches the vote": percent(result.agreement),
                "#Positives found": percent(result.sensitivity),
                "#Right on gold": percent(result.gold_accuracy),
            }
        )
    return Table.of("Candidates", rows).without_empty()


def _background_tables(summary: Summary) -> list[Table]:
    return [group_table(column, rows) for column, rows in summary.rater_groups.items() if rows]


def _gold_table(summary: Summary, gold: Row) -> Table:
    """Return how well a single vote, the vote and each aggregator match the experts."""
    labels = {"a single vote": gold["one_vote"], _WORDS[summary.kind].vote: gold["majority"]}
    rows = (
        {
            "Labels from": name,
            "#Right": f"{rates['n_right']:,} of {rates['n']:,}",
            "#Accuracy": _rate(rates, "accuracy"),
            "#Sensitivity": _rate(rates, "sensitivity"),
            "#Specificity": _rate(rates, "specificity"),
            "#Within one grade": _rate(rates, "within_one"),
            "#Vote's mistakes mended": rates.get("n_mended"),
            "#New mistakes": rates.get("n_spoilt"),
        }
        for name, rates in (labels | _rivals_to_the_vote(summary)).items()
    )
    return Table.of("Against the experts, with 95% intervals", rows).without_empty()


def _rate(row: Row, name: str, digits: int = 1) -> Cell | None:
    """Return a share with its interval, or None if it is undefined or does not apply."""
    if row.get(name) is None:
        return None
    low, high = (number(100 * row[f"{name}_{end}"], digits) for end in ("low", "high"))
    return Cell(percent(row[name], digits), f"{low}–{high}")


def _worst_first(raters: pl.DataFrame, most: int) -> list[Row]:
    """Return the flagged, the suspect, then the rest by the most skill that they may well have."""
    order = [~pl.col("flagged"), pl.col("verdict") != "suspect", "skill_high"]
    return raters.reverse().sort(order, maintain_order=True).head(most).to_dicts()


# The terminal


def describe(audit: Measurements) -> str:
    """Return the audit's size and findings, as a notebook shows them."""
    votes = audit.votes
    sizes = f"{votes.n_votes:,} votes by {votes.n_raters:,} raters on {votes.n_items:,} items"
    return "\n- ".join([f"Audit of {sizes}", *map(str, findings(audit))])


def show(audit: Measurements) -> None:
    """Print the findings and the tables that options asked for. A lone question gets more."""
    if audit.lone:
        summary = audit.lone.summary
        counts = {
            "#items": summary.n_items,
            "#raters": summary.n_raters,
            "#votes": summary.n_votes,
            "#positive items": percent(summary.prevalence),
            "#tied items": summary.n_tied,
            f"#{_WORDS[summary.kind].alpha}": summary.krippendorff_alpha,
        }
        Table.of(_labels(audit), [counts]).without_empty().show()
    else:
        table = _question_table(audit)
        replace(table, header=[name.lower() for name in table.header]).show()
    print_text("Findings", style="bold")
    print_findings(findings(audit))
    for result in audit.results:
        candidates = _candidate_table(result.summary).without(["Matches the vote"])
        for table in (candidates, *_background_tables(result.summary)):
            if table.rows:
                table = replace(table, title=titled(result.name, table.title))
                table.show(intervals=["Gap, in points", "Gap, in grades"])
    if audit.lone:
        _show_details(audit.lone.summary, audit.lone.raters)
    else:
        print_text("Each question's details are in the report that --out writes.")


def _show_details(summary: Summary, raters: pl.DataFrame) -> None:
    """Print the raters who most need a look, the aggregators, and how they match the experts."""
    words, rows = _WORDS[summary.kind], []
    for rater in _worst_first(raters, _TERMINAL_RATERS):
        skill = "{skill:z.2f} ({skill_low:z.1f}, {skill_high:z.1f})".format_map(rater)
        row = {
            "rater": rater["rater"],
            "verdict": rater["verdict"],
            "#votes": rater["n_votes"],
            "#skill (95% interval)": skill,
        }
        if summary.gold:  # a terminal has no room for the other rates too
            row["#gold items"] = rater["gold_n"]
            row["#right on gold"] = _rate(rater, "gold_accuracy", 0)
        else:
            for name, title in words.rates.items():
                row[title] = signed(rater[name], 2) if name == "shift" else percent(rater[name], 0)
        rows.append(row)
    title = "Raters" if len(rows) == summary.n_raters else f"{len(rows)} raters to look at first"
    Table.of(title, rows).show()
    print_text("Skill is about 1 for a typical rater, and 0 for one who ignores the item.")
    print_text()
    trials = [
        {
            "aggregator": trial.method,
            "#positive items": percent(trial.prevalence),
            "#labels changed": trial.labels_changed,
            "#by over one grade": trial.labels_moved_far,
            "alarms": "cannot run"
            if trial.error
            else ", ".join(alarm["kind"] for alarm in trial.alarms) or "none",
        }
        for trial in summary.aggregators
    ]
    if trials:
        Table.of(f"Aggregators, against {words.vote}", trials).without_empty().show()
    if summary.gold:
        table = _gold_table(summary, summary.gold)
        table.without(["Sensitivity", "Specificity", "Within one grade"]).show()


# The page


def write_page(audit: Measurements, name: str, out: Path) -> None:
    """Write the page. `name` says which labels were audited."""
    render_page(
        "audit.html",
        out,
        name=name,
        audit=audit,
        findings=findings(audit),
        overview=None if audit.lone else (_question_table(audit), _standouts_table(audit.raters)),
        parts=[_section(result, len(audit.results)) for result in audit.results],
        most_text=PAGE_TEXT,
    )


def _section(result: QuestionAudit, n_questions: int) -> Row:
    """Return what the page shows of one question. Several questions share the room."""
    summary, items = result.summary, result.items
    # Without an item column, the text is the id, and it must be hidden as a text is.
    ids_are_texts = items["item"].str.contains(r"\s.*\s").any()
    if "text" in items.columns:
        ids_are_texts |= (items["item"] == items["text"]).any()
    return {
        "name": result.name,
        "summary": summary,
        "words": _WORDS[summary.kind],
        "findings": question_findings(result),
        "raters": _worst_first(result.raters, math.ceil(PAGE_RATERS / n_questions)),
        "queue": items.head(max(PAGE_ITEMS // n_questions, 20)).to_dicts(),
        "ids_are_texts": ids_are_texts,
        "candidates": _candidate_table(summary),
        "rater_groups": _background_tables(summary),
        "gold": summary.gold and _gold_table(summary, summary.gold),
        "plots": plots.draw(summary, result.raters, brief=n_questions > 1),
    }
