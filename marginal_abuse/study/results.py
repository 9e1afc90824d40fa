"""A study's runs, what their predictions say, and which checkpoints are worth keeping."""

from collections import defaultdict

from marginal_abuse.study.comparison import Comparison
from marginal_abuse.study.data import Data
from marginal_abuse.study.figures import Figures
from marginal_abuse.study.plan import Cell, Plan, Run
from marginal_abuse.study.statistics import SIGNS
from marginal_abuse.study.store import Store
from marginal_abuse.study.verdict import CONFIRMED


class Results:
    """These lists grow as the study goes on.

    `runs` are compared and `trials` are not. `finals` train the winners of folds once more.
    """

    def __init__(self, plan: Plan, store: Store) -> None:
        self.study, self.cells, self.store = plan.study, plan.cells, store
        self.data_sets = list(dict.fromkeys(cell.data for cell in plan.cells))
        self.runs: list[Run] = []
        self.trials: list[Run] = []
        self.finals: list[Run] = []
        self.figures = Figures(store, plan.study.metric)
        self._finished: set[str] = set()
        self._comparisons: dict[tuple[Cell, int], Comparison] = {}

    def finished(self, run: Run) -> bool:
        if run.key not in self._finished and self.store.run(run.key).finished:
            self._finished.add(run.key)
        return run.key in self._finished

    def comparison(self, cell: Cell) -> Comparison:
        planned = [run for run in self.runs if run.cell is cell]
        ended = [run for run in planned if self.finished(run) or self.store.run(run.key).diverged]
        if (cell, len(ended)) not in self._comparisons:
            finished = list(filter(self.finished, ended))
            found = Comparison(self.study, cell, planned, ended, finished, self.figures)
            self._comparisons[cell, len(ended)] = found
        return self._comparisons[cell, len(ended)]

    def deciding(self, data: Data) -> Comparison:
        """Among the cells with the same labels, the one where the baseline does best on validation.

        A method that wins only where the baseline was handicapped is no reason to switch.
        """
        sign, baseline = SIGNS[self.study.metric], self.study.baseline
        return max(
            (self.comparison(cell) for cell in self.cells if cell.data is data),
            key=lambda found: sign * found.validation.get(baseline, -sign * float("inf")),
        )

    def chosen(self, found: Comparison) -> Run | None:
        """The run to ship: the recommended method's final run, or its best on validation."""
        if found.cell.data.folds:
            return next((r for r in self.finals if r.cell is found.cell and self.finished(r)), None)
        method = found.verdict["recommended"]
        return found.best_run(method) if method else None

    def prune(self) -> None:
        """Remove every checkpoint that can no longer turn out to be one to ship."""
        open_cells = {run.cell for run in self.runs if not self.finished(run)}
        rivals: dict[tuple[Cell, str], list[Run]] = defaultdict(list)
        for run in self.runs:
            if run.cell in open_cells and run.fold is None and self.finished(run):
                rivals[run.cell, run.method].append(run)
        wanted = [max(runs, key=self.figures.merit) for runs in rivals.values()] + self.finals
        for data in self.data_sets:
            if data.folds:
                continue
            closed = [cell for cell in self.cells if cell.data is data and cell not in open_cells]
            everything = all(cell in closed for cell in self.cells if cell.data is data)
            for found in [self.deciding(data)] if everything else map(self.comparison, closed):
                if best := self.chosen(found):
                    wanted.append(best)
                    if found.verdict["sureness"] != CONFIRMED:  # the rival may yet prove better
                        wanted.append(found.best_run(found.verdict["rival"]))
        keys = {run.key for run in wanted}
        for key in self._finished:
            self.store.run(key).prune(keep_best=key in keys)
