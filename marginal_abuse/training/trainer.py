"""The user's Trainer settings, with our callbacks, loggers and checkpoint writer added."""

import logging
import os
import sys
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from marginal_abuse.errors import UserError
from marginal_abuse.runs import RunFolder
from marginal_abuse.training import callbacks
from marginal_abuse.training.checkpoints import AtomicIO, Checkpoints
from marginal_abuse.training.progress import progress
from marginal_abuse.training.ranks import count_ranks, leave_groups_at_exit

logger = logging.getLogger(__name__)

DEFAULTS = {
    "gradient_clip_val": 1.0,
    "num_sanity_val_steps": 0,
    "log_every_n_steps": 20,
    "enable_model_summary": False,
}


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
    settings: dict[str, Any], run: RunFolder, extra: list[Callback], checkpoint_minutes: float
) -> Trainer:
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
    extra = [callbacks.WatchLoss(), callbacks.AllowTF32(), *extra]
    if settings["fast_dev_run"]:  # a trial must not take the folder from the real run
        return _trainer({**settings, "enable_checkpointing": False}, run.path, extra)
    extra.append(Checkpoints(run, checkpoint_minutes))
    return _trainer({**settings, "logger": loggers or False}, run.path, extra)


def evaluation_trainer(settings: dict[str, Any], folder: Path) -> Trainer:
    ours = {"logger": _listed(settings.get("logger")) or False, "enable_checkpointing": False}
    return _trainer({**settings, **ours}, folder, [])


def _trainer(settings: dict[str, Any], folder: Path, extra: list[Callback]) -> Trainer:
    if settings.get("overfit_batches"):
        raise UserError("trainer.overfit_batches is not supported. Use --data.train_fraction.")
    if str(settings.get("precision")) in ("16-true", "bf16-true"):
        raise UserError("That precision would round the labels too. Use bf16-mixed or 16-mixed.")
    if any(word in str(settings.get("strategy")) for word in ("spawn", "fork", "notebook")):
        raise UserError(f"The strategy {settings['strategy']} is not supported. Use ddp.")
    chosen = [*_listed(settings.get("callbacks")), callbacks.DieOnSigterm(), *extra]
    if settings["enable_progress_bar"] is not False and not _has_bar(chosen):
        chosen.append(progress())
        settings = settings | {"enable_progress_bar": _has_bar(chosen)}  # or Lightning adds its own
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


def _has_bar(chosen: list[Callback]) -> bool:
    return any(isinstance(callback, ProgressBar) for callback in chosen)


def _slurm_environment(settings: dict[str, Any]) -> list[ClusterEnvironment]:
    """Slurm's tasks are the ranks only if `srun` started several, not in every job."""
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
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
