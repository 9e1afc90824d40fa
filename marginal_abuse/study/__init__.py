"""Train several methods on the same labels, and say which is best.

config.py reads a `Study`, plan.py makes its `Run`s, and launch.py trains them into a `Store`.
A `Comparison` judges them, and report.py words the result. running.py takes these steps in turn.

A *cell* is one data set with one value on each *axis*, a setting that the study varies. Within a
cell, each method is compared with the *baseline* method.
"""

from marginal_abuse.study.report import StudyResult
from marginal_abuse.study.running import compare

__all__ = ["StudyResult", "compare"]
