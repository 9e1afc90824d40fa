"""Whether later traffic differs from the reference by enough to matter.

The reference is the first traffic that a model meets, and not its labelled items, since those are
often richer in abuse than any traffic.

Both are tables of marks, as in `traffic.py`. Every mark's share is compared on each day, and on all
the days from each one to the last, which finds a lasting change in thin traffic.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from marginal_abuse.stats.bounds import clopper_pearson

_FALSE_ALARMS = 0.05  # over all marks and days together
# The least change that matters, as Cohen's h. 0.1 is from 4% to 6%, and 0.2 from 4% to 9%.
_MATTERS = {"actions": 0.1, "flags": 0.1, "scores": 0.2, "lengths": 0.2, "languages": 0.2}


class Change(NamedTuple):
    """The clearest change in one aspect of the traffic.

    Attributes:
        aspect: `actions`, `flags`, `scores`, `lengths` or `languages`.
        value: The action, the least probability, the least length or the language.
        decision: For flags and scores, the decision's name.
        before: The share of the reference's texts with that mark.
        now: The share from `first_day` to `last_day`, which are empty if there are no times.
        n_texts: How many texts those days have.
        alarm: Whether it is both large and more than chance.
    """

    aspect: str
    value: str
    decision: str
    before: float
    now: float
    first_day: str
    last_day: str
    n_texts: int
    alarm: bool


def mark(aspect: str, value: object, decision: str = "") -> str:
    """Return the name of a mark's column. The arguments are as in `Change`."""
    return f"{aspect}\0{value}\0{decision}"


def trials(table: pl.DataFrame, column: str) -> pl.Series:
    """Return how many texts a mark's share is of, in each row: all, or those in a clear language.

    Otherwise shorter texts would pass for a change of language.
    """
    among = "languages" if column.startswith("languages") else "texts"
    return table.select(pl.sum_horizontal(0, pl.selectors.starts_with(among))).to_series()


def split_reference(first: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the reference among the first traffic's days, and the later days.

    It is the first week, or the first half of fewer than 14 days. Further days join it until it has
    a fifth of the texts or 5,000, since a few stray dates could show no change.
    """
    too_few = first["texts"].cum_sum() < min(first["texts"].sum() / 5, 5000)
    n_days = max(min((len(first) + 1) // 2, 7), int(too_few.sum()) + 1)
    return first[:n_days], first[n_days:]


def changes(reference: pl.DataFrame, later: pl.DataFrame) -> list[Change]:
    """Return a `Change` for each aspect. With no alarm, it is the largest over all later days."""
    if later.is_empty():
        return []
    table = pl.concat([reference.drop("day").sum(), later.drop("day")], how="diagonal").fill_null(0)
    by_day = np.array([table, np.transpose([trials(table, name) for name in table.columns])])
    counts, sizes = np.hstack([by_day, by_day[:, :0:-1].cumsum(axis=1)[:, ::-1]])
    days = later["day"].to_list()
    periods = [*zip(days, days, strict=True), *((day, days[-1]) for day in days)]
    low, high = clopper_pearson(counts, sizes, 1 - _FALSE_ALARMS / 2 / counts.size)
    shares = counts / sizes.clip(1)
    low, high, angles = 2 * np.arcsin(np.sqrt([low, high, shares]))
    is_apart = (low[1:] > high[0]) | (low[0] > high[1:])
    effects = np.abs(angles[1:] - angles[0]) * (sizes[1:] * sizes[0] > 0)
    evidence = is_apart * effects * np.sqrt(sizes[1:])  # the most for all of a change's days
    marks = [name.split("\0") for name in table.columns]
    found: dict[object, Change] = {}
    for aspect, least in _MATTERS.items():
        if not (own := [k for k, parts in enumerate(marks) if parts[0] == aspect]):
            continue
        clear = evidence[:, own] * (effects[:, own] >= least)
        period, k = divmod(int(clear.argmax()), len(own))
        if not (alarm := bool(clear[period, k] > 0)):
            period, k = len(days), int(effects[len(days), own].argmax())
        _, value, decision = marks[own[k]]
        before, now = shares[[0, period + 1], own[k]].tolist()
        n_texts = int(counts[period + 1, marks.index(["texts"])])
        change = Change(aspect, value, decision, before, now, *periods[period], n_texts, alarm)
        found.setdefault(change[3:], change)  # a lone action's flags would say the same again
    return list(found.values())
