"""A study's summary as a page, as Markdown and LaTeX tables, and on the terminal."""

import shlex
import shutil
import sys
from pathlib import Path

from marginal_abuse.files import write_text
from marginal_abuse.reports import study_paper, study_plots, study_tables
from marginal_abuse.reports.page import render_page
from marginal_abuse.reports.study_tables import NAMES, Json
from marginal_abuse.reports.terminal import print_table, print_text

_LABEL_MODEL = "estimates how reliable each rater is, and learns from votes weighted by that"
_METHODS = {
    "majority": "learns one yes or no for each item: what most of its raters said.",
    "majority_soft": "learns the share of raters who said yes.",
    "dawid_skene": f"{_LABEL_MODEL}.",
    "bayesian": f"{_LABEL_MODEL}, with more caution about raters who cast few votes.",
    "with_text": f"{_LABEL_MODEL}, with a quick model of the texts as one more rater.",
    "snorkel": f"{_LABEL_MODEL}, with the label model of the Snorkel library.",
    "flyingsquid": f"{_LABEL_MODEL}, by comparing raters three at a time.",
    "multi_label": "learns to predict each rater's own vote, and averages the predictions.",
    "multi_task": "learns each rater's own vote as a separate task, and averages the predictions.",
    "shared_rater": "learns one score from every vote, allowing for how strict each rater is.",
}


def write_reports(summary: Json, root: Path, folder: Path) -> None:
    """Write report.html, tables.md and tables.tex to `folder`. Runs lie under `root`."""
    cells = {
        cell["label"]: {
            "verdict": cell["verdict"],
            "forest": study_plots.forest(summary, cell),
            "tables": study_tables.cell_tables(summary, cell),
            "fairness": study_tables.fairness_table(cell),
        }
        for cell in summary["cells"]
    }
    context = {
        "summary": summary,
        "metric": NAMES[summary["metric"]],
        "cells": cells,
        "described": {name: _METHODS[name] for name in summary["methods"] if name in _METHODS},
        "preview": study_tables.PREVIEW,
        "commands": {data["name"]: _next_steps(data, root) for data in summary["data_sets"]},
        "curves": study_plots.curves(summary),
        "axis_tables": study_tables.axis_tables(summary),
        "paper": study_paper,
    }
    tables = study_tables.all_tables(summary)
    render_page("study.html", folder / "report.html", **context)
    write_text(folder / "tables.md", "\n".join(map(study_tables.markdown, tables)))
    write_text(folder / "tables.tex", "\n".join(map(study_tables.latex, tables)))


def print_summary(summary: Json, root: Path) -> None:
    """The main tables, then the verdict, which is what stays on the screen."""
    narrow = sys.stdout.isatty() and shutil.get_terminal_size().columns < 140
    deciding = {data["cell"] for data in summary["data_sets"]}
    tables = (
        []
        if narrow
        else study_tables.axis_tables(summary)[: len({c["data"] for c in summary["cells"]})]
    )
    for cell in (cell for cell in summary["cells"] if narrow or cell["label"] in deciding):
        if summary["trials"] and not narrow:
            tables.append(study_tables.selection_table(summary, cell))
        tables += study_tables.methods_tables(summary, cell, brief=narrow)
    for table in tables:
        print_table(table.title, table.names, table.rows)
    print_text(tables[-1].note, style="dim")
    for failure in summary["failures"]:
        print_text(f"Failed: {failure['label']}: {failure['error']}")
    for data in summary["data_sets"]:
        print_text()
        simulated = " (simulated data)" * data["simulated"]
        print_text(f"{data['cell']}{simulated}: {data['verdict']['sentence']}", style="bold")
        print_text(data["verdict"]["reason"])
        for command in _next_steps(data, root):
            print_text(f"  {command}")
    print_text()
    if summary["preview"]:
        print_text(study_tables.PREVIEW)
    print_text(f"Report: {root / 'report.html'}")


def _next_steps(data: Json, root: Path) -> list[str]:
    if not (best := data["best_run"]):
        return []
    run, steps = root / best["run"], []
    if not best["has_checkpoint"]:
        settings, run = run / "settings.json", root / f"retrained-{run.name}"
        steps.append(["fit", "--config", settings, "--trainer.default_root_dir", run])
    steps += [["evaluate", run], ["export", run, "--out", "bundle"]]
    return [shlex.join(["marginal-abuse", *map(str, step)]) for step in steps]
