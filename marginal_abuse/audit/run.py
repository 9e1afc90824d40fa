"""Put the parts of an audit together."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import polars as pl

from marginal_abuse.aggregation import get_aggregator
from marginal_abuse.audit.aggregators import METHODS, try_aggregators
from marginal_abuse.audit.filters import filter_costs
from marginal_abuse.audit.findings import list_findings
from marginal_abuse.audit.groups import find_groups
from marginal_abuse.audit.items import item_queue
from marginal_abuse.audit.leakage import find_leaks
from marginal_abuse.audit.raters import rater_table
from marginal_abuse.audit.summary import describe_data, describe_groups
from marginal_abuse.audit.verdicts import VERDICTS, is_flagged
from marginal_abuse.data.annotations import Annotations
from marginal_abuse.errors import UserError

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class Audit:
    """What `audit` found.

    Attributes:
        summary: The content of `audit.json`, as plain values.
        raters: One row a rater, the best first.
        items: One row an item, the one most worth another label first.
    """

    summary: dict[str, Any]
    raters: pl.DataFrame
    items: pl.DataFrame


def audit(annotations: Annotations, methods: Sequence[str] = METHODS) -> Audit:
    """Describe the labels, judge the raters, queue the items and try these aggregators."""
    if not annotations.n_votes:
        raise UserError("There are no votes to audit.")
    aggregators = {method: get_aggregator(method) for method in methods}
    groups = find_groups(annotations)
    raters = rater_table(annotations, groups)
    flagged = is_flagged(raters)
    leaks, also_in = find_leaks(annotations.items)
    trials, accuracies = try_aggregators(annotations, aggregators)
    items = item_queue(annotations, raters, also_in)
    raters = raters.hstack(accuracies.drop("rater")).sort("rank", "n_votes", maintain_order=True)
    raters = raters.with_columns(pl.col(pl.Float64).round(6))

    summary = {"format_version": FORMAT_VERSION, **describe_data(annotations)}
    # A rater filter sees the training split only.
    has_train = any(split["split"] == "train" for split in summary["splits"])
    training = annotations.select_split("train") if has_train else annotations
    costs = filter_costs(training, flagged[training.rater_positions(annotations.raters)])
    summary |= {
        "leaks": [asdict(leak) for leak in leaks],
        "verdicts": {verdict: int((raters["verdict"] == verdict).sum()) for verdict in VERDICTS},
        "flagged_raters": raters.filter("flagged")["rater"].reverse().to_list(),
        "groups": describe_groups(annotations, groups),
        "filters": {
            "split": "train" if has_train else None,
            "n_items": training.n_items,
            "n_raters": training.n_raters,
            "n_votes": training.n_votes,
            "costs": [asdict(cost) for cost in costs],
        },
        "aggregators": [asdict(trial) for trial in trials],
    }
    summary["findings"] = [asdict(finding) for finding in list_findings(summary, raters)]
    return Audit(summary, raters, items)
