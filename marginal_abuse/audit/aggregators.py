"""Run each aggregator, to see how far it departs from the vote and what it makes of the raters."""

import logging
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import polars as pl

from marginal_abuse.aggregation import Aggregator, aggregate, hard_labels
from marginal_abuse.aggregation.alarms import log_alarms
from marginal_abuse.audit.agreement import Gold
from marginal_abuse.data.annotations import Annotations
from marginal_abuse.errors import UserError

logger = logging.getLogger(__name__)

METHODS = ("majority", "dawid_skene", "snorkel", "flyingsquid", "bayesian")


def try_aggregators(
    annotations: Annotations,
    aggregators: Mapping[str, Aggregator],
    gold: Gold | None,
    question: str,
) -> tuple[list[dict[str, Any]], pl.DataFrame]:
    """Each aggregator's entry in audit.json, and the raters' `accuracy_<method>` from each."""
    trials: list[dict[str, Any]] = []
    accuracies = pl.DataFrame({"rater": annotations.raters})
    alarms = {}
    for method, aggregator in aggregators.items():
        trial: dict[str, Any] = {"method": method, "error": None, "alarms": []}
        trial |= dict.fromkeys(("prevalence", "labels_changed", "labels_moved_far", "gold"))
        trials.append(trial)
        try:
            result = aggregate(aggregator, annotations, quiet=True)
            table = result.model.rater_table(annotations)
        except UserError as error:
            where = repr(question) if question else "these labels"
            logger.warning("%s cannot run on %s: %s", method, where, error)
            trial["error"] = str(error)
            continue
        labels = hard_labels(result.probabilities, annotations.ordered)
        trial["prevalence"] = float(labels.mean()) if annotations.is_binary else None
        trial["labels_changed"] = int(
            (moved := abs(labels - annotations.majority())).astype(bool).sum()
        )
        trial["labels_moved_far"] = int((moved > 1).sum()) if annotations.ordered else None
        trial["gold"] = gold and gold.judge_labels(labels)
        trial["alarms"] = [asdict(alarm) for alarm in result.alarms]
        alarms[method] = result.alarms
        accuracy = table.select("rater", pl.col("accuracy").alias(f"accuracy_{method}"))
        accuracies = accuracies.join(accuracy, on="rater", how="left", maintain_order="left")
    if not question:  # the alarms of a dozen questions would bury the summary, which counts them
        log_alarms(alarms)
    return trials, accuracies.fill_nan(None)
