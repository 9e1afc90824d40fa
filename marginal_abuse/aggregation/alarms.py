"""Check a label model's output against the votes, and warn of signs that it is wrong.

Throughout, `labels` has the position of the class that the model gives each item. A finding is a
sentence or two for the user.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from marginal_abuse.aggregation.base import LabelModel, winners
from marginal_abuse.aggregation.majority import VoteShare
from marginal_abuse.data.annotations import Annotations, Floats, Ints, hard_labels
from marginal_abuse.errors import listed

logger = logging.getLogger(__name__)

RATE_RATIO = 1.5  # a class's share may grow or shrink by this factor
RATE_GAP = 0.15  # or by this share of all items
FEW_ITEMS = 5  # a shift of fewer items than this is no pattern
OVERTURNED_SHARE = 0.01
NEXT_GRADE = 0.1  # a move to the next grade counts as this much of an overturned item
LONE_SHARE = 0.5
FEW_SHARED_VOTES = 10
STRANDED_SHARE = 0.1
_UNCONVERGED = "The model reached its step limit before it converged. Raise its `n_iter` setting."
_SHARE_MORE = "Have several raters label the same items, or use majority vote."


class Alarm(NamedTuple):
    """A warning about one aggregation.

    Attributes:
        kind: `prevalence`, `overturned`, `convergence`, `overlap`, or a model's own kind.
        message: What was found, its likely cause, and what to do.
    """

    kind: str
    message: str


def find_alarms(annotations: Annotations, model: LabelModel, probabilities: Floats) -> list[Alarm]:
    """Return the alarms about a model's labels. Majority vote estimates nothing and raises none.

    `probabilities` are the model's for these items, as [items, classes].
    """
    if isinstance(model, VoteShare):
        return []
    labels = hard_labels(probabilities, annotations.ordered)
    checks = {
        "prevalence": _prevalence(annotations, labels),
        "overturned": _overturned(annotations, labels),
        "convergence": None if model.converged else _UNCONVERGED,
        "overlap": _overlap(annotations),
    }
    raised = {kind: finding for kind, finding in checks.items() if finding}
    return [Alarm(*alarm) for alarm in model.review_alarms(raised).items()]


def log_alarms(alarms: Mapping[str, Sequence[Alarm]], question: str = "") -> None:
    """Warn of each method's alarms.

    `alarms` is keyed by the method's name. `question` is the question's name, if it has one.
    """
    where = f" on {question!r}" if question else ""
    for method, raised in alarms.items():
        for alarm in raised:
            logger.warning(f"{method}{where}: {alarm.message}")


def _class_sets(annotations: Annotations) -> tuple[list[str], Floats]:
    """Return the titles of the sets of classes to watch, and 0/1 for members as [sets, classes].

    Each class is a set. For grades, the sets are those above and those below each step.
    """
    names = [listed([name]) for name in annotations.classes]
    if not annotations.ordered:
        return [f"the class {name}" for name in names], np.eye(len(names))
    titles = [f"{name} or higher" for name in names[1:-1]] + [names[-1], names[0]]
    titles += [f"{name} or lower" for name in names[1:-1]]
    at_most = np.tri(len(names))[:-1]
    return [f"the grade {title}" for title in titles], np.vstack([1 - at_most, at_most])


def _prevalence(annotations: Annotations, labels: Ints) -> str | None:
    """Return a finding if the model gives some class far more or fewer items than the vote does."""
    titles, members = _class_sets(annotations)
    possible = winners(annotations)
    inside = members @ possible
    # The fewest and the most items that the vote can give each set, as its ties go either way.
    fewest = (inside == possible.sum(axis=0)).sum(axis=1)
    most = (inside > 0).sum(axis=1)
    modelled = members @ np.bincount(labels, minlength=annotations.n_classes)
    voted = np.clip(modelled, fewest, most)
    gap = np.abs(modelled - voted)
    far = np.maximum(modelled, voted) > RATE_RATIO * np.minimum(modelled, voted)
    far = (far | (gap > RATE_GAP * annotations.n_items)) & (gap >= FEW_ITEMS)
    if not far.any():
        return None
    worst = 1 if annotations.is_binary else int(np.argmax(gap * far))
    low, high, share = np.array([fewest, most, modelled])[:, worst] / annotations.n_items
    if low == high:
        by_vote = f"{low:.1%}"
    elif share < low:
        by_vote = f"{low:.1%} if no tie goes to it ({high:.1%} if all do)"
    else:
        by_vote = f"{high:.1%} if all ties go to it ({low:.1%} if none do)"
    return (
        f"The model gives {titles[worst]} to {share:.1%} of the items, and "
        f"{'the median' if annotations.ordered else 'majority'} vote to {by_vote}. The model may "
        "be correcting strict or lenient raters, or it may have misjudged them. Read some of the "
        "items on which the two differ, and use majority vote if you side with it."
    )


def _overturned(annotations: Annotations, labels: Ints) -> str | None:
    """Return a finding if the model changes the label of too many unanimous items."""
    counts = annotations.class_counts()
    voted = counts.argmax(axis=1)
    unanimous = (np.count_nonzero(counts, axis=1) == 1) & (annotations.votes_per_item() > 1)
    overturned = unanimous & (labels != voted)
    # A model that knows which raters are strict may rightly move a label by one grade.
    slight = annotations.ordered & (annotations.n_classes > 2) & (np.abs(labels - voted) == 1)
    harm = overturned * np.where(slight, NEXT_GRADE, 1)
    # By class, or the loss of a rare class would hide among the items of a common one.
    lost, had = (np.bincount(voted, mask) for mask in (harm, unanimous))
    if (lost > OVERTURNED_SHARE * had).any():
        return (
            f"The model overturns {overturned.sum():,} of {unanimous.sum():,} unanimous items: "
            f"{listed(annotations.items['item'].filter(overturned), 3)}. It has too little "
            "trust in their raters to follow them. Read these items, and use majority vote if the "
            "raters were right."
        )
    return None


def _overlap(annotations: Annotations) -> str | None:
    """Return a finding if raters share too few items to be compared."""
    n_votes = annotations.votes_per_item()
    shared = annotations.sum_by_rater((n_votes > 1)[annotations.item_index])
    thin = shared < FEW_SHARED_VOTES
    thin_share = annotations.votes_per_rater()[thin].sum() / annotations.n_votes
    if thin_share > LONE_SHARE:
        return (
            f"Raters overlap too little to be judged: {thin_share:.0%} of the votes come from "
            f"raters who share fewer than {FEW_SHARED_VOTES} items with anyone. {_SHARE_MORE}"
        )
    if (lone_share := (n_votes == 1).mean()) > LONE_SHARE:
        return (
            f"Raters overlap little: {lone_share:.0%} of the items have one vote, so what the "
            f"model knows about the raters comes from the rest. {_SHARE_MORE}"
        )
    if (teams := _team_shares(annotations)).max() < 1 - STRANDED_SHARE:
        return (
            f"The raters form {len(teams):,} groups with no item in common, so the model cannot "
            "tell a strict group from one that was given different items. Have some items "
            "labelled by raters from every group, or use majority vote."
        )
    return None


def _team_shares(annotations: Annotations) -> Floats:
    """Return each team's share of the votes. A team is the raters whom shared items connect."""
    raters = annotations.rater_index
    last_raters = raters[annotations.votes_per_item().cumsum() - 1]  # of each item
    pairs = raters, last_raters[annotations.item_index]
    # The last rater of all links to themselves, so the matrix comes out square.
    links = scipy.sparse.coo_array((np.ones(len(raters)), pairs))
    teams = scipy.sparse.csgraph.connected_components(links, directed=False)[1]
    return np.bincount(teams[raters]) / len(raters)
