"""The whole job, made of the other rooms' steps: build a model from labels, and watch it work."""

from marginal_abuse.building.api import build
from marginal_abuse.building.monitoring import monitor

__all__ = ["build", "monitor"]
