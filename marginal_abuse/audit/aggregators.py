"""Run each aggregator, to see how far it departs from the vote and what it makes of the raters."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from marginal_abuse.aggregation import Aggregator, Alarm, aggregate, hard_labels
from marginal_abuse.data.annotations import Annotations
from marginal_abuse.errors import UserError

logger = logging.getLogger(__name__)

METHODS = ("majority", "dawid_skene", "snorkel", "flyingsquid", "bayesian")


@dataclass(frozen=True)
class Trial:
    """One aggregator's result.

    Attributes:
        error: Why it cannot run on these votes. The figures are then None.
        prevalence: The share of items that it labels positive, if the labels are binary.
        labels_changed: The items whose label differs from majority vote's.
    """

    method: str
    error: str | None = None
    prevalence: float | None = None
    labels_changed: int | None = None
    alarms: list[Alarm] = field(default_factory=list)


def try_aggregators(
    annotations: Annotations, aggregators: Mapping[str, Aggregator]
) -> tuple[list[Trial], pl.DataFrame]:
    """Each aggregator's trial, and a row a rater with an `accuracy_<method>` from each."""
    voted = hard_labels(annotations.class_counts().astype(np.float64))
    trials, accuracies = [], pl.DataFrame({"rater": annotations.raters})
    for method, aggregator in aggregators.items():
        try:
            result = aggregate(aggregator, annotations)
            table = result.model.rater_table(annotations)
        except UserError as error:
            logger.warning("%s cannot run on these labels: %s", method, error)
            trials.append(Trial(method, error=str(error)))
            continue
        labels = hard_labels(result.probabilities)
        prevalence = float(labels.mean()) if annotations.is_binary else None
        trials.append(Trial(method, None, prevalence, int((labels != voted).sum()), result.alarms))
        accuracy = table.select("rater", pl.col("accuracy").alias(f"accuracy_{method}"))
        accuracies = accuracies.join(accuracy, on="rater", how="left", maintain_order="left")
    return trials, accuracies.fill_nan(None)
