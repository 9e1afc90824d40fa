# SHIM
from marginal_abuse.stats.thresholds import Target  # noqa  # SHIM
from marginal_abuse.stats.thresholds import share  # noqa  # SHIM
