"""An evaluation as an HTML page, and its summary in the terminal."""

import shlex
from pathlib import Path
from typing import Any

from marginal_abuse.evaluation.summary import question_evaluations
from marginal_abuse.reports.evaluation_overview import (
    difference_cells,
    overview_context,
    overview_rows,
    print_overview,
)
from marginal_abuse.reports.evaluation_plots import curves_plot, reliability_plot, uncertainty_plot
from marginal_abuse.reports.page import DASH, number, percent, render_page
from marginal_abuse.reports.rater_tables import Table, group_tables
from marginal_abuse.reports.terminal import print_table, print_text

REPORT, CHANGED = "report.html", "changed.csv"
_MOST_ROWS = 300  # of a table on the page, which says so; the JSON file has them all
_MOST_PRINTED = 20
_TITLES = {"roc_auc": "ROC AUC", "pr_auc": "PR AUC", "cross_entropy": "Cross-entropy"}


def write_evaluation_page(
    evaluation: dict[str, Any], out: Path, name: str, checkpoint: Path | None = None
) -> None:
    """Write the page for the scorer called `name`. Its hints name `checkpoint`, if there is one."""
    command = checkpoint and f"marginal-abuse predict --ckpt_path {shlex.quote(str(checkpoint))}"
    rows = overview_rows(evaluation)
    render_page(
        "evaluation.html",
        out,
        **evaluation,
        name=name,
        predict_command=command,
        changed_file=CHANGED,
        most_rows=_MOST_ROWS,
        rows=rows,
        followed=_followed(evaluation),
        **(overview_context(evaluation, rows) if rows else {"plots": _plots(evaluation)}),
    )


def _followed(evaluation: dict[str, Any]) -> list[tuple[str, list[Any], list[Table]]]:
    """The questions that have rater groups, each with its findings and tables."""
    return [
        (name, own["rater_group_findings"], group_tables(own))
        for name, own in question_evaluations(evaluation).items()
        if own.get("rater_groups")
    ]


def _plots(view: dict[str, Any]) -> dict[str, str | None]:
    return {
        "curves": view["curves"] and curves_plot(view),
        "reliability": reliability_plot(view),
        "uncertainty": view["uncertainty"] and uncertainty_plot(view["uncertainty"]),
    }


def summary_lines(evaluation: dict[str, Any]) -> list[str]:
    """The verdict, its grounds and the test figures, as a notebook shows them."""
    verdict, test = evaluation["verdict"], evaluation["test"]
    figures = f"PR AUC {number(test['pr_auc'])}, ROC AUC {number(test['roc_auc'])}"
    figures = f"mean {figures}" if overview_rows(evaluation) else figures
    lines = [
        verdict["headline"],
        *verdict["grounds"],
        f"{test['n_items']:,} test items: {figures}.",
    ]
    return lines + ([evaluation["against"]["headline"]] if evaluation["against"] else [])


def print_evaluation(evaluation: dict[str, Any]) -> None:
    """Print the verdict, the test figures, and the tables of fairness and of rater groups."""
    if rows := overview_rows(evaluation):
        print_overview(evaluation, rows)
    else:
        _print_view(evaluation)
    for question, findings, tables in _followed(evaluation):
        for finding in findings:
            print_text(f"{question}: " * bool(question) + "{headline}. {detail}".format(**finding))
        print_text()
        for table in tables:
            table.print(question)


def _print_view(evaluation: dict[str, Any]) -> None:
    verdict, test = evaluation["verdict"], evaluation["test"]
    print_text(verdict["headline"], style="bold")
    for line in (*verdict["grounds"], *verdict["cautions"]):
        print_text(f"- {line}")
    print_text()
    simulated = "simulated " if evaluation["simulated"] else ""
    print_table(
        f"Test: {test['n_items']:,} {simulated}items, {test['n_positive']:,} positive",
        ["Figure", "Value", f"{100 * evaluation['target']['confidence']:g}% interval"],
        [
            (title, test[key], DASH.join(map(number, test[f"{key}_interval"] or [None])))
            for key, title in _TITLES.items()
        ],
    )
    if evaluation["against"]:
        _print_against(evaluation["against"])
    for column, rows in evaluation["groups"].items():
        _print_groups(f"Fairness by {column}", rows)
    if hatecheck := evaluation["hatecheck"]:
        _print_groups("HateCheck by target group", hatecheck["groups"])
    if evaluation["groups"] or hatecheck:
        print_text(
            "Compare each AUC with the overall one. A low BPSN AUC means that harmless items about "
            "the group score high, and a low BNSP AUC that abuse of it scores low."
        )


def _print_against(against: dict[str, Any]) -> None:
    changed = against["changed"]
    right = sum(row["right"] for row in changed)
    sides = f"The two disagree on {len(changed):,} items, and this model is right on {right:,}."
    print_text(against["headline"], style="bold")
    for line in (*against["notes"], sides):
        print_text(f"- {line}")
    print_text()
    print_table(
        f"On the same {against['n_items']:,} items",
        ["Figure", "This model", against["name"], "Difference", "Interval"],
        [
            (title + suffix, *difference_cells(figure))
            for part, suffix in ((against, ""), (against["gold"] or {}, ", by the experts"))
            for key, title in _TITLES.items()
            if (figure := part.get(key))
        ]
        + [
            (
                f"{key.capitalize()} at the threshold",
                *(side[key] for side in against["decisions"].values()),
                "",
                "",
            )
            for key in ("precision", "recall")
        ],
    )


def _print_groups(title: str, rows: list[dict[str, Any]]) -> None:
    largest = sorted(rows, key=lambda row: -row["n_items"])[:_MOST_PRINTED]
    cut = f", the largest {len(largest)} of {len(rows):,}" if len(rows) > len(largest) else ""
    print_table(
        f"{title}{cut} (overall AUC {number(rows[0]['overall_auc'])})",
        ["Group", "Items", "Subgroup AUC", "BPSN AUC", "BNSP AUC", "False-positive rate"],
        [
            (
                row["group"] or "(none)",
                *(row[key] for key in ("n_items", "subgroup_auc", "bpsn_auc", "bnsp_auc")),
                percent(row["false_positive_rate"]),
            )
            for row in largest
        ],
    )
