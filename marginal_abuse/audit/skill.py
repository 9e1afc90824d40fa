"""How closely each rater's votes follow the other raters', however strict the rater is.

Let x be the log-odds with which the crowd picks a class, given the other votes on the item, and
x₀ the class's log-odds overall. One rater picks it with log-odds

    x₀ + skill · (x − x₀) + lean

A typical rater has skill 1, and one who ignores the item has skill 0. Strictness moves only the
lean, which is integrated out. The posterior of the skill is computed on a grid.

On a scale, the choices are "at least this grade", and x follows from the others' mean grade. Each
has a lean of its own, so a rater who is always one grade off, or shuns the extremes, keeps skill.
"""

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.special import log_expit, logit, logsumexp, softmax

from marginal_abuse.audit.agreement import Floats, Mask, Others

POOR = 0.5  # a rater below this skill is worth flagging

_STEP = 0.05
_SKILLS = np.arange(-30, 51, dtype=np.float64) * _STEP
_LEANS = np.linspace(-6, 6, 81)
_BINS = 25
_MOST_CLASSES = 10  # rarer classes add time and next to no evidence
_RATERS_AT_ONCE = 256


def _normal(grid: Floats, mean: float, deviation: float) -> Floats:
    return softmax(-0.5 * ((grid - mean) / deviation) ** 2)


# Most raters are near the crowd, a few ignore the item, and a few could be anything.
_SKILL_PRIOR = 0.9 * _normal(_SKILLS, 1, 0.4) + 0.05 * (_SKILLS == 0) + 0.05 / len(_SKILLS)
SHARE_POOR = float(_SKILL_PRIOR[_SKILLS < POOR].sum())
_CONSTANT_PRIOR = 0.02
# A random rater's rate owes little to the crowd's. The others' prior has the same far tail, so
# that an odd rate alone is never more than tenfold evidence of randomness.
_LEAN_PRIORS = np.stack(
    [0.9 * _normal(_LEANS, 0, 1) + 0.1 * _normal(_LEANS, 0, 2.5), _normal(_LEANS, 0, 2.5)], axis=1
)


def estimate_skill(others: Others, one_class: Mask) -> tuple[Floats, Floats]:
    """Every rater's skill, and the log Bayes factor for its being below `POOR`, not above.

    Skill comes as three rows: the posterior mean and the ends of its 95% credible interval.
    `one_class` marks the raters who always gave the same label.
    """
    annotations = others.annotations
    likelihood = (_of_grades if annotations.ordered else _of_classes)(others)

    poor = _SKILLS < POOR
    below, above = (
        logsumexp(likelihood[:, side], b=_SKILL_PRIOR[side] / _SKILL_PRIOR[side].sum(), axis=1)
        for side in (poor, ~poor)
    )
    joint = likelihood + np.log(_SKILL_PRIOR)
    zero = int(np.argmin(np.abs(_SKILLS)))
    constant = np.log(_CONSTANT_PRIOR / annotations.n_classes)
    joint[one_class, zero] = np.logaddexp(joint[one_class, zero], constant)
    posterior = softmax(joint, axis=1)
    cumulative = posterior.cumsum(axis=1)
    low, high = (_SKILLS[(cumulative < share).sum(axis=1)] for share in (0.025, 0.975))
    return np.array([posterior @ _SKILLS, low - _STEP / 2, high + _STEP / 2]), below - above


def _of_classes(others: Others) -> Floats:
    votes = others.annotations.label_index
    volume = np.bincount(votes)
    labels = np.flatnonzero(volume)[np.argsort(-volume[volume > 0], kind="stable")][:_MOST_CLASSES]
    # One class against the rest counts each vote up to twice, and with two classes exactly twice.
    labels, weight = (labels[:1], 1.0) if len(labels) <= 2 else (labels, 0.5)
    parts = [_log_likelihood(others, votes == k, votes == k, others.votes_for(k)) for k in labels]
    return weight * np.sum(parts, axis=0)


def _of_grades(others: Others) -> Floats:
    votes, top = others.annotations.label_index, max(others.annotations.n_classes - 1, 1)
    cuts = np.unique(votes)[1:] if np.ptp(votes) else np.array([1])
    cuts = cuts[:: -(-len(cuts) // _MOST_CLASSES)]
    choices = [votes >= cut for cut in cuts]
    # One vote's choices go together. This is the usual weight for such a composite likelihood.
    apart, together = sum(chosen.var() for chosen in choices), np.sum(choices, axis=0).var()
    backing = others.total() / top
    parts = [_log_likelihood(others, chosen, votes / top, backing) for chosen in choices]
    return (apart / together if together else 1.0) * np.sum(parts, axis=0)


def _log_likelihood(others: Others, chosen: Mask, own: np.ndarray, backing: np.ndarray) -> Floats:
    """The log chance of each rater's making one choice as they did, as [raters, skills].

    `own` is how far each vote backs that choice, from 0 to 1, and `backing` the others' sum.
    """
    annotations, shared = others.annotations, others.size > 0
    crowd = shared & others.trusted
    rate, usual = ((values[crowd].sum() + 0.5) / (crowd.sum() + 1) for values in (chosen, own))

    # Votes are binned by the others' support for the class, so a rater is two short rows of counts.
    support = logit((backing + usual) / (others.size + 1))
    bins = np.clip(np.rint(2 * support).astype(np.int64) + _BINS // 2, 0, _BINS - 1)
    cells = ((annotations.rater_index.astype(np.int64) * 2 + chosen) * _BINS + bins)[shared]
    tallies = np.bincount(cells, minlength=annotations.n_raters * 2 * _BINS)

    curve = _crowd_curve(bins[crowd], chosen[crowd], rate)
    slope = (logit(curve) - logit(rate))[:, None, None] * _SKILLS[:, None]
    odds = (logit(rate) + slope + _LEANS).reshape(_BINS, -1)
    log_chances = np.concatenate([log_expit(-odds), log_expit(odds)])

    distinct, which = np.unique(tallies.reshape(-1, 2 * _BINS), axis=0, return_inverse=True)
    parts = []
    for start in range(0, len(distinct), _RATERS_AT_ONCE):
        grid = distinct[start : start + _RATERS_AT_ONCE] @ log_chances
        grid = grid.reshape(-1, len(_SKILLS), len(_LEANS))
        peak = grid.max(axis=2, keepdims=True)
        both = np.log(np.exp(grid - peak) @ _LEAN_PRIORS) + peak
        parts.append(np.where(_SKILLS == 0, both[..., 1], both[..., 0]))
    return np.concatenate(parts)[which.ravel()]


def _crowd_curve(bins: np.ndarray, chosen: Mask, rate: float) -> Floats:
    """The crowd's chance of picking a class in each bin. It never falls as support grows."""
    seen = np.bincount(bins, minlength=_BINS)
    used = np.flatnonzero(seen)
    if not len(used):
        return np.full(_BINS, rate)
    shares = (np.bincount(bins, chosen, _BINS)[used] + rate) / (seen[used] + 1)
    curve = np.interp(np.arange(_BINS), used, isotonic_regression(shares, weights=seen[used]).x)
    # Beside a crowd that never errs, a rater with one slip in fifty would otherwise be noisy.
    return np.clip(curve, min(0.01, rate / 4), 1 - min(0.01, (1 - rate) / 4))
