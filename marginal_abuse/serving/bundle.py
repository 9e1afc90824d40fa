"""The bundle format: a folder of tensors, text and JSON, which holds no code and no pickle."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
import safetensors.numpy

from marginal_abuse import __version__
from marginal_abuse.encoding import Readout
from marginal_abuse.encoding.tokenizer import Tokenizer
from marginal_abuse.errors import UserError, check_version, listed
from marginal_abuse.files import file_names, read_json, sha256
from marginal_abuse.runs import RunFolder
from marginal_abuse.serving.heads import Head, nested, parts
from marginal_abuse.tasks import dotted

if TYPE_CHECKING:
    from marginal_abuse.evaluation.history import History

FORMAT_VERSION = 3
MANIFEST, CARD = "bundle.json", "README.md"
# Under the usual names, transformers would load the encoder, and put a random head on it.
CONFIG, ENCODER, HEAD = "encoder.json", "encoder.safetensors", "head.safetensors"
_FORMER_NAMES = {CONFIG: "config.json", ENCODER: "model.safetensors"}  # in versions 1 and 2
HISTORY, STANDARD = "history.safetensors", "transformers"
GRAPHS = {"onnx": "model.onnx", "int8": "model.int8.onnx"}
_TOKENIZER = "tokenizer/"
_SPECIAL = ("prefix", "suffix", "pad_id", "separator")
_TENSORS = ("weight", "bias")


@dataclass(frozen=True, eq=False)
class Bundle:
    """Everything but the encoder, whose files a backend loads from `folder`.

    Attributes:
        folder: Where the bundle is.
        tokenizer: Texts to token ids.
        max_length: The most tokens in a window.
        readout: How the encoder makes one vector from a window's tokens.
        context: The columns that the encoder reads before each text.
        heads: What answers each question, by its name. A lone question has the empty name.
        files: The SHA-256 of each file, by its path in the folder.
        int8_heads: The same heads, with calibrators and thresholds made for the int8 model.
    """

    folder: Path
    tokenizer: Tokenizer
    max_length: int
    readout: Readout
    context: tuple[str, ...]
    heads: Mapping[str, Head]
    files: Mapping[str, str]
    int8_heads: Mapping[str, Head] = field(default_factory=dict)

    def on(self, backend: str) -> "Bundle":
        """The bundle with the calibrators and thresholds that hold on a backend."""
        return (
            replace(self, heads=self.int8_heads) if backend == "int8" and self.int8_heads else self
        )

    @property
    def thresholds(self) -> dict[str, float | None]:
        """Every view's threshold, by the name that its columns start with."""
        return {
            dotted(question, view): threshold
            for question, head in self.heads.items()
            for view, threshold in head.thresholds.items()
        }

    def checked(self, name: str) -> Path:
        """The path of a file, once it is known to be as `export` wrote it."""
        if name not in self.files and _FORMER_NAMES.get(name) in self.files:
            name = _FORMER_NAMES[name]
        return _checked(self.folder, self.files, name)

    def history(self) -> "History | None":
        """The texts that its model has met, unless it is too old or the user deleted the record."""
        from marginal_abuse.evaluation.history import History  # scoring has no need of it

        has_one = HISTORY in self.files and (self.folder / HISTORY).is_file()
        return History.load(self.checked(HISTORY)) if has_one else None

    def write(self, **record: Any) -> None:
        """Write this part beside the encoder's files, then the manifest, which adds `record`."""
        tokenizer = self.tokenizer
        (self.folder / _TOKENIZER).mkdir(exist_ok=True)
        for name, content in tokenizer.files.items():
            if Path(name).name != name:
                raise UserError(f"The stored tokenizer has a bad file name, {name!r}.")
            (self.folder / _TOKENIZER / name).write_bytes(content.encode("latin-1"))
        tensors = {
            dotted(question, name): np.ascontiguousarray(getattr(head, name))
            for question, head in self.heads.items()
            for name in _TENSORS
        }
        (self.folder / HEAD).write_bytes(safetensors.numpy.save(tensors))
        manifest = {
            "format_version": FORMAT_VERSION,
            "written_by": __version__,
            **record,
            "max_length": self.max_length,
            "readout": self.readout,
            "tokenizer": {key: getattr(tokenizer, key) for key in _SPECIAL},
            "context": list(self.context),
            **_state(self.heads),
            "on_int8": _state(self.int8_heads) if self.int8_heads else None,
            "files": {
                name: sha256(self.folder / name)
                for name in file_names(self.folder)
                if name not in (MANIFEST, CARD)
            },
        }
        text = json.dumps(manifest, indent=2, allow_nan=False)
        (self.folder / MANIFEST).write_text(text + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Bundle":
        """Read a bundle, or say what is wrong with it."""
        path = folder / MANIFEST
        if not path.is_file():
            raise UserError(_not_a_bundle(folder))
        manifest = read_json(path)
        version = manifest.get("format_version") if isinstance(manifest, dict) else None
        version = check_version(f"The bundle {folder}", version, FORMAT_VERSION)
        try:
            for older in range(version, FORMAT_VERSION):
                manifest = _MIGRATIONS[older](manifest)
            bundle = cls._from_manifest(folder, manifest)
            bundle._check()
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"{path} is damaged ({error!r}). Copy or export it again.") from error
        return bundle

    @classmethod
    def _from_manifest(cls, folder: Path, manifest: dict[str, Any]) -> "Bundle":
        files = manifest["files"]
        tokenizer = {
            name.removeprefix(_TOKENIZER): _checked(folder, files, name).read_bytes()
            for name in files
            if name.startswith(_TOKENIZER)
        }
        tensors = safetensors.numpy.load(_checked(folder, files, HEAD).read_bytes())

        def heads(stored: dict[str, Any]) -> dict[str, Head]:
            return {
                question: Head.from_state(state, *(tensors[dotted(question, n)] for n in _TENSORS))
                for question, state in parts("questions", stored).items()
            }

        return cls(
            folder,
            Tokenizer(
                {name: content.decode("latin-1") for name, content in tokenizer.items()},
                **manifest["tokenizer"],
            ),
            manifest["max_length"],
            manifest["readout"],
            tuple(manifest["context"]),
            heads(manifest),
            files,
            heads(manifest["on_int8"]) if manifest["on_int8"] else {},
        )

    def _check(self) -> None:
        """The manifest has no checksum of its own."""
        tokenizer = self.tokenizer
        counts = [self.max_length, tokenizer.pad_id, *tokenizer.prefix, *tokenizer.suffix]
        counts += tokenizer.separator
        sound = {
            "tokenizer": tokenizer.files and all(type(n) is int and n >= 0 for n in counts),
            "max_length": tokenizer.room(self.max_length, bool(self.context)) > 0,
            "readout": self.readout in get_args(Readout),
            "context": all(isinstance(name, str) for name in self.context),
            "questions": self.heads,
            "on_int8": self.on("int8").thresholds.keys() == self.thresholds.keys(),
        }
        bad = [name for name, holds in sound.items() if not holds]
        for name, head in (*self.heads.items(), *self.int8_heads.items()):
            bad += [dotted(name, fault) for fault in head.faults()]
        if bad:
            raise ValueError(f"bad {', '.join(bad)}")


def _state(heads: Mapping[str, Head]) -> dict[str, Any]:
    return nested("questions", {name: head.state() for name, head in heads.items()})


def _from_version_1(manifest: dict[str, Any]) -> dict[str, Any]:
    """It knew one yes/no question, which is stored as it was, and no context."""
    return manifest | {"context": [], "tokenizer": manifest["tokenizer"] | {"separator": []}}


def _from_version_2(manifest: dict[str, Any]) -> dict[str, Any]:
    """Its int8 model shared the float32 model's calibrators and thresholds."""
    return manifest | {"on_int8": None}


_MIGRATIONS = {1: _from_version_1, 2: _from_version_2}


def check_destination(out: Path, overwrite: bool) -> None:
    """Only an empty folder may be replaced or, on request, a bundle and nothing more."""
    if not out.exists():
        return
    if not out.is_dir():
        raise UserError(f"{out} is a file, and a bundle is a folder. Choose another --out.")
    if not file_names(out):
        return
    manifest = read_json(out / MANIFEST) if (out / MANIFEST).is_file() else None
    if not (isinstance(manifest, dict) and isinstance(manifest.get("files"), dict)):
        raise UserError(f"{out} is not empty and is not a bundle. Choose another --out.")
    if not overwrite:
        raise UserError(f"{out} already holds a bundle. Pass --overwrite, or choose another --out.")
    if others := sorted(set(file_names(out)) - {MANIFEST, CARD, *manifest["files"]}):
        raise UserError(f"{out} also holds {listed(others)}, which --overwrite would delete.")


def _checked(folder: Path, files: Mapping[str, str], name: str) -> Path:
    path = folder / name
    if name not in files or not path.is_file():
        raise UserError(f"The bundle {folder} is incomplete: it has no {name}.")
    try:
        intact = sha256(path) == files[name]
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    if not intact:
        raise UserError(f"{path} is damaged: its checksum is wrong. Copy or export it again.")
    return path


def _not_a_bundle(folder: Path) -> str:
    if folder.suffix == ".ckpt" or RunFolder(folder).best.is_file():
        return f"{folder} is not a bundle. Make one: marginal-abuse export RUN --out BUNDLE"
    if not folder.is_dir():
        return f"There is no folder {folder}. Give the bundle that `export` wrote."
    return f"{folder} is not a bundle, or is incomplete: it has no {MANIFEST}."
