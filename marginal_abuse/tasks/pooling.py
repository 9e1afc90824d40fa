"""From the heads' logits to one score a text. Checkpoints and bundles share this code."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import polars as pl

from marginal_abuse.data.annotations import BINARY, Annotations
from marginal_abuse.tasks.kinds import Binary, Floats, Logits, Task, sigmoid

if TYPE_CHECKING:
    from marginal_abuse.aggregation import LabelModel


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
        sharpening: What `sharpened` then does to the probabilities of classes or grades.
    """

    kind: Literal["mean", "vote", "dense", "label_model"] = "mean"
    weights: Floats | None = None
    bias: float = 0.0
    label_model: "LabelModel | None" = None
    task: Task = Binary()  # noqa: RUF009 (frozen)
    sharpening: list[float] | None = None

    def __call__(self, logits: Logits) -> Floats:
        """Return scores [texts] from logits [texts, heads].

        With K classes or grades, return probabilities [texts, K] from [texts, heads × (K − 1)].
        A text with a logit that is not finite gets NaN.
        """
        logits = logits.astype(np.float64, copy=False)
        task = self.task
        if self.label_model:
            scores = self.label_model.predict_proba(head_votes(logits))[:, 1]
        elif self.kind == "dense":
            scores = sigmoid((logits * np.asarray(self.weights)).sum(1) + self.bias)
        elif self.kind == "vote":
            votes = task.decide(task.link(logits.reshape(-1, task.n_logits)))
            votes = votes.reshape(len(logits), -1)
            shares = [np.average(votes == k, 1, self.weights) for k in range(len(task.classes))]
            scores = task.compact(np.column_stack(shares))
        else:
            by_head = logits.reshape(len(logits), -1, task.n_logits)
            heads = sigmoid(logits) if task == Binary() else task.link(by_head)  # in compact form
            scores = np.average(heads, 1, self.weights)
        scores = sharpened(scores.clip(0, 1), self.sharpening)
        scores[~np.isfinite(logits).all(1)] = np.nan
        return scores

    def state(self) -> dict[str, Any]:
        """Return the attributes by name, as plain values, with `sharpening` only if it is set."""
        return {
            "kind": self.kind,
            "weights": None if self.weights is None else self.weights.tolist(),
            "bias": self.bias,
            "label_model": self.label_model and self.label_model.state(),
            "task": self.task.state(),
            **({"sharpening": self.sharpening} if self.sharpening else {}),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Pooling":
        """Return the pooling from the dict that its `state` method returned."""
        if model := state["label_model"]:
            from marginal_abuse.aggregation import LabelModel  # slow, and rarely needed to score

            model = LabelModel.from_state(model)
        weights = state["weights"] and np.array(state["weights"], dtype=np.float64)
        task = Task.from_state(state["task"])
        return cls(state["kind"], weights, state["bias"], model, task, state.get("sharpening"))


def sharpened(probabilities: Floats, sharpening: list[float] | None) -> Floats:
    """Return probabilities [texts, classes] that lie further from the usual ones, or as they are.

    `sharpening` is the power to which their ratios are raised, and then the usual probabilities.
    """
    if not sharpening:
        return probabilities
    power, *usual = sharpening
    odds = usual * (probabilities / usual) ** power
    return odds / odds.sum(1, keepdims=True)


def head_votes(logits: Logits) -> Annotations:
    """Return each head's yes or no on each text, as if the heads were raters.

    `logits` is [texts, heads], and one above 0 is a yes. The ids of the items and raters are the
    numbers of the rows and columns.
    """
    n_items, n_heads = logits.shape
    items, heads = np.indices(logits.shape, np.int32).reshape(2, -1)
    return Annotations(
        pl.DataFrame({"item": np.arange(n_items)}).cast(pl.String),
        tuple(f"{head:07d}" for head in range(n_heads)),
        BINARY,
        items,
        heads,
        (logits > 0).ravel().astype(np.int32),
    )
