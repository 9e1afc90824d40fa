"""Train what a plan still lacks: the search's trials first, then the chosen settings."""

import logging
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Protocol

from marginal_abuse.errors import UserError
from marginal_abuse.reports.study_tables import NAMES
from marginal_abuse.study.backend import Backend
from marginal_abuse.study.config import Settings
from marginal_abuse.study.job import Job
from marginal_abuse.study.plan import Cell, Plan, Run
from marginal_abuse.study.progress import Tally, tallying
from marginal_abuse.study.results import Results
from marginal_abuse.study.store import Store

Choices = dict[tuple[Cell, str], Settings]
logger = logging.getLogger(__name__)


class Pool(Protocol):
    def run(self, jobs: list[Job]) -> Generator[Job, None, None]: ...


class Runner:
    """The caller holds the store's lock."""

    def __init__(
        self, plan: Plan, store: Store, backend: Backend, pool: Pool, keep_checkpoints: bool
    ) -> None:
        self._plan, self._store, self._backend, self._pool = plan, store, backend, pool
        self._keep_checkpoints = keep_checkpoints
        self._results = Results(plan, store)
        self._pairs = [(cell, method) for cell in plan.cells for method in plan.study.methods]
        self._total = len(self._pairs) * (plan.study.trials + len(plan.study.seeds))
        self._tried: set[str] = set()

    def run(self) -> Results:
        results = self._results
        with tallying(self._total) as tally:
            chosen = self._search(tally) if self._plan.study.trials else {}
            for cell, method in self._pairs:
                results.runs += self._plan.runs(cell, method, chosen.get((cell, method.name), {}))
            # Seed by seed within a cell, so that a broken method shows itself early.
            seeds = self._plan.study.seeds
            order = sorted(
                results.runs, key=lambda r: (results.cells.index(r.cell), seeds.index(r.seed))
            )
            self._train(order, tally, self._tidy)
        if not any(map(results.finished, results.runs)):
            first = self._store.run(order[0].key)
            raise UserError(f"Every run failed. The first said: {first.error} (see {first.log})")
        self._tidy()
        return results

    def _search(self, tally: Tally) -> Choices:
        from marginal_abuse.study.search import Search

        results, metric = self._results, self._plan.study.metric
        searches = [Search(self._plan, cell, method) for cell, method in self._pairs]
        while asked := [(search, run) for search in searches for run in search.ask()]:
            results.trials = [run for search in searches for run in search.trials]
            self._train([run for _, run in asked], tally, lambda: None)
            for search, run in asked:
                score = results.figures(run, "val")[metric] if results.finished(run) else None
                search.tell(run, score)
        # A method whose every trial failed is run with its own settings.
        return {(search.cell, search.method.name): search.best or {} for search in searches}

    def _train(self, runs: list[Run], tally: Tally, after_each: Callable[[], None]) -> None:
        results = self._results
        planned = [_entry(run) for run in (*results.trials, *results.runs)]
        self._store.save_plan(self._plan.study.name, planned, self._total)
        wanted: dict[str, Run] = {}
        for run in runs:
            if not results.finished(run) and run.key not in self._tried:
                wanted.setdefault(run.key, run)
        self._tried |= set(wanted)  # a failed run gets one more try for each call, not more
        tally.skip(len(runs) - len(wanted))
        if not wanted:
            return
        logger.info("Training %d runs in %s.", len(wanted), self._store.root)
        with closing(self._pool.run([self._job(run) for run in wanted.values()])) as ended:
            for job in ended:
                run = wanted[job.folder.path.name]
                if results.finished(run):
                    metric = self._plan.study.metric
                    outcome = (
                        f"validation {NAMES[metric]} {results.figures(run, 'val')[metric]:.3f}"
                    )
                else:
                    outcome = f"failed: {job.folder.error} (see {job.folder.log})"
                tally.add(f"{run.label}: {outcome}", failed=not results.finished(run))
                after_each()

    def _job(self, run: Run) -> Job:
        folder, data = self._store.run(run.key), run.cell.data
        folder.prepare(run.settings)
        if self._keep_checkpoints and run.trial is None:
            folder.keep()
        return Job(self._backend, folder, data.source, data.fingerprint, test=run.trial is None)

    def _tidy(self) -> None:
        if not self._keep_checkpoints:
            self._results.prune()


def _entry(run: Run) -> dict[str, str]:
    return {"key": run.key, "cell": run.cell.label, "method": run.method, "label": run.label}
