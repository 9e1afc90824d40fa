# SHIM
from marginal_abuse.training.batches import Batches  # noqa: F401  # SHIM
