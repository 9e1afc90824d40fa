"""Read gold labels, which experts gave, and match them to the items and classes of the votes."""

import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from marginal_abuse.data.annotations import Annotations, Ints, Questions
from marginal_abuse.data.columns import SPLIT, matching_columns, plain, usual_columns, without
from marginal_abuse.data.labels import EMPTY, map_labels
from marginal_abuse.data.readers.files import about, naming, read_table
from marginal_abuse.data.source import Source
from marginal_abuse.data.splits import with_splits
from marginal_abuse.errors import UserError, listed

logger = logging.getLogger(__name__)

_WORDS = {"no": "0", "yes": "1"}
_NO_LABELS = "The gold table holds no labels: it has only a header, or empty cells."
_TRUTH = "(gold|true|expert)(label)?|(ground)?truth"


def with_gold(questions: Questions, source: Source) -> Questions:
    """Return the same votes, whose items have a `gold` column: a class's position, or null.

    A question that `source.gold` has no labels for gets no column.
    """
    tables = read_gold(source, questions.votes)
    marked = {}
    for name, question in questions.votes.items():
        items = question.items
        if not question.has_gold:  # the data may have a column of that name
            items = items.rename({"gold": "gold_original"}, strict=False)
        if name in tables:
            with about(name):
                items = items.with_columns(gold=_gold_positions(question, tables[name]))
        marked[name] = replace(question, items=items)
    if lacking := without(marked, tables):
        logger.warning(f"There are no gold labels for {listed(lacking, 30)}.")
    return Questions.of(marked)


def gold_classes(annotations: Annotations, gold: Any) -> Ints:
    """Return the position in `annotations.classes` of each item's gold label, or -1 for none.

    `gold` is as in `Source`, or is the column that `with_gold` gave these items.
    """
    if gold is None:
        return np.full(annotations.n_items, -1)
    if not isinstance(gold, pl.Series):
        gold = with_gold(Questions.of(annotations), Source(gold=gold)).first.items["gold"]
    return gold.fill_null(-1).to_numpy()


def read_gold(source: Source, questions: Collection[str]) -> dict[str, pl.DataFrame]:
    """Return {question: its gold labels}, for those of the named `questions` that have some.

    Each table has the strings `item`, `label` and perhaps `split`. `source.gold` is a file, a frame
    or a mapping. Each of several questions takes the column of its name. A lone question takes the
    column of true labels, or else the one that `source.label` names.
    """
    gold: Any = source.gold
    label = source.label if isinstance(source.label, str) else None
    if isinstance(gold, Mapping):
        gold = {"item": [*map(str, gold)], "label": [*map(str, gold.values())]}
    rows = read_table(gold)
    tables = {}
    with naming(gold if isinstance(gold, str) else "The gold labels"):
        names = rows.columns
        items = usual_columns(names, "item")
        rows = with_splits(rows, Source()).select(pl.all().fill_null("").str.strip_chars())
        splits = {"split": SPLIT} if SPLIT in rows else {}
        for question in questions:
            labels = matching_columns(names, question or label or "gold")
            if len(questions) == 1:
                truths = [name for name in names if re.fullmatch(_TRUTH, plain(name))]
                labels = truths or labels or usual_columns(names, "label")
            if len(items) != 1 or len(labels) > 1 or not (labels or question):
                raise UserError(
                    f"Gold labels need one `item` column and one `{question or 'label'}` column. "
                    f"The columns are {listed(names)}."
                )
            if labels and (filled := rows[labels[0]] != "").any():
                tables[question] = rows.filter(filled).select(
                    item=items[0], label=labels[0], **splits
                )
    if not tables:
        raise UserError(
            _NO_LABELS
            if "" in questions
            else "Gold labels for several questions need a filled column named after one of them: "
            f"{listed(questions, 30)}. The columns are {listed(names, 30)}."
        )
    return tables


def item_keys(annotations: Annotations) -> pl.Series:
    """Return a string that identifies each item: its id, after its split if it has one."""
    items = annotations.items
    return items["split"].fill_null("") + "/" + items["item"] if "split" in items else items["item"]


def _gold_positions(annotations: Annotations, table: pl.DataFrame) -> pl.Series:
    """Return each item's gold class as a position, or null, from one of `read_gold`'s tables."""
    keys = [name for name in ("item", "split") if name in table and name in annotations.items]
    positions = _class_positions(annotations, sorted(set(table["label"])))
    gold = table.select(*keys, pl.col("label").replace_strict(positions, return_dtype=pl.Int64))
    gold = gold.drop_nulls().unique(maintain_order=True)
    if gold.is_empty():
        raise UserError(_NO_LABELS)
    if twice := _repeated(gold):
        raise UserError(f"These items have two gold labels: {listed(twice)}.")

    items = annotations.items[keys].join(gold, keys, "left", maintain_order="left")
    matched = items.drop_nulls()
    if matched.is_empty():
        raise UserError(
            "None of the gold items has votes. Check that their ids are those of the label file. "
            f"They are {listed(gold['item'])}."
        )
    if unclear := _repeated(matched):
        raise UserError(
            f"These gold items occur in more than one split: {listed(unclear)}. "
            "Give the gold labels as a table with a `split` column."
        )
    logger.info(f"Read {len(matched):,} gold labels.")
    if n_left := len(gold) - len(matched):
        logger.info(f"{n_left:,} more are left out, because their items have no votes.")
    return items["label"]


def _repeated(table: pl.DataFrame) -> list[str]:
    """Return the ids of the items that have several rows."""
    return sorted(set(table["item"].filter(table.drop("label").is_duplicated())))


def _class_positions(annotations: Annotations, labels: list[str]) -> dict[str, int | None]:
    """Return {gold label: its class's position}, with None for a label that means "missing".

    The labels are all read as values that the votes use, or all as the classes' names.
    """
    classes = annotations.classes
    readings = []
    names = {name: name for name in classes} | (_WORDS if annotations.is_binary else {})
    for meanings in (annotations.report.mapping, names):
        codes = map_labels(dict.fromkeys([*meanings, *labels], 1), Source(doubts="ignore")).codes
        position_of = {codes[value]: classes.index(name) for value, name in meanings.items()}
        if all(codes[label] in (*position_of, EMPTY) for label in labels):
            readings.append({label: position_of.get(codes[label]) for label in labels})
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
