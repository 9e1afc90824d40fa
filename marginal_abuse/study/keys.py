"""A run's key: a hash of what decides its result, and of nothing else.

A setting that is newer than the study format is left out while it has its default, so that stored
runs keep their keys. Such a default must therefore never change its meaning.
"""

import hashlib
import inspect
import json
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from marginal_abuse.files import sha256
from marginal_abuse.plugins import import_class
from marginal_abuse.runs import RunFolder
from marginal_abuse.serving.bundle import MANIFEST

_NO_EFFECT = (
    *("seed_everything", "resume", "data.source", "data.num_workers", "trainer.default_root_dir"),
    *("trainer.enable_model_summary", "trainer.enable_progress_bar", "trainer.log_every_n_steps"),
    *("trainer.logger", "trainer.profiler"),
)
_FILES = ("encoder", "first_step", "gold", "warm_start", "teacher", "unlabelled")
_RELEASED = yaml.safe_load(Path(__file__).with_name("released.yaml").read_bytes())


class Resolved(NamedTuple):
    """Every setting of a `fit`, with the names that its method ignores and its `new_defaults`."""

    settings: dict[str, Any]
    unused: tuple[str, ...] = ()
    new: tuple[str, ...] = ()


def run_key(resolved: Resolved, fingerprint: str, seed: int, trial: bool) -> str:
    """The fingerprint stands for the data source, so a file may be moved, renamed or reordered."""
    trainer = _RELEASED["trainer"] | resolved.settings["trainer"]
    skipped = tuple(f"{name}." for name in (*_NO_EFFECT, *resolved.unused, *resolved.new))
    settings = {
        name: _content(value) if name.rpartition(".")[2] in _FILES else value
        for name, value in by_option(resolved.settings | {"trainer": trainer}).items()
        if not f"{name}.".startswith(skipped)
    }
    text = json.dumps([settings, fingerprint, seed, trial], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def new_defaults(prefix: str, settings: dict[str, Any], kind: type = object) -> Iterator[str]:
    """The dotted names of a class's newer settings that have their defaults.

    A plug-in's own settings always count, since nothing tells which of them are new.
    """
    if "class_path" in settings:
        kind, settings = import_class(settings["class_path"], object), settings.get("init_args", {})
    released = set(_RELEASED.get(prefix, ()))
    defaults: dict[str, Any] = {}
    for base in kind.__mro__:
        ours = prefix == "trainer" or base.__module__.startswith("marginal_abuse.")
        released.update(_RELEASED["classes"].get(base.__name__, ()) if ours else ())
        if inspect.isfunction(init := vars(base).get("__init__")):
            for name, found in inspect.signature(init).parameters.items():
                defaults.setdefault(name, found.default if ours else found.empty)
    for name, value in settings.items():
        default = defaults.get(name, inspect.Parameter.empty)
        if name not in released and value == (list(default) if type(default) is tuple else default):
            yield f"{prefix}.{name}"
        elif isinstance(value, dict):
            yield from new_defaults(f"{prefix}.{name}", value)


def by_option(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under the dotted names that flags use."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat |= by_option(value, prefix if name == "init_args" else f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def _content(value: Any) -> Any:
    """A local encoder or checkpoint counts by its bytes, not by its path."""
    if not isinstance(value, str):
        return value
    path = Path(value)
    found = [path, RunFolder(path).best, path / MANIFEST]  # a manifest holds checksums
    found = sorted(path.glob("[!.]*")) if (path / "config.json").is_file() else found
    digests = [_digest(file.resolve(), file.stat().st_mtime_ns) for file in found if file.is_file()]
    return digests or value


@lru_cache
def _digest(path: Path, modified: int) -> str:
    return sha256(path)
