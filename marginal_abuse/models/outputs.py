# SHIM
from marginal_abuse.models.batch import (
    Collector,  # SHIM  # noqa: F401
    Outputs,  # SHIM  # noqa: F401
    check_scores,  # SHIM  # noqa: F401
    ranking_metrics,  # SHIM  # noqa: F401
)
