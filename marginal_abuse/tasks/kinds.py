"""The kinds of question: yes or no, one of several classes, or a grade on a scale.

A `Task` links a head's logits to the probabilities of a question's classes, and lists the yes/no
`Decision`s that can be taken from them. With K classes, a head gives K − 1 logits, so two classes,
or two grades, are the yes/no case.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:  # `data` imports polars, and a calibrator needs this module without it
    from marginal_abuse.data import Annotations, Questions

Floats = NDArray[np.float64]
Logits = NDArray[np.floating]  # float32 from a network, or float64 from a bundle's head
Positions = NDArray[np.int64]
SOUNDS_HARMLESS = (
    r"(?i)(no|not|non|nothing)([\W_].*)?|non-?toxic|none|neither|normal|neutral|ok|okay|fine|clean"
    r"|safe|benign|harmless|innocuous|acceptable|appropriate|allow|allowed|civil|ham"
)


@dataclass(frozen=True)
class Decision:
    """A yes/no decision about a question. Thresholds, calibration and fairness work on these.

    Attributes:
        name: For columns and keys, such as `at_least_high`. Empty for a yes/no question.
        title: For people, such as `at least high`.
        classes: The positions of the classes that count as yes.
    """

    name: str
    title: str
    classes: tuple[int, ...]

    def scores(self, probabilities: Floats) -> Floats:
        """Return each item's probability of yes, as [items], from [items, classes]."""
        return probabilities[:, self.classes].sum(axis=1).clip(0, 1)

    def labels(self, positions: NDArray[np.integer]) -> Positions:
        """Return 1 for each class position that counts as yes, and 0 for the others."""
        return np.isin(positions, self.classes).astype(np.int64)


@dataclass(frozen=True)
class Task(ABC):
    """What a question's answers are, and how logits become their probabilities.

    Attributes:
        classes: The answers' names.
        harmless: Among unordered classes, the one that the user named as harmless. It is the first.
        presumed: If they named none, a class whose name sounds harmless, or else the commonest.
            That is a guess, so it only ranks a long text's windows and the raters' heads: it sets
            no flag, and the question has no `score`. Release 0.1's models have neither, and rank by
            the first class.
    """

    classes: tuple[str, ...]
    harmless: str | None = None
    presumed: str | None = field(default=None, compare=False)
    kind: ClassVar[str]
    ordered: ClassVar[bool] = False

    @staticmethod
    def of(votes: "Annotations") -> "Task":
        """Return the task of the question that these votes answer."""
        if votes.is_binary:
            return Binary()
        if votes.ordered:
            return Grades(votes.classes)
        if votes.harmless:
            return Classes(votes.classes, votes.harmless)
        by_name = [name for name in votes.classes if re.fullmatch(SOUNDS_HARMLESS, name)]
        commonest = votes.classes[votes.class_counts().sum(0).argmax()]
        return Classes(votes.classes, presumed=min(by_name, default=commonest))

    @staticmethod
    def from_state(state: dict[str, Any]) -> "Task":
        """Return the task from the dict that its `state` method returned."""
        kinds = {task.kind: task for task in (Binary, Classes, Grades)}
        fields: dict[str, Any] = state | {"classes": tuple(state["classes"])}
        return kinds[fields.pop("kind")](**fields)

    def state(self) -> dict[str, Any]:
        """Return `kind`, the list of `classes`, and any `harmless` or `presumed`, to be stored."""
        fields = {name: value for name, value in vars(self).items() if value}
        return {"kind": self.kind, **fields, "classes": list(self.classes)}

    @property
    def n_logits(self) -> int:
        return len(self.classes) - 1

    @property
    def n_scores(self) -> int:
        """How many numbers a head computes from the text, to make its logits of."""
        return self.n_logits

    @property
    @abstractmethod
    def decisions(self) -> list[Decision]:
        """The yes/no decisions that a threshold can be set for."""

    @abstractmethod
    def link(self, logits: Logits) -> Floats:
        """Return probabilities [..., classes] from logits [..., classes − 1]."""

    @abstractmethod
    def logits(self, probabilities: Floats) -> Floats:
        """Return the logits [classes − 1] that `link` turns into probabilities [classes].

        No probability may be zero.
        """

    @abstractmethod
    def score(self, probabilities: Floats) -> Floats:
        """Return a number from 0 to 1 to sort by, as [items], from [items, classes]."""

    def decide(self, probabilities: Floats) -> Positions:
        """Return the position of each item's likeliest class or median grade, as [items].

        `probabilities` is [items, classes]. A tie goes to the later class.
        """
        from marginal_abuse.data.annotations import hard_labels

        return hard_labels(probabilities, self.ordered)

    def compact(self, probabilities: Floats) -> Floats:
        """Return probabilities [..., classes] in the form in which models pass them on.

        For yes/no that is only P(yes), without the last axis. Otherwise they are unchanged.
        """
        return probabilities

    def expand(self, compact: Floats) -> Floats:
        """Return probabilities [..., classes] from what `compact` returned."""
        return compact

    def columns(self, probabilities: Floats) -> dict[str, NDArray[Any]]:
        """Return the output columns by name, each as [items], from [items, classes].

        They are `score`, `predicted` (a class's name) and `p_<class>` for each class. A yes/no
        question has only `score`, and classes of which none is known to be harmless lack it.
        """
        columns = {} if self.presumed else {"score": self.score(probabilities)}
        return columns | {
            "predicted": np.array(self.classes)[self.decide(probabilities)],
            **{f"p_{name}": probabilities[:, k] for k, name in enumerate(self.classes)},
        }


class Classes(Task):
    """Classes in no order. Each logit is a class's log odds against the first."""

    kind = "classes"

    @property
    def decisions(self) -> list[Decision]:
        return [
            Decision(f"is_{name}", name, (k,))
            for k, name in enumerate(self.classes)
            if name != self.harmless
        ]

    def link(self, logits: Logits) -> Floats:
        odds = _per_class(logits)
        odds[..., 1:] = logits
        odds -= odds.max(axis=-1, keepdims=True)
        np.exp(odds, out=odds)
        odds /= odds.sum(axis=-1, keepdims=True)
        return odds

    def logits(self, probabilities: Floats) -> Floats:
        return np.log(probabilities[1:] / probabilities[0])

    def score(self, probabilities: Floats) -> Floats:
        """Return the probability of any class but the `presumed` one, or else the first."""
        left_out = self.classes.index(self.presumed or self.classes[0])
        return np.delete(probabilities, left_out, axis=-1).sum(axis=-1).clip(0, 1)


class Grades(Task):
    """Classes from lowest to highest, under the cumulative link of ordinal regression.

    Each logit is that of "at least this grade", so they fall from one grade to the next.
    """

    kind = "grades"
    ordered = True

    @property
    def n_scores(self) -> int:
        """One. The head makes each grade's logit from it and that grade's cut-point."""
        return 1

    @property
    def decisions(self) -> list[Decision]:
        return [
            Decision(f"at_least_{name}", f"at least {name}", tuple(range(k, len(self.classes))))
            for k, name in enumerate(self.classes)
            if k
        ]

    def link(self, logits: Logits) -> Floats:
        return grade_probabilities(sigmoid(logits))

    def logits(self, probabilities: Floats) -> Floats:
        below = np.cumsum(probabilities)[:-1]
        return np.log((1 - below) / below)

    def score(self, probabilities: Floats) -> Floats:
        """Return the expected grade, where the lowest is 0 and the highest 1."""
        return (probabilities @ np.linspace(0, 1, len(self.classes))).clip(0, 1)


@dataclass(frozen=True)
class Binary(Grades):
    """Yes or no: two grades, whose one decision is the question itself."""

    classes: tuple[str, ...] = ("0", "1")
    kind = "binary"
    ordered = False

    @property
    def decisions(self) -> list[Decision]:
        return [Decision("", "", (1,))]

    def compact(self, probabilities: Floats) -> Floats:
        return probabilities[..., 1]

    def expand(self, compact: Floats) -> Floats:
        return np.stack([1 - compact, compact], axis=-1)

    def columns(self, probabilities: Floats) -> dict[str, NDArray[Any]]:
        return {"score": probabilities[:, 1]}


def sigmoid(logits: Logits) -> Floats:
    """Return the logistic function in float64. A bundle is scored without importing SciPy's."""
    with np.errstate(over="ignore"):  # infinity gives 0, which is right
        return 1 / (1 + np.exp(np.negative(logits, dtype=np.float64)))


def grade_probabilities(at_least: Floats) -> Floats:
    """Return each grade's probability [..., grades], from P(at least it) [..., grades − 1].

    After `sigmoid`, this is the cumulative link. All NumPy code takes it from here.
    """
    shares = _per_class(at_least)
    shares[..., 0] = 1
    shares[..., 1:] = at_least
    shares[..., :-1] -= at_least
    return np.maximum(shares, 0, out=shares)


def _per_class(logits: Logits) -> Floats:
    """Return zeros [..., classes] for logits [..., classes − 1].

    In memory they are laid out by class, since NumPy is slow on many short rows.
    """
    return np.moveaxis(np.zeros((logits.shape[-1] + 1, *logits.shape[:-1])), 0, -1)


def tasks_of(labels: "Questions") -> dict[str, Task]:
    """Return each question's kind, by its name."""
    return {name: Task.of(votes) for name, votes in labels.votes.items()}


def decisions_of(tasks: Mapping[str, Task]) -> dict[str, tuple[str, Decision]]:
    """Return each decision with its question's name, by a name such as `topic.is_race`."""
    return {
        dotted(question, side.name): (question, side)
        for question, task in tasks.items()
        for side in task.decisions
    }


def dotted(*names: str) -> str:
    """Return the names that are not empty, joined by dots, as in `question.decision.column`."""
    return ".".join(filter(None, names))
