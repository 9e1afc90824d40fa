"""Check the texts and contexts that a program hands to a `Scorer`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import polars as pl

from marginal_abuse.data.annotations import joined_context
from marginal_abuse.data.columns import named_context
from marginal_abuse.data.source import Source
from marginal_abuse.errors import UserError, listed
from marginal_abuse.text import mend_surrogates


def as_texts(texts: Iterable[str | None], what: str = "text") -> list[str]:
    """Strings, in which a missing value is an empty one."""
    if isinstance(texts, str | bytes):
        raise UserError(f"Give a list of {what}s, even of one: [{what}].")
    if hasattr(texts, "columns"):  # iterating a frame would score its column names
        raise UserError("Give one column of the table: scorer(frame['text']).")
    return [_as_text(text, position, what) for position, text in enumerate(texts)]


def as_contexts(given: Any, columns: Sequence[str], n_texts: int) -> list[str] | None:
    """What the model reads before each text, joined as in training. None if it reads nothing."""
    if not (cells := context_cells(given, columns, n_texts)):
        return None
    names = [str(position) for position in range(len(cells))]
    frame = pl.DataFrame(dict(zip(names, cells, strict=True)), dict.fromkeys(names, pl.String))
    joined = joined_context(frame, names)
    assert joined is not None
    return joined.to_list()


def context_cells(given: Any, columns: Sequence[str], n_texts: int) -> list[list[str]]:
    """The values of each context column that the model reads, in its order."""
    if not columns:
        if given is not None:
            raise UserError("This model was trained without context, so give it the texts alone.")
        return []
    if not (hasattr(given, "columns") or isinstance(given, Mapping)):
        given = {columns[0]: given} if given is not None and len(columns) == 1 else {}
    names = [name for name in getattr(given, "columns", given) if isinstance(name, str)]
    found = {name: named_context(names, Source(context=[name]), strict=False) for name in columns}
    if missing := [name for name in columns if not found[name]]:
        raise UserError(
            f"This model reads each text after its context, and the input lacks {listed(missing)}. "
            f"In `contexts`, give a value for each text under the names {listed(columns, 30)}."
        )
    cells = []
    for name in columns:
        values = as_texts(given[found[name][0]], "context")
        if len(values) != n_texts:
            raise UserError(
                f"There are {n_texts:,} texts, but the context {name!r} has {len(values):,} values."
            )
        cells.append([*map(mend_surrogates, values)])
    return cells


def _as_text(text: Any, position: int, what: str) -> str:
    if isinstance(text, str):
        return text
    if text is None or repr(text) in ("nan", "np.float64(nan)", "<NA>"):  # pandas' missing values
        return ""
    raise UserError(f"The {what} at position {position:,} is {type(text).__name__}, not str.")
