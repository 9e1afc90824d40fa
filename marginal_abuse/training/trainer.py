"""Make Lightning's Trainer from the user's settings, with our callbacks, loggers and messages.

`settings` are the keyword arguments of a Trainer. A rank is one of the processes that train
together.
"""

import atexit
import logging
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import ProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torchmetrics import MeanMetric

from marginal_abuse.encoding.features import choose_device, has_bf16
from marginal_abuse.errors import Diverged, UserError
from marginal_abuse.training.checkpoints import (
    SIGNALS,
    AtomicIO,
    Checkpoints,
    count_ranks,
    leave_groups,
)
from marginal_abuse.training.config import entries

logger = logging.getLogger(__name__)

Arguments = dict[str, Any]  # of a Trainer
Limit = int | float | None  # a number of batches, or a share of them

# Lightning's errors that are about the user's settings, but have no class of their own.
_MISTAKES = "`val_check_interval`|in SLURM|^Early stopping conditioned on"
_EXPECTED_WARNINGS = (
    "(?s)LightningCLI's args parameter"
    "|.*does not have many workers"
    "|You're resuming from a checkpoint that ended before"  # the sampler resumes
    "|The number of training batches"
    "|.*It is recommended to use `self.log"  # every rank already holds the global value
    "|Using `DistributedSampler` with the dataloaders"
    "|The `srun` command is available"
    "|predict returned None"
    "|.*LeafSpec"
    "|.*(in|From) v5"  # of jsonargparse, which is held below that
)
_FEW_STEPS = 100
_LINES = 10  # the most that one run writes about its steps
_LEAST_STEPS = 50  # between two of those lines


@contextmanager
def plain_messages() -> Iterator[None]:
    """Silence advice that does not apply here, and turn users' mistakes into `UserError`s."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", _EXPECTED_WARNINGS)
        try:
            yield
        except (MisconfigurationException, ValueError, RuntimeError) as error:
            if isinstance(error.__cause__, UserError):  # jsonargparse wraps a constructor's error
                raise error.__cause__ from None
            if "No supported gpu backend" in str(error):
                raise UserError(
                    "No GPU was found. To train on the CPU, add --trainer.accelerator cpu "
                    "--trainer.precision 32-true."
                ) from error
            if isinstance(error, MisconfigurationException) or re.search(_MISTAKES, str(error)):
                raise UserError(f"Bad trainer settings: {error}") from error
            raise


class TypedTrainer(Trainer):
    """Lightning's Trainer."""

    # Only its signature is used, by the parser. In Lightning's own annotations `int` and `float`
    # swap places with the order of imports, and then a limit of 1 batch is parsed as 1.0: all.
    def __init__(
        self,
        *,
        limit_train_batches: Limit = None,
        limit_val_batches: Limit = None,
        limit_test_batches: Limit = None,
        limit_predict_batches: Limit = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            limit_train_batches=limit_train_batches,
            limit_val_batches=limit_val_batches,
            limit_test_batches=limit_test_batches,
            limit_predict_batches=limit_predict_batches,
            **kwargs,
        )


def fitting_trainer(settings: Arguments, lock: Callback, checkpoints: Checkpoints) -> Trainer:
    """Return a Trainer that logs and saves in the run folder of `checkpoints`.

    `lock` is the callback that keeps other runs out of that folder. With no precision or plugin
    in the settings, a GPU that has bf16 trains in bf16-mixed.
    """
    run = checkpoints.run
    if 0 in (settings["max_epochs"], settings["max_steps"], settings["limit_train_batches"]):
        raise UserError("With max_epochs, max_steps or limit_train_batches 0, nothing is trained.")
    if settings["enable_checkpointing"] is False:
        raise UserError("`fit` always writes checkpoints. Leave trainer.enable_checkpointing on.")
    # Nothing is made yet: every rank comes here, and each may have drawn a folder name of its own.
    nearest = next(path for path in (run.path, *run.path.resolve().parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UserError(f"Cannot use the run folder {run}: {nearest} is no writable folder.")
    is_chosen = settings["precision"] or settings["plugins"]  # a plugin may set the precision
    if not is_chosen and has_bf16(choose_device(str(settings["accelerator"]))):
        settings = settings | {"precision": "bf16-mixed"}
    callbacks = [WatchLoss(), SeedEachBatch(checkpoints.seed), Pace(), lock]
    if settings["fast_dev_run"]:  # a trial must not take the folder from the real run
        return _trainer(settings | {"enable_checkpointing": False}, run.path, *callbacks)
    if settings["logger"] is not False:
        tensorboard = TensorBoardLogger(run.logs, "tensorboard", default_hp_metric=False)
        loggers = [CSVLogger(run.logs, "csv"), tensorboard, *entries(settings["logger"])]
        settings = settings | {"logger": loggers}
    return _trainer(settings, run.path, *callbacks, checkpoints)


def scoring_trainer(settings: Arguments, folder: Path) -> Trainer:
    """Return a Trainer that writes nothing, but to the loggers that the settings name.

    `folder` is its `default_root_dir`.
    """
    ours = {"logger": entries(settings.get("logger")) or False, "enable_checkpointing": False}
    return _trainer(settings | ours, folder)


def _trainer(settings: Arguments, folder: Path, *extra: Callback) -> Trainer:
    """Return a Trainer with the `extra` callbacks, or refuse settings that would not work.

    `folder` is its `default_root_dir`.
    """
    if settings.get("overfit_batches"):
        raise UserError("trainer.overfit_batches is not supported. Use --data.train_fraction.")
    if str(settings.get("precision")) in ("16-true", "bf16-true"):
        raise UserError("That precision would round the labels too. Use bf16-mixed or 16-mixed.")
    if re.search("spawn|fork|notebook", str(settings.get("strategy"))):
        raise UserError(f"The strategy {settings['strategy']} is not supported. Use ddp.")
    callbacks = [*entries(settings.get("callbacks")), DieOnSignal(), *extra]
    plugins = [*entries(settings.get("plugins")), AtomicIO()]
    ours: Arguments = {"default_root_dir": folder, "callbacks": callbacks, "plugins": plugins}
    has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if settings["enable_progress_bar"] is not False and not has_bar:
        # A bar redraws itself, which only a terminal can show. In a log it leaves a mess.
        ours["enable_progress_bar"] = on_terminal = sys.stderr.isatty()
        callbacks.append(ResumableBar() if on_terminal else ProgressLines())
    if hasattr(sys, "ps1") and not isinstance(settings["devices"], list):
        if str(settings["devices"]) not in ("1", "auto"):
            logger.warning("Using one device, because a notebook cannot start more processes.")
        ours |= {"devices": 1, "strategy": "auto"}
    try:
        if not any(isinstance(plugin, ClusterEnvironment) for plugin in plugins):
            plugins += _slurm_environment(settings)
        trainer = Trainer(**settings | ours)
    except (ValueError, TypeError) as error:
        raise UserError(f"Bad trainer settings: {error}") from error
    if count_ranks(trainer) > 1:
        atexit.register(leave_groups)
    return trainer


def _slurm_environment(settings: Arguments) -> list[ClusterEnvironment]:
    """Return the plugins to add: one that hides Slurm from Lightning in a job of one task, or none.

    So Slurm's tasks are the ranks only if `srun` started several. Refuse settings that do not match
    those tasks.
    """
    if not SLURMEnvironment.detect() or TorchElasticEnvironment.detect():
        return []
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return [LightningEnvironment()]
    tasks, nodes = (int(os.environ[f"SLURM_{name}"]) for name in ("STEP_NUM_TASKS", "NNODES"))
    per_node = tasks // nodes
    devices = str(settings["devices"])
    fits = settings["num_nodes"] == nodes and not (devices.isdecimal() and int(devices) != per_node)
    if not (fits and "SLURM_NTASKS_PER_NODE" in os.environ):
        raise UserError(
            f"srun started {tasks} tasks on {nodes} nodes, and each task trains on one device. "
            f"Give srun --ntasks-per-node {per_node}, and this command --trainer.devices "
            f"{per_node} --trainer.num_nodes {nodes}."
        )
    return []


@dataclass(eq=False)
class SeedEachBatch(Callback):
    """Dropout depends on the seed, rank and batch alone, so a resumed run draws the same masks."""

    seed: int

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        place = [self.seed, trainer.global_rank, trainer.global_step, batch_idx]
        # `torch.manual_seed` is slow, since it seeds every kind of device.
        on_cpu = pl_module.device.type == "cpu"
        generator = torch.default_generator if on_cpu else torch.get_device_module(pl_module.device)
        generator.manual_seed(int(np.random.SeedSequence(place).generate_state(1)[0]))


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
            loss = float(_finite(self._loss.compute(), trainer))
            self._loss.reset()
            trainer.progress_bar_metrics["loss"] = loss
            rate = trainer.optimizers[0].param_groups[0]["lr"]
            for log in trainer.loggers:
                log.log_metrics({"train_loss": loss, "learning_rate": rate}, trainer.global_step)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, _: Any) -> None:
        if self._loss.update_count:
            _finite(self._loss.compute(), trainer)
        for weights in pl_module.parameters():
            _finite(weights, trainer)


def _finite(values: torch.Tensor, trainer: Trainer) -> torch.Tensor:
    """Return the values, or stop the run if one is NaN or infinite."""
    if not values.isfinite().all():
        raise Diverged(
            "Training diverged: the loss or the weights are non-finite by step "
            f"{trainer.global_step}. Earlier checkpoints are unchanged. Lower "
            "--model.learning_rate, or use --trainer.precision 32-true or bf16-mixed."
        )
    return values


class Pace(Callback):
    """Says how much training there will be. Each further device makes the steps fewer."""

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        steps = trainer.estimated_stepping_batches
        devices = trainer.world_size
        size = trainer.datamodule.settings.batch_size * devices * trainer.accumulate_grad_batches
        where = f"shared among {devices} devices" if devices > 1 else "on one device"
        logger.info(f"Training takes {steps:,} steps of {size:,} items each, {where}.")
        if steps < _FEW_STEPS:
            logger.warning(
                f"{steps:,} steps may be too few for an encoder to learn. For {_FEW_STEPS} or "
                "more, train for longer (--epochs), or lower --data.batch_size or "
                "--trainer.devices. With `distil`, add --texts."
            )


def _is_training(trainer: Trainer) -> bool:
    """Return whether a validation is one of those between training steps."""
    return trainer.state.fn == "fit" and not trainer.sanity_checking


class DieOnSignal(Callback):
    """Outside training there is nothing to save, and Lightning's handlers ignore or deadlock."""

    def _restore(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Outside training, let the signals other than Ctrl-C end the process at once."""
        if not _is_training(trainer) and threading.current_thread() is threading.main_thread():
            for number in set(SIGNALS) - {signal.SIGINT}:
                signal.signal(number, signal.SIG_DFL)

    on_validation_start = on_test_start = on_predict_start = _restore


class ResumableBar(TQDMProgressBar):
    """Lightning's bar, which also knows its place after a resume."""

    def on_train_start(self, *args: Any) -> None:
        super().on_train_start(*args)
        self.on_train_epoch_start(self.trainer)  # Lightning skips this in mid-epoch

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        """Return the figures that the bar shows, by name, such as `loss`."""
        return dict(trainer.progress_bar_metrics)


class ProgressLines(Callback):
    """Logs a line for each tenth of a run, and one for each validation during it."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._total = trainer.estimated_stepping_batches
        self._logged = trainer.global_step  # the step of the latest line

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        step = trainer.global_step
        if step - self._logged >= max(self._total / _LINES, _LEAST_STEPS):
            self._logged = step
            logger.info(f"Step {step:,} of {self._total:,}.")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        score = trainer.callback_metrics.get("val_pr_auc")
        if _is_training(trainer) and score is not None:
            logger.info(f"After {trainer.global_step:,} steps, validation PR AUC is {score:.3f}.")
