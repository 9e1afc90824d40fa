"""`Store`: the study folder. Its files are the only state there is, so any process may be killed.

study.json            the format version
runs/KEY/             a `fit` folder, with settings.json, log.txt, and done.json or failed.json
encoders.json         the commit that each hub encoder had when the folder first used it
studies/NAME/         each study's plan and results; the latest results are also at the top

KEY is a hash of a run's settings, data and seed.
"""

import logging
import re
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from filelock import FileLock, Timeout

from marginal_abuse.errors import Diverged, UserError
from marginal_abuse.evaluation import Predictions
from marginal_abuse.files import read_json, write_json, write_text
from marginal_abuse.migrations import upgraded, version_of
from marginal_abuse.runs import RunFolder
from marginal_abuse.training.config import RunConfig

STATES = ("finished", "running", "interrupted", "waiting", "failed")
logger = logging.getLogger(__name__)


class StoredRun(RunFolder):
    """A run's folder, with the study's own records of it.

    Attributes:
        settings: The config of `fit` that trains it.
        log: All that its worker printed.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settings = self.path / "settings.json"
        self.log = self.path / "log.txt"

    @property
    def finished(self) -> bool:
        """Whether the run has ended well, and its predictions are there."""
        splits = self._record("done.json", "splits")
        return splits is not None and all(self.predictions(split).is_file() for split in splits)

    @property
    def error(self) -> str | None:
        """Why the run failed, or None if it has not."""
        return None if self.finished else self._record("failed.json", "error")

    @property
    def diverged(self) -> bool:
        """Whether the method itself failed, rather than the machine or the data."""
        return not self.finished and bool(self._record("failed.json", "diverged"))

    @property
    def has_outcome(self) -> bool:
        """Whether the run has finished or failed."""
        return self.finished or self.error is not None

    def state(self) -> str:
        """Return one of `STATES`. A damaged run counts as interrupted.

        An `interrupted` run was started, but has neither an outcome nor a worker. A `waiting` one
        has not been started.
        """
        if self._damaged():
            return "interrupted"
        if self.has_outcome:
            return "finished" if self.finished else "failed"
        if not self.log.is_file():
            return "waiting"
        try:
            with self.lock().acquire(timeout=0):
                return "interrupted"
        except OSError as error:  # it is locked, or this is a folder that we may only read
            return "running" if isinstance(error, Timeout) else "interrupted"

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
        """Remove checkpoints. The predictions stay, and hold every figure.

        best.ckpt stays with `keep_best`, or once `keep` has been called.
        """
        keep_best = keep_best or (self.path / "keep").exists()
        for file in [*self.path.rglob("*.ckpt"), *self.path.rglob(".*.partial")]:
            if not (keep_best and file == self.best):
                file.unlink(missing_ok=True)

    def reset(self, *damaged: Path) -> None:
        """Make this a run that has yet to be trained, with no checkpoint to resume from.

        The files in `damaged` are removed too.
        """
        for file in (self.path / "done.json", self.best, *damaged):
            file.unlink(missing_ok=True)
        self.prune(keep_best=False)

    def reset_if_damaged(self) -> None:
        """Reset the run, with a warning, if one of its files cannot be read."""
        if damaged := self._damaged():
            logger.warning("%s is damaged, so its run is trained again.", damaged[0])
            self.reset(*damaged)

    def _damaged(self) -> list[Path]:
        """Return the files that cannot be read whole, as after a full disk or a broken copy."""
        records = {"done.json": "splits", "failed.json": "error", "settings.json": "model"}
        files = [self.path / name for name, key in records.items() if not self._record(name, key)]
        large = self.predictions("val"), self.predictions("test"), self.best, self.last
        return list(filter(Path.exists, [*files, *filter(_is_broken, large)]))

    def _record(self, name: str, key: str) -> Any:
        """Return the value of `key` in the run's JSON file `name`, or None if it cannot be read."""
        with suppress(UserError, KeyError, TypeError):
            return read_json(self.path / name)[key]
        return None


def _is_broken(path: Path) -> bool:
    """Return whether a checkpoint or a file of predictions cannot be read whole."""
    with suppress(UserError, OSError, BadZipFile):
        if path.suffix != ".ckpt":
            return not Predictions.load(path)
        with ZipFile(path) as checkpoint:  # its checksums tell, with no need for torch
            return bool(checkpoint.testzip())
    return True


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

    def locked(self) -> AbstractContextManager[object]:
        """Return the folder's lock, held. A second `compare` waits here for the first to end."""
        lock = FileLock(self.root / ".lock")
        try:
            return lock.acquire(timeout=0)
        except Timeout:
            logger.info("Another command is working in %s. Waiting for it to end.", self.root)
            return lock.acquire()
        except OSError as error:
            raise UserError(f"Cannot write to {self.root}: {error.strerror or error}.") from error

    def with_commits(self, config: RunConfig) -> RunConfig:
        """Return a run's config, with each hub encoder pinned as for the folder's other runs."""
        path = self.root / "encoders.json"
        pins = read_json(path) if path.exists() else {}
        config = config.with_commits(pins)
        write_json(path, pins)
        return config

    def save_plan(self, name: str, total: int, runs: list[dict[str, str]]) -> None:
        """Record a study's runs so far (`key`, `cell`, `method`, `label`), for `--status`.

        `name` is the study's. `total` counts all of its runs, also those that are not yet planned.
        """
        write_json(self.root / "study.json", version_of("study"))
        plan = {"name": name, "total": total, "runs": runs}
        write_json(self.root / self.study_folder(name) / "plan.json", plan)

    def plans(self) -> list[dict[str, Any]]:
        """Return each study's `name`, `total` and `runs`, as `save_plan` recorded them."""
        return [*map(read_json, sorted(self.root.glob("studies/*/plan.json")))]
