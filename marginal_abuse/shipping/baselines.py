"""Score the test items with what `--against` names: another run, a bundle, or a file of scores."""

import logging
import os
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from marginal_abuse.data.annotations import text_inputs
from marginal_abuse.data.history import History, require_history
from marginal_abuse.errors import UserError
from marginal_abuse.evaluation.against import Rival
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.runs import RunFolder
from marginal_abuse.serving import Scorer
from marginal_abuse.serving.bundle import MANIFEST
from marginal_abuse.shipping.external_scores import MatchedModel
from marginal_abuse.shipping.run_predictions import as_shipped, current_evaluation, load_split
from marginal_abuse.shipping.score_files import ScoreFile
from marginal_abuse.tasks import dotted

logger = logging.getLogger(__name__)


def load_rivals(given: Any, test: Predictions, unseen: bool = False) -> dict[str, Rival]:
    """Return the other scorer's scores for the test items, by each decision that both have."""
    if given is None:
        return {}
    if isinstance(given, str | os.PathLike) and RunFolder.of(given).path.is_dir():
        return _of_model(RunFolder.of(given), test, unseen)
    return _of_file(ScoreFile(given, test.tasks, test.context), test.table)


class _TestedRun:
    """A run as an `ItemScorer` that needs its checkpoint only for texts outside its test split."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        [self._test] = as_shipped(run, [load_split(run, "test")])
        self.tasks, self.context = self._test.tasks, self._test.context
        self.frozen = self._test.metadata.get("frozen")

    @cached_property
    def history(self) -> History | None:
        history = History.of_run(
            self._run, {"fingerprint": self._test.metadata.get("data_fingerprint")}
        )
        return self._scorer.history if history is None and self._run.best.is_file() else history

    def rows_of(self, items: pl.DataFrame) -> pl.Series:
        """Return each item's row in the run's test predictions, or null."""
        tested = text_inputs(self._test.inputs(), self.context)
        rows = {parts: row for row, parts in enumerate(tested)}
        return pl.Series([*map(rows.get, text_inputs(items, self.context))], dtype=pl.Int64)

    def predict(self, items: pl.DataFrame) -> pl.DataFrame:
        rows = self.rows_of(items)
        table = self._test.table.select(pl.selectors.float().gather(rows))
        if not rows.has_nulls() or not self._run.best.is_file():
            return table
        logger.info(f"Scoring {rows.null_count():,} test items with {self._run}.")
        new, places = self._scorer.predict(items.filter(rows.is_null())), rows.is_null().arg_true()
        return pl.DataFrame([table[c.name].scatter(places, c) for c in new if c.name in table])

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer.load(self._run, device="auto")


def _of_file(file: ScoreFile, items: pl.DataFrame) -> dict[str, Rival]:
    table, rivals = file.predict(items), {}
    for decision, column in file.columns.items():
        scores, notes = table[dotted(decision, "score")].to_numpy(), column.scale_notes()
        values, flagged = np.unique(scores[~np.isnan(scores)]), None
        if len(values) == 2:
            flagged = scores == values[1]
            notes.append(
                f"{file.name} only answers yes or no, so it cannot rank items, which lowers its "
                "AUCs. Its precision and recall are the fairer comparison."
            )
        # One wrong score of exactly 0 or 1, as rounding makes, would be most of a cross-entropy.
        is_soft = bool(column.full_marks and values[0] > 0 and values[-1] < 1)
        probabilities = is_soft and not file.matches[decision].ranking
        rivals[decision] = Rival(file.name, scores, flagged, probabilities, notes=notes)
    return rivals


def _of_model(folder: RunFolder, test: Predictions, unseen: bool) -> dict[str, Rival]:
    name, is_bundle = folder.name, (folder.path / MANIFEST).is_file()
    scorer: _TestedRun | Scorer
    if folder.predictions("test").is_file():
        scorer = _TestedRun(folder)
    elif is_bundle or folder.best.is_file():
        scorer = Scorer.load(folder, device="auto")
    else:
        raise UserError(
            f"{folder} is neither a run nor a bundle. --against takes a folder that `fit` or "
            "`export` wrote, or a file with the columns `item` and `score`."
        )
    model = MatchedModel(name, scorer, test.tasks, test.table.columns)
    items, notes = test.inputs(model.context), []
    # Whatever else a run has seen, the items of its own test split are fair.
    tested = scorer.rows_of(items).is_not_null() if isinstance(scorer, _TestedRun) else pl.Series()
    if not unseen and tested.sum() and model.history is None:
        used, fair = np.zeros(len(test), dtype=bool), tested.to_numpy()
        if not fair.all():
            notes.append(
                f"The label file of {name} has changed or moved, so its training items are "
                "unknown. Only items in its own test split are compared."
            )
    else:
        used = require_history(model.history, folder, unseen).used(items, model.context)
        fair = ~used
    cannot = f"{folder} cannot be compared on any of the {len(test):,} test items."
    if not fair.any():
        raise UserError(f"{cannot} It was trained or validated on all of them.")
    table = model.predict(items, fair)
    if np.isnan(table.to_numpy()).all():
        raise UserError(f"{cannot} It has no {folder.best.name} to score them with.")
    if isinstance(scorer, _TestedRun) and scorer.frozen:
        notes.append(f"{name} is a preview, with a frozen encoder.")

    certified: Any = scorer if is_bundle else None  # a run has thresholds once it is evaluated
    if folder.evaluation.is_file():
        certified = current_evaluation(folder)
    rivals = {}
    for decision, match in model.matches.items():
        scores, flagged = table[dotted(decision, "score")].to_numpy(), None
        if certified and not match.ranking and certified.thresholds[match.name] is not None:
            calibrated = certified.calibrators[match.name](np.nan_to_num(scores))
            flagged = calibrated >= certified.thresholds[match.name]
        rivals[decision] = Rival(name, scores, flagged, not match.ranking, used, notes)
    return rivals
