# SHIM
from marginal_abuse.models.checkpoint import (
    Crowd,  # SHIM  # noqa: F401
    TrainingSpec,  # SHIM  # noqa: F401
)
