"""The study folder. Its files are the only state there is, so any process may be killed.

study.json            the format version
runs/KEY/             a `fit` folder, with settings.json, log.txt, and done.json or failed.json
studies/NAME/         each study's plan and results; the latest results are also at the top
"""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from marginal_abuse.errors import UserError, check_version
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.files import read_json, write_json, write_text

FORMAT_VERSION = 1
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def settings(self) -> Path:
        return self.path / "settings.json"

    @property
    def log(self) -> Path:
        return self.path / "log.txt"

    @property
    def finished(self) -> bool:
        done = self.path / "done.json"
        return done.is_file() and all(map(Path.is_file, map(self._table, self._splits(done))))

    @property
    def error(self) -> str | None:
        failed = self.path / "failed.json"
        return str(read_json(failed)["error"]) if failed.is_file() and not self.finished else None

    @property
    def has_checkpoint(self) -> bool:
        return (self.path / "best.ckpt").is_file()

    def state(self) -> str:
        if self.finished:
            return "finished"
        if self.error is not None:
            return "failed"
        if not self.log.is_file():
            return "waiting"
        try:
            with self.lock().acquire(timeout=0):
                return "interrupted"
        except Timeout:
            return "running"
        except OSError:  # someone else's folder, which we may only read
            return "interrupted"

    def lock(self) -> FileLock:
        """Held by the process that trains here. The system releases it if that process dies."""
        return FileLock(self.path / ".worker.lock")  # `fit` takes .lock itself

    def predictions(self, split: str) -> Predictions:
        return Predictions.load(self._table(split))

    def prepare(self, settings: dict[str, Any]) -> None:
        """Freeze the run's settings, so that a config edited meanwhile cannot reach it."""
        if self.settings.is_file() and read_json(self.settings) != settings:
            self.discard()  # the same key spelled another way, which `fit` may refuse to resume
        write_json(self.settings, settings)
        (self.path / "failed.json").unlink(missing_ok=True)

    def finish(self, splits: list[str], seconds: float) -> None:
        write_json(self.path / "done.json", {"splits": splits, "seconds": round(seconds, 1)})

    def fail(self, error: str) -> None:
        write_json(self.path / "failed.json", {"error": error})

    def keep(self) -> None:
        """Protect the checkpoint from later studies: a report points to it."""
        write_text(self.path / "keep", "While this file is here, `compare` keeps best.ckpt.\n")

    def prune(self, keep_best: bool) -> None:
        """Remove checkpoints. The predictions stay, and hold every figure."""
        keep_best = keep_best or (self.path / "keep").exists()
        for pattern in ("*.ckpt", ".*.partial"):
            for file in self.path.rglob(pattern):
                if not (keep_best and file == self.path / "best.ckpt"):
                    file.unlink(missing_ok=True)

    def discard(self) -> None:
        """Remove every checkpoint, so that the next attempt starts afresh."""
        self.prune(keep_best=False)
        (self.path / "best.ckpt").unlink(missing_ok=True)

    def _table(self, split: str) -> Path:
        return self.path / split / "predictions.parquet"

    @staticmethod
    def _splits(done: Path) -> list[str]:
        return read_json(done)["splits"]


class Store:
    """One folder, whose finished runs serve every study that is run in it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        if (marker := root / "study.json").is_file():
            stored = read_json(marker)
            found = stored.get("format_version") if isinstance(stored, dict) else None
            check_version(str(marker), found, FORMAT_VERSION)

    def run(self, key: str) -> RunFolder:
        path = self.root / "runs" / key
        if not re.fullmatch("[0-9a-f]{16}", key) or path.is_symlink():
            raise UserError(f"{self.root} is damaged: {key!r} is not one of its run folders.")
        return RunFolder(path)

    def results(self, study: str) -> Path:
        return self.root / "studies" / re.sub(r"[^\w.-]", "_", study)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Be the folder's only `compare`. A second one waits, then finds the runs finished."""
        lock = FileLock(self.root / ".lock")
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        except Timeout:
            logger.info("Another `compare` is working in %s. Waiting for it to end.", self.root)
            lock.acquire()
        except OSError as error:
            raise UserError(f"Cannot write to {self.root}: {error.strerror or error}.") from error
        try:
            write_json(self.root / "study.json", {"format_version": FORMAT_VERSION})
            yield
        finally:
            lock.release()

    def save_plan(self, study: str, runs: list[dict[str, str]], total: int) -> None:
        """Record the runs known so far (`key`, `cell`, `method`, `label`), for `--status`."""
        write_json(self.results(study) / "plan.json", {"name": study, "total": total, "runs": runs})

    def plans(self) -> list[dict[str, Any]]:
        return [read_json(path) for path in sorted(self.root.glob("studies/*/plan.json"))]
