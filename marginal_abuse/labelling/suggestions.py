"""`suggest`: which texts to label next, and which to label again."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from marginal_abuse.data import Questions, Source, assign_splits, load_questions
from marginal_abuse.data.annotations import SPLITS
from marginal_abuse.data.columns import named_column
from marginal_abuse.data.loading import stream_unlabelled
from marginal_abuse.data.marks import AGAIN, NEW, TEST
from marginal_abuse.data.splits import item_units, own_group
from marginal_abuse.data.tables import input_files
from marginal_abuse.encoding import SMALL_ENCODER
from marginal_abuse.errors import UserError, listed
from marginal_abuse.files import refuse_overwriting, write_json
from marginal_abuse.labelling.advisers import (
    Adviser,
    frozen_features,
    quick_adviser,
    trained_adviser,
)
from marginal_abuse.labelling.choosing import GIVEN_ID, choose
from marginal_abuse.labelling.pool import Pool
from marginal_abuse.tables import SUFFIXES, write_table

logger = logging.getLogger(__name__)

_MEANINGS = {
    NEW: "new texts that the model is unsure of",
    AGAIN: "labelled texts that need another vote",
    TEST: "random texts to test on",
}


@dataclass(frozen=True, eq=False)
class Suggestions:
    """What to label.

    Attributes:
        table: Best first: `item`, `kind`, `priority`, `text`, and any context or group columns.
    """

    table: pl.DataFrame

    def __repr__(self) -> str:
        counts = {kind: (self.table["kind"] == kind).sum() for kind in _MEANINGS}
        parts = [f"{n:,} {_MEANINGS[kind]} ({kind})" for kind, n in counts.items() if n]
        return f"Suggested {', '.join(parts)}."


def suggest(
    labels: Any,
    unlabelled: Any = None,
    *,
    n: int,
    run: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    test_share: float = 0.15,
    sample: int | None = None,
    encoder: str | None = None,
    seed: int = 0,
    **fields: Any,
) -> Suggestions:
    """Rank new texts to label and labelled ones to label again, in one list.

    Args:
        labels: The votes so far: a path, a `Source`, a frame, or anything else that `load` takes.
        unlabelled: New texts, likewise. Without them, only labelled texts are suggested.
        n: How many rows the list has. Each stands for one vote.
        run: A run or a bundle whose doubts to follow. By default a quick model is fitted.
        out: A .csv, .tsv, .jsonl or .parquet file, or a .json file of Label Studio tasks.
        test_share: The share of the rows that are drawn at random, to be tested on.
        sample: Rank only this many of the new texts, drawn at random, to save time.
        encoder: The quick model's frozen encoder; all-MiniLM-L6-v2 by default.
        seed: Decides which texts are kept for testing. Use the same one in every round.
        **fields: Fields of `Source` for the labels, such as `positive="toxic"`.
    """
    source = Source.of(labels, **fields)
    _check(n, test_share, sample, run and encoder, out)
    refuse_overwriting(input_files(source, Source.of(unlabelled).path), [out])
    adviser = trained_adviser(run) if run else None
    if adviser and adviser.context and not source.context:
        fields = fields | {"context": list(adviser.context)}
    split = _split(load_questions(labels, **fields), source)
    context = split.first.context
    group = source.group or own_group(source)
    group = named_column(split.items.columns, "group", group) if group else None
    columns = list(dict.fromkeys(["item", "text", *context, *filter(None, [group])]))
    if clash := {"kind", "priority"} & set(columns):
        raise UserError(f"The list has its own column {listed(clash)}. Rename that of the labels.")
    if adviser:
        adviser, split = _reading(adviser, split), _still_held_out(split, adviser, source)
    with Pool.empty(columns) as pool:
        if unlabelled is not None:  # before the encoder runs, since the file may be wrong
            batches = _stream(unlabelled, source, context, group)
            pool.add(batches, split.items, context, group, test_share, seed)
        adviser = adviser or _quick(split, source, encoder or SMALL_ENCODER)
        table = choose(split, adviser, pool, n, test_share=test_share, group=group, sample=sample)
    if table.is_empty():
        raise UserError("There is nothing to suggest: every text is empty or repeats another.")
    if len(table) < n:
        logger.warning(
            f"There are only {len(table):,} texts to suggest, not {n:,}. The others are held out, "
            "or nearly repeat a text that is labelled or on the list."
        )
    if out is not None:
        _write(table, Path(out), source)
    return Suggestions(table)


def _check(n: int, test_share: float, sample: int | None, both: object, out: Any) -> None:
    if n < 1 or (sample is not None and sample < 1):
        raise UserError("`n` and `sample` are numbers of texts, and must be at least 1.")
    if not 0 <= test_share <= 1:
        raise UserError(f"`test_share` is {test_share:g}; it must be from 0 to 1.")
    if both:
        raise UserError("A run brings its own encoder. Give `run` or `encoder`, not both.")
    if out is not None and Path(out).suffix.lower() not in (known := (*SUFFIXES, ".json")):
        raise UserError(f"Cannot write {out}: its name must end in one of {listed(known)}.")


def _split(labels: Questions, source: Source) -> Questions:
    if "text" not in labels.items.columns:
        raise UserError("The labels have no texts. Name them with --text or --texts.")
    items = labels.items.with_columns(pl.col("item").alias(GIVEN_ID))
    split = assign_splits(labels.with_items(items), source)
    if not (split.items["split"] == "train").any():
        raise UserError("The labels have no training items. Set `split` to none to split afresh.")
    return split


def _still_held_out(labels: Questions, adviser: Adviser, source: Source) -> Questions:
    """A warm start does not train on what the model held out, so a vote there would be wasted."""
    if adviser.history is None:
        return labels
    was = adviser.history.splits_of(labels.items, labels.first.context)
    units = item_units(labels, source)
    held = np.isin(units, units[np.isin(was, [SPLITS.index("val"), SPLITS.index("test")])])
    split = labels.items["split"]
    held &= (split == "train").to_numpy() & (was != SPLITS.index("train"))
    if held.sum() == (split == "train").sum():  # they were a test set, and are now to train on
        return labels
    return labels.with_items(labels.items.with_columns(split.set(pl.Series(held), "test")))


def _reading(adviser: Adviser, labels: Questions) -> Adviser:
    """The same model, reading the context under the names that it has in these labels."""
    adviser.check_fits(labels)
    if not adviser.context:
        return adviser
    if len(ours := labels.first.context) != len(adviser.context):
        raise UserError(
            f"`context` names {listed(ours)}, but the model reads {listed(adviser.context)}. "
            "Name one column for each that it reads."
        )
    names = dict(zip(adviser.context, ours, strict=True))
    return replace(adviser, answer=lambda texts: adviser.answer(texts.select("text", **names)))


def _quick(split: Questions, source: Source, encoder: str) -> Adviser:
    features, encode = frozen_features(split, encoder)
    trains = (split.items["split"] == "train").to_numpy()
    units = item_units(split, source)
    return quick_adviser(split.select_split("train"), features[trains], units[trains], encode)


def _stream(
    given: Any, labels: Source, context: tuple[str, ...], group: str | None
) -> Iterator[pl.DataFrame]:
    """The new texts. Their columns may be named as the labels' are, or have the usual names."""
    own = Source.of(given)
    fixed = {"context": own.context or list(context), "beside": [group] if group else []}
    named = {
        r: getattr(labels, r)
        for r in ("text", "item")
        if getattr(labels, r) and not getattr(own, r)
    }
    choices = [
        {r: named[r] for r in roles if r in named} for roles in (named, ["text"], ["item"], [])
    ]
    for inherited in choices:
        try:
            batches = stream_unlabelled(given, numbered=False, **fixed, **inherited)
            first = next(batches, None)
            break
        except UserError:
            if not inherited or own.path == "-":  # which cannot be read twice
                raise
    if first is None:
        return
    if group and group not in first.columns:
        logger.warning(
            f"The unlabelled texts have no column {group!r}, so each counts as a group of its own. "
            "If some belong to the labels' groups, the next test result will be too good."
        )
    for batch in chain([first], batches):
        batch = batch.rename(dict(zip(batch.columns[2:], context, strict=False)))
        yield batch.with_columns(**{} if not group or group in batch else {group: pl.lit("")})


def _write(table: pl.DataFrame, out: Path, source: Source) -> None:
    if out.suffix.lower() != ".json":
        write_table(table, out)
        return
    # A project that shows `$comment` refuses a task without that field.
    if source.text and source.text not in table.columns and "*" not in source.text:
        table = table.with_columns(pl.col("text").alias(source.text))
    write_json(out, [{"data": row} for row in table.to_dicts()])
