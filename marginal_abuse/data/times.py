"""Read a column of times as numbers that sort."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from marginal_abuse.errors import UserError

_CLOCKS = ("", " %H:%M", " %H:%M:%S%.f", " %I:%M %p", " %I:%M:%S %p")
_ISO = ("%Y-%m-%d", "%Y/%m/%d")
_DAY_FIRST = ("%d/%m/%Y", "%d.%m.%Y", "%d-%m-%Y")
_MONTH_FIRST = ("%m/%d/%Y", "%m-%d-%Y")
_OTHERS = ("%Y-%m-%d %H:%M:%S%.f%#z", "%Y-%m-%d %H:%M%#z", "%a %b %d %H:%M:%S %z %Y", "%Y-%m")
_ZONES = {" UTC": " +0000", " GMT": " +0000", " PST": " -0800", " PDT": " -0700"}


def time_ranks(column: pl.Series) -> NDArray[np.int64]:
    """Each time's rank; equal times share one. Takes numbers and the usual ways to write a date."""
    text = column.cast(pl.String).str.strip_chars().replace("", None)
    if text.has_nulls():
        raise UserError(f"The time column {column.name!r} has {text.null_count():,} empty cells.")
    times = text.cast(pl.Float64, strict=False)
    if times.has_nulls():
        times = _dates(text)
    return times.rank("dense").to_numpy().astype(np.int64)


def _dates(column: pl.Series) -> pl.Series:
    text = column.str.replace(r"([0-9])T([0-9])", "$1 $2").str.replace_many(_ZONES)
    text = text.str.replace(r" ([+-][0-9:]+)$", "$1")
    known = _parsed(text, [*_with_clocks(_ISO), *_OTHERS])
    if not known.has_nulls():
        return known
    readings = [
        known.fill_null(_parsed(text, _with_clocks(days))) for days in (_DAY_FIRST, _MONTH_FIRST)
    ]
    whole = [reading for reading in readings if not reading.has_nulls()]
    if not whole:
        unread = column.filter(min(readings, key=pl.Series.null_count).is_null())[0]
        raise UserError(
            f"The time column {column.name!r} holds {unread!r}, which is not a number or a date. "
            "Write dates as 2024-01-31 or 2024-01-31 14:05:00."
        )
    if not whole[0].rank("dense").equals(whole[-1].rank("dense")):
        raise UserError(
            f"In the time column {column.name!r}, {column.filter(whole[0] != whole[-1])[0]!r} may "
            "have the day or the month first. Write dates as 2024-01-31."
        )
    return whole[0]


def _with_clocks(days: tuple[str, ...]) -> list[str]:
    return [day + clock for day in days for clock in _CLOCKS]


def _parsed(text: pl.Series, formats: list[str]) -> pl.Series:
    times = pl.repeat(None, len(text), dtype=pl.Int64, eager=True)
    for form in formats:
        if times.has_nulls():
            read = text.str.to_datetime(form, time_unit="us", strict=False)
            times = times.fill_null(read.dt.epoch("us"))
    return times
