"""A model that is ready to score, and its stored form: a folder of tensors, text and JSON.

A bundle holds an encoder, a linear head and a pooling for each question, and a calibrator and a
threshold for each decision. The folder holds no code and no pickle.

The manifest is its bundle.json. Features are the encoder's vector for a text, and `width` is their
number. A window is as much of a text as the encoder reads at once.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from marginal_abuse import __version__, normalise
from marginal_abuse.data.history import History
from marginal_abuse.encoding import Readout
from marginal_abuse.encoding.tokenizer import Tokenizer
from marginal_abuse.errors import UserError, listed
from marginal_abuse.files import file_names, read_json, sha256, write_json
from marginal_abuse.migrations import Stored, upgraded, version_of
from marginal_abuse.runs import RunFolder
from marginal_abuse.stats.calibration import Calibrator
from marginal_abuse.stats.thresholds import Target
from marginal_abuse.tasks import Task, dotted
from marginal_abuse.tasks.pooling import Pooling

MANIFEST = "bundle.json"
CARD = "README.md"
# Under the usual names, transformers would load the encoder, and put a random head on it.
CONFIG = "encoder.json"
ENCODER = "encoder.safetensors"
HEAD = "head.safetensors"
HISTORY = "history.safetensors"  # only in bundles of earlier releases
STANDARD = "transformers"
GRAPHS = {"onnx": "model.onnx", "int8": "model.int8.onnx"}
_TOKENIZER = "tokenizer/"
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
    """

    weight: Floats
    bias: Floats
    pooling: Pooling

    @property
    def task(self) -> Task:
        return self.pooling.task

    def logits(self, features: NDArray[np.floating], out: Floats | None = None) -> Floats:
        """Return float64 logits [texts, logits] from features [texts, width], in `out` if given."""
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
        """Return `rows` cut into consecutive blocks, of as many texts as give `n_logits` logits."""
        step = max(n_logits // len(self.bias), 1)
        return np.split(rows, range(step, len(rows), step))


class StoredFile(NamedTuple):
    """A file on disk, and the SHA-256 that the manifest gives it."""

    path: Path
    checksum: str


class Files(NamedTuple):
    """A bundle's files by name, each on disk or in memory. Messages name the `folder`."""

    folder: Path
    entries: Mapping[str, StoredFile | bytes]

    def has(self, name: str) -> bool:
        """Return whether a file is there. Users may delete those that they do not need."""
        file = self.entries.get(name)
        return file.path.is_file() if isinstance(file, StoredFile) else file is not None

    def source(self, name: str) -> Path | bytes:
        """Return a file's path, once it is known to be as `export` wrote it, or its content."""
        if not self.has(name):
            raise UserError(f"The bundle {self.folder} is incomplete: it has no {name}.")
        if isinstance(file := self.entries[name], bytes):
            return file
        try:
            if sha256(file.path) == file.checksum:
                return file.path
        except OSError as error:
            raise UserError(f"Cannot read {file.path}: {error.strerror}.") from error
        raise UserError(f"{file.path} is damaged: its checksum is wrong. Copy or export it again.")

    def content(self, name: str) -> bytes:
        """Return a file's bytes, checked as by `source`."""
        source = self.source(name)
        return source.read_bytes() if isinstance(source, Path) else source


@dataclass(frozen=True, eq=False)
class Bundle:
    """A model, whose encoder stays in `files` until a backend loads it.

    Attributes:
        path: The bundle's folder, or the checkpoint that it was made from.
        tokenizer: Texts to token ids.
        max_length: The most tokens in a window.
        readout: How the encoder makes one vector from a window's tokens.
        context: The columns that the encoder reads before each text.
        files: The encoder, in each form that the bundle has.
        record: What the manifest says of the model, such as its `subject` and its `weights` hash.
        heads: What answers each question, by its name. A lone question has the empty name.
        calibrators: From a score to a probability, for each decision, by the name that its
            columns start with. Empty for a model that comes straight from a checkpoint.
        thresholds: Each decision's least probability to flag, if the validation split supports one.
        actions: What to do with a text, in order. Empty if the model was given no target.
        target: What the thresholds and actions promise, and with what confidence.
        unfit: The decisions whose verdict is `unfit`.
        tested: Each decision's figures on test at its threshold, where those are recorded.
        int8: The same bundle, with the calibrators, thresholds and verdicts of its 8-bit model.
        data_record: What a checkpoint says of the data that it was trained on.
        plugin: A method that is more than an encoder with linear heads. Its own code gives the
            probabilities, in place of the encoder and `heads`. Such a bundle exists only in memory.
    """

    path: Path
    tokenizer: Tokenizer
    max_length: int
    readout: Readout
    context: tuple[str, ...]
    files: Files
    record: Stored
    heads: Mapping[str, Head]
    calibrators: Mapping[str, Calibrator] = field(default_factory=dict)
    thresholds: Mapping[str, float | None] = field(default_factory=dict)
    actions: list[Stored] = field(default_factory=list)
    target: Target = field(default_factory=Target)
    unfit: list[str] = field(default_factory=list)
    tested: Stored = field(default_factory=dict)
    int8: "Bundle | None" = None
    data_record: Stored | None = None
    plugin: Any = None

    def history(self) -> History | None:
        """Return the items that the model has seen, or None if that is not recorded.

        A run knows them. A new bundle does not, unless it is still in the folder of its build.
        """
        if (run := RunFolder(self.path.parent)).build.is_file() and self.path == run.bundle:
            return History.load(run.history)
        if self.data_record:
            return History.of_run(run, self.data_record)
        if self.files.has(HISTORY) and isinstance(path := self.files.source(HISTORY), Path):
            return History.load(path)
        return None

    def write(self, **record: Any) -> None:
        """Write the tokenizer, the heads and the manifest beside the encoder's files in `path`.

        `record` holds further keys for the manifest.
        """
        (self.path / _TOKENIZER).mkdir(exist_ok=True)
        self.tokenizer.save(self.path / _TOKENIZER)
        tensors = {
            dotted(question, name): np.ascontiguousarray(getattr(head, name))
            for question, head in self.heads.items()
            for name in ("weight", "bias")
        }
        (self.path / HEAD).write_bytes(safetensors.numpy.save(tensors))
        manifest = {
            **version_of("bundle"),
            "written_by": __version__,
            **record,
            "max_length": self.max_length,
            "readout": self.readout,
            "tokenizer": {k: v for k, v in asdict(self.tokenizer).items() if k != "files"},
            "context": self.context,
            "target": asdict(self.target),
            **self._questions(),
            "on_int8": self.int8 and self.int8._questions(),
            "files": {
                name: sha256(self.path / name)
                for name in file_names(self.path)
                if name not in (MANIFEST, CARD)
            },
        }
        write_json(self.path / MANIFEST, manifest)

    @staticmethod
    def read(folder: Path) -> "Bundle":
        """Return the bundle in a folder, or raise a `UserError` that says what is wrong with it."""
        path = folder / MANIFEST
        if not folder.is_dir():
            raise UserError(f"There is no folder {folder}. Give one that `fit` or `export` wrote.")
        if not path.is_file():
            raise UserError(
                f"{folder} is neither a run nor a bundle, or is incomplete: it has no {MANIFEST}."
            )
        try:
            manifest = upgraded("bundle", read_json(path), f"The bundle {folder}")
            return _from_manifest(folder, manifest)
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"{path} is damaged ({error!r}). Copy or export it again.") from error

    def _questions(self) -> Stored:
        """Return the manifest's keys that describe the questions, and what was found of them.

        A question has a `pooling`, and a decision has a `calibrator` and a `threshold`. Named
        questions are under `questions`, and named decisions under `views`. A lone one with the
        empty name has no level to itself.
        """
        questions = {}
        for question, head in self.heads.items():
            decisions = {}
            for decision in head.task.decisions:
                name = dotted(question, decision.name)
                decisions[decision.name] = {
                    "calibrator": self.calibrators[name].state(),
                    "threshold": self.thresholds[name],
                }
            stored = decisions.get("", {"views": decisions})
            questions[question] = stored | {"pooling": head.pooling.state()}
        stored = questions.get("", {"questions": questions})
        return stored | {"actions": self.actions, "unfit": self.unfit, "tested": self.tested}

    def _with_questions(self, stored: Stored) -> "Bundle":
        """Return a copy with the heads, and with what `_questions` `stored`."""
        tensors = safetensors.numpy.load(self.files.content(HEAD))
        heads = {}
        calibrators = {}
        thresholds = {}
        for question, state in stored.get("questions", {"": stored}).items():
            pooling = Pooling.from_state(state["pooling"])
            bias = tensors[dotted(question, "bias")]
            kinds = ("label_model",) if pooling.label_model else ("mean", "vote", "dense")
            sound = pooling.kind in kinds and np.isfinite(pooling(bias[None])).all()
            _require(sound, dotted(question, "pooling"))
            heads[question] = Head(tensors[dotted(question, "weight")], bias, pooling)
            for decision in pooling.task.decisions:
                name = dotted(question, decision.name)
                view = state["views"][decision.name] if decision.name else state
                calibrators[name] = Calibrator.from_state(view["calibrator"])
                thresholds[name] = threshold = view["threshold"]
                _require(threshold is None or 0 <= threshold <= 1, dotted(question, "threshold"))
        _require(heads, "questions")
        actions = stored["actions"]
        for action in actions:
            _require(
                isinstance(action["name"], str)
                and action["decision"] in thresholds
                and action["verdict"]["status"]
                and 0 <= (action["threshold"] or 0) <= 1,
                "actions",
            )
        return replace(
            self,
            heads=heads,
            calibrators=calibrators,
            thresholds=thresholds,
            actions=actions,
            unfit=[name for name in thresholds if name in stored["unfit"]],
            tested=dict(stored.get("tested", {})),
        )


def check_destination(out: Path, overwrite: bool) -> None:
    """Refuse to export to anything but an empty folder or, on request, a bundle and no more."""
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file, and a bundle is a folder. Choose another --out.")
    if not (names := set(file_names(out))):
        return
    manifest = read_json(out / MANIFEST) if (out / MANIFEST).is_file() else None
    if not (isinstance(manifest, dict) and isinstance(manifest.get("files"), dict)):
        raise UserError(f"{out} is not empty and is not a bundle. Choose another --out.")
    if not overwrite:
        raise UserError(f"{out} already holds a bundle. Pass --overwrite, or choose another --out.")
    if others := sorted(names - {MANIFEST, CARD, *manifest["files"]}):
        raise UserError(f"{out} also holds {listed(others)}, which --overwrite would delete.")


def _from_manifest(folder: Path, manifest: Stored) -> Bundle:
    """Return the bundle in a folder. Its `manifest` has no checksum, so its values are checked."""
    renamed = manifest.get("renamed", {})
    entries = {
        renamed.get(name, name): StoredFile(folder.absolute() / name, checksum)
        for name, checksum in manifest["files"].items()
    }
    files = Files(folder, entries)
    tokenizer_files = {
        name.removeprefix(_TOKENIZER): files.content(name).decode("latin-1")
        for name in entries
        if name.startswith(_TOKENIZER)
    }
    tokenizer = Tokenizer(tokenizer_files, **manifest["tokenizer"])
    max_length = manifest["max_length"]
    readout = manifest["readout"]
    context = manifest["context"]
    counts = [max_length, tokenizer.pad_id, tokenizer.many, *tokenizer.wrap(tokenizer.separator)]
    _require(tokenizer_files and all(type(n) is int and n >= 0 for n in counts), "tokenizer")
    _require(tokenizer.normalising in range(normalise.VERSION + 1), "normalising")
    _require(tokenizer.room(max_length, bool(context)) > 0, "max_length")
    _require(isinstance(manifest.get("subject") or "", str), "subject")
    _require(readout in get_args(Readout), "readout")
    _require(all(isinstance(name, str) for name in context), "context")
    bundle = Bundle(folder, tokenizer, max_length, readout, tuple(context), files, manifest, {})
    bundle = replace(bundle._with_questions(manifest), target=Target(**manifest["target"]))
    if not manifest["on_int8"]:
        return bundle
    int8 = bundle._with_questions(manifest["on_int8"])
    _require(int8.thresholds.keys() == bundle.thresholds.keys(), "on_int8")
    return replace(bundle, int8=int8)


def _require(holds: object, name: str) -> None:
    """Raise ValueError, naming a value of the manifest, unless its check holds."""
    if not holds:
        raise ValueError(f"bad {name}")
