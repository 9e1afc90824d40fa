"""Write a split's predictions and metrics."""

import logging
from pathlib import Path
from typing import Any

import polars as pl

from marginal_abuse.data.loading import is_simulated
from marginal_abuse.errors import UserError
from marginal_abuse.evaluation.metrics import compute_metrics
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.files import write_json
from marginal_abuse.models import Classifier
from marginal_abuse.models.checkpoint import weights_hash
from marginal_abuse.training.datamodule import RaterDataModule

logger = logging.getLogger(__name__)


def write_results(
    model: Classifier, data: RaterDataModule, name: str, folder: Path
) -> dict[str, Any]:
    """Write predictions.parquet and, with labels, metrics.json. Return the metrics."""
    split = data.split(name)
    if not hasattr(model, "outputs"):
        raise UserError(f"Nothing was scored: the trainer's limit on {name} batches is 0.")
    rows = model.outputs["row"]
    if len(rows) < len(split.items):
        counts = f"{len(rows):,}", f"{len(split.items):,}"
        logger.warning("The limit on batches leaves %s of the %s items in the results.", *counts)
    table = split.predictions({**model.outputs, "truncated": data.truncated[name][rows]})
    metadata = {
        "split": name,
        "method": method_name(model, data),
        "encoder": model.hparams["encoder"],
        "weights": weights_hash(model),
        "pooling": model.hparams.get("pooling"),
        "data_fingerprint": None if split.votes is None else data.annotations.fingerprint,
        "simulated": is_simulated(data.source.path),
        "raters": model.crowd.raters if "rater_scores" in table.columns else None,
    }
    predictions = Predictions(table, metadata)
    predictions.save(folder / "predictions.parquet")
    if split.votes is None:
        return {"n_items": len(predictions)}
    n_truncated = table.select(pl.col("truncated").sum()).item()
    metrics = {**compute_metrics(predictions), "n_truncated": n_truncated}
    write_json(folder / "metrics.json", {**metrics, "simulated": metadata["simulated"]})
    return metrics


def method_name(model: Classifier, data: RaterDataModule) -> str:
    """A short description, such as `Baseline on soft MajorityVote targets`."""
    if "pooling" in model.hparams:
        return f"{type(model).__name__}, {model.hparams['pooling']} pooling"
    aggregator = type(data.aggregator).__name__ if data.aggregator else "MajorityVote"
    return f"{type(model).__name__} on {'soft' if data.soft else 'hard'} {aggregator} targets"
