"""The share of positives in traffic, and a model's precision and recall there, from a few labels.

Texts are drawn by priority sampling (Duffield, Lund and Thorup, 2007), so each has a known chance.
The answers are post-stratified into *bands* of neighbouring score bins. Scores only decide where to
look and what to pool, so a useless model widens the intervals and biases nothing.

Intervals come from a Bayesian bootstrap of the texts that were not drawn. Each end assumes one
more answer, in the band where it does the most harm. For a simple random sample, that is Clopper
and Pearson's interval. A normal interval would be too narrow where positives are rare.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from marginal_abuse.stats.metrics import Labels, Mask, Scores

_DOUBT = 0.7  # above Neyman's 0.5, since a model overstates small probabilities in mild traffic
_LEAST_WEIGHT = 0.8  # against an average doubt, so that no chance is small whatever the model says
_FLAGGED = 0.2  # about this share of the sample is flagged, even if flags are rare
_BAND = 20  # the least answers that set a band's rate
_DRAWS = 2000


class Estimate(NamedTuple):
    """A share and its interval. The value is None if the answers say nothing about it."""

    value: float | None
    low: float
    high: float


def sampling_weights(sizes: Scores, middles: Scores, cuts: Sequence[int]) -> Scores:
    """Return how strongly to sample each score bin. Over the traffic, the weights average 1.

    Args:
        sizes: The traffic's texts in each bin.
        middles: The probability in the middle of each bin.
        cuts: For each threshold, the first bin that it flags.
    """
    doubt = (middles * (1 - middles)) ** _DOUBT
    weights = np.maximum(doubt / np.average(doubt, weights=sizes), _LEAST_WEIGHT)
    for cut in cuts:
        weights[cut:] = weights[cut:].clip(_FLAGGED * sizes.sum() / max(sizes[cut:].sum(), 1))
    return weights / np.average(weights, weights=sizes)


def chances_among(weights: Scores, priorities: Scores, n: int) -> Scores:
    """Return each text's chance of being among the first `n`, which are the sample.

    A text's priority is a random number from 0 to 1, divided by its weight. `priorities` holds the
    traffic's lowest, ascending: all of them, or more than `n`.
    """
    return np.minimum(weights * priorities[n], 1) if n < len(priorities) else np.ones(len(weights))


@dataclass(frozen=True)
class WeightedSample:
    """The texts that were drawn from some traffic, with their answers on one decision.

    Attributes:
        sizes: The traffic's texts in each score bin, with their repeats.
        middles: The probability in the middle of each bin.
        cuts: For each threshold, the first bin that it flags.
        bins: Each drawn text's bin.
        counts: How often it occurs in the traffic.
        chances: Its chance of being drawn.
        labels: 1, 0, or NaN if it has no answer. The intervals allow for either answer there.
    """

    sizes: Scores
    middles: Scores
    cuts: Sequence[int]
    bins: Labels
    counts: Scores
    chances: Scores
    labels: Scores

    def estimates(self, confidence: float = 0.95) -> tuple[Estimate, list[dict[str, Estimate]]]:
        """Return the prevalence, and a dict of `precision` and `recall` for each of `cuts`."""
        starts = self._band_starts()
        rng = np.random.default_rng(0)
        bands = [self._positives(*ends, rng) for ends in pairwise([*starts, len(self.sizes)])]
        likeliest, draws = (np.stack(part, axis=-1) for part in zip(*bands, strict=True))

        def estimate(figure: Callable[[Scores], Scores], rises: Mask) -> Estimate:
            """Return a figure of the bands' positives, which `rises` or falls with each band's."""
            ends = []
            for end, level in enumerate([(1 - confidence) / 2, (1 + confidence) / 2]):
                usual, padded = np.where(rises, draws[end], draws[1 - end])
                tried = np.where(np.eye(len(starts), dtype=bool)[:, None], padded, usual)
                values = np.nan_to_num(figure(tried), nan=end)
                ends.append(np.quantile(values, level, axis=1))
            low, high = float(ends[0].min()), float(ends[1].max())
            value = float(np.clip(figure(likeliest), low, high))
            return Estimate(value if high - low < 1 and not np.isnan(value) else None, low, high)

        def at(cut: int) -> dict[str, Estimate]:
            """Return the precision and recall of the bins from `cut` up."""
            flagged = np.array(starts) >= cut
            return {
                "precision": estimate(lambda n: n @ flagged / self.sizes[cut:].sum(), flagged),
                "recall": estimate(lambda n: n @ flagged / n.sum(axis=-1), flagged),
            }

        with np.errstate(invalid="ignore"):  # nothing is flagged, or nothing is positive
            every = np.ones(len(starts), dtype=bool)
            prevalence = estimate(lambda n: n.sum(axis=-1) / self.sizes.sum(), every)
            return prevalence, [*map(at, self.cuts)]

    def _band_starts(self) -> list[int]:
        """Return each band's first bin. No band crosses a threshold."""
        drawn = np.bincount(self.bins[self.chances < 1], minlength=len(self.sizes))
        starts = []
        for first, end in pairwise(sorted({0, *self.cuts, len(drawn)})):
            starts.append(first)
            for k in range(first, end):
                if min(drawn[starts[-1] : k].sum(), drawn[k:end].sum()) >= _BAND:
                    starts.append(k)
        return starts

    def _positives(self, first: int, end: int, rng: np.random.Generator) -> tuple[float, Scores]:
        """Return how many texts are positive in the bins from `first` to `end`, and draws of that.

        The draws are [2, 2, draws]: with all that is unknown as 0 or as 1, and without or with the
        one further answer.
        """
        inside = (first <= self.bins) & (self.bins < end)
        counts, chances, labels = self.counts[inside], self.chances[inside], self.labels[inside]
        rest = self.sizes[first:end].sum() - counts.sum()
        answered = ~np.isnan(labels)
        weights = counts / chances
        # Each drawn text stands for 1 / chance - 1 others, or for fewer in another sample.
        others = rng.gamma(1 - chances, weights, (_DRAWS, len(weights)))
        heaviest = weights[chances < 1].max(initial=1)
        further = np.outer([1e-100, heaviest], rng.exponential(size=_DRAWS))
        draws = []
        for unknown in (0, 1):
            known = np.where(answered, labels, unknown)
            rates = (others @ known + further * unknown) / (others.sum(axis=1) + further)
            draws.append(counts @ known + np.round(rest * rates))
        stands_for = (weights - counts + 1e-9)[answered]
        rate = self.middles[first:end].mean()  # only for a band with no answer
        if answered.any():
            rate = np.average(labels[answered], weights=stands_for)
        return rest * rate + counts @ np.where(answered, labels, rate), np.array(draws)
