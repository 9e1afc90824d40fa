"""Compare groups of raters, such as age groups, on the same items.

Audits compare the groups' votes, and evaluations compare how often a model agrees with them.

A group is a sample of people, so its figures are as uncertain as it has few raters, however many
votes they cast. Every interval therefore resamples raters, by leaving out each in turn (a
jackknife), and a gap is tested by shuffling the backgrounds among the raters. No group is small
enough to expose anyone.

A background is a fact about each rater, such as their age, and a group is the raters who share a
value of it. A group's gap is its mean less that of all other raters, on the same items.
"""

import logging
import re
from collections import Counter
from collections.abc import Mapping
from itertools import pairwise

import numpy as np
import polars as pl
from scipy.sparse import csr_array, diags_array
from scipy.sparse.linalg import LinearOperator, cg
from scipy.special import stdtrit

from marginal_abuse.data.annotations import Annotations, Floats, Index
from marginal_abuse.stats.metrics import Figures, Labels, Mask

logger = logging.getLogger(__name__)

Rows = dict[str, Figures]  # each group's figures, by its name

LEAST_RATERS = 5
POOLED = "(pooled)"
NOT_GIVEN = "(not given)"
_MOST_GROUPS = 50  # each takes a pass over the votes
_MOST_NUMBERS = 10  # more distinct numbers than that are cut into ranges
_QUARTILES = (0.25, 0.5, 0.75)
_SHUFFLES = 1999
_HALF_WEIGHT = 10  # a rater with this many compared votes counts half in a gap
_RIDGE = 0.01


class RaterEffects:
    """Tells raters' habits from the items that they happened to get, by least squares.

    The model is value = item's effect + rater's effect + noise, with one value a vote. `items` and
    `raters` give each vote's item and rater. `ridge` is a number of imagined votes at 0 for each
    rater.

    Attributes:
        information: For each rater, how many votes' worth of comparisons with others they have.
    """

    def __init__(self, items: Index, raters: Index, n_raters: int, ridge: float) -> None:
        self._items = items
        self._raters = raters
        self._sizes = np.bincount(items).clip(1)
        self.information = np.bincount(raters, 1 - 1 / self._sizes[items], n_raters)
        self._diagonal = self.information + ridge
        voted = csr_array((np.ones(len(items)), (items, raters)), (len(self._sizes), n_raters))
        volume = voted.sum(axis=0) + ridge

        def normal_equations(effects: Floats) -> Floats:
            """Return the effects times the normal matrix, with the items' terms eliminated."""
            return volume * effects - voted.T @ (voted @ effects / self._sizes)

        self._system = LinearOperator((n_raters, n_raters), normal_equations, dtype=float)

    def of(self, values: Floats) -> Floats:
        """Return how far each rater raises or lowers `values`, which has a number for each vote."""
        return self._solve(np.bincount(self._raters, self._centred(values), len(self.information)))

    def shared_variance(self, values: Floats, weights: Floats) -> float:
        """Return the variance of `weights @ self.of(values)` beyond that of independent raters.

        It is large where two sets of raters meet on few items, whose luck then moves a whole set.
        """
        alone = (weights**2 / self._diagonal).sum()
        noise = (self._centred(values) ** 2).sum() / max((self._sizes - 1).sum(), 1)
        return noise * max(weights @ self._solve(weights) - alone, 0)

    def _centred(self, values: Floats) -> Floats:
        """Return each vote's value less its item's mean."""
        return values - (np.bincount(self._items, values) / self._sizes)[self._items]

    def _solve(self, sums: np.ndarray) -> Floats:
        """Return the solution of the normal equations, by conjugate gradients."""
        return cg(self._system, sums, rtol=1e-9, M=diags_array(1 / self._diagonal))[0]


class RaterGroups:
    """Compares groups of raters on some figures, each of which has one number a vote.

    Args:
        votes: The votes.
        compared: The figure whose gap between groups is tested. With several, as there are for
            classes, each group gets the clearest gap, and `gap_class` is its key.
        means: Further figures by name, of which each group gets the mean. NaN leaves a vote out.
        confidence: The level of the intervals.
    """

    def __init__(
        self,
        votes: Annotations,
        compared: Mapping[str | None, Floats],
        means: Mapping[str, Floats],
        confidence: float = 0.95,
    ) -> None:
        self._votes = votes
        self._compared = compared
        self._confidence = confidence
        self._design = RaterEffects(votes.item_index, votes.rater_index, votes.n_raters, _RIDGE)
        self._effects = np.array([self._design.of(values) for values in compared.values()])
        self._weights = self._design.information / (self._design.information + _HALF_WEIGHT)
        if votes.is_binary or votes.ordered:
            name = "positive_rate" if votes.is_binary else "mean_grade"
            means = {**means, name: votes.label_index.astype(float)}
        self._by_rater = {}  # of each figure: the raters' means, and how many votes those rest on
        for name, values in means.items():
            sizes = votes.sum_by_rater(~np.isnan(values))
            sums = votes.sum_by_rater(np.nan_to_num(values))
            self._by_rater[name] = sums / sizes.clip(1), sizes

    def by(self, backgrounds: pl.DataFrame) -> dict[str, Rows]:
        """Return each group's figures, as {background: {group: figures}}.

        `backgrounds` has `rater` and a column for each background. `_rows` lists the figures. With
        fewer than `LEAST_RATERS` raters there are no groups. This is `rater_groups` in the JSON
        files.
        """
        raters = pl.DataFrame({"rater": self._votes.raters})
        table = raters.join(backgrounds, "rater", "left", maintain_order="left").drop("rater")
        enough = len(raters) >= LEAST_RATERS
        # Half of the allowed error is kept back, because raters who share items are not
        # independent. The columns share the rest.
        alpha = (1 - self._confidence) / 2 / table.width
        return {
            column.name: self._rows(anonymous_groups(column), alpha) if enough else {}
            for column in table
        }

    def _rows(self, groups: list[str], alpha: float) -> Rows:
        """Return each group's figures by its name, given each rater's group.

        They are `n_raters`, `n_votes`, `shares` (of its votes, by class), `positive_rate`,
        `mean_grade`, each of `means`, and the keys of `_gap`. A mean is None if it does not apply,
        and otherwise has the ends of an `_interval`.
        """
        votes = self._votes
        names = in_order(groups)
        rows = {}
        index = np.array([names.index(group) for group in groups])
        scores, p_values = _shuffle_test(self._effects, self._weights, index)
        for number, group in enumerate(names):
            members = index == number
            counts = np.bincount(votes.label_index, members[votes.rater_index], votes.n_classes)
            row = {
                "n_raters": int(members.sum()),
                "n_votes": int(counts.sum()),
                "shares": dict(zip(votes.classes, (counts / counts.sum()).tolist(), strict=True)),
                "positive_rate": None,
                "mean_grade": None,
            }
            for name, (values, sizes) in self._by_rater.items():
                most = votes.n_classes - 1 if name.endswith("grade") else 1
                row |= self._interval(name, *_group_mean(values, sizes, members), 0, most)
            rows[group] = row | self._gap(members, scores[number].argmax(), p_values[number], alpha)
        return rows

    def _gap(self, members: Mask, figure: int, p: float, alpha: float) -> Figures:
        """Return a group's `gap` to all other raters, with `gap_low`, `gap_high` and its test.

        `members` marks the group's raters, and `figure` is a position among `compared`, whose key
        comes back as `gap_class`. `n_shared_items` counts the items with votes from both sides.
        `differs` says that `p` is at most `alpha` and the interval leaves out 0. The gap,
        `gap_class` and `p` are None if the sides cannot be compared.
        """
        votes = self._votes
        weights = self._weights
        effects = self._effects[figure]
        inside = np.bincount(votes.item_index, members[votes.rater_index])
        n_shared = int(((inside > 0) & (inside < votes.votes_per_item())).sum())
        row = {"n_shared_items": n_shared, "gap_class": None, "p": None, "differs": False}
        ours, ours_variance, ours_df = _group_mean(effects, weights, members)
        rest, rest_variance, rest_df = _group_mean(effects, weights, ~members)
        if not n_shared or np.isnan(ours - rest):
            return dict.fromkeys(("gap", "gap_low", "gap_high")) | row
        name, values = list(self._compared.items())[figure]
        contrast = weights / np.where(members, weights[members].sum(), -weights[~members].sum())
        shared = self._design.shared_variance(values, contrast)
        variance = ours_variance + rest_variance + shared
        most = np.ptp(values)
        gap = self._interval("gap", ours - rest, variance, min(ours_df, rest_df), -most, most)
        differs = bool(p <= alpha and gap["gap_low"] * gap["gap_high"] > 0)
        return gap | row | {"gap_class": name, "p": float(p), "differs": differs}

    def _interval(
        self, name: str, mean: float, variance: float, df: float, least: float, most: float
    ) -> Figures:
        """Return a figure with Student's interval, as `name`, `name_low` and `name_high`.

        All three are kept between `least` and `most`, and NaN becomes None.
        """
        margin = stdtrit(max(df, 1), (1 + self._confidence) / 2) * np.sqrt(variance)
        clipped = np.clip([mean, mean - margin, mean + margin], least, most)
        values = [None if np.isnan(value) else round(float(value), 6) + 0.0 for value in clipped]
        return dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))


def _group_mean(values: Floats, weights: np.ndarray, members: Mask) -> tuple[float, float, float]:
    """Return the members' weighted mean, its variance and degrees of freedom. NaN if too few."""
    chosen = members & (weights > 0)
    if chosen.sum() < LEAST_RATERS:  # such as the yeses of a group in which one person says yes
        return np.nan, np.nan, 0
    theirs = values[chosen]
    shares = weights[chosen] / weights[chosen].sum()
    mean = shares @ theirs
    size = 1 / (shares @ shares)
    jackknife = (len(theirs) - 1) * ((mean - shares * theirs) / (1 - shares)).var()
    # Five raters may be alike by luck, so they count as at least as varied as all raters are.
    spread = np.average((values - np.average(values, weights=weights)) ** 2, weights=weights)
    return mean, max(jackknife, spread / size), size - 1


def _shuffle_test(effects: Floats, weights: Floats, index: Labels) -> tuple[Floats, Floats]:
    """Return the gaps' sizes in standard errors, as [groups, figures], and each group's p-value.

    `effects` is [figures, raters]. `weights` has each rater's weight, and `index` their group's
    number. A p-value is the share of shuffles in which any group has a gap as clear on any figure
    (Westfall and Young's method), so it allows for the number of both.
    """
    total = max(weights.sum(), 1e-12)
    centred = effects - (effects @ weights / total)[:, None]
    scaled = weights * centred / np.sqrt(centred**2 @ weights / total + 1e-12)[:, None]
    # In an order of their own, so that the raters' and the groups' names cannot change a result.
    order = np.lexsort(np.vstack([scaled, weights]).round(6))
    columns = np.vstack([weights, weights**2, scaled])[:, order].T

    def scores(sums: Floats) -> Floats:
        """Return the sizes of the gaps in standard errors, from each group's sums of `columns`."""
        weight = sums[..., :1]
        squares = sums[..., 1:2]
        gaps = sums[..., 2:]
        share = weight / total
        variance = squares * (1 - share) ** 2 + (weights @ weights - squares) * share**2
        return abs(gaps) / np.sqrt(variance.clip(0) + 1e-12)

    observed = scores(np.column_stack([np.bincount(index[order], part) for part in columns.T]))
    sizes = np.sort(np.bincount(index))
    random = np.random.default_rng(0)
    starts = np.cumsum(sizes) - sizes
    shuffled = [
        np.add.reduceat(columns[random.permutation(len(index))], starts) for _ in range(_SHUFFLES)
    ]
    largest = scores(np.array(shuffled)).max(axis=(1, 2))
    as_clear = (largest[:, None] >= observed.max(axis=1) - 1e-9).sum(axis=0)
    return observed, (1 + as_clear) / (1 + _SHUFFLES)


def anonymous_groups(values: pl.Series) -> list[str]:
    """Return each rater's group, given each one's value or null.

    Small groups share one pool, which does not say what is in it. If the pool is itself too small,
    the smallest other group joins it: left out, its figures would follow from the totals.
    """
    names = _group_names(values)
    sizes = Counter(names)
    pooled = {name for name, size in sizes.items() if size < LEAST_RATERS}
    others = sorted(sizes.keys() - pooled, key=lambda name: (sizes[name], name))
    if len(others) > _MOST_GROUPS:
        logger.warning(
            f"{values.name!r} makes {len(others):,} groups of raters. The {_MOST_GROUPS} largest "
            "are compared, and the rest are pooled."
        )
        pooled.update(others[:-_MOST_GROUPS])
    elif others and 0 < sum(sizes[name] for name in pooled) < LEAST_RATERS:
        pooled.add(others[0])
    return [POOLED if name in pooled else name for name in names]


def in_order(groups: list[str]) -> list[str]:
    """Return the groups' names: by number if all hold one, as ages do, and else largest first."""
    sizes = Counter(groups)
    last = [name for name in (NOT_GIVEN, POOLED) if name in sizes]
    names = sorted(sizes.keys() - last, key=lambda name: (-sizes[name], name))
    numbers = {name: match[0] for name in names if (match := re.search(r"[0-9]+(\.[0-9]+)?", name))}
    if len(numbers) == len(names):
        names.sort(key=lambda name: (float(numbers[name]), not name.startswith(("under", "<"))))
    return names + last


def _group_names(values: pl.Series) -> list[str]:
    """Return each value in its commonest spelling or, among many numbers such as ages, its range.

    The ranges' names give away nobody's extreme value.
    """
    given = values.fill_null(NOT_GIVEN)
    counts = Counter(given)
    usual = {name.casefold(): name for name in sorted(counts, key=lambda n: (counts[n], n))}
    words = [usual[name.casefold()] for name in given]
    numbers = values.str.replace(",", ".").cast(pl.Float64, strict=False).to_numpy()
    known = numbers[np.isfinite(numbers)]
    if len(set(known)) <= _MOST_NUMBERS or 2 * len(known) < values.count():
        return words
    cuts = np.unique(np.quantile(known, _QUARTILES, method="higher"))
    between = [f"{low:g} to under {high:g}" for low, high in pairwise(cuts)]
    ranges = np.array([f"under {cuts[0]:g}", *between, f"{cuts[-1]:g} or more"])
    return np.where(np.isfinite(numbers), ranges[np.digitize(numbers, cuts)], words).tolist()
