"""May a model or a vendor stand in for a rater? The alternative annotator test.

Calderon, Reichart and Dror (2025). Each rater is left out in turn. On each of their items, the
rater and the candidate are scored against the remaining raters, and each wins unless the other
scores higher. The candidate beats a rater if the rater's lead in wins is shown to be below epsilon,
and passes if it beats at least half of the raters.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl
from scipy.special import stdtr

from marginal_abuse.audit.agreement import Floats, Ints, Mask, Others, per_rater
from marginal_abuse.data import Annotations, Questions, Source
from marginal_abuse.data.annotations import median
from marginal_abuse.data.labels import map_labels
from marginal_abuse.errors import UserError, listed

logger = logging.getLogger(__name__)

LEAST_ITEMS = 30  # that a rater must share with the candidate and another rater
_FALSE_DISCOVERIES = 0.05
_NO_ANSWER = -1


def set_candidates_apart(
    questions: Questions, names: Sequence[str], epsilon: float
) -> tuple[Questions, dict[str, dict[str, Any]]]:
    """The votes of everyone else, and for each question every candidate's result."""
    names = list(dict.fromkeys(name.strip() for name in names))
    if not names:
        return questions, {question: {} for question in questions.votes}
    raters = sorted({rater for own in questions.votes.values() for rater in own.raters})
    if unknown := [name for name in names if name not in raters]:
        raise UserError(
            f"The candidate {listed(unknown)} has no votes. A candidate's labels go in the label "
            f"file, under its name as the rater. The raters are {listed(raters, 20)}."
        )
    kept, results = {}, {}
    for question, votes in questions.votes.items():
        is_human = ~np.isin(votes.raters, names)
        if not is_human.any():
            about = f" on the question {question!r}" if question else ""
            raise UserError(
                f"Only candidates voted{about}, so there is nobody to compare them with."
            )
        humans = votes.select_raters(is_human)
        rows = np.unique(votes.item_index[is_human[votes.rater_index]])
        jury = _Jury(Others.among(humans, np.ones(humans.n_raters, dtype=bool)), epsilon)
        results[question] = {name: jury.judge(_answers(votes, name)[rows]) for name in names}
        kept[question] = _as_if_alone(humans, names)
    others = Questions.of(kept)
    n_votes, n_items = questions.n_votes - others.n_votes, questions.n_items - others.n_items
    alone = f" So are {n_items:,} items that only they labelled." if n_items else ""
    logger.info(f"The candidates' {n_votes:,} votes are left out of the other figures.{alone}")
    return others, results


def _answers(votes: Annotations, rater: str) -> Ints:
    """One rater's class for each item."""
    own = (np.array(votes.raters) == rater)[votes.rater_index]
    answers = np.full(votes.n_items, _NO_ANSWER)
    answers[votes.item_index[own]] = votes.label_index[own]
    return answers


@dataclass(frozen=True, eq=False)
class _Jury:
    """The raters whom a candidate is held against."""

    others: Others
    epsilon: float

    def judge(self, answers: Ints) -> dict[str, Any]:
        """A candidate's entry in audit.json, from its class for each of the raters' items."""
        humans, answered = self.others.annotations, answers != _NO_ANSWER
        raters = self._contest(answers)
        # Where one answer is nearly always right, a candidate that reads nothing can pass.
        totals = self.others.counts.sum(axis=0)
        usual = median(totals[None])[0] if humans.ordered else totals.argmax()
        constant = self._contest(np.where(answered, usual, _NO_ANSWER))
        majority, agrees = humans.majority(), answers == humans.majority()
        found = {
            "winning_rate": raters["beaten"].mean(),
            "advantage_probability": raters["candidate_wins"].mean(),
            "passed": _passes(raters),
            "constant_passes": _passes(constant),
            "epsilon": self.epsilon,
            "n_raters": len(raters),
            "n_items": int(answered.sum()),
            "agreement": _share(agrees, answered),
            "sensitivity": _share(agrees, answered & (majority == 1) & humans.is_binary),
            "specificity": _share(agrees, answered & (majority == 0) & humans.is_binary),
        }
        gold = humans.items["gold"].fill_null(-1).to_numpy() if humans.has_gold else 0 * answers - 1
        known = answered & (gold >= 0)
        found |= {"gold_n": int(known.sum()), "gold_accuracy": _share(answers == gold, known)}
        return found | {"raters": raters.to_dicts()}

    def _contest(self, answers: Ints) -> pl.DataFrame:
        """A row for each rater who has enough items: who wins how often, and the test's result."""
        from scipy.stats import false_discovery_control

        humans = self.others.annotations
        theirs = answers[humans.item_index]
        shared = (theirs != _NO_ANSWER) & (self.others.size > 0)
        lead = np.sign(self._fit(humans.label_index) - self._fit(theirs))
        enough = per_rater(humans, shared) >= LEAST_ITEMS
        n, ahead, behind = (
            per_rater(humans, shared & kind)[enough] for kind in (shared, lead > 0, lead < 0)
        )
        p = _below(self.epsilon, n, ahead, behind)
        p = false_discovery_control(p, method="by") if len(p) else p
        return pl.DataFrame(
            {
                "rater": pl.Series(humans.raters).filter(enough),
                "n_items": n.astype(np.int64),
                "rater_wins": 1 - behind / n,
                "candidate_wins": 1 - ahead / n,
                "p": p,
                "beaten": p <= _FALSE_DISCOVERIES,
            }
        )

    def _fit(self, answers: np.ndarray) -> Ints:
        """For each vote, how well an answer in its place fits the other votes on the item."""
        others, humans = self.others, self.others.annotations
        if humans.ordered:  # minus the sum of squared distances, but for a term that all share
            return answers * (2 * others.total() - others.size * answers)
        return others.counts[humans.item_index, answers] - (answers == humans.label_index)


def _below(epsilon: float, n: Floats, ahead: Floats, behind: Floats) -> Floats:
    """The p-values of one-sided t-tests that a mean of ones, zeros and minus ones is under it."""
    mean = (ahead - behind) / n
    error = np.sqrt(((ahead + behind) / n - mean**2).clip(0) / (n - 1))
    return np.where(error > 0, stdtr(n - 1, (mean - epsilon) / error.clip(1e-12)), mean >= epsilon)


def _passes(raters: pl.DataFrame) -> bool:
    return 0 < len(raters) <= 2 * raters["beaten"].sum()


def _share(hits: Mask, among: Mask) -> float | None:
    return float(hits[among].mean()) if among.any() else None


def _as_if_alone(humans: Annotations, names: Sequence[str]) -> Annotations:
    """Forget the candidates' repeats, and any class that only they used, such as a refusal."""
    report, used = humans.report, np.bincount(humans.label_index, minlength=humans.n_classes) > 0
    if report.repeats is not None:
        report = replace(report, repeats=report.repeats.filter(~pl.col("rater").is_in(names)))
    if humans.ordered or humans.is_binary or used.all():
        return replace(humans, report=report)
    old = [name for name, kept in zip(humans.classes, used, strict=True) if kept]
    mapping = map_labels(dict.fromkeys(old, 1), Source())
    codes = np.array([mapping.codes.get(name, -1) for name in humans.classes], dtype=np.int32)
    items = humans.items
    if humans.has_gold:
        moved = {before: int(after) for before, after in enumerate(codes) if after >= 0}
        items = items.with_columns(pl.col("gold").replace_strict(moved, default=None))
    return replace(
        humans,
        items=items,
        classes=mapping.classes,
        label_index=codes[humans.label_index],
        report=replace(report, mapping=mapping.summary),
    )
