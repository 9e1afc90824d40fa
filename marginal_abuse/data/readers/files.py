"""Open whatever the user gave: a file, a folder, an archive, standard input or a frame.

This finds the files, unpacks them, tells their types by their first bytes, and hands each to its
parser in `formats`.
"""

import gzip
import io
import logging
import os
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path, PurePath
from typing import Any, NamedTuple
from zipfile import BadZipFile, ZipExtFile, ZipFile

import polars as pl

from marginal_abuse.data.columns import only_column, split_named, usual_columns
from marginal_abuse.data.datasets import DATA_SETS, is_simulated
from marginal_abuse.data.readers.cells import Rows, SizeGuard, check_size, flatten, to_table
from marginal_abuse.data.readers.formats import (
    is_json,
    read_delimited,
    read_frame,
    read_parquet,
    read_records,
    read_workbook,
    text_blocks,
)
from marginal_abuse.data.source import SIDE_FILES, Source
from marginal_abuse.errors import UserError, listed

logger = logging.getLogger(__name__)

FILE_TYPES = ("csv", "tsv", "xlsx", "parquet", "json", "jsonl", "txt")
SUFFIX = r"(?i:\.(csv|tsv|xlsx?|ods|parquet|jsonl?|ndjson)(\.gz|\.zip)?)"
_DATA_FILE = re.compile(rf"[^.~].*{SUFFIX}|[0-9]+")  # Label Studio's storage may write no suffix
_WORKBOOK_PARTS = {"[Content_Types].xml", "mimetype"}  # a workbook is a zip file too
_GZIP, _ZIP, _PARQUET, _OLD_EXCEL = b"\x1f\x8b", b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0"


class TablePart(NamedTuple):
    """Some rows, the file that they are from, and their split if a name says it."""

    rows: Any  # a table of strings, or records
    file: str
    split: str | None
    tool: str | None = None  # that wrote the records, once they are unfolded


def read_batches(given: Any, source: Source) -> Iterator[TablePart]:
    """Yield every row of a file, a folder, standard input (`-`) or a frame, some at a time."""
    if not isinstance(given, str | os.PathLike):
        with naming("The table"):
            for part, rows in read_frame(given, source).items():
                if part and not split_named(part):
                    raise UserError(f"Its part {part!r} is not train, val (or dev) or test.")
                yield TablePart(rows, "The table", split_named(part or ""))
    elif given == "-":
        with naming("Standard input"):
            stream: Any = sys.stdin.buffer
            yield from _read(io.BufferedReader(stream), "Standard input", None, source)
    else:
        with naming(given):
            path, sheet = _path_and_sheet(given)
            found = _data_files(_listing(path, source), source) if path.is_dir() else {path: None}
        for each, split in found.items():
            name = os.fspath(given if each == path else each)
            with naming(name), Path(each).open("rb") as file:
                yield from _read(file, name, split, source, sheet)


def read_table(given: Any, encoding: str | None = None) -> pl.DataFrame:
    """Return a file or a frame as one table of strings. An empty cell is null or empty.

    The rows of split files or sheets get a `split` column.
    """
    tables, size = [], SizeGuard()
    for rows, file, split, _ in read_batches(given, Source(encoding=encoding)):
        with naming(file):
            table = size.add(to_table(map(flatten, rows)) if isinstance(rows, list) else rows)
        tables.append(table.with_columns(split=pl.lit(split)) if split else table)
    return pl.concat(tables, how="diagonal")


def item_column(table: pl.DataFrame) -> str:
    """Return the column of item ids, found by its usual names."""
    if found := only_column(usual_columns(table.columns, "item"), "item"):
        return found
    raise UserError(f"There is no column of item ids. The columns are {listed(table.columns, 30)}.")


def is_missing(given: Any) -> bool:
    """Return whether this is a path with nothing at it. Unlike `Path.exists`, it never raises."""
    return isinstance(given, str | os.PathLike) and not os.path.exists(_path_and_sheet(given)[0])  # noqa: PTH110


def input_files(source: Source, *others: Any) -> list[Path]:
    """Return the user's files that are read for a source, and for any paths among `others`."""
    is_a_name = source.path in DATA_SETS or is_simulated(source.path)
    beside = [getattr(source, name) for name in SIDE_FILES]
    files: list[PurePath] = []
    for given in (None if is_a_name else source.path, *beside, *others):
        if isinstance(given, str | os.PathLike) and not is_missing(given):
            path, _ = _path_and_sheet(given)
            files += _chosen(_listing(path, source), source)[0] if path.is_dir() else [path]
    return [*map(Path, files)]


@contextmanager
def naming(what: object, advice: str = "") -> Iterator[None]:
    """Put a file's name before any error in the block, and make a failed read a `UserError`."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{what}: {error}{advice}") from error
    except (OSError, EOFError, zlib.error, BadZipFile) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"{what}: Cannot read it: {reason}.") from error


def _path_and_sheet(given: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """Return the file and the sheet in `book.xlsx#Votes`, unless a file has that whole name."""
    path = Path(os.path.expanduser(given))  # noqa: PTH111 (Path's raises for `~$book.xlsx`)
    name, _, sheet = path.name.rpartition("#")
    return (path.parent / name, sheet) if name and not os.path.exists(path) else (path, None)  # noqa: PTH110


def _listing(folder: Path, source: Source) -> dict[PurePath, str]:
    """Return the files in a folder and its split folders, each with its name from there."""
    folders = [folder, *(part for part in folder.glob("*/") if split_named(part.name))]
    files = sorted(file for part in folders for file in part.glob("*") if file.is_file())
    # The gold file is not set apart, because an expert may be one of the raters too.
    apart = [getattr(source, name) for name in SIDE_FILES if name != "gold"]
    others = [_path_and_sheet(given)[0].resolve() for given in apart if isinstance(given, str)]
    return {file: str(file.relative_to(folder)) for file in files if file.resolve() not in others}


def _data_files(names: dict[PurePath, str], source: Source) -> dict[PurePath, str | None]:
    """Return the files to read, with their splits, and warn of any that are passed over."""
    files, unread = _chosen(names, source)
    if not files:
        raise UserError("There is no CSV, TSV, JSON, Parquet or workbook file in it.")
    if unread:
        logger.warning(
            "These files are not read, because their names do not say train, val or test, as the "
            f"others' do: {listed(unread)}."
        )
    return files


def _chosen(
    names: dict[PurePath, str], source: Source
) -> tuple[dict[PurePath, str | None], list[str]]:
    """Return the data files to read with their splits, and the names of those passed over.

    If no name says a split, all are read.
    """
    files = {
        file: split_named(name) for file, name in names.items() if _DATA_FILE.fullmatch(file.name)
    }
    others = [file.name for file in files if not files[file]]
    if others and source.by_file:  # a rater may be called Val or Dev
        return dict.fromkeys(files), []
    if any(files.values()):
        return {file: split for file, split in files.items() if split}, others
    return files, []


def _read(
    file: Any, name: str, split: str | None, source: Source, sheet: str | None = None
) -> Iterator[TablePart]:
    """Yield one file's rows, whatever its type."""
    in_archive = isinstance(file, ZipExtFile)
    if file.peek(4).startswith(_GZIP):
        file = gzip.GzipFile(fileobj=file)
    magic = file.peek(4)[:4]
    if magic in (_ZIP, _PARQUET, _OLD_EXCEL):
        packed = not (isinstance(file, io.BufferedReader) and file.seekable())
        file = _in_memory(file) if packed else file
    elif source.format in ("parquet", "xlsx"):
        raise UserError(f"It is not in the {source.format} format.")

    if magic == _PARQUET:
        yield from (TablePart(rows, name, split) for rows in read_parquet(file, source))
    elif magic == _ZIP and not _WORKBOOK_PARTS & set((archive := ZipFile(file)).namelist()):
        if in_archive:
            raise UserError("It is an archive inside an archive. Unpack it first.")
        yield from _read_archive(archive, name, split, source)
    elif magic in (_ZIP, _OLD_EXCEL):
        sheets = read_workbook(file, source, sheet)
        named = len(sheets) > 1 and all(map(split_named, sheets))
        for title, table in sheets.items():
            file_name = f"{name}#{title}" if len(sheets) > 1 else name
            yield TablePart(table, file_name, split_named(title) if named else split)
    else:
        for part, rows in _read_text(text_blocks(file, source.encoding, name), source):
            yield TablePart(rows, name, part or split)


def _read_text(blocks: Iterator[str], source: Source) -> Iterator[tuple[str | None, Rows]]:
    """Yield the rows of a list of texts, of JSON or of CSV, each batch after its split."""
    head = next(blocks, "")
    blocks = chain([head], blocks)
    if source.format == "txt":
        for block in blocks:
            yield None, pl.DataFrame({"text": block.split("\n")[:-1]}, {"text": pl.String})
    elif source.format in ("json", "jsonl") or (source.format not in FILE_TYPES and is_json(head)):
        yield from read_records(blocks, source)
    else:
        yield from ((None, table) for table in read_delimited(blocks, source))


def _read_archive(
    archive: ZipFile, name: str, split: str | None, source: Source
) -> Iterator[TablePart]:
    """Yield the rows of an archive's only file, or else of its files as those of a folder."""
    members = {PurePath(n): n for n in archive.namelist() if not re.search("/$|^__MACOSX", n)}
    found = dict.fromkeys(members, split)
    if len(members) != 1:
        found = _data_files({path: "/".join(path.parts[-2:]) for path in sorted(members)}, source)
    for path, part in found.items():
        try:
            file = archive.open(members[path])
        except RuntimeError as error:  # a password, or an unknown kind of compression
            raise UserError(f"Cannot read it: {error}.") from error
        with naming(path), file:
            yield from _read(
                file, f"{name}/{path}" if len(found) > 1 else name, part or split, source
            )


def _in_memory(file: Any) -> io.BytesIO:
    """Return a copy that can seek, since Parquet and zip files are read from their end."""
    content = io.BytesIO()
    while block := file.read(2**22):
        content.write(block)
        check_size(content.tell(), "bytes")
    content.seek(0)
    return content
