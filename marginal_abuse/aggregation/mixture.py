"""One model of the crowd, fitted by EM: classes with subtypes, and raters who confuse them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from marginal_abuse.aggregation.base import Floats
from marginal_abuse.aggregation.habits import RaterPrior
from marginal_abuse.aggregation.matrices import (
    count_votes,
    log,
    normalise,
    row_max,
    softmax,
    sum_evidence,
    vote_matrix,
)
from marginal_abuse.data.annotations import Annotations

CELL_VOTES = 2.5  # a rater's prior is worth this many votes for each cell of a confusion matrix
ANCHOR_SHARE = 0.1  # the part of each item that is counted under the anchor's class
TOLERANCE = 1e-4  # the probability that an item moves between classes in one step, on average
LEAST_GAIN = 1e-5  # in log-likelihood an item, in one step
MANY_VOTES = 1_000_000  # with fewer, steps are cheap, and the least gain is smaller in proportion


class Mixture(NamedTuple):
    """A fitted model.

    Attributes:
        shares: P(class, subtype), as [class, subtype].
        confusion: P(vote | class, subtype), as [raters, class, subtype, vote].
        probabilities: P(class | votes), as [items, classes].
        held_out: log P(an item's votes), with that item left out of the counts.
    """

    shares: Floats
    confusion: Floats
    probabilities: Floats
    held_out: Floats
    converged: bool


class MixtureFitter:
    """P(class k, subtype m, votes) = shares[k, m] · ∏ confusion[rater, k, m, vote].

    A state is a class and a subtype. Arrays over states have each class's subtypes side by side.

    Args:
        annotations: The votes.
        n_subtypes: How many subtypes each class has.
        right_votes: Right votes added to each row of a confusion matrix. The votes alone do not
            say which class a subtype belongs to; these do.
        gold: Each item's known class, or -1.
        anchor: Labels that the classes must stay close to, as [items, classes], if any.
    """

    def __init__(
        self,
        annotations: Annotations,
        n_subtypes: int,
        right_votes: float,
        gold: NDArray[np.int64],
        anchor: Floats | None,
    ) -> None:
        self.annotations, self.votes = annotations, vote_matrix(annotations)
        self.n_classes, self.n_subtypes = annotations.n_classes, n_subtypes
        self.right_votes = right_votes * np.eye(self.n_classes)[:, None]
        self.rater_prior = RaterPrior(annotations.n_raters, self.n_classes)
        self.known = np.flatnonzero(gold >= 0)
        self.gold = np.eye(self.n_classes)[gold[self.known]]
        self.ruled_out = np.where(self.gold, 0, -np.inf).repeat(n_subtypes, axis=1)
        self.anchor = anchor

    def fit(self, n_iter: int) -> Mixture:
        """Alternate between the raters and the items until neither moves."""
        posterior, likelihood = self._start(), -np.inf
        classes = by_class(posterior, self.n_classes)
        least_gain = LEAST_GAIN * min(1, self.annotations.n_votes / MANY_VOTES)
        for _ in range(n_iter):
            weights = self._anchored(posterior, classes)
            cells, shares = self._m_step(weights)
            posterior, new_likelihood = self._e_step(cells, shares)
            before, classes = classes, by_class(posterior, self.n_classes)
            moved = np.abs(classes - before).sum() / 2 / len(classes)
            gain, likelihood = new_likelihood - likelihood, new_likelihood
            # With much data, subtypes go on drifting long after that has stopped improving the fit.
            if converged := bool(moved < TOLERANCE or abs(gain) < least_gain):
                break
        return Mixture(
            shares.reshape(self.n_classes, -1),
            normalise(cells).reshape(-1, self.n_classes, self.n_subtypes, self.n_classes),
            classes,
            self._held_out(cells, shares, weights),
            converged,
        )

    def _start(self) -> Floats:
        """A class's subtypes start as its items from the unanimous to the contested.

        Unlike a random start, this depends on no id.
        """
        voted = self.annotations.class_shares()
        gaps = voted.reshape(-1, 1) - np.linspace(1, 1 / self.n_classes, self.n_subtypes)
        voted[self.known] = self.gold
        return (voted.reshape(-1, 1) * softmax(-4 * gaps**2)).reshape(len(voted), -1)

    def _anchored(self, posterior: Floats, classes: Floats) -> Floats:
        """The weight with which each item counts for each state.

        Part of it goes to the anchor's class. Unlike a prior, this is not outweighed by more votes.
        """
        if self.anchor is None:
            return posterior
        pulled = (1 - ANCHOR_SHARE) * classes + ANCHOR_SHARE * self.anchor
        pulled[self.known] = self.gold
        within_class = normalise(posterior.reshape(len(classes), self.n_classes, -1))
        return (pulled[:, :, None] * within_class).reshape(posterior.shape)

    def _m_step(self, weights: Floats) -> tuple[Floats, Floats]:
        """Each rater's counts plus prior, as [raters, state, vote], and the states' shares."""
        counts = count_votes(self.votes, weights, self.n_classes)
        counts = counts.reshape(-1, self.n_classes, self.n_subtypes, self.n_classes)
        prior = CELL_VOTES * self.n_classes * self.rater_prior.update(counts)
        cells = (counts + prior + self.right_votes).reshape(len(counts), -1, self.n_classes)
        return cells, normalise(np.einsum("is->s", weights) + 1)

    def _e_step(self, cells: Floats, shares: Floats) -> tuple[Floats, float]:
        """P(state | an item's votes), and the mean log-likelihood of an item."""
        scores = sum_evidence(self.votes, log(normalise(cells)))
        scores += log(shares)
        scores[self.known] += self.ruled_out
        posterior = softmax(scores)
        return posterior, float((row_max(scores) - np.log(row_max(posterior))).mean())

    def _held_out(self, cells: Floats, shares: Floats, weights: Floats) -> Floats:
        """log P(an item's votes), with its own part taken out of the counts, given any gold."""
        items, raters = self.annotations.item_index, self.annotations.rater_index
        columns = raters.astype(np.int64) * self.n_classes + self.annotations.label_index
        scores = np.broadcast_to(log(shares), weights.shape).copy()
        scores[self.known] = log(softmax(scores[self.known] + self.ruled_out)) + self.ruled_out
        for state, rows in enumerate(cells.swapaxes(0, 1)):  # in turn, to keep memory small
            own = weights[:, state].take(items)
            chance = (rows.ravel().take(columns) - own) / (rows.sum(axis=1).take(raters) - own)
            scores[:, state] += np.bincount(items, log(chance))
        return np.logaddexp.reduce(scores, axis=1)


def by_class(posterior: Floats, n_classes: int) -> Floats:
    """Sum [items, states] over each class's subtypes."""
    return np.einsum("ikm->ik", posterior.reshape(len(posterior), n_classes, -1))
