"""Train what a plan still lacks: the search's trials, the runs to compare, and the winner."""

import logging
import time
from collections.abc import Callable, Generator
from contextlib import closing

from marginal_abuse.errors import UserError
from marginal_abuse.reports.study_tables import NAMES
from marginal_abuse.study.config import Settings
from marginal_abuse.study.fitter import Fitter
from marginal_abuse.study.forecast import duration
from marginal_abuse.study.job import Job
from marginal_abuse.study.plan import Cell, Plan, Run
from marginal_abuse.study.results import Results
from marginal_abuse.study.store import Store

Choices = dict[tuple[Cell, str, int | None], Settings]
Pool = Callable[[list[Job]], Generator[Job, None, None]]
logger = logging.getLogger(__name__)


class Runner:
    """The caller holds the store's lock."""

    def __init__(
        self, plan: Plan, store: Store, fitter: Fitter, pool: Pool, keep_checkpoints: bool
    ) -> None:
        self._plan, self._store, self._fitter, self._pool = plan, store, fitter, pool
        self._keep_checkpoints = keep_checkpoints
        self._results = Results(plan, store)
        self._parts = [(c, m, f) for c in plan.cells for m in plan.study.methods for f in c.folds]
        self._total = sum(plan.study.trials + len(plan.seeds[cell]) for cell, _, _ in self._parts)
        self._total += sum(bool(data.folds) for data in self._results.data_sets)
        self._done, self._encoded = 0, False
        self._timed, self._started = 0, time.monotonic()
        self._seen: set[str] = set()

    def run(self) -> Results:
        results = self._results
        chosen = self._search() if self._plan.study.trials else {}
        for cell, method, fold in self._parts:
            tuned = chosen.get((cell, method.name, fold), {})
            results.runs += self._plan.runs(cell, method, tuned, fold)
        # Fold by fold and seed by seed within a cell, so that a broken method shows itself early.
        order = sorted(results.runs, key=lambda r: (results.cells.index(r.cell), r.repeat, r.fold))
        self._train(order)
        if not any(map(results.finished, results.runs)):
            first = self._store.run(order[0].key)
            raise UserError(f"Every run failed. The first said: {first.error} (see {first.log})")
        self._train_winners(chosen)
        self._tidy()
        return results

    def _train_winners(self, chosen: Choices) -> None:
        """Train the winner on the ordinary split, since a fold's model is only for comparing."""
        results, methods = self._results, {m.name: m for m in self._plan.study.methods}
        for found in (results.deciding(data) for data in results.data_sets if data.folds):
            if winner := found.verdict["recommended"]:
                tuned = chosen.get((found.cell, winner, found.best_run(winner).fold), {})
                results.finals.append(self._plan.runs(found.cell, methods[winner], tuned)[0])
                folder = self._store.run(results.finals[-1].key)
                if folder.finished and not folder.best.is_file():  # an earlier study removed it
                    folder.reset()
        if results.finals:
            self._train(results.finals)

    def _search(self) -> Choices:
        from marginal_abuse.study.search import Search

        results = self._results
        searches = [Search(self._plan, *part) for part in self._parts]
        while asked := [(search, run) for search in searches for run in search.ask()]:
            results.trials = [run for search in searches for run in search.trials]
            self._train([run for _, run in asked])
            for search, run in asked:
                search.tell(run, results.figures.merit(run) if results.finished(run) else None)
        # A method whose every trial failed is run with its own settings.
        return {(s.cell, s.method.name, s.fold): s.best or {} for s in searches}

    def _train(self, runs: list[Run]) -> None:
        results = self._results
        planned = [_entry(run) for run in (*results.trials, *results.runs, *results.finals)]
        folds = max(len(data.folds) for data in results.data_sets)
        self._store.save_plan(self._plan.study, planned, self._total, folds)
        new = {run.key: run for run in runs if run.key not in self._seen}
        self._seen |= set(new)  # a failed run gets one more try for each call, not more
        for key in new:
            self._store.run(key).mend()
        wanted = {key: run for key, run in new.items() if not results.finished(run)}
        self._done += len(runs) - len(wanted)
        if not wanted:
            return
        what = "the recommended method once more" if results.finals else f"{len(wanted)} runs"
        logger.info("Training %s, in the folder %s.", what, self._store.root)
        with closing(self._pool([self._job(run) for run in wanted.values()])) as ended:
            for job in ended:
                self._report(wanted[job.folder.path.name])
                self._tidy()

    def _report(self, run: Run) -> None:
        """A line for a run that has ended. The time left is at the pace of this call's runs."""
        self._done += 1
        self._timed += 1
        now, left = time.monotonic(), ""
        if run.frozen and not self._encoded:
            # This run also encoded the texts for the later ones, so they will be much faster.
            self._encoded, self._timed, self._started = True, 0, now
        elif self._done < self._total:
            seconds = (now - self._started) / self._timed * (self._total - self._done)
            left = f", about {duration(seconds)} left"
        line, folder = f"[{self._done}/{self._total}{left}] {run.label}", self._store.run(run.key)
        if self._results.finished(run):
            metric = self._plan.study.metric
            score = self._results.figures(run, "val")[metric]
            logger.info("%s: validation %s %.3f", line, NAMES[metric], score)
        else:
            logger.warning("%s: failed: %s (see %s)", line, folder.error, folder.log)

    def _job(self, run: Run) -> Job:
        folder = self._store.run(run.key)
        folder.prepare(run.settings)
        if self._keep_checkpoints and run.trial is None:
            folder.keep()
        splits = ("val",) if run.trial else ("val", "test")
        may_ship = run.trial is None and run.fold is None
        return Job(self._fitter, folder, run.cell.data.snapshot, splits, may_ship)

    def _tidy(self) -> None:
        if self._results.runs and not self._keep_checkpoints:
            self._results.prune()


def _entry(run: Run) -> dict[str, str]:
    return {"key": run.key, "cell": run.cell.label, "method": run.method, "label": run.label}
