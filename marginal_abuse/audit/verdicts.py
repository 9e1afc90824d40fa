"""Each rater's skill, and the verdict on whether to flag them. Too few votes never give a flag.

Skill is how closely a rater's votes follow the other raters', however strict the rater is. Let x
be the log-odds with which the crowd picks a class, given the other votes on the item, and x₀ the
class's log-odds overall. One rater picks it with log-odds

    x₀ + skill · (x − x₀) + lean

A typical rater has skill 1, and one who ignores the item has skill 0. Strictness moves only the
lean, which is integrated out. The posterior of the skill is computed on a grid.

On a scale, the choices are "at least this grade", and x follows from the others' mean grade. Each
has a lean of its own, so a rater who is always one grade off, or shuns the extremes, keeps skill.

The file has three parts, in this order: the verdicts, the estimate of skill that they rest on, and
the quick checks that choose which raters the others are first measured against.

A rater with skill below `POOR` is poor, and any other is sound. Trusted raters are those whom the
votes are compared with. These are the verdicts, of which the first four flag a rater:

- `noisy`, `random`, `contrary`: shown to be poor, with some skill, about none, or clearly less.
- `constant`: always gave one answer, where a sound rater would not have.
- `suspect`: looks poor, but the evidence is too thin for a flag.
- `consistent`: shown to be sound. `raters.py` may refine this to `strict` or `lenient`.
- `unclear`: none of these is shown, or the id is made up.

Items count as independent, so the intervals are too narrow if a rater's items are near copies.
"""

import math

import numpy as np
import polars as pl
from scipy.optimize import isotonic_regression
from scipy.special import expit, log_expit, logit, logsumexp, softmax

from marginal_abuse.audit.agreement import (
    Others,
    uses_one_class,
    vote_features,
    z_scores,
)
from marginal_abuse.data.annotations import Annotations, Floats, Ints, Mask

FLAGGED = ("noisy", "random", "contrary", "constant")
VERDICTS = ("consistent", "strict", "lenient", "unclear", "suspect", *FLAGGED)
FALSE_ALARM = 0.05  # the chance of flagging any sound rater, however many raters there are

_NO_SKILL = 0.2  # a flagged rater this near to 0 is random
_MISPLACED_TRUST = 0.05  # the most chance that a rater who is called consistent is poor
# A good crowd alone clears nobody: it takes this much evidence, and this many shared items.
_LEAST_SUPPORT = np.log(3)
_LEAST_VOTES = 10
_PRIOR_RATERS = 10  # the weight of the usual share of poor raters, beside this crowd's
_SUSPECT = np.log(200)  # strong for one rater, but a large crowd reaches it by chance
_ROUNDS = 3

POOR = 0.5  # a rater below this skill is worth flagging

_STEP = 0.05
_SKILLS = np.arange(-30, 51, dtype=float) * _STEP
_LEANS = np.linspace(-6, 6, 81)
_BINS = 25
_MOST_CLASSES = 10  # rarer classes add time and next to no evidence
_RATERS_AT_ONCE = 256

_PLAIN_MISSES = 10
_PRIOR_VOTES = 4  # a rater's mean and spread are mixed with this many votes of the crowd's
_SCREENING_ROUNDS = 6


def _normal(grid: Floats, mean: float, deviation: float) -> Floats:
    """Return a normal distribution on a grid, as probabilities that sum to 1."""
    return softmax(-0.5 * ((grid - mean) / deviation) ** 2)


# Most raters are near the crowd, a few ignore the item, and a few could be anything.
_SKILL_PRIOR = 0.9 * _normal(_SKILLS, 1, 0.4) + 0.05 * (_SKILLS == 0) + 0.05 / len(_SKILLS)
_SHARE_POOR = _SKILL_PRIOR[_SKILLS < POOR].sum()
_CONSTANT_PRIOR = 0.02
# A random rater's rate owes little to the crowd's. The others' prior has the same far tail, so
# that an odd rate alone is never more than tenfold evidence of randomness.
_LEAN_PRIORS = np.stack(
    [0.9 * _normal(_LEANS, 0, 1) + 0.1 * _normal(_LEANS, 0, 2.5), _normal(_LEANS, 0, 2.5)], axis=1
)


def judge_raters(annotations: Annotations, camps: Ints) -> pl.DataFrame:
    """Return a row for each of `annotations.raters`, in their order.

    The columns are `rater`, `verdict`, `flagged`, `one_class` (always gave the same label),
    `skill`, and its 95% interval, `skill_low` and `skill_high`.

    `camps` is from `find_camps`: for each rater, the number of the set whose view they share, or 0.
    A member of a camp is judged against that camp, so that a minority's view is not taken for
    noise.
    """
    # A sound rater reaches a Bayes factor of B with a chance of at most 1/B (Markov's inequality).
    # Half of the allowed chance is shared equally, and half by votes, since the busy do most harm.
    shares = (1 / annotations.n_raters + annotations.votes_per_rater() / annotations.n_votes) / 2
    needed = -np.log(FALSE_ALARM * shares)
    parts = [_judge(annotations, needed).filter(camps == 0)]
    for camp in range(1, camps.max() + 1):
        parts.append(_judge(annotations.select_raters(camps == camp), needed[camps == camp]))
    return pl.concat(parts).sort("rater")


def _judge(annotations: Annotations, needed: Floats) -> pl.DataFrame:
    """Return the table of `judge_raters`, judging again until the trusted raters stay the same.

    It stops after `_ROUNDS`. `needed` is the log Bayes factor that it takes to flag each rater.
    """
    aside = _doubtful_raters(annotations)
    for _ in range(_ROUNDS):
        judged = _verdicts(Others(annotations, ~aside), needed)
        # Ten coins with too few votes for a flag would blur the yardstick as much as one with many.
        flagged = judged["flagged"].to_numpy()
        poor = judged["skill"].to_numpy() < POOR
        before = aside
        aside = flagged | (aside & poor)
        if (before == aside).all():
            break
    return judged


def _verdicts(others: Others, needed: Floats) -> pl.DataFrame:
    """Return the table of `judge_raters` against one set of trusted raters. See `_judge`."""
    one_class = uses_one_class(others.annotations)
    skills, evidence = _estimate_skill(others, one_class)
    surprise = one_class * _constant_evidence(others)
    poor = evidence >= needed
    cases = {
        "unclear": others.annotations.report.anonymous,
        "constant": (surprise >= needed) | (poor & one_class),
        "contrary": poor & (skills["skill_high"] < -_NO_SKILL),
        "random": poor & (skills["skill"] < _NO_SKILL),
        "noisy": poor,
        "suspect": np.maximum(evidence, surprise) >= _SUSPECT,
        "consistent": _cleared(others, evidence) & ~one_class,
    }
    verdict = np.select(list(cases.values()), list(cases), "unclear")
    figures = {name: np.where(cases["constant"], 0, values) for name, values in skills.items()}
    columns = {
        "rater": others.annotations.raters,
        "verdict": verdict,
        "flagged": np.isin(verdict, FLAGGED),
        "one_class": one_class,
    }
    return pl.DataFrame(columns | figures)


def _cleared(others: Others, evidence: Floats) -> Mask:
    """Return a mask of the raters who are very unlikely to be poor, given how common that is here.

    `evidence` is each rater's log Bayes factor for being poor.
    """
    share = _SHARE_POOR
    for _ in range(100):  # expectation-maximisation
        chances = expit(evidence + logit(share))
        share = (chances.sum() + _PRIOR_RATERS * _SHARE_POOR) / (len(chances) + _PRIOR_RATERS)
    enough = others.n_shared >= _LEAST_VOTES
    return enough & (evidence <= -_LEAST_SUPPORT) & (chances <= _MISPLACED_TRUST)


def _constant_evidence(others: Others) -> Floats:
    """Return the evidence that each rater ignores the item, if they only ever gave one answer.

    It is minus the log chance that a sound rater would have missed the others' majority on all of
    the same items. That rater is taken to match it only half as often as the crowd does.
    """
    annotations = others.annotations
    majority = others.majority()
    compared = majority >= 0
    agrees = majority == annotations.label_index
    seen, agreed = (
        np.bincount(majority[votes & others.trusted], minlength=annotations.n_classes)
        for votes in (compared, agrees)
    )
    surprise = -np.log1p(-0.5 * (agreed + 0.5) / (seen + 1))
    return annotations.sum_by_rater(surprise[majority] * (compared & ~agrees))


def _estimate_skill(others: Others, one_class: Mask) -> tuple[dict[str, Floats], Floats]:
    """Return each rater's skill, and the log Bayes factor for its being below `POOR`, not above.

    Skill comes as three columns: the posterior mean, `skill`, and its 95% credible interval,
    `skill_low` and `skill_high`. `one_class` marks the raters who always gave the same label.
    """
    likelihood = _likelihood_of_skills(others)
    poor = _SKILLS < POOR
    below, above = (
        logsumexp(likelihood[:, side], b=_SKILL_PRIOR[side] / _SKILL_PRIOR[side].sum(), axis=1)
        for side in (poor, ~poor)
    )
    joint = likelihood + np.log(_SKILL_PRIOR)
    constant = np.outer(one_class, _SKILLS == 0)
    chance = _CONSTANT_PRIOR / others.annotations.n_classes
    joint[constant] = np.logaddexp(joint[constant], np.log(chance))
    posterior = softmax(joint, axis=1)
    cumulative = posterior.cumsum(axis=1)
    low, high = (_SKILLS[(cumulative < share).sum(axis=1)] for share in (0.025, 0.975))
    ends = {"skill_low": low - _STEP / 2, "skill_high": high + _STEP / 2}
    return {"skill": posterior @ _SKILLS, **ends}, below - above


def _likelihood_of_skills(others: Others) -> Floats:
    """Return the log-likelihood of each rater's votes, as [raters, skills].

    It sums yes/no choices: "at least this grade" on a scale, or else each class against the rest.
    """
    annotations = others.annotations
    votes = others.annotations.label_index
    if annotations.ordered:
        cuts = np.unique(votes)[1:] if np.ptp(votes) else np.array([1])
        choices = votes >= cuts[:: math.ceil(len(cuts) / _MOST_CLASSES), None]
        # One vote's choices go together. This is the usual weight for such a composite likelihood.
        apart = choices.var(axis=1).sum()
        together = choices.sum(axis=0).var()
        weight = apart / together if together else 1
        [height] = vote_features(annotations)
        parts = [_log_likelihood(others, chosen, height) for chosen in choices]
    else:
        volume = np.bincount(votes)
        labels = np.argsort(-volume, kind="stable")[: min(np.count_nonzero(volume), _MOST_CLASSES)]
        # One class against the rest counts a vote up to twice, and with two classes exactly twice.
        labels, weight = (labels[:1], 1) if len(labels) <= 2 else (labels, 0.5)
        parts = [_log_likelihood(others, votes == label, votes == label) for label in labels]
    return weight * np.sum(parts, axis=0)


def _log_likelihood(others: Others, chosen: Mask, height: np.ndarray) -> Floats:
    """Return the log-likelihood of each rater's votes on one yes/no choice, as [raters, skills].

    `chosen` marks the votes that make the choice. `height` is how far each vote backs it, from 0 to
    1.
    """
    annotations = others.annotations
    crowd = others.shared & others.trusted
    rate, usual = ((values[crowd].sum() + 0.5) / (crowd.sum() + 1) for values in (chosen, height))

    # Votes are binned by the others' support for the class, so a rater is two short rows of counts.
    support = logit((others.total(height) + usual) / (others.size + 1))
    bins = (np.rint(2 * support) + _BINS // 2).clip(0, _BINS - 1).astype(int)
    cells = ((annotations.rater_index * 2 + chosen) * _BINS + bins)[others.shared]
    tallies = np.bincount(cells, minlength=annotations.n_raters * 2 * _BINS)

    curve = _crowd_curve(bins[crowd], chosen[crowd], rate)
    slope = (logit(curve) - logit(rate))[:, None, None] * _SKILLS[:, None]
    odds = logit(rate) + slope + _LEANS
    log_chances = log_expit(np.concatenate([-odds, odds]))

    distinct, which = np.unique(tallies.reshape(-1, 2 * _BINS), axis=0, return_inverse=True)
    parts = []
    for some in np.array_split(distinct, len(distinct) // _RATERS_AT_ONCE + 1):
        grid = np.tensordot(some, log_chances, axes=1)  # [raters, skills, leans]
        peak = grid.max(axis=2, keepdims=True)
        both = np.log(np.exp(grid - peak) @ _LEAN_PRIORS) + peak
        parts.append(np.where(_SKILLS == 0, both[..., 1], both[..., 0]))
    return np.concatenate(parts)[which.ravel()]


def _crowd_curve(bins: np.ndarray, chosen: Mask, rate: float) -> Floats:
    """Return the crowd's chance of making a choice in each bin of support. It never falls.

    For each trusted vote, `bins` has the bin of the others' support, and `chosen` whether it made
    the choice. `rate` is the overall share that did.
    """
    seen = np.bincount(bins, minlength=_BINS)
    used = np.flatnonzero(seen)
    if not len(used):
        return np.full(_BINS, rate)
    shares = (np.bincount(bins, chosen, _BINS)[used] + rate) / (seen[used] + 1)
    curve = np.interp(np.arange(_BINS), used, isotonic_regression(shares, weights=seen[used]).x)
    # Beside a crowd that never errs, a rater with one slip in fifty would otherwise be noisy.
    return np.clip(curve, min(0.01, rate / 4), 1 - min(0.01, (1 - rate) / 4))


def _doubtful_raters(annotations: Annotations) -> Mask:
    """Return a mask of the raters to leave out, at first, of those whom all are measured against.

    They plainly contradict the others, or their votes seem unrelated to theirs. Where half of the
    votes are coin flips, nobody agrees much with "the others", and a coin looks as good as anyone.
    These quick checks flag nobody.
    """
    contradicting = _contradicting(annotations)
    scores = z_scores(annotations, np.full(annotations.n_votes, True), _PRIOR_VOTES)
    doubtful = contradicting
    for _ in range(_SCREENING_ROUNDS):  # each one who leaves makes the next easier to see
        before = doubtful
        doubtful = contradicting | _unrelated(annotations, scores, ~doubtful)
        if (before == doubtful).all():
            break
    return doubtful


def _contradicting(annotations: Annotations) -> Mask:
    """Return a mask of the raters who mostly oppose the majority of the others.

    In a panel of three, such a rater hides that the other two agree. A rater who always gives one
    answer is marked after `_PLAIN_MISSES` misses.
    """
    labels = annotations.label_index
    majority = Others(annotations).majority()
    compared = annotations.sum_by_rater(majority >= 0)
    far = misses = compared - annotations.sum_by_rater(majority == labels)
    if annotations.ordered and annotations.n_classes > 2:  # the next grade is no plain miss
        far = annotations.sum_by_rater((majority >= 0) & (abs(majority - labels) > 1))
    return (misses >= _PLAIN_MISSES) & (uses_one_class(annotations) | (far > 3 * (compared - far)))


def _unrelated(annotations: Annotations, scores: Floats, trusted_raters: Mask) -> Mask:
    """Return a mask of the raters whose votes seem unrelated to those of the trusted.

    Their correlation is under half the usual, and clearly below it. `scores` is from `z_scores`.
    """
    others = Others(annotations, trusted_raters)
    totals = np.array([*map(others.total, scores)])
    shared = others.n_shared
    scale = np.sqrt(others.size.clip(1))
    products = (scores * totals).sum(axis=0) / scale
    sums = annotations.sum_by_rater(products)
    squares = annotations.sum_by_rater(products**2)
    usual = sums[trusted_raters].sum() / max(shared[trusted_raters].sum(), 1)
    if usual <= 0:
        return np.zeros_like(trusted_raters)
    # A few votes may all have small products by luck, so the crowd's spread is the least.
    spread = np.maximum(squares, shared * squares.sum() / shared.sum())
    # On hard items nobody agrees, so the rater must also fall short of the others on the same ones.
    pairs = (totals**2).sum(axis=0) - others.total((scores**2).sum(axis=0))
    theirs = np.where(
        others.size > 1, pairs / (others.size - 1).clip(1) / scale, usual * others.shared
    )
    below_half = 2 * sums < np.minimum(usual * shared, annotations.sum_by_rater(theirs))
    return below_half & (sums + 2 * np.sqrt(spread) < usual * shared)
