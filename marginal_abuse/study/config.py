"""`Study`: which methods to compare on which data, and how its YAML file is read and checked."""

import json
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import yaml

from marginal_abuse.data.source import AsTyped, Source
from marginal_abuse.errors import UserError, listed
from marginal_abuse.presets import locate, preset
from marginal_abuse.training.config import SOURCE

Settings = dict[str, Any]  # `fit` flags without their dashes, such as {"model.encoder": "scratch"}
METRICS = {"pr_auc": "PR AUC", "roc_auc": "ROC AUC", "cross_entropy": "cross-entropy"}
AUTO = "auto"
_MOST_FOLDS = 20
_SET_BY_THE_STUDY = (
    "seed_everything",
    "trainer.default_root_dir",
    "resume",
    "ckpt_path",
    "data.source",
    "data.fold",
)
_DEFAULT_SPACE = {
    "model.learning_rate": {"low": 1e-5, "high": 3e-4, "log": True},
    "trainer.max_epochs": {"low": 1, "high": 4},
    "data.batch_size": [16, 32, 64],
    "data.soft": [False, True],
}


@dataclass(frozen=True)
class Range:
    """The numbers that a search may try: whole ones if both ends are whole."""

    low: float
    high: float
    log: bool = False


@dataclass(frozen=True)
class Method:
    """One way to train: a config of `fit`, settings on top of it, or both."""

    name: str
    config: Path | None
    settings: Settings


@dataclass(frozen=True)
class Study:
    """Every method is trained in every cell: a data set with one value from each axis.

    After `name`, the fields are the keys of a study config, which docs/comparing.md describes.
    The baseline is first among `methods`. `seeds` is None if the user gave none, and `folds` is a
    count, 0 for one split, or `auto`.
    """

    name: str
    data: dict[str, Source]
    methods: list[Method]
    baseline: str
    seeds: list[int] | None
    folds: int | str
    metric: str
    fit_configs: list[Path]
    settings: Settings
    axes: dict[str, list[Any]]
    trials: int
    space: dict[str, Range | list[Any]]

    def __post_init__(self) -> None:
        names = [method.name for method in self.methods]
        if len(set(names)) < len(names) or len(names) < 2:
            raise UserError(
                f"A study needs two or more methods with different names: {listed(names)}."
            )
        if self.baseline not in names:
            raise UserError(
                f"The baseline {self.baseline!r} is not among the methods, {listed(names, 30)}."
            )
        if type(self.trials) is not int or self.trials < 0:
            raise UserError(f"`trials` must be a whole number, 0 or more, and is {self.trials!r}.")
        is_count = type(self.folds) is int and 2 <= self.folds <= _MOST_FOLDS
        if not is_count and self.folds not in (0, AUTO):
            raise UserError(
                f"`folds` is {self.folds!r}. It must be from 2 to {_MOST_FOLDS}, 0 for one split, "
                "or auto."
            )
        if self.metric not in list(METRICS):
            raise UserError(f"`metric` is {self.metric!r}, and must be one of {listed(METRICS)}.")
        if self.trials and not self.space:
            raise UserError(
                "The search has nothing to try: every setting in its `space` is already fixed, or "
                "is one of the `axes`."
            )


def read_study(
    config: str | Path, overrides: dict[str, Any], source: dict[str, Any], settings: Settings
) -> Study:
    """Return the study that a config describes, with the caller's changes.

    Args:
        config: The config's path, or the name of a shipped one.
        overrides: Values that replace the config's keys.
        source: Fields of `Source`, for every data set. A `path` replaces the config's data.
        settings: Settings of `fit`. They are fixed, so they are no longer axes or searched.
    """
    path = _find(config, "study", Path())
    keys = _read_keys(path) | overrides
    name, data = path.stem, _data_sets(source.get("path") or keys.get("data"), path)
    if source.get("path"):
        name += f"-{next(iter(data))}"

    baseline = str(keys.get("baseline", "majority"))
    methods = [_method(entry, path) for entry in _as_list(keys.get("methods"))]
    if "methods" in overrides and all(method.name != baseline for method in methods):
        methods.append(_method(baseline, path))

    settings = _settings(settings, "the command")
    axes = _settings(keys.get("axes"), "axes")
    space = _settings(keys.get("space"), "space", may_change_data=False)
    if space and "trials" not in keys:
        raise UserError("The study has a search `space`. Say how many `trials` each method gets.")
    trials = keys.get("trials", 0)
    return Study(
        name,
        {label: Source.of(found, **source) for label, found in data.items()},
        sorted(methods, key=lambda method: method.name != baseline),
        baseline,
        _seeds(keys["seeds"]) if "seeds" in keys else None,
        keys.get("folds", AUTO) or 0,
        keys.get("metric", "pr_auc"),
        [_find(entry, "trainer", path.parent) for entry in _as_list(keys.get("fit_configs"))],
        keys["settings"] | settings,
        {axis: _choices(axis, values) for axis, values in axes.items() if axis not in settings},
        trials,
        {
            setting: _dimension(setting, values)
            for setting, values in (space or _DEFAULT_SPACE).items()
            if trials and setting not in settings | axes
        },
    )


def spell(value: Any) -> str:
    """Return a setting's value as it is typed after a flag."""
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _read_keys(path: Path, *extended_by: Path) -> dict[str, Any]:
    """Return a config's keys, over those of the config that it extends. `settings` are merged."""
    if path.resolve() in extended_by:
        raise UserError(f"{path} extends itself.")
    try:
        text = path.read_bytes()
        keys = yaml.safe_load(text)
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    if not isinstance(keys, dict):
        raise UserError(f"{path} is not a config: it should hold `key: value` lines.")
    known = ["extends", *(field.name for field in fields(Study)[1:])]
    if unknown := [key for key in keys if key not in known]:
        raise UserError(f"{path}: a study has no key {listed(unknown)}, only {listed(known, 20)}.")
    if "data" in keys:
        keys["data"] = yaml.load(text, AsTyped)["data"]  # there, the label `no` is a word
    base = {}
    if "extends" in keys:
        parent = _find(keys["extends"], "study", path.parent)
        base = _read_keys(parent, path.resolve(), *extended_by)
    keys["settings"] = base.get("settings", {}) | _settings(keys.get("settings"), "settings")
    return base | keys


def _find(name: object, kind: str, beside: Path) -> Path:
    """Return a config by its shipped name, or by its path from here or from the study's folder."""
    path = Path(str(name))
    if not path.suffix and len(path.parts) == 1:
        return preset(kind, path.name)
    for found in (locate(path), beside / path):
        if found.is_file():
            return found
    raise UserError(f"There is no config file {name}.")


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    return [value] if value else []


def _data_sets(data: object, study: Path) -> dict[str, Source]:
    """Return the source of each data set in `data`, by its name."""
    if not data:
        raise UserError("Name the labels to compare on: `compare PATH`, or `data:` in the config.")
    sources = {}
    for entry in _as_list(data):
        given = dict(entry) if isinstance(entry, dict) else {"path": entry}
        name, path = given.pop("name", None), given.pop("path", None)
        if isinstance(path, str) and Source.is_config(path):
            path = _find(path, "data", study.parent)
        source = Source.of(path, **{k: v for k, v in given.items() if v not in (None, "")})
        if not source.path:
            raise UserError(f"{study}: each data set needs a `path`.")
        name = str(name or Path(source.path.partition(":")[0]).resolve().stem)
        if name in sources:
            raise UserError(f"{study}: two data sets are called {name!r}. Give each a `name`.")
        sources[name] = source
    return sources


def _method(entry: object, study: Path) -> Method:
    given = entry if isinstance(entry, dict) else {"config": entry}
    config = _find(given["config"], "method", study.parent) if "config" in given else None
    name = given.get("name") or (config and config.stem)
    if not name or set(given) - {"name", "config", "settings"}:
        raise UserError(
            f"The method {entry!r} should be a shipped method's name, the path of a `fit` config, "
            "or a mapping with `name`, and `config` or `settings` or both."
        )
    settings = _settings(given.get("settings"), f"method {name!r}", may_change_data=False)
    return Method(str(name), config, settings)


def _settings(given: object, where: str, may_change_data: bool = True) -> Settings:
    """Return settings of `fit` under their short dotted names, if a study may set them."""
    if not isinstance(given, dict | None):
        raise UserError(f"In {where}, give `fit` flags as a mapping, like `model.encoder: NAME`.")
    settings = {str(k).replace(".init_args.", "."): value for k, value in (given or {}).items()}
    for name, value in settings.items():
        if name in _SET_BY_THE_STUDY or (name.startswith(SOURCE) and not may_change_data):
            raise UserError(
                f"In {where}, {name!r} cannot be set, because the study's `seeds`, `folds` and "
                "`data` decide it."
            )
        if name in ("model", "data", "trainer") and isinstance(value, dict):
            raise UserError(f"In {where}, write settings with dots, like `{name}.NAME: VALUE`.")
    return settings


def _seeds(given: object) -> list[int]:
    seeds = range(1, given + 1) if type(given) is int else given
    if (
        not isinstance(seeds, list | tuple | range)
        or not all(type(seed) is int and 0 <= seed < 2**32 for seed in seeds)
        or not 0 < len(seeds) == len(set(seeds))
    ):
        raise UserError(f"`seeds` must be a count or a list of different seeds, not {given!r}.")
    return list(seeds)


def _choices(name: str, values: object) -> list[Any]:
    if not isinstance(values, list) or not 0 < len(values) == len(set(map(spell, values))):
        raise UserError(f"{name!r} needs a list of different values, and has {values!r}.")
    return values


def _dimension(name: str, values: object) -> Range | list[Any]:
    """Return what a search may try for one setting."""
    if not isinstance(values, dict):
        return _choices(name, values)
    with suppress(KeyError, TypeError, ValueError):
        bounds = dict(values)
        for end in ("low", "high"):
            if type(bounds[end]) is not int:  # YAML reads 1e-5, which has no dot, as a string
                bounds[end] = float(bounds[end])
        found = Range(**bounds)
        if found.low < found.high and (found.low > 0 or not found.log):
            return found
    raise UserError(
        f"{name!r} needs a list of values, or a range with `low` < `high` (both over 0 with "
        f"`log`). It has {values!r}."
    )
