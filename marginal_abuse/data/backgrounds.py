"""Facts about raters, such as age or team: from the label file's own columns, or a second file.

A table of backgrounds has the column `rater`, and then one column of strings or nulls a fact.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from marginal_abuse.data.annotations import Mask, Questions
from marginal_abuse.data.columns import (
    is_unnamed,
    kept_name,
    matching_columns,
    plain,
    user_columns,
    usual_columns,
)
from marginal_abuse.data.readers.cells import AND, nulls, trimmed
from marginal_abuse.data.readers.files import is_missing, naming, read_table
from marginal_abuse.data.source import Source, as_list
from marginal_abuse.data.suggested_rows import BOOKKEEPING
from marginal_abuse.errors import UserError, listed

logger = logging.getLogger(__name__)

_SAMPLE = 2000  # rows, which rule out most columns at no cost


def constant_columns(
    rows: pl.DataFrame, raters: Sequence[str], index: NDArray[np.integer], named: Mask
) -> pl.DataFrame | None:
    """Return the backgrounds among the further columns: those with one value for each rater.

    `index` is each row's rater, and `named` marks the rows that have a rater id.
    """
    further = [
        name
        for name in user_columns(rows.columns)
        if name not in BOOKKEEPING and not is_unnamed(name)
    ]
    if not further or len(raters) < 2:
        return None
    rows, index = (rows, index) if named.all() else (rows[further].filter(named), index[named])
    step, found = max(len(rows) // _SAMPLE, 1), []
    for name in further:
        if (
            step > 1
            and _per_rater(rows[name].gather_every(step), index[::step], len(raters)) is None
        ):
            continue
        if (values := _per_rater(rows[name], index, len(raters))) is not None and values.count():
            found.append(values.alias(_kept_name(name)))
    return pl.DataFrame([pl.Series("rater", raters), *found]) if found else None


def backgrounds_among_items(questions: Questions) -> list[str]:
    """Return the backgrounds that the items have too, only because most items have one rater.

    A rater's age is then constant within each item, and must not pass for a fact about it.
    """
    votes = max(questions.votes.values(), key=lambda own: own.n_votes)
    known = questions.backgrounds
    if known is None or not 2 * votes.n_raters <= votes.n_votes < 1.5 * votes.n_items:
        return []
    return [name for name in map(kept_name, known.columns[1:]) if name in votes.items]


def with_backgrounds(questions: Questions, source: Source) -> Questions:
    """Return the votes with the file of backgrounds joined. Its columns beat the label file's."""
    if is_missing(source.backgrounds):  # it may be deleted for privacy, and training needs none
        logger.warning(f"There is no file {source.backgrounds}, so its backgrounds are left out.")
    elif source.backgrounds is not None:
        raters = sorted({rater for own in questions.votes.values() for rater in own.raters})
        table = _read_file(source, raters)
        if (known := questions.backgrounds) is not None:
            known = known.drop(table.columns[1:], strict=False)
            table = table.join(known, "rater", "left", maintain_order="left")
        votes = {name: replace(own, backgrounds=table) for name, own in questions.votes.items()}
        questions = replace(questions, votes=votes)
    if (known := questions.backgrounds) is not None:
        varied = [c.name for c in known.drop("rater") if c.drop_nulls().n_unique() > 1]
        if varied and 2 * questions.n_raters <= questions.n_votes:
            logger.info(
                f"These columns describe the raters: {listed(varied, 20)}. To compare raters by "
                "one, give it to `audit` or `evaluate` as --rater_groups."
            )
    return questions


def chosen_backgrounds(
    questions: Questions | None, source: Source, names: str | Sequence[str]
) -> pl.DataFrame:
    """Return `rater` and the named backgrounds. With no `questions`, only the file is read."""
    if is_missing(source.backgrounds):
        raise UserError(f"There is no file {source.backgrounds}, which `backgrounds` names.")
    table = _read_file(source, None) if questions is None else questions.backgrounds
    table = pl.DataFrame(schema={"rater": pl.String}) if table is None else table
    known = table.columns[1:]
    found = {name: matching_columns(known, name) for name in as_list(names, known)}
    if missing := [name for name in found if len(found[name]) != 1]:
        has = f"The backgrounds are {listed(known, 30)}" if known else "These labels have none"
        raise UserError(
            f"{listed(missing)} is not among the raters' backgrounds. {has}. A column of the label "
            "file counts as one only if it has the same value in all of a rater's rows. You can "
            "also give a file with a row for each rater as --backgrounds."
        )
    return table[["rater", *dict.fromkeys(name for [name] in found.values())]]


def _read_file(source: Source, raters: list[str] | None) -> pl.DataFrame:
    """Return the file's row for each of these raters, or for each rater that it names."""
    given: Any = source.backgrounds
    rows = read_table(given, source.encoding)
    with naming(name := given if isinstance(given, str) else "The table of backgrounds"):
        ids = (
            (matching_columns(rows.columns, source.rater) if source.rater else [])
            or usual_columns(rows.columns, "rater")
            or [column for column in rows.columns if plain(column) in ("id", "name")][:1]
        )
        if len(ids) != 1 or rows.width < 2:
            raise UserError(
                "It needs one column of rater ids, named `rater`, and a column for each fact about "
                f"them. The columns are {listed(rows.columns, 30)}."
            )
        written = trimmed(rows[ids[0]])
        whole = written.str.replace(r"^([0-9]+)\.0+$", "$1")  # as pandas writes ids beside a gap
        rows = rows.with_columns(written.zip_with(written.is_in(raters or []), whole))
        named = rows[ids[0]].filter(rows[ids[0]] != "").unique().sort().to_list()
        raters = named if raters is None else raters
        if not (known := set(named) & set(raters)):
            raise UserError(
                f"It has none of the raters who voted, such as {listed(raters[:3])}. "
                f"Its own ids are {listed(named, 3) or 'all empty'}."
            )
        rows = rows.filter(rows[ids[0]].is_in(known))
        index = rows[ids[0]].cast(pl.Enum(raters)).to_physical().to_numpy()
        facts = [pl.Series("rater", raters)]
        for column in rows.drop(ids[0]):
            if (values := _per_rater(column, index, len(raters))) is None:
                twice = rows[ids[0]].filter(rows[ids[0]].is_duplicated()).unique().sort()
                raise UserError(
                    f"It gives one rater two values of {column.name!r}. Keep one row for each "
                    f"rater; {listed(twice)} have several."
                )
            facts.append(values.alias(_kept_name(column.name)))
    if lacking := [rater for rater in raters if rater not in known]:
        logger.warning(
            f"{name} has no row for {len(lacking):,} of the {len(raters):,} raters: "
            f"{listed(lacking, 3)}."
        )
    return pl.DataFrame(facts)


def _per_rater(column: pl.Series, index: NDArray[np.integer], n_raters: int) -> pl.Series | None:
    """Return each rater's value, or None if one has two. Case, spaces and gaps do not count."""
    last = np.zeros(n_raters, dtype=np.int64)
    last[index] = np.arange(len(index))
    telling = column.ne_missing(column.gather(last[index])).to_numpy(writable=True)
    telling[last[index] == np.arange(len(index))] = True
    cells = trimmed(column.filter(telling)).str.replace_all(AND, ", ", literal=True)
    seen = pl.DataFrame({"index": index[telling], "value": cells}).filter(cells != "")
    value = pl.col("value")
    each = seen.group_by("index").agg(value.min(), n=value.str.to_lowercase().n_unique())
    if (each["n"] > 1).any():
        return None
    return nulls(n_raters).scatter(each["index"], each["value"])


def _kept_name(column: str) -> str:
    """Return a fact's name in a table of backgrounds, where `rater` is taken."""
    return "rater_original" if column == "rater" else column
