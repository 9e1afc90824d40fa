"""Read the data once, and give each question its votes.

This drives `readers` over all the files, joins a second file of texts, works out which settings
belong to which question, and has `votes` turn each question's rows into `Annotations`.

`data` is the path or the frame that holds the rows. `voting` says whether votes are read, or only
texts. A role is what a column holds: the item, the rater, the label or the text. Names such as
`ITEM` are the internal columns in `columns.py`.
"""

import logging
import re
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

import polars as pl

from marginal_abuse.data.annotations import Questions, has_text
from marginal_abuse.data.columns import (
    FILE,
    ITEM,
    KIND,
    LABEL,
    RATER,
    ROW,
    SPLIT,
    TEXT,
    borrowing,
    named_context,
    roles_named,
    user_columns,
    usual_columns,
    without,
)
from marginal_abuse.data.labels import is_yes_no, label_key, map_labels, with_label_lists
from marginal_abuse.data.readers.cells import (
    AND,
    NOTHING_TICKED,
    THEN,
    check_size,
    separated,
)
from marginal_abuse.data.readers.files import TablePart, naming, read_batches
from marginal_abuse.data.readers.roles import (
    Taken,
    examples,
    find_roles,
    select_roles,
)
from marginal_abuse.data.readers.tools import find_layout
from marginal_abuse.data.source import (
    MAPPING,
    LabelValues,
    Source,
    as_list,
    question_list,
    refuse_repeated,
)
from marginal_abuse.data.splits import with_splits
from marginal_abuse.data.suggested_rows import link_suggested, separate_suggested, was_suggested
from marginal_abuse.data.votes import Answers, item_table, rows_to_annotations
from marginal_abuse.errors import UserError, listed

logger = logging.getLogger(__name__)

_MARKS = f"[][,;|'\"\n{AND}{THEN}]"  # that may stand between the choices in one answer
_MOST_BLANK = 0.05  # of the items; with more, texts were probably lost on the way
_FOLDER_ADVICE = (
    " Every file in a folder is read as votes. If this one holds the texts, give it as --texts. "
    "If it holds no votes, move it out of the folder."
)


def read_votes(source: Source, data: Any) -> Questions:
    """Return the votes on each question that the settings ask."""
    sources = sources_by_question(source)
    every_label = Source.of(source, label=[settings.label for settings in sources.values()])
    files = _read_files(sources.get("", every_label), data, voting=True)
    if not source.questions:  # only the columns can tell whether `a,b` is one label or two
        source = replace(source, label=as_list(source.label, _column_names(files)))
    sources = sources_by_question(source)
    texts = _read_second_file(source)
    read = {}
    for name, settings in sources.items():
        with about(name):
            read[name] = _answers(files, texts, settings, voting=True)
    taken = next(iter(read.values())).taken
    if len(read) > 1:
        labels = listed((settings.label for settings in sources.values()), 20)
        taken = taken | {"label": (labels, taken["label"][1])}
        _share_settings(read, source)
    log_columns(taken)

    questions = []
    for name, answers in read.items():
        # Another question's labels must not be kept as a column that describes the item.
        for other in read.values():
            names = user_columns(answers.rows.columns)
            answers.rows = answers.rows.drop(without(names, other.rows.columns))
        with about(name):
            for option, by_option in _by_option(answers).items():
                questions.append(("_".join(filter(None, (name, option))), by_option))
    refuse_repeated([name for name, _ in questions])

    if len(questions) > 1:
        ids = questions[0][1].rows[ITEM]
        with naming(f"There are {len(questions):,} questions", " Or ask fewer of them at a time."):
            check_size(len(ids) * len(questions), "answers (rows × questions)")
            check_size(ids.n_unique() * len(questions), "items × questions")

    votes = {}
    for name, answers in questions if len(questions) > 1 else [("", questions[0][1])]:
        with naming(source.path or "The table"), about(name):
            votes[name] = rows_to_annotations(answers, name)
    return Questions.of(votes)


def read_texts(source: Source, data: Any, like: Source | None) -> pl.DataFrame:
    """Return a row for each item: `item`, perhaps `split`, `text` and the further columns.

    `like` is the source of other data. It lends the column names that `source` does not give.
    """
    files = _read_files(borrowing(source, like), data, voting=False)
    source = borrowing(source, like, _column_names(files))
    texts = _answers(files, _read_second_file(source), source, voting=False)
    log_columns(texts.taken)
    rows = texts.rows
    with naming(source.path or "The table"):
        if (nameless := rows[ITEM] == "").any() and texts.taken["item"] != texts.taken["text"]:
            raise UserError(f"Row {nameless.arg_true()[0] + 1:,} has no item id.")
        return item_table(with_splits(rows, source), source)[0]


def refuse_lost_texts(labels: Questions, source: Source) -> None:
    """Refuse labels of which many items have no text, or any that `suggest` asked for."""
    blank = labels.items.filter(~has_text(labels.items))
    are_lost = len(blank) > _MOST_BLANK * labels.n_items or was_suggested(blank).any()
    if are_lost and source.asks:
        raise UserError(
            f"{len(blank):,} items have no text, such as {listed(blank['item'], 3)}. If a "
            "labelling tool dropped the texts of a list from `suggest`, give that list as "
            "--suggestions. If they are in another file, give it as --texts. To keep empty "
            "texts, add --doubts ignore."
        )


def about(question: str) -> AbstractContextManager[None]:
    """Put the question's name, if it has one, before any error in the block."""
    return naming(f"Question {question!r}") if question else nullcontext()


def log_columns(taken: Taken) -> None:
    """Tell the user where each role was taken from."""
    logger.info("Columns taken:")
    for role, (origin, value) in taken.items():
        logger.info(f"  The {role} is from {origin}, such as {listed([value])}.")


def _answers(
    files: list[TablePart], texts: Answers | None, source: Source, voting: bool
) -> Answers:
    """Return one question's rows from all the files, joined to the second file's `texts`."""
    parts: list[pl.DataFrame] = []
    suggested = []
    taken: Taken = {}
    heading = str(source.label or "")
    pieces = list(separate_suggested(files, source))
    n_own = sum(KIND not in part.rows for part, _ in pieces)
    for part, settings in pieces:
        is_one_of_several = voting and source.path not in (None, part.file) and not texts
        if is_one_of_several and usual_columns(part.rows.columns, "rater"):
            settings = replace(settings, counts=None)  # such as later answers, beside counts
        with naming(part.file, _FOLDER_ADVICE if is_one_of_several else ""):
            layout = find_layout(part.rows, part.tool, settings, voting)
            roles = find_roles(layout, settings, voting, n_own == 1 or KIND in part.rows)
        if is_lone := voting and not ("rater" in roles or settings.rater or settings.items):
            settings = replace(settings, rater="none")
        rows = select_roles(layout, roles, settings)
        if is_lone and len(files) == 1:
            source = settings
        elif is_lone:  # such as the answers to a list, beside labels that name their raters
            rows = rows.with_columns(pl.lit(Path(part.file).stem).alias(RATER))
        heading += f" {roles.get('label')}"
        taken = examples(layout, roles) | (taken if parts else {})
        if KIND in rows and TEXT in rows:  # suggested rows bring texts that a second file lacks
            suggested.append(rows)
        else:
            parts.append(rows)
    if texts and parts:
        parts = [_join_texts(pl.concat(parts, how="diagonal"), texts)]
        taken["text"] = texts.taken["text"]
    rows = link_suggested(pl.concat(parts + suggested, how="diagonal", rechunk=True), source)
    if ITEM not in rows:  # the same row is the same item in each rater's file
        numbers = pl.col(ROW).rle_id() if ROW in rows else pl.row_index()
        scope = FILE if source.rater == "file" else SPLIT
        numbers = (numbers + 1).cast(pl.String).alias(ITEM)
        rows = rows.with_columns(numbers.over(scope) if scope in rows else numbers)
    if SPLIT in rows and rows[SPLIT].has_nulls():
        # A file whose name says no split adds votes to the others' items, or items to training.
        theirs = pl.min(SPLIT).over([name for name in (ITEM, TEXT) if name in rows])
        rows = rows.with_columns(pl.coalesce(SPLIT, theirs, pl.lit("train")))
    is_mapped = source.positive or source.negative or source.grades
    if layout.classes and roles.get("label") in layout.roles["label"] and not is_mapped:
        source = Source.of(source, **layout.classes)
    return Answers(rows, taken, source, heading)


def _read_files(source: Source, data: Any, voting: bool) -> list[TablePart]:
    """Return the data's tables. Files that one tool wrote, or that have one header, share one.

    The columns `SPLIT` and `FILE` then say where a row is from, where that is needed.
    """
    groups: dict[Any, list[Any]] = {}
    batches = read_batches(data, source, voting)
    has_splits = False
    for (file, split), parts in groupby(batches, attrgetter("file", "split")):
        tables, _, _, tools = zip(*parts, strict=True)
        table = pl.concat(tables, how="diagonal")
        tool = next(filter(None, tools), None)
        group = groups.setdefault((tool, tool or tuple(table.columns)), [])
        if split:
            has_splits = True
            table = table.with_columns(pl.lit(split).alias(SPLIT))
        if source.by_file or source.path not in (None, file):
            table = table.with_columns(pl.lit(file).alias(FILE))
        group.append((file, table))
    files = []
    for (tool, _), group in groups.items():
        names, tables = zip(*group, strict=True)
        name = str(data) if source.path and len(groups) == 1 and len(names) > 1 else names[0]
        table = pl.concat(tables, how="diagonal")
        roles = roles_named(table.columns, source)
        is_wanted = roles - {"item", "text"} and roles != {"rater"} if voting else "text" in roles
        if has_splits and not (SPLIT in table or tool or is_wanted):
            logger.warning(
                f"{listed(names)} is not read, since it has no column of "
                f"{'labels' if voting else 'texts'}. Its columns are "
                f"{listed(user_columns(table.columns))}."
            )
            continue
        if voting and (table := _without_repeated_headers(table)).is_empty():
            raise UserError(f"{name}: It has no rows of data.")
        files.append(TablePart(table, name, None, tool))
    return files


def _read_second_file(source: Source) -> Answers | None:
    """Return the rows of the file that `texts` names, if there is one. Each has an item id."""
    if not source.texts:
        return None
    second = Source(source.texts, text=source.text, encoding=source.encoding, suggestions="none")
    files = _read_files(second, source.texts, voting=False)
    second = Source.of(second, context=named_context(_column_names(files), source, strict=False))
    tables = []
    for part in files:
        names = user_columns(part.rows.columns)  # a file that lacks `item` may have a usual name
        settings = borrowing(second, Source(item=source.item), names)
        texts = _answers([part], None, settings, voting=False)
        origin, example = texts.taken["text"]
        if texts.taken.get("item") in (None, (origin, example)):
            raise UserError(
                f"{part.file}: Both files need an item id to join on. This one has the columns "
                f"{listed(names)}."
            )
        tables.append(texts.rows)
    taken = {"text": (f"{origin} in {Path(source.texts).name}", example)}
    return Answers(pl.concat(tables, how="diagonal"), taken, second)


def _column_names(files: list[TablePart]) -> list[str]:
    """Return the distinct names of all the files' columns."""
    return list(dict.fromkeys(name for part in files for name in part.rows.columns))


def _without_repeated_headers(table: pl.DataFrame) -> pl.DataFrame:
    """Return the table without the headers that files joined end to end have among their rows."""
    names = [name for name in user_columns(table.columns)[:20] if not name.startswith("unnamed ")]
    if not names or names[-1] not in table[names[-1]]:
        return table
    same = pl.all_horizontal(table[name].str.strip_chars(" \ufeff") == name for name in names)
    rows = table.remove(same)
    if len(rows) < len(table):
        logger.info(f"Skipped {len(table) - len(rows):,} rows that repeat the header.")
    return rows


def _join_texts(rows: pl.DataFrame, texts: Answers) -> pl.DataFrame:
    """Return the rows with the second file's texts, and with its columns that they lack."""
    with naming(texts.source.path):
        if ITEM not in rows:
            raise UserError("Both files need an item id to join on, and the other one has none.")
        table = texts.rows.drop(SPLIT, strict=False).join(rows[[ITEM]], ITEM, "semi")
        if table.is_empty():
            raise UserError(
                f"It has none of the labelled items, such as {listed(rows[ITEM][:1])}. Check that "
                "both files use the same ids."
            )
        items = item_table(table, texts.source)[0]
    items = items.rename({"item": ITEM, "text": TEXT, "split_original": "split"}, strict=False)
    rows = rows.drop(TEXT, strict=False)
    items = items[[ITEM, *without(items.columns, rows.columns)]]
    rows = rows.join(items, ITEM, "left", maintain_order="left")
    if len(lacking := rows[ITEM].filter(rows[TEXT].is_null()).unique(maintain_order=True)):
        logger.warning(
            f"{texts.source.path} has no text for {len(lacking):,} items, so their texts are "
            f"empty: {listed(lacking, 3)}."
        )
    return rows


# The questions that the settings ask


def sources_by_question(source: Source) -> dict[str, Source]:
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
        entry = {"label": name} | entry
        is_paired = "*" in f"{source.item}{source.text}"
        if source.rater == "none" and "*" in entry["label"] and not is_paired:
            entry["raters"] = entry["label"]  # a column for each question and seat
        sources[name] = replace(source, questions=None, **entry)
    if source.questions:
        sources = {name: sources[name] for name in picked_questions(sources, source)}
    return sources if len(sources) > 1 else {"": next(iter(sources.values()), source)}


def picked_questions(names: Collection[str], source: Source) -> list[str]:
    """Return those of the questions' `names` that `source.label` picks, or else all."""
    wanted = as_list(source.label, names)
    refuse_repeated(wanted)
    if unknown := without(wanted, names):
        raise UserError(
            f"`label` picks among the questions {listed(names, 30)}, and {listed(unknown)} is "
            "not one of them."
        )
    return wanted or list(names)


def _share_settings(read: dict[str, Answers], shared: Source) -> None:
    """Keep `grades`, `positive` and `negative` only in the settings of the questions that they fit.

    A shared setting fits the questions that use one of its labels. One that fits no question stays
    with all of them, where it is refused.

    `read` has each question's answers, whose `source` is replaced in place. `shared` has the
    settings that were given for all questions.
    """
    values = {name: read[name].rows[LABEL].drop_nulls().unique() for name in read}
    every = pl.concat(values.values()).to_list()
    shared = with_label_lists(shared, every)
    keys = {}  # the labels of each question that has no reading of its own, and their choices
    for name, answers in read.items():
        answers.source = source = with_label_lists(answers.source, every)
        if attrgetter(*MAPPING)(source) == attrgetter(*MAPPING)(shared):
            whole = values[name][:20_000].to_list()
            mentioned = {*whole, *re.split(_MARKS, "|".join(whole))}
            keys[name] = set(map(label_key, mentioned)) - set(map(label_key, as_list(source.skip)))

    def used(setting: LabelValues, *names: str) -> set[str]:
        """Return those of a setting's labels that one of these questions uses."""
        return {v for v in as_list(setting) for name in names if label_key(v) in keys[name]}

    side = "positive" if shared.positive else "negative"
    labels = shared.positive or shared.negative
    graded = [name for name in keys if used(shared.grades, name) and not is_yes_no(keys[name])]
    binary = [
        name
        for name in without(keys, graded)
        if used(labels, name) or (used(shared.negative, name) and not is_yes_no(keys[name]))
    ]
    for name in keys:
        changes: dict[str, Any] = {}
        if graded and name not in graded:
            changes["grades"] = None
        if binary and name not in binary:
            changes["positive"] = changes["negative"] = None
        elif binary and not (shared.positive and shared.negative):
            changes[side] = without(as_list(labels), used(labels, *binary) - used(labels, name))
        read[name].source = replace(read[name].source, **changes)


def _by_option(answers: Answers) -> dict[str, Answers]:
    """Return {option: the answers, read as yes/no on it}, for each of the setting `options`.

    Without that setting, return `{"": answers}`.
    """
    rows = answers.rows
    source = answers.source
    if not source.options:
        return {"": answers}
    if source.positive or source.negative or source.grades:
        raise UserError(
            "`options` makes a yes/no question of each option, so give no `positive` or `grades` "
            "with it."
        )
    cells = separated(rows[LABEL])
    options = as_list(source.options, cells)
    named = set(map(label_key, options))
    cells = {
        value: value if label_key(value) in named else choices or NOTHING_TICKED
        for value, choices in cells.items()
    }
    if options == ["all"]:
        ticks = set(AND.join(cells.values()).split(AND)) - {NOTHING_TICKED}
        options = list(
            map_labels(dict.fromkeys(ticks, 1), Source(skip=source.skip, doubts="ignore")).summary
        )
    if not options:
        raise UserError("No answer ticks an option.")
    rows = rows.with_columns(rows[LABEL].replace(cells))
    return {
        name: Answers(
            rows, answers.taken, replace(source, options=None, positive=[name], doubts="ignore")
        )
        for name in options
    }
