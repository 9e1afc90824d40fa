"""Join labels that no run holds to the scores of a file or a model, ready to be evaluated.

Nothing is trained, so every item with a score can serve: to choose the threshold, or to test it.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from marginal_abuse.data import Questions, Source, assign_splits
from marginal_abuse.data.backgrounds import backgrounds_among_items
from marginal_abuse.data.history import TEST, require_history
from marginal_abuse.data.splits import keeps_own_splits, unit_names
from marginal_abuse.data.suggested_rows import NEW, apply_holdout_rules, was_suggested
from marginal_abuse.errors import UserError, listed
from marginal_abuse.evaluation import Predictions, Target
from marginal_abuse.evaluation.assessment import Assessment
from marginal_abuse.evaluation.predictions import prediction_table
from marginal_abuse.runs import RunFolder
from marginal_abuse.serving import Scorer
from marginal_abuse.shipping.run_predictions import gold_counts
from marginal_abuse.shipping.score_files import ScoreColumn, ScoreFile, wanted_columns
from marginal_abuse.shipping.scorers import MatchedModel
from marginal_abuse.stats.calibration import Calibrator
from marginal_abuse.tasks import Binary, Task, dotted

logger = logging.getLogger(__name__)

_ROW = " row"  # a column of items: their row of scores, since splitting sorts and may rename them


def file_assessment(scores: Any, labels: Questions, source: Source) -> Assessment:
    """Return the labels with a file's scores, divided into validation and test."""
    file = ScoreFile(scores, tasks_of(labels), labels.first.context)
    return _assessment(file, labels, source, file.columns)


def model_assessment(
    folder: RunFolder, scorer: Scorer, labels: Questions, source: Source, unseen: bool
) -> Assessment:
    """Return the same with a model's scores, and without the items that shaped the model."""
    name, items = folder.name, labels.items
    model = MatchedModel(folder, scorer, tasks_of(labels), items)
    history = require_history(model.history(), name, unseen)
    used = history.used(items, scorer.context)
    if source.group:
        used |= history.split_of_group(items, source.group) < TEST
    if used.all():
        raise UserError(f"{name} was trained or validated on all {len(used):,} items.")
    notes = [
        "The threshold and the calibration were chosen afresh on these labels. They are not those "
        f"that {name} ships with, which are neither tested here nor changed."
    ]
    if used.any():
        notes.append(
            f"{used.sum():,} of the {len(used):,} labelled items were left out, because {name} was "
            "trained or validated on them."
        )
    splits = _assessment(model, labels.select_items(~used), source, {})
    return replace(splits, notes=[*splits.notes, *notes])


def tasks_of(labels: Questions) -> dict[str, Task]:
    """Return each question's kind, by its name."""
    return {name: Task.of(votes) for name, votes in labels.votes.items()}


def _assessment(
    scorer: ScoreFile | MatchedModel,
    labels: Questions,
    source: Source,
    scales: Mapping[str, ScoreColumn],
) -> Assessment:
    """Return the labelled items that have scores. `scales` has a file's columns, by our names."""
    items, kept, original = labels.items, {}, {}
    tasks, notes = _answered_questions(scorer, tasks_of(labels))
    metadata = {
        "method": f"Scores from {scorer.name}",
        "simulated": labels.first.report.simulated,
        "questions": {name: task.state() for name, task in tasks.items()},
        "context": labels.first.context,
        "backgrounds": backgrounds_among_items(labels),
        "n_gold": None if source.gold is None else gold_counts(labels, source),
        "shipped": not scales,  # a model's decisions keep their own highest windows
    }
    scores, labels = scorer.predict(items), labels.with_items(items.with_row_index(_ROW))
    for name, task in tasks.items():
        if scale := scales.get(dotted(name, "score")):
            notes += [note for note in scale.notes if note not in notes]
        absent = scores[labels.rows[name], wanted_columns({name: task})[0]].is_nan()
        kept[name] = labels.votes[name].select_items(~absent.to_numpy())
        if absent.any():
            about = f" for {name!r}" if name else ""
            notes.append(
                f"{absent.sum():,} of the {len(absent):,} labelled items have no score{about} in "
                f"{scorer.name}, and were left out."
            )
    labels = _divide(Questions.of(kept), source)
    if n_training := (labels.items["split"] == "train").sum():
        notes.append(
            f"The {n_training:,} items of the training split were left out. If the scorer was not "
            "trained on them, --split none uses every item."
        )
    parts = [labels.select_split(split) for split in ("val", "test")]
    scores = scores.fill_nan(0)  # such an item has no votes on the question either
    for name in tasks:
        if scale := scales.get(column := dotted(name, "score")):  # a file's yes/no question
            rows = [part.votes[name].items[_ROW] for part in parts]
            original[name] = scale.original(items)[np.concatenate(rows)]
            if not scale.full_marks:  # so that 0.5 and cross-entropy mean what they should
                ranks = scores[column].to_numpy()
                calibrator = Calibrator.fit(parts[0].votes[name].majority(), ranks[rows[0]])
                scores = scores.with_columns(pl.Series(column, calibrator(ranks)))
    validation, test = (Predictions(_table(p, tasks, scores, source), metadata) for p in parts)
    return Assessment(
        validation, test, Target(), original_scores=original, scale_name=scorer.name, notes=notes
    )


def _answered_questions(
    scorer: ScoreFile | MatchedModel, tasks: dict[str, Task]
) -> tuple[dict[str, Task], list[str]]:
    """Return the questions that have a score or their classes' probabilities, and any note."""
    answered, lacking = {}, {}
    for name, task in tasks.items():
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
    notes = [f"{listed(lacking)} was left out: {scorer.name} lacks {wanted}."] if lacking else []
    return answered, notes


def _table(
    part: Questions, tasks: dict[str, Task], scores: pl.DataFrame, source: Source
) -> pl.DataFrame:
    """Return the table of predictions for one split."""
    scores, items = scores[part.items[_ROW]], part.items.drop(_ROW)
    outputs, columns = {}, {"unit": unit_names(items, source)}
    for name, task in tasks.items():
        answers = scores[wanted_columns({name: task})].to_numpy()
        compact = answers[:, 0] if isinstance(task, Binary) else answers
        outputs[name] = {"row": np.arange(len(items)), "score": compact}
        columns |= scores[[dotted(name, d.name, "score") for d in task.decisions]].to_dict()
    return prediction_table(items, part, tasks, outputs, **columns)


def _divide(labels: Questions, source: Source) -> Questions:
    """Return the labels in the data's validation and test splits or, lacking those, in halves."""
    given = set(labels.items["split"]) if keeps_own_splits(labels, source) else set()
    if {"val", "test"} <= given:
        return assign_splits(labels, source)
    share = 0.5 if source.test_fraction is None else source.test_fraction
    split = source.split if {"train", "test"} <= given else "none"
    labels = assign_splits(
        labels, replace(source, split=split, val_fraction=0, test_fraction=share)
    )
    splits = labels.items["split"].replace("train", "val")
    if splits.n_unique() < 2:
        raise UserError("No item is left to test on. Give a `test_fraction` above 0.")
    logger.info("Nothing is trained, so the train items serve as validation items.")
    # What a model picked is no fair sample, so it may not choose a threshold either.
    splits = splits.set((splits == "val") & pl.Series(was_suggested(labels.items, NEW)), None)
    return apply_holdout_rules(labels.with_items(labels.items.with_columns(splits)))
