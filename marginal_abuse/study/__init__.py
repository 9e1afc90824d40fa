"""Train several methods on the same labels, and say which is best.

config.py reads a `Study`, plan.py makes its `Run`s, and launch.py trains them into a `Store`.
A `Comparison` judges them, and report.py words the result. running.py takes these steps in turn.
"""

from marginal_abuse.study.report import StudyResult
from marginal_abuse.study.running import compare

__all__ = ["StudyResult", "compare"]
