"""What every report is made of: figures as text, findings and tables.

Each can be printed on a terminal, and a table can be written as Markdown or LaTeX. The macros
`findings` and `show` of `templates/macros.html` put them on a page. All of these escape what
they are given, so pass users' text as it is.
"""

import math
import re
import sys
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from typing import Literal, NamedTuple, Self

import rich.box
import rich.console
import rich.table
import rich.text

from marginal_abuse.text import CONTROL

DASH = "–"
Level = Literal["problem", "note", "good"]

# An underscore within a word is not emphasis, and names read better with it unescaped.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&!#~$]|(?<![^\W_])_|_(?![^\W_])")
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # or `\\` would take them as its own
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    DASH: "--",
}


def number(value: float | None, digits: int = 3) -> str:
    """Return `0.812`, or a dash for an undefined figure."""
    return _format(value, f"z,.{digits}f")


def signed(value: float | None, digits: int = 3) -> str:
    """Return `+0.012`, or a dash for an undefined figure."""
    return _format(value, f"+z,.{digits}f")


def integer(value: float | None) -> str:
    """Return `10,753`, or a dash for an undefined figure."""
    return _format(value, "z,.0f")


def percent(value: float | None, digits: int = 1) -> str:
    """Return `9.3%`, or a dash for an undefined figure."""
    return _format(value, f"z.{digits}%")


def shortened(name: str, most: int) -> str:
    """Return a name on one line and without its middle, if it has more than `most` characters."""
    name = _one_line(name)
    return name if len(name) <= most else f"{name[: most // 2]}…{name[-(most // 2) :]}"


def titled(name: str, text: str) -> str:
    """Return `name: text`, or only the text if its question or decision has no name."""
    return f"{name}: {text}" if name else text


def _format(value: float | None, spec: str) -> str:
    """Return the value in this format, or a dash if it is None or NaN."""
    return DASH if value is None or math.isnan(value) else format(value, spec)


class Finding(NamedTuple):
    """One thing that a report tells its reader.

    Attributes:
        level: How much it matters.
        headline: The finding in a few words, with no full stop.
        detail: Its figures, and what to do about it, in whole sentences.
        topic: What it is about, as a key for programs, such as `agreement`.
    """

    level: Level
    headline: str
    detail: str = ""
    topic: str = ""

    def __str__(self) -> str:
        return f"{self.headline}. {self.detail}".rstrip()


class Cell(NamedTuple):
    """A table's cell that is more than a value.

    Attributes:
        text: What it shows.
        interval: Such as `0.7 to 0.9`. A page sets it under the text, and the rest in brackets.
        badge: On a page, shows the text as a badge in this tone: good, warn, bad, plain or info.
        hidden: On a page, the text stays closed until it is opened, since it may be abusive.
        link: On a page, what the text links to, such as `#decision-2`. Never a user's text.
    """

    text: str
    interval: str = ""
    badge: str = ""
    hidden: bool = False
    link: str = ""

    def __str__(self) -> str:
        return f"{self.text} ({self.interval})" if self.interval else self.text


@dataclass(frozen=True)
class Table:
    """A table that is laid out once, for a page, a terminal, Markdown and LaTeX.

    Attributes:
        title: Its heading.
        header: The columns' names. That of a column of figures starts with `#`, which is not shown.
        rows: A cell is a `Cell`, a string, None (a dash), an int (`1,234`) or a float (`0.123`).
        note: How to read it. A terminal leaves this out.
        highlight: The index of a row that a page sets apart, such as -1 for a mean at the end.
    """

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    note: str = ""
    highlight: int | None = None

    @classmethod
    def of(cls, title: str, records: Iterable[Mapping[str, object]], note: str = "") -> Self:
        """Return a table of records that map each column's name to a cell. A gap is a dash."""
        records = list(records)
        header = list({name: None for record in records for name in record})
        return cls(title, header, [[*map(record.get, header)] for record in records], note)

    @classmethod
    def formatted(
        cls,
        title: str,
        rows: Iterable[Mapping[str, object]],
        columns: Mapping[str, str | Sequence[str]],
    ) -> Self:
        """Return a table whose `columns` map each name to a format, which each row fills in.

        A format is a string such as `{n_right:,} of {n:,}`, or a pair of them, for a cell's text
        and its interval. A cell is a dash if its row lacks a value or has None for it, and a
        column of nothing but dashes is left out.
        """
        cells = [[_filled(form, row) for form in columns.values()] for row in rows]
        return cls(title, list(columns), cells).without_empty()

    def about(self, name: str) -> Self:
        """Return the table with the name of its question or decision, if any, before its title."""
        return replace(self, title=titled(name, self.title))

    @property
    def names(self) -> list[str]:
        """The columns' names, as they are shown."""
        return [name.removeprefix("#") for name in self.header]

    @property
    def cells(self) -> list[Sequence[Cell]]:
        """The rows, with each value as a `Cell`."""
        return [[*map(_cell, row)] for row in self.rows]

    def only(self, names: Container[str]) -> Self:
        """Return the table with only the columns of these names, which have no `#`."""
        keep = [name in names for name in self.names]
        rows = [list(compress(row, keep)) for row in self.rows]
        return replace(self, header=list(compress(self.header, keep)), rows=rows)

    def without(self, names: Iterable[str]) -> Self:
        """Return the table without the columns of these names, which have no `#`."""
        return self.only(set(self.names).difference(names))

    def without_empty(self) -> Self:
        """Return the table without the columns that hold only dashes."""
        columns = zip(self.names, *self.cells, strict=True)
        return self.without(name for name, *cells in columns if set(map(str, cells)) <= {DASH})

    def show(self, intervals: Container[str] | None = None) -> None:
        """Print the table. `intervals` names the columns that keep theirs; by default all do."""
        table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for marked, name in zip(self.header, self.names, strict=True):
            table.add_column(
                _inert(name), justify="left" if marked == name else "right", overflow="fold"
            )
        for row in self.cells:
            table.add_row(
                *(
                    _inert(str(cell) if intervals is None or name in intervals else cell.text)
                    for name, cell in zip(self.names, row, strict=True)
                )
            )
        print_text(self.title, style="bold")
        _console().print(table)
        print_text()

    def markdown(self) -> str:
        """Return the header and the rows as a Markdown table, with no title or note."""
        header, *rows = ([*map(markdown_text, row)] for row in (self.names, *self.cells))
        rule = ["---:" if name.startswith("#") else "---" for name in self.header]
        return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))

    def latex(self) -> str:
        """Return a `table` float, which needs the booktabs package."""
        align = "".join("r" if name.startswith("#") else "l" for name in self.header)
        head, *body = (" & ".join(map(_latex, row)) + r" \\" for row in (self.names, *self.cells))
        rows = "\n".join(body)
        return rf"""\begin{{table}}
\caption{{{_latex(self.title)}. {_latex(self.note)}}}
\centering
\begin{{tabular}}{{{align}}}
\toprule
{head}
\midrule
{rows}
\bottomrule
\end{{tabular}}
\end{{table}}
"""


def _cell(value: object) -> Cell:
    """Return a table's value as a `Cell`, with a number in its usual format."""
    if isinstance(value, Cell):
        return value
    if value is None or isinstance(value, float):
        return Cell(number(value))
    return Cell(integer(value) if type(value) is int else str(value))


def _filled(form: str | Sequence[str], row: Mapping[str, object]) -> Cell:
    """Return a cell with the row's values in `form`: a format, or those of text and interval.

    A value that is missing or None makes the text a dash, or leaves the interval out.
    """
    known = {key: value for key, value in row.items() if value is not None}
    cell = Cell(DASH)
    text, interval = (form, "") if isinstance(form, str) else form
    with suppress(KeyError):
        cell = Cell(text.format_map(known))
        cell = Cell(cell.text, interval.format_map(known))
    return cell


def markdown_text(value: object) -> str:
    """Return the value on one line, escaped so that Markdown shows it as it is."""
    return _MARKDOWN.sub(r"\\\g<0>", _one_line(value))


def _latex(value: object) -> str:
    """Return the value on one line, escaped so that LaTeX runs no command in it."""
    return _one_line(value).translate(str.maketrans(_LATEX))


def _one_line(value: object) -> str:
    """Return the value as text, with each run of spaces or control characters as one space."""
    return " ".join(CONTROL.sub(" ", str(value)).split())


def print_text(text: str = "", style: str = "") -> None:
    """Print one line on standard output, in a rich style such as `bold`."""
    _console().print(_inert(text, style), soft_wrap=True)


def print_parts(*parts: Table | Finding | str) -> None:
    """Print tables, findings and lines. A finding is a bold headline above its detail."""
    for part in parts:
        if isinstance(part, Table):
            part.show()
        elif isinstance(part, Finding):
            print_text(part.headline, style="bold")
            if part.detail:
                print_text(part.detail)
            print_text()
        else:
            print_text(part)


def print_findings(findings: Iterable[Finding]) -> None:
    """Print each finding on a line, with a mark that makes problems stand out."""
    for finding in findings:
        if finding.level == "problem":
            print_text(f"! {finding}", style="yellow")
        else:
            print_text(f"- {finding}")
    print_text()


def _inert(text: str, style: str = "") -> rich.text.Text:
    """Return text that a terminal shows and does not obey, in characters that it can encode."""
    text = CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"
    if not DASH.encode(encoding, "ignore"):
        text = text.replace(DASH, "-")
    return rich.text.Text(text.encode(encoding, "backslashreplace").decode(encoding), style)


class _Console(rich.console.Console):
    """A console that raises on a broken pipe, where rich's would exit."""

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # the command line gives this its own exit status


def _console() -> rich.console.Console:
    """Return standard output. A file or a pipe has no width, so its rows stay on one line."""
    return _Console(width=None if sys.stdout.isatty() else 240)
