"""From a model's `Predictions` to what is known of it: figures, thresholds and a verdict.

`assessment.py` computes an `EvaluationResult`, `report.py` words it, and `render.py` shows it.
"""

from marginal_abuse.evaluation.assessment import Assessment, evaluate
from marginal_abuse.evaluation.metrics import compute_metrics
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.evaluation.summary import DecisionResult, EvaluationResult
from marginal_abuse.stats.thresholds import Target

__all__ = [
    "Assessment",
    "DecisionResult",
    "EvaluationResult",
    "Predictions",
    "Target",
    "compute_metrics",
    "evaluate",
]
