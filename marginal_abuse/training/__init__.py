"""The data module, and what runs a model on it."""

from marginal_abuse.training.datamodule import RaterDataModule

__all__ = ["RaterDataModule"]
