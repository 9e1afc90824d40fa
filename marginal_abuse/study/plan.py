"""From a `Study` to its `Run`s: the data and its folds, the cells, and each run's settings.

An *axis* is a setting that the study varies, and a *cell* is one data set with one value on each
axis. A *trial* is a run in a search for a method's best settings. A run has *diverged* if its
training broke down.
"""

import hashlib
import itertools
import json
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from marginal_abuse.data import Questions, Source, assign_splits, load_questions
from marginal_abuse.data.readers.files import input_files
from marginal_abuse.data.splits import holds_gold_out, keeps_own_splits, unit_names
from marginal_abuse.encoding.languages import choose_encoder
from marginal_abuse.errors import UserError
from marginal_abuse.evaluation import Predictions, compute_metrics
from marginal_abuse.evaluation.predictions import prediction_table
from marginal_abuse.files import sha256
from marginal_abuse.runs import BEST
from marginal_abuse.serving.bundle import MANIFEST
from marginal_abuse.study.config import NAMES, Settings, Study, spell
from marginal_abuse.study.statistics import SIGNS
from marginal_abuse.study.store import Store
from marginal_abuse.tasks import Binary, Task, dotted
from marginal_abuse.training.config import SOURCE, RunConfig

AUTO_FOLDS = 3  # about as much training as three seeds on one split
MOST_ITEMS_FOR_FOLDS = 20_000
FIGURES = (*SIGNS, "f1", "accuracy")  # those that are reported for each run
_SEED_STEP = 1000  # each fold has a seed of its own, so that one lucky seed cannot carry them all
Resolved = tuple[RunConfig, tuple[str, ...]]  # every setting of `fit`, and those a method ignores
Resolve = Callable[[list[Any]], Resolved]  # from layers of settings, as `Fitter.resolve` does
logger = logging.getLogger(__name__)


class Counts:
    """How many items there are, and how their labels fall by majority vote, or by gold labels.

    `n_positive` is None unless there is just one yes/no question. `n_rarer` is the size of a
    decision's smaller class, for the decision in which that is largest.
    """

    def __init__(self, items: Predictions, gold: bool = False) -> None:
        questions = items.resampler(gold=gold).questions
        sizes = [
            np.bincount(y, minlength=2).tolist() for question in questions for y in question.labels
        ]
        self.n_items = len(items)
        self.n_positive = sizes[0][1] if items.tasks == {"": Binary()} else None
        self.n_rarer: int = max(map(min, sizes))


def checksums(source: Source) -> list[str]:
    """Return the checksum of each of a source's files."""
    return [*map(sha256, input_files(source))]


class FoldSplit:
    """One division of the items into train, val and test: a fold's, or else the ordinary one.

    Args:
        fold: The fold's number from 0, and the number of folds. None gives the ordinary split,
            which is the one that `fit` would make.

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
        tasks = {}
        outputs = {}
        for name, votes in split.select_split("train").votes.items():
            tasks[name] = Task.of(votes)
            rates = np.bincount(votes.majority(), minlength=votes.n_classes) / max(votes.n_items, 1)
            scores = tasks[name].compact(np.tile(rates, (split.n_items, 1)))
            outputs[name] = {"row": np.arange(split.n_items), "score": scores}
        units = unit_names(split.items, source)
        table = prediction_table(split.items.select("item"), split, tasks, outputs, unit=units)
        items = Predictions(table, {"questions": {name: tasks[name].state() for name in tasks}})

        self.fingerprint = split.fingerprint
        self.counts = {}
        self.untrained = {}
        for name in ("train", "val", "test"):
            self.untrained[name] = items.select(split.items["split"].to_numpy() == name)
            self.counts[name] = counts = Counts(self.untrained[name])
            # The folds' test items are judged together, so one fold's may lack a class.
            if counts.n_rarer or (fold and name == "test"):
                continue
            where = f"fold {fold[0] + 1} of {source.path}" if fold else source.path
            fault = f"all {counts.n_items:,} {name} items have the same label"
            if counts.n_positive is not None:
                fault = f"{counts.n_positive:,} of the {counts.n_items:,} {name} items are positive"
            raise UserError(
                f"In {where}, {fault} by majority vote. A study needs both classes in every split."
            )
        del self.untrained["train"]


class Data:
    """A data set as the study found it.

    Attributes:
        name: Its name in the study.
        label: That name, with the values of any axes that change the data itself.
        checksums: Those of its files, by which a worker tells whether they have changed.
        choose_encoder: Gives the encoder that a name such as `auto-small` stands for on its texts.
        ordinary: The split that `fit` would make.
        n_folds: The number of folds, or 0 if the methods are compared on the ordinary split.
        tested: The splits on which they are compared: each fold's by its number, or else the
            ordinary one under None.
        facts: Its size and its questions, for the summary.
        counts: The counts of the items that judge the methods.
        gold_counts: The same for those that have gold labels.
    """

    def __init__(self, name: str, label: str, source: Source, study: Study) -> None:
        self.name = name
        self.label = label
        self.source = source
        self.checksums = checksums(source)
        questions = load_questions(source)
        if "text" not in questions.items:
            raise UserError(
                f"{source.path} has no texts to train on. Name them with --text or --texts."
            )
        self.choose_encoder = cache(partial(choose_encoder, texts=questions.items["text"]))
        self.ordinary = FoldSplit(questions, source)
        self.facts = {
            "simulated": questions.first.report.simulated,
            "n_items": questions.n_items,
            "n_raters": questions.n_raters,
            "n_votes": questions.n_votes,
            **self.ordinary.untrained["test"].metadata,
        }
        suits_one_split = (
            keeps_own_splits(questions, source)
            or source.time
            or source.test_fraction is not None
            or questions.n_items > MOST_ITEMS_FOR_FOLDS
            or study.trials
            or holds_gold_out(questions, source)  # gold items judge, and are all tested as it is
        )
        n_folds = study.folds
        if n_folds == "auto":
            n_folds = 0 if suits_one_split else AUTO_FOLDS
        folds: dict[int | None, FoldSplit] = {}
        try:
            folds = {k: FoldSplit(questions, source, (k, n_folds)) for k in range(n_folds)}
        except UserError as error:
            if study.folds != "auto":
                raise
            logger.warning("%s So the methods are tested on one split instead of on folds.", error)
        self.n_folds = len(folds)
        self.tested = folds or {None: self.ordinary}
        self.counts = Counts(self.judging(False))
        self.gold_counts = Counts(self.judging(True), True)

    def judging(self, gold: bool) -> Predictions:
        """Return the tested items that judge the methods: by their votes, or by gold labels.

        The column `fold` says which fold tests an item. It is null if every run tests them all.

        Their scores are those of a model that has learnt nothing.
        """
        table = pl.concat(
            split.untrained["test"].table.with_columns(fold=fold)
            for fold, split in self.tested.items()
        )
        if gold:
            table = table.filter(pl.any_horizontal(False, pl.col(r"^(.*\.)?gold$").is_not_null()))
        # Items that are held out for their gold labels are in every fold's test split.
        judges = table.filter(pl.col("item").is_unique())
        if judges.is_empty():
            judges = table.unique("item", maintain_order=True).with_columns(fold=None)
        return Predictions(judges, self.ordinary.untrained["test"].metadata)


class Run:
    """One training, and what came of it. Runs with one key share a folder, and are trained once.

    Args:
        cell: The cell that it belongs to.
        method: The name of its method.
        tuned: A search's settings, which lie on top of all others.
        seed: Its random seed.
        fold: The fold that it is tested on, or None for the ordinary split.
        repeat: The place of its seed among the cell's.
        trial: Its number in a search, from 1. A trial never sees the test split.

    Attributes:
        key: A hash of the settings, data and seed that decide its result. It names its `folder`.
        config: Every setting of `fit`.
        varied: The settings that an axis or the search gave it, and that its method reads.
        path: Its `folder`, relative to the study's.
        splits: The splits that it scores.
        deterministic: Whether another seed would give the same model.
    """

    def __init__(
        self,
        cell: "Cell",
        method: str,
        tuned: Settings,
        seed: int,
        fold: int | None = None,
        repeat: int = 0,
        trial: int | None = None,
    ) -> None:
        self.cell = cell
        self.method = method
        self.seed = seed
        self.fold = fold
        self.repeat = repeat
        self.trial = trial
        self.splits = ("val",) if trial else ("val", "test")
        study = cell.study
        data = cell.data
        self._split = data.tested.get(fold, data.ordinary)

        shared = cell.applicable(method, study.settings)
        varied = cell.applicable(method, cell.axis_values | tuned)
        config, unused = cell.resolve(method, shared | study.methods[method].settings | varied)
        config = config.with_encoders(data.choose_encoder)
        self.varied = {name: varied[name] for name in varied if name not in unused}
        # The fingerprint covers the splits, so it tells the folds apart.
        self.key = run_key(config, unused, self._split.fingerprint, seed, bool(trial))
        self.folder = cell.store.run(self.key)
        self.path = f"runs/{self.key}"
        self.config = config | {
            "seed_everything": seed,
            "data.source": asdict(data.source),
        }
        which = f"trial {trial}" if trial else f"seed {seed}"
        if fold is not None:
            self.config |= {"data.fold": [fold, data.n_folds]}
            which = f"fold {fold + 1}, {which}"
        self.label = f"{method}, {which} ({cell.label})"

        self.frozen = bool(config.get("model.frozen"))
        sampled = config.get("data.votes_per_item") or config["data.train_fraction"] < 1
        self.deterministic = self.frozen and not sampled and config["model.encoder"] != "scratch"

    @cached_property
    def metrics(self) -> dict[str, Settings]:
        """What `compute_metrics` gives for each of its splits, by the split's name.

        Each has all of `FIGURES` among its keys. The run must have finished or diverged.
        """
        metrics = {}
        for split in self.splits:
            figures = compute_metrics(self.predictions(split))
            # Classes and grades have a macro F1. Several questions have no F1 or accuracy.
            metrics[split] = {"f1": figures.get("macro_f1"), "accuracy": None} | figures
        return metrics

    @property
    def validation(self) -> float:
        """The study's metric on the validation items."""
        return self.metrics["val"][self.cell.study.metric]

    def merit(self) -> float:
        """Return `validation`, with its sign chosen so that more is better."""
        return SIGNS[self.cell.study.metric] * self.validation

    def predictions(self, split: str) -> Predictions:
        """Return the split's items, with the data's labels as they are now and the run's scores.

        A run that diverged counts as a model that has learnt nothing. Leaving it out would flatter
        an unstable method.
        """
        items = self._split.untrained[split]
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


def finished(runs: Iterable[Run], method: str | None = None) -> list[Run]:
    """Return those of the runs that have finished: all of them, or only one method's."""
    return [run for run in runs if method in (None, run.method) and run.folder.finished]


class Cell:
    """One data set with one value on each axis. Methods are compared within a cell.

    Making one checks every method's settings, so that a mistake costs no training.

    Args:
        resolve: Turns configs and settings into every setting of `fit`.

    Attributes:
        axis_values: Its value on each axis.
        axes: The same, as the values are typed.
        seeds: The study's. If it gives none: three, or one where more would add little.
        trials: The runs of the search, once it has ended.
        runs: The runs that are compared. A search replaces them.
        frozen: Whether some of them leave the encoder frozen, which makes this a preview.
        title: Its `label`, with a mark if it is one.
        final: With folds, the run that trains the recommended method on the ordinary split.
    """

    def __init__(
        self,
        study: Study,
        data: Data,
        axis_values: Settings,
        store: Store,
        resolve: Resolve,
    ) -> None:
        self.study = study
        self.data = data
        self.store = store
        self._resolve = resolve
        self.axis_values = axis_values
        self.label = cell_label(data.name, axis_values)
        self.axes = {axis: spell(value) for axis, value in axis_values.items()}
        self.trials: list[Run] = []
        self.final: Run | None = None
        sample = {name: values[0] for name, values in study.space.items()}  # or a range's low end
        given = study.settings | axis_values | sample
        if unknown := set(given).difference(*(self.applicable(m, given) for m in study.methods)):
            raise UserError(f"None of the study's methods has the setting {min(unknown)!r}.")
        deterministic = [Run(self, method, sample, 0).deterministic for method in study.methods]
        self.seeds = study.seeds or ([1] if data.n_folds or all(deterministic) else [1, 2, 3])
        self.plan_runs()

    def plan_runs(self) -> None:
        """Plan a run for each method, fold and seed, with the settings of the best trial."""
        self.runs = []
        for method, fold in itertools.product(self.study.methods, self.data.tested):
            # A method whose every trial failed is run with its own settings.
            trials = [run for run in finished(self.trials, method) if run.fold == fold]
            tuned = max(trials, key=Run.merit).varied if trials else {}
            for repeat, seed in enumerate(self.seeds):
                seed = (seed + _SEED_STEP * (fold or 0)) % 2**32
                self.runs.append(Run(self, method, tuned, seed, fold, repeat))
        self.frozen = any(run.frozen for run in self.runs)
        self.title = f"{self.label} (frozen preview)" if self.frozen else self.label

    def best_run(self, method: str) -> Run:
        """Return a method's best finished run on validation; of equals, the first."""
        return max(finished(self.runs, method), key=Run.merit)

    def applicable(self, method: str, settings: Settings) -> Settings:
        """Return the settings that apply to a method: a `model.*` one skips classes without it."""
        known, _ = self.resolve(method, self.study.methods[method].settings)
        return {
            name: value
            for name, value in settings.items()
            if not name.startswith("model.") or ".".join(name.split(".")[:2]) in known
        }

    def resolve(self, method: str, settings: Settings) -> Resolved:
        """Return every setting of `fit` for a method, and the names of those that it ignores.

        `settings` lie on top of the method's configs.
        """
        flags = {name: settings[name] for name in settings if not name.startswith(SOURCE)}
        try:
            config, unused = self._resolve([*self.study.methods[method].configs, flags])
        except UserError as error:
            raise UserError(f"Method {method!r}: {error}") from error
        if config["trainer.num_nodes"] != 1 or str(config["trainer.devices"]) not in ("1", "auto"):
            raise UserError(
                "A study trains each run on one device, so leave `trainer.devices` and "
                "`trainer.num_nodes` alone. `--gpus` and `--slurm` spread the runs."
            )
        return config, unused


def make_cells(study: Study, store: Store, resolve: Resolve) -> list[Cell]:
    """Read the data, and return a cell for each data set and each combination of axis values."""
    cells = []
    data_sets = {}
    for name, *values in itertools.product(study.data, *study.axes.values()):
        axes = dict(zip(study.axes, values, strict=True))
        label = cell_label(name, {axis: axes[axis] for axis in axes if axis.startswith(SOURCE)})
        if label not in data_sets:
            changes = RunConfig(study.settings | axes).under(SOURCE)
            data_sets[label] = Data(name, label, Source.of(study.data[name], **changes), study)
        cells.append(Cell(study, data_sets[label], axes, store, resolve))
    return cells


def cell_label(name: str, axes: Settings) -> str:
    """Return a data set's name with some axis values, as in `tickets, data.soft=true`."""
    return ", ".join([name, *(f"{axis}={spell(value)}" for axis, value in axes.items())])


def count_trainings(runs: list[Run]) -> int:
    """Return the number of these runs, with the trials before them and the final runs after.

    With folds, each data set has one final run, which trains the winner on the ordinary split.
    """
    n_trials = sum(run.cell.study.trials for run in runs if not run.repeat)
    return len(runs) + n_trials + len({run.cell.data for run in runs if run.fold is not None})


def run_key(config: Mapping[str, Any], unused: tuple[str, ...], *identity: object) -> str:
    """Return 16 hex digits: a hash of the settings that decide a run's result, and of `identity`.

    No path is hashed, so a file may be moved or renamed.

    `unused` names the settings that the method ignores. `identity` is whatever else tells runs
    apart, such as the data's fingerprint and the seed.
    """
    skipped = tuple(f"{name}." for name in [*NAMES["not_in_key"], *unused])
    deciding = {
        name: _content(value) if name.endswith(tuple(NAMES["may_name_files"])) else value
        for name, value in config.items()
        if not f"{name}.".startswith(skipped)
    }
    text = json.dumps([deciding, *identity], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _content(value: Any) -> Any:
    """Return a list of checksums if a value names a local encoder, run, bundle or file.

    Any other value comes back as it is.
    """
    path = Path(str(value))
    files = [path, path / BEST, path / MANIFEST]  # a manifest holds checksums
    if (path / "config.json").is_file():
        files = sorted(path.glob("[!.]*"))
    digests = [_digest(file.resolve(), file.stat().st_mtime_ns) for file in files if file.is_file()]
    return digests or value


@lru_cache
def _digest(path: Path, modified: int) -> str:
    """Return a file's checksum, which is computed again only once it has been `modified`."""
    return sha256(path)
