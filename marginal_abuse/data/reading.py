"""Read the data once, and give each question its rows under the shared column names."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from marginal_abuse.data import columns
from marginal_abuse.data.asking import asked, by_option, fitted
from marginal_abuse.data.columns import FILE, ITEM, KIND, LABEL, SPLIT, TEXT, own
from marginal_abuse.data.items import item_table
from marginal_abuse.data.labels import with_label_lists
from marginal_abuse.data.layouts import Layout
from marginal_abuse.data.layouts.recognise import find_layout, unfold
from marginal_abuse.data.layouts.roles import examples, find_roles, take
from marginal_abuse.data.layouts.spread import one_column_a_role
from marginal_abuse.data.marks import marked_apart, rejoined
from marginal_abuse.data.source import Source, as_list, refuse_repeated
from marginal_abuse.data.tables.cells import Size, check_cells, trimmed
from marginal_abuse.data.tables.files import Part, naming, read_batches
from marginal_abuse.errors import UserError, listed

logger = logging.getLogger(__name__)

Taken = dict[str, tuple[str, str]]  # for each role, its column and an example value


class Answers(NamedTuple):
    """One question's rows, the columns that they were taken from, and the settings that apply."""

    rows: pl.DataFrame
    taken: Taken
    source: Source


def read_answers(
    source: Source, data: Any, voting: bool, like: Source | None = None
) -> dict[str, Answers]:
    """Each question's rows. Unless `voting`, only the texts matter, and come under one name."""
    sources = asked(source)
    every = [each.label for each in sources.values()]
    whole = Source.of(source, label=every) if len(sources) > 1 else sources[""]
    files = _files(columns.borrowing(whole, like), data, voting)
    names = [name for part in files for name in part.rows.columns]
    source = columns.borrowing(source, like, names)
    if not source.questions:  # only the columns can tell whether `a,b` is one label or two
        source = replace(source, label=as_list(source.label, names))
    sources = asked(source)
    texts = _files(_of_texts(source), source.texts, voting=False) if source.texts else []
    sources = sources if voting else {"": next(iter(sources.values()))}
    read = {}
    for name, each in sources.items():
        with about(name):
            read[name] = _answers(files, texts, each, voting)
    taken = next(iter(read.values())).taken
    if len(read) > 1:
        taken = taken | {
            "label": (listed((each.label for each in sources.values()), 20), taken["label"][1])
        }
    log_columns(taken)
    if not voting:
        return read

    values = [v for each in read.values() for v in each.rows[LABEL].drop_nulls().unique()]
    source = with_label_lists(source, values)
    sources = {name: with_label_lists(each.source, values) for name, each in read.items()}
    sources = fitted(sources, {name: each.rows[LABEL] for name, each in read.items()}, source)
    # Another question's labels must not be kept as a column that describes the item.
    common = set.intersection(*(set(each.rows.columns) for each in read.values()))
    found = []
    for name, (rows, taken, _) in read.items():
        rows, parts = rows.drop(set(columns.own(rows.columns)) - common), {"": sources[name]}
        if sources[name].options:
            with about(name):
                labels, parts = by_option(rows[LABEL], sources[name])
            rows = rows.with_columns(labels)
        found += [
            ("_".join(filter(None, (name, k))), Answers(rows, taken, parts[k])) for k in parts
        ]
    refuse_repeated([name for name, _ in found])
    return dict(found) if len(found) > 1 else {"": found[0][1]}


def about(question: str) -> AbstractContextManager[None]:
    """Say which of several questions an error is about."""
    return naming(f"Question {question!r}") if question else nullcontext()


def read_tables(source: Source, data: Any, voting: bool) -> Iterator[Part]:
    """The data's batches, each as a table of strings."""
    done: Counter[str] = Counter()
    for batch in read_batches(data, source):
        with naming(batch.file):
            table, tool = unfold(batch.rows, source, voting)
            check_cells(table, done[batch.file])
        done[batch.file] += len(table)
        yield batch._replace(rows=table, tool=tool)


def _answers(files: list[Part], texts: list[Part], source: Source, voting: bool) -> Answers:
    parts: list[pl.DataFrame] = []
    suggested: list[pl.DataFrame] = []
    taken: Taken = {}
    for part, settings in marked_apart(files, source):
        name, layout = part.file, _layout(part, settings, voting)
        try:
            found = find_roles(layout, settings, voting)
        except UserError as error:
            advice = (
                " Every file in a folder is read as votes. If this one holds the texts, give it "
                "as --texts."
            )
            is_one_of_several = source.path not in (None, name) and not source.texts
            raise UserError(f"{name}: {error}{advice * is_one_of_several}") from error
        rows, shown = take(layout, found, settings), examples(layout, found)
        if ITEM in rows.columns:
            rows = rows.with_columns(trimmed(rows[ITEM]))
        taken = (shown | taken) if parts else shown
        # What `suggest` asked for brings its own texts, which a second file would not have.
        (suggested if {KIND, TEXT} <= set(rows.columns) else parts).append(rows)
    if source.texts and parts:
        rows, taken["text"] = _join_texts(pl.concat(parts, how="diagonal"), texts, source)
        parts = [rows]
    rows = rejoined(pl.concat([*parts, *suggested], how="diagonal", rechunk=True), source)
    is_own_question = found.get("label") in layout.roles.get("label", [])
    if (
        layout.classes
        and is_own_question
        and not (source.positive or source.negative or source.grades)
    ):
        source = replace(source, positive=[*layout.classes[0]], negative=[*layout.classes[1]])
    return Answers(rows, taken, source)


def _files(source: Source, data: Any, voting: bool) -> list[Part]:
    """One table, with a name, for all the files that one tool wrote or one header fits."""
    size, groups = Size(), defaultdict(list)
    for (file, split), batches in groupby(
        read_tables(source, data, voting), lambda batch: batch[1:3]
    ):
        tables, tool = [], None
        for batch in batches:
            with naming(file):  # a frame is in memory already, and needs no limit
                tables.append(size.add(batch.rows) if source.path else batch.rows)
            tool = tool or batch.tool
        table = pl.concat(tables, how="diagonal")
        marks = {SPLIT: split, FILE: (source.by_file or source.path not in (None, file)) and file}
        added = [
            pl.repeat(mark, len(table), eager=True).alias(n) for n, mark in marks.items() if mark
        ]
        groups[tool, tool or tuple(table.columns)].append((file, table.hstack(added)))
    files = []
    for (tool, _), group in groups.items():
        name = str(data) if len(groups) == 1 and len(group) > 1 and source.path else group[0][0]
        table = pl.concat([table for _, table in group], how="diagonal")
        with naming(name):
            if voting and (table := _without_repeated_headers(table)).is_empty():
                raise UserError("It has no rows of data.")
        files.append(Part(table, name, None, tool))
    return files


def _layout(part: Part, source: Source, voting: bool) -> Layout:
    with naming(part.file):
        return one_column_a_role(find_layout(part.rows, part.tool, source), source, voting)


def _without_repeated_headers(table: pl.DataFrame) -> pl.DataFrame:
    """Files joined end to end have their headers among the rows."""
    names = [name for name in own(table.columns)[:20] if not name.startswith("unnamed ")]
    if not names or not (table[names[-1]] == names[-1]).any():
        return table
    same = [table[name].str.strip_chars(" \ufeff").eq_missing(name) for name in names]
    is_header = pl.select(pl.all_horizontal(same)).to_series()
    if is_header.any():
        logger.info(f"Skipped {is_header.sum():,} rows that repeat the header.")
    return table.filter(~is_header)


def _of_texts(source: Source) -> Source:
    return Source(source.texts, text=source.text, encoding=source.encoding)


def _join_texts(
    rows: pl.DataFrame, files: list[Part], source: Source
) -> tuple[pl.DataFrame, tuple[str, str]]:
    """Add the second file's texts, and those of its columns that the votes do not have."""
    second = _of_texts(source)
    parts = []
    for name, layout in [(part.file, _layout(part, second, voting=False)) for part in files]:
        names = own(layout.rows.columns)
        second = Source.of(second, context=columns.named_context(names, source, strict=False))
        if all(columns.matching_columns(names, key) for key in as_list(source.item, names)):
            second = replace(second, item=source.item)
        with naming(name):
            layout = one_column_a_role(layout, second, voting=False)
            found = find_roles(layout, second, voting=False)
            if found.get("item", found["text"]) == found["text"] or ITEM not in rows.columns:
                raise UserError(
                    "Both files need an item id to join on. This one has the columns "
                    f"{listed(names)}."
                )
        parts.append(take(layout, found, second).drop(SPLIT, strict=False))
    table = pl.concat(parts, how="diagonal").with_columns(pl.col(ITEM).str.strip_chars())
    with naming(source.texts):
        table = table.filter(table[ITEM].is_in(rows[ITEM].unique().implode()))
        if table.is_empty():
            raise UserError(
                f"It has none of the labelled items, such as {listed(rows[ITEM][:1])}. Check that "
                "both files use the same ids."
            )
        items = item_table(table, second)[0]
    origin, example = examples(layout, found)["text"]
    items = items.rename({"item": ITEM, "text": TEXT, "split_original": "split"}, strict=False)
    rows = rows.drop(TEXT, strict=False)
    new = pl.DataFrame([part for part in items if part.name == ITEM or part.name not in rows])
    rows = rows.join(new, on=ITEM, how="left", maintain_order="left")
    if len(lacking := rows[ITEM].filter(rows[TEXT].is_null()).unique(maintain_order=True)):
        logger.warning(
            f"{source.texts} has no text for {len(lacking):,} items, so their texts are empty: "
            f"{listed(lacking, 3)}."
        )
    return rows, (f"{origin} in {Path(name).name}", example)


def log_columns(taken: Taken) -> None:
    logger.info("Columns taken:")
    for role, (origin, value) in taken.items():
        logger.info(f"  The {role} is from {origin}, such as {listed([value])}.")
