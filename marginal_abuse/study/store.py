"""`Store`: the study folder. Its files are the only state there is, so any process may be killed.

study.json            the format version
runs/KEY/             a `fit` folder, with settings.json, log.txt, and done.json or failed.json
studies/NAME/         each study's plan and results; the latest results are also at the top
"""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from filelock import FileLock, Timeout

from marginal_abuse.errors import Diverged, UserError
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.files import read_json, write_json, write_text
from marginal_abuse.migrations import upgraded, version_of
from marginal_abuse.runs import RunFolder
from marginal_abuse.training.config import RunConfig

STATES = ("finished", "running", "interrupted", "waiting", "failed")
logger = logging.getLogger(__name__)


class StoredRun(RunFolder):
    """A run's folder, with the study's own records of it."""

    @property
    def settings(self) -> Path:
        return self.path / "settings.json"

    @property
    def log(self) -> Path:
        return self.path / "log.txt"

    @property
    def finished(self) -> bool:
        splits = self._record("done", "splits")
        return splits is not None and all(self.predictions(split).is_file() for split in splits)

    @property
    def error(self) -> str | None:
        """Why the run failed, or None if it has not."""
        return None if self.finished else self._record("failed", "error")

    @property
    def diverged(self) -> bool:
        """Whether the method itself failed, rather than the machine or the data."""
        return not self.finished and bool(self._record("failed", "diverged"))

    def state(self) -> str:
        """Return one of `STATES`. A damaged run counts as interrupted."""
        if self._damaged():
            return "interrupted"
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
        """Return the lock that this run's worker holds. The system releases it if that dies."""
        return FileLock(self.path / ".worker.lock")  # `fit` takes .lock itself

    def prepare(self, config: RunConfig) -> None:
        """Write the run's settings, so that a config edited meanwhile cannot reach it."""
        before = self.settings.is_file() and self.settings.read_bytes()
        write_json(self.settings, config.to_dict())
        if before != self.settings.read_bytes():
            self.reset()  # the same key spelt another way, which `fit` may refuse to resume
        (self.path / "failed.json").unlink(missing_ok=True)

    def finish(self, splits: tuple[str, ...], seconds: float) -> None:
        """Record that the run has ended, with predictions for these splits."""
        write_json(self.path / "done.json", {"splits": splits, "seconds": round(seconds, 1)})

    def fail(self, error: str | UserError) -> None:
        """Record why the run has no result."""
        record = {"error": str(error), "diverged": isinstance(error, Diverged)}
        write_json(self.path / "failed.json", record)

    def keep(self) -> None:
        """Protect the best checkpoint from `prune`, also in later studies."""
        write_text(self.path / "keep", "While this file is here, `compare` keeps best.ckpt.\n")

    def prune(self, keep_best: bool) -> None:
        """Remove checkpoints. The predictions stay, and hold every figure."""
        keep_best = keep_best or (self.path / "keep").exists()
        for pattern in ("*.ckpt", ".*.partial"):
            for file in self.path.rglob(pattern):
                if not (keep_best and file == self.best):
                    file.unlink(missing_ok=True)

    def reset(self) -> None:
        """Make this a run that has yet to be trained, with no checkpoint to resume from."""
        (self.path / "done.json").unlink(missing_ok=True)
        self.prune(keep_best=False)
        self.best.unlink(missing_ok=True)

    def reset_if_damaged(self) -> None:
        if damaged := self._damaged():
            logger.warning("%s is damaged, so its run is trained again.", damaged[0])
            for file in damaged:
                file.unlink(missing_ok=True)
            self.reset()

    def _damaged(self) -> list[Path]:
        """Return the files that cannot be read whole, as after a full disk or a broken copy."""
        records = {"done": "splits", "failed": "error", "settings": "model"}
        unreadable = [
            self.path / f"{name}.json" for name in records if not self._record(name, records[name])
        ]
        files = self.predictions("val"), self.predictions("test"), self.best, self.last
        unreadable += [path for path in files if not _loads(path)]
        return list(filter(Path.exists, unreadable))

    def _record(self, name: str, key: str) -> Any:
        """Return a value from one of the JSON records, or None if it cannot be read."""
        with suppress(UserError, KeyError, TypeError):
            return read_json(self.path / f"{name}.json")[key]
        return None


def _loads(path: Path) -> bool:
    """Return whether a checkpoint or a file of predictions is whole."""
    with suppress(UserError, OSError, BadZipFile):
        if path.suffix != ".ckpt":
            return bool(Predictions.load(path))
        with ZipFile(path) as checkpoint:  # its checksums tell, with no need for torch
            return checkpoint.testzip() is None
    return False


class Store:
    """One folder, whose finished runs serve every study that is run in it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        if (marker := root / "study.json").is_file():
            upgraded("study", read_json(marker), marker)

    def run(self, key: str) -> StoredRun:
        """Return the folder of the run with this key, which need not exist."""
        path = self.root / "runs" / key
        if not re.fullmatch("[0-9a-f]{16}", key) or path.is_symlink():
            raise UserError(f"{self.root} is damaged: {key!r} is not one of its run folders.")
        return StoredRun(path)

    @staticmethod
    def study_folder(name: str) -> Path:
        """Return the folder of a study's plan and results, relative to the root."""
        return Path("studies", re.sub(r"[^\w.-]", "_", name))

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Lock the folder. A second `compare` waits here, then finds the runs finished."""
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
            write_json(self.root / "study.json", version_of("study"))
            yield
        finally:
            lock.release()

    def save_plan(self, name: str, total: int, runs: list[dict[str, str]]) -> None:
        """Record a study's runs so far (`key`, `cell`, `method`, `label`), for `--status`."""
        plan = {"name": name, "total": total, "runs": runs}
        write_json(self.root / self.study_folder(name) / "plan.json", plan)

    def plans(self) -> list[dict[str, Any]]:
        """Return what `save_plan` recorded for each study."""
        return [read_json(path) for path in sorted(self.root.glob("studies/*/plan.json"))]
