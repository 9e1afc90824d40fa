"""Get another scorer's scores for the test items: a run's, a bundle's, or those in a table."""

import logging
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from marginal_abuse.errors import UserError, listed, silenced
from marginal_abuse.evaluation.against import Rival
from marginal_abuse.evaluation.bounds import Mask
from marginal_abuse.evaluation.calibration import Calibrator
from marginal_abuse.evaluation.exposure import joined_inputs, text_keys, used_keys
from marginal_abuse.evaluation.metrics import Scores
from marginal_abuse.evaluation.predictions import Key, Predictions
from marginal_abuse.evaluation.run import get_evaluation
from marginal_abuse.evaluation.score_columns import Match, match_columns, wanted_columns
from marginal_abuse.evaluation.score_files import ScoreTable
from marginal_abuse.evaluation.shipped import load_shipped
from marginal_abuse.evaluation.summary import view_evaluations
from marginal_abuse.runs import RunFolder
from marginal_abuse.serving.backends import choose_backend
from marginal_abuse.serving.bundle import MANIFEST, Bundle
from marginal_abuse.shipping.predictions import as_shipped, raw_table
from marginal_abuse.tasks import Task, dotted

logger = logging.getLogger(__name__)


def load_rivals(given: Any, validation: Predictions, test: Predictions) -> dict[Key, Rival]:
    """Tell what `given` is, and score the test items with it on the views that both have."""
    if not isinstance(given, str | os.PathLike) or not RunFolder.of(given).path.is_dir():
        table = ScoreTable.read(given, test.context)
        return {k: _from_table(table, m, test.table) for k, m in table.matches(test.tasks).items()}
    run = RunFolder.of(given)
    if not test.has("text"):
        raise UserError(f"The labels have no texts for {run} to score. Give them with --texts.")
    if run.best.is_file() or run.predictions("test").is_file():
        return _from_run(run, validation, test)
    return _from_bundle(run.path, test)


def _from_table(table: ScoreTable, match: Match, items: pl.DataFrame) -> Rival:
    file = table.scores(match.columns, match.classes)
    scores, notes, flagged = file.squeezed(file.of(items)), file.scale_note(), None
    given = np.unique(scores[~np.isnan(scores)])
    if len(given) == 2:
        flagged = scores == given[1]
        notes.append(
            f"{file.name} only answers yes or no, so it cannot rank items, which lowers its AUCs. "
            "Its precision and recall are the fairer comparison."
        )
    # One wrong score of exactly 0 or 1, as rounding makes them, would be most of a cross-entropy.
    probabilities = bool(file.full_marks and given[0] > 0 and given[-1] < 1 and not match.ranking)
    return Rival(file.name, scores, flagged, probabilities, notes=notes)


def _from_bundle(folder: Path, test: Predictions) -> dict[Key, Rival]:
    if not (folder / MANIFEST).is_file():
        raise UserError(
            f"{folder} is neither a run nor a bundle. --against takes a folder that `fit` or "
            "`export` wrote, or a file with the columns `item` and `score`."
        )
    bundle, name, rivals = Bundle.read(folder), folder.resolve().name, {}
    backend = choose_backend(bundle, "auto", "cpu")
    bundle, context = bundle.on(backend), list(bundle.context)
    matches = _shared(name, {q: head.task for q, head in bundle.heads.items()}, context, test)
    inputs = test.inputs(context)
    table = raw_table(bundle, backend, inputs["text"], inputs if context else None)
    seen, notes = np.zeros(len(test), dtype=bool), []
    if history := bundle.history():
        seen = _among(text_keys(inputs, context), history.used())
    else:
        notes.append(
            f"{name} does not record its training items. If it was trained on some of these test "
            "items, it looks better than it is. Give its run folder to have them left out."
        )
    if seen.all():
        raise UserError(f"{folder} was trained or validated on all {len(test):,} test items.")
    for (key, match), scores in zip(matches.items(), _matched(table, matches).T, strict=True):
        flagged = None
        if not match.ranking and (threshold := bundle.thresholds[dotted(*match.key)]) is not None:
            flagged = bundle.heads[match.key[0]].calibrators[match.key[1]](scores) >= threshold
        scores[seen] = np.nan
        rivals[key] = Rival(name, scores, flagged, not match.ranking, seen, notes)
    return rivals


def _from_run(run: RunFolder, validation: Predictions, test: Predictions) -> dict[Key, Rival]:
    """Stored scores are used where there are any, so that the checkpoint may not be needed."""
    name, notes = run.path.resolve().name, []
    stored = {
        split: load_shipped(run, split)
        for split in ("val", "test")
        if run.predictions(split).is_file()
    }
    tasks, context, metadata = _describe(run, stored)
    matches = _shared(name, tasks, context, test)
    inputs, scores = test.inputs(context), np.full((len(test), len(matches)), np.nan)
    if "test" in stored:
        known = joined_inputs(stored["test"].inputs(), context)
        places = dict(zip(known, range(len(known)), strict=True))
        rows = np.array([places.get(text, -1) for text in joined_inputs(inputs, context)])
        scores[rows >= 0] = _matched(as_shipped(run, stored["test"]).table, matches)[
            rows[rows >= 0]
        ]
    keys, used = text_keys(inputs, context), used_keys(run, metadata.get("data_fingerprint"))
    seen = np.zeros(len(test), dtype=bool) if used is None else _among(keys, used)
    wanted = np.isnan(scores[:, 0]) & ~seen
    if used is None and wanted.any():
        unknown = (
            f"The label file of {name} has changed or moved, so its training items are unknown"
        )
        ours = pl.concat([text_keys(validation.inputs(context), context), keys])
        if any(_among(ours, text_keys(own.inputs(), context)).any() for own in stored.values()):
            notes.append(f"{unknown}. Only items in its own test split are compared.")
            wanted[:] = False
        else:
            notes.append(
                f"{unknown}. If it was trained on these items, it looks better than it is."
            )
    if wanted.any() and run.best.is_file():
        table = _predict(run, inputs.filter(wanted), context, metadata.get("pooling"))
        scores[wanted] = _matched(table, matches)
    scores[seen] = np.nan
    if np.isnan(scores).all():
        why = notes[0] if notes else f"It has no {run.best.name} to score them with."
        why = "It was trained or validated on all of them." if seen.all() else why
        raise UserError(f"{run} cannot be compared on any of the {len(test):,} test items. {why}")
    if metadata.get("frozen"):
        notes.append(f"{name} is a preview, with a frozen encoder.")
    views = view_evaluations(get_evaluation(run)) if run.evaluation.is_file() else {}
    return {
        key: Rival(name, own, _flags(views, match, own), not match.ranking, seen, notes)
        for (key, match), own in zip(matches.items(), scores.T, strict=True)
    }


def _shared(
    name: str, tasks: dict[str, Task], context: Sequence[str], test: Predictions
) -> dict[Key, Match]:
    """The views on which a model with these questions and this context can be compared."""
    if missing := [column for column in context if column not in test.table]:
        raise UserError(f"{name} reads the context {listed(missing)}, which these labels lack.")
    columns = [
        *wanted_columns(tasks),
        *(dotted(q, "score") for q, task in tasks.items() if task.ordered),
    ]
    if not (matches := match_columns(columns, test.tasks)):
        raise UserError(
            f"{name} shares no question with this model: it gives {listed(wanted_columns(tasks))}, "
            f"and this one gives {listed(wanted_columns(test.tasks))}. If two of them mean the "
            "same, write its scores to a file with `score`, and rename the columns."
        )
    return matches


def _matched(table: pl.DataFrame, matches: dict[Key, Match]) -> Scores:
    """A model's scores as [items, views]."""
    sums = []
    for match in matches.values():  # a view of a long text has its own highest window
        own = not match.ranking and dotted(*match.key, "score")
        sums.append(table[own] if own and own in table else table[match.columns].sum_horizontal())
    return np.column_stack(sums).clip(0, 1)


def _among(keys: pl.Series, others: pl.Series) -> Mask:
    return keys.is_in(others.implode()).to_numpy()


def _describe(
    run: RunFolder, stored: dict[str, Predictions]
) -> tuple[dict[str, Task], list[str], dict[str, Any]]:
    """A run's questions, its context and its predictions' metadata."""
    for own in reversed(stored.values()):
        return own.tasks, own.context, own.metadata
    from marginal_abuse.models.checkpoint import read_checkpoint
    from marginal_abuse.models.spec import TrainingSpec

    spec = TrainingSpec.read(read_checkpoint(run.best), max_length=0)
    return spec.tasks, list(spec.context), {"data_fingerprint": spec.data_record["fingerprint"]}


def _predict(
    run: RunFolder, items: pl.DataFrame, context: list[str], pooling: str | None
) -> pl.DataFrame:
    from marginal_abuse.training import predict

    frame = items.with_columns(pl.col("text").fill_null("")).with_row_index("item")
    settings = {"model.pooling": pooling} if pooling else None
    options: dict[str, Any] = {"settings": settings} | ({"context": context} if context else {})
    logger.info(f"Scoring {len(frame):,} test items with {run}.")
    # The other run's folder is left as it is, and the messages would describe a temporary file.
    with tempfile.TemporaryDirectory() as out, silenced("marginal_abuse"):
        predictions = predict(run, frame, out=out, **options).predictions
    return as_shipped(run, predictions).table.sort(pl.col("item").cast(pl.Int64))


def _flags(views: dict[Key, Any], match: Match, scores: Scores) -> Mask | None:
    """What a run flags at the threshold that `evaluate` gave it, if it has one."""
    view = None if match.ranking else views.get(match.key)
    if view is None or (threshold := view["threshold"]["value"]) is None:
        return None
    return Calibrator.from_state(view["calibrator"])(np.nan_to_num(scores)) >= threshold
