"""What the data module hands to a model."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Batch(NamedTuple):
    """Some items and their votes. Votes are a flat list, so a missing vote takes no room.

    For K classes or grades, `target` and `share` are [items, K], and labels are class positions.

    Attributes:
        input_ids: [items, tokens].
        attention_mask: [items, tokens].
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
        features: [items, width], if a frozen encoder's were cached. The ids are then left out.
        token_type_ids: [items, tokens], if the texts follow a context.
        others: The same items' votes on each further question. These hold no tokens.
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
    features: Tensor | None = None
    token_type_ids: Tensor | None = None
    others: tuple[Any, ...] = ()

    @classmethod
    def unlabelled(cls, input_ids: Tensor, attention_mask: Tensor) -> "Batch":
        """Return a batch of texts that have no votes."""
        zeros, none = torch.zeros(len(input_ids)), torch.zeros(0, dtype=torch.long)
        items = torch.arange(len(input_ids)), zeros, zeros, zeros, zeros
        return cls(input_ids, attention_mask, *items, none, none, none.float(), 0.0)

    @property
    def questions(self) -> list["Batch"]:
        return [self, *self.others]

    def on(self, device: torch.device) -> "Batch":
        moved = Batch._make(v.to(device) if isinstance(v, Tensor) else v for v in self)
        return moved._replace(others=tuple(other.on(device) for other in self.others))

    def mean_over_items(self, losses: Tensor) -> Tensor:
        """Average one loss an item.

        Both averages divide by a constant. So every item or vote counts the same, however a
        step is spread over ranks and accumulated batches.
        """
        return (losses * self.item_weight).sum()

    def mean_over_votes(self, losses: Tensor) -> Tensor:
        """Average one loss a vote."""
        return losses.sum() * self.vote_weight
