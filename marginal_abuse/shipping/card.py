"""A bundle's model card. It holds measured figures, and no texts, rater ids or backgrounds."""

from collections.abc import Sequence
from typing import Any

import jinja2

from marginal_abuse import __version__
from marginal_abuse.evaluation import EvaluationResult, report
from marginal_abuse.reports import Table, integer, markdown_text, number


def model_card(
    result: EvaluationResult, record: dict[str, Any], max_length: int, context: Sequence[str]
) -> str:
    """Return the card as Markdown. `record` is the manifest's record of the export."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("marginal_abuse.reports"),
        undefined=jinja2.StrictUndefined,
        finalize=_markdown,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(number=number, integer=integer)
    return environment.get_template("card.md").render(
        result=result,
        record=record,
        max_length=max_length,
        context=context,
        report=report,
        version=__version__,
    )


def _markdown(value: object) -> str:
    """Return any value that the template shows, escaped so that users' names stay text."""
    return value.markdown() if isinstance(value, Table) else markdown_text(value)
