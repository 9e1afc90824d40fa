"""Solve a method's head on features that never change: those of a frozen encoder.

The head is fitted to convergence by L-BFGS under a ridge penalty. The penalty starts strong and is
relaxed for as long as that helps on the validation items. After a warm start it pulls towards the
earlier head, not towards zero. No random number is drawn.

An item counts by its highest window, which is picked again at each penalty.

In cross-fitting, a head is solved without each fold. All get the penalty that does best on the
folds together, and the model gets the mean of their weights.
"""

import logging
import math
from dataclasses import replace
from itertools import chain, repeat

import numpy as np
import torch
from torch import Tensor, nn

from marginal_abuse.data.annotations import Mask
from marginal_abuse.data.suggested_rows import FOLD
from marginal_abuse.errors import Diverged
from marginal_abuse.models import Batch, Classifier
from marginal_abuse.reports import titled
from marginal_abuse.stats.metrics import class_losses
from marginal_abuse.training.batches import Batches

logger = logging.getLogger(__name__)

_STRENGTHS = 30 / 10 ** (np.arange(16) / 2)  # for each item, on standardised features
_ITERATIONS = 25  # at each strength, starting from the solution at the one before
_CURVATURE = 0.15  # a typical p(1 − p), which is the loss's curvature in a logit
_ROW_PENALTY = 4.0  # a head's departure from the mean head costs this much more than the mean
_HOPELESS = 1e6  # a loss that only a step far too long gives
_CELLS = 2_000_000  # windows × heads at a time
Spectrum = tuple[Tensor, Tensor]  # the variances and axes of the standardised features
# One question's items with their standardised features, in a few large batches whose losses average
# to that of all of them.
Parts = list[Batch]


def solve(
    model: Classifier, training: Batches, validation: Batches, cross_fit: bool = False
) -> None:
    """Fit each question's head, in place. Both splits must hold the encoder's cached features.

    With `cross_fit`, their items have a `FOLD`, and the model gets its `out_of_fold` logits.
    """
    assert training.features is not None
    features = torch.from_numpy(training.features).to(model.device)
    if not any(member.is_warm for member in model.eval().members):
        for member in model.members:
            member.scaler.fit(features)
    features = model.scaler(features)
    spectrum = torch.linalg.eigh(features.T @ features / len(features))
    del features
    widest = max(member.n_heads * member.task.n_logits for member in model.members)
    trained, judged = (np.ones(len(b.split.items), bool) for b in (training, validation))
    masks = [(trained, judged)]
    if cross_fit:
        trained, judged = (b.split.items[FOLD].to_numpy() for b in (training, validation))
        masks = [(trained != fold, judged == fold) for fold in np.unique(judged)]
    learnt = [_in_parts(model, training, mask, widest) for mask, _ in masks]
    held_out = [_in_parts(model, validation, mask, widest) for _, mask in masks]
    logits = [
        _solve_head(member, spectrum, [fold[i] for fold in learnt], [fold[i] for fold in held_out])
        for i, member in enumerate(model.members)
    ]
    if cross_fit:
        rows = torch.cat([batch.window_row for fold in held_out for batch in fold[0]])
        model.out_of_fold = torch.cat(logits, dim=1)[rows.argsort()]


def _in_parts(model: Classifier, batches: Batches, mask: Mask, n_logits: int) -> list[Parts]:
    """Return each question's `Parts` of the items that a mask keeps.

    `n_logits` is the most logits that any question has for one item. The more there are, the
    smaller the parts.
    """
    rows = np.flatnonzero(mask)
    parts = []
    n_parts = min(math.ceil(mask[batches.tokens.owners].sum() * n_logits / _CELLS), len(rows))
    large = replace(batches, batch_size=len(rows) / n_parts)
    for part in np.array_split(rows, n_parts):
        batch = model.transfer_batch_to_device(large[part], model.device, 0)
        features = model.scaler(batch.features)
        parts.append([question._replace(features=features) for question in batch.questions])
    return [*map(list, zip(*parts, strict=True))]


def _solve_head(
    model: Classifier, spectrum: Spectrum, learnt: list[Parts], held_out: list[Parts]
) -> Tensor:
    """Fit one question's head under ever weaker penalties, and keep the one best on `held_out`.

    `learnt` has the question's training items for each fold, and `held_out` its validation items.
    One split is one fold. Return the logits of all the validation windows, fold by fold.
    """
    parameters = [p for group, _ in model.head_groups() for p in group]
    parameters += model.cuts.parameters()
    # Each parameter, and what it is shrunk to.
    pairs = [(p, p.detach() if model.is_warm else torch.zeros_like(p)) for p in parameters]
    values = [[p.data for p in parameters]] * len(learnt)  # each fold's latest solution
    lowest = math.inf
    for strength in _STRENGTHS.tolist():
        logits = []
        for fold, batches in enumerate(learnt):
            for parameter, value in zip(parameters, values[fold], strict=True):
                parameter.data = value
            moves = [_Move(*pair, model.n_heads, strength, spectrum) for pair in pairs]
            is_blind = lowest == math.inf and not model.is_warm
            _minimise(model, moves, [_one_window(model, batch, is_blind) for batch in batches])
            values[fold] = [p.data for p in parameters]
            logits += [_logits(model, batch).detach() for batch in held_out[fold]]
        if not (loss := sum(map(_cross_entropy, repeat(model), logits, chain(*held_out)))) < lowest:
            break
        lowest = loss
        best_strength = strength
        best_logits = torch.cat(logits)
        best = [torch.stack(by_fold).mean(0) for by_fold in zip(*values, strict=True)]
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
    return best_logits


def _logits(model: Classifier, batch: Batch) -> Tensor:
    """Return one question's logits for a batch whose features are standardised already."""
    return model.cuts(model.head(batch.features))


@torch.no_grad()
def _one_window(model: Classifier, batch: Batch, is_blind: bool) -> Batch:
    """Return the batch with the features of each item's highest window.

    A head that `is_blind`, as it has learnt nothing yet, gets the mean of an item's windows.
    """
    assert batch.features is not None
    if len(batch.features) == len(batch.row):
        return batch
    if not is_blind:
        return batch.with_windows(model.mean_scores(_logits(model, batch), batch).best)
    lengths = batch.window_item.bincount()
    return batch._replace(features=torch.segment_reduce(batch.features, "mean", lengths=lengths))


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
            loss = model.loss(_logits(model, batch), batch) / len(batches)
            loss.backward()
            total += loss.detach()
        penalty = torch.stack([move.penalty(n_items) for move in moves]).sum()
        if not total + penalty < _HOPELESS:  # or the line search would overflow, and never return
            return total.new_tensor(_HOPELESS)
        torch.autograd.backward(
            [penalty, *(move.value for move in moves)],
            [None, *(move.parameter.grad for move in moves)],
        )
        return total + penalty.detach()

    optimizer.step(objective)
    for move in moves:
        move.apply()


def _cross_entropy(model: Classifier, logits: Tensor, batch: Batch) -> float:
    """Return the cross-entropy of the heads' mean probability against the shares of the votes.

    The batch's items are weighted as in its loss. It is defined for any method.
    """
    shares = model.task.expand(batch.share.cpu().numpy())
    losses = class_losses(shares, model.mean_scores(logits, batch).distribution)
    return float(losses @ batch.item_weight.cpu().numpy())
