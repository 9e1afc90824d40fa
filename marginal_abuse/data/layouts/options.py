"""Answers that are given by ticking options."""

import re
from collections.abc import Mapping, Sequence

import polars as pl

from marginal_abuse.data.columns import DROPPED
from marginal_abuse.data.labels import NOTHING_TICKED
from marginal_abuse.data.source import Source, as_list
from marginal_abuse.data.tables.cells import AND, is_blank, lower

_TICKED = ["true", "1", "1.0", "1,0", "yes", "on", "x", "checked"]
_UNTICKED = ["", "false", "0", "0.0", "0,0", "no", "off", "unchecked", "na", "nan"]


def option_columns(names: Sequence[str], question: str) -> dict[str, str]:
    """The columns such as `tone.rude`, `tone:::rude` or `tone [rude]`, each with its option."""
    stem = re.escape(question.rstrip("._: "))
    pattern = re.compile(rf"(?is)(?:\w+[.:])?{stem}(?: ?\[(.+)\]|(?::+|[._/ =-]) ?(.+))")
    return {name: found[1] or found[2] for name in names if (found := pattern.fullmatch(name))}


def merge_options(
    table: pl.DataFrame, options: Mapping[str, str], source: Source
) -> pl.Series | None:
    """One answer from a 0/1 column for each option, or None if these are no such columns."""
    cells = {option: lower(table[name]) for name, option in options.items()}
    # A ticked cell may also repeat its option, or the number in one such as `scale_3`.
    marks = {o: {*_TICKED, o.lower(), o.rpartition("_")[2]} - {"0", ""} for o in cells}
    ticks = {option: part.is_in(marks[option]) for option, part in cells.items()}
    if len(cells) < 2 or not all((ticks[o] | cells[o].is_in(_UNTICKED)).all() for o in cells):
        return None
    ticked = [pl.when(which).then(pl.lit(option)) for option, which in ticks.items()]
    answers = pl.select(pl.concat_str(ticked, separator=AND, ignore_nulls=True)).to_series()
    # Where unticked options are written out, a row of empty cells was never asked.
    written = pl.select(pl.any_horizontal((cells[o] != "") & ~ticks[o] for o in cells)).to_series()
    return _or_nothing(answers, written | ~is_blank(answers) | (not written.any()), source, 0.25)


def with_unticked(table: pl.DataFrame, questions: Sequence[str], source: Source) -> pl.DataFrame:
    """Handle a tool that leaves a question empty when nothing is ticked."""
    asked = table[DROPPED].is_null() if DROPPED in table.columns else pl.Series([True] * len(table))
    return table.with_columns(_or_nothing(table[name], asked, source, 0.5) for name in questions)


def _or_nothing(answers: pl.Series, asked: pl.Series, source: Source, seldom: float) -> pl.Series:
    """In a check-box task, make an answer of the rows that were asked and have nothing ticked.

    Exports do not say whether options were check boxes or radio buttons, where nothing ticked is
    no answer. They count as boxes if an answer ticks several, if every option is positive, or if
    more than the share `seldom` tick none and no option is a `no` or a number.
    """
    unticked = asked & is_blank(answers)
    options = set(lower(answers.filter(asked & ~unticked).unique()))
    named = {value.lower() for value in as_list(source.negative)}
    grades = {value.lower() for value in as_list(source.grades)}
    if options and options <= grades and NOTHING_TICKED not in grades:
        return answers  # a scale is no set of boxes, however few answer it
    has_negative = any(re.fullmatch(r"no|false|-?[0-9.]+", option) for option in options)
    are_boxes = (
        any(AND in option for option in options)
        or NOTHING_TICKED in named
        or bool(source.options)
        or (not has_negative and unticked.sum() > seldom * int(asked.sum()))
        or (
            bool(options)
            and options <= {value.lower() for value in as_list(source.positive, options)}
        )
    )
    return answers.clone().scatter(unticked.arg_true(), NOTHING_TICKED) if are_boxes else answers
