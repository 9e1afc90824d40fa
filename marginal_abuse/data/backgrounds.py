"""Facts about raters, such as age or team: from the label file's own columns, or a second file.

A table of backgrounds has the column `rater`, and then one column of strings or nulls a fact.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from marginal_abuse.data.annotations import Mask, Questions
from marginal_abuse.data.columns import (
    RATER,
    is_unnamed,
    kept_name,
    matching_columns,
    plain,
    user_columns,
    usual_columns,
)
from marginal_abuse.data.readers.cells import AND, trimmed
from marginal_abuse.data.readers.files import is_missing, naming, read_table
from marginal_abuse.data.source import Source, as_list
from marginal_abuse.data.suggested_rows import BOOKKEEPING
from marginal_abuse.errors import UserError, listed

logger = logging.getLogger(__name__)

_SAMPLE = 2000  # rows, which rule out most columns at no cost
_NAMES = {RATER: "rater", "rater": "rater_original"}  # of the columns, in a table of backgrounds


def constant_columns(rows: pl.DataFrame, named: Mask) -> pl.DataFrame | None:
    """Return a table of backgrounds from the user's columns that have one value for each rater.

    `rows` has a row for each answer, and `named` marks those that have an id in `RATER`. Return
    None if there is no such column, or only one rater.
    """
    further = [
        name
        for name in user_columns(rows.columns)
        if name not in BOOKKEEPING and not is_unnamed(name)
    ]
    if not further or rows[RATER].n_unique() < 2:
        return None
    rows = rows.select(RATER, *further).filter(named)
    sample = _per_rater(rows.gather_every(len(rows) // _SAMPLE + 1))
    if sample.width == 1:
        return None
    filled = [column for column in _per_rater(rows[sample.columns]) if column.count()]
    return pl.DataFrame(filled).rename(_NAMES, strict=False) if len(filled) > 1 else None


def backgrounds_among_items(questions: Questions) -> list[str]:
    """Return the names of backgrounds that are columns of the items only by accident.

    If most items have one rater, a rater's age is constant within each item. It must not pass for
    a fact about the item.
    """
    votes = max(questions.votes.values(), key=lambda question: question.n_votes)
    backgrounds = questions.backgrounds
    if backgrounds is None or not 2 * votes.n_raters <= votes.n_votes < 1.5 * votes.n_items:
        return []
    return [name for name in map(kept_name, backgrounds.columns[1:]) if name in votes.items]


def with_backgrounds(questions: Questions, source: Source) -> Questions:
    """Return the votes with the file of backgrounds joined. Its columns beat the label file's."""
    if is_missing(source.backgrounds):  # it may be deleted for privacy, and training needs none
        logger.warning(f"There is no file {source.backgrounds}, so its backgrounds are left out.")
    elif source.backgrounds is not None:
        table = _read_file(source, questions.raters)
        if (facts := questions.backgrounds) is not None:
            facts = facts.drop(table.columns[1:], strict=False)
            table = table.join(facts, "rater", "left", maintain_order="left")
        votes = {
            name: replace(question, backgrounds=table) for name, question in questions.votes.items()
        }
        questions = replace(questions, votes=votes)
    if (facts := questions.backgrounds) is not None:
        varied = [c.name for c in facts.drop("rater") if c.drop_nulls().n_unique() > 1]
        if varied and 2 * questions.n_raters <= questions.n_votes:
            logger.info(
                f"These columns describe the raters: {listed(varied, 20)}. To compare raters by "
                "one, give it to `audit` or `evaluate` as --rater_groups."
            )
    return questions


def chosen_backgrounds(
    questions: Questions | None, source: Source, names: str | Sequence[str]
) -> pl.DataFrame:
    """Return a table of backgrounds with only the facts in `names`.

    With no `questions`, only the file `source.backgrounds` is read.
    """
    if is_missing(source.backgrounds):
        raise UserError(f"There is no file {source.backgrounds}, which `backgrounds` names.")
    table = _read_file(source, None) if questions is None else questions.backgrounds
    table = pl.DataFrame(schema={"rater": pl.String}) if table is None else table
    fact_names = table.columns[1:]
    matches = {name: matching_columns(fact_names, name) for name in as_list(names, fact_names)}
    if missing := [name for name in matches if len(matches[name]) != 1]:
        has = (
            f"The backgrounds are {listed(fact_names, 30)}"
            if fact_names
            else "These labels have none"
        )
        raise UserError(
            f"{listed(missing)} is not among the raters' backgrounds. {has}. A column of the label "
            "file counts as one only if it has the same value in all of a rater's rows. You can "
            "also give a file with a row for each rater as --backgrounds."
        )
    return table[["rater", *dict.fromkeys(name for [name] in matches.values())]]


def _read_file(source: Source, raters: list[str] | None) -> pl.DataFrame:
    """Return the file `source.backgrounds` as a table of backgrounds.

    It has a row for each of `raters`, with nulls where the file lacks one. If `raters` is None, it
    has one for each rater in the file.
    """
    given = source.backgrounds
    rows = read_table(given, source.encoding)
    with naming(name := given if isinstance(given, str) else "The table of backgrounds"):
        candidates = (
            (source.rater and matching_columns(rows.columns, source.rater))
            or usual_columns(rows.columns, "rater")
            or [column for column in rows.columns if plain(column) in ("id", "name")][:1]
        )
        if len(candidates) != 1 or rows.width < 2:
            raise UserError(
                "It needs one column of rater ids, named `rater`, and a column for each fact about "
                f"them. The columns are {listed(rows.columns, 30)}."
            )
        written = trimmed(rows[candidates[0]]).alias(RATER)
        whole = written.str.replace(r"^([0-9]+)\.0+$", "$1")  # as pandas writes ids beside a gap
        ids = written.zip_with(written.is_in(raters or []), whole)
        named = sorted(set(ids) - {""})
        raters = named if raters is None else raters
        rows = rows.drop(candidates).with_columns(ids).filter(ids.is_in(raters))
        if rows.is_empty():
            raise UserError(
                f"It has none of the raters who voted, such as {listed(raters[:3])}. "
                f"Its own ids are {listed(named, 3) or 'all empty'}."
            )
        facts = _per_rater(rows)
        if varying := [column for column in rows.columns if column not in facts]:
            raise UserError(
                f"It gives one rater two values of {listed(varying)}. Keep one row for each "
                f"rater; {listed(ids.filter(ids.is_duplicated()).unique().sort())} have several."
            )
    if lacking := sorted(set(raters) - set(named)):
        logger.warning(
            f"{name} has no row for {len(lacking):,} of the {len(raters):,} raters: "
            f"{listed(lacking, 3)}."
        )
    table = pl.DataFrame({RATER: raters}).join(facts, RATER, "left", maintain_order="left")
    return table.rename(_NAMES, strict=False)


def _per_rater(rows: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each `RATER`, without the columns in which some rater has two values.

    Case, spaces and empty cells do not count as a difference.
    """
    facts = pl.exclude(RATER)
    cells = facts.str.strip_chars().str.replace_all(AND, ", ").replace("", None)
    raters = rows.unique().with_columns(cells).group_by(RATER)
    counts = raters.agg(facts.str.to_lowercase().drop_nulls().n_unique()).drop(RATER)
    return raters.agg(facts.min()).drop(c.name for c in counts if (c > 1).any()).sort(RATER)
