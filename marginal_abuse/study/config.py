"""`Study`: which methods to compare on which data, and how its YAML file is read and checked."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from marginal_abuse.data.source import AsTyped, Source
from marginal_abuse.errors import UserError, listed
from marginal_abuse.presets import fixed_data, locate, preset
from marginal_abuse.training.config import SOURCE, entries

Settings = dict[str, Any]  # `fit` flags without their dashes, such as {"model.encoder": "scratch"}
NAMES = fixed_data(__file__)
METRICS = NAMES["metrics"]


class Range(NamedTuple):
    """The numbers that a search may try: whole ones if both ends are whole.

    With `log`, they are drawn evenly on a logarithmic scale.
    """

    low: float
    high: float
    log: bool = False


class Method(NamedTuple):
    """One way to train: configs of `fit`, and settings on top of them."""

    configs: list[Path]
    settings: Settings


class Study:
    """What a study config says, with the caller's changes. docs/comparing.md describes its keys.

    Args:
        config: The config's path, or the name of a shipped one.
        overrides: Values that replace the config's keys.
        source: Fields of `Source`, for every data set. A `path` replaces the config's data.
        fixed: Settings of `fit`, for every run. They are no longer axes or searched.

    Attributes:
        data: Each data set's source, by its name.
        baseline: The name of the method that the others must beat.
        methods: Each method by its name, with the baseline first.
        seeds: None if the user gave none.
        folds: A count, 0 for one split, or `auto` for folds where the data suits them.
        settings: Settings of `fit` for every run.
        axes: The settings that the study varies, each with its values. The methods are compared
            in every combination of them.
        trials: How many settings a search tries for each method. With 0 there is no search.
        metric: The figure that picks the winner. `metric_name` is what reports call it.
        shown_metrics: The two metrics whose gains a report shows, with `metric` first.
        space: What a search may try for each setting. It is empty if there are no `trials`.
    """

    def __init__(
        self, config: str | Path, overrides: Settings, source: Settings, fixed: Settings
    ) -> None:
        path = _find(config, "study", Path())
        keys = _read_keys(path)
        folder = path.parent
        # Folds take the place of seeds, so a config that gives seeds gets no folds unasked.
        keys = {"folds": 0 if "seeds" in keys else "auto"} | keys | overrides
        self.data = _data_sets(source.get("path") or keys.get("data"), source, folder)
        self.name = f"{path.stem}-{next(iter(self.data))}" if source.get("path") else path.stem

        self.baseline = baseline = str(keys.get("baseline", "majority"))
        shared = [_find(entry, "trainer", folder) for entry in entries(keys.get("fit_configs"))]
        named = [_method(entry, shared, folder) for entry in entries(keys.get("methods"))]
        if "methods" in overrides and baseline not in dict(named):
            named.append(_method(baseline, shared, folder))
        methods = dict(named)
        if len(methods) < max(len(named), 2):
            names = listed(name for name, _ in named)
            raise UserError(f"A study needs two or more methods with different names: {names}.")
        if baseline not in methods:
            raise UserError(
                f"The baseline {baseline!r} is not among the methods, {listed(methods, 30)}."
            )
        self.methods = {baseline: methods[baseline]} | methods

        self.seeds = _seeds(keys["seeds"]) if "seeds" in keys else None
        self.folds = keys["folds"] or 0
        if self.folds not in (*range(2, 21), 0, "auto"):
            raise UserError(
                f"`folds` is {self.folds!r}. It must be from 2 to 20, 0 for one split, or auto."
            )
        self.metric = str(keys.get("metric", "pr_auc"))
        if self.metric not in METRICS:
            raise UserError(f"`metric` is {self.metric!r}, and must be one of {listed(METRICS)}.")
        self.metric_name = METRICS[self.metric]
        # Cross-entropy needs the fewest items to tell methods apart, so its gain is always shown.
        other = "pr_auc" if self.metric == "cross_entropy" else "cross_entropy"
        self.shown_metrics = self.metric, other

        fixed = _settings(fixed, "the command")
        self.settings: Settings = keys["settings"] | fixed
        axes = _settings(keys.get("axes"), "axes")
        self.axes = {name: _choices(name, axes[name]) for name in axes if name not in fixed}
        if keys.get("space") and "trials" not in keys:
            raise UserError(
                "The study has a search `space`. Say how many `trials` each method gets."
            )
        self.trials = trials = keys.get("trials", 0)
        if type(trials) is not int or trials < 0:
            raise UserError(f"`trials` must be a whole number, 0 or more, and is {trials!r}.")
        self.space = _search_space(keys.get("space"), fixed | axes) if trials else {}


def spell(value: Any) -> str:
    """Return a setting's value as it is typed after a flag."""
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _read_keys(path: Path, *extended_by: Path) -> Settings:
    """Return a config's keys, over those of the config that it extends. `settings` are merged.

    `extended_by` are the configs that led to this one, by which a circle is found.
    """
    if any(map(path.samefile, extended_by)):
        raise UserError(f"{path} extends itself.")
    try:
        text = path.read_bytes()
        keys = yaml.safe_load(text)
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    if not isinstance(keys, dict):
        raise UserError(f"{path} is not a config: it should hold `key: value` lines.")
    if unknown := keys.keys() - NAMES["keys"]:
        raise UserError(
            f"{path}: a study has no key {listed(unknown)}, only {listed(NAMES['keys'], 20)}."
        )
    if "data" in keys:
        keys["data"] = yaml.load(text, AsTyped)["data"]  # there, the label `no` is a word
    base = {}
    if "extends" in keys:
        base = _read_keys(_find(keys["extends"], "study", path.parent), path, *extended_by)
    keys["settings"] = base.get("settings", {}) | _settings(keys.get("settings"), "settings")
    return base | keys


def _find(name: object, kind: str, folder: Path) -> Path:
    """Return the path of a config, given a shipped one's name or a path from here or `folder`.

    `kind` says which shipped configs a name is among: `study`, `method`, `trainer` or `data`.
    """
    path = Path(str(name))
    if not path.suffix and len(path.parts) == 1:
        return preset(kind, path.name)
    for file in (locate(path), folder / path):
        if file.is_file():
            return file
    raise UserError(f"There is no config file {name}.")


def _data_sets(data: object, changes: Settings, folder: Path) -> dict[str, Source]:
    """Return the source of each data set in `data`, with `changes` to its fields, by its name.

    `data` is the config's key of that name, and `folder` is where the config lies.
    """
    if not data:
        raise UserError("Name the labels to compare on: `compare PATH`, or `data:` in the config.")
    sources = {}
    for entry in entries(data):
        fields = entry if isinstance(entry, dict) else {"path": entry}
        fields = {name: value for name, value in fields.items() if value not in (None, "")}
        name = fields.pop("name", None)
        path = fields.pop("path", None)
        if isinstance(path, str) and Source.is_config(path):
            path = _find(path, "data", folder)
        source = Source.of(path, **fields | changes)
        if not source.path:
            raise UserError(f"The study's data set {entry!r} needs a `path`.")
        name = str(name or Path(source.path.partition(":")[0]).resolve().stem)
        if name in sources:
            raise UserError(
                f"Two of the study's data sets are called {name!r}. Give each a `name`."
            )
        sources[name] = source
    return sources


def _method(entry: object, shared: list[Path], folder: Path) -> tuple[str, Method]:
    """Return the name and the method in one entry of `methods`. `shared` are the `fit_configs`.

    Those are configs of `fit` that every method gets. `folder` is where the study's config lies.
    """
    keys = entry if isinstance(entry, dict) else {"config": entry}
    configs = [_find(keys["config"], "method", folder)] if "config" in keys else []
    name = keys.get("name") or (configs and configs[0].stem)
    if not name or keys.keys() - {"name", "config", "settings"}:
        raise UserError(
            f"The method {entry!r} should be a shipped method's name, the path of a `fit` config, "
            "or a mapping with `name`, and `config` or `settings` or both."
        )
    settings = _settings(keys.get("settings"), f"method {name!r}", may_change_data=False)
    return str(name), Method(configs + shared, settings)


def _settings(given: object, where: str, may_change_data: bool = True) -> Settings:
    """Return settings of `fit` under their short dotted names, if a study may set them.

    A short name has no `.init_args`. `where` says in an error where they were given.
    `may_change_data` allows the fields of the data's `Source`.
    """
    if not isinstance(given, dict | None):
        raise UserError(f"In {where}, give `fit` flags as a mapping, like `model.encoder: NAME`.")
    settings = {str(k).replace(".init_args.", "."): value for k, value in (given or {}).items()}
    for name, value in settings.items():
        if name in NAMES["set_by_the_study"] or (name.startswith(SOURCE) and not may_change_data):
            raise UserError(
                f"In {where}, {name!r} cannot be set, because the study's `seeds`, `folds` and "
                "`data` decide it."
            )
        if name in ("model", "data", "trainer") and isinstance(value, dict):
            raise UserError(f"In {where}, write settings with dots, like `{name}.NAME: VALUE`.")
    return settings


def _seeds(given: object) -> list[int]:
    """Return the seeds that a count or a list stands for."""
    seeds = entries(range(1, given + 1) if type(given) is int else given)
    valid = {seed for seed in seeds if type(seed) is int and 0 <= seed < 2**32}
    if not 0 < len(valid) == len(seeds):
        raise UserError(f"`seeds` must be a count or a list of different seeds, not {given!r}.")
    return seeds


def _choices(name: str, values: object) -> list[Any]:
    """Return the values of an axis or of a searched setting, if they are a list of them."""
    if not isinstance(values, list) or not 0 < len(values) == len(set(map(spell, values))):
        raise UserError(f"{name!r} needs a list of different values, and has {values!r}.")
    return values


def _search_space(space: object, taken: Settings) -> dict[str, Range | list[Any]]:
    """Return the range or the values that a search may try, by setting.

    `space` is the config's key of that name, and by default that of the shipped study `search`.
    Settings in `taken` are fixed or are axes, and so are left out.
    """
    space = space or _read_keys(preset("study", "search"))["space"]
    space = _settings(space, "space", may_change_data=False)
    if space.keys() <= taken.keys():
        raise UserError(
            "The search has nothing to try: every setting in its `space` is already fixed, or "
            "is one of the `axes`."
        )
    return {name: _dimension(name, space[name]) for name in space if name not in taken}


def _dimension(name: str, values: object) -> Range | list[Any]:
    """Return one entry of `space`, checked: a `Range` for a mapping, or else a list of values."""
    if not isinstance(values, dict):
        return _choices(name, values)
    with suppress(TypeError, ValueError):
        low, high, log = Range(**values)
        if not type(low) is type(high) is int:  # YAML reads 1e-5, which has no dot, as a string
            low = float(low)
            high = float(high)
        if low < high and (low > 0 or not log):
            return Range(low, high, log)
    raise UserError(
        f"{name!r} needs a list of values, or a range with `low` < `high` (both over 0 with "
        f"`log`). It has {values!r}."
    )
