"""Raters as confusion matrices: the model that most methods return, and the sums that fit it.

Votes are held as a sparse matrix, so that an E or M step is one matrix product.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import polars as pl
import scipy  # it loads `scipy.sparse` on first use, which majority vote never makes
from numpy.typing import ArrayLike

from marginal_abuse.aggregation.base import LabelModel, rates_table
from marginal_abuse.data.annotations import Annotations, Floats, leading
from marginal_abuse.errors import UserError, listed

TINY = 1e-10  # the floor of a probability whose logarithm is taken
MAX_CELLS = 10_000_000  # raters × classes²
NARROW = 1500  # the most columns for which MᵀM is formed as a dense array
_CHUNK = 16_000  # rows multiplied at a time


@dataclass(eq=False, repr=False)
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
        cls, annotations: Annotations, probabilities: Floats, crowd_votes: float = 1.0
    ) -> "ConfusionModel":
        """Return the model that counts each rater's votes against these class probabilities.

        Each row of a rater's matrix also gets `crowd_votes` votes that follow the crowd's matrix.
        """
        counts = count_votes(vote_matrix(annotations), probabilities, annotations.n_classes)
        crowd = normalise(counts.sum(axis=0))
        prior = probabilities.mean(axis=0)
        confusion = normalise(counts + crowd_votes * crowd)
        return cls(annotations.raters, annotations.classes, prior, confusion, crowd)

    def predict_proba(self, annotations: Annotations) -> Floats:
        if tuple(self.classes) != annotations.classes:
            raise UserError(
                f"The label model was fitted on the classes {listed(self.classes)}, "
                f"and these votes have {listed(annotations.classes)}."
            )
        return softmax(self.log_joint(annotations))

    def log_joint(self, annotations: Annotations) -> Floats:
        """Return log P(class, votes), as [items, classes]."""
        confusion = look_up(annotations, self.raters, self.confusion, self.crowd)
        return log(self.prior) + sum_evidence(vote_matrix(annotations), log(confusion))

    def rater_table(self, annotations: Annotations) -> pl.DataFrame:
        confusion = look_up(annotations, self.raters, self.confusion, self.crowd)
        recall = np.einsum("rkk->rk", confusion)
        rates = {"accuracy": recall @ self.prior}
        if annotations.is_binary:
            rates |= {"sensitivity": recall[:, 1], "specificity": recall[:, 0]}
        return rates_table(annotations, rates)


def look_up(
    annotations: Annotations, raters: Sequence[str], known: Floats, other: Floats
) -> Floats:
    """Return an entry of `known` for each of `annotations.raters`, in their order.

    `known` has an entry, such as a confusion matrix, for each id in `raters`. A rater who is not
    among those gets `other`.
    """
    positions = annotations.rater_positions(raters)
    rows = known[positions]
    rows[positions < 0] = other
    return rows


def shrunk_model(
    annotations: Annotations, prior: Floats, confusion: Floats, crowd: Floats
) -> ConfusionModel:
    """Return a `ConfusionModel` of these arrays, with each rater's matrix smoothed.

    The arrays are as in that class. Each row gains one vote that follows the crowd, and one that is
    random. A moment estimate can be exactly 0, which would let one vote overrule all the others.
    """
    seen = np.outer(annotations.votes_per_rater(), prior)[:, :, None]
    confusion = normalise(seen * confusion + crowd + 1 / len(crowd))
    return ConfusionModel(annotations.raters, annotations.classes, prior, confusion, crowd)


def require_room(annotations: Annotations) -> None:
    """Refuse a label set whose confusion matrices would fill the memory."""
    if annotations.n_raters * annotations.n_classes**2 > MAX_CELLS:
        raise UserError(
            f"{annotations.n_raters:,} raters and {annotations.n_classes:,} classes need over "
            f"{MAX_CELLS:,} confusion-matrix cells. Merge classes, or use majority vote."
        )


# The `prior` setting of the methods that match moments.


def check_prior(prior: float | Sequence[float] | None) -> None:
    """Refuse a `prior` setting that no data could make valid."""
    values = np.atleast_1d(0.5 if prior is None else prior)
    valid = values.dtype.kind == "f" and values.ndim == 1 and ((values > 0) & (values < 1)).all()
    if not valid or (isinstance(prior, Sequence) and abs(values.sum() - 1) > 0.02):
        raise UserError(
            "`prior` must be the positive rate, above 0 and below 1, or a list of one rate for "
            f"each class that sums to 1. It is {prior!r}."
        )


def class_prior(annotations: Annotations, prior: float | Sequence[float] | None) -> Floats:
    """Return each class's rate, as [classes], from the `prior` setting.

    One number is the positive rate. None is the share of items that each class wins.
    """
    if prior is None:
        leads = leading(annotations.class_counts())
        wins = leads @ (1 / leads.sum(axis=0))
        return normalise(wins + 0.5)  # a class that never wins stays possible
    if isinstance(prior, int | float):
        annotations.require_binary("A `prior` of one number")
        prior = [1 - prior, prior]
    if len(prior) != annotations.n_classes:
        raise UserError(
            f"`prior` has {len(prior)} values, and the classes are {listed(annotations.classes)}."
        )
    return normalise(prior)


# Votes as sparse matrices.


def vote_matrix(annotations: Annotations) -> "scipy.sparse.csr_array":
    """Return a 0/1 matrix with a row for each item and a column for each (rater, vote) pair."""
    require_room(annotations)
    columns = annotations.rater_index * annotations.n_classes + annotations.label_index
    ones = rater_matrix(annotations)
    width = annotations.n_raters * annotations.n_classes
    return scipy.sparse.csr_array((ones.data, columns, ones.indptr), (annotations.n_items, width))


def rater_matrix(annotations: Annotations, values: ArrayLike = 1.0) -> "scipy.sparse.csr_array":
    """Return a sparse [items, raters] matrix that holds each vote's entry in `values`, or 1."""
    # The votes are in order of item already, so SciPy need not sort them.
    starts = np.append(0, annotations.votes_per_item()).cumsum(dtype=np.int32)
    cells = np.full(annotations.n_votes, values)
    return scipy.sparse.csr_array((cells, annotations.rater_index, starts))


def count_votes(votes: "scipy.sparse.csr_array", weights: Floats, n_classes: int) -> Floats:
    """Return the items' weights, summed over each rater's votes for each class: an M step.

    `votes` is a `vote_matrix`, and `weights` is [items, k], such as each class's probability. The
    result is [raters, k, vote].
    """
    return (votes.T @ weights).reshape(-1, n_classes, weights.shape[1]).swapaxes(1, 2)


def sum_evidence(votes: "scipy.sparse.csr_array", evidence: Floats) -> Floats:
    """Return the evidence, summed over each item's votes: an E step.

    `votes` is a `vote_matrix`, and `evidence` is [raters, k, vote], such as the logarithms of
    confusion matrices. The result is [items, k].
    """
    return votes @ evidence.swapaxes(1, 2).reshape(-1, evidence.shape[1])


def gram(matrix: "scipy.sparse.csr_array") -> Floats:
    """Return MᵀM as a dense array, for a matrix of at most `NARROW` columns."""
    total = np.zeros((matrix.shape[1],) * 2)
    for start in range(0, matrix.shape[0], _CHUNK):  # a chunk stays in the processor's cache
        chunk = matrix[start : start + _CHUNK]
        if chunk.nnz > np.prod(chunk.shape) / 20:  # from here on BLAS is faster
            chunk = chunk.toarray()
        total += chunk.T @ chunk
    return total


class PairSums:
    """Σ MᵀM over some sparse matrices, with a zero diagonal. It multiplies, but is never formed.

    If the rows are items and the columns raters, cell [a, b] sums over the items that both saw.
    """

    def __init__(self, *matrices: "scipy.sparse.csr_array") -> None:
        self.matrices = matrices
        self.diagonal = sum(matrix.power(2).sum(axis=0) for matrix in matrices)

    def __matmul__(self, other: np.ndarray) -> Floats:
        return sum(m.T @ (m @ other) for m in self.matrices) - (self.diagonal * other.T).T


# Rows of probabilities.


def normalise(weights: ArrayLike) -> Floats:
    """Return the weights scaled to sum to 1 on the last axis. A row of zeros becomes uniform."""
    floored = np.maximum(weights, 1e-300)
    return floored / floored.sum(axis=-1, keepdims=True)


def row_max(scores: Floats) -> Floats:
    """Return each row's maximum. NumPy reduces short rows far slower than it sweeps columns."""
    return reduce(np.maximum, scores.T)


def softmax(scores: Floats) -> Floats:
    """Return each row's softmax, without the slow reductions over short rows that SciPy's has."""
    weights = scores - row_max(scores)[:, None]
    np.exp(weights, out=weights)
    weights /= np.einsum("ik->i", weights)[:, None]
    return weights


def log(probabilities: Floats) -> Floats:
    """Return the logarithm, floored so that it is finite."""
    return np.log(np.maximum(probabilities, TINY))
