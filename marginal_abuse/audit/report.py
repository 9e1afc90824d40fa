"""An audit in words: its findings and tables, which the terminal and the page both show.

Each question's findings are worded once. With several questions, the overall findings are gathered
from those, so a finding that a question gets alone cannot be lost among several.
`report.yaml` has the tables' columns, and the words that depend on the kind of question.

A flagged rater is one whom `verdicts.py` finds poor. A camp is a set of raters who share a view,
and a background is a fact about each rater, such as their age. A candidate is a model or a vendor
that is tested as a rater's stand-in. A leak is a text that is in two splits. "The vote" is each
item's majority class or median grade.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import polars as pl

from marginal_abuse.audit.candidates import LEAST_ITEMS
from marginal_abuse.audit.results import Measurements, QuestionAudit, Summary
from marginal_abuse.audit.verdicts import FALSE_ALARM
from marginal_abuse.errors import listed
from marginal_abuse.evaluation.report import group_finding
from marginal_abuse.evaluation.tables import group_table
from marginal_abuse.presets import fixed_data
from marginal_abuse.reports import Finding, Table, counted, print_findings, print_text
from marginal_abuse.reports.elements import Level
from marginal_abuse.stats.metrics import LEAST_POSITIVES, Figures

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

_FIXED = fixed_data(__file__)
WORDS = _FIXED["words"]
_COLUMNS = _FIXED["columns"]


class _Point(NamedTuple):
    """A `Finding` on one question, and how it is put among several questions.

    Attributes:
        gist: The headline without its figures, which all questions that have this finding share.
            It is empty if the headline has none, and None if `findings` reports this in full.
        advice: The detail that those questions share.
    """

    level: Level
    headline: str
    detail: str
    topic: str
    gist: str | None = ""
    advice: str = ""


def findings(audit: Measurements) -> list[Finding]:
    """Return the findings that open the terminal's report and the page, problems first."""
    if audit.lone:
        return _problems_first(_points(audit.lone))
    questions: dict[Finding, list[str]] = {}
    for result in audit.results:
        for level, headline, _, topic, gist, advice in _points(result):
            if gist is not None:
                shared = Finding(level, gist or headline, advice, topic)
                questions.setdefault(shared, []).append(result.name)
    gathered = [
        _Point(
            level,
            f"{gist} on {counted(len(names), 'question')}",
            f"See {listed(names, 20)}. {advice}".strip(),
            topic,
        )
        for (level, gist, advice, topic), names in questions.items()
    ]
    gathered.sort(key=lambda point: point.level == "good")
    return _problems_first([*_overall(audit), *gathered])


def _problems_first(points: list[_Point]) -> list[Finding]:
    """Return the points as findings, in their order but for the problems, which lead."""
    points.sort(key=lambda point: point.level != "problem")
    return [Finding(*point[:4]) for point in points]


def _overall(audit: Measurements) -> Iterator[_Point]:
    """Yield the findings on candidates, raters and leaks that span several questions."""
    for name, result in audit.candidates.items():
        outcome = "could" if result.passed else "is not shown fit to"
        detail = "It passed on every question that could be tested. " if result.passed else ""
        if result.failed_on:
            detail = f"It did not pass on {listed(result.failed_on, 20)}. "
        if result.untested_on:
            detail += f"It shares too few items with raters on {listed(result.untested_on, 20)}."
        headline = f"{listed([name])} {outcome} stand in for a rater"
        yield _Point("note", headline, detail.strip(), "candidates")

    raters = audit.raters
    unclear = raters["verdict"] == "unclear"
    if flagged := audit.flagged_raters:
        cases = "; ".join(
            f"{listed([rater])} on {listed(raters.filter('flagged', rater=rater)['question'], 3)}"
            for rater in flagged[:3]
        )
        yield _Point(
            "problem",
            f"{_how_many_flagged(len(flagged), audit.votes.n_raters)} on at least one question",
            f"{'Review' if len(flagged) <= 3 else 'Review first'} {cases}. {_EXCLUDING}",
            "raters",
        )
    elif not unclear.all():  # or else each question says that its raters cannot be judged
        detail = "Each follows the others' votes closely enough."
        if unclear.any():
            detail = "It would take more votes to judge those whom the table counts as unclear."
        yield _Point("good", "No rater is flagged on any question", detail, "raters")

    yield from _leaks(audit.leaks, audit.votes.first.context)


def _points(result: QuestionAudit) -> list[_Point]:
    """Return every finding on one question, in the order in which they are told."""
    summary = result.summary
    raters = result.raters
    return [
        *_candidates(summary),
        *(_Point(*group_finding(*entry, summary.kind)) for entry in summary.rater_groups.items()),
        *_rare(summary),
        *_camps(summary),
        *_raters(summary, raters),
        *_gold(summary, raters),
        *_leaks(summary.leaks, summary.context),
        _agreement(summary),
        *_data(summary),
    ]


def _candidates(summary: Summary) -> Iterator[_Point]:
    """Yield which candidates could stand in for a rater, and how little a pass may mean."""
    tested = {name: result for name, result in summary.candidates.items() if result.n_raters}
    if untested := [name for name in summary.candidates if name not in tested]:
        detail = (
            f"The test takes {LEAST_ITEMS} items that were labelled by the candidate, by one and "
            "the same rater, and by at least one other rater."
        )
        yield _Point("note", f"{listed(untested)} cannot be tested", detail, "candidates", None)
    if not tested:
        return
    passed = [name for name in tested if tested[name].passed]
    failed = [name for name in tested if name not in passed]
    detail = (
        f"Passed: {listed(passed, 20) or 'none'}. Not passed: {listed(failed, 20) or 'none'}. "
        "A candidate passes if it is shown to be about as close to the other raters as at least "
        f"half of the raters are, with an epsilon of {next(iter(tested.values())).epsilon:g}."
    )
    if any(result.n_raters < 3 for result in tested.values()):
        detail += " Fewer than three raters could be compared, which makes the result weak."
    headline = f"{len(passed)} of {counted(len(tested), 'candidate')} could stand in for a rater"
    yield _Point("note", headline, detail, "candidates", None)
    if weak := [name for name in passed if tested[name].constant_passes]:
        yield _Point(
            "problem",
            "A candidate's pass says little on these items",
            f"Always giving the commonest answer would pass too, on the items of {listed(weak)}. "
            "Test on items among which the other answers are common, or lower --epsilon.",
            "candidates",
            "Always giving one answer would pass as a candidate",
        )


def _rare(summary: Summary) -> Iterator[_Point]:
    """Yield a note if nearly all items have one label."""
    if not summary.judged:
        commonest = max(summary.classes, key=lambda entry: entry["n_items"])
        side = f"other than {listed([commonest['name']])}"
        if summary.kind == "binary":
            side = "positive" if commonest["name"] == "0" else "negative"
        yield _Point(
            "note",
            f"Too few items are labelled {side}",
            f"The vote gives that label to {summary.n_items - commonest['n_items']} of "
            f"{counted(summary.n_items, 'item')}. With fewer than {LEAST_POSITIVES}, the figures "
            "on agreement, raters and aggregators say little.",
            "rare",
            "There are too few positive items to judge the labels",
        )


def _camps(summary: Summary) -> Iterator[_Point]:
    """Yield a note if the raters fall into camps."""
    if summary.groups:
        views = " ".join(
            f"Group {camp['group']} ({listed(camp['raters'], 3)})"
            f"{WORDS[summary.kind]['camp'].format_map(camp)}."
            for camp in summary.groups
        )
        yield _Point(
            "note",
            f"The raters form {len(summary.groups)} consistent groups",
            f"{views} They hold different views, so decide whose view the model should learn.",
            "groups",
            "The raters form groups with different views",
        )


def _raters(summary: Summary, raters: pl.DataFrame) -> Iterator[_Point]:
    """Yield who is flagged, and on a scale who is strict or lenient."""
    verdicts = summary.verdicts
    flagged = raters.filter("flagged")
    leaning = raters.filter(pl.col("verdict").is_in(["strict", "lenient"]))
    rest = ""
    if suspects := verdicts["suspect"]:
        rest = (
            f" {counted(suspects, 'rater')} may be poor, but the evidence is too thin for a flag."
        )
    if unclear := verdicts["unclear"]:
        rest += f" It would take more votes to judge {counted(unclear, 'rater')}."
    if len(flagged):
        kinds = flagged["verdict"].value_counts().sort("count", "verdict", descending=True)
        yield _Point(
            "problem",
            f"{_how_many_flagged(len(flagged), len(raters))} "
            f"({', '.join(f'{n:,} {kind}' for kind, n in kinds.rows())})",
            f"Review {listed(summary.flagged_raters, 3)}, who cast "
            f"{flagged['n_votes'].sum() / summary.n_votes:.1%} of the votes. {_EXCLUDING}{rest}",
            "raters",
            None,
        )
    elif unclear == len(raters):
        advice = (
            "Nobody knows who gave the votes. To judge raters, record who gave each."
            if summary.anonymous
            else "They labelled too few of the same items, or agree too little on those. Have "
            "several raters label the same items."
        )
        yield _Point("note", "The raters cannot be judged", advice, "raters", advice=advice)
    else:
        if len(leaning) and summary.kind == "binary":
            rest = (
                f"{counted(len(leaning), 'rater is', 'raters are')} strict or lenient, which is no "
                f"reason for a flag.{rest}"
            )
        detail = rest.strip() or "Each follows the others' votes closely enough."
        yield _Point("good", "No rater is flagged", detail, "raters", None)
    if len(leaning) and summary.kind == "grades":
        furthest = sorted(leaning["rater", "shift"].rows(), key=lambda row: -abs(row[1]))[:3]
        cases = ", ".join(f"{listed([rater])} by {shift:+.2f}" for rater, shift in furthest)
        gist = "Some raters use the scale differently"
        yield _Point(
            "note",
            f"{gist} ({verdicts['strict']:,} strict, {verdicts['lenient']:,} lenient)",
            "They follow the others, but give higher or lower grades to the same items: "
            f"{cases} grades on average. Shared examples of each grade may close the gap.",
            "raters",
            gist,
        )


def _how_many_flagged(count: int, n_raters: int) -> str:
    """Return `2 of 12 raters are flagged`."""
    return f"{count:,} of {counted(n_raters, 'rater')} {'is' if count == 1 else 'are'} flagged"


def _gold(summary: Summary, raters: pl.DataFrame) -> Iterator[_Point]:
    """Yield how well the vote matches the experts, and whether they side with a flagged rater."""
    if not (gold := summary.gold):
        return
    vote = gold["majority"]
    single = gold["one_vote"]["accuracy"]
    floor = gold["commonest_class_accuracy"]
    detail = (
        f"The 95% interval is {vote['accuracy_low']:.1%} to {vote['accuracy_high']:.1%}. A single "
        f"vote matches {single:.1%}, and always answering with the commonest class would match "
        f"{floor:.1%}."
    )
    rivals = _rivals_to_the_vote(summary)
    better = ", ".join(
        f"{method} ({rates['accuracy']:.1%})"
        for method, rates in rivals.items()
        if rates["n_mended"] > rates["n_spoilt"] and rates["p"] < FALSE_ALARM / len(rivals)
    )
    gist = "The vote is measured against the experts"
    if better:
        gist = "An aggregator matches the experts better than the vote does"
        detail += f" These aggregators are clearly more accurate than the vote: {better}."
    elif rivals:
        detail += " These items do not show any aggregator to be more accurate than the vote."
    headline = (
        f"{WORDS[summary.kind]['vote'].capitalize()} matches the experts on {vote['accuracy']:.1%} "
        f"of {counted(gold['n_items'], 'gold item')}"
    )
    yield _Point("note", headline, detail, "gold", gist)
    right = raters.filter("flagged", pl.col("gold_accuracy_low") > max(single, floor))["rater"]
    if len(right):
        yield _Point(
            "problem",
            f"The experts side with {counted(len(right), 'flagged rater')}",
            f"Against the gold labels, {listed(right, 3)} did better than the average rater. They "
            "may differ from the others because they are right, so do not remove them.",
            "gold",
            "The experts side with a flagged rater",
        )


def _rivals_to_the_vote(summary: Summary) -> dict[str, Figures]:
    """Return `Gold.judge_labels` of each aggregator that ran, by its name, but for `majority`."""
    return {t.method: t.gold for t in summary.aggregators if t.gold and t.method != "majority"}


def _leaks(leaks: list[Figures], context: Sequence[str]) -> Iterator[_Point]:
    """Yield a finding if training holds texts of another split."""
    if leaks := [leak for leak in leaks if leak["earlier"] == "train" and leak["n_leaked"]]:
        many = any(leak["n_leaked"] / leak["n_items"] >= 0.01 for leak in leaks)
        counts = map("{n_leaked:,} of {n_items:,} {split} texts".format_map, leaks)
        yield _Point(
            "problem" if many else "note",
            f"{'Texts' if many else 'A few texts'} leak across splits",
            f"Training also holds {' and '.join(counts)}"
            f"{' with the same context' if context else ''}, "
            "so a model may look better on them than it is.",
            "leaks",
            None,
        )


def _agreement(summary: Summary) -> _Point:
    """Return what Krippendorff's alpha says of these votes."""
    alpha = summary.krippendorff_alpha
    usual = summary.commonest_share
    if alpha is None or usual is None:
        advice = "Every vote on a shared item is for one class. Check how the labels were read."
        if usual is None:
            advice = (
                "No item has two votes. Have a sample of the items labelled again by other raters."
            )
        return _Point("problem", "Agreement cannot be measured", advice, "agreement", advice=advice)
    level: Level = "note"
    figures = advice = ""
    if alpha >= 0.667:  # this bound and 0.8 are Krippendorff's own
        level = "good"
        headline = f"Raters agree {'well' if alpha >= 0.8 else 'fairly well'}"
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
        level = "problem"
        headline = "Raters barely agree"
        advice = "Check the guidelines, and the columns read."
        if usual >= _MOSTLY:
            headline = "Raters agree on the usual answer, but rarely on the exceptions"
            figures = f" {usual:.0%} of the votes give the same answer."
    detail = (
        f"{WORDS[summary.kind]['alpha']} is {alpha:z.2f}, where 0 is chance and 1 is perfect."
        f"{figures} {advice}"
    )
    return _Point(level, headline, detail.strip(), "agreement", advice=advice)


def _data(summary: Summary) -> Iterator[_Point]:
    """Yield notes on skipped rows, ties and items with one vote."""
    if total := sum(summary.dropped.values()):
        reasons = "; ".join(f"{reason} ({count:,})" for reason, count in summary.dropped.items())
        yield _Point(
            "note",
            f"{counted(total, 'row')} gave no vote",
            f"They were skipped for these reasons: {reasons}.",
            "data",
            "Some rows gave no vote",
        )
    if (tied := summary.n_tied / summary.n_items) >= _NOTABLE_SHARE:
        yield _Point(
            "note",
            f"{tied:.0%} of the items are tied",
            f"A tie {WORDS[summary.kind]['tie']}, and one more vote would settle it.",
            "data",
            "Many items are tied",
        )
    if _NOTABLE_SHARE <= (single := summary.n_single_vote / summary.n_items) < 1:
        yield _Point(
            "note",
            f"{single:.0%} of the items have one vote",
            "No second vote confirms their labels, so they cannot help to judge a rater.",
            "data",
            "Many items have one vote",
        )


# The tables


def question_table(audit: Measurements) -> Table:
    """Return a table with a row for each question: its size, agreement and raters' verdicts."""
    rows = []
    for result in audit.results:
        summary = result.summary
        row = vars(summary) | {"name": result.name or None, "flags": len(summary.flagged_raters)}
        row["kind"] = (
            "yes/no" if summary.kind == "binary" else f"{len(summary.classes)} {summary.kind}"
        )
        if summary.kind != "classes":
            row["positive"] = 1 - summary.classes[0]["n_items"] / summary.n_items
            row["leaning"] = summary.verdicts["strict"] + summary.verdicts["lenient"]
        if not summary.judged:
            row["note"] = "too few positives"
        rows.append(row)
    labels = "Simulated labels" if audit.votes.first.report.simulated else "Labels"
    return Table.formatted(f"{labels}: {size(audit)}", rows, _COLUMNS["questions"])


def size(audit: Measurements) -> str:
    """Return `7,500 votes by 12 raters on 1,500 items`."""
    votes = audit.votes
    return (
        f"{counted(votes.n_votes, 'vote')} by {counted(votes.n_raters, 'rater')} on "
        f"{counted(votes.n_items, 'item')}"
    )


def candidate_table(summary: Summary) -> Table:
    """Return a table with a row for each candidate: whether it passed, and its figures."""
    rows = []
    for name, result in summary.candidates.items():
        outcome = "passed" if result.passed else "not passed"
        outcome = outcome if result.n_raters else "too few items"
        beaten = sum(rater["beaten"] for rater in result.raters)
        rows.append(dict(vars(result), name=name, outcome=outcome, beaten=beaten))
    return Table.formatted("Candidates", rows, _COLUMNS["candidates"])


def background_tables(summary: Summary) -> list[Table]:
    """Return a table of the raters' groups for each background."""
    return [group_table(column, rows) for column, rows in summary.rater_groups.items() if rows]


def gold_table(summary: Summary, gold: Figures) -> Table:
    """Return a table of how well a single vote, the vote and each aggregator match the experts.

    `gold` is the summary's own, from `Gold.describe`.
    """
    labels = {"a single vote": gold["one_vote"], WORDS[summary.kind]["vote"]: gold["majority"]}
    rows = (dict(row, name=name) for name, row in (labels | _rivals_to_the_vote(summary)).items())
    return Table.formatted("Against the experts, with 95% intervals", rows, _COLUMNS["gold"])


def worst_first(raters: pl.DataFrame, most: int) -> list[Figures]:
    """Return up to `most` rows of a `rater_table`, as dicts, with the worst raters first.

    The flagged lead, then the suspect, then the rest. Within each, the lowest `skill_high` leads.
    """
    order = [~pl.col("flagged"), pl.col("verdict") != "suspect", "skill_high"]
    return raters.reverse().sort(order, maintain_order=True).head(most).to_dicts()


def ids_are_texts(items: pl.DataFrame) -> bool:
    """Return whether a page must hide the ids. Without an item column, the text is the id."""
    if "text" in items and (items["item"] == items["text"]).any():
        return True
    return items["item"].str.contains(r"\s.*\s").any()


# The terminal


def show(audit: Measurements) -> None:
    """Print the findings and the tables that options asked for. A lone question gets more."""
    question_table(audit).show()
    print_text("Findings", style="bold")
    print_findings(findings(audit))
    for result in audit.results:
        candidates = candidate_table(result.summary).without(["Matches the vote"])
        for table in (candidates, *background_tables(result.summary)):
            if table.rows:
                table.about(result.name).show(intervals=["Gap, in points", "Gap, in grades"])
    if audit.lone:
        _show_details(audit.lone.summary, audit.lone.raters)
    else:
        print_text("Each question's details are in the report that --out writes.")


def _show_details(summary: Summary, raters: pl.DataFrame) -> None:
    """Print the raters who most need a look, the aggregators, and how they match the experts."""
    words = WORDS[summary.kind]
    rows = worst_first(raters, _TERMINAL_RATERS)
    # A terminal has no room for both.
    rates = _COLUMNS["gold rates"] if summary.gold else words["rates"]
    title = "Raters" if len(rows) == len(raters) else f"{len(rows)} raters to look at first"
    if not summary.anonymous:
        Table.formatted(title, rows, _COLUMNS["raters"] | rates).show()
        print_text("Skill is about 1 for a typical rater, and 0 for one who ignores the item.")
        print_text()
    if trials := [*map(vars, summary.aggregators)]:
        Table.formatted(
            f"Aggregators, against {words['vote']}", trials, _COLUMNS["aggregators"]
        ).show()
    if summary.gold:
        table = gold_table(summary, summary.gold)
        table.without(["Sensitivity", "Specificity", "Within one grade"]).show()
