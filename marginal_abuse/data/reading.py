"""Read the data once, and give each question its rows under the shared column names."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from marginal_abuse.data import columns
from marginal_abuse.data.columns import FILE, ITEM, KIND, LABEL, SPLIT, TEXT, user_columns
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


def read_answers(
    source: Source, data: Any, voting: bool, like: Source | None = None
) -> dict[str, Answers]:
    """Each question's rows. Unless `voting`, only the texts matter, and come under one name."""
    sources = sources_by_question(source)
    every = [each.label for each in sources.values()]
    whole = Source.of(source, label=every) if len(sources) > 1 else sources[""]
    files = _files(columns.borrowing(whole, like), data, voting)
    names = [name for part in files for name in part.rows.columns]
    source = columns.borrowing(source, like, names)
    if not source.questions:  # only the columns can tell whether `a,b` is one label or two
        source = replace(source, label=as_list(source.label, names))
    sources = sources_by_question(source)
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
    sources = _fit_shared_mapping(
        sources, {name: each.rows[LABEL] for name, each in read.items()}, source
    )
    # Another question's labels must not be kept as a column that describes the item.
    common = set.intersection(*(set(each.rows.columns) for each in read.values()))
    found = []
    for name, (rows, taken, _) in read.items():
        rows, parts = (
            rows.drop(set(columns.user_columns(rows.columns)) - common),
            {"": sources[name]},
        )
        if sources[name].options:
            with about(name):
                labels, parts = _questions_by_option(rows[LABEL], sources[name])
            rows = rows.with_columns(labels)
        found += [
            ("_".join(filter(None, (name, k))), Answers(rows, taken, parts[k])) for k in parts
        ]
    refuse_repeated([name for name, _ in found])
    return dict(found) if len(found) > 1 else {"": found[0][1]}


def about(question: str) -> AbstractContextManager[None]:
    """Say which of several questions an error is about."""
    return naming(f"Question {question!r}") if question else nullcontext()


def read_tables(source: Source, data: Any, voting: bool) -> Iterator[TablePart]:
    """The data's batches, each as a table of strings."""
    done: Counter[str] = Counter()
    for batch in read_batches(data, source):
        with naming(batch.file):
            table, tool = records_to_table(batch.rows, source, voting)
            check_cells(table, done[batch.file])
        done[batch.file] += len(table)
        yield batch._replace(rows=table, tool=tool)


def _answers(
    files: list[TablePart], texts: list[TablePart], source: Source, voting: bool
) -> Answers:
    parts: list[pl.DataFrame] = []
    suggested: list[pl.DataFrame] = []
    taken: Taken = {}
    for part, settings in separate_suggested(files, source):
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
        rows, shown = select_roles(layout, found, settings), examples(layout, found)
        if ITEM in rows.columns:
            rows = rows.with_columns(trimmed(rows[ITEM]))
        taken = (shown | taken) if parts else shown
        # What `suggest` asked for brings its own texts, which a second file would not have.
        (suggested if {KIND, TEXT} <= set(rows.columns) else parts).append(rows)
    if source.texts and parts:
        rows, taken["text"] = _join_texts(pl.concat(parts, how="diagonal"), texts, source)
        parts = [rows]
    rows = link_suggested(pl.concat([*parts, *suggested], how="diagonal", rechunk=True), source)
    is_own_question = found.get("label") in layout.roles.get("label", [])
    if (
        layout.classes
        and is_own_question
        and not (source.positive or source.negative or source.grades)
    ):
        source = replace(source, positive=[*layout.classes[0]], negative=[*layout.classes[1]])
    return Answers(rows, taken, source)


def _files(source: Source, data: Any, voting: bool) -> list[TablePart]:
    """One table, with a name, for all the files that one tool wrote or one header fits."""
    size, groups = SizeGuard(), defaultdict(list)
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
        files.append(TablePart(table, name, None, tool))
    return files


def _layout(part: TablePart, source: Source, voting: bool) -> Layout:
    with naming(part.file):
        return combine_columns(find_layout(part.rows, part.tool, source), source, voting)


def _without_repeated_headers(table: pl.DataFrame) -> pl.DataFrame:
    """Files joined end to end have their headers among the rows."""
    names = [name for name in user_columns(table.columns)[:20] if not name.startswith("unnamed ")]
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
    rows: pl.DataFrame, files: list[TablePart], source: Source
) -> tuple[pl.DataFrame, tuple[str, str]]:
    """Add the second file's texts, and those of its columns that the votes do not have."""
    second = _of_texts(source)
    parts = []
    for name, layout in [(part.file, _layout(part, second, voting=False)) for part in files]:
        names = user_columns(layout.rows.columns)
        second = Source.of(second, context=columns.named_context(names, source, strict=False))
        if all(columns.matching_columns(names, key) for key in as_list(source.item, names)):
            second = replace(second, item=source.item)
        with naming(name):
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


def sources_by_question(source: Source) -> dict[str, Source]:
    """Each question's name, and a source for it alone. A lone question has the empty name."""
    entries = question_list(source.questions)
    if not entries and isinstance(source.label, list):
        entries = [{"name": re.sub(r"[._ ]?\*", "", name), "label": name} for name in source.label]
    refuse_repeated([entry["name"] for entry in entries])
    sources = {}
    for own in entries:
        name, unshared = own.pop("name"), dict.fromkeys(MAPPING if own.keys() & MAPPING else ())
        sources[name] = replace(source, **{"questions": None, "label": name, **unshared, **own})
    if source.questions:
        sources = {name: sources[name] for name in picked_questions(sources, source)}
    return sources if len(sources) > 1 else {"": next(iter(sources.values()), source)}


def picked_questions(names: Collection[str], source: Source) -> list[str]:
    """The questions that `label` names, or else all."""
    wanted = as_list(source.label, names)
    refuse_repeated(wanted)
    if unknown := [name for name in wanted if name not in names]:
        raise UserError(
            f"`label` picks among the questions {listed(names, 30)}, and {listed(unknown)} is "
            "not one of them."
        )
    return wanted or list(names)


def _fit_shared_mapping(
    sources: Mapping[str, Source], labels: Mapping[str, pl.Series], shared: Source
) -> dict[str, Source]:
    """Leave the shared `grades`, `positive` and `negative` to the questions whose labels they name.

    A setting that fits no question stays with all of them, where it is refused.
    """
    sharing = [
        name
        for name, own in sources.items()
        if all(getattr(own, key) == getattr(shared, key) for key in MAPPING)
    ]
    if len(sources) < 2 or not (shared.grades or shared.positive or shared.negative):
        return dict(sources)
    skipped = {name: set(map(label_key, as_list(sources[name].skip))) for name in sharing}
    keys = {name: _mentioned(labels[name]) - skipped[name] for name in sharing}

    def occurring(side: str, *names: str) -> list[str]:
        given = as_list(getattr(shared, side))
        return [value for value in given if any(label_key(value) in keys[name] for name in names)]

    scales = [name for name in sharing if occurring("grades", name) and not is_yes_no(keys[name])]
    side = "positive" if shared.positive else "negative"
    cut = [
        name
        for name in sharing
        if name not in scales
        and (occurring(side, name) or (occurring("negative", name) and not is_yes_no(keys[name])))
    ]
    fits = dict(sources)
    for name in sharing:
        if scales and name not in scales:
            fits[name] = replace(fits[name], grades=None)
        if cut and name not in cut:
            fits[name] = replace(fits[name], positive=None, negative=None)
        elif cut and not (shared.positive and shared.negative):
            others = set(occurring(side, *cut)) - set(occurring(side, name))
            own = [value for value in as_list(getattr(shared, side)) if value not in others]
            fits[name] = Source.of(fits[name], **{side: own})
    return fits


def _questions_by_option(answers: pl.Series, source: Source) -> tuple[pl.Series, dict[str, Source]]:
    """Respell answers that tick several options, and make a yes/no question of each option."""
    if source.positive or source.negative or source.grades:
        raise UserError(
            "`options` makes a yes/no question of each option, so give no `positive` or `grades` "
            "with it."
        )
    options, values = as_list(source.options), answers.drop_nulls().unique().to_list()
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
    sources = {name: replace(source, options=None, positive=[name]) for name in options}
    return answers.replace(cells), sources


def _mentioned(labels: pl.Series) -> set[str]:
    """The label values, and the choices within them."""
    values = labels.drop_nulls().unique().head(20_000)
    marks = f"[][,;|'\"\n{AND}{THEN}]"
    return {label_key(part) for value in values for part in (value, *re.split(marks, value))}
