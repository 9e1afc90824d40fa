"""Claim a run's folder, and refuse to overwrite another run or to resume a different one."""

import time
import uuid
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from lightning import Callback, LightningModule, Trainer

from marginal_abuse.errors import UserError, listed
from marginal_abuse.files import remove_partials, write_text
from marginal_abuse.models.checkpoint import KEY, plain
from marginal_abuse.plugins import class_path
from marginal_abuse.training.checkpoints import BEST, LAST
from marginal_abuse.training.ranks import on_first_rank

# These change neither the batches nor the weights, or the data's fingerprint covers them.
_FREE = ("model.rater_scores", "model.compile", "data.source")
_SCHEDULE = (
    *("max_epochs", "max_steps", "accumulate_grad_batches", "gradient_clip_val"),
    *("limit_train_batches", "val_check_interval", "check_val_every_n_epoch"),
)


def new_run_folder() -> Path:
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}")


class RunFolder(Callback):
    """Holds the folder's lock while training, and writes config.yaml.

    Args:
        config: The resolved settings, as YAML.
        resumed: The checkpoint that the run goes on from, if any.
        may_continue: Whether the folder's checkpoints belong to this very run.
    """

    def __init__(self, config: str, resumed: dict[str, Any] | None, may_continue: bool) -> None:
        self._config, self._may_continue = config, may_continue
        self._stored = resumed and {key: resumed[KEY][key] for key in ("plan", "data", "crowd")}
        self._lock: FileLock | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._stored:
            _check_same_run(self._stored, trainer)
        on_first_rank(trainer, lambda: self._claim(Path(trainer.default_root_dir)))

    def release(self) -> None:
        if self._lock:
            self._lock.release()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # The module's own hook runs later, and adds to this.
        schedule = {name: getattr(trainer, name) for name in _SCHEDULE}
        checkpoint[KEY] = {"plan": _plan(trainer), "schedule": schedule}

    def _claim(self, folder: Path) -> None:
        try:
            self._lock = FileLock(folder / ".lock", timeout=0)
            self._lock.acquire()
        except Timeout as error:
            raise UserError(f"Another process is training in {folder}.") from error
        except OSError as error:
            raise UserError(f"Cannot use the run folder {folder}: {error.strerror}.") from error
        found = sorted(path.name for path in folder.glob("*.ckpt"))
        # A kill between the first best.ckpt and the first last.ckpt leaves only the former.
        config = folder / "config.yaml"
        same_start = found == [BEST] and config.is_file() and config.read_text() == self._config
        if found and not (self._may_continue and (self._stored or same_start)):
            raise UserError(
                f"{folder} already holds {listed(found)}. Pass --resume to go on with that run, "
                "or choose another --trainer.default_root_dir."
            )
        for name in (BEST, LAST):
            remove_partials(folder / name)
        write_text(config, self._config)


def _plan(trainer: Trainer) -> dict[str, Any]:
    """The settings on which the order of the batches and the optimiser's state depend."""
    model, data = trainer.lightning_module, trainer.datamodule  # type: ignore[attr-defined]
    settings = {
        "model": class_path(type(model)),
        **{f"model.{name}": value for name, value in plain(model.hparams).items()},
        **{f"data.{name}": value for name, value in data.settings().items()},
        "seed_everything": data.seed,
        "processes": trainer.world_size,
        "trainer.accumulate_grad_batches": trainer.accumulate_grad_batches,
        "trainer.limit_train_batches": trainer.limit_train_batches,
    }
    return {name: value for name, value in settings.items() if name not in _FREE}


def _check_same_run(stored: dict[str, Any], trainer: Trainer) -> None:
    data = trainer.datamodule  # type: ignore[attr-defined]
    if stored["crowd"]["raters"] != data.training_set.crowd.raters:
        raise UserError("Cannot resume: the training raters are not those of the checkpoint.")
    if stored["data"]["fingerprint"] != data.annotations.fingerprint:
        raise UserError("Cannot resume: the data (texts, votes or splits) has changed.")
    for name, value in _plan(trainer).items():
        if stored["plan"].get(name, value) != value:
            raise UserError(
                f"Cannot resume: {name} was {stored['plan'][name]!r} and is now {value!r}. "
                "Start a new run in another folder."
            )
