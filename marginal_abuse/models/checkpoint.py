"""The checkpoint format: tensors and plain values only, so that it loads weights-only."""

import inspect
import os
import pickle
import zipfile
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import torch

from marginal_abuse.aggregation import Aggregator
from marginal_abuse.encoding.encoder import weights_hash as weights_hash
from marginal_abuse.errors import UserError, check_version, listed
from marginal_abuse.plugins import class_path, import_stored_class
from marginal_abuse.runs import BEST
from marginal_abuse.tasks import Binary

FORMAT_VERSION = 2
KEY, DATA_SETTINGS = "marginal_abuse", "datamodule_hyper_parameters"
_OURS = ("class_path", "encoder_config", "tokenizer", "crowds", "context", "precision", "data")
_SETTINGS = ("hyper_parameters", DATA_SETTINGS)


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """Load a checkpoint without running any code from it."""
    path = Path(path)
    if not path.is_file():
        raise UserError(f"There is no checkpoint file {path}. `fit` writes RUN/{BEST}.")
    try:
        with zipfile.ZipFile(path) as archive:  # torch itself skips the checksums
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"wrong checksum of {damaged}")
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"The checkpoint {path} holds Python objects, which are not safe to load."
        ) from error
    except (zipfile.BadZipFile, RuntimeError, EOFError, OSError) as error:
        raise UserError(
            f"The checkpoint {path} is truncated, damaged or not a checkpoint ({error})."
        ) from error
    ours = checkpoint.get(KEY, {}) if isinstance(checkpoint, dict) else {}
    check_version(f"The checkpoint {path}", ours.get("format_version"), FORMAT_VERSION)
    ours = checkpoint[KEY] = migrated(ours)
    missing = [key for key in _OURS if key not in ours]
    if missing := missing + [key for key in ("state_dict", *_SETTINGS) if key not in checkpoint]:
        raise UserError(f"The checkpoint {path} is incomplete: it has no {listed(missing)}.")
    for key in _SETTINGS:
        _check_classes(checkpoint.get(key))
    return checkpoint


def migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """Our part of a checkpoint, in the newest format."""
    for version in range(stored["format_version"], FORMAT_VERSION):
        stored = _MIGRATIONS[version](stored) | {"format_version": version + 1}
    return stored


def _one_question(stored: dict[str, Any]) -> dict[str, Any]:
    """Version 1 knew one yes/no question, and no context."""
    if "crowd" not in stored:
        return stored  # it is incomplete, which `read_checkpoint` reports
    crowd = dict(stored["crowd"])
    rate = crowd.pop("positive_rate")
    crowd |= {"shares": [1 - rate, rate], "task": Binary().state()}
    return stored | {"crowds": {"": crowd}, "context": []}


_MIGRATIONS = {1: _one_question}


def plain_values(value: Any) -> Any:
    """A setting as plain values. An aggregator becomes its class path and arguments."""
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, str | os.PathLike):
        return str(value)
    if isinstance(value, Mapping):
        return {str(key): plain_values(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [plain_values(entry) for entry in value]
    if not isinstance(value, Aggregator):
        raise UserError(f"A setting must be a plain value or an aggregator, not {value!r}.")
    parameters = inspect.signature(type(value)).parameters.values()
    names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if lost := [name for name in names if not hasattr(value, name)]:
        raise UserError(
            f"Cannot store the settings of {class_path(type(value))}: it must keep the argument "
            f"{lost[0]!r} as an attribute of that name."
        )
    arguments = {name: plain_values(getattr(value, name)) for name in names}
    return {"class_path": class_path(type(value)), "init_args": arguments}


def revive(value: Any) -> Any:
    """Undo `plain_values`, for a model's settings."""
    if isinstance(value, dict):
        entries = {key: revive(entry) for key, entry in value.items()}
        if "class_path" in value:
            return _stored_class(value["class_path"])(**entries["init_args"])
        return entries
    return value


def _stored_class(path: str) -> Any:
    """The only objects that stored settings may name are aggregators."""
    return import_stored_class(path, Aggregator)


def _check_classes(value: Any) -> None:
    if isinstance(value, dict) and "class_path" in value:
        _stored_class(str(value["class_path"]))
    if isinstance(value, dict | list):
        for entry in value.values() if isinstance(value, dict) else value:
            _check_classes(entry)
