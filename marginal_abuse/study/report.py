"""What a study shows: its plan, its state, and its results as sentences, tables and files."""

import json
import math
import platform
import shlex
import shutil
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import polars as pl

from marginal_abuse import __version__
from marginal_abuse.errors import UserError
from marginal_abuse.files import replacing_files, write_json, write_text
from marginal_abuse.migrations import version_of
from marginal_abuse.reports import Cell as TableCell
from marginal_abuse.reports import (
    Finding,
    Table,
    markdown_text,
    number,
    print_text,
    render_page,
    signed,
)
from marginal_abuse.stats.bootstrap import LEAST_UNITS
from marginal_abuse.study import plots
from marginal_abuse.study.comparison import Comparison, MethodScores, axis_effects, deciding_cells
from marginal_abuse.study.config import METRICS, Study, spell
from marginal_abuse.study.plan import Cell, Run, cell_label, count
from marginal_abuse.study.statistics import (
    ALPHA,
    CONFIRMED,
    LIKELY,
    NO_DIFFERENCE,
    SMALLEST_USEFUL_GAIN,
    TOO_LITTLE,
    Gain,
    Spread,
    spread,
)
from marginal_abuse.study.store import STATES, Store
from marginal_abuse.tables import write_table

_FIGURES = (*METRICS, "f1", "accuracy")
_LIBRARIES = ("torch", "lightning", "transformers", "crowd-kit", "optuna", "numpy", "scipy")
# On the public data sets, half of a gain's interval is about this figure over the square root of
# the number of items (for PR AUC and ROC AUC, of the items in the rarer class).
_WIDTHS = {"pr_auc": 0.5, "roc_auc": 0.25, "cross_entropy": 0.3}
_PREVIEW = (
    "This is a preview: the language model is left as it is (frozen), and only each method's "
    "last layer is trained. It misses gains that need full training, and its model is usually "
    "weaker. Leave out --frozen for the full answer."
)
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
_ADVICE_FOR_THE_BASELINE = {
    CONFIRMED: "Keep {baseline}: it beats every other method by more than luck can explain.",
    LIKELY: "Keep {baseline}: it is likely the best, though luck could explain its lead.",
    NO_DIFFERENCE: "Keep {baseline}: no other method is better by as much as {least} {metric}.",
    TOO_LITTLE: "Use {baseline} for now: it is ahead, but there is too little data to tell.",
}
_ADVICE_FOR_A_RIVAL = {
    CONFIRMED: "Switch to {rival}: it beats {baseline} by more than luck can explain.",
    LIKELY: "Use {rival}: it likely beats {baseline}, though luck could explain its lead.",
    TOO_LITTLE: "Use {rival}: it is the best bet, but there is too little data to tell whether it "
    "beats {baseline}.",
}


@dataclass(frozen=True, eq=False, repr=False)
class StudyResult:
    """What `compare` returns.

    Attributes:
        verdict: One sentence for the whole study.
        table: A row for each method in each cell.
        run: The folder of the first data set's recommended model.
        summary: What summary.json holds.
        shown: What `show` prints.
        exit_status: The command's: 1 if some runs failed.
    """

    verdict: str
    table: pl.DataFrame
    run: Path | None = None
    summary: dict[str, Any] = field(default_factory=dict)
    shown: Sequence[Table | Finding | str] = ()
    exit_status: int = 0

    def __repr__(self) -> str:
        with pl.Config(tbl_hide_column_data_types=True, float_precision=3, tbl_rows=20):
            return f"{self.verdict}\n{self.table}" + (f"\nRun: {self.run}" if self.run else "")

    def show(self) -> None:
        """Print the main tables, then the verdict, which is what stays on the screen."""
        for part in self.shown:
            if isinstance(part, Table):
                part.show()
            elif isinstance(part, Finding):
                print_text(f"{part.topic}: {part.headline}", style="bold")
                print_text(part.detail)
            else:
                print_text(part)


# Before and during training


def outlook(cells: list[Cell]) -> list[str]:
    """Return lines that name the encoder, and say how small a gain each data set can show."""
    metric = cells[0].study.metric
    runs = [run for cell in cells for run in cell.make_runs()]
    lines = [f"Encoder: {', '.join(_encoders(runs))}."]
    if any(run.frozen for run in runs):
        lines.append(_PREVIEW)
    for data in dict.fromkeys(cell.data for cell in cells):
        counts = count(data.judging())
        what = f"one split, which tests {counts.n_items:,} items"
        if data.folds:
            what = f"{len(data.folds)} folds, which test all {data.facts['n_items']:,} items"
        if data.gold_counts.n_items:
            counts = data.gold_counts
            what += f", {counts.n_items:,} of them with gold labels"
        if counts.n_positive is not None:
            what += f" ({counts.n_positive:,} positive)"
        evidence = counts.n_items if metric == "cross_entropy" else counts.n_rarer
        lines.append(
            f"{data.label}: {what}. With this much data, a gain smaller than about "
            f"{_WIDTHS[metric] / math.sqrt(evidence or 1):.1g} {METRICS[metric]} cannot be told "
            "from luck."
        )
    return lines


def plan(cells: list[Cell], store: Store) -> StudyResult:
    """Return the result of a dry run: how many runs each method has, and how many are to train."""
    study, rows = cells[0].study, []
    lacking: dict[str, Run] = {}
    for cell in cells:
        planned = cell.make_runs()
        for method in study.methods:
            runs = [run for run in planned if run.method == method.name]
            left = {run.key: run for run in runs if run.folder.state() != "finished"}
            row = {"Data": cell.label, "Method": method.name, "#Runs": len(runs)}
            if study.trials:  # which runs have finished is known only after the search
                row["#Trials"] = study.trials * len(cell.folds)
            else:
                row |= {"#Finished": len(runs) - len(left), "#To train": len(left.keys() - lacking)}
            rows.append(row)
            lacking |= left
    n_trials = study.trials * sum(not run.repeat for run in lacking.values())
    n_finals = len({run.cell.data for run in lacking.values() if run.cell.data.folds})
    total = f"{len(lacking) + n_trials + n_finals:,} runs to train in {store.root}."
    title = " ".join([f"At most {total}" if study.trials else total, *outlook(cells)])
    table = Table.of(title, rows)
    return StudyResult(title, pl.DataFrame(table.rows, table.names, orient="row"), shown=[table])


def status(store: Store) -> StudyResult:
    """Return the state of each study that was started in a folder. No data or config is read."""
    titles, rows, shown = [], [], list[Table | str]()
    for stored in store.plans():
        counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        failures = []
        try:
            for run in stored["runs"]:
                folder = store.run(run["key"])
                counts[run["cell"], run["method"]][folder.state()] += 1
                if folder.error is not None:
                    failures.append(f"Failed: {run['label']}: {folder.error} (see {folder.log})")
            n_finished = sum(states["finished"] for states in counts.values())
            titles.append(f"{stored['name']}: {n_finished:,} of {stored['total']:,} runs finished")
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"A plan.json in {store.root} is damaged ({error!r}).") from error
        own = [[*pair, *(states[state] for state in STATES)] for pair, states in counts.items()]
        header = ["Data", "Method", *(f"#{state.capitalize()}" for state in STATES)]
        shown += [Table(titles[-1], header, own), *failures]
        rows += own
    verdict = "; ".join(titles) or f"No study has been started in {store.root}."
    table = pl.DataFrame(rows, ["data", "method", *STATES], orient="row")
    return StudyResult(verdict, table, shown=shown or [verdict])


# The verdict in words


def _headline(deciding: list[Comparison]) -> str:
    """Return one sentence for all of a study's data sets."""
    if len(deciding) == 1:
        return _finding(deciding[0]).headline
    advice = defaultdict(list)
    for comparison in deciding:
        verdict = comparison.deciding.verdict
        advice[verdict.recommended, verdict.sureness].append(comparison.cell.data.label)
    text = "; ".join(
        f"use {_called(method)} on {' and '.join(data)} ({sureness})"
        if method
        else f"no verdict on {' and '.join(data)}"
        for (method, sureness), data in advice.items()
    )
    text = f"{text[0].upper()}{text[1:]}."
    return f"Preview only. {text}" if any(each.frozen for each in deciding) else text


def _finding(comparison: Comparison) -> Finding:
    """Return a cell's verdict in words, with all that qualifies it."""
    cell, scores, run = comparison.cell, comparison.deciding, comparison.chosen
    sentence, reason = _sentence(scores), _reason(scores, cell)
    if comparison.frozen:
        sentence = f"Preview only. {sentence}"
    if run and run.varied.get("data.soft"):  # "keep" alone would hide that change
        sentence += " Train it on soft targets."
    if scores is comparison.gold:
        by_vote = comparison.vote.verdict
        reason += (
            " Judged against the raters' vote instead, the choice would be "
            f"{by_vote.recommended} ({by_vote.sureness})."
        )
    elif cell.data.gold_counts.n_items and scores.gains:
        reason += (
            " The raters' vote is the judge here, because the tested gold items have only "
            f"{cell.data.gold_counts.n_rarer} in their rarer class, and {LEAST_UNITS} are needed."
        )
    topic = f"{cell.label} (simulated data)" if cell.data.facts["simulated"] else cell.label
    return Finding("note" if scores.gains else "problem", sentence, reason, topic)


def _sentence(scores: MethodScores) -> str:
    """Return the advice: which method to use, and how sure that is."""
    verdict, evidence = scores.verdict, scores.evidence
    baseline, metric = _called(evidence.baseline), evidence.metric
    if not verdict.sureness:
        missing = "any other method" if evidence.baseline in evidence.figures else baseline
        return f"No verdict: the runs of {missing} did not finish."
    advice = (
        _ADVICE_FOR_A_RIVAL if verdict.recommended == verdict.rival else _ADVICE_FOR_THE_BASELINE
    )
    return advice[verdict.sureness].format(
        baseline=baseline,
        rival=verdict.rival,
        least=SMALLEST_USEFUL_GAIN[metric],
        metric=METRICS[metric],
    )


def _reason(scores: MethodScores, cell: Cell) -> str:
    """Return the figures behind the advice, and what would settle an open question."""
    baseline, metric, figures, gains, n_items, validation, _ = scores.evidence
    if not (rival := scores.verdict.rival):
        return "Fix what the failed runs report, then run the same command again."
    gain, items = gains[rival], scores.judged_on
    parts = []
    if scores.verdict.recommended == baseline:
        parts.append(f"The strongest other method is {rival}.")
    parts.append(
        f"On {'all' if items == 'labelled' else 'the'} {n_items:,} {items} items, {rival} has a "
        f"{METRICS[metric]} of {figures[rival]:.3f}, and {_called(baseline)} has "
        f"{figures[baseline]:.3f}."
    )
    if gain.low is not None and gain.high is not None:
        parts.append(
            f"That is a gain of {gain.value:+z.3f}, and allowing for luck it lies between "
            f"{gain.low:+.3f} and {gain.high:+.3f}."
        )
        if 0 < gain.low <= gain.high < SMALLEST_USEFUL_GAIN[metric]:
            parts.append("The gain is real, but too small to matter much.")
    elif len(cell.seeds) == len(cell.folds) == 1 and not cell.runs[0].deterministic:
        parts.append("One seed cannot tell a gain from luck. Run two or more seeds to find out.")
    else:
        parts.append(
            "Too few of these items are in the rarer class (usually the abusive one) to say how "
            "much of the difference is luck."
        )
    if validation:
        parts.append(
            f"On the validation items they have {validation[rival]:.3f} and "
            f"{validation[baseline]:.3f}."
        )
    if more := scores.verdict.more_items:
        parts.append(
            f"If the gain stays this size, about {more:,} more {items} items would settle the "
            "question."
        )
        if (gain.training_share or 0) > 0.5:
            parts.append(
                "Much of the uncertainty comes from training, which differs from run to run, so "
                "more --seeds would help as well."
            )
        elif validation:
            parts.append("--folds 3 would test every item that you already have.")
    return " ".join(parts)


def _called(method: str) -> str:
    return "majority vote" if method == "majority" else method


def _next_steps(comparison: Comparison, root: Path) -> list[str]:
    """Return the commands that evaluate and export the chosen run, after training it if need be."""
    if not (run := comparison.chosen):
        return []
    folder, steps = run.folder.path, []
    if not run.folder.best.is_file():
        folder = root / f"retrained-{run.key}"
        steps.append(["fit", "--config", run.folder.settings, "--out", folder])
    steps += [["evaluate", folder], ["export", folder, "--out", "bundle"]]
    return [shlex.join(["marginal-abuse", *map(str, step)]) for step in steps]


# Tables


def _gain_metrics(study: Study) -> list[str]:
    """Return the metrics whose gains are shown. Cross-entropy needs fewest items, so it is one."""
    return [study.metric, "pr_auc" if study.metric == "cross_entropy" else "cross_entropy"]


def _title(comparison: Comparison, what: str) -> str:
    preview = " (frozen preview)" if comparison.frozen else ""
    return f"{comparison.cell.label}{preview}: {what}"


def _methods_tables(comparison: Comparison) -> list[Table]:
    """Return the methods against any gold labels, against the vote, and on each question."""
    standings = filter(None, [comparison.gold, comparison.vote])
    tables = [_methods_table(comparison, scores) for scores in standings]
    metric, rows = comparison.cell.study.metric, {}
    for method in comparison.runs:
        for question, figures in comparison.questions(method).items():
            name = question if figures["judged"] else f"{question} (too few positives)"
            rows.setdefault(question, {"Question": name})[f"#{method}"] = figures[metric]
    if rows:
        note = (
            "Each figure is the mean of a method's runs. The methods are compared on the mean over "
            "these questions. A question with fewer than five positive or five negative test items "
            "is left out of that mean. For classes and grades, PR AUC and ROC AUC are the mean "
            "over each class, or over each 'at least this grade'."
        )
        title = _title(comparison, f"test {METRICS[metric]} for each question")
        tables.append(Table.of(title, rows.values(), note))
    return tables


def _methods_table(comparison: Comparison, scores: MethodScores) -> Table:
    """Return each method's figures and gains, against one kind of label."""
    study, footnotes = comparison.cell.study, {}
    rows: dict[str, dict[str, object]] = {
        method.name: {"Method": method.name, "#Runs": "failed"} for method in study.methods
    }
    for method, runs in comparison.runs.items():
        row, gains = rows[method], scores.gains.get(method)
        row["#Runs"] = len(runs)
        if n_diverged := comparison.n_diverged(method):
            row["#Runs"] = f"{len(runs)} ({n_diverged} diverged)"
            footnotes["diverged"] = (
                " A run whose training broke down (diverged) counts as a model that has learnt "
                "nothing."
            )
        if scores.judged_on == "test":
            row[f"#Validation {METRICS[study.metric]}"] = _spread(comparison.validation[method])
        for metric, name in METRICS.items():
            text = _spread(scores.test[method][metric])
            if gains and (p := gains[metric].t_test_p) is not None and p < ALPHA:
                text += "*"
                footnotes["star"] = (
                    " A * marks a difference that is larger than the runs' own spread explains "
                    "(t-test, p < 0.05). It ignores the luck of the items, so the verdict does not "
                    "use it."
                )
            row[f"#Test {name}"] = text
        for metric in _gain_metrics(study):
            row[f"#Gain in {METRICS[metric]}"] = gains and _gain(gains[metric])

    note = "Each row is a method's mean over its runs, with their standard deviation in brackets."
    if scores.judged_on == "labelled":
        note = (
            f"The items were divided into {len(comparison.cell.folds)} parts, and each part was "
            "scored by a model that did not train on it. The figure in brackets is the standard "
            "deviation between those models."
        )
    note += (
        f" A gain says how much better a method is than {study.baseline}. A positive gain is "
        "always better, also in cross-entropy. If its 95% interval includes zero, the gain could "
        "be luck: of the items tested, of training, or of trying several methods"
    )
    if scores.judged_on == "test":
        note += " (the last does not apply to the method that was picked on validation)"
    against = "gold labels" if scores is comparison.gold else "the raters' majority vote"
    title = _title(comparison, f"judged against {against}")
    return Table.of(title, rows.values(), note + "." + "".join(footnotes.values()))


def _selection_table(comparison: Comparison) -> Table:
    """Return each method's best run, the search's choice, and the gap from validation to test."""
    cell, study, rows = comparison.cell, comparison.cell.study, []
    for method in comparison.runs:
        row: dict[str, object] = {"Method": method}
        if not cell.data.folds:
            best = comparison.best_run(method)
            row["#Best seed"] = str(best.seed)
            row |= {f"#Its test {name}": best.test[metric] for metric, name in METRICS.items()}
        row["#Gap"] = signed(comparison.gap(method))
        if search := comparison.search(method):
            settings = ", ".join(f"{name}={value}" for name, value in search.settings.items())
            row |= {"#Best trial": search.val, "#Gap from it": signed(search.gap)}
            row["Chosen settings"] = settings
        elif study.trials:
            row["Chosen settings"] = "every trial failed"
        rows.append(row)
    name = METRICS[study.metric]
    note = f"The gap is the mean {name} on the test items minus that on the validation items."
    if not cell.data.folds:
        note = f"The best seed is the run that did best on validation. {note}"
    if study.trials:
        each = " in each fold" if cell.data.folds else ""
        note += f" Each method had {study.trials} trials{each}, scored by validation {name}."
    note += (
        " If a method does much worse on test than the others do, it only suited the validation "
        "items by chance."
    )
    return Table.of(_title(comparison, "from validation to test"), rows, note)


def _cell_tables(comparison: Comparison) -> list[Table]:
    cell, tables = comparison.cell, _methods_tables(comparison)
    if cell.trials or (len(cell.seeds) > 1 and not cell.data.folds):
        tables.append(_selection_table(comparison))
    return tables


def _axis_tables(comparisons: list[Comparison], preview: str) -> tuple[list[Table], list[Table]]:
    """Return each data set's figures and verdicts by setting, and each axis's effects."""
    study = comparisons[0].cell.study
    name, by_data, by_axis = METRICS[study.metric], defaultdict(list), defaultdict(list)
    for comparison in comparisons if study.axes else ():
        test = comparison.vote.test
        by_data[comparison.cell.data.name].append(
            _spelt_axes(comparison.cell)
            | {f"#{method.name}": "failed" for method in study.methods}
            | {f"#{method}": _spread(test[method][study.metric]) for method in test}
            | {"Verdict": comparison.deciding.verdict.recommended}
        )
    for effect in axis_effects(comparisons):
        p = "<0.001" if effect.p is not None and effect.p < 0.001 else effect.p
        title = f"Gain in test {name} over {effect.axis}={effect.against}{preview}"
        by_axis[title].append([effect.cell, effect.method, _gain(effect), p])
    settings_note = (
        "Each figure is a method's mean over its runs, with their standard deviation in brackets. "
        "Each row's verdict is reached on its own."
    )
    effects_note = (
        "p is the chance that luck alone would give a difference this large, so a p below 0.05 "
        "speaks for a real one. Both p and the interval allow for trying several methods and "
        "values."
    )
    header = ["Setting", "Method", "#Gain (95% interval)", "#p"]
    return [
        Table.of(f"{data}{preview}: test {name} in each setting", rows, settings_note)
        for data, rows in by_data.items()
    ], [Table(title, header, rows, effects_note) for title, rows in by_axis.items()]


def _spread(figure: Spread) -> str:
    return number(figure.mean) + ("" if figure.sd is None else f" ({number(figure.sd)})")


def _gain(gain: Gain) -> TableCell:
    interval = "" if gain.low is None else f"{signed(gain.low)} to {signed(gain.high)}"
    return TableCell(signed(gain.value), interval)


def _spelt_axes(cell: Cell) -> dict[str, Any]:
    return {axis: spell(value) for axis, value in cell.axes.items()}


def _encoders(runs: list[Run]) -> list[str]:
    return sorted({str(run.config.get("model.encoder")) for run in runs})


# summary.json and the CSV files


def _summary(comparisons: list[Comparison], runs: list[Run], command: str) -> dict[str, Any]:
    """Return what summary.json holds, as plain values."""
    cells, deciding = [each.cell for each in comparisons], deciding_cells(comparisons)
    study = cells[0].study
    others = [run for cell in cells for run in (*cell.trials, cell.final) if run]
    summary = {
        **version_of("study"),
        "name": study.name,
        "verdict": _headline(deciding),
        "data_sets": [*map(_data_set_json, deciding)],
        "metric": study.metric,
        "baseline": study.baseline,
        "methods": [method.name for method in study.methods],
        "seeds": max(cell.seeds for cell in cells),
        "preview": any(run.frozen for run in runs),
        "axes": {axis: [*map(spell, values)] for axis, values in study.axes.items()},
        "trials": study.trials,
        "encoders": _encoders(runs),
        "cells": [
            {
                "label": each.cell.label,
                "data": each.cell.data.name,
                "axes": _spelt_axes(each.cell),
                "folds": len(each.cell.data.folds),
                "verdict": _verdict_json(each),
                "methods": [_method_json(each, method) for method in each.runs],
            }
            for each in comparisons
        ],
        "axis_effects": axis_effects(comparisons),
        "failures": [
            {"label": run.label, "run": run.path, "error": run.folder.error, "trial": run.trial}
            for run in runs + others
            if not run.folder.finished
        ],
        "command": command,
        "versions": {"marginal-abuse": __version__, "python": platform.python_version()}
        | {name: metadata.version(name) for name in _LIBRARIES},
    }
    return dict(json.loads(json.dumps(summary, default=vars)))


def _data_set_json(comparison: Comparison) -> dict[str, Any]:
    data, run = comparison.cell.data, comparison.chosen
    return {
        "name": data.label,
        "source": data.snapshot.source.with_defaults(),
        "fingerprint": data.snapshot.fingerprint,
        **data.facts,
        **data.ordinary.counts,
        "folds": len(data.folds),
        "tested": comparison.vote.counts,
        "gold": data.gold_counts if data.gold_counts.n_items else None,
        "cell": comparison.cell.label,
        "verdict": _verdict_json(comparison),
        "best_run": run
        and {
            "method": run.method,
            "seed": run.seed,
            "run": run.path,
            "has_checkpoint": run.folder.best.is_file(),
        },
    }


def _verdict_json(comparison: Comparison) -> dict[str, Any]:
    def keys(scores: MethodScores, sentence: str, reason: str) -> dict[str, Any]:
        words = {"judged_on": scores.judged_on, "sentence": sentence, "reason": reason}
        return vars(scores.verdict) | words

    finding, vote = _finding(comparison), comparison.vote
    verdict = keys(comparison.deciding, finding.headline, finding.detail)
    if comparison.deciding is not vote:
        verdict["by_vote"] = keys(vote, _sentence(vote), _reason(vote, comparison.cell))
    return verdict | {"preview": comparison.frozen}


def _method_json(comparison: Comparison, method: str) -> dict[str, Any]:
    runs, best, gold = comparison.runs[method], comparison.best_run(method), comparison.gold
    names = [name for name in _FIGURES if runs[0].val[name] is not None]
    best_run = {"seed": best.seed, "run": best.path, "test": {n: best.test[n] for n in _FIGURES}}
    return {
        "method": method,
        "n_runs": len(runs),
        "n_diverged": comparison.n_diverged(method),
        "val": {name: spread([run.val[name] for run in runs]) for name in names},
        "test": {name: spread([run.test[name] for run in runs]) for name in names}
        | comparison.vote.test[method],
        "gap": comparison.gap(method),
        "best_run": None if comparison.cell.data.folds else best_run,
        "versus_baseline": comparison.vote.gains.get(method),
        "gold": gold and {"test": gold.test[method], "versus_baseline": gold.gains.get(method)},
        "questions": comparison.questions(method),
        "search": comparison.search(method),
    }


def _run_table(runs: list[Run]) -> pl.DataFrame:
    """Return a row for each run, or for each trial. A failed one has its error and no figures."""
    rows = []
    any_folds, any_frozen = any(run.cell.data.folds for run in runs), any(r.frozen for r in runs)
    for run in runs:
        row = {"data": run.cell.data.name, "method": run.method} | _spelt_axes(run.cell)
        row |= {"trial": run.trial} if run.trial else {"seed": run.seed}
        if any_folds:
            row["fold"] = None if run.fold is None else run.fold + 1
        if any_frozen:
            row["frozen_preview"] = run.frozen
        finished = run.folder.finished
        row["status"] = "finished" if finished else "failed"
        for split in run.splits:
            figures = getattr(run, split) if finished else {}
            row |= {f"{split}_{name}": figures.get(name) for name in _FIGURES}
        for name in run.cell.study.space:
            row[name] = spell(run.varied[name]) if name in run.varied else None
        rows.append(row | {"run": run.path, "error": run.folder.error})
    return pl.DataFrame(rows, infer_schema_length=None)


# Publishing


def publish(comparisons: list[Comparison], store: Store, command: str) -> StudyResult:
    """Write the results, under the study's name and at the folder's top, and return them."""
    study, deciding = comparisons[0].cell.study, deciding_cells(comparisons)
    runs = [run for each in comparisons for run in each.cell.runs]
    summary = _summary(comparisons, runs, command)
    by_setting, effects = _axis_tables(
        comparisons, " (frozen preview)" if summary["preview"] else ""
    )
    for comparison in deciding:
        if (run := comparison.chosen) and run.folder.best.is_file():
            run.folder.keep()  # the report points to it

    own = store.study_folder(study.name)
    with replacing_files(store.root, ["trials.csv", f"{own}/trials.csv"]) as scratch:
        (folder := scratch / own).mkdir(parents=True)
        write_json(folder / "summary.json", summary)
        write_table(_run_table(runs), folder / "results.csv")
        if study.trials:
            trials = [run for each in comparisons for run in each.cell.trials]
            write_table(_run_table(trials), folder / "trials.csv")
        _write_pages(comparisons, by_setting + effects, summary, store.root, folder)
        shutil.copytree(folder, scratch, dirs_exist_ok=True)

    rows = []
    for comparison in comparisons:
        for method in comparison.runs:
            figures = dict(comparison.vote.test[method])
            if comparison.gold:
                figures |= {f"gold_{k}": v for k, v in comparison.gold.test[method].items()}
            means = {name: figure.mean for name, figure in figures.items()}
            rows.append({"data": comparison.cell.label, "method": method} | means)
    chosen = deciding[0].chosen
    return StudyResult(
        summary["verdict"],
        pl.DataFrame(rows),
        chosen.folder.path if chosen else None,
        summary,
        _for_the_terminal(comparisons, by_setting, summary, store.root),
        int(any(not failure["trial"] for failure in summary["failures"])),
    )


def _write_pages(
    comparisons: list[Comparison],
    axis_tables: list[Table],
    summary: dict[str, Any],
    root: Path,
    folder: Path,
) -> None:
    """Write report.html, tables.md and tables.tex to `folder`. The runs lie under `root`."""
    study, cells, tables = comparisons[0].cell.study, {}, list(axis_tables)
    longest = max(study.axes, key=lambda axis: len(study.axes[axis]), default="")
    along_longest = defaultdict(list)
    for comparison in comparisons:
        cell, own = comparison.cell, _cell_tables(comparison)
        tables += own
        cells[cell.label] = {
            "finding": _finding(comparison),
            "forest": comparison.vote.gains and plots.forest(comparison, _gain_metrics(study)),
            "tables": own,
            "commands": _next_steps(comparison, root),
        }
        if longest:
            others = {axis: value for axis, value in cell.axes.items() if axis != longest}
            along_longest[cell_label(cell.data.name, others)].append(comparison)
    render_page(
        "study.html",
        folder / "report.html",
        summary=summary,
        cells=cells,
        curves={label: plots.curves(along, longest) for label, along in along_longest.items()},
        axis_tables=axis_tables,
        described={name: _METHODS[name] for name in summary["methods"] if name in _METHODS},
        preview=_PREVIEW,
    )
    markdown = (
        f"### {markdown_text(table.title)}\n\n{table.markdown()}\n\n{markdown_text(table.note)}\n"
        for table in tables
    )
    write_text(folder / "tables.md", "\n".join(markdown))
    write_text(folder / "tables.tex", "\n".join(map(Table.latex, tables)))


def _for_the_terminal(
    comparisons: list[Comparison], by_setting: list[Table], summary: dict[str, Any], root: Path
) -> list[Table | Finding | str]:
    """Return the main tables, any failures, and each data set's verdict with what to do next."""
    deciding = deciding_cells(comparisons)
    tables = list(by_setting)
    for comparison in deciding:
        if summary["trials"]:
            tables.append(_selection_table(comparison))
        tables += _methods_tables(comparison)
    if sys.stdout.isatty() and shutil.get_terminal_size().columns < 140:
        name = METRICS[summary["metric"]]
        brief = {"Method", f"Test {name}", f"Gain in {name}", "Question", *summary["methods"]}
        tables = [table.only(brief) for each in comparisons for table in _methods_tables(each)]
    shown: list[Table | Finding | str] = [*tables, tables[-1].note]
    if failures := summary["failures"]:
        shown += [f"Failed: {failure['label']}: {failure['error']}" for failure in failures]
        shown.append("The same command tries the failed runs again.")
    for comparison in deciding:
        shown += [
            "",
            _finding(comparison),
            *(f"  {step}" for step in _next_steps(comparison, root)),
        ]
    shown.append("")
    if summary["preview"]:
        shown.append(_PREVIEW)
    return [*shown, f"Report: {root / 'report.html'}"]
