"""Read gold labels, which experts gave, and match them to the items and classes of the votes."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
import polars as pl

from marginal_abuse.data.annotations import Annotations, Ints, Labels, Questions
from marginal_abuse.data.columns import SPLIT, matching_columns, plain, usual_columns
from marginal_abuse.data.labels import EMPTY, map_labels
from marginal_abuse.data.readers.files import naming, read_table
from marginal_abuse.data.reading import about
from marginal_abuse.data.source import Source
from marginal_abuse.data.splits import with_splits
from marginal_abuse.errors import UserError, listed, silenced

logger = logging.getLogger(__name__)

_WORDS = {"no": "0", "yes": "1"}
_TRUTH = "(gold|true|expert)(label)?|(ground)?truth"


def with_gold(votes: Labels, gold: Any, label: str = "") -> Labels:
    """Return the same votes, whose items have a `gold` column: a class's position, or null.

    Each of several questions takes the column of its name, if there is one. A lone question takes
    the column of labels, or else the one named `label`.
    """
    table, marked, lacking = _table(gold), {}, []
    for name, own in Questions.of(votes).votes.items():
        items = own.items
        if not own.has_gold:  # the data may have a column of that name
            items = items.rename({"gold": "gold_original"}, strict=False)
        known = _gold_rows(table, gold, name, label)
        if not name or (known["label"] != "").any():
            with about(name):
                classes = pl.Series("gold", _gold_positions(own, known), pl.Int64).replace(-1, None)
            items = items.with_columns(classes)
        else:
            lacking.append(name)
        marked[name] = replace(own, items=items)
    if len(lacking) == len(marked):
        raise UserError(
            f"Gold labels for several questions need a filled column named after one of them: "
            f"{listed(marked, 30)}. The columns are {listed(table.columns, 30)}."
        )
    if lacking:
        logger.warning(f"There are no gold labels for {listed(lacking, 30)}.")
    return marked[""] if isinstance(votes, Annotations) else Questions.of(marked)


def gold_classes(annotations: Annotations, gold: Any) -> Ints:
    """Return each item's gold class as a position, or -1. `gold` is as in `read_gold`, or None."""
    if gold is None:
        return np.full(annotations.n_items, -1)
    return _gold_positions(annotations, read_gold(gold))


def read_gold(gold: Any, question: str = "", label: str = "") -> pl.DataFrame:
    """Return `item`, `label` and perhaps `split`, as strings, from a file, a frame or a mapping.

    One of several questions has its labels in the column of its name, and none without that.
    """
    return _gold_rows(_table(gold), gold, question, label)


def item_keys(annotations: Annotations) -> pl.Series:
    """Return a string that identifies each item: its id, after its split if it has one."""
    items = annotations.items
    return items["split"].fill_null("") + "/" + items["item"] if "split" in items else items["item"]


def _gold_positions(annotations: Annotations, table: pl.DataFrame) -> Ints:
    """Return each item's gold class as a position, or -1, from what `read_gold` returns."""
    keys = [name for name in ("item", "split") if name in table and name in annotations.items]
    positions = _class_positions(annotations, table["label"].unique().sort().to_list())
    known = table.select(*keys, pl.col("label").replace_strict(positions, return_dtype=pl.Int64))
    known = known.drop_nulls("label").unique(maintain_order=True)
    if known.is_empty():
        raise UserError("The gold table holds no labels: it has only a header, or empty cells.")
    if twice := _repeated(known, keys):
        raise UserError(f"These items have two gold labels: {listed(twice)}.")

    items = annotations.items.select(keys).join(known, keys, "left", maintain_order="left")
    found = items.drop_nulls("label")
    if found.is_empty():
        raise UserError(
            "None of the gold items has votes. Check that their ids are those of the label file. "
            f"They are {listed(known['item'])}."
        )
    if unclear := _repeated(found, keys):
        raise UserError(
            f"These gold items occur in more than one split: {listed(unclear)}. "
            "Give the gold labels as a table with a `split` column."
        )
    message = f"Read {len(found):,} gold labels."
    if n_left := len(known) - len(found):
        message += f" {n_left:,} more are left out, because their items have no votes."
    logger.info(message)
    return items["label"].fill_null(-1).to_numpy()


def _repeated(table: pl.DataFrame, keys: list[str]) -> list[str]:
    """Return the ids of the items that have several rows."""
    return table.filter(table.select(keys).is_duplicated())["item"].unique().sort().to_list()


def _class_positions(annotations: Annotations, labels: list[str]) -> dict[str, int | None]:
    """Return each gold label's class, read as a value of the votes or as a class's name."""
    classes, readings = annotations.classes, []
    names = {name: name for name in classes} | (_WORDS if annotations.is_binary else {})
    for meanings in (annotations.report.mapping, names):
        with silenced(map_labels.__module__):  # no file holds this mixture of values
            codes = map_labels(dict.fromkeys([*meanings, *labels], 1), Source()).codes
        known = {codes[value]: classes.index(name) for value, name in meanings.items()}
        unknown = [label for label in labels if codes[label] not in (*known, EMPTY)]
        if not unknown:
            readings.append({label: known.get(codes[label]) for label in labels})
    if not readings:
        raise UserError(
            f"The gold labels {listed(labels)} must all be classes ({listed(classes)}), "
            "or all be values that the votes use."
        )
    if readings[0] != readings[-1]:
        raise UserError(
            f"The gold labels {listed(labels)} are ambiguous: they mean one thing as class names "
            "and another as the values of votes. Write yes for a positive item and no for a "
            "negative one."
        )
    return readings[0]


def _table(gold: Any) -> pl.DataFrame:
    if isinstance(gold, Mapping):
        cells = {"item": [*map(str, gold)], "label": [*map(str, gold.values())]}
        gold = pl.DataFrame(cells, dict.fromkeys(cells, pl.String))
    return read_table(gold)


def _gold_rows(rows: pl.DataFrame, gold: Any, question: str, label: str = "") -> pl.DataFrame:
    """Return one question's `item`, `label` and perhaps `split` from the whole table."""
    with naming(str(gold) if isinstance(gold, str | PathLike) else "The gold labels"):
        items = usual_columns(rows.columns, "item")
        labels = [name for name in rows.columns if re.fullmatch(_TRUTH, plain(name))]
        named = matching_columns(rows.columns, question or label) if question or label else []
        labels = named if question else labels or named or usual_columns(rows.columns, "label")
        if len(items) != 1 or len(labels) > 1 or not (labels or question):
            raise UserError(
                f"Gold labels need one `item` column and one `{question or 'label'}` column. "
                f"The columns are {listed(rows.columns)}."
            )
        rows = with_splits(rows, Source())
    columns = {"item": pl.col(items[0]), "label": pl.col(labels[0]) if labels else pl.lit("")}
    if SPLIT in rows:
        columns["split"] = pl.col(SPLIT)
    return rows.select(**columns).select(pl.all().fill_null("").str.strip_chars())
