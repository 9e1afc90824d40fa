"""From a row for each answer to a row for each item."""

import logging
import re
from itertools import count

import numpy as np
import polars as pl
from numpy.typing import NDArray

from marginal_abuse.data import columns
from marginal_abuse.data.columns import ITEM, SPLIT, TEXT
from marginal_abuse.data.marks import is_later
from marginal_abuse.data.source import Source
from marginal_abuse.data.tables.cells import AND, is_blank
from marginal_abuse.data.times import time_ranks
from marginal_abuse.errors import UserError, listed

logger = logging.getLogger(__name__)


def factorize(*keys: pl.Series) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """Number the distinct keys as they first appear: each row's number, and each number's row."""
    # An item's rows are usually next to each other, so only the first of each run is looked up.
    differs = np.logical_or.reduce([key.ne_missing(key.shift()).to_numpy() for key in keys])
    differs[:1] = True
    starts = np.flatnonzero(differs)
    table = pl.DataFrame({str(place): key.filter(differs) for place, key in enumerate(keys)})
    for seed in count():  # hashes sort faster than strings; if two ever collide, try other ones
        codes = np.unique(table.hash_rows(seed).to_numpy(), return_inverse=True)[1]
        first = np.full(len(starts), len(starts))
        np.minimum.at(first, codes, np.arange(len(starts)))
        if table[first[codes]].equals(table):
            break
    rows = np.repeat(starts[first[codes]], np.diff(starts, append=len(differs)))
    is_first = rows == np.arange(len(rows))
    return (np.cumsum(is_first, dtype=np.int32) - 1)[rows], np.flatnonzero(is_first)


def few_values(column: pl.Series) -> tuple[NDArray[np.uint32], list[str]]:
    """Each row's position among a column's distinct values, and those. Quick where they are few."""
    values = column.unique(maintain_order=True)
    return column.cast(pl.Enum(values)).to_physical().to_numpy(), values.to_list()


def with_splits(rows: pl.DataFrame, source: Source) -> pl.DataFrame:
    """Turn the data's split column into `SPLIT`, with the values train, val and test."""
    own = columns.own(rows.columns)
    if source.split not in (None, "none"):
        name: str | None = columns.named_column(own, "split", str(source.split))
    else:
        name = columns.only_column([n for n in own if columns.plain(n) == "split"], "split")
        if SPLIT in rows.columns and name:
            return rows.drop(name)  # the files' names have said it
    if name is None:
        return rows
    values = rows[name].fill_null("")
    splits = {value: columns.split_named(value) for value in values.unique().sort().head(1000)}
    if unknown := [value for value, split in splits.items() if split is None]:
        if source.split == "none" or (source.split is None and len(unknown) == len(splits)):
            logger.info(
                f"The column {name!r} does not say train, val or test, so it is not used to split "
                "the items."
            )
            return rows
        raise UserError(
            f"The split column {name!r} holds {listed(unknown)}. It must say train, val (or dev) "
            "or test in every row. Set `split` to none to ignore it."
        )
    return rows.drop(name).with_columns(values.replace(splits).alias(SPLIT))


def item_table(rows: pl.DataFrame, source: Source) -> tuple[pl.DataFrame, NDArray[np.int32]]:
    """The items in order of appearance, and each row's item.

    A further column is kept if it is constant within every item, so it describes the item.
    """
    keys = [name for name in (ITEM, SPLIT) if name in rows.columns]
    index, first = factorize(*(rows[name] for name in keys))
    items = {name.strip(): rows[name].gather(first) for name in keys}
    if TEXT in rows.columns:
        items["text"] = _texts(rows, TEXT, index, first)
    own = columns.own(rows.columns)
    time = columns.named_column(own, "time", source.time) if source.time else None
    group = columns.named_column(own, "group", source.group) if source.group else None
    context = columns.named_context(own, source)
    is_first_round = pl.Series(~is_later(rows))
    for name in own:
        if name in context:
            items[columns.kept_name(name)] = _texts(rows, name, index, first)
            continue
        column = rows[name].replace("", None)
        values, differs = _per_item(column, index, first)
        differs &= is_first_round  # a later vote comes back without the item's columns
        if differs.any() and name == time:  # the times of the votes: an item is as old as its first
            timed = np.flatnonzero(column.is_not_null())
            order = timed[np.argsort(-time_ranks(column.gather(timed)), kind="stable")]
            earliest = first.copy()
            earliest[index[order]] = order
            values = column.gather(earliest)
        elif differs.any() and name == group:
            raise UserError(
                f"Item {listed(rows[ITEM].filter(differs)[:1])} has more than one {name!r}."
            )
        elif name not in (time, group) and (
            differs.any() or values.is_null().all() or re.fullmatch(r"(?i)unnamed:? \d+", name)
        ):
            continue
        items[columns.kept_name(name)] = values.str.replace_all(AND, ", ", literal=True)
    return pl.DataFrame(items), index


def context_columns(items: pl.DataFrame, source: Source) -> list[str]:
    """The columns of a table of items that `context` names."""
    further = [name for name in items.columns if columns.kept_name(name) == name]
    return columns.named_context(further, source)


def _per_item(
    column: pl.Series, index: NDArray[np.int32], first: NDArray[np.int64]
) -> tuple[pl.Series, pl.Series]:
    """Each item's value, and the rows that have another."""
    values = column.gather(first)
    return values, column.ne_missing(values.gather(index))


def _texts(
    rows: pl.DataFrame, name: str, index: NDArray[np.int32], first: NDArray[np.int64]
) -> pl.Series:
    column = rows[name].fill_null("")
    texts, differs = _per_item(column, index, first)
    if not differs.any():
        return texts
    # A text may be on only one of an item's rows, or differ in its spaces.
    written = pl.DataFrame({"index": index, "text": column}).filter(~is_blank(column))
    versions = written.group_by("index").agg(
        pl.col("text").min(),
        versions=pl.col("text").str.strip_chars().str.replace_all(r"\s+", " ").n_unique(),
    )
    if len(clashes := versions.filter(pl.col("versions") > 1)["index"].sort()):
        both = written.filter(pl.col("index") == clashes[0])["text"].unique(maintain_order=True)
        raise UserError(
            f"Item {listed(rows[ITEM].gather(first[clashes.to_numpy()]), 3)} has more than one "
            f"{'text' if name == TEXT else repr(name)}: {listed(both, 2)}. If the wrong columns "
            f"were taken, set `item` or `{'text' if name == TEXT else 'context'}`."
        )
    return texts.scatter(versions["index"], versions["text"])
