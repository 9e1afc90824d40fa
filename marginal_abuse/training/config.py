"""One run's settings as plain values, and the layers that they are made from.

Nothing here imports torch. `parsing.resolve` checks layers and fills in the defaults.
"""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from marginal_abuse.data import Source
from marginal_abuse.encoding import pinned
from marginal_abuse.encoding.languages import AUTO_ENCODERS
from marginal_abuse.errors import UserError
from marginal_abuse.presets import locate

Place = str | os.PathLike[str]

Layer = Place | Mapping[str, Any]
"""A config file, or settings under nested or dotted names. A later layer overrides an earlier."""

Option = tuple[str, Any]
"""A setting's dotted name, and its value."""

SOURCE = "data.source."
_CLASSES = ("model", "model.aggregator", "data.aggregator")  # each has a class path and arguments
_IN_FILES = ("config", "model", "data", "trainer")  # each may be given as a file, or as YAML
_GROUPS = ("", "data.source", *_IN_FILES, *_CLASSES)

USUAL_EPOCHS = 2
_ENOUGH_STEPS = 150
_MOST_EPOCHS = 10  # beyond this, a model only learns a handful of items by heart


@dataclass(frozen=True, eq=False)
class RunConfig(Mapping[str, Any]):
    """A run's settings, by the dotted names that the command line uses.

    `config["model"]` is the method's class path, and `config["model.encoder"]` one of its
    arguments. `config | {"data.fold": [0, 5]}` is a changed copy.
    """

    _settings: dict[str, Any]

    @classmethod
    def of(cls, layer: Layer) -> Self:
        """Return the settings in one layer, unchecked and with no defaults added."""
        return cls({}) | layer

    def __getitem__(self, name: str) -> Any:
        return self._settings[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._settings)

    def __len__(self) -> int:
        return len(self._settings)

    def __or__(self, changes: Layer) -> Self:
        return type(self)(self._settings | dict(options_in(changes)))

    def under(self, prefix: str) -> dict[str, Any]:
        """Return the settings that start with a prefix such as `trainer.`, keyed without it."""
        return {k.removeprefix(prefix): v for k, v in self.items() if k.startswith(prefix)}

    def with_encoders(self, choose: Callable[[str], str], kept: Mapping[str, Any] = {}) -> Self:
        """Return a copy in which each encoder such as `auto-base` is the one that `choose` gives.

        If `kept` has the setting, as a resumed run's config does, that is used instead.
        """
        return self | {
            setting: kept.get(setting) or choose(self[setting])
            for setting in ("model.encoder", "data.aggregator.encoder")
            if self.get(setting) in AUTO_ENCODERS
        }

    def with_commits(self, pins: dict[str, str]) -> Self:
        """Return a copy in which each hub encoder that a run would load is pinned to a commit.

        `pins` has the pinned names to use, by the names as given. Any new ones are added to it.
        """
        inherits = self.get("model.warm_start") or self.get("model.first_step")
        settings = [] if inherits else ["model.encoder"]
        if str(self.get("data.aggregator")).endswith(".WithText"):
            settings.append("data.aggregator.encoder")
        for setting in settings:
            name = self[setting]
            if name not in pins and (with_commit := pinned(name)) != name:
                pins[name] = with_commit
            self |= {setting: pins.get(name, name)}
        return self

    def to_dict(self) -> dict[str, Any]:
        """Return the settings nested as in config.yaml, without `ckpt_path` and `resume`.

        A class, such as the model, becomes a dict of its `class_path` and its `init_args`.
        """
        nested: dict[str, Any] = {}
        for name, value in self.items():
            *parents, last = name.split(".")
            level = nested
            for parent in parents:
                level = level.setdefault(parent, {})
                if "class_path" in level:
                    level = level.setdefault("init_args", {})
            if name not in ("ckpt_path", "resume"):
                level[last] = {"class_path": value} if name in _CLASSES and value else value
        return nested

    def to_yaml(self) -> str:
        """Return the text of config.yaml."""
        return yaml.safe_dump(self.to_dict(), sort_keys=False)


def diff(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return (its value in `a`, its value in `b`) for each setting that differs, by its name.

    A setting that only one side has is no difference: an older release may not have known it.
    """
    return {name: (a[name], b[name]) for name in a if name in b and a[name] != b[name]}


def enough_epochs(n_items: int, step_size: int, least: int = USUAL_EPOCHS) -> int:
    """Return how many epochs to train on `n_items` when the user does not say: `least` or more.

    Two passes over a small data set are too few steps for an encoder to learn, so it gets more.
    `step_size` is the number of items in one optimiser step, over all devices.

    With MiniLM, 150 steps in place of about 60 raised validation PR AUC by 0.08 to 0.11 on
    HS-Brexit and POPQUORN. On ConvAbuse, 300 were no clear gain over 150.
    """
    steps = math.ceil(n_items / step_size)
    return max(least, min(math.ceil(_ENOUGH_STEPS / steps), _MOST_EPOCHS))


def given(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that are not None, which stands for "not given"."""
    return {name: value for name, value in settings.items() if value is not None}


def entries(value: Any) -> list[Any]:
    """Return a setting that may be a list, one entry, nothing or a mere switch, as a list."""
    if isinstance(value, list | tuple | range):
        return list(value)
    return [value] if value and value is not True else []


def options_in(layer: Layer) -> Iterator[Option]:
    """Yield (dotted name, value) for a layer's settings, each class before its own arguments."""
    return _flatten("" if isinstance(layer, Mapping) else "config", layer, Path())


def _flatten(name: str, value: Any, folder: Path) -> Iterator[Option]:
    """Yield (dotted name, value) for each setting in `value`, which was given under `name`.

    `folder` is that of the config file that holds the value. Paths of further configs start there.
    """
    if name in _IN_FILES and isinstance(value, str | os.PathLike):
        yield from _read(name, os.fspath(value), folder)
    elif name in _GROUPS and isinstance(value, Mapping):
        for key in sorted(value, key=lambda key: (key.count("."), "class_path" not in key)):
            inner = f"{name}.{key}".replace(".init_args", "").removesuffix(".class_path")
            yield from _flatten(inner.removeprefix("config.").lstrip("."), value[key], folder)
    elif value is not None or name not in _IN_FILES:
        yield name, value


def _read(name: str, value: str, folder: Path) -> Iterator[Option]:
    """Yield (dotted name, value) for each setting in the config that was given under `name`.

    `value` is a path, relative to `folder`, or inline YAML. For `model`, it may also be a class's
    name.
    """
    path = locate(folder / os.path.expanduser(value))  # noqa: PTH111 (Path raises on `~nobody`)
    if name == "model" and ":" not in value and not path.is_file():
        yield name, value
        return
    try:
        is_inline = ":" in value and not os.path.exists(path)  # noqa: PTH110 (or on a long name)
        text = value if is_inline else path.read_bytes()
        settings = yaml.safe_load(text) or {}
        if not isinstance(settings, dict):
            raise UserError(f"{value} is not a config: it holds no named settings.")
        # Labels and column names must stay as typed, and YAML reads `no` as false.
        as_typed = Source.fields_in(text) if name == "config" else None
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read {value}: {getattr(error, 'strerror', error)}") from error
    for option in _flatten(name, settings, folder if is_inline else path.parent):
        if option[0] not in ("questions", "data.questions"):  # which `as_typed` holds
            yield option
    yield from _flatten("data.source", as_typed or {}, folder)
