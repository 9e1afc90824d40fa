"""PR AUC with both kinds of luck: in the votes that were drawn, and in the items that judge.

`Figures` are [draws, 1 + resamples]. The first column is from the items as they are, and the
others from bootstrap resamples of them. All figures share the resamples, so differences are paired.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from marginal_abuse.aggregation import hard_labels
from marginal_abuse.data import Annotations, Questions
from marginal_abuse.errors import UserError
from marginal_abuse.evaluation.bootstrap import Ranking, resample_weights
from marginal_abuse.evaluation.metrics import LEAST_POSITIVES, can_be_judged
from marginal_abuse.labelling.advisers import Answers
from marginal_abuse.labelling.head import Floats
from marginal_abuse.tasks import Task

Figures = Floats
_RESAMPLES = 200


class Judge:
    """Scores answers as `test` does: the mean over each question's views, then over questions.

    Attributes:
        views: For each question, the yes/no sides that have enough items either way.
    """

    def __init__(self, labels: Questions, units: NDArray[np.int64], seed: int) -> None:
        self._labels, self._units, self._seed = labels, units, seed
        views = {
            name: [v for v in Task.of(own).views if can_be_judged(v.labels(own.majority()))]
            for name, own in labels.votes.items()
        }
        self.views = {name: found for name, found in views.items() if found}
        if not self.views:
            raise UserError(
                "Nearly all items have the same majority label, so models cannot be compared. "
                f"At least {LEAST_POSITIVES} items must have another."
            )

    def pr_auc(self, draws: Sequence[Answers], by: Sequence[Questions] | None = None) -> Figures:
        """Against the majority of all votes, or of the votes that `by` holds for each draw."""
        by_question = []
        for name, views in self.views.items():
            if by:
                rng = np.random.default_rng(self._seed)
                majorities = [_fair_majority(each.votes[name], rng) for each in by]
            else:
                majorities = [self._labels.votes[name].majority()] * len(draws)
            rankings = [
                Ranking(view.labels(majority), view.scores(answers[name]), self._labels.rows[name])
                for view in views
                for answers, majority in zip(draws, majorities, strict=True)
            ]
            resamples = resample_weights(self._units, _RESAMPLES, self._seed)
            found = np.hstack(
                [
                    [ranking.aucs(weights)["pr_auc"] for ranking in rankings]
                    for weights in chain([np.ones((1, len(self._units)))], resamples)
                ]
            )
            # A resample may lack a rare class. It then takes the figure of the whole sample.
            found = np.where(np.isnan(found), np.nan_to_num(found[:, :1]), found)
            by_question.append(found.reshape(len(views), len(draws), -1).mean(axis=0))
        return np.mean(by_question, axis=0)

    def chance(self) -> Figures:
        """The PR AUC of a model that gives every text the same answer."""
        votes = self._labels.votes
        return self.pr_auc([{n: np.zeros((v.n_items, v.n_classes)) for n, v in votes.items()}])


def _fair_majority(votes: Annotations, rng: np.random.Generator) -> NDArray[np.int64]:
    """The majority, with ties broken at random.

    By the usual rule, two votes would mean "either rater says yes". That is another question, and
    often an easier one, so two votes would seem to make a better test than three.
    """
    counts = votes.class_counts()
    return hard_labels(counts * rng.uniform(1, 1 + 1e-4, counts.shape), votes.ordered)


def estimate(figures: Figures, n_claims: int = 1) -> dict[str, float]:
    """`value`, `low` and `high`. The intervals of `n_claims` figures hold together 95% of times."""
    value, n_draws = float(figures[:, 0].mean()), len(figures)
    of_items = figures[:, 1:].mean(axis=0).var(ddof=1)
    of_draws = figures[:, 0].var(ddof=1) / n_draws
    variance = of_items + of_draws
    freedom = (n_draws - 1) * ((variance + 1e-12) / (of_draws + 1e-12)) ** 2  # Satterthwaite's
    half = float(stats.t.ppf(1 - 0.025 / n_claims, freedom) * np.sqrt(variance))
    return {"value": value, "low": value - half, "high": value + half}
