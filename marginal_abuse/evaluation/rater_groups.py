# SHIM
from marginal_abuse.stats.rater_groups import RaterGroups as Comparison  # noqa  # SHIM
from marginal_abuse.stats.rater_groups import Rows  # noqa  # SHIM
