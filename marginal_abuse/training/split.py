# SHIM
from marginal_abuse.training.splits import Split  # noqa: F401  # SHIM
