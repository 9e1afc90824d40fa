"""Find groups of raters who share a view, from the votes alone.

If all raters see one truth through their own noise and strictness, the correlation of two raters
is a product: r(a, b) = loading(a) · loading(b). For any two sets of raters, then,

    likeness = r(between the sets) / √(r(within one) · r(within the other)) = 1

however good either set is. Groups with different views have a likeness below 1. A split is proposed
on half of the items and must hold on the other half, so that the search cannot fit one to chance.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh

from marginal_abuse.audit.agreement import (
    Floats,
    Ints,
    Mask,
    divide_or_nan,
    per_rater,
    vote_features,
)
from marginal_abuse.audit.latent import Thresholds
from marginal_abuse.data.annotations import Annotations

MIN_VOTES = 30  # on shared items; fewer cannot place a rater
MAX_LIKENESS = 0.8
MIN_LIKENESS = -0.5  # below this, one side has swapped the labels
_SURE = 3.0  # standard errors
_MAX_LATENT_LIKENESS, _LATENT_SURE = 0.9, 2.5
_MOST_GROUPS = 8


def find_groups(annotations: Annotations) -> Ints:
    """Each rater's group, numbered from 1 by volume. 0 is no group, and most crowds have none."""
    groups = np.zeros(annotations.n_raters, dtype=np.int64)
    found: list[Mask] = []
    pending: list[Mask] = [np.ones(annotations.n_raters, dtype=bool)]
    while pending:
        members = pending.pop(0)
        room = len(found) + len(pending) + 2 <= _MOST_GROUPS
        if sides := room and _split(annotations, members):
            pending.extend(sides)
        else:
            found.append(members)
    if len(found) > 1:
        volume = annotations.votes_per_rater()
        labels = per_rater(annotations, annotations.label_index)
        found.sort(key=lambda members: (-volume[members].sum(), labels[members].sum()))
        for number, members in enumerate(found, 1):
            groups[members] = number
    return groups


@dataclass(frozen=True, eq=False)
class _Votes:
    """Sparse [items, raters] matrices: each class's standardised votes, and who voted.

    A row is scaled so that an item counts by its votes, not by its pairs of votes.
    """

    scores: list[csr_array]
    present: csr_array

    def rows(self, keep: Mask) -> "_Votes":
        return _Votes([scores[keep] for scores in self.scores], self.present[keep])

    def by_item(self, one: Mask, other: Mask) -> tuple[Floats, Floats]:
        """For each item, the products of votes across two sets of raters, and their weight."""

        def pairs(matrix: csr_array) -> Floats:
            return (matrix @ one) * (matrix @ other) - matrix.power(2) @ (one & other)

        return np.sum([pairs(scores) for scores in self.scores], axis=0), pairs(self.present)


class _Pairs:
    """A [raters, raters] matrix of sums over shared items, with a zero diagonal, never formed."""

    def __init__(self, matrices: list[csr_array]) -> None:
        self.matrices = matrices
        self.diagonal = sum(matrix.power(2).sum(axis=0) for matrix in matrices)

    def __matmul__(self, vector: np.ndarray) -> Floats:
        return sum(m.T @ (m @ vector) for m in self.matrices) - self.diagonal * vector


def _split(annotations: Annotations, members: Mask) -> tuple[Mask, Mask] | None:
    """Divide some raters into two groups, if their votes bear that out."""
    votes, placeable = _standardise(annotations, members)
    if placeable.sum() < 4:
        return None
    half = np.random.default_rng(0).random(annotations.n_items) < 0.5
    proposal = votes.rows(half)
    direction = _second_view(proposal)
    sides = _settle(proposal, (direction > 1e-9, direction < -1e-9))
    if not sides:
        return None
    likeness, error = _likeness(votes.rows(~half), *sides)
    if not MIN_LIKENESS < likeness < min(MAX_LIKENESS, 1 - _SURE * error):
        return None
    sides = _settle(votes, sides, margin=2.0)
    if not sides:
        return None
    # On borderline items, strict raters agree with each other and so do lenient ones. That alone
    # is no difference of view, so the sides must also differ once their thresholds are allowed for.
    likeness, error = _likeness(votes, *sides, Thresholds.of(annotations))
    return sides if likeness < min(_MAX_LATENT_LIKENESS, 1 - _LATENT_SURE * error) else None


def _standardise(annotations: Annotations, members: Mask) -> tuple[_Votes, Mask]:
    items, raters = annotations.item_index, annotations.rater_index
    keep = members[raters] & (np.bincount(items, members[raters])[items] > 1)
    n_votes = per_rater(annotations, keep)
    features, divisor = vote_features(annotations, keep), np.maximum(n_votes, 1)
    means = [per_rater(annotations, keep * values) / divisor for values in features]
    squares = sum(keep * (x - mean[raters]) ** 2 for x, mean in zip(features, means, strict=True))
    deviation = np.sqrt(per_rater(annotations, np.asarray(squares)) / divisor)
    placeable = (n_votes >= MIN_VOTES) & (deviation > 1e-9)

    keep &= placeable[raters]
    items, raters = items[keep], raters[keep]
    weight = np.maximum(np.bincount(items)[items] - 1, 1) ** -0.5

    def matrix(values: Floats) -> csr_array:
        shape = (annotations.n_items, annotations.n_raters)
        return csr_array((values * weight, (items, raters)), shape=shape)

    scores = [
        matrix((values[keep] - mean[raters]) / deviation[raters])
        for values, mean in zip(features, means, strict=True)
    ]
    return _Votes(scores, matrix(np.ones(len(items)))), placeable


def _second_view(votes: _Votes) -> Floats:
    """The strongest pattern of agreement that is left once a single shared view is taken out."""
    products, overlap = _Pairs(votes.scores), _Pairs([votes.present])
    degree = overlap @ np.ones(votes.present.shape[1])
    linked = degree > 1e-9
    loading = 0.5 * linked
    for _ in range(15):  # damped least squares
        loading = (loading + (products @ loading) / (overlap @ loading**2 + 1)) / 2
    scale = linked / np.sqrt(degree + 1)

    def residual(vector: Floats) -> Floats:
        vector = scale * vector
        return scale * (products @ vector - loading * (overlap @ (loading * vector)))

    operator = LinearOperator((len(scale), len(scale)), residual, dtype=np.float64)
    try:
        # The start comes from the votes, so that the raters' names cannot change the result.
        return linked * eigsh(operator, 1, which="LA", v0=loading, tol=1e-3, maxiter=20)[1][:, 0]
    except ArpackError:  # no pattern stands out
        return np.zeros(len(scale))


def _settle(
    votes: _Votes, sides: tuple[Mask, Mask], margin: float = 0.0
) -> tuple[Mask, Mask] | None:
    """Move each rater to the side whose view the rater follows. Some follow neither."""
    products, overlap = _Pairs(votes.scores), _Pairs([votes.present])
    for needed in (0.0, 0.0, 0.0, margin):
        fits, errors = [], []
        for side in sides:
            total, weight = products @ side, (overlap @ side).clip(1e-9)
            within = total[side].sum() / max(weight[side].sum(), 1e-9)
            if within <= 0:
                return None
            fits.append(np.where(weight > 1e-6, total / weight / np.sqrt(within), np.nan))
            errors.append(_error(votes, side, weight) / np.sqrt(within))
        lead = (fits[0] - fits[1]) / np.hypot(*errors)
        sides = (
            (lead > needed) & (fits[0] > _SURE * errors[0]),
            (-lead > needed) & (fits[1] > _SURE * errors[1]),
        )
        if min(side.sum() for side in sides) < 2:
            return None
    return sides


def _error(votes: _Votes, side: Mask, weight: Floats) -> Floats:
    """The standard error of each rater's correlation with a side, if the rater were random."""
    variance = np.zeros(len(side))
    for scores in votes.scores:
        entries = scores.tocoo()
        others = (scores @ side)[entries.row] - entries.data * side[entries.col]
        spread = votes.present.data * others
        variance += np.bincount(entries.col, spread**2, len(side)) / len(votes.scores)
    return np.sqrt(variance + 1e-9) / weight


def _likeness(
    votes: _Votes, one: Mask, other: Mask, thresholds: Thresholds | None = None
) -> tuple[float, float]:
    """Two sides' likeness and its standard error, by a jackknife over blocks of items.

    With the raters' `thresholds`, it is the likeness of their impressions, not of their votes.
    """
    blocks = 40
    block = np.random.default_rng(1).integers(blocks, size=votes.present.shape[0])
    correlations = []
    for pair in ((one, other), (one, one), (other, other)):
        sums = [np.bincount(block, values, blocks) for values in votes.by_item(*pair)]
        found = divide_or_nan(*(total.sum() - total for total in sums))
        correlations.append(thresholds.latent(found, *pair) if thresholds else found)
    between, *within = correlations
    if not (np.array(within) > 0).all():
        return 1.0, np.inf
    likeness = between / np.sqrt(within[0] * within[1])
    return float(likeness.mean()), float(np.sqrt((blocks - 1) * likeness.var()))
