"""The quick text model: a linear head on frozen features, under a ridge penalty.

It minimises  Σ_items Σ_classes −target · log p  +  penalty / 2 · |weights|²,  to convergence.
The penalty is scikit-learn's 1 / C.
Classes get a softmax. Grades get one score and cut-points, and yes/no is the case of two grades.

Targets are [items, classes], and a row's sum is that item's weight: shares weigh all items alike,
counts weigh all votes alike, and a row of zeros is an item without a label.

    whitened = Whitening(features)(features)  # once for a data set; it looks at no label
    fitted = cross_fit(task, whitened, votes.class_shares(), split_units(votes.items, source))
    fitted.out_of_fold, fitted.head(whitened)
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax, logit

from marginal_abuse.data import Questions
from marginal_abuse.data.annotations import Input, Ints, text_inputs
from marginal_abuse.errors import UserError
from marginal_abuse.tasks.kinds import Floats, Grades, Task, sigmoid

Features = NDArray[np.float32]
Answers = dict[str, Floats]  # each question's probabilities, as [texts, classes]

N_FOLDS = 5
_PENALTIES = 100 / 10 ** (np.arange(13) / 2)  # for each feature, from the strongest down
_CLEARLY_WORSE = 1.005  # a held-out loss this many times the best ends the search for a penalty
_PRIOR = 0.01  # of an item, for each class: one that nobody chose must not get infinite odds
_TOLERANCE = 1e-4  # on the gradient, in coordinates where the curvature is about 1


def require_texts(labels: Questions) -> None:
    """Refuse labels that have no text column."""
    if "text" not in labels.items.columns:
        raise UserError("The labels have no texts. Name them with --text or --texts.")


def frozen_features(
    labels: Questions, encoder: str
) -> tuple[Features, Callable[[list[Input]], Features]]:
    """Return the items' features, from the cache if possible, and a function to encode others.

    Features are [texts, encoder's width]. `encoder` is a Hugging Face name or a folder, and is not
    trained. The function takes a list of inputs, each a text and any context.
    """
    from marginal_abuse.encoding.features import TextFeatures

    inputs = text_inputs(labels.items, labels.first.context)
    reader = TextFeatures.load(encoder, texts=[part[:20_000] for each in inputs for part in each])
    return reader.cached(inputs), reader.computed


class Whitening:
    """Standardises features and turns them onto their principal axes.

    Turning changes no ridge solution. It makes the columns uncorrelated, so that a head converges
    in a dozen steps, on all of the items or on any fair part of them.
    """

    def __init__(self, features: Features) -> None:
        """Find the axes on which these features vary."""
        self.mean = features.mean(axis=0, dtype=np.float64).astype(np.float32)
        centred = features - self.mean
        covariance = (centred.T @ centred).astype(np.float64) / len(features)
        spread = np.sqrt(covariance.diagonal()).clip(1e-6)
        variances, axes = np.linalg.eigh(covariance / spread / spread[:, None])
        used = variances >= min(1e-5, variances[-1])  # few items span few axes
        self.axes = (axes[:, used] / spread[:, None]).astype(np.float32)

    def __call__(self, features: Features) -> Features:
        """Return [items, features] as [items, axes], without the axes that hardly vary."""
        return (features - self.mean) @ self.axes


class RidgeHead(NamedTuple):
    """A fitted head. Calling it on features gives probabilities, as [items, classes].

    Attributes:
        weights: [features, classes] for classes, and [features, 1] for grades.
        biases: One for each class, or for each "at least this grade".
    """

    task: Task
    weights: Features
    biases: Floats

    def __call__(self, features: Features) -> Floats:
        """Return the probabilities [items, classes] for features [items, features]."""
        logits = features @ self.weights + self.biases
        is_graded = isinstance(self.task, Grades)
        return self.task.link(logits if is_graded else logits[:, 1:] - logits[:, :1])


class CrossFit(NamedTuple):
    """The result of cross-validation under one penalty.

    Attributes:
        heads: Head k saw every item but those of fold k. One past the folds saw them all.
        out_of_fold: Each item's probabilities from the head that did not see its fold.
        losses: Each head's cross-entropy, summed over the fold that it did not see.
    """

    heads: list[RidgeHead]
    out_of_fold: Floats
    losses: NDArray[np.number]

    @property
    def head(self) -> RidgeHead:
        """The last head, which in `cross_fit`'s result saw all of the items."""
        return self.heads[-1]


def cross_fit(task: Task, features: Features, targets: Floats, units: Ints) -> CrossFit:
    """Return a head and out-of-fold predictions, under the penalty that cross-validates best.

    Args:
        task: The kind of question.
        features: [items, features], best from `Whitening`.
        targets: [items, classes].
        units: Items with the same number share a fold. See `data.splits.split_units`.
    """
    folds = stratified_folds(task, targets, units)
    # The last head leaves out a fold that does not exist, so it sees every item.
    tried = _search(task, features, targets, folds, folds.max() + 2)
    return min(tried, key=lambda fit: fit.losses.sum())


def nested_heads(task: Task, features: Features, targets: Floats, folds: Ints) -> list[RidgeHead]:
    """Return, for each fold, a head that did not see it, under the penalty the others chose.

    The arguments are as for `cross_fit`, but `folds` is each item's fold, from 0 to `N_FOLDS` − 1.
    """
    tried = _search(task, features, targets, folds, N_FOLDS)
    losses = np.array([fit.losses for fit in tried])
    best = (losses.sum(axis=1, keepdims=True) - losses).argmin(axis=0)
    return [tried[step].heads[fold] for fold, step in enumerate(best)]


def _search(
    task: Task, features: Features, targets: Floats, folds: Ints, n_heads: int
) -> list[CrossFit]:
    """Return the fits under ever weaker penalties, for as long as the held-out loss falls.

    Each fit has `n_heads` heads, of which head k does not see the items whose entry in `folds` is
    k.
    """
    seen = targets * (folds != np.arange(n_heads)[:, None])[..., None]
    parts = [(folds == k, features[folds == k]) for k in range(n_heads)]
    tried = []
    for heads in ridge_path(task, features, seen, _PENALTIES * features.shape[1]):
        held_out = np.empty(targets.shape)
        for head, (rows, fold_features) in zip(heads, parts, strict=True):
            held_out[rows] = head(fold_features)
        losses = -(targets * np.log(held_out.clip(1e-12))).sum(axis=1)
        tried.append(CrossFit(heads, held_out, np.bincount(folds, losses, n_heads)))
        totals = [fit.losses.sum() for fit in tried]
        best = int(np.argmin(totals))
        if totals[-1] > _CLEARLY_WORSE * totals[best] or len(tried) - best > 2:
            break
    return tried


def ridge_path(
    task: Task, features: Features, targets: Floats, penalties: Iterable[float]
) -> Iterator[list[RidgeHead]]:
    """Yield, for each penalty, a head for each of several targets [heads, items, classes].

    Each solve starts from the last. Reading the features takes most of the time, so six heads cost
    about as much as two. The gradients are written out, since autograd is slower.
    """
    from scipy.optimize import minimize  # it would slow `--help` down

    n_heads, n_items, _ = targets.shape
    targets = (targets + _PRIOR / n_items).transpose(0, 2, 1).copy()  # items last, for speed
    total = targets.sum(axis=(1, 2))
    shares = targets.sum(axis=2) / total[:, None]
    size = float(total.mean())
    link = (_Cumulative if isinstance(task, Grades) else _Softmax)(targets, shares)
    # Solve in coordinates where the loss is about equally steep in all directions.
    curvature = (
        0.7 * total * (1 - (shares**2).sum(axis=1)) / min(shares.shape[1], link.n_scores + 1)
    )
    variances = np.einsum("ij,ij->j", features, features) / n_items
    bias_scale = np.sqrt(size / link.curvatures)
    shape = (n_heads, link.n_scores, features.shape[1])

    def unpacked(point: Floats, scale: Floats) -> tuple[Floats, Floats]:
        """Return the weights and the free biases that a point of the solver stands for.

        The weights are [heads, scores, features]. The free biases have a row for each head, and
        `link.biases` turns them into real ones. `scale` is the solver's unit for each weight.
        """
        weights, free = np.split(point, [np.prod(shape)])
        return weights.reshape(shape) * scale, free.reshape(n_heads, -1) * bias_scale

    def objective(point: Floats, scale: Floats, penalty: float) -> tuple[float, Floats]:
        """Return the penalised loss per unit of item weight, and its gradient in the point."""
        weights, free = unpacked(point, scale)
        scores = weights.reshape(-1, shape[2]).astype(np.float32) @ features.T
        loss, by_score, by_free = link.loss(scores.reshape(n_heads, -1, n_items), free)
        by_weight = (by_score.reshape(-1, n_items).astype(np.float32) @ features).reshape(shape)
        gradient = np.append((by_weight + penalty * weights) * scale, by_free * bias_scale)
        return (loss + penalty / 2 * (weights**2).sum()) / size, gradient / size

    weights = np.zeros(shape, np.float32)
    free = link.start
    options = {"gtol": _TOLERANCE, "ftol": 1e-10, "maxcor": 6}
    for penalty in penalties:
        scale = np.sqrt(size / (curvature[:, None, None] * variances + penalty))
        start = np.append(weights / scale, free / bias_scale)
        best = minimize(objective, start, (scale, penalty), "L-BFGS-B", jac=True, options=options)
        solved, free = unpacked(best.x, scale)
        weights = solved.astype(np.float32)
        yield [RidgeHead(task, w.T, b) for w, b in zip(weights, link.biases(free), strict=True)]


class _Softmax:
    """The loss for classes. Each has its own weights, so that their order does not matter.

    A *free bias* is a bias in the form that the solver moves, with no constraint. `targets` is
    [heads, classes, items], and `shares` is each class's part of them, as [heads, classes].

    Attributes:
        n_scores: How many outputs depend on the text.
        curvatures: The loss's rough curvature in each free bias.
        start: The free biases that give the classes' `shares`.
    """

    def __init__(self, targets: Floats, shares: Floats) -> None:
        self._targets = targets
        self._weights = targets.sum(axis=1, keepdims=True)
        self.n_scores = targets.shape[1]
        self.curvatures = targets.sum(axis=2) / 2 + 1
        self.start = np.log(shares)

    def biases(self, free: Floats) -> Floats:
        """Return each class's bias as [heads, classes], which is the free one itself."""
        return free

    def loss(self, scores: Features, free: Floats) -> tuple[float, Floats, Floats]:
        """Return the summed loss, and its gradients in the scores and in the free biases.

        `scores` is [heads, classes, items] and `free` is [heads, classes], as are their gradients.
        """
        logs = log_softmax(scores + free[..., None], axis=1)
        slopes = np.exp(logs) * self._weights - self._targets
        return -float(np.vdot(self._targets, logs)), slopes, slopes.sum(axis=2)


class _Cumulative:
    """The loss for grades. The free biases are the first cut-point and the logs of the gaps.

    With z the logits of "at least", a grade's probability σ(zₖ) − σ(zₖ₊₁) is the product
    σ(zₖ) · σ(−zₖ₊₁) · (1 − exp(−gap)), whose logarithm is exact even far from the cut-points.

    Its arguments and attributes are those of `_Softmax`.
    """

    n_scores = 1

    def __init__(self, targets: Floats, shares: Floats) -> None:
        self._above = targets[:, 1:]
        self._beside = targets[:, 1:] + targets[:, :-1]
        totals = targets.sum(axis=2)
        self._inner = totals[:, 1:-1]
        spread = totals.sum(axis=1) - (totals**2).sum(axis=1) / totals.sum(axis=1)
        self.curvatures = np.column_stack([spread / 2, self._inner]) + 1
        cuts = -logit(shares.cumsum(axis=1)[:, :-1])
        self.start = np.column_stack([cuts[:, 0], np.log(-np.diff(cuts, axis=1))])

    def biases(self, free: Floats) -> Floats:
        """Return the bias of each "at least this grade", as [heads, grades − 1]. They fall."""
        return np.column_stack([free[:, 0], -np.exp(free[:, 1:])]).cumsum(axis=1)

    def loss(self, scores: Features, free: Floats) -> tuple[float, Floats, Floats]:
        """Return the summed loss, and its gradients in the scores and in the free biases.

        `scores` is [heads, 1, items], and its gradient [heads, items]. `free` and its gradient are
        [heads, grades − 1].
        """
        logits = scores + self.biases(free)[..., None]
        gaps = np.exp(free[:, 1:])
        between = -np.expm1(-gaps)
        softplus = np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits)))
        loss = (self._beside * softplus - self._above * logits).sum()
        slopes = self._beside * sigmoid(logits) - self._above
        by_free = slopes.sum(axis=2)[:, ::-1].cumsum(axis=1)[:, ::-1]
        by_free[:, 1:] = -gaps * (by_free[:, 1:] + self._inner * np.exp(-gaps) / between)
        return loss - (self._inner * np.log(between)).sum(), slopes.sum(axis=1), by_free


def stratified_folds(task: Task, targets: Floats, units: Ints) -> Ints:
    """Return each item's fold, from 0. Units are dealt out in the order of their vote shares.

    Otherwise a fold rich in positives would be predicted by the head that saw the fewest.
    scikit-learn's `StratifiedGroupKFold` takes only hard labels.
    """
    owners = np.unique(units, return_inverse=True)[1]
    sums = np.zeros((owners.max() + 1, targets.shape[1]))
    np.add.at(sums, owners, targets)
    shares = sums / (sizes := sums.sum(axis=1))[:, None].clip(1e-12)
    chance = np.random.default_rng(0).permutation(len(sums))
    order = np.lexsort((chance, task.score(shares).round(1), task.decide(shares), sizes == 0))
    return np.argsort(order)[owners] % N_FOLDS
