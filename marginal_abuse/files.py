"""Write files so that a reader sees the old content or the new, never a part of either."""

import glob
import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from marginal_abuse.errors import UserError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path beside `path`, and move it into place if the block succeeds."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        yield path  # a pipe or a device cannot be replaced
        return
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        kept = " The previous file is unchanged." if path.is_file() else ""
        raise UserError(f"Cannot write {path}: {error.strerror or error}.{kept}") from error
    finally:
        with suppress(OSError):
            scratch.unlink()


def remove_partials(path: Path) -> None:
    """Remove what killed writers of `path` left behind. The caller must be its only writer."""
    for scratch in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    """Write strict JSON atomically. An undefined figure must be None, not NaN."""
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    """Read a JSON file that this package wrote."""
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error
    except ValueError as error:
        raise UserError(f"{path} is damaged: it is not valid JSON ({error}).") from error


def sha256(path: Path) -> str:
    """The hash of a file's bytes, which are never all in memory."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_folder() -> Path:
    """Where derived files go (tokens, aggregated labels). All of it can be deleted."""
    if folder := os.environ.get("MARGINAL_ABUSE_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "marginal_abuse"
