"""Two hierarchical models of the crowd, weighted by how well they predict its votes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from marginal_abuse.aggregation.base import Aggregator, Floats, LabelModel
from marginal_abuse.aggregation.confusion import ConfusionModel, look_up, require_classes
from marginal_abuse.aggregation.fallback import earned_trust, weighted_vote
from marginal_abuse.aggregation.matrices import log, softmax, sum_evidence, vote_matrix
from marginal_abuse.aggregation.mixture import CELL_VOTES, MixtureFitter, by_class
from marginal_abuse.aggregation.settings import check_steps
from marginal_abuse.data.annotations import Annotations
from marginal_abuse.data.gold import gold_classes, item_keys
from marginal_abuse.errors import UserError

MIXTURES = ((1, 1.0), (4, 3.0))  # subtypes a class, and right votes added to each row


class Bayesian(Aggregator):
    """Confusion matrices under priors learnt from the crowd, held close to the vote.

    Two models have P(class k, subtype m, votes) = π[k, m] · ∏ θ[rater, k, m, vote]. Each row of θ
    has a Dirichlet prior that follows the crowd's errors and the rater's own skill and habits.

    - The first has one subtype. It is a hierarchical Dawid-Skene, and learns the crowd's biases.
    - The second has four a class, as in EBCC (Li, Rubinstein and Cohn, ICML 2019), so that raters
      who err on the same items do not count as independent evidence.

    With three classes or more, such a model can turn a spare class into "the hard items". So both
    are then anchored to a weighted vote.

    The two are stacked (Yao et al., Bayesian Analysis, 2018): averaged with the weights under
    which each item's votes, left out of the counts, are likeliest. If the result overturns more
    labels than it has evidence for, it is averaged with the vote shares in turn.

    Args:
        gold: Items whose class is known: a table with `item` and `label` columns, or a mapping
            from item to label. They keep that class, and teach the model about their raters.
        n_iter: The most steps for each model.

    Example:
        >>> from marginal_abuse.data import simulate
        >>> votes = simulate(n_items=500).annotations
        >>> first = votes.items["item"][0]
        >>> Bayesian(gold={first: "1"}).fit(votes).predict_proba(votes)[0]
        array([0., 1.])
    """

    def __init__(self, gold: str | dict[str, str] | None = None, n_iter: int = 500) -> None:
        check_steps(n_iter)
        if not isinstance(gold, str | Path | dict | pl.DataFrame | None):
            raise UserError(f"`gold` must be a file's path or a mapping. It is {gold!r}.")
        self.gold = str(gold) if isinstance(gold, Path) else gold
        self.n_iter = n_iter

    def fit(self, annotations: Annotations) -> "StackedModel":
        gold = gold_classes(annotations, self.gold)
        anchor = weighted_vote(annotations) if annotations.n_classes > 2 else None
        fits = [
            MixtureFitter(annotations, n_subtypes, right_votes, gold, anchor).fit(self.n_iter)
            for n_subtypes, right_votes in MIXTURES
        ]
        held_out = np.stack([fit.held_out for fit in fits], axis=1)
        weights = _stack(held_out)
        trust = earned_trust(
            annotations,
            np.average([fit.probabilities for fit in fits], 0, weights),
            np.logaddexp.reduce(held_out + log(weights), axis=1),
            telling=(annotations.votes_per_item() > 1) | (gold >= 0),
        )
        keys = item_keys(annotations).filter(gold >= 0)
        return StackedModel(
            annotations.raters,
            annotations.classes,
            [weight * fit.shares for weight, fit in zip(weights, fits, strict=True)],
            [fit.confusion for fit in fits],
            [np.average(fit.confusion, 0, annotations.votes_per_rater()) for fit in fits],
            dict(zip(keys, gold[gold >= 0].tolist(), strict=True)),
            all(fit.converged for fit in fits),
            1 - trust,
        )


@dataclass(eq=False, repr=False)
class StackedModel(LabelModel):
    """A weighted average of mixtures. Each list has one entry a mixture.

    Attributes:
        shares: P(class, subtype) times the mixture's weight, as [class, subtype].
        confusions: P(vote | class, subtype), as [raters, class, subtype, vote].
        crowds: The same for any other rater.
        gold: The class's position for each gold item.
        vote_weight: The weight of the plain vote shares. The mixtures have the rest.
    """

    raters: Sequence[str]
    classes: Sequence[str]
    shares: list[Floats]
    confusions: list[Floats]
    crowds: list[Floats]
    gold: dict[str, int]
    converged: bool = True
    vote_weight: float = 0.0

    def predict_proba(self, annotations: Annotations) -> Floats:
        require_classes(self.classes, annotations)
        votes, n_classes = vote_matrix(annotations), annotations.n_classes
        probabilities = np.zeros((annotations.n_items, n_classes))
        for shares, known, crowd in zip(self.shares, self.confusions, self.crowds, strict=True):
            confusion = look_up(annotations, self.raters, known, crowd)
            evidence = log(confusion).reshape(annotations.n_raters, -1, n_classes)
            posterior = softmax(log(shares.ravel() / shares.sum()) + sum_evidence(votes, evidence))
            probabilities += shares.sum() * by_class(posterior, n_classes)
        probabilities += self.vote_weight * (annotations.class_shares() - probabilities)
        return self.with_gold(annotations, probabilities)

    def with_gold(self, annotations: Annotations, probabilities: Floats) -> Floats:
        """Set the gold items' rows to their known class."""
        if self.gold:
            gold = item_keys(annotations).replace_strict(self.gold, default=-1).to_numpy()
            probabilities[gold >= 0] = np.eye(annotations.n_classes)[gold[gold >= 0]]
        return probabilities.clip(0, 1)

    def review_alarms(self, found: dict[str, str]) -> dict[str, str]:
        if self.vote_weight <= 0.5:
            return found
        # Too little overlap is one cause of falling back, and needs no second alarm.
        cause = "overlap too little" if "overlap" in found else "agree little more than by habit"
        return {kind: message for kind, message in found.items() if kind != "overlap"} | {
            "fallback": f"The raters {cause}, so the model cannot tell whom to trust. It has "
            f"fallen back on the plain vote, which makes up {self.vote_weight:.0%} of each "
            "probability. To do better, have several raters label the same random items, or "
            "give gold labels."
        }

    def rater_table(self, annotations: Annotations) -> pl.DataFrame:
        # Not θ, whose added right votes would flatter a rater with few of their own.
        probabilities, weight = self.predict_proba(annotations), CELL_VOTES * len(self.classes)
        model = ConfusionModel.from_probabilities(annotations, probabilities, crowd_votes=weight)
        return model.rater_table(annotations)


def _stack(held_out: Floats) -> Floats:
    """The two weights that maximise mean log(w · first + (1 − w) · second), by bisection."""
    first, second = softmax(held_out).T
    weight, step = 0.5, 0.25
    for _ in range(20):
        slope = ((first - second) / (weight * first + (1 - weight) * second)).mean()
        weight, step = weight + step * np.sign(slope), step / 2
    return np.array([weight, 1 - weight])
