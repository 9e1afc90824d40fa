"""What a checkpoint holds beside the weights, and how it is read.

It holds tensors and plain values only, so that loading one runs no code from it.
"""

import inspect
import json
import os
import pickle
import re
import zipfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import torch

from marginal_abuse.aggregation import Aggregator
from marginal_abuse.data import Annotations
from marginal_abuse.encoding.tokenizer import Tokenizer
from marginal_abuse.errors import UserError, listed
from marginal_abuse.migrations import Stored, upgraded, with_moved_classes
from marginal_abuse.plugins import class_path, import_stored_class
from marginal_abuse.runs import BEST
from marginal_abuse.tasks import Task

KEY = "marginal_abuse"
DATA_SETTINGS = "datamodule_hyper_parameters"
_OURS = {"class_path", "encoder_config", "tokenizer", "crowds", "context", "precision", "data"}
_SETTINGS = ("hyper_parameters", DATA_SETTINGS)
# Stored settings reach LightningCLI as `name=value`. It imports a `class_path`, even one in a
# string of YAML, and takes a bare string for one if it is the value of `aggregator` or `help`.
_NAMES_A_CLASS = r"class_path\W*[:=]|\b(aggregator|help)=(?!None$)"


@dataclass(frozen=True)
class Crowd:
    """One question's training raters, in the order of a model's heads, and how they answered.

    Attributes:
        raters: Their ids.
        n_votes: How many training votes each gave.
        shares: The share of the training votes that each class has.
        task: The kind of question, and its classes.
    """

    raters: list[str]
    n_votes: list[int]
    shares: list[float]
    task: Task

    @classmethod
    def of(cls, votes: Annotations) -> "Crowd":
        """Return the raters who cast these votes, with their counts and the classes' shares."""
        shares = votes.class_counts().sum(0) / votes.n_votes
        sizes = votes.votes_per_rater().tolist()
        return cls(list(votes.raters), sizes, shares.tolist(), Task.of(votes))


@dataclass(frozen=True, eq=False)
class TrainingSpec:
    """What a model and a data module must agree on. Both receive it, and checkpoints store it.

    Attributes:
        crowds: Each question's task and raters, by its name.
        tokenizer: Texts to token ids.
        data_settings: The data module's arguments, as plain values.
        data_record: The data's fingerprint and sizes, how its labels were read, and its `History`.
        context: The columns that the encoder reads before the text.
    """

    crowds: dict[str, Crowd]
    tokenizer: Tokenizer
    data_settings: Stored
    data_record: Stored
    context: tuple[str, ...] = ()

    @property
    def tasks(self) -> dict[str, Task]:
        """Each question's kind, by its name."""
        return {name: crowd.task for name, crowd in self.crowds.items()}

    @classmethod
    def read(cls, checkpoint: Stored) -> "TrainingSpec":
        """Return the spec that `write` stored in a checkpoint's dict."""
        stored = checkpoint[KEY]
        return cls(
            {
                name: Crowd(**crowd | {"task": Task.from_state(crowd["task"])})
                for name, crowd in stored["crowds"].items()
            },
            Tokenizer(**stored["tokenizer"]),
            checkpoint[DATA_SETTINGS],
            stored["data"],
            tuple(stored["context"]),
        )

    def write(self, checkpoint: Stored) -> None:
        """Add the spec to a checkpoint that is being saved."""
        checkpoint[DATA_SETTINGS] = self.data_settings
        checkpoint[KEY] |= {
            "crowds": {n: asdict(c) | {"task": c.task.state()} for n, c in self.crowds.items()},
            "tokenizer": asdict(self.tokenizer),
            "data": self.data_record,
            "context": list(self.context),
        }


def read_checkpoint(path: str | Path) -> Stored:
    """Return a checkpoint's dict in today's format, without running any code from it.

    It has the weights in `state_dict`, the model's arguments in `hyper_parameters`, and the data
    module's under `DATA_SETTINGS`. Under `KEY` are the method's `class_path`, `encoder_config`,
    `tokenizer`, `crowds`, `context`, `precision` and `data`, which is the spec's `data_record`.

    It may name only a method and aggregators, of this package or a plug-in.
    """
    if not Path(path).is_file():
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
    ours = upgraded("checkpoint", ours, f"The checkpoint {path}")
    missing = (_OURS - ours.keys()) | ({"state_dict", *_SETTINGS} - checkpoint.keys())
    if missing:
        raise UserError(f"The checkpoint {path} is incomplete: it lacks {listed(sorted(missing))}.")
    ours = checkpoint[KEY] = with_moved_classes(ours)
    ours["class_path"] = class_path(import_stored_class(str(ours["class_path"]), torch.nn.Module))
    for key in _SETTINGS:
        checkpoint[key] = with_moved_classes(checkpoint[key])
        for name, value in leaves(checkpoint[key]):
            if re.search(_NAMES_A_CLASS, option := f"{name}={value}"):
                import_stored_class(option.partition("=")[2], Aggregator)
    # A release from before this setting read the labels without asking, so they are read so again.
    checkpoint[DATA_SETTINGS].get("source", {}).setdefault("doubts", "ignore")
    return checkpoint


def plain_values(value: Any) -> Any:
    """Return a setting as JSON values. An aggregator becomes its `class_path` and `init_args`."""
    return json.loads(json.dumps(value, default=_plain_form))


def _plain_form(value: Any) -> Any:
    """Return a JSON value for an enum, a NumPy value, a path or an aggregator. Refuse others."""
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return str(value)
    if not isinstance(value, Aggregator):
        raise UserError(f"A setting must be a plain value or an aggregator, not {value!r}.")
    parameters = inspect.signature(type(value)).parameters.values()
    names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    try:
        arguments = {name: getattr(value, name) for name in names}
    except AttributeError as error:
        raise UserError(
            f"Cannot store the settings of {class_path(type(value))}: it must keep the argument "
            f"{error.name!r} as an attribute of that name."
        ) from error
    return {"class_path": class_path(type(value)), "init_args": arguments}


def revive(value: Any) -> Any:
    """Return stored settings with each dict that has a `class_path` made an aggregator again."""
    if not isinstance(value, dict):
        return value
    if "class_path" in value:
        return import_stored_class(value["class_path"], Aggregator)(**revive(value["init_args"]))
    return {key: revive(entry) for key, entry in value.items()}


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted name, value) for each single value in nested dicts and lists.

    Each name starts with `name` and a dot, and has a list's positions in it as keys.
    """
    if value and isinstance(value, dict | list):
        for key, entry in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(entry, f"{name}.{key}")
    else:
        yield name, value
