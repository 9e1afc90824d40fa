"""What a model takes in, a `Batch`, and what it gives back for a whole split, its `Outputs`.

A rank is one of the processes that train or score together.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, distributed

from marginal_abuse.encoding.tokenizer import CUDA_MULTIPLE
from marginal_abuse.errors import Diverged
from marginal_abuse.stats.metrics import mean_aucs
from marginal_abuse.tasks import Task, dotted
from marginal_abuse.tasks.windows import WindowScores

Outputs = dict[str, NDArray[Any]]
"""Arrays by name. Those named `vote_*` have one entry a vote; the rest, one an item."""
_OF_TOKENS = ("input_ids", "attention_mask", "token_type_ids")
_OF_WINDOWS = (*_OF_TOKENS, "features", "window_item", "window_row", "window_kind")


class Batch(NamedTuple):
    """Some items and their votes. Votes are a flat list, so a missing vote takes no room.

    For K classes or grades, `target` and `share` are [items, K], and labels are class positions.

    Attributes:
        input_ids: [windows, tokens]. A method's `loss` and `describe` get one for each item.
        attention_mask: [windows, tokens].
        row: Each item's row in its split; -1 for a filler, which keeps a rank in step when the
            items have run out.
        target: The aggregator's label, hard or soft. Outside training, the majority vote.
        majority: The majority vote, ties positive.
        share: The share of positive votes.
        item_weight: One over the batch size; 0 for a filler, or if nobody answered this question.
        vote_item: For each vote, its item's row in this batch.
        vote_rater: For each vote, its rater's head; -1 for a rater who has none.
        vote_label: For each vote, 0.0 or 1.0.
        vote_weight: One over the number of votes in an average batch.
        token_type_ids: [windows, tokens], if the texts follow a context.
        features: [windows, width], if a frozen encoder's were cached. The ids are then left out.
        others: The same items' votes on each further question.
        window_item: For each window, its item's row in this batch.
        window_row: For each window, its row in its split's tokens.
        window_kind: For each window, its `Window.kind`.
    """

    input_ids: Tensor
    attention_mask: Tensor
    row: Tensor
    target: Tensor
    majority: Tensor
    share: Tensor
    item_weight: Tensor
    vote_item: Tensor
    vote_rater: Tensor
    vote_label: Tensor
    vote_weight: float
    token_type_ids: Tensor | None = None
    features: Tensor | None = None
    others: Sequence[Any] = ()
    window_item: Any = None
    window_row: Any = None
    window_kind: Any = None

    @classmethod
    def unlabelled(cls, input_ids: Tensor, attention_mask: Tensor) -> "Batch":
        """Return a batch of texts that have no votes."""
        zeros = torch.zeros(len(input_ids))
        none = torch.zeros(0, dtype=torch.long)
        items = torch.arange(len(input_ids)), zeros, zeros, zeros, zeros
        return cls(input_ids, attention_mask, *items, none, none, none.float(), 0.0)

    @property
    def questions(self) -> list["Batch"]:
        """A batch for each question. The first is this one."""
        return [self, *self.others]

    def with_windows(self, windows: Any) -> "Batch":
        """Return the batch with only the windows at these positions, and no needless padding."""
        cut = {n: cells[windows] for n in _OF_WINDOWS if (cells := getattr(self, n)) is not None}
        longest = int(cut["attention_mask"].sum(1).max())
        length = longest + -longest % (CUDA_MULTIPLE if self.input_ids.is_cuda else 1)
        cut |= {name: cut[name][:, :length] for name in _OF_TOKENS if name in cut}
        return self._replace(**cut)

    def by_item(self) -> list["Batch"]:
        """Return `questions` with each item's first window alone, which is what a method sees."""
        if len(self.input_ids) == len(self.row):
            return self.questions
        firsts = self.window_item.diff(prepend=self.window_item[:1] - 1) > 0
        return [question.with_windows(firsts) for question in self.questions]

    def window_scores(self, task: Task, scores: NDArray[Any]) -> WindowScores:
        """Return the windows' `scores`, in the form of `Task.compact`, with their items."""
        marks = (cells.cpu().numpy() for cells in (self.window_item, self.window_kind))
        return WindowScores(task, task.expand(scores), *marks)

    def mean_over_items(self, losses: Tensor) -> Tensor:
        """Return the average of `losses` [items], as a scalar.

        Both averages divide by a constant. So every item or vote counts the same, however a
        step is spread over ranks and accumulated batches.
        """
        return (losses * self.item_weight).sum()

    def mean_over_votes(self, losses: Tensor) -> Tensor:
        """Return the average of `losses` [votes], as a scalar."""
        return losses.sum() * self.vote_weight

    def labels(self) -> Outputs:
        """Return the arrays that a model's outputs need beside them, to be sorted and judged.

        `row` is each item's row in its split, and `vote_row` that of each vote's item. `majority`
        is the position of each item's majority class, and `answered` whether the item counts for
        this question.
        """
        columns = {
            "row": self.row,
            "vote_row": self.row[self.vote_item],
            "majority": self.majority.long(),
            "answered": self.item_weight > 0,
        }
        return {name: column.cpu().numpy() for name, column in columns.items()}


def gathered(parts: list[Outputs]) -> Outputs:
    """Return the arrays of every rank's batches, joined by name, in the split's own order.

    `parts` has the outputs of each of this rank's batches, which must hold its `Batch.labels`.
    Fillers are dropped. Every rank must call this.
    """
    if distributed.is_available() and distributed.is_initialized():
        ranks: list[Any] = [None] * distributed.get_world_size()
        distributed.all_gather_object(ranks, parts)
        parts = [part for rank in ranks for part in rank]
    joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    items = np.argsort(joined["row"])[np.sum(joined["row"] == -1) :]
    votes = np.argsort(joined["vote_row"], kind="stable")
    return {
        name: array[votes if name.startswith("vote_") else items] for name, array in joined.items()
    }


def check_scores(outputs: Outputs) -> None:
    """Refuse scores that would give plausible but meaningless metrics."""
    scores = outputs["score"]
    if bad := np.sum(~((scores >= 0) & (scores <= 1))):
        raise Diverged(
            f"Training diverged: {bad:,} of {scores.size:,} scores are non-finite or outside 0 to "
            "1. Lower --model.learning_rate, or use --trainer.precision 32-true."
        )


def ranking_metrics(questions: list[tuple[Task, Outputs]]) -> dict[str, float]:
    """Return `roc_auc` and `pr_auc`, averaged over decisions and then over questions.

    `questions` has each one's task and `gathered` outputs. The means are those of
    `compute_metrics`, and one that is undefined is left out.
    """
    labelled_scores = []
    for task, outputs in questions:
        kept = outputs["answered"]
        classes = outputs["majority"][kept]
        labelled_scores.append(
            [(d.labels(classes), outputs[dotted(d.name, "score")][kept]) for d in task.decisions]
        )
    return {name: value for name, value in mean_aucs(labelled_scores).items() if value is not None}
