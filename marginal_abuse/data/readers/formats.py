"""Parse each file format into batches of rows: CSV, JSON, workbooks, Parquet and frames.

A batch is a table of strings or, where the data is nested, a list of records. Nothing here knows
of votes. The settings only help to find the header and to name a `ClassLabel`'s classes.

A role is what a column holds: the item, the rater, the label or the text. Where a function takes a
file's `name`, that is for messages.
"""

import codecs
import csv
import io
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import chain, islice
from statistics import mode
from typing import IO, Any
from zipfile import ZipFile

import polars as pl

from marginal_abuse.data.columns import (
    HEAD_ROWS,
    distinct_names,
    filled,
    find_header,
    roles_named,
    split_named,
    usual_columns,
    without,
)
from marginal_abuse.data.readers.cells import (
    MOST_CELL_BYTES,
    TOO_DEEP,
    Record,
    Rows,
    check_size,
    is_objects,
    without_empty_rows,
)
from marginal_abuse.data.source import Source, as_list
from marginal_abuse.errors import UserError, listed

logger = logging.getLogger(__name__)

_SplitRows = Iterator[tuple[str | None, Rows]]  # pairs of a split (or None) and a batch

BLOCK_BYTES = 2**22  # of text, read at a time
BATCH_BYTES = 2**22  # of a Parquet file's rows, once unpacked
_ONE_COLUMN = "\x1c"  # a separator that never occurs
_HEAD_SIZE = 2**20

# A title such as `[draft] labels` is no JSON. After a code fence it is still JSON, and after a
# comment too, where the parser names the line.
_JSON_START = r'\s*((//|```).*\s*)?(\{\s*["}]|\[\s*[\[\]{"])'
# The end of a table that was copied from Markdown, and any sentences after it. A fence inside a
# cell has a quote after it.
_CLOSING_FENCE = r'(?m)^```([ \t,;]*\n\n[^"`]{0,2000}[.!?])?[\s,;]*\Z'
_NEXT_VALUE = re.compile(r"(?:[ \t\n\r]|```\w*)*+(.)")  # after any spaces and fences
_FILLED_CELL = rb"""<(?:\w+:)?c\s[^>]*?\br=["']([A-Z]{1,4})[A-Z]*+([0-9]{1,10})[^>]*(?<!/)>"""


# Text


def read_text(file: IO[bytes], name: str, source: Source) -> _SplitRows:
    """Yield (split or None, batch) from a text file: JSON, CSV, or one text a line."""
    blocks = _text_blocks(file, name, source.encoding)
    head = next(blocks, "").removeprefix("\ufeff")
    if source.format == "txt":
        for block in chain([head], blocks):
            lines = re.sub(r"(?m)^```\w*\n", "", block).split("\n")[:-1]
            yield None, pl.DataFrame({"text": lines}, {"text": pl.String})
    elif source.format in ("json", "jsonl") or (
        source.format not in ("csv", "tsv") and re.match(_JSON_START, head)
    ):
        yield from _read_json(head + next(blocks, ""), blocks, source)
    else:
        parser = _sniff(head[:_HEAD_SIZE], source)
        body = head.split("\n", parser.lines_read)[-1]
        for block in blocks:
            yield None, parser.parse(body, last=False)
            body = block
        yield None, parser.parse(re.sub(_CLOSING_FENCE, "", body), last=True)


def _text_blocks(file: IO[bytes], name: str, encoding: str | None) -> Iterator[str]:
    """Yield a file's text in blocks. Each ends in `\\n`, whatever the file's own line end is."""
    held = ending = ""
    for text in _decoded(file, name, encoding):
        # Only the first line end is the file's own, so that a stray one in a text is kept.
        if not ending and (first := re.search(r"\r*\n|\r(?!\r*\Z)", text)):
            ending = first[0]
        lines, end, rest = text.rpartition(ending[-1:] or "\n")
        if end:
            yield (held + lines + end).replace(ending, "\n")
            held = ""
        held += rest
        check_size(len(held), "bytes in one line or JSON document")
    if held:
        yield held + "\n"


def _decoded(file: IO[bytes], name: str, encoding: str | None) -> Iterator[str]:
    """Yield a file's text in pieces.

    Plain ASCII says nothing of the encoding, so the detector gets the first block that holds
    anything else: an accent, or the zero bytes of UTF-16.
    """
    size = BLOCK_BYTES if file.seekable() else BLOCK_BYTES // 16  # a pipe may fill slowly
    blocks = iter(lambda: file.read(size), b"")
    for block in blocks:
        if not encoding and block.isascii() and b"\0" not in block:
            yield block.decode()
            continue
        if block[-1] > 0x7F:  # it may end inside a character
            block += file.readline(size)
        encoding = encoding or _detect(block, name)
        try:
            yield from codecs.iterdecode(chain([block], blocks), encoding)
        except UnicodeError as error:
            raise UserError(
                f"It is not CSV, TSV or JSON in the encoding {encoding}, nor Parquet or a workbook "
                f"({error}). If it is text, save it as UTF-8 or name its encoding with --encoding."
            ) from error


def _detect(block: bytes, name: str) -> str:
    """Return the encoding of a block of a file, and say so if it is not UTF-8."""
    import chardet

    era = chardet.EncodingEra.MODERN_WEB
    encoding = chardet.detect(block, max_bytes=len(block), encoding_era=era)["encoding"]
    if not encoding or re.match("(?i)ascii|utf-8", encoding):
        return "utf-8"
    logger.log(
        logging.INFO if re.match("(?i)utf", encoding) else logging.WARNING,
        f"{name} is not UTF-8, and is read as {encoding}. If its accented letters come out "
        "wrong, name its encoding with --encoding.",
    )
    return encoding


# CSV and its relatives


@dataclass
class _CsvParser:
    """Parses blocks of lines with polars, or with `csv` where polars would drop a stray quote.

    `names` are the columns, and `lines_read` counts the file's lines so far, with the header's.
    """

    separator: str
    names: list[str]
    lines_read: int
    padded: bool  # a space follows each separator
    quote: str | None = '"'
    held: str = ""  # the start of a row that goes on in the next block

    def parse(self, block: str, last: bool) -> pl.DataFrame:
        """Return the rows that end in this block, without the empty ones. `last` ends the file."""
        text = self.held + block
        width = len(self.names)
        check_size(text.count("\n") * width, "cells")
        # Many programs write these with no quoting, so a quote there may be part of a text.
        may_be_bare = self.quote and self.separator in ("\t", _ONE_COLUMN)
        regular = _regular_rows(text, self.separator) if self.quote and '"' in text else text
        if not self.padded and (regular == text or (regular and not (last or may_be_bare))):
            header = self.separator.join(map(str, range(width)))
            with suppress(pl.exceptions.PolarsError):
                table = pl.read_csv(
                    f"{header}\n{regular}".encode(),
                    separator=self.separator,
                    quote_char=self.quote,
                    new_columns=self.names,
                    infer_schema=False,
                )
                self.lines_read += regular.count("\n")
                self.held = text.removeprefix(regular)
                return without_empty_rows(table)

        lines = list(io.StringIO(text))
        is_full = (line.count(self.separator) == width - 1 for line in filled(lines))
        bare = may_be_bare and all(is_full)
        with suppress(UserError) if bare else nullcontext():
            rows, used = self._by_csv(lines, last)
            if not (bare and used > len(rows) and width > 1):
                self.lines_read += used
                self.held = "".join(lines[used:])
                schema = dict.fromkeys(self.names, pl.String)
                return without_empty_rows(pl.DataFrame(rows, schema, orient="row"))
        self.quote = None
        return self.parse(block, last)

    def _by_csv(self, lines: list[str], last: bool) -> tuple[list[list[str]], int]:
        """Return the whole rows as lists of cells, and the number of lines that they take.

        A row that is cut short is an error only in the `last` block.
        """
        reader = csv.reader(
            lines,
            delimiter=self.separator,
            skipinitialspace=self.padded,
            quotechar=self.quote,
            strict=True,
        )
        rows = []
        used = 0
        width = len(self.names)
        try:
            for row in reader:
                if filled(row[width:]):
                    raise UserError(
                        f"Line {self.lines_read + used + 1:,} has {len(row)} cells and the header "
                        f"has {width}. A cell that holds {self.separator!r} must be in quotes."
                    )
                rows.append(row[:width] + [""] * (width - len(row)))
                used = reader.line_num
        except csv.Error as error:
            if last or "end of data" not in str(error):
                raise UserError(
                    f"The row on line {self.lines_read + used + 1:,} is cut short, wrongly quoted "
                    f"or past the limit for a cell ({error}). A cell that holds a quote or a line "
                    "break must be in double quotes, with its own quotes doubled."
                ) from error
        return rows, used


def _regular_rows(text: str, separator: str) -> str:
    """Return the whole rows that a text starts with, up to the first that has a stray quote.

    In TSV, a cell of several lines ends them too, since its quotes may belong to two texts.
    """
    inside = r'[^"\n]' if separator == "\t" else '[^"]'
    cell = f'(?:(?:"{inside}*")+|[^"{separator}\n]*)'  # a doubled quote closes and opens again
    rows = rf"^(?:{cell}(?:[{separator}]{cell})*\n)*"
    return pl.Series([text]).str.extract(rows, 0).item()  # several times quicker than `re`


def _sniff(head: str, source: Source) -> _CsvParser:
    """Return a CSV parser with the separator and the header that `head`, a file's start, has.

    Each separator is tried. The one under which a likely header comes earliest wins.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CELL_BYTES + 1))
    options = []
    for separator in ("\t" if source.format == "tsv" else ",\t;|") + _ONE_COLUMN:
        reader = csv.reader(io.StringIO(head), delimiter=separator)
        rows = []
        ends = []
        with suppress(csv.Error):
            for row in filter(filled, islice(reader, HEAD_ROWS)):
                rows.append(row)
                ends.append(reader.line_num)
        if not rows:
            continue
        position, roles = find_header(rows, source)
        header, *below = rows[position:]
        width = len(header)
        widths = [*map(len, below)]
        if width == 1 and separator != _ONE_COLUMN:
            continue
        if 2 * widths.count(1) > len(widths) and width > 1:  # no table follows
            roles = set()
        is_even = width > 1 and set(widths) == {width}
        fits = width > 1 and not any(filled(row[width:]) for row in below)
        strength = 2 if is_even or "text" in roles else min(2, len(roles))
        # A header that names roles or heads even rows is strong, and the first such header wins.
        rank = (strength, -ends[position] if strength else 0, len(roles), fits, width)
        padded = width > 1 and all(cell.startswith(" ") for cell in header[1:])
        names = distinct_names(cell.strip().strip('"') if padded else cell for cell in header)
        titles = filled(chain(*rows[:position]))
        options.append((rank, _CsvParser(separator, names, ends[position], padded), titles))
    if not options:
        raise UserError("It is empty.")
    _, parser, titles = max(options, key=lambda option: option[0])
    if titles:
        logger.info(
            f"The header is on line {parser.lines_read}. Skipped above it: {listed(titles, 3)}."
        )
    return parser


# JSON and JSON Lines


def _json_object(pairs: list[tuple[str, Any]]) -> Record:
    """Return a JSON object as a dict, or refuse a repeated key, which would lose a vote."""
    record = dict(pairs)
    if len(record) < len(pairs):
        twice = mode(key for key, _ in pairs)
        raise UserError(f"A JSON object has the key {listed([twice])} more than once.")
    return record


# Numbers stay as written, so that a long id keeps its digits.
_DECODER = json.JSONDecoder(
    parse_int=str,
    parse_float=str,
    parse_constant=lambda _: None,
    object_pairs_hook=_json_object,
    strict=False,
)


def json_values(text: str, lines_before: int = 0) -> Iterator[Any]:
    """Yield each JSON value in a text: one for JSON, many for JSON Lines.

    `lines_before` is the number of the file's lines above this text, for an error's line number.
    """
    check_size(sum(map(text.count, ",[{")), "values in one JSON document")
    end = 0
    try:
        while following := _NEXT_VALUE.match(text, end):
            value, end = _DECODER.raw_decode(text, following.start(1))
            yield value
    except json.JSONDecodeError as error:
        line = lines_before + error.lineno
        raise UserError(
            f"It is not valid JSON at line {line:,}, column {error.colno:,}: {error.msg}."
        ) from error
    except RecursionError:
        raise UserError(TOO_DEEP) from None


def json_value(text: str | None) -> Any:
    """Return the JSON value in a cell, or None if the cell is empty."""
    return next(json_values(text or ""), None)


def _read_json(text: str, blocks: Iterator[str], source: Source) -> _SplitRows:
    """Yield (split, records). The split is None unless the file is an object of splits.

    `text` is the start of the file, and `blocks` are the rest.
    """
    if re.match(r"\s*\{.*\}[ \t\r]*\n\s*\{", text):  # JSON Lines: a record on each line
        lines_before = 0
        for block in chain([text], blocks):
            yield None, _records(list(json_values(block, lines_before)), source)
            lines_before += block.count("\n")
        return
    for block in blocks:
        text += block
        check_size(len(text), "bytes in one line or JSON document")
    values = list(json_values(text.rstrip()))
    top: Any = values[0] if len(values) == 1 else values
    is_by_split = isinstance(top, dict) and all(
        name.isalpha() and split_named(name) and isinstance(top[name], list | dict) for name in top
    )
    for name, part in top.items() if top and is_by_split else [("", top)]:
        yield split_named(name), _records(part, source)


def _records(top: Any, source: Source) -> list[Record]:
    """Return the records in a JSON value, or refuse one that holds anything else."""
    if isinstance(top, dict):
        top = _unwrapped(top, source)
    if top != [] and not is_objects(top):
        raise UserError("The JSON must hold objects, one for each item or vote.")
    return top


def _unwrapped(top: Record, source: Source) -> list[Record]:
    """Return the records in a file that is one JSON object.

    The object may hold columns, records keyed by id, or a field with a list of records. Otherwise
    it is a record itself.
    """
    values = list(top.values())
    if len(roles_named(top, source)) >= 2 or {"_input_hash", "was_cancelled"} & top.keys():
        # A column is a list, or an object keyed by row as pandas writes it.
        if all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
            return [{name: top[name][row] for name in top} for row in range(len(values[0]))]
        if all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
            return [{name: top[name][row] for name in top} for row in values[0]]
        return [top]
    if not top or is_objects(values):
        return [
            record if usual_columns(record, "item") else {"id": key, **record}
            for key, record in top.items()
        ]
    lists = list(filter(is_objects, values))
    is_an_item = usual_columns(top, "item") or usual_columns(top, "text")
    return lists[0] if len(lists) == 1 and not is_an_item else [top]


# Workbooks


def read_workbook(content: bytes, source: Source, sheet: str | None) -> dict[str, pl.DataFrame]:
    """Return {sheet name: its rows below the header, as a table of strings}.

    It has only `sheet`, if that is given. Otherwise it has the sheets whose headers name the most
    roles.
    """
    import fastexcel

    tables = {}
    scores = {}
    try:
        book = fastexcel.read_excel(content)
        if sheet is not None and sheet not in book.sheet_names:
            raise UserError(f"It has no sheet {sheet!r}. It has {listed(book.sheet_names)}.")
        for name in [sheet] if sheet else book.sheet_names:
            grid = book.load_sheet(name, header_row=None, dtypes="string").to_polars()
            grid = without_empty_rows(grid)
            head = grid.head(HEAD_ROWS).fill_null("").rows()
            if rows := list(filter(filled, head)):
                position, roles = find_header(rows, source)
                grid.columns = distinct_names(rows[position])
                tables[name] = grid[head.index(rows[position]) + 1 :]
                scores[name] = len(roles)
    except fastexcel.FastExcelError as error:
        reason = str(error).partition("\n")[0]
        raise UserError(f"It is not a workbook that can be read: {reason}.") from error
    if not tables:
        raise UserError("It is empty.")
    best = [name for name in tables if scores[name] == max(scores.values())]
    if others := without(tables, best):
        logger.info(f"Reading the sheet {listed(best)}, and not {listed(others)}.")
    return {name: tables[name] for name in best}


def check_extent(workbook: ZipFile) -> None:
    """Refuse too large a workbook. A sheet is read as a dense grid, up to its farthest cell."""
    check_size(sum(member.file_size for member in workbook.filelist), "bytes")
    cells = 0
    for member in workbook.filelist:
        letters = {b""}
        height = 0
        for match in re.finditer(_FILLED_CELL, workbook.read(member)):
            letters.add(match[1])
            height = max(height, int(match[2]))
        widths = (sum((c - 64) * 26**k for k, c in enumerate(word[::-1])) for word in letters)
        cells += max(widths) * height
        check_size(cells, "cells in a workbook")


# Typed tables: Parquet, pandas, polars and Hugging Face


def read_frame(data: Any, source: Source) -> _SplitRows:
    """Yield (split, rows) from a frame or the like. The split is None unless it maps splits."""
    if isinstance(data, Mapping) and data and all(hasattr(part, "shape") for part in data.values()):
        for name, part in data.items():
            if not (split := split_named(name)):
                raise UserError(f"Its part {name!r} is not train, val (or dev) or test.")
            yield split, _frame_rows(part, source)
    else:
        yield None, _frame_rows(data, source)


def read_parquet(file: IO[bytes], source: Source) -> Iterator[Rows]:
    """Yield a Parquet file's rows, in batches that take about the same memory."""
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        classes = _class_names(table.schema_arrow, source)
        # Repeated values are packed so well that only real rows tell a row's size.
        first = next(table.iter_batches(64), None) or table.read()
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        stored = max((group.total_byte_size // (group.num_rows + 1) for group in groups), default=0)
        size = max(stored, first.nbytes // (len(first) + 1)) + 16 * first.num_columns + 1
        for batch in table.iter_batches(BATCH_BYTES // size + 1) if len(first) else [first]:
            yield _from_polars(batch, classes)
    except (pyarrow.ArrowException, pl.exceptions.PolarsError) as error:
        raise UserError(f"It is a damaged Parquet file: {error}") from error


def _frame_rows(data: Any, source: Source) -> Rows:
    """Return the rows of a frame, a Hugging Face dataset, a list of dicts or a dict of columns."""
    if isinstance(data, pl.LazyFrame):
        return _from_polars(data.collect())
    if isinstance(data, Mapping):
        return _from_polars(pl.DataFrame(dict(data), strict=False))
    if isinstance(data, list) and all(isinstance(record, dict) for record in data):
        return data
    if hasattr(data, "with_format"):  # Hugging Face
        return _from_polars(
            data.with_format("arrow")[:], _class_names(data.features.arrow_schema, source)
        )
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        return _from_pandas(data)
    if hasattr(data, "__arrow_c_stream__"):  # polars and pyarrow
        return _from_polars(data)
    raise UserError(
        f"Cannot read labels from a {type(data).__name__}. Give a path, a pandas or polars frame, "
        "a Hugging Face dataset or a list of dicts."
    )


def _from_polars(data: Any, classes: Sequence[pl.Expr] = ()) -> Rows:
    """Return any table that polars can take: as strings if every column is flat, else as records.

    `classes` are the expressions from `_class_names`, which are applied first.
    """
    frame = pl.DataFrame(data).with_columns(classes)
    if not any(dtype.is_nested() or dtype == pl.Object for dtype in frame.dtypes):
        frame.columns = distinct_names(frame.columns)
        with suppress(pl.exceptions.PolarsError):  # bytes that are no text
            return frame.with_columns(
                # pandas makes floats of whole numbers that have gaps.
                pl.selectors.float().fill_nan(None).cast(pl.String).str.strip_suffix(".0"),
                pl.selectors.duration().map_elements(str, pl.String),
            ).cast(pl.String)
    return frame.to_dicts()


def _from_pandas(frame: Any) -> Rows:
    """Return a pandas frame's rows, with its index as columns if that has names."""
    if named := without(filter(None, frame.index.names), frame):
        frame = frame.reset_index(named)
    frame = frame.set_axis(distinct_names(frame.columns), axis=1)
    try:
        return _from_polars(frame)
    except (TypeError, ValueError, OverflowError):  # a column that mixes numbers and strings
        return frame.astype(object).where(frame.notna(), None).to_dict("records")


def _class_names(schema: Any, source: Source) -> list[pl.Expr]:
    """Return an expression for each Hugging Face `ClassLabel` column, which gives its labels.

    A label is the class's name, unless the column is binary or the settings give its numbers.
    """
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        classes = {
            field.name: names
            for field in schema
            if "int" in str(field.type) and (names := features.get(field.name, {}).get("names"))
        }
    except (KeyError, ValueError, TypeError, AttributeError):
        return []
    given = as_list(source.positive) + as_list(source.negative) + as_list(source.grades)
    columns = []
    for column, names in classes.items():
        codes = range(len(names))
        if all(map(str.isdigit, given)) if given else len(names) == 2:
            if len(names) == 2:  # the abusive class may well be the first
                logger.info(f"In {column!r}, 0 is {listed(names[:1])}, 1 is {listed(names[1:])}.")
            names = codes
        columns.append(pl.col(column).replace_strict(codes, [*map(str, names)], default=None))
    return columns
