"""Claim a run's folder, and refuse to overwrite another run or to resume a different one."""

from collections.abc import Callable
from typing import Any

from filelock import FileLock, Timeout
from lightning import Callback, LightningModule, Trainer

from marginal_abuse.errors import UserError, listed
from marginal_abuse.files import remove_partials, write_text
from marginal_abuse.models import Classifier
from marginal_abuse.models.checkpoint import KEY, plain_values
from marginal_abuse.plugins import class_path
from marginal_abuse.runs import BEST, RunFolder
from marginal_abuse.training.datamodule import RaterDataModule
from marginal_abuse.training.ranks import count_ranks, on_first_rank

# These change neither the batches nor the weights, or the data's fingerprint covers them.
_FREE = ("model.rater_scores", "model.compile", "data.source")
_SCHEDULE = (
    *("max_epochs", "max_steps", "accumulate_grad_batches", "gradient_clip_val"),
    *("limit_train_batches", "val_check_interval", "check_val_every_n_epoch"),
)


class Claim(Callback):
    """Holds the folder's lock while training, and writes config.yaml.

    Args:
        config: Gives the resolved settings, as YAML, once training starts.
        may_continue: Whether the folder's checkpoints belong to this very run.
        resumed: Whether the run goes on from a checkpoint.
    """

    def __init__(
        self, run: RunFolder, config: Callable[[], str], may_continue: bool, resumed: bool
    ) -> None:
        self._run, self._config = run, config
        self._may_continue, self._resumed = may_continue, resumed
        self._lock: FileLock | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        on_first_rank(trainer, self._claim)

    def close(self) -> None:
        if self._lock:
            self._lock.release()

    def on_save_checkpoint(self, trainer: Trainer, model: Any, checkpoint: dict[str, Any]) -> None:
        # The module's own hook runs later, and adds to this.
        plan = _plan(trainer, model, model.spec.data_settings, model.spec.seed)
        schedule = {name: getattr(trainer, name) for name in _SCHEDULE}
        checkpoint[KEY] = {"plan": plan, "schedule": schedule}

    def _claim(self) -> None:
        folder, config, settings = self._run.path, self._run.config, self._config()
        try:
            self._lock = FileLock(folder / ".lock", timeout=0)
            self._lock.acquire()
        except Timeout as error:
            raise UserError(f"Another process is training in {folder}.") from error
        found = sorted(path.name for path in folder.glob("*.ckpt"))
        # A kill between the first best.ckpt and the first last.ckpt leaves only the former.
        same_start = found == [BEST] and config.is_file() and config.read_text() == settings
        if found and self._may_continue and not (self._resumed or same_start):
            raise UserError(
                f"Cannot resume: {folder} already holds {listed(found)} of a run with other "
                "settings. Choose another --trainer.default_root_dir."
            )
        if found and not self._may_continue:
            raise UserError(
                f"{folder} already holds {listed(found)}. Pass --resume to go on with that run, "
                "or choose another --trainer.default_root_dir."
            )
        for path in (self._run.best, self._run.last):
            remove_partials(path)
        write_text(config, settings)


def check_same_run(
    stored: dict[str, Any], trainer: Trainer, model: Classifier, data: RaterDataModule, seed: int
) -> None:
    """Refuse to resume if the batches or the optimiser's state would no longer be the same."""
    now = [crowd.raters for crowd in data.training_split(seed).crowds.values()]
    if [crowd["raters"] for crowd in stored["crowds"].values()] != now:
        raise UserError("Cannot resume: the training raters are not those of the checkpoint.")
    if stored["data"]["fingerprint"] != data.questions.fingerprint:
        raise UserError("Cannot resume: the data (texts, votes or splits) has changed.")
    for name, value in _plan(trainer, model, data.settings(), seed).items():
        if stored["plan"].get(name, value) != value:
            raise UserError(
                f"Cannot resume: {name} was {stored['plan'][name]!r} and is now {value!r}. "
                "Start a new run in another folder."
            )


def _plan(trainer: Trainer, model: Classifier, data: dict[str, Any], seed: int) -> dict[str, Any]:
    settings = {
        "model": class_path(type(model)),
        **{f"model.{name}": value for name, value in plain_values(model.hparams).items()},
        **{f"data.{name}": value for name, value in data.items()},
        "seed_everything": seed,
        "processes": count_ranks(trainer),
        "trainer.accumulate_grad_batches": trainer.accumulate_grad_batches,
        "trainer.limit_train_batches": trainer.limit_train_batches,
    }
    return {name: value for name, value in settings.items() if name not in _FREE}
