"""Spend on labels well: `suggest`, `budget` and `WithText`, which share the model in `head`.

That is the *quick model*: a linear head on the features of an encoder that is not trained.
"""

from marginal_abuse.labelling.budgeting import budget
from marginal_abuse.labelling.report import Budget, Suggestions
from marginal_abuse.labelling.suggestions import suggest
from marginal_abuse.labelling.with_text import WithText

__all__ = ["Budget", "Suggestions", "WithText", "budget", "suggest"]
