"""The whole job, from labels to a model that is ready to serve, made of the other rooms' steps."""

from marginal_abuse.building.api import build

__all__ = ["build"]
