"""A model that is ready to score, and its stored form: a folder of tensors, text and JSON.

A bundle holds an encoder, a linear head and a pooling for each question, and a calibrator and a
threshold for each decision. The folder holds no code and no pickle.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from marginal_abuse import __version__
from marginal_abuse.data.history import History
from marginal_abuse.encoding import Readout
from marginal_abuse.encoding.tokenizer import Tokenizer
from marginal_abuse.errors import UserError, listed
from marginal_abuse.files import file_names, read_json, sha256
from marginal_abuse.migrations import upgraded, version_of
from marginal_abuse.stats.calibration import Calibrator
from marginal_abuse.tasks import Task, dotted
from marginal_abuse.tasks.pooling import Pooling

MANIFEST, CARD = "bundle.json", "README.md"
# Under the usual names, transformers would load the encoder, and put a random head on it.
CONFIG, ENCODER, HEAD = "encoder.json", "encoder.safetensors", "head.safetensors"
HISTORY = "history.safetensors"  # only in bundles of earlier releases
STANDARD = "transformers"
GRAPHS = {"onnx": "model.onnx", "int8": "model.int8.onnx"}
_TOKENIZER = "tokenizer/"
_SPECIAL_TOKENS = ("prefix", "suffix", "pad_id", "separator")
_TENSORS = ("weight", "bias")
# With thousands of rater heads, most of the time would go on fetching and allocating memory.
_LOGITS_MULTIPLIED = 2**20  # many at a time, because each product reads all of the weights
_LOGITS_POOLED = 2**15  # few at a time, so that each step's result stays in the processor's cache

Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Head:
    """All that answers one question, from the encoder's features.

    Attributes:
        weight: [logits, width]. Logits are `features @ weight.T + bias`.
        bias: [logits].
        pooling: Logits to probabilities.
        calibrators: From a score to a probability, for each of the task's decisions, by name.
            Empty for a model that comes straight from a checkpoint.
        thresholds: Each decision's least probability to flag, if the validation split supports one.
    """

    weight: Floats
    bias: Floats
    pooling: Pooling
    calibrators: Mapping[str, Calibrator] = field(default_factory=dict)
    thresholds: Mapping[str, float | None] = field(default_factory=dict)

    @property
    def task(self) -> Task:
        return self.pooling.task

    def logits(self, features: NDArray[np.floating], out: Floats | None = None) -> Floats:
        logits = np.matmul(features.astype(np.float64), self.weight.T, out=out)
        logits += self.bias
        return logits

    def probabilities(self, features: NDArray[np.floating]) -> Floats:
        """Return the model's own probabilities, before calibration, as [texts, classes]."""
        blocks = self._blocks(features, _LOGITS_MULTIPLIED)
        reused = np.empty((len(blocks[0]), len(self.bias)))
        scores = [
            self.pooling(logits)
            for block in blocks
            for logits in self._blocks(self.logits(block, reused[: len(block)]), _LOGITS_POOLED)
        ]
        return self.task.expand(np.concatenate(scores))

    def _blocks(self, rows: NDArray[np.floating], n_logits: int) -> list[NDArray[np.floating]]:
        """Return runs of rows, each for as many texts as have this many logits between them."""
        step = max(n_logits // len(self.bias), 1)
        return np.split(rows, range(step, len(rows), step))

    def state(self) -> dict[str, Any]:
        """Return all but the tensors, as plain values."""
        decisions = {
            name: {"calibrator": calibrator.state(), "threshold": self.thresholds[name]}
            for name, calibrator in self.calibrators.items()
        }
        return {**_nested("views", decisions), "pooling": self.pooling.state()}

    @classmethod
    def from_state(
        cls, question: str, state: dict[str, Any], tensors: Mapping[str, Floats]
    ) -> Self:
        """Return the head that `state` describes. A value that is impossible raises ValueError."""
        weight, bias = (tensors[dotted(question, name)] for name in _TENSORS)
        pooling = Pooling.from_state(state["pooling"])
        calibrators, thresholds = {}, {}
        for decision in pooling.task.decisions:
            stored = _parts("views", state)[decision.name]
            calibrators[decision.name] = Calibrator.from_state(stored["calibrator"])
            thresholds[decision.name] = stored["threshold"]
        in_range = all(t is None or 0 <= t <= 1 for t in thresholds.values())
        _require(in_range, dotted(question, "threshold"))
        kinds = ("label_model",) if pooling.label_model else ("mean", "vote", "dense")
        sound = pooling.kind in kinds and np.isfinite(pooling(bias[None])).all()
        _require(sound, dotted(question, "pooling"))
        return cls(weight, bias, pooling, calibrators, thresholds)


@dataclass(frozen=True)
class StoredFile:
    """A file of a bundle, and the SHA-256 that the manifest gives it."""

    path: Path
    checksum: str

    def checked(self) -> Path:
        """Return the path, once the file is known to be as `export` wrote it."""
        try:
            intact = sha256(self.path) == self.checksum
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error.strerror}.") from error
        if not intact:
            raise UserError(
                f"{self.path} is damaged: its checksum is wrong. Copy or export it again."
            )
        return self.path


@dataclass(frozen=True, eq=False)
class Bundle:
    """A model, whose encoder stays in `files` until a backend loads it.

    Attributes:
        path: The bundle's folder, or the checkpoint that it was made from.
        tokenizer: Texts to token ids.
        max_length: The most tokens in a window.
        readout: How the encoder makes one vector from a window's tokens.
        context: The columns that the encoder reads before each text.
        heads: What answers each question, by its name. A lone question has the empty name.
        files: Each file by its name, on disk or in memory.
        record: What the manifest says of the model, such as its `encoder` and its `weights` hash.
        int8_heads: The same heads, with calibrators and thresholds made for the int8 model.
        read_history: Returns what the model has seen, if that is known.
        plugin: A method that is more than an encoder with linear heads, and so runs its own code
            in place of the encoder. Such a bundle exists only in memory.
    """

    path: Path
    tokenizer: Tokenizer
    max_length: int
    readout: Readout
    context: tuple[str, ...]
    heads: Mapping[str, Head]
    files: Mapping[str, StoredFile | bytes]
    record: Mapping[str, Any] = field(default_factory=dict)
    int8_heads: Mapping[str, Head] = field(default_factory=dict)
    read_history: Callable[[], History | None] | None = None
    plugin: Any = None

    @property
    def weights(self) -> str | None:
        """The `weights_hash` of the checkpoint."""
        return self.record.get("weights")

    @property
    def calibrators(self) -> dict[str, Calibrator]:
        """Every decision's calibrator, by the name that its columns start with."""
        return {
            dotted(question, name): calibrator
            for question, head in self.heads.items()
            for name, calibrator in head.calibrators.items()
        }

    @property
    def thresholds(self) -> dict[str, float | None]:
        """Every decision's threshold, by the name that its columns start with."""
        return {
            dotted(question, name): threshold
            for question, head in self.heads.items()
            for name, threshold in head.thresholds.items()
        }

    def calibrated(
        self, calibrators: Mapping[str, Calibrator], thresholds: Mapping[str, float | None]
    ) -> "Bundle":
        """Return a copy that has these as its `calibrators` and `thresholds`."""
        heads = {}
        for question, head in self.heads.items():
            names = [decision.name for decision in head.task.decisions]
            heads[question] = replace(
                head,
                calibrators={name: calibrators[dotted(question, name)] for name in names},
                thresholds={name: thresholds[dotted(question, name)] for name in names},
            )
        return replace(self, heads=heads)

    def on(self, backend: str) -> "Bundle":
        """Return the bundle with the calibrators and thresholds that hold on a backend."""
        if backend == "int8" and self.int8_heads:
            return replace(self, heads=self.int8_heads)
        return self

    def has(self, name: str) -> bool:
        """Return whether a file is there. Users may delete those that they do not need."""
        return _present(self.files.get(name))

    def source(self, name: str) -> Path | bytes:
        """Return a file's path, once its checksum is known to be right, or else its content."""
        return _source(self.path, self.files, name)

    def content(self, name: str) -> bytes:
        return _content(self.source(name))

    def write(self, **record: Any) -> None:
        """Write the rest beside the encoder's files in `path`. `record` joins the manifest."""
        (self.path / _TOKENIZER).mkdir(exist_ok=True)
        self.tokenizer.save(self.path / _TOKENIZER)
        tensors = {
            dotted(question, name): np.ascontiguousarray(getattr(head, name))
            for question, head in self.heads.items()
            for name in _TENSORS
        }
        (self.path / HEAD).write_bytes(safetensors.numpy.save(tensors))
        manifest = {
            **version_of("bundle"),
            "written_by": __version__,
            **record,
            "max_length": self.max_length,
            "readout": self.readout,
            "tokenizer": {key: getattr(self.tokenizer, key) for key in _SPECIAL_TOKENS},
            "context": list(self.context),
            **_state(self.heads),
            "on_int8": _state(self.int8_heads) if self.int8_heads else None,
            "files": {
                name: sha256(self.path / name)
                for name in file_names(self.path)
                if name not in (MANIFEST, CARD)
            },
        }
        text = json.dumps(manifest, indent=2, allow_nan=False)
        (self.path / MANIFEST).write_text(text + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Bundle":
        """Return the bundle in a folder, or say what is wrong with it."""
        path = folder / MANIFEST
        if not folder.is_dir():
            raise UserError(f"There is no folder {folder}. Give one that `fit` or `export` wrote.")
        if not path.is_file():
            raise UserError(
                f"{folder} is neither a run nor a bundle, or is incomplete: it has no {MANIFEST}."
            )
        try:
            manifest = upgraded("bundle", read_json(path), f"The bundle {folder}")
            bundle = cls._from_manifest(folder, manifest)
            bundle._check()
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"{path} is damaged ({error!r}). Copy or export it again.") from error
        return bundle

    @classmethod
    def _from_manifest(cls, folder: Path, manifest: dict[str, Any]) -> "Bundle":
        renamed = manifest.get("renamed", {})
        files = {
            renamed.get(name, name): StoredFile(folder.absolute() / name, checksum)
            for name, checksum in manifest["files"].items()
        }

        def read(name: str) -> bytes:
            return _content(_source(folder, files, name))

        def heads(stored: dict[str, Any]) -> dict[str, Head]:
            return {
                question: Head.from_state(question, state, tensors)
                for question, state in _parts("questions", stored).items()
            }

        tensors = safetensors.numpy.load(read(HEAD))
        tokenizer_files = {
            name.removeprefix(_TOKENIZER): read(name).decode("latin-1")
            for name in files
            if name.startswith(_TOKENIZER)
        }
        return cls(
            folder,
            Tokenizer(tokenizer_files, **manifest["tokenizer"]),
            manifest["max_length"],
            manifest["readout"],
            tuple(manifest["context"]),
            heads(manifest),
            files,
            manifest,
            heads(manifest["on_int8"]) if manifest["on_int8"] else {},
            partial(_stored_history, files.get(HISTORY)),
        )

    def _check(self) -> None:
        """Refuse values that `export` cannot have written. The manifest has no checksum."""
        tokenizer = self.tokenizer
        counts = [self.max_length, tokenizer.pad_id, *tokenizer.prefix, *tokenizer.suffix]
        counts += tokenizer.separator
        _require(tokenizer.files and all(type(n) is int and n >= 0 for n in counts), "tokenizer")
        _require(tokenizer.room(self.max_length, bool(self.context)) > 0, "max_length")
        _require(self.readout in get_args(Readout), "readout")
        _require(all(isinstance(name, str) for name in self.context), "context")
        _require(self.heads, "questions")
        _require(self.on("int8").thresholds.keys() == self.thresholds.keys(), "on_int8")


def check_destination(out: Path, overwrite: bool) -> None:
    """Refuse to export to anything but an empty folder or, on request, a bundle and no more."""
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file, and a bundle is a folder. Choose another --out.")
    if not out.exists() or not file_names(out):
        return
    manifest = read_json(out / MANIFEST) if (out / MANIFEST).is_file() else None
    if not (isinstance(manifest, dict) and isinstance(manifest.get("files"), dict)):
        raise UserError(f"{out} is not empty and is not a bundle. Choose another --out.")
    if not overwrite:
        raise UserError(f"{out} already holds a bundle. Pass --overwrite, or choose another --out.")
    if others := sorted(set(file_names(out)) - {MANIFEST, CARD, *manifest["files"]}):
        raise UserError(f"{out} also holds {listed(others)}, which --overwrite would delete.")


def _present(file: StoredFile | bytes | None) -> bool:
    return file.path.is_file() if isinstance(file, StoredFile) else file is not None


def _source(folder: Path, files: Mapping[str, StoredFile | bytes], name: str) -> Path | bytes:
    if not _present(files.get(name)):
        raise UserError(f"The bundle {folder} is incomplete: it has no {name}.")
    file = files[name]
    return file.checked() if isinstance(file, StoredFile) else file


def _content(source: Path | bytes) -> bytes:
    return source.read_bytes() if isinstance(source, Path) else source


def _stored_history(file: StoredFile | None) -> History | None:
    return History.load(file.checked()) if file and _present(file) else None


def _require(holds: object, name: str) -> None:
    if not holds:
        raise ValueError(f"bad {name}")


def _state(heads: Mapping[str, Head]) -> dict[str, Any]:
    return _nested("questions", {name: head.state() for name, head in heads.items()})


def _nested(key: str, named: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Return named parts under `key`, or a lone part with no name as it is."""
    return named.get("", {key: named})


def _parts(key: str, stored: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the parts that `_nested` was given."""
    return stored.get(key, {"": stored})
