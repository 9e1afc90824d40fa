"""A server's settings: what it accepts, and the names that its decisions answer under."""

import logging
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from marginal_abuse.data.source import as_list
from marginal_abuse.errors import UserError, listed
from marginal_abuse.tasks import Task, decisions_of, dotted

logger = logging.getLogger(__name__)

Names = Mapping[str, str] | Sequence[str] | None
PROTOCOLS = yaml.safe_load(Path(__file__).with_name("protocols.yaml").read_bytes())
"""The names and documents that OpenAI's and Google's APIs fix."""


@dataclass(frozen=True)
class Limits:
    """The most that a server accepts. Together they bound its memory and its time to stop.

    Attributes:
        max_body_bytes: The largest request body, in bytes.
        max_texts: The most texts in one request.
        max_characters: The most characters in one text, or in one cell of its context.
        max_queue: The most texts that may wait in each of the two queues, for small and for large
            requests. Further requests get 429.
        timeout: The most seconds that a request may take to arrive, and then to have its turn. Each
            queue takes as much work as the model does in a third of this.
        max_connections: The most open connections, or 3/4 of the limit on open files if that is
            lower. Past it, the one that has been silent the longest is closed.
        keep_alive: The seconds that a connection stays open after a reply. Make it longer than a
            load balancer's own.
        drain: The seconds to go on answering after SIGTERM, while /healthz gives 503.
    """

    max_body_bytes: int = 2**20
    max_texts: int = 256
    max_characters: int = 20_480
    max_queue: int = 1024
    timeout: float = 30.0
    max_connections: int = 4096
    keep_alive: int = 75
    drain: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 < value < math.inf and (name, value) != ("drain", 0):
                raise UserError(f"{name} must be a number above 0, not {value}.")


def _as_attribute(question: str) -> str:
    """Return a question's name in Perspective's style, as `SELF_HARM`."""
    return re.sub(r"\W+", "_", question).upper()


def _as_category(question: str) -> str:
    """Return a question's name in OpenAI's spelling, as `self-harm`, if OpenAI has one."""
    usual = {_as_attribute(category): category for category in PROTOCOLS["openai_categories"]}
    return usual.get(_as_attribute(question), question)


@dataclass(frozen=True)
class Naming:
    """How one API names what it scores: OpenAI's categories, or Perspective's attributes.

    Attributes:
        setting: The setting that chooses the names.
        lone: What a model with one question answers as, unless it has a subject.
        spell: The name that a subject, or one of several questions, answers as.
    """

    setting: str
    lone: str
    spell: Callable[[str], str]

    def decisions(
        self, tasks: Mapping[str, Task], given: Names, subject: str | None = None
    ) -> dict[str, str]:
        """Return the name of the decision that answers each name that the API will offer.

        Args:
            tasks: The model's questions, by name.
            given: The user's choice. A mapping gives the question or decision behind each name. A
                list gives names for the model's one question. With None, every question is
                offered that has grades or one decision.
            subject: As in `Scorer`.
        """
        # A graded question stands for "above the lowest grade", and two classes of which one is
        # harmless for the other. Otherwise no one decision speaks for a question's classes.
        questions = {
            name: dotted(name, task.decisions[0].name)
            for name, task in tasks.items()
            if task.ordered or len(task.decisions) == 1
        }
        if given is None:
            if len(tasks) > 1 and (left_out := [name for name in tasks if name not in questions]):
                example = dotted(left_out[0], tasks[left_out[0]].decisions[-1].name)
                logger.warning(
                    f"The {self.setting} leave out {listed(left_out)}, since no one class speaks "
                    f"for such a question. To offer one, name it: --{self.setting} "
                    f"'{{{self.lone}: {example}}}'."
                )
            lone = self.spell(subject) if subject else self.lone
            return {
                lone if len(tasks) == 1 else self.spell(name): decision
                for name, decision in questions.items()
            }
        decisions = list(decisions_of(tasks))
        known = questions | {decision: decision for decision in decisions}
        if not isinstance(given, Mapping):
            names = as_list(given)
            if names and (len(tasks) > 1 or not questions):
                raise UserError(
                    f"Say which decision answers as each name, as in --{self.setting} "
                    f"'{{{names[0]}: {decisions[0]}}}'. The model has {listed(decisions, 30)}."
                )
            return {name: decision for name in names for decision in questions.values()}
        for name, decision in given.items():
            if decision not in known:
                advice = (
                    f"It has one question, so give a list of names: '[{name}]'."
                    if decisions == [""]
                    else f"After each name, put one of {listed(decisions, 30)}."
                )
                raise UserError(
                    f"--{self.setting} gives {name!r} the decision {decision!r}, which the model "
                    f"does not have. {advice}"
                )
        return {name: known[decision] for name, decision in given.items()}

    def describe(self, decisions: Mapping[str, str]) -> str:
        """Return the result of `decisions` as words for a message, such as `hate (from slur)`."""
        shown = [
            name if by in ("", name) else f"{name} (from {by})" for name, by in decisions.items()
        ]
        return ", ".join(shown) or f"nothing, until --{self.setting} names a decision"


CATEGORIES = Naming("categories", "harassment", _as_category)
ATTRIBUTES = Naming("attributes", "TOXICITY", _as_attribute)
