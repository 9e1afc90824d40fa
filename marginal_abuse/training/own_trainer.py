"""The adapter for `Trainer().fit(model, data)`, where nobody has made a `TrainingSpec`.

Only here does the data module find a model through the Trainer. `fit` needs none of this.
"""

import os
from typing import TYPE_CHECKING, Any

from marginal_abuse.models.spec import TrainingSpec
from marginal_abuse.training.callbacks import FitPooling
from marginal_abuse.training.preparing import prepare

if TYPE_CHECKING:
    from marginal_abuse.training.datamodule import RaterDataModule


def seed() -> int:
    """The seed of the latest `seed_everything`, which Lightning keeps only in the environment."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def join(trainer: Any, data: "RaterDataModule", stage: str) -> None:
    if trainer is None:  # `setup` was called by hand
        return
    if trainer.lightning_module.is_built:
        data.recall(spec(trainer).data_record)
    if stage == "fit":
        prepare(trainer.lightning_module, data, data.seed)
    others = [callback for callback in trainer.callbacks if not isinstance(callback, FitPooling)]
    trainer.callbacks = [FitPooling(data.training_sample), *others]


def spec(trainer: Any) -> TrainingSpec:
    return trainer.lightning_module.spec
