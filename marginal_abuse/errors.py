"""The one exception that stands for a mistake the user can mend, and helpers for messages."""

import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Bad input or settings. The command line prints the message and exits with status 2."""


class Diverged(UserError):
    """Training reached a loss or weights that are not finite. A study scores it as chance."""


def listed(values: Iterable[object], most: int = 8) -> str:
    """Return the first `most` values, quoted for a message, and how many more there are."""
    shown = [repr(value if len(str(value)) <= 60 else f"{str(value)[:60]}…") for value in values]
    more = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more


def counted(count: int, one: str, several: str = "") -> str:
    """Return `1 rater` or `1,200 raters`. Give `several` if it is more than `one` with an s."""
    return f"1 {one}" if count == 1 else f"{count:,} {several or one + 's'}"


@contextmanager
def silenced(name: str) -> Iterator[None]:
    """Hide Python's warnings, and all but the errors of the logger called `name`."""
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
