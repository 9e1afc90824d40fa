"""Write files so that a reader sees the old content or the new, never a part of either."""

import glob
import hashlib
import io
import json
import os
import re
import shutil
import sqlite3
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from marginal_abuse.errors import UserError

StrPath = str | os.PathLike[str]  # a path as a caller may give it

# Matches `.NAME.1a2b3c4d.partial`, a scratch file or folder for NAME, anywhere in a path.
_SCRATCH = re.compile(r"(?<![^/])\.([^/]*)\.[0-9a-f]{8}(?:\.old)?\.partial(?![^/])")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path beside `path`, and move it into place if the block succeeds."""
    with naming_errors(path), sole_writer(path):
        if path.exists() and not (path.is_file() or path.is_dir()):
            yield path  # a pipe or a device cannot be replaced
            return
        with _scratch(path.parent, path.name) as scratch:
            yield scratch
            _sync(scratch)
            scratch.replace(path)


@contextmanager
def replacing_files(folder: Path, outdated: Iterable[str] = ()) -> Iterator[Path]:
    """Yield a scratch folder. If the block succeeds, all its files move into `folder` together.

    The files named in `outdated` are removed in the same step. Any other file is left alone.
    """
    with naming_errors(folder), sole_writer(folder):
        folder = folder.resolve()
        remove_partials(folder)
        # Inside a folder that exists, since its parent may be read-only or on another disk.
        parent, name = (folder, "") if folder.exists() else (folder.parent, folder.name)
        with _scratch(parent, name) as scratch:
            scratch.mkdir()
            yield scratch
            for written in file_names(scratch):
                _sync(scratch / written)
            if folder.exists():
                _swap(scratch, folder, outdated)
            else:
                scratch.rename(folder)


@contextmanager
def sole_writer(out: Path | str | None, wait: bool = True) -> Iterator[None]:
    """Keep other processes and threads from writing the file or folder `out` during the block.

    Without `wait`, refuse if one is at work. None, `-` and /dev/null are not locked.
    """
    from filelock import FileLock, Timeout

    with ExitStack() as stack:
        try:
            if out and str(out) not in ("-", os.devnull):
                path = Path(out).resolve()
                marker = path.parent / f".{path.name}.lock"
                lock = FileLock(marker, is_singleton=True)
                if not lock.is_locked:  # by an outer block
                    path.parent.mkdir(parents=True, exist_ok=True)
                    marker.touch()  # under /proc, filelock would try for ever
                    stack.enter_context(lock.acquire(blocking=wait))
                    stack.callback(_remove, marker)
        except Timeout:
            raise UserError(
                f"Another command is writing {out}. Wait for it, or choose another name."
            ) from None
        except OSError:
            pass  # a read-only folder may hold a writable one; if not, the write itself says why
        yield


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """Yield a folder that only its owner can read. A failed write in the block is a `UserError`."""
    place = f"in the temporary folder {tempfile.gettempdir()}, which TMPDIR can move"
    with naming_errors(place), tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@contextmanager
def temporary_database() -> Iterator[sqlite3.Connection]:
    """Yield an empty database on disk, which sorts any number of texts in the same memory."""
    try:
        with closing(sqlite3.connect("")) as database:  # it is deleted when closed
            yield database
    except sqlite3.OperationalError as error:
        raise UserError(
            f"Cannot keep the texts in a temporary file: {error}. Set TMPDIR to a folder with "
            "room for three times the size of their file."
        ) from error


@contextmanager
def checked_stdout() -> Iterator[None]:
    """Make any failed write to standard output a `UserError`.

    Left to itself, Python drops the rest of a short write if its output is unbuffered.
    """
    stdout = sys.stdout
    redirected = stdout is not sys.__stdout__
    stdout.flush()
    if redirected:  # a notebook's stream, or the caller's own
        yield
        stdout.flush()
        return
    buffer = io.BufferedWriter(_StandardOutput(stdout.fileno(), "w", closefd=False))
    stream = io.TextIOWrapper(buffer, stdout.encoding, stdout.errors, line_buffering=True)
    with stream, redirect_stdout(stream):
        yield


def remove_partials(path: Path) -> None:
    """Remove what killed writers of `path` left behind. The caller must be its only writer."""
    _remove_partials(path.parent, path.name)


def refuse_overwriting(inputs: Sequence[Path], outputs: Iterable[StrPath | None]) -> None:
    """Refuse an output that is another output, or one of the `inputs` under any name."""
    taken = set()
    for out in map(Path, filter(None, outputs)):
        if out.is_file() and any(map(out.samefile, inputs)):
            raise UserError(
                f"This command reads {out}, so writing there would overwrite its input. Choose "
                "another name or folder for the output."
            )
        if out.resolve() in taken:
            raise UserError(f"Two outputs are both named {out}. Choose another name for one.")
        taken.add(out.resolve())


def file_names(folder: Path) -> list[str]:
    """Return the relative path of every file under a folder, apart from unfinished ones."""
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())
    return sorted(name for name in names if not _SCRATCH.search(name))


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    """Write strict JSON atomically. An undefined figure must be None, not NaN."""
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def as_json(value: object) -> Any:
    """Return a copy in the plain values of JSON. An object becomes a dict of its attributes."""
    return json.loads(json.dumps(value, default=vars))


def read_json(path: Path) -> Any:
    """Return the value in a JSON file that this package wrote."""
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error
    except ValueError as error:
        raise UserError(f"{path} is damaged: it is not valid JSON ({error}).") from error


def sha256(path: Path) -> str:
    """Return the SHA-256 of a file in hex digits, without reading it all into memory."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_folder() -> Path:
    """Return the folder for derived files, such as tokens. All of it can be deleted."""
    if folder := os.environ.get("MARGINAL_ABUSE_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "marginal_abuse"


class _StandardOutput(io.FileIO):
    """Standard output, on which a failed write is a `UserError`."""

    def write(self, data: Any) -> int:
        with naming_errors("to standard output"):
            return super().write(data)


@contextmanager
def naming_errors(path: Path | str) -> Iterator[None]:
    """Make a failed write in the block a `UserError` that names the path."""
    try:
        yield
    except (BrokenPipeError, UserError):
        raise
    except Exception as error:
        # Libraries that are written in Rust, such as tokenizers, raise classes of their own.
        if not (isinstance(error, OSError) or "(os error " in str(error)):
            raise
        shown = Path(_SCRATCH.sub(r"\1", str(path)))  # the name that the user gave
        kept = " The previous file is unchanged." if os.path.isfile(shown) else ""  # noqa: PTH113
        raise UserError(
            f"Cannot write {shown}: {getattr(error, 'strerror', None) or error}.{kept}"
        ) from error


@contextmanager
def _scratch(parent: Path, name: str) -> Iterator[Path]:
    """Yield an unused path in `parent`. Whatever is there afterwards is removed."""
    parent.mkdir(parents=True, exist_ok=True)
    _remove_partials(parent, name)
    scratch = parent / f".{name}.{uuid.uuid4().hex[:8]}.partial"
    try:
        yield scratch
    finally:
        _remove(scratch)


def _swap(scratch: Path, folder: Path, outdated: Iterable[str]) -> None:
    """Move the files of `scratch` into `folder`, and undo that if a move fails.

    All old files leave before a new one arrives, so that not even a kill can mix the two.
    """
    new = file_names(scratch)
    old = [folder / name for name in sorted({*new, *outdated}) if (folder / name).is_file()]
    previous = scratch.with_suffix(".old.partial")
    previous.mkdir()
    moves = [(path, previous / str(number)) for number, path in enumerate(old)]
    moves += [(scratch / name, folder / name) for name in new]
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            remove_partials(target)
            source.replace(target)
    except BaseException:
        for source, target in reversed(moves):
            if not os.path.lexists(source):
                target.replace(source)
        _remove(previous)
        raise
    _remove(previous)


def _sync(path: Path) -> None:
    """Wait until a file's content is on the disk."""
    with path.open("rb+") as file:
        os.fsync(file)


def _remove_partials(parent: Path, name: str) -> None:
    """Remove the scratch files in `parent` that writers of `name` left behind."""
    for path in parent.glob(f".{glob.escape(name)}.*.partial"):
        if _SCRATCH.sub(r"\1", path.name) == name:
            _remove(path)


def _remove(path: Path) -> None:
    """Remove a file or a whole folder, if it is there."""
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
