"""The one exception that stands for a mistake the user can mend."""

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
