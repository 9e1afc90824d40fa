"""The two ways in which the Bayesian label model is held close to the vote."""

import numpy as np
from numpy.typing import NDArray

from marginal_abuse.aggregation.base import Floats, leading, median_range, overturned
from marginal_abuse.aggregation.matrices import normalise, sum_evidence, vote_matrix
from marginal_abuse.data.annotations import Annotations

WEIGHT_VOTES = 15.0  # the crowd's error is worth this many of a rater's own votes
WEIGHT_STEPS = 20
CROWD_VOTES = (0.5, 2.0, 8.0, 32.0, 1e9)  # from raters who all differ to raters who are all alike


def weighted_vote(annotations: Annotations) -> Floats:
    """Each item's winner, as a row of 0 and 1, when raters who agree with the rest count more.

    A rater's weight is one over their mean squared distance from the weighted shares (BWA: Li,
    Rubinstein and Cohn, WWW 2019). Every vote counts for its own class, so unlike a confusion
    matrix this cannot change what a class means. Tied classes share the row.
    """
    votes, identity = vote_matrix(annotations), np.eye(annotations.n_classes)
    items, raters = annotations.item_index, annotations.rater_index
    shares, n_votes = annotations.class_shares(), annotations.votes_per_rater()
    for _ in range(WEIGHT_STEPS):
        distances = 1 - 2 * shares + np.einsum("ik,ik->i", shares, shares)[:, None]
        errors = np.bincount(raters, distances[items, annotations.label_index])
        crowd_error = (errors.sum() + 1) / annotations.n_votes
        weights = (n_votes + WEIGHT_VOTES) / (errors + WEIGHT_VOTES * crowd_error)
        shares = normalise(sum_evidence(votes, weights[:, None, None] * identity))
    if annotations.ordered:
        return np.mean([identity[grade] for grade in median_range(shares)], axis=0)
    return normalise(leading(shares).T.astype(np.float64))


def earned_trust(
    annotations: Annotations, probabilities: Floats, held_out: Floats, telling: NDArray[np.bool_]
) -> float:
    """The weight, from 0 to 1, that a model's probabilities get against the vote shares.

    The model's evidence is how much better it predicts left-out votes than the raters' habits
    alone do, in log-likelihood. It has full weight if that is at least 1 for each item on which it
    overturns the vote. With less, its weight is the square of that ratio.

    Args:
        annotations: The votes.
        probabilities: The model's, as [items, classes].
        held_out: The model's log P(an item's votes), with that item left out of the counts.
        telling: The items that can be evidence. A lone vote, with nothing to check it by, cannot.
    """
    evidence = (held_out - _habits_alone(annotations))[telling].sum()
    return float(np.clip(evidence / (overturned(annotations, probabilities).sum() + 1), 0, 1) ** 2)


def _habits_alone(annotations: Annotations) -> Floats:
    """log P(an item's votes) if raters never looked at the items, each vote left out in turn."""
    size = annotations.n_classes
    cells = annotations.rater_index.astype(np.int64) * size + annotations.label_index
    counts = np.bincount(cells, minlength=annotations.n_raters * size).reshape(-1, size)
    crowd, others = normalise(counts.sum(axis=0) + 1.0), counts.sum(axis=1, keepdims=True) - 1
    tables = (np.log((np.maximum(counts - 1, 0) + n * crowd) / (others + n)) for n in CROWD_VOTES)
    best = max(tables, key=lambda table: (counts * table).sum())
    return np.bincount(annotations.item_index, best.ravel().take(cells)).astype(np.float64)
