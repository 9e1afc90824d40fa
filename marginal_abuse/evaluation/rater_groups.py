"""Compare groups of raters, such as age groups, on the same items.

A group is a sample of people, so its figures are as uncertain as it has few raters, however many
votes they cast. Every interval therefore resamples raters, by leaving out each in turn (a
jackknife), and a gap is tested by shuffling the backgrounds among the raters.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.special import stdtrit

from marginal_abuse.data import Annotations
from marginal_abuse.evaluation.anonymity import LEAST_RATERS, anonymous_groups, in_order
from marginal_abuse.evaluation.rater_effects import Floats, RaterEffects

Mask = NDArray[np.bool_]
Rows = dict[str, dict[str, Any]]  # by the group's name

_SHUFFLES = 1999
_HALF_WEIGHT = 10  # a rater with this many compared votes counts half in a gap
_RIDGE = 0.01


@dataclass(frozen=True, eq=False)
class Comparison:
    """What to compare between groups.

    Attributes:
        votes: The votes.
        compared: One number a vote, whose gap between groups is tested. With several, as there are
            for classes, each group gets the clearest gap, and `gap_class` is its key.
        means: Further figures by name, each the mean of one number a vote. NaN leaves a vote out.
        confidence: The level of the intervals.
    """

    votes: Annotations
    compared: Mapping[str | None, Floats]
    means: Mapping[str, Floats]
    confidence: float = 0.95

    def by(self, backgrounds: pl.DataFrame) -> dict[str, Rows]:
        """`rater_groups` as the JSON files give it: for each column, its groups."""
        raters = pl.DataFrame({"rater": self.votes.raters}, {"rater": pl.String})
        table = raters.join(backgrounds, "rater", "left", maintain_order="left").drop("rater")
        enough = self.votes.n_raters >= LEAST_RATERS
        # Half of the allowed error is kept back, because raters who share items are not
        # independent. The columns share the rest.
        level = (1 - self.confidence) / 2 / table.width
        return {
            column.name: self._rows(anonymous_groups(column), level) if enough else {}
            for column in table
        }

    def _rows(self, groups: list[str], level: float) -> Rows:
        votes = self.votes
        places = {group: number for number, group in enumerate(in_order(groups))}
        index = np.array([places[group] for group in groups])
        rows, gaps = {}, self._gaps(index, level)
        for group, number in places.items():
            members = index == number
            row: dict[str, Any] = {"n_raters": int(members.sum())}
            counts = np.bincount(
                votes.label_index[members[votes.rater_index]], None, votes.n_classes
            )
            row["n_votes"] = int(counts.sum())
            row["shares"] = dict(zip(votes.classes, (counts / counts.sum()).tolist(), strict=True))
            row |= dict.fromkeys(("positive_rate", "mean_grade"))
            for name, (values, weights, most) in self._per_rater.items():
                mean, variance, freedom = _mean(values, weights, members)
                row |= self._interval(name, mean, variance, freedom, (0, most))
            rows[group] = row | gaps[number]
        return rows

    @cached_property
    def _per_rater(self) -> dict[str, tuple[Floats, Floats, float]]:
        """For each figure: each rater's mean and number of votes, and the most that it can be."""
        votes, means = self.votes, dict(self.means)
        if votes.is_binary or votes.ordered:
            own = "positive_rate" if votes.is_binary else "mean_grade"
            means[own] = votes.label_index.astype(np.float64)
        found: dict[str, tuple[Floats, Floats, float]] = {}
        for name, values in means.items():
            known = ~np.isnan(values)
            sums, sizes = (
                np.bincount(votes.rater_index[known], part, votes.n_raters).astype(np.float64)
                for part in (values[known], None)
            )
            most = votes.n_classes - 1 if name.endswith("grade") else 1
            found[name] = sums / sizes.clip(1), sizes, most
        return found

    @cached_property
    def _design(self) -> RaterEffects:
        votes = self.votes
        return RaterEffects(votes.item_index, votes.rater_index, votes.n_raters, _RIDGE)

    @cached_property
    def _effects(self) -> tuple[Floats, list[float]]:
        """How far above the others each rater is, as [figures, raters], and each figure's noise."""
        values = self.compared.values()
        return np.array([*map(self._design.of, values)]), [*map(self._design.noise, values)]

    def _gaps(self, index: NDArray[np.intp], level: float) -> list[dict[str, Any]]:
        """Each group's gap to all other raters, and whether it is more than chance."""
        votes, (effects, noises) = self.votes, self._effects
        weights = self._design.information / (self._design.information + _HALF_WEIGHT)
        scores, chances = _shuffle_test(effects, weights, index)
        widest = [np.ptp(values) for values in self.compared.values()]
        gaps = []
        for number, (own, p) in enumerate(zip(scores.T, chances, strict=True)):
            members, clearest = index == number, int(own.argmax())
            inside = np.bincount(votes.item_index, members[votes.rater_index])
            n_shared = int(((inside > 0) & (inside < votes.votes_per_item())).sum())
            row: dict[str, Any] = {"n_shared_items": n_shared, "gap_class": None}
            row |= {"p": None, "differs": False}
            sides = [weights * members, weights * ~members]
            if not n_shared or min(map(np.count_nonzero, sides)) < LEAST_RATERS:
                gaps.append(self._interval("gap", np.nan, np.nan, 0) | row)
                continue
            ours, theirs = (_mean(effects[clearest], weights, side) for side in (members, ~members))
            contrast = sides[0] / sides[0].sum() - sides[1] / sides[1].sum()
            variance = (
                ours[1] + theirs[1] + noises[clearest] * self._design.shared_variance(contrast)
            )
            freedom, most = min(ours[2], theirs[2]), widest[clearest]
            gap = self._interval("gap", ours[0] - theirs[0], variance, freedom, (-most, most))
            differs = p <= level and gap["gap_low"] * gap["gap_high"] > 0
            row |= {
                "gap_class": [*self.compared][clearest],
                "p": float(p),
                "differs": bool(differs),
            }
            gaps.append(gap | row)
        return gaps

    def _interval(
        self,
        name: str,
        mean: float,
        variance: float,
        freedom: float,
        limits: Sequence[float] = (-np.inf, np.inf),
    ) -> dict[str, Any]:
        margin = stdtrit(max(freedom, 1), (1 + self.confidence) / 2) * np.sqrt(variance)
        found = np.clip([mean, mean - margin, mean + margin], limits[0], limits[1])
        values = [None if np.isnan(value) else round(float(value), 6) + 0.0 for value in found]
        return dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))


def _mean(values: Floats, weights: Floats, members: Mask) -> tuple[float, float, float]:
    """A group's weighted mean of its raters' values, with its variance and degrees of freedom."""
    chosen = members & (weights > 0)
    if chosen.sum() < LEAST_RATERS:  # such as the yeses of a group in which one person says yes
        return np.nan, np.nan, 0
    own, shares = values[chosen], weights[chosen] / weights[chosen].sum()
    mean, size = shares @ own, 1 / (shares @ shares)
    jackknife = (len(own) - 1) * ((mean - shares * own) / (1 - shares)).var()
    # Five raters may be alike by luck, so they count as at least as varied as all raters are.
    spread = np.average((values - np.average(values, weights=weights)) ** 2, weights=weights)
    return mean, max(jackknife, spread / size), size - 1


def _shuffle_test(
    effects: Floats, weights: Floats, index: NDArray[np.intp]
) -> tuple[Floats, Floats]:
    """The gaps in standard errors, as [figures, groups], and each group's p-value.

    A p-value is the share of shuffles in which any group has a gap as clear on any figure
    (Westfall and Young's method), so it allows for the number of both.
    """
    total = max(weights.sum(), 1e-12)
    centred = effects - (effects @ weights / total)[:, None]
    scaled = weights * centred / np.sqrt(centred**2 @ weights / total + 1e-12)[:, None]
    # In an order of their own, so that the raters' and the groups' names cannot change a result.
    order = np.lexsort(np.vstack([scaled, weights]).round(6))
    columns = np.vstack([weights, weights**2, scaled])[:, order].T

    def scores(sums: Floats) -> Floats:
        weight, squares, gaps = sums[..., :1], sums[..., 1:2], sums[..., 2:]
        share = weight / total
        variance = squares * (1 - share) ** 2 + (weights @ weights - squares) * share**2
        return np.abs(gaps) / np.sqrt(variance.clip(0) + 1e-12)

    observed = scores(np.column_stack([np.bincount(index[order], part) for part in columns.T]))
    sizes, random = np.sort(np.bincount(index)), np.random.default_rng(0)
    starts = np.cumsum(sizes) - sizes
    shuffled = [
        np.add.reduceat(columns[random.permutation(len(index))], starts) for _ in range(_SHUFFLES)
    ]
    largest = scores(np.array(shuffled)).max(axis=(1, 2))
    as_clear = (largest[:, None] >= observed.max(axis=1) - 1e-9).sum(axis=0)
    return observed.T, (1 + as_clear) / (1 + _SHUFFLES)
