"""Train content classifiers on individual raters' labels, and compare the ways of doing so."""

from marginal_abuse.errors import UserError

__all__ = ["UserError"]
__version__ = "0.2.0"
