"""From rows of answers to `Annotations`. Every layout and every command passes through here.

Rows become items, label values become classes, and a rater's repeated answers become one vote.
Each row that gives no vote is counted, with the reason.

Throughout, `rows` has a row for each answer. Its columns `ITEM`, `RATER`, `LABEL` and so on are the
internal ones in `columns.py`, and the others are the user's further columns. `repeated` has the
rows in which a rater answered an item more than once, with `pair` (a number for the item and
rater), `label` (the class's position) and `later` (whether `suggest` asked for the vote).
"""

import logging
import re
import zlib
from collections import Counter
from dataclasses import dataclass
from os.path import commonprefix
from pathlib import PurePath

import numpy as np
import polars as pl

from marginal_abuse.data.annotations import MOST_RATERS, Annotations, Index, Mask, ReadReport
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
    without,
)
from marginal_abuse.data.labels import (
    EMPTY,
    FORMULA_ERRORS,
    SKIPPED,
    as_scale,
    map_labels,
    subject_of,
)
from marginal_abuse.data.readers.cells import AND, check_size, is_blank, nulls, trimmed
from marginal_abuse.data.readers.files import SUFFIX
from marginal_abuse.data.source import Source, flag
from marginal_abuse.data.splits import time_ranks, with_splits
from marginal_abuse.data.suggested_rows import is_requeried, with_requeried_raters
from marginal_abuse.errors import UserError, counted, listed
from marginal_abuse.presets import fixed_data

logger = logging.getLogger(__name__)

_NO_ID = ["", *FORMULA_ERRORS]  # as ids, these would merge many items or raters into one
_NO_RATER = "no rater id"
_WHY = fixed_data(__file__)  # how a message words each reason to drop a row
# What to tell a user whose rater answered an item differently in two such places.
_CLASHES = {
    FILE: "in different files. If each file numbers its own people, give --rater_scope file.",
    COLUMN: "in different columns. If each column names its own people, give --rater_scope column.",
    ROW: "in different rows. If those are different items, list the columns that are the id "
    "together, as in --item id,topic. If several people filled one column, give --rater none.",
}


@dataclass
class Answers:
    """One question's answers, before they become votes.

    Attributes:
        rows: A row for each answer, with `ITEM`, `RATER`, `LABEL` and `TEXT` where the data has
            them, and its further columns.
        taken: For each role, where it was taken from and one of its values.
        source: The settings that apply to this question.
        heading: The names of its columns of labels, unless they are those of raters or items.
    """

    rows: pl.DataFrame
    taken: dict[str, tuple[str, str]]
    source: Source
    heading: str = ""


def rows_to_annotations(answers: Answers, question: str) -> Annotations:
    """Return the votes in one question's answers. `question` is its name, for the log."""
    source = answers.source
    rows = with_splits(answers.rows, source)
    has_id = ~rows[ITEM].is_in(_NO_ID)
    dropped = Counter({"no item id": len(rows) - int(has_id.sum())})
    rows = rows.filter(has_id)
    items, item_index = item_table(rows, source)
    may_ask_of_ids = source.asks and TEXT in rows and not source.item
    if may_ask_of_ids and FILE in rows and SPLIT not in rows:
        _refuse_own_ids(rows)
    names = _rater_ids(rows, source)

    # `keep` marks the rows that still count as votes.
    statuses = rows.get_column(DROPPED, default=nulls(len(rows)))
    dropped.update(dict(statuses.drop_nulls().value_counts().rows()))
    keep = statuses.is_null().to_numpy(writable=True)

    def drop(reason: str, which: Mask | Index) -> None:
        """Stop counting these rows as votes, and tally the reason. Refuse if no vote is left."""
        dropped[reason] += int(keep[which].sum())
        keep[which] = False
        if not keep.any():
            unknown = " If nobody knows who gave them, set `rater` to none."
            advice = unknown if dropped[_NO_RATER] else ""
            raise UserError(f"The data has no votes. {_skipped(dropped)}{advice}")

    drop(_NO_RATER, anonymous := names.is_in(_NO_ID).to_numpy())
    labels = rows[LABEL].fill_null("")
    mapping = map_labels(dict(labels.filter(keep).value_counts().sort(LABEL).rows()), source)
    codes = labels.replace_strict(mapping.codes, default=EMPTY).to_numpy()
    drop("no label", codes == EMPTY)
    drop("skipped label", codes == SKIPPED)

    is_nameless = source.rater == "none"
    backgrounds = None if is_nameless else constant_columns(rows.with_columns(names), ~anonymous)
    rater_index, raters = _categories(names)

    # Each pair of item and rater may have one vote.
    pairs = item_index.astype(np.int64) * len(raters) + rater_index
    repeats = None
    later = is_requeried(rows)
    if later.any() and not is_nameless:
        drop("replaced by the rater's later answer", np.isin(pairs, pairs[later & keep]) & ~later)
    in_order = np.sort(pairs[keep])
    if len(twice := in_order[1:][np.diff(in_order) == 0]):
        if is_nameless:
            check_size(len(rows), "votes by unknown raters")
        again = np.flatnonzero(keep & pl.Series(pairs).is_in(pl.Series(twice).implode()).to_numpy())
        places = rows.drop(user_columns(rows.columns))
        repeated = places.with_columns(names, pair=pairs, label=codes, later=later)[again]
        _refuse_clashes(repeated.filter(later=False), source)
        if is_nameless and source.repeats in (None, "merge"):
            names = names.clone().scatter(again, _anonymous_ids(repeated))
            rater_index, raters = _categories(names)
        else:
            repeats = _consistency(repeated)
            stands, is_tied = _resolve_repeats(repeated, source.repeats)
            drop("tied repeats", again[is_tied])
            drop("repeated vote", again[~stands])
    if len(raters) > MOST_RATERS:
        raise UserError(f"There are {len(raters):,} raters, and the limit is {MOST_RATERS:,}.")

    if later.any():
        items = with_requeried_raters(items, item_index, names, later)
    voted = np.bincount(item_index[keep], minlength=len(items)) > 0
    annotations = Annotations.build(
        items.filter(voted),
        raters,
        mapping.classes,
        (np.cumsum(voted) - 1)[item_index[keep]],
        rater_index[keep],
        codes[keep],
        report=ReadReport(
            dict(sorted((+dropped).items())),
            mapping.summary,
            repeats,
            columns=answers.taken,
            # A survey's row is one person. The votes of a frame are saved under their made-up ids.
            anonymous=(is_nameless and not source.items) or "all (2)" in raters,
            subject=subject_of(answers.heading, mapping),
        ),
        ordered=bool(source.grades),
        context=tuple(context_columns(items, source)),
        backgrounds=backgrounds,
    )
    if (
        may_ask_of_ids and not source.texts and answers.taken["item"][0] != "'item'"
    ):  # that name is plain
        _refuse_numbered_votes(annotations)
    _log(annotations, _skipped(dropped), len(items), question)
    if source.asks and not (source.grades or source.harmless):
        _check_scale(annotations)
    return annotations


def _skipped(dropped: Counter[str]) -> str:
    """Return a sentence for each reason why rows gave no vote."""
    return " ".join(
        f"Skipped {count:,} {'rows' if count > 1 else 'row'} "
        f"{_WHY.get(reason, f'marked as {reason}')}."
        for reason, count in sorted((+dropped).items())
    )


def _resolve_repeats(repeated: pl.DataFrame, rule: str | None) -> Mask:
    """Return two masks over the repeated answers, as [2, answers]: `stands` and `tied`.

    An answer stands if it is its rater's last on the item, with the rule `last`, or else the first
    with their commonest label. Where several would stand, all the answers of that pair are tied.
    """
    if rule == "error":
        raise UserError(
            f"Rater {listed(repeated[RATER][:1])} answered item {listed(repeated[ITEM][:1])} more "
            "than once, which --repeats error forbids."
        )
    if rule == "last":
        stands = pl.col("pair").is_last_distinct()
    else:
        repeated = repeated.with_columns(count=pl.len().over("pair", "label"))
        is_commonest = pl.col("count") == pl.max("count").over("pair")
        stands = is_commonest & pl.struct("pair", "label").is_first_distinct()
    repeated = repeated.with_columns(stands=stands)
    return repeated.select("stands", tied=pl.sum("stands").over("pair") > 1).to_numpy().T


def _consistency(repeated: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each rater: `rater`, `repeated` and `consistent`.

    These count the items that they answered more than once, and those of them on which all of their
    answers agree.
    """
    pairs = repeated.group_by("pair", rater=RATER).agg(same=pl.n_unique("label") == 1)
    counts = pairs.group_by("rater").agg(repeated=pl.len(), consistent=pl.sum("same"))
    return counts.cast({pl.UInt32: pl.Int64}).sort("rater")


def _log(votes: Annotations, skipped: str, n_items: int, question: str) -> None:
    """Say what was read of `n_items` items, and warn of what gave no vote.

    `n_items` includes those with no vote, and `skipped` is the text from `_skipped`.
    """
    about = question and f"{question}: "
    mapping = votes.report.mapping
    if votes.is_binary:
        positive = [value for value in mapping if mapping[value] == "1"]
        negative = without(mapping, positive)
        labels = (
            f"{listed(positive, 20) or 'nothing'} read as positive; "
            f"{listed(negative, 20) or 'nothing'} as negative"
        )
    elif votes.ordered:
        labels = f"the grades are {listed(votes.classes, 20)}, lowest first"
    else:
        labels = f"the classes are {listed(votes.classes, 20)}; --harmless names a harmless one"
    read = (
        f"Read {counted(votes.n_votes, 'vote')} by {counted(votes.n_raters, 'rater')} on "
        f"{counted(votes.n_items, 'item')}."
    )
    if question:  # one line each, and no warning, since a rater may skip one of several
        logger.info(f"{about}{read} Labels: {labels}. {skipped}".rstrip())
    else:
        logger.info(f"{read}\nLabels: {labels}.")
        if n_unvoted := n_items - votes.n_items:
            skipped += f" {n_unvoted:,} items have no vote and are left out."
        if skipped:
            logger.warning(skipped)
    if votes.ordered and (unused := without(votes.classes, mapping.values())):
        logger.warning(f"{about}No vote has the grade {listed(unused)}.")


def _check_scale(votes: Annotations) -> None:
    """Refuse unordered classes that the votes show to be grades, or warn if only their names do.

    On a scale, raters who disagree pick neighbours, far more often than chance would have it.
    """
    if not (scale := as_scale(votes.classes)):
        return
    advice = (
        "These labels look like a scale. If they are one, give them lowest first: "
        f"{flag('grades', scale)}. If they are classes in no order, name the one that needs no "
        "flag with --harmless, or give --doubts ignore. If they count votes, list the columns that "
        "do as --counts."
    )
    counts = votes.with_classes(tuple(scale)).class_counts()
    totals = counts.sum(axis=0)
    pairs, chance = np.triu([counts.T @ counts, np.outer(totals, totals)], 1)
    if pairs.trace(1) - pairs.sum() * chance.trace(1) / chance.sum() > 1.5 * pairs.sum() ** 0.5:
        raise UserError(advice)
    logger.warning(advice)


def _refuse_numbered_votes(votes: Annotations) -> None:
    """Refuse an item column that only numbers the votes: each item has one, yet texts repeat."""
    texts = votes.items.remove(text="").select("text", *votes.context)
    if votes.n_votes == votes.n_items and texts.n_unique() < 0.7 * len(texts):
        raise UserError(
            "Every item has one vote, yet texts repeat, so the item column may only number the "
            "rows. If equal texts are one item, give --item none. If each row is an item of its "
            "own, give --doubts ignore."
        )


# From a row for each answer to a row for each item


def item_table(rows: pl.DataFrame, source: Source) -> tuple[pl.DataFrame, Index]:
    """Return a table of the items in order of appearance, and each row's position in it.

    It has `item`, and `split` and `text` if the rows do. A further column is kept if it is constant
    within every item, so it describes the item.
    """
    keys = [name for name in (ITEM, SPLIT) if name in rows]
    index, first = _factorize(rows[keys])
    items = {name.strip(): rows[name][first] for name in keys}
    if TEXT in rows:
        items["text"] = _texts(rows, TEXT, index, first)
    further = user_columns(rows.columns)
    time = source.time and named_column(further, "time", source.time)
    group = source.group and named_column(further, "group", source.group)
    context = named_context(further, source)
    is_first_round = pl.Series(~is_requeried(rows))  # a later vote lacks the item's columns
    for name in further:
        if name in context:
            items[kept_name(name)] = _texts(rows, name, index, first)
            continue
        column = rows[name].replace("", None)
        values = column[first]
        differs = column.ne_missing(values[index]) & is_first_round
        if name not in (time, group):
            if differs.any() or not values.count() or is_unnamed(name):
                continue
        elif differs.any() and name != time:
            raise UserError(
                f"Item {listed(rows[ITEM].filter(differs)[:1])} has more than one {name!r}."
            )
        elif differs.any():  # these are the times of the votes: an item is as old as its first
            timed = np.flatnonzero(column.is_not_null())
            latest_first = timed[np.argsort(-time_ranks(column[timed]), kind="stable")]
            earliest = first.copy()
            earliest[index[latest_first]] = latest_first
            values = column[earliest]
        items[kept_name(name)] = values.str.replace_all(AND, ", ", literal=True)
    return pl.DataFrame(items), index


def _refuse_own_ids(rows: pl.DataFrame) -> None:
    """Refuse a file that shares no id with the others, though most of its texts are theirs too."""
    n_files = pl.n_unique(FILE)
    rows = rows.filter(pl.col(TEXT) != "").with_columns(
        ids=n_files.over(ITEM), texts=n_files.over(TEXT)
    )
    is_apart = (pl.max("ids") == 1) & (pl.median("texts") > 1) & (pl.n_unique(TEXT) > 2)
    if len(apart := rows.filter(is_apart.over(FILE))[FILE]):
        raise UserError(
            f"{apart[0]} has the other files' texts under other ids, so its votes would be on "
            "other items. If equal texts are one item, give --item none. If they are not, give "
            "--doubts ignore."
        )


def _factorize(keys: pl.DataFrame) -> tuple[Index, Index]:
    """Return each row's number among the distinct rows, and where each of those first occurs.

    The distinct rows are numbered from 0, in order of appearance.
    """
    # An item's rows are usually together, so only the first of each such run is looked up.
    joined = keys.to_struct()
    starts = joined.ne_missing(joined.shift())
    runs = keys.filter(starts).lazy().with_row_index()  # a lazy query groups twice as fast
    leaders = runs.select(pl.min("index").over(keys.columns)).collect()["index"].to_numpy()
    is_first = leaders == np.arange(len(leaders))
    index = (np.cumsum(is_first, dtype=np.int32) - 1)[leaders]
    return index[starts.cum_sum() - 1], np.flatnonzero(starts)[is_first]


def _categories(column: pl.Series) -> tuple[Index, list[str]]:
    """Return each row's position among a column's few distinct values, and those values."""
    values = column.unique(maintain_order=True)
    return column.cast(pl.Enum(values)).to_physical().to_numpy(), values.to_list()


def _texts(rows: pl.DataFrame, name: str, index: Index, first: Index) -> pl.Series:
    """Return each item's text from one column, or refuse an item that has two.

    `index` is each row's item, and `first` is each item's first row.
    """
    column = rows[name].fill_null("")
    texts = column[first]
    if column.equals(texts[index]):
        return texts
    # A text may be on only one of an item's rows, or differ in its spaces.
    written = pl.DataFrame({"index": index, "text": column}).filter(~is_blank(column))
    versions = written.group_by("index").agg(
        pl.min("text"),
        versions=pl.col("text").str.strip_chars().str.replace_all(r"\s+", " ").n_unique(),
    )
    if len(clashes := versions.filter(pl.col("versions") > 1)["index"].sort()):
        both = written.filter(index=clashes[0])["text"].unique(maintain_order=True)
        same = len(commonprefix(both[:2].to_list()))  # noqa: RUF071 (these are no paths)
        both = both.str.slice(max(same - 30, 0))  # so that the difference shows
        raise UserError(
            f"Item {listed(rows[ITEM][first[clashes]], 3)} has more than one "
            f"{'text' if name == TEXT else repr(name)}: {listed(both, 2)}. Make them the "
            "same. If the wrong columns "
            f"were taken, set `item` or `{'text' if name == TEXT else 'context'}`."
        )
    return texts.scatter(versions["index"], versions["text"])


# Who gave each vote. Two people are never merged unless the user says so.


def _rater_ids(rows: pl.DataFrame, source: Source) -> pl.Series:
    """Return the id of each row's rater, as the column `RATER`. An id that is missing stays so.

    With no column of raters, the id is the file's name, `row <n>` or `all`. With a `rater_scope` of
    file or column, that place's name goes before the id.
    """
    scope = None
    if source.by_file:
        names = {file: _short_name(file) for file in rows[FILE].unique()}
        if len({*names.values()}) < len(names) and SPLIT not in rows:
            names = {file: "/".join(PurePath(file).parts[-2:]) for file in names}
        scope = rows[FILE].replace_strict(names)
    if RATER in rows:
        ids = trimmed(rows[RATER])
    elif scope is not None and (source.rater == "file" or not source.items):
        return scope.alias(RATER)
    elif source.items:  # a row for each rater
        ids = "row " + (rows[ROW] + 1).cast(pl.String)
    else:
        ids = pl.repeat("all", len(rows), eager=True)
    if source.rater_scope == "column":
        scope = rows.get_column(COLUMN, default=None)
        if scope is None and not source.raters:
            raise UserError(
                "With --rater_scope column, `rater` must be a pattern that matches several columns."
            )
    if scope is not None and source.rater_scope in ("column", "file"):
        ids = ids.zip_with(ids.is_in(_NO_ID), scope + "/" + ids)
    return ids.alias(RATER)


def _refuse_clashes(repeated: pl.DataFrame, source: Source) -> None:
    """Refuse one id's different answers to an item, if they are from places that may be two people.

    `repeated` has the repeated votes, with their `pair` of item and rater and their `label`.
    """
    if source.rater_scope == "all" or source.repeats in ("last", "error"):
        return
    # An unknown rater's equal answers clash too: a file that repeats another would double them.
    if source.rater != "none" or not source.asks:
        repeated = repeated.filter(pl.n_unique("label").over("pair") > 1)
    for place, advice in _CLASHES.items():
        if place not in repeated or (source.rater == "none" and (place != FILE or source.raters)):
            continue
        clashes = repeated.filter(pl.n_unique(place).over("pair") > 1)
        if clashes.is_empty():
            continue
        first = clashes.filter(pair=clashes["pair"][0])
        names = first[place].unique(maintain_order=True)
        where = "" if place == ROW else f" ({listed(map(_short_name, names))})"
        if source.rater == "none":
            raise UserError(
                f"Item {listed(first[ITEM][:1])} has answers in several files{where}. If one file "
                "only repeats the others, move it out. If each file is one rater's, give --rater "
                "file. If not, give --rater_scope all."
            )
        raise UserError(
            f"Rater {listed(first[RATER][:1])} gave item {listed(first[ITEM][:1])} different "
            f"answers{where} {advice} If it is one person, give --rater_scope all, or --repeats "
            "last to keep the last answer."
        )


def _anonymous_ids(repeated: pl.DataFrame) -> pl.Series:
    """Return a rater id for each of the `repeated`: `all`, `all (2)` and so on within an item."""
    logger.info("The raters are unknown, so every row or cell counts as a vote of its own.")
    # This order does not depend on that of the rows. Stored runs know their votes by it.
    votes = repeated["label", ITEM].iter_rows()
    lots = pl.Series([zlib.crc32(f"{label} {item}".encode()) for label, item in votes])
    nth = pl.struct("later", "lot").rank("ordinal").over("pair")  # `suggest`'s votes come last
    ids = pl.when(nth > 1).then(pl.format("{} ({})", RATER, nth)).otherwise(RATER)
    return repeated.with_columns(lot=lots).select(ids).to_series()


def _short_name(file: str) -> str:
    """Return a file's name without its folder and suffix, or a sheet's name."""
    return re.sub(f".*{SUFFIX}#|{SUFFIX}$", "", PurePath(file).name)
