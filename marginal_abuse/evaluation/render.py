"""Show an evaluation on the terminal, as a page or as a model card. `report.py` words it."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from marginal_abuse.evaluation import plots, report, tables
from marginal_abuse.evaluation.summary import EvaluationResult
from marginal_abuse.reports import (
    Table,
    markdown_text,
    print_parts,
    print_text,
    render_page,
    titled,
)
from marginal_abuse.reports.page import page_environment
from marginal_abuse.stats.thresholds import share

REPORT = "report.html"
CHANGED = "changed.csv"
_MOST_PRINTED = 20  # rows of a table
_FAIRNESS = ("n_items", "subgroup_auc", "bpsn_auc", "bnsp_auc", "false_positive_rate")
_SLICE = ("n_items", "n_positive", "pr_auc", "precision", "recall")
_PAGE_ONLY = report.WORDS["page only"]


def write_page(
    result: EvaluationResult,
    out: Path,
    name: str,
    checkpoint: Path | None = None,
    is_build: bool = False,
) -> None:
    """Write the page for the scorer called `name`. Its hints name `checkpoint`, if there is one."""
    render_page(
        "evaluation.html",
        out,
        result=result,
        name=name,
        target=replace(result.target, prevalence=result.prevalence),  # as the figures are shown
        checkpoint=checkpoint and shlex.quote(str(checkpoint)),
        is_build=is_build,
        changed_file=CHANGED,
        report=report,
        tables=tables,
        plots=plots,
        share=share,
    )


def render_markdown(template: str, **values: Any) -> str:
    """Return a bundle's README: the named template of `reports/templates`, filled with `values`.

    Give it no texts or raters' ids.
    """
    environment = page_environment().overlay(autoescape=False, finalize=_markdown)
    return environment.get_template(template).render(values, report=report, tables=tables)


def _markdown(value: object) -> object:
    """Return any value that a template shows, escaped so that users' names stay text."""
    if hasattr(value, "__html__"):  # JSON from the filter `tojson`, for a code block
        return value
    return value.markdown() if isinstance(value, Table) else markdown_text(value)


def print_evaluation(result: EvaluationResult, slices: Sequence[str] = ()) -> None:
    """Print the verdict, the main tables and those of `slices`, in the columns that fit."""
    verdict = result.verdict
    _print_points(verdict.headline, result.serious, verdict.grounds + result.lesser_cautions)
    tables.figures_table(result).show()
    if result.is_plural:
        tables.decisions_table(result).without(_PAGE_ONLY).show(intervals=())
        print_parts(f"{tables.MEAN_NOTE} The report gives the reasons behind each verdict.", "")
    if (targets := tables.targets_table(result)).rows:
        targets.show()
    if result.disguises:
        tables.disguises_table(result).show()
    for question in result.questions:
        if question.confusion and question.test["n_items"]:
            tables.distribution_table(question).show(intervals=())
    for decision in result.decisions:
        if decision.gold:
            tables.table("experts", decision.gold).about(decision.name).show(intervals=())
        for column in slices:
            table = tables.breakdown_table(column, decision.slices[column], _SLICE, _MOST_PRINTED)
            replace(table, title=f"By {column} {table.note}".strip()).about(decision.name).show()
    if against := result.against:
        _print_points(against["headline"], [], against["notes"])
        if "pr_auc" in against:
            tables.table("comparison", against).show()
        if not result.is_plural:
            print_parts(report.flagging_rule(against, result.decisions[0].threshold), "")
    if fairness := [
        table
        for decision in result.decisions
        if decision.groups or not (result.is_plural and (decision.hatecheck or {}).get("is_sample"))
        for table in tables.fairness_tables(decision, decision.groups, _FAIRNESS, _MOST_PRINTED)
    ]:
        print_parts(*fairness, tables.FAIRNESS_NOTE)
    for question in result.questions:
        for finding in question.rater_group_findings:
            print_text(titled(question.name, f"{finding['headline']}. {finding['detail']}"))
        for column, rows in question.rater_groups.items():
            if rows:
                print_text()
                table = tables.group_table(column, rows).without(_PAGE_ONLY)
                table.about(question.name).show(intervals=["Gap, in points"])


def _print_points(headline: str, serious: list[str], points: list[str]) -> None:
    """Print a bold headline above a list, in which the `serious` points stand out."""
    print_text(headline, style="bold")
    for line in serious:
        print_text(f"! {line}", style="yellow")
    print_parts(*(f"- {point}" for point in points), "")
