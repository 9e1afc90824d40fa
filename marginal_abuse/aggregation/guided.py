"""A label model for votes that come with a guess at each item, such as a text model makes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from marginal_abuse.aggregation.base import Floats, hard_labels, overturned
from marginal_abuse.aggregation.bayesian import StackedModel
from marginal_abuse.aggregation.matrices import log, normalise
from marginal_abuse.aggregation.scale import Scale, ScaleFitter
from marginal_abuse.data.annotations import BINARY, Annotations

# The rest always stays with the votes, whose model knows which classes each rater confuses.
MOST_TRUST = 0.85
LEAST_Z = 2.5  # standard errors by which the guesses must beat the class rates


@dataclass(frozen=True, eq=False)
class Guided:
    """trust · P(class | votes, guess) + (1 − trust) · P(class | votes).

    Attributes:
        crowd: The model of the votes alone.
        scales: One for yes/no or grades, and otherwise one for each class against the rest.
            None at all if the guesses are not trusted.
        trust: The weight of the scales.
    """

    crowd: StackedModel
    scales: Sequence[Scale] = ()
    trust: float = 0.0

    @classmethod
    def fit(
        cls,
        annotations: Annotations,
        crowd: StackedModel,
        guesses: Floats,
        units: NDArray[np.int64],
        n_iter: int,
    ) -> "Guided":
        """Give the guesses as much trust as they have earned.

        They may change one label for each unit of log-likelihood by which they predict the votes
        better than the class rates do. A change back to the vote's own label is free.

        Args:
            annotations: The votes.
            crowd: The Bayesian model, fitted on them.
            guesses: [items, classes], each made without that item's votes.
            units: Items with the same number are no independent evidence.
            n_iter: The most steps for each scale.
        """
        evidence = _evidence(annotations, guesses, units)
        if not evidence:
            return cls(crowd)
        scales = [ScaleFitter(*side).fit(n_iter) for side in _sides(annotations, guesses)]
        alone = crowd.predict_proba(annotations)
        guided = cls(crowd, scales, 1.0).predict_proba(annotations, guesses)
        labels = hard_labels(alone, annotations.ordered)
        for trust in np.linspace(MOST_TRUST, 0, 17, endpoint=False).tolist():
            mixed = alone + trust * (guided - alone)
            changed = hard_labels(mixed, annotations.ordered) != labels
            if (changed & overturned(annotations, mixed)).sum() <= evidence:
                return cls(crowd, scales, trust)
        return cls(crowd)

    def predict_proba(self, annotations: Annotations, guesses: Floats) -> Floats:
        alone = self.crowd.predict_proba(annotations)
        if not self.trust:
            return alone
        sides = zip(self.scales, _sides(annotations, guesses), strict=True)
        each = [scale.predict_proba(*side) for scale, side in sides]
        guided = each[0] if len(each) == 1 else normalise(np.stack(each)[..., 1].T)
        return self.crowd.with_gold(annotations, alone + self.trust * (guided - alone))


def _sides(annotations: Annotations, guesses: Floats) -> Iterator[tuple[Annotations, Floats]]:
    """The votes and guesses for each scale."""
    if annotations.ordered or annotations.n_classes == 2:
        yield annotations, guesses
        return
    for k, guess in enumerate(guesses.T):
        is_k = (annotations.label_index == k).astype(np.int32)
        yield replace(annotations, classes=BINARY, label_index=is_k), np.c_[1 - guess, guess]


def _evidence(annotations: Annotations, guesses: Floats, units: NDArray[np.int64]) -> float:
    """The guesses' log-likelihood above the class rates', or 0 if chance could explain it."""
    shares = annotations.class_shares()
    gains = np.bincount(units, (shares * (log(guesses) - log(shares.mean(axis=0)))).sum(axis=1))
    if gains.sum() <= LEAST_Z * gains.std() * len(gains) ** 0.5:
        return 0.0
    return float(gains.sum())
