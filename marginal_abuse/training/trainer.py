"""The user's Trainer settings, with our callbacks, loggers and checkpoint writer added."""

from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from marginal_abuse.errors import UserError
from marginal_abuse.training import callbacks
from marginal_abuse.training.checkpoints import AtomicIO, Checkpoints
from marginal_abuse.training.run_folder import RunFolder

DEFAULTS = {
    "max_epochs": 2,
    "gradient_clip_val": 1.0,
    "num_sanity_val_steps": 0,
    "log_every_n_steps": 20,
    "enable_model_summary": False,
}


def fitting_trainer(
    settings: dict[str, Any], folder: Path, claim: RunFolder, checkpoint_minutes: float
) -> Trainer:
    loggers = _listed(settings["logger"])
    if settings["logger"] is not False:
        tensorboard = TensorBoardLogger(folder / "logs", "tensorboard", default_hp_metric=False)
        loggers = [CSVLogger(folder / "logs", "csv"), tensorboard, *loggers]
    extra = [callbacks.SeedEachBatch(), callbacks.WatchLoss(), callbacks.AllowTF32(), claim]
    if settings["enable_checkpointing"] is False:
        raise UserError("`fit` always writes checkpoints. Leave trainer.enable_checkpointing on.")
    extra.append(Checkpoints(checkpoint_minutes))
    return _trainer({**settings, "logger": loggers or False}, folder, extra)


def evaluation_trainer(settings: dict[str, Any], folder: Path) -> Trainer:
    ours = {"logger": _listed(settings["logger"]) or False, "enable_checkpointing": False}
    return _trainer({**settings, **ours}, folder, [])


def _trainer(settings: dict[str, Any], folder: Path, extra: list[Callback]) -> Trainer:
    chosen = [*_listed(settings["callbacks"]), callbacks.DieOnSigterm(), *extra]
    has_bar = any(isinstance(callback, ProgressBar) for callback in chosen)
    if settings["enable_progress_bar"] is not False and not has_bar:
        chosen.append(callbacks.ProgressBar())
    plugins = [*_listed(settings["plugins"]), AtomicIO()]
    ours: dict[str, Any] = {"default_root_dir": folder, "callbacks": chosen, "plugins": plugins}
    try:
        return Trainer(**settings | ours)
    except (ValueError, TypeError) as error:
        raise UserError(f"Bad trainer settings: {error}") from error


def _listed(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
