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
    TEXT,
    borrowing,
    context_columns,
    kept_name,
    matching_columns,
    named_context,
    user_columns,
    usual_columns,
    without,
)
from marginal_abuse.data.datasets import DATA_SETS, fetch, germs_records, is_simulated
from marginal_abuse.data.gold import with_gold
from marginal_abuse.data.labels import label_key
from marginal_abuse.data.readers.files import is_missing, naming, read_batches
from marginal_abuse.data.readers.roles import examples, find_roles, select_roles
from marginal_abuse.data.readers.tools import LAYOUTS, find_layout
from marginal_abuse.data.reading import (
    log_columns,
    picked_questions,
    read_texts,
    read_votes,
    sources_by_question,
)
from marginal_abuse.data.simulation import simulate_named
from marginal_abuse.data.source import SIDE_FILES, Source
from marginal_abuse.errors import UserError, listed, silenced
from marginal_abuse.files import write_json
from marginal_abuse.tables import write_table

logger = logging.getLogger(__name__)


READ_AS = "read_as.json"  # beside the saved votes: how the frame was read, and its subject
_FORMATS = ("csv", "tsv", "xlsx", "parquet", "json", "jsonl", "txt", *LAYOUTS)
_SPLITTING = ("time", "group", "val_fraction", "test_fraction", "split_seed", "draw", "gold_sample")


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
        questions = _as_asked(Questions.of(data), source)
    else:
        questions = read_votes(source, data)
    questions = with_backgrounds(_with_harmless(questions, source), source)
    if source.gold is None:
        return questions
    return with_gold(questions, source)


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
    return read_texts(source, data, like)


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
                log_columns(examples(layout, roles))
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


def _as_asked(questions: Questions, source: Source) -> Questions:
    """Return `questions`, cut down to those that `source.label` picks, with its `context`."""
    votes = questions.votes
    names = picked_questions(votes, source) if len(votes) > 1 else list(votes)
    context = tuple(context_columns(questions.items, source)) or questions.first.context
    if names == list(votes) and context == questions.first.context:
        return questions
    votes = {name: replace(votes[name], context=context) for name in names}
    return Questions.of(votes if len(votes) > 1 else votes[names[0]])


def _with_harmless(questions: Questions, source: Source) -> Questions:
    """Return the questions with the class that the settings name as `harmless` marked, and first.

    One that is given for all questions applies to those that have such a class, and one must.
    """
    sources = sources_by_question(source)
    unmatched = {settings.harmless for settings in sources.values()} - {None}
    marked = dict(questions.votes)
    for name, votes in marked.items():
        wanted = sources.get(name, source).harmless
        named = [label for label in votes.classes if label_key(label) == label_key(wanted or "")]
        if named and not (votes.is_binary or votes.ordered):
            classes = (*named, *without(votes.classes, named))
            marked[name] = votes.with_classes(classes, harmless=named[0])
            unmatched.discard(wanted)
    if unmatched:
        raise UserError(
            f"`harmless` is {listed(unmatched)}, which is no class of {marked}. It names one of "
            "several classes in no order, so leave it out for yes or no and for grades."
        )
    return replace(questions, votes=marked)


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
