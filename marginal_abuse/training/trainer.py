"""The user's Trainer settings, with our callbacks, loggers and checkpoint writer added."""

import tempfile
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from marginal_abuse.errors import UserError
from marginal_abuse.training import callbacks
from marginal_abuse.training.checkpoints import AtomicIO, Checkpoints
from marginal_abuse.training.run_folder import RunFolder

EPOCHS = 2  # unless max_epochs or max_steps is given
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
    settings: dict[str, Any], folder: Path, claim: RunFolder, checkpoint_minutes: float
) -> Trainer:
    if 0 in (settings["max_epochs"], settings["max_steps"], settings["limit_train_batches"]):
        raise UserError("With max_epochs, max_steps or limit_train_batches 0, nothing is trained.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"Cannot use the run folder {folder}: {error.strerror}.") from error
    loggers = _listed(settings["logger"])
    if settings["logger"] is not False:
        tensorboard = TensorBoardLogger(folder / "logs", "tensorboard", default_hp_metric=False)
        loggers = [CSVLogger(folder / "logs", "csv"), tensorboard, *loggers]
    extra = [callbacks.SeedEachBatch(), callbacks.WatchLoss(), callbacks.AllowTF32(), claim]
    if settings["enable_checkpointing"] is False:
        raise UserError("`fit` always writes checkpoints. Leave trainer.enable_checkpointing on.")
    if settings["fast_dev_run"]:  # a trial must not take the folder from the real run
        return _trainer({**settings, "enable_checkpointing": False}, folder, extra)
    extra.append(Checkpoints(checkpoint_minutes))
    return _trainer({**settings, "logger": loggers or False}, folder, extra)


def evaluation_trainer(settings: dict[str, Any], folder: Path) -> Trainer:
    ours = {"logger": _listed(settings["logger"]) or False, "enable_checkpointing": False}
    return _trainer({**settings, **ours}, folder, [])


def _trainer(settings: dict[str, Any], folder: Path, extra: list[Callback]) -> Trainer:
    if settings["overfit_batches"]:
        raise UserError("trainer.overfit_batches is not supported. Use --data.train_fraction.")
    if str(settings["precision"]) in ("16-true", "bf16-true"):
        raise UserError("That precision would round the labels too. Use bf16-mixed or 16-mixed.")
    if any(word in str(settings["strategy"]) for word in ("spawn", "fork", "notebook")):
        raise UserError(f"The strategy {settings['strategy']} is not supported. Use ddp.")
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
