"""FlyingSquid's triplet method, for raters who each see a few of the items."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from marginal_abuse.aggregation.base import Aggregator, LabelModel
from marginal_abuse.aggregation.confusion import (
    NARROW,
    TINY,
    check_prior,
    class_prior,
    gram,
    normalise,
    rater_matrix,
    require_room,
    shrunk_model,
)
from marginal_abuse.data.annotations import Annotations, Floats
from marginal_abuse.errors import UserError

CROWD_ITEMS = 10.0  # the crowd's estimate weighs as much as this many of a rater's items
BLOCK_CELLS = 4_000_000  # of the raters × raters matrix, held at one time


class FlyingSquid(Aggregator):
    """Rater accuracies in closed form, from triplets of raters (Fu et al., ICML 2020).

    Take one class, of rate p, against the rest, and let J = sensitivity + specificity − 1. Two
    raters who err independently have cov(a, b) = p(1 − p) · J[a] · J[b], so for any three

        p(1 − p) · J[a]² = cov(a, b) · cov(a, c) / cov(b, c)

    The numerator and the denominator are each pooled over all of a's triplets, by their overlap.
    J[a] takes the sign of a's covariance with the others. A rater who votes for the class at the
    rate m then has sensitivity m + (1 − p) · J and false-positive rate m − p · J.

    The published method needs three raters who share many items and are equally accurate on both
    classes, which crowds that label a rare class are not. Covariances give sensitivity and
    specificity apart, pooling makes up for thin overlap, and the sign finds a rater who answers
    backwards. Thin estimates are pulled towards the crowd's.

    Args:
        prior: The positive rate, or one rate a class. None is the rate under majority vote.

    Example:
        >>> from marginal_abuse.data import simulate
        >>> votes = simulate(n_items=500).annotations
        >>> FlyingSquid(prior=0.1).fit(votes).predict_proba(votes).shape
        (500, 2)
    """

    def __init__(self, prior: float | list[float] | None = None) -> None:
        check_prior(prior)
        self.prior = prior

    def fit(self, annotations: Annotations) -> LabelModel:
        if annotations.n_raters < 3:
            raise UserError(
                f"FlyingSquid needs at least three raters for a triplet, and there are "
                f"{annotations.n_raters}. Use majority, dawid_skene or bayesian."
            )
        require_room(annotations)
        prior = class_prior(annotations, self.prior)
        n_classes = annotations.n_classes
        n_votes = annotations.votes_per_rater()
        n_pairs = _partner_sums(annotations, np.ones(annotations.n_votes))
        hits, false_alarms = np.empty((2, annotations.n_raters, n_classes))
        for k, p in enumerate(prior):
            chose = annotations.label_index == k
            rate = annotations.sum_by_rater(chose) / n_votes
            if k == 0 or n_classes > 2:  # two classes have the same J
                centred = chose - rate[annotations.rater_index]
                skill = _loadings(annotations, centred, n_pairs) / np.sqrt(p * (1 - p) + TINY)
            hits[:, k] = rate + (1 - p) * skill
            false_alarms[:, k] = rate - p * skill

        hits = hits.clip(0, 1)[:, :, None]
        right = np.eye(n_classes)
        wrong = normalise(false_alarms.clip(TINY, 1)[:, None, :] * (1 - right))
        confusion = hits * right + (1 - hits) * wrong
        crowd = np.average(confusion, axis=0, weights=n_votes)
        return shrunk_model(annotations, prior, confusion, crowd)


def _loadings(annotations: Annotations, centred: Floats, n_pairs: Floats) -> Floats:
    """Return each rater's √(p(1 − p)) · J for one class, as [raters]. See `FlyingSquid`.

    `centred` has a number for each vote: 1 if it is for the class and else 0, less its rater's
    mean. `n_pairs` is `_partner_sums` of ones, which counts the items that raters share.
    """
    items = annotations.item_index
    others = annotations.votes_per_item()[items] - 1.0
    total = np.bincount(items, centred)[items] - centred
    squares = np.bincount(items, centred**2)[items] - centred**2
    crowd_cov = max(
        (centred @ total + CROWD_ITEMS * centred.var()) / (others.sum() + CROWD_ITEMS), TINY
    )

    # cov(b, c): between the other raters of a's items, an item counting once.
    between = (total**2 - squares) / np.maximum(others * (others - 1), 1)
    n_triplet_items = annotations.sum_by_rater(others > 1)
    cov_bc = (annotations.sum_by_rater(between) + CROWD_ITEMS * crowd_cov) / (
        n_triplet_items + CROWD_ITEMS
    )

    # cov(a, b) · cov(a, c), over b ≠ c: the square of a sum, less the sum of squares.
    sums, sum_squares = _partner_sums(annotations, centred)
    n, n_squares = n_pairs
    overlap = n**2 - n_squares
    cov_ab_ac = (sums**2 - sum_squares) / np.maximum(overlap, 1)

    estimate = np.sign(sums.round(9)) * np.sqrt(cov_ab_ac.clip(0) / cov_bc.clip(crowd_cov / 4))
    evidence = annotations.sum_by_rater(others > 0) * (overlap > 0)
    return (evidence * estimate + CROWD_ITEMS * np.sqrt(crowd_cov)) / (evidence + CROWD_ITEMS)


def _partner_sums(annotations: Annotations, values: Floats) -> Floats:
    """Return each rater a's Σ S[a, b] and Σ S[a, b]² over b ≠ a, as [2, raters].

    S[a, b] is the sum over their shared items of the product of their votes' `values`.
    """
    matrix = rater_matrix(annotations, values)
    n_raters = annotations.n_raters
    blocks: Iterable[Any]
    if n_raters <= NARROW:
        blocks = [gram(matrix)]
    else:
        by_rater = matrix.T.tocsr()
        size = max(1, BLOCK_CELLS // n_raters)
        blocks = (by_rater[start : start + size] @ matrix for start in range(0, n_raters, size))
    sums = np.hstack([[block.sum(axis=1), (block**2).sum(axis=1)] for block in blocks])
    diagonal = annotations.sum_by_rater(values**2)
    return sums - [diagonal, diagonal**2]
