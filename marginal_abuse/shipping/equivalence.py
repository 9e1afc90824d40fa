# SHIM
from marginal_abuse.shipping.bundling import Reference  # SHIM  # noqa: F401
