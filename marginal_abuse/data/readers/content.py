"""From a path to plain UTF-8 bytes, whatever the compression, encoding and line ends."""

import codecs
import gzip
import io
import logging
import re
import zipfile
import zlib
from pathlib import Path
from typing import IO

from marginal_abuse.data import limits
from marginal_abuse.errors import UserError, listed

logger = logging.getLogger(__name__)

GZIP, ZIP, PARQUET, OLD_EXCEL = b"\x1f\x8b", b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0"
DAMAGED = (OSError, EOFError, zlib.error, zipfile.BadZipFile)
_BLOCK = 2**22
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def read_content(path: Path) -> bytes:
    """A file's content, unpacked. Text comes back as UTF-8 with `\\n` line ends."""
    try:
        if (size := path.stat().st_size) > limits.FILE_BYTES:
            raise _too_large()
        with path.open("rb") as file:
            data = file.read() if size else _read_up_to(file, limits.FILE_BYTES)  # a pipe
        if data.startswith(GZIP):
            data = _read_up_to(gzip.open(io.BytesIO(data)), _room(len(data)))  # noqa: SIM115
        if data.startswith(ZIP):
            data = _unzipped(data)
    except (*DAMAGED, RuntimeError) as error:  # zipfile's error for a password
        raise UserError(f"Cannot read it: {getattr(error, 'strerror', None) or error}.") from error
    if data.startswith((ZIP, PARQUET, OLD_EXCEL)):
        return data
    if (encoding := detect_encoding(data)) != "utf-8":
        try:
            data = data.decode(encoding).encode()
        except UnicodeError as error:
            raise UserError(f"It starts as {encoding} text but is damaged: {error}.") from error
    if b"\0" in data[:1024] and len(re.findall(rb"[\0-\x08]", data[:1024])) > 2:
        raise _not_text()
    # Only the file's own line end is changed, so that a stray one in a text is kept.
    ending = re.search(rb"\r+\n|\r|\n", data) if b"\r" in data else None
    return data.replace(ending[0], b"\n") if ending and ending[0] != b"\n" else data


def detect_encoding(data: bytes, whole: bool = True) -> str:
    """The encoding of a file's bytes, or of its first bytes if not `whole`."""
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    even, odd = data[0:200:2].count(0), data[1:200:2].count(0)
    if max(even, odd) > len(data[:200]) / 4 > 4 * min(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    bad = _first_fault(data, whole)
    if bad is None:
        return "utf-8"
    sample = data[max(0, bad - 2**16) : bad + 2**16]
    if b"\0" in sample:
        raise _not_text()
    decoded = sample.decode(errors="replace")
    if len(re.findall("[^\0-\x7f\ufffd]", decoded)) >= decoded.count("\ufffd"):
        line = data.count(b"\n", 0, bad) + 1
        raise UserError(f"It is UTF-8 text, but line {line:,} is damaged or in another encoding.")
    encoding = _legacy_encoding(sample[sample.find(b"\n") + 1 :].rpartition(b"\n")[0] or sample)
    logger.warning(f"The file is not UTF-8. It is read as {encoding}; check its accented letters.")
    return encoding


def _first_fault(data: bytes, whole: bool) -> int | None:
    if data.isascii():
        return None
    decoder = codecs.getincrementaldecoder("utf-8")()
    for start in range(0, len(data), _BLOCK):
        try:
            decoder.decode(data[start : start + _BLOCK], whole and start + _BLOCK >= len(data))
        except UnicodeDecodeError as error:
            return start + error.start
    return None


def _legacy_encoding(sample: bytes) -> str:
    """Western text has lone accented letters, on which statistical detectors often go wrong."""
    runs = re.findall(rb"[\x80-\xff]+", sample)
    in_words = sum(len(run) for run in runs if len(run) > 2)
    western = not re.search(rb"[\x81\x8d\x8f\x90\x9d]", sample)
    if western and 2 * in_words <= sum(map(len, runs)):
        return "cp1252"
    from charset_normalizer import from_bytes

    if match := from_bytes(sample).best():
        return match.encoding
    raise UserError("Its encoding cannot be told. Save it as UTF-8.")


def _unzipped(data: bytes) -> bytes:
    """An archive's only file. A workbook, which is an archive too, comes back as it is."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(member.file_size for member in archive.infolist()) > _room(len(data)):
            raise _too_large()
        names = [name for name in archive.namelist() if not re.search("/$|^__MACOSX", name)]
        if "[Content_Types].xml" in names or "mimetype" in names:
            return data
        if len(names) != 1:
            raise UserError(f"It is an archive of {listed(names)}. Unpack it first.")
        return archive.read(names[0])


def _room(packed: int) -> int:
    return min(limits.FILE_BYTES, max(limits.EXPANSION_FREE_BYTES, packed * limits.EXPANSION))


def _read_up_to(file: IO[bytes] | gzip.GzipFile, most: int) -> bytes:
    content = io.BytesIO()
    while block := file.read(_BLOCK):
        content.write(block)
        if content.tell() > most:
            raise _too_large()
    return content.getvalue()


def _too_large() -> UserError:
    return UserError(
        f"It is past the size limit: {limits.FILE_BYTES / 2**30:g} GiB, and for a compressed file "
        f"{limits.EXPANSION} times its packed size."
    )


def _not_text() -> UserError:
    return UserError("It is not CSV, TSV, JSON, JSON Lines, Parquet or a workbook.")
