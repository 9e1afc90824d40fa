"""Parse each file format into batches of rows: CSV, JSON, workbooks, Parquet and frames.

A batch is a table of strings or, where the data is nested, a list of records. Nothing here knows
of votes. The settings only help to find the header and to name a `ClassLabel`'s classes.
"""

import codecs
import csv
import io
import json
import logging
import re
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import IO, Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from marginal_abuse.data.columns import (
    HEAD_ROWS,
    distinct_names,
    find_header,
    roles_named,
    split_named,
    usual_columns,
)
from marginal_abuse.data.readers.cells import (
    MOST_CELL_BYTES,
    TOO_DEEP,
    Record,
    Rows,
    cell,
    check_size,
    is_objects,
    without_empty_rows,
)
from marginal_abuse.data.source import Source, as_list
from marginal_abuse.errors import UserError, listed

logger = logging.getLogger(__name__)

BLOCK_BYTES = 2**22  # of text, read at a time
BATCH_BYTES = 2**22  # of a Parquet file's rows, once unpacked
_ONE_COLUMN = "\x1c"  # a separator that never occurs
_QUOTE, _NEWLINE = ord('"'), ord("\n")
_HEAD_SIZE = 2**20

_FILLED_CELL = re.compile(rb"""<(?:\w+:)?c\s[^>]*?\br=["']([A-Z]+)([0-9]+)[^>]*(?<!/)>""")


# Text


def text_blocks(file: IO[bytes], encoding: str | None, name: str) -> Iterator[str]:
    """Yield a file's text in blocks. Each ends in `\\n`, whatever the file's own line end is."""
    held: list[str] = []
    ending = ""
    for text in _decoded(file, encoding, name):
        # Only the first line end found is the file's own, so that a stray one in a text is kept.
        ending = ending or ((found := re.search(r"\r*\n|\r(?!\r*\Z)", text)) and found[0]) or ""
        lines, end, rest = text.rpartition(ending[-1:] or "\n")
        if end:
            yield "".join([*held, lines, end]).replace(ending, "\n")
            held = []
        held.append(rest)
        check_size(sum(map(len, held)), "bytes in one line or JSON document")
    if any(held):
        yield "".join([*held, "\n"])


def _decoded(file: IO[bytes], encoding: str | None, name: str) -> Iterator[str]:
    """Yield a file's text, piece by piece.

    Plain ASCII fits most encodings, so the first block that holds anything else decides.
    """
    taken, decoder = encoding, None
    size = BLOCK_BYTES if file.seekable() else BLOCK_BYTES // 16  # a pipe may fill slowly
    try:
        while block := file.read(size):
            if block[-1] > 0x7F:  # it may end inside a character
                block += file.readline(size)
            if decoder:
                yield decoder.decode(block)
            elif not taken and block.isascii() and b"\0" not in block:
                yield block.decode()
            else:
                decoder = codecs.getincrementaldecoder(taken := taken or _detect(block, name))()
                yield decoder.decode(block).removeprefix("\ufeff")
        yield decoder.decode(b"", final=True) if decoder else ""
    except UnicodeError as error:
        raise UserError(
            f"It is not CSV, TSV or JSON in the encoding {taken}, nor Parquet or a workbook "
            f"({error}). If it is text, save it as UTF-8 or name its encoding with --encoding."
        ) from error


def _detect(block: bytes, name: str) -> str:
    """Return the encoding of a block, and say so if it is not UTF-8."""
    import chardet

    era = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(block, max_bytes=len(block), encoding_era=era)["encoding"]
    found = "utf-8" if found in (None, "ascii") else found
    if not found.lower().startswith("utf-8"):
        logger.log(
            logging.INFO if found.lower().startswith("utf") else logging.WARNING,
            f"{name} is not UTF-8, and is read as {found}. If its accented letters come out "
            "wrong, name its encoding with --encoding.",
        )
    return found


# CSV and its relatives


def read_delimited(blocks: Iterator[str], source: Source) -> Iterator[pl.DataFrame]:
    """Yield a table for each block of lines. A row that spans two blocks goes to the second."""
    head = next(blocks)
    parser = _sniff(head[:_HEAD_SIZE], source)
    body = head.split("\n", parser.lines_read)[-1]
    held = ""
    for block, following in pairwise(chain([body], blocks, [None])):
        table, held = parser.parse(held + (block or ""), last=following is None)
        yield without_empty_rows(table)


@dataclass
class _CsvParser:
    """Parses blocks of lines with polars, or with `csv` where polars would drop a stray quote."""

    separator: str
    names: list[str]
    lines_read: int
    padded: bool  # a space follows each separator
    quote: str | None = '"'

    def parse(self, text: str, last: bool) -> tuple[pl.DataFrame, str]:
        """Return the whole rows in a text, and the text that is left over."""
        data = text.encode()
        ends = np.flatnonzero(np.frombuffer(data, np.uint8) == _NEWLINE)
        check_size(len(ends) * len(self.names), "cells")
        n_lines = self._well_formed(data, ends)
        if n_lines == len(ends) or (n_lines and not last):
            cut = ends[n_lines - 1] + 1 if n_lines else 0
            with suppress(pl.exceptions.PolarsError):
                table = self._by_polars(data[:cut])
                self.lines_read += n_lines
                return table, data[cut:].decode()

        lines = io.StringIO(text, newline="\n").readlines()
        # Many programs write TSV with no quoting, so a quote there may be part of a text.
        bare = self.separator in ("\t", _ONE_COLUMN) and all(map(self._is_full_row, lines))
        with suppress(UserError) if bare and self.quote else nullcontext():
            rows, used = self._by_csv(lines, last)
            if not (bare and used > len(rows) and len(self.names) > 1):
                self.lines_read += used
                schema = dict.fromkeys(self.names, pl.String)
                return pl.DataFrame(rows, schema, orient="row"), "".join(lines[used:])
        self.quote = None
        return self.parse(text, last)

    def _is_full_row(self, line: str) -> bool:
        return line.count(self.separator) == len(self.names) - 1 or not line.strip()

    def _well_formed(self, data: bytes, ends: NDArray[np.intp]) -> int:
        """Return how many lines form whole rows, or 0 if a cell has a quote in its middle."""
        if self.padded or not self.quote or b'"' not in data:
            return 0 if self.padded else len(ends)
        text = np.frombuffer(data, np.uint8)
        quotes = np.flatnonzero(text == _QUOTE)
        beside = text[np.concatenate([quotes[::2] - 1, quotes[1::2] + 1])]
        closed = np.searchsorted(quotes, ends) % 2 == 0
        is_regular = np.isin(beside, [ord(self.separator), _QUOTE, _NEWLINE]).all()
        if not is_regular or (self.separator == "\t" and not closed.all()):
            return 0
        return int(np.flatnonzero(closed).max(initial=-1)) + 1

    def _by_polars(self, rows: bytes) -> pl.DataFrame:
        header = self.separator.join(f"c{n}" for n in range(len(self.names)))
        data = f"{header}\n".encode() + rows
        table = pl.read_csv(
            data, separator=self.separator, quote_char=self.quote, infer_schema=False
        )
        table.columns = self.names
        return table

    def _by_csv(self, lines: list[str], last: bool) -> tuple[list[list[str]], int]:
        """Return the whole rows, and the number of lines that they take."""
        reader = csv.reader(
            lines,
            delimiter=self.separator,
            skipinitialspace=self.padded,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            strict=True,
        )
        rows, used, width = [], 0, len(self.names)
        try:
            for row in reader:
                if len(row) > width and "".join(row[width:]).strip():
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


def _sniff(head: str, source: Source) -> _CsvParser:
    """Return a parser for the separator that gives the first likely header, above a table."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CELL_BYTES + 1))
    options, lines = [], io.StringIO(head, newline="\n").readlines()
    for separator in ("\t" if source.format == "tsv" else ",\t;|") + _ONE_COLUMN:
        reader = csv.reader(lines, delimiter=separator)
        rows, ends = [], []
        with suppress(csv.Error):
            for row in islice(reader, HEAD_ROWS):
                rows.append(row)
                ends.append(reader.line_num)
        if not any("".join(row).strip() for row in rows):
            continue
        position, roles = find_header(rows, source)
        header, below = rows[position], [row for row in rows[position + 1 :] if any(row)]
        if len(header) == 1 and separator != _ONE_COLUMN:
            continue
        is_table = len(header) == 1 or 2 * sum(len(row) > 1 for row in below) >= len(below)
        is_even = len(header) > 1 and {len(row) for row in below} == {len(header)}
        if not is_table:
            roles, is_even = set(), False
        strength = min(2, len(roles) + ("text" in roles) + 2 * is_even)
        fits = len(header) > 1 and not any("".join(row[len(header) :]).strip() for row in below)
        rank = (strength, -ends[position] if strength else 0, len(roles), fits, len(header))
        padded = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
        names = distinct_names(cell.strip().strip('"') if padded else cell for cell in header)
        titles = [cell for row in rows[:position] for cell in row if cell.strip()]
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
        twice = [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]
        raise UserError(f"A JSON object has the key {listed(twice)} more than once.")
    return record


# Numbers stay as written, so that a long id keeps its digits.
_DECODER = json.JSONDecoder(
    parse_int=str,
    parse_float=str,
    parse_constant=lambda _: None,
    object_pairs_hook=_json_object,
    strict=False,
)


def json_values(text: str, first_line: int = 1) -> Iterator[Any]:
    """Yield each JSON value in a text: one for JSON, many for JSON Lines."""
    check_size(sum(map(text.count, ",[{")), "values in one JSON document")
    end = 0
    try:
        while (start := json.decoder.WHITESPACE.match(text, end).end()) < len(text):  # type: ignore[attr-defined]
            value, end = _DECODER.raw_decode(text, start)
            yield value
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise UserError(
            f"It is not valid JSON at line {line:,}, column {error.colno:,}: {error.msg}."
        ) from error
    except RecursionError:
        raise UserError(TOO_DEEP) from None


def json_value(text: str | None) -> Any:
    """Return the JSON value in a cell, or None if the cell is empty."""
    return next(json_values(text or ""), None)


def is_json(head: str) -> bool:
    """Return whether a text starts like JSON. A title such as `[draft] labels` does not."""
    # After a comment or a code fence it is still JSON, whose parser then names the line.
    return bool(re.match(r'\s*((//|```).*\s*)?(\{\s*["}]|\[\s*[\[\]{"])', head))


def read_records(
    blocks: Iterator[str], source: Source
) -> Iterator[tuple[str | None, list[Record]]]:
    """Yield lists of records, each after its split's name if the file is an object of splits."""
    head = next(blocks) + next(blocks, "")
    if re.match(r"\s*\{.*\}[ \t\r]*\n\s*\{", head):  # JSON Lines: a record on each line
        line = 1
        for block in chain([head], blocks):
            yield None, _records(list(json_values(block, line)), source)
            line += block.count("\n")
        return
    pieces = [head]
    for block in blocks:
        pieces.append(block)
        check_size(sum(map(len, pieces)), "bytes in one line or JSON document")
    values = list(json_values("".join(pieces).rstrip()))
    top = values[0] if len(values) == 1 else values
    if isinstance(top, dict) and top and all(_is_split(*part) for part in top.items()):
        yield from ((split_named(name), _records(part, source)) for name, part in top.items())
    else:
        yield None, _records(top, source)


def _is_split(name: str, part: Any) -> bool:
    return name.isalpha() and bool(split_named(name)) and isinstance(part, list | dict)


def _records(top: Any, source: Source) -> list[Record]:
    if isinstance(top, dict):
        top = _unwrapped(top, source)
    if not isinstance(top, list) or not all(isinstance(record, dict) for record in top):
        raise UserError("The JSON must hold objects, one for each item or vote.")
    return top


def _unwrapped(top: Record, source: Source) -> list[Any]:
    """Return the records in a file that is one JSON object.

    The object may hold columns, records keyed by id, or a field with a list of records. Otherwise
    it is a record itself.
    """
    values = list(top.values())
    if len(roles_named(top, source)) >= 2 or {"_input_hash", "was_cancelled"} & top.keys():
        if all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
            return [dict(zip(top, row, strict=True)) for row in zip(*values, strict=True)]
        if all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
            return [{name: top[name][row] for name in top} for row in values[0]]
        return [top]
    if all(isinstance(value, dict) for value in values):
        return [
            record if usual_columns(record, "item") else {"id": key, **record}
            for key, record in top.items()
        ]
    lists = [value for value in values if is_objects(value)]
    has_votes = len(lists) == 1 and (usual_columns(top, "item") or usual_columns(top, "text"))
    return lists[0] if len(lists) == 1 and not has_votes else [top]


# Workbooks


def read_workbook(file: IO[bytes], source: Source, sheet: str | None) -> dict[str, pl.DataFrame]:
    """Return, by name, the sheet with the labels, or a sheet for each split or each rater."""
    import fastexcel

    _check_extent(file)
    file.seek(0)
    tables, scores = {}, {}
    try:
        book = fastexcel.read_excel(file.read())
        if sheet is not None and sheet not in book.sheet_names:
            raise UserError(f"It has no sheet {sheet!r}. It has {listed(book.sheet_names)}.")
        for name in [sheet] if sheet else book.sheet_names:
            grid = book.load_sheet(name, header_row=None, dtypes="string").to_polars()
            grid = without_empty_rows(grid)
            head = [[cell or "" for cell in row] for row in grid.head(HEAD_ROWS).rows()]
            if any("".join(row).strip() for row in head):
                position, roles = find_header(head, source)
                grid.columns = distinct_names(head[position])
                tables[name], scores[name] = grid[position + 1 :], len(roles)
    except fastexcel.FastExcelError as error:
        reason = str(error).partition("\n")[0]
        raise UserError(f"It is not a workbook that can be read: {reason}.") from error
    if not tables:
        raise UserError("It is empty.")
    best = [name for name in tables if scores[name] == max(scores.values())]
    if others := [name for name in tables if name not in best]:
        logger.info(f"Reading the sheet {listed(best)}, and not {listed(others)}.")
    if len(best) > 1 and not source.by_file and not all(map(split_named, best)):
        raise UserError(
            f"The labels could be on any of the sheets {listed(best)}. Add one to the path, as in "
            f"'labels.xlsx#{best[0]}'. If each sheet is one rater's, give --rater file."
        )
    return {name: tables[name] for name in best}


def _check_extent(file: IO[bytes]) -> None:
    """Refuse too large a workbook. A sheet is read as a dense grid, up to its farthest cell."""
    if not zipfile.is_zipfile(file):
        return
    archive, cells = zipfile.ZipFile(file), 0
    check_size(sum(member.file_size for member in archive.infolist()), "bytes")
    for name in archive.namelist():
        letters, height = set(), 0
        for match in _FILLED_CELL.finditer(archive.read(name)):
            letters.add(match[1][:4])
            height = max(height, int(match[2][:10]))
        widths = (sum((c - 64) * 26**k for k, c in enumerate(word[::-1])) for word in letters)
        cells += max(widths, default=0) * height
        check_size(cells, "cells in a workbook")


# Typed tables: Parquet, pandas, polars and Hugging Face


def read_frame(data: Any, source: Source) -> dict[str | None, Rows]:
    """Return a Python object's rows: by split if it is a mapping of splits, else under None."""
    if isinstance(data, Mapping):
        if data and all(hasattr(part, "shape") for part in data.values()):
            return {name: _frame_rows(part, source) for name, part in data.items()}
        data = pl.DataFrame(dict(data), strict=False)
    return {None: _frame_rows(data, source)}


def read_parquet(file: IO[bytes], source: Source) -> Iterator[Rows]:
    """Yield a Parquet file's rows, in batches that take about the same memory."""
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        table = ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        classes = _class_names(table.schema_arrow, source)
        # Repeated values are packed so well that only real rows tell a row's size.
        first = next(table.iter_batches(64), None) or table.read()
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        stored = max((group.total_byte_size // (group.num_rows + 1) for group in groups), default=0)
        size = max(stored, first.nbytes // (len(first) + 1)) + 16 * first.num_columns + 1
        for batch in table.iter_batches(BATCH_BYTES // size + 1) if len(first) else [first]:
            yield _from_polars(pl.DataFrame(batch), classes)
    except (pyarrow.ArrowException, pl.exceptions.PolarsError) as error:
        raise UserError(f"It is a damaged Parquet file: {error}") from error


def _frame_rows(data: Any, source: Source) -> Rows:
    if isinstance(data, pl.LazyFrame):
        data = data.collect()
    if isinstance(data, list) and all(isinstance(record, dict) for record in data):
        return data
    if hasattr(data, "features") and hasattr(data, "with_format"):
        classes = _class_names(data.features.arrow_schema, source)
        return _from_polars(pl.DataFrame(data.with_format("arrow")[:]), classes)
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        return _from_pandas(data)
    if hasattr(data, "__arrow_c_stream__"):  # polars and pyarrow
        return _from_polars(pl.DataFrame(data), {})
    raise UserError(
        f"Cannot read labels from a {type(data).__name__}. Give a path, a pandas or polars frame, "
        "a Hugging Face dataset or a list of dicts."
    )


def _from_polars(frame: pl.DataFrame, classes: dict[str, dict[int, str]]) -> Rows:
    """Return a table of strings if every column is flat, else records."""
    frame = frame.with_columns(
        frame[column].replace_strict(names, default=None) for column, names in classes.items()
    )
    if any(dtype.is_nested() or dtype == pl.Object for dtype in frame.dtypes):
        return frame.to_dicts()
    return pl.DataFrame(
        dict(zip(distinct_names(frame.columns), map(_as_strings, frame), strict=True))
    )


def _as_strings(column: pl.Series) -> pl.Series:
    """Return a flat column as strings. pandas makes floats of whole numbers that have gaps."""
    if column.dtype.is_float():
        return column.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    try:
        return column.cast(pl.String)
    except pl.exceptions.PolarsError:  # durations and bytes
        return pl.Series(column.name, [cell(value) for value in column], dtype=pl.String)


def _from_pandas(frame: Any) -> Rows:
    if named := [name for name in frame.index.names if name and name not in frame.columns]:
        frame = frame.reset_index(named)
    frame = frame.set_axis(distinct_names(frame.columns), axis=1)
    try:
        return _from_polars(pl.from_pandas(frame), {})
    except (TypeError, ValueError, OverflowError):  # a column that mixes numbers and strings
        return frame.astype(object).where(frame.notna(), None).to_dict("records")


def _class_names(schema: Any, source: Source) -> dict[str, dict[int, str]]:
    """Return the label for each code of each Hugging Face `ClassLabel` column.

    That is the class's name, unless the column is binary or the settings give its numbers.
    """
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        classes = {column: [*map(str, f.get("names", []))] for column, f in features.items()}
    except (KeyError, ValueError, TypeError, AttributeError):
        return {}
    given = [v for part in (source.positive, source.negative, source.grades) for v in as_list(part)]
    shown = {}
    for column, names in classes.items():
        if names and column in schema.names and "int" in str(schema.field(column).type):
            numbers = all(value.isdigit() for value in given) if given else len(names) == 2
            if numbers and len(names) == 2:  # the abusive class may well be the first
                logger.info(f"In {column!r}, 0 is {listed(names[:1])}, 1 is {listed(names[1:])}.")
            shown[column] = {
                code: str(code) if numbers else name for code, name in enumerate(names)
            }
    return shown
