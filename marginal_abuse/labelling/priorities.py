"""How much one more vote on a text would teach a model. New and labelled texts share one scale.

A vote moves an item's target, and the model learns from the move. So the priority is the expected
square of that move, on each yes/no side of each question, times the chance of yes: mistakes near
the top of a ranking cost the most PR AUC. With p the model's probability:

    a new text:          p · p (1 − p)
    one with n votes:    m · (m (1 − m) + (m − s)²) / (n + 1)²

Here s is the share of yes among the votes, and m the chance that the next vote is yes.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marginal_abuse.data import Questions
from marginal_abuse.errors import UserError
from marginal_abuse.labelling.head import Floats
from marginal_abuse.tasks import Task

_MODEL_VOTES = 3  # in m, the model's opinion counts as this many votes


class Priorities:
    """A new text has a priority of at most 1, which it reaches at p = 2/3.

    A rare class is worth more: each side is weighed by one over the spread of its votes.
    """

    def __init__(self, training: Questions, tasks: Mapping[str, Task]) -> None:
        self._training, self._tasks, self._weights = training, tasks, {}
        for name, task in tasks.items():
            counts = _sides(task, training.votes[name].class_counts()).sum(axis=0)
            rates = counts / max(training.votes[name].n_votes, 1)
            spreads = np.sqrt(rates * (1 - rates))
            self._weights[name] = (spreads > 0) / spreads.clip(0.05) / len(task.views)
        if not (total := sum(weights.sum() for weights in self._weights.values())):
            raise UserError(
                "All of the training items have the same label, so a model cannot tell which "
                "texts are in doubt. Label some texts of the other kind first."
            )
        self._scale = 27 / 4 / total

    def of_new(self, probabilities: Mapping[str, Floats]) -> Floats:
        """From each question's [texts, classes]."""
        sides = {name: _sides(task, probabilities[name]) for name, task in self._tasks.items()}
        moves = [(p**2 * (1 - p)).clip(0) @ self._weights[name] for name, p in sides.items()]
        return self._scale * np.sum(moves, axis=0)

    def of_labelled(self, probabilities: Mapping[str, Floats]) -> Floats:
        """For each training item, from each question's [items that have its votes, classes]."""
        total = np.zeros(self._training.n_items)
        for name, task in self._tasks.items():
            votes = self._training.votes[name]
            yes, n = _sides(task, votes.class_counts()), votes.votes_per_item()[:, None]
            m = (yes + _MODEL_VOTES * _sides(task, probabilities[name])) / (n + _MODEL_VOTES)
            moves = m * (m * (1 - m) + (m - yes / n) ** 2).clip(0) / (n + 1) ** 2
            total[self._training.rows[name]] += moves @ self._weights[name]
        return self._scale * total


def _sides(task: Task, by_class: NDArray[Any]) -> Floats:
    """Counts or probabilities of yes, as [items, views]."""
    return np.column_stack([by_class[:, view.classes].sum(axis=1) for view in task.views])
