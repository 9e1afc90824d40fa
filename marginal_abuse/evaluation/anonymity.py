# SHIM
from marginal_abuse.stats.rater_groups import LEAST_RATERS  # noqa  # SHIM
from marginal_abuse.stats.rater_groups import POOLED  # noqa  # SHIM
from marginal_abuse.stats.rater_groups import anonymous_groups  # noqa  # SHIM
from marginal_abuse.stats.rater_groups import in_order  # noqa  # SHIM
