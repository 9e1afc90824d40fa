"""What a model and a data module must agree on. Both receive it, and neither knows the other."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from marginal_abuse.data import Annotations
from marginal_abuse.encoding.tokenizer import Tokenizer
from marginal_abuse.models.checkpoint import DATA_SETTINGS, KEY, migrated
from marginal_abuse.tasks import Task


@dataclass(frozen=True)
class Crowd:
    """One question's training raters, in the order of a model's heads, and how they answered.

    Attributes:
        raters: Their ids.
        n_votes: How many training votes each gave.
        shares: The share of the training votes that each class has.
        task: The kind of question, and its classes.
    """

    raters: list[str]
    n_votes: list[int]
    shares: list[float]
    task: Task

    @classmethod
    def of(cls, votes: Annotations) -> "Crowd":
        shares = np.bincount(votes.label_index, minlength=votes.n_classes) / votes.n_votes
        sizes = votes.votes_per_rater().tolist()
        return cls(list(votes.raters), sizes, shares.tolist(), Task.of(votes))

    @property
    def positive_rate(self) -> float:
        return sum(self.shares[1:])


@dataclass(frozen=True, eq=False)
class TrainingSpec:
    """The facts of one training, which its checkpoints store.

    Attributes:
        crowds: Each question's task and raters, by its name.
        tokenizer: Texts to token ids.
        max_length: The most tokens of a text that the encoder is given.
        seed: Decides the subsample, the order of the batches and dropout.
        data_settings: The data module's arguments, as plain values.
        data_record: The data's fingerprint and sizes, how its labels were read, and hashes of the
            items in each split.
        context: The columns that the encoder reads before the text.
    """

    crowds: dict[str, Crowd]
    tokenizer: Tokenizer
    max_length: int
    seed: int
    data_settings: dict[str, Any]
    data_record: dict[str, Any]
    context: tuple[str, ...] = ()

    @property
    def tasks(self) -> dict[str, Task]:
        return {name: crowd.task for name, crowd in self.crowds.items()}

    @classmethod
    def read(cls, checkpoint: dict[str, Any], max_length: int) -> "TrainingSpec":
        stored = migrated(checkpoint[KEY])
        return cls(
            {
                name: Crowd(**crowd | {"task": Task.from_state(crowd["task"])})
                for name, crowd in stored["crowds"].items()
            },
            Tokenizer(**stored["tokenizer"]),
            max_length,
            stored.get("plan", {}).get("seed_everything", 0),
            checkpoint[DATA_SETTINGS],
            stored["data"],
            tuple(stored["context"]),
        )

    def write(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[DATA_SETTINGS] = self.data_settings
        checkpoint[KEY] |= {
            "crowds": {n: asdict(c) | {"task": c.task.state()} for n, c in self.crowds.items()},
            "tokenizer": asdict(self.tokenizer),
            "data": self.data_record,
            "context": list(self.context),
        }
