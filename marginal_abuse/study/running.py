"""`compare`: plan a study, train the runs that its folder lacks, and publish the results.

A *cell* is one data set with one value on each axis, a setting that the study varies. A *trial* is
a run in a search for a method's best settings. The *store* is the study's folder.
"""

import itertools
import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, Literal

from marginal_abuse.data import storable
from marginal_abuse.errors import UserError
from marginal_abuse.files import StrPath
from marginal_abuse.reports import counted
from marginal_abuse.study import launch, report
from marginal_abuse.study.comparison import Comparison, deciding_cells
from marginal_abuse.study.config import Range, Study
from marginal_abuse.study.plan import Cell, Run, count_trainings, finished, make_cells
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
    out: StrPath = "runs/compare",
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
            Each is used in every fold. By default 3, or 1 with folds or a frozen encoder.
        folds: Divide the items into this many parts, and test each part with models trained on the
            others. With 0, one split is used. By default, up to 20,000 items that have no split of
            their own get 3, unless the config gives `seeds`.
        metric: The figure that picks the winner: pr_auc (the default), roc_auc or cross_entropy.
        trials: First try this many settings (learning rate and so on) for each method, and keep
            the best.
        workers: How many runs to train at a time. By default, up to 4 on each GPU, or else 2 or
            more.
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
    if isinstance(slurm, Mapping):  # as release 0.1 took the jobs' settings
        sbatch = {**slurm, **(sbatch or {})}
        slurm = True
    if sbatch and not slurm:
        raise UserError("--sbatch settings need --slurm.")
    if slurm and (workers, gpus) != (None, None):
        raise UserError("--workers and --gpus are for this machine. With --slurm, use --sbatch.")
    if workers is not None and workers < 1:
        raise UserError(f"--workers is {workers}; it must be 1 or more.")
    store = Store(Path(out))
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
    study = Study(config, keys, fields, settings)
    fitter = launch.Fitter()
    with launch.worker_process(fitter) as call:
        if slurm:
            sbatch = launch.sbatch_settings(sbatch or {})
            launcher = partial(launch.run_on_slurm, store.root / "slurm", sbatch)
        else:
            slots = launch.worker_slots(workers, gpus, call(fitter.gpu_memories))
            launcher = partial(launch.run_locally, slots)
        logger.info("Reading the data and checking each method's settings.")
        cells = make_cells(study, store, partial(call, fitter.resolve))
        if dry_run:
            return report.dry_run(cells)
        logger.info("\n".join(report.outlook(cells)))
        with store.locked():
            comparisons = _Runner(cells, launcher).run(keep_checkpoints)
            path = fields.get("path")
            command = command or f"compare({path!r}, {config=}, **{source | keys}, {settings=})"
            return report.Report(comparisons).publish(command)


class _Runner:
    """Trains the search's trials, the runs to compare, and the winners of folds, in that order.

    The caller holds the store's lock.
    """

    def __init__(self, cells: list[Cell], launcher: launch.Launcher) -> None:
        self._cells = cells
        self._launcher = launcher
        self._study = cells[0].study
        self._store = cells[0].store
        self._compare = cache(Comparison)
        self._planned: list[dict[str, str]] = []
        self._total = count_trainings([run for cell in cells for run in cell.runs])
        self._times = [time.monotonic()]  # of the start, and of each run's end

    def run(self, keep_checkpoints: bool) -> list[Comparison]:
        """Train what the store lacks, and return each cell's comparison."""
        if self._study.trials:
            searches = [
                _search(cell, method, fold)
                for cell in self._cells
                for method in self._study.methods
                for fold in cell.data.tested
            ]
            for batches in zip(*searches, strict=True):  # which takes every search to its end
                self._train([*itertools.chain(*batches)])
        runs = []
        for cell in self._cells:
            cell.plan_runs()
            # Seed by seed and fold by fold, so that a broken method shows itself early.
            runs += sorted(cell.runs, key=lambda run: (run.repeat, run.fold))
        if keep_checkpoints:
            for run in runs:
                run.folder.keep()
        self._train(runs, prune=True)
        if not finished(runs):
            first = runs[0].folder
            raise UserError(f"Every run failed. The first said: {first.error} (see {first.log})")
        self._prune()

        # A fold's model is only for comparing, so each winner is trained on the ordinary split.
        comparisons = [*map(self._compare, self._cells)]
        finals = []
        for comparison in deciding_cells(comparisons):
            cell = comparison.cell
            winner = comparison.verdict.recommended
            if cell.data.n_folds and winner:
                cell.final = final = Run(cell, winner, cell.best_run(winner).varied, cell.seeds[0])
                if final.folder.finished and not final.folder.best.is_file():
                    final.folder.reset()  # an earlier study removed its checkpoint
                finals.append(final)
        self._train(finals)
        return comparisons

    def _train(self, runs: list[Run], prune: bool = False) -> None:
        """Train those of the runs that have not finished.

        With `prune`, checkpoints that will not be shipped are removed as each run ends.
        """
        by_folder = {run.folder: run for run in runs}
        self._planned += [
            {"key": run.key, "cell": run.cell.label, "method": run.method, "label": run.label}
            for run in runs
        ]
        self._store.save_plan(self._study.name, self._total, self._planned)
        jobs = []
        for folder, run in by_folder.items():
            folder.reset_if_damaged()
            if not folder.finished:
                folder.prepare(self._store.with_commits(run.config))
                may_ship = not run.trial and run.fold is None
                data = run.cell.data
                jobs.append(
                    launch.Job(
                        launch.Fitter(), folder, data.source, data.checksums, run.splits, may_ship
                    )
                )
        if not jobs:
            return
        logger.info(f"Training {counted(len(jobs), 'run')}, in the folder {self._store.root}.")
        with closing(self._launcher(jobs)) as ended:
            for n_done, job in enumerate(ended, len(self._planned) - len(jobs) + 1):
                self._log_progress(by_folder[job.folder], n_done)
                if prune:
                    self._prune()

    def _log_progress(self, run: Run, n_done: int) -> None:
        """Log a run that has ended, with the time left at the pace of this call's runs.

        `n_done` is how many of the study's runs have ended, with this one.
        """
        self._times.append(time.monotonic())
        # A preview's first run also encodes the texts for the later ones, which are much faster.
        start, *ends = self._times[1:] if run.frozen else self._times
        progress = f"{n_done}/{self._total}"
        if ends and n_done < self._total:
            minutes = math.ceil((ends[-1] - start) / len(ends) * (self._total - n_done) / 60)
            left = f"{minutes / 60:.1f} hours" if minutes > 90 else counted(minutes, "minute")
            progress += f", about {left} left"
        line = f"[{progress}] {run.label}"
        if run.folder.finished:
            logger.info(f"{line}: validation {self._study.metric_name} {run.validation:.3f}")
        else:
            logger.warning(f"{line}: failed: {run.folder.error} (see {run.folder.log})")

    def _prune(self) -> None:
        """Remove every checkpoint that can no longer turn out to be one to ship."""
        # The job of a trial or a fold has removed its own checkpoints.
        cells = [cell for cell in self._cells if not cell.data.n_folds]
        done = [run for cell in cells for run in finished(cell.runs)]
        complete = [cell for cell in cells if finished(cell.runs) == cell.runs]
        wanted = {run.cell.best_run(run.method).folder for run in done if run.cell not in complete}
        for comparison in deciding_cells([*map(self._compare, complete)]):
            verdict = comparison.verdict
            best_run = comparison.cell.best_run
            wanted.add(best_run(str(verdict.recommended)).folder)
            if verdict.sureness != CONFIRMED:  # the rival may yet prove better
                wanted.add(best_run(str(verdict.rival)).folder)
        for run in done:
            run.folder.prune(keep_best=run.folder in wanted)


def _search(cell: Cell, method: str, fold: int | None) -> Iterator[list[Run]]:
    """Yield the batches of trials that search one method's settings on a fold's validation items.

    The caller trains each batch before it asks for the next. Nothing of a search is stored: its
    sampler is seeded, so a restarted study asks for the same trials again and finds them finished.
    At the end, the trials are added to the cell's.
    """
    import optuna

    study = cell.study
    # Every method starts from the same random points, which can all be trained at once.
    n_random = min(10, max(2, study.trials // 2), study.trials)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=n_random)
    search = optuna.create_study(direction="maximize", sampler=sampler)
    # The study's own seeds stay fresh for the runs that are compared.
    seed = next(seed for seed in itertools.count() if seed not in cell.seeds)
    runs: list[Run] = []
    for size in [n_random] + [1] * (study.trials - n_random):
        asked = {}
        for _ in range(size):
            trial = search.ask()
            tuned = {name: _suggest(trial, name, study.space[name]) for name in study.space}
            asked[Run(cell, method, tuned, seed, fold, trial=trial.number + 1)] = trial
        yield list(asked)
        for run, trial in asked.items():
            search.tell(trial, run.merit() if run.folder.finished else _MERIT_OF_A_FAILURE)
        runs += asked
    cell.trials += runs


def _suggest(trial: Any, name: str, values: Range | list[Any]) -> Any:
    """Return the value that an Optuna trial proposes for one setting."""
    if isinstance(values, list):
        return values[trial.suggest_categorical(name, range(len(values)))]
    low, high, log = values
    if isinstance(low, int):
        return trial.suggest_int(name, low, high, log=log)
    value = trial.suggest_float(name, low, high, log=log)
    # Few digits are easy to copy, and make the same key on every machine.
    return min(max(float(f"{value:.3g}"), low), high)
