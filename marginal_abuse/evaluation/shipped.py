"""Put the scores that a bundle gives in the place of a checkpoint's.

A checkpoint reads only the start of a long text, and may have run in half precision. A bundle reads
all of it, in float32 or int8. A threshold holds only for the scorer that it was chosen with.
"""

import logging

import numpy as np
import polars as pl
from numpy.typing import NDArray

from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.files import sha256
from marginal_abuse.runs import RunFolder
from marginal_abuse.tables import write_parquet
from marginal_abuse.tasks import dotted

logger = logging.getLogger(__name__)

ROW, LONG = "row", "long_text"
_MADE_FROM = "predictions_sha256"


def rows_to_rescore(predictions: Predictions) -> NDArray[np.int64]:
    """The items that a float32 bundle would score otherwise."""
    if predictions.metadata.get("precision", "32-true") not in ("32-true", "64-true"):
        return np.arange(len(predictions))
    cut = predictions.table.get_column("truncated", default=pl.Series([False]))
    return np.flatnonzero(cut.to_numpy()) if cut.dtype == pl.Boolean else np.arange(0)


def with_scores(predictions: Predictions, scores: pl.DataFrame) -> Predictions:
    """`scores` has each item's `row`, its score columns, and `<view>.score` for named views."""
    table, rows = predictions.table, scores[ROW]
    for (question, view), own in zip(predictions.views, predictions.view_scores.T, strict=True):
        if view:
            table = table.with_columns(pl.Series(dotted(question, view, "score"), own))
    table = table.with_columns(
        table[own.name].clone().scatter(rows, own) for own in scores.drop(ROW)
    )
    if "truncated" in table:
        slices = [] if LONG in table else [pl.col("truncated").alias(LONG)]
        table = table.with_columns(*slices, truncated=False)
    return Predictions(table, predictions.metadata | {"precision": "32-true", "shipped": True})


def save_shipped(run: RunFolder, split: str, scores: pl.DataFrame) -> None:
    write_parquet(scores, run.shipped(split), {_MADE_FROM: sha256(run.predictions(split))})


def load_shipped(run: RunFolder, split: str) -> Predictions:
    """A split's predictions, with the bundle's scores if they are stored and up to date."""
    predictions, path = Predictions.of_run(run, split), run.shipped(split)
    if path.is_file():
        try:
            with path.open("rb") as file:
                if pl.read_parquet_metadata(file).get(_MADE_FROM) == sha256(run.predictions(split)):
                    return with_scores(predictions, pl.read_parquet(path, glob=False))
        except pl.exceptions.PolarsError as error:
            logger.warning("Not using %s, which is damaged: %s", path, error)
    return predictions


def unlike_bundle(*splits: Predictions) -> str | None:
    """A caution, if some of these scores are not those that a bundle would give."""
    if not (count := sum(len(rows_to_rescore(own)) for own in splits)):
        return None
    return (
        f"{count:,} validation and test texts were not scored as a bundle scores them, which is "
        "whole and in float32. It may flag more texts than these figures say."
    )
