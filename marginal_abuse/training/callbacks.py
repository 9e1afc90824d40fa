"""Small jobs around the training loop."""

import logging
import signal
import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from torchmetrics import MeanMetric

from marginal_abuse.errors import UserError
from marginal_abuse.models import Batch
from marginal_abuse.models.second_step import SecondStep

logger = logging.getLogger(__name__)

_FEW_STEPS = 100


class SeedEachBatch(Callback):
    """Dropout depends on the seed, rank and batch alone, so a resumed run draws the same masks."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        place = [self._seed, trainer.global_rank, trainer.global_step, batch_idx]
        seed = int(np.random.SeedSequence(place).generate_state(1)[0])
        if pl_module.device.type == "cpu":
            torch.default_generator.manual_seed(seed)
        elif pl_module.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        else:
            torch.manual_seed(seed)


class WatchLoss(Callback):
    """Logs the mean loss, and stops the run on a non-finite one before it can be saved.

    The sum stays on the device, and is read only on the steps that are logged anyway.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._loss = MeanMetric(nan_strategy="disable").to(trainer.strategy.root_device)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._loss.update(outputs["loss"].detach() * trainer.accumulate_grad_batches)
        stepped = (batch_idx + 1) % trainer.accumulate_grad_batches == 0
        every = trainer.log_every_n_steps or 50  # type: ignore[attr-defined]
        last = batch_idx + 1 >= trainer.num_training_batches
        if last or (stepped and trainer.global_step % every == 0):
            loss = self._mean(trainer)
            self._loss.reset()
            trainer.progress_bar_metrics["loss"] = loss
            rate = trainer.optimizers[0].param_groups[0]["lr"]
            for log in trainer.loggers:
                metrics = {"train_loss": loss, "learning_rate": rate}
                log.log_metrics(metrics, trainer.global_step)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._loss.update_count:
            self._mean(trainer)
        if not all(weights.isfinite().all() for weights in pl_module.parameters()):
            raise _diverged(trainer)

    def _mean(self, trainer: Trainer) -> float:
        loss = float(self._loss.compute())
        if not np.isfinite(loss):
            raise _diverged(trainer)
        return loss


def _diverged(trainer: Trainer) -> UserError:
    return UserError(
        f"Training diverged: the loss or the weights are non-finite by step {trainer.global_step}. "
        "Earlier checkpoints are unchanged. Lower --model.learning_rate, or use "
        "--trainer.precision 32-true or bf16-mixed."
    )


class Pace(Callback):
    """Says how much training there will be. Each further device makes the steps fewer."""

    def __init__(self, batch_size: int, taught: bool = False) -> None:
        self._batch_size, self._taught = batch_size, taught

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        steps, devices = int(trainer.estimated_stepping_batches), trainer.world_size
        size = self._batch_size * devices * trainer.accumulate_grad_batches
        where = f"shared among {devices} devices" if devices > 1 else "on one device"
        logger.info(f"Training takes {steps:,} steps of {size:,} items each, {where}.")
        if steps < _FEW_STEPS:
            advice = "train for longer (--trainer.max_epochs) or lower --data.batch_size"
            advice += " or --trainer.devices" * (devices > 1)
            logger.warning(
                f"{steps:,} steps may be too few for an encoder to learn. For {_FEW_STEPS} or "
                f"more, {'give `distil` more --epochs or --texts' if self._taught else advice}."
            )


class FitPooling(Callback):
    """Fits a second step's pooling before each validation in training, or when it asks."""

    def __init__(self, sample: Callable[[int], Iterable[Batch]]) -> None:
        self._sample = sample

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        fitting = trainer.state.fn == "fit"
        if isinstance(pl_module, SecondStep) and (fitting or pl_module.wants_pooling):
            pl_module.learn_pooling(self._sample(pl_module.hparams["pooling_items"]))


class AllowTF32(Callback):
    """Lets CUDA's float32 products use tensor cores while training."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._before = torch.get_float32_matmul_precision()
        if pl_module.device.type == "cuda":
            torch.set_float32_matmul_precision("high")

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if torch.get_float32_matmul_precision() != self._before:
            torch.set_float32_matmul_precision(self._before)


class DieOnSigterm(Callback):
    """Outside training there is nothing to save, and Lightning's handler ignores or deadlocks."""

    def _restore(self, trainer: Trainer, pl_module: LightningModule) -> None:
        training = trainer.state.fn == "fit" and not trainer.sanity_checking
        if not training and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    on_validation_start = on_test_start = on_predict_start = _restore
