"""Write best.ckpt and last.ckpt safely: whole or not at all, one run to a folder, and on a signal.

With several processes, or ranks, all must stay in agreement, so that one rank's stop or failure
never leaves the others waiting. The helpers for that come first.
"""

import logging
import math
import signal
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from filelock import FileLock, Timeout
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import distributed

from marginal_abuse.errors import UserError, listed
from marginal_abuse.files import remove_partials, replacing, write_text
from marginal_abuse.migrations import Stored
from marginal_abuse.models.checkpoint import KEY, read_checkpoint
from marginal_abuse.runs import RunFolder

logger = logging.getLogger(__name__)

T = TypeVar("T")
SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGINT", "SIGUSR1")]
# A checkpoint stores these, so that `fit --ckpt_path` needs no other option.
SCHEDULE = (
    "max_epochs",
    "max_steps",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "limit_train_batches",
    "val_check_interval",
    "check_val_every_n_epoch",
)


def count_ranks(trainer: Trainer) -> int:
    """Return the number of processes, even before Lightning's launcher has started them."""
    return max(trainer.world_size, trainer.num_devices * trainer.num_nodes)


def on_first_rank(trainer: Trainer, action: Callable[[], T]) -> T:
    """Run an action on rank 0. Return its result, or raise its `UserError`, on every rank."""
    outcome: Any = None
    if trainer.is_global_zero:
        try:
            outcome = action()
        except UserError as error:
            outcome = error
    if isinstance(outcome := trainer.strategy.broadcast(outcome), UserError):
        raise outcome
    return outcome


def leave_groups() -> None:
    """End gloo's threads, before Python shuts down. Lightning sees to that only with NCCL.

    A thread that is still letting go of its last message by then aborts the process, and a
    finished job is reported as failed. A group's threads end when nothing refers to it any more,
    so never keep a reference to one.
    """
    if distributed.is_initialized():
        distributed.destroy_process_group()


def batch_plan(trainer: Trainer) -> Stored:
    """Return the trainer's settings that decide the batches, which a resumed run must keep.

    The keys are `processes`, `trainer.accumulate_grad_batches` and `trainer.limit_train_batches`.
    """
    return {
        "processes": count_ranks(trainer),
        "trainer.accumulate_grad_batches": trainer.accumulate_grad_batches,
        "trainer.limit_train_batches": trainer.limit_train_batches,
    }


@dataclass(eq=False)
class RunLock(Callback):
    """Holds a run's folder, refuses to overwrite another run, and writes config.yaml.

    It marks the run as unfinished, until `fitting.train` removes the mark.

    Attributes:
        run: The folder.
        may_continue: Whether the folder's checkpoints belong to this very run.
        resumed: The checkpoint that the run goes on from, if any.
        config: The text of config.yaml: the labels' fingerprint and the resolved settings. They
            are known once the data is prepared.
    """

    run: RunFolder
    may_continue: bool
    resumed: Path | None
    config = ""

    def __post_init__(self) -> None:
        self._lock = FileLock(self.run.path / ".lock", timeout=0)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        on_first_rank(trainer, self._claim)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, _: Stored) -> None:
        """Training has moved on, so even a run that had finished is not, and its scores are old."""
        if trainer.is_global_zero:
            write_text(self.run.unfinished, "")
            for split in ("val", "test"):
                self.run.predictions(split).unlink(missing_ok=True)
                self.run.metrics(split).unlink(missing_ok=True)

    def close(self) -> None:
        self._lock.release()

    def _claim(self) -> None:
        """Take the lock, and refuse a folder whose checkpoints or results are another run's."""
        run = self.run
        try:
            self._lock.acquire()
        except Timeout as error:
            raise UserError(f"Another process is training in {run}.") from error
        ckpts = sorted(path.name for path in run.path.glob("*.ckpt"))
        held = ckpts or [split for split in ("val", "test") if run.predictions(split).exists()]
        if held and not self.may_continue:
            raise UserError(
                f"{run} already holds {listed(held)}. Pass --resume to go on with that run, or "
                "choose another --out."
            )
        if run.is_unfinished or not ckpts:
            write_text(run.unfinished, "")
            if not self.resumed:  # it is new, or was killed before its first last.ckpt
                run.best.unlink(missing_ok=True)
                run.marked.unlink(missing_ok=True)
        # Only the very same training may take the place of a finished run.
        elif not (self.resumed or (run.config.is_file() and run.config.read_text() == self.config)):
            raise UserError(
                f"Cannot resume: {run} already holds {listed(ckpts)} of a run with other settings "
                "or labels. Choose another --out."
            )
        remove_partials(run.best)
        remove_partials(run.last)
        write_text(run.config, self.config)


class AtomicIO(TorchCheckpointIO):
    """Writes beside the target and renames. Lightning's own copies over it from a temp folder."""

    def save_checkpoint(self, checkpoint: Stored, path: Any, storage_options: Any = None) -> None:
        with replacing(Path(path)) as scratch, scratch.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # torch hides the write error behind one of its own
                if isinstance(error.__context__, OSError):
                    raise error.__context__ from None
                raise


def save(trainer: Trainer, path: Path, weights_only: bool = False) -> None:
    """Write a checkpoint. A failure on rank 0 is raised on every rank.

    With `weights_only`, it lacks the optimiser's state, and so cannot be resumed.
    """
    failure = None
    try:
        trainer.save_checkpoint(path, weights_only=weights_only)
    except UserError as error:
        failure = error
        trainer.strategy.barrier()  # the one that `save_checkpoint` ends with
    if failure := trainer.strategy.broadcast(failure):
        raise failure


@dataclass(eq=False)
class Checkpoints(Checkpoint):
    """best.ckpt has the weights with the highest validation PR AUC; last.ckpt resumes the run.

    last.ckpt is written after each epoch, on a timer, and on SIGTERM, SIGINT or SIGUSR1. A signal
    only sets a flag. The ranks agree on it between optimiser steps, save, and exit with 128 plus
    its number. A step that a validation follows counts as finished when the validation is.

    Attributes:
        run: Where to save.
        every_minutes: The timer's period.
        seed: The run's seed, which its checkpoints store.
    """

    run: RunFolder
    every_minutes: float
    seed: int
    _best = -math.inf  # the PR AUC in best.ckpt
    _signal = 0
    _stopping = False
    _epoch_whole = True
    _saved_step = -1

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_at = time.monotonic()
        if trainer.world_size > 1:  # the ranks agree on the CPU, so that no GPU is waited for
            self._group = weakref.ref(distributed.new_group(backend="gloo"))  # see `leave_groups`
        self._best = on_first_rank(trainer, self._stored_best)
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:  # Lightning's handlers communicate, and can deadlock
                signal.signal(number, self._note_signal)
            # Lightning asks rank 0 for SIGTERM before each step, which makes the host wait for the
            # GPU, and no public hook turns that off. This is the only private name of Lightning's
            # that we replace, and a test fails if Lightning stops using it.
            trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Between optimiser steps, save if the run is ending or a save is due."""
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
        """Write best.ckpt if these weights are the best so far."""
        score = trainer.callback_metrics.get("val_pr_auc")
        if not trainer.sanity_checking and score is not None and float(score) > self._best:
            self._best = float(score)
            save(trainer, self.run.best, weights_only=True)
        if trainer.state.fn == "fit" and trainer.should_stop and not self._epoch_whole:
            self._save_last(trainer)  # early stopping in mid-epoch

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._epoch_whole:
            self._save_last(trainer)
            self._save_if_due(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Make sure that there is a best.ckpt, even with validation off."""
        if not trainer.global_step:
            raise UserError("Training stopped before its first step. Check the trainer's limits.")
        if not trainer.strategy.broadcast(self.run.best.exists()):
            logger.warning(
                "No validation PR AUC was measured, so best.ckpt holds the last weights."
            )
            save(trainer, self.run.best, weights_only=True)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Stored
    ) -> None:
        """Store the `plan`, which a resumed run must keep, and the trainer's `schedule`."""
        checkpoint[KEY] = {  # the module's own hook runs later, and adds to this
            "plan": batch_plan(trainer) | {"seed_everything": self.seed},
            "schedule": {name: getattr(trainer, name) for name in SCHEDULE},
        }

    def _stored_best(self) -> float:
        """Return the validation PR AUC in best.ckpt, or minus infinity if there is none.

        That file may be newer than the last.ckpt that is resumed.
        """
        path = self.run.best
        score = read_checkpoint(path)[KEY]["val_pr_auc"] if path.exists() else None
        return -math.inf if score is None else score

    def _note_signal(self, number: int, frame: Any) -> None:
        """Remember a signal, for `_save_if_due` to act on."""
        if number == self._signal == signal.SIGINT:  # pressed twice: stop now
            raise KeyboardInterrupt
        self._signal = number

    def _save_if_due(self, trainer: Trainer) -> None:
        """Save if any rank's timer has run out, or save and exit if any has had a signal."""
        waited = time.monotonic() - self._saved_at
        state = torch.tensor([self._signal, waited >= self.every_minutes * 60])
        if trainer.world_size > 1:
            distributed.all_reduce(state, distributed.ReduceOp.MAX, self._group())
        number, is_due = state.tolist()
        if number or is_due:
            self._save_last(trainer)
        if number:
            logger.warning(
                f"Stopped by {signal.Signals(number).name} after step {trainer.global_step}. To go "
                f"on, run the same command with --resume and --out {self.run}."
            )
            raise SystemExit(128 + number)

    def _save_last(self, trainer: Trainer) -> None:
        """Write last.ckpt, unless it was written at this step already."""
        if trainer.global_step != self._saved_step:
            save(trainer, self.run.last)
            self._saved_at = time.monotonic()
            self._saved_step = trainer.global_step
