"""Bundles, and scoring with them. Importing this package loads neither torch nor a runtime."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from marginal_abuse.serving.scorer import Scorer

__all__ = ["Scorer"]


def __getattr__(name: str) -> Any:
    if name == "Scorer":  # on demand, because the models import `pooling` from here
        from marginal_abuse.serving.scorer import Scorer

        return Scorer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
