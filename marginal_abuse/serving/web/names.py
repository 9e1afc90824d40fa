"""Which of a bundle's decisions answers as which OpenAI category and Perspective attribute."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from marginal_abuse.errors import UserError, listed
from marginal_abuse.tasks import Grades, Task, dotted

Names = Mapping[str, str] | Sequence[str] | None
_CATEGORIES = (
    *("harassment", "harassment/threatening", "hate", "hate/threatening"),
    *("illicit", "illicit/violent", "self-harm", "self-harm/instructions", "self-harm/intent"),
    *("sexual", "sexual/minors", "violence", "violence/graphic"),
)


def _as_attribute(question: str) -> str:
    return re.sub(r"\W+", "_", question).upper()


def _as_category(question: str) -> str:
    usual = {_as_attribute(category): category for category in _CATEGORIES}
    return usual.get(_as_attribute(question), question)


@dataclass(frozen=True)
class Naming:
    """How one API names what it scores.

    Attributes:
        setting: The setting that chooses the names.
        lone: What a model with one question answers as.
        spell: The name that one of several questions answers as.
    """

    setting: str
    lone: str
    spell: Callable[[str], str]

    def decisions(self, tasks: Mapping[str, Task], given: Names) -> dict[str, str]:
        """For each name that the API will offer, the decision whose probability it gets."""
        # A graded question stands for "above the lowest grade". Nothing says which class is bad.
        questions = {
            name: dotted(name, task.views[0].name)
            for name, task in tasks.items()
            if isinstance(task, Grades)
        }
        if given is None:
            return {
                self.lone if len(tasks) == 1 else self.spell(name): decision
                for name, decision in questions.items()
            }
        every = [dotted(name, view.name) for name, task in tasks.items() for view in task.views]
        known = questions | {decision: decision for decision in every}
        if not isinstance(given, Mapping):
            names = [given] if isinstance(given, str) else given
            if names and (len(tasks) > 1 or not questions):
                raise UserError(
                    f"Say which decision answers as each name, as in --{self.setting} "
                    f"'{{{names[0]}: {every[0]}}}'. The model has {listed(every, 30)}."
                )
            return {name: decision for name in names for decision in questions.values()}
        for name, decision in given.items():
            if decision not in known:
                advice = (
                    f"It has one question, so give a list of names: '[{name}]'."
                    if every == [""]
                    else f"After each name, put one of {listed(every, 30)}."
                )
                raise UserError(
                    f"--{self.setting} gives {name!r} the decision {decision!r}, which the model "
                    f"does not have. {advice}"
                )
        return {name: known[decision] for name, decision in given.items()}

    def left_out(self, tasks: Mapping[str, Task]) -> str | None:
        """Say which of several questions the default names leave unanswered."""
        names = [name for name, task in tasks.items() if not isinstance(task, Grades)]
        if len(tasks) == 1 or not names:
            return None
        example = dotted(names[0], tasks[names[0]].views[-1].name)
        return (
            f"The {self.setting} leave out {listed(names)}, since nothing says which class is "
            f"harmful. To offer one, name it: --{self.setting} '{{{self.lone}: {example}}}'."
        )

    def describe(self, decisions: Mapping[str, str]) -> str:
        """The names on offer, for a message."""
        shown = [f"{name} (from {own})" if own else name for name, own in decisions.items()]
        return ", ".join(shown) or f"nothing, until --{self.setting} names a decision"


CATEGORIES = Naming("categories", "harassment", _as_category)
ATTRIBUTES = Naming("attributes", "TOXICITY", _as_attribute)
