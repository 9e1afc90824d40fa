"""Could a model or a vendor stand in for a rater? The alternative annotator test.

Calderon, Reichart and Dror (2025). Each rater is left out in turn. On each of their items, the
rater and the candidate are scored against the remaining raters, and each wins unless the other
scores higher. The candidate beats a rater if the rater's lead in wins is shown to be below epsilon,
and passes if it beats at least half of the raters.

A candidate is a model or a vendor whose labels are in the file as one rater's. The jury is the
other raters' votes.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
import polars as pl
import scipy  # it loads `scipy.stats`, which is slow, on first use

from marginal_abuse.audit.agreement import Others
from marginal_abuse.data.annotations import Annotations, Floats, Ints, Questions, median
from marginal_abuse.data.labels import map_labels
from marginal_abuse.data.source import Source, as_list
from marginal_abuse.errors import UserError, listed
from marginal_abuse.reports import counted
from marginal_abuse.stats.metrics import mean

logger = logging.getLogger(__name__)

LEAST_ITEMS = 30  # that a rater must share with the candidate and another rater
_FALSE_DISCOVERIES = 0.05
_NO_ANSWER = -1


class Candidate:
    """A candidate's result on one question. A rate is None if there is nothing to measure it on.

    Args:
        jury: The raters' votes.
        answers: The candidate's class for each of the jury's items, or `_NO_ANSWER`.

    Attributes:
        winning_rate: The share of the raters that it beat.
        advantage_probability: The share of a rater's items that it wins, averaged over raters.
        passed: Whether it beat at least half of the raters.
        constant_passes: Whether always giving the commonest answer would pass on the same items.
        epsilon: The lead in wins that a rater is allowed.
        n_raters: How many raters share enough items with it to be compared.
        n_items: How many of the raters' items it labelled.
        agreement: How often it matches the raters' majority.
        sensitivity: For yes or no, the same on the positive items.
        specificity: For yes or no, the same on the negative items.
        gold_n: How many of its items have an expert's label.
        gold_accuracy: The share of those on which it is right.
        raters: A row of `_contest` for each of the `n_raters`.
    """

    def __init__(self, jury: Others, answers: Ints, epsilon: float) -> None:
        humans = jury.annotations
        answered = answers != _NO_ANSWER
        raters = _contest(jury, answers, epsilon)
        self.winning_rate = mean(raters["beaten"])
        self.advantage_probability = mean(raters["candidate_wins"])
        self.passed = _passes(raters)

        # Where one answer is nearly always right, a candidate that reads nothing can pass.
        totals = np.bincount(humans.label_index)
        usual = median(totals[None])[0] if humans.ordered else totals.argmax()
        constant = np.where(answered, usual, _NO_ANSWER)
        self.constant_passes = _passes(_contest(jury, constant, epsilon))
        self.epsilon = epsilon
        self.n_raters = len(raters)
        self.n_items = int(answered.sum())

        majority = humans.majority()
        agrees = answers == majority
        yes_or_no = answered & humans.is_binary
        self.agreement = mean(agrees[answered])
        self.sensitivity = mean(agrees[yes_or_no & (majority == 1)])
        self.specificity = mean(agrees[yes_or_no & (majority == 0)])

        on_gold = pl.Series()  # whether each answer on a gold item is right
        if humans.has_gold:
            on_gold = (humans.items["gold"] == answers).filter(answered).drop_nulls()
        self.gold_n = len(on_gold)
        self.gold_accuracy = mean(on_gold)
        self.raters = raters.to_dicts()


class OverallCandidate:
    """A candidate's worst result among the questions on which it could be tested.

    `results` has its result on each question, by the question's name.
    """

    def __init__(self, results: Mapping[str, Candidate]) -> None:
        tested = {question: result for question, result in results.items() if result.n_raters}
        failed = [question for question, result in tested.items() if not result.passed]
        self.winning_rate = min(
            (result.winning_rate or 0.0 for result in tested.values()), default=None
        )
        self.advantage_probability = min(
            (result.advantage_probability or 0.0 for result in tested.values()), default=None
        )
        self.passed = bool(tested) and not failed
        self.failed_on = failed
        self.untested_on = [question for question in results if question not in tested]


def set_candidates_apart(
    questions: Questions, candidates: str | Sequence[str], epsilon: float
) -> tuple[Questions, dict[str, dict[str, Candidate]]]:
    """Return the votes of everyone else, and the results as {question: {candidate: result}}.

    `candidates` has their names as raters.
    """
    if not candidates:
        return questions, {}
    raters = questions.raters
    names = [name.strip() for name in as_list(candidates, known=raters)]
    if unknown := [name for name in names if name not in raters]:
        raise UserError(
            f"The candidate {listed(unknown)} has no votes. A candidate's labels go in the label "
            f"file, under its name as the rater. The raters are {listed(raters, 20)}."
        )
    kept = {}
    results = {}
    for question, votes in questions.votes.items():
        is_human = ~np.isin(votes.raters, names)
        if not is_human.any():
            about = f" on the question {question!r}" if question else ""
            raise UserError(
                f"Only candidates voted{about}, so there is nobody to compare them with."
            )
        humans = votes.select_raters(is_human)
        rows = np.unique(votes.item_index[is_human[votes.rater_index]])
        jury = Others(humans)
        results[question] = {
            name: Candidate(jury, _answers(votes, name)[rows], epsilon) for name in names
        }
        kept[question] = _as_if_alone(humans, names)
    others = Questions.of(kept)
    n_votes = questions.n_votes - others.n_votes
    left_out = counted(n_votes, "vote is", "votes are")
    note = f"The candidates' {left_out} left out of the other figures."
    if n_items := questions.n_items - others.n_items:
        note += f" So is any item that only they labelled ({n_items:,})."
    logger.info(note)
    return others, results


def _answers(votes: Annotations, rater: str) -> Ints:
    """Return one rater's class for each item, or `_NO_ANSWER`."""
    theirs = np.isin(votes.raters, rater)[votes.rater_index]
    answers = np.full(votes.n_items, _NO_ANSWER)
    answers[votes.item_index[theirs]] = votes.label_index[theirs]
    return answers


def _contest(jury: Others, answers: Ints, epsilon: float) -> pl.DataFrame:
    """Return the candidate's contest with each rater who shares enough items with it, a row each.

    `answers` has the candidate's class for each item. The columns are `rater`, `n_items`,
    `rater_wins` and `candidate_wins` (shares of those items, with a tie a win for both), `p`
    (corrected for the number of raters) and `beaten` (whether the candidate beat this rater).
    """
    humans = jury.annotations
    theirs = answers[humans.item_index]
    shared = (theirs != _NO_ANSWER) & jury.shared
    lead = _closeness(jury, humans.label_index) - _closeness(jury, theirs)
    enough = humans.sum_by_rater(shared) >= LEAST_ITEMS
    n, ahead, behind = (
        humans.sum_by_rater(shared & kind)[enough] for kind in (shared, lead > 0, lead < 0)
    )
    # One-sided t-tests that each rater's mean lead, which is 1, 0 or -1 an item, is below epsilon.
    mean_lead = (ahead - behind) / n
    error = np.sqrt(((ahead + behind) / n - mean_lead**2).clip(0) / (n - 1))
    p = scipy.special.stdtr(n - 1, (mean_lead - epsilon) / error.clip(1e-12))
    p = scipy.stats.false_discovery_control(
        np.where(error > 0, p, mean_lead >= epsilon), method="by"
    )
    return pl.DataFrame(
        {
            "rater": pl.Series(humans.raters).filter(enough),
            "n_items": n.astype(int),
            "rater_wins": 1 - behind / n,
            "candidate_wins": 1 - ahead / n,
            "p": p,
            "beaten": p <= _FALSE_DISCOVERIES,
        }
    )


def _closeness(jury: Others, answers: np.ndarray) -> Floats:
    """Return, for each vote, how close an answer in its place is to the other votes on the item.

    `answers` has a class for each vote. Higher is closer: for classes, it is the number of other
    votes that match.
    """
    humans = jury.annotations
    if humans.ordered:  # minus the sum of squared distances, but for a term that all share
        return answers * (2 * jury.total(humans.label_index) - jury.size * answers)
    return humans.class_counts()[humans.item_index, answers] - (answers == humans.label_index)


def _passes(raters: pl.DataFrame) -> bool:
    """Return whether the candidate beat at least half of the raters, if there are any.

    `raters` is from `_contest`.
    """
    return 0 < len(raters) <= 2 * raters["beaten"].sum()


def _as_if_alone(humans: Annotations, names: Sequence[str]) -> Annotations:
    """Return the votes without the candidates' repeats, or a class that only candidates used."""
    report = humans.report
    used = np.isin(range(humans.n_classes), humans.label_index)
    if report.repeats is not None:
        report = replace(report, repeats=report.repeats.filter(~pl.col("rater").is_in(names)))
    if humans.ordered or humans.is_binary or used.all():
        return replace(humans, report=report)
    mapping = map_labels(dict.fromkeys(compress(humans.classes, used), 1), Source(doubts="ignore"))
    codes = pl.Series(values=[*map(mapping.codes.get, humans.classes)], dtype=pl.Int32)
    items = humans.items
    if humans.has_gold:
        items = items.with_columns(gold=codes.gather(items["gold"]).cast(int))
    return replace(
        humans,
        items=items,
        classes=mapping.classes,
        label_index=codes.gather(humans.label_index).to_numpy(),
        report=replace(report, mapping=mapping.summary),
    )
