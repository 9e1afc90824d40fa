# SHIM
from marginal_abuse.models.base import Line  # SHIM  # noqa: F401
