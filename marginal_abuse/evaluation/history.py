# SHIM
from marginal_abuse.data.history import History  # noqa  # SHIM
