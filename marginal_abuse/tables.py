"""Write result tables: CSV on standard output, or a file of the type that its suffix names."""

import io
import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import polars as pl

from marginal_abuse.errors import UserError, listed
from marginal_abuse.files import replacing
from marginal_abuse.text import FORMULA

SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
_NUMBER = r"^[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?$"
_CONTROL = r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"
_BYTES_AT_ONCE = 2**24


def write_table(frame: pl.DataFrame, out: Path | None) -> None:
    """Write a table atomically to `out`, or as CSV to standard output."""
    if out is not None and _suffix(out) == ".parquet":
        write_parquet(frame, out)
    else:
        n_rows = int(len(frame) * _BYTES_AT_ONCE // (frame.estimated_size() + 1)) + 1
        write_tables(frame.iter_slices(n_rows) if len(frame) else [frame], out)


def write_parquet(frame: pl.DataFrame, out: Path, metadata: dict[str, str] | None = None) -> None:
    """Write Parquet atomically. Polars fills a buffer, since it hides why a file's write failed."""
    frame.write_parquet(buffer := io.BytesIO(), metadata=metadata)
    with replacing(out) as scratch:
        scratch.write_bytes(buffer.getbuffer())


def write_tables(frames: Iterable[pl.DataFrame], out: Path | None) -> None:
    """Write frames that have the same columns as one table, holding one frame at a time."""
    if out is None:
        for text in _texts(frames, ".csv"):
            _print(text)
        return
    suffix = _suffix(out)
    with replacing(out) as scratch, scratch.open("wb") as file:
        if suffix == ".parquet":
            _stream_parquet(iter(frames), file)
        else:
            file.writelines(map(str.encode, _texts(frames, suffix)))


def _suffix(out: Path) -> str:
    """Return the suffix that says how to write `out`, or refuse the path."""
    if out.is_dir():
        raise UserError(f"Cannot write {out}: it is a folder. Name a file.")
    if out.exists() and not out.is_file() and not out.suffix:
        return ".csv"  # a pipe or a device
    if out.suffix.lower() not in SUFFIXES:
        raise UserError(f"Cannot write {out}: its name must end in one of {listed(SUFFIXES)}.")
    return out.suffix.lower()


def _print(text: str) -> None:
    """Write to standard output at once, as UTF-8 whatever the locale."""
    stdout = sys.stdout
    if stdout.isatty():  # a terminal would obey escape sequences in an id
        text = re.sub(_CONTROL, "\ufffd", text)
    if hasattr(stdout, "buffer"):
        stdout.flush()
        stdout.buffer.write(text.encode())
    else:
        stdout.write(text)
    stdout.flush()


def _stream_parquet(frames: Iterator[pl.DataFrame], file: BinaryIO) -> None:
    """Write each frame as it comes, with the types of the first."""
    from pyarrow.parquet import ParquetWriter

    first = next(frames, pl.DataFrame()).to_arrow()
    with ParquetWriter(file, first.schema, compression="zstd") as writer:
        writer.write_table(first)
        for frame in frames:
            writer.write_table(frame.to_arrow().cast(first.schema))


def _texts(frames: Iterable[pl.DataFrame], suffix: str) -> Iterator[str]:
    """Yield the frames as text in the format of `suffix`: JSON Lines, CSV or TSV.

    CSV and TSV get one header, and no cell that a spreadsheet would run as a formula.
    """
    separator = "\t" if suffix == ".tsv" else ","
    for number, frame in enumerate(frames):
        if suffix == ".jsonl":
            yield frame.write_ndjson()
            continue
        header = [] if number else [pl.DataFrame({name: [name] for name in frame.columns})]
        for rows in (*header, frame):
            yield pl.DataFrame([*map(_inert, rows)]).write_csv(
                separator=separator, include_header=False
            )


def _inert(column: pl.Series) -> pl.Series:
    """Return a column with an apostrophe before each cell that would run as a formula.

    Numbers are left alone, and lists and structs become JSON.
    """
    if column.dtype.is_nested():
        cells = [None if cell is None else json.dumps(cell) for cell in column.to_list()]
        return pl.Series(column.name, cells, dtype=pl.String)
    if column.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return column
    text = column.cast(pl.String)
    formula = text.str.contains(FORMULA)
    if not formula.any():
        return text
    formula &= ~text.str.contains(_NUMBER)
    return ("'" + text).zip_with(formula, text).alias(column.name)
