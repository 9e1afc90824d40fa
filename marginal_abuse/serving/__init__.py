"""Scoring with a run or a bundle. Importing this package loads neither torch nor a runtime."""

from marginal_abuse.serving.scorer import Scorer
from marginal_abuse.serving.scoring import score
from marginal_abuse.serving.server import Server, serve
from marginal_abuse.serving.web.settings import Limits

__all__ = ["Limits", "Scorer", "Server", "score", "serve"]
