"""Read texts some rows at a time, so that a file of any size takes the same memory."""

import csv
import gzip
import io
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from itertools import chain, islice
from math import gcd
from pathlib import Path
from typing import IO, Any, TypeVar, cast

import polars as pl

from marginal_abuse.data import limits
from marginal_abuse.data.loading import check_format, load_texts
from marginal_abuse.data.readers import content, delimited, files
from marginal_abuse.data.readers.answers import find_layout, text_rows
from marginal_abuse.data.readers.frames import Raw, from_polars
from marginal_abuse.data.readers.layout import ITEM, TEXT
from marginal_abuse.data.readers.records import json_values
from marginal_abuse.data.source import Source
from marginal_abuse.errors import UserError

_HEAD_BYTES = 2**16
_LINE_LIMIT = 16 * limits.CELL_BYTES
_BATCH_SIZE = 2**22  # characters: a batch of long texts has fewer rows
_FEW_ROWS = 16

T = TypeVar("T")


def stream_texts(
    path: str | Path,
    item: str | None = None,
    text: str | None = None,
    format: str | None = None,
    rows: int = 4096,
) -> Iterator[pl.DataFrame]:
    """Yield `item` and `text` for each row of a file, or of standard input if `path` is `-`.

    CSV, TSV, JSON Lines, Parquet and plain lines (`format="txt"`) are streamed, and every row is
    kept, in order. Rows with no id column are numbered from 1. Whatever else `load_texts` takes
    is read whole.
    """
    check_format(format)
    source = Source(str(path), format=format, item=item, text=text)
    piped = source.path == "-"
    if piped or (Path(path).exists() and not Path(path).is_dir()):
        with files.naming("Standard input" if piped else path), ExitStack() as stack:
            try:
                file = sys.stdin.buffer if piped else stack.enter_context(Path(path).open("rb"))
                batches = _batches(file, source, rows, stack)
                if batches is not None:
                    yield from _texts(batches, source)
                    return
            except UnicodeError as error:
                raise UserError(
                    f"Its encoding changes part of the way through: {error}."
                ) from error
            except content.DAMAGED as error:
                raise UserError(f"Cannot read it: {error}.") from error
    yield from load_texts(source).select("item", "text").iter_slices(rows)


def _texts(batches: Iterator[Raw], source: Source) -> Iterator[pl.DataFrame]:
    done = 0
    for batch in batches:
        # The readers number the rows of the batch that they are given.
        with files.naming(f"Counting from row {done + 1:,}") if done else nullcontext():
            layout = find_layout(batch, source)
            if layout.rows.width == 0:
                continue
            table = text_rows(layout, source, first_row=done + 1).rows
        done += len(table)
        yield pl.DataFrame(
            {"item": table[ITEM].fill_null("").str.strip_chars(), "text": table[TEXT].fill_null("")}
        )


def _batches(file: IO[bytes], source: Source, rows: int, stack: ExitStack) -> Iterator[Raw] | None:
    """The file's rows, some at a time, or None if it is a file that must be read whole."""
    on_disk = source.path != "-" and Path(str(source.path)).is_file()
    head = file.read(_HEAD_BYTES)
    if head.startswith(content.GZIP):
        packed = gzip.GzipFile(fileobj=io.BufferedReader(_Rewound(head, file)))
        file = cast(IO[bytes], stack.enter_context(packed))
        head = file.read(_HEAD_BYTES)
    elif head.startswith(content.PARQUET) and on_disk:
        return _parquet(Path(str(source.path)), rows)
    if not head.startswith((content.ZIP, content.PARQUET, content.OLD_EXCEL)):
        encoding = content.detect_encoding(head, whole=len(head) < _HEAD_BYTES)
        start = head.decode(encoding, errors="ignore")
        lines = _lines(io.TextIOWrapper(io.BufferedReader(_Rewound(head, file)), encoding))
        if source.format == "txt":
            return _plain(lines, rows)
        if not files.is_json(start.encode(), source):
            return _table(start, lines, source, rows)
        first = start.strip().partition("\n")[0].strip()
        suffixes = Path(str(source.path)).suffixes
        by_line = source.format == "jsonl" or ".jsonl" in suffixes or not on_disk
        if first.startswith("{") and (by_line or (first.endswith("}") and "\n" in start.strip())):
            return _json_lines(lines, rows)
    if on_disk:
        return None
    raise UserError("Only CSV, TSV, JSON Lines and plain lines can be read from a pipe.")


def _table(start: str, lines: Iterator[str], source: Source, rows: int) -> Iterator[Raw]:
    dialect = delimited.sniff(start, source)
    empty = pl.DataFrame(schema=dict.fromkeys(dialect.names, pl.String))
    if dialect.separator == "\t":
        lines = _requoted(lines, dialect)
    step = gcd(rows, _FEW_ROWS)
    parts = delimited.read_batches(lines, dialect, step)
    batches = map(pl.concat, _grouped(parts, rows // step, pl.DataFrame.estimated_size))
    return chain([next(batches, empty)], batches)


def _requoted(lines: Iterator[str], dialect: delimited.Dialect) -> Iterator[str]:
    """Quote the cells of a TSV file that was written with no quoting.

    The rule is `read_delimited`'s, applied to a block of lines at a time until one settles it.
    """
    yield from islice(lines, dialect.head_lines)
    body = replace(dialect, head_lines=0)
    held: list[str] = []
    for block in _grouped(lines, sys.maxsize, len):
        block = held + block
        if not delimited.has_whole_lines((line.encode() for line in block), body):
            yield from chain(block, lines)
            return
        if _has_stray_quote(block, len(dialect.names), at_end=False):
            held = block
            break
        *settled, last = block  # a cell that opens on the last line may close in the next block
        yield from settled
        held = [last]
    if not _has_stray_quote(held, len(dialect.names), at_end=True):
        yield from held
        return
    for line in chain(held, lines):
        cells = line.removesuffix("\n").replace('"', '""').split("\t")
        yield '"' + '"\t"'.join(cells) + '"\n'


def _has_stray_quote(lines: list[str], width: int, at_end: bool) -> bool:
    """Whether quoting fails on these full rows, or joins some of them."""
    reader = csv.reader(lines, delimiter="\t", strict=True)
    try:
        return any(width > 1 and number < reader.line_num for number, _ in enumerate(reader, 1))
    except csv.Error:
        if at_end or reader.line_num < len(lines):
            return True
        return width > 1 and _has_stray_quote(lines[:-1], width, at_end=True)


def _plain(lines: Iterator[str], rows: int) -> Iterator[Raw]:
    for batch in _grouped(lines, rows, len):
        yield pl.DataFrame({"text": [line.removesuffix("\n") for line in batch]})


def _json_lines(lines: Iterator[str], rows: int) -> Iterator[Raw]:
    def records() -> Iterator[tuple[dict[str, Any], int]]:
        known: dict[str, None] = {}  # a later record that lacks the text still has the column
        for number, line in enumerate(lines, 1):
            for record in json_values(line.rstrip("\n"), number):
                if not isinstance(record, dict):
                    raise UserError(f"Line {number:,} is not a JSON object.")
                known = known or dict.fromkeys(record)
                yield known | record, len(line)

    for batch in _grouped(records(), rows, lambda sized: sized[1]):
        yield [record for record, _ in batch]


def _grouped(values: Iterator[T], most: int, size: Callable[[T], float]) -> Iterator[list[T]]:
    """Lists of `most` values, or fewer if they are large. Nothing is read ahead."""
    batch, total = [], 0.0
    for value in values:
        batch.append(value)
        total += size(value)
        if len(batch) == most or total >= _BATCH_SIZE:
            yield batch
            batch, total = [], 0.0
    if batch:
        yield batch


def _parquet(path: Path, rows: int) -> Iterator[Raw]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            if not file.metadata.num_rows:
                yield from_polars(pl.DataFrame(file.schema_arrow.empty_table()))
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            row_size = max(
                (g.total_byte_size // g.num_rows for g in groups if g.num_rows), default=0
            )
            for batch in file.iter_batches(min(rows, _BATCH_SIZE // (row_size + 1) + 1)):
                yield from_polars(pl.DataFrame(batch))
    except pyarrow.ArrowException as error:
        raise UserError(f"It is a damaged Parquet file: {error}") from error


def _lines(text: IO[str]) -> Iterator[str]:
    while line := text.readline(_LINE_LIMIT):
        if len(line) == _LINE_LIMIT:
            raise UserError(f"A line is past the limit of {_LINE_LIMIT:,} characters.")
        yield line


class _Rewound(io.RawIOBase):
    """A stream with the bytes that were already read put back. A pipe cannot seek."""

    def __init__(self, head: bytes, rest: IO[bytes]) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(block)] = block
        return len(block)
