"""Snorkel's label model, for raters who each see a few of the items."""

import numpy as np
import scipy

from marginal_abuse.aggregation.base import Aggregator, LabelModel, check_steps
from marginal_abuse.aggregation.confusion import (
    NARROW,
    PairSums,
    check_prior,
    class_prior,
    count_votes,
    gram,
    normalise,
    rater_matrix,
    shrunk_model,
    vote_matrix,
)
from marginal_abuse.data.annotations import Annotations, Floats

RIDGE = 5.0  # the crowd's matrix weighs as much as this many shared items
TOLERANCE = 1e-5  # mean change of a confusion-matrix cell in one step


class Snorkel(Aggregator):
    """Match the raters' co-occurrence moments (Ratner et al., AAAI 2019).

    Let P = diag(prior) and μ[a] be rater a's [class, vote] confusion matrix. O[a, b] is the joint
    frequency of two raters' votes on the n[a, b] items that they share, and f[a] is the frequency
    of a's own n[a] votes. Minimise

        ½ Σ n[a, b] · ‖O[a, b] − μ[a]ᵀ P μ[b]‖² + ½ Σ n[a] · ‖f[a] − prior · μ[a]‖²

    over a ≠ b, with a weak pull to the crowd's matrix. Given the others, each μ[a] is a small
    linear system. Starting from the vote picks the solution whose classes are not permuted.

    When every rater sees every item, this gives the `snorkel` package's converged result. But the
    package compares a pair of raters on all items, which assumes that each rater is assigned
    independently, and it takes 100 gradient steps in place of alternating least squares.

    Args:
        prior: The positive rate, or one rate a class. None is the rate under majority vote.
        n_iter: The most least-squares steps.

    Example:
        >>> from marginal_abuse.data import simulate
        >>> votes = simulate(n_items=500).annotations
        >>> Snorkel(prior=0.1).fit(votes).predict_proba(votes).shape
        (500, 2)
    """

    def __init__(self, prior: float | list[float] | None = None, n_iter: int = 200) -> None:
        check_prior(prior)
        check_steps(n_iter)
        self.prior = prior
        self.n_iter = n_iter

    def fit(self, annotations: Annotations) -> LabelModel:
        prior = class_prior(annotations, self.prior)
        n_classes = annotations.n_classes
        votes = vote_matrix(annotations)
        n_votes = annotations.votes_per_rater()
        co_votes, co_rated = _pair_counts(annotations, votes)
        counts = count_votes(votes, annotations.class_shares(), n_classes)
        crowd = normalise(counts.sum(axis=0))
        mu = normalise(counts + crowd)

        # The terms of each rater's system that the other raters do not change.
        ridge = RIDGE * np.diag(prior)
        solo_lhs = np.multiply.outer(n_votes / 2, np.outer(prior, prior)) + ridge
        solo_rhs = prior[:, None] * counts.sum(axis=1, keepdims=True) / 2
        for _ in range(self.n_iter):
            weighted = prior[:, None] * mu
            outer = (weighted @ weighted.mT).reshape(len(mu), -1)
            lhs = (co_rated @ outer).reshape(mu.shape) + solo_lhs
            rhs = (co_votes @ weighted.mT.reshape(-1, n_classes)).reshape(mu.shape).mT + solo_rhs
            solved = np.linalg.solve(lhs, rhs + ridge @ crowd)
            solved += (1 - solved.sum(axis=2, keepdims=True)) / n_classes  # rows must sum to 1
            # All raters move at once, so a full step would overshoot.
            step = (normalise(solved.clip(0)) - mu) / 2
            mu += step
            if converged := bool(np.abs(step).mean() < TOLERANCE):
                break
        model = shrunk_model(annotations, prior, mu, crowd)
        model.converged = converged
        return model


def _pair_counts(
    annotations: Annotations, votes: "scipy.sparse.csr_array"
) -> tuple[PairSums | Floats, PairSums | Floats]:
    """Return how often two raters gave each pair of votes, and how many items they share.

    These are n · O and n in `Snorkel`'s formula, both zero where a = b. The first is square over
    the columns of `votes`, a `vote_matrix`, and the second is [raters, raters]. Wide ones come as
    `PairSums`, and are never formed.
    """
    if votes.shape[1] > NARROW:
        return PairSums(votes), PairSums(rater_matrix(annotations))
    co_votes = gram(votes)
    np.fill_diagonal(co_votes, 0)
    by_rater = co_votes.reshape((annotations.n_raters, annotations.n_classes) * 2)
    return co_votes, by_rater.sum(axis=(1, 3))
