# SHIM
from marginal_abuse.evaluation.breakdowns import HATECHECK_COLUMNS  # noqa  # SHIM
