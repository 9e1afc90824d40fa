"""The answers to what `suggest` or `monitor` asked for, which must not bias the judging of a model.

Such a row has a `kind`: `new` (picked by a model, so no fair sample), `test` (drawn at random) or
`again` (a further vote on a known item). No earlier item's split depends on that: see the stable
draw in `splits.py`. `suggest` also picks only texts that this draw would train on. The kinds keep
picked items from judging wherever else they could, as in folds. They come from the column `kind`,
from the lists that `Source.suggestions` names, or from the *record*: a hidden file with the labels,
in which `suggest` notes a hash of each new text.

`rows` has a row for each answer, with the internal columns of `columns.py`, such as `ITEM` and
`KIND`. `items` has a row for each item. `words` names the columns of the text and its context.
"""

import logging
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from marginal_abuse.data.annotations import Index, Ints, Mask, Questions
from marginal_abuse.data.columns import (
    FILE,
    ITEM,
    KIND,
    SPLIT,
    TEXT,
    globbed_columns,
    last_part,
    matching_columns,
    named_by,
    named_context,
    split_named,
    user_columns,
    without,
)
from marginal_abuse.data.readers.cells import is_blank, lower, nulls
from marginal_abuse.data.readers.files import TablePart, naming, read_table
from marginal_abuse.data.same_text import hashed, near_keys
from marginal_abuse.data.source import Source
from marginal_abuse.errors import UserError, listed, silenced
from marginal_abuse.files import read_json
from marginal_abuse.tables import write_parquet
from marginal_abuse.text import FORMULA

logger = logging.getLogger(__name__)

# An item with several kinds takes the first of these.
TEST, NEW, AGAIN = _KINDS = ("test", "new", "again")
_MARK = "suggested_as"  # a column of items: new, test or null
_LATER = "later_raters"  # a column of items: who voted because of `again`, one to a line
CAME_LATER = "came_later"  # a column of items: suggested, or unknown to the earlier model
FOLD = "held_out_fold"  # a column of items: in cross-fitting, the fold whose model never sees it
BOOKKEEPING = (_MARK, _LATER, CAME_LATER, FOLD)  # ours, and no facts about an item or a rater
_RECORD = ".suggested"  # how a record's name ends


# While suggesting


def refuse_answered(sheet: Path, ours: Collection[str], page: Path | None = None) -> None:
    """Refuse to write over a sheet in which any column but those named in `ours` is filled in.

    A name also counts after a prefix, as in `hate.label`. A sheet that no longer reads as a table
    is refused too, since anything may be in it. So is one that is newer than a `page` that we
    wrote after it, since our own columns may have been corrected.
    """
    if not (sheet.is_file() and sheet.stat().st_size):
        return
    problem = f"{sheet} may hold answers, so it is not overwritten"
    with naming(problem, " Move it, or give another --out."), silenced("marginal_abuse.data"):
        if sheet.suffix.lower() == ".json":  # Label Studio puts answers beside a task's `data`
            tasks = read_json(sheet)
            try:
                filled = {name for task in tasks for name in (*task, *task["data"])} - {"data"}
            except (TypeError, KeyError):
                raise UserError("It is not a list of tasks.") from None
        else:
            filled = {column.name for column in read_table(sheet) if not is_blank(column).all()}
        if added := [n for n in sorted(filled) if n not in ours and last_part(n) not in ours]:
            raise UserError(f"Its column {listed(added)} is filled in.")
        if page and page.is_file() and sheet.stat().st_mtime > page.stat().st_mtime:
            raise UserError("It has been edited.")


def record_suggested(table: pl.DataFrame, context: Sequence[str], labels: str) -> None:
    """Add a list's new texts to the record of the file or folder `labels`, as hashes."""
    table = table.filter(pl.col("kind") != AGAIN)
    rows = pl.DataFrame([hashed(near_keys(table, context)), table["kind"]])
    try:
        write_parquet(pl.concat([rows, *_records(labels)]).unique(), _record_path(labels))
    except (OSError, UserError) as error:
        logger.warning(
            f"Cannot note the list beside the labels ({error}). If your labelling tool drops the "
            "column `kind`, give the list as --suggestions to later commands."
        )


def _record_path(labels: str) -> Path:
    """Return where the record of a file or a folder of labels is, or would be."""
    path = Path(labels).expanduser()
    return path / _RECORD if path.is_dir() else path.with_name(f".{path.name}{_RECORD}")


def _records(labels: str) -> list[pl.DataFrame]:
    """Return the tables of `key` and `kind` in a file's record, or in all records in a folder."""
    own = _record_path(labels)
    paths = own.parent.glob(f"*{_RECORD}") if own.name == _RECORD else [own]
    return [pl.read_parquet(path, glob=False) for path in paths if os.path.isfile(path)]  # noqa: PTH113


# While reading


def separate_suggested(
    files: list[TablePart], source: Source
) -> Iterator[tuple[TablePart, Source]]:
    """Yield (rows, the settings that read them), with each table's suggested rows on their own.

    Suggested rows have `suggest`'s own `item` and `text`, whatever the other rows call theirs.
    """
    for part in files:
        table = part.rows
        ours = _suggest_columns(table, "item", "text", "kind", "priority")
        if source.suggestions == "none" or (kinds := _kinds(table, ours, len(files) == 1)) is None:
            lost = {  # a list that lost its `kind` still has our names, and not the labels' own
                role: ours[role]
                for role in ours.keys() & {"item", "text"}
                if len(files) > 1 and not any(named_by(table.columns, getattr(source, role)))
            }
            yield part, Source.of(source, **lost)
            continue
        marked = table.filter(kinds.is_not_null())
        others = table.filter(kinds.is_null())
        roles = {
            role: name
            for role, name in ours.items()
            if role in ("item", "text") and not is_blank(marked[name]).any()
        }
        spent = [ours[role] for role in ours.keys() & {"kind", "priority"}]  # columns to drop
        if text := roles.get("text"):  # Label Studio's tasks hold it under the user's name too
            spent += [
                name
                for name in without(user_columns(table.columns), roles.values())
                if marked[name].equals(marked[text])
            ]
        marked = marked.drop(spent).with_columns(kinds.drop_nulls().alias(KIND))
        unfit = {  # settings that fit only the earlier labels' columns
            setting: None
            for setting, find in (("rater", matching_columns), ("raters", globbed_columns))
            if (given := getattr(source, setting)) not in (None, "none", "file")
            and not find(user_columns(marked.columns), given)
        }
        yield part._replace(rows=marked), Source.of(source, **roles, **unfit)
        if len(others):
            empty = [name for name in ours.values() if is_blank(others[name]).all()]
            yield part._replace(rows=others.drop(empty)), source


def link_suggested(rows: pl.DataFrame, source: Source) -> pl.DataFrame:
    """Return the rows, with each `again` row given the id and split of the item that it is about.

    Those rows come last, and one whose item is not there counts as `new`. The other suggested rows
    get their split, if the data has a column for it. The new column `suggested_as` says `new`,
    `test` or null for each row's item. Data with no suggested rows comes back as it is.
    """
    context = named_context(rows.columns, source, strict=False)
    groups = matching_columns(user_columns(rows.columns), source.group) if source.group else []
    if source.suggestions not in (None, "none"):
        with naming(source.suggestions):
            rows = _marked_by_file(rows, source, context, groups)
    if source.suggestions == "none" or ITEM not in rows:
        return rows
    words = [name for name in (TEXT, *context) if name in rows]
    if source.path and TEXT in rows:
        rows = _marked_by_record(rows, source.path, context)
    rows = rows.with_columns(_unescaped_column(rows, name) for name in {ITEM, *words, *groups})
    if FILE in rows and TEXT in rows:  # a tool may have dropped the group of an `again` row
        rows = rows.with_columns(pl.coalesce(name, pl.min(name).over(words)) for name in groups)
    if KIND not in rows:
        return rows
    kind = pl.col(KIND)
    if FILE in rows and TEXT in rows:
        rows = rows.with_columns(_unclashing_ids(rows, context))
    split = _split_column(rows, source)
    keys = [ITEM]
    if split:
        keys.append(split)
        placed = kind.replace({NEW: "train", AGAIN: "train"})
        rows = rows.with_columns(pl.coalesce(placed, split).alias(split))
    earlier = rows.remove(kind == AGAIN)
    again = rows.filter(kind == AGAIN)
    origins = _matching_rows(again, earlier, words)
    joined = again.drop(words).with_columns(earlier[origins][keys]).drop_nulls(ITEM)
    strays = again.filter(origins.is_null()).with_columns(pl.lit(NEW).alias(KIND))
    if len(strays):
        logger.warning(
            f"`suggest` asked for more votes on {strays[ITEM].n_unique():,} items, but their "
            f"earlier votes are not in these labels: {listed(strays[ITEM].unique().sort(), 3)}. "
            "Put the old export and the new one in one folder, and give that folder."
        )
    mark = kind.replace(AGAIN, None).max().over(keys)  # `test` sorts after `new`, and so beats it
    return pl.concat([earlier, strays, joined], how="diagonal").with_columns(mark.alias(_MARK))


def _unclashing_ids(rows: pl.DataFrame, context: Sequence[str]) -> pl.Series:
    """Return the rows' ids, with a code after that of a new text if another text has it too.

    Traffic may use the ids that an earlier file has.
    """
    is_new = pl.col(KIND).is_in([NEW, TEST])
    sharing = rows.with_row_index(" position").filter(
        is_new.any().over(ITEM), ~is_blank(rows[TEXT])
    )
    codes = hashed(near_keys(sharing.with_columns(text=TEXT), context)).bin.encode("hex")
    clashing = sharing.select(" position", ITEM, KIND, code=codes).filter(
        is_new, pl.n_unique("code").over(ITEM) > 1
    )
    free = clashing[ITEM] + "-" + clashing["code"].str.head(8)
    return rows[ITEM].clone().scatter(clashing[" position"], free)


def is_requeried(rows: pl.DataFrame) -> Mask:
    """Return which rows add a vote to a known item because `suggest` asked for one."""
    return _holds(rows, KIND, [AGAIN])


def with_requeried_raters(
    items: pl.DataFrame, index: Index, raters: pl.Series, later: Mask
) -> pl.DataFrame:
    """Return the items with `later_raters`: who voted only because of `again`, one id to a line.

    `index`, `raters` and `later` are each row's item, its rater, and `is_requeried`.
    """
    votes = pl.DataFrame({"index": index, "rater": raters, "later": later})
    votes = votes.filter(pl.col("later").all().over("index", "rater"))
    names = votes.group_by("index").agg(pl.col("rater").unique().sort().str.join("\n"))
    column = nulls(len(items)).alias(_LATER)
    return items.with_columns(column.scatter(names["index"], names["rater"]))


def _holds(table: pl.DataFrame, column: str, kinds: Sequence[str]) -> Mask:
    """Return which rows have one of these kinds in a column, which the table may lack."""
    if column not in table:
        return np.zeros(len(table), dtype=bool)
    return table[column].is_in(kinds).fill_null(False).to_numpy()


def _suggest_columns(table: pl.DataFrame, *names: str) -> dict[str, str]:
    """Return {name: the table's column for it}, for those of `names` that match exactly one.

    `suggest`'s column `kind` may come back from a labelling tool as `Kind` or `Input.kind`.
    """
    matches = {name: matching_columns(user_columns(table.columns), name) for name in names}
    return {name: columns[0] for name, columns in matches.items() if len(columns) == 1}


def _kinds(table: pl.DataFrame, ours: dict[str, str], is_all: bool) -> pl.Series | None:
    """Return each row's kind or null; or None, if the table has no `kind` that `suggest` wrote.

    `ours` is the result of `_suggest_columns` for this table, which `is_all` of the data or not.

    Our rows have only our three words as `kind`, and as `priority` a number in any form, or none.
    Beside other words, they must have one. One kind for all of the data, with no priority, is taken
    for the user's own.
    """
    if "kind" not in ours:
        return None
    kinds = lower(table[ours["kind"]]).replace("", None)
    priorities = table.get_column(ours.get("priority", ""), default=nulls(len(table)))
    is_number = priorities.fill_null("").str.contains("[0-9]")
    if not (kinds.is_in(_KINDS).all() and (is_number | is_blank(priorities)).all()):
        kinds = kinds.set(~is_number, None)
    elif is_all and kinds.n_unique() < 2 and not is_number.any():
        return None
    return kinds if kinds.count() and kinds.is_in(_KINDS).all() else None


def _marked_by_record(rows: pl.DataFrame, labels: str, context: list[str]) -> pl.DataFrame:
    """Return the rows, with a kind where they have none and their text is in the labels' record."""
    if not (records := _records(labels)):
        return rows
    known = dict(pl.concat(records).sort("kind", descending=True).rows())  # `new` beats `test`
    keys = hashed(near_keys(rows.with_columns(text=TEXT), context))
    kinds = pl.Series(KIND, map(known.get, keys), pl.String)
    if not kinds.count():
        return rows
    return rows.with_columns(rows.get_column(KIND, default=kinds).fill_null(kinds))


def _marked_by_file(
    rows: pl.DataFrame, source: Source, context: list[str], groups: list[str]
) -> pl.DataFrame:
    """Return the rows, with a kind where their text or id is in the files that `suggest` wrote.

    `context` and `groups` are the columns that the settings `context` and `group` name.
    """
    table = read_table(source.suggestions)
    wanted = {ITEM: "item", TEXT: "text", KIND: "kind"} | {name: name for name in context}
    ours = _suggest_columns(table, *wanted.values())
    if missing := [name for name in wanted.values() if name not in ours]:
        raise UserError(
            f"It lacks the column {listed(missing)}, so it is not what `suggest` wrote for these "
            f"labels. It has {listed(table.columns)}."
        )
    words = [TEXT, *context]
    table = table.select(_unescaped(pl.col(ours[name])).alias(key) for key, name in wanted.items())
    table = table.filter(pl.col(KIND).is_in(_KINDS)).sort(pl.col(KIND).cast(pl.Enum(_KINDS)), ITEM)
    rows = pl.concat([rows, table.clear()], how="diagonal")  # with any column that they lack
    asked = table[_matching_rows(rows, table, words)]
    if not asked[KIND].count():
        logger.warning(f"None of the texts in {source.suggestions} is among the labels.")
    # The votes that an item had before match too. They have its id, its split and its group.
    is_earlier = rows[KIND].is_null() & (asked[KIND] == AGAIN) & (rows[ITEM] == asked[ITEM])
    for name in filter(None, [_split_column(rows, source), *groups]):
        is_earlier &= ~is_blank(rows[name])
    return rows.with_columns(
        rows[KIND].fill_null(asked[KIND].set(is_earlier.fill_null(False), None)),
        *(asked[name].fill_null(rows[name]) for name in (ITEM, *words)),
    )


def answer_rows(asked: pl.DataFrame, answered: pl.DataFrame, context: Sequence[str]) -> pl.Series:
    """Return each asked item's row among the `answered` items, or null.

    It is found as in `_matching_rows` or, if a tool has changed its quotes or the like, by its id
    and a near copy of its text. An id beside another text is another item's.
    """
    words = [name for name in ("text", *context) if name in answered]
    ours, theirs = (
        items.select(*words, _unescaped(pl.col("item")).alias(ITEM)) for items in (asked, answered)
    )
    if "text" not in words:
        return _matching_rows(ours, theirs, [])
    near = [t.select(ITEM, (t[ITEM] + near_keys(t, words[1:])).alias(TEXT)) for t in (ours, theirs)]
    exact = [t.rename({"text": TEXT}) for t in (ours, theirs)]
    rows = _matching_rows(exact[0], exact[1], [TEXT, *words[1:]])
    return rows.fill_null(_matching_rows(near[0], near[1], [TEXT]))


def _matching_rows(rows: pl.DataFrame, known: pl.DataFrame, words: list[str]) -> pl.Series:
    """Return each row's position in `known`: by its id and text, or else its text; or null.

    A row that has no text is found by its id. This asks for the very text that `suggest` wrote,
    and not for a copy as in `same_text`. So case counts, and only what a labelling tool or a
    spreadsheet may change does not: spacing, and an apostrophe in front.
    """
    parts = [pl.col(name).fill_null("").str.replace_all(r"^[\s']+|\s", "") for name in words]
    key = pl.lit(None, pl.String)
    if TEXT in words:
        key = pl.when(parts[0] != "").then(pl.concat_str(parts, separator="\0"))
    rows = rows.select(ITEM, key=key)
    known = known.select(ITEM, key=key).with_row_index().sort(ITEM, "index")

    def by(*keys: str) -> pl.Series:
        """Return each row's first match in these columns, or null."""
        firsts = known.unique(keys, keep="first")
        return rows.join(firsts, keys, "left", maintain_order="left")["index"]

    by_id = by(ITEM).set(rows["key"].is_not_null(), None) if known["key"].count() else by(ITEM)
    return by(ITEM, "key").fill_null(by("key")).fill_null(by_id)


def _split_column(rows: pl.DataFrame, source: Source) -> str | None:
    """Return the column that says train, val or test, if the data has one."""
    name = "split" if source.split in (None, "none") else str(source.split)
    candidates = matching_columns(user_columns(rows.columns), name)
    for column in [SPLIT, *candidates] if SPLIT in rows else candidates:
        values = rows[column].filter(~is_blank(rows[column])).unique().head(1000)
        if len(values) and all(map(split_named, values)):
            return column
    return None


def _unescaped(cells: pl.Expr) -> pl.Expr:
    """Return cells without the apostrophe that keeps a spreadsheet from running `@user hi`."""
    bare = cells.str.strip_prefix("'")
    return pl.when(bare.str.contains(FORMULA)).then(bare).otherwise(cells)


def _unescaped_column(rows: pl.DataFrame, name: str) -> pl.Expr:
    """Return a column without the apostrophes that we added. The user's own stay.

    One is ours in a suggested row, where the cell also occurs without it, or in a file of a folder
    in which every cell that needs one has it.
    """
    cells = pl.col(name)
    if not rows[name].str.starts_with("'").any():
        return cells
    is_ours = _unescaped(cells).is_in(cells.implode())
    if KIND in rows:
        is_ours |= pl.col(KIND).is_not_null()
    if FILE in rows:
        is_ours |= ~cells.str.contains(FORMULA).any().over(FILE)
    own = rows.remove(is_ours)[name].implode()
    return pl.when(cells.is_in(own)).then(cells).otherwise(_unescaped(cells))


# While splitting


def with_came_later(items: pl.DataFrame, later: Mask) -> pl.DataFrame:
    """Return the items with `CAME_LATER` true for these and the suggested ones, if any."""
    later = later | was_suggested(items)
    return items.with_columns(pl.Series(CAME_LATER, later)) if later.any() else items


def was_suggested(items: pl.DataFrame, *kinds: str) -> Mask:
    """Return which items were suggested as one of these kinds; by default as `new` or `test`."""
    return _holds(items, _MARK, kinds or (NEW, TEST))


def set_apart(items: pl.DataFrame, for_folds: bool) -> Mask:
    """Return a mask of the items that take no part in drawing the splits: the suggested ones.

    If all were suggested, only those of the kind `test` are set apart, unless the draw is
    `for_folds` of a cross-validation.
    """
    if for_folds or not was_suggested(items).all():
        return was_suggested(items)
    return was_suggested(items, TEST)


def place_suggested(splits: pl.Series, items: pl.DataFrame, units: Ints) -> pl.Series:
    """Return each item's split, with the suggested items' nulls filled: `test` tests, `new` trains.

    `splits` has each item's split so far, and `units` the number of its unit. An item whose unit
    has an item in another split can do neither, and stays null.
    """
    waiting = splits.is_null().to_numpy()
    counts = {}
    for kind, split in ((TEST, "test"), (NEW, "train")):
        barred = np.isin(units, units[(splits != split).arg_true()])
        placed = pl.Series(waiting & was_suggested(items, kind) & ~barred)
        splits = splits.set(placed, split)
        counts[kind] = placed.sum()
    logger.info(
        f"Of the items that were asked for, {counts[NEW]:,} were picked by a model and are "
        f"used only for training, and {counts[TEST]:,} are used only for testing. If the column "
        "`kind` is your own, set `suggestions` to none."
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
    kept = first_votes(split, pl.col("split") != "train")
    if n_votes := split.n_votes - kept.n_votes:
        logger.info(
            f"{n_votes:,} votes on validation or test items were asked for because a model "
            "doubted the label. They would favour that model, so they are not used to judge any."
        )
    return kept


def first_votes(questions: Questions, among: pl.Expr | bool = True) -> Questions:
    """Return the questions without the votes that `again` brought.

    `among` is a condition on the items' columns, and only the items that meet it lose votes. An
    item that has no other votes keeps them.
    """
    if _LATER not in questions.items:
        return questions
    kept = {}
    is_later = pl.col("rater").is_in(pl.col(_LATER)).fill_null(False)
    for name, votes in questions.votes.items():
        later = votes.items.select(pl.when(among).then(_LATER).str.split("\n"))
        cast = later[votes.item_index].with_columns(votes.voters(), item=votes.item_index)
        keep = cast.select(~is_later | is_later.all().over("item"))
        kept[name] = votes.select_votes(keep.to_series().to_numpy())
    return Questions.of(kept)
