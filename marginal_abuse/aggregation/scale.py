"""Items as places on a scale, of which a text model has a guess and each vote is a noisy reading.

    place = pull · guess + spread · ε,    ε ~ N(0, 1)
    P(a rater votes for grade k or higher) = sigmoid(weight[rater] · place + bias[rater] + cut[k])

This is the graded response model of test theory, with the guess as what is known beforehand.
Yes/no is a scale of two grades. Places are summed out over a grid, and L-BFGS fits the rest.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from marginal_abuse.aggregation.base import Floats
from marginal_abuse.aggregation.confusion import look_up
from marginal_abuse.aggregation.matrices import (
    count_votes,
    log,
    normalise,
    row_max,
    softmax,
    sum_evidence,
    vote_matrix,
)
from marginal_abuse.data.annotations import Annotations

GRID = np.linspace(-4, 4, 33)  # places, in standard deviations
# With one vote an item, nothing measures the spread, and this prior decides it.
SPREAD, LOG_SPREAD_SD = 1.8, 0.3
PULL_SD = 3.0
WEIGHT_SD = 0.35
BIAS_SD = 0.8
_LEAST = 1e-4  # the floor of a guessed probability


class Scale(NamedTuple):
    """A fitted scale. A typical rater has weight 1 and bias 0.

    Attributes:
        centre: The mean of the guesses' logits.
        width: Their standard deviation.
        pull: How far the guess is trusted.
        spread: How much items with the same guess still differ.
        cuts: The logit of "this grade or higher" at place 0, for each grade but the lowest.
        raters: The ids of the raters that the scale knows.
        habits: Their weight and bias, as [raters, 2].
    """

    centre: float
    width: float
    pull: float
    spread: float
    cuts: Floats
    raters: Sequence[str]
    habits: Floats
    converged: bool = True

    @property
    def size(self) -> float:
        """The standard deviation of the places."""
        return float(np.hypot(self.pull, self.spread))

    @property
    def correlation(self) -> float:
        """Of the guesses with the places."""
        return self.pull / self.size

    def predict_proba(self, annotations: Annotations, guesses: Floats) -> Floats:
        """How a typical rater would vote on each item, given its votes and its guess."""
        chances = _chances(self.at_least(self.habits_of(annotations)))
        evidence = sum_evidence(vote_matrix(annotations), log(chances))
        posterior = softmax(self.log_prior(self.standard(guesses)) + evidence)
        return posterior @ _chances(self.at_least(np.array([[1.0, 0.0]])))[0]

    def habits_of(self, annotations: Annotations) -> Floats:
        return look_up(annotations, self.raters, self.habits, np.array([1.0, 0.0]))

    def standard(self, guesses: Floats) -> Floats:
        """[items, grades] probabilities as one standardised number an item."""
        return (_logits(guesses) - self.centre) / self.width

    def log_prior(self, standard: Floats) -> Floats:
        """log P(place | guess) as [items, grid], but for a constant in each row."""
        gaps = GRID - self.correlation * standard[:, None]
        return gaps**2 / (-2 * (1 - self.correlation**2))

    def at_least(self, habits: Floats) -> Floats:
        """P(this grade or higher | place), as [raters, grid, grades − 1]."""
        logits = (habits[:, :1] * self.size * GRID + habits[:, 1:])[..., None] + self.cuts
        return (1 + np.tanh(logits / 2)) / 2


class ScaleFitter:
    """Finds the likeliest scale. `guesses` is [items, grades], made without the item's votes.

    The unknowns lie in one vector: pull, log spread, the first cut and the logs of the steps down
    to the others, each rater's weight less 1, and each rater's bias.
    """

    def __init__(self, annotations: Annotations, guesses: Floats) -> None:
        self.annotations, self.votes = annotations, vote_matrix(annotations)
        logits = _logits(guesses)
        self.centre, self.width = float(logits.mean()), max(float(logits.std()), 1e-6)
        self.standard = (logits - self.centre) / self.width
        self.n_shared = annotations.n_classes + 1

    def fit(self, n_iter: int) -> Scale:
        """First the pull and spread, with all raters alike; then the raters, with those two fixed.

        Fitted together, the two would drift to wherever hundreds of raters' terms fit noise best.
        """
        below = normalise(self.annotations.class_counts().sum(axis=0) + 0.5).cumsum()[:-1]
        cuts = 1.5 * np.log((1 - below) / below)
        shared = [1, np.log(SPREAD), cuts[0], *np.log(-np.diff(cuts))]
        point = np.append(shared, np.zeros(2 * self.annotations.n_raters))
        places = np.arange(len(point))
        for free in (places < self.n_shared, places >= 2):
            point, converged = self._climb(point, free * self._standard_errors(), n_iter)
        return self._scale(point)._replace(converged=converged)

    def _standard_errors(self) -> Floats:
        """Rough ones. In these units the loss is about equally steep in all directions."""
        known = self.annotations.votes_per_rater() / 10
        shared = np.full(self.n_shared, min(0.2, 3 * self.annotations.n_items**-0.5))
        return np.concatenate([shared, *((known + sd**-2) ** -0.5 for sd in (WEIGHT_SD, BIAS_SD))])

    def _climb(self, start: Floats, steps: Floats, n_iter: int) -> tuple[Floats, bool]:
        from scipy.optimize import minimize

        def objective(moves: Floats) -> tuple[float, Floats]:
            scale = self._scale(start + moves * steps)
            (fit, by_fit), (prior, by_prior) = self._log_likelihood(scale), _log_prior(scale)
            return -(fit + prior), -(by_fit + by_prior) * steps

        options = {"maxiter": n_iter, "gtol": 1e-2, "ftol": 1e-8}
        found = minimize(objective, 0 * start, jac=True, method="L-BFGS-B", options=options)
        return start + found.x * steps, found.status != 1

    def _scale(self, point: Floats) -> Scale:
        pull, log_spread, first, *log_steps = point[: self.n_shared].tolist()
        cuts = np.append(first, -np.exp(log_steps)).cumsum()
        habits = point[self.n_shared :].reshape(2, -1).T + np.array([1, 0])
        spread, raters = float(np.exp(log_spread)), self.annotations.raters
        return Scale(self.centre, self.width, pull, spread, cuts, raters, habits)

    def _log_likelihood(self, scale: Scale) -> tuple[float, Floats]:
        """log P(votes | guesses), and its gradient."""
        at_least = scale.at_least(scale.habits)
        chances, prior = _chances(at_least), softmax(scale.log_prior(self.standard))
        joint = np.log(prior + 1e-300) + sum_evidence(self.votes, log(chances))
        posterior = softmax(joint)
        total = float((row_max(joint) - np.log(row_max(posterior))).sum())

        counts = count_votes(self.votes, posterior, self.annotations.n_classes)
        by_logit = np.diff(counts / chances, axis=2) * at_least * (1 - at_least)
        by_slope, by_bias = np.einsum("rgk,g->r", by_logit, GRID), np.einsum("rgk->r", by_logit)
        by_cut = np.einsum("rgk->k", by_logit)[::-1].cumsum()[::-1]
        by_cut[1:] *= np.diff(scale.cuts)

        rho, rest, moved = scale.correlation, 1 - scale.correlation**2, posterior - prior
        by_rho = (
            (1 + rho**2) * self.standard @ moved @ GRID - rho * moved.sum(axis=0) @ GRID**2
        ) / rest**2
        by_size = by_slope @ scale.habits[:, 0]
        by_pull = by_rho * rest / scale.size + by_size * rho
        by_spread = (by_size * scale.size - by_rho * rho) * rest
        return total, np.concatenate([[by_pull, by_spread], by_cut, by_slope * scale.size, by_bias])


def _log_prior(scale: Scale) -> tuple[float, Floats]:
    """The log of the normal priors, and its gradient. The cuts have none."""
    weights, biases = scale.habits.T
    pull, spread = np.array([[scale.pull], [np.log(scale.spread / SPREAD)]])
    gaps = [pull, spread, 0 * scale.cuts, weights - 1, biases]
    sds = np.repeat([PULL_SD, LOG_SPREAD_SD, 1, WEIGHT_SD, BIAS_SD], [len(gap) for gap in gaps])
    standard = np.concatenate(gaps) / sds
    return -float(standard @ standard) / 2, -standard / sds


def _chances(at_least: Floats) -> Floats:
    """Each grade's own probability."""
    return np.maximum(-np.diff(at_least, axis=2, prepend=1, append=0), 1e-10)


def _logits(guesses: Floats) -> Floats:
    """The logit of the expected grade, where the lowest is 0 and the highest 1."""
    expected = (guesses @ np.linspace(0, 1, guesses.shape[1])).clip(_LEAST, 1 - _LEAST)
    return np.log(expected / (1 - expected))
