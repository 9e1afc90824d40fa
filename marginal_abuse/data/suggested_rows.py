"""The answers to what `suggest` asked for, which must not bias the judging of a model.

Such a row has a `kind`: `new` (picked by a model, so no fair sample), `test` (drawn at random) or
`again` (a further vote on a known item). Reading links these rows to the earlier labels, and leaves
two columns on the items. Splitting goes by those: it draws the earlier items' splits as if nothing
had been added, so that a model from before can still be compared with the next.
"""

import logging
from collections.abc import Iterator

import numpy as np
import polars as pl
from numpy.typing import NDArray

from marginal_abuse.data.annotations import Annotations, Ints, Mask, Questions
from marginal_abuse.data.columns import (
    ITEM,
    KIND,
    SPLIT,
    TEXT,
    globbed_columns,
    matching_columns,
    named_context,
    split_named,
    user_columns,
)
from marginal_abuse.data.readers.cells import is_blank, nulls, trimmed
from marginal_abuse.data.readers.files import TablePart, naming, read_table
from marginal_abuse.data.source import Source
from marginal_abuse.errors import UserError, listed
from marginal_abuse.text import FORMULA

logger = logging.getLogger(__name__)

# An item with several kinds takes the first of these.
TEST, NEW, AGAIN = _KINDS = ("test", "new", "again")
_MARK = "suggested_as"  # a column of items: new, test or null
_LATER = "later_raters"  # a column of items: who voted because of `again`, one to a line
BOOKKEEPING = (_MARK, _LATER)  # ours, and no facts about an item or a rater
_KEY = " key"


# While reading


def separate_suggested(
    files: list[TablePart], source: Source
) -> Iterator[tuple[TablePart, Source]]:
    """Yield each table's suggested rows and its other rows, with the settings that read them.

    Suggested rows have `suggest`'s own `item` and `text`, whatever the other rows call theirs.
    """
    for part in files:
        table = part.rows
        if source.suggestions == "none" or (kinds := _kinds(table)) is None:
            yield part, source
            continue
        ours = {name: _suggest_column(table, name) for name in ("item", "text", "kind", "priority")}
        marked, others = table.filter(kinds.is_not_null()), table.filter(kinds.is_null())
        roles = {r: n for r in ("item", "text") if (n := ours[r]) and not is_blank(marked[n]).any()}
        spent = [ours["kind"], ours["priority"]]
        if text := roles.get("text"):  # Label Studio's tasks hold it under the user's name too
            spent += [
                n
                for n in user_columns(table.columns)
                if n not in roles.values() and marked[n].equals(marked[text])
            ]
        marked = marked.drop(filter(None, spent)).with_columns(kinds.drop_nulls().alias(KIND))
        yield (
            part._replace(rows=marked),
            Source.of(source, **roles, **_unfit_rater_settings(marked, source)),
        )
        if len(others):
            empty = [name for name in filter(None, ours.values()) if is_blank(others[name]).all()]
            yield part._replace(rows=others.drop(empty)), source


def link_suggested(rows: pl.DataFrame, source: Source) -> pl.DataFrame:
    """Return the rows, in which suggested ones have their item and split.

    Those that add a vote to a known item come last.
    """
    context = named_context(rows.columns, source, strict=False)
    if source.suggestions not in (None, "none"):
        with naming(source.suggestions):
            rows = _marked_by_file(rows, source, context)
    if KIND not in rows.columns or ITEM not in rows.columns:
        return rows
    words = [name for name in (TEXT, *context) if name in rows.columns]
    kind, split = pl.col(KIND), _split_column(rows, source)
    keys = [ITEM, split] if split else [ITEM]
    rows = rows.with_columns(
        pl.when(kind.is_null()).then(name).otherwise(_unescaped(name)).alias(name)
        for name in (ITEM, *words)
    )
    if split:
        placed = kind.replace_strict({NEW: "train", AGAIN: "train", TEST: "test"}, default=None)
        rows = rows.with_columns(placed.fill_null(pl.col(split)).alias(split))
    earlier, again = rows.filter(~is_requeried(rows)), rows.filter(is_requeried(rows))
    origins = _matching_rows(again, earlier, words)
    joined = again.filter(origins.is_not_null()).with_columns(
        *earlier[origins.drop_nulls()].select(keys),
        *(pl.lit(None, pl.String).alias(name) for name in words),
    )
    strays = again.filter(origins.is_null()).with_columns(pl.lit(NEW).alias(KIND))
    if len(strays):
        logger.warning(
            f"`suggest` asked for more votes on {strays[ITEM].n_unique():,} items, but their "
            f"earlier votes are not in these labels: {listed(strays[ITEM].unique().sort(), 3)}. "
            "Put the old export and the new one in one folder, and give that folder."
        )
    rows = pl.concat([earlier, strays, joined])
    marks = [pl.when((kind == name).any().over(keys)).then(pl.lit(name)) for name in (TEST, NEW)]
    return rows.with_columns(pl.coalesce(marks).alias(_MARK))


def is_requeried(rows: pl.DataFrame) -> Mask:
    """Return which rows add a vote to a known item because `suggest` asked for one."""
    if KIND not in rows.columns:
        return np.zeros(len(rows), dtype=bool)
    return (rows[KIND] == AGAIN).fill_null(False).to_numpy()


def with_requeried_raters(
    items: pl.DataFrame, index: NDArray[np.int32], raters: pl.Series, later: Mask
) -> pl.DataFrame:
    """Return the items with a column of who voted only because they were suggested again.

    `index`, `raters` and `later` are each row's item, its rater, and `is_requeried`.
    """
    votes = pl.DataFrame({"index": index, "rater": raters, "later": later})
    votes = votes.filter(pl.col("later").all().over("index", "rater"))
    names = votes.group_by("index").agg(pl.col("rater").unique().sort().str.join("\n"))
    column = nulls(len(items)).alias(_LATER)
    return items.with_columns(column.scatter(names["index"], names["rater"]))


def _unfit_rater_settings(table: pl.DataFrame, source: Source) -> dict[str, None]:
    """Return None for `rater` and `raters` if they fit only the earlier labels' columns."""
    names = user_columns(table.columns)
    finders = {"rater": matching_columns, "raters": globbed_columns}
    return {
        setting: None
        for setting, find in finders.items()
        if (given := getattr(source, setting)) not in (None, "none", "file")
        and not find(names, given)
    }


def _suggest_column(table: pl.DataFrame, name: str) -> str | None:
    """Return one of `suggest`'s columns as it comes back: `Kind`, `Input.kind` or `data.kind`."""
    found = matching_columns(user_columns(table.columns), name)
    return found[0] if len(found) == 1 else None


def _kinds(table: pl.DataFrame) -> pl.Series | None:
    """Return each row's kind or null; or None, if the table has no `kind` that `suggest` wrote.

    Our rows have a number as `priority`, and only our three words as `kind`. Where the priority
    was dropped, the whole column must hold only those, and not the same one in every row.
    """
    if not (name := _suggest_column(table, "kind")):
        return None
    kinds = trimmed(table[name]).str.to_lowercase().replace("", None)
    if (priority := _suggest_column(table, "priority")) and not is_blank(table[priority]).all():
        is_number = trimmed(table[priority]).str.contains(r"^[0-9]+([.,][0-9]+)?$")
        kinds = kinds.set(~is_number, None)
    elif kinds.n_unique() < 2:
        return None
    given = set(kinds.drop_nulls().unique())
    return kinds if given and given <= set(_KINDS) else None


def _marked_by_file(rows: pl.DataFrame, source: Source, context: list[str]) -> pl.DataFrame:
    """Return the rows, with a kind where their text or id is in the files that `suggest` wrote."""
    table = read_table(source.suggestions)
    wanted = {ITEM: "item", TEXT: "text", KIND: "kind"} | {name: name for name in context}
    if missing := [name for name in wanted.values() if not _suggest_column(table, name)]:
        raise UserError(
            f"It lacks the column {listed(missing)}, so it is not what `suggest` wrote for these "
            f"labels. It has {listed(table.columns)}."
        )
    words = [TEXT, *context]
    table = table.select(
        **{ours: _unescaped(str(_suggest_column(table, n))) for ours, n in wanted.items()}
    )
    table = table.filter(pl.col(KIND).is_in(_KINDS)).sort(pl.col(KIND).cast(pl.Enum(_KINDS)), ITEM)
    absent = [name for name in (ITEM, TEXT, KIND) if name not in rows.columns]
    rows = rows.with_columns(pl.lit(None, pl.String).alias(name) for name in absent)
    found = table.select(pl.all().gather(_matching_rows(rows, table, words)))
    if found[KIND].is_null().all():
        logger.warning(f"None of the texts in {source.suggestions} is among the labels.")
    # The votes that an item had before are found too. They have its id, its split and its group.
    groups = matching_columns(user_columns(rows.columns), source.group) if source.group else []
    is_earlier = rows[KIND].is_null() & (found[KIND] == AGAIN) & (rows[ITEM] == found[ITEM])
    for name in filter(None, [_split_column(rows, source), *groups]):
        is_earlier &= ~is_blank(rows[name])
    is_new = found[KIND].is_not_null() & ~is_earlier.fill_null(False)
    kinds = rows[KIND].fill_null(found[KIND].zip_with(is_new, rows[KIND]))
    return rows.with_columns(
        kinds,
        found[ITEM].zip_with(is_new, rows[ITEM]),
        *(found[name].zip_with(found[KIND].is_not_null(), rows[name]) for name in words),
    )


def _matching_rows(rows: pl.DataFrame, known: pl.DataFrame, words: list[str]) -> pl.Series:
    """Return each row's row in `known`: one with its id and text, or else its text; or null.

    A row that has no text is found by its id. This asks for the very text that `suggest` wrote,
    and not for a copy as in `same_text`. So case counts, and only what a labelling tool or a
    spreadsheet may change does not: spacing, and an apostrophe in front.
    """
    parts = [pl.col(name).fill_null("").str.replace_all(r"^[\s']+|\s", "") for name in words]
    key = (
        pl.when(parts[0] != "").then(pl.concat_str(parts, separator="\0"))
        if TEXT in words
        else pl.lit(None, pl.String)
    )
    rows = rows.select(ITEM, key.alias(_KEY))
    known = known.select(ITEM, key.alias(_KEY)).with_row_index("row").sort(ITEM, "row")

    def by(*keys: str) -> pl.Series:
        firsts = known.unique(keys, keep="first").select(*keys, "row")
        return rows.join(firsts, keys, "left", maintain_order="left")["row"]

    by_id = (
        by(ITEM) if known[_KEY].is_null().all() else by(ITEM).set(rows[_KEY].is_not_null(), None)
    )
    return by(ITEM, _KEY).fill_null(by(_KEY)).fill_null(by_id)


def _split_column(rows: pl.DataFrame, source: Source) -> str | None:
    """Return the column that says train, val or test, if the data has one."""
    name = "split" if source.split in (None, "none") else str(source.split)
    candidates = matching_columns(user_columns(rows.columns), name)
    for column in [SPLIT, *candidates] if SPLIT in rows else candidates:
        values = rows[column].filter(~is_blank(rows[column])).unique().head(1000)
        if len(values) and all(map(split_named, values)):
            return column
    return None


def _unescaped(name: str) -> pl.Expr:
    """Return a column without the apostrophe that keeps a spreadsheet from running `@user hi`."""
    bare = pl.col(name).str.strip_prefix("'")
    return pl.when(bare.str.contains(FORMULA)).then(bare).otherwise(pl.col(name))


# While splitting


def was_suggested(items: pl.DataFrame, *kinds: str) -> Mask:
    """Return which items were suggested as one of these kinds; by default as `new` or `test`."""
    if _MARK not in items.columns:
        return np.zeros(len(items), dtype=bool)
    return items[_MARK].is_in(kinds or (NEW, TEST)).fill_null(False).to_numpy()


def set_apart(items: pl.DataFrame, for_folds: bool) -> Mask:
    """Return which items take no part in the draw: the suggested ones, if there are others."""
    if for_folds or not was_suggested(items).all():
        return was_suggested(items)
    logger.warning(
        "All of these items came from `suggest`, so some that a model picked must be used for "
        "validation, and a threshold set on them may not hold. Put the earlier labels in the "
        "same folder, and give that folder."
    )
    return was_suggested(items, TEST)


def place_suggested(splits: pl.Series, items: pl.DataFrame, units: Ints) -> pl.Series:
    """Return the splits with the suggested items' nulls filled: `test` is tested, `new` trains.

    One that shares a text or a group with an item on the other side can do neither, and stays null.
    """
    waiting = splits.is_null().to_numpy()
    for kind, split in ((TEST, "test"), (NEW, "train")):
        barred = np.isin(units, units[(splits != split).fill_null(False).to_numpy()])
        splits = splits.set(pl.Series(waiting & was_suggested(items, kind) & ~barred), split)
    n_test, n_new = (((splits == name) & pl.Series(waiting)).sum() for name in ("test", "train"))
    logger.info(
        f"Of the items that `suggest` asked for, {n_new:,} were picked by a model and are used "
        f"only for training, and {n_test:,} are used only for testing. If the column `kind` is "
        "your own, set `suggestions` to none."
    )
    if n_left := splits.null_count():
        logger.warning(
            f"{n_left:,} suggested items are left out, because each shares its text or its group "
            "with an item in another split."
        )
    return splits


def apply_holdout_rules(split: Questions) -> Questions:
    """Return the labels without items that have no split, or `again` votes on held-out items.

    A model's doubts chose those votes, so they would pull the labels that judge it towards it.
    """
    if (splits := split.items["split"]).has_nulls():
        split = split.select_items(splits.is_not_null().to_numpy())
    kept = first_votes(split, (split.items["split"] != "train").to_numpy())
    if n_votes := split.n_votes - kept.n_votes:
        logger.info(
            f"{n_votes:,} votes on validation or test items were asked for because a model "
            "doubted the label. They would favour that model, so they are not used to judge any."
        )
    return kept


def first_votes(questions: Questions, among: Mask | None = None) -> Questions:
    """Return the items without the votes that `again` brought, on all items or `among` some."""
    if _LATER not in questions.items.columns:
        return questions
    among = np.ones(questions.n_items, dtype=bool) if among is None else among
    return Questions.of(
        {
            name: _without_later(own, among[questions.rows[name]])
            for name, own in questions.votes.items()
        }
    )


def _without_later(votes: Annotations, among: Mask) -> Annotations:
    """Return one question's `first_votes`. An item that has no others keeps its later votes."""
    raters = pl.Series(votes.raters, dtype=pl.String).gather(votes.rater_index)
    named = votes.items[_LATER].fill_null("").str.split("\n").gather(votes.item_index)
    later = pl.select(pl.lit(raters).is_in(pl.lit(named))).to_series().to_numpy()
    has_others = np.bincount(votes.item_index[~later], minlength=votes.n_items) > 0
    return votes.select_votes(~(later & (among & has_others)[votes.item_index]))
