"""`Comparison`: every figure of one cell, and its verdict, computed from its runs' predictions.

A *cell* is one data set with one value on each *axis*, a setting that the study varies. A *gain* is
by how much one method beats another, signed so that more is better. A run has *diverged* if its
training broke down. A *trial* is a run in a search for a method's best settings.
"""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from marginal_abuse.stats.bootstrap import LEAST_UNITS
from marginal_abuse.stats.metrics import Scores, mean
from marginal_abuse.study.config import Settings, spell
from marginal_abuse.study.plan import FIGURES, Cell, Run, finished
from marginal_abuse.study.statistics import (
    SIGNS,
    Gain,
    GainEstimator,
    Spread,
    best_of,
    decide,
    spread,
)


class Comparison:
    """A cell's methods against the baseline. Every run of the cell must have ended.

    Attributes:
        runs: The finished and diverged runs of each method that can be judged. That takes a
            finished run, and a seed with no other kind of run in any fold.
        validation: Each such method's mean of the study's metric on the validation items.
        vote: The methods against the raters' majority vote.
        gold: The same against gold labels, if the tested items have some of both classes.
        deciding: The one of those whose verdict counts: `gold`, if it has enough items.
        verdict: That verdict.
        results: A `MethodResult` for each method in `runs`.
    """

    def __init__(self, cell: Cell) -> None:
        self.cell = cell
        self.study = cell.study
        self.runs = {}
        self.validation = {}
        for method in cell.study.methods:
            planned = [run for run in cell.runs if run.method == method]
            runs = [run for run in planned if run.folder.finished or run.folder.diverged]
            broken_seeds = {run.repeat for run in planned if run not in runs}
            if finished(runs) and len(broken_seeds) < len(cell.seeds):
                self.runs[method] = runs
                self.validation[method] = spread([run.validation for run in runs]).mean
        n_gold = cell.data.gold_counts.n_rarer
        self.vote = self.deciding = MethodScores(self, gold=False)
        self.gold = MethodScores(self, gold=True) if n_gold else None
        if self.gold and self.vote.gains and n_gold >= LEAST_UNITS:
            self.deciding = self.gold
        self.verdict = self.deciding.verdict
        self.results = [MethodResult(self, method) for method in self.runs]

    @property
    def chosen(self) -> Run | None:
        """The run to ship, or None if there is no verdict or that run has not finished.

        With folds it is the cell's `final` run. On one split it is the recommended method's best
        run on validation.
        """
        cell = self.cell
        method = self.verdict.recommended
        if cell.data.n_folds:
            return cell.final if cell.final and cell.final.folder.finished else None
        return cell.best_run(method) if method else None


class MethodScores:
    """A cell's methods against one kind of label: the raters' majority vote, or gold labels.

    Attributes:
        judged_on: The items that judge: `gold`, `labelled` (all of them, in folds) or `test`.
        items: Those items, with their labels.
        estimator: Computes figures and gains on them.
        estimates: For each method, each metric's `MethodEstimate`.
        test: For each method, each metric's figure and its spread over seeds or folds.
        gains: For each method but the baseline, its gain in each metric.
        figures: Each method's figure in the study's metric.
        validation: The same on the validation items, if those pick the baseline's rival.
            Otherwise it is empty.
        verdict: Which method to use, and how sure that is.
    """

    def __init__(self, comparison: Comparison, gold: bool) -> None:
        self.cell = cell = comparison.cell
        study = cell.study
        self.items = items = cell.data.judging(gold)
        self.judged_on = "gold" if gold else "labelled" if cell.data.n_folds else "test"
        self._pooled = not items.table["fold"].has_nulls()
        self.estimator = GainEstimator(
            items.resampler(gold=gold),
            items.table["fold"] if self._pooled else None,
            all(run.deterministic for run in cell.runs),
        )
        self.estimates = {
            method: self.estimator.estimates(self._scores(runs))
            for method, runs in comparison.runs.items()
        }
        # A fold's validation items are other folds' test items, so they cannot pick beforehand.
        self.validation = validation = comparison.validation if self.judged_on == "test" else {}
        self.test: dict[str, dict[str, Spread]] = {}
        self.gains: dict[str, dict[str, Gain]] = {}
        for metric, sign in SIGNS.items():
            rivals = {method: by_metric[metric] for method, by_metric in self.estimates.items()}
            for method, (estimate, parts) in rivals.items():
                figure = replace(spread(parts), mean=estimate.value)
                self.test.setdefault(method, {})[metric] = figure
            if (baseline := rivals.pop(study.baseline, None)) and rivals:
                picked = best_of(validation, study.metric, study.baseline) if validation else None
                for method, gain in self.estimator.gains(baseline, rivals, sign, picked).items():
                    self.gains.setdefault(method, {})[metric] = gain
        self.figures = {
            method: by_metric[study.metric].mean for method, by_metric in self.test.items()
        }
        self.verdict = decide(
            study.baseline,
            study.metric,
            self.figures,
            {method: by_metric[study.metric] for method, by_metric in self.gains.items()},
            len(items),
            validation,
            cell.data.ordinary.counts["val"].n_items,
        )

    def _scores(self, runs: list[Run]) -> Scores:
        """Return one method's scores as [models, items, decisions], with NaN for a missing run.

        A model is one run. Where each item is tested by one fold, it is all the folds of one seed.
        """
        cell = self.cell
        items = self.items
        shape = len(cell.data.tested), len(cell.seeds), len(items), len(items.decisions)
        scores = np.full(shape, np.nan)
        for run in runs:
            tested = run.predictions("test")
            _, places, rows = np.intersect1d(
                items.table["item"], tested.table["item"], return_indices=True
            )
            scores[run.fold or 0, run.repeat, places] = tested.decision_scores[rows]
        # Where each item is tested by one fold, a seed's folds make up one model.
        return np.fmax.reduce(scores) if self._pooled else np.concatenate(scores)


@dataclass
class SearchResult:
    """A method's best trial.

    Attributes:
        settings: The values that it tried, as they are typed, by the setting's name.
        n_trials: How many of the method's trials finished.
        val: The study's metric on the validation items, by which it was chosen.
        gap: The method's figure on test, less `val`. It shows overfitting.
    """

    settings: dict[str, str]
    n_trials: int
    val: float
    gap: float


class MethodResult:
    """One method's figures in a cell. The attributes are the keys of a method in summary.json.

    Attributes:
        val: Each figure's spread over the runs, on the validation items.
        test: The same on the tested items, against the raters' vote.
        gap: The study's metric on test, less that on validation.
        best_run: On one split, the run that did best on validation: its `seed`, its folder as
            `run`, and its figures as `test`. None with folds.
        versus_baseline: Its gain in each metric. None for the baseline.
        gold: `test` and `versus_baseline` against gold labels, if there are any.
        questions: Each named question's mean test figures, and whether any run `judged` it.
        search: Its best trial, if one finished.
    """

    def __init__(self, comparison: Comparison, method: str) -> None:
        cell = comparison.cell
        vote = comparison.vote
        gold = comparison.gold
        runs = comparison.runs[method]
        self.method = method
        self.n_runs = len(runs)
        self.n_diverged = len(runs) - len(finished(runs))
        self.val = _spreads(runs, "val")
        self.test = _spreads(runs, "test") | vote.test[method]
        self.gap = vote.figures[method] - comparison.validation[method]
        self.best_run: Settings | None = None
        if not cell.data.n_folds:
            best = cell.best_run(method)
            figures = {name: best.metrics["test"][name] for name in FIGURES}
            self.best_run = {"seed": best.seed, "run": best.path, "test": figures}
        self.versus_baseline = vote.gains.get(method)
        self.gold = gold and {"test": gold.test[method], "versus_baseline": gold.gains.get(method)}

        self.questions = {}
        for question in runs[0].metrics["test"].get("questions", ()):
            by_run = [run.metrics["test"]["questions"][question] for run in runs]
            means = {name: mean(run[name] for run in by_run) for name in SIGNS}
            self.questions[question] = means | {"judged": any(run["judged"] for run in by_run)}
        self.search = None
        if trials := finished(cell.trials, method):
            best = max(trials, key=Run.merit)
            tuned = {k: spell(value) for k, value in best.varied.items() if k in cell.study.space}
            gap = vote.figures[method] - best.validation
            self.search = SearchResult(tuned, len(trials), best.validation, gap)


def _spreads(runs: list[Run], split: str) -> dict[str, Spread]:
    """Return the mean and spread over the runs of each of `FIGURES` that they have on a split."""
    spreads = {name: spread([run.metrics[split][name] for run in runs]) for name in FIGURES}
    return {name: figure for name, figure in spreads.items() if figure.n}


def deciding_cells(comparisons: list[Comparison]) -> list[Comparison]:
    """Return, for each data set, the comparison whose baseline does best on validation.

    A method that wins only where the baseline was handicapped is no reason to switch.
    """

    def merit(comparison: Comparison) -> float:
        """Return the baseline's validation figure, signed so that higher is better, or −∞."""
        study = comparison.study
        figure = comparison.validation.get(study.baseline)
        return -np.inf if figure is None else SIGNS[study.metric] * figure

    return [
        max((compared for compared in comparisons if compared.cell.data is data), key=merit)
        for data in dict.fromkeys(compared.cell.data for compared in comparisons)
    ]


@dataclass(kw_only=True)
class AxisEffect(Gain):
    """A method's gain in one cell over the cell that has the first value of `axis` instead.

    Attributes:
        cell: The label of the cell that gains.
        against: That first value, as it is typed.
    """

    cell: str
    axis: str
    against: str
    method: str


def axis_effects(comparisons: list[Comparison]) -> list[AxisEffect]:
    """Return each method's gain from each value of each axis over its first, all else equal."""
    study = comparisons[0].study
    effects = []
    for (axis, values), here, first in itertools.product(
        study.axes.items(), comparisons, comparisons
    ):
        against = spell(values[0])
        chances = len(study.methods) * (len(values) - 1)
        cell = here.cell
        # Cells that differ in their data have different test items, and cannot be paired.
        if first.cell.data is not cell.data or first.cell.axes != cell.axes | {axis: against}:
            continue
        for method, runs in here.runs.items():
            # The same runs mean that the method ignores this axis, or that this is the first value.
            if [run.key for run in runs] != [run.key for run in first.runs.get(method, runs)]:
                a, b = (side.vote.estimates[method][study.metric] for side in (here, first))
                gain = vars(here.vote.estimator.gain(a, b, SIGNS[study.metric], chances))
                effects.append(
                    AxisEffect(**gain, cell=cell.label, axis=axis, against=against, method=method)
                )
    return effects
