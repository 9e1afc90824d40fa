# SHIM
import re
from collections.abc import Iterable, Sequence

from marginal_abuse.reports.elements import DASH, Table
from marginal_abuse.reports.elements import print_text as print_text  # SHIM

_NUMERIC = re.compile(rf"[-+<\[(]?\s?\d[\d\s.,%±()\[\]+\-–e]*|{DASH}|")


def print_table(
    title: str, header: Sequence[str], rows: Iterable[Sequence[object]]
) -> None:  # SHIM
    """Use `Table(title, header, rows).show()`, with `#` before the names of figures."""
    cells = Table(title, header, list(rows)).cells
    marked = [
        f"#{name}" if all(_NUMERIC.fullmatch(row[i].text) for row in cells) else name
        for i, name in enumerate(header)
    ]
    Table(title, marked, cells).show()
