"""What a study shows before it has results: its runs, their state, and what it can detect."""

from collections import defaultdict

import polars as pl

from marginal_abuse.errors import UserError
from marginal_abuse.reports import Table
from marginal_abuse.study.config import METRICS
from marginal_abuse.study.plan import Cell, Run, count_trainings
from marginal_abuse.study.report import PREVIEW, StudyResult, encoder_names
from marginal_abuse.study.store import STATES, Store

# On the public data sets, half of a gain's interval is about this figure over the square root of
# the number of items (for PR AUC and ROC AUC, of the items in the rarer class).
_WIDTHS = {"pr_auc": 0.5, "roc_auc": 0.25, "cross_entropy": 0.3}


def outlook(cells: list[Cell]) -> list[str]:
    """Return lines that name the encoder, and say how small a gain each data set can show."""
    metric = cells[0].study.metric
    lines = [f"Encoder: {', '.join(encoder_names(cells))}."]
    if any(cell.frozen for cell in cells):
        lines.append(PREVIEW)
    for data in dict.fromkeys(cell.data for cell in cells):
        counts = data.gold_counts if data.gold_counts.n_items else data.counts
        splits = f"{data.n_folds} folds" if data.n_folds else "one split"
        evidence = counts.n_items if metric == "cross_entropy" else counts.n_rarer
        least = _WIDTHS[metric] / max(evidence, 1) ** 0.5
        lines.append(
            f"{data.label}: {splits}, with {counts.n_items:,} items to judge by. A gain smaller "
            f"than about {least:.1g} {METRICS[metric]} cannot be told from luck."
        )
    return lines


def plan(cells: list[Cell]) -> StudyResult:
    """Return the result of a dry run: how many runs each method has, and how many are to train.

    Its table has the columns Data, Method, Runs, Finished and To train. With a search, Trials takes
    the place of the last two.
    """
    study = cells[0].study
    rows = []
    lacking: dict[str, Run] = {}
    for cell in cells:
        for method in study.methods:
            runs = [run for run in cell.runs if run.method == method]
            unfinished = {run.key: run for run in runs if run.folder.state() != "finished"}
            counts = {
                "#Finished": len(runs) - len(unfinished),
                "#To train": len(unfinished.keys() - lacking),
            }
            if study.trials:  # which runs have finished is known only after the search
                counts = {"#Trials": study.trials * len(cell.data.tested)}
            rows.append({"Data": cell.label, "Method": method, "#Runs": len(runs), **counts})
            lacking |= unfinished
    total = f"{count_trainings([*lacking.values()]):,} runs to train in {cell.store.root}."
    title = " ".join([f"At most {total}" if study.trials else total, *outlook(cells)])
    table = Table.of(title, rows)
    return StudyResult(title, pl.DataFrame(table.rows, table.names, orient="row"), shown=[table])


def status(store: Store) -> StudyResult:
    """Return the state of each study that was started in a folder. No data or config is read.

    The result's table has `data`, `method`, and the number of runs in each of `STATES`.
    """
    tables = []
    failures = []
    every_row = []
    header = ["Data", "Method", *(f"#{state.capitalize()}" for state in STATES)]
    for saved_plan in store.plans():
        states = defaultdict(list)
        try:
            for run in saved_plan["runs"]:
                folder = store.run(run["key"])
                states[run["cell"], run["method"]].append(folder.state())
                if folder.error:
                    failures.append(f"Failed: {run['label']}: {folder.error} (see {folder.log})")
            n_finished = sum(run_states.count("finished") for run_states in states.values())
            title = f"{saved_plan['name']}: {n_finished:,} of {saved_plan['total']:,} runs finished"
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"A plan.json in {store.root} is damaged ({error!r}).") from error
        rows = [[*pair, *map(run_states.count, STATES)] for pair, run_states in states.items()]
        tables.append(Table(title, header, rows))
        every_row += rows
    verdict = "; ".join(table.title for table in tables)
    verdict = verdict or f"No study has been started in {store.root}."
    frame = pl.DataFrame(every_row, ["data", "method", *STATES], orient="row")
    return StudyResult(verdict, frame, shown=[*tables, *failures] or [verdict])
