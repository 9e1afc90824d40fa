"""One run's work, as a local worker or a Slurm job does it."""

import logging
import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from marginal_abuse.data import Source, assign_splits, load
from marginal_abuse.errors import UserError
from marginal_abuse.study.backend import Backend
from marginal_abuse.study.store import RunFolder


@dataclass(frozen=True)
class Job:
    """Its outcome is a file in the run's folder, never a return value."""

    backend: Backend
    folder: RunFolder
    source: Source
    fingerprint: str
    test: bool

    def __call__(self) -> None:
        with self.folder.lock():
            if self.folder.finished:  # by the worker of an earlier call, while this one waited
                return
            with _output_to(self.folder.log):
                try:
                    self._train()
                except UserError as error:
                    print(f"error: {error}", file=sys.stderr)
                    self.folder.fail(str(error))
                except Exception as error:
                    traceback.print_exc()
                    self.folder.fail(f"{type(error).__name__}: {error}")

    def _train(self) -> None:
        started = time.monotonic()
        self._check_data()
        try:
            self.backend.train(self.folder.settings, self.folder.path, self.test)
        finally:
            try:
                self._check_data()
            except UserError:
                self.folder.discard()  # its checkpoints may have learnt from other data
                raise
        splits = ["val", "test"] if self.test else ["val"]
        for split in splits:
            self.folder.predictions(split)
        self.folder.finish(splits, time.monotonic() - started)
        self.folder.prune(keep_best=self.test)

    def _check_data(self) -> None:
        if assign_splits(load(self.source), self.source).fingerprint != self.fingerprint:
            raise UserError(f"{self.source.path} changed while the study ran. Start it again.")


@contextmanager
def _output_to(log: Path) -> Iterator[None]:
    """Send everything to the log, including what compiled code prints."""
    logger = logging.getLogger("marginal_abuse")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)
    with log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(file.fileno(), stream.fileno())
    try:
        yield
    finally:
        sys.stdout.flush()
