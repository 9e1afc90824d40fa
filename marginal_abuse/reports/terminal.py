"""Tables and lines on standard output, in which users' text stays text."""

import re
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from marginal_abuse.reports.page import DASH
from marginal_abuse.text import CONTROL

_NUMERIC = re.compile(rf"[-+<\[(]?\s?\d[\d\s.,%±()\[\]+\-–e]*|{DASH}|")


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table. None is a dash, a float has three decimals, and numbers align right."""
    cells = [[_cell(value) for value in row] for row in rows]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for position, name in enumerate(header):
        numeric = all(_NUMERIC.fullmatch(row[position].plain) for row in cells)
        table.add_column(_cell(name), justify="right" if numeric else "left", overflow="fold")
    for row in cells:
        table.add_row(*row)
    print_text(title, style="bold")
    console = _console()
    console.print(table)
    console.print()


def print_text(text: str = "", style: str = "") -> None:
    """Print one line, in a rich style such as `bold`."""
    _console().print(Text(_cell(text).plain, style=style), soft_wrap=True)


def _cell(value: object) -> Text:
    if value is None:
        value = DASH
    elif isinstance(value, float):
        value = f"{value:.3f}"
    elif isinstance(value, int) and not isinstance(value, bool):
        value = f"{value:,}"
    text = CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(value))
    encoding = sys.stdout.encoding or "utf-8"
    if not DASH.encode(encoding, "ignore"):
        text = text.replace(DASH, "-")
    return Text(text.encode(encoding, "backslashreplace").decode(encoding))


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # the command line gives this its own exit status


def _console() -> Console:
    # A file or a pipe has no width to fit, so its rows stay on one line each.
    return _Console(width=None if sys.stdout.isatty() else 240)
