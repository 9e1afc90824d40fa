"""From labels to what a run learns from: split them, filter the raters, and make the targets.

Aggregators and filters see the training split only. Evaluation uses every rater's vote. An item
that trained a model, or chose its checkpoint, never judges that model or one that learnt from it.

A target is what the model should predict for an item. A teacher is a trained model whose scores are
the targets, and a warm start is a model that training goes on from.
"""

import inspect
import logging
import os
from dataclasses import KW_ONLY, asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import torch

from marginal_abuse.aggregation import Aggregator, MajorityVote, aggregate, hard_labels
from marginal_abuse.caching import Arrays, cached_arrays
from marginal_abuse.data import (
    Annotations,
    Questions,
    Source,
    assign_splits,
    filter_raters,
    subsample,
)
from marginal_abuse.data.annotations import SPLITS, with_unique_ids
from marginal_abuse.data.history import UNKNOWN, History, require_history
from marginal_abuse.data.labels import label_key
from marginal_abuse.data.loading import READ_AS, refuse_lost_texts
from marginal_abuse.data.readers.files import about
from marginal_abuse.data.source import SIDE_FILES, as_list
from marginal_abuse.data.splits import cross_fit_splits, keeps_own_splits, split_units
from marginal_abuse.data.suggested_rows import (
    NEW,
    apply_holdout_rules,
    was_suggested,
    with_came_later,
)
from marginal_abuse.errors import UserError, counted, listed
from marginal_abuse.files import read_json, sha256
from marginal_abuse.migrations import Stored
from marginal_abuse.models.checkpoint import Crowd, leaves, plain_values
from marginal_abuse.serving import Scorer
from marginal_abuse.tasks.kinds import Floats, Task
from marginal_abuse.training.batches import Split
from marginal_abuse.training.distillation import teach

logger = logging.getLogger(__name__)

FLAGGED = "flagged"
_PATHS = {"path", *SIDE_FILES, "teacher", "unlabelled"}


@dataclass(frozen=True)
class DataSettings:
    """The `--data.*` settings.

    Args:
        source: Where the labels are, and how to read them.
        aggregator: Makes the targets; majority vote by default. Rater heads use the votes.
        soft: Whether targets are the aggregator's probabilities, not its labels.
        batch_size: Items in a batch, on each device.
        min_rater_votes: Train only on raters with at least this many training votes.
        top_raters: Train only on this many raters, those with the most training votes.
        train_fraction: Train on this share of the training items, drawn by the run's seed.
        votes_per_item: Train on at most this many votes an item, drawn by the run's seed.
        num_workers: Loader processes. Texts are tokenised beforehand, so 0 is usually best.
        fold: `[k, K]` tests on fold k of K, counted from 0, in place of the usual splits.
        exclude_raters: The ids of raters to leave out of training, or `flagged` for those whom the
            audit flags on the training votes.
        teacher: A run or a bundle whose scores are the targets. `distil` sets it.
        unlabelled: A file of further texts for the teacher to score.
        unseen: The bundle of a warm start or a teacher never saw these items.
        normalise: Whether the model reads texts without disguises, such as look-alike letters.
        sentences: Whether a text gets the highest score of its sentences and of itself. By
            default it does, unless the readout is `native`, which is for stock transformers.
        cross_fit: Deal all but the test items into this many folds, and score each with a model of
            the others. With `fold`, train only the model that leaves that one out. `build` sets it.
    """

    source: Source
    _: KW_ONLY
    aggregator: Aggregator | None = None
    soft: bool = False
    batch_size: int = 32
    min_rater_votes: int | None = None
    top_raters: int | None = None
    train_fraction: float = 1.0
    votes_per_item: int | None = None
    num_workers: int = 0
    fold: list[int] | None = None
    exclude_raters: list[str | int] | str | None = None
    teacher: str | None = None
    unlabelled: str | None = None
    unseen: bool = False
    normalise: bool = True
    sentences: bool | None = None
    cross_fit: int = 0

    def __post_init__(self) -> None:
        if self.batch_size < 1 or self.num_workers < 0:
            raise UserError("batch_size must be at least 1, and num_workers at least 0.")
        fold = self.fold
        if fold is not None and not (len(fold) == 2 and fold[1] > 1 and 0 <= fold[0] < fold[1]):
            raise UserError(
                f"`fold` is {fold}. Give [k, K], with K at least 2 and k from 0 to K-1."
            )
        if self.unlabelled and not self.teacher:
            raise UserError(
                "Unlabelled texts need a trained model to score them first. Use `distil --texts`."
            )

    def plain(self) -> Stored:
        """Return the settings by name as JSON values, as a checkpoint stores them.

        Paths are made absolute, and `num_workers` is left out.
        """
        settings = vars(self) | {"source": _resolved(asdict(self.source.with_defaults()))}
        del settings["num_workers"]  # which suits one machine
        return plain_values(_resolved(settings))


def _resolved(settings: Stored) -> Stored:
    """Return the settings with absolute paths. The name of a data set is no path, and stays."""
    paths = {name: Path(settings[name]) for name in _PATHS if settings.get(name)}
    return settings | {name: path.resolve() for name, path in paths.items() if path.exists()}


class TrainingData(NamedTuple):
    """What one run learns from.

    Attributes:
        questions: All the labels, with their splits.
        train: The training items that pass the filters, with their targets.
        crowds: Each question's kind and training raters, by its name.
        record: What a checkpoint keeps of the data. `subject` is what a lone question is about.
            `fingerprint` is their hash, and `simulated` is true of simulated data. `history` has
            the items seen by this model and by those that it learns from, `inherited` says whether
            there are such models, and `earlier` has their `history` alone. `sides` has the answer
            that each label of a yes/no question was read as. `training` has `n_items`, `n_votes`
            and `n_raters`.
    """

    questions: Questions
    train: Split
    crowds: dict[str, Crowd]
    record: Stored


def prepare(
    settings: DataSettings, labels: Questions, seed: int, earlier: History | None, device: str
) -> TrainingData:
    """Return the split labels, the training targets and raters, and the record of the data.

    Args:
        settings: The `--data.*` settings.
        labels: The votes, as `load_questions` gives them.
        seed: Draws the sample of items and votes, if the settings ask for one.
        earlier: The history of a model that this one goes on from.
        device: Where a teacher runs.
    """
    teacher = None
    path = settings.teacher
    if path:
        teacher = Scorer.load(path, backend="torch", device=device)
        earlier = require_history(teacher.history, path, settings.unseen) | (earlier or History())
    questions = split_labels(labels, settings.source, settings.fold, earlier, settings.cross_fit)
    if was_suggested(questions.select_split("val").items).any() and not settings.source.draw:
        raise UserError(
            "All of these items came from `suggest`, and a threshold would not hold if it were set "
            "on those that a model picked. Put the earlier labels in the same folder, and give "
            "that folder. To validate on picked items anyway, add --draw stratified."
        )
    refuse_lost_texts(labels, settings.source)
    context = questions.first.context
    history = History.of(questions.items, context, settings.source.group) | (earlier or History())

    training = _training_votes(settings, questions, seed, goes_on=earlier is not None)
    if teacher:
        train = teach(teacher, training, history, settings.unlabelled, settings.cross_fit > 0)
        history |= History.of(train.items.drop("item").with_columns(split=pl.lit("train")), context)
    else:
        train = Split.of(training, {n: _targets(settings, training, n) for n in training.votes})
    assert train.questions is not None
    sizes = {name: getattr(train.questions, name) for name in ("n_items", "n_votes", "n_raters")}
    logger.info(
        "Training on {}, with {} by {}.".format(
            *map(counted, sizes.values(), ("item", "vote", "rater"))
        )
    )
    subject = labels.first.report.subject
    if (read_as := Path(settings.source.path or "").parent / READ_AS).is_file():  # a saved frame
        subject = read_json(read_as).get("subject")
    record = {
        "subject": (subject or (teacher and teacher.subject)) if "" in labels.votes else None,
        "fingerprint": questions.fingerprint,
        "simulated": questions.first.report.simulated,
        "history": _tensors(history),
        "earlier": earlier and {"history": _tensors(earlier)},
        "inherited": earlier is not None,
        "sides": {  # the answer that each label of a yes/no question was read as
            name: {label_key(label): side for label, side in votes.report.mapping.items()}
            for name, votes in questions.votes.items()
            if votes.is_binary
        },
        "training": sizes,
    }
    crowds = {name: Crowd.of(votes) for name, votes in train.questions.votes.items()}
    return TrainingData(questions, train, crowds, record)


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


def held_out(name: str, questions: Questions, has_splits: bool, record: Stored) -> Questions:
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
        f"These are not the labels that the model was trained with. Evaluating {keep.sum():,} "
        f"items, and leaving out {np.sum(~keep):,} that were not in the {name} split when it "
        "was trained."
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


def _tensors(history: History) -> dict[str, torch.Tensor]:
    """Return a history's state as a checkpoint holds it."""
    return {name: torch.tensor(hashes) for name, hashes in history.state().items()}


def _training_votes(
    settings: DataSettings, questions: Questions, seed: int, goes_on: bool
) -> Questions:
    """Return the training split's votes, after its sampling and its rater filters.

    `goes_on` says that the run learns from an earlier model. Excluding an unknown rater then only
    warns.
    """
    training = questions.select_split("train")
    kept = {}
    require_two_classes(training, "training split")
    for name, votes in training.votes.items():
        with about(name):
            kept[name] = subsample(
                votes.dealt_at_random(), settings.train_fraction, settings.votes_per_item, seed
            )

    known = set(questions.raters)
    excluded = set(as_list(settings.exclude_raters, known))
    if FLAGGED in excluded - known:
        from marginal_abuse.audit import flagged_raters

        flagged = flagged_raters(Questions.of(kept))
        who = f"{len(flagged):,} of the raters: {listed(flagged, 50)}" if flagged else "no rater"
        logger.info(f"On the training votes, the audit flags {who}.")
        excluded = excluded - {FLAGGED} | set(flagged)
    if unknown := sorted(excluded - known):
        problem = (
            f"Cannot exclude {listed(unknown)}: no rater has that id. The ids are "
            f"{listed(questions.raters)}. The word {FLAGGED} stands for those whom the audit flags."
        )
        if not goes_on:  # a rater whom an earlier run excluded may have left since
            raise UserError(problem)
        logger.warning(problem)
    if excluded:
        logger.info(
            "The excluded raters are left out of training only. Their votes still count in the "
            "validation and test labels."
        )

    for name, votes in kept.items():
        with about(name):
            kept[name] = filter_raters(
                votes, settings.min_rater_votes, settings.top_raters, excluded
            )
            if name and not kept[name].n_items:
                raise UserError("No training item has a vote.")
    training = Questions.of(kept)
    require_two_classes(training, "training split (after any sampling and rater filters)")
    return training


def _targets(settings: DataSettings, training: Questions, name: str) -> Floats:
    """Return the targets of the question called `name`, for the items with votes on it.

    They are [items] of P(yes), or [items, classes] for classes and grades. Unless `settings.soft`,
    each number is 0 or 1. A question with little to learn is refused, but among several it only
    warns.
    """
    votes = training.votes[name]
    if name:  # so that the aggregator's messages can be told apart
        logger.info(f"Question {name!r}:")
    with about(name):
        probabilities = cached_probabilities(settings.aggregator or MajorityVote(), votes)
    labels = hard_labels(probabilities, votes.ordered)
    problem = None
    if unused := np.delete(votes.classes, votes.label_index).tolist():
        problem = (
            f"No training vote is {listed(unused)}, so a model cannot "
            "learn it. Label more items, or leave it out with `skip` and from `grades`."
        )
    elif not settings.soft and labels.min() == labels.max():
        problem = f"The aggregator gave every training item the label {votes.classes[labels[0]]}."
    if problem and len(training.votes) == 1:
        raise UserError(problem)
    if problem:
        logger.warning(f"Question {name!r}: {problem}")
    targets = probabilities if settings.soft else np.eye(votes.n_classes)[labels]
    return Task.of(votes).compact(targets)


def cached_probabilities(aggregator: Aggregator, annotations: Annotations) -> Floats:
    """Return the aggregator's probabilities [items, classes], computed once and then cached.

    Its remarks and alarms are logged again when the cache answers. The key covers its code, and the
    files and folders that its settings name, so that an edit to any of them takes effect.
    """

    def compute() -> Arrays:
        """Return the aggregator's `probabilities`, and the texts of its alarms and remarks."""
        result = aggregate(aggregator, annotations)
        alarms = [alarm.message for alarm in result.alarms]
        return {"probabilities": result.probabilities, "alarms": alarms, "remarks": result.remarks}

    settings = plain_values(aggregator)
    code = getattr(inspect.getmodule(aggregator), "__file__", None)  # a notebook has no file
    files: list[Path] = []
    for _, value in leaves([settings, code]):
        if isinstance(value, str) and os.path.exists(value):  # noqa: PTH110 (Path raises on prose)
            files += filter(Path.is_file, [Path(value), *sorted(Path(value).glob("*"))])
    key = [annotations.fingerprint, settings, list(map(sha256, files))]
    arrays, reused = cached_arrays("labels", ["probabilities", "alarms", "remarks"], key, compute)
    if reused:
        logger.info("Reusing cached labels.")
        for remark in arrays["remarks"]:
            logger.info(remark)
        for alarm in arrays["alarms"]:
            logger.warning(alarm)
    return arrays["probabilities"]
