"""Show an evaluation on the terminal, or as a page. `report.py` words it."""

import shlex
from dataclasses import replace
from pathlib import Path

from marginal_abuse.evaluation import plots, report
from marginal_abuse.evaluation.summary import EvaluationResult
from marginal_abuse.reports import Table, print_text, render_page
from marginal_abuse.stats.thresholds import share

REPORT, CHANGED = "report.html", "changed.csv"
_MOST_PRINTED = 20  # rows of a table
_FAIRNESS = ("n_items", "subgroup_auc", "bpsn_auc", "bnsp_auc", "false_positive_rate")
_PAGE_ONLY = (
    "PR AUC by the experts",
    "Gain over theirs",
    "ROC AUC",
    "False-positive rate",
    "Their yeses flagged",
    "Their noes flagged",
    "Model's mean grade",
)


def write_page(
    result: EvaluationResult, out: Path, name: str, checkpoint: Path | None = None
) -> None:
    """Write the page for the scorer called `name`. Its hints name `checkpoint`, if there is one."""
    render_page(
        "evaluation.html",
        out,
        result=result,
        name=name,
        checkpoint=checkpoint and shlex.quote(str(checkpoint)),
        changed_file=CHANGED,
        report=report,
        plots=plots,
        share=share,
    )


def print_evaluation(result: EvaluationResult) -> None:
    """Print the verdict and the main tables. A terminal has no room for all of their columns."""
    verdict, against = result.verdict, result.against
    _print_points(verdict.headline, [*verdict.grounds, *verdict.cautions])
    report.figures_table(result).show()
    if report.is_plural(result):
        decisions = report.decisions_table(result)
        decisions.without(_PAGE_ONLY).show(intervals=())
        print_text(f"{report.MEAN_NOTE} The report gives the reasons behind each verdict.")
        print_text()
    for question in result.questions:
        if question.confusion and question.test["n_items"]:
            report.distribution_table(question).show()
    for decision in result.decisions:
        if decision.gold:
            _show(decision.name, report.experts_table(decision.gold))
    if against:
        _print_points(against["headline"], [*against["notes"], *report.disagreement(against)])
        if "pr_auc" in against:
            report.comparison_table(against).show()
        if report.is_plural(result):
            replace(decisions, title="Gain in PR AUC").only(("Decision", "Gain over theirs")).show()
    fairness = [
        table
        for decision in result.decisions
        for table in report.fairness_tables(decision, _FAIRNESS, _MOST_PRINTED)
    ]
    for table in fairness:
        replace(table, title=". ".join(filter(None, (table.title, table.note)))).show()
    if fairness:
        print_text(report.FAIRNESS_NOTE)
    for question in result.questions:
        for finding in question.rater_group_findings:
            print_text(report.titled(question.name, str(finding)))
        for column, rows in question.rater_groups.items():
            if rows:
                print_text()
                _show(question.name, report.group_table(column, rows).without(_PAGE_ONLY))


def _print_points(headline: str, points: list[str]) -> None:
    print_text(headline, style="bold")
    for point in points:
        print_text(f"- {point}")
    print_text()


def _show(name: str, table: Table) -> None:
    """Print a table of the question or decision of this name. Only a gap keeps its interval."""
    replace(table, title=report.titled(name, table.title)).show(intervals=["Gap, in points"])
