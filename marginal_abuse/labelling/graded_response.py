"""The graded response model (Samejima, 1969), with a text model's guess as each item's prior.

Each item has a place on a latent scale, and each vote is a noisy reading of it:

    place = pull · guess + spread · ε,    ε ~ N(0, 1)
    P(a rater votes for grade k or higher) = sigmoid(weight[rater] · place + bias[rater] + cut[k])

Yes/no is a scale of two grades. Places are summed out over a grid, and L-BFGS fits the rest.

A *guess* is the text model's class probabilities for an item; the formula uses its standardised
logit. A *scale* is one fitted model.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import logit

from marginal_abuse.aggregation.confusion import (
    count_votes,
    log,
    look_up,
    normalise,
    row_max,
    softmax,
    sum_evidence,
    vote_matrix,
)
from marginal_abuse.data import Annotations
from marginal_abuse.tasks.kinds import Floats, Task, grade_probabilities, sigmoid

GRID = np.linspace(-4, 4, 33)  # places, in standard deviations
# With one vote an item, nothing measures the spread, and this prior decides it.
SPREAD = 1.8
LOG_SPREAD_SD = 0.3
PULL_SD = 3.0
WEIGHT_SD = 0.35
BIAS_SD = 0.8
TYPICAL_RATER = np.array([1.0, 0.0])  # weight and bias
_LEAST = 1e-4  # the floor of a guessed probability


class GradedResponse(NamedTuple):
    """A fitted scale. It is stored as a list, so the order of its fields must stay.

    Attributes:
        centre: The mean of the guesses' logits.
        width: Their standard deviation.
        pull: How far the guess is trusted.
        spread: How much items with the same guess still differ.
        cuts: The logit of "this grade or higher" at place 0, for each grade but the lowest.
        raters: The ids of the raters that the scale knows.
        rater_terms: Their weight and bias, as [raters, 2].
    """

    centre: float
    width: float
    pull: float
    spread: float
    cuts: Floats
    raters: Sequence[str]
    rater_terms: Floats
    converged: bool = True

    @property
    def size(self) -> float:
        """The standard deviation of the places."""
        return float(np.hypot(self.pull, self.spread))

    @property
    def correlation(self) -> float:
        """The correlation of the guesses with the places."""
        return self.pull / self.size

    def predict_proba(self, annotations: Annotations, guesses: Floats) -> Floats:
        """Return how a typical rater would vote on each item, given its votes and its guess.

        The result is probabilities as [items, grades], and so is `guesses`.
        """
        chances = _chances(self.at_least(self.rater_terms_of(annotations)))
        evidence = sum_evidence(vote_matrix(annotations), log(chances))
        standard = (_logits(guesses) - self.centre) / self.width
        posterior = softmax(self.log_prior(standard) + evidence)
        return posterior @ _chances(self.at_least(TYPICAL_RATER[None]))[0]

    def rater_terms_of(self, annotations: Annotations) -> Floats:
        """Return these raters' weight and bias, as [raters, 2]. An unknown rater is typical."""
        return look_up(annotations, self.raters, self.rater_terms, TYPICAL_RATER)

    def log_prior(self, standard: Floats) -> Floats:
        """Return log P(place | standardised guess) as [items, grid], up to a constant a row.

        `standard` is each item's guess as a logit, less `centre` and divided by `width`.
        """
        gaps = GRID - self.correlation * standard[:, None]
        return gaps**2 / (-2 * (1 - self.correlation**2))

    def at_least(self, rater_terms: Floats) -> Floats:
        """Return P(this grade or higher | place), as [raters, grid, grades − 1].

        `rater_terms` is each rater's weight and bias, as [raters, 2].
        """
        logits = (rater_terms[:, :1] * self.size * GRID + rater_terms[:, 1:])[..., None] + self.cuts
        return sigmoid(logits)


class GradedResponseFitter:
    """Finds the likeliest scale. `guesses` is [items, grades], made without the item's votes.

    The unknowns lie in one vector: pull, log spread, the first cut and the logs of the steps down
    to the others, each rater's weight less 1, and each rater's bias.
    """

    def __init__(self, annotations: Annotations, guesses: Floats) -> None:
        self.annotations = annotations
        self.votes = vote_matrix(annotations)
        logits = _logits(guesses)
        self.centre = float(logits.mean())
        self.width = max(float(logits.std()), 1e-6)
        self.standard = (logits - self.centre) / self.width
        self.n_shared = annotations.n_classes + 1

    def fit(self, n_iter: int) -> GradedResponse:
        """Return the likeliest scale, after at most `n_iter` steps in each of two stages.

        First come the pull and spread, with all raters alike; then the raters, with those fixed.
        Fitted together, the two would drift to wherever hundreds of raters' terms fit noise best.
        """
        from scipy.optimize import minimize  # it would slow `--help` down

        votes = self.annotations
        cuts = 1.5 * Task.of(votes).logits(normalise(votes.class_counts().sum(axis=0) + 0.5))
        rater_sds = np.repeat([WEIGHT_SD, BIAS_SD], votes.n_raters)
        point = np.r_[1, np.log(SPREAD), cuts[0], np.log(-np.diff(cuts)), 0 * rater_sds]
        prior_sds = np.r_[PULL_SD, LOG_SPREAD_SD, np.full(len(cuts), np.inf), rater_sds]
        prior_means = np.zeros(len(point))
        prior_means[1] = point[1]
        # The unknowns move by their rough standard errors: units in which all are equally steep.
        of_raters = (np.tile(votes.votes_per_rater(), 2) / 10 + rater_sds**-2) ** -0.5
        errors = np.append(np.full(self.n_shared, min(0.2, 3 * votes.n_items**-0.5)), of_raters)

        def objective(moves: Floats, start: Floats, steps: Floats) -> tuple[float, Floats]:
            """Return the negative log posterior, and its gradient in `moves`.

            The unknowns are `start + moves * steps`, so a step of 0 holds one fixed.
            """
            unknowns = start + moves * steps
            fit, by_fit = self._log_likelihood(self._scale(unknowns))
            standard = (unknowns - prior_means) / prior_sds
            return standard @ standard / 2 - fit, (standard / prior_sds - by_fit) * steps

        places = np.arange(len(point))
        options = {"maxiter": n_iter, "gtol": 1e-2, "ftol": 1e-8}
        for free in (places < self.n_shared, places >= 2):
            steps = free * errors
            best = minimize(
                objective, 0 * point, (point, steps), "L-BFGS-B", jac=True, options=options
            )
            point = point + best.x * steps
        return self._scale(point)._replace(converged=best.status != 1)

    def _scale(self, point: Floats) -> GradedResponse:
        """Return the scale that a vector of unknowns stands for."""
        pull, log_spread, first, *log_steps = point[: self.n_shared].tolist()
        cuts = np.append(first, -np.exp(log_steps)).cumsum()
        rater_terms = point[self.n_shared :].reshape(2, -1).T + TYPICAL_RATER
        spread = float(np.exp(log_spread))
        raters = self.annotations.raters
        return GradedResponse(self.centre, self.width, pull, spread, cuts, raters, rater_terms)

    def _log_likelihood(self, scale: GradedResponse) -> tuple[float, Floats]:
        """Return log P(votes | guesses), and its gradient in the vector of unknowns."""
        at_least = scale.at_least(scale.rater_terms)
        chances = _chances(at_least)
        prior = softmax(scale.log_prior(self.standard))
        joint = np.log(prior + 1e-300) + sum_evidence(self.votes, log(chances))
        posterior = softmax(joint)
        total = float((row_max(joint) - np.log(row_max(posterior))).sum())

        counts = count_votes(self.votes, posterior, self.annotations.n_classes)
        by_logit = np.diff(counts / chances, axis=2) * at_least * (1 - at_least)
        by_slope = np.einsum("rgk,g->r", by_logit, GRID)
        by_bias = np.einsum("rgk->r", by_logit)
        by_cut = np.einsum("rgk->k", by_logit)[::-1].cumsum()[::-1]
        by_cut[1:] *= np.diff(scale.cuts)

        rho = scale.correlation
        rest = 1 - scale.correlation**2
        moved = posterior - prior
        by_rho = (
            (1 + rho**2) * self.standard @ moved @ GRID - rho * moved.sum(axis=0) @ GRID**2
        ) / rest**2
        by_size = by_slope @ scale.rater_terms[:, 0]
        by_pull = by_rho * rest / scale.size + by_size * rho
        by_spread = (by_size * scale.size - by_rho * rho) * rest
        return total, np.concatenate([[by_pull, by_spread], by_cut, by_slope * scale.size, by_bias])


def _chances(at_least: Floats) -> Floats:
    """Return P(grade) as [..., grades], from P(this grade or higher) as [..., grades − 1].

    It is floored above 0, so that it can divide.
    """
    return np.maximum(grade_probabilities(at_least), 1e-10)


def _logits(guesses: Floats) -> Floats:
    """Return the logit of each item's expected grade, where the lowest is 0 and the highest 1.

    `guesses` is probabilities, as [items, grades].
    """
    expected = (guesses @ np.linspace(0, 1, guesses.shape[1])).clip(_LEAST, 1 - _LEAST)
    return logit(expected)
