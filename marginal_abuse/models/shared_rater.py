"""One shared score a text, which each rater scales and shifts."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from marginal_abuse.errors import UserError
from marginal_abuse.models.base import Groups
from marginal_abuse.models.multi_rater import MultiRater
from marginal_abuse.tasks.pooling import Pooling


class SharedRater(MultiRater):
    """Rater r's logit is a_r · z + b_r + u_r · v, where z and v depend on the text alone.

    A Gaussian prior shrinks log a_r, b_r and u_r to zero. So every vote trains the shared score,
    and a rater with few votes stays close to the average rater. Pooling weighs raters by their
    share of the training votes; a rater who was not in training gets the pooled score.

    With v = W · features, the loss gains shrinkage · (Σ b² + 5 Σ (log a)² + 5 Σ u² + Σ W²), divided
    by the number of training votes.

    For classes, z, b_r and u_r exist once for each class but the first. For grades, each rater also
    has cut-points of their own, which are shrunk to the crowd's.
    """

    head: "SharedHead"

    def __init__(
        self,
        rank: int = 4,
        shrinkage: float = 1.0,
        rater_learning_rate: float = 2e-2,
        **kwargs: Any,
    ) -> None:
        """Keep the settings.

        Args:
            rank: The size of u and v, for raters who differ in which texts they flag. The
                default was chosen from three on MD-Agreement's validation split, so this method's
                validation figures there are slightly optimistic.
            shrinkage: The weight of the prior.
            rater_learning_rate: The peak rate of the raters' own terms.
        """
        super().__init__(**kwargs)
        if not (rank >= 0 and shrinkage >= 0 and rater_learning_rate > 0):
            raise UserError("rank and shrinkage must be at least 0, rater_learning_rate above 0.")

    def make_head(self, width: int) -> nn.Module:
        return SharedHead(self.alike_heads(width, 1), len(self.crowd.raters), self.hparams.rank)

    def _penalty(self) -> Tensor:
        """Return the negative log prior of the raters' terms, times `shrinkage`, as a scalar."""
        prior = self.hparams.shrinkage * (self.head.penalty() + super()._penalty())
        if self.hparams.frozen:  # or all the scales would grow, to escape the ridge penalty
            votes = self.head.log_scale.new_tensor(self.crowd.n_votes)
            prior = prior + (self.head.log_scale @ votes).square() / votes.sum()
        return prior

    def pool(self) -> Pooling:
        """Return the pooling that the settings name, with raters weighed by their votes."""
        weights = np.array(self.crowd.n_votes, dtype=np.float64)
        return Pooling(self.hparams.pooling, weights, task=self.task)

    def head_groups(self) -> Groups:
        """Return two (parameters, rate) pairs: the layers that give z and v, and raters' terms."""
        shared = [p for module in self.head.children() for p in module.parameters()]
        return [
            (shared, self.hparams.head_learning_rate),
            (list(self.head.parameters(recurse=False)), self.hparams.rater_learning_rate),
        ]


class SharedHead(nn.Module):
    """Every rater's logit: `score` is z, `log_scale` log a, `shift` b, `tastes` u, `topics` v."""

    def __init__(self, score: nn.Linear, n_raters: int, rank: int) -> None:
        """`score` is the layer from features to z, and `rank` the size of u and v."""
        super().__init__()
        self.score = score
        self.log_scale = nn.Parameter(torch.zeros(n_raters))
        self.shift = nn.Parameter(torch.zeros(n_raters * score.out_features))
        self.topics = nn.Linear(score.in_features, rank, bias=False) if rank else None
        if rank:
            self.tastes = nn.Parameter(torch.zeros(rank, len(self.shift)))

    def forward(self, features: Tensor) -> Tensor:
        """Return [items, raters × the outputs of `score`] from features [items, width]."""
        scaled = self.score(features)[:, None] * self.log_scale.exp()[:, None]
        logits = scaled.flatten(1) + self.shift
        return logits if self.topics is None else logits + self.topics(features) @ self.tastes

    def penalty(self) -> Tensor:
        """Return the negative log of the Gaussian prior."""
        total = self.shift.square().sum() + 5 * self.log_scale.square().sum()
        if self.topics is None:
            return total
        return total + 5 * self.tastes.square().sum() + self.topics.weight.square().sum()
