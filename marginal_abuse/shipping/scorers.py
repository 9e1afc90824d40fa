"""Ask our questions of a run, a bundle or a file of scores, which may call them by other names.

A `MatchedModel` and a `ScoreFile` have the same `name`, `matches` and `predict`, so either can be
evaluated on labels. `load_rivals` gives the scores of either for `--against`.
"""

import logging
import os
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from marginal_abuse.data.annotations import Ints, text_inputs
from marginal_abuse.data.history import History, require_history
from marginal_abuse.errors import UserError, listed
from marginal_abuse.evaluation.against import Rival
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.runs import RunFolder
from marginal_abuse.serving import Scorer
from marginal_abuse.serving.bundle import MANIFEST
from marginal_abuse.shipping.run_predictions import as_shipped, current_evaluation, load_split
from marginal_abuse.shipping.score_files import ScoreFile, match_columns, wanted_columns
from marginal_abuse.tasks import Task, dotted

logger = logging.getLogger(__name__)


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
        self._folder, self._model = folder, model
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
        model = self._model
        return model if isinstance(model, Scorer) else Scorer.load(self._folder, device="auto")

    def history(self) -> History | None:
        """Return what it has seen. Ids alone do not count, since they may have changed."""
        history, model = None, self._model
        if isinstance(model, Predictions):
            record = {"fingerprint": model.metadata.get("data_fingerprint")}
            history = History.of_run(self._folder, record)
        if history is None and (isinstance(model, Scorer) or self._folder.best.is_file()):
            history = self.scorer.history
        return history if history and history.knows_texts else None

    def predict(self, items: pl.DataFrame) -> pl.DataFrame:
        """Return each item's scores from 0 to 1, under our names."""
        logger.info(f"Scoring {len(items):,} items with {self.name}.")
        table, columns = self.scorer.predict(items), dict[str, pl.Series]()
        for decision, match in self.matches.items():
            columns |= match.renamed(decision, table).to_dict()
        return pl.DataFrame(columns).select(pl.all().clip(0, 1))


def load_rivals(given: Any, test: Predictions, unseen: bool = False) -> dict[str, Rival]:
    """Return another scorer's scores for the test items, by each decision that both have."""
    if isinstance(given, str | os.PathLike) and RunFolder.of(given).path.is_dir():
        return _model_rivals(RunFolder.of(given), test, unseen)
    file, rivals = ScoreFile(given, test.tasks, test.context), {}
    for decision, match in file.matches.items():
        column = file.columns[dotted(decision, "score")]
        scores, notes = column.scaled(test.table), column.notes
        values, flagged = np.unique(scores[~np.isnan(scores)]), None
        if len(values) == 2:
            flagged = scores == values[1]
            notes.append(
                f"{file.name} only answers yes or no, so it cannot rank items, which lowers its "
                "AUCs. Its precision and recall are the fairer comparison."
            )
        # One wrong score of exactly 0 or 1, as rounding makes, would be most of a cross-entropy.
        is_soft = bool(column.full_marks and values[0] > 0 and values[-1] < 1)
        rivals[decision] = Rival(
            file.name, scores, flagged, is_soft and not match.ranking, notes=notes
        )
    return rivals


def _model_rivals(folder: RunFolder, test: Predictions, unseen: bool) -> dict[str, Rival]:
    """Return a run's or a bundle's rivals. A run's stored scores serve wherever it has them."""
    name, stored, notes = folder.name, None, []
    is_bundle = (folder.path / MANIFEST).is_file()
    can_score = is_bundle or folder.best.is_file()
    if folder.predictions("test").is_file():
        [stored] = as_shipped(folder, load_split(folder, "test"))
    elif not can_score:
        raise UserError(
            f"{folder} is neither a run nor a bundle. --against takes a folder that `fit` or "
            "`export` wrote, or a file with the columns `item` and `score`."
        )
    source = stored or Scorer.load(folder, device="auto")
    model = MatchedModel(folder, source, test.tasks, test.table)
    items, history = test.inputs(source.context), model.history()
    rows = _rows_in(stored, items) if stored else np.full(len(test), -1)
    tested = rows >= 0
    if history is None and tested.any() and not unseen:
        used, fair = None, tested  # whatever else it has seen, its test items are fair
        if not fair.all():
            notes.append(
                f"The label file of {name} has changed or moved, so its training items are "
                "unknown. Only items in its own test split are compared."
            )
    else:
        used = require_history(history, folder, unseen).used(items, source.context)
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
    certified: Any = model.scorer.bundle if is_bundle else None
    if folder.evaluation.is_file():  # a run has thresholds once it is evaluated
        certified = current_evaluation(folder)
    rivals = {}
    for decision, match in model.matches.items():
        scores, flagged = np.full(len(test), np.nan), None
        if stored:
            scores[fair & tested] = match.scores(stored.table)[rows[fair & tested]].clip(0, 1)
        if scored is not None:
            scores[new] = scored[dotted(decision, "score")]
        if certified and not match.ranking and certified.thresholds[match.name] is not None:
            calibrated = certified.calibrators[match.name](np.nan_to_num(scores))
            flagged = calibrated >= certified.thresholds[match.name]
        rivals[decision] = Rival(name, scores, flagged, not match.ranking, used, notes)
    return rivals


def _rows_in(stored: Predictions, items: pl.DataFrame) -> Ints:
    """Return the row of the stored predictions that has each item's text and context, or -1."""
    known = text_inputs(stored.inputs(), stored.context)
    rows = {inputs: row for row, inputs in enumerate(known)}
    return np.array([rows.get(inputs, -1) for inputs in text_inputs(items, stored.context)])
