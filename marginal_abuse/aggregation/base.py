"""The plug-in interface: an `Aggregator` holds settings, and its `fit` returns a `LabelModel`.

Also here: which labels the vote allows, the table of raters, and how a label model is stored.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from marginal_abuse.data.annotations import (
    Annotations,
    Floats,
    Ints,
    Mask,
    hard_labels,
    leading,
    median,
)
from marginal_abuse.errors import UserError
from marginal_abuse.migrations import upgraded, version_of, with_moved_classes
from marginal_abuse.plugins import class_path, import_stored_class


class LabelModel(ABC):
    """What an aggregator learnt about the raters.

    A subclass supplies `predict_proba`, and keeps each constructor argument as an attribute of
    the same name, as a dataclass does. `state` stores those: plain values, NumPy arrays and other
    label models.

    Attributes:
        converged: False if fitting reached its step limit while the estimates still moved.
    """

    converged: bool = True

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"  # and not its arrays

    @abstractmethod
    def predict_proba(self, annotations: Annotations) -> Floats:
        """Return class probabilities as [items, classes]. Items and raters may be new."""

    def rater_table(self, annotations: Annotations) -> pl.DataFrame:
        """Return a row for each rater who voted: `rater`, `n_votes` and `accuracy`.

        A yes/no question adds `sensitivity` and `specificity`. By default these are the rates
        expected under the model's own class probabilities.
        """
        return agreement_table(annotations, self.predict_proba(annotations))

    def review_alarms(self, raised: dict[str, str]) -> dict[str, str]:
        """Return the warnings to give about this model's labels, as {kind: message}.

        `raised` has those that the general checks in `alarms.py` found. A subclass may change them
        or add its own.
        """
        return raised

    def remarks_on(self, annotations: Annotations) -> list[str]:
        """Return sentences about these items' labels to log, even when nothing is wrong."""
        return []

    def state(self) -> dict[str, Any]:
        """Return `format_version`, `class_path` and `init_args`, the constructor's arguments.

        All are plain values, fit for JSON and for a weights-only checkpoint.
        """
        names = inspect.signature(type(self)).parameters
        return {
            **version_of("label model"),
            "class_path": class_path(type(self)),
            "init_args": {name: _to_plain(getattr(self, name)) for name in names},
        }

    @staticmethod
    def from_state(state: Mapping[str, Any]) -> "LabelModel":
        """Return the model from the dict that its `state` method returned."""
        state = with_moved_classes(upgraded("label model", state))
        try:
            cls = import_stored_class(state["class_path"], LabelModel)
            return cls(**_from_plain(state["init_args"]))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"The stored label model is damaged: {error!r}.") from error


class Aggregator(ABC):
    """A way to turn votes into labels.

    It holds settings only: plain-valued constructor arguments, kept under the same names.
    """

    @abstractmethod
    def fit(self, annotations: Annotations) -> LabelModel:
        """Return a model of the raters, learnt from their votes."""


def check_steps(n_iter: int) -> None:
    """Refuse a step limit that allows no step."""
    if not isinstance(n_iter, int) or n_iter < 1:
        raise UserError(f"`n_iter` must be a whole number of at least 1. It is {n_iter!r}.")


def overturned(annotations: Annotations, probabilities: Floats) -> Mask:
    """Return which items get a label that the vote could not give them, however its ties went.

    `probabilities` is a model's [items, classes], and the result is a mask over items.
    """
    labels = hard_labels(probabilities, annotations.ordered)
    return ~winners(annotations)[labels, np.arange(len(labels))]


def winners(annotations: Annotations) -> Mask:
    """Return a mask [classes, items] of the labels that the majority or median vote could give.

    An item has several where its vote is tied.
    """
    counts = annotations.class_counts()
    if not annotations.ordered:
        return leading(counts)
    lowest, highest = median_range(counts)
    grades = np.arange(annotations.n_classes)[:, None]
    return (lowest <= grades) & (grades <= highest)


def median_range(counts: Floats | Ints) -> tuple[Ints, Ints]:
    """Return the positions of each item's lower and upper middle grade, as two arrays [items].

    `counts` is [items, grades]. The two differ where the median is tied.
    """
    return counts.shape[1] - 1 - median(counts[:, ::-1]), median(counts)


def agreement_table(annotations: Annotations, probabilities: Floats) -> pl.DataFrame:
    """Return the table of `LabelModel.rater_table`, with `probabilities` taken as the truth.

    They are [items, classes]. An item whose row is all zeros judges nobody.
    """
    items = annotations.item_index
    labels = annotations.label_index
    right = probabilities[items, labels]
    judged = probabilities.sum(axis=1)[items] > 0
    with np.errstate(invalid="ignore"):  # a rater may have seen no item, or none of a class
        rates = {"accuracy": annotations.sum_by_rater(right) / annotations.sum_by_rater(judged)}
        if annotations.is_binary:
            for name, label in (("sensitivity", 1), ("specificity", 0)):
                seen = annotations.sum_by_rater(probabilities[items, label])
                rates[name] = annotations.sum_by_rater(right * (labels == label)) / seen
    return rates_table(annotations, rates)


def rates_table(annotations: Annotations, rates: Mapping[str, Any]) -> pl.DataFrame:
    """Return a row for each rater: `rater`, `n_votes`, and a column for each of `rates`.

    Each of those has a value for every one of `annotations.raters`. NaN becomes null.
    """
    columns = {"rater": annotations.raters, "n_votes": annotations.votes_per_rater(), **rates}
    return pl.DataFrame(columns).fill_nan(None)


def _to_plain(value: Any) -> Any:
    """Return the value in a form that JSON can hold, with arrays and label models tagged."""
    match value:
        case np.ndarray():
            return {"__array__": value.tolist()}
        case LabelModel():
            return {"__model__": value.state()}
        case np.generic():
            return value.item()
        case Mapping():
            return {_to_plain(key): _to_plain(inner) for key, inner in value.items()}
        case list() | tuple():
            return [_to_plain(inner) for inner in value]
        case None | str() | int() | float():
            return value
    raise UserError(
        f"A label model can store plain values and NumPy arrays, not a {type(value).__name__}."
    )


def _from_plain(value: Any) -> Any:
    """Return the value that `_to_plain` was given."""
    match value:
        case {"__array__": cells} if len(value) == 1:
            return np.array(cells)
        case {"__model__": state} if len(value) == 1:
            return LabelModel.from_state(state)
        case Mapping():
            return {key: _from_plain(inner) for key, inner in value.items()}
        case list():
            return [_from_plain(inner) for inner in value]
    return value
