"""What a `Scorer` reads from a run's stored predictions and evaluation. Nothing is written.

The functions that need scores take a `Predict`. Importing this module loads no torch.

A run's evaluation is what `evaluate` wrote, with its calibrators and thresholds. A raw score is the
model's own, before calibration. A context is the columns that a model reads before each text.
"""

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from scipy.spatial import KDTree
from scipy.special import expit, logit

from marginal_abuse.data.source import Source
from marginal_abuse.errors import UserError
from marginal_abuse.evaluation import Assessment, EvaluationResult, Predictions, Target
from marginal_abuse.files import sha256
from marginal_abuse.migrations import shipped_scores
from marginal_abuse.runs import RunFolder
from marginal_abuse.serving.bundle import Bundle, Floats
from marginal_abuse.tasks import dotted

logger = logging.getLogger(__name__)

_N_SAMPLED = 64
_N_ROUNDED = 300
_HALF_PRECISION = 0.02  # the mean change in scores that a validation in bf16 explains

Predict = Callable[[pl.DataFrame, bool], pl.DataFrame]
"""`Scorer.predict`: from items, and whether to truncate long texts, to raw scores."""


def prediction_digests(run: RunFolder) -> dict[str, str]:
    """Return the SHA-256 of the validation and test predictions that the run has, by split."""
    paths = {split: run.predictions(split) for split in ("val", "test")}
    return {split: sha256(path) for split, path in paths.items() if path.is_file()}


def stored_evaluation(run: RunFolder) -> EvaluationResult | None:
    """Return what `evaluate` last wrote in the run, if anything."""
    return EvaluationResult.read(run.evaluation) if run.evaluation.is_file() else None


def run_source(run: RunFolder, **changes: Any) -> Source:
    """Return how a run read its labels, with these fields changed. It may have lost its config."""
    return Source.of(run.config if run.config.is_file() else None, **changes)


def is_current(evaluation: EvaluationResult, run: RunFolder) -> bool:
    """Return whether an evaluation was made from the predictions that the run has now."""
    return prediction_digests(run).items() <= (evaluation.predictions_sha256 or {}).items()


def load_predictions(run: RunFolder, split: str) -> Predictions:
    """Return a split's predictions, with any scores of whole texts that an old run kept apart."""
    path = run.predictions(split)
    predictions = Predictions.load(path, run_source(run).group)
    scores = shipped_scores(path)
    return predictions if scores is None else rescored(predictions, lambda *_: scores)


def scored_pooling(run: RunFolder) -> str | None:
    """Return the name of the pooling that a run was last scored with, such as `vote`, or None."""
    for split in ("val", "test"):
        with suppress(UserError):  # a file that is absent or damaged can be made again
            return Predictions.load(run.predictions(split)).metadata.get("pooling")
    if not (evaluation := stored_evaluation(run)):
        return None
    # An evaluation names its pooling only in `method`, as in "MultiLabel, vote pooling".
    named = re.search(r", (\w+) pooling$", evaluation.method or "")
    return named[1] if named else None


def rescored(
    predictions: Predictions, predict: Predict, original: Predict | None = None
) -> Predictions:
    """Return a copy of the predictions with the scores that `predict` gives to whole texts.

    Only rows that were truncated or scored in half precision change. All do if `predict` is a
    rounded copy of the model that made them, whose own is given as `original`. The column
    `truncated` becomes false, and `long_text` marks the texts past the length limit.

    A model may not score items that it learnt from. So an out-of-fold score only moves, in log
    odds, as far as the model's own does. What rounding does is measured on a sample, and each item
    moves like the sampled one that is nearest in score.
    """
    rows = np.arange(len(predictions)) if original else predictions.rows_to_rescore()
    if not len(rows):
        return predictions
    inputs = _inputs(predictions)[rows]
    names = [dotted(name, "score") for name in predictions.decisions]
    table = predictions.table.with_columns(
        pl.DataFrame(predictions.decision_scores, names, orient="row")
    )
    if predictions.is_out_of_fold:
        tried = np.arange(len(rows))
        if original:  # mostly high scores, since thresholds lie among those
            ranks = predictions.decision_scores.argsort(0).argsort(0).max(1)
            places = np.linspace(0, 1, _N_ROUNDED) ** 2 * (len(rows) - 1)
            tried = np.argsort(-ranks)[np.unique(places.astype(int))]
        before = (original or predict)(inputs[tried], not original)
        after = predict(inputs[tried], False)
        moved = {}
        for name in names:
            old, start, end = (_log_odds(part[name]) for part in (table[rows], before, after))
            like = KDTree(old[tried, None]).query(old[:, None])[1]
            like[tried] = np.arange(len(tried))
            moved[name] = expit(old + (end - start)[like])
        scores = pl.DataFrame(moved)
    else:
        scores = predict(inputs, False).drop("truncated", "n_windows")
    table = table.with_columns(table[new.name].clone().scatter(rows, new) for new in scores)
    if "truncated" in table:  # `long_text` keeps the mark, so that figures can be split by it
        table = table.with_columns(long_text=_long_texts(table), truncated=False)
    return Predictions(table, predictions.metadata | {"precision": "32-true", "shipped": True})


def _log_odds(scores: pl.Series) -> Floats:
    """Return the scores' log odds, which are finite even for 0 and 1."""
    return logit(scores.to_numpy().clip(1e-12, 1 - 1e-12))


def checked_sample(validation: Predictions, bundle: Bundle, predict: Predict) -> pl.DataFrame:
    """Check that the model gives the stored validation scores, and return the texts tried.

    They are a table of `text` and any context columns, with up to 64 rows from the shortest text to
    the longest. `predict` scores with the `bundle`. Other weights or scores raise a `UserError`.
    """
    if validation.metadata.get("weights") != bundle.record["weights"]:
        raise UserError(
            f"The run's predictions come from other weights than those of {bundle.path}. Run "
            f"`validate {bundle.path}` and `test {bundle.path}`, with the run's val and test "
            "folders as --out, and then `evaluate`."
        )
    inputs = _inputs(validation)
    order = inputs["text"].fill_null("").str.len_chars().arg_sort().to_numpy()
    rows = order[np.unique(np.linspace(0, len(order) - 1, _N_SAMPLED).astype(int))]
    if validation.is_out_of_fold:  # its scores are those of other weights
        return inputs[rows]
    stored = validation.table[rows]
    fresh = predict(inputs[rows], bool(stored["truncated"].any()))
    gaps = [
        np.abs((scores - stored[scores.name]).to_numpy()).mean()
        for scores in fresh.select(pl.selectors.float())
        if scores.name in stored
    ]
    cut_alike = _long_texts(stored).equals(fresh["truncated"] | (fresh["n_windows"] > 1))
    if not (np.max(gaps) <= _HALF_PRECISION and cut_alike):
        raise UserError(
            "The checkpoint does not give the stored validation scores, so their threshold "
            "would not hold. Run `validate` and `test` again, with no --model setting other "
            "than pooling, and with --trainer.precision 32-true."
        )
    return inputs[rows]


def calibrated(bundle: Bundle, predict: Predict) -> Bundle:
    """Return a run's bundle with the calibrators, thresholds and actions that `export` gives it.

    They are those of its evaluation, if that is current. Otherwise they are fitted on its
    validation predictions: for the evaluation's target, or for the best F1.
    """
    run = RunFolder(bundle.path.parent)
    target = Target()
    validation = None
    if run.predictions("val").is_file():
        validation = load_predictions(run, "val")
        checked_sample(validation, bundle, predict)
    if evaluation := stored_evaluation(run):
        if is_current(evaluation, run) and evaluation.weights == bundle.record["weights"]:
            return with_evaluation(bundle, evaluation)
        target = evaluation.target
        logger.warning(f"{run.evaluation} is older than the predictions, so it is not used.")
    if validation is None:
        raise UserError(
            f"{bundle.path} has no evaluation and no validation predictions, so its scores cannot "
            f"be turned into probabilities. Run: marginal-abuse evaluate {run}"
        )
    logger.info(f"Calibrating on the validation items, for {target}. `evaluate` sets a target.")
    validation = rescored(validation, predict)
    # Test items decide nothing, so one will do, and takes no time to measure.
    return with_evaluation(
        bundle,
        Assessment(validation, replace(validation, table=validation.table[:1]), target).result(),
    )


def with_evaluation(bundle: Bundle, evaluation: EvaluationResult) -> Bundle:
    """Return the bundle with the evaluation's calibrators, thresholds, actions and verdicts."""
    return replace(
        bundle,
        calibrators=evaluation.calibrators,
        thresholds=evaluation.thresholds,
        actions=evaluation.actions,
        target=evaluation.target,
        unfit=[each.name for each in evaluation.decisions if each.verdict.status == "unfit"],
        tested={each.name: each.threshold.test for each in evaluation.decisions},
    )


def _inputs(predictions: Predictions) -> pl.DataFrame:
    """Return a table of the `text` and any context columns, with a row for each scored item."""
    if "text" not in predictions.table:
        raise UserError("The predictions hold no texts. Run `validate` and `test` again.")
    return predictions.inputs()


def _long_texts(table: pl.DataFrame) -> pl.Series:
    """Return, for each row, whether its text is past the length limit, cut or not."""
    return table["long_text" if "long_text" in table else "truncated"]
