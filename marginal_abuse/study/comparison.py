"""`Comparison`: every figure of one cell, and its verdict, computed from its runs' predictions."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from marginal_abuse.stats.bootstrap import LEAST_UNITS
from marginal_abuse.study.config import spell
from marginal_abuse.study.plan import Cell, Run, count, finished
from marginal_abuse.study.statistics import (
    SIGNS,
    Evidence,
    Floats,
    Gain,
    GainEstimator,
    Spread,
    best_of,
    decide,
    spread,
)


class MethodScores:
    """A cell's methods against one kind of label: the raters' majority vote, or gold labels.

    Attributes:
        judged_on: The items that judge: `gold`, `labelled` (all of them, in folds) or `test`.
        counts: Their counts.
        test: For each method, each metric's figure and its spread over seeds or folds.
        gains: For each method but the baseline, its gain in each metric.
        evidence: What `verdict` rests on.
    """

    def __init__(self, comparison: "Comparison", gold: bool) -> None:
        cell, study = comparison.cell, comparison.cell.study
        self.judged_on = "gold" if gold else "labelled" if cell.data.folds else "test"
        self._items = items = cell.data.judging(gold)
        self.counts = count(items, gold)
        self._pooled = not items.table["fold"].has_nulls()
        self._rows = list(dict.fromkeys(map(self._row, cell.runs)))
        self.estimator = GainEstimator(
            items.resampler(gold=gold),
            items.table["fold"] if self._pooled else None,
            all(run.deterministic for run in cell.runs),
        )
        self.estimates = {
            method: self.estimator.estimates(self._scores(runs))
            for method, runs in comparison.runs.items()
        }
        self.test: dict[str, dict[str, Spread]] = {method: {} for method in self.estimates}
        self.gains: dict[str, dict[str, Gain]] = {}

        # A fold's validation items are other folds' test items, so they cannot pick beforehand.
        validation = None
        if self.judged_on == "test":
            validation = {method: each.mean for method, each in comparison.validation.items()}
        for metric, sign in SIGNS.items():
            rivals = {method: each[metric] for method, each in self.estimates.items()}
            for method, (estimate, parts) in rivals.items():
                self.test[method][metric] = spread(parts)
                self.test[method][metric].mean = estimate.value
            if (baseline := rivals.pop(study.baseline, None)) and rivals:
                picked = best_of(validation, study.metric, study.baseline) if validation else None
                for method, gain in self.estimator.gains(baseline, rivals, sign, picked).items():
                    self.gains.setdefault(method, {})[metric] = gain
        self.evidence = Evidence(
            study.baseline,
            study.metric,
            {method: figures[study.metric].mean for method, figures in self.test.items()},
            {method: gains[study.metric] for method, gains in self.gains.items()},
            len(items),
            validation,
            cell.data.ordinary.counts["val"].n_items,
        )
        self.verdict = decide(self.evidence)

    def _row(self, run: Run) -> tuple[int, int | None]:
        """Return what names a run's row of scores. Pooled folds share one row for each seed."""
        return run.repeat, None if self._pooled else run.fold

    def _scores(self, runs: list[Run]) -> Floats:
        """Return one method's scores as [rows, items, decisions], with NaN where it has no run."""
        scores = np.full((len(self._rows), *self._items.decision_scores.shape), np.nan)
        places = self._items.table.select("item").with_row_index("place")
        for run in runs:
            tested = run.predictions("test")
            pairs = places.join(tested.table.select("item").with_row_index(), on="item")
            row = self._rows.index(self._row(run))
            scores[row, pairs["place"]] = tested.decision_scores[pairs["index"]]
        return scores


@dataclass(frozen=True)
class SearchResult:
    """A method's best trial. Its `val` was selected, so the `gap` to test shows overfitting."""

    settings: dict[str, str]
    n_trials: int
    val: float
    gap: float


class Comparison:
    """A cell's methods against the baseline, from the runs that have ended so far.

    Attributes:
        runs: The finished and diverged runs of each method that can be judged. That takes a
            finished run, and a seed whose folds have all ended.
        complete: Whether every run of the cell has finished.
        frozen: Whether some runs leave the encoder frozen, which makes this a preview.
    """

    def __init__(self, cell: Cell) -> None:
        self.cell = cell
        self.finished = finished(cell.runs)
        self.complete = self.finished == cell.runs
        self.frozen = any(run.frozen for run in cell.runs)
        self.runs: dict[str, list[Run]] = {}
        for method in dict.fromkeys(run.method for run in self.finished):
            planned = [run for run in cell.runs if run.method == method]
            ended = [run for run in planned if run in self.finished or run.folder.diverged]
            if len({run.repeat for run in planned if run not in ended}) < len(cell.seeds):
                self.runs[method] = ended

    @cached_property
    def validation(self) -> dict[str, Spread]:
        """Each method's spread of the study's metric on the validation items."""
        return {
            method: spread([run.val[self.cell.study.metric] for run in runs])
            for method, runs in self.runs.items()
        }

    @cached_property
    def vote(self) -> MethodScores:
        return MethodScores(self, gold=False)

    @cached_property
    def gold(self) -> MethodScores | None:
        """The methods against gold labels, if the tested items have some of both classes."""
        return MethodScores(self, gold=True) if self.cell.data.gold_counts.n_rarer else None

    @property
    def deciding(self) -> MethodScores:
        """The scores whose verdict counts: those against gold labels, if there are enough."""
        if self.gold and self.gold.counts.n_rarer >= LEAST_UNITS and self.vote.gains:
            return self.gold
        return self.vote

    @property
    def chosen(self) -> Run | None:
        """The run to ship: the recommended method's final run, or else its best one."""
        final, method = self.cell.final, self.deciding.verdict.recommended
        if self.cell.data.folds:
            return final if final and final.folder.finished else None
        return self.best_run(method) if method else None

    def best_run(self, method: str) -> Run:
        """Return a method's best run on validation; of equals, the first."""
        return max((run for run in self.finished if run.method == method), key=Run.merit)

    def n_diverged(self, method: str) -> int:
        return sum(run not in self.finished for run in self.runs[method])

    def gap(self, method: str) -> float:
        """Return a method's mean of the study's metric on test, less that on validation."""
        return self.vote.evidence.figures[method] - self.validation[method].mean

    def search(self, method: str) -> SearchResult | None:
        """Return a method's best trial, or None if no trial of it finished."""
        study = self.cell.study
        if not (trials := finished(run for run in self.cell.trials if run.method == method)):
            return None
        best = max(trials, key=Run.merit)
        settings = {name: spell(best.varied[name]) for name in study.space if name in best.varied}
        val = best.val[study.metric]
        return SearchResult(settings, len(trials), val, self.vote.evidence.figures[method] - val)

    def questions(self, method: str) -> dict[str, dict[str, Any]]:
        """Return each named question's mean test figures, and whether any run `judged` it."""
        runs = [run.test.get("questions", {}) for run in self.runs[method]]
        questions = {}
        for question in runs[0]:
            means = {name: spread([run[question][name] for run in runs]) for name in SIGNS}
            questions[question] = {name: s.mean if s.n else None for name, s in means.items()}
            questions[question]["judged"] = any(run[question]["judged"] for run in runs)
        return questions


def deciding_cells(comparisons: list[Comparison]) -> list[Comparison]:
    """Return, for each data set, the cell in which the baseline does best on validation.

    A method that wins only where the baseline was handicapped is no reason to switch.
    """

    def merit(comparison: Comparison) -> float:
        study = comparison.cell.study
        figure = comparison.validation.get(study.baseline)
        return SIGNS[study.metric] * figure.mean if figure else -np.inf

    return [
        max((each for each in comparisons if each.cell.data is data), key=merit)
        for data in dict.fromkeys(each.cell.data for each in comparisons)
    ]


@dataclass(kw_only=True)
class AxisEffect(Gain):
    """A method's gain in one cell over the cell that has the first value of `axis` instead."""

    cell: str
    axis: str
    against: str
    method: str


def axis_effects(comparisons: list[Comparison]) -> list[AxisEffect]:
    """Return, for each method, each value of an axis against the first, with all else equal."""
    study, effects = comparisons[0].cell.study, []
    by_setting: dict[Any, Comparison] = {(c.cell.data, spell(c.cell.axes)): c for c in comparisons}
    for axis, values in study.axes.items():
        chances = len(study.methods) * (len(values) - 1)
        for here in comparisons:
            # Cells that differ in their data have different test items, and cannot be paired.
            first = by_setting.get((here.cell.data, spell(here.cell.axes | {axis: values[0]})))
            for method, runs in here.runs.items():
                if not first or method not in first.runs:
                    continue
                if {run.key for run in runs} == {run.key for run in first.runs[method]}:
                    continue  # the method ignores this axis, or this is the first value
                a, b = (side.vote.estimates[method][study.metric] for side in (here, first))
                gain = here.vote.estimator.gain(a, b, SIGNS[study.metric], chances)
                label, against = here.cell.label, spell(values[0])
                effects.append(
                    AxisEffect(**vars(gain), cell=label, axis=axis, against=against, method=method)
                )
    return effects
