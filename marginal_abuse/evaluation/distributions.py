# SHIM
from marginal_abuse.stats.metrics import class_losses  # noqa  # SHIM
from marginal_abuse.stats.metrics import distribution_metrics  # noqa  # SHIM
