"""Self-contained HTML pages, and the plots in them.

A page extends `base.html` and may import the findings, cards and tables of `macros.html`.
matplotlib is imported only when a plot is drawn.
"""

import base64
import hashlib
import io
import warnings
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec

import jinja2

from marginal_abuse import __version__
from marginal_abuse.errors import counted
from marginal_abuse.files import write_text
from marginal_abuse.reports.elements import DASH, integer, number, percent, signed

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_P = ParamSpec("_P")

# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
GREY = "#8a94a0"
_TEMPLATES = Path(__file__).with_name("templates")


def render_page(template_name: str, out: Path, **context: Any) -> None:
    """Fill a template, escaping every value, and write the page atomically."""
    write_text(out, page_environment().get_template(template_name).render(**context))


def plot(draw: Callable[_P, "Axes | Figure"]) -> Callable[_P, str]:
    """Decorate a function that returns `new_axes` or a `new_figure`, to return a data URI instead.

    The shared style holds only while it runs, and the caller's own style has no effect on it.
    Mathtext is off, so a logarithmic axis needs a plain formatter such as `"{x:,g}"`.
    """

    @wraps(draw)
    def embedded(*args: _P.args, **kwargs: _P.kwargs) -> str:
        """Return the drawn figure as the data URI of a PNG."""
        import matplotlib.style

        png = io.BytesIO()
        with (
            matplotlib.style.context(["default", _TEMPLATES / "plots.mplstyle"]),
            warnings.catch_warnings(),
        ):
            # A label in a script that the font lacks is drawn as boxes; the tables spell it out.
            warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
            figure: Any = draw(*args, **kwargs).figure
            figure.savefig(png, format="png", dpi=150, metadata={"Software": None})
        return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()

    return embedded


def new_figure(width: float, height: float) -> "Figure":
    """Return an empty figure for a `plot`. Sizes are in inches, and a page is about 11 wide."""
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def new_axes(width: float, height: float, **settings: Any) -> "Axes":
    """Return the only axes of a `new_figure`, with settings such as `title` and `xlabel`."""
    return new_figure(width, height).add_subplot(**settings)


def legend_below(axes: "Axes") -> "Axes":
    """Return the axes with their legend in a row below them."""
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=6, columnspacing=0.8)
    return axes


@cache
def page_environment() -> jinja2.Environment:
    """Return the Jinja environment of `templates/`, with the filters and values of every page."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: DASH if value is None else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=number, signed=signed, integer=integer, percent=percent, counted=counted
    )
    # The page's policy names this script by its hash, so that no other script can run.
    script = (_TEMPLATES / "base.js").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals.update(version=__version__, script=script, script_hash=digest)
    return environment
