"""The method that `fit` trains when its options and configs name none."""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from marginal_abuse.errors import UserError
from marginal_abuse.presets import locate, preset
from marginal_abuse.training.warm_start import earlier_settings

Layer = Path | Mapping[str, Any]
"""A config file, or settings under nested or dotted names. A later layer overrides an earlier."""

DEFAULT_METHOD = "shared_rater"  # chosen on validation: see docs/results.md
ONE_HEAD_METHOD = "majority_soft"  # a standard classifier has no place for raters' heads
_NAME_A_METHOD = ("model.class_path.", "data.aggregator.", "data.soft.", "ckpt_path.")
_HOLD_SETTINGS = {"-c": "", "--config": "", "--model": "model", "--data": "data"}


def starting_layers(layers: Sequence[Layer], options: Sequence[str]) -> list[Layer]:
    """The settings that lie under the user's: a method if they name none, and a warm start's.

    So a named method never inherits part of the default, and chosen targets are never ignored.
    """
    found = [_keys("", str(locate(part)) if isinstance(part, Path) else part) for part in layers]
    for option, following in pairwise([*options, ""]):
        name, equals, value = option.partition("=")
        value = value if equals else following
        if name == "-c" or name.startswith("--"):
            found.append(
                _keys(_HOLD_SETTINGS.get(name, name[2:]), None if value == "null" else value)
            )
    given = {key.replace(".init_args", ""): value for keys in found for key, value in keys}
    start = given.get("model.warm_start")
    method, of_encoder = earlier_settings(str(start)) if start else (None, {})
    if any(f"{key}.".startswith(_NAME_A_METHOD) for key in given):
        return [of_encoder]
    one_head = (of_encoder | given).get("model.readout") == "native" or "data.teacher" in given
    return [method or preset("method", ONE_HEAD_METHOD if one_head else DEFAULT_METHOD), of_encoder]


def _keys(prefix: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The dotted keys that a config, or a part of one, sets, with their values."""
    if isinstance(value, str) and prefix in _HOLD_SETTINGS.values():
        value = _read(value)
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _keys(f"{prefix}.{key}".lstrip("."), inner)
    elif value is not None or prefix == "data.aggregator":  # a null aggregator is majority vote
        yield "model.class_path" if prefix == "model" else prefix, value


def _read(value: str) -> Any:
    """A file's settings or inline ones. What cannot be read is left for the parser to explain."""
    try:
        path = Path(value).expanduser()
        if os.path.isfile(path):  # noqa: PTH113 (Path raises on a long inline config)
            return yaml.safe_load(path.read_bytes())
        if os.path.exists(path):  # noqa: PTH110
            raise UserError(
                f"{value} is not a regular file, so it cannot be searched for a method. Name the "
                "method before it, as in --config configs/method/majority.yaml."
            )
        return yaml.safe_load(value)
    except (OSError, RuntimeError, yaml.YAMLError):
        return value
