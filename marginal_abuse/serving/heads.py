# SHIM
from marginal_abuse.serving.bundle import Floats, Head  # SHIM  # noqa: F401
