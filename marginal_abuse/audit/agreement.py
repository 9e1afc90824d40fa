"""How far votes agree: over the whole crowd, with the others on their item, and with experts."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.sparse import csr_array
from scipy.special import bdtr

from marginal_abuse.data.annotations import Annotations, Floats, Ints, Mask
from marginal_abuse.stats.bounds import clopper_pearson, effective_counts
from marginal_abuse.stats.metrics import Figures

_MOST_CLASSES = 5  # that stand for a vote in a correlation


def krippendorff_alpha(annotations: Annotations) -> float | None:
    """Return Krippendorff's alpha: 1 − observed / expected disagreement, ordinal for grades.

    It is None if no item has two votes, or if all such votes are for one class.
    """
    counts = annotations.class_counts()
    counts = counts[counts.sum(axis=1) > 1]
    totals = counts.sum(axis=0)
    if np.count_nonzero(totals) < 2:
        return None
    distance = 1 - np.eye(len(totals))
    if annotations.ordered:
        ranks = totals.cumsum() - totals / 2
        distance = (ranks[:, None] - ranks) ** 2
    observed = np.vecdot(counts @ distance, counts) / (counts.sum(axis=1) - 1)
    return float(1 - (totals.sum() - 1) * observed.sum() / (totals @ distance @ totals))


class Others:
    """For each vote, what the other trusted raters said of the same item.

    A rater's own vote is left out, or a rater who works alone would agree with everyone.

    Args:
        annotations: The votes.
        trusted_raters: Whom the votes are compared with. By default, everyone.

    Attributes:
        trusted: For each vote, whether other votes are compared with it.
        size: For each vote, the number of other trusted votes on its item.
        shared: For each vote, whether there are any.
        n_shared: For each rater, the number of such votes.
    """

    def __init__(self, annotations: Annotations, trusted_raters: Mask | bool = True) -> None:
        self.annotations = annotations
        self.trusted = np.full(annotations.n_raters, trusted_raters)[annotations.rater_index]
        self.size = self.total(1)
        self.shared = self.size > 0
        self.n_shared = annotations.sum_by_rater(self.shared)

    def total(self, values: np.ndarray | int) -> Floats:
        """Return, for each vote, the sum of `values` over the other trusted votes on its item.

        `values` has a number for each vote, or one for all.
        """
        items = self.annotations.item_index
        counted = np.where(self.trusted, values, 0.0)
        return np.bincount(items, counted).astype(float)[items] - counted

    def majority(self) -> Ints:
        """Return, for each vote, the position of the others' majority class or median grade.

        It is -1 for a tie, or if there are no others.
        """
        votes = self.annotations
        winner = np.full(votes.n_votes, -1)
        most = np.zeros(votes.n_votes)
        for label in range(votes.n_classes):
            # The median is the grade with the least total distance to the votes.
            distance = abs(votes.label_index - label)
            support = self.total(votes.n_classes - distance if votes.ordered else distance == 0)
            winner[support == most] = -1
            winner[support > most] = label
            most = np.maximum(most, support)
        return winner


def uses_one_class(annotations: Annotations) -> Mask:
    """Return a mask of the raters who gave every item the same label."""
    last = np.zeros(annotations.n_raters)
    last[annotations.rater_index] = annotations.label_index
    return annotations.sum_by_rater(annotations.label_index != last[annotations.rater_index]) == 0


def vote_features(annotations: Annotations, among: Mask | slice = slice(None)) -> np.ndarray:
    """Return the votes as numbers from 0 to 1, as [features, votes].

    Grades have one feature, the vote's height on the scale. Otherwise a feature says whether the
    vote is for one class. The classes are those commonest in the votes that `among` marks.
    """
    labels = annotations.label_index
    if annotations.ordered:
        return labels[None] / max(annotations.n_classes - 1, 1)
    volume = np.bincount(labels[among], minlength=annotations.n_classes)
    classes = np.argsort(-volume, kind="stable")[: 1 if len(volume) <= 2 else _MOST_CLASSES]
    return labels == classes[:, None]


def z_scores(annotations: Annotations, among: Mask, prior_votes: float) -> Floats:
    """Return `vote_features`, standardised within each rater so that strictness plays no part.

    The shape is [features, votes]. A rater's mean and spread are those of their votes that `among`
    marks, and of `prior_votes` imagined votes like the crowd's.
    """
    size = (annotations.sum_by_rater(among) + prior_votes).clip(1)

    def mean(values: Floats) -> Floats:
        """Return, for each vote, its rater's mean of `values`, shrunk towards the crowd's."""
        total = annotations.sum_by_rater(values * among) + prior_votes * values.mean()
        return (total / size)[annotations.rater_index]

    centred = np.array([values - mean(values) for values in vote_features(annotations, among)])
    return centred / np.sqrt(mean((centred**2).sum(axis=0)) + 1e-12)


def divide_or_nan(part: Floats, whole: Floats) -> Floats:
    """Return the quotients, with NaN and no warning where `whole` is 0."""
    return part / np.where(whole, whole, np.nan)


def share_with_interval(name: str, hits: np.ndarray, total: np.ndarray) -> dict[str, np.ndarray]:
    """Return `hits / total` as `name`, with its 95% interval as `<name>_low` and `<name>_high`.

    The interval is Clopper and Pearson's. All three are NaN where the total is 0.
    """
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

    def describe(self) -> Figures:
        """Return the `gold` part of audit.json: the gold items, and how well the votes match them.

        `n_items`, `n_units` and `n_by_class` count them. `commonest_class_accuracy` is that of
        always giving their commonest class. `one_vote` and `majority` each hold a row of `_rates`.
        """
        votes = self.votes
        known = self.classes >= 0
        counts = np.bincount(self.classes[known], minlength=votes.n_classes)
        return {
            "n_items": int(known.sum()),
            "n_units": len(np.unique(self.units[known])),
            "n_by_class": dict(zip(votes.classes, counts.tolist(), strict=True)),
            "commonest_class_accuracy": float(counts.max() / counts.sum()),
            "one_vote": self._rates(votes.label_index, votes.item_index).row(0, named=True),
            "majority": self._rates(votes.majority()).row(0, named=True),
        }

    def judge_raters(self) -> pl.DataFrame:
        """Return each rater's `_rates` as `gold_*` columns, in the order of `votes.raters`."""
        votes = self.votes
        rates = self._rates(votes.label_index, votes.item_index, votes.rater_index)
        return rates.select(pl.all().name.prefix("gold_"))

    def judge_labels(self, labels: Ints) -> Figures:
        """Return the `_rates` of these labels, one for each item, and how they beat the majority.

        `n_mended` counts the items that only they get right, and `n_spoilt` those that only the
        majority does. `p` is from a two-sided sign test over the units.
        """
        gain = (labels == self.classes).astype(int) - (self.votes.majority() == self.classes)
        by_unit = np.bincount(self.units, gain)
        wins = (by_unit > 0).sum()
        losses = (by_unit < 0).sum()
        return self._rates(labels).row(0, named=True) | {
            "n_mended": int((gain > 0).sum()),
            "n_spoilt": int((gain < 0).sum()),
            "p": min(1.0, 2 * float(bdtr(min(wins, losses), wins + losses, 0.5))),
        }

    def _rates(
        self,
        labels: np.ndarray,
        items: np.ndarray | slice = slice(None),
        raters: np.ndarray | int = 0,
    ) -> pl.DataFrame:
        """Return how often these answers match the experts', with a row for each of their raters.

        `labels`, `items` and `raters` give each answer's class, item and rater, as positions. By
        default there is one answer an item, and all count as one rater's.

        The columns are `n` (answers on gold items), `n_right` and, each with `_low` and `_high`,
        `accuracy`, `within_one` for grades, and `sensitivity` and `specificity` for yes/no.
        """
        truth = self.classes[items]
        units = self.units[items]
        rows = np.full(len(labels), raters)

        def tally(chosen: Mask) -> csr_array:
            """Return how many of the chosen answers each rater gave, as [raters, units]."""
            cells = rows[chosen], units[chosen]
            return csr_array((chosen[chosen], cells), (rows.max() + 1, units.max() + 1), int)

        right = labels == truth
        known = truth >= 0
        shares = {"accuracy": (right, known)}
        if self.votes.ordered:
            shares["within_one"] = abs(labels - truth) <= 1, known
        if self.votes.is_binary:
            shares |= {"sensitivity": (right, truth == 1), "specificity": (right, truth == 0)}
        columns = {"n": tally(known).sum(axis=1), "n_right": tally(right).sum(axis=1)}
        for name, (hit, among) in shares.items():
            hits = tally(hit & among)
            total = tally(among)
            sums = (
                counts.sum(axis=1)
                for counts in (hits, total, hits * hits, hits * total, total * total)
            )
            with np.errstate(invalid="ignore"):  # a rater may have seen no such item
                columns |= share_with_interval(name, *effective_counts(*sums))
        return pl.DataFrame(columns).fill_nan(None)
