"""A study's plan, state and results, as sentences, tables and files.

An *axis* is a setting that the study varies, and a *cell* is one data set with one value on each
axis. A *gain* is by how much a method beats the baseline method, signed so that more is better. A
*trial* is a run in a search for a method's best settings.
"""

import platform
import shlex
import shutil
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import polars as pl

from marginal_abuse import __version__, reports
from marginal_abuse.errors import UserError
from marginal_abuse.files import as_json, replacing_files, write_json, write_text
from marginal_abuse.migrations import Stored, version_of
from marginal_abuse.presets import fixed_data
from marginal_abuse.reports import Finding, Table, markdown_text, signed
from marginal_abuse.stats.bootstrap import LEAST_UNITS
from marginal_abuse.study import plots
from marginal_abuse.study.comparison import (
    Comparison,
    MethodScores,
    axis_effects,
    deciding_cells,
)
from marginal_abuse.study.config import METRICS, spell
from marginal_abuse.study.plan import FIGURES, Cell, Run, count_trainings
from marginal_abuse.study.statistics import ALPHA, SMALLEST_USEFUL_GAIN, Gain, Spread
from marginal_abuse.study.store import STATES, Store
from marginal_abuse.tables import write_table

_FIXED = fixed_data(__file__)
_PREVIEW = _FIXED["preview"]

Row = dict[str, object]  # of a table: each cell by its column's name
# On the public data sets, half of a gain's interval is about this figure over the square root of
# the number of items (for PR AUC and ROC AUC, of the items in the rarer class).
_WIDTHS = {"pr_auc": 0.5, "roc_auc": 0.25, "cross_entropy": 0.3}


@dataclass(eq=False)
class StudyResult:
    """What `compare` returns.

    Attributes:
        verdict: One sentence for the whole study.
        table: A row for each method in each cell: `data` (the cell's label), `method`, and its test
            `pr_auc`, `roc_auc` and `cross_entropy`. With gold labels, also `gold_pr_auc` and so on.
            For a dry run or a status, it counts runs instead.
        run: The folder of the first data set's recommended model.
        summary: What summary.json holds.
        shown: What `show` prints.
        exit_status: The command's: 1 if some runs failed.
    """

    verdict: str
    table: pl.DataFrame
    run: Path | None = None
    summary: Stored = field(default_factory=dict)
    shown: Sequence[Table | Finding | str] = ()
    exit_status: int = 0

    def __repr__(self) -> str:
        with pl.Config(tbl_hide_column_data_types=True, float_precision=3, tbl_rows=20):
            return f"{self.verdict}\n{self.table}" + (f"\nRun: {self.run}" if self.run else "")

    def show(self) -> None:
        """Print the main tables, then the verdict, which is what stays on the screen."""
        reports.print_parts(*self.shown)


# Before there are results


def outlook(cells: list[Cell]) -> list[str]:
    """Return lines that name the encoder, and say how small a gain each data set can show."""
    metric = cells[0].study.metric
    lines = [f"Encoder: {', '.join(_encoder_names(cells))}."]
    if any(cell.frozen for cell in cells):
        lines.append(_PREVIEW)
    for data in dict.fromkeys(cell.data for cell in cells):
        counts = data.gold_counts if data.gold_counts.n_items else data.counts
        splits = f"{data.n_folds} folds" if data.n_folds else "one split"
        evidence = counts.n_items if metric == "cross_entropy" else counts.n_rarer
        least = _WIDTHS[metric] / max(evidence, 1) ** 0.5
        lines.append(
            f"{data.label}: {splits}, with {counts.n_items:,} items to judge by. A gain smaller "
            f"than about {least:.1g} {METRICS[metric]} cannot be told from luck, and it may take "
            "twice that."
        )
    return lines


def dry_run(cells: list[Cell]) -> StudyResult:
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


# The verdict in words


def _verdict(comparison: Comparison) -> Stored:
    """Return a cell's verdict as summary.json holds it, with all that qualifies it.

    The keys are those of `_worded`, and `preview`: whether an encoder was frozen. If gold labels
    decide, `by_vote` holds what `_worded` gives against the raters' vote.
    """
    cell = comparison.cell
    scores = comparison.deciding
    run = comparison.chosen
    verdict = _worded(scores)
    if cell.frozen:
        verdict["sentence"] = f"Preview only. {verdict['sentence']}"
    if run and run.varied.get("data.soft"):  # "keep" alone would hide that change
        verdict["sentence"] += " Train it on soft targets."
    if scores is comparison.gold:
        verdict["by_vote"] = by_vote = _worded(comparison.vote)
        verdict["reason"] += (
            " Judged against the raters' vote instead, the choice would be "
            f"{by_vote['recommended']} ({by_vote['sureness']})."
        )
    elif cell.data.gold_counts.n_items and scores.gains:
        verdict["reason"] += (
            " The raters' vote is the judge here, because the tested gold items have only "
            f"{cell.data.gold_counts.n_rarer} in their rarer class, and {LEAST_UNITS} are needed."
        )
    return verdict | {"preview": cell.frozen}


def _worded(scores: MethodScores) -> Stored:
    """Return the fields of the `Verdict` as a dict, with three more keys.

    `sentence` is the advice, `reason` gives the figures behind it, and `judged_on` names the items
    that judge: `gold`, `labelled` or `test`.
    """
    verdict = scores.verdict
    study = scores.cell.study
    baseline = _called(study.baseline)
    if verdict.rival and verdict.sureness:
        switch = verdict.recommended == verdict.rival
        advice = _FIXED["for_rival" if switch else "for_baseline"][verdict.sureness]
        least = f"{SMALLEST_USEFUL_GAIN[study.metric]} {study.metric_name}"
        sentence = advice.format(baseline=baseline, rival=verdict.rival, least=least)
        reason = _reason(scores, verdict.rival)
    else:
        missing = "any other method" if study.baseline in scores.test else baseline
        sentence = f"No verdict: the runs of {missing} did not finish."
        reason = "Fix what the failed runs report, then run the same command again."
    return vars(verdict) | {"judged_on": scores.judged_on, "sentence": sentence, "reason": reason}


def _reason(scores: MethodScores, rival: str) -> str:
    """Return sentences with the figures behind the advice, and what would settle any doubt.

    `rival` is the strongest method apart from the baseline.
    """
    cell = scores.cell
    items = scores.judged_on
    baseline = cell.study.baseline
    metric = cell.study.metric
    gain = scores.gains[rival][metric]
    text = (
        f"On {'all' if items == 'labelled' else 'the'} {len(scores.items):,} {items} items, "
        f"{rival} has a {METRICS[metric]} of {scores.figures[rival]:.3f}, and {_called(baseline)} "
        f"has {scores.figures[baseline]:.3f}."
    )
    if scores.verdict.recommended == baseline:
        text = f"The strongest other method is {rival}. {text}"
    if gain.low is not None and gain.high is not None:
        text += (
            f" That is a gain of {gain.value:+z.3f}, and allowing for luck it lies between "
            f"{gain.low:+.3f} and {gain.high:+.3f}."
        )
        if 0 < gain.low <= gain.high < SMALLEST_USEFUL_GAIN[metric]:
            text += " The gain is real, but too small to matter much."
    elif len(cell.runs) == len(cell.study.methods) and not cell.runs[0].deterministic:
        text += " One seed cannot tell a gain from luck. Run two or more seeds to find out."
    else:
        text += (
            " Too few of these items are in the rarer class (usually the abusive one) to say how "
            "much of the difference is luck."
        )
    if validation := scores.validation:
        text += (
            f" On the validation items they have {validation[rival]:.3f} and "
            f"{validation[baseline]:.3f}."
        )
    if more := scores.verdict.more_items:
        text += (
            f" If the gain stays this size, about {more:,} more {items} items would settle the "
            "question."
        )
        if (gain.training_share or 0) > 0.5:
            text += (
                " Much of the uncertainty comes from training, which differs from run to run, so "
                "more --seeds would help as well."
            )
        elif validation:
            text += " --folds 3 would test every item that you already have."
    return text


def _called(method: str) -> str:
    """Return a method's name for use in a sentence, where `majority` is "majority vote"."""
    return "majority vote" if method == "majority" else method


def _next_steps(comparison: Comparison) -> list[str]:
    """Return the commands that evaluate and export the chosen run, after training it if need be."""
    if not (run := comparison.chosen):
        return []
    folder = shlex.quote(str(run.folder))
    steps = []
    if not run.folder.best.is_file():
        settings = shlex.quote(str(run.folder.settings))
        folder = shlex.quote(f"{run.cell.store.root}/retrained-{run.key}")
        steps = [f"marginal-abuse fit --config {settings} --out {folder}"]
    return [
        *steps,
        f"marginal-abuse evaluate {folder}",
        f"marginal-abuse export {folder} --out bundle",
    ]


# Tables


def _cell_tables(comparison: Comparison) -> list[Table]:
    """Return a cell's tables, in the order in which they are shown.

    They are the search's, the methods against gold labels, the methods against the raters' vote,
    and each question's figures. Only the one against the vote is always there.
    """
    cell = comparison.cell
    questions: dict[str, Row] = {}
    tables = [_search_table(comparison)] if cell.trials else []
    tables += [
        _methods_table(comparison, scores)
        for scores in (comparison.gold, comparison.vote)
        if scores
    ]
    for result in comparison.results:
        for question, figures in result.questions.items():
            name = question if figures["judged"] else f"{question} (too few positives)"
            row = questions.setdefault(question, {"Question": name})
            row[f"#{result.method}"] = figures[cell.study.metric]
    if questions:
        note = (
            "Each figure is the mean of a method's runs. The methods are compared on the mean over "
            "these questions. A question with fewer than five positive or five negative test items "
            "is left out of that mean. For classes and grades, PR AUC and ROC AUC are the mean "
            "over each class, or over each 'at least this grade'."
        )
        title = f"{cell.title}: test {cell.study.metric_name} for each question"
        tables.append(Table.of(title, questions.values(), note))
    return tables


def _methods_table(comparison: Comparison, scores: MethodScores) -> Table:
    """Return a table with a row for each method, against the kind of label that `scores` has.

    Its columns are the number of runs, the validation figure if that picks the rival, each test
    metric, and the gain in two metrics.
    """
    study = comparison.study
    rows: dict[str, Row] = {
        method: {"Method": method, "#Runs": "failed"} for method in study.methods
    }
    for result in comparison.results:
        row = rows[result.method]
        gains = scores.gains.get(result.method)
        diverged = f"{result.n_runs} ({result.n_diverged} diverged)"
        row["#Runs"] = diverged if result.n_diverged else result.n_runs
        if scores.validation:
            row[f"#Validation {study.metric_name}"] = _spread(result.val[study.metric])
        for metric, figure in scores.test[result.method].items():
            text = _spread(figure)
            if gains and (p := gains[metric].t_test_p) is not None and p < ALPHA:
                text += "*"
            row[f"#Test {METRICS[metric]}"] = text
        for metric in study.shown_metrics:
            row[f"#Gain in {METRICS[metric]}"] = gains and _gain(gains[metric])

    note = _FIXED["folds_note" if scores.judged_on == "labelled" else "seeds_note"]
    if any(result.n_diverged for result in comparison.results):
        note += " A run whose training broke down (diverged) counts as a model that learnt nothing."
    against = "gold labels" if scores is comparison.gold else "the raters' majority vote"
    title = f"{comparison.cell.title}: judged against {against}"
    return Table.of(title, rows.values(), f"{note} {_FIXED['gain_note']}")


def _search_table(comparison: Comparison) -> Table:
    """Return a table of the search, with a row for each method.

    It has the chosen settings, the best trial's validation figure, the gap from that to test and,
    on one split, the best seed's test figures.
    """
    study = comparison.study
    rows = []
    for result in comparison.results:
        row: Row = {"Method": result.method, "Chosen settings": "every trial failed"}
        if search := result.search:
            row["Chosen settings"] = ", ".join(map("=".join, search.settings.items()))
            row["#Best trial"] = search.val
            row["#Gap"] = signed(search.gap)
        if best := result.best_run:
            row |= {f"#Best seed's {METRICS[metric]}": best["test"][metric] for metric in METRICS}
        rows.append(row)
    note = (
        f"Each method had {study.trials} trials on each split or fold. The gap is its mean "
        f"{study.metric_name} on the test items minus its best trial's on validation. A method "
        "that falls much further than the others only suited the validation items by chance. The "
        "best seed is the one that did best on validation, and its figures are on the test items."
    )
    return Table.of(f"{comparison.cell.title}: from validation to test", rows, note)


def _spread(figure: Spread) -> str:
    """Return `0.812 (0.004)`: a mean, and its standard deviation if it has one."""
    mean = reports.number(figure.mean)
    return mean if figure.sd is None else f"{mean} ({figure.sd:.3f})"


def _gain(gain: Gain) -> reports.Cell:
    """Return a table's cell for a gain and its interval."""
    interval = "" if gain.low is None else f"{signed(gain.low)} to {signed(gain.high)}"
    return reports.Cell(signed(gain.value), interval)


def _encoder_names(cells: list[Cell]) -> list[str]:
    """Return the names of the encoders that the study's runs have."""
    return sorted({run.config["model.encoder"] for cell in cells for run in cell.runs})


# A whole study's results


def _data_set_json(comparison: Comparison) -> Stored:
    """Return a data set's entry in summary.json, given the comparison whose verdict counts.

    It has the data's `name`, `source`, `fingerprint` and `Data.facts`, and the number of `folds`.
    `train`, `val`, `test`, `tested` and `gold` are `Counts` of items. `cell` is the label of the
    deciding cell, and `verdict` is from `_verdict`. `best_run` is the run to ship, or None.
    """
    data = comparison.cell.data
    run = comparison.chosen
    return {
        "name": data.label,
        "source": data.source.with_defaults(),
        "fingerprint": data.ordinary.fingerprint,
        **data.facts,
        **data.ordinary.counts,
        "folds": data.n_folds,
        "tested": data.counts,
        "gold": data.gold_counts if data.gold_counts.n_items else None,
        "cell": comparison.cell.label,
        "verdict": _verdict(comparison),
        "best_run": run
        and {
            "method": run.method,
            "seed": run.seed,
            "run": run.path,
            "has_checkpoint": run.folder.best.is_file(),
        },
    }


def _run_table(runs: list[Run]) -> pl.DataFrame:
    """Return a row for each run, or for each trial. A failed one has its error and no figures.

    The columns are `data`, `method`, each axis, `seed` or `trial`, `status`, each split's figures
    (such as `val_pr_auc`), each searched setting, the folder as `run`, and `error`. `fold` (from 1)
    and `frozen_preview` are there if any run needs them.
    """
    rows = []
    for run in runs:
        cell = run.cell
        finished = run.folder.finished
        row: Row = {"data": cell.data.name, "method": run.method, **cell.axes}
        row |= {"trial": run.trial} if run.trial else {"seed": run.seed}
        row["fold"] = None if run.fold is None else run.fold + 1
        row["frozen_preview"] = run.frozen
        row["status"] = "finished" if finished else "failed"
        for split in run.splits:
            for name in FIGURES:
                row[f"{split}_{name}"] = run.metrics[split][name] if finished else None
        for name in cell.study.space:
            row[name] = spell(run.varied[name]) if name in run.varied else None
        rows.append(row | {"run": run.path, "error": run.folder.error})
    table = pl.DataFrame(rows, infer_schema_length=None)
    return table.drop(name for name in ("fold", "frozen_preview") if not any(table[name]))


class Report:
    """The results of a whole study, given each cell's comparison.

    Attributes:
        deciding: For each data set, the comparison whose verdict counts.
        effects: What each value of each axis gains over the first.
        axis_tables: The tables that compare the cells, if there are axes.
    """

    def __init__(self, comparisons: list[Comparison]) -> None:
        self.comparisons = comparisons
        self.deciding = deciding_cells(comparisons)
        self.cells = [comparison.cell for comparison in comparisons]
        self.study = comparisons[0].study
        self.preview = any(cell.frozen for cell in self.cells)
        self.effects = axis_effects(comparisons)
        self.axis_tables = self._axis_tables() if self.study.axes else []

    def publish(self, command: str) -> StudyResult:
        """Write the results, under the study's name and at the folder's top, and return them.

        `command` is what the report shows as the way to repeat the study.
        """
        summary = self._summary(command)
        store = self.cells[0].store
        chosen = [comparison.chosen for comparison in self.deciding]
        for run in chosen:
            if run and run.folder.best.is_file():
                run.folder.keep()  # the report points to it
        subfolder = store.study_folder(self.study.name)
        with replacing_files(store.root, ["trials.csv", f"{subfolder}/trials.csv"]) as scratch:
            self._write(summary, scratch / subfolder)
            shutil.copytree(scratch / subfolder, scratch, dirs_exist_ok=True)
        failures = summary["failures"]
        return StudyResult(
            summary["verdict"],
            self._method_frame(),
            chosen[0].folder.path if chosen[0] else None,
            summary,
            self._for_the_terminal(failures),
            int(any(not failure["trial"] for failure in failures)),
        )

    def _write(self, summary: Stored, folder: Path) -> None:
        """Write the summary, the CSV files, the tables and the page."""
        write_json(folder / "summary.json", summary)
        runs = [run for cell in self.cells for run in cell.runs]
        write_table(_run_table(runs), folder / "results.csv")
        if trials := [run for cell in self.cells for run in cell.trials]:
            write_table(_run_table(trials), folder / "trials.csv")
        tables = [*self.axis_tables]
        for comparison in self.comparisons:
            tables += _cell_tables(comparison)
        markdown = (
            f"### {markdown_text(each.title)}\n\n{each.markdown()}\n\n{markdown_text(each.note)}\n"
            for each in tables
        )
        write_text(folder / "tables.md", "\n".join(markdown))
        write_text(folder / "tables.tex", "\n".join(map(Table.latex, tables)))
        reports.render_page(
            "study.html",
            folder / "report.html",
            summary=summary,
            report=self,
            tables_of=_cell_tables,
            next_steps=_next_steps,
            plots=plots,
            preview=_PREVIEW,
        )

    def _summary(self, command: str) -> Any:
        """Return what summary.json holds, as a dict of plain values with the keys written below."""
        study = self.study
        cells = self.cells
        summary = {
            **version_of("study"),
            "name": study.name,
            "verdict": self._headline(),
            "data_sets": [*map(_data_set_json, self.deciding)],
            "metric": study.metric,
            "baseline": study.baseline,
            "methods": list(study.methods),
            "seeds": max(cell.seeds for cell in cells),
            "preview": self.preview,
            "axes": {axis: [*map(spell, values)] for axis, values in study.axes.items()},
            "trials": study.trials,
            "encoders": _encoder_names(cells),
            "cells": [
                {
                    "label": comparison.cell.label,
                    "data": comparison.cell.data.name,
                    "axes": comparison.cell.axes,
                    "folds": comparison.cell.data.n_folds,
                    "verdict": _verdict(comparison),
                    "methods": comparison.results,
                }
                for comparison in self.comparisons
            ],
            "axis_effects": self.effects,
            "failures": [
                {"label": run.label, "run": run.path, "error": run.folder.error, "trial": run.trial}
                for cell in cells
                for run in (*cell.runs, *cell.trials, cell.final)
                if run and not run.folder.finished
            ],
            "command": command,
            "versions": {"marginal-abuse": __version__, "python": platform.python_version()}
            | {name: metadata.version(name) for name in _FIXED["libraries"]},
        }
        return as_json(summary)

    def _headline(self) -> str:
        """Return one sentence for all of the data sets."""
        if len(self.deciding) == 1:
            return _verdict(*self.deciding)["sentence"]
        advice = defaultdict(list)
        for comparison in self.deciding:
            verdict = comparison.verdict
            advice[verdict.recommended, verdict.sureness].append(comparison.cell.data.label)
        text = "; ".join(
            f"use {_called(method)} on {' and '.join(data)} ({sureness})"
            if method
            else f"no verdict on {' and '.join(data)}"
            for (method, sureness), data in advice.items()
        )
        text = f"{text[0].upper()}{text[1:]}."
        return f"Preview only. {text}" if self.preview else text

    def _axis_tables(self) -> list[Table]:
        """Return a table of each cell's figures and verdict, then one of each axis's gains."""
        study = self.study
        cells = []
        by_axis = defaultdict(list)
        preview = " (frozen preview)" if self.preview else ""
        for comparison in self.comparisons:
            row: Row = {"Data": comparison.cell.data.name, **comparison.cell.axes}
            for method in study.methods:
                figures = comparison.vote.test.get(method)
                row[f"#{method}"] = _spread(figures[study.metric]) if figures else "failed"
            cells.append(row | {"Verdict": comparison.verdict.recommended})
        for effect in self.effects:
            title = f"Gain in test {study.metric_name} over {effect.axis}={effect.against}{preview}"
            p = "<0.001" if effect.p is not None and effect.p < 0.001 else effect.p
            by_axis[title].append([effect.cell, effect.method, _gain(effect), p])
        header = ["Setting", "Method", "#Gain (95% interval)", "#p"]
        overview = f"Test {study.metric_name} in each setting{preview}"
        return [Table.of(overview, cells, _FIXED["settings_note"])] + [
            Table(title, header, rows, _FIXED["effects_note"]) for title, rows in by_axis.items()
        ]

    def _method_frame(self) -> pl.DataFrame:
        """Return `StudyResult.table`: `data`, `method`, each test metric, and any `gold_METRIC`."""
        rows = []
        for comparison in self.comparisons:
            for method, figures in comparison.vote.test.items():
                row = {name: figures[name].mean for name in METRICS}
                if gold := comparison.gold:
                    row |= {f"gold_{name}": gold.test[method][name].mean for name in METRICS}
                rows.append({"data": comparison.cell.label, "method": method, **row})
        return pl.DataFrame(rows)

    def _for_the_terminal(self, failures: list[Any]) -> list[Table | Finding | str]:
        """Return the main tables, any failures, and each data set's verdict with what to do.

        `failures` is the summary's list of that name.
        """
        tables = self.axis_tables[:1]
        for comparison in self.deciding:
            tables += _cell_tables(comparison)
        if sys.stdout.isatty() and shutil.get_terminal_size().columns < 140:
            name = self.study.metric_name
            brief = ["Data", "Method", "Question", "Chosen settings", "Verdict", *self.study.axes]
            brief += [f"Test {name}", f"Gain in {name}", *self.study.methods]
            tables = [table.only(brief) for table in tables]
        shown: list[Table | Finding | str] = [*tables, tables[-1].note]
        if failures:
            shown += [f"Failed: {failure['label']}: {failure['error']}" for failure in failures]
            shown.append("The same command tries the failed runs again.")
        for comparison in self.deciding:
            cell = comparison.cell
            verdict = _verdict(comparison)
            name = f"{cell.label} (simulated data)" if cell.data.facts["simulated"] else cell.label
            shown += ["", Finding("note", f"{name}: {verdict['sentence']}", verdict["reason"])]
            shown += [f"  {step}" for step in _next_steps(comparison)]
        if self.preview:
            shown += ["", _PREVIEW]
        return [*shown, "", f"Report: {cell.store.root / 'report.html'}"]
