"""The rater table: verdicts, strictness, and rates against the other raters with their intervals.

A strict rater votes higher than the others do on the very same items, and a lenient one lower. A
vote is a number there: 0 or 1 for a yes/no question, and the grade's position on a scale.
"""

from itertools import compress

import numpy as np
import polars as pl
from scipy.sparse.linalg import LinearOperator, cg
from scipy.special import ndtri, stdtrit

from marginal_abuse.audit.agreement import (
    Floats,
    Ints,
    Mask,
    Others,
    divide_or_nan,
    per_rater,
    share_with_interval,
    uses_one_class,
)
from marginal_abuse.audit.camps import find_camps
from marginal_abuse.audit.verdicts import FALSE_ALARM, is_flagged, judge_raters
from marginal_abuse.data.annotations import Annotations
from marginal_abuse.data.questions import Questions

LEAN_ODDS = 1.5  # a smaller gap in the odds of a positive vote is not worth a name
LEAN_DEVIATIONS = 0.2  # about the same gap on a scale, in standard deviations of all votes
_PRIOR_VOTES = 4  # a rater's own spread is mixed with this many votes of the crowd's

Columns = dict[str, Floats]


def flagged_raters(annotations: Annotations | Questions) -> list[str]:
    """The ids of the raters whom `audit` would flag on these votes, on any question, sorted."""
    flagged: set[str] = set()
    for votes in Questions.of(annotations).votes.values():
        if votes.n_votes:
            judged = judge_raters(votes, find_camps(votes))
            flagged.update(compress(votes.raters, is_flagged(judged)))
    return sorted(flagged)


def rater_table(annotations: Annotations, groups: Ints) -> pl.DataFrame:
    """One row a rater, in the order of `annotations.raters`. Rank 1 is the best."""
    judged = judge_raters(annotations, groups)
    flagged = is_flagged(judged)
    others = Others.among(annotations, ~flagged)
    majority = others.majority()
    compared, agrees = majority >= 0, majority == annotations.label_index

    columns: dict[str, np.ndarray] = {
        "n_compared": per_rater(annotations, compared).astype(np.int64)
    }
    columns |= _rate("agreement", annotations, agrees, compared)
    if annotations.is_binary or annotations.ordered:
        lean, rates = judge_strictness(others)
        consistent = judged["verdict"] == "consistent"
        judged = judged.with_columns(
            pl.Series("verdict", lean).zip_with(consistent, judged["verdict"])
        )
    if annotations.ordered:
        near = np.abs(majority - annotations.label_index) <= 1
        columns |= _rate("within_one", annotations, near, compared) | rates
    elif annotations.is_binary:
        positive = annotations.label_index == 1
        columns |= _rate("positive_rate", annotations, positive, np.ones_like(positive)) | rates
        columns |= _rate("sensitivity", annotations, agrees, majority == 1)
        columns |= _rate("specificity", annotations, agrees, majority == 0)

    # Rounded, so that the order of a floating-point sum cannot decide a rank.
    merit = judged["skill"].round(6) - 100 * pl.Series(flagged).cast(pl.Int64)
    table = judged.select(
        merit.rank("min", descending=True).alias("rank"),
        pl.Series("rater", annotations.raters, dtype=pl.String),
        "verdict",
        pl.Series("flagged", flagged),
        pl.Series("group", groups).replace(0, None),
        pl.Series("n_votes", annotations.votes_per_rater()),
        pl.Series("one_class", uses_one_class(annotations)),
        pl.exclude("verdict"),
        *(pl.Series(name, values) for name, values in columns.items()),
    )
    return _with_repeats(table, annotations.report.repeats).fill_nan(None)


def _rate(name: str, annotations: Annotations, hit: Mask, among: Mask) -> dict[str, np.ndarray]:
    return share_with_interval(
        name, per_rater(annotations, hit & among), per_rater(annotations, among)
    )


def _with_repeats(table: pl.DataFrame, repeats: pl.DataFrame | None) -> pl.DataFrame:
    repeated = same = np.zeros(len(table))
    if repeats is not None and len(repeats):
        known = table.select("rater").join(repeats, on="rater", how="left", maintain_order="left")
        repeated, same = known.select("repeated", "consistent").fill_null(0).to_numpy().T * 1.0
    columns = {"n_repeated": repeated.astype(np.int64)} | share_with_interval(
        "repeat_consistency", same, repeated
    )
    return table.with_columns(pl.Series(name, values) for name, values in columns.items())


def judge_strictness(others: Others) -> tuple[np.ndarray, Columns]:
    """`strict`, `lenient` or `consistent` for each rater, and the figures behind that."""
    votes, size = others.annotations, others.size
    shared, divisor = size > 0, np.maximum(size, 1)
    own, total, squares = votes.label_index * shared, others.total(), others.total(power=2)
    n_shared = per_rater(votes, shared)
    mine, theirs = per_rater(votes, own), per_rater(votes, total / divisor)

    # The variance of `mine − theirs` if each item's votes were dealt to its raters at random.
    spread = (size + 1) * (squares + own**2) - (total + own) ** 2
    variance = per_rater(votes, spread / divisor**2)
    tail = FALSE_ALARM / 2 / votes.n_raters
    sure = np.abs(mine - theirs) > -ndtri(tail) * np.sqrt(variance)
    if votes.is_binary:
        more, fewer = mine * (n_shared - theirs), theirs * (n_shared - mine)
        large = (more > LEAN_ODDS * fewer) | (fewer > LEAN_ODDS * more)
        columns = {"others_positive_rate": divide_or_nan(theirs, n_shared)}
    else:
        large, shifts = _shifts(others, own - total / divisor, tail)
        means = {"mean_grade": mine, "others_mean_grade": theirs}
        columns = {name: divide_or_nan(sums, n_shared) for name, sums in means.items()} | shifts
    lean = np.where(mine > theirs, "strict", "lenient")
    return np.where(sure & large, lean, "consistent"), columns


def _shifts(others: Others, gaps: Floats, tail: float) -> tuple[Mask, Columns]:
    """Whose mean gap to the others is worth a name, and that gap with its 95% interval."""
    votes, shared = others.annotations, others.size > 0
    n_shared = per_rater(votes, shared)
    shift = divide_or_nan(per_rater(votes, gaps), n_shared)
    squares = per_rater(votes, np.where(shared, gaps - shift[votes.rater_index], 0) ** 2)
    # A few votes that all match the others' do not show that the rater's gap never varies.
    usual = (gaps**2).sum() / max(shared.sum(), 1)
    freedom = n_shared - 1 + _PRIOR_VOTES
    error = np.sqrt(divide_or_nan((squares + _PRIOR_VOTES * usual) / freedom, n_shared))

    least = np.maximum(LEAN_DEVIATIONS * votes.label_index.std(), -stdtrit(freedom, tail) * error)
    # Beside one very strict colleague everybody looks lenient, so the typical rater must agree.
    large = (np.abs(shift) > least) & (np.sign(shift) * _levels(others) > least)
    margin = stdtrit(freedom, 0.975) * error
    return large, {"shift": shift, "shift_low": shift - margin, "shift_high": shift + margin}


def _levels(others: Others) -> Floats:
    """Each rater's level above the median rater's, by least squares on vote = item + rater."""
    votes = others.annotations
    items, used = votes.item_index, others.trusted & (others.size > 0)
    sizes = np.bincount(items, used).clip(1)

    def above_items(values: Floats) -> Floats:
        return per_rater(
            votes, used * (values - (np.bincount(items, used * values) / sizes)[items])
        )

    def normal_equations(levels: Floats) -> Floats:
        return above_items(levels[votes.rater_index]) + levels  # one more vote at 0 for each

    system = LinearOperator((votes.n_raters,) * 2, normal_equations, dtype=np.float64)
    levels = cg(system, above_items(votes.label_index.astype(np.float64)), rtol=1e-8)[0]
    compared = per_rater(votes, used) > 0
    return levels - (np.median(levels[compared]) if compared.any() else 0)
