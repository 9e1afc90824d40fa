"""The settings that several aggregators share: `prior` and `n_iter`."""

from collections.abc import Sequence

import numpy as np

from marginal_abuse.aggregation.base import Floats, leading
from marginal_abuse.aggregation.matrices import normalise
from marginal_abuse.data.annotations import Annotations
from marginal_abuse.errors import UserError, listed


def class_prior(annotations: Annotations, prior: float | Sequence[float] | None) -> Floats:
    """The `prior` setting as [classes]. None is the share of items that each class wins."""
    if prior is None:
        leads = leading(annotations.class_counts().astype(np.float64))
        wins = leads @ (1 / leads.sum(axis=0))
        return normalise(wins + 0.5)  # a class that never wins stays possible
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
