# SHIM
from marginal_abuse.models.base import mean_head  # SHIM  # noqa: F401
from marginal_abuse.models.base import transfer_head as carry_over  # SHIM  # noqa: F401
