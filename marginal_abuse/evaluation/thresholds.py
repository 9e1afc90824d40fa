# SHIM
from marginal_abuse.stats.thresholds import LEAST_RECALL  # noqa  # SHIM
from marginal_abuse.stats.thresholds import choose_threshold  # noqa  # SHIM
from marginal_abuse.stats.thresholds import rules_out  # noqa  # SHIM
