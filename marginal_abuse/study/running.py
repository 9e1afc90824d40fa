"""`compare`: plan a study, train the runs that its folder lacks, and publish the results."""

import itertools
import logging
import math
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from marginal_abuse.data import storable
from marginal_abuse.errors import UserError
from marginal_abuse.reports import counted
from marginal_abuse.study import report
from marginal_abuse.study.comparison import Comparison, deciding_cells
from marginal_abuse.study.config import METRICS, Range, read_study
from marginal_abuse.study.launch import (
    Fitter,
    Job,
    Launcher,
    LocalLauncher,
    SlurmLauncher,
    worker_process,
)
from marginal_abuse.study.plan import Cell, Run, finished, make_cells
from marginal_abuse.study.statistics import CONFIRMED
from marginal_abuse.study.store import Store
from marginal_abuse.training.config import given

_MERIT_OF_A_FAILURE = -100.0  # below any area, and any cross-entropy with its sign turned
logger = logging.getLogger(__name__)


def compare(
    data: Any = None,
    methods: Sequence[str | Path | dict[str, Any]] | None = None,
    *,
    config: str | Path = "default",
    out: str | os.PathLike[str] = "runs/compare",
    encoder: str | None = None,
    frozen: bool | None = None,
    epochs: int | None = None,
    settings: Mapping[str, Any] | None = None,
    seeds: int | Sequence[int] | None = None,
    folds: int | Literal["auto"] | None = None,
    metric: str | None = None,
    trials: int | None = None,
    workers: int | None = None,
    gpus: Sequence[int] | None = None,
    slurm: bool = False,
    sbatch: Mapping[str, Any] | None = None,
    keep_checkpoints: bool = False,
    dry_run: bool = False,
    status: bool = False,
    command: Annotated[str | None, "python only"] = None,
    **source: Any,
) -> report.StudyResult:
    """Train several methods on your labels, and find out which is best.

    An example is `compare labels.csv --positive toxic`. Add --frozen for a quick preview. If it is
    stopped, the same command goes on where it was.

    Args:
        data: The labels: a file, a folder of files, the name of a public data set, or a YAML config
            that describes them. They replace any data that the study's config names.
        methods: The methods to compare with majority vote, such as majority_soft shared_rater, or
            configs of `fit`.
        config: Which methods and settings to compare: a YAML file, or the name of a study that
            comes with the program.
        out: The folder for the runs and the report.
        encoder: The language model that reads the texts: a Hugging Face name or a folder.
        frozen: Make a quick preview: leave the encoder as it is, and train only the last layer.
        epochs: Passes over the training items. By default 2, or more for a small data set.
        settings: Any other settings of `fit`, for every run. Each is also a flag, as in
            --data.batch_size 16.
        seeds: How many times to train each method with another random seed, or a list of seeds.
            By default 3, or 1 with folds or a frozen encoder.
        folds: Divide the items into this many parts, and test each part with models trained on the
            others. With 0, one split is used. By default, up to 20,000 items that have no split of
            their own get 3.
        metric: The figure that picks the winner: pr_auc (the default), roc_auc or cross_entropy.
        trials: First try this many settings (learning rate and so on) for each method, and keep
            the best.
        workers: How many runs to train at a time. By default, one for each GPU, or else 2 or more.
        gpus: The GPUs to use, such as [0,2]. By default, all.
        slurm: Train on a Slurm cluster, as job arrays.
        sbatch: Settings of the Slurm jobs, as in --sbatch.partition NAME.
        keep_checkpoints: Keep the model of every run, not only the recommended one.
        dry_run: Show the plan and train nothing.
        status: Show the state of the studies in --out, and train nothing.
        command: What the report shows as the way to repeat the study.
        **source: Fields of `Source`, such as `positive="toxic"`.

    Returns:
        The verdict, each method's figures, and the folder of the recommended model.
    """
    if sbatch and not slurm:
        raise UserError("--sbatch settings need --slurm.")
    if slurm and (workers, gpus) != (None, None):
        raise UserError("--workers and --gpus are for this machine. With --slurm, use --sbatch.")
    if workers is not None and workers < 1:
        raise UserError(f"--workers is {workers}; it must be 1 or more.")
    store, fitter = Store(Path(out)), Fitter()
    if status:
        return report.status(store)

    keys = given(
        {"methods": methods, "seeds": seeds, "folds": folds, "metric": metric, "trials": trials}
    )
    named = {
        "model.encoder": encoder and str(encoder),
        "model.frozen": frozen,
        "trainer.max_epochs": epochs,
    }
    settings = dict(settings or {}) | given(named)
    fields = source if data is None else asdict(storable(data, store.root, **source))
    study = read_study(config, keys, fields, settings)
    with worker_process(fitter) as call:
        launcher: Launcher = (
            SlurmLauncher(store.root / "slurm", sbatch or {})
            if slurm
            else LocalLauncher(workers, gpus, call(fitter.count_gpus))
        )
        logger.info("Reading the data and checking each method's settings.")
        cells = make_cells(study, store, partial(call, fitter.resolve))
        if dry_run:
            return report.plan(cells, store)
        logger.info("%s", "\n".join(report.outlook(cells)))
        with store.writing():
            comparisons = _Runner(cells, store, fitter, launcher, keep_checkpoints).run()
            call_text = (
                f"compare({fields.get('path')!r}, {config=}, **{source | keys}, {settings=})"
            )
            return report.publish(comparisons, store, command or call_text)


class _Runner:
    """Trains the search's trials, the runs to compare, and the winners of folds, in that order.

    The caller holds the store's lock.
    """

    def __init__(
        self,
        cells: list[Cell],
        store: Store,
        fitter: Fitter,
        launcher: Launcher,
        keep_checkpoints: bool,
    ) -> None:
        self._cells, self._store, self._fitter, self._launcher = cells, store, fitter, launcher
        self._study = study = cells[0].study
        self._keep_checkpoints = keep_checkpoints
        self._comparisons: dict[Cell, Comparison] = {}
        self._planned: list[Run] = []
        self._total = len({cell.data for cell in cells if cell.data.folds})  # the final runs
        for cell in cells:
            self._total += len(study.methods) * len(cell.folds) * (study.trials + len(cell.seeds))
        self._n_done, self._texts_encoded = 0, False
        self._n_timed, self._started = 0, time.monotonic()

    def run(self) -> list[Comparison]:
        """Train what the store lacks, and return each cell's comparison."""
        if self._study.trials:
            self._search()
        runs = []
        for cell in self._cells:
            cell.runs = cell.make_runs()
            # Seed by seed and fold by fold, so that a broken method shows itself early.
            runs += sorted(cell.runs, key=lambda run: (run.repeat, run.fold))
        self._train(runs)
        if not finished(runs):
            first = runs[0].folder
            raise UserError(f"Every run failed. The first said: {first.error} (see {first.log})")
        self._train_winners()
        self._prune()
        return self._compare()

    def _search(self) -> None:
        """Search each method's settings in each cell and fold, on that fold's validation items.

        Nothing of a search is stored. Its sampler is seeded and hears results in a fixed order, so
        a restarted study asks for the same trials again and finds them finished.
        """
        import optuna

        study = self._study
        n_random = min(10, max(2, study.trials // 2), study.trials)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        searches = []
        for cell in self._cells:
            for method, fold in itertools.product(study.methods, cell.folds):
                sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=n_random)
                search = optuna.create_study(direction="maximize", sampler=sampler)
                searches.append((cell, method, fold, search))
        # Every method starts from the same random points, which can all be trained at once.
        for at_once in [n_random] + [1] * (study.trials - n_random):
            asked = {}
            for (cell, method, fold, search), _ in itertools.product(searches, range(at_once)):
                trial = search.ask()
                tuned = {
                    name: _suggest(trial, name, values) for name, values in study.space.items()
                }
                # The study's own seeds stay fresh for the runs that are compared.
                seed = next(seed for seed in itertools.count() if seed not in cell.seeds)
                run = cell.make_run(method, tuned, seed, fold, trial=trial.number + 1)
                cell.trials.append(run)
                asked[run] = search, trial
            self._train(list(asked))
            for run, (search, trial) in asked.items():
                search.tell(trial, run.merit() if run.folder.finished else _MERIT_OF_A_FAILURE)
        names = [method.name for method in study.methods]
        for cell in self._cells:
            cell.trials.sort(key=lambda run: (names.index(run.method), run.fold))

    def _train_winners(self) -> None:
        """Train each winner on the ordinary split, since a fold's model is only for comparing."""
        finals = []
        for comparison in deciding_cells(self._compare()):
            cell, winner = comparison.cell, comparison.deciding.verdict.recommended
            if cell.data.folds and winner:
                [method] = (method for method in self._study.methods if method.name == winner)
                cell.final = cell.make_run(
                    method, comparison.best_run(winner).varied, cell.seeds[0]
                )
                finals.append(cell.final)
                folder = cell.final.folder
                if folder.finished and not folder.best.is_file():  # an earlier study removed it
                    folder.reset()
        self._train(finals, "the recommended method once more")

    def _train(self, runs: list[Run], what: str = "") -> None:
        """Train those of the runs that have not finished. One that failed gets one try a call."""
        seen = {run.key for run in self._planned}
        new = {run.key: run for run in runs if run.key not in seen}
        self._planned += runs
        entries = [
            {"key": run.key, "cell": run.cell.label, "method": run.method, "label": run.label}
            for run in self._planned
        ]
        self._store.save_plan(self._study.name, self._total, entries)
        for run in new.values():
            run.folder.reset_if_damaged()
        lacking = {run.folder: run for run in new.values() if not run.folder.finished}
        self._n_done += len(runs) - len(lacking)
        if not lacking:
            return
        what = what or counted(len(lacking), "run")
        logger.info("Training %s, in the folder %s.", what, self._store.root)
        with closing(self._launcher([*map(self._job, lacking.values())])) as ended:
            for job in ended:
                self._log_progress(lacking[job.folder])
                self._prune()

    def _job(self, run: Run) -> Job:
        run.folder.prepare(run.config)
        if self._keep_checkpoints and not run.trial:
            run.folder.keep()
        may_ship = not run.trial and run.fold is None
        return Job(self._fitter, run.folder, run.cell.data.snapshot, run.splits, may_ship)

    def _log_progress(self, run: Run) -> None:
        """Log a run that has ended, with the time left at the pace of this call's runs."""
        self._n_done += 1
        self._n_timed += 1
        now, progress = time.monotonic(), f"{self._n_done}/{self._total}"
        if run.frozen and not self._texts_encoded:
            # This run also encoded the texts for the later ones, so they will be much faster.
            self._texts_encoded, self._n_timed, self._started = True, 0, now
        elif n_left := self._total - self._n_done:
            minutes = math.ceil((now - self._started) / self._n_timed * n_left / 60)
            left = f"{minutes / 60:.1f} hours" if minutes > 90 else counted(minutes, "minute")
            progress += f", about {left} left"
        line, folder, metric = f"[{progress}] {run.label}", run.folder, self._study.metric
        if folder.finished:
            logger.info("%s: validation %s %.3f", line, METRICS[metric], run.val[metric])
        else:
            logger.warning("%s: failed: %s (see %s)", line, folder.error, folder.log)

    def _compare(self) -> list[Comparison]:
        """Return each cell's comparison as it stands. A complete cell's is computed only once."""
        for cell in self._cells:
            if not (cell in self._comparisons and self._comparisons[cell].complete):
                self._comparisons[cell] = Comparison(cell)
        return list(self._comparisons.values())

    def _prune(self) -> None:
        """Remove every checkpoint that can no longer turn out to be one to ship."""
        if self._keep_checkpoints or not self._cells[0].runs:
            return
        # The job of a trial or a fold has removed its own checkpoints.
        on_one_split = [each for each in self._compare() if not each.cell.data.folds]
        wanted = [cell.final for cell in self._cells if cell.final]
        for comparison in on_one_split:
            if not comparison.complete:
                wanted += map(comparison.best_run, comparison.runs)
        for comparison in deciding_cells([each for each in on_one_split if each.complete]):
            verdict = comparison.deciding.verdict
            wanted.append(comparison.best_run(str(verdict.recommended)))
            if verdict.sureness != CONFIRMED:  # the rival may yet prove better
                wanted.append(comparison.best_run(str(verdict.rival)))
        folders = {run.folder for run in wanted}
        for comparison in on_one_split:
            for run in comparison.finished:
                run.folder.prune(keep_best=run.folder in folders)


def _suggest(trial: Any, name: str, values: Range | list[Any]) -> Any:
    """Return the value that an Optuna trial proposes for one setting."""
    if not isinstance(values, Range):
        return values[trial.suggest_categorical(name, range(len(values)))]
    low, high = values.low, values.high
    if isinstance(low, int) and isinstance(high, int):
        return trial.suggest_int(name, low, high, log=values.log)
    value = trial.suggest_float(name, low, high, log=values.log)
    # Few digits are easy to copy, and make the same key on every machine.
    return min(max(float(f"{value:.3g}"), low), high)
