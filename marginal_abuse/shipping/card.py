"""Fill the templates of a bundle's README files: the model card, and the standard model's."""

from typing import Any

import jinja2

from marginal_abuse import __version__
from marginal_abuse.evaluation import report
from marginal_abuse.reports import Table, integer, markdown_text, number


def render_markdown(template: str, **values: Any) -> str:
    """Return one of the templates in `reports` as Markdown. Give it no texts or raters' ids."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("marginal_abuse.reports"),
        undefined=jinja2.StrictUndefined,
        finalize=_markdown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=number, integer=integer)
    return environment.get_template(template).render(values, report=report, version=__version__)


def _markdown(value: object) -> object:
    """Return any value that a template shows, escaped so that users' names stay text."""
    if hasattr(value, "__html__"):  # JSON from the filter `tojson`, for a code block
        return value
    return value.markdown() if isinstance(value, Table) else markdown_text(value)
