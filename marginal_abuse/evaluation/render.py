"""Show an evaluation on the terminal, or as a page. `report.py` words it."""

import shlex
from dataclasses import replace
from pathlib import Path

from marginal_abuse.evaluation import plots, report
from marginal_abuse.evaluation.summary import EvaluationResult
from marginal_abuse.reports import print_parts, print_text, render_page, titled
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
    verdict, against, plural = result.verdict, result.against, report.is_plural(result)
    _print_points(verdict.headline, *verdict.grounds, *verdict.cautions)
    report.figures_table(result).show(intervals=())
    decisions = report.decisions_table(result)
    if plural:
        decisions.without(_PAGE_ONLY).show(intervals=())
        print_parts(f"{report.MEAN_NOTE} The report gives the reasons behind each verdict.", "")
    for question in result.questions:
        if question.confusion and question.test["n_items"]:
            report.distribution_table(question).show(intervals=())
    for decision in result.decisions:
        if decision.gold:
            report.experts_table(decision.gold).about(decision.name).show(intervals=())
    if against:
        _print_points(against["headline"], *against["notes"], *report.disagreement(against))
        if "pr_auc" in against:
            report.comparison_table(against).show()
        if plural:
            replace(decisions, title="Gain in PR AUC").only(("Decision", "Gain over theirs")).show()
    if fairness := [
        table
        for decision in result.decisions
        for table in report.fairness_tables(decision, _FAIRNESS, _MOST_PRINTED)
    ]:
        print_parts(*fairness, report.FAIRNESS_NOTE)
    for question in result.questions:
        for finding in question.rater_group_findings:
            print_text(titled(question.name, f"{finding['headline']}. {finding['detail']}"))
        for column, rows in question.rater_groups.items():
            if rows:
                print_text()
                table = report.group_table(column, rows).without(_PAGE_ONLY)
                table.about(question.name).show(intervals=["Gap, in points"])


def _print_points(headline: str, *points: str) -> None:
    """Print a bold headline above a list."""
    print_text(headline, style="bold")
    print_parts(*(f"- {point}" for point in points), "")
