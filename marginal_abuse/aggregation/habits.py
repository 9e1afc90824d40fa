"""What to expect of a rater who has cast few votes: the prior of the Bayesian label model."""

import numpy as np

from marginal_abuse.aggregation.base import Floats
from marginal_abuse.aggregation.matrices import normalise

SKILL_VOTES = 5.0  # the crowd's skill is worth this many of a rater's own votes
HABIT_VOTES = 10.0  # and the crowd's liking for a class, this many of their votes for it


class RaterPrior:
    """The crowd's confusion matrix, bent by a few numbers for each rater.

        P(vote | rater, class) ∝ crowd[class, vote] · habit[rater, vote] · skill[rater]

    where `skill` applies to right votes only. A whole matrix takes many votes to learn. These
    numbers take few, and they are enough to tell an expert, a guesser and a rater who gives
    nearly every item the same class.
    """

    def __init__(self, n_raters: int, n_classes: int) -> None:
        self._skill = np.ones(n_raters)
        self._habit = np.ones((n_raters, n_classes))

    def update(self, counts: Floats) -> Floats:
        """Move towards [raters, class, subtype, vote] counts, and return probabilities like them.

        One call is one sweep of iterative scaling, so it is meant to be called at every EM step.
        """
        crowd, seen = _crowd(counts), np.einsum("rkmv->rkm", counts)[..., None]
        self._update_skill(counts, seen * self._probabilities(crowd))
        self._update_habit(counts, seen * self._probabilities(crowd))
        return self._probabilities(crowd)

    def _probabilities(self, crowd: Floats) -> Floats:
        right = np.eye(len(crowd))[:, None]
        skill = 1 + (self._skill - 1)[:, None, None, None] * right
        return normalise(crowd * skill * self._habit[:, None, None])

    def _update_skill(self, counts: Floats, expected: Floats) -> None:
        """Match each rater's odds of a right vote, with some votes of the crowd's added."""
        hits, total = np.einsum("rkmk->r", counts), np.einsum("rkmv->r", counts)
        crowd_rate = (hits.sum() + 2) / (total.sum() + 3)
        own_rate = crowd_rate * self._skill / (crowd_rate * self._skill + 1 - crowd_rate)
        found = hits + SKILL_VOTES * crowd_rate
        due = np.einsum("rkmk->r", expected) + SKILL_VOTES * own_rate
        total = total + SKILL_VOTES
        self._skill *= (found / (total - found)) / (due / (total - due))

    def _update_habit(self, counts: Floats, expected: Floats) -> None:
        """Match how often each rater gives each class."""
        given, due = (np.einsum("rkmv->rv", cells) for cells in (counts, expected))
        self._habit = (given + HABIT_VOTES) / (due / self._habit + HABIT_VOTES)


def _crowd(counts: Floats) -> Floats:
    """P(vote | class, subtype) for the crowd. Subtypes differ only in where their errors go."""
    pooled, n_classes = counts.sum(axis=0), counts.shape[-1]
    right = np.eye(n_classes)[:, None]
    hit_rate = (normalise(pooled.sum(axis=1, keepdims=True) + 1 + n_classes * right) * right).sum(
        axis=2, keepdims=True
    )
    return hit_rate * right + (1 - hit_rate) * normalise((pooled + n_classes) * (1 - right))
