"""Find an aggregator by name, and run it with its alarms."""

import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from marginal_abuse.aggregation.alarms import Alarm, find_alarms, log_alarms
from marginal_abuse.aggregation.base import Aggregator, Floats, LabelModel
from marginal_abuse.aggregation.bayesian import Bayesian
from marginal_abuse.aggregation.crowdkit import MODELS, CrowdKit
from marginal_abuse.aggregation.dawid_skene import DawidSkene
from marginal_abuse.aggregation.majority import MajorityVote
from marginal_abuse.aggregation.snorkel import Snorkel
from marginal_abuse.aggregation.triplet import FlyingSquid
from marginal_abuse.data.annotations import Annotations
from marginal_abuse.errors import UserError, listed
from marginal_abuse.plugins import import_class

logger = logging.getLogger(__name__)

METHODS: dict[str, Callable[..., Aggregator]] = {
    "majority": MajorityVote,
    "dawid_skene": DawidSkene,
    "snorkel": Snorkel,
    "flyingsquid": FlyingSquid,
    "bayesian": Bayesian,
    **{name: partial(CrowdKit, name) for name in MODELS},
}
# Methods that need an encoder are plug-ins, so that this package needs no torch.
PLUG_INS = {"with_text": "marginal_abuse.labelling.WithText"}


@dataclass(frozen=True, eq=False)
class Aggregation:
    """A fitted model, its [items, classes] probabilities, their alarms, and its own remarks."""

    model: LabelModel
    probabilities: Floats
    alarms: list[Alarm]
    remarks: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        headline = f"{len(self.probabilities):,} items labelled by {self.model!r}"
        return "\n".join([headline, *(f"Alarm: {alarm.message}" for alarm in self.alarms)])


def get_aggregator(method: str, /, **settings: Any) -> Aggregator:
    """Build the aggregator that a short name or a class path stands for."""
    if method not in (names := [*METHODS, *PLUG_INS]) and "." not in method:
        raise UserError(
            f"There is no method {method!r}. Give a class path or one of {listed(names, 20)}."
        )
    build = METHODS.get(method) or import_class(PLUG_INS.get(method, method), Aggregator)
    if inspect.isabstract(build):
        raise UserError(f"{method!r} has no `fit` method.")
    signature = inspect.signature(build)
    try:
        signature.bind(**settings)
    except TypeError as error:
        known = listed(signature.parameters) or "none"
        raise UserError(f"Wrong settings for {method}: {error}. It takes {known}.") from error
    return build(**settings)


def aggregate(
    aggregator: Aggregator, annotations: Annotations, *, question: str = "", quiet: bool = False
) -> Aggregation:
    """Fit an aggregator, label the same items, and log any alarm, naming the `question`.

    With `quiet`, the alarms are only returned, for a caller who would otherwise repeat them.
    """
    name = type(aggregator).__name__
    if not annotations.n_votes:
        raise UserError("There are no votes to aggregate.")
    model = aggregator.fit(annotations)
    if not isinstance(model, LabelModel):
        raise UserError(f"{name}.fit must return a LabelModel, not a {type(model).__name__}.")
    probabilities = np.asarray(model.predict_proba(annotations), dtype=np.float64)
    shape = (annotations.n_items, annotations.n_classes)
    if probabilities.shape != shape:
        raise UserError(f"{name} gave an array of shape {probabilities.shape}, not {shape}.")
    if not ((probabilities >= 0).all() and np.allclose(probabilities.sum(axis=1), 1, atol=1e-4)):
        raise UserError(f"{name} gave rows that are not probabilities which sum to 1.")
    alarms = find_alarms(annotations, model, probabilities)
    result = Aggregation(model, probabilities, alarms, model.remarks_on(annotations))
    if not quiet:
        for remark in result.remarks:
            logger.info("%s", remark)
        log_alarms({name: alarms}, question)
    return result
