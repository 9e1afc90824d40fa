# SHIM
from marginal_abuse.aggregation.api import METHODS as METHODS  # SHIM
from marginal_abuse.aggregation.api import PLUG_INS as PLUG_INS  # SHIM
