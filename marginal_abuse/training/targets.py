"""What a model learns from each question's votes, and whether a split can serve at all."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from marginal_abuse.aggregation import Aggregator, hard_labels
from marginal_abuse.data import Annotations, Questions
from marginal_abuse.errors import UserError, listed
from marginal_abuse.tasks import Task
from marginal_abuse.training.cache import cached_probabilities

logger = logging.getLogger(__name__)

FLAGGED = "flagged"


def excluded_raters(given: Sequence[str], everyone: Questions, training: Questions) -> set[str]:
    """The ids that `exclude_raters` stands for. `flagged` is judged on the training votes alone."""
    known = {rater for votes in everyone.votes.values() for rater in votes.raters}
    named = set(given)
    if FLAGGED in named - known:
        from marginal_abuse.audit import flagged_raters

        flagged = flagged_raters(training)
        who = f"{len(flagged):,} of the raters: {listed(flagged, 50)}" if flagged else "no rater"
        logger.info(f"On the training votes, the audit flags {who}.")
        named = named - {FLAGGED} | set(flagged)
    if unknown := sorted(named - known):
        raise UserError(
            f"Cannot exclude {listed(unknown)}: no rater has that id. The ids are "
            f'{listed(sorted(known))}. Give several as "[a,b]". The word {FLAGGED} stands for '
            "those whom the audit flags."
        )
    if named:
        logger.info(
            "The excluded raters are left out of training only. Their votes still count in the "
            "validation and test labels."
        )
    return named


def make_targets(
    name: str, votes: Annotations, aggregator: Aggregator, soft: bool, alone: bool
) -> NDArray[np.float64]:
    """One question's targets. Among several, a question with little to learn only warns."""
    if not votes.n_items:
        raise UserError("No training item has a vote.")
    probabilities = cached_probabilities(aggregator, votes)
    labels = hard_labels(probabilities, votes.ordered)
    unused = np.flatnonzero(np.bincount(votes.label_index, minlength=votes.n_classes) == 0)
    problem = None
    if len(unused):
        problem = (
            f"No training vote is {listed(votes.classes[k] for k in unused)}, so a model cannot "
            "learn it. Label more items, or leave it out with `skip` and from `grades`."
        )
    elif not soft and labels.min() == labels.max():
        problem = f"The aggregator gave every training item the label {votes.classes[labels[0]]}."
    if problem and alone:
        raise UserError(problem)
    if problem:
        logger.warning("Question %r: %s", name, problem)
    return Task.of(votes).compact(probabilities if soft else np.eye(votes.n_classes)[labels])


def require_two_classes(questions: Questions, what: str) -> None:
    """Refuse a split in which every item has the same label on every question."""
    if not questions.n_items:
        raise UserError(f"The {what} has no items.")
    if any(len(np.unique(own.majority())) > 1 for own in questions.votes.values()):
        return
    votes = next(own for own in questions.votes.values() if own.n_items)
    if votes.is_binary:
        kind = "negative" if votes.majority()[0] else "positive"
        raise UserError(
            f"The {what} has no {kind} item among its {votes.n_items:,} items. Both kinds are "
            "needed."
        )
    only = votes.classes[votes.majority()[0]]
    raise UserError(f"All {votes.n_items:,} items of the {what} have the label {only!r}.")


def as_trained(questions: Questions, tasks: dict[str, Task]) -> Questions:
    """Other labels, with their classes numbered as the model's are."""
    if set(questions.votes) != set(tasks):
        trained, given = (
            listed(filter(None, n)) or "one question" for n in (tasks, questions.votes)
        )
        raise UserError(f"The model answers {trained}, and these labels answer {given}.")
    renumbered = {}
    for name, task in tasks.items():
        votes = questions.votes[name]
        if not set(votes.classes) <= set(task.classes):
            raise UserError(
                f"The model's classes are {listed(task.classes)}, and these labels have "
                f"{listed(votes.classes)}. Read them with the `positive` or `grades` of training."
            )
        places = np.array([task.classes.index(own) for own in votes.classes], dtype=np.int32)
        renumbered[name] = replace(
            votes, classes=task.classes, ordered=task.ordered, label_index=places[votes.label_index]
        )
        if votes.has_gold:
            gold = votes.items["gold"].replace(list(range(len(places))), places.tolist())
            renumbered[name] = replace(renumbered[name], items=votes.items.with_columns(gold))
    return Questions.of(renumbered)
