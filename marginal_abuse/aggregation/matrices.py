"""Votes as sparse matrices, and the few array operations that label models are made of."""

from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from marginal_abuse.aggregation.base import Floats
from marginal_abuse.data.annotations import Annotations
from marginal_abuse.errors import UserError

if TYPE_CHECKING:
    from scipy.sparse import csr_array

TINY = 1e-10  # the floor of a probability whose logarithm is taken
MAX_CELLS = 10_000_000  # raters × classes²
NARROW = 1500
_CHUNK = 16_000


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


def count_votes(votes: "csr_array", weights: Floats, n_classes: int) -> Floats:
    """Sum [items, k] weights over each rater's votes, giving [raters, k, vote]."""
    return (votes.T @ weights).reshape(-1, n_classes, weights.shape[1]).swapaxes(1, 2)


def sum_evidence(votes: "csr_array", evidence: Floats) -> Floats:
    """Sum [raters, k, vote] evidence over each item's votes, giving [items, k]."""
    return votes @ evidence.swapaxes(1, 2).reshape(-1, evidence.shape[1])


def gram(matrix: "csr_array") -> Floats:
    """MᵀM as a dense array, for a matrix of at most `NARROW` columns."""
    total = np.zeros((matrix.shape[1],) * 2)
    for start in range(0, matrix.shape[0], _CHUNK):  # a chunk stays in the processor's cache
        chunk = matrix[start : start + _CHUNK]
        if chunk.nnz > chunk.shape[0] * chunk.shape[1] / 20:  # from here on BLAS is faster
            dense = chunk.toarray()
            total += dense.T @ dense
        else:
            total += (chunk.T @ chunk).toarray()
    return total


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


def row_max(scores: Floats) -> Floats:
    # NumPy is several times slower to reduce short rows than to sweep over columns.
    return reduce(np.maximum, scores.T)


def softmax(scores: Floats) -> Floats:
    weights = scores - row_max(scores)[:, None]
    np.exp(weights, out=weights)
    weights /= np.einsum("ik->i", weights)[:, None]
    return weights


def log(probabilities: Floats) -> Floats:
    return np.log(np.maximum(probabilities, TINY))


def _by_item(annotations: Annotations, values: Floats, columns: Any, width: int) -> "csr_array":
    from scipy.sparse import csr_array  # slow to import, and majority vote does without

    starts = np.append(0, np.cumsum(annotations.votes_per_item())).astype(np.int32)
    return csr_array((values, columns, starts), shape=(annotations.n_items, width))
