"""From a study to its runs."""

import copy
import itertools
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from marginal_abuse.data import Source
from marginal_abuse.epochs import USUAL_EPOCHS, enough_epochs
from marginal_abuse.errors import UserError, listed
from marginal_abuse.study.config import SOURCE, Method, Settings, Study, spell
from marginal_abuse.study.data import Data, read_data
from marginal_abuse.study.keys import Resolved, by_option, run_key

_SEED_STEP = 1000  # each fold has a seed of its own, so that one lucky seed cannot carry them all


@dataclass(frozen=True, eq=False)
class Cell:
    """One data set with one value on each axis. Methods are compared within a cell."""

    data: Data
    axes: Settings

    @property
    def label(self) -> str:
        return _label(self.data.name, self.axes)

    @property
    def folds(self) -> list[int | None]:
        return [*range(len(self.data.folds))] or [None]


@dataclass(frozen=True, eq=False)
class Run:
    """One training. Runs with one key have one result, and only the first is trained.

    `repeat` is the seed's place among the study's. `varied` holds the settings that an axis or the
    search gave it and that its method reads. A trial never sees the test split.
    """

    cell: Cell
    method: str
    seed: int
    key: str
    settings: dict[str, Any]
    varied: Settings = field(default_factory=dict)
    trial: int | None = None
    fold: int | None = None
    repeat: int = 0

    @property
    def label(self) -> str:
        which = f"seed {self.seed}" if self.trial is None else f"trial {self.trial}"
        fold = "" if self.fold is None else f"fold {self.fold + 1}, "
        return f"{self.method}, {fold}{which} ({self.cell.label})"

    @property
    def tuned(self) -> Settings:
        """What the search tried or chose."""
        return {name: value for name, value in self.varied.items() if name not in self.cell.axes}

    @property
    def frozen(self) -> bool:
        return bool(by_option(self.settings).get("model.frozen"))

    @property
    def steady(self) -> bool:
        """Whether another seed would give the same model."""
        found = by_option(self.settings)
        drawn = found.get("data.votes_per_item") or found.get("data.train_fraction", 1) < 1
        return self.frozen and not drawn and found["model.encoder"] != "scratch"


class Plan:
    """Reads the data and checks every method's settings, so that a mistake costs no training."""

    def __init__(self, study: Study, resolve: Callable[[list[Any]], Resolved]) -> None:
        self.study = study
        self._resolve = resolve
        self._resolved: dict[str, Resolved] = {}
        self.cells = _cells(study)
        for name in (*study.settings, *study.axes, *study.space):
            if not any(self._accepts(method, name) for method in study.methods):
                raise UserError(f"None of the study's methods has the setting {name!r}.")
        sample = {k: v[0] if isinstance(v, list) else v.low for k, v in study.space.items()}
        self.seeds: dict[Cell, tuple[int, ...]] = {}
        for cell in self.cells:
            steady = [self._run(cell, method, sample, 0).steady for method in study.methods]
            one = (cell.data.folds or all(steady)) and not study.every_seed
            self.seeds[cell] = study.seeds[:1] if one else study.seeds

    def runs(
        self, cell: Cell, method: Method, tuned: Settings, fold: int | None = None
    ) -> list[Run]:
        """The runs that are tested on one fold, or on the ordinary split: one for each seed."""
        offset = _SEED_STEP * (fold or 0)
        return [
            self._run(cell, method, tuned, (seed + offset) % 2**32, fold=fold, repeat=repeat)
            for repeat, seed in enumerate(self.seeds[cell])
        ]

    def trial(
        self, cell: Cell, method: Method, tuned: Settings, number: int, fold: int | None = None
    ) -> Run:
        """One step of a search. Its seed is none of the study's, so that those stay fresh."""
        seed = next(seed for seed in itertools.count() if seed not in self.study.seeds)
        return self._run(cell, method, tuned, seed, number, fold)

    def _run(
        self,
        cell: Cell,
        method: Method,
        tuned: Settings,
        seed: int,
        trial: int | None = None,
        fold: int | None = None,
        repeat: int = 0,
    ) -> Run:
        shared, varied = (
            {name: value for name, value in layer.items() if self._accepts(method, name)}
            for layer in (self.study.settings, cell.axes | tuned)
        )
        resolved = self._settings(method, shared | method.settings | varied)
        settings = copy.deepcopy(resolved.settings)
        settings["seed_everything"] = seed
        data = settings["data"].get("init_args", settings["data"])
        data["source"] = asdict(cell.data.snapshot.source)
        if fold is not None:
            data["fold"] = [fold, len(cell.data.folds)]
        division, trainer = cell.data.division(fold), settings["trainer"]
        if trainer["max_epochs"] is None and trainer["max_steps"] == -1:
            trainer["max_epochs"] = self._epochs(by_option(settings), division.sizes["train"])
            resolved = resolved._replace(settings=resolved.settings | {"trainer": trainer})
        # The fingerprint covers the splits, so it tells the folds apart.
        key = run_key(resolved, division.fingerprint, seed, trial is not None)
        used = {name: value for name, value in varied.items() if name not in resolved.unused}
        return Run(cell, method.name, seed, key, settings, used, trial, fold, repeat)

    def _epochs(self, settings: Settings, size: dict[str, Any]) -> int:
        if settings.get("model.frozen") or not self.study.enough_steps:
            return USUAL_EPOCHS
        step_size = settings["data.batch_size"] * settings["trainer.accumulate_grad_batches"]
        return enough_epochs(round(size["n_items"] * settings["data.train_fraction"]), step_size)

    def _accepts(self, method: Method, name: str) -> bool:
        """A study-wide model setting, such as `model.pooling`, passes over classes without it."""
        if not name.startswith("model."):
            return True
        known = by_option(self._settings(method, method.settings).settings)
        return name.split(".")[1] in {k.split(".")[1] for k in known if k.startswith("model.")}

    def _settings(self, method: Method, settings: Settings) -> Resolved:
        layers: list[Any] = [*filter(None, [method.config]), *self.study.fit_configs]
        names = sorted(settings, key=lambda name: name.count("."))  # a class before its arguments
        layers += [{name: settings[name]} for name in names if not name.startswith(SOURCE)]
        if (key := spell(layers)) not in self._resolved:
            try:
                self._resolved[key] = self._resolve(layers)
            except UserError as error:
                raise UserError(f"Method {method.name!r}: {error}") from error
        trainer = self._resolved[key].settings["trainer"]
        if trainer.get("num_nodes", 1) != 1 or str(trainer["devices"]) not in ("1", "auto"):
            raise UserError(
                "A study trains each run on one device, so leave `trainer.devices` and "
                "`trainer.num_nodes` alone. `--gpus` and `--slurm` spread the runs."
            )
        return self._resolved[key]


def _cells(study: Study) -> list[Cell]:
    cells = []
    for name, base in study.data.items():
        found: dict[str, Data] = {}
        for values in itertools.product(*study.axes.values()):
            axes = dict(zip(study.axes, values, strict=True))
            changes = {
                setting.removeprefix(SOURCE): value
                for setting, value in (study.settings | axes).items()
                if setting.startswith(SOURCE)
            }
            if spell(changes) not in found:
                label = _label(name, {k: v for k, v in axes.items() if k.startswith(SOURCE)})
                found[spell(changes)] = read_data(name, label, Source.of(base, **changes), study)
            cells.append(Cell(found[spell(changes)], axes))
    columns = {column for cell in cells for column in cell.data.groups.columns}
    if missing := [column for column in study.groups if column not in columns]:
        raise UserError(f"`groups` names {listed(missing)}, and no data set has such a column.")
    return cells


def _label(name: str, axes: Settings) -> str:
    return ", ".join([name, *(f"{axis}={spell(value)}" for axis, value in axes.items())])
