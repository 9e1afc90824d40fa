# SHIM
from marginal_abuse.stats.bounds import Units  # noqa  # SHIM
from marginal_abuse.stats.bounds import at_prevalence  # noqa  # SHIM
from marginal_abuse.stats.bounds import bounded_metrics  # noqa  # SHIM
from marginal_abuse.stats.bounds import effective_counts  # noqa  # SHIM
from marginal_abuse.stats.bounds import effective_units  # noqa  # SHIM
from marginal_abuse.stats.bounds import p_value  # noqa  # SHIM
from marginal_abuse.stats.bounds import rate_bounds  # noqa  # SHIM
from marginal_abuse.stats.metrics import Mask  # noqa  # SHIM
