"""A study's runs, what their predictions say, and which checkpoints are worth keeping."""

from collections import defaultdict

from marginal_abuse.study.comparison import Comparison, Figures, best_run, compare_methods
from marginal_abuse.study.plan import Cell, Plan, Run
from marginal_abuse.study.store import Store
from marginal_abuse.study.verdict import decide


class Results:
    """`runs` are tested and `trials` are not. Both grow as the study goes on."""

    def __init__(self, plan: Plan, store: Store) -> None:
        self.study, self.cells, self.store = plan.study, plan.cells, store
        self.runs: list[Run] = []
        self.trials: list[Run] = []
        self.figures = Figures(store)
        self._finished: set[str] = set()
        self._comparisons: dict[tuple[Cell, int], Comparison] = {}

    def finished(self, run: Run) -> bool:
        if run.key not in self._finished and self.store.run(run.key).finished:
            self._finished.add(run.key)
        return run.key in self._finished

    def comparison(self, cell: Cell) -> Comparison:
        done = [run for run in self.runs if run.cell is cell and self.finished(run)]
        if (cell, len(done)) not in self._comparisons:
            found = compare_methods(self.study, cell, done, self.store, self.figures)
            self._comparisons[cell, len(done)] = found
        return self._comparisons[cell, len(done)]

    def deciding(self, cells: list[Cell]) -> Comparison:
        """Of one data set's cells, the one where the baseline is at its best on validation.

        A method that wins only where the baseline was handicapped is no reason to switch.
        """

        def strength(found: Comparison) -> float:
            row = found.rows.get(self.study.baseline)
            return row["val"][self.study.metric]["mean"] if row else -1

        return max(map(self.comparison, cells), key=strength)

    def chosen(self, comparison: Comparison) -> Run | None:
        """The run to ship: the recommended method's best on validation."""
        method = decide(comparison.rows, self.study.baseline, self.study.metric)["recommended"]
        if method is None:
            return None
        return best_run(comparison.runs[method], self.study.metric, self.figures)

    def prune(self) -> None:
        """Remove every checkpoint that can no longer turn out to be the one to ship."""
        open_cells = {run.cell for run in self.runs if not self.finished(run)}
        rivals: dict[tuple[Cell, str], list[Run]] = defaultdict(list)
        for run in self.runs:
            if run.cell in open_cells and self.finished(run):
                rivals[run.cell, run.method].append(run)
        wanted: list[Run | None]
        wanted = [best_run(runs, self.study.metric, self.figures) for runs in rivals.values()]
        for name in self.study.data:
            if cells := [c for c in self.cells if c.data.name == name and c not in open_cells]:
                wanted.append(self.chosen(self.deciding(cells)))
        keys = {run.key for run in wanted if run}
        for key in self._finished:
            self.store.run(key).prune(keep_best=key in keys)
