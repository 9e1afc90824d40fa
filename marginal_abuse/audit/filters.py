"""What each rater filter would cost."""

import logging
from dataclasses import dataclass

import numpy as np

from marginal_abuse.aggregation import hard_labels
from marginal_abuse.audit.agreement import Mask, Others
from marginal_abuse.data import Annotations, filter_raters

MIN_VOTES = (5, 20, 100, 500, 2000)
TOP_RATERS = (10, 50, 100, 150, 200, 1000)


@dataclass(frozen=True)
class FilterCost:
    """The cost of training without some raters.

    Attributes:
        kind: `min_rater_votes`, `top_raters`, or `unflagged` (leave out the flagged raters).
        value: The filter's number of votes or raters.
        items_lost: The items left with no vote.
        labels_changed: The remaining items whose majority label changes.
    """

    kind: str
    value: int | None
    raters_kept: int
    votes_lost: int
    items_lost: int
    labels_changed: int


def filter_costs(annotations: Annotations, flagged: Mask) -> list[FilterCost]:
    """The cost of each usual filter that would remove anyone."""
    volume = annotations.votes_per_rater()
    filters: list[tuple[str, int | None, Mask]] = [("unflagged", None, ~flagged)]
    filters += [("min_rater_votes", least, volume >= least) for least in MIN_VOTES]
    filters += [("top_raters", most, _busiest(annotations, most)) for most in TOP_RATERS]

    labels = hard_labels(annotations.class_counts().astype(np.float64))
    costs = []
    for kind, value, keep in filters:
        if keep.all():
            continue
        counts = Others.among(annotations, keep).counts
        left = counts.any(axis=1)
        changed = left & (hard_labels(counts.astype(np.float64)) != labels)
        totals = (keep, volume[~keep], ~left, changed)
        costs.append(FilterCost(kind, value, *(int(values.sum()) for values in totals)))
    return costs


def _busiest(annotations: Annotations, most: int) -> Mask:
    """Ask the filter that training uses, so that equal volumes are ordered as it orders them."""
    logger = logging.getLogger(filter_raters.__module__)
    was_disabled, logger.disabled = logger.disabled, True  # it would report a loss that is not real
    try:
        return annotations.rater_positions(filter_raters(annotations, top_k=most).raters) >= 0
    finally:
        logger.disabled = was_disabled
