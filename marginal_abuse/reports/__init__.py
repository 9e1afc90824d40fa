"""Findings and tables, and how they are shown: on a page, on a terminal, as Markdown or LaTeX.

This package knows no result. Each package that reports words its own, in its `report.py`.
"""

from marginal_abuse.errors import counted
from marginal_abuse.reports.elements import (
    Cell,
    Finding,
    Table,
    integer,
    markdown_text,
    number,
    percent,
    print_findings,
    print_parts,
    print_text,
    shortened,
    signed,
    titled,
)
from marginal_abuse.reports.page import (
    COLOURS,
    GREY,
    legend_below,
    new_axes,
    new_figure,
    plot,
    render_page,
)

__all__ = [
    "COLOURS",
    "GREY",
    "Cell",
    "Finding",
    "Table",
    "counted",
    "integer",
    "legend_below",
    "markdown_text",
    "new_axes",
    "new_figure",
    "number",
    "percent",
    "plot",
    "print_findings",
    "print_parts",
    "print_text",
    "render_page",
    "shortened",
    "signed",
    "titled",
]
