"""The kinds of question, and how a model's logits become answers."""

from marginal_abuse.tasks.kinds import (
    Binary,
    Classes,
    Decision,
    Grades,
    Task,
    decisions_of,
    dotted,
    sigmoid,
)

__all__ = ["Binary", "Classes", "Decision", "Grades", "Task", "decisions_of", "dotted", "sigmoid"]
