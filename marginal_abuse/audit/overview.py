"""Join the audits of several questions: what they share, and what stands out among them."""

from collections.abc import Iterator, Mapping
from typing import Any

import polars as pl

from marginal_abuse.aggregation.labels import side_by_side
from marginal_abuse.audit.findings import (
    CANNOT_JUDGE,
    EXCLUDING,
    Finding,
    Summary,
    counted,
    leak_findings,
)
from marginal_abuse.data import Questions
from marginal_abuse.errors import listed


def join_raters(tables: Mapping[str, pl.DataFrame]) -> pl.DataFrame:
    """One row for each question and rater, so that the table can be filtered by either."""
    named = (own.select(pl.lit(name).alias("question"), pl.all()) for name, own in tables.items())
    return pl.concat(named, how="diagonal_relaxed")


def join_doubts(questions: Questions, doubts: Mapping[str, pl.DataFrame]) -> pl.DataFrame:
    """One row an item: its most urgent question, and then each question's own columns."""
    figures = pl.concat(
        own.select("doubt", "priority", question=pl.lit(name), row=pl.Series(questions.rows[name]))
        for name, own in doubts.items()
    )
    urgent = figures.sort("priority", "doubt", descending=True, maintain_order=True)
    urgent = urgent.unique("row", keep="first").sort("row").select("question", "doubt", "priority")
    return side_by_side(urgent, doubts, questions.rows)


def overview(
    questions: Questions,
    summaries: Mapping[str, Summary],
    raters: pl.DataFrame,
    leaks: list[dict[str, Any]],
) -> dict[str, Any]:
    """The content of audit.json. `raters` is what `join_raters` gives."""
    flags = raters.filter("flagged").group_by("rater").agg(pl.len(), pl.min("skill"))
    summary = {
        "n_items": questions.n_items,
        "n_raters": questions.n_raters,
        "n_votes": questions.n_votes,
        "simulated": questions.first.report.simulated,
        "context": list(questions.first.context),
        "leaks": leaks,
        "flagged_raters": flags.sort(-pl.col("len").cast(int), "skill", "rater")["rater"].to_list(),
        "candidates": _over_questions(summaries),
    }
    findings = [
        *_candidates(summary),
        *_raters(summary, raters),
        *leak_findings(summary),
        *_questions(summaries),
    ]
    findings.sort(key=lambda finding: finding.level != "problem")
    return summary | {"findings": [f._asdict() for f in findings], "questions": dict(summaries)}


def _over_questions(summaries: Mapping[str, Summary]) -> dict[str, dict[str, Any]]:
    """Each candidate's worst result among the questions on which it could be tested."""
    found = {}
    for name in next(iter(summaries.values()))["candidates"]:
        each = {question: own["candidates"][name] for question, own in summaries.items()}
        tested = {question: own for question, own in each.items() if own["n_raters"]}
        failed = [question for question, own in tested.items() if not own["passed"]]
        found[name] = {
            **{
                key: min((own[key] for own in tested.values()), default=None)
                for key in ("winning_rate", "advantage_probability")
            },
            "passed": bool(tested) and not failed,
            "failed_on": failed,
            "untested_on": [question for question in each if question not in tested],
        }
    return found


def _candidates(summary: Summary) -> Iterator[Finding]:
    for name, own in summary["candidates"].items():
        failed, untested = own["failed_on"], own["untested_on"]
        outcome = "could" if own["passed"] else "is not shown fit to"
        detail = f"It did not pass on {listed(failed, 20)}. " if failed else ""
        if own["passed"]:
            detail = "It passed on every question that could be tested. "
        if untested:
            detail += f"It shares too few items with the raters on {listed(untested, 20)}."
        headline = f"{listed([name])} {outcome} stand in for a rater"
        yield Finding("candidates", "note", headline, detail.strip())


def _raters(summary: Summary, raters: pl.DataFrame) -> Iterator[Finding]:
    if flagged := summary["flagged_raters"]:
        cases = (
            f"{listed([rater])} on {listed(raters.filter('flagged', rater=rater)['question'], 3)}"
            for rater in flagged[:3]
        )
        yield Finding(
            "raters",
            "problem",
            f"{len(flagged):,} of {summary['n_raters']:,} raters "
            f"{'is' if len(flagged) == 1 else 'are'} flagged on at least one question",
            f"{'Review' if len(flagged) <= 3 else 'Review first'} {'; '.join(cases)}. {EXCLUDING}",
        )
    elif (raters["verdict"] == "unclear").all():
        yield CANNOT_JUDGE
    else:
        detail = "Each follows the others' votes closely enough."
        if (raters["verdict"] == "unclear").any():
            detail = "It would take more votes to judge those whom the table counts as unclear."
        yield Finding("raters", "good", "No rater is flagged on any question", detail)


def _questions(summaries: Mapping[str, Summary]) -> Iterator[Finding]:
    """One finding for each thing that needs attention, naming the questions that have it."""
    concerns: dict[tuple[str, str, str], list[str]] = {}
    for name, own in summaries.items():
        for concern in _concerns(own):
            concerns.setdefault(concern, []).append(name)
    for (topic, level, words), names in concerns.items():
        headline = f"{words} on {counted(len(names), 'question')}"
        yield Finding(topic, level, headline, f"See {listed(names, 20)}.")


def _concerns(own: Summary) -> Iterator[tuple[str, str, str]]:
    if not own["judged"]:  # the other figures would be noise
        yield "rare", "note", "There are too few positive items to judge the labels"
        return
    for finding in own["findings"]:
        if finding["level"] == "problem" and finding["topic"] == "agreement":
            yield "agreement", "problem", finding["headline"]
        elif finding["level"] == "problem" and finding["topic"] == "gold":
            yield "gold", "problem", "The experts side with a flagged rater"
        elif finding["level"] == "problem" and finding["topic"] == "candidates":
            yield "candidates", "problem", "Always giving one answer would pass as a candidate"
    for column, rows in own["rater_groups"].items():
        differ = any(row["differs"] for row in rows.values())
        words = "raters vote differently" if differ else "no gap between raters is shown"
        yield "rater_groups", "note", f"By {listed([column])}, {words}"
    if own["groups"]:
        yield "groups", "note", "The raters form groups with different views"
    if any(trial["error"] for trial in own["aggregators"]):
        yield "aggregators", "note", "An aggregator cannot run"
    if any(trial["alarms"] for trial in own["aggregators"]):
        yield "aggregators", "note", "An aggregator set off an alarm"
