# SHIM
from marginal_abuse.stats.bootstrap import resample_weights  # noqa  # SHIM
from marginal_abuse.stats.metrics import Ranking  # noqa  # SHIM
