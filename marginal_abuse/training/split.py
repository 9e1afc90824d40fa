"""One split's items, votes and targets, and the table of predictions for them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from marginal_abuse.data import Annotations, Questions
from marginal_abuse.data.annotations import Input, joined_context, text_inputs
from marginal_abuse.evaluation.tabulate import prediction_table
from marginal_abuse.models.outputs import Outputs
from marginal_abuse.models.spec import Crowd
from marginal_abuse.tasks import Task


@dataclass(frozen=True, eq=False)
class Split:
    """Items, with their votes unless they are unlabelled.

    Attributes:
        items: One row an item.
        questions: The votes.
        learnt: In training, each question's targets, as `Task.compact` gives them.
        units: Outside training, a name that items share if they are resampled together.
        context: The columns that are read before the text.
        taught: In place of `learnt`, a teacher's targets for every item. Unlabelled ones are last.
    """

    items: pl.DataFrame
    questions: Questions | None = None
    learnt: dict[str, NDArray[np.float64]] | None = None
    units: pl.Series | None = None
    context: tuple[str, ...] = ()
    taught: dict[str, NDArray[np.float64]] | None = None

    @classmethod
    def of(cls, votes: Questions | Annotations, **more: Any) -> "Split":
        questions = Questions.of(votes)
        return cls(questions.items, questions, context=questions.first.context, **more)

    def texts(self) -> list[str]:
        return self.items["text"].fill_null("").to_list()

    def contexts(self) -> list[str] | None:
        joined = joined_context(self.items, self.context)
        return None if joined is None else joined.to_list()

    def inputs(self) -> list[Input]:
        return text_inputs(self.items, self.context)

    @property
    def votes(self) -> Annotations | None:
        """The first question's votes."""
        return self.questions.first if self.questions else None

    @property
    def targets(self) -> NDArray[np.float64] | None:
        """The first question's targets."""
        return next(iter(self.learnt.values())) if self.learnt else None

    @property
    def crowds(self) -> dict[str, Crowd]:
        assert self.questions is not None
        return {name: Crowd.of(own) for name, own in self.questions.votes.items()}

    def predictions(
        self, tasks: dict[str, Task], outputs: dict[str, Outputs], truncated: NDArray[np.bool_]
    ) -> pl.DataFrame:
        """The table of a `Predictions`, from a model's outputs for each question."""
        columns = {"truncated": truncated, "unit": self.units}
        return prediction_table(self.items, self.questions, tasks, outputs, **columns)
