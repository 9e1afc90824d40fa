"""Show how far training is: as a bar on a terminal, and as a few plain lines anywhere else."""

import logging
import sys
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar

logger = logging.getLogger(__name__)

_LINES = 10  # the most that one run writes about its steps
_LEAST_STEPS = 50  # between two of those lines


def progress() -> Callback:
    """A bar redraws itself, which only a terminal can show. In a log it leaves a mess."""
    return ProgressBar() if sys.stderr.isatty() else ProgressLines()


class ProgressBar(TQDMProgressBar):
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
