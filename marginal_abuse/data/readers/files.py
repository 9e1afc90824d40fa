"""Open whatever the user gave: a file, a folder, an archive, standard input or a frame.

This finds the files, unpacks them, tells their types by their first bytes, and hands each to its
parser in `formats`. What comes back is tables of strings.
"""

import gzip
import io
import os
import re
import sys
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile, ZipExtFile, ZipFile

import polars as pl

from marginal_abuse.data.columns import only_column, split_named, usual_columns
from marginal_abuse.data.datasets import DATA_SETS, is_simulated
from marginal_abuse.data.readers.cells import Rows, check_cells, check_shape, check_size
from marginal_abuse.data.readers.formats import (
    check_extent,
    read_frame,
    read_parquet,
    read_text,
    read_workbook,
)
from marginal_abuse.data.readers.tools import records_to_table
from marginal_abuse.data.source import SIDE_FILES, Source
from marginal_abuse.errors import UserError, listed

SUFFIX = r"(?i:\.(csv|tsv|xlsx?|ods|parquet|jsonl?|ndjson)(\.gz|\.zip)?)"
_DATA_FILE = rf"[^.~].*{SUFFIX}|[0-9]+"  # Label Studio's storage may write no suffix
# These mark the folders that our commands write.
_OUTPUTS = {"config.yaml", "bundle.json", "study.json", "report.html"}
_TRIAL_RUN = "(?i)pilot|qualif|screening|practice|smoke|pre.?test"  # a `test` of the raters or tool
_Batches = Iterator[tuple[str, str | None, Rows]]  # a file's name, its split, and some of its rows
_WORKBOOK_PARTS = {"[Content_Types].xml", "mimetype"}  # a workbook is a zip file too
_FRAME = "The table"  # in messages, for data that has no file name
_GZIP = b"\x1f\x8b"
_ZIP = b"PK\x03\x04"
_PARQUET = b"PAR1"
_OLD_EXCEL = b"\xd0\xcf\x11\xe0"


class TablePart(NamedTuple):
    """Some rows, and where they are from.

    Attributes:
        rows: A table of strings.
        file: The file's name, as messages give it.
        split: train, val or test, if the name of the file, its folder or its sheet says so.
        tool: The labelling tool whose records the rows were made from, or `nested` for other
            records that hold their votes. Otherwise None.
    """

    rows: pl.DataFrame
    file: str
    split: str | None
    tool: str | None


def read_batches(
    given: Any, source: Source, voting: bool, streaming: bool = False
) -> Iterator[TablePart]:
    """Yield every row of `given`, some at a time: a file, a folder, `-` or a frame.

    `-` is standard input. `voting` says whether the caller wants votes, or only texts: a record
    that holds votes gives a row for each if so, and otherwise one for its item. Data is refused
    before it fills the memory, unless the caller is `streaming` and keeps none.
    """
    rows_read: Counter[str] = Counter()
    n_rows = 0
    n_bytes = 0.0
    names = set()
    for file, split, rows in _open(given, source):
        with naming(file):
            table, tool = records_to_table(rows, source, voting)
            check_cells(table, rows_read[file])
            rows_read[file] += len(table)
            if not streaming and file != _FRAME:  # a frame is in memory already
                n_rows += len(table)
                n_bytes += table.estimated_size()
                names.update(table.columns)
                check_shape(n_rows, len(names))
                check_size(n_bytes, "bytes")
        yield TablePart(table, file, split, tool)


def read_table(given: Any, encoding: str | None = None) -> pl.DataFrame:
    """Return a file or a frame as one table of strings. An empty cell is null or empty.

    The rows of split files or sheets get a `split` column.
    """
    parts = read_batches(given, Source(format="long", encoding=encoding), voting=False)
    tables = [
        rows.with_columns(split=pl.lit(split)) if split else rows for rows, _, split, _ in parts
    ]
    return pl.concat(tables, how="diagonal")


def item_column(table: pl.DataFrame) -> str:
    """Return the name of the column of item ids, found by its usual names."""
    if column := only_column(usual_columns(table.columns, "item"), "item"):
        return column
    raise UserError(f"There is no column of item ids. The columns are {listed(table.columns, 30)}.")


def is_missing(given: Any) -> bool:
    """Return whether this is a path with nothing at it. Unlike `Path.exists`, it never raises."""
    return isinstance(given, str | os.PathLike) and not os.path.exists(_path_and_sheet(given)[0])  # noqa: PTH110


def input_files(source: Source, *others: Any) -> list[Path]:
    """Return the user's files that are read for a source, and for any paths among `others`."""
    is_a_name = source.path in DATA_SETS or is_simulated(source.path)
    files: list[Path] = []
    for given in (None if is_a_name else source.path, *attrgetter(*SIDE_FILES)(source), *others):
        if isinstance(given, str | os.PathLike) and not is_missing(given):
            with suppress(UserError):  # reading will say what is amiss
                files += _files_at(_path_and_sheet(given)[0], source)
    return files


@contextmanager
def naming(what: object, advice: str = "") -> Iterator[None]:
    """Put `what`, such as a file's name, before any `UserError` in the block, and `advice` after.

    A failed read becomes a `UserError` too.
    """
    try:
        yield
    except UserError as error:
        raise UserError(f"{what}: {error}{advice}") from error
    except (OSError, EOFError, zlib.error, BadZipFile) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"{what}: Cannot read it: {reason}.") from error


def about(question: str) -> AbstractContextManager[None]:
    """Put the question's name, if it has one, before any error in the block."""
    return naming(f"Question {question!r}") if question else nullcontext()


def _path_and_sheet(given: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """Return the file and the sheet in `book.xlsx#Votes`.

    The sheet is None if there is no `#`, or if a file has that whole name.
    """
    path = Path(os.path.expanduser(given))  # noqa: PTH111 (Path's raises for `~$book.xlsx`)
    name, _, sheet = path.name.rpartition("#")
    return (path.parent / name, sheet) if name and not os.path.exists(path) else (path, None)  # noqa: PTH110


def _open(given: Any, source: Source) -> _Batches:
    """Yield (file name, split, rows) from a frame, standard input, or each file at a path."""
    if not isinstance(given, str | os.PathLike):
        with naming(_FRAME):
            for split, rows in read_frame(given, source):
                yield _FRAME, split, rows
    elif given == "-":
        with naming("Standard input"):
            stream: Any = sys.stdin.buffer
            yield from _read(io.BufferedReader(stream), "Standard input", None, source)
    else:
        with naming(given):
            path, sheet = _path_and_sheet(given)
            files = _files_at(path, source)
        for file_path, split in files.items():
            name = os.fspath(given if file_path == path else file_path)
            with naming(name), file_path.open("rb") as file:
                yield from _read(file, name, split, source, sheet)


def _files_at(path: Path, source: Source) -> dict[Path, str | None]:
    """Return {file: its split or None}, for a file or for the data files in a folder.

    Its subfolders are searched too, but for those that hold what a command wrote. A run from
    0.1, which asks nothing, reads only those that are named after a split, as it did then.
    """
    if not path.is_dir():
        return {path: None}
    apart = [source.texts, source.suggestions, source.backgrounds]
    if any(split_named(file.name) == "train" for file in path.glob("*")):
        apart.append(source.gold)  # elsewhere, its expert may be one of the raters too
    others = [_path_and_sheet(given)[0].resolve() for given in apart if isinstance(given, str)]
    folders = [path] + [
        part
        for part in path.glob("[!.]*/")
        if split_named(part.name)
        or (source.asks and _OUTPUTS.isdisjoint(file.name for file in part.glob("*")))
    ]
    names = [
        file.relative_to(path)
        for folder in folders
        if folder == path or folder.resolve() not in others
        for file in folder.glob("*")
        if file.is_file() and file.resolve() not in others
    ]
    return {path / name: split for name, split in _data_files(names, source).items()}


def _data_files(names: Iterable[Path], source: Source) -> dict[Path, str | None]:
    """Return {file: the split that its name says}, for the data files among `names`, in order.

    The name of the file's folder counts too. Names give splits only beside a training file, or if
    the files are just validation and test. Otherwise every split is None.
    """
    splits = {
        file: split_named("/".join(file.parts[-2:]))
        for file in sorted(names)
        if re.fullmatch(_DATA_FILE, file.name)
    }
    if not splits:
        raise UserError("There is no CSV, TSV, JSON, Parquet or workbook file in it.")
    proper = {file: split for file, split in splits.items() if not re.search(_TRIAL_RUN, file.name)}
    if "train" in proper.values():
        return dict.fromkeys(splits) | proper
    named = set(splits.values())
    return splits if "train" in named or named == {"val", "test"} else dict.fromkeys(splits)


def _read(
    file: Any, name: str, split: str | None, source: Source, sheet: str | None = None
) -> _Batches:
    """Yield (file name, split, rows) from one open binary file, whatever its type.

    `name` and `split` are the file's own. A part of it, such as a sheet, may have others. `sheet`
    picks one sheet of a workbook.
    """
    in_archive = isinstance(file, ZipExtFile)
    if file.peek(4).startswith(_GZIP):
        file = gzip.GzipFile(fileobj=file)
    magic = file.peek(4)[:4]
    if magic not in (_ZIP, _PARQUET, _OLD_EXCEL):
        if source.format in ("parquet", "xlsx"):
            raise UserError(f"It is not in the {source.format} format.")
        for part, rows in read_text(file, name, source):
            yield name, part or split, rows
        return

    if not (isinstance(file, io.BufferedReader) and file.seekable()):
        packed = file
        file = io.BytesIO()  # these types are read from their end
        while file.write(packed.read(2**22)):
            check_size(file.tell(), "bytes")
    if magic == _PARQUET:
        for rows in read_parquet(file, source):
            yield name, split, rows
        return
    if magic == _ZIP:
        archive = ZipFile(file)
        if _WORKBOOK_PARTS.isdisjoint(archive.namelist()):
            if in_archive:
                raise UserError("It is an archive inside an archive. Unpack it first.")
            yield from _read_archive(archive, name, split, source)
            return
        check_extent(archive)
    file.seek(0)
    sheets = read_workbook(file.read(), source, sheet)
    for title, table in sheets.items():
        if len(sheets) == 1:
            yield name, split, table
        elif all(map(split_named, sheets)):
            yield f"{name}#{title}", split_named(title), table
        elif source.by_file:
            yield f"{name}#{title}", split, table
        else:
            raise UserError(
                f"The labels could be on any of the sheets {listed(sheets)}. Add one to the path, "
                f"as in 'labels.xlsx#{title}'. If each sheet is one rater's, give --rater file."
            )


def _read_archive(archive: ZipFile, name: str, split: str | None, source: Source) -> _Batches:
    """Yield what `_read` does, from an archive's only file, or from its files as from a folder."""
    members = {Path(n): n for n in archive.namelist() if not re.search("/$|^__MACOSX", n)}
    splits = dict.fromkeys(members, split)
    if len(members) != 1:
        splits = _data_files(members, source)
    for path, part in splits.items():
        try:
            file = archive.open(members[path])
        except RuntimeError as error:  # a password, or an unknown kind of compression
            raise UserError(f"Cannot read it: {error}.") from error
        with naming(path), file:
            yield from _read(
                file, f"{name}/{path}" if len(splits) > 1 else name, part or split, source
            )
