"""Score our items with a run, a bundle or a file that may call our questions by other names.

A `MatchedModel` and a `ScoreFile` can each serve in two ways. Either can be evaluated on labels,
where nothing is trained, so that every item with a score may choose the threshold or test it. Or it
can be the rival of `--against`. A model that is given no new target is retested: it keeps the
calibrators and thresholds that it ships with, and every item tests them.
"""

import logging
import os
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from marginal_abuse.data import Annotations, Questions, Source, assign_splits
from marginal_abuse.data.annotations import Mask, text_inputs, with_unique_ids
from marginal_abuse.data.backgrounds import backgrounds_among_items
from marginal_abuse.data.columns import matching_columns
from marginal_abuse.data.history import TEST, UNKNOWN, History, require_history
from marginal_abuse.data.labels import label_key
from marginal_abuse.data.loading import refuse_lost_texts
from marginal_abuse.data.splits import keeps_own_splits, unit_names
from marginal_abuse.data.suggested_rows import NEW, apply_holdout_rules, first_votes, was_suggested
from marginal_abuse.errors import UserError, listed
from marginal_abuse.evaluation import Assessment, Predictions
from marginal_abuse.evaluation.against import Rival
from marginal_abuse.evaluation.predictions import prediction_table
from marginal_abuse.runs import RunFolder
from marginal_abuse.serving import Scorer
from marginal_abuse.serving.bundle import MANIFEST
from marginal_abuse.serving.scoring import described
from marginal_abuse.shipping.probing import probing
from marginal_abuse.shipping.run_predictions import (
    as_shipped,
    current_evaluation,
    gold_counts,
    load_split,
)
from marginal_abuse.shipping.score_files import (
    Missing,
    Origin,
    ScoreFile,
    match_columns,
    wanted_columns,
)
from marginal_abuse.stats.calibration import Calibrator
from marginal_abuse.tasks import Binary, Task, dotted
from marginal_abuse.tasks.kinds import tasks_of

logger = logging.getLogger(__name__)

_ROW = " row"  # a column of items: their row of scores, since splitting sorts and may rename them


class MatchedModel:
    """A run or a bundle, asked the questions in `tasks`. It need not answer them all.

    Args:
        folder: The run or the bundle.
        model: Its `Scorer` or, to put off loading that, a run's predictions for its test split.
        tasks: Our questions.
        items: Our items, which must have the columns that it reads.

    Attributes:
        name: What to call it in messages.
        matches: Where it has each decision that it answers, by the decision's name.
    """

    def __init__(
        self,
        folder: RunFolder,
        model: Scorer | Predictions,
        tasks: dict[str, Task],
        items: pl.DataFrame,
    ) -> None:
        self._folder = folder
        self._model = model
        self.name = name = folder.name
        if "text" not in items:
            raise UserError(
                f"The labels have no texts for {name} to score. Give them with --texts."
            )
        if missing := [column for column in model.context if column not in items]:
            raise UserError(f"{name} reads the context {listed(missing)}, which these labels lack.")
        answers = wanted_columns(model.tasks)
        grades = [dotted(question, "score") for question, t in model.tasks.items() if t.ordered]
        self.matches = match_columns(answers + grades, tasks)
        if not self.matches:
            raise UserError(
                f"{name} shares no question with these labels: it gives {listed(answers)}, and "
                f"they need {listed(wanted_columns(tasks))}. If two of them mean the same, write "
                "its scores to a file with `score`, and rename the columns."
            )

    @cached_property
    def scorer(self) -> Scorer:
        """Its `Scorer`. Predictions go with the checkpoint's, since a build's may be in int8."""
        model = self._model
        return model if isinstance(model, Scorer) else Scorer.load(self._folder.best, device="auto")

    @cached_property
    def history(self) -> History | None:
        """What it has seen, if it knows that by the texts. Ids alone may have changed since."""
        history = None
        model = self._model
        if isinstance(model, Predictions):
            record = {"fingerprint": model.metadata.get("data_fingerprint")}
            history = History.of_run(self._folder, record)
        if history is None and (isinstance(model, Scorer) or self._folder.best.is_file()):
            history = self.scorer.history
        return history if history and history.knows_texts else None

    def used(self, items: pl.DataFrame, group: str | None, unseen: bool) -> Mask:
        """Return a mask of the items whose text or group the model was trained or validated on.

        An id alone does not count, since a new export often gives old ids to new items. It may do
        so with the names of groups too, and then the user says `unseen`.

        Those may not judge it. `group` names their column of groups, if any.
        """
        history = require_history(self.history, self.name, unseen)
        used = history.used(items, self._model.context)
        if unseen or not (group and matching_columns(items.columns, group)):
            return used
        related = history.split_of_group(items.with_columns(item=pl.lit("")), group) < TEST
        if count := np.sum(related & ~used):
            logger.warning(
                f"{count:,} items are left out because {self.name} was trained or validated on "
                f"others of their {group!r}. If these labels only reuse its names for other "
                "groups, add --unseen."
            )
        return used | related

    def predict(self, items: pl.DataFrame) -> pl.DataFrame:
        """Return a row of scores from 0 to 1 for each item, under our names.

        Each decision that it answers has a column `DECISION.score`, or just `score` for a lone
        yes/no question. If it gives classes' probabilities, they are in `QUESTION.p_CLASS`.
        """
        logger.info(f"Scoring {len(items):,} items with {self.name}.")
        table = self.scorer.predict(items)
        columns = dict[str, pl.Series]()
        for decision, match in self.matches.items():
            columns |= match.renamed(decision, table).to_dict()
        return pl.DataFrame(columns).select(pl.all().clip(0, 1))


# Evaluating it on labels


def file_assessment(
    scores: Any, labels: Questions, source: Source, missing: Missing | None = None, data: Any = None
) -> Assessment:
    """Return the labels with a file's scores, divided into validation and test.

    `scores` is the file's path, or a frame. `source` says how the labels were read and are split.
    `missing` says what to make of items with no score. Without it, they are refused. `data` is the
    labels' path or frame.
    """
    origin = Origin(data, source)
    file = ScoreFile(scores, tasks_of(labels), labels.items, labels.first.context, origin)
    if missing is None:
        needed = labels.rows
        if {"val", "test"} <= _given_splits(labels, source):
            is_held_out = (labels.items["split"] != "train").to_numpy()
            needed = {name: rows[is_held_out[rows]] for name, rows in needed.items()}
        file.refuse_gaps(needed)
    return _assessment(file, labels, source, [], missing)


def model_assessment(
    folder: RunFolder, scorer: Scorer, labels: Questions, source: Source, unseen: bool, retest: bool
) -> Assessment:
    """Return the labels with a model's scores, to be assessed.

    Items that the model was trained or validated on are left out.

    Args:
        folder: The run or the bundle.
        scorer: Its model.
        labels: The votes to judge it by.
        source: How they were read and are split.
        unseen: The user's word that the model never saw these items. See `MatchedModel.used`.
        retest: Whether to test what it ships with on every item. Otherwise the items are divided
            into validation and test.
    """
    name = folder.name
    notes = []
    if retest:
        bundle = scorer.calibrated()
        labels, untested = _shared_questions(name, scorer, labels)
    else:
        notes.append(
            "The threshold and the calibration were chosen afresh on these labels. They are not "
            f"those that {name} ships with, which are neither tested here nor changed."
        )
    model = MatchedModel(folder, scorer, tasks_of(labels), labels.items)
    refuse_lost_texts(labels, source)
    used = model.used(labels.items, source.group, unseen)
    if used.all():
        raise UserError(f"{name} was trained or validated on all {len(used):,} items.")
    if used.any():
        notes.append(
            f"{used.sum():,} of the {len(used):,} labelled items were left out, because {name} was "
            "trained or validated on them."
        )
    splits = _assessment(model, labels.select_items(~used), source, notes, retest=retest)
    if retest:
        splits.serious = untested
        splits.calibrators = bundle.calibrators
        splits.thresholds = bundle.thresholds
        splits.target = bundle.target
        if bundle.target.actions:
            actions = [
                {key: each[key] for key in each if key not in ("title", "verdict", "test")}
                for each in bundle.actions
                if each["decision"] in splits.test.decisions
            ]
            splits.target = replace(bundle.target, actions=actions)
        splits.test.metadata.update(
            model_id=scorer.model_id, method=f"{name} as it ships, on {scorer.backend}"
        )
    return probing(splits, model.predict, scorer.context)


def as_asked_by(tasks: dict[str, Task], labels: Questions, question: str) -> Questions:
    """Return the labels in the terms of a model's `tasks`, as far as the settings left those open.

    A lone question takes the name `question`, if the model asks that one. Plain classes that are
    among the model's become those.
    """
    asked = dict(labels.votes)
    if "" in asked and question in tasks:
        asked = {question: labels.first}
    for name, votes in asked.items():
        if name in tasks and not (votes.is_binary or votes.ordered or votes.harmless):
            asked[name] = in_classes_of(tasks[name], votes) or votes
    return Questions.of(asked)


def in_classes_of(task: Task, votes: Annotations) -> Annotations | None:
    """Return the votes with a task's classes, order and harmless one, or None if it lacks theirs.

    A class may be spelt otherwise, as `Hate` for `hate`.
    """
    known = {label_key(label): label for label in task.classes}
    try:
        votes = replace(votes, classes=tuple(known[label_key(label)] for label in votes.classes))
    except KeyError:
        return None
    return votes.with_classes(task.classes, ordered=task.ordered, harmless=task.harmless)


def _shared_questions(name: str, scorer: Scorer, labels: Questions) -> tuple[Questions, list[str]]:
    """Return the votes on the questions that a model asks in the same way, and a note on the rest.

    `name` is the model's. Its thresholds say nothing of any other question.
    """
    ours, theirs = tasks_of(labels), scorer.tasks
    if not (shared := {key: labels.votes[key] for key in ours if ours[key] == theirs.get(key)}):
        raise UserError(
            f"These labels cannot test the thresholds of {name}. It asks {described(theirs)}, and "
            f"they answer {described(ours)}. Read them as its own were read, with --label, "
            "--positive, --grades or --harmless."
        )
    rest = [key for key in theirs | ours if key not in shared]
    note = (
        f"The verdict leaves out {listed(rest, 30)}, which the model and these labels do not share."
    )
    return Questions.of(shared), [note] if rest else []


def _assessment(
    scorer: ScoreFile | MatchedModel,
    labels: Questions,
    source: Source,
    notes: list[str],
    missing: Missing | None = None,
    retest: bool = False,
) -> Assessment:
    """Return the labelled items as validation and test predictions. In a `retest`, all are tested.

    Items with no score are left out, unless `missing` is `unflagged`. Sentences that say so are
    added to `notes`, which the result holds.
    """
    picked = was_suggested(labels.items, NEW)
    if picked.all():
        raise UserError(
            f"A model picked all {len(picked):,} items that are left to judge by (their `kind` is "
            "new), so they are no fair sample. Label some that are drawn at random. If these are "
            "the answers to `monitor`'s sample, `monitor --labels` uses them."
        )
    if retest and picked.any():
        notes.append(f"{picked.sum():,} items were left out, because a model picked them.")
        labels = labels.select_items(~picked)
    tasks = _answered(scorer, labels, notes)
    kept = {}
    original = {}
    scales = {}
    if isinstance(scorer, ScoreFile):
        scales = scorer.columns
        scores = pl.DataFrame({name: column.scaled for name, column in scales.items()})
    else:
        scores = scorer.predict(labels.items)
    metadata = {
        "method": f"Scores from {scorer.name}",
        "simulated": labels.first.report.simulated,
        "questions": {name: task.state() for name, task in tasks.items()},
        "context": labels.first.context,
        "backgrounds": backgrounds_among_items(labels),
        "gold_sample": source.gold_sample,
        "shipped": True,  # each decision has a column of its own
    }
    n_gold = {} if source.gold is None else gold_counts(labels, source)
    labels = labels.with_items(labels.items.with_row_index(_ROW))
    for name, task in tasks.items():
        absent = scores[labels.rows[name], wanted_columns({name: task})[0]].is_nan()
        kept[name] = labels.votes[name]
        if absent.any():
            fate = "count as not flagged"
            if missing != "unflagged":
                kept[name] = kept[name].select_items(~absent.to_numpy())
                fate = "were left out"
            about = f" for {name!r}" if name else ""
            notes.append(
                f"{absent.sum():,} of the {len(absent):,} labelled items have no score{about} in "
                f"{scorer.name}, and {fate}."
            )
    labels = Questions.of(kept)
    if retest:
        labels = first_votes(labels)
        labels = labels.with_items(with_unique_ids(labels.items))
        parts = [labels.select_items(np.zeros(labels.n_items, bool)), labels]
    else:
        labels = _divide(labels, source)
        if n_training := (labels.items["split"] == "train").sum():
            notes.append(
                f"The {n_training:,} items of the training split were left out. If the scorer was "
                "not trained on them, --split none uses every item."
            )
        parts = [labels.select_split(split) for split in ("val", "test")]
    for name in tasks:
        if scale := scales.get(column := dotted(name, "score")):  # a file's yes/no question
            rows = [part.votes[name].items[_ROW] for part in parts]
            original[name] = scale.original[np.concatenate(rows)]
            notes += [note for note in scale.notes if note not in notes]
            if scale.is_ranking:  # so that 0.5 and cross-entropy mean what they should
                known = ~np.isnan(ranks := scale.scaled[rows[0]])
                calibrator = Calibrator.fit(parts[0].votes[name].majority()[known], ranks[known])
                scores = scores.with_columns(pl.Series(column, calibrator(scale.scaled)))
    validation, test = (Predictions(_table(p, tasks, scores, source), metadata) for p in parts)
    return Assessment(
        validation,
        test,
        n_gold=n_gold,
        original_scores=original,
        scale_name=scorer.name,
        notes=notes,
    )


def _answered(
    scorer: ScoreFile | MatchedModel, labels: Questions, notes: list[str]
) -> dict[str, Task]:
    """Return the questions that have a score or their classes' probabilities, by name.

    A sentence on the rest is added to `notes`.
    """
    answered = {}
    lacking = {}
    for name, task in tasks_of(labels).items():
        match = scorer.matches.get(dotted(name, task.decisions[0].name))
        if match and (match.classes or isinstance(task, Binary)):
            answered[name] = task
        else:
            lacking[name] = task
    wanted = listed(wanted_columns(lacking))
    if not answered:
        raise UserError(
            f"To be judged by these labels, {scorer.name} needs the columns {wanted}. To judge a "
            "single score, name the positive values with the `positive` setting."
        )
    if lacking:
        notes.append(f"{listed(lacking)} was left out: {scorer.name} lacks {wanted}.")
    return answered


def _table(
    part: Questions, tasks: dict[str, Task], scores: pl.DataFrame, source: Source
) -> pl.DataFrame:
    """Return the table of a `Predictions` for one split: its items, votes and scores.

    `part` is that split's labels. `scores` covers all splits, and an item's `_ROW` is its row
    there.
    """
    scores = scores[part.items[_ROW]]
    items = part.items.drop(_ROW)
    outputs = {}
    columns = {"unit": unit_names(items, source)}
    for name, task in tasks.items():
        answers = scores[wanted_columns({name: task})].to_numpy()
        unscored = np.isnan(answers[:, 0])
        if isinstance(task, Binary):
            compact = np.nan_to_num(answers[:, 0])
        else:
            compact = np.nan_to_num(answers, nan=1 / len(task.classes))
        outputs[name] = {"row": np.arange(len(items)), "score": compact, "unscored": unscored}
        decisions = [dotted(name, decision.name, "score") for decision in task.decisions]
        columns |= scores[decisions].fill_nan(0).to_dict()
    return prediction_table(items, part, tasks, outputs, **columns)


def _given_splits(labels: Questions, source: Source) -> set[str]:
    """Return the names of the splits that come with the labels, and that the settings keep."""
    return set(labels.items["split"]) if keeps_own_splits(labels, source) else set()


def _divide(labels: Questions, source: Source) -> Questions:
    """Return the labels in the data's validation and test splits or, lacking those, in halves."""
    given = _given_splits(labels, source)
    if {"val", "test"} <= given:
        return assign_splits(labels, source)
    share = 0.5 if source.test_fraction is None else source.test_fraction
    split = source.split if {"train", "test"} <= given else "none"
    draw = source.draw or "stratified"  # nothing is trained, so no item need stay in its half
    labels = assign_splits(
        labels, replace(source, split=split, val_fraction=0, test_fraction=share, draw=draw)
    )
    splits = labels.items["split"].replace("train", "val")
    if splits.n_unique() < 2:
        raise UserError("No item is left to test on. Give a `test_fraction` above 0.")
    logger.info("Nothing is trained, so the train items serve as validation items.")
    # What a model picked is no fair sample, so it may not choose a threshold either.
    splits = splits.set((splits == "val") & pl.Series(was_suggested(labels.items, NEW)), None)
    return apply_holdout_rules(labels.with_items(labels.items.with_columns(splits)))


# Comparing with it


def load_rivals(
    given: Any,
    test: Predictions,
    group: str | None = None,
    unseen: bool = False,
    missing: Missing | None = None,
    origin: Origin | None = None,
) -> dict[str, Rival]:
    """Return another scorer's scores for the test items, by each decision that both have.

    Args:
        given: A run, a bundle, or a file or frame of scores.
        test: Our predictions for the test items.
        group: The column by which those items were split from the rest.
        unseen: The user's word that the model never saw these items. See `MatchedModel.used`.
        missing: What to make of items that a file has no score for. Without it, they are refused.
        origin: Where the items' labels come from.
    """
    if isinstance(given, str | os.PathLike) and RunFolder.of(given).path.is_dir():
        return _model_rivals(RunFolder.of(given), test, group, unseen)
    file = ScoreFile(given, test.tasks, test.table, test.context, origin)
    rivals = {}
    none = np.zeros(len(test), dtype=bool)
    if missing is None:
        file.refuse_gaps({name: test.answered(name) for name in test.tasks})
    for decision, match in file.matches.items():
        column = file.columns[dotted(decision, "score")]
        scores = column.scaled
        notes = column.notes
        if missing == "unflagged" and (count := np.isnan(scores).sum()):
            scores = np.nan_to_num(scores)
            notes.append(f"{count:,} test items have no score in {file.name}, and count as 0.")
        values = np.unique(scores[~np.isnan(scores)])
        flagged = None
        if len(values) == 2:
            flagged = scores == values[1]
            notes.append(
                f"{file.name} only answers yes or no, so it cannot rank items, which lowers its "
                "AUCs. Its precision and recall are the fairer comparison."
            )
        # One wrong score of exactly 0 or 1, as rounding makes, would be most of a cross-entropy.
        is_soft = not column.is_ranking and values[0] > 0 and values[-1] < 1
        rivals[decision] = Rival(
            file.name, scores, flagged, is_soft and not match.ranking, none, notes
        )
    return rivals


def _model_rivals(
    folder: RunFolder, test: Predictions, group: str | None, unseen: bool
) -> dict[str, Rival]:
    """Return what `load_rivals` does, for a run or a bundle.

    A run's stored scores serve wherever it has them, but in a retest it scores as it ships too.
    """
    name = folder.name
    stored = None
    notes = []
    is_bundle = (folder.path / MANIFEST).is_file()
    can_score = is_bundle or folder.best.is_file()
    if folder.predictions("test").is_file() and not (can_score and test.metadata.get("model_id")):
        [stored] = as_shipped(folder, load_split(folder, "test"))
    elif not can_score:
        raise UserError(
            f"{folder} is neither a run nor a bundle. --against takes a folder that `fit` or "
            "`export` wrote, or a file with the columns `item` and `score`."
        )
    source = stored or Scorer.load(folder, device="auto")
    model = MatchedModel(folder, source, test.tasks, test.table)
    items = test.table.with_columns(test.inputs(source.context))
    stored_inputs = text_inputs(stored.inputs(), source.context) if stored else []
    row_of = {inputs: row for row, inputs in enumerate(stored_inputs)}
    rows = np.array([row_of.get(inputs, -1) for inputs in text_inputs(items, source.context)])
    tested = rows >= 0
    if model.history is None and tested.any() and not unseen:
        # Whatever else it has seen, its test items are fair.
        used = np.zeros_like(tested)
        fair = tested
        if not fair.all():
            notes.append(
                f"The label file of {name} has changed or moved, so its training items are "
                "unknown. Only items in its own test split are compared."
            )
    else:
        used = model.used(items, group, unseen)
        if stored and stored.is_out_of_fold:
            used &= ~tested
        fair = ~used
    if not (fair & (tested | can_score)).any():
        why = "It was trained or validated on all of them."
        if fair.any():
            why = "It has no best.ckpt to score them with."
        raise UserError(
            f"{folder} cannot be compared on any of the {len(test):,} test items. {why}"
        )
    if stored and stored.metadata.get("frozen"):
        notes.append(f"{name} is a preview, with a frozen encoder.")

    new = fair & ~tested
    scored = model.predict(items.filter(new)) if can_score and new.any() else None
    certified = None
    if is_bundle or folder.evaluation.is_file():  # a run has thresholds once it is evaluated
        certified = current_evaluation(folder) if stored else model.scorer.calibrated()
    history = model.history
    # Release 0.1's used.parquet lacks the test items.
    unknown = (history.split_of(items, source.context) == UNKNOWN) & ~tested if history else None
    rivals = {}
    for decision, match in model.matches.items():
        scores = np.full(len(test), np.nan)
        flagged = None
        if stored:
            scores[fair & tested] = match.scores(stored.table)[rows[fair & tested]].clip(0, 1)
        if scored is not None:
            scores[new] = scored[dotted(decision, "score")]
        least = certified.thresholds.get(match.name) if certified else None
        if certified and not match.ranking and least is not None:
            flagged = certified.calibrators[match.name](np.nan_to_num(scores)) >= least
        rivals[decision] = Rival(name, scores, flagged, not match.ranking, used, notes, unknown)
    return rivals
