"""From the scores of a text's windows to the text's own. Training and scoring share this rule.

A text is as abusive as its worst part, so harmless words around abuse do not hide it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marginal_abuse.tasks.kinds import Floats, Positions, Task, dotted

# A window holds as much text as fits, one sentence, nothing, or what fits of many sentences.
WHOLE, PART, EMPTY, MANY = range(4)
MANY_SENTENCES = 9
# How much each kind's odds of abuse count, on which stored models rely. A sentence is read out of
# context, and is one of several chances. What an encoder makes of no text is arbitrary. Many
# borderline sentences look worse together than any one is.
_ODDS = np.array([1, 0.75, 1e-3, 0.5])


@dataclass(frozen=True, eq=False)
class WindowScores:
    """One question's probabilities for the windows of some texts.

    Attributes:
        task: The kind of question.
        probabilities: The model's, as [windows, classes].
        owners: The position of each window's text. They ascend, and every text has a window.
        kinds: Each window's kind. No text's first is a `PART`.
    """

    task: Task
    probabilities: Floats
    owners: Positions
    kinds: Positions

    @cached_property
    def best(self) -> Positions:
        """The first of each text's highest-scoring windows."""
        return np.lexsort((-self.task.score(self._counted), self.owners))[self._firsts]

    @property
    def distribution(self) -> Floats:
        """Each text's probabilities [texts, classes], which are those of its `best` window."""
        return self._counted[self.best]

    def decision_scores(self) -> dict[str, Floats]:
        """Return each decision's highest score in any window, by `<decision>.score`.

        So one class in one part of a text does not hide another class in another part.
        """
        return {
            dotted(side.name, "score"): np.maximum.reduceat(
                side.scores(self._counted), self._firsts
            )
            for side in self.task.decisions
        }

    def by_text(self) -> NDArray[Any]:
        """Return a list for each text, with each window's kind and probabilities."""
        parts = np.split(np.c_[self.kinds, self.probabilities], self._firsts[1:])
        return np.fromiter((part.ravel().tolist() for part in parts), object)

    @classmethod
    def from_lists(cls, task: Task, lists: NDArray[Any]) -> "WindowScores":
        """Return the scores whose `by_text` these are."""
        rows = np.concatenate(lists).reshape(-1, len(task.classes) + 1)
        owners = np.arange(len(lists)).repeat([len(each) // rows.shape[1] for each in lists])
        return cls(task, rows[:, 1:], owners, rows[:, 0].astype(int))

    @cached_property
    def _counted(self) -> Floats:
        """The probabilities as they count. With no harmless class, a sentence does not."""
        if self.task.presumed:
            kept = np.arange(len(self.owners)) * (self.kinds != PART)
            return self.probabilities[np.maximum.accumulate(kept)]
        odds = self.probabilities.copy()
        odds[:, 1:] *= _ODDS[self.kinds, None]
        odds /= odds.sum(1, keepdims=True)
        return np.where(self.kinds[:, None] == WHOLE, self.probabilities, odds)

    @property
    def _firsts(self) -> Positions:
        return np.flatnonzero(np.diff(self.owners, prepend=-1))
