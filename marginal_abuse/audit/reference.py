"""Whom to leave out, at first, of the raters that everyone is measured against.

Where half of the votes are coin flips, nobody agrees much with "the others", and a coin looks as
good as anyone. These quick checks only choose the yardstick. They flag nobody.
"""

import numpy as np

from marginal_abuse.audit.agreement import (
    Floats,
    Mask,
    Others,
    per_rater,
    uses_one_class,
    vote_features,
)
from marginal_abuse.data.annotations import Annotations

_PLAIN_MISSES = 10
_PRIOR_VOTES = 4  # a rater's mean and spread are mixed with this many votes of the crowd's
_ROUNDS = 6


def doubtful_raters(annotations: Annotations) -> Mask:
    """The raters who plainly contradict the others, or whose votes seem unrelated to theirs."""
    contradicting = _contradicting(annotations)
    scores, doubtful = _standardised(annotations), contradicting
    for _ in range(_ROUNDS):  # each one who leaves makes the next easier to see
        before, doubtful = doubtful, contradicting | _unrelated(annotations, scores, ~doubtful)
        if (before == doubtful).all():
            break
    return doubtful


def _contradicting(annotations: Annotations) -> Mask:
    """In a panel of three, one such rater would hide that the other two agree."""
    labels = annotations.label_index
    majority = Others.among(annotations, np.ones(annotations.n_raters, dtype=bool)).majority()
    compared = per_rater(annotations, majority >= 0)
    far = misses = compared - per_rater(annotations, majority == labels)
    if annotations.ordered and annotations.n_classes > 2:  # the next grade is no plain miss
        far = per_rater(annotations, (majority >= 0) & (abs(majority - labels) > 1))
    return (misses >= _PLAIN_MISSES) & (uses_one_class(annotations) | (far > 3 * (compared - far)))


def _standardised(annotations: Annotations) -> list[Floats]:
    """Each vote's distance from its rater's usual vote, so that strictness plays no part."""
    raters, size = annotations.rater_index, annotations.votes_per_rater() + _PRIOR_VOTES

    def mean(values: Floats) -> Floats:
        return ((per_rater(annotations, values) + _PRIOR_VOTES * values.mean()) / size)[raters]

    features = vote_features(annotations, np.ones(annotations.n_votes, dtype=bool))
    centred = [values - mean(values) for values in features]
    deviation = np.sqrt(mean(np.sum(np.square(centred), axis=0)) + 1e-12)
    return [values / deviation for values in centred]


def _unrelated(annotations: Annotations, scores: list[Floats], trusted_raters: Mask) -> Mask:
    """Whose correlation with the trusted is under half of the usual one, and clearly below it."""
    items, trusted = annotations.item_index, trusted_raters[annotations.rater_index]

    def of_others(values: np.ndarray) -> Floats:
        return np.bincount(items, values * trusted)[items] - values * trusted

    n_others, totals = of_others(np.ones(len(items))), [of_others(values) for values in scores]
    scale = np.sqrt(n_others.clip(1))
    products = sum(values * total for values, total in zip(scores, totals, strict=True)) / scale
    sums, squares = (per_rater(annotations, products**power) for power in (1, 2))
    shared = per_rater(annotations, n_others > 0)
    usual = sums[trusted_raters].sum() / max(shared[trusted_raters].sum(), 1)
    if usual <= 0:
        return np.zeros(annotations.n_raters, dtype=bool)
    # A few votes may all have small products by luck, so the crowd's spread is the least.
    spread = np.maximum(squares, shared * squares.sum() / shared.sum())
    # On hard items nobody agrees, so the rater must also fall short of the others on the same ones.
    pairs = sum(t**2 - of_others(values**2) for values, t in zip(scores, totals, strict=True))
    theirs = np.where(n_others > 1, pairs / (n_others - 1).clip(1) / scale, usual * (n_others > 0))
    below_half = 2 * sums < np.minimum(usual * shared, per_rater(annotations, theirs))
    return below_half & (sums + 2 * np.sqrt(spread) < usual * shared)
