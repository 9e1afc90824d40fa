"""Write best.ckpt and last.ckpt, and stop on a signal with nothing lost."""

import logging
import math
import signal
import threading
import time
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from marginal_abuse.errors import UserError
from marginal_abuse.files import replacing
from marginal_abuse.models.checkpoint import KEY, read_checkpoint
from marginal_abuse.runs import RunFolder
from marginal_abuse.training.ranks import Agreement, on_first_rank, stop_polling_for_sigterm

logger = logging.getLogger(__name__)

_SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)
]


class AtomicIO(TorchCheckpointIO):
    """Writes beside the target and renames. Lightning's own copies over it from a temp folder."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        with replacing(Path(path)) as scratch, scratch.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # torch hides the write error behind one of its own
                if isinstance(error.__context__, OSError):
                    raise error.__context__ from None
                raise


def save(trainer: Trainer, path: Path, weights_only: bool = False) -> None:
    """A failure on rank 0 is raised on every rank."""
    failure = None
    try:
        trainer.save_checkpoint(path, weights_only=weights_only)
    except UserError as error:
        failure = error
        trainer.strategy.barrier()  # the one that `save_checkpoint` ends with

    def report() -> None:
        if failure:
            raise failure

    on_first_rank(trainer, report)


class Checkpoints(Checkpoint):
    """best.ckpt has the weights with the highest validation PR AUC; last.ckpt resumes the run.

    last.ckpt is written after each epoch, on a timer, and on SIGTERM, SIGINT or SIGUSR1. A signal
    only sets a flag. The ranks agree on it between optimiser steps, save, and exit with 128 plus
    its number. A step that a validation follows counts as finished when the validation is.
    """

    def __init__(self, run: RunFolder, every_minutes: float) -> None:
        self._run, self.every_seconds = run, every_minutes * 60
        self._best = -math.inf
        self._signal = 0
        self._stopping = False
        self._epoch_whole = True
        self._saved_at = time.monotonic()
        self._saved_step = -1

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._agreement = Agreement(trainer)
        on_first_rank(trainer, lambda: self._recall_best(self._run.best))
        self._best = trainer.strategy.broadcast(self._best)
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:  # Lightning's handlers communicate, and can deadlock
                signal.signal(number, self._note_signal)
            stop_polling_for_sigterm(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        done = batch_idx + 1
        self._epoch_whole = done >= trainer.num_training_batches
        if self._epoch_whole:
            return
        self._stopping = self._stopping or trainer.should_stop
        if done % trainer.accumulate_grad_batches:
            trainer.should_stop = False  # as on max_time: finish the step first
            return
        if self._stopping or trainer.global_step == trainer.max_steps:
            trainer.should_stop = True  # which makes Lightning validate once more
            self._save_last(trainer)
            return
        interval = trainer.val_check_batch or math.inf
        if done % interval or interval <= trainer.accumulate_grad_batches:
            self._save_if_due(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        score = trainer.callback_metrics.get("val_pr_auc")
        if not trainer.sanity_checking and score is not None and float(score) > self._best:
            self._best = float(score)
            save(trainer, self._run.best, weights_only=True)
        if trainer.state.fn == "fit" and trainer.should_stop and not self._epoch_whole:
            self._save_last(trainer)  # early stopping in mid-epoch

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._epoch_whole:
            self._save_last(trainer)
            self._save_if_due(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.global_step:
            raise UserError("Training stopped before its first step. Check the trainer's limits.")
        if not trainer.strategy.broadcast(self._run.best.exists()):
            logger.warning(
                "No validation PR AUC was measured, so best.ckpt holds the last weights."
            )
            save(trainer, self._run.best, weights_only=True)

    def _recall_best(self, path: Path) -> None:
        """From best.ckpt itself, which may be newer than the last.ckpt that is being resumed."""
        if path.exists() and (score := read_checkpoint(path)[KEY]["val_pr_auc"]) is not None:
            self._best = score

    def _note_signal(self, number: int, frame: Any) -> None:
        if number == self._signal == signal.SIGINT:  # pressed twice: stop now
            raise KeyboardInterrupt
        self._signal = number

    def _save_if_due(self, trainer: Trainer) -> None:
        due = time.monotonic() - self._saved_at >= self.every_seconds
        number, anywhere_due = self._agreement.highest(self._signal, int(due))
        if number or anywhere_due:
            self._save_last(trainer)
        if number:
            logger.warning(
                "Stopped by %s after step %s. To go on, run the same command with --resume and "
                "--trainer.default_root_dir %s.",
                signal.Signals(number).name,
                trainer.global_step,
                trainer.default_root_dir,
            )
            raise SystemExit(128 + number)

    def _save_last(self, trainer: Trainer) -> None:
        if trainer.global_step != self._saved_step:
            save(trainer, self._run.last)
            self._saved_at, self._saved_step = time.monotonic(), trainer.global_step
