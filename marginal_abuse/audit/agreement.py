"""How far votes agree: over the whole crowd, with the others on their item, and with experts."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.special import bdtr

from marginal_abuse.data.annotations import Annotations
from marginal_abuse.stats.bounds import clopper_pearson, effective_counts

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Row = dict[str, Any]  # a row of a table, or an object in audit.json

_MOST_CLASSES = 5  # that stand for a vote in a correlation


def krippendorff_alpha(annotations: Annotations) -> float | None:
    """Return Krippendorff's alpha: 1 − observed / expected disagreement, ordinal for grades.

    It is None if no item has two votes, or if all such votes are for one class.
    """
    counts = annotations.class_counts()
    counts = counts[counts.sum(axis=1) > 1].astype(np.float64)
    sizes, totals = counts.sum(axis=1), counts.sum(axis=0)
    if np.count_nonzero(totals) < 2:
        return None
    ranks = totals.cumsum() - totals / 2  # the ordinal distance is the squared gap between these

    def disagreement(tallies: Floats) -> Floats:
        """Return the sum of the distances over all pairs of votes, up to a constant factor."""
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
        """Return each vote's others, among the raters whom this mask trusts."""
        trusted = trusted_raters[annotations.rater_index]
        counts = per_item_and_class(annotations, trusted).astype(np.int64)
        size = counts.sum(axis=1)[annotations.item_index] - trusted
        return cls(annotations, trusted, counts, size)

    def votes_for(self, label: int) -> Ints:
        """Return, for each vote, how many of the others chose this class."""
        own = self.trusted & (self.annotations.label_index == label)
        return self.counts[self.annotations.item_index, label] - own

    def total(self, power: int = 1) -> Ints:
        """Return, for each vote, the sum of the others' grades (from 0) to this power."""
        votes = self.annotations
        values = np.arange(votes.n_classes) ** power
        return (self.counts @ values)[votes.item_index] - self.trusted * values[votes.label_index]

    def majority(self) -> Ints:
        """Return, for each vote, the others' majority or median: -1 for a tie or no others."""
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
    """Return each rater's sum of these values, of which there is one a vote."""
    sums = np.bincount(annotations.rater_index, values.astype(np.float64), annotations.n_raters)
    return sums.astype(np.float64)


def per_item_and_class(annotations: Annotations, weights: NDArray[Any]) -> Floats:
    """Return the sums of the votes' weights, as [items, classes]."""
    n_items, n_classes = annotations.n_items, annotations.n_classes
    cells = annotations.item_index.astype(np.int64) * n_classes + annotations.label_index
    return np.bincount(cells, weights, n_items * n_classes).reshape(n_items, n_classes) * 1.0


def uses_one_class(annotations: Annotations) -> Mask:
    """Return which raters gave every item the same label."""
    last = np.zeros(annotations.n_raters, dtype=np.int32)
    last[annotations.rater_index] = annotations.label_index
    return per_rater(annotations, annotations.label_index != last[annotations.rater_index]) == 0


def vote_features(annotations: Annotations, among: Mask) -> list[np.ndarray]:
    """Return the votes as numbers from 0 to 1: their height on a scale, or each class in turn.

    The classes are those that are commonest `among` some of the votes.
    """
    labels = annotations.label_index
    if annotations.ordered:
        return [labels / max(annotations.n_classes - 1, 1)]
    volume = np.bincount(labels[among], minlength=annotations.n_classes)
    classes = np.argsort(-volume, kind="stable")[: 1 if len(volume) <= 2 else _MOST_CLASSES]
    return [labels == k for k in classes]


def divide_or_nan(part: Floats, whole: Floats) -> Floats:
    """Return the quotients, with NaN and no warning where `whole` is 0."""
    return np.divide(part, whole, out=np.full(np.shape(part), np.nan), where=whole != 0)


def share_with_interval(name: str, hits: Any, total: Any) -> dict[str, np.ndarray]:
    """Return a share and its Clopper-Pearson 95% interval as three columns, NaN if no total."""
    low, high = np.where(total > 0, clopper_pearson(hits, total, 0.975), np.nan)
    return {name: divide_or_nan(hits, total), f"{name}_low": low, f"{name}_high": high}


@dataclass(frozen=True, eq=False)
class Gold:
    """The experts' labels, kept apart from the votes that are measured against them.

    Intervals and tests count the items of one split unit as one witness, as they err together.

    Attributes:
        votes: All the votes, with no gold labels in them.
        classes: Each item's gold class, or -1 if it has none.
        units: Each item's split unit.
    """

    votes: Annotations
    classes: Ints
    units: Ints

    def describe(self) -> Row:
        """Return the `gold` part of audit.json."""
        votes, known = self.votes, self.classes >= 0
        counts = np.bincount(self.classes[known], minlength=votes.n_classes)
        return {
            "n_items": int(known.sum()),
            "n_units": len(np.unique(self.units[known])),
            "n_by_class": dict(zip(votes.classes, counts.tolist(), strict=True)),
            "commonest_class_accuracy": float(counts.max() / counts.sum()),
            "one_vote": self._rates(votes.item_index, votes.label_index).row(0, named=True),
            "majority": self._rates(np.arange(votes.n_items), votes.majority()).row(0, named=True),
        }

    def judge_raters(self) -> pl.DataFrame:
        """Return one row a rater, in the order of `votes.raters`."""
        votes = self.votes
        rates = self._rates(votes.item_index, votes.label_index, votes.rater_index)
        return rates.select(pl.all().name.prefix("gold_"))

    def judge_labels(self, labels: Ints) -> Row:
        """Return the rates of one label an item, and their sign test against majority vote."""
        gain = (labels == self.classes).astype(int) - (self.votes.majority() == self.classes)
        by_unit = np.bincount(self.units, gain)
        wins, losses = int((by_unit > 0).sum()), int((by_unit < 0).sum())
        return self._rates(np.arange(len(labels)), labels).row(0, named=True) | {
            "n_mended": int((gain > 0).sum()),
            "n_spoilt": int((gain < 0).sum()),
            "p": min(1.0, 2 * float(bdtr(min(wins, losses), wins + losses, 0.5))),
        }

    def _rates(self, items: Any, labels: Any, raters: Any = None) -> pl.DataFrame:
        """Return how often these answers match the experts': a row a rater, or one in all."""
        owners = np.zeros(len(items), dtype=np.int32) if raters is None else raters
        truth, n_rows = self.classes[items], owners.max() + 1
        answers = pl.DataFrame({"owner": owners, "unit": self.units[items]})
        among, hits = {"accuracy": truth >= 0}, {"within_one": abs(labels - truth) <= 1}
        if self.votes.ordered:
            among["within_one"] = truth >= 0
        if self.votes.is_binary:
            among |= {"sensitivity": truth == 1, "specificity": truth == 0}
        columns = {
            "n": np.bincount(owners[truth >= 0], minlength=n_rows),
            "n_right": np.bincount(owners[labels == truth], minlength=n_rows),
        }
        for name, chosen in among.items():
            marked = answers.with_columns(hit=hits.get(name, labels == truth))
            cells = marked.filter(chosen).group_by("owner", "unit").agg(pl.sum("hit"), pl.len())
            owner, _, h, t = cells.cast(pl.Int64).to_numpy().T
            sums = (np.bincount(owner, v, n_rows) for v in (h, t, h * h, h * t, t * t))
            with np.errstate(invalid="ignore"):  # a rater may have seen no such item
                columns |= share_with_interval(name, *effective_counts(*sums))
        return pl.DataFrame(columns).fill_nan(None)
