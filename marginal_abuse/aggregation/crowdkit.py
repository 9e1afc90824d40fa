"""GLAD, MACE, one-coin Dawid-Skene and Wawa from crowd-kit, and conversions to and from it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from marginal_abuse.aggregation.base import Aggregator, LabelModel, check_steps
from marginal_abuse.aggregation.confusion import ConfusionModel, normalise, require_room
from marginal_abuse.aggregation.majority import VoteShare
from marginal_abuse.data.annotations import Annotations, Floats
from marginal_abuse.errors import UserError, listed, silenced

if TYPE_CHECKING:
    import pandas as pd

MODELS = {"glad": "GLAD", "mace": "MACE", "one_coin": "OneCoinDawidSkene", "wawa": "Wawa"}


class CrowdKit(Aggregator):
    """One of crowd-kit's classification models (Ustalov, Pavlichenko and Tseitlin, JOSS 2024).

    The items that it was fitted on get crowd-kit's own probabilities. crowd-kit cannot score
    others, so those go through the confusion matrices that these probabilities imply.

    GLAD and MACE are slow beyond some tens of thousands of votes. MACE starts at random, so it is
    the one method whose result depends on the raters' names.

    Args:
        model: `glad`, `mace`, `one_coin` or `wawa`.
        n_iter: The most EM steps. None is crowd-kit's default. Wawa takes no steps.

    Example:
        >>> from marginal_abuse.data import simulate
        >>> votes = simulate(n_items=500).annotations
        >>> CrowdKit("wawa").fit(votes).predict_proba(votes).shape
        (500, 2)
    """

    def __init__(self, model: str = "mace", n_iter: int | None = None) -> None:
        if model not in list(MODELS):
            raise UserError(f"There is no crowd-kit model {model!r}. There are {listed(MODELS)}.")
        if n_iter is not None:
            check_steps(n_iter)
            if model == "wawa":
                raise UserError("Wawa does not iterate, so it has no `n_iter`.")
        self.model = model
        self.n_iter = n_iter

    def fit(self, annotations: Annotations) -> LabelModel:
        require_room(annotations)
        if np.ptp(annotations.label_index) == 0:  # the models divide by classes − 1
            return VoteShare()
        from crowdkit import aggregation
        from sklearn.base import BaseEstimator

        cls = getattr(aggregation, MODELS[self.model])
        if self.model == "wawa":  # it calls check_is_fitted, which wants scikit-learn's tags
            cls = type("Wawa", (cls, BaseEstimator), {})
        with silenced("crowdkit"):  # it sets off deprecations in pandas
            method = cls() if self.n_iter is None else cls(n_iter=self.n_iter)
            predicted = method.fit_predict_proba(to_frame(annotations))
        probabilities = normalise(
            align(predicted, range(annotations.n_items), annotations.n_classes)
        )
        model = ConfusionModel.from_probabilities(annotations, probabilities)
        if hasattr(method, "loss_history_"):  # MACE and Wawa have no stopping rule
            model.converged = len(method.loss_history_) < method.n_iter
        patterns = dict(zip(_vote_patterns(annotations), probabilities.tolist(), strict=True))
        return RememberingModel(**vars(model), patterns=patterns)


@dataclass(eq=False, repr=False, kw_only=True)
class RememberingModel(ConfusionModel):
    """A confusion model that repeats a stored answer for a set of votes that it has seen.

    `patterns` has the class probabilities for each hash that `_vote_patterns` gave in fitting.
    """

    patterns: dict[str, list[float]]

    def predict_proba(self, annotations: Annotations) -> Floats:
        probabilities = super().predict_proba(annotations)
        for row, pattern in enumerate(_vote_patterns(annotations)):
            if pattern in self.patterns:
                probabilities[row] = self.patterns[pattern]
        return probabilities


def to_frame(annotations: Annotations) -> "pd.DataFrame":
    """Return a row for each vote, with crowd-kit's columns `task`, `worker` and `label`.

    They hold the positions of the item, the rater and the class, which pandas groups fastest.
    """
    import pandas as pd

    columns = {
        "task": annotations.item_index,
        "worker": annotations.rater_index,
        "label": annotations.label_index,
    }
    return pd.DataFrame(columns, dtype=np.int64)


def align(frame: "pd.DataFrame", rows: Sequence[Any], n_classes: int) -> Floats:
    """Return a crowd-kit frame as an array [rows, classes], with 0 for what it left out.

    `rows` are the values of its index to take, in order.
    """
    return frame.reindex(index=rows, columns=range(n_classes)).to_numpy(float, na_value=0)


def _vote_patterns(annotations: Annotations) -> list[str]:
    """Return a hash of who voted what on each item. Items with equal votes have equal results."""
    digests = (
        hashlib.blake2b(f"{label} {rater}".encode(), digest_size=8).digest()
        for rater in annotations.raters
        for label in range(annotations.n_classes)
    )
    codes = np.frombuffer(b"".join(digests), dtype="<u8").reshape(annotations.n_raters, -1)
    sums = np.zeros(annotations.n_items, dtype=np.uint64)
    np.add.at(sums, annotations.item_index, codes[annotations.rater_index, annotations.label_index])
    return [f"{value:x}" for value in sums.tolist()]
