"""The most that one data set may hold."""

import os

from marginal_abuse.errors import UserError

CELL_BYTES = 2**20
COLUMNS = 20_000
NESTING = 32
RATERS = 1_000_000
CLASSES = 200
SIMULATED_VOTES = 100_000_000

# What can be read in 4 GB of memory. These grow with the memory that the user allows.
SIZES = {
    "rows": 8_000_000,
    "cells": 40_000_000,
    "bytes": 512 * 2**20,
    "cells in a workbook": 20_000_000,
    "bytes in one line or JSON document": 128 * 2**20,
    "values in one JSON document": 10_000_000,
}


def check(amount: float, what: str) -> None:
    """Refuse an amount that is past one of the `SIZES`."""
    allowed = os.environ.get("MARGINAL_ABUSE_MEMORY_GB") or "4"
    if not allowed.isdecimal():
        raise UserError(f"MARGINAL_ABUSE_MEMORY_GB must be a whole number, and is {allowed!r}.")
    if amount > (most := SIZES[what] * int(allowed) // 4):
        raise UserError(
            f"The data is past the limit of {most:,} {what}, which is what {allowed} GB of memory "
            "can hold. If this machine has more, set MARGINAL_ABUSE_MEMORY_GB to that many GB."
        )
