"""An audit as a page and as a terminal summary."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import polars as pl

from marginal_abuse.reports import audit_plots
from marginal_abuse.reports.audit_overview import question_table, rater_overview
from marginal_abuse.reports.page import DASH, number, percent, render_page, signed
from marginal_abuse.reports.rater_tables import candidate_tables, group_tables
from marginal_abuse.reports.terminal import print_table, print_text

# Past these sizes a browser grows slow. The CSV files hold every row, and the page says so.
PAGE_RATERS = 2000
PAGE_ITEMS = 200
PAGE_TEXT = 2000
_TERMINAL_RATERS = 10
_RATES = {
    "binary": {
        "positive_rate": "says yes",
        "sensitivity": "agrees on yes",
        "specificity": "agrees on no",
    },
    "classes": {"agreement": "agreement"},
    "grades": {"within_one": "within one grade", "shift": "grades above others"},
}


Part = tuple[Mapping[str, Any], pl.DataFrame, pl.DataFrame]  # a summary, its raters and its items


def write_audit_page(
    summary: Mapping[str, Any], parts: Mapping[str, Part], name: str, out: Path
) -> None:
    """Write the page. `parts` has each question by its name, and `name` says what was audited."""
    render_page(
        "audit.html",
        out,
        name=name,
        summary=summary,
        overview=question_table(summary) if "questions" in summary else None,
        leanings=rater_overview(
            {question: part[1] for question, part in parts.items()}, PAGE_RATERS
        ),
        parts={question: _section(*part, len(parts)) for question, part in parts.items()},
        most_text=PAGE_TEXT,
        filter_name=_filter_name,
    )


def _section(
    summary: Mapping[str, Any], raters: pl.DataFrame, items: pl.DataFrame, n_questions: int
) -> dict[str, Any]:
    """What the page shows of one question. Several questions share the room."""
    return {
        "summary": summary,
        "raters": _worst_first(raters).head(-(-PAGE_RATERS // n_questions)).to_dicts(),
        "items": items.head(max(PAGE_ITEMS // n_questions, 20)).to_dicts(),
        "ids_are_texts": _ids_are_texts(items),
        "vote": _vote(summary),
        "candidates": candidate_tables(summary),
        "rater_groups": group_tables(summary),
        "gold_rows": _gold_rows(summary),
        "plots": audit_plots.draw(summary, raters, brief=n_questions > 1),
    }


def print_audit(summary: Mapping[str, Any], raters: pl.DataFrame) -> None:
    """Print one table of the questions and the findings, or a lone question's details."""
    title = "Simulated labels" if summary["simulated"] else "Labels"
    if "questions" not in summary:
        _print_question(title, summary, raters)
        return
    header, rows = question_table(summary)
    title += ": {n_items:,} items, {n_raters:,} raters".format(**summary)
    print_table(title, [name.removeprefix("#").lower() for name in header], rows)
    _print_findings(summary)
    for name, own in summary["questions"].items():
        _print_asked(own, name)
    print_text("Each question's details are in the report that --out writes.")


def _print_asked(summary: Mapping[str, Any], question: str = "") -> None:
    for table in (*candidate_tables(summary), *group_tables(summary)):
        table.print(question)


def _print_findings(summary: Mapping[str, Any]) -> None:
    print_text("Findings", style="bold")
    for finding in summary["findings"]:
        mark, style = ("!", "yellow") if finding["level"] == "problem" else ("-", "")
        print_text(f"{mark} {finding['headline']}. {finding['detail']}", style)
    print_text()


def _print_question(title: str, summary: Mapping[str, Any], raters: pl.DataFrame) -> None:
    binary, graded = summary["kind"] == "binary", summary["kind"] == "grades"
    counts = {
        "items": summary["n_items"],
        "raters": summary["n_raters"],
        "votes": summary["n_votes"],
        **({"positive items": percent(summary["prevalence"])} if binary else {}),
        "tied items": summary["n_tied"],
        f"Krippendorff's {'ordinal ' * graded}alpha": summary["krippendorff_alpha"],
    }
    print_table(title, list(counts), [list(counts.values())])
    _print_findings(summary)
    _print_asked(summary)

    rates = _RATES[summary["kind"]]
    rates = {} if summary["gold"] else rates  # a terminal has no room for both
    rows = [
        [row["rater"], row["verdict"], row["n_votes"], _skill(row)]
        + [signed(row[rate], 2) if rate == "shift" else percent(row[rate], 0) for rate in rates]
        + ([row["gold_n"], _rate(row, "gold_accuracy", 0)] if summary["gold"] else [])
        for row in _worst_first(raters).head(_TERMINAL_RATERS).to_dicts()
    ]
    print_table(
        "Raters" if len(rows) == summary["n_raters"] else f"{len(rows)} raters to look at first",
        ["rater", "verdict", "votes", "skill (95% interval)", *rates.values()]
        + (["gold items", "right on gold"] if summary["gold"] else []),
        rows,
    )
    print_text("Skill is about 1 for a typical rater, and 0 for one who ignores the item.")
    print_text()
    if trials := summary["aggregators"]:
        columns = {
            "aggregator": [trial["method"] for trial in trials],
            **({"positive items": [percent(t["prevalence"]) for t in trials]} if binary else {}),
            "labels changed": [trial["labels_changed"] for trial in trials],
            **({"by over one grade": [t["labels_moved_far"] for t in trials]} if graded else {}),
            "alarms": [_alarms(trial) for trial in trials],
        }
        title = f"Aggregators, against {_vote(summary)}"
        print_table(title, list(columns), zip(*columns.values(), strict=True))
    if judged := _gold_rows(summary):
        print_table(
            "Against the experts",
            [
                "labels from",
                "right",
                "of",
                "accuracy (95% interval)",
                "vote's mistakes mended",
                "new mistakes",
            ],
            (
                [
                    name,
                    row["n_right"],
                    row["n"],
                    _rate(row, "accuracy", 1),
                    row.get("n_mended"),
                    row.get("n_spoilt"),
                ]
                for name, row in judged
            ),
        )


def _vote(summary: Mapping[str, Any]) -> str:
    return "the median vote" if summary["kind"] == "grades" else "majority vote"


def _gold_rows(summary: Mapping[str, Any]) -> list[tuple[str, Mapping[str, Any]]]:
    if not (gold := summary["gold"]):
        return []
    trials = [t for t in summary["aggregators"] if t["gold"] and t["method"] != "majority"]
    named = [(trial["method"], trial["gold"]) for trial in trials]
    return [("a single vote", gold["one_vote"]), (_vote(summary), gold["majority"]), *named]


def _rate(row: Mapping[str, Any], name: str, digits: int) -> str:
    value, low, high = (percent(row[name + end], digits) for end in ("", "_low", "_high"))
    return DASH if row[name] is None else f"{value} ({low}, {high})"


def _ids_are_texts(items: pl.DataFrame) -> bool:
    """Without an item column, the text is the id, and it must be hidden as a text is."""
    wordy = items["item"].str.contains(r"\s.*\s")
    return wordy.any() or ("text" in items.columns and (items["item"] == items["text"]).any())


def _worst_first(raters: pl.DataFrame) -> pl.DataFrame:
    """The flagged, the suspect, then the rest by the most skill that they could well have."""
    order = [~pl.col("flagged"), pl.col("verdict") != "suspect", "skill_high"]
    return raters.reverse().sort(order, maintain_order=True)


def _skill(row: Mapping[str, Any]) -> str:
    low, high = number(row["skill_low"], 1), number(row["skill_high"], 1)
    return f"{number(row['skill'], 2)} ({low}, {high})"


def _alarms(trial: Mapping[str, Any]) -> str:
    if trial["error"]:
        return "cannot run"
    return ", ".join(alarm["kind"] for alarm in trial["alarms"]) or DASH


def _filter_name(cost: Mapping[str, Any]) -> str:
    if cost["kind"] == "unflagged":
        return "Leave out the flagged raters"
    if cost["kind"] == "min_rater_votes":
        return f"Keep raters with at least {cost['value']:,} votes"
    return f"Keep the {cost['value']:,} busiest raters"
