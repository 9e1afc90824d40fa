# SHIM
from marginal_abuse.evaluation.breakdowns import group_metrics  # noqa  # SHIM
