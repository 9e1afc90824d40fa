"""Our best label model: two hierarchical models of the crowd, weighted by how well they predict."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from marginal_abuse.aggregation.base import Aggregator, Floats, LabelModel
from marginal_abuse.aggregation.confusion import ConfusionModel, look_up, require_classes
from marginal_abuse.aggregation.gold import gold_classes, item_keys
from marginal_abuse.aggregation.majority import VoteShare
from marginal_abuse.aggregation.matrices import (
    count_votes,
    log,
    normalise,
    softmax,
    sum_evidence,
    vote_matrix,
)
from marginal_abuse.aggregation.settings import check_steps
from marginal_abuse.data.annotations import Annotations

SUBTYPES = 4
CELL_VOTES = 2.5  # a prior is worth this many votes for each cell of a confusion matrix
SKILL_VOTES = 5.0  # the crowd's error rate is worth this many of a rater's votes
TOLERANCE = 1e-4  # the probability that an item moves between classes in one step, on average


class Bayesian(Aggregator):
    """Confusion matrices under priors learnt from the crowd, with and without item subtypes.

    Both models have P(class k, subtype m, votes) = π[k, m] · ∏ θ[rater, k, m, vote], and each row
    of θ has a Dirichlet prior that follows the crowd's errors and the rater's own error rate.

    - The first has one subtype. It is a hierarchical Dawid-Skene, and learns the crowd's biases.
    - The second has four a class, as in EBCC (Li, Rubinstein and Cohn, ICML 2019), so that raters
      who err on the same items do not count as independent evidence.

    Each alternates posterior means of π and θ with the items' posteriors. The two are then
    stacked (Yao et al., Bayesian Analysis, 2018): averaged with the weights under which each
    item's votes, left out of the counts, are likeliest.

    Args:
        gold: Items whose class is known: a table with `item` and `label` columns, or a mapping
            from item to label. They keep that class, and teach the model about their raters.
        n_iter: The most steps for each model.

    Example:
        >>> from marginal_abuse.data import simulate
        >>> votes = simulate(n_items=500).annotations
        >>> first = votes.items["item"][0]
        >>> Bayesian(gold={first: "1"}).fit(votes).predict_proba(votes)[0]
        array([0., 1.])
    """

    def __init__(self, gold: str | dict[str, str] | None = None, n_iter: int = 500) -> None:
        check_steps(n_iter)
        self.gold = gold
        self.n_iter = n_iter

    def fit(self, annotations: Annotations) -> LabelModel:
        gold = gold_classes(annotations, self.gold)
        fits = [
            _fit_mixture(annotations, n_subtypes, row_prior, gold, self.n_iter)
            for n_subtypes, row_prior in ((1, _crowd_prior), (SUBTYPES, _subtype_prior))
        ]
        weights = _stack(np.stack([fit.held_out for fit in fits], axis=1))
        keys = item_keys(annotations).filter(gold >= 0)
        return StackedModel(
            annotations.raters,
            annotations.classes,
            [weight * fit.shares for weight, fit in zip(weights, fits, strict=True)],
            [fit.confusion for fit in fits],
            [np.average(fit.confusion, 0, annotations.votes_per_rater()) for fit in fits],
            dict(zip(keys, gold[gold >= 0].tolist(), strict=True)),
            all(fit.converged for fit in fits),
        )


@dataclass(eq=False)
class StackedModel(LabelModel):
    """A weighted average of mixtures. Each list has one entry a mixture.

    Attributes:
        shares: P(class, subtype) times the mixture's weight, as [class, subtype].
        confusions: P(vote | class, subtype), as [raters, class, subtype, vote].
        crowds: The same for any other rater.
        gold: The class's position for each gold item.
    """

    raters: Sequence[str]
    classes: Sequence[str]
    shares: list[Floats]
    confusions: list[Floats]
    crowds: list[Floats]
    gold: dict[str, int]
    converged: bool = True

    def predict_proba(self, annotations: Annotations) -> Floats:
        require_classes(self.classes, annotations)
        votes, n_classes = vote_matrix(annotations), annotations.n_classes
        probabilities = np.zeros((annotations.n_items, n_classes))
        for shares, confusion in self._mixtures(annotations):
            evidence = log(confusion).reshape(annotations.n_raters, -1, n_classes)
            posterior = softmax(log(shares.ravel() / shares.sum()) + sum_evidence(votes, evidence))
            probabilities += shares.sum() * _by_class(posterior, n_classes)
        if self.gold:
            gold = item_keys(annotations).replace_strict(self.gold, default=-1).to_numpy()
            probabilities[gold >= 0] = np.eye(n_classes)[gold[gold >= 0]]
        return probabilities.clip(0, 1)

    def rater_table(self, annotations: Annotations) -> pl.DataFrame:
        joint = sum(np.einsum("km,rkml->rkl", *mixture) for mixture in self._mixtures(annotations))
        prior, confusion = sum(shares.sum(axis=1) for shares in self.shares), normalise(joint)
        marginal = ConfusionModel(annotations.raters, self.classes, prior, confusion, confusion[0])
        return marginal.rater_table(annotations)

    def _mixtures(self, annotations: Annotations) -> Iterator[tuple[Floats, Floats]]:
        for shares, confusion, crowd in zip(self.shares, self.confusions, self.crowds, strict=True):
            yield shares, look_up(annotations, self.raters, confusion, crowd)


class _Fit(NamedTuple):
    shares: Floats
    confusion: Floats
    held_out: Floats
    converged: bool


def _fit_mixture(
    annotations: Annotations,
    n_subtypes: int,
    row_prior: Callable[[Floats], Floats],
    gold: NDArray[np.int64],
    n_iter: int,
) -> _Fit:
    votes, n_classes, known = vote_matrix(annotations), annotations.n_classes, gold >= 0
    shape = (annotations.n_raters, n_classes, n_subtypes, n_classes)
    ruled_out = np.where(np.arange(n_classes).repeat(n_subtypes) == gold[known, None], 0, -np.inf)

    # A class's subtypes start as its items from the unanimous to the contested. Unlike a random
    # start, this depends on no id.
    voted = VoteShare().predict_proba(annotations)
    gaps = voted.reshape(-1, 1) - np.linspace(1, 1 / n_classes, n_subtypes)
    voted[known] = np.eye(n_classes)[gold[known]]
    updated = (voted.reshape(-1, 1) * softmax(-4 * gaps**2)).reshape(len(voted), -1)

    for _ in range(n_iter):
        posterior = updated
        counts = count_votes(votes, posterior, n_classes).reshape(shape)
        cells = (counts + row_prior(counts)).reshape(len(counts), -1, n_classes)
        shares = normalise(np.einsum("ic->c", posterior) + 1)
        scores = sum_evidence(votes, log(normalise(cells)))
        scores += log(shares)
        scores[known] += ruled_out
        updated = softmax(scores)
        before, voted = voted, _by_class(updated, n_classes)
        if converged := bool(np.abs(voted - before).sum() / 2 < TOLERANCE * len(voted)):
            break

    scores = log(shares) + _held_out_evidence(annotations, cells, posterior)
    scores[known] += ruled_out
    held_out = np.logaddexp.reduce(scores, axis=1)
    return _Fit(shares.reshape(n_classes, -1), normalise(cells).reshape(shape), held_out, converged)


def _crowd_prior(counts: Floats) -> Floats:
    """Pseudo-counts: the crowd's confusion matrix, with its errors scaled to the rater's."""
    n_classes = counts.shape[-1]
    right = np.eye(n_classes)[:, None]
    error_rate, errors = _error_rates(counts)
    plain = (1 - error_rate) * right + error_rate * normalise(1 - right)
    crowd = normalise(counts.sum(axis=0) + SKILL_VOTES * plain)
    expected = np.einsum("rkml,km->r", counts, (crowd * (1 - right)).sum(axis=2))
    ratio = (errors + SKILL_VOTES * error_rate) / (expected + SKILL_VOTES * error_rate)
    ratio = ratio.reshape(-1, 1, 1, 1)
    right_ratio = (1 - ratio * error_rate).clip(0.02) / (1 - error_rate)
    mean = normalise(crowd * (right_ratio * right + ratio * (1 - right)))
    return CELL_VOTES * n_classes * mean + right


def _subtype_prior(counts: Floats) -> Floats:
    """Pseudo-counts: the rater's error rate, spread as the crowd's errors are in that subtype.

    The votes alone do not say which class a subtype belongs to. So this prior expects a rater
    to be equally accurate on all classes, and adds three right votes, as EBCC's does.
    """
    n_classes = counts.shape[-1]
    right = np.eye(n_classes)[:, None]
    error_rate, errors = _error_rates(counts)
    own_rate = (errors + SKILL_VOTES * error_rate) / (counts.sum(axis=(1, 2, 3)) + SKILL_VOTES)
    own_rate = own_rate.reshape(-1, 1, 1, 1)
    spread = normalise((counts.sum(axis=0) + n_classes) * (1 - right))
    return CELL_VOTES * n_classes * ((1 - own_rate) * right + own_rate * spread) + 3 * right


def _error_rates(counts: Floats) -> tuple[float, Floats]:
    """The crowd's error rate, and each rater's number of errors."""
    errors = counts.sum(axis=(1, 2, 3)) - np.einsum("rkmk->r", counts)
    return (errors.sum() + 1) / (counts.sum() + 3), errors


def _held_out_evidence(annotations: Annotations, cells: Floats, posterior: Floats) -> Floats:
    """log P(an item's votes | subtype), with that item's own part taken out of the counts."""
    items, raters = annotations.item_index, annotations.rater_index
    columns = raters.astype(np.int64) * annotations.n_classes + annotations.label_index
    evidence = np.empty_like(posterior)
    for subtype, rows in enumerate(cells.swapaxes(0, 1)):  # in turn, to keep memory small
        own = posterior[:, subtype].take(items)
        chance = (rows.ravel().take(columns) - own) / (rows.sum(axis=1).take(raters) - own)
        evidence[:, subtype] = np.bincount(items, log(chance))
    return evidence


def _stack(held_out: Floats) -> Floats:
    """The two weights that maximise Σ log(w · first + (1 − w) · second), by bisection."""
    first, second = softmax(held_out).T
    weight, step = 0.5, 0.25
    for _ in range(20):
        slope = ((first - second) / (weight * first + (1 - weight) * second)).mean()
        weight, step = weight + step * np.sign(slope.round(9)), step / 2
    return np.array([weight, 1 - weight])


def _by_class(posterior: Floats, n_classes: int) -> Floats:
    return np.einsum("ikm->ik", posterior.reshape(len(posterior), n_classes, -1))
