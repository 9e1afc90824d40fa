"""Make Lightning's Trainer from the user's settings, with our callbacks, loggers and messages."""

import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import ProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torchmetrics import MeanMetric

from marginal_abuse.errors import Diverged, UserError
from marginal_abuse.runs import RunFolder
from marginal_abuse.training.checkpoints import (
    SIGNALS,
    AtomicIO,
    Checkpoints,
    RunLock,
    count_ranks,
    leave_groups_at_exit,
)

logger = logging.getLogger(__name__)

DEFAULTS = {
    "gradient_clip_val": 1.0,
    "num_sanity_val_steps": 0,
    "log_every_n_steps": 20,
    "enable_model_summary": False,
}
_EXPECTED_WARNINGS = (
    "LightningCLI's args parameter",
    ".*does not have many workers",
    "You're resuming from a checkpoint that ended before",  # the sampler resumes
    "The number of training batches",
    ".*It is recommended to use `self.log",  # every rank already holds the global value
    "Using `DistributedSampler` with the dataloaders",
    "The `srun` command is available",
    "predict returned None",
    ".*LeafSpec",
    "(?s).*(in|From) v5",  # of jsonargparse, which is held below that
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
        for message in _EXPECTED_WARNINGS:
            warnings.filterwarnings("ignore", message)
        try:
            yield
        except MisconfigurationException as error:
            raise UserError(f"Bad trainer settings: {error}") from error
        except ValueError as error:
            if isinstance(error.__cause__, UserError):  # jsonargparse wraps a constructor's error
                raise error.__cause__ from None
            if "`val_check_interval`" in str(error) or "in SLURM" in str(error):
                raise UserError(f"Bad trainer settings: {error}") from error
            raise
        except RuntimeError as error:
            if str(error).startswith("Early stopping conditioned on"):
                raise UserError(str(error)) from error
            raise


class TypedTrainer(Trainer):
    """Lightning's Trainer."""

    # In Lightning's own annotations `int` and `float` swap places with the order of imports, and
    # then a limit of 1 batch is parsed as 1.0: all of them.
    def __init__(
        self,
        *,
        limit_train_batches: int | float | None = None,
        limit_val_batches: int | float | None = None,
        limit_test_batches: int | float | None = None,
        limit_predict_batches: int | float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            limit_train_batches=limit_train_batches,
            limit_val_batches=limit_val_batches,
            limit_test_batches=limit_test_batches,
            limit_predict_batches=limit_predict_batches,
            **kwargs,
        )


def fitting_trainer(
    settings: dict[str, Any], run: RunFolder, lock: RunLock, seed: int, checkpoint_minutes: float
) -> Trainer:
    """Return a Trainer that logs and saves in a run's folder."""
    if 0 in (settings["max_epochs"], settings["max_steps"], settings["limit_train_batches"]):
        raise UserError("With max_epochs, max_steps or limit_train_batches 0, nothing is trained.")
    if settings["enable_checkpointing"] is False:
        raise UserError("`fit` always writes checkpoints. Leave trainer.enable_checkpointing on.")
    # Nothing is made yet: every rank comes here, and each may have drawn a folder name of its own.
    nearest = next(path for path in (run.path, *run.path.resolve().parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UserError(f"Cannot use the run folder {run}: {nearest} is no writable folder.")
    loggers = _listed(settings["logger"])
    if settings["logger"] is not False:
        tensorboard = TensorBoardLogger(run.logs, "tensorboard", default_hp_metric=False)
        loggers = [CSVLogger(run.logs, "csv"), tensorboard, *loggers]
    extra = [WatchLoss(), AllowTF32(), SeedEachBatch(seed), Pace(), lock]
    if settings["fast_dev_run"]:  # a trial must not take the folder from the real run
        return _trainer({**settings, "enable_checkpointing": False}, run.path, extra)
    extra.append(Checkpoints(run, checkpoint_minutes))
    return _trainer({**settings, "logger": loggers or False}, run.path, extra)


def evaluation_trainer(settings: dict[str, Any], folder: Path) -> Trainer:
    """Return a Trainer that writes nothing, but to the loggers that the settings name."""
    ours = {"logger": _listed(settings.get("logger")) or False, "enable_checkpointing": False}
    return _trainer({**settings, **ours}, folder, [])


def _trainer(settings: dict[str, Any], folder: Path, extra: list[Callback]) -> Trainer:
    if settings.get("overfit_batches"):
        raise UserError("trainer.overfit_batches is not supported. Use --data.train_fraction.")
    if str(settings.get("precision")) in ("16-true", "bf16-true"):
        raise UserError("That precision would round the labels too. Use bf16-mixed or 16-mixed.")
    if any(word in str(settings.get("strategy")) for word in ("spawn", "fork", "notebook")):
        raise UserError(f"The strategy {settings['strategy']} is not supported. Use ddp.")
    chosen = [*_listed(settings.get("callbacks")), DieOnSignal(), *extra]
    has_bar = any(isinstance(callback, ProgressBar) for callback in chosen)
    if settings["enable_progress_bar"] is not False and not has_bar:
        # A bar redraws itself, which only a terminal can show. In a log it leaves a mess.
        on_terminal = sys.stderr.isatty()
        chosen.append(ResumableBar() if on_terminal else ProgressLines())
        settings = settings | {"enable_progress_bar": on_terminal}  # or Lightning adds its own
    plugins = [*_listed(settings.get("plugins")), AtomicIO()]
    ours: dict[str, Any] = {"default_root_dir": folder, "callbacks": chosen, "plugins": plugins}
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
        leave_groups_at_exit()
    return trainer


def _slurm_environment(settings: dict[str, Any]) -> list[ClusterEnvironment]:
    """Return the plugins that make Slurm's tasks the ranks only if `srun` started several."""
    if not SLURMEnvironment.detect() or TorchElasticEnvironment.detect():
        return []
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return [LightningEnvironment()]
    tasks, nodes = (int(os.environ[f"SLURM_{name}"]) for name in ("STEP_NUM_TASKS", "NNODES"))
    each, devices = tasks // nodes, str(settings["devices"])
    fits = settings["num_nodes"] == nodes and not (devices.isdecimal() and int(devices) != each)
    if not (fits and "SLURM_NTASKS_PER_NODE" in os.environ):
        raise UserError(
            f"srun started {tasks} tasks on {nodes} nodes, and each task trains on one device. "
            f"Give srun --ntasks-per-node {each}, and this command --trainer.devices {each} "
            f"--trainer.num_nodes {nodes}."
        )
    return []


def _listed(value: Any) -> list[Any]:
    """Return a Trainer's argument that may be one object, a list, None or a switch, as a list."""
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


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


def _diverged(trainer: Trainer) -> Diverged:
    return Diverged(
        f"Training diverged: the loss or the weights are non-finite by step {trainer.global_step}. "
        "Earlier checkpoints are unchanged. Lower --model.learning_rate, or use "
        "--trainer.precision 32-true or bf16-mixed."
    )


class Pace(Callback):
    """Says how much training there will be. Each further device makes the steps fewer."""

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        steps, devices = int(trainer.estimated_stepping_batches), trainer.world_size
        settings = trainer.datamodule.settings
        size = settings.batch_size * devices * trainer.accumulate_grad_batches
        where = f"shared among {devices} devices" if devices > 1 else "on one device"
        logger.info(f"Training takes {steps:,} steps of {size:,} items each, {where}.")
        if steps < _FEW_STEPS:
            advice = "add --texts" if settings.teacher else "lower --data.batch_size"
            if devices > 1:
                advice += " or --trainer.devices"
            logger.warning(
                f"{steps:,} steps may be too few for an encoder to learn. For {_FEW_STEPS} or "
                f"more, train for longer (--epochs) or {advice}."
            )


class AllowTF32(Callback):
    """Lets CUDA's float32 products use tensor cores while training."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._before = torch.get_float32_matmul_precision()
        if pl_module.device.type == "cuda":
            torch.set_float32_matmul_precision("high")

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if torch.get_float32_matmul_precision() != self._before:
            torch.set_float32_matmul_precision(self._before)


class DieOnSignal(Callback):
    """Outside training there is nothing to save, and Lightning's handlers ignore or deadlock."""

    def _restore(self, trainer: Trainer, pl_module: LightningModule) -> None:
        training = trainer.state.fn == "fit" and not trainer.sanity_checking
        if not training and threading.current_thread() is threading.main_thread():
            for number in set(SIGNALS) - {signal.SIGINT}:
                signal.signal(number, signal.SIG_DFL)

    on_validation_start = on_test_start = on_predict_start = _restore


class ResumableBar(TQDMProgressBar):
    """Lightning's bar, which also knows its place after a resume."""

    def on_train_start(self, *args: Any) -> None:
        super().on_train_start(*args)
        self.on_train_epoch_start(self.trainer)  # Lightning skips this in mid-epoch

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        return dict(trainer.progress_bar_metrics)


class ProgressLines(Callback):
    """Logs a line for each tenth of a run, and one for each validation during it."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._total, self._logged = int(trainer.estimated_stepping_batches), trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        step = trainer.global_step
        due = step - self._logged >= max(self._total / _LINES, _LEAST_STEPS)
        if due and trainer.is_global_zero:
            self._logged = step
            logger.info(f"Step {step:,} of {self._total:,}.")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        score = trainer.callback_metrics.get("val_pr_auc")
        training = trainer.state.fn == "fit" and not trainer.sanity_checking
        if training and score is not None and trainer.is_global_zero:
            logger.info(f"After {trainer.global_step:,} steps, validation PR AUC is {score:.3f}.")
