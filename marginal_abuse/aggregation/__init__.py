"""Turn votes into labels. Each method has a file under its published name."""

from marginal_abuse.aggregation.alarms import Alarm, log_alarms
from marginal_abuse.aggregation.api import (
    Aggregation,
    Labels,
    aggregate,
    aggregate_votes,
    get_aggregator,
    side_by_side,
)
from marginal_abuse.aggregation.base import Aggregator, LabelModel
from marginal_abuse.aggregation.bayesian import Bayesian
from marginal_abuse.aggregation.confusion import ConfusionModel
from marginal_abuse.aggregation.crowdkit import CrowdKit
from marginal_abuse.aggregation.dawid_skene import DawidSkene
from marginal_abuse.aggregation.flyingsquid import FlyingSquid
from marginal_abuse.aggregation.majority import MajorityVote
from marginal_abuse.aggregation.snorkel import Snorkel
from marginal_abuse.data.annotations import hard_labels

__all__ = [
    "Aggregation",
    "Aggregator",
    "Alarm",
    "Bayesian",
    "ConfusionModel",
    "CrowdKit",
    "DawidSkene",
    "FlyingSquid",
    "LabelModel",
    "Labels",
    "MajorityVote",
    "Snorkel",
    "aggregate",
    "aggregate_votes",
    "get_aggregator",
    "hard_labels",
    "log_alarms",
    "side_by_side",
]
