"""Take typed tables (Parquet, pandas, polars, Hugging Face) as strings or as records."""

import json
import logging
from collections.abc import Iterator, Mapping
from typing import IO, Any

import polars as pl

from marginal_abuse.data.columns import distinct_names
from marginal_abuse.data.source import Source, as_list
from marginal_abuse.data.tables.cells import Rows, cell
from marginal_abuse.errors import UserError, listed

logger = logging.getLogger(__name__)

BATCH_BYTES = 2**22


def read_object(data: Any, source: Source) -> dict[str | None, Rows]:
    """A Python object's rows, by split if it is a mapping of splits, else under None."""
    if isinstance(data, Mapping):
        if data and all(hasattr(part, "shape") for part in data.values()):
            return {name: _rows(part, source) for name, part in data.items()}
        data = pl.DataFrame(dict(data), strict=False)
    return {None: _rows(data, source)}


def read_parquet(file: IO[bytes], source: Source) -> Iterator[Rows]:
    """A Parquet file's rows, in batches that take about the same memory."""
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


def _rows(data: Any, source: Source) -> Rows:
    if isinstance(data, pl.DataFrame | pl.LazyFrame):
        return _from_polars(data.lazy().collect(), {})
    if isinstance(data, list) and all(isinstance(record, dict) for record in data):
        return data
    if hasattr(data, "features") and hasattr(data, "with_format"):
        classes = _class_names(data.features.arrow_schema, source)
        return _from_polars(pl.DataFrame(data.with_format("arrow")[:]), classes)
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        return _from_pandas(data)
    if hasattr(data, "__arrow_c_stream__"):
        return _from_polars(pl.DataFrame(data), {})
    raise UserError(
        f"Cannot read labels from a {type(data).__name__}. Give a path, a pandas or polars frame, "
        "a Hugging Face dataset or a list of dicts."
    )


def _from_polars(frame: pl.DataFrame, classes: dict[str, dict[int, str]]) -> Rows:
    """Strings if every column is flat, else records."""
    frame = frame.with_columns(
        frame[column].replace_strict(names, default=None) for column, names in classes.items()
    )
    if any(dtype.is_nested() or dtype == pl.Object for dtype in frame.dtypes):
        return frame.to_dicts()
    return pl.DataFrame(dict(zip(distinct_names(frame.columns), map(_strings, frame), strict=True)))


def _strings(column: pl.Series) -> pl.Series:
    """A flat column as strings. pandas makes floats of whole numbers that have gaps."""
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
    """A `ClassLabel` is read by name, unless it is binary or the settings give its numbers."""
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
