"""Keep a part of the votes to train on: some of the raters, or a sample of items and votes.

No choice here depends on the order of rows or on the raters' names.
"""

import logging
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from marginal_abuse.data.annotations import Annotations, Index
from marginal_abuse.errors import UserError

logger = logging.getLogger(__name__)

Hashes = NDArray[np.uint64]


def filter_raters(
    annotations: Annotations,
    min_votes: int | None = None,
    top_k: int | None = None,
    exclude: Collection[str] = (),
) -> Annotations:
    """Return the votes of raters who have `min_votes` votes and are among the `top_k` busiest.

    Raters in `exclude` are never kept. Items left with no vote are removed, and their number is
    logged.
    """
    if min_votes is None and top_k is None and not exclude:
        return annotations
    if min_votes is not None and min_votes < 0:
        raise UserError(f"A rater's minimum number of votes cannot be {min_votes}.")
    if top_k is not None and top_k < 1:
        raise UserError(f"The rater filter leaves no rater: it asks for the top {top_k}.")
    allowed = annotations.rater_positions(list(exclude)) < 0
    if exclude and not allowed.any():
        raise UserError("The rater filter leaves no rater: all of them are excluded.")
    volume = annotations.votes_per_rater() * allowed
    keep = allowed & (volume >= (min_votes or 0))
    if top_k is not None:
        keep[np.lexsort((_signatures(annotations), -volume))[top_k:]] = False
    if not keep.any():
        raise UserError(
            f"The rater filter leaves no rater: it asks for {min_votes or 0:,} votes, and the "
            f"busiest of {annotations.n_raters:,} raters has {volume.max(initial=0):,}."
        )
    kept = annotations.select_raters(keep)
    orphaned = annotations.n_items - kept.n_items
    logger.log(
        logging.WARNING if orphaned else logging.INFO,
        f"The rater filter keeps {kept.n_raters:,} of {annotations.n_raters:,} raters and "
        f"{kept.n_votes:,} of {annotations.n_votes:,} votes. {orphaned:,} of "
        f"{annotations.n_items:,} items have no vote left, and are left out.",
    )
    return kept


def subsample(
    annotations: Annotations,
    fraction: float = 1.0,
    votes_per_item: int | None = None,
    seed: int = 0,
) -> Annotations:
    """Return a `fraction` of the items, each with at most `votes_per_item` of its votes.

    The sample is stratified by majority label. With one seed, a smaller sample is a part of every
    larger one.
    """
    if not 0 < fraction <= 1:
        raise UserError(f"The fraction of items is {fraction}; it must be above 0 and at most 1.")
    if votes_per_item is not None and votes_per_item < 1:
        raise UserError(f"`votes_per_item` is {votes_per_item}; it must be at least 1.")
    if fraction == 1 and votes_per_item is None:
        return annotations
    n_items = round(fraction * annotations.n_items)
    if n_items == 0:
        raise UserError(
            f"A fraction of {fraction} of {annotations.n_items:,} items leaves no item to train on."
        )

    lots = np.random.default_rng(seed).integers(2**64, size=annotations.n_items, dtype=np.uint64)
    strata = annotations.majority()
    place = _ranks(strata, lots) / np.bincount(strata)[strata]
    keep = np.isin(annotations.item_index, np.lexsort((lots, place))[:n_items])
    if votes_per_item is not None:
        pairs = lots[annotations.item_index] + _signatures(annotations)[annotations.rater_index]
        keep &= _ranks(annotations.item_index, _scrambled(pairs)) < votes_per_item
    kept = annotations.select_votes(keep)
    logger.info(
        f"The sample keeps {kept.n_items:,} of {annotations.n_items:,} items and "
        f"{kept.n_votes:,} of {annotations.n_votes:,} votes."
    )
    return kept


def _ranks(groups: Index, keys: Hashes) -> Index:
    """Return each entry's rank by key within its group, from 0."""
    order = np.lexsort((keys, groups))
    ranks = np.empty_like(order)
    in_order = groups[order]
    ranks[order] = np.arange(len(order)) - np.searchsorted(in_order, in_order)
    return ranks


def _signatures(annotations: Annotations) -> Hashes:
    """Return a hash of each rater's votes. Two raters who share one are interchangeable."""
    cells = annotations.item_index.astype(np.int64) * annotations.n_classes
    hashes = _scrambled((cells + annotations.label_index + 1).astype(np.uint64))
    signatures = np.zeros(annotations.n_raters, dtype=np.uint64)
    np.add.at(signatures, annotations.rater_index, hashes)
    return signatures


def _scrambled(values: Hashes) -> Hashes:
    """Return SplitMix64's hashes. Unlike polars', they are the same in every release."""
    values = (values ^ (values >> 30)) * 0xBF58476D1CE4E5B9
    values = (values ^ (values >> 27)) * 0x94D049BB133111EB
    values ^= values >> 31
    return values
