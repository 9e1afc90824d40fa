"""One self-contained HTML page: the template engine, its number filters and the plot style.

A page extends `base.html` and may import the verdict box, cards and tables of `macros.html`.
"""

import base64
import hashlib
import io
import math
import warnings
from functools import cache
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from marginal_abuse import __version__
from marginal_abuse.files import write_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure


DASH = "–"
# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
GREY = "#8a94a0"
_INK = "#39424e"
_STYLE: dict[Any, Any] = {
    "axes.axisbelow": True,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.labelcolor": _INK,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "font.size": 9,
    "grid.color": "#e8ebef",
    "legend.frameon": False,
    "text.color": _INK,
    "text.parse_math": False,  # users' labels may hold dollar signs
    "xtick.color": _INK,
    "ytick.color": _INK,
}


def render_page(template_name: str, out: Path, **context: Any) -> None:
    """Fill a template, escaping every value, and write the page atomically."""
    write_text(out, _environment().get_template(template_name).render(**context))


def figure(width: float, height: float) -> "Figure":
    """An empty figure in the shared style; sizes are in inches, and a page is about 11 wide.

    Mathtext is off, so a logarithmic axis needs a plain formatter such as `"{x:,g}"`.
    """
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.rcsetup import cycler

    # Axes and ticks read the style when they are made, which is after this call returns.
    matplotlib.rcParams.update(_STYLE)
    matplotlib.rcParams["axes.prop_cycle"] = cycler(color=COLOURS)
    return Figure(figsize=(width, height), layout="constrained")


def embed(figure: "Figure") -> str:
    """A figure as a data URI for an <img>."""
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # A label in a script that the font lacks is drawn as boxes; the tables spell it out.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        figure.savefig(buffer, format="png", dpi=150, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def number(value: float | None, digits: int = 3) -> str:
    """`0.812`, or a dash for an undefined figure."""
    return _format(value, f"z,.{digits}f")


def signed(value: float | None, digits: int = 3) -> str:
    """`+0.012`, or a dash for an undefined figure."""
    return _format(value, f"+z,.{digits}f")


def integer(value: float | None) -> str:
    """`10,753`, or a dash for an undefined figure."""
    return _format(value, "z,.0f")


def percent(value: float | None, digits: int = 1) -> str:
    """`9.3%`, or a dash for an undefined figure."""
    return _format(value, f"z.{digits}%")


def _format(value: float | None, spec: str) -> str:
    return DASH if value is None or math.isnan(value) else format(value, spec)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: DASH if value is None else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=number, signed=signed, integer=integer, percent=percent)
    # The page's policy names this script by its hash, so that no other script can run.
    script = (resources.files(__package__) / "templates/base.js").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals.update(version=__version__, script=script, script_hash=digest)
    return environment
