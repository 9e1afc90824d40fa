"""The ways in: load votes or texts from a file, a folder, a named data set or a frame."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from marginal_abuse.data.annotations import Annotations, Questions
from marginal_abuse.data.backgrounds import with_backgrounds
from marginal_abuse.data.columns import (
    HEAD_ROWS,
    ITEM,
    SPLIT,
    TEXT,
    borrowing,
    context_columns,
    kept_name,
    matching_columns,
    named_context,
    user_columns,
    usual_columns,
)
from marginal_abuse.data.datasets import DATA_SETS, fetch, germs_records, is_simulated
from marginal_abuse.data.gold import with_gold
from marginal_abuse.data.readers.cells import trimmed
from marginal_abuse.data.readers.files import FILE_TYPES, is_missing, naming
from marginal_abuse.data.readers.roles import examples, find_roles, select_roles
from marginal_abuse.data.readers.tools import LAYOUTS
from marginal_abuse.data.reading import (
    about,
    first_question,
    layout_of,
    log_columns,
    picked_questions,
    read_answers,
    read_tables,
    read_texts,
)
from marginal_abuse.data.simulation import simulate_named
from marginal_abuse.data.source import SIDE_FILES, Source
from marginal_abuse.data.splits import with_splits
from marginal_abuse.data.votes import item_table, rows_to_annotations
from marginal_abuse.errors import UserError, listed, silenced
from marginal_abuse.files import write_json
from marginal_abuse.tables import write_table

logger = logging.getLogger(__name__)


READ_AS = "read_as.json"  # beside the saved votes: the settings that the frame was read with
_SPLITTING = ("time", "group", "val_fraction", "test_fraction", "split_seed")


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
        made = simulate_named(str(source.path)).votes
        data = Questions.of({name: replace(own, context=()) for name, own in made.items()})
    if isinstance(data, Annotations | Questions):
        questions = _as_asked(Questions.of(data), source)
    else:
        votes = {}
        for name, (rows, taken, own) in read_answers(source, data).items():
            with naming(source.path or "The table"), about(name):
                votes[name] = rows_to_annotations(with_splits(rows, own), own, taken, name)
        questions = Questions.of(votes)
    questions = with_backgrounds(questions, source)
    if source.gold is None:
        return questions
    return with_gold(questions, source.gold, source.label if isinstance(source.label, str) else "")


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
    source = replace(source, split="none", time=None, group=None)
    rows, taken, source = read_texts(source, data, like)
    if ITEM not in rows.columns:
        numbers = pl.int_range(1, pl.len() + 1).cast(pl.String)
        rows = rows.with_columns((numbers.over(SPLIT) if SPLIT in rows else numbers).alias(ITEM))
    with naming(source.path or "The table"):
        if (nameless := rows[ITEM] == "").any() and taken["item"][0] != taken["text"][0]:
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
    source, data = _resolve(source, fields)
    if is_simulated(source.path) or source.texts:
        items = load_texts(source if isinstance(data, str) else data, like=like, **fields)
        yield items.select(
            "item", "text", *context_columns(items, source), *_named_columns(items, beside)
        )
        return
    source = first_question(source)
    like = like and Source(item=like.item, text=like.text)
    if lines and _is_list_of_texts(source, like):
        logger.info(f"{source.path} has no column named `text`, so each line is read as one text.")
        source = replace(source, format="txt")
    done: Counter[str | None] = Counter()
    found: dict[str, dict[str, str]] = {}
    context: dict[str, list[str]] = {}
    for part in read_tables(borrowing(source, like), data, voting=False):
        settings = borrowing(source, like, part.rows.columns)
        layout = layout_of(part, settings, voting=False)
        with naming(file := part.file):
            if file not in found:  # the first batch decides for the whole file
                context[file] = named_context(layout.rows.columns, settings)
                found[file] = find_roles(layout, settings, voting=False)
                log_columns(examples(layout, found[file]))
            rows = select_roles(layout, found[file], settings)
        numbers = pl.int_range(1, len(rows) + 1, eager=True) + done[part.split]
        done[part.split] += len(rows)
        empty = pl.repeat("", len(rows), eager=True)  # a later batch of records may lack a field
        item = trimmed(
            rows.get_column(ITEM, default=numbers.cast(pl.String) if numbered else empty)
        )
        cells = {kept_name(n): rows.get_column(n, default=empty) for n in context[file]}
        cells |= {column.name: column for column in _named_columns(rows, beside)}
        yield pl.DataFrame({"item": item, "text": rows[TEXT], **cells}).fill_null("")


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
    answers, golds, asked = [], [], []
    for place, (name, votes) in enumerate(questions.votes.items()):
        # These names cannot clash with the items' own columns, as `rater` and `label` could.
        label, classes = f"vote_label_{place}" if name else "vote_label", pl.Series(votes.classes)
        raters = pl.Series("vote_rater", votes.raters).gather(votes.rater_index)
        labels = classes.gather(votes.label_index).alias(label)
        answers.append(votes.items[keys][votes.item_index].with_columns(raters, labels))
        asked.append(
            {"name": name, "label": label, "grades": votes.classes if votes.ordered else []}
        )
        if votes.has_gold:
            known = votes.items.drop_nulls("gold")
            golds.append(known.select(*keys, classes.gather(known["gold"]).alias(name or "label")))

    tables = {"path": questions.items.join(pl.concat(answers, how="align"), keys)}
    if golds:
        tables["gold"] = pl.concat(golds, how="align")
    if questions.backgrounds is not None:
        tables["backgrounds"] = questions.backgrounds.rename({"rater": "vote_rater"})
    settings: dict[str, Any] = {name: getattr(source, name) for name in _SPLITTING}
    for name, table in tables.items():
        settings[name] = folder / ("labels.parquet" if name == "path" else f"{name}.parquet")
        write_table(table, settings[name])
    # The side files are left out, since they may be frames too.
    write_json(folder / READ_AS, {k: v for k, v in vars(source).items() if k not in SIDE_FILES})
    if len(asked) > 1:
        settings["questions"] = asked
    else:
        settings |= {"label": asked[0]["label"], "grades": asked[0]["grades"]}
    return Source(
        item="item",
        rater="vote_rater",
        text="text" if "text" in questions.items else None,
        context=list(questions.first.context),
        suggestions="none" if source.suggestions == "none" else None,
        split=source.split if source.split in (None, "none") else "split",
        **settings,
    )


def _as_asked(questions: Questions, source: Source) -> Questions:
    """Return votes that are read already, with the questions and context that `source` names."""
    names = (
        picked_questions(questions.votes, source)
        if len(questions.votes) > 1
        else list(questions.votes)
    )
    context = tuple(context_columns(questions.items, source)) or questions.first.context
    if names == list(questions.votes) and context == questions.first.context:
        return questions
    votes = {name: replace(questions.votes[name], context=context) for name in names}
    return Questions.of(votes if len(votes) > 1 else votes[names[0]])


def _is_list_of_texts(source: Source, like: Source | None) -> bool:
    """Return whether this is a .txt file with no header, and no setting says otherwise.

    Spreadsheets save tables as .txt too, with tabs, and perhaps with a title on top.
    """
    says_more = source.format or source.text or source.context
    if says_more or Path(source.path or "").suffix.lower() != ".txt":
        return False
    with silenced("marginal_abuse.data"):
        head = next(read_tables(replace(source, format="txt"), source.path, voting=False)).rows[
            "text"
        ]
    headers = [*head[:1], *(line for line in head[1:HEAD_ROWS] if "\t" in line)]
    names = [name for line in headers for name in re.split("[\t,;|]", line)]
    return not (usual_columns(names, "text") or borrowing(source, like, names).text)


def _named_columns(rows: pl.DataFrame, names: Sequence[str]) -> list[pl.Series]:
    """Return the columns that match these names, each under the name that was asked for."""
    found = {name: matching_columns(user_columns(rows.columns), name) for name in names}
    return [rows[matches[0]].alias(name) for name, matches in found.items() if matches]


def _resolve(given: Any, fields: dict[str, Any]) -> tuple[Source, Any]:
    """Return the full `Source`, and the path or the object that holds the data."""
    source = Source.of(given, **fields)
    if source.format not in (None, *(known := (*FILE_TYPES, *LAYOUTS))):
        raise UserError(f"There is no format {source.format!r}. There are {listed(known, 30)}.")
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
