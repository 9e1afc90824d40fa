"""Make one run of several cross-fitted ones: the mean of the folds' weights, or a blend.

The folds' models start alike, so the mean of their weights scores about as their ensemble does, at
the cost of one model. It has learnt from every item.
"""

import shutil
from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from marginal_abuse.encoding.encoder import weights_hash
from marginal_abuse.evaluation import Predictions
from marginal_abuse.migrations import Stored
from marginal_abuse.models import Classifier
from marginal_abuse.models.blend import Blend
from marginal_abuse.models.checkpoint import DATA_SETTINGS, KEY, plain_values, read_checkpoint
from marginal_abuse.plugins import class_path
from marginal_abuse.runs import RunFolder
from marginal_abuse.stats.metrics import class_losses
from marginal_abuse.tasks.pooling import sharpened
from marginal_abuse.training.checkpoints import AtomicIO


def average_folds(folds: Sequence[RunFolder], run: RunFolder) -> None:
    """Write a run with the mean of the folds' weights, and their validation predictions."""
    checkpoint = read_checkpoint(folds[0].best)
    means = checkpoint["state_dict"]
    for count, fold in enumerate(folds[1:], 2):
        checkpoint[DATA_SETTINGS]["fold"] = None
        for name, weights in read_checkpoint(fold.best)["state_dict"].items():
            if weights.is_floating_point():
                means[name] = means[name].lerp(weights, 1 / count)
    parts = [Predictions.load(fold.predictions("val")) for fold in folds]
    table = pl.concat((part.table for part in parts), how="diagonal")
    table = table.with_columns(pl.col("^long_text$").fill_null(False))
    _write(checkpoint, Predictions(table, parts[0].metadata), folds[0], run)


def blend(members: Mapping[RunFolder, float], validation: Predictions, run: RunFolder) -> None:
    """Write a run with the blend of some runs, which have these weights. One is only copied.

    `validation` has the weighted mean of their predictions.
    """
    checkpoints = [read_checkpoint(member.best) for member in members]
    checkpoint = checkpoints[0]
    if len(members) > 1:
        validation, sharpenings = _sharpen(validation)
        models = [*map(Classifier.from_checkpoint, checkpoints)]
        model = Blend.of(models, [*members.values()], sharpenings)
        checkpoint["state_dict"] = model.state_dict()
        checkpoint["hyper_parameters"] = plain_values(model.hparams)
        checkpoint[KEY].update(
            class_path=class_path(Blend), encoder_config=model.encoder.config_json
        )
        described = {"method": "Blend", "encoder": model.hparams.encoder, "pooling": None}
        validation = Predictions(validation.table, validation.metadata | described)
    _write(checkpoint, validation, next(iter(members)), run)


def _sharpen(mean: Predictions) -> tuple[Predictions, dict[str, list[float]]]:
    """Return the predictions, sharpened to fit the votes best, and each question's sharpening.

    A mean of calibrated probabilities is too timid (Ranjan and Gneiting, 2010). Yes/no questions
    stay as they are, since their calibrator mends that.
    """
    sharpenings = {}
    parts = {}
    for name in mean.tasks:
        windows = mean.windows(name)
        if (part := windows.distribution).shape[1] > 2:
            usual = part.mean(0).clip(1e-9).tolist()
            tried = [[1 + step / 20, *usual] for step in range(21)]
            shares, answered = mean.question(name).shares, part[mean.answered(name)]
            losses = [class_losses(shares, sharpened(answered, each)).sum() for each in tried]
            sharpenings[name] = tried[np.argmin(losses)]
        parts[name] = sharpened(windows.probabilities, sharpenings.get(name))
    return mean.with_windows(parts), sharpenings


def _write(checkpoint: Stored, validation: Predictions, like: RunFolder, run: RunFolder) -> None:
    """Write a run's checkpoint and predictions, with the config and history of the run `like`."""
    metadata = validation.metadata | {"weights": weights_hash(checkpoint["state_dict"])}
    Predictions(validation.table, metadata).save(run.predictions("val"))
    AtomicIO().save_checkpoint(checkpoint, run.best)
    shutil.copy(like.config, run.config)
    shutil.copy(like.history, run.history)
