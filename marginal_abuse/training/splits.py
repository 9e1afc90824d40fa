"""Which items train, validate and test a model, given what it or an earlier model has seen.

The rule throughout: an item that trained a model, or chose its checkpoint, never judges that model
or one that learnt from it.
"""

import logging
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl

from marginal_abuse.data import Annotations, Questions, Source, assign_splits
from marginal_abuse.data.annotations import SPLITS, Input, text_inputs, with_unique_ids
from marginal_abuse.data.history import UNKNOWN, History
from marginal_abuse.data.splits import cross_fit_splits, keeps_own_splits, split_units
from marginal_abuse.data.suggested_rows import (
    NEW,
    apply_holdout_rules,
    was_suggested,
    with_came_later,
)
from marginal_abuse.errors import UserError, listed
from marginal_abuse.tasks.kinds import Floats, Task

logger = logging.getLogger(__name__)

_CHANGED = "These are not the labels that the model was trained with."


@dataclass(frozen=True, eq=False)
class Split:
    """The items that a model trains on or scores.

    Attributes:
        items: One row an item, with its id in `item`, its `text` and any further columns.
        context: The columns that are read before the text.
        questions: The votes, unless the items are unlabelled.
        targets: In training, each question's targets by its name: [items] of P(yes), or
            [items, classes] for classes and grades.
        distilled: Whether the targets are another model's scores. They then cover all the items, of
            which the unlabelled ones come last. Otherwise they cover those with votes on the
            question.
    """

    items: pl.DataFrame
    context: tuple[str, ...] = ()
    questions: Questions | None = None
    targets: dict[str, Floats] | None = None
    distilled: bool = False

    @classmethod
    def of(cls, votes: Questions | Annotations, targets: dict[str, Any] | None = None) -> Self:
        """Return a `Split` of all the items that these votes are on."""
        questions = Questions.of(votes)
        return cls(questions.items, questions.first.context, questions, targets)

    def inputs(self) -> list[Input]:
        """Return (text,) for each item, or (text, joined context) if there is context."""
        return text_inputs(self.items, self.context)


def split_labels(
    labels: Questions,
    source: Source,
    fold: list[int] | None,
    earlier: History | None,
    cross_fit: int = 0,
) -> Questions:
    """Return the labels with a `split` for each item, given what an `earlier` model has seen.

    Its training items stay in training, and its validation items never become test items. The items
    that it does not know are marked as `CAME_LATER`.

    If the splits are drawn by chance, every known item goes back to its earlier split, with the new
    items of its text or group. So does one that is known only by its id or its group. Splits that
    the user chose change no more than they must.

    An item is left out of the result if `suggest` asked for it for another split, or if its group
    is held out and its text has shaped the earlier model.

    Args:
        labels: The votes, as they were read.
        source: Says how to split them.
        fold: `[k, K]` to test on fold k of K, or None for the usual splits.
        earlier: The items seen by a model that this one learns from, if there is one.
        cross_fit: The number of folds for `cross_fit_splits`, which an earlier model must share.
    """
    if "text" not in labels.items.columns:
        raise UserError(
            f"{source.path} has no texts. Name their column with --text, or a file with --texts."
        )
    if cross_fit:
        return cross_fit_splits(labels, source, cross_fit)
    questions = assign_splits(labels, source, fold)
    if earlier is None:
        return questions
    items = questions.items
    present_splits = items["split"].replace_strict(SPLITS, range(len(SPLITS))).to_numpy()
    earlier_splits = earlier.split_of(items, questions.first.context)
    is_later = earlier_splits == UNKNOWN
    if fold or source.time or keeps_own_splits(labels, source):
        splits = np.minimum(present_splits, earlier_splits)
    else:
        # If a new export has only reused an id or a group's name, no harm is done: the item takes
        # one random split in place of another. A suggested item is surely new, whatever its id.
        by_group = earlier.split_of_group(items, source.group)
        if not source.group:
            by_group[~is_later | was_suggested(items)] = UNKNOWN
        units = split_units(items, source)
        first = np.full(len(items), UNKNOWN)
        np.minimum.at(first, units, np.minimum(earlier_splits, by_group))
        splits = np.where(first[units] == UNKNOWN, present_splits, first[units])
        if source.group:  # a text that two groups share moves neither of them
            splits = np.where(by_group == UNKNOWN, splits, by_group)
    items = with_came_later(items, is_later)
    if (moved := splits != present_splits).any():
        logger.info(
            f"{moved.sum():,} items change to the split in which the earlier model met them, their "
            "text or their group. None that shaped that model may judge this one."
        )
        items = with_unique_ids(items).with_columns(split=pl.Series(SPLITS).gather(splits))
    if (torn := (moved & was_suggested(items)) | (earlier_splits < splits)).any():
        logger.warning(
            f"{torn.sum():,} items are left out, because the earlier model met their text or their "
            "group in another split."
        )
    return apply_holdout_rules(questions.select_items(~torn).with_items(items.filter(~torn)))


def held_out(
    name: str, questions: Questions, has_splits: bool, record: dict[str, Any]
) -> Questions:
    """Return the items, with their votes, that may judge a trained model in one split.

    - If the labels are those of training, these are the items of that split.
    - If they have changed and bring their own splits, it is their split of that name, without the
      items that the model met in an earlier one.
    - Otherwise, these are the items that were in that split during training. New items, except
      those from `suggest`, join `test`, and also `val` if it would be empty without them.

    Drawing the splits again would move training items into the test split, and would use only a
    part of a file that is meant for evaluation as a whole.

    Args:
        name: `val` or `test`.
        questions: All the labels, as they are split now.
        has_splits: Whether those splits came with the labels, and were not drawn here.
        record: The model's `data_record`, with the fingerprint and history of its data.
    """
    if questions.fingerprint == record["fingerprint"]:
        return questions.select_split(name)
    if has_splits:
        questions = questions.select_split(name)
    earlier_splits = History.of_record(record).split_of(questions.items, questions.first.context)
    keep = earlier_splits == SPLITS.index(name)
    if has_splits:
        keep = earlier_splits >= SPLITS.index(name)
    elif name == "test" or not keep.any():
        keep |= earlier_splits == UNKNOWN
        keep &= ~was_suggested(questions.items, NEW)  # those are no fair sample
    logger.warning(
        f"{_CHANGED} Evaluating {keep.sum():,} items, and leaving out {np.sum(~keep):,} that were "
        f"not in the {name} split when it was trained."
    )
    selected = questions.select_items(keep)
    return selected.with_items(selected.items.with_columns(split=pl.lit(name)))


def require_two_classes(questions: Questions, what: str) -> None:
    """Refuse a split in which every item has the same label on every question.

    `what` names the split in the message, such as `training split`.
    """
    if not questions.n_items:
        raise UserError(f"The {what} has no items.")
    if any(len(np.unique(votes.majority())) > 1 for votes in questions.votes.values()):
        return
    votes = next(votes for votes in questions.votes.values() if votes.n_items)
    label = votes.majority()[0]
    lacking = "negative item" if label else "positive item"
    if not votes.is_binary:
        lacking = f"label but {votes.classes[label]!r}"
    raise UserError(
        f"The {what} has no {lacking} among its {votes.n_items:,} items. Two classes are needed."
    )


def as_trained(questions: Questions, tasks: dict[str, Task]) -> Questions:
    """Return the labels with their classes numbered as those of a model's `tasks` are."""
    if set(questions.votes) != set(tasks):
        raise UserError(
            f"The model answers {listed(filter(None, tasks)) or 'one question'}, and these labels "
            f"answer {listed(filter(None, questions.votes)) or 'one question'}."
        )
    renumbered = {}
    for name, task in tasks.items():
        votes = questions.votes[name]
        if not set(votes.classes) <= set(task.classes):
            raise UserError(
                f"The model's classes are {listed(task.classes)}, and these labels have "
                f"{listed(votes.classes)}. Read them with the `positive` or `grades` of training."
            )
        renumbered[name] = votes.with_classes(task.classes, ordered=task.ordered)
    return Questions.of(renumbered)
