"""Raters as confusion matrices, and the two sparse products that such models are made of."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from marginal_abuse.aggregation.base import Floats, LabelModel, rates_table
from marginal_abuse.data.annotations import Annotations
from marginal_abuse.errors import UserError, listed

if TYPE_CHECKING:
    from scipy.sparse import csr_array

TINY = 1e-10  # the floor of a probability whose logarithm is taken
MAX_CELLS = 10_000_000  # raters × classes²


@dataclass(eq=False)
class ConfusionModel(LabelModel):
    """Raters who vote independently of each other, given the item's class.

        P(class k | votes) ∝ prior[k] · ∏ confusion[rater, k, vote]

    Attributes:
        raters: The ids of the raters that the model knows.
        classes: The class names.
        prior: P(class), as [classes].
        confusion: P(vote | class), as [raters, class, vote].
        crowd: The [class, vote] matrix of any other rater.
    """

    raters: Sequence[str]
    classes: Sequence[str]
    prior: Floats
    confusion: Floats
    crowd: Floats
    converged: bool = True

    @classmethod
    def from_probabilities(
        cls, annotations: Annotations, probabilities: Floats, converged: bool = True
    ) -> "ConfusionModel":
        """Count each rater's votes against class probabilities. Thin rows lean on the crowd's."""
        counts = count_votes(vote_matrix(annotations), probabilities, annotations.n_classes)
        crowd = normalise(counts.sum(axis=0))
        prior, confusion = probabilities.mean(axis=0), normalise(counts + crowd)
        return cls(annotations.raters, annotations.classes, prior, confusion, crowd, converged)

    def predict_proba(self, annotations: Annotations) -> Floats:
        require_classes(self.classes, annotations)
        return softmax(self.log_joint(annotations))

    def log_joint(self, annotations: Annotations) -> Floats:
        """log P(class, votes), as [items, classes]."""
        confusion = look_up(annotations, self.raters, self.confusion, self.crowd)
        return log(self.prior) + sum_evidence(vote_matrix(annotations), log(confusion))

    def rater_table(self, annotations: Annotations) -> pl.DataFrame:
        confusion = look_up(annotations, self.raters, self.confusion, self.crowd)
        recall = np.einsum("rkk->rk", confusion)
        rates = {"accuracy": recall @ self.prior}
        if annotations.is_binary:
            rates |= {"sensitivity": recall[:, 1], "specificity": recall[:, 0]}
        return rates_table(annotations, rates)


def vote_matrix(annotations: Annotations) -> "csr_array":
    """The votes as a sparse 0/1 matrix, with a row an item and a column a (rater, vote) pair."""
    require_room(annotations)
    n_classes = annotations.n_classes
    columns = annotations.rater_index * np.int32(n_classes) + annotations.label_index
    return _by_item(annotations, np.ones(len(columns)), columns, annotations.n_raters * n_classes)


def rater_matrix(annotations: Annotations, values: Floats | None = None) -> "csr_array":
    """A sparse [items, raters] matrix with a value, or 1, for each vote."""
    values = np.ones(annotations.n_votes) if values is None else values
    return _by_item(annotations, values, annotations.rater_index, annotations.n_raters)


def _by_item(annotations: Annotations, values: Floats, columns: Any, width: int) -> "csr_array":
    from scipy.sparse import csr_array  # slow to import, and majority vote does without

    starts = np.append(0, np.cumsum(annotations.votes_per_item())).astype(np.int32)
    return csr_array((values, columns, starts), shape=(annotations.n_items, width))


def count_votes(votes: "csr_array", weights: Floats, n_classes: int) -> Floats:
    """Sum [items, k] weights over each rater's votes, giving [raters, k, vote]."""
    return (votes.T @ weights).reshape(-1, n_classes, weights.shape[1]).swapaxes(1, 2)


def sum_evidence(votes: "csr_array", evidence: Floats) -> Floats:
    """Sum [raters, k, vote] evidence over each item's votes, giving [items, k]."""
    return votes @ evidence.swapaxes(1, 2).reshape(-1, evidence.shape[1])


def look_up(
    annotations: Annotations, raters: Sequence[str], known: Floats, other: Floats
) -> Floats:
    """The rows of `known` for these annotations' raters, and `other` for those not in `raters`."""
    positions = annotations.rater_positions(raters)
    rows = known[positions]
    rows[positions < 0] = other
    return rows


def shrink(confusion: Floats, seen: Floats, crowd: Floats) -> Floats:
    """Add one crowd-like item and one random one to rows that rest on [raters, class] items.

    A moment estimate can be exactly 0, which would let one vote overrule all the others.
    """
    return normalise(seen[:, :, None] * confusion + crowd + 1 / len(crowd))


def class_prior(annotations: Annotations, prior: float | Sequence[float] | None) -> Floats:
    """The `prior` setting as [classes]. None is the share of items that each class wins."""
    if prior is None:
        counts = annotations.class_counts()
        wins = normalise(1.0 * (counts == counts.max(axis=1, keepdims=True)))
        return normalise(wins.sum(axis=0) + 0.5)  # a class that never wins stays possible
    if isinstance(prior, int | float):
        annotations.require_binary("A `prior` of one number")
        prior = [1 - prior, prior]
    if len(prior) != annotations.n_classes:
        raise UserError(
            f"`prior` has {len(prior)} values, and the classes are {listed(annotations.classes)}."
        )
    return normalise(np.array(prior, dtype=np.float64))


def check_prior(prior: float | Sequence[float] | None) -> None:
    """Refuse a `prior` setting that no data could make valid."""
    values = np.atleast_1d(0.5 if prior is None else prior)
    valid = values.dtype.kind == "f" and values.ndim == 1 and ((values > 0) & (values < 1)).all()
    if not valid or (isinstance(prior, Sequence) and abs(values.sum() - 1) > 0.02):
        raise UserError(
            "`prior` must be the positive rate, above 0 and below 1, or a list of one rate for "
            f"each class that sums to 1. It is {prior!r}."
        )


def check_steps(n_iter: int) -> None:
    """Refuse a step limit that allows no step."""
    if not isinstance(n_iter, int) or n_iter < 1:
        raise UserError(f"`n_iter` must be a whole number of at least 1. It is {n_iter!r}.")


def require_classes(classes: Sequence[str], annotations: Annotations) -> None:
    """Refuse votes whose classes are not those that a model was fitted on."""
    if tuple(classes) != annotations.classes:
        raise UserError(
            f"The label model was fitted on the classes {listed(classes)}, "
            f"and these votes have {listed(annotations.classes)}."
        )


def require_room(annotations: Annotations) -> None:
    """Refuse a label set whose confusion matrices would fill the memory."""
    if annotations.n_raters * annotations.n_classes**2 > MAX_CELLS:
        raise UserError(
            f"{annotations.n_raters:,} raters and {annotations.n_classes:,} classes need over "
            f"{MAX_CELLS:,} confusion-matrix cells. Merge classes, or use majority vote."
        )


def normalise(weights: Floats) -> Floats:
    """Scale the last axis to sum to 1. A row of zeros becomes uniform."""
    weights = np.maximum(weights, 1e-300)
    return weights / weights.sum(axis=-1, keepdims=True)


def softmax(scores: Floats) -> Floats:
    # NumPy is several times slower to reduce short rows than to sweep over columns.
    weights = scores - reduce(np.maximum, scores.T)[:, None]
    np.exp(weights, out=weights)
    weights /= np.einsum("ik->i", weights)[:, None]
    return weights


def log(probabilities: Floats) -> Floats:
    return np.log(np.maximum(probabilities, TINY))
