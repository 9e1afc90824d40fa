"""From the heads' logits to one score a text. Checkpoints and bundles share this code."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from marginal_abuse.tasks.kinds import Binary, Task, sigmoid

if TYPE_CHECKING:
    from marginal_abuse.aggregation import LabelModel
    from marginal_abuse.data import Annotations


@dataclass(frozen=True, eq=False)
class Pooling:
    """A rule that pools heads, in float64.

    Attributes:
        kind: `mean` averages the heads' probabilities, `vote` takes the share of heads above
            0.5, `dense` is a logistic layer on their logits, and `label_model` treats their
            decisions as votes.
        weights: One for each head. Without them `mean` and `vote` weigh all heads alike.
        bias: The dense layer's.
        label_model: A model fitted on `head_votes`.
        task: The kind of question. `dense` and `label_model` are for yes/no questions only.
    """

    kind: Literal["mean", "vote", "dense", "label_model"] = "mean"
    weights: NDArray[np.float64] | None = None
    bias: float = 0.0
    label_model: "LabelModel | None" = None
    task: Task = Binary()  # noqa: RUF009 (frozen)

    def __call__(self, logits: NDArray[np.floating]) -> NDArray[np.float64]:
        """Return scores [texts] from logits [texts, heads].

        With K classes or grades, return probabilities [texts, K] from [texts, heads × (K − 1)].
        A text with a logit that is not finite gets NaN.
        """
        wide = logits.astype(np.float64, copy=False)
        if self.label_model is not None:
            scores = self.label_model.predict_proba(head_votes(wide))[:, 1]
        elif self.kind == "dense":
            scores = sigmoid((wide * np.asarray(self.weights)).sum(1) + self.bias)
        elif self.kind == "vote":
            votes = self.task.decide(self.opinions(wide))
            shares = [self._mean(votes == position) for position in range(len(self.task.classes))]
            scores = self.task.compact(np.stack(shares, axis=-1))
        else:
            scores = self._mean(self.task.compact_link(self._by_head(wide)))
        scores = scores.clip(0, 1)
        scores[~np.isfinite(wide).all(1)] = np.nan
        return scores

    def opinions(self, logits: NDArray[np.floating]) -> NDArray[np.float64]:
        """Return each head's probabilities, as [texts, heads, classes]."""
        return self.task.link(self._by_head(logits))

    def _by_head(self, logits: NDArray[np.floating]) -> NDArray[np.floating]:
        return logits.reshape(len(logits), -1, self.task.n_logits)

    def _mean(self, values: NDArray[Any]) -> NDArray[np.float64]:
        return np.average(values, axis=1, weights=self.weights)

    def state(self) -> dict[str, Any]:
        """Return the pooling as plain values, which `from_state` takes."""
        return {
            "kind": self.kind,
            "weights": None if self.weights is None else self.weights.tolist(),
            "bias": self.bias,
            "label_model": None if self.label_model is None else self.label_model.state(),
            "task": self.task.state(),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Pooling":
        """Return the pooling that `state` stored."""
        weights = None if state["weights"] is None else np.array(state["weights"], dtype=np.float64)
        if state["label_model"] is None:
            # MIGRATION: poolings stored before there were grades have no `task`.
            task = Task.from_state(state.get("task") or Binary().state())
            return cls(state["kind"], weights, state["bias"], task=task)
        from marginal_abuse.aggregation import LabelModel  # it loads polars, so only if needed

        return cls(state["kind"], label_model=LabelModel.from_state(state["label_model"]))


def head_votes(logits: NDArray[np.floating]) -> "Annotations":
    """Return each head's yes or no on each text, as if the heads were raters."""
    import polars as pl

    from marginal_abuse.data.annotations import BINARY, Annotations

    n_items, n_heads = logits.shape
    return Annotations(
        pl.DataFrame({"item": np.arange(n_items)}).cast(pl.String),
        tuple(f"{head:07d}" for head in range(n_heads)),
        BINARY,
        np.repeat(np.arange(n_items, dtype=np.int32), n_heads),
        np.tile(np.arange(n_heads, dtype=np.int32), n_items),
        (logits > 0).ravel().astype(np.int32),
    )
