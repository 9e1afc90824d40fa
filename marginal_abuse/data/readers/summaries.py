"""Tell votes from what was computed from them: totals, means, majorities and counts.

The names that mark such a row or column are in `data/columns.yaml`. Names such as `LABEL` are the
internal columns in `data/columns.py`.
"""

from itertools import combinations

import numpy as np
import polars as pl

from marginal_abuse.data.columns import HEADING, LABEL, NAMES, ROW
from marginal_abuse.data.readers.cells import lower
from marginal_abuse.data.source import flag
from marginal_abuse.errors import UserError, listed


def is_summary(cells: pl.DataFrame, line: str, name: pl.Expr) -> pl.Series:
    """Return which cells are in a row or column that is named like a summary and holds one.

    `cells` has each cell's `LABEL`, `ROW` and `HEADING`. `line` is `ROW` to judge rows, or
    `HEADING` to judge columns, and `name` gives the name of each cell's line.

    A summary holds a number that no vote has. Or else nearly each of its cells is a word that no
    vote has, or what its name says of the votes across it.
    """
    cells = cells.with_columns(is_vote=~name.str.contains(NAMES[f"summary{line}"]))
    if cells["is_vote"].n_unique() < 2:
        return cells["is_vote"] & False
    across = HEADING if line == ROW else ROW
    is_vote = pl.col("is_vote")
    number = pl.col(LABEL).cast(pl.Float64, strict=False)
    votes = number.filter(is_vote)
    statistics = {
        "sum": number == votes.sum().over(across),
        "mean": number == votes.mean().over(across),
        "median": number == votes.median().over(across),
        "majority": 3 * is_vote.sum().over(across, LABEL) > is_vote.sum().over(across),
    }
    novel = ~is_vote.any().over(LABEL)
    is_as_named = (equal & name.str.contains(NAMES[key]) for key, equal in statistics.items())
    cells = cells.with_columns(lower(cells[LABEL])).select(
        line,
        is_vote,
        computed=novel & pl.col(LABEL).str.contains("[0-9]"),
        agrees=pl.any_horizontal(novel, *is_as_named).fill_null(False),
    )
    holds_one = pl.col("computed").any() | (pl.mean("agrees") > 0.8)
    return cells.select(~is_vote & holds_one.over(line)).to_series()


def refuse_counts(table: pl.DataFrame, labels: list[str]) -> None:
    """Refuse columns that count the votes for each class, if one of them is among `labels`.

    They are neighbours, hold whole numbers, and add up to a constant or to another column. So may
    raters' grades, but those rise together, whereas one class's count rises as another's falls.
    """
    sample = table.remove(table.to_series().str.contains(NAMES["summary row"]))[:1000]
    numbers = sample.cast(pl.Float64, strict=False).to_numpy().T
    whole = np.flatnonzero((numbers > 0).any(axis=1) & ~(numbers % 1 > 0).any(axis=1))[:40]
    for start, end in combinations(range(len(whole) + 1), 2):
        run = whole[start:end]
        counts = np.nan_to_num(numbers[run])
        total = counts.sum(axis=0)
        compete = (
            total.var() < 0.9 * counts.var(axis=1).sum() and counts.max() > 1 and len(total) > 2
        )
        # With gaps, these may be the grades of raters who took turns, beside their sum.
        if compete and (not total.var() or (numbers == numbers[run].sum(axis=0)).all(axis=1).any()):
            names = table[:, run].columns
            if set(names) & set(labels):
                raise UserError(
                    f"The columns {listed(names, 20)} add up to a constant or to another column, "
                    "so each counts the votes for one class, and none is a rater or a label. In "
                    f"place of --raters or --label, give {flag('counts', names)}, and name those "
                    "to flag with --positive. If they only happen to add up, give --doubts ignore."
                )
