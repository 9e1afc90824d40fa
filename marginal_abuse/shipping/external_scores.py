"""Join labels that no run holds to the scores of a file or a model, ready to be evaluated."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from marginal_abuse.data import Questions, Source, assign_splits
from marginal_abuse.data.backgrounds import backgrounds_among_items
from marginal_abuse.data.history import TEST, History, require_history
from marginal_abuse.data.splits import keeps_own_splits, unit_names
from marginal_abuse.data.suggested_rows import NEW, apply_holdout_rules, was_suggested
from marginal_abuse.errors import UserError, listed
from marginal_abuse.evaluation.predictions import Predictions, prediction_table
from marginal_abuse.serving import Scorer
from marginal_abuse.shipping.run_predictions import counted_gold
from marginal_abuse.shipping.score_files import ScoreFile, match_columns, wanted_columns
from marginal_abuse.stats.calibration import Calibrator
from marginal_abuse.stats.metrics import Scores
from marginal_abuse.tasks import Binary, Task, dotted

logger = logging.getLogger(__name__)

_ROW = " row"  # of the labels as they were given, since splitting sorts and may rename items


class MatchedModel:
    """A run or a bundle, as an `ItemScorer` for questions that may not be quite its own.

    Attributes:
        name: What to call it in messages.
        tasks: The questions that it is asked. It need not answer them all.
        context: The columns that it reads beside the text.
        matches: Where it has each decision that it answers, by the decision's name.
    """

    def __init__(
        self, name: str, scorer: Scorer, tasks: dict[str, Task], columns: Collection[str]
    ) -> None:
        """Refuse a model that shares no question, or reads more than the items' `columns`."""
        self.name, self.tasks, self.context, self._scorer = name, tasks, scorer.context, scorer
        if "text" not in columns:
            raise UserError(
                f"The labels have no texts for {name} to score. Give them with --texts."
            )
        if missing := [column for column in self.context if column not in columns]:
            raise UserError(f"{name} reads the context {listed(missing)}, which these labels lack.")
        answers = wanted_columns(scorer.tasks)
        grades = [dotted(question, "score") for question, t in scorer.tasks.items() if t.ordered]
        self.matches = match_columns(answers + grades, tasks)
        if not self.matches:
            raise UserError(
                f"{name} shares no question with these labels: it gives {listed(answers)}, and "
                f"they need {listed(wanted_columns(tasks))}. If two of them mean the same, write "
                "its scores to a file with `score`, and rename the columns."
            )

    @property
    def history(self) -> History | None:
        """What it has seen. A history of ids alone does not count, since ids may have changed."""
        history = self._scorer.history
        return history if history and history.knows_texts else None

    def predict(self, items: pl.DataFrame, wanted: NDArray[np.bool_] | None = None) -> pl.DataFrame:
        """Return the scores under our names. Items that are not `wanted` get NaN."""
        rows = np.arange(len(items)) if wanted is None else np.flatnonzero(wanted)
        table, columns = self._scorer.predict(items[rows]), {}
        for decision, match in self.matches.items():
            # In a long text, each decision has its own highest window.
            highest = dotted(match.name, "score")
            parts = [highest] if highest in table else match.columns
            columns[dotted(decision, "score")] = table[parts].sum_horizontal(ignore_nulls=False)
            columns |= {ours: table[theirs] for ours, theirs in match.classes.items()}
        scores = np.full((len(items), len(columns)), np.nan)
        scores[rows] = pl.DataFrame(columns).to_numpy().clip(0, 1)
        return pl.DataFrame(scores, list(columns), orient="row")


@dataclass(frozen=True, eq=False)
class ScoredLabels:
    """Labelled items with their scores, divided into validation and test.

    Attributes:
        validation: The items that choose the threshold.
        test: The items that measure it.
        original: For each yes/no question, the scores of both on a file's own scale.
        notes: What was left out, and what was made of the scale.
    """

    validation: Predictions
    test: Predictions
    original: dict[str, Scores]
    notes: list[str]

    @classmethod
    def of(
        cls,
        scorer: ScoreFile | MatchedModel,
        labels: Questions,
        source: Source,
        gold: Any = None,
        used: NDArray[np.bool_] | None = None,
    ) -> "ScoredLabels":
        """Return the labels with their scores, but for the items that the scorer has `used`.

        Nothing is trained, so every item with a score can be of use.
        """
        gold, n_gold = source.gold if gold is None else gold, None
        if gold is not None:
            labels, n_gold = counted_gold(labels, gold, source)
        tasks, notes = _answered_questions(scorer)
        private = backgrounds_among_items(labels)
        labels = labels if used is None else labels.select_items(~used)
        items, scores, scored = labels.items, scorer.predict(labels.items), {}
        labels = labels.with_items(items.with_row_index(_ROW))
        columns = scorer.columns if isinstance(scorer, ScoreFile) else {}
        for name, task in tasks.items():
            answers = scores[wanted_columns({name: task})].to_numpy()[labels.rows[name]]
            kept = ~np.isnan(answers).any(axis=1)
            scored[name] = labels.votes[name].select_items(kept)
            if name in columns:
                notes += [note for note in columns[name].scale_notes() if note not in notes]
            if not kept.all():
                about = f" for {name!r}" if name else ""
                notes.append(
                    f"{np.sum(~kept):,} of the {len(kept):,} labelled items have no score{about} "
                    f"in {scorer.name}, and were left out."
                )
        labels = _divide(Questions.of(scored), source)
        if n_training := (labels.items["split"] == "train").sum():
            notes.append(
                f"The {n_training:,} items of the training split were left out. If the scorer was "
                "not trained on them, --split none uses every item."
            )
        parts, original = [labels.select_split(split) for split in ("val", "test")], {}
        scores = scores.fill_nan(0)  # such an item has no votes on the question either
        for name in tasks.keys() & columns.keys():  # a file's yes/no questions
            rows = [part.votes[name].items[_ROW] for part in parts]
            original[name] = columns[name].of(items)[np.concatenate(rows)]
            if not columns[name].full_marks:  # so that 0.5 and cross-entropy mean what they should
                ranks = scores[dotted(name, "score")]
                fitted = Calibrator.fit(parts[0].votes[name].majority(), ranks[rows[0]].to_numpy())
                scores = scores.with_columns(pl.Series(ranks.name, fitted(ranks.to_numpy())))
        metadata: dict[str, Any] = {
            "method": f"Scores from {scorer.name}",
            "simulated": labels.first.report.simulated,
            "questions": {name: task.state() for name, task in tasks.items()},
            "context": list(labels.first.context),
            "backgrounds": private,
            "n_gold": n_gold,
            "shipped": not columns,  # a model's decisions keep their own highest windows
        }
        validation, test = (Predictions(_table(p, tasks, scores, source), metadata) for p in parts)
        return cls(validation, test, original, notes)

    @classmethod
    def of_model(
        cls,
        name: str,
        scorer: Scorer,
        labels: Questions,
        source: Source,
        gold: Any,
        unseen: bool,
    ) -> "ScoredLabels":
        """Return the labels with a model's scores, without the items that shaped the model."""
        items = labels.items
        model = MatchedModel(name, scorer, tasks_of(labels), items.columns)
        history = require_history(model.history, name, unseen)
        used = history.used(items, model.context)
        if source.group:
            used |= history.split_of_group(items, source.group) < TEST
        if used.all():
            raise UserError(f"{name} was trained or validated on all {len(used):,} items.")
        logger.info(f"Scoring {(~used).sum():,} items with {name}.")
        scored = cls.of(model, labels, source, gold, used)
        scored.notes.append(
            "The threshold and the calibration were chosen afresh on these labels. They are not "
            f"those that {name} ships with, which are neither tested here nor changed."
        )
        if used.any():
            scored.notes.append(
                f"{used.sum():,} of the {len(used):,} labelled items were left out, because "
                f"{name} was trained or validated on them."
            )
        return scored


def tasks_of(labels: Questions) -> dict[str, Task]:
    """Return each question's kind, by its name."""
    return {name: Task.of(votes) for name, votes in labels.votes.items()}


def _answered_questions(scorer: ScoreFile | MatchedModel) -> tuple[dict[str, Task], list[str]]:
    """Return the questions that have a score or their classes' probabilities, and any note."""
    answered, lacking = {}, {}
    for name, task in scorer.tasks.items():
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
    outputs: dict[str, Any] = {}
    for name, task in tasks.items():
        answers = scores[wanted_columns({name: task})].to_numpy()
        outputs[name] = {"row": np.arange(len(items)), "score": answers}
        if isinstance(task, Binary):
            outputs[name]["score"] = answers[:, 0]
        else:
            for column in (dotted(decision.name, "score") for decision in task.decisions):
                outputs[name][column] = scores[dotted(name, column)].to_numpy()
    return prediction_table(items, part, tasks, outputs, unit=unit_names(items, source))


def _divide(labels: Questions, source: Source) -> Questions:
    """Return the labels in their own validation and test splits or, lacking those, in halves."""
    own = set(labels.items["split"].unique()) if keeps_own_splits(labels, source) else set()
    if {"val", "test"} <= own:
        return assign_splits(labels, source)
    share = 0.5 if source.test_fraction is None else source.test_fraction
    split = source.split if {"train", "test"} <= own else "none"
    labels = assign_splits(
        labels, replace(source, split=split, val_fraction=0, test_fraction=share)
    )
    if labels.items["split"].n_unique() < 2:
        raise UserError("No item is left to test on. Give a `test_fraction` above 0.")
    labels = labels.select_items(
        ~was_suggested(labels.items, NEW) | (labels.items["split"] != "train").to_numpy()
    )
    logger.info("Nothing is trained, so the train items serve as validation items.")
    return apply_holdout_rules(
        labels.with_items(labels.items.with_columns(pl.col("split").replace("train", "val")))
    )
