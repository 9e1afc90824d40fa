"""Dawid and Skene's label model, fitted by crowd-kit."""

from typing import Any

import numpy as np

from marginal_abuse.aggregation.base import Aggregator, LabelModel, check_steps
from marginal_abuse.aggregation.confusion import ConfusionModel, normalise, require_room
from marginal_abuse.aggregation.crowdkit import align, to_frame
from marginal_abuse.data import Annotations
from marginal_abuse.errors import silenced

TOLERANCE = 1e-5  # gain in log-likelihood a vote; crowd-kit's default


class DawidSkene(Aggregator):
    """Maximum-likelihood confusion matrices by EM (Dawid and Skene, Applied Statistics, 1979).

    Start with q = each item's vote shares, and repeat:

        M: prior[k] ∝ Σ q[item, k];  confusion[rater, k, vote] ∝ Σ q[item, k] over such votes
        E: q[item, k] ∝ prior[k] · ∏ confusion[rater, k, vote]

    There is no prior on raters, so one with a handful of votes can look perfect. "Did not rate" is
    no evidence about an item, unlike in Shin and Schoenauer Sebag's implementation (2022).

    Args:
        n_iter: The most EM steps.

    Example:
        >>> from marginal_abuse.data import simulate
        >>> votes = simulate(n_items=500).annotations
        >>> DawidSkene().fit(votes).rater_table(votes).columns
        ['rater', 'n_votes', 'accuracy', 'sensitivity', 'specificity']
    """

    def __init__(self, n_iter: int = 100) -> None:
        check_steps(n_iter)
        self.n_iter = n_iter

    def fit(self, annotations: Annotations) -> LabelModel:
        require_room(annotations)
        from crowdkit import aggregation

        # crowd-kit stops when its objective fails to rise. That objective counts the prior once
        # a vote, not once an item, and so can fall while EM still gains. The likelihood cannot.
        # No public hook sets the objective, so a test fails if this private one goes unused.
        def log_likelihood(data: Any, probas: Any, priors: Any, errors: Any) -> float:
            """Return log P(all the votes) under crowd-kit's present `priors` and `errors`."""
            joint = _to_model(annotations, priors, errors).log_joint(annotations)
            return float(np.logaddexp.reduce(joint, axis=1).sum())

        em: Any = aggregation.DawidSkene(n_iter=self.n_iter, tol=TOLERANCE)
        em._evidence_lower_bound = log_likelihood
        with silenced("crowdkit"):
            em.fit(to_frame(annotations))
        model = _to_model(annotations, em.priors_, em.errors_)
        model.converged = bool(np.diff(em.loss_history_, prepend=-np.inf)[-1] < TOLERANCE)
        return model


def _to_model(annotations: Annotations, priors: Any, errors: Any) -> ConfusionModel:
    """Return crowd-kit's `priors_` and `errors_` as a model that can label new items."""
    n_classes = annotations.n_classes
    prior = normalise(priors.reindex(range(n_classes)).to_numpy(float, na_value=0))
    cells = align(errors, list(np.ndindex(annotations.n_raters, n_classes)), n_classes)
    confusion = normalise(cells.reshape(-1, n_classes, n_classes).mT)
    crowd = np.average(confusion, axis=0, weights=annotations.votes_per_rater())
    return ConfusionModel(annotations.raters, annotations.classes, prior, confusion, crowd)
