"""Divide items into train, val and test, whatever the order of rows and the raters' names."""

import heapq
import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from marginal_abuse.data.annotations import SPLITS, Annotations, Labels, Questions, joined_context
from marginal_abuse.data.columns import (
    SPLIT,
    context_columns,
    named_column,
    only_column,
    plain,
    split_named,
    user_columns,
)
from marginal_abuse.data.datasets import DATA_SETS
from marginal_abuse.data.source import Source
from marginal_abuse.data.suggested_rows import (
    NEW,
    TEST,
    apply_holdout_rules,
    first_votes,
    place_suggested,
    was_suggested,
)
from marginal_abuse.errors import UserError, listed

logger = logging.getLogger(__name__)

_TRAIN, _VAL, _TEST = range(3)
_LARGE_UNIT = 0.15  # a share of the items, as large as a usual test split
_MOST_IMBALANCE = 1.5  # between a class's share of one split and its share of all items
_ENOUGH_TO_TELL = 20  # items of that class that the split should have
_CLOCKS = ("", " %H:%M", " %H:%M:%S%.f", " %I:%M %p", " %I:%M:%S %p")
_ISO = ("%Y-%m-%d", "%Y/%m/%d")
_DAY_FIRST = ("%d/%m/%Y", "%d.%m.%Y", "%d-%m-%Y")
_MONTH_FIRST = ("%m/%d/%Y", "%m-%d-%Y")
_OTHERS = ("%Y-%m-%d %H:%M:%S%.f%#z", "%Y-%m-%d %H:%M%#z", "%a %b %d %H:%M:%S %z %Y", "%Y-%m")
_ZONES = {" UTC": " +0000", " GMT": " +0000", " PST": " -0800", " PDT": " -0700"}


def assign_splits(annotations: Labels, source: Source, fold: Sequence[int] | None = None) -> Labels:
    """Give every item a `split`.

    The data's own splits are kept, and one that it lacks is taken out of its training split.
    `source.time` or `source.group` replaces them, unless `source.split` names their column too.
    Otherwise the split is seeded, stratified by majority label, and keeps equal texts together.
    With `fold=(k, K)`, fold k of K is the test split instead. Items with gold labels are tested.
    Several questions are split together. What `suggest` asked for is placed afterwards.
    """
    questions = Questions.of(annotations)
    source = Source.of(source, context=list(questions.first.context))
    split = _assign(questions, source, fold)
    return split.first if isinstance(annotations, Annotations) else split


def _assign(annotations: Questions, source: Source, fold: Sequence[int] | None) -> Questions:
    if "split" in annotations.items.columns and (fold or not keeps_own_splits(annotations, source)):
        logger.info(
            "The data's own splits are ignored, because the settings ask for another split."
        )
        annotations = _without_splits(annotations)
    source = replace(source, time=None) if fold else source
    items = annotations.items
    own = items["split"] if "split" in items.columns else pl.Series(["train"] * len(items))
    own = own.set(pl.Series(suggested := _set_apart(items, fold)), None)
    if fold:
        tested = _folds(items.filter(~suggested), source, fold[1]) == fold[0]
        own = own.scatter(np.flatnonzero(~suggested)[tested], "test")
    present = set(own.unique()) - {None} | ({"test"} if was_suggested(items).all() else set())
    if "train" not in present:
        logger.warning("The data has no training split. Set `split` to none to split it afresh.")
        return annotations
    shares = {
        split: share
        for split, share in ((_TEST, source.test_share), (_VAL, source.val_share))
        if share > 0 and SPLITS[split] not in present
    }
    if annotations.gold_items().any():
        items = with_unique_ids(items)  # an item may move to a split where its id is taken
        own = own.set(pl.Series(_tested_for_gold(annotations, source)), "test")
    pool = (own == "train").fill_null(False).to_numpy()
    if shares:
        drawn = _draw(first_votes(annotations).select_items(pool), shares, source)
        own = own.clone().scatter(np.flatnonzero(pool), pl.Series(SPLITS).gather(drawn))
        sizes = ", ".join(f"{(own == split).sum():,} {split}" for split in SPLITS)
        how = f"by {source.time!r}" if source.time else f"with seed {source.seed}"
        if fold:
            logger.info(f"Fold {fold[0] + 1} of {fold[1]}: {sizes}.")
        elif present == {"train"}:
            logger.info(f"Split the items {how}: {sizes}.")
        else:
            lacking = SPLITS[next(iter(shares))]
            logger.info(
                f"The data has no {lacking} split, so one is taken from the training items {how}: "
                f"{sizes}."
            )
    if suggested.any():
        own = place_suggested(own, items, split_units(items, replace(source, time=None)))
        if source.time and was_suggested(items, NEW).any():
            logger.warning(
                "Items that `suggest` marked as `new` are used for training, even those that are "
                "later than the test items."
            )
    return apply_holdout_rules(annotations.with_items(items.with_columns(split=own)))


def _set_apart(items: pl.DataFrame, fold: Sequence[int] | None) -> NDArray[np.bool_]:
    """The suggested items, which take no part in the draw unless there are no others."""
    if fold or not was_suggested(items).all():
        return was_suggested(items)
    logger.warning(
        "All of these items came from `suggest`, so some that a model picked must be used for "
        "validation, and a threshold set on them may not hold. Put the earlier labels in the "
        "same folder, and give that folder."
    )
    return was_suggested(items, TEST)


def keeps_own_splits(annotations: Annotations | Questions, source: Source) -> bool:
    """Whether the data has splits, and the settings leave them in place."""
    replaced = source.split == "none" or (source.split is None and (source.time or source.group))
    return "split" in annotations.items.columns and not replaced


def item_units(questions: Questions, source: Source) -> NDArray[np.int64]:
    """Number the sets of items that share a group, or a text and its context, at any time."""
    reading = replace(source, time=None, context=list(questions.first.context))
    return split_units(questions.items, reading)


def unit_names(items: pl.DataFrame, source: Source) -> pl.Series:
    """For each item, the first id among the items of its group or with its text."""
    units = split_units(items, replace(source, time=None))
    return items["item"].gather(np.unique(units, return_index=True)[1][units])


def _without_splits(annotations: Questions) -> Questions:
    return annotations.with_items(with_unique_ids(annotations.items).drop("split"))


def with_unique_ids(items: pl.DataFrame) -> pl.DataFrame:
    if items["item"].n_unique() < len(items):  # ids restart in each split
        return items.with_columns(item=pl.col("split") + "/" + pl.col("item"))
    return items


def _folds(items: pl.DataFrame, source: Source, n_folds: int) -> NDArray[np.int64]:
    """Each item's fold. No label is looked at, so none can reach its own fold's model."""
    units = split_units(items, source)
    sizes = np.bincount(units)
    if len(sizes) < max(n_folds, 4):
        raise UserError(
            f"Cannot make {n_folds} folds of {len(items):,} items: with equal texts and groups "
            f"kept together, there are only {len(sizes)} to share out."
        )
    order = np.random.default_rng(source.seed).permutation(len(sizes))
    folds, filled = np.empty_like(sizes), [(0, fold) for fold in range(n_folds)]
    # Into the fold with the fewest items.
    for unit in order[np.argsort(-sizes[order], kind="stable")].tolist():
        size, folds[unit] = filled[0]
        heapq.heapreplace(filled, (size + int(sizes[unit]), int(folds[unit])))
    return folds[units]


def holds_gold_out(questions: Questions, source: Source) -> bool:
    """Whether there are items with gold labels, and few enough for all of them to be tested."""
    return bool(questions.gold_items().any() and _tied_to_gold(questions, source).mean() <= 0.5)


def _tied_to_gold(questions: Questions, source: Source) -> NDArray[np.bool_]:
    units = item_units(questions, source)
    return np.isin(units, units[questions.gold_items()])


def _tested_for_gold(questions: Questions, source: Source) -> NDArray[np.bool_]:
    held = _tied_to_gold(questions, source)
    if holds_gold_out(questions, source):
        logger.info(
            f"{held.sum():,} items have a gold label, or share a text or a group with one that "
            "has. They all go to the test split."
        )
        return held
    logger.warning(
        f"{held.mean():.0%} of the items have a gold label, or share a text or a group with one "
        "that has. Testing them all would leave too few to train on, so only those in the usual "
        "test split are judged against gold. No model sees a gold label."
    )
    return np.zeros_like(held)


def _draw(pool: Questions, shares: dict[int, float], source: Source) -> NDArray[np.int64]:
    """Each item's split. Items are dealt out in units that must stay together."""
    units = split_units(pool.items, source)
    sizes = np.bincount(units)
    if len(sizes) <= len(shares):
        raise UserError(
            f"Cannot make {len(shares) + 1} splits of {pool.n_items:,} items: with equal texts, "
            f"times and groups kept together, there are only {len(sizes)} to share out."
        )
    if sizes.max() >= max(_LARGE_UNIT * pool.n_items, 10) and not source.time:
        largest = pool.items.filter(units == sizes.argmax())
        what = (
            f"the group {listed(_column(largest, 'group', source.group)[:1])}"
            if source.group
            else f"the text {listed(largest['text'][:1])}"
        )
        logger.warning(
            f"{sizes.max():,} of {pool.n_items:,} items share {what}, directly or through other "
            "items. They all go to one split, which skews the splits' sizes and figures. Remove "
            "the copies, or group by something finer."
        )
    splits = np.zeros(len(sizes), dtype=np.int64)
    if source.time:
        first = np.full(len(sizes), pool.n_items)
        np.minimum.at(first, units, time_ranks(_column(pool.items, "time", source.time)))
        order = np.argsort(-first, kind="stable")
        splits[order] = _cut(sizes[order], shares)
        return splits[units]

    order = np.random.default_rng(source.seed).permutation(len(sizes))
    tallies = [np.zeros((len(sizes), own.n_classes), np.int32) for own in pool.votes.values()]
    for tally, (name, own) in zip(tallies, pool.votes.items(), strict=True):
        np.add.at(tally, (units[pool.rows[name]], own.majority()), 1)
    tally = np.hstack(tallies)
    # A unit is dealt with the rarest class that it holds, so that every split gets some of it.
    strata = np.where(tally > 0, tally.sum(axis=0), pool.n_items + 1).argmin(axis=1)
    for stratum in () if own_group(source) else np.unique(strata):
        members = order[strata[order] == stratum]
        if len(members) > len(shares):
            splits[members] = _cut(sizes[members], shares)
    if not splits.any():  # too few units to stratify
        splits[order] = _cut(sizes[order], shares)
    _warn_of_imbalance(pool.first, splits[units][next(iter(pool.rows.values()))], int(sizes.max()))
    return splits[units]


def _warn_of_imbalance(votes: Annotations, splits: NDArray[np.int64], largest: int) -> None:
    """Large units can leave a split with far too much or too little of a class."""
    counts = np.zeros((len(SPLITS), votes.n_classes))
    np.add.at(counts, (splits, votes.majority()), 1)
    usual = counts.sum(axis=0) / max(counts.sum(), 1)
    expected = counts.sum(axis=1, keepdims=True) * usual
    off = np.abs(np.log((counts + 0.5) / (expected + 0.5))) * (expected >= _ENOUGH_TO_TELL)
    split, label = np.unravel_index(off.argmax(), off.shape)
    if off.max() > np.log(_MOST_IMBALANCE):
        logger.warning(
            f"{counts[split, label] / counts[split].sum():.0%} of the {SPLITS[split]} items have "
            f"the label {votes.classes[label]!r}, against {usual[label]:.0%} of all items. That is "
            f"because items with the same text or group stay together, up to {largest:,} at a "
            "time. Before you train, remove most of the copies, or add a `split` column."
        )


def _cut(sizes: NDArray[np.int64], shares: dict[int, float]) -> NDArray[np.int64]:
    """Deal units out in order, at least one to each split. Training takes the rest."""
    splits = np.full(len(sizes), _TRAIN)
    start = 0
    for dealt, (split, share) in enumerate(shares.items()):
        middles = np.cumsum(sizes[start:]) - sizes[start:] / 2
        count = int(np.searchsorted(middles, share * sizes.sum()))
        end = min(start + max(count, 1), len(sizes) - (len(shares) - dealt))
        splits[start:end] = split
        start = end
    return splits


def split_units(items: pl.DataFrame, source: Source) -> NDArray[np.int64]:
    """Number the sets of items that must share a split: groups, equal times and equal texts."""
    keys, fixed = [], own_group(source)
    if group := source.group or fixed:
        keys.append(_column(items, "group", group))
    if source.time and not source.group:
        keys.append(pl.Series(time_ranks(_column(items, "time", source.time))))
    if "text" in items.columns and not (source.time or fixed):  # a later repost is a fair test
        text = items["text"]
        if (context := joined_context(items, context_columns(items, source))) is not None:
            text = context + "\0" + text  # the same words may mean something else in reply
        text = text.str.to_lowercase().str.replace_all(r"\s\s+|[^\S ]", " ")
        keys.append(text.str.strip_chars().replace("", None))
    row = pl.col("row")
    first = pl.when(pl.col("key").is_null()).then(row).otherwise(row.min().over("key"))
    links = [key.to_frame("key").with_row_index("row").select(first).to_series() for key in keys]
    if len(links) < 2:
        return np.unique(links[0] if links else np.arange(len(items)), return_inverse=True)[1]

    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    ends = (np.tile(np.arange(len(items)), 2), pl.concat(links).to_numpy())
    graph = coo_array((np.ones(2 * len(items)), ends), shape=(len(items), len(items)))
    return connected_components(graph, directed=False)[1].astype(np.int64)


def own_group(source: Source) -> str | None:
    """The column that a named set is split by, unless the settings name another way.

    Only that column decides, so the split is the same for any choice of questions and context.
    """
    named = None if source.group or source.time else DATA_SETS.get(source.path or "")
    return named.settings.get("group") if named else None


def _column(items: pl.DataFrame, role: str, name: str) -> pl.Series:
    return items[named_column(items.columns, role, name)]


def with_splits(rows: pl.DataFrame, source: Source) -> pl.DataFrame:
    """Turn the data's split column into `SPLIT`, with the values train, val and test."""
    own = user_columns(rows.columns)
    if source.split not in (None, "none"):
        name: str | None = named_column(own, "split", str(source.split))
    else:
        name = only_column([n for n in own if plain(n) == "split"], "split")
        if SPLIT in rows.columns and name:
            return rows.drop(name)  # the files' names have said it
    if name is None:
        return rows
    values = rows[name].fill_null("")
    splits = {value: split_named(value) for value in values.unique().sort().head(1000)}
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


def time_ranks(column: pl.Series) -> NDArray[np.int64]:
    """Each time's rank; equal times share one. Takes numbers and the usual ways to write a date."""
    text = column.cast(pl.String).str.strip_chars().replace("", None)
    if text.has_nulls():
        raise UserError(f"The time column {column.name!r} has {text.null_count():,} empty cells.")
    times = text.cast(pl.Float64, strict=False)
    if times.has_nulls():
        times = _dates(text)
    return times.rank("dense").to_numpy().astype(np.int64)


def _dates(column: pl.Series) -> pl.Series:
    text = column.str.replace(r"([0-9])T([0-9])", "$1 $2").str.replace_many(_ZONES)
    text = text.str.replace(r" ([+-][0-9:]+)$", "$1")
    known = _parsed(text, [*_with_clocks(_ISO), *_OTHERS])
    if not known.has_nulls():
        return known
    readings = [
        known.fill_null(_parsed(text, _with_clocks(days))) for days in (_DAY_FIRST, _MONTH_FIRST)
    ]
    whole = [reading for reading in readings if not reading.has_nulls()]
    if not whole:
        unread = column.filter(min(readings, key=pl.Series.null_count).is_null())[0]
        raise UserError(
            f"The time column {column.name!r} holds {unread!r}, which is not a number or a date. "
            "Write dates as 2024-01-31 or 2024-01-31 14:05:00."
        )
    if not whole[0].rank("dense").equals(whole[-1].rank("dense")):
        raise UserError(
            f"In the time column {column.name!r}, {column.filter(whole[0] != whole[-1])[0]!r} may "
            "have the day or the month first. Write dates as 2024-01-31."
        )
    return whole[0]


def _with_clocks(days: tuple[str, ...]) -> list[str]:
    return [day + clock for day in days for clock in _CLOCKS]


def _parsed(text: pl.Series, formats: list[str]) -> pl.Series:
    times = pl.repeat(None, len(text), dtype=pl.Int64, eager=True)
    for form in formats:
        if times.has_nulls():
            read = text.str.to_datetime(form, time_unit="us", strict=False)
            times = times.fill_null(read.dt.epoch("us"))
    return times
