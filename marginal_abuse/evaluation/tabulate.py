# SHIM
from marginal_abuse.evaluation.predictions import prediction_table  # noqa  # SHIM
