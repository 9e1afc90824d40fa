# SHIM
from marginal_abuse.stats.rater_groups import RaterEffects  # noqa  # SHIM
