"""The ways in: load votes or texts from a file, a folder, a named data set or a frame.

The data is read once. This drives `readers` over all the files, joins a second file of texts, and
has `votes` turn each question's rows into `Annotations`, by its `question_settings`.

`data` is the path or the frame that holds the rows. `voting` says whether votes are read, or only
texts. A role is what a column holds: the item, the rater, the label or the text. Names such as
`ITEM` are the internal columns in `columns.py`.
"""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

import polars as pl

from marginal_abuse.data.annotations import Annotations, Questions, has_text
from marginal_abuse.data.backgrounds import with_backgrounds
from marginal_abuse.data.columns import (
    FILE,
    HEAD_ROWS,
    ITEM,
    KIND,
    RATER,
    ROW,
    SPLIT,
    TEXT,
    borrowing,
    context_columns,
    kept_name,
    matching_columns,
    named_context,
    roles_named,
    user_columns,
    usual_columns,
    without,
)
from marginal_abuse.data.datasets import DATA_SETS, fetch, germs_records, is_simulated
from marginal_abuse.data.gold import with_gold
from marginal_abuse.data.question_settings import (
    answers_by_option,
    as_asked,
    share_settings,
    sources_by_question,
    with_harmless,
)
from marginal_abuse.data.readers.cells import check_size
from marginal_abuse.data.readers.files import TablePart, about, is_missing, naming, read_batches
from marginal_abuse.data.readers.roles import Taken, examples, find_roles, select_roles
from marginal_abuse.data.readers.tools import LAYOUTS, find_layout
from marginal_abuse.data.simulation import simulate_named
from marginal_abuse.data.source import (
    SIDE_FILES,
    Source,
    as_list,
    refuse_repeated,
)
from marginal_abuse.data.splits import with_splits
from marginal_abuse.data.suggested_rows import link_suggested, separate_suggested, was_suggested
from marginal_abuse.data.votes import Answers, item_table, rows_to_annotations
from marginal_abuse.errors import UserError, listed, silenced
from marginal_abuse.files import write_json
from marginal_abuse.tables import write_table

logger = logging.getLogger(__name__)


READ_AS = "read_as.json"  # beside the saved votes: how the frame was read, and its subject
_FORMATS = ("csv", "tsv", "xlsx", "parquet", "json", "jsonl", "txt", *LAYOUTS)
_SPLITTING = ("time", "group", "val_fraction", "test_fraction", "split_seed", "draw", "gold_sample")
_MOST_BLANK = 0.05  # of the items; with more, texts were probably lost on the way
_FOLDER_ADVICE = (
    " Every file in a folder is read as votes. If this one holds the texts, give it as --texts. "
    "If it holds no votes, move it out of the folder."
)


def load(source: Any, **fields: Any) -> Annotations:
    """Return the votes on one question.

    Args:
        source: A `Source`, a path, the name of a data set, a pandas or polars frame, a Hugging
            Face `Dataset` or `DatasetDict`, a list of dicts, or `Annotations`.
        **fields: Fields of `Source`, such as `label="toxic"`.

    Returns:
        The votes. Items have a `split` only if the data brings one; see `assign_splits`.
    """
    return load_questions(source, **fields).only


def load_questions(source: Any, **fields: Any) -> Questions:
    """Return the votes on one question or several. Takes what `load` takes, or `Questions`."""
    source, data = _resolve(source, fields)
    if is_simulated(source.path):
        logger.info("The data is simulated.")
        simulated = simulate_named(str(source.path)).votes
        data = Questions.of({name: replace(simulated[name], context=()) for name in simulated})
    if isinstance(data, Annotations | Questions):
        questions = as_asked(Questions.of(data), source)
    else:
        questions = _read_votes(source, data)
    questions = with_backgrounds(with_harmless(questions, source), source)
    return questions if source.gold is None else with_gold(questions, source)


def load_texts(source: Any, *, like: Source | None = None, **fields: Any) -> pl.DataFrame:
    """Return texts, which need have no labels.

    Args:
        source: What `load` takes.
        like: The source of other data, such as a model's labels. Where these texts have the
            columns that it names, they are read in the same way.
        **fields: Fields of `Source`.

    Returns:
        One row an item, in input order: `item`, `split` if the data has one, `text`, and the
        items' further columns. Rows with no id and no rater are numbered from 1.
    """
    source, data = _resolve(source, fields)
    if is_simulated(source.path):
        return load_questions(replace(source, gold=None)).items
    source = replace(_first_question(source), split="none", time=None, group=None)
    files = _read_files(borrowing(source, like), data, voting=False)
    source = borrowing(source, like, _column_names(files))
    texts = _answers(files, _read_second_file(source), source, voting=False)
    _log_columns(texts.taken)
    rows = texts.rows
    with naming(source.path or "The table"):
        if (nameless := rows[ITEM] == "").any() and texts.taken["item"] != texts.taken["text"]:
            raise UserError(f"Row {nameless.arg_true()[0] + 1:,} has no item id.")
        return item_table(with_splits(rows, source), source)[0]


def stream_texts(
    source: Any,
    *,
    like: Source | None = None,
    lines: bool = False,
    beside: Sequence[str] = (),
    numbered: bool = True,
    **fields: Any,
) -> Iterator[pl.DataFrame]:
    """Yield `item`, `text` and the context columns of every row, in order, some rows at a time.

    A file of any size takes the same memory, unless it is a workbook or one JSON document.

    Args:
        source: What `load` takes, or `-` for standard input.
        like: As in `load_texts`. Only its `item` and `text` count.
        lines: Read a .txt file that has no header as one text a line.
        beside: Further columns to yield, where the data has them.
        numbered: Number the rows that have no id, from 1. Otherwise their id is empty.
        **fields: Fields of `Source`.
    """
    resolved, data = _resolve(source, fields)
    if is_simulated(resolved.path) or resolved.texts:
        items = load_texts(source, like=like, **fields)
        columns = ["item", "text", *context_columns(items, resolved)]
        yield items[columns].with_columns(**_named_columns(items, beside))
        return
    resolved = _first_question(resolved)
    like = like and Source(item=like.item, text=like.text)
    if lines and _is_list_of_texts(resolved, like):
        logger.info(
            f"{resolved.path} has no column named `text`, so each line is read as one text."
        )
        resolved = replace(resolved, format="txt")
    rows_read: Counter[str | None] = Counter()
    file = None
    for part in read_batches(data, borrowing(resolved, like), voting=False, streaming=True):
        settings = borrowing(resolved, like, part.rows.columns)
        with naming(part.file):
            layout = find_layout(part.rows, part.tool, settings, voting=False)
            if part.file != file:  # the first batch decides for the whole file
                file = part.file
                first = layout.rows.clear()
                context = named_context(layout.names, settings)
                roles = find_roles(layout, settings, voting=False)
                _log_columns(examples(layout, roles))
        # A later batch of records may lack a field.
        layout.rows = pl.concat([first, layout.rows], how="diagonal")
        rows = select_roles(layout, roles, settings)
        numbers = pl.row_index() + rows_read[part.split] + 1 if numbered else pl.lit("")
        rows_read[part.split] += len(rows)
        item = ITEM if ITEM in rows else numbers.cast(pl.String)
        cells = {kept_name(name): rows[name] for name in context} | _named_columns(rows, beside)
        yield rows.select(item=item, text=TEXT).with_columns(**cells).fill_null("")


def storable(data: Any, folder: Path, **fields: Any) -> Source:
    """Return a `Source` for anything that `load` takes, which other processes can read too.

    Votes that exist only in memory, such as a frame, are first saved under `folder`.
    """
    source = Source.of(data, **fields)
    if _is_named(data):
        return source
    questions = load_questions(data, **fields)
    folder = (folder / "data" / questions.fingerprint[:12]).resolve()
    keys = [name for name in ("item", "split") if name in questions.items]
    answers = []
    golds = []
    asked = []
    for place, (name, votes) in enumerate(questions.votes.items()):
        # These names cannot clash with the items' own columns, as `rater` and `label` could.
        label = f"vote_label_{place}" if name else "vote_label"
        classes = pl.Series(votes.classes)
        cells = {"vote_rater": votes.voters(), label: classes[votes.label_index]}
        answers.append(votes.items[keys][votes.item_index].with_columns(**cells))
        grades = votes.classes if votes.ordered else []
        reading = {"label": label, "grades": grades, "harmless": votes.harmless}
        asked.append({"name": name, **reading})
        if votes.has_gold:
            gold_items = votes.items.drop_nulls("gold")
            golds.append(
                gold_items.select(*keys, classes[gold_items["gold"]].alias(name or "label"))
            )

    def saved(name: str, table: pl.DataFrame) -> str:
        """Write a table in the folder, and return its path."""
        write_table(table, path := folder / f"{name}.parquet")
        return str(path)

    settings = {name: getattr(source, name) for name in _SPLITTING}
    if golds:
        settings["gold"] = saved("gold", pl.concat(golds, how="align"))
    if (facts := questions.backgrounds) is not None:
        settings["backgrounds"] = saved("backgrounds", facts.rename({"rater": "vote_rater"}))
    # The side files are left out, since they may be frames too.
    read_as = {k: v for k, v in vars(source).items() if k not in SIDE_FILES}
    write_json(folder / READ_AS, read_as | {"subject": questions.first.report.subject})
    settings |= {"questions": asked} if len(asked) > 1 else reading
    return Source(
        saved("labels", questions.items.join(pl.concat(answers, how="align"), keys)),
        item="item",
        rater="vote_rater",
        doubts="ignore",  # any were settled when the frame was read
        text="text" if "text" in questions.items else None,
        context=list(questions.first.context),
        suggestions="none" if source.suggestions == "none" else None,
        split=source.split if source.split in (None, "none") else "split",
        **settings,
    )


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


def _is_list_of_texts(source: Source, like: Source | None) -> bool:
    """Return whether this is a .txt file with no header, and no setting says otherwise.

    Spreadsheets save tables as .txt too, with tabs, and perhaps with a title on top.
    """
    says_more = source.format or source.text or source.context
    if says_more or Path(source.path or "").suffix.lower() != ".txt":
        return False
    with silenced("marginal_abuse.data"):
        first = next(read_batches(source.path, replace(source, format="txt"), voting=False))
    headers = [
        line for n, line in enumerate(first.rows["text"][:HEAD_ROWS]) if n == 0 or "\t" in line
    ]
    names = re.split("[\t,;|]", "\t".join(headers))
    return not (usual_columns(names, "text") or borrowing(source, like, names).text)


def _named_columns(rows: pl.DataFrame, names: Sequence[str]) -> dict[str, pl.Series]:
    """Return {name: the first column that matches it}, for those of `names` that match one."""
    columns = user_columns(rows.columns)
    return {name: rows[hits[0]] for name in names if (hits := matching_columns(columns, name))}


def _first_question(source: Source) -> Source:
    """Return the source of the first question alone, which is enough to find the texts by."""
    return next(iter(sources_by_question(source).values()))


def _resolve(given: Any, fields: dict[str, Any]) -> tuple[Source, Any]:
    """Return the full `Source`, and the path or the object that holds the data.

    `given` and `fields` are `load`'s arguments. A named data set is downloaded if need be.
    """
    source = Source.of(given, **fields)
    if source.format not in (None, *_FORMATS):
        raise UserError(f"There is no format {source.format!r}. There are {listed(_FORMATS, 30)}.")
    if source.format == "wide" and not source.raters:
        raise UserError(
            "The wide format needs `raters`, a pattern that matches the raters' columns, such as "
            "'label_*'."
        )
    if _is_named(given) and not source.path:
        raise UserError("No data is given. Set `path` to a file, a folder or a data set's name.")
    # A name beats a folder that happens to have it, such as an earlier run's output.
    if (name := source.path) in DATA_SETS:
        source = fetch(source)
        if name == "germs":
            return source, germs_records(Path(str(source.path)))
    for path in filter(None, (source.path, source.texts)):
        if is_missing(path) and not (path == "-" or is_simulated(path)):
            message = f"There is no file or folder {path}."
            if not Path(path).suffix:
                message += f" The named data sets are {listed([*DATA_SETS, 'simulated'])}."
            raise UserError(message)
    return source, source.path if _is_named(given) else given


def _is_named(given: Any) -> bool:
    """Return whether this only says where the data is, unlike a frame, which holds it."""
    return isinstance(given, Source | str | os.PathLike | None)


# From files to each question's answers


def _read_votes(source: Source, data: Any) -> Questions:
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
        share_settings(read, source)
    _log_columns(taken)

    questions = []
    for name, answers in read.items():
        # Another question's labels must not be kept as a column that describes the item.
        for other in read.values():
            names = user_columns(answers.rows.columns)
            answers.rows = answers.rows.drop(without(names, other.rows.columns))
        with about(name):
            for option, by_option in answers_by_option(answers).items():
                questions.append(("_".join(filter(None, (name, option))), by_option))
    refuse_repeated([name for name, _ in questions])

    first = questions[0][1]
    if len(questions) == 1:
        questions = [("", first)]  # a lone question has no name
    else:
        ids = first.rows[ITEM]
        with naming(f"There are {len(questions):,} questions", " Or ask fewer of them at a time."):
            check_size(len(ids) * len(questions), "answers (rows × questions)")
            check_size(ids.n_unique() * len(questions), "items × questions")

    votes = {}
    for name, answers in questions:
        with naming(source.path or "The table"), about(name):
            votes[name] = rows_to_annotations(answers, name)
    return Questions.of(votes)


def _log_columns(taken: Taken) -> None:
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
