"""The scores that a run is judged on. Torch is imported only if there are any to make."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from marginal_abuse.errors import UserError, silenced
from marginal_abuse.evaluation.calibration import Calibrator
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.evaluation.run import SPLIT_COMMANDS, load_pair, scored_pooling
from marginal_abuse.evaluation.shipped import ROW, rows_to_rescore, save_shipped, with_scores
from marginal_abuse.runs import RunFolder
from marginal_abuse.serving import Scorer
from marginal_abuse.serving.bundle import Bundle
from marginal_abuse.tasks import dotted

logger = logging.getLogger(__name__)


def complete_predictions(run: RunFolder) -> None:
    """Run `validate` and `test` where they have not run, with the pooling of the one that has."""
    present = [split for split in SPLIT_COMMANDS if run.predictions(split).is_file()]
    if len(present) == len(SPLIT_COMMANDS) or not run.best.is_file():
        return
    from marginal_abuse import training

    settings = {"model.pooling": pooling} if (pooling := scored_pooling(run)) else {}
    for number, split in enumerate(name for name in SPLIT_COMMANDS if name not in present):
        logger.info("%s has no %s predictions. Running `%s`.", run, split, SPLIT_COMMANDS[split])
        with silenced("marginal_abuse.data") if number else nullcontext():  # the same labels again
            getattr(training, SPLIT_COMMANDS[split])(run, settings=settings)


def complete_shipped(run: RunFolder, bundle: Bundle | None = None) -> None:
    """Store the bundle's scores for the items on which it differs from the run's predictions.

    Without a `bundle`, one is made for the purpose, if the run can be exported.
    """
    splits = dict(zip(SPLIT_COMMANDS, load_pair(run), strict=True))
    if not (count := sum(len(rows_to_rescore(own)) for own in splits.values())):
        return
    logger.info("Scoring %s texts again as a bundle does: whole, and in float32.", f"{count:,}")
    with _bundle_of(run, splits["val"], bundle) as found:
        for split, own in splits.items():
            if found and len(rows := rows_to_rescore(own)):
                save_shipped(run, split, bundle_scores(found, "torch", own, rows))


def as_shipped(run: RunFolder, predictions: Predictions) -> Predictions:
    """Some of a run's predictions as its bundle would make them. Nothing is stored."""
    if not len(rows := rows_to_rescore(predictions)):
        return predictions
    with _bundle_of(run, predictions) as bundle:
        if bundle is None:
            return predictions
        return with_scores(predictions, bundle_scores(bundle, "torch", predictions, rows))


def bundle_scores(
    bundle: Bundle, backend: str, predictions: Predictions, rows: NDArray[np.int64] | None = None
) -> pl.DataFrame:
    """What `with_scores` takes: a bundle's scores for some items, by default for all."""
    rows = np.arange(len(predictions)) if rows is None else rows
    inputs = model_inputs(replace(predictions, table=predictions.table[rows]))
    return raw_table(bundle, backend, *inputs).with_columns(pl.Series(ROW, rows))


def raw_table(bundle: Bundle, backend: str, texts: pl.Series, contexts: Any) -> pl.DataFrame:
    """A bundle's scores before calibration, with `<view>.score` for each named view."""
    heads = {
        name: replace(head, calibrators=dict.fromkeys(head.calibrators, Calibrator()))
        for name, head in bundle.heads.items()
    }
    plain = replace(bundle, heads=heads, int8_heads={})  # whose `probability` is a view's score
    table = Scorer(plain, backend, _device(backend), 32, "windows", None).table(texts, contexts)
    columns: dict[str, pl.Series] = {}
    for question, head in heads.items():
        names = (
            dotted(question, name) for name in head.task.columns(np.eye(len(head.task.classes)))
        )
        columns |= {name: table[name] for name in names}
        views = (dotted(question, view.name) for view in head.task.views if view.name)
        columns |= {f"{name}.score": table[f"{name}.probability"] for name in views}
    return pl.DataFrame(columns)


def model_inputs(validation: Predictions) -> tuple[pl.Series, dict[str, pl.Series] | None]:
    """The texts and contexts that were scored, as `Scorer.table` takes them."""
    if "text" not in validation.table:
        raise UserError("The validation predictions hold no texts. Run `validate` again.")
    table = validation.inputs()
    return table["text"], table.drop("text").to_dict() or None


@contextmanager
def _bundle_of(
    run: RunFolder, predictions: Predictions, given: Bundle | None = None
) -> Iterator[Bundle | None]:
    if given or not run.best.is_file():
        yield given
        return
    from marginal_abuse.shipping.bundling import Draft

    with tempfile.TemporaryDirectory() as folder:
        try:
            bundle = Draft.of(run, predictions).write(Path(folder))
        except UserError as error:  # the run can still be evaluated, though it cannot be exported
            logger.warning("The checkpoint's own scores are used. %s", error)
            bundle = None
        yield bundle


def _device(backend: str) -> str:
    if backend != "torch":
        return "cpu"
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"
