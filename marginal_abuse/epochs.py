# SHIM
from marginal_abuse.training.config import USUAL_EPOCHS, enough_epochs  # noqa: F401  # SHIM
