"""Solve a method's head on features that never change: those of a frozen encoder.

The head is fitted to convergence by L-BFGS under a ridge penalty. The penalty starts strong and is
relaxed for as long as that helps on the validation items. After a warm start it pulls towards the
earlier head, not towards zero. No random number is drawn.
"""

import logging
import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from marginal_abuse.errors import Diverged
from marginal_abuse.models import Batch, Classifier
from marginal_abuse.reports import titled
from marginal_abuse.stats.metrics import class_losses
from marginal_abuse.tasks.pooling import Pooling
from marginal_abuse.training.batches import Batches

logger = logging.getLogger(__name__)

_STRENGTHS = 30 / 10 ** (np.arange(16) / 2)  # for each item, on standardised features
_ITERATIONS = 25  # at each strength, starting from the solution at the one before
_CURVATURE = 0.15  # a typical p(1 − p), which is the loss's curvature in a logit
_ROW_PENALTY = 4.0  # a head's departure from the mean head costs this much more than the mean
_CELLS = 2_000_000  # items × heads at a time
Spectrum = tuple[Tensor, Tensor]  # the variances and axes of the standardised features


def solve(model: Classifier, training: Batches, validation: Batches) -> None:
    """Fit each question's head, in place. Both splits must hold the encoder's cached features."""
    assert training.features is not None
    features = torch.from_numpy(training.features).to(model.device)
    if not any(member.is_warm for member in model.eval().members):
        for member in model.members:
            member.scaler.fit(features)
    features = model.scaler(features)
    spectrum = torch.linalg.eigh(features.T @ features / len(features))
    widest = max(member.n_heads * member.task.n_logits for member in model.members)
    splits = [_in_parts(model, split, widest) for split in (training, validation)]
    for place, member in enumerate(model.members):
        _solve_head(member, spectrum, *([part[place] for part in parts] for parts in splits))


def _in_parts(model: Classifier, batches: Batches, n_logits: int) -> list[list[Batch]]:
    """Return a split in a few large parts, whose losses average to the whole split's.

    `result[part][question]` is a `Batch` that holds the standardised features. `n_logits` is the
    most logits that any question has for one item. The more there are, the smaller the parts.
    """
    n_items = len(batches.split.items)
    parts = []
    n_parts = math.ceil(n_items * n_logits / _CELLS)
    large = replace(batches, batch_size=n_items / n_parts)
    for rows in np.array_split(np.arange(n_items), n_parts):
        batch = model.transfer_batch_to_device(large[rows], model.device, 0)
        features = model.scaler(batch.features)
        parts.append([question._replace(features=features) for question in batch.questions])
    return parts


def _solve_head(
    model: Classifier, spectrum: Spectrum, batches: list[Batch], held_out: list[Batch]
) -> None:
    """Fit one question's head under ever weaker penalties, and keep the one best on `held_out`.

    `batches` are the question's training items, and `held_out` its validation items.
    """
    parameters = [p for group, _ in model.head_groups() for p in group]
    parameters += model.cuts.parameters()
    # Each parameter, and what it is shrunk to.
    pairs = [(p, p.detach() if model.is_warm else torch.zeros_like(p)) for p in parameters]
    lowest = math.inf
    for strength in _STRENGTHS.tolist():
        _minimise(
            model, [_Move(*pair, model.n_heads, strength, spectrum) for pair in pairs], batches
        )
        if not (loss := _cross_entropy(model, held_out)) < lowest:
            break
        lowest = loss
        best_strength = strength
        best = [p.data for p in parameters]
    if lowest == math.inf:
        raise Diverged("Training diverged: the head's outputs are non-finite.")
    for parameter, value in zip(parameters, best, strict=True):
        parameter.data = value
        parameter.grad = None
    solved = (
        f"Solved the head. A ridge penalty of {best_strength:.3g}, which limits overfitting, did "
        "best on validation."
    )
    logger.info(titled(model.question, solved))


class _Move:
    """A parameter's change, in coordinates where the loss is about equally steep in all directions.

    Where each rater has a row of their own, the rows can move together, and are shrunk towards
    their mean. That stands in for the encoder that they share when it is fine-tuned.
    """

    def __init__(
        self,
        parameter: nn.Parameter,
        anchor: Tensor,
        n_heads: int,
        strength: float,
        spectrum: Spectrum,
    ) -> None:
        """Start a move of zero from the parameter's present value.

        Args:
            parameter: One of the head's weights or biases.
            anchor: The value that the penalty pulls it towards.
            n_heads: How many heads the question has: one, or one for each rater.
            strength: The weight of the ridge penalty.
            spectrum: The variances and axes of the standardised features.
        """
        variances, self._axes = spectrum
        self._anchor = anchor
        self.parameter = parameter
        self._start = parameter.data
        self._reads = parameter.ndim == 2 and parameter.shape[1] == len(variances)
        self._ridge = strength if self._reads else 0.0
        sizes = parameter.shape[: 1 if self._reads else None]
        of_raters = [n_heads > 1 and size % n_heads == 0 for size in sizes]
        self._n_rows = n_heads if of_raters[:1] == [True] else 1
        curvature = _CURVATURE * (variances.clamp(min=0) if self._reads else variances.new_ones(()))
        share = 1 / n_heads if any(of_raters) else 1  # of the votes that bear on one number
        row_ridge = self._ridge * (_ROW_PENALTY if self._n_rows > 1 else 1)
        self._scale = (curvature * share + row_ridge) ** -0.5
        self._shared_scale = (curvature + self._ridge) ** -0.5 if self._n_rows > 1 else 0
        self.separate = torch.zeros_like(self._by_head(parameter), requires_grad=True)
        self.shared = torch.zeros_like(self.separate[0], requires_grad=True)

    def apply(self) -> None:
        """Give the parameter a new tensor, its value after the move. `value` keeps the graph."""
        change = self.separate * self._scale + self.shared * self._shared_scale
        change = change @ self._axes.T if self._reads else change
        self.value = self._start + change.view_as(self._start)
        self.parameter.data = self.value.detach()
        self.parameter.grad = torch.zeros_like(self.value)

    def penalty(self, n_items: int) -> Tensor:
        """Return the ridge penalty on the value's distance from the anchor, as a scalar.

        `n_items`, the number of training items, sets the small penalty on raters' biases.
        """
        mean = (rows := self._by_head(self.value - self._anchor)).mean(0)
        # Biases are shrunk a little too, or a rater who always said no would have no finite one.
        weight = self._ridge * _ROW_PENALTY or 1 / (4 * n_items)
        return (self._ridge * mean.square().sum() + weight * (rows - mean).square().sum()) / 2

    def _by_head(self, value: Tensor) -> Tensor:
        """Return the value as [heads or 1, outputs, features or 1]."""
        return value.reshape(self._n_rows, -1, len(self._axes) if self._reads else 1)


def _minimise(model: Classifier, moves: list[_Move], batches: list[Batch]) -> None:
    """Run L-BFGS on the moves, and leave its result in the model's parameters."""
    n_items = sum(len(batch.row) for batch in batches)
    free = [tensor for move in moves for tensor in (move.separate, move.shared)]
    optimizer = torch.optim.LBFGS(
        free,
        max_iter=_ITERATIONS,
        tolerance_change=1e-5,
        history_size=8,
        line_search_fn="strong_wolfe",
    )

    def objective() -> Tensor:
        """Return the mean loss plus the penalty, and leave their gradients on the moves."""
        optimizer.zero_grad()
        for move in moves:
            move.apply()
        total = torch.zeros((), device=model.device)
        for batch in batches:
            loss = model.loss(model.cuts(model.head(batch.features)), batch) / len(batches)
            loss.backward()
            total += loss.detach()
        penalty = torch.stack([move.penalty(n_items) for move in moves]).sum()
        torch.autograd.backward(
            [penalty, *(move.value for move in moves)],
            [None, *(move.parameter.grad for move in moves)],
        )
        return total + penalty.detach()

    optimizer.step(objective)
    for move in moves:
        move.apply()


@torch.no_grad()
def _cross_entropy(model: Classifier, batches: list[Batch]) -> float:
    """Return the cross-entropy of the heads' mean probability against the shares of the votes.

    It is summed over the batches, each weighted as in its loss, and is defined for any method.
    """
    task = model.task
    total = 0.0
    for batch in batches:
        scores = Pooling(task=task)(model.cuts(model.head(batch.features)).cpu().numpy())
        losses = class_losses(task.expand(batch.share.cpu().numpy()), task.expand(scores))
        total += float(losses @ batch.item_weight.cpu().numpy())
    return total
