"""From a head's outputs to the log-probabilities of a question's classes, in torch."""

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, pad

from marginal_abuse.tasks import Classes, Task


def log_probabilities(task: Task, logits: Tensor) -> Tensor:
    """Return each class's log-probability [..., classes], from logits [..., classes − 1].

    This is the logarithm of `task.link`, with gradients.
    """
    if isinstance(task, Classes):
        return pad(logits, (1, 0)).log_softmax(-1)
    # σ(a) − σ(b) = σ(a) · σ(−b) · (1 − exp(b − a)), which stays exact far out in the tails.
    between = (-torch.expm1(logits.diff(dim=-1))).clamp(min=1e-12).log()
    return pad(logsigmoid(logits), (1, 0)) + pad(logsigmoid(-logits), (0, 1)) + pad(between, (1, 1))


class CutPoints(nn.Module):
    """A cumulative link: each head's one score, less its cut-points, gives "at least this grade".

    A head's first cut-point is its bias. The widths of the grades above it are the crowd's, which
    each head stretches in its own way. They stay positive, so the grades keep their order.
    """

    def __init__(self, start: Tensor, n_heads: int) -> None:
        """`start` holds the logits of "at least this grade" for an average text."""
        super().__init__()
        self.log_widths = nn.Parameter((-start.diff()).log())
        self.stretches = nn.Parameter(torch.zeros(n_heads, len(start) - 1))

    def forward(self, scores: Tensor) -> Tensor:
        """Return logits [items, heads × (grades − 1)] from scores [items, heads]."""
        cuts = pad((self.log_widths + self.stretches).exp().cumsum(1), (1, 0))  # from the first
        return (scores[:, :, None] - cuts).flatten(1)

    def penalty(self) -> Tensor:
        """Return the negative log prior, which keeps a rater with few votes close to the crowd."""
        return 2 * self.stretches.square().sum()
