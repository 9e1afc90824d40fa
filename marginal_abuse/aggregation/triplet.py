# SHIM
from marginal_abuse.aggregation.flyingsquid import FlyingSquid as FlyingSquid  # SHIM
