"""The `bayesian` method: two hierarchical models of the crowd, stacked and held close to the vote.

`Bayesian.fit` tells the whole story. Its parts follow it:

- `Mixture` fits one model by EM, under a `RaterPrior` that is learnt from the crowd;
- `weighted_vote` gives the labels that the mixtures are anchored to;
- `_stacking_weights` weighs the two mixtures, and `_habits_alone` is what they must beat;
- `StackedModel` is the fitted result.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from marginal_abuse.aggregation.base import (
    Aggregator,
    LabelModel,
    check_steps,
    median_range,
    overturned,
)
from marginal_abuse.aggregation.confusion import (
    ConfusionModel,
    count_votes,
    log,
    normalise,
    row_max,
    softmax,
    sum_evidence,
    vote_matrix,
)
from marginal_abuse.data.annotations import Annotations, Floats, Ints, leading
from marginal_abuse.data.gold import gold_classes, item_keys
from marginal_abuse.errors import UserError

MIXTURES = ((1, 1.0), (4, 3.0))  # subtypes a class, and right votes added to each row
CELL_VOTES = 2.5  # a rater's prior is worth this many votes for each cell of a confusion matrix
ANCHOR_SHARE = 0.1  # the part of each item that is counted under the anchor's class
TOLERANCE = 1e-4  # the probability that an item moves between classes in one step, on average
LEAST_GAIN = 1e-5  # in log-likelihood an item, in one step
MANY_VOTES = 1_000_000  # with fewer, steps are cheap, and the least gain is smaller in proportion

SKILL_VOTES = 5.0  # the crowd's skill is worth this many of a rater's own votes
HABIT_VOTES = 10.0  # and the crowd's liking for a class, this many of their votes for it

WEIGHT_VOTES = 15.0  # the crowd's error is worth this many of a rater's own votes
WEIGHT_STEPS = 20
CROWD_VOTES = (0.5, 2.0, 8.0, 32.0, 1e9)  # from raters who all differ to raters who are all alike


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

    Votes cannot settle everything. Without gold labels, it corrects only part of a bias that the
    whole crowd shares. Like Dawid-Skene, it trusts accounts that copy each other's answers. Where
    raters often disagree, it gives a rare class to far fewer items than the vote does, which raises
    accuracy but misses more of that class.

    Args:
        gold: Items whose class is known: a table with `item` and `label` columns, or a mapping
            from item to label. They keep that class, and teach the model about their raters.
            The `gold` column of the votes' own `items` will also do.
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
        if not isinstance(gold, str | Path | dict | pl.DataFrame | pl.Series | None):
            raise UserError(f"`gold` must be a file's path or a mapping. It is {gold!r}.")
        self.gold = str(gold) if isinstance(gold, Path) else gold
        self.n_iter = n_iter

    def fit(self, annotations: Annotations) -> "StackedModel":
        gold = gold_classes(annotations, self.gold)
        anchor = weighted_vote(annotations) if annotations.n_classes > 2 else None
        fits = [
            Mixture(annotations, n_subtypes, right_votes, gold, anchor).fit(self.n_iter)
            for n_subtypes, right_votes in MIXTURES
        ]
        held_out = np.column_stack([fit.held_out for fit in fits])
        weights = _stacking_weights(held_out)

        # The evidence is how much better the stack predicts left-out votes than the raters' habits
        # alone do. A lone vote, with nothing to check it by, is none. The stack earns full weight
        # against the vote with one unit of log-likelihood for each label that it overturns.
        gains = np.logaddexp.reduce(held_out + log(weights), axis=1) - _habits_alone(annotations)
        evidence = gains[(annotations.votes_per_item() > 1) | (gold >= 0)].sum()
        stacked = np.average([fit.probabilities for fit in fits], 0, weights)
        trust = np.clip(evidence / (overturned(annotations, stacked).sum() + 1), 0, 1) ** 2
        keys = item_keys(annotations).filter(gold >= 0)
        return StackedModel(
            annotations.raters,
            annotations.classes,
            [weight * fit.shares for weight, fit in zip(weights, fits, strict=True)],
            [fit.confusion for fit in fits],
            [np.average(fit.confusion, 0, annotations.votes_per_rater()) for fit in fits],
            dict(zip(keys, gold[gold >= 0].tolist(), strict=True)),
            all(fit.converged for fit in fits),
            float(1 - trust),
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
        n_classes = len(self.classes)
        probabilities = np.zeros((annotations.n_items, n_classes))
        for shares, confusion, crowd in zip(self.shares, self.confusions, self.crowds, strict=True):
            # A mixture is a confusion model with a row for each class and subtype.
            by_state = ConfusionModel(
                self.raters,
                self.classes,
                normalise(shares.ravel()),
                confusion.reshape(len(confusion), -1, n_classes),
                crowd.reshape(-1, n_classes),
            )
            posterior = by_state.predict_proba(annotations)
            probabilities += shares.sum() * _by_class(posterior, n_classes)
        probabilities += self.vote_weight * (annotations.class_shares() - probabilities)
        return self.with_gold(annotations, probabilities)

    def with_gold(self, annotations: Annotations, probabilities: Floats) -> Floats:
        """Return the probabilities with the gold items' rows set, in place, to their class."""
        if self.gold:
            gold = item_keys(annotations).replace_strict(self.gold, default=-1).to_numpy()
            probabilities[gold >= 0] = np.eye(annotations.n_classes)[gold[gold >= 0]]
        return probabilities.clip(0, 1)

    def review_alarms(self, raised: dict[str, str]) -> dict[str, str]:
        if self.vote_weight <= 0.5:
            return raised
        # Too little overlap is one cause of falling back, and needs no second alarm.
        thin = raised.pop("overlap", None)
        cause = "overlap too little" if thin else "agree little more than by habit"
        return raised | {
            "fallback": f"The raters {cause}, so the model cannot tell whom to trust. It has "
            f"fallen back on the plain vote, which makes up {self.vote_weight:.0%} of each "
            "probability. To do better, have several raters label the same random items, or "
            "give gold labels."
        }

    def rater_table(self, annotations: Annotations) -> pl.DataFrame:
        # Not θ, whose added right votes would flatter a rater with few of their own.
        probabilities = self.predict_proba(annotations)
        weight = CELL_VOTES * len(self.classes)
        model = ConfusionModel.from_probabilities(annotations, probabilities, crowd_votes=weight)
        return model.rater_table(annotations)


class Mixture:
    """P(class k, subtype m, votes) = shares[k, m] · ∏ confusion[rater, k, m, vote].

    A state is a class and a subtype. Arrays over states have each class's subtypes side by side.

    Args:
        annotations: The votes.
        n_subtypes: How many subtypes each class has.
        right_votes: Right votes added to each row of a confusion matrix. The votes alone do not
            say which class a subtype belongs to; these do.
        gold: Each item's known class, or -1.
        anchor: Labels that the classes must stay close to, as [items, classes], if any.

    Attributes:
        shares: After `fit`, P(class, subtype), as [class, subtype].
        confusion: P(vote | class, subtype), as [raters, class, subtype, vote].
        probabilities: P(class | votes), as [items, classes].
        held_out: log P(an item's votes), with that item left out of the counts.
        converged: Whether EM stopped before its step limit.
    """

    def __init__(
        self,
        annotations: Annotations,
        n_subtypes: int,
        right_votes: float,
        gold: Ints,
        anchor: Floats | None,
    ) -> None:
        self.annotations = annotations
        self.votes = vote_matrix(annotations)
        self.n_classes = annotations.n_classes
        self.n_subtypes = n_subtypes
        self.right_votes = right_votes * np.eye(self.n_classes)[:, None]
        self.rater_prior = RaterPrior(annotations.n_raters, self.n_classes)
        self.known = np.flatnonzero(gold >= 0)
        self.gold = np.eye(self.n_classes)[gold[self.known]]
        self.ruled_out = np.where(self.gold, 0, -np.inf).repeat(n_subtypes, axis=1)
        self.anchor = anchor

    def fit(self, n_iter: int) -> "Mixture":
        """Alternate between the raters and the items until neither moves, and return self."""
        posterior = self._start()
        likelihood = -np.inf
        classes = _by_class(posterior, self.n_classes)
        least_gain = LEAST_GAIN * min(1, self.annotations.n_votes / MANY_VOTES)
        for _ in range(n_iter):
            weights = self._anchored(posterior, classes)
            cells, shares = self._m_step(weights)
            posterior, new_likelihood = self._e_step(cells, shares)
            before = classes
            classes = _by_class(posterior, self.n_classes)
            moved = np.abs(classes - before).sum() / 2 / len(classes)
            gain = new_likelihood - likelihood
            likelihood = new_likelihood
            # With much data, subtypes go on drifting long after that has stopped improving the fit.
            self.converged = bool(moved < TOLERANCE or abs(gain) < least_gain)
            if self.converged:
                break
        self.shares = shares.reshape(self.n_classes, -1)
        self.confusion = normalise(cells).reshape(-1, *self.shares.shape, self.n_classes)
        self.probabilities = classes
        self.held_out = self._held_out(cells, shares, weights)
        return self

    def _start(self) -> Floats:
        """Return the first P(state | votes), as [items, states].

        A class's subtypes start as its items from the unanimous to the contested. Unlike a random
        start, this depends on no id.
        """
        voted = self.annotations.class_shares()
        gaps = voted.reshape(-1, 1) - np.linspace(1, 1 / self.n_classes, self.n_subtypes)
        voted[self.known] = self.gold
        return (voted.reshape(-1, 1) * softmax(-4 * gaps**2)).reshape(len(voted), -1)

    def _anchored(self, posterior: Floats, classes: Floats) -> Floats:
        """Return the weight with which each item counts for each state, as [items, states].

        `posterior` is P(state | votes), and `classes` is its sum by class, as [items, classes].
        Part of the weight goes to the anchor's class. Unlike a prior, this is not outweighed by
        more votes.
        """
        if self.anchor is None:
            return posterior
        pulled = (1 - ANCHOR_SHARE) * classes + ANCHOR_SHARE * self.anchor
        pulled[self.known] = self.gold
        within_class = normalise(posterior.reshape(len(classes), self.n_classes, -1))
        return (pulled[:, :, None] * within_class).reshape(posterior.shape)

    def _m_step(self, weights: Floats) -> tuple[Floats, Floats]:
        """Return the raters' counts plus prior as [raters, state, vote], and the states' shares.

        `weights` is the result of `_anchored`. The other steps take these two results as `cells`
        and `shares`.
        """
        counts = count_votes(self.votes, weights, self.n_classes)
        counts = counts.reshape(-1, self.n_classes, self.n_subtypes, self.n_classes)
        prior = CELL_VOTES * self.n_classes * self.rater_prior.update(counts)
        cells = (counts + prior + self.right_votes).reshape(len(counts), -1, self.n_classes)
        return cells, normalise(np.einsum("is->s", weights) + 1)

    def _e_step(self, cells: Floats, shares: Floats) -> tuple[Floats, float]:
        """Return P(state | votes) as [items, states], and the mean log-likelihood of an item."""
        scores = sum_evidence(self.votes, log(normalise(cells)))
        scores += log(shares)
        scores[self.known] += self.ruled_out
        posterior = softmax(scores)
        return posterior, float((row_max(scores) - np.log(row_max(posterior))).mean())

    def _held_out(self, cells: Floats, shares: Floats, weights: Floats) -> Floats:
        """Return each item's log P(its votes | any gold), with the item taken out of the counts."""
        items = self.annotations.item_index
        raters = self.annotations.rater_index
        columns = self.votes.indices  # each vote's (rater, class) cell
        scores = np.full(weights.shape, log(shares))
        scores[self.known] = log(softmax(scores[self.known] + self.ruled_out)) + self.ruled_out
        for state, rows in enumerate(cells.swapaxes(0, 1)):  # in turn, to keep memory small
            weight = weights[:, state].take(items)  # what the item added to the counts
            chance = (rows.ravel().take(columns) - weight) / (
                rows.sum(axis=1).take(raters) - weight
            )
            scores[:, state] += np.bincount(items, log(chance))
        return np.logaddexp.reduce(scores, axis=1)


def _by_class(posterior: Floats, n_classes: int) -> Floats:
    """Return [items, classes] from [items, states], by summing each class's subtypes."""
    return np.einsum("ikm->ik", posterior.reshape(len(posterior), n_classes, -1))


class RaterPrior:
    """What to expect of a rater with few votes: the crowd's matrix, bent by a few numbers.

        P(vote | rater, class) ∝ crowd[class, vote] · habit[rater, vote] · skill[rater]

    where `skill` applies to right votes only. A whole matrix takes many votes to learn. These
    numbers take few, and they are enough to tell an expert, a guesser and a rater who gives
    nearly every item the same class.
    """

    def __init__(self, n_raters: int, n_classes: int) -> None:
        self._skill = np.ones(n_raters)
        self._habit = np.ones((n_raters, n_classes))

    def update(self, counts: Floats) -> Floats:
        """Move the skills and habits towards `counts`, and return P(vote | rater, class, subtype).

        Both arrays are [raters, class, subtype, vote]. One call is one sweep of iterative scaling,
        so it is meant to be called at every EM step.
        """
        crowd = _crowd(counts)
        seen = np.einsum("rkmv->rkm", counts)[..., None]

        # Match each rater's odds of a right vote, with some votes of the crowd's added.
        hits = np.einsum("rkmk->r", counts)
        total = np.einsum("rkmv->r", counts)
        crowd_rate = (hits.sum() + 2) / (total.sum() + 3)
        skilled_rate = crowd_rate * self._skill / (crowd_rate * self._skill + 1 - crowd_rate)
        right = hits + SKILL_VOTES * crowd_rate
        due = np.einsum("rkmk->r", seen * self._expected(crowd)) + SKILL_VOTES * skilled_rate
        total += SKILL_VOTES
        self._skill *= (right / (total - right)) / (due / (total - due))

        # Match how often each rater gives each class.
        given = np.einsum("rkmv->rv", counts)
        due = np.einsum("rkmv->rv", seen * self._expected(crowd))
        self._habit = (given + HABIT_VOTES) / (due / self._habit + HABIT_VOTES)
        return self._expected(crowd)

    def _expected(self, crowd: Floats) -> Floats:
        """Return P(vote), as [raters, class, subtype, vote], at the present skills and habits.

        `crowd` is the result of `_crowd`.
        """
        skill = 1 + np.multiply.outer(self._skill - 1, np.eye(len(crowd))[:, None])
        return normalise(crowd * skill * self._habit[:, None, None])


def _crowd(counts: Floats) -> Floats:
    """Return the crowd's P(vote | class, subtype), as [class, subtype, vote].

    `counts` is [raters, class, subtype, vote]. Subtypes differ only in where errors go.
    """
    pooled = counts.sum(axis=0)
    n_classes = counts.shape[-1]
    right = np.eye(n_classes)[:, None]
    by_class = normalise(pooled.sum(axis=1, keepdims=True) + 1 + n_classes * right)
    hit_rate = (by_class * right).sum(axis=2, keepdims=True)
    return hit_rate * right + (1 - hit_rate) * normalise((pooled + n_classes) * (1 - right))


def weighted_vote(annotations: Annotations) -> Floats:
    """Return 1 for each item's winner, as [items, classes], when agreeing raters count more.

    A rater's weight is one over their mean squared distance from the weighted shares (BWA: Li,
    Rubinstein and Cohn, WWW 2019). Every vote counts for its own class, so unlike a confusion
    matrix this cannot change what a class means. Tied classes share the row.
    """
    votes = vote_matrix(annotations)
    identity = np.eye(annotations.n_classes)
    shares = annotations.class_shares()
    n_votes = annotations.votes_per_rater()
    for _ in range(WEIGHT_STEPS):
        distances = 1 - 2 * shares + np.einsum("ik,ik->i", shares, shares)[:, None]
        errors = annotations.sum_by_rater(
            distances[annotations.item_index, annotations.label_index]
        )
        crowd_error = (errors.sum() + 1) / annotations.n_votes
        weights = (n_votes + WEIGHT_VOTES) / (errors + WEIGHT_VOTES * crowd_error)
        shares = normalise(sum_evidence(votes, weights[:, None, None] * identity))
    if annotations.ordered:
        return np.mean([identity[grade] for grade in median_range(shares)], axis=0)
    return normalise(leading(shares).T)


def _stacking_weights(held_out: Floats) -> Floats:
    """Return the two mixtures' weights, w and 1 − w, found by bisection.

    `held_out` is each item's log-likelihood under each, as [items, 2]. With those likelihoods as
    first and second, the weights maximise mean log(w · first + (1 − w) · second).
    """
    first, second = softmax(held_out).T
    weight = 0.5
    step = 0.25
    for _ in range(20):
        slope = ((first - second) / (weight * first + (1 - weight) * second)).mean()
        weight += step * np.sign(slope)
        step /= 2
    return np.array([weight, 1 - weight])


def _habits_alone(annotations: Annotations) -> Floats:
    """Return each item's log P(its votes) if raters ignored the items.

    A vote's chance is then how often its rater gave that class in their other votes, pulled towards
    the crowd's rate.
    """
    votes = vote_matrix(annotations)
    counts = votes.sum(axis=0).reshape(annotations.n_raters, -1)
    crowd = normalise(counts.sum(axis=0) + 1)
    others = counts.sum(axis=1, keepdims=True) - 1
    tables = (np.log((np.maximum(counts - 1, 0) + n * crowd) / (others + n)) for n in CROWD_VOTES)
    return votes @ max(tables, key=lambda table: (counts * table).sum()).ravel()
