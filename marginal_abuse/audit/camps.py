"""Find camps: sets of raters who share a view, as the votes alone show. Reports call them groups.

If all raters see one truth through their own noise and strictness, the correlation of two raters
is a product: r(a, b) = loading(a) · loading(b). For any two sets of raters, then,

    likeness = r(between the sets) / √(r(within one) · r(within the other)) = 1

however good either set is. Camps with different views have a likeness below 1. A split is proposed
on half of the items and must hold on the other half, so that the search cannot fit one to chance.

A rater's loading is how closely their votes follow a view. The two sets of a split are its sides,
each a mask over the raters. Raters who copy each other, or who misread the guidelines in the same
way, form a camp too.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh
from scipy.special import eval_hermitenorm, factorial, ndtri

from marginal_abuse.aggregation.confusion import PairSums, rater_matrix
from marginal_abuse.audit.agreement import Others, divide_or_nan, vote_features, z_scores
from marginal_abuse.data.annotations import Annotations, Floats, Ints, Mask

MIN_VOTES = 30  # on shared items; fewer cannot place a rater
MAX_LIKENESS = 0.8
MIN_LIKENESS = -0.5  # below this, one side has swapped the labels
_SURE = 3.0  # standard errors
_MAX_LATENT_LIKENESS = 0.9
_LATENT_SURE = 2.5
_MOST_CAMPS = 8
_BLOCKS = 40  # of items, for the jackknife

_POWERS = np.arange(1, 101)
_GRID = np.linspace(-1, 1, 401)


def find_camps(annotations: Annotations) -> Ints:
    """Return each rater's camp, or 0 if they are in none. Most crowds have no camps.

    Camps are numbered from 1, the one with the most votes first.
    """
    settled: list[Mask] = []
    pending = [np.full(annotations.n_raters, True)]
    while pending:
        members = pending.pop(0)
        room = len(settled) + len(pending) + 2 <= _MOST_CAMPS
        if sides := room and _split(annotations, members):
            pending += sides
        else:
            settled.append(members)
    if len(settled) == 1:
        return np.zeros(annotations.n_raters, dtype=int)
    volume = annotations.votes_per_rater()
    labels = annotations.sum_by_rater(annotations.label_index)
    settled.sort(key=lambda members: (-volume @ members, labels @ members))
    return np.arange(1, len(settled) + 1) @ settled


class _Votes(NamedTuple):
    """Sums over the items that two raters share. An item counts by its votes, not by its pairs.

    Attributes:
        products: Of their standardised votes, with an [items, raters] matrix for each feature.
        overlap: Of the items' weights.
    """

    products: PairSums
    overlap: PairSums

    def on(self, items: Mask) -> "_Votes":
        """Return the sums over some of the items."""
        return _Votes(*(PairSums(*(matrix[items] for matrix in sums.matrices)) for sums in self))


def _split(annotations: Annotations, members: Mask) -> tuple[Mask, Mask] | None:
    """Return these raters divided into two camps, or None if their votes do not bear that out."""
    if not (votes := _standardise(annotations, members)):
        return None
    half = np.random.default_rng(0).random(annotations.n_items) < 0.5
    proposal = votes.on(half)
    direction = _second_view(proposal)
    sides = _settle(proposal, (direction > 1e-9, direction < -1e-9))
    if not sides:
        return None
    likeness, error = _likeness(votes.on(~half), *sides)
    if not MIN_LIKENESS < likeness < min(MAX_LIKENESS, 1 - _SURE * error):
        return None
    sides = _settle(votes, sides, margin=2.0)
    if not sides:
        return None
    # On borderline items, strict raters agree with each other and so do lenient ones. That alone
    # is no difference of view, so the sides must also differ once their thresholds are allowed for.
    likeness, error = _likeness(votes, *sides, Polychoric(annotations))
    return sides if likeness < min(_MAX_LATENT_LIKENESS, 1 - _LATENT_SURE * error) else None


def _standardise(annotations: Annotations, members: Mask) -> _Votes | None:
    """Return the pair sums of the members who can be placed in a camp, or None if under four can.

    `members` is a mask over the raters. Placing one takes `MIN_VOTES` shared votes, not all alike.
    """
    others = Others(annotations, members)
    keep = others.trusted & others.shared
    scores = z_scores(annotations, keep, prior_votes=0)
    # A rater's squared scores add up to their number of votes, or to 0 if those never vary.
    placeable = annotations.sum_by_rater(keep * (scores**2).sum(axis=0)).round() >= MIN_VOTES
    if placeable.sum() < 4:
        return None
    keep &= placeable[annotations.rater_index]
    weight = keep / np.sqrt(Others(annotations, placeable).size.clip(1))
    return _Votes(
        PairSums(*(rater_matrix(annotations, weight * values) for values in scores)),
        PairSums(rater_matrix(annotations, weight)),
    )


def _second_view(votes: _Votes) -> Floats:
    """Return each rater's loading on the second factor, once one shared view is taken out.

    Its sign proposes the rater's side. All are 0 if no pattern stands out.
    """
    products, overlap = votes
    degree = overlap @ np.ones_like(overlap.diagonal)
    linked = degree > 1e-9
    loading = 0.5 * linked
    for _ in range(15):  # damped least squares
        loading = (loading + (products @ loading) / (overlap @ loading**2 + 1)) / 2
    scale = linked / np.sqrt(degree + 1)

    def residual(vector: Floats) -> Floats:
        """Return the vector times the scaled matrix of what the shared view leaves unexplained."""
        vector = scale * vector
        return scale * (products @ vector - loading * (overlap @ (loading * vector)))

    operator = LinearOperator((len(scale), len(scale)), residual, dtype=float)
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
    for needed in (0.0, 0.0, 0.0, margin):
        fits = []
        errors = []
        for side in sides:
            total = votes.products @ side
            weight = (votes.overlap @ side).clip(1e-9)
            within = total[side].sum() / max(weight[side].sum(), 1e-9)
            if within <= 0:
                return None
            fits.append(np.where(weight > 1e-6, total / weight / np.sqrt(within), np.nan))
            errors.append(np.sqrt(_chance_variance(votes, side) / within) / weight)
        lead = (fits[0] - fits[1]) / np.hypot(*errors)
        sides = (
            (lead > needed) & (fits[0] > _SURE * errors[0]),
            (-lead > needed) & (fits[1] > _SURE * errors[1]),
        )
        if min(map(np.sum, sides)) < 2:
            return None
    return sides


def _chance_variance(votes: _Votes, side: Mask) -> Floats:
    """Return the variance of each rater's sum of products with a side, if they voted at random."""
    [weights] = votes.overlap.matrices
    variances = []
    for scores in votes.products.matrices:
        entries = scores.tocoo()
        others = (scores @ side)[entries.row] - entries.data * side[entries.col]
        variances.append(np.bincount(entries.col, (weights.data * others) ** 2, len(side)))
    return np.mean(variances, axis=0) + 1e-9


def _likeness(
    votes: _Votes, one: Mask, other: Mask, polychoric: "Polychoric | None" = None
) -> tuple[float, float]:
    """Return two sides' likeness and its standard error, by a jackknife over blocks of items.

    With `polychoric`, it is the likeness of their impressions, not of their votes.
    """
    correlations = []
    for pair in ((one, other), (one, one), (other, other)):
        observed = divide_or_nan(*(_jackknife(sums, *pair) for sums in votes))
        correlations.append(polychoric.latent(observed, *pair) if polychoric else observed)
    between, *within = correlations
    if not (np.array(within) > 0).all():
        return 1.0, np.inf
    likeness = between / np.sqrt(within[0] * within[1])
    return float(likeness.mean()), float(np.sqrt((_BLOCKS - 1) * likeness.var()))


def _jackknife(sums: PairSums, one: Mask, other: Mask) -> Floats:
    """Return `_BLOCKS` totals of `sums` over pairs of raters, one from each of two sets.

    Each total leaves out another block of items.
    """
    products = [(m @ one) * (m @ other) - m.power(2) @ (one & other) for m in sums.matrices]
    by_item = np.sum(products, axis=0)
    blocks = np.random.default_rng(1).integers(_BLOCKS, size=len(by_item))
    return by_item.sum() - np.bincount(blocks, by_item, _BLOCKS)


class Polychoric:
    """How alike raters' impressions are, once their thresholds are allowed for.

    Two raters with the very same impression of each item still correlate poorly if one says yes to
    5% of the items and the other to 20%. The polychoric correlation is free of that: it is the
    correlation ρ of normal impressions that would give the votes' correlation at the raters' own
    thresholds. By Mehler's formula, the votes' correlation is Σ ρᵏ · aₖ · bₖ, where a and b are the
    two raters' coefficients in Hermite polynomials.

    Attributes:
        volume: Each rater's number of votes.
        weighted: Each rater's Hermite coefficients times that, as [features, raters, powers].
    """

    def __init__(self, annotations: Annotations) -> None:
        self.volume = volume = annotations.votes_per_rater()
        features = vote_features(annotations).astype(float)
        coefficients = np.zeros((len(features), len(volume), len(_POWERS)))
        variance = np.zeros(len(volume))
        for row, values in zip(coefficients, features, strict=True):
            for below, level in pairwise(np.unique(values)):
                rates = annotations.sum_by_rater(values >= level) / volume
                row += (level - below) * _step_coefficients(rates)
            mean, square = (annotations.sum_by_rater(values**power) / volume for power in (1, 2))
            variance += square - mean**2
        self.weighted = coefficients * (volume / np.sqrt(variance.clip(1e-12)))[:, None]

    def latent(self, correlations: Floats, one: Mask, other: Mask) -> Floats:
        """Return the polychoric correlations behind these mean correlations of two sets."""
        both = one & other  # nobody is paired with themselves
        products = (one @ self.weighted) * (other @ self.weighted) - both @ self.weighted**2
        pairs = (one @ self.volume) * (other @ self.volume) - both @ self.volume**2
        curve = _GRID[:, None] ** _POWERS @ products.sum(0) / pairs
        return np.interp(correlations, np.maximum.accumulate(curve), _GRID)


def _step_coefficients(rates: Floats) -> Floats:
    """Return the Hermite coefficients of each rater's threshold, as [raters, powers].

    The threshold is a step from 0 to 1, which a normal value passes at that rater's rate.
    """
    threshold = -ndtri(rates.clip(1e-12, 1 - 1e-12))[:, None]
    density = np.exp(-(threshold**2) / 2) / np.sqrt(2 * np.pi)
    return density * eval_hermitenorm(_POWERS - 1, threshold) / np.sqrt(factorial(_POWERS))
