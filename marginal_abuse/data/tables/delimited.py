"""Read CSV and its relatives as tables of strings."""

import csv
import io
import logging
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import chain, islice, pairwise

import numpy as np
import polars as pl
from numpy.typing import NDArray

from marginal_abuse.data import limits
from marginal_abuse.data.columns import HEAD_ROWS, distinct_names, find_header
from marginal_abuse.data.source import Source
from marginal_abuse.data.tables.cells import without_empty_rows
from marginal_abuse.errors import UserError, listed

logger = logging.getLogger(__name__)

_ONE_COLUMN = "\x1c"  # a separator that never occurs
_QUOTE, _NEWLINE = ord('"'), ord("\n")
_HEAD_SIZE = 2**20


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
class _Parser:
    """Polars reads what is well formed. It would drop a stray quote, so `csv` reads the rest."""

    separator: str
    names: list[str]
    lines_read: int
    padded: bool  # a space follows each separator
    quote: str | None = '"'

    def parse(self, text: str, last: bool) -> tuple[pl.DataFrame, str]:
        """The whole rows in a text, and what is left over."""
        data = text.encode()
        ends = np.flatnonzero(np.frombuffer(data, np.uint8) == _NEWLINE)
        limits.check(len(ends) * len(self.names), "cells")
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
        """Count the lines that form whole rows, or return 0 if a cell has a quote in its middle."""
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
        """The whole rows, and the number of lines that they take."""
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


def _sniff(head: str, source: Source) -> _Parser:
    """Take the separator that gives the first convincing header, with a table below it."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.CELL_BYTES + 1))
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
        strength = is_table * min(2, len(roles) + ("text" in roles) + 2 * is_even)
        fits = len(header) > 1 and not any("".join(row[len(header) :]).strip() for row in below)
        rank = (
            strength,
            -ends[position] * bool(strength),
            len(roles) * is_table,
            fits,
            len(header),
        )
        padded = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
        names = distinct_names(cell.strip().strip('"') if padded else cell for cell in header)
        titles = [cell for row in rows[:position] for cell in row if cell.strip()]
        options.append((rank, _Parser(separator, names, ends[position], padded), titles))
    if not options:
        raise UserError("It is empty.")
    _, parser, titles = max(options, key=lambda option: option[0])
    if titles:
        logger.info(
            f"The header is on line {parser.lines_read}. Skipped above it: {listed(titles, 3)}."
        )
    return parser
