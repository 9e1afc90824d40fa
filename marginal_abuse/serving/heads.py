"""One question's part of a bundle: from the encoder's features to probabilities and flags."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from marginal_abuse.evaluation.calibration import Calibrator
from marginal_abuse.tasks import Task
from marginal_abuse.tasks.pooling import Pooling

Floats = NDArray[np.float64]
# With thousands of rater heads, most of the time would go on fetching and allocating memory.
_LOGITS_MULTIPLIED = 2**20  # many at a time, because each product reads all of the weights
_LOGITS_POOLED = 2**15  # few at a time, so that each step's result stays in the processor's cache


@dataclass(frozen=True, eq=False)
class Head:
    """All that answers one question.

    Attributes:
        weight: [logits, width]. Logits are `features @ weight.T + bias`.
        bias: [logits].
        pooling: Logits to probabilities.
        calibrators: From a score to a probability, for each of the task's views, by name.
        thresholds: Each view's least probability to flag, if the validation split supports one.
    """

    weight: Floats
    bias: Floats
    pooling: Pooling
    calibrators: Mapping[str, Calibrator]
    thresholds: Mapping[str, float | None]

    @property
    def task(self) -> Task:
        return self.pooling.task

    def logits(self, features: NDArray[np.floating], out: Floats | None = None) -> Floats:
        logits = np.matmul(features.astype(np.float64), self.weight.T, out=out)
        logits += self.bias
        return logits

    def probabilities(self, features: NDArray[np.floating]) -> Floats:
        """As [texts, classes]."""
        blocks = self._blocks(features, _LOGITS_MULTIPLIED)
        reused = np.empty((len(blocks[0]), len(self.bias)))
        scores = [
            self.pooling(logits)
            for block in blocks
            for logits in self._blocks(self.logits(block, reused[: len(block)]), _LOGITS_POOLED)
        ]
        return self.task.expand(np.concatenate(scores))

    def _blocks(self, rows: NDArray[np.floating], n_logits: int) -> list[NDArray[np.floating]]:
        """Runs of rows, each for as many texts as have this many logits between them."""
        step = max(n_logits // len(self.bias), 1)
        return np.split(rows, range(step, len(rows), step))

    def state(self) -> dict[str, Any]:
        """All but the tensors, as plain values."""
        views = {
            name: {"calibrator": calibrator.state(), "threshold": self.thresholds[name]}
            for name, calibrator in self.calibrators.items()
        }
        return {**nested("views", views), "pooling": self.pooling.state()}

    @classmethod
    def from_state(cls, state: dict[str, Any], weight: Floats, bias: Floats) -> Self:
        pooling, stored = Pooling.from_state(state["pooling"]), parts("views", state)
        views = {view.name: stored[view.name] for view in pooling.task.views}
        calibrators = {name: Calibrator.from_state(v["calibrator"]) for name, v in views.items()}
        thresholds = {name: view["threshold"] for name, view in views.items()}
        return cls(weight, bias, pooling, calibrators, thresholds)

    def faults(self) -> list[str]:
        """The names of the values that `export` cannot have written."""
        pooling = self.pooling
        sound = {
            "threshold": all(t is None or 0 <= t <= 1 for t in self.thresholds.values()),
            "pooling": pooling.kind in ("mean", "vote", "dense", "label_model")
            and (pooling.kind == "label_model") == (pooling.label_model is not None)
            and np.isfinite(pooling(self.bias[None])).all(),
        }
        return [name for name, holds in sound.items() if not holds]


def nested(key: str, named: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Named parts are stored under `key`. A lone part with no name is stored as it is."""
    return named.get("", {key: named})


def parts(key: str, stored: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Undo `nested`."""
    return stored.get(key, {"": stored})
