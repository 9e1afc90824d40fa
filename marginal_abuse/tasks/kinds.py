"""The kinds of question: yes or no, one of several classes, or a grade on a scale.

With K classes, a head gives K − 1 logits. So two classes, or two grades, are the yes/no case.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from marginal_abuse.tasks.links import sigmoid

if TYPE_CHECKING:
    from marginal_abuse.data import Annotations

Floats = NDArray[np.float64]
Positions = NDArray[np.int64]


@dataclass(frozen=True)
class View:
    """A yes/no side of a question. Thresholds, calibration and fairness work on these.

    Attributes:
        name: For columns and keys, such as `at_least_high`. Empty for a yes/no question.
        title: For people, such as `at least high`.
        classes: The positions of the classes that count as yes.
    """

    name: str
    title: str
    classes: tuple[int, ...]

    def scores(self, probabilities: Floats) -> Floats:
        """The probability of yes, from [items, classes]."""
        return probabilities[:, self.classes].sum(axis=1).clip(0, 1)

    def labels(self, positions: NDArray[np.integer]) -> Positions:
        return np.isin(positions, self.classes).astype(np.int64)


@dataclass(frozen=True)
class Task(ABC):
    """What a question's answers are, and how logits become their probabilities."""

    classes: tuple[str, ...]
    kind: ClassVar[str]
    ordered: ClassVar[bool] = False

    @staticmethod
    def of(votes: "Annotations") -> "Task":
        return (
            Binary() if votes.is_binary else (Grades if votes.ordered else Classes)(votes.classes)
        )

    @staticmethod
    def from_state(state: dict[str, Any]) -> "Task":
        kinds = {task.kind: task for task in (Binary, Classes, Grades)}
        return kinds[state["kind"]](tuple(state["classes"]))

    def state(self) -> dict[str, Any]:
        return {"kind": self.kind, "classes": list(self.classes)}

    @property
    def n_logits(self) -> int:
        return len(self.classes) - 1

    @property
    def n_scores(self) -> int:
        """How many of a head's outputs depend on the text."""
        return self.n_logits

    @property
    @abstractmethod
    def views(self) -> list[View]:
        """The yes/no questions that a threshold can be set for."""

    @abstractmethod
    def link(self, logits: NDArray[np.floating]) -> Floats:
        """Probabilities [..., classes] from logits [..., classes − 1]."""

    @abstractmethod
    def logits(self, probabilities: Floats) -> Floats:
        """Undo `link` for one distribution that holds no zero."""

    @abstractmethod
    def decide(self, probabilities: Floats) -> Positions:
        """The position of the class to answer with. A tie goes to the later class."""

    @abstractmethod
    def score(self, probabilities: Floats) -> Floats:
        """One number from 0 to 1 to sort by."""

    def compact(self, probabilities: Floats) -> Floats:
        """Probabilities as models, poolings and batches pass them on. Yes/no needs one number."""
        return probabilities

    def compact_link(self, logits: NDArray[np.floating]) -> Floats:
        """`link`, then `compact`."""
        return self.link(logits)

    def expand(self, compact: Floats) -> Floats:
        """Undo `compact`."""
        return compact

    def columns(self, probabilities: Floats) -> dict[str, NDArray[Any]]:
        """`score`, `predicted` and `p_<class>`, as predictions and `score` show them."""
        return {
            "score": self.score(probabilities),
            "predicted": np.array(self.classes)[self.decide(probabilities)],
            **{f"p_{name}": probabilities[:, k] for k, name in enumerate(self.classes)},
        }


class Classes(Task):
    """Classes in no order. Each logit is a class's log odds against the first."""

    kind = "classes"

    @property
    def views(self) -> list[View]:
        return [View(f"is_{name}", name, (k,)) for k, name in enumerate(self.classes)]

    def link(self, logits: NDArray[np.floating]) -> Floats:
        odds = _per_class(logits)
        odds[..., 1:] = logits
        odds -= odds.max(axis=-1, keepdims=True)
        np.exp(odds, out=odds)
        odds /= odds.sum(axis=-1, keepdims=True)
        return odds

    def logits(self, probabilities: Floats) -> Floats:
        return np.log(probabilities[1:] / probabilities[0])

    def decide(self, probabilities: Floats) -> Positions:
        return self.n_logits - probabilities[..., ::-1].argmax(axis=-1)

    def score(self, probabilities: Floats) -> Floats:
        """The probability of any class but the first."""
        return probabilities[..., 1:].sum(axis=-1).clip(0, 1)


class Grades(Task):
    """Classes from lowest to highest. Each logit is that of "at least this grade", so they fall."""

    kind, ordered = "grades", True

    @property
    def n_scores(self) -> int:
        """One, from which cut-points make the logits."""
        return 1

    @property
    def views(self) -> list[View]:
        return [
            View(f"at_least_{name}", f"at least {name}", tuple(range(k, len(self.classes))))
            for k, name in enumerate(self.classes)
            if k
        ]

    def link(self, logits: NDArray[np.floating]) -> Floats:
        at_least, shares = sigmoid(logits), _per_class(logits)
        shares[..., 0], shares[..., 1:] = 1, at_least
        shares[..., :-1] -= at_least
        return np.maximum(shares, 0, out=shares)

    def logits(self, probabilities: Floats) -> Floats:
        below = np.cumsum(probabilities)[:-1]
        return np.log((1 - below) / below)

    def decide(self, probabilities: Floats) -> Positions:
        """The median."""
        at_most = accumulate(np.moveaxis(probabilities, -1, 0)[:-1])  # quicker than a short cumsum
        return np.sum([share <= 0.5 + 1e-9 for share in at_most], axis=0)

    def score(self, probabilities: Floats) -> Floats:
        """The expected grade, where the lowest is 0 and the highest 1."""
        return (probabilities @ np.linspace(0, 1, len(self.classes))).clip(0, 1)


@dataclass(frozen=True)
class Binary(Grades):
    """Yes or no: two grades, whose one view is the question itself."""

    classes: tuple[str, ...] = ("0", "1")
    kind, ordered = "binary", False

    @property
    def views(self) -> list[View]:
        return [View("", "", (1,))]

    def compact(self, probabilities: Floats) -> Floats:
        return probabilities[..., 1]

    def compact_link(self, logits: NDArray[np.floating]) -> Floats:
        return sigmoid(logits[..., 0])

    def expand(self, compact: Floats) -> Floats:
        return np.stack([1 - compact, compact], axis=-1)

    def columns(self, probabilities: Floats) -> dict[str, NDArray[Any]]:
        return {"score": probabilities[:, 1]}


def _per_class(logits: NDArray[np.floating]) -> Floats:
    """Zeros [..., classes], laid out class by class: NumPy is slow to work on many short rows."""
    return np.moveaxis(np.zeros((logits.shape[-1] + 1, *logits.shape[:-1])), 0, -1)


def dotted(*names: str) -> str:
    """A column's or key's name, as `question.view.column`. Empty parts are left out."""
    return ".".join(filter(None, names))
