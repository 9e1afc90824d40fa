"""Where the items and votes that `suggest` asked for go, once the others are split.

They never move an earlier item, so a model from before them can still be compared with the next.
"""

import logging

import numpy as np
import polars as pl
from numpy.typing import NDArray

from marginal_abuse.data.annotations import Annotations
from marginal_abuse.data.marks import LATER, MARK, NEW, TEST
from marginal_abuse.data.questions import Questions

logger = logging.getLogger(__name__)


def marked(items: pl.DataFrame, *kinds: str) -> NDArray[np.bool_]:
    """Which items were suggested as one of these kinds; by default as `new` or `test`."""
    if MARK not in items.columns:
        return np.zeros(len(items), dtype=bool)
    return items[MARK].is_in(kinds or (NEW, TEST)).fill_null(False).to_numpy()


def placed(splits: pl.Series, items: pl.DataFrame, units: NDArray[np.int64]) -> pl.Series:
    """Fill in the suggested items' splits, which are null: `test` is tested, and `new` trains.

    One that shares a text or a group with an item on the other side can do neither, and stays null.
    """
    waiting = splits.is_null().to_numpy()
    for kind, split in ((TEST, "test"), (NEW, "train")):
        barred = np.isin(units, units[(splits != split).fill_null(False).to_numpy()])
        splits = splits.set(pl.Series(waiting & marked(items, kind) & ~barred), split)
    n_test, n_new = (((splits == name) & pl.Series(waiting)).sum() for name in ("test", "train"))
    logger.info(
        f"Of the items that `suggest` asked for, {n_new:,} were picked by a model and are used "
        f"only for training, and {n_test:,} are used only for testing. If the column `kind` is "
        "your own, set `suggestions` to none."
    )
    if n_left := splits.null_count():
        logger.warning(
            f"{n_left:,} suggested items are left out, because each shares its text or its group "
            "with an item in another split."
        )
    return splits


def settled(split: Questions) -> Questions:
    """Leave out the items that have no split, and the votes that `again` brought on held-out ones.

    A model's doubts chose those votes, so they would pull the labels that judge it towards it.
    """
    if (splits := split.items["split"]).has_nulls():
        split = split.select_items(splits.is_not_null().to_numpy())
    kept = first_votes(split, (split.items["split"] != "train").to_numpy())
    if n_votes := split.n_votes - kept.n_votes:
        logger.info(
            f"{n_votes:,} votes on validation or test items were asked for because a model "
            "doubted the label. They would favour that model, so they are not used to judge any."
        )
    return kept


def first_votes(questions: Questions, among: NDArray[np.bool_] | None = None) -> Questions:
    """The same items without the votes that `again` brought, on all items or `among` some."""
    if LATER not in questions.items.columns:
        return questions
    among = np.ones(questions.n_items, dtype=bool) if among is None else among
    return Questions.of(
        {name: _first(own, among[questions.rows[name]]) for name, own in questions.votes.items()}
    )


def _first(votes: Annotations, among: NDArray[np.bool_]) -> Annotations:
    raters = pl.Series(votes.raters, dtype=pl.String).gather(votes.rater_index)
    named = votes.items[LATER].fill_null("").str.split("\n").gather(votes.item_index)
    later = pl.select(pl.lit(raters).is_in(pl.lit(named))).to_series().to_numpy()
    has_others = np.bincount(votes.item_index[~later], minlength=votes.n_items) > 0
    return votes.select_votes(~(later & (among & has_others)[votes.item_index]))
