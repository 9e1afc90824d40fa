"""Train a model, and score items with its checkpoints. Importing this loads no torch.

A call goes from `api` through `parsing`, which makes a `RunConfig`, to `fitting` or `scoring`.
Those drive a Lightning Trainer over a model and a `RaterDataModule`.
"""

from typing import TYPE_CHECKING, Any

from marginal_abuse.runs import RunFolder
from marginal_abuse.training.api import SplitResults, fit, predict, test, validate

if TYPE_CHECKING:
    from marginal_abuse.training.datamodule import RaterDataModule

__all__ = ["RaterDataModule", "RunFolder", "SplitResults", "fit", "predict", "test", "validate"]


def __getattr__(name: str) -> Any:
    if name != "RaterDataModule":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from marginal_abuse.training.datamodule import RaterDataModule

    return RaterDataModule
