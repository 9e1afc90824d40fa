"""Labels and scores from outside a run, as the `Predictions` that an evaluation needs."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from marginal_abuse.data import Questions, Source, assign_splits
from marginal_abuse.data.backgrounds import backgrounds_among_items
from marginal_abuse.data.marks import NEW
from marginal_abuse.data.placing import marked, settled
from marginal_abuse.data.splits import keeps_own_splits, unit_names
from marginal_abuse.errors import UserError, listed
from marginal_abuse.evaluation.calibration import Calibrator
from marginal_abuse.evaluation.experts import counted_gold
from marginal_abuse.evaluation.metrics import Scores
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.evaluation.score_columns import Match, wanted_columns
from marginal_abuse.evaluation.score_files import ScoreFile, ScoreTable
from marginal_abuse.evaluation.tabulate import prediction_table
from marginal_abuse.tasks import Binary, Task

logger = logging.getLogger(__name__)

_ROW = " row"  # of the labels as they were given, since splitting sorts and may rename items


@dataclass(frozen=True, eq=False)
class ScoredLabels:
    """Labelled items with a file's scores, divided into validation and test.

    Attributes:
        validation: The items that choose the threshold.
        test: The items that measure it.
        original: For each yes/no question, the scores of both on the file's own scale.
        notes: What was left out, and what was made of the scale.
    """

    validation: Predictions
    test: Predictions
    original: dict[str, Scores]
    notes: list[str]

    @classmethod
    def of(
        cls, table: ScoreTable, labels: Questions, source: Source, gold: Any = None
    ) -> "ScoredLabels":
        """Join by item id. Nothing is trained, so every item with a score can be of use."""
        gold, n_gold = source.gold if gold is None else gold, None
        if gold is not None:
            labels, n_gold = counted_gold(labels, gold, source)
        tasks, files, notes = _questions(table, labels)
        private = backgrounds_among_items(labels)
        scores = {n: np.column_stack([f.of(labels.items) for f in own]) for n, own in files.items()}
        labels, scored = labels.with_items(labels.items.with_row_index(_ROW)), {}
        for name, own in scores.items():
            votes, kept = labels.votes[name], ~np.isnan(own[labels.rows[name]].sum(axis=1))
            scored[name], about = votes.select_items(kept), f" for {name!r}" if name else ""
            notes += [note for note in files[name][0].scale_note() if note not in notes]
            if not kept.all():
                notes.append(
                    f"{np.sum(~kept):,} of the {len(kept):,} labelled items have no score{about} "
                    f"in {table.name}, and were left out."
                )
        labels = _divide(Questions.of(scored), source)
        if n_training := (labels.items["split"] == "train").sum():
            notes.append(
                f"The {n_training:,} items of the training split were left out. If the scorer was "
                "not trained on them, --split none uses every item."
            )
        parts, original = [labels.select_split(split) for split in ("val", "test")], {}
        for name, task in tasks.items():
            own = scores[name]
            if isinstance(task, Binary):
                [file], rows = files[name], [part.votes[name].items[_ROW] for part in parts]
                original[name], own = own[np.concatenate(rows), 0], file.squeezed(own[:, 0])
                if not file.full_marks:  # so that 0.5 and cross-entropy mean what they usually do
                    fitted = Calibrator.fit(parts[0].votes[name].majority(), own[rows[0]])
                    own = fitted(np.nan_to_num(own))
            scores[name] = np.nan_to_num(own)  # such an item has no votes on the question either
        metadata: dict[str, Any] = {
            "method": f"Scores from {table.name}",
            "simulated": labels.first.report.simulated,
            "questions": {name: task.state() for name, task in tasks.items()},
            "context": list(labels.first.context),
            "backgrounds": private,
            "n_gold": n_gold,
        }
        validation, test = (Predictions(_table(p, tasks, scores, source), metadata) for p in parts)
        return cls(validation, test, original, notes)

    def original_threshold(self, question: str, evaluation: dict[str, Any]) -> float | None:
        """The lowest score, on the file's own scale, that a yes/no question's threshold flags."""
        if (value := evaluation["threshold"]["value"]) is None:
            return None
        scores = [part.question(question).scores for part in (self.validation, self.test)]
        flagged = Calibrator.from_state(evaluation["calibrator"])(np.concatenate(scores)) >= value
        return float(self.original[question][flagged].min())


def _questions(
    table: ScoreTable, labels: Questions
) -> tuple[dict[str, Task], dict[str, list[ScoreFile]], list[str]]:
    """The questions that the table answers, each with its score or its classes' probabilities."""
    tasks = {name: Task.of(own) for name, own in labels.votes.items()}
    matches, files = table.matches(tasks), {}
    for name, task in tasks.items():
        match: Match | None = matches.get((name, task.views[0].name))
        if match and isinstance(task, Binary):
            files[name] = [table.scores(match.columns)]
        elif match and match.classes:
            files[name] = [table.scores([column], match.classes) for column in match.classes]
    lacking = {name: task for name, task in tasks.items() if name not in files}
    wanted = listed(wanted_columns(lacking))
    if not files:
        raise UserError(
            f"To be judged by these labels, {table.name} needs the columns {wanted}. To judge a "
            "single score, name the positive values with the `positive` setting."
        )
    notes = [f"{listed(lacking)} was left out: {table.name} lacks {wanted}."] if lacking else []
    return {name: tasks[name] for name in files}, files, notes


def _table(
    part: Questions, tasks: dict[str, Task], scores: dict[str, Scores], source: Source
) -> pl.DataFrame:
    rows, items = part.items[_ROW].to_numpy(), part.items.drop(_ROW)
    outputs = {n: {"row": np.arange(len(rows)), "score": own[rows]} for n, own in scores.items()}
    return prediction_table(items, part, tasks, outputs, unit=unit_names(items, source))


def _divide(labels: Questions, source: Source) -> Questions:
    """Keep the data's own validation and test splits if it has both. Otherwise make two halves."""
    own = set(labels.items["split"].unique()) if keeps_own_splits(labels, source) else set()
    if {"val", "test"} <= own:
        return assign_splits(labels, source)
    share = 0.5 if source.test_fraction == Source().test_fraction else source.test_fraction
    split = source.split if {"train", "test"} <= own else "none"
    labels = assign_splits(
        labels, replace(source, split=split, val_fraction=0, test_fraction=share)
    )
    if labels.items["split"].n_unique() < 2:
        raise UserError("No item is left to test on. Give a `test_fraction` above 0.")
    labels = labels.select_items(
        ~marked(labels.items, NEW) | (labels.items["split"] != "train").to_numpy()
    )
    logger.info("Nothing is trained, so the train items serve as validation items.")
    return settled(
        labels.with_items(labels.items.with_columns(pl.col("split").replace("train", "val")))
    )
