"""From a run to a bundle that can be deployed. Importing this package does not load torch."""

from marginal_abuse.shipping.distil import distil
from marginal_abuse.shipping.evaluate import Evaluation, evaluate
from marginal_abuse.shipping.export import Exported, export

__all__ = ["Evaluation", "Exported", "distil", "evaluate", "export"]
