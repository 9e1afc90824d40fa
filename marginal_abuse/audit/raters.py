"""The rater table: verdicts, and rates against the other raters with their intervals."""

from itertools import compress

import numpy as np
import polars as pl

from marginal_abuse.audit.agreement import (
    Ints,
    Mask,
    Others,
    per_rater,
    share_with_interval,
    uses_one_class,
)
from marginal_abuse.audit.groups import find_groups
from marginal_abuse.audit.strictness import judge_strictness
from marginal_abuse.audit.verdicts import is_flagged, judge_raters
from marginal_abuse.data.annotations import Annotations
from marginal_abuse.data.questions import Questions


def flagged_raters(annotations: Annotations | Questions) -> list[str]:
    """The ids of the raters whom `audit` would flag on these votes, on any question, sorted."""
    flagged: set[str] = set()
    for votes in Questions.of(annotations).votes.values():
        if votes.n_votes:
            judged = judge_raters(votes, find_groups(votes))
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
