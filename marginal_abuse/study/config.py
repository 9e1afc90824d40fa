"""What a study is, and how its YAML file is read."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from marginal_abuse.data.source import AsTyped, Source
from marginal_abuse.errors import UserError, listed
from marginal_abuse.presets import locate, preset

Settings = dict[str, Any]  # `fit` flags without their dashes, such as {"model.encoder": "scratch"}
SOURCE = "data.source."
METRICS = ("pr_auc", "roc_auc", "cross_entropy")
AUTO = "auto"
_MOST_FOLDS = 20
_KEYS = (
    *("extends", "data", "methods", "baseline", "seeds", "folds", "metric"),
    *("fit_configs", "settings", "axes", "trials", "space", "groups"),
)
_OWNED: tuple[str, ...] = ("seed_everything", "trainer.default_root_dir", "resume", "ckpt_path")
_OWNED += ("data.source", "data.fold")
_SPACE = {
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
    name: str
    config: Path | None
    settings: Settings = field(default_factory=dict)


@dataclass(frozen=True)
class Study:
    """Every method is trained with every seed in every cell: a data set and one value an axis.

    `folds` is a count, 0 for one split, or `auto`. Folds and frozen heads need no second seed, so
    they use the first alone unless `every_seed` is set. Runs whose length is not given train for
    two epochs, or with `enough_steps` for longer on small data, as `fit` does.
    """

    name: str
    data: dict[str, Source]
    methods: tuple[Method, ...]
    baseline: str
    seeds: tuple[int, ...]
    metric: str
    fit_configs: tuple[Path, ...]
    settings: Settings
    axes: dict[str, list[Any]]
    trials: int
    space: dict[str, Range | list[Any]]
    groups: tuple[str, ...]
    folds: int | str
    every_seed: bool
    enough_steps: bool = False


def read_study(
    config: str, overrides: dict[str, Any], source: dict[str, Any], settings: Settings
) -> Study:
    """Read a study config, given by its path or its shipped name.

    The rest is the command line's: values for the config's keys, fields of `Source`, and `fit`
    settings. A setting that is given there is fixed, so it is no longer an axis or searched.
    """
    path = _find(config, "study", Path())
    raw = _read_study_file(path, ()) | overrides
    data = {"path": source["path"]} if source.get("path") else raw.get("data")
    sources = {name: Source.of(found, **source) for name, found in _data(data, path).items()}
    methods = tuple(_method(entry, path) for entry in _list(raw, "methods"))
    names = [method.name for method in methods]
    baseline = str(raw.get("baseline", "majority"))
    if "methods" in overrides and baseline not in names:
        methods, names = (_method(baseline, path), *methods), [baseline, *names]
    if len(set(names)) < len(names) or len(names) < 2:
        raise UserError(f"A study needs two or more methods with different names: {listed(names)}.")
    if baseline not in names:
        raise UserError(f"The baseline {baseline!r} is not among the methods, {listed(names, 30)}.")
    trials = raw.get("trials", 0)
    if type(trials) is not int or trials < 0:
        raise UserError(f"`trials` must be a whole number, 0 or more, and is {trials!r}.")
    folds = raw.get("folds") or 0
    if folds != AUTO and (type(folds) is not int or folds not in (0, *range(2, _MOST_FOLDS + 1))):
        raise UserError(
            f"`folds` is {folds!r}. It must be from 2 to {_MOST_FOLDS}, 0 for one split, or auto."
        )
    if raw.get("space") and "trials" not in raw:
        raise UserError("The study has a search `space`. Say how many `trials` each method gets.")
    if (metric := raw.get("metric", "pr_auc")) not in METRICS:
        raise UserError(f"`metric` is {metric!r}, and must be one of {listed(METRICS)}.")
    axes = {
        name: _choices(name, values)
        for name, values in _settings(raw.get("axes"), "axes").items()
        if name not in settings
    }
    space = {
        name: _dimension(name, values)
        for name, values in (_settings(raw.get("space"), "space", False) or _SPACE).items()
        if trials and name not in settings and name not in axes
    }
    if trials and not space:
        raise UserError(
            "The search has nothing to try: every setting in its `space` is already fixed, or is "
            "one of the `axes`."
        )
    return Study(
        name=path.stem + (f"-{next(iter(sources))}" if source.get("path") else ""),
        data=sources,
        methods=tuple(sorted(methods, key=lambda method: method.name != baseline)),
        baseline=baseline,
        seeds=_seeds(raw.get("seeds", 3)),
        metric=metric,
        fit_configs=tuple(_find(c, "trainer", path.parent) for c in _list(raw, "fit_configs")),
        settings=_settings(raw.get("settings"), "settings") | _settings(settings, "the command"),
        axes=axes,
        trials=trials,
        space=space,
        groups=tuple(map(str, _list(raw, "groups"))),
        folds=folds,
        every_seed="seeds" in overrides or raw.get("every_seed", False),
    )


def spell(value: Any) -> str:
    """A setting's value as it is typed after a flag."""
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _read_study_file(path: Path, extending: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in extending:
        raise UserError(f"{path} extends itself.")
    raw = _read_yaml(path)
    if unknown := [key for key in raw if key not in _KEYS]:
        raise UserError(f"{path}: a study has no key {listed(unknown)}, only {listed(_KEYS, 20)}.")
    if type(raw.get("folds")) is int:
        raw["every_seed"] = "seeds" in raw
    if "extends" not in raw:
        return raw
    base = _read_study_file(
        _find(raw["extends"], "study", path.parent), (*extending, path.resolve())
    )
    if base.get("folds") == AUTO:  # a study that builds on the default one keeps its one split
        del base["folds"]
    settings = [_settings(layer.get("settings"), "settings") for layer in (base, raw)]
    return base | raw | {"settings": settings[0] | settings[1]}


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        raw, as_typed = (yaml.load(path.read_bytes(), way) for way in (yaml.SafeLoader, AsTyped))
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    if not isinstance(raw, dict):
        raise UserError(f"{path} is not a config: it should hold `key: value` lines.")
    return raw | ({"data": as_typed["data"]} if raw.get("data") else {})  # a label `no` is a word


def _find(name: object, kind: str, beside: Path) -> Path:
    """A config by its shipped name, or by its path from here or from the study's own folder."""
    path = Path(str(name))
    if not path.suffix and len(path.parts) == 1:
        return preset(kind, path.name)
    for found in (locate(path), beside / path):
        if found.is_file():
            return found
    raise UserError(f"There is no config file {name}.")


def _list(raw: dict[str, Any], key: str) -> list[Any]:
    value = raw.get(key) or []
    return list(value) if isinstance(value, list | tuple) else [value]


def _data(data: object, study: Path) -> dict[str, Source]:
    if not data:
        raise UserError("Name the labels to compare on: `compare PATH`, or `data:` in the config.")
    sources = {}
    for entry in data if isinstance(data, list) else [data]:
        given = dict(entry) if isinstance(entry, dict) else {"path": entry}
        name, path = given.pop("name", None), given.pop("path", None)
        if isinstance(path, str) and path.endswith((".yaml", ".yml")):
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
    return Method(str(name), config, _settings(given.get("settings"), f"method {name!r}", False))


def _settings(raw: object, where: str, may_change_data: bool = True) -> Settings:
    if not isinstance(raw, dict | None):
        raise UserError(f"In {where}, give `fit` flags as a mapping, like `model.encoder: NAME`.")
    settings = {str(name).replace(".init_args.", "."): value for name, value in (raw or {}).items()}
    for name, value in settings.items():
        if name in _OWNED or (name.startswith(SOURCE) and not may_change_data):
            raise UserError(
                f"In {where}, {name!r} cannot be set, because the study's `seeds`, `folds` and "
                "`data` decide it."
            )
        if name in ("model", "data", "trainer") and isinstance(value, dict):
            raise UserError(f"In {where}, write settings with dots, like `{name}.NAME: VALUE`.")
    return settings


def _seeds(seeds: object) -> tuple[int, ...]:
    values = list(range(1, seeds + 1)) if type(seeds) is int else seeds
    if (
        not isinstance(values, list | tuple | range)
        or not all(type(seed) is int and 0 <= seed < 2**32 for seed in values)
        or not 0 < len(values) == len(set(values))
    ):
        raise UserError(f"`seeds` must be a count or a list of different seeds, not {seeds!r}.")
    return tuple(values)


def _choices(name: str, values: object) -> list[Any]:
    if not isinstance(values, list) or not 0 < len(values) == len(set(map(spell, values))):
        raise UserError(f"{name!r} needs a list of different values, and has {values!r}.")
    return values


def _dimension(name: str, values: object) -> Range | list[Any]:
    if not isinstance(values, dict):
        return _choices(name, values)
    try:
        # YAML reads 1e-5, which has no dot, as a string.
        ends: Settings
        ends = {end: v if type(v := values[end]) is int else float(v) for end in ("low", "high")}
        found = Range(**values | ends)
        if found.low < found.high and (found.low > 0 or not found.log):
            return found
    except (KeyError, TypeError, ValueError):
        pass
    raise UserError(
        f"{name!r} needs a list of values, or a range with `low` < `high` (both over 0 with "
        f"`log`). It has {values!r}."
    )
