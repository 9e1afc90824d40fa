"""The study folder. Its files are the only state there is, so any process may be killed.

study.json            the format version
runs/KEY/             a `fit` folder, with settings.json, log.txt, and done.json or failed.json
studies/NAME/         each study's plan and results; the latest results are also at the top
"""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import filterfalse
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from filelock import FileLock, Timeout

from marginal_abuse.errors import UserError, check_version
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.files import read_json, write_json, write_text
from marginal_abuse.runs import RunFolder
from marginal_abuse.study.config import Study
from marginal_abuse.study.keys import by_option

FORMAT_VERSION = 1
logger = logging.getLogger(__name__)


class StoredRun(RunFolder):
    """A run's folder, with the study's own records."""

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
        return None if self.finished else self._record("failed", "error")

    @property
    def diverged(self) -> bool:
        """Whether the method itself failed, rather than the machine or the data."""
        return "diverged" in (self.error or "")

    def damaged(self) -> list[Path]:
        """The files that cannot be read whole, as after a full disk or a broken copy."""
        records = {"done": "splits", "failed": "error", "settings": "model"}
        found = [self.path / f"{n}.json" for n, k in records.items() if not self._record(n, k)]
        found += [path for path in map(self.predictions, ("val", "test")) if not _loads(path)]
        return [p for p in (*found, *filterfalse(_loads, (self.best, self.last))) if p.exists()]

    def state(self) -> str:
        if self.damaged():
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
        """Held by the process that trains here. The system releases it if that process dies."""
        return FileLock(self.path / ".worker.lock")  # `fit` takes .lock itself

    def mend(self) -> None:
        """Make a damaged run one that has yet to be trained."""
        if damaged := self.damaged():
            logger.warning("%s is damaged, so its run is trained again.", damaged[0])
            for file in damaged:
                file.unlink(missing_ok=True)
            self.reset()

    def reset(self) -> None:
        (self.path / "done.json").unlink(missing_ok=True)
        self.discard()

    def prepare(self, settings: dict[str, Any]) -> None:
        """Freeze the run's settings, so that a config edited meanwhile cannot reach it."""
        now, before = (
            by_option(settings),
            read_json(self.settings) if self.settings.is_file() else {},
        )
        if any(now.get(name, value) != value for name, value in by_option(before).items()):
            self.discard()  # the same key spelled another way, which `fit` may refuse to resume
        write_json(self.settings, settings)
        (self.path / "failed.json").unlink(missing_ok=True)

    def finish(self, splits: tuple[str, ...], seconds: float) -> None:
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
                if not (keep_best and file == self.best):
                    file.unlink(missing_ok=True)

    def discard(self) -> None:
        """Remove every checkpoint, so that the next attempt starts afresh."""
        self.prune(keep_best=False)
        self.best.unlink(missing_ok=True)

    def _record(self, name: str, key: str) -> Any:
        with suppress(UserError, KeyError, TypeError):
            return read_json(self.path / f"{name}.json")[key]
        return None


def _loads(path: Path) -> bool:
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
            stored = read_json(marker)
            found = stored.get("format_version") if isinstance(stored, dict) else None
            check_version(str(marker), found, FORMAT_VERSION)

    def run(self, key: str) -> StoredRun:
        path = self.root / "runs" / key
        if not re.fullmatch("[0-9a-f]{16}", key) or path.is_symlink():
            raise UserError(f"{self.root} is damaged: {key!r} is not one of its run folders.")
        return StoredRun(path)

    def results(self, study: str) -> Path:
        return self.root / "studies" / re.sub(r"[^\w.-]", "_", study)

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
            write_json(self.root / "study.json", {"format_version": FORMAT_VERSION})
            yield
        finally:
            lock.release()

    def save_plan(self, study: Study, runs: list[dict[str, str]], total: int, folds: int) -> None:
        """Record the runs known so far (`key`, `cell`, `method`, `label`), for `--status`."""
        path = self.results(study.name) / "plan.json"
        plan = {"name": study.name, "total": total, "runs": runs}
        if folds or not _lacks(path, "folds"):
            plan["folds"] = folds
        write_json(path, plan | ({"enough_steps": True} if study.enough_steps else {}))

    def plans(self) -> list[dict[str, Any]]:
        return [read_json(path) for path in sorted(self.root.glob("studies/*/plan.json"))]

    def predates(self, feature: str, config: str) -> bool:
        """Whether a release without `folds`, or `enough_steps`, began this config's study here."""
        return any(
            _lacks(path, feature) and f"{path.parent.name}-".startswith(f"{config}-")
            for path in self.root.glob("studies/*/plan.json")
        )


def _lacks(plan: Path, key: str) -> bool:
    with suppress(UserError, TypeError):
        return key not in read_json(plan)
    return False
