"""Decide which raters to flag. Too few votes give `unclear`, never a flag."""

import numpy as np
import polars as pl
from scipy.special import expit, logit

from marginal_abuse.audit.agreement import Floats, Ints, Mask, Others, per_rater, uses_one_class
from marginal_abuse.audit.reference import doubtful_raters
from marginal_abuse.audit.skill import POOR, SHARE_POOR, estimate_skill
from marginal_abuse.data.annotations import Annotations

FLAGGED = ("noisy", "random", "contrary", "constant")
VERDICTS = ("consistent", "strict", "lenient", "unclear", "suspect", *FLAGGED)
FALSE_ALARM = 0.05  # the chance of flagging any sound rater, however many raters there are

_NO_SKILL = 0.2  # a flagged rater this near to 0 is random
_MISPLACED_TRUST = 0.05  # the most chance that a rater who is called consistent is poor
_LEAST_SUPPORT, _LEAST_VOTES = np.log(3), 10  # a good crowd alone clears nobody
_PRIOR_RATERS = 10  # the weight of the usual share of poor raters, beside this crowd's
_SUSPECT = np.log(200)  # strong for one rater, but a large crowd reaches it by chance
_ROUNDS = 3


def judge_raters(annotations: Annotations, groups: Ints) -> pl.DataFrame:
    """`verdict`, `skill`, `skill_low` and `skill_high`, in the order of `annotations.raters`.

    A member of a group (numbered from 1) is judged against that group, so that a minority's view
    is not taken for noise.
    """
    # A sound rater reaches a Bayes factor of B with a chance of at most 1/B (Markov's inequality).
    # Half of the allowed chance is shared equally, and half by votes, since the busy do most harm.
    shares = (1 / annotations.n_raters + annotations.votes_per_rater() / annotations.n_votes) / 2
    needed = -np.log(FALSE_ALARM * shares)
    parts = [_judge(annotations, needed).filter(groups == 0)]
    for group in range(1, groups.max() + 1):
        parts.append(_judge(annotations.select_raters(groups == group), needed[groups == group]))
    return pl.concat(parts)[np.argsort(np.argsort(groups, kind="stable"))]


def is_flagged(raters: pl.DataFrame) -> Mask:
    return raters["verdict"].is_in(FLAGGED).to_numpy()


def _judge(annotations: Annotations, needed: Floats) -> pl.DataFrame:
    """Judge again whenever the verdicts change whom the raters should be measured against."""
    one_class, aside = uses_one_class(annotations), doubtful_raters(annotations)
    for _ in range(_ROUNDS):
        judged = _verdicts(Others.among(annotations, ~aside), one_class, needed)
        # Ten coins with too few votes for a flag would blur the yardstick as much as one with many.
        before, aside = aside, is_flagged(judged) | (aside & (judged["skill"] < POOR).to_numpy())
        if (before == aside).all():
            break
    return judged


def _verdicts(others: Others, one_class: Mask, needed: Floats) -> pl.DataFrame:
    skill, evidence = estimate_skill(others, one_class)
    mean, _, high = skill
    surprise = one_class * _constant_evidence(others)
    poor = evidence >= needed
    cases = {
        "constant": (surprise >= needed) | (poor & one_class),
        "contrary": poor & (high < -_NO_SKILL),
        "random": poor & (mean < _NO_SKILL),
        "noisy": poor,
        "suspect": np.maximum(evidence, surprise) >= _SUSPECT,
        "consistent": _cleared(others, evidence) & ~one_class,
    }
    verdict = np.select(list(cases.values()), list(cases), "unclear")
    skill[:, cases["constant"]] = 0
    figures = dict(zip(("skill", "skill_low", "skill_high"), skill, strict=True))
    return pl.DataFrame({"verdict": verdict, **figures})


def _cleared(others: Others, evidence: Floats) -> Mask:
    """Who is very unlikely to be poor, given their votes and how common poor raters are here."""
    share = SHARE_POOR
    for _ in range(100):  # expectation-maximisation
        chances = expit(evidence + logit(share))
        share = (chances.sum() + _PRIOR_RATERS * SHARE_POOR) / (len(chances) + _PRIOR_RATERS)
    enough = per_rater(others.annotations, others.size > 0) >= _LEAST_VOTES
    return enough & (evidence <= -_LEAST_SUPPORT) & (chances <= _MISPLACED_TRUST)


def _constant_evidence(others: Others) -> Floats:
    """Minus the log chance that a sound rater sides with the others on none of these misses.

    That rater is allowed to side with them only half as often as the crowd does.
    """
    annotations, majority = others.annotations, others.majority()
    compared, agrees = majority >= 0, majority == annotations.label_index
    seen, agreed = (
        np.bincount(majority[votes & others.trusted], minlength=annotations.n_classes)
        for votes in (compared, agrees)
    )
    surprise = -np.log1p(-0.5 * (agreed + 0.5) / (seen + 1))
    return per_rater(annotations, surprise[majority] * (compared & ~agrees))
