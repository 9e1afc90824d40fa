"""Work out who gave each vote, so that two people are never merged unless the user says so."""

import logging
import re
import zlib
from pathlib import PurePath

import polars as pl

from marginal_abuse.data.columns import COLUMN, FILE, ITEM, RATER, ROW, SPLIT
from marginal_abuse.data.source import Source
from marginal_abuse.data.tables.files import SUFFIX
from marginal_abuse.errors import UserError, listed

logger = logging.getLogger(__name__)

_ONE_PERSON = (
    "If it is one person, give --rater_scope all, or --repeats last to keep the last answer."
)
_CLASHES = {
    FILE: "in different files. If each file numbers its own people, give --rater_scope file.",
    COLUMN: "in different columns. If each column names its own people, give --rater_scope column.",
    ROW: "in different rows. If several people filled one column, give --rater none.",
}


def rater_ids(rows: pl.DataFrame, given: pl.Series | None, source: Source) -> pl.Series:
    """Each row's rater. `given` has the ids in the data, if it has any."""
    files = None
    if source.by_file:
        names = {file: _short_name(file) for file in rows[FILE].unique()}
        if len({*names.values()}) < len(names) and SPLIT not in rows.columns:
            names = {file: "/".join(PurePath(file).parts[-2:]) for file in names}
        files = rows[FILE].replace_strict(names)
    if given is None:
        if files is not None and (source.rater == "file" or not source.items):
            return files
        given = pl.repeat("all", len(rows), eager=True)
        if source.items:  # a row for each rater
            given = "row " + (rows[ROW] + 1).cast(pl.String)
    if source.rater_scope == "column" and COLUMN not in rows.columns and not source.raters:
        raise UserError(
            "With --rater_scope column, `rater` must be a pattern that matches several columns."
        )
    scopes = {"column": rows.get_column(COLUMN, default=None), "file": files}
    scope = scopes.get(source.rater_scope or "")
    return given if scope is None else (scope + "/" + given).zip_with(given != "", given)


def refuse_clashes(answers: pl.DataFrame, source: Source) -> None:
    """Refuse one id's different answers to an item, if they are from places that may be two people.

    `answers` has the repeated votes, with their `pair` of item and rater and their `label`.
    """
    if source.rater_scope == "all" or source.repeats in ("last", "error"):
        return
    differing = answers.filter(pl.col("label").n_unique().over("pair") > 1)
    for place in (place for place in _CLASHES if place in answers.columns):
        clashes = differing.filter(pl.col(place).n_unique().over("pair") > 1)
        if clashes.is_empty() or (source.rater == "none" and (place != FILE or source.raters)):
            continue
        first = clashes.filter(pl.col("pair") == clashes["pair"][0])
        names = first[place].cast(pl.String).unique(maintain_order=True)
        where = "" if place == ROW else f" ({listed(map(_short_name, names))})"
        if source.rater == "none":
            raise UserError(
                f"Item {listed(first[ITEM][:1])} has different answers in the files{where}. If "
                "each file is one rater's, give --rater file. If not, give --rater_scope all."
            )
        raise UserError(
            f"Rater {listed(first[RATER][:1])} gave item {listed(first[ITEM][:1])} different "
            f"answers{where} {_CLASHES[place]} {_ONE_PERSON}"
        )


def seats(answers: pl.DataFrame) -> pl.Series:
    """Names for the unknown people behind an item's several votes: `all`, `all (2)` and so on."""
    logger.warning(
        "The raters of these votes are unknown, so every row or cell counts as a vote of its "
        "own. Figures about single raters, and methods that model them, mean little here."
    )
    # This order depends neither on that of the rows, nor on the labels alone.
    keys = answers.select(pl.format("{} {}", "label", ITEM)).to_series()
    order = pl.Series([zlib.crc32(key.encode()) for key in keys]) + 2**32 * answers["later"].cast(
        pl.Int64
    )
    nth = answers.with_columns(n=order).select(pl.col("n").rank("ordinal").over("pair")).to_series()
    return (answers[RATER] + " (" + nth.cast(pl.String) + ")").zip_with(nth > 1, answers[RATER])


def _short_name(file: str) -> str:
    """A file's name without its folder and suffix, or a sheet's name."""
    return re.sub(f".*{SUFFIX}#|{SUFFIX}$", "", PurePath(file).name)
