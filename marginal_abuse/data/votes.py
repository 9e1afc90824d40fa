"""From rows of answers to `Annotations`. Every layout and every command passes through here.

Rows become items, label values become classes, and a rater's repeated answers become one vote.
Each row that gives no vote is counted, with the reason.
"""

import itertools
import logging
import re
import shlex
import zlib
from collections import Counter
from pathlib import PurePath

import numpy as np
import polars as pl
from numpy.typing import NDArray

from marginal_abuse.data.annotations import MOST_RATERS, Annotations, Ints, Mask, ReadReport
from marginal_abuse.data.backgrounds import constant_columns
from marginal_abuse.data.columns import (
    COLUMN,
    DROPPED,
    FILE,
    ITEM,
    LABEL,
    RATER,
    ROW,
    SPLIT,
    TEXT,
    context_columns,
    is_unnamed,
    kept_name,
    named_column,
    named_context,
    user_columns,
)
from marginal_abuse.data.labels import EMPTY, FORMULA_ERRORS, SKIPPED, as_scale, map_labels
from marginal_abuse.data.readers.cells import AND, is_blank, trimmed
from marginal_abuse.data.readers.files import SUFFIX
from marginal_abuse.data.source import Source
from marginal_abuse.data.splits import time_ranks
from marginal_abuse.data.suggested_rows import is_requeried, with_requeried_raters
from marginal_abuse.errors import UserError, listed

logger = logging.getLogger(__name__)

_NO_RATER = "no rater id"
# The keys are the reasons that audit.json counts. Any other is a labelling tool's own status.
_WHY = {
    _NO_RATER: "with no rater id",
    "no item id": "with no item id",
    "no label": "with no label",
    "not rated": "that nobody rated",
    "in a totals row": "of totals",
    "skipped label": "with a label that --skip names",
    "repeated vote": "where a rater answered the same item again",
    "tied repeats": "where a rater gave one item different answers equally often",
    "replaced by the rater's later answer": "that the rater's later answer replaces",
}

_ONE_PERSON = (
    "If it is one person, give --rater_scope all, or --repeats last to keep the last answer."
)
_CLASHES = {
    FILE: "in different files. If each file numbers its own people, give --rater_scope file.",
    COLUMN: "in different columns. If each column names its own people, give --rater_scope column.",
    ROW: "in different rows. If several people filled one column, give --rater none.",
}


def rows_to_annotations(
    rows: pl.DataFrame, source: Source, taken: dict[str, tuple[str, str]], question: str
) -> Annotations:
    """Return the votes in one question's rows. `taken` says where each role came from."""
    dropped: Counter[str] = Counter()
    if (nameless := _is_no_id(rows[ITEM])).any():
        dropped["no item id"] = int(nameless.sum())
        rows = rows.filter(~nameless)
    items, item_index = item_table(rows, source)
    given = trimmed(rows[RATER]) if RATER in rows.columns else None
    names = _rater_ids(rows, given, source)

    keep = np.ones(len(rows), dtype=bool)
    if DROPPED in rows.columns:
        dropped.update(dict(rows[DROPPED].drop_nulls().value_counts().rows()))
        keep &= rows[DROPPED].is_null().to_numpy()

    def drop(reason: str, which: Mask | Ints) -> None:
        dropped[reason] += int(keep[which].sum())
        keep[which] = False
        if not keep.any():
            unknown = " If nobody knows who gave them, set `rater` to none."
            advice = unknown if dropped[_NO_RATER] else ""
            raise UserError(f"The data has no votes. {_skipped(dropped)}{advice}")

    drop(_NO_RATER, anonymous := _is_no_id(names if given is None else given).to_numpy())
    label_index, labels = _categories(rows[LABEL].fill_null(""))
    counts = np.bincount(label_index[keep], minlength=len(labels)).tolist()
    mapping = map_labels({label: n for label, n in zip(labels, counts, strict=True) if n}, source)
    codes = np.array([mapping.codes.get(label, EMPTY) for label in labels], np.int32)[label_index]
    drop("no label", codes == EMPTY)
    drop("skipped label", codes == SKIPPED)

    rater_index, raters = _categories(names)
    backgrounds = constant_columns(rows, raters, rater_index, ~anonymous)
    pairs = item_index.astype(np.int64) * len(raters) + rater_index
    repeats, later = None, is_requeried(rows)
    if later.any() and source.rater != "none":
        drop("replaced by the rater's later answer", np.isin(pairs, pairs[later & keep]) & ~later)
    if len(again := _repeated_rows(pairs, keep)):
        places = rows[[name for name in (ITEM, FILE, COLUMN, ROW) if name in rows.columns]][again]
        answers = places.with_columns(
            names[again].alias(RATER),
            row=again,
            pair=pairs[again],
            label=codes[again],
            later=later[again],
        )
        _refuse_clashes(answers.filter(~pl.col("later")), source)
        if source.rater == "none" and source.repeats in (None, "merge"):
            names = names.clone().scatter(again, _anonymous_ids(answers))
            rater_index, raters = _categories(names)
        else:
            repeats = _consistency(answers)
            winners, tied = _resolve_repeats(answers, source.repeats)
            drop("tied repeats", tied)
            drop("repeated vote", np.setdiff1d(again, winners, assume_unique=True))
    if len(raters) > MOST_RATERS:
        raise UserError(f"There are {len(raters):,} raters, and the limit is {MOST_RATERS:,}.")

    if later.any():
        items = with_requeried_raters(items, item_index, names, later)
    voted = np.bincount(item_index[keep], minlength=len(items)) > 0
    annotations = Annotations.build(
        items.filter(voted),
        raters,
        mapping.classes,
        (np.cumsum(voted, dtype=np.int32) - 1)[item_index[keep]],
        rater_index[keep],
        codes[keep],
        ReadReport(dict(sorted((+dropped).items())), mapping.summary, repeats, columns=taken),
        ordered=bool(source.grades),
        context=tuple(context_columns(items, source)),
        backgrounds=None if source.rater == "none" else backgrounds,
    )
    _log(annotations, _skipped(dropped), int((~voted).sum()), question)
    return annotations


def _is_no_id(ids: pl.Series) -> pl.Series:
    """Return which ids are empty or a spreadsheet's error, and so would merge many into one."""
    is_error = ids.is_in(FORMULA_ERRORS) if ids.str.starts_with("#").any() else False
    return (ids == "") | is_error


def _skipped(dropped: Counter[str]) -> str:
    """Return a sentence for each reason why rows gave no vote."""
    return " ".join(
        f"Skipped {count:,} {'rows' if count > 1 else 'row'} "
        f"{_WHY.get(reason, f'marked as {reason}')}."
        for reason, count in sorted((+dropped).items())
    )


def _repeated_rows(pairs: Ints, keep: Mask) -> Ints:
    """Return the kept rows whose pair of item and rater occurs more than once."""
    ordered = np.sort(pairs[keep])
    twice = ordered[1:][ordered[1:] == ordered[:-1]]
    if not len(twice):
        return twice
    return np.flatnonzero(keep & pl.Series(pairs).is_in(pl.Series(twice).implode()).to_numpy())


def _resolve_repeats(answers: pl.DataFrame, rule: str | None) -> tuple[Ints, Ints]:
    """Return the rows that stand for a rater's repeated answers, and the rows that tie."""
    if rule == "error":
        raise UserError(
            f"Rater {listed(answers[RATER][:1])} answered item {listed(answers[ITEM][:1])} more "
            "than once, which --repeats error forbids."
        )
    if rule == "last":
        last = answers.group_by("pair").agg(pl.col("row").max())["row"].to_numpy()
        return last, last[:0]
    tally = answers.group_by("pair", "label").agg(pl.col("row").min(), pl.len())
    best = tally.filter(pl.col("len") == pl.col("len").max().over("pair"))
    winners = best.filter(pl.col("pair").is_unique())
    return winners["row"].to_numpy(), answers.join(winners, on="pair", how="anti")["row"].to_numpy()


def _consistency(answers: pl.DataFrame) -> pl.DataFrame:
    """Return how many items each rater answered again, and how many of those alike."""
    pairs = answers.group_by("pair", rater=RATER).agg(same=pl.col("label").n_unique() == 1)
    counts = pairs.group_by("rater").agg(repeated=pl.len(), consistent=pl.col("same").sum())
    return counts.cast({"repeated": pl.Int64, "consistent": pl.Int64}).sort("rater")


def _log(annotations: Annotations, skipped: str, n_unvoted: int, question: str) -> None:
    """Say what was read, and warn of signs that it was misread."""
    about, mapping = f"{question}: " if question else "", annotations.report.mapping
    if annotations.is_binary:
        sides = [[value for value in mapping if mapping[value] == name] for name in "10"]
        positive, negative = (listed(side, 20) or "nothing" for side in sides)
        labels = f"{positive} read as positive; {negative} as negative"
    elif annotations.ordered:
        labels = f"the grades are {listed(annotations.classes, 20)}, lowest first"
    else:
        labels = f"the classes are {listed(annotations.classes, 20)}"
    lost = f" {n_unvoted:,} items have no vote and are left out." if n_unvoted else ""
    read = (
        f"Read {annotations.n_votes:,} votes by {annotations.n_raters:,} raters "
        f"on {annotations.n_items:,} items."
    )
    if question:  # one line each, and no warning, since a rater may skip one of several
        logger.info(f"{about}{read} Labels: {labels}. {skipped}".rstrip())
    else:
        logger.info(read)
        logger.info(f"Labels: {labels}.")
        if skipped:
            logger.warning(skipped + lost)
    if annotations.ordered:
        if unused := [name for name in annotations.classes if name not in mapping.values()]:
            logger.warning(f"{about}No vote has the grade {listed(unused)}.")
    elif scale := as_scale(annotations.classes):
        logger.warning(
            f"{about}These labels look like a scale, but are read as classes in no order. If they "
            f"are one, give them lowest first: --grades {shlex.quote('[' + ','.join(scale) + ']')}"
        )
    items = annotations.items
    one_each = annotations.n_votes == len(items) and annotations.n_raters > 1
    if one_each and "text" in items.columns and items["text"].n_unique() < 0.7 * len(items):
        logger.warning(
            "Every item has one vote, yet texts repeat. If the item column only numbers the "
            "rows, set `item` to none, so that rows with the same text become one item."
        )


# From a row for each answer to a row for each item


def item_table(rows: pl.DataFrame, source: Source) -> tuple[pl.DataFrame, NDArray[np.int32]]:
    """Return the items in order of appearance, and each row's position among them.

    A further column is kept if it is constant within every item, so it describes the item.
    """
    keys = [name for name in (ITEM, SPLIT) if name in rows.columns]
    index, first = _factorize(*(rows[name] for name in keys))
    items = {name.strip(): rows[name].gather(first) for name in keys}
    if TEXT in rows.columns:
        items["text"] = _texts(rows, TEXT, index, first)
    further = user_columns(rows.columns)
    time = named_column(further, "time", source.time) if source.time else None
    group = named_column(further, "group", source.group) if source.group else None
    context = named_context(further, source)
    is_first_round = pl.Series(~is_requeried(rows))
    for name in further:
        if name in context:
            items[kept_name(name)] = _texts(rows, name, index, first)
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
            differs.any() or values.is_null().all() or is_unnamed(name)
        ):
            continue
        items[kept_name(name)] = values.str.replace_all(AND, ", ", literal=True)
    return pl.DataFrame(items), index


def _factorize(*keys: pl.Series) -> tuple[NDArray[np.int32], Ints]:
    """Return each row's number among the distinct keys, and each number's first row.

    Keys are numbered as they first appear. This is several times quicker than a join.
    """
    # An item's rows are usually next to each other, so only the first of each run is looked up.
    differs = np.logical_or.reduce([key.ne_missing(key.shift()).to_numpy() for key in keys])
    differs[:1] = True
    starts = np.flatnonzero(differs)
    table = pl.DataFrame({str(place): key.filter(differs) for place, key in enumerate(keys)})
    for (
        seed
    ) in itertools.count():  # hashes sort faster than strings; if two ever collide, try other ones
        codes = np.unique(table.hash_rows(seed).to_numpy(), return_inverse=True)[1]
        first = np.full(len(starts), len(starts))
        np.minimum.at(first, codes, np.arange(len(starts)))
        if table[first[codes]].equals(table):
            break
    rows = np.repeat(starts[first[codes]], np.diff(starts, append=len(differs)))
    is_first = rows == np.arange(len(rows))
    return (np.cumsum(is_first, dtype=np.int32) - 1)[rows], np.flatnonzero(is_first)


def _categories(column: pl.Series) -> tuple[NDArray[np.uint32], list[str]]:
    """Return each row's position among a column's few distinct values, and those values."""
    values = column.unique(maintain_order=True)
    return column.cast(pl.Enum(values)).to_physical().to_numpy(), values.to_list()


def _per_item(
    column: pl.Series, index: NDArray[np.int32], first: Ints
) -> tuple[pl.Series, pl.Series]:
    """Return each item's first value, and which rows have another."""
    values = column.gather(first)
    return values, column.ne_missing(values.gather(index))


def _texts(rows: pl.DataFrame, name: str, index: NDArray[np.int32], first: Ints) -> pl.Series:
    """Return each item's text from one column, or refuse an item that has two."""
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


# Who gave each vote. Two people are never merged unless the user says so.


def _rater_ids(rows: pl.DataFrame, given: pl.Series | None, source: Source) -> pl.Series:
    """Return each row's rater. `given` has the ids in the data, if it has any."""
    files = None
    if source.by_file:
        names = {file: _short_name(file) for file in rows[FILE].unique()}
        if len({*names.values()}) < len(names) and SPLIT not in rows.columns:
            names = {file: "/".join(PurePath(file).parts[-2:]) for file in names}
        files = rows[FILE].replace_strict(names)
    if given is None:
        if files is not None and (source.rater == "file" or not source.items):
            return files
        given = pl.repeat("all", len(rows), eager=True)
        if source.items:  # a row for each rater
            given = "row " + (rows[ROW] + 1).cast(pl.String)
    if source.rater_scope == "column" and COLUMN not in rows.columns and not source.raters:
        raise UserError(
            "With --rater_scope column, `rater` must be a pattern that matches several columns."
        )
    scopes = {"column": rows.get_column(COLUMN, default=None), "file": files}
    scope = scopes.get(source.rater_scope or "")
    return given if scope is None else (scope + "/" + given).zip_with(given != "", given)


def _refuse_clashes(answers: pl.DataFrame, source: Source) -> None:
    """Refuse one id's different answers to an item, if they are from places that may be two people.

    `answers` has the repeated votes, with their `pair` of item and rater and their `label`.
    """
    if source.rater_scope == "all" or source.repeats in ("last", "error"):
        return
    differing = answers.filter(pl.col("label").n_unique().over("pair") > 1)
    for place in (place for place in _CLASHES if place in answers.columns):
        clashes = differing.filter(pl.col(place).n_unique().over("pair") > 1)
        if clashes.is_empty() or (source.rater == "none" and (place != FILE or source.raters)):
            continue
        first = clashes.filter(pl.col("pair") == clashes["pair"][0])
        names = first[place].cast(pl.String).unique(maintain_order=True)
        where = "" if place == ROW else f" ({listed(map(_short_name, names))})"
        if source.rater == "none":
            raise UserError(
                f"Item {listed(first[ITEM][:1])} has different answers in the files{where}. If "
                "each file is one rater's, give --rater file. If not, give --rater_scope all."
            )
        raise UserError(
            f"Rater {listed(first[RATER][:1])} gave item {listed(first[ITEM][:1])} different "
            f"answers{where} {_CLASHES[place]} {_ONE_PERSON}"
        )


def _anonymous_ids(answers: pl.DataFrame) -> pl.Series:
    """Return ids for the unknown people behind an item's votes: `all`, `all (2)` and so on."""
    logger.warning(
        "The raters of these votes are unknown, so every row or cell counts as a vote of its "
        "own. Figures about single raters, and methods that model them, mean little here."
    )
    # This order depends neither on that of the rows, nor on the labels alone.
    keys = answers.select(pl.format("{} {}", "label", ITEM)).to_series()
    order = pl.Series([zlib.crc32(key.encode()) for key in keys])
    order += 2**32 * answers["later"].cast(pl.Int64)  # a vote that `suggest` asked for comes last
    nth = answers.with_columns(n=order).select(pl.col("n").rank("ordinal").over("pair")).to_series()
    return (answers[RATER] + " (" + nth.cast(pl.String) + ")").zip_with(nth > 1, answers[RATER])


def _short_name(file: str) -> str:
    """Return a file's name without its folder and suffix, or a sheet's name."""
    return re.sub(f".*{SUFFIX}#|{SUFFIX}$", "", PurePath(file).name)
