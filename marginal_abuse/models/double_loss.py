"""Rater heads and a dense layer over them, trained together.

"The paper" is Shin and Schoenauer Sebag's, which docs/methods.md cites.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from marginal_abuse.errors import UserError
from marginal_abuse.models.batch import Batch
from marginal_abuse.models.multi_rater import LearnedPooling
from marginal_abuse.tasks.pooling import Pooling


class DoubleLoss(LearnedPooling):
    """L = L_raters + β · L_vote, where L_vote is the dense layer's loss on the majority vote."""

    def __init__(self, beta: float = 1.0, **kwargs: Any) -> None:
        """Keep the settings.

        Args:
            beta: The weight of the dense layer's loss. The paper tries 0.1, 0.3, 1 and 3.
        """
        super().__init__(**kwargs)
        if not beta >= 0:
            raise UserError(f"beta must be at least 0, not {beta}.")

    def make_head(self, width: int) -> nn.Module:
        """Return the raters' heads, and add the dense layer's weight for each and its bias."""
        # The layer averages its inputs, so that a step's size does not grow with the raters.
        self.dense_weight = nn.Parameter(torch.ones(len(self.crowd.raters)))
        self.dense_bias = nn.Parameter(torch.zeros(()))
        return super().make_head(width)

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """Return L as a scalar, from the raters' logits [items, raters]."""
        pooled = (logits * self.dense_weight).mean(1) + self.dense_bias
        losses = binary_cross_entropy_with_logits(pooled, batch.majority, reduction="none")
        loss = super().loss(logits, batch) + self.hparams.beta * batch.mean_over_items(losses)
        if self.hparams.frozen:  # or the layer would grow, to escape the ridge penalty
            loss = loss + (self.dense_weight - 1).square().mean()
        return loss

    def learned_pooling(self) -> Pooling:
        """Return the dense layer as a `Pooling`, with its present weights."""
        weights = self.dense_weight.detach().cpu().double().numpy()
        return Pooling("dense", weights / len(weights), self.dense_bias.item())
