"""How alike raters' impressions are, once their thresholds are allowed for.

Two raters with the very same impression of each item still correlate poorly if one says yes to 5%
of the items and the other to 20%. The polychoric correlation is free of that: it is the correlation
ρ of normal impressions that would give the votes' correlation at the raters' own thresholds. By
Mehler's formula, the votes' correlation is Σ ρᵏ · aₖ · bₖ, where a and b are the two raters'
coefficients in Hermite polynomials.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from marginal_abuse.audit.agreement import Floats, Mask, per_rater, vote_features
from marginal_abuse.data.annotations import Annotations

_POWERS = np.arange(1, 101)
_GRID = np.linspace(-1, 1, 401)


@dataclass(frozen=True, eq=False)
class Thresholds:
    """Each rater's Hermite coefficients, as [features, raters, powers], and number of votes."""

    coefficients: Floats
    volume: Floats

    @classmethod
    def of(cls, annotations: Annotations) -> "Thresholds":
        volume = annotations.votes_per_rater().astype(np.float64)
        features = vote_features(annotations, np.ones(annotations.n_votes, dtype=bool))
        coefficients = np.zeros((len(features), annotations.n_raters, len(_POWERS)))
        variance = np.zeros(annotations.n_raters)
        for own, feature in zip(coefficients, features, strict=True):
            values = feature.astype(np.float64)
            levels = np.unique(values)
            for level, step in zip(levels[1:], np.diff(levels), strict=True):
                own += step * _of_step(per_rater(annotations, values >= level) / volume)
            mean, square = (per_rater(annotations, values**power) / volume for power in (1, 2))
            variance += square - mean**2
        return cls(coefficients / np.sqrt(variance.clip(1e-12))[:, None], volume)

    def latent(self, correlations: Floats, one: Mask, other: Mask) -> Floats:
        """The polychoric correlations that give these mean correlations of two sets of raters."""
        weighted = self.coefficients * self.volume[:, None]
        both = one & other  # nobody is paired with themselves
        products = weighted[:, one].sum(1) * weighted[:, other].sum(1)
        products -= (weighted[:, both] ** 2).sum(1)
        pairs = self.volume[one].sum() * self.volume[other].sum() - (self.volume[both] ** 2).sum()
        curve = _GRID[:, None] ** _POWERS @ products.sum(0) / pairs
        return np.interp(correlations, np.maximum.accumulate(curve), _GRID)


def _of_step(rates: Floats) -> Floats:
    """The coefficients of "the impression is above a threshold", which holds at these rates."""
    threshold = -ndtri(rates.clip(1e-12, 1 - 1e-12))
    before, term = np.zeros(len(rates)), np.exp(-(threshold**2) / 2) / np.sqrt(2 * np.pi)
    terms = []
    for power in _POWERS:
        terms.append(term / np.sqrt(power))
        before, term = term, (threshold * term - np.sqrt(power - 1) * before) / np.sqrt(power)
    return np.column_stack(terms)
