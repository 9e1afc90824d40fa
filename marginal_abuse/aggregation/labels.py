# SHIM
from marginal_abuse.aggregation.api import side_by_side as side_by_side  # SHIM
