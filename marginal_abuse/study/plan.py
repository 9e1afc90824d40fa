"""From a `Study` to its `Run`s: the data and its folds, the cells, and each run's settings."""

import hashlib
import itertools
import json
import logging
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from marginal_abuse.data import Questions, Source, assign_splits, load_questions
from marginal_abuse.data.readers.files import input_files
from marginal_abuse.data.splits import holds_gold_out, keeps_own_splits, unit_names
from marginal_abuse.errors import UserError
from marginal_abuse.evaluation.metrics import compute_metrics
from marginal_abuse.evaluation.predictions import Predictions, prediction_table
from marginal_abuse.files import sha256
from marginal_abuse.runs import RunFolder
from marginal_abuse.serving.bundle import MANIFEST
from marginal_abuse.study.config import AUTO, Method, Settings, Study, spell
from marginal_abuse.study.statistics import SIGNS
from marginal_abuse.study.store import Store, StoredRun
from marginal_abuse.tasks import Binary, Task, dotted
from marginal_abuse.training.config import SOURCE, RunConfig

AUTO_FOLDS = 3  # about as much training as three seeds on one split
MOST_ITEMS_FOR_FOLDS = 20_000
_SEED_STEP = 1000  # each fold has a seed of its own, so that one lucky seed cannot carry them all
# These change no result, or the seed and the data's fingerprint stand for them.
_NOT_IN_KEY = (
    "seed_everything",
    "checkpoint_minutes",
    "data.source",
    "data.num_workers",
    "trainer.default_root_dir",
    "trainer.enable_model_summary",
    "trainer.enable_progress_bar",
    "trainer.log_every_n_steps",
    "trainer.logger",
    "trainer.profiler",
)
_MAY_NAME_FILES = ("encoder", "first_step", "gold", "warm_start", "teacher", "unlabelled")
# From layers of settings to all the settings of `fit`, and the names that the method ignores.
Resolve = Callable[[list[Any]], tuple[RunConfig, tuple[str, ...]]]
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Counts:
    """How many items there are, and how their labels fall.

    `n_positive` is None unless there is just one yes/no question. `n_rarer` is the size of a
    decision's smaller class, for the decision in which that is largest.
    """

    n_items: int
    n_positive: int | None
    n_rarer: int


def count(items: Predictions, gold: bool = False) -> Counts:
    """Return the items' counts by majority vote, or by their gold labels."""
    labels = [each for question in items.resampler(gold=gold).questions for each in question.labels]
    n_positive = int(labels[0].sum()) if items.tasks == {"": Binary()} else None
    n_rarer = max(np.bincount(each, minlength=2).min() for each in labels)
    return Counts(len(items), n_positive, int(n_rarer))


class Snapshot(NamedTuple):
    """Enough of a data set for a worker to tell whether it has changed."""

    source: Source
    fingerprint: str
    file_stamps: list[tuple[int, int]]

    def check_unchanged(self) -> None:
        """Refuse changed data. The files are read again only if their sizes or times differ."""
        source = self.source
        if (
            _file_stamps(source) != self.file_stamps
            and assign_splits(load_questions(source), source).fingerprint != self.fingerprint
        ):
            raise UserError(f"{source.path} changed while the study ran. Start it again.")


def _file_stamps(source: Source) -> list[tuple[int, int]]:
    return [(found.st_size, found.st_mtime_ns) for found in map(Path.stat, input_files(source))]


class FoldSplit:
    """One division of the items into train, val and test: a fold's, or else the ordinary one.

    Attributes:
        fingerprint: A hash of the texts, the votes and this division.
        counts: The counts of `train`, `val` and `test`.
        untrained: The `val` and `test` items, with the scores of a model that has learnt nothing:
            each class's share of the training items.
    """

    def __init__(
        self, questions: Questions, source: Source, fold: tuple[int, int] | None = None
    ) -> None:
        split = assign_splits(questions, source, fold)
        tasks, outputs = {name: Task.of(votes) for name, votes in split.votes.items()}, {}
        for name, votes in split.select_split("train").votes.items():
            rates = np.bincount(votes.majority(), minlength=votes.n_classes) / max(votes.n_items, 1)
            scores = tasks[name].compact(np.tile(rates, (split.n_items, 1)))
            outputs[name] = {"row": np.arange(split.n_items), "score": scores}
        units = unit_names(split.items, source)
        table = prediction_table(split.items.select("item"), split, tasks, outputs, unit=units)
        metadata = {"questions": {name: task.state() for name, task in tasks.items()}}

        self.fingerprint = split.fingerprint
        self.untrained = {
            name: Predictions(table.filter(split.items["split"] == name), metadata)
            for name in ("train", "val", "test")
        }
        self.counts = {name: count(items) for name, items in self.untrained.items()}
        del self.untrained["train"]
        for name, size in self.counts.items():
            # The folds' test items are judged together, so one fold's may lack a class.
            if size.n_rarer or (fold and name == "test"):
                continue
            where = f"fold {fold[0] + 1} of {source.path}" if fold else source.path
            found = f"all {size.n_items:,} {name} items have the same label"
            if size.n_positive is not None:
                found = f"{size.n_positive:,} of the {size.n_items:,} {name} items are positive"
            raise UserError(
                f"In {where}, {found} by majority vote. A study needs both classes in every split."
            )


class Data:
    """A data set as the study found it.

    Attributes:
        name: Its name in the study.
        label: That name, with the values of any axes that change the data itself.
        ordinary: The split that `fit` would make.
        folds: Each fold's split. It is empty if the methods are compared on the ordinary one.
        facts: Its size and its questions, for the summary.
        gold_counts: The counts of the tested items that have gold labels.
    """

    def __init__(self, name: str, label: str, source: Source, study: Study) -> None:
        stamps, questions = _file_stamps(source), load_questions(source)
        if "text" not in questions.items.columns:
            raise UserError(
                f"{source.path} has no texts to train on. Name them with --text or --texts."
            )
        self.name, self.label = name, label
        self.ordinary = FoldSplit(questions, source)
        self.snapshot = Snapshot(source, self.ordinary.fingerprint, stamps)
        self.facts = {
            "simulated": questions.first.report.simulated,
            "n_items": questions.n_items,
            "n_raters": questions.n_raters,
            "n_votes": questions.n_votes,
            "questions": self.ordinary.untrained["test"].metadata["questions"],
        }
        n_folds = _auto_folds(questions, source, study) if study.folds == AUTO else int(study.folds)
        try:
            self.folds = [FoldSplit(questions, source, (k, n_folds)) for k in range(n_folds)]
        except UserError as error:
            if study.folds != AUTO:
                raise
            logger.warning("%s So the methods are tested on one split instead of on folds.", error)
            self.folds = []
        self.gold_counts = count(self.judging(gold=True), gold=True)

    def split(self, fold: int | None) -> FoldSplit:
        """Return a fold's split, or the ordinary one for None."""
        return self.ordinary if fold is None else self.folds[fold]

    def judging(self, gold: bool = False) -> Predictions:
        """Return the tested items that judge the methods: by their votes, or by gold labels.

        The column `fold` says which fold tests an item. It is null if every run tests them all.
        """
        tests = [split.untrained["test"] for split in self.folds or [self.ordinary]]
        table = pl.concat(test.table.with_columns(fold=k) for k, test in enumerate(tests))
        if gold:
            has_gold = pl.col(r"^(.*\.)?gold$").is_not_null()
            table = table.filter(pl.any_horizontal(False, has_gold))
        # Items that are held out for their gold labels are in every fold's test split.
        in_one_fold = table.filter(pl.col("item").is_unique())
        if not self.folds or in_one_fold.is_empty():
            table = table.unique("item", maintain_order=True).with_columns(fold=None)
            return Predictions(table, tests[0].metadata)
        return Predictions(in_one_fold, tests[0].metadata)


def _auto_folds(questions: Questions, source: Source, study: Study) -> int:
    """Return the number of folds for `folds: auto`, which is 0 where one split suits better."""
    if (
        keeps_own_splits(questions, source)
        or source.time
        or source.test_fraction is not None
        or questions.n_items > MOST_ITEMS_FOR_FOLDS
        or study.trials
        or holds_gold_out(questions, source)  # gold items judge, and are all tested as it is
    ):
        return 0
    return AUTO_FOLDS


@dataclass(frozen=True, eq=False)
class Run:
    """One training, and what came of it. Runs with one key share a folder, and are trained once.

    Attributes:
        config: Every setting of `fit`.
        varied: The settings that an axis or the search gave it, and that its method reads.
        fold: The fold that it is tested on, or None for the ordinary split.
        repeat: The place of its seed among the cell's.
        trial: Its number in a search, from 1. A trial never sees the test split.
    """

    cell: "Cell"
    method: str
    seed: int
    folder: StoredRun
    config: RunConfig
    varied: Settings
    fold: int | None
    repeat: int
    trial: int | None

    @property
    def key(self) -> str:
        return self.folder.path.name

    @property
    def path(self) -> str:
        """Its folder, relative to the study's."""
        return f"runs/{self.key}"

    @property
    def splits(self) -> tuple[str, ...]:
        """The splits that it scores."""
        return ("val",) if self.trial else ("val", "test")

    @property
    def label(self) -> str:
        which = f"trial {self.trial}" if self.trial else f"seed {self.seed}"
        if self.fold is not None:
            which = f"fold {self.fold + 1}, {which}"
        return f"{self.method}, {which} ({self.cell.label})"

    @property
    def frozen(self) -> bool:
        return bool(self.config.get("model.frozen"))

    @property
    def deterministic(self) -> bool:
        """Whether another seed would give the same model."""
        config = self.config
        sampled = config.get("data.votes_per_item") or config["data.train_fraction"] < 1
        return self.frozen and not sampled and config["model.encoder"] != "scratch"

    @cached_property
    def val(self) -> dict[str, Any]:
        """Its metrics on the validation items. It must have finished or diverged."""
        return self._metrics("val")

    @cached_property
    def test(self) -> dict[str, Any]:
        """Its metrics on the test items."""
        return self._metrics("test")

    def merit(self) -> float:
        """Return the study's metric on validation, with its sign chosen so that more is better."""
        metric = self.cell.study.metric
        return float(SIGNS[metric] * self.val[metric])

    def predictions(self, split: str) -> Predictions:
        """Return the split's items, with the data's labels as they are now and the run's scores.

        A run that diverged counts as a model that has learnt nothing. Leaving it out would flatter
        an unstable method.
        """
        items = self.cell.data.split(self.fold).untrained[split]
        if self.folder.diverged:
            return items
        scores = [
            dotted(question, name)
            for question, task in items.tasks.items()
            for name in task.columns(np.eye(len(task.classes)))
        ]
        stored = Predictions.load(self.folder.predictions(split)).table.select("item", *scores)
        table = items.table.drop(scores).join(stored, on="item", maintain_order="left")
        if split == "test" and not len(table) == len(stored) == len(items):
            raise UserError(
                f"{self.folder} holds predictions for other test items. Remove the folder."
            )
        return Predictions(table, items.metadata)

    def _metrics(self, split: str) -> dict[str, Any]:
        metrics = compute_metrics(self.predictions(split))
        return {
            "f1": metrics.get("macro_f1"),
            "accuracy": None,
        } | metrics  # several questions have none


def finished(runs: Iterable[Run]) -> list[Run]:
    """Return those of the runs that have finished."""
    return [run for run in runs if run.folder.finished]


class Cell:
    """One data set with one value on each axis. Methods are compared within a cell.

    Making one checks every method's settings, so that a mistake costs no training.

    Attributes:
        folds: The folds' numbers, or just None for the ordinary split.
        seeds: The study's. If it gives none: three, or one where more would add little.
        trials: The search's runs so far.
        runs: The runs that are compared, once they are planned.
        final: With folds, the run that trains the recommended method on the ordinary split.
    """

    def __init__(
        self, study: Study, data: Data, axes: Settings, store: Store, resolve: Resolve
    ) -> None:
        self.study, self.data, self.axes = study, data, axes
        self._store, self._resolve = store, resolve
        self.label = cell_label(data.name, axes)
        self.folds: list[int | None] = [*range(len(data.folds))] or [None]
        self.trials: list[Run] = []
        self.runs: list[Run] = []
        self.final: Run | None = None
        for name in study.settings | study.axes | study.space:
            if not any(self._accepts(method, name) for method in study.methods):
                raise UserError(f"None of the study's methods has the setting {name!r}.")
        sample = {k: v[0] if isinstance(v, list) else v.low for k, v in study.space.items()}
        deterministic = [self.make_run(method, sample, 0).deterministic for method in study.methods]
        self.seeds = study.seeds or ([1] if data.folds or all(deterministic) else [1, 2, 3])

    def make_runs(self) -> list[Run]:
        """Return a run for each method, fold and seed, with the settings of the best trial."""
        runs, seeds = [], enumerate(self.seeds)
        for method, fold, (repeat, seed) in itertools.product(
            self.study.methods, self.folds, seeds
        ):
            trials = [run for run in self.trials if (run.method, run.fold) == (method.name, fold)]
            # A method whose every trial failed is run with its own settings.
            best = max(finished(trials), key=Run.merit, default=None)
            seed = (seed + _SEED_STEP * (fold or 0)) % 2**32
            runs.append(self.make_run(method, best.varied if best else {}, seed, fold, repeat))
        return runs

    def make_run(
        self,
        method: Method,
        tuned: Settings,
        seed: int,
        fold: int | None = None,
        repeat: int = 0,
        trial: int | None = None,
    ) -> Run:
        """Return one run of a method, with a search's `tuned` settings on top of all others."""
        shared, varied = (
            {name: value for name, value in layer.items() if self._accepts(method, name)}
            for layer in (self.study.settings, self.axes | tuned)
        )
        config, unused = self._config(method, shared | method.settings | varied)
        # The fingerprint covers the splits, so it tells the folds apart.
        key = _key(config, unused, self.data.split(fold).fingerprint, seed, bool(trial))
        config |= {"seed_everything": seed, "data.source": asdict(self.data.snapshot.source)}
        if fold is not None:
            config |= {"data.fold": [fold, len(self.folds)]}
        varied = {name: value for name, value in varied.items() if name not in unused}
        folder = self._store.run(key)
        return Run(self, method.name, seed, folder, config, varied, fold, repeat, trial)

    def _accepts(self, method: Method, name: str) -> bool:
        """Return whether a study-wide setting applies: a `model.*` one skips classes without it."""
        argument = ".".join(name.split(".")[:2])
        return not name.startswith("model.") or argument in self._config(method, method.settings)[0]

    def _config(self, method: Method, settings: Settings) -> tuple[RunConfig, tuple[str, ...]]:
        """Return every setting of `fit` for a method, and the names of those that it ignores."""
        files = filter(None, [method.config, *self.study.fit_configs])
        flags = {name: value for name, value in settings.items() if not name.startswith(SOURCE)}
        try:
            config, unused = self._resolve([*files, flags])
        except UserError as error:
            raise UserError(f"Method {method.name!r}: {error}") from error
        if config["trainer.num_nodes"] != 1 or str(config["trainer.devices"]) not in ("1", "auto"):
            raise UserError(
                "A study trains each run on one device, so leave `trainer.devices` and "
                "`trainer.num_nodes` alone. `--gpus` and `--slurm` spread the runs."
            )
        return config, unused


def make_cells(study: Study, store: Store, resolve: Resolve) -> list[Cell]:
    """Read the data, and return a cell for each data set and each combination of axis values."""
    cells, data_sets = [], {}
    for name, *values in itertools.product(study.data, *study.axes.values()):
        axes = dict(zip(study.axes, values, strict=True))
        label = cell_label(name, {k: v for k, v in axes.items() if k.startswith(SOURCE)})
        if label not in data_sets:
            changes = {
                setting.removeprefix(SOURCE): value
                for setting, value in (study.settings | axes).items()
                if setting.startswith(SOURCE)
            }
            data_sets[label] = Data(name, label, Source.of(study.data[name], **changes), study)
        cells.append(Cell(study, data_sets[label], axes, store, resolve))
    return cells


def cell_label(name: str, axes: Settings) -> str:
    """Return a data set's name with some axis values, as in `tickets, data.soft=true`."""
    return ", ".join([name, *(f"{axis}={spell(value)}" for axis, value in axes.items())])


def _key(config: RunConfig, unused: tuple[str, ...], *identity: object) -> str:
    """Return a hash of the settings that decide a run's result, and of `identity`.

    No path is hashed, so a file may be moved or renamed.
    """
    skipped = tuple(f"{name}." for name in _NOT_IN_KEY + unused)
    deciding = {
        name: _content(value) if name.rpartition(".")[2] in _MAY_NAME_FILES else value
        for name, value in config.items()
        if not f"{name}.".startswith(skipped)
    }
    text = json.dumps([deciding, *identity], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _content(value: Any) -> Any:
    """Return the checksums of the local encoder, run, bundle or file that a value names, if any."""
    path = Path(str(value))
    files = [path, RunFolder(path).best, path / MANIFEST]  # a manifest holds checksums
    if (path / "config.json").is_file():
        files = sorted(path.glob("[!.]*"))
    digests = [_digest(file.resolve(), file.stat().st_mtime_ns) for file in files if file.is_file()]
    return digests or value


@lru_cache
def _digest(path: Path, modified: int) -> str:
    return sha256(path)
