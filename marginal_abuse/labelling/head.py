"""The quick text model: a linear head on frozen features, under a ridge penalty.

It minimises  Σ_items Σ_classes −target · log p  +  penalty / 2 · |weights|²,  to convergence.
Classes get a softmax. Grades get one score and cut-points, and yes/no is the case of two grades.

Targets are [items, classes], and a row's sum is that item's weight: shares weigh all items alike,
counts weigh all votes alike, and a row of zeros is an item without a label.

    whitened = Whitening.of(features)(features)  # once for a data set; it looks at no label
    fitted = cross_fit(task, whitened, votes.class_shares(), split_units(votes.items, source))
    fitted.out_of_fold, fitted.head(whitened)
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit, log_softmax

from marginal_abuse.tasks import Grades, Task

Floats = NDArray[np.float64]
Features = NDArray[np.float32]

_PENALTIES = 100 / 10 ** (np.arange(13) / 2)  # for each feature, from the strongest down
_CLEARLY_WORSE = 1.005  # a held-out loss this many times the best ends the search for a penalty
_PRIOR = 0.01  # of an item, for each class: one that nobody chose must not get infinite odds
_TOLERANCE = 1e-4  # on the gradient, in coordinates where the curvature is about 1


@dataclass(frozen=True, eq=False)
class Whitening:
    """Standardises features and turns them onto their principal axes.

    Turning changes no ridge solution. It makes the columns uncorrelated, so that a head converges
    in a dozen steps, on all of the items or on any fair part of them.
    """

    mean: Features
    axes: Features

    @classmethod
    def of(cls, features: NDArray[np.floating]) -> "Whitening":
        mean = features.mean(axis=0, dtype=np.float64).astype(np.float32)
        centred = features.astype(np.float32) - mean
        covariance = (centred.T @ centred).astype(np.float64) / len(features)
        spread = np.sqrt(covariance.diagonal()).clip(1e-6)
        variances, axes = np.linalg.eigh(covariance / spread / spread[:, None])
        used = variances >= min(1e-5, variances[-1])  # few items span few axes
        return cls(mean, (axes[:, used] / spread[:, None]).astype(np.float32))

    def __call__(self, features: NDArray[np.floating]) -> Features:
        return (features.astype(np.float32, copy=False) - self.mean) @ self.axes


@dataclass(frozen=True, eq=False)
class Head:
    """A fitted head. Calling it on features gives probabilities, as [items, classes].

    Attributes:
        weights: [features, classes] for classes, and [features, 1] for grades.
        biases: One for each class, or for each "at least this grade".
        penalty: The ridge penalty that it was fitted under; scikit-learn's 1 / C.
    """

    task: Task
    weights: Features
    biases: Floats
    penalty: float

    def __call__(self, features: Features) -> Floats:
        logits = features @ self.weights + self.biases
        is_graded = isinstance(self.task, Grades)
        return self.task.link(logits if is_graded else logits[:, 1:] - logits[:, :1])


@dataclass(frozen=True, eq=False)
class CrossFit:
    """Heads under the penalty that did best on held-out items.

    Attributes:
        head: Fitted on all of the items.
        out_of_fold: Each item's probabilities from the head that did not see its fold.
        folds: Each item's fold.
        fold_heads: For each fold, the head that did not see it.
    """

    head: Head
    out_of_fold: Floats
    folds: NDArray[np.int64]
    fold_heads: Sequence[Head]


def fit_head(
    task: Task, features: Features, targets: Floats, penalty: float, start: Head | None = None
) -> Head:
    """Fit one head under a known penalty. A similar head as `start` saves time."""
    return fit_heads(task, features, targets[None], penalty, [start] if start else None)[0]


def cross_fit(
    task: Task,
    features: Features,
    targets: Floats,
    units: NDArray[np.integer] | None = None,
    *,
    n_folds: int = 5,
    seed: int = 0,
    penalty: float | None = None,
) -> CrossFit:
    """Choose the penalty by cross-validation, and predict each item without its own label.

    Args:
        task: The kind of question.
        features: [items, features], best from `Whitening`.
        targets: [items, classes].
        units: Items with the same number share a fold. See `data.splits.split_units`.
        n_folds: Fewer are made if there are fewer units.
        seed: Decides the folds.
        penalty: Use this one, and search for none.
    """
    folds = _folds(
        task, targets, np.arange(len(targets)) if units is None else units, n_folds, seed
    )
    # The last head leaves out a fold that does not exist, so it sees every item.
    tried = _search(task, features, targets, folds, folds.max() + 2, penalty)
    _, held_out, heads = min(tried, key=lambda step: step[0].sum())
    return CrossFit(heads[-1], held_out, folds, heads[:-1])


def heads_to_judge(
    task: Task, features: Features, targets: Floats, folds: NDArray[np.int64], n_folds: int
) -> list[Head]:
    """For each fold, a head that did not see it, under the penalty that the other folds chose."""
    tried = _search(task, features, targets, folds, n_folds, None)
    losses = np.array([by_fold for by_fold, _, _ in tried])
    best = (losses.sum(axis=1, keepdims=True) - losses).argmin(axis=0)
    return [tried[step][2][fold] for fold, step in enumerate(best)]


def _search(
    task: Task,
    features: Features,
    targets: Floats,
    folds: NDArray[np.int64],
    n_heads: int,
    penalty: float | None,
) -> list[tuple[Floats, Floats, list[Head]]]:
    """Weaken the penalty while that helps. Head k leaves out fold k.

    Returns:
        For each penalty: each fold's held-out loss, the held-out probabilities, and the heads.
    """
    seen = targets * (folds != np.arange(n_heads)[:, None])[..., None]
    parts = [(rows := np.flatnonzero(folds == k), features[rows]) for k in range(n_heads)]
    tried: list[tuple[Floats, Floats, list[Head]]] = []
    heads = None
    for strength in (_PENALTIES * features.shape[1]).tolist() if penalty is None else [penalty]:
        heads = fit_heads(task, features, seen, strength, heads)
        held_out = np.empty(targets.shape)
        for head, (rows, own) in zip(heads, parts, strict=True):
            held_out[rows] = head(own)
        losses = -(targets * np.log(held_out.clip(1e-12))).sum(axis=1)
        tried.append((np.bincount(folds, losses, n_heads).astype(np.float64), held_out, heads))
        totals = [by_fold.sum() for by_fold, _, _ in tried]
        best = int(np.argmin(totals))
        if totals[-1] > _CLEARLY_WORSE * totals[best] or len(tried) - best > 2:
            break
    return tried


def fit_heads(
    task: Task,
    features: Features,
    targets: Floats,
    penalty: float,
    starts: Sequence[Head] | None = None,
) -> list[Head]:
    """Fit a head to each of several targets, [heads, items, classes], on the same features.

    Reading the features takes most of the time, so six heads cost about as much as two.
    """
    n_heads, n_items, _ = targets.shape
    targets = (targets + _PRIOR / n_items).transpose(0, 2, 1).copy()  # items last, for speed
    link = _Cumulative(targets) if isinstance(task, Grades) else _Softmax(targets)
    shares = targets.sum(axis=2) / (total := targets.sum(axis=(1, 2)))[:, None]
    # Solve in coordinates where the loss is about equally steep in all directions.
    curvature = (
        0.7 * total * (1 - (shares**2).sum(axis=1)) / min(shares.shape[1], link.n_scores + 1)
    )
    variances = np.einsum("ij,ij->j", features, features) / n_items
    size = float(total.mean())
    scale = np.sqrt(size / (curvature[:, None, None] * variances + penalty))
    bias_scale = np.sqrt(size / link.curvatures)
    shape = (n_heads, link.n_scores, features.shape[1])

    def unpacked(point: Floats) -> tuple[Floats, Floats]:
        weights, free = np.split(point, [np.prod(shape)])
        return weights.reshape(shape) * scale, free.reshape(n_heads, -1) * bias_scale

    def objective(point: Floats) -> tuple[float, Floats]:
        weights, free = unpacked(point)
        scores = weights.reshape(-1, shape[2]).astype(np.float32) @ features.T
        loss, by_score, by_free = link.loss(scores.reshape(n_heads, -1, n_items), free)
        by_weight = (by_score.reshape(-1, n_items).astype(np.float32) @ features).reshape(shape)
        gradient = np.append((by_weight + penalty * weights) * scale, by_free * bias_scale)
        return (loss + penalty / 2 * (weights**2).sum()) / size, gradient / size

    if starts:
        weights = np.array([head.weights.T for head in starts], dtype=np.float64)
        free = link.free(np.array([head.biases for head in starts]))
    else:
        weights, free = np.zeros(shape), link.free(link.base_rates(shares))
    start = np.append(weights / scale, free / bias_scale)
    options = {"gtol": _TOLERANCE, "ftol": 1e-10, "maxcor": 6}
    weights, free = unpacked(
        minimize(objective, start, jac=True, method="L-BFGS-B", options=options).x
    )
    pairs = zip(weights.astype(np.float32), link.biases(free), strict=True)
    return [Head(task, own.T, biases, penalty) for own, biases in pairs]


class _Softmax:
    """The loss for classes. Each has its own weights, so that their order does not matter."""

    def __init__(self, targets: Floats) -> None:
        self._targets, self._weights = targets, targets.sum(axis=1, keepdims=True)
        self.n_scores, self.curvatures = targets.shape[1], targets.sum(axis=2) / 2 + 1

    def base_rates(self, shares: Floats) -> Floats:
        return np.log(shares)

    def biases(self, free: Floats) -> Floats:
        return free

    free = biases

    def loss(self, scores: Features, free: Floats) -> tuple[float, Floats, Floats]:
        """The loss, and its gradients in the scores and in the free biases."""
        logs = log_softmax(scores + free[..., None], axis=1)
        slopes = np.exp(logs) * self._weights - self._targets
        return -float(np.vdot(self._targets, logs)), slopes, slopes.sum(axis=2)


class _Cumulative:
    """The loss for grades. The free biases are the first cut-point and the logs of the gaps.

    With z the logits of "at least", a grade's probability σ(zₖ) − σ(zₖ₊₁) is the product
    σ(zₖ) · σ(−zₖ₊₁) · (1 − exp(−gap)), whose logarithm is exact even far from the cut-points.
    """

    n_scores = 1

    def __init__(self, targets: Floats) -> None:
        self._above, self._beside = targets[:, 1:], targets[:, 1:] + targets[:, :-1]
        totals = targets.sum(axis=2)
        self._inner = totals[:, 1:-1]
        spread = totals.sum(axis=1) - (totals**2).sum(axis=1) / totals.sum(axis=1)
        self.curvatures = np.column_stack([spread / 2, self._inner]) + 1

    def base_rates(self, shares: Floats) -> Floats:
        below = shares.cumsum(axis=1)[:, :-1]
        return np.log((1 - below) / below)

    def biases(self, free: Floats) -> Floats:
        return np.column_stack([free[:, 0], -np.exp(free[:, 1:])]).cumsum(axis=1)

    def free(self, biases: Floats) -> Floats:
        return np.column_stack([biases[:, 0], np.log(-np.diff(biases, axis=1))])

    def loss(self, scores: Features, free: Floats) -> tuple[float, Floats, Floats]:
        """The loss, and its gradients in the scores and in the free biases."""
        logits, gaps = scores + self.biases(free)[..., None], np.exp(free[:, 1:])
        between = -np.expm1(-gaps)
        softplus = np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits)))
        loss = (self._beside * softplus - self._above * logits).sum()
        slopes = self._beside * expit(logits) - self._above
        by_free = slopes.sum(axis=2)[:, ::-1].cumsum(axis=1)[:, ::-1]
        by_free[:, 1:] = -gaps * (by_free[:, 1:] + self._inner * np.exp(-gaps) / between)
        return loss - (self._inner * np.log(between)).sum(), slopes.sum(axis=1), by_free


def _folds(
    task: Task, targets: Floats, units: NDArray[np.integer], n_folds: int, seed: int
) -> NDArray[np.int64]:
    """Deal units out in the order of their labels, so that each fold has the same class shares.

    Otherwise a fold rich in positives would be predicted by the head that saw the fewest.
    """
    owners = np.unique(units, return_inverse=True)[1]
    sums = np.zeros((owners.max() + 1, targets.shape[1]))
    np.add.at(sums, owners, targets)
    shares = sums / (sizes := sums.sum(axis=1))[:, None].clip(1e-12)
    chance = np.random.default_rng(seed).permutation(len(sums))
    order = np.lexsort((chance, task.score(shares).round(1), task.decide(shares), sizes == 0))
    return np.argsort(order)[owners] % n_folds
