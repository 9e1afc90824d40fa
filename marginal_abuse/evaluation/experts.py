# SHIM: shipping takes this over
"""The model against experts' labels, beside the raters' vote on the same items."""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from marginal_abuse.data import Annotations, Questions, Source
from marginal_abuse.data.annotations import SPLITS
from marginal_abuse.data.gold import read_gold, with_gold
from marginal_abuse.data.source import label_values
from marginal_abuse.errors import UserError
from marginal_abuse.evaluation.exposure import run_data
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.runs import RunFolder
from marginal_abuse.tasks import dotted

_TESTED = " tested as"


def add_gold(run: RunFolder, validation: Predictions, test: Predictions, gold: Any) -> Predictions:
    """Add gold labels to a run's test items. Its other items shaped the model, so are left out."""
    data = run_data(run, test.metadata.get("data_fingerprint")) or _as_votes(validation, test)
    tested = pl.when(pl.col("split") == "test").then("item").alias(_TESTED)
    votes = {  # without the gold labels that `fit` was given
        name: replace(own, items=own.items.drop("gold", strict=False).with_columns(tested))
        for name, own in data.votes.items()
    }
    source = Source.from_config(run.config) if run.config.is_file() else Source()
    data, counts = counted_gold(Questions.of(votes), gold, source)
    columns = {}
    for name, own in data.votes.items():
        if own.has_gold:
            labels = own.items.select("gold", item=_TESTED)
            found = test.table.select("item").join(labels, "item", "left", maintain_order="left")
            columns[dotted(name, "gold")] = found["gold"]
    if not any(column.count() for column in columns.values()):
        raise UserError(
            f"None of the {max(counts.values()):,} gold items is in the test split of {run}, and "
            "its other items helped to make the model. Give `fit` the same --gold to hold them out."
        )
    test = test.with_columns(**columns)
    test.metadata["n_gold"] = counts
    return test


def counted_gold(data: Questions, gold: Any, source: Source) -> tuple[Questions, dict[str, int]]:
    """The votes with gold labels, and how many items the table labels for each question."""
    label = next(iter(label_values(source.label)), "")
    tables = {
        name: read_gold(gold, name, label).filter(pl.col("label") != "") for name in data.votes
    }
    items = _original_ids(data.items, pl.concat(tables.values())["item"])
    counts = {name: table.drop("label").n_unique() for name, table in tables.items() if len(table)}
    return with_gold(data.with_items(items), gold, label), counts


def _original_ids(items: pl.DataFrame, gold_ids: pl.Series) -> pl.DataFrame:
    """Ids that restart in each split became `split/id` if items moved. Gold may use either kind."""
    parts = items["item"].str.splitn("/", 2).struct.rename_fields(["split", "item"]).struct.unnest()
    renamed = (
        _TESTED in items and parts["split"].is_in(SPLITS).all() and not parts["item"].has_nulls()
    )
    if renamed and not gold_ids.is_in(items["item"].implode()).any():
        return items.with_columns(parts)
    return items


def _as_votes(validation: Predictions, test: Predictions) -> Questions:
    """The items that are still known once the label file has changed, each with one vote."""
    votes = {}
    for name, task in test.tasks.items():
        parts = {"val": validation.question(name), "test": test.question(name)}
        items = pl.concat(own.table.select("item", split=pl.lit(n)) for n, own in parts.items())
        labels, rows = np.concatenate([p.positions for p in parts.values()]), np.arange(len(items))
        votes[name] = Annotations.build(items, ["majority"], task.classes, rows, 0 * rows, labels)
    return Questions.of(votes)
