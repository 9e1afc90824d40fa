"""Find camps: sets of raters who share a view, as the votes alone show. Reports call them groups.

If all raters see one truth through their own noise and strictness, the correlation of two raters
is a product: r(a, b) = loading(a) · loading(b). For any two sets of raters, then,

    likeness = r(between the sets) / √(r(within one) · r(within the other)) = 1

however good either set is. Camps with different views have a likeness below 1. A split is proposed
on half of the items and must hold on the other half, so that the search cannot fit one to chance.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh
from scipy.special import eval_hermitenorm, factorial, ndtri

from marginal_abuse.audit.agreement import (
    Floats,
    Ints,
    Mask,
    divide_or_nan,
    per_rater,
    vote_features,
)
from marginal_abuse.data.annotations import Annotations

MIN_VOTES = 30  # on shared items; fewer cannot place a rater
MAX_LIKENESS = 0.8
MIN_LIKENESS = -0.5  # below this, one side has swapped the labels
_SURE = 3.0  # standard errors
_MAX_LATENT_LIKENESS, _LATENT_SURE = 0.9, 2.5
_MOST_CAMPS = 8

_POWERS = np.arange(1, 101)
_GRID = np.linspace(-1, 1, 401)


def find_camps(annotations: Annotations) -> Ints:
    """Return each rater's camp, numbered from 1 by volume, or 0. Most crowds have no camps."""
    camps = np.zeros(annotations.n_raters, dtype=np.int64)
    found: list[Mask] = []
    pending: list[Mask] = [np.ones(annotations.n_raters, dtype=bool)]
    while pending:
        members = pending.pop(0)
        room = len(found) + len(pending) + 2 <= _MOST_CAMPS
        if sides := room and _split(annotations, members):
            pending.extend(sides)
        else:
            found.append(members)
    if len(found) > 1:
        volume = annotations.votes_per_rater()
        labels = per_rater(annotations, annotations.label_index)
        found.sort(key=lambda members: (-volume[members].sum(), labels[members].sum()))
        for number, members in enumerate(found, 1):
            camps[members] = number
    return camps


@dataclass(frozen=True, eq=False)
class _Votes:
    """Sparse [items, raters] matrices: each class's standardised votes, and who voted.

    A row is scaled so that an item counts by its votes, not by its pairs of votes.
    """

    scores: list[csr_array]
    present: csr_array

    def rows(self, keep: Mask) -> "_Votes":
        """Return the votes on some of the items."""
        return _Votes([scores[keep] for scores in self.scores], self.present[keep])

    def by_item(self, one: Mask, other: Mask) -> tuple[Floats, Floats]:
        """Return each item's sum of products of votes across two sets of raters, and its weight."""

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
    """Return these raters divided into two camps, or None if their votes do not bear that out."""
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
    likeness, error = _likeness(votes, *sides, Polychoric.of(annotations))
    return sides if likeness < min(_MAX_LATENT_LIKENESS, 1 - _LATENT_SURE * error) else None


def _standardise(annotations: Annotations, members: Mask) -> tuple[_Votes, Mask]:
    """Return the members' standardised votes, and who has enough to be placed in a camp."""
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
    """Return the raters' loadings on the second factor, once one shared view is taken out."""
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
    """Return the sides once each rater is on the one that they follow, or None if one dissolves.

    A rater must fit one side better than the other by `margin` standard errors, or is on neither.
    """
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
    """Return the standard error of each rater's correlation with a side, for random votes."""
    variance = np.zeros(len(side))
    for scores in votes.scores:
        entries = scores.tocoo()
        others = (scores @ side)[entries.row] - entries.data * side[entries.col]
        spread = votes.present.data * others
        variance += np.bincount(entries.col, spread**2, len(side)) / len(votes.scores)
    return np.sqrt(variance + 1e-9) / weight


def _likeness(
    votes: _Votes, one: Mask, other: Mask, polychoric: "Polychoric | None" = None
) -> tuple[float, float]:
    """Return two sides' likeness and its standard error, by a jackknife over blocks of items.

    With `polychoric`, it is the likeness of their impressions, not of their votes.
    """
    blocks = 40
    block = np.random.default_rng(1).integers(blocks, size=votes.present.shape[0])
    correlations = []
    for pair in ((one, other), (one, one), (other, other)):
        sums = [np.bincount(block, values, blocks) for values in votes.by_item(*pair)]
        found = divide_or_nan(*(total.sum() - total for total in sums))
        correlations.append(polychoric.latent(found, *pair) if polychoric else found)
    between, *within = correlations
    if not (np.array(within) > 0).all():
        return 1.0, np.inf
    likeness = between / np.sqrt(within[0] * within[1])
    return float(likeness.mean()), float(np.sqrt((blocks - 1) * likeness.var()))


@dataclass(frozen=True, eq=False)
class Polychoric:
    """How alike raters' impressions are, once their thresholds are allowed for.

    Two raters with the very same impression of each item still correlate poorly if one says yes to
    5% of the items and the other to 20%. The polychoric correlation is free of that: it is the
    correlation ρ of normal impressions that would give the votes' correlation at the raters' own
    thresholds. By Mehler's formula, the votes' correlation is Σ ρᵏ · aₖ · bₖ, where a and b are the
    two raters' coefficients in Hermite polynomials.

    Attributes:
        coefficients: Each rater's Hermite coefficients, as [features, raters, powers].
        volume: Each rater's number of votes.
    """

    coefficients: Floats
    volume: Floats

    @classmethod
    def of(cls, annotations: Annotations) -> "Polychoric":
        volume = annotations.votes_per_rater().astype(np.float64)
        features = vote_features(annotations, np.ones(annotations.n_votes, dtype=bool))
        coefficients = np.zeros((len(features), annotations.n_raters, len(_POWERS)))
        variance = np.zeros(annotations.n_raters)
        for own, feature in zip(coefficients, features, strict=True):
            values = feature.astype(np.float64)
            levels = np.unique(values)
            for level, step in zip(levels[1:], np.diff(levels), strict=True):
                own += step * _step_coefficients(per_rater(annotations, values >= level) / volume)
            mean, square = (per_rater(annotations, values**power) / volume for power in (1, 2))
            variance += square - mean**2
        return cls(coefficients / np.sqrt(variance.clip(1e-12))[:, None], volume)

    def latent(self, correlations: Floats, one: Mask, other: Mask) -> Floats:
        """Return the polychoric correlations behind these mean correlations of two sets."""
        weighted = self.coefficients * self.volume[:, None]
        both = one & other  # nobody is paired with themselves
        products = weighted[:, one].sum(1) * weighted[:, other].sum(1)
        products -= (weighted[:, both] ** 2).sum(1)
        pairs = self.volume[one].sum() * self.volume[other].sum() - (self.volume[both] ** 2).sum()
        curve = _GRID[:, None] ** _POWERS @ products.sum(0) / pairs
        return np.interp(correlations, np.maximum.accumulate(curve), _GRID)


def _step_coefficients(rates: Floats) -> Floats:
    """Return the Hermite coefficients of a step that a normal value passes at these rates."""
    threshold = -ndtri(rates.clip(1e-12, 1 - 1e-12))[:, None]
    density = np.exp(-(threshold**2) / 2) / np.sqrt(2 * np.pi)
    return density * eval_hermitenorm(_POWERS - 1, threshold) / np.sqrt(factorial(_POWERS))
