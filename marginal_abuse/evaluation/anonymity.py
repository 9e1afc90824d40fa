"""Sort raters into groups by one background, so that no group is small enough to expose anyone."""

import logging
import re
from collections import Counter
from itertools import pairwise

import numpy as np
import polars as pl

logger = logging.getLogger(__name__)

LEAST_RATERS = 5
_MOST_GROUPS = 50  # each takes a pass over the votes
POOLED, NOT_GIVEN = "(pooled)", "(not given)"
_MOST_NUMBERS, _N_RANGES = 10, 4  # more distinct numbers than that are cut into ranges


def anonymous_groups(values: pl.Series) -> list[str]:
    """Each rater's group, given each one's value or null.

    Small groups share one pool, which does not say what is in it. If the pool is itself too small,
    the smallest other group joins it: left out, its figures would follow from the totals.
    """
    names = _ranges(values) or _spelt_alike(values)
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
    """The groups' names: by their numbers if all have one, as ages do, and else largest first."""
    sizes = Counter(groups)
    last = [name for name in (NOT_GIVEN, POOLED) if name in sizes]
    names = sorted(sizes.keys() - last, key=lambda name: (-sizes[name], name))
    numbers = {name: found[0] for name in names if (found := re.search(r"[0-9]+(\.[0-9]+)?", name))}
    if len(numbers) == len(names):
        names.sort(key=lambda name: (float(numbers[name]), not name.startswith(("under", "<"))))
    return names + last


def _spelt_alike(values: pl.Series) -> list[str]:
    """Values that differ only in case take their commonest spelling."""
    counts = Counter(values.fill_null(NOT_GIVEN))
    usual = {name.casefold(): name for name in sorted(counts, key=lambda n: (counts[n], n))}
    return [usual[name.casefold()] for name in values.fill_null(NOT_GIVEN)]


def _ranges(values: pl.Series) -> list[str] | None:
    """Ages and the like, in ranges whose names give away nobody's extreme value."""
    numbers = values.str.replace(",", ".").cast(pl.Float64, strict=False)
    known = numbers.filter(numbers.is_finite()).to_numpy()
    if len(np.unique(known)) <= _MOST_NUMBERS or 2 * len(known) < values.count():
        return None
    cuts = np.unique(np.quantile(known, np.arange(1, _N_RANGES) / _N_RANGES, method="higher"))
    between = [f"{low:g} to under {high:g}" for low, high in pairwise(cuts)]
    names = [f"under {cuts[0]:g}", *between, f"{cuts[-1]:g} or more"]
    return [
        names[np.searchsorted(cuts, number, side="right")] if is_number else word
        for number, is_number, word in zip(
            numbers, numbers.is_finite(), _spelt_alike(values), strict=True
        )
    ]
