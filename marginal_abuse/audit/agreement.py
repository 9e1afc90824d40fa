"""How far votes agree: over the whole crowd, and each vote with the others on its item."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

from marginal_abuse.data.annotations import Annotations

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

_MOST_CLASSES = 5  # that stand for a vote in a correlation


def krippendorff_alpha(annotations: Annotations) -> float | None:
    """Krippendorff's alpha: 1 − observed / expected disagreement. It is ordinal for grades.

    None if no item has two votes, or if all such votes are for one class.
    """
    counts = annotations.class_counts()
    counts = counts[counts.sum(axis=1) > 1].astype(np.float64)
    sizes, totals = counts.sum(axis=1), counts.sum(axis=0)
    if np.count_nonzero(totals) < 2:
        return None
    ranks = totals.cumsum() - totals / 2  # the ordinal distance is the squared gap between these

    def disagreement(tallies: Floats) -> Floats:
        """The sum of the distances over all pairs of votes, up to a constant factor."""
        size = tallies.sum(axis=-1)
        if annotations.ordered:
            return size * (tallies @ ranks**2) - (tallies @ ranks) ** 2
        return size**2 - (tallies**2).sum(axis=-1)

    observed = (disagreement(counts) / (sizes - 1)).sum()
    return float(1 - (totals.sum() - 1) * observed / disagreement(totals))


@dataclass(frozen=True, eq=False)
class Others:
    """For each vote, what the other trusted raters said of the same item.

    A rater's own vote is left out, or a rater who works alone would agree with everyone.

    Attributes:
        annotations: The votes.
        trusted: For each vote, whether other votes are compared with it.
        counts: The trusted votes for each class, as [items, classes].
        size: For each vote, the number of other trusted votes on its item.
    """

    annotations: Annotations
    trusted: Mask
    counts: Ints
    size: Ints

    @classmethod
    def among(cls, annotations: Annotations, trusted_raters: Mask) -> "Others":
        trusted = trusted_raters[annotations.rater_index]
        shape = (annotations.n_items, annotations.n_classes)
        cells = annotations.item_index.astype(np.int64) * shape[1] + annotations.label_index
        counts = np.bincount(cells[trusted], minlength=shape[0] * shape[1]).reshape(shape)
        size = counts.sum(axis=1)[annotations.item_index] - trusted
        return cls(annotations, trusted, counts, size)

    def votes_for(self, label: int) -> Ints:
        """For each vote, how many of the others chose this class."""
        own = self.trusted & (self.annotations.label_index == label)
        return self.counts[self.annotations.item_index, label] - own

    def total(self, power: int = 1) -> Ints:
        """For each vote, the sum of the others' grades, counted from 0, or of their squares."""
        votes = self.annotations
        values = np.arange(votes.n_classes) ** power
        return (self.counts @ values)[votes.item_index] - self.trusted * values[votes.label_index]

    def majority(self) -> Ints:
        """For each vote, the others' commonest class or median grade; -1 for a tie or no others."""
        if self.annotations.ordered:
            below, lower, upper = np.zeros((3, len(self.size)), dtype=np.int64)
            for label in range(self.annotations.n_classes - 1):
                below += self.votes_for(label)
                lower += 2 * below < self.size
                upper += 2 * below <= self.size
            return np.where((lower == upper) & (self.size > 0), upper, -1)
        winner = np.full(len(self.size), -1)
        most = np.zeros(len(self.size), dtype=np.int64)
        for label in range(self.annotations.n_classes):
            count = self.votes_for(label)
            winner[count == most] = -1
            winner[count > most] = label
            np.maximum(most, count, out=most)
        return winner


def per_rater(annotations: Annotations, values: NDArray[np.generic]) -> Floats:
    """Sum one value a vote over each rater's votes."""
    sums = np.bincount(annotations.rater_index, values.astype(np.float64), annotations.n_raters)
    return sums.astype(np.float64)


def uses_one_class(annotations: Annotations) -> Mask:
    """Which raters gave every item the same label."""
    last = np.zeros(annotations.n_raters, dtype=np.int32)
    last[annotations.rater_index] = annotations.label_index
    return per_rater(annotations, annotations.label_index != last[annotations.rater_index]) == 0


def vote_features(annotations: Annotations, among: Mask) -> list[np.ndarray]:
    """Votes as numbers from 0 to 1: their height on a scale, or each common class, in turn."""
    labels = annotations.label_index
    if annotations.ordered:
        return [labels / max(annotations.n_classes - 1, 1)]
    volume = np.bincount(labels[among], minlength=annotations.n_classes)
    classes = np.argsort(-volume, kind="stable")[: 1 if len(volume) <= 2 else _MOST_CLASSES]
    return [labels == k for k in classes]


def divide_or_nan(part: Floats, whole: Floats) -> Floats:
    return np.divide(part, whole, out=np.full(np.shape(part), np.nan), where=whole != 0)


def share_with_interval(name: str, hits: Floats, total: Floats) -> dict[str, np.ndarray]:
    """A share and its exact (Clopper-Pearson) 95% interval, as three columns."""
    low = np.where(hits > 0, betaincinv(hits, total - hits + 1, 0.025), 0)
    high = np.where(hits < total, betaincinv(hits + 1, total - hits, 0.975), 1)
    low, high = (np.where(total > 0, end, np.nan) for end in (low, high))
    return {name: divide_or_nan(hits, total), f"{name}_low": low, f"{name}_high": high}
