"""Divide items into train, val and test, whatever the order of rows and the raters' names.

A unit is a set of items that must share a split: a group, a time, or the exact copies of a text.

There are two random draws. The stable one goes by an item's *lot*, a hash of its own text or group,
so no other item and no vote has a say in its split. The stratified one shuffles the units of each
class, so its shares are exact, but one more label deals all of them again. The price of stability
is uneven shares: of 300 items with 30 positives, the test split has 35 to 55 items and 2 to 8
positives, nine times in ten.

Stored runs find their splits by drawing them again, so neither draw may ever change.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any, TypeVar

import numpy as np
import polars as pl

from marginal_abuse.data.annotations import (
    SPLITS,
    Annotations,
    Floats,
    Ints,
    Mask,
    Questions,
    joined_context,
    with_unique_ids,
)
from marginal_abuse.data.columns import (
    SPLIT,
    context_columns,
    named_column,
    only_column,
    plain,
    split_named,
    user_columns,
)
from marginal_abuse.data.datasets import DATA_SETS, is_simulated
from marginal_abuse.data.same_text import exact_keys, exact_text, hashed, near_keys, skeleton_keys
from marginal_abuse.data.source import Source
from marginal_abuse.data.suggested_rows import (
    FOLD,
    NEW,
    apply_holdout_rules,
    first_votes,
    place_suggested,
    set_apart,
    was_suggested,
    with_came_later,
)
from marginal_abuse.errors import UserError, listed
from marginal_abuse.presets import fixed_data

logger = logging.getLogger(__name__)

Labels = TypeVar("Labels", Annotations, Questions)
_LARGE_UNIT = 0.15  # a share of the items, as large as a usual test split
_MOST_GOLD = 0.5  # the share of the items that may be tested for the sake of gold labels
_MOST_IMBALANCE = 1.5  # between a class's share of one split and its share of all items
_ENOUGH_TO_TELL = 20  # items of that class that the split should have
_UNITS_A_FOLD = 20  # with fewer, lots would make the folds too unequal, so they are dealt
_TIMES = fixed_data(__file__)


def assign_splits(annotations: Labels, source: Source, fold: Sequence[int] | None = None) -> Labels:
    """Return the same votes, with a `split` for every item.

    The data's own splits are kept, and one that it lacks is taken out of its training split.
    `source.time` or `source.group` replaces them, unless `source.split` names their column too.
    Otherwise the split is seeded, keeps equal texts together, and is drawn as `source.draw` says.
    With `fold=(k, K)`, fold k of K is the test split instead. Items with gold labels are tested,
    but half of a random sample of them validates. Several questions are split together. What
    `suggest` asked for is placed afterwards.
    """
    if isinstance(annotations, Annotations):
        return assign_splits(Questions.of(annotations), source, fold).first
    return apply_holdout_rules(split_items(annotations, source, fold))


def split_items(
    questions: Questions, source: Source, fold: Sequence[int] | None = None
) -> Questions:
    """Return every item and vote, split as in `assign_splits`, which then leaves some out.

    The `split` of an item that can be in none is null.
    """
    source = replace(source.with_defaults(), context=list(questions.first.context))
    if "split" in questions.items and (fold or not keeps_own_splits(questions, source)):
        logger.info(
            "The data's own splits are ignored, because the settings ask for another split."
        )
        questions = questions.with_items(with_unique_ids(questions.items).drop("split"))
    items = questions.items
    splits = items.get_column("split", default=pl.Series(["train"] * len(items)))
    is_free = splits.eq_missing("train")  # the data itself does not hold these out
    suggested = set_apart(items, bool(fold))
    splits = splits.set(pl.Series(suggested), None)
    if fold:
        source = replace(source, time=None)  # not even for the validation split
        tested = _folds(items.filter(~suggested), source, fold[1]) == fold[0]
        splits = splits.scatter(np.flatnonzero(~suggested)[tested], "test")
    present = set(splits.unique())
    if was_suggested(items).all():  # an item that a model picked is never tested
        present.add("test")
        source = replace(source, draw="stratified")  # every picked item's lot says train
    if "train" not in present:
        logger.warning("The data has no training split. Set `split` to none to split it afresh.")
        return questions
    if questions.gold_items().any():
        items = with_unique_ids(items)  # an item may move to a split where its id is taken
        tied = _tied_to_gold(questions, source)
        if tied.mean() <= _MOST_GOLD:
            splits = splits.set(pl.Series(tied), "test")
            where = "They all go to the test split."
            if source.gold_sample == "random":
                lots = item_lots(items, source)[_first_in_unit(items, source)]
                splits = splits.set(pl.Series(tied & (lots < 0.5)), "val")
                where = "They are divided between the validation and test splits."
            logger.info(
                f"{tied.sum():,} items have a gold label, or share a text or a group with one that "
                f"has. {where}"
            )
        else:
            logger.warning(
                f"{tied.mean():.0%} of the items have a gold label, or share a text or a group "
                "with one that has. Testing them all would leave too few to train on, so only "
                "those in the usual test split are judged against gold. No model sees a gold label."
            )

    wanted = {"test": source.test_fraction, "val": source.val_fraction}
    if shares := {name: share for name, share in wanted.items() if share and name not in present}:
        pool = splits.eq_missing("train").to_numpy()  # the splits that are lacking come out of it
        drawn = _draw(first_votes(questions).select_items(pool), shares, source)
        splits = splits.scatter(np.flatnonzero(pool), pl.Series(SPLITS)[drawn])
        sizes = ", ".join(f"{(splits == name).sum():,} {name}" for name in SPLITS)
        how = f"by {source.time!r}" if source.time else f"with seed {source.split_seed}"
        if fold:
            logger.info(f"Fold {fold[0] + 1} of {fold[1]}: {sizes}.")
        elif present.isdisjoint(wanted):
            logger.info(f"Split the items {how}: {sizes}.")
        else:
            logger.info(
                f"The data has no {' or '.join(shares)} split, so one is taken from the training "
                f"items {how}: {sizes}."
            )
    if suggested.any():
        splits = place_suggested(splits, items, _drawn_units(items, source)[1])
        if source.time and was_suggested(items, NEW).any():
            logger.warning(
                "Items that `suggest` marked as `new` are used for training, even those that are "
                "later than the test items."
            )
    if source.group and "text" in items and _is_stable(source):
        texts = exact_keys(items, questions.first.context)
        splits = _without_parted_copies(splits, texts, is_free)
    items = with_came_later(items, suggested)
    return questions.with_items(items.with_columns(split=splits))


def cross_fit_splits(questions: Questions, source: Source, n_folds: int) -> Questions:
    """Return the votes with every item in `train` and in a `FOLD`, but for those kept for `test`.

    Those are the data's own test items, or the `source.test_fraction`.
    """
    source = replace(source.with_defaults(), context=list(questions.first.context), val_fraction=0)
    split = pl.lit("train")
    # Groups shape the folds and follow a gold item, but they do not replace a test split.
    own = replace(source, split=source.split or "split")
    has_test = keeps_own_splits(questions, replace(source, group=None))
    has_test = has_test and "test" in questions.items["split"]
    if has_test or source.test_fraction:
        questions = assign_splits(questions, own if has_test else source)
        split = pl.col("split").replace("val", "train")
    items = with_unique_ids(questions.items).with_columns(split=split)
    folds = _folds(items, replace(source, time=None), n_folds)
    items = with_came_later(items, was_suggested(items)).with_columns(pl.Series(FOLD, folds))
    return questions.with_items(items)


def out_of_fold_items(questions: Questions, fold: Sequence[int] | None) -> Questions:
    """Return the items of `cross_fit_splits` that may certify a model, with the votes that may.

    They are those of one `fold`, or of all. An item that a model picked is no fair sample. Nor may
    an item judge if another fold has its text, as another group can.
    """
    pool = first_votes(questions.select_split("train"))
    texts = pl.DataFrame({"text": skeleton_keys(pool.items, pool.first.context)})
    is_apart = (pl.n_unique(FOLD).over("text") == 1) | (pl.col("text") == "")
    keep = texts.hstack([pool.items[FOLD]]).select(is_apart).to_series()
    if fold:
        keep &= pool.items[FOLD] == fold[0]
    return pool.select_items(keep.to_numpy() & ~was_suggested(pool.items, NEW))


def item_lots(items: pl.DataFrame, source: Source) -> Floats:
    """Return a number from 0 to 1 for each item, which is as good as random.

    It follows from `split_seed` and the item's group, or else its text and context, or else its id.
    Near copies of a text have one lot, so what a labelling tool does to spacing or punctuation does
    not change it.
    """
    keys = "item " + items["item"]
    if "text" in items:
        keys = near_keys(items, context_columns(items, source)).replace("", None).fill_null(keys)
    if source.group:
        groups = _column(items, "group", source.group).cast(pl.String).replace("", None)
        keys = ("group " + groups).fill_null(keys)
    return np.frombuffer(b"".join(hashed(f"{source.split_seed} " + keys)), "<u8") / 2**64


def split_by_lot(lots: Floats, source: Source) -> Ints:
    """Return each lot's split, as a position in `SPLITS`. The lowest lots are tested."""
    return 2 - np.digitize(lots, np.cumsum([source.test_fraction or 0, source.val_fraction or 0]))


def _is_stable(source: Source) -> bool:
    """Return whether items are split by their lots. Named and simulated sets never gain labels."""
    is_closed = source.path in DATA_SETS or is_simulated(source.path)
    return not source.time and (source.draw == "stable" if source.draw else not is_closed)


def _drawn_units(items: pl.DataFrame, source: Source) -> tuple[Floats | None, Ints]:
    """Return each unit's lot, ascending, and each item's unit. Only the stable draw has lots."""
    if _is_stable(source):
        return np.unique(item_lots(items, source), return_inverse=True)
    return None, split_units(items, source)


def _without_parted_copies(splits: pl.Series, texts: pl.Series, among: pl.Series) -> pl.Series:
    """Return the splits, with null for each item whose text another group has in a later split.

    If such groups were joined instead, one new item could move a whole old group. `texts` are the
    items' `exact_keys`, and only the items that `among` marks are compared.
    """
    rank = pl.col("split").replace_strict(SPLITS, range(len(SPLITS)))
    table = pl.DataFrame({"split": splits, "text": texts.set(~among, "")})
    parted = table.select((rank < rank.max().over("text")) & (pl.col("text") != "")).to_series()
    if parted.any():
        logger.info(
            f"{parted.sum():,} items are left out, because a held-out group has the same text."
        )
    return splits.set(parted, None)


def with_splits(rows: pl.DataFrame, source: Source) -> pl.DataFrame:
    """Return the rows, with the data's own split column moved to the internal column `SPLIT`.

    Its values become train, val or test. Rows with no such column come back as they are.
    """
    names = user_columns(rows.columns)
    if source.split and source.split != "none":
        name: str | None = named_column(names, "split", source.split)
    else:
        name = only_column([n for n in names if plain(n) == "split"], "split")
        if SPLIT in rows and name:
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


def keeps_own_splits(questions: Questions, source: Source) -> bool:
    """Return whether the data has splits, and the settings leave them in place."""
    replaced = source.split == "none" or (source.split is None and (source.time or source.group))
    return "split" in questions.items and not replaced


def item_units(questions: Questions, source: Source) -> Ints:
    """Return the number of each item's unit, with the context that the questions were read with."""
    return split_units(questions.items, replace(source, context=list(questions.first.context)))


def unit_names(items: pl.DataFrame, source: Source) -> pl.Series:
    """Return the name of each item's unit, which is the id of the first item in that unit."""
    return items["item"][_first_in_unit(items, source)]


def _first_in_unit(items: pl.DataFrame, source: Source) -> Ints:
    """Return, for each item, the position of the first item in its unit."""
    units = split_units(items, source)
    return np.unique(units, return_index=True)[1][units]


def _folds(items: pl.DataFrame, source: Source, n_folds: int) -> Ints:
    """Return each item's fold, from 0. No label is read, so none can reach its fold's model."""
    lots, units = _drawn_units(items, source)
    sizes = np.bincount(units)
    if len(sizes) < max(n_folds, 4):
        raise UserError(
            f"Cannot make {n_folds} folds of {len(items):,} items: with equal texts and groups "
            f"kept together, there are only {len(sizes)} to share out."
        )
    if lots is not None and len(lots) >= _UNITS_A_FOLD * n_folds:
        # A lot's first digits say whether it validates, so later ones give its fold.
        return (lots[units] * 2**32).astype(np.int64) % n_folds
    order = np.random.default_rng(source.split_seed).permutation(len(sizes))
    folds = np.empty_like(sizes)
    filled = np.zeros(n_folds, dtype=int)
    for unit in order[np.argsort(-sizes[order], kind="stable")]:
        folds[unit] = emptiest = filled.argmin()
        filled[emptiest] += sizes[unit]
    return folds[units]


def holds_gold_out(questions: Questions, source: Source) -> bool:
    """Return whether there are items with gold labels, and few enough to test them all."""
    return bool(0 < _tied_to_gold(questions, source).mean() <= _MOST_GOLD)


def _tied_to_gold(questions: Questions, source: Source) -> Mask:
    """Return which items have a gold label, or share a unit with one that has."""
    units = item_units(questions, source)
    return np.isin(units, units[questions.gold_items()])


def _draw(pool: Questions, shares: dict[str, float], source: Source) -> Ints:
    """Return the split of each item in `pool`, as a position in `SPLITS`.

    `shares` has the share of the items for each split to cut out, by its name. The rest train.
    """
    if source.time:  # copies of a text may part, since a later repost is a fair test
        times = time_ranks(_column(pool.items, "time", source.time))
        ties = _column(pool.items, "group", source.group) if source.group else pl.Series(times)
        units = _linked([ties], pool.n_items)
    else:
        lots, units = _drawn_units(pool.items, source)
    sizes = np.bincount(units)
    if len(sizes) <= len(shares):
        raise UserError(
            f"Cannot make {len(shares) + 1} splits of {pool.n_items:,} items: with equal texts, "
            f"times and groups kept together, there are only {len(sizes)} to share out."
        )
    splits = np.zeros_like(sizes)
    if source.time:
        starts = np.full_like(sizes, pool.n_items)
        np.minimum.at(starts, units, times)
        order = np.argsort(-starts, kind="stable")
        splits[order] = _cut(sizes[order], shares)
        return splits[units]

    if sizes.max() >= max(_LARGE_UNIT * pool.n_items, 10):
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
    tallies = []  # for each question, how many of a unit's items have each label
    for name, votes in pool.votes.items():
        tallies.append(np.zeros((len(sizes), votes.n_classes), np.int32))
        np.add.at(tallies[-1], (units[pool.rows[name]], votes.majority()), 1)
    if lots is None:
        splits = _stratified(sizes, np.hstack(tallies), shares, source)
    else:
        wanted = [0, *map(SPLITS.index, shares)]
        splits = split_by_lot(lots, source)
        splits[~np.isin(splits, wanted)] = 0
        # The best balanced question comes last, so that no other takes what it needs.
        for tally in sorted(tallies, key=lambda tally: np.sort(tally.sum(axis=0))[-2:][0]):
            _top_up(splits, wanted, tally)
    if sizes.max() >= 10:
        counts = np.eye(len(SPLITS))[splits].T @ tallies[0]
        _warn_of_imbalance(counts, pool.first.classes, sizes.max())
    return splits[units]


def _stratified(sizes: Ints, tally: Ints, shares: dict[str, float], source: Source) -> Ints:
    """Return each unit's split, as a position in `SPLITS`, with every class cut by `shares`.

    `sizes` are the units' numbers of items, and `tally` has them by label, as [units, labels].
    """
    splits = np.zeros_like(sizes)
    order = np.random.default_rng(source.split_seed).permutation(len(sizes))
    # A unit is dealt with the rarest class that it holds, so that every split gets some of it.
    strata = np.where(tally > 0, tally.sum(axis=0), sizes.sum() + 1).argmin(axis=1)
    if not fixed_group(source):
        for stratum in np.unique(strata):
            members = order[strata[order] == stratum]
            if len(members) > len(shares):
                splits[members] = _cut(sizes[members], shares)
    if not splits.any():  # too few units to stratify
        splits[order] = _cut(sizes[order], shares)
    return splits


def _top_up(splits: Ints, wanted: list[int], tally: Any) -> None:
    """Lend a unit to each `wanted` split that chance left without two classes, in place.

    A question can be neither trained nor judged on one class. Those two are its commonest. Training
    also needs each of its other classes, and may take the only unit of one. `tally` has the
    question's items, as [units, classes].
    """
    labels = np.argsort(tally.sum(axis=0), kind="stable")
    for label, split in [*product(labels[:-2], [0]), *product(labels[-2:], wanted)]:
        holds = tally[:, label] > 0
        counts = np.bincount(splits[holds], minlength=len(SPLITS))
        if not counts[split] and counts.max() > min(split, 1):
            splits[np.argmax(holds & (splits == counts.argmax()))] = split
            logger.info(
                f"By chance the {SPLITS[split]} split lacks a class, so it borrows one text or "
                "group until more labels give it its own."
            )


def _warn_of_imbalance(counts: Floats, classes: Sequence[str], largest: int) -> None:
    """Warn if large units left a split with far too much or too little of a class.

    `counts` has the number of items, as [splits, classes], and `largest` is that of the largest
    unit.
    """
    usual = counts.sum(axis=0) / max(counts.sum(), 1)
    expected = counts.sum(axis=1, keepdims=True) * usual
    off = np.abs(np.log((counts + 0.5) / (expected + 0.5))) * (expected >= _ENOUGH_TO_TELL)
    split, label = np.unravel_index(off.argmax(), off.shape)
    if off.max() > np.log(_MOST_IMBALANCE):
        logger.warning(
            f"{counts[split, label] / counts[split].sum():.0%} of the {SPLITS[split]} items have "
            f"the label {classes[label]!r}, against {usual[label]:.0%} of all items. That is "
            f"because items with the same text or group stay together, up to {largest:,} at a "
            "time. Before you train, remove most of the copies, or add a `split` column."
        )


def _cut(sizes: Ints, shares: dict[str, float]) -> Ints:
    """Return each unit's split, as a position in `SPLITS`. `sizes` are their numbers of items.

    Each split in `shares` takes the next units until it has its share of the items, and at least
    one. The rest train.
    """
    splits = np.zeros_like(sizes)
    start = 0
    for dealt, (split, share) in enumerate(shares.items()):
        middles = np.cumsum(sizes[start:]) - sizes[start:] / 2
        count = int(np.searchsorted(middles, share * sizes.sum()))
        end = min(start + max(count, 1), len(sizes) - (len(shares) - dealt))
        splits[start:end] = SPLITS.index(split)
        start = end
    return splits


def split_units(items: pl.DataFrame, source: Source) -> Ints:
    """Return each item's unit, as a number. Equal groups and texts make units; times do not."""
    keys = []
    fixed = fixed_group(source)
    if group := source.group or fixed:
        keys.append(_column(items, "group", group))
    if "text" in items and not fixed:
        text = items["text"]
        if (context := joined_context(items, context_columns(items, source))) is not None:
            text = context + "\0" + text  # the same words may mean something else in reply
        keys.append(exact_text(text))
    return _linked(keys, len(items))


def _linked(keys: list[pl.Series], n_items: int) -> Ints:
    """Return each item's unit, as a number. Items that any chain of equal keys joins share one.

    Each of `keys` is a column with a value for every item, and a null equals no other. The numbers
    are given out in the order of the items.
    """
    from scipy.sparse import coo_array, csgraph, eye_array

    graph = eye_array(n_items)
    for key in keys:
        rows = key.to_frame("key").with_row_index().drop_nulls()
        ends = rows.select("index", first=pl.min("index").over("key")).to_numpy().T
        graph += coo_array((np.ones(len(rows)), ends), graph.shape)
    return csgraph.connected_components(graph, directed=False)[1].astype(np.int64)


def fixed_group(source: Source) -> str | None:
    """Return the column that a named set is split by, unless `group` names another.

    Only that column decides, so the split is the same for any choice of questions and context.
    """
    named = None if source.group else DATA_SETS.get(source.path or "")
    return named.settings.get("group") if named else None


def _column(items: pl.DataFrame, role: str, name: str) -> pl.Series:
    """Return the column that the user named for a role, such as `group`."""
    return items[named_column(items.columns, role, name)]


# Times


def time_ranks(column: pl.Series) -> Ints:
    """Return each time's rank; equal times share one. Takes numbers and the usual date formats."""
    text = column.cast(pl.String).str.strip_chars().replace("", None)
    if text.has_nulls():
        raise UserError(f"The time column {column.name!r} has {text.null_count():,} empty cells.")
    times = text.cast(pl.Float64, strict=False)
    if times.has_nulls():
        times = _dates(text)
    return times.rank("dense").to_numpy().astype(np.int64)


def _dates(column: pl.Series) -> pl.Series:
    """Return dates as microseconds, or refuse them if their order is in doubt."""
    readings = date_readings(column)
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


def date_readings(column: pl.Series) -> list[pl.Series]:
    """Return each date as microseconds or null, twice: with the day first, and the month first."""
    text = column.str.replace(r"([0-9])T([0-9])", "$1 $2").str.replace_many(_TIMES["zones"])
    text = text.str.replace(r" ([+-][0-9:]+)$", "$1")
    return [_parsed(text, order) for order in ("day_first", "month_first")]


def _parsed(text: pl.Series, order: str) -> pl.Series:
    """Return each cell as microseconds, or null. `order` says how to read 01/02/2024."""
    times = pl.repeat(None, len(text), dtype=pl.Int64, eager=True)
    for pattern in _TIMES["unambiguous"] + _TIMES[order]:
        if times.has_nulls():
            read = text.str.to_datetime(pattern, time_unit="us", strict=False)
            times = times.fill_null(read.dt.epoch("us"))
    return times
