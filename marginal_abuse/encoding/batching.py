# SHIM
from marginal_abuse.encoding.features import (
    Batching,  # SHIM  # noqa: F401
    choose_device,  # SHIM  # noqa: F401
)
