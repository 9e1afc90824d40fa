"""Read the data once, and give each question its rows of answers.

This drives `readers` over all the files, joins a second file of texts, and works out which
settings belong to which question. `votes` then turns each question's rows into `Annotations`.
"""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from marginal_abuse.data.columns import (
    FILE,
    ITEM,
    KIND,
    LABEL,
    SPLIT,
    TEXT,
    borrowing,
    matching_columns,
    named_context,
    user_columns,
)
from marginal_abuse.data.labels import is_yes_no, label_key, map_labels, with_label_lists
from marginal_abuse.data.readers.cells import (
    AND,
    NOTHING_TICKED,
    THEN,
    SizeGuard,
    cell,
    check_cells,
    parse_list,
    trimmed,
)
from marginal_abuse.data.readers.files import TablePart, naming, read_batches
from marginal_abuse.data.readers.layouts import Layout, combine_columns
from marginal_abuse.data.readers.roles import examples, find_roles, select_roles
from marginal_abuse.data.readers.tools import find_layout, records_to_table
from marginal_abuse.data.source import MAPPING, Source, as_list, question_list, refuse_repeated
from marginal_abuse.data.suggested_rows import link_suggested, separate_suggested
from marginal_abuse.data.votes import item_table
from marginal_abuse.errors import UserError, listed

logger = logging.getLogger(__name__)

Taken = dict[str, tuple[str, str]]  # for each role, its column and an example value


class Answers(NamedTuple):
    """One question's rows, the columns that they were taken from, and the settings that apply."""

    rows: pl.DataFrame
    taken: Taken
    source: Source


def read_answers(source: Source, data: Any) -> dict[str, Answers]:
    """Return each question's answers, by its name. A lone question has the empty name."""
    files = _read_files(_with_every_label(source), data, voting=True)
    if not source.questions:  # only the columns can tell whether `a,b` is one label or two
        source = replace(source, label=as_list(source.label, _column_names(files)))
    sources, texts, read = _sources_by_question(source), _read_second_file(source), {}
    for name, settings in sources.items():
        with about(name):
            read[name] = _answers(files, texts, settings, voting=True)
    taken = next(iter(read.values())).taken
    if len(read) > 1:
        labels = listed((settings.label for settings in sources.values()), 20)
        taken = taken | {"label": (labels, taken["label"][1])}
        read = _share_settings(read, source)
    log_columns(taken)

    # Another question's labels must not be kept as a column that describes the item.
    common = set.intersection(*(set(answers.rows.columns) for answers in read.values()))
    found = []
    for name, (rows, taken, settings) in read.items():
        rows = rows.drop(set(user_columns(rows.columns)) - common)
        with about(name):
            for option, answers in _by_option(Answers(rows, taken, settings)).items():
                found.append(("_".join(filter(None, (name, option))), answers))
    refuse_repeated([name for name, _ in found])
    return dict(found) if len(found) > 1 else {"": found[0][1]}


def read_texts(source: Source, data: Any, like: Source | None) -> Answers:
    """Return the rows with their texts, and no labels. `like` may lend its column names."""
    files = _read_files(borrowing(_with_every_label(source), like), data, voting=False)
    source = first_question(borrowing(source, like, _column_names(files)))
    texts = _answers(files, _read_second_file(source), source, voting=False)
    log_columns(texts.taken)
    return texts


def about(question: str) -> AbstractContextManager[None]:
    """Put the question's name, if it has one, before any error in the block."""
    return naming(f"Question {question!r}") if question else nullcontext()


def read_tables(source: Source, data: Any, voting: bool) -> Iterator[TablePart]:
    """Yield the data's batches, each as a table of strings."""
    done: Counter[str] = Counter()
    for batch in read_batches(data, source):
        with naming(batch.file):
            table, tool = records_to_table(batch.rows, source, voting)
            check_cells(table, done[batch.file])
        done[batch.file] += len(table)
        yield batch._replace(rows=table, tool=tool)


def layout_of(part: TablePart, source: Source, voting: bool) -> Layout:
    """Return a table's layout, with one column for each role."""
    with naming(part.file):
        return combine_columns(find_layout(part.rows, part.tool, source), source, voting)


def log_columns(taken: Taken) -> None:
    """Tell the user where each role was taken from."""
    logger.info("Columns taken:")
    for role, (origin, value) in taken.items():
        logger.info(f"  The {role} is from {origin}, such as {listed([value])}.")


def _answers(
    files: list[TablePart], texts: list[TablePart], source: Source, voting: bool
) -> Answers:
    """Return one question's rows from all the files, joined to the second file's `texts`."""
    parts, suggested = [], []
    taken: Taken = {}
    for part, settings in separate_suggested(files, source):
        layout = layout_of(part, settings, voting)
        advice = ""
        if source.path not in (None, part.file) and not source.texts:
            advice = (
                " Every file in a folder is read as votes. If this one holds the texts, give it "
                "as --texts."
            )
        with naming(part.file, advice):
            found = find_roles(layout, settings, voting)
        rows, shown = select_roles(layout, found, settings), examples(layout, found)
        if ITEM in rows:
            rows = rows.with_columns(trimmed(rows[ITEM]))
        taken = (shown | taken) if parts else shown
        if KIND in rows and TEXT in rows:  # suggested rows bring texts that a second file lacks
            suggested.append(rows)
        else:
            parts.append(rows)
    if source.texts and parts:
        rows, taken["text"] = _join_texts(pl.concat(parts, how="diagonal"), texts, source)
        parts = [rows]
    rows = link_suggested(pl.concat([*parts, *suggested], how="diagonal", rechunk=True), source)
    is_own_question = found.get("label") in layout.roles.get("label", [])
    is_mapped = source.positive or source.negative or source.grades
    if layout.classes and is_own_question and not is_mapped:
        source = Source.of(source, positive=layout.classes[0], negative=layout.classes[1])
    return Answers(rows, taken, source)


def _read_files(source: Source, data: Any, voting: bool) -> list[TablePart]:
    """Return one table for all the files that one tool wrote, or that have one header."""
    size, groups = SizeGuard(), defaultdict(list)
    parts = read_tables(source, data, voting)
    for (file, split), batches in groupby(parts, lambda batch: (batch.file, batch.split)):
        tables, tool = [], None
        for batch in batches:
            with naming(file):  # a frame is in memory already, and needs no limit
                tables.append(size.add(batch.rows) if source.path else batch.rows)
            tool = tool or batch.tool
        table = pl.concat(tables, how="diagonal")
        places = {SPLIT: split}
        if source.by_file or source.path not in (None, file):
            places[FILE] = file
        added = [pl.repeat(v, len(table), eager=True).alias(k) for k, v in places.items() if v]
        groups[tool or tuple(table.columns)].append(
            TablePart(table.hstack(added), file, None, tool)
        )
    files = []
    for group in groups.values():
        is_whole_folder = len(groups) == 1 and len(group) > 1 and source.path
        name = str(data) if is_whole_folder else group[0].file
        table = pl.concat([part.rows for part in group], how="diagonal")
        if voting and (table := _without_repeated_headers(table)).is_empty():
            raise UserError(f"{name}: It has no rows of data.")
        files.append(group[0]._replace(rows=table, file=name))
    return files


def _read_second_file(source: Source) -> list[TablePart]:
    """Return the tables of the file that `texts` names, if there is one."""
    return _read_files(_of_texts(source), source.texts, voting=False) if source.texts else []


def _column_names(files: list[TablePart]) -> list[str]:
    return [name for part in files for name in part.rows.columns]


def _without_repeated_headers(table: pl.DataFrame) -> pl.DataFrame:
    """Return the table without the headers that files joined end to end have among their rows."""
    names = [name for name in user_columns(table.columns)[:20] if not name.startswith("unnamed ")]
    if not names or not (table[names[-1]] == names[-1]).any():
        return table
    same = [table[name].str.strip_chars(" \ufeff").eq_missing(name) for name in names]
    is_header = pl.select(pl.all_horizontal(same)).to_series()
    if is_header.any():
        logger.info(f"Skipped {is_header.sum():,} rows that repeat the header.")
    return table.filter(~is_header)


def _of_texts(source: Source) -> Source:
    """Return the settings that read the file of texts."""
    return Source(source.texts, text=source.text, encoding=source.encoding)


def _join_texts(
    rows: pl.DataFrame, files: list[TablePart], source: Source
) -> tuple[pl.DataFrame, tuple[str, str]]:
    """Return the rows with the second file's texts and new columns, and where the text is from."""
    second = _of_texts(source)
    parts = []
    for part in files:
        layout = layout_of(part, _of_texts(source), voting=False)
        names = user_columns(layout.rows.columns)
        second = Source.of(second, context=named_context(names, source, strict=False))
        if all(matching_columns(names, key) for key in as_list(source.item, names)):
            second = replace(second, item=source.item)
        with naming(part.file):
            layout = combine_columns(layout, second, voting=False)
            found = find_roles(layout, second, voting=False)
            if found.get("item", found["text"]) == found["text"] or ITEM not in rows.columns:
                raise UserError(
                    "Both files need an item id to join on. This one has the columns "
                    f"{listed(names)}."
                )
        parts.append(select_roles(layout, found, second).drop(SPLIT, strict=False))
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
    new = pl.DataFrame(
        [column for column in items if column.name == ITEM or column.name not in rows]
    )
    rows = rows.join(new, on=ITEM, how="left", maintain_order="left")
    if len(lacking := rows[ITEM].filter(rows[TEXT].is_null()).unique(maintain_order=True)):
        logger.warning(
            f"{source.texts} has no text for {len(lacking):,} items, so their texts are empty: "
            f"{listed(lacking, 3)}."
        )
    return rows, (f"{origin} in {Path(part.file).name}", example)


# The questions that the settings ask


def _sources_by_question(source: Source) -> dict[str, Source]:
    """Return a source for each question alone, by its name. A lone one has the empty name."""
    entries = question_list(source.questions)
    if not entries and isinstance(source.label, list):
        entries = [{"name": re.sub(r"[._ ]?\*", "", name), "label": name} for name in source.label]
    refuse_repeated([entry["name"] for entry in entries])
    sources = {}
    for entry in entries:
        name = entry.pop("name")
        if entry.keys() & MAPPING:  # its own reading replaces the shared one entirely
            entry = dict.fromkeys(MAPPING) | entry
        sources[name] = replace(source, questions=None, **{"label": name} | entry)
    if source.questions:
        sources = {name: sources[name] for name in picked_questions(sources, source)}
    return sources if len(sources) > 1 else {"": next(iter(sources.values()), source)}


def first_question(source: Source) -> Source:
    """Return the source of the first question alone."""
    return next(iter(_sources_by_question(source).values()))


def _with_every_label(source: Source) -> Source:
    """Return a source whose `label` names every question's column, to find the header by."""
    sources = _sources_by_question(source)
    if len(sources) == 1:
        return sources[""]
    return Source.of(source, label=[settings.label for settings in sources.values()])


def picked_questions(names: Collection[str], source: Source) -> list[str]:
    """Return the questions that `label` names, or else all."""
    wanted = as_list(source.label, names)
    refuse_repeated(wanted)
    if unknown := [name for name in wanted if name not in names]:
        raise UserError(
            f"`label` picks among the questions {listed(names, 30)}, and {listed(unknown)} is "
            "not one of them."
        )
    return wanted or list(names)


def _share_settings(read: dict[str, Answers], shared: Source) -> dict[str, Answers]:
    """Return the answers with `grades`, `positive` and `negative` kept only where they fit.

    A shared setting fits the questions that use one of its labels. One that fits no question stays
    with all of them, where it is refused.
    """
    values = {name: answers.rows[LABEL].drop_nulls().unique() for name, answers in read.items()}
    every = pl.concat(values.values()).to_list()
    shared = with_label_lists(shared, every)
    sources = {name: with_label_lists(answers.source, every) for name, answers in read.items()}
    # The labels of each question that has no reading of its own.
    keys = {
        name: _mentioned(values[name]) - set(map(label_key, as_list(source.skip)))
        for name, source in sources.items()
        if all(getattr(source, key) == getattr(shared, key) for key in MAPPING)
    }

    def occurring(setting: str, *names: str) -> list[str]:
        given = as_list(getattr(shared, setting))
        return [value for value in given if any(label_key(value) in keys[name] for name in names)]

    graded = [name for name in keys if occurring("grades", name) and not is_yes_no(keys[name])]
    side = "positive" if shared.positive else "negative"
    binary = [
        name
        for name in keys
        if name not in graded
        and (occurring(side, name) or (occurring("negative", name) and not is_yes_no(keys[name])))
    ]
    for name in keys:
        changes: dict[str, Any] = {}
        if graded and name not in graded:
            changes["grades"] = None
        if binary and name not in binary:
            changes["positive"] = changes["negative"] = None
        elif binary and not (shared.positive and shared.negative):
            elsewhere = set(occurring(side, *binary)) - set(occurring(side, name))
            changes[side] = [v for v in as_list(getattr(shared, side)) if v not in elsewhere]
        sources[name] = replace(sources[name], **changes)
    return {name: answers._replace(source=sources[name]) for name, answers in read.items()}


def _by_option(answers: Answers) -> dict[str, Answers]:
    """Return a yes/no question for each of `options`; with none, the answers under no name."""
    rows, taken, source = answers
    if not source.options:
        return {"": answers}
    if source.positive or source.negative or source.grades:
        raise UserError(
            "`options` makes a yes/no question of each option, so give no `positive` or `grades` "
            "with it."
        )
    values = rows[LABEL].drop_nulls().unique().to_list()
    options = as_list(source.options, values)
    lists = {value: found for value in values if (found := parse_list(value)) is not None}
    cells = {value: cell(lists.get(value, value)) or NOTHING_TICKED for value in values}
    # A comma may belong to an option's name, so it separates only where nothing else does.
    marks = (mark for mark in (AND, "|", "\n", ";", ",") if any(mark in c for c in cells.values()))
    mark, named = AND if lists else next(marks, AND), set(map(label_key, options))
    cells = {v: c if label_key(c) in named else c.replace(mark, AND) for v, c in cells.items()}
    if options == ["all"]:
        ticks = {tick for answer in cells.values() for tick in answer.split(AND)} - {NOTHING_TICKED}
        options = list(map_labels(dict.fromkeys(ticks, 1), Source(skip=source.skip)).summary)
    if not options:
        raise UserError("No answer ticks an option.")
    rows = rows.with_columns(rows[LABEL].replace(cells))
    return {
        name: Answers(rows, taken, replace(source, options=None, positive=[name]))
        for name in options
    }


def _mentioned(values: pl.Series) -> set[str]:
    """Return the keys of some label values, and of the choices within them."""
    marks = f"[][,;|'\"\n{AND}{THEN}]"
    return {
        label_key(part) for value in values[:20_000] for part in (value, *re.split(marks, value))
    }
