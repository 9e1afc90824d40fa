"""The audit page's plots, each of which has a mark for each rater. They are data URIs."""

from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from marginal_abuse.reports import COLOURS, GREY, legend_below, new_axes, plot, shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Shape repeats colour, for readers who cannot tell the colours apart. The last is drawn on top.
_MARKS = {
    "unclear": (GREY, "o"),
    "consistent": (COLOURS[0], "o"),
    "strict": (COLOURS[2], "^"),
    "lenient": (COLOURS[3], "v"),
    "suspect": (COLOURS[4], "D"),
    "flagged": (COLOURS[1], "X"),
}
_NAMED_RATERS = 20  # up to here, there is room for names
_FEW_RATERS = 60  # and up to here for intervals


def strictness(raters: pl.DataFrame) -> str | None:
    """Return the plot of how far above the others each judged rater votes, or None if unknown.

    `raters` is from `rater_table`.
    """
    label = "Grades above the others' on the same items"
    if "positive_rate" in raters:
        label = "Positive rate above the others' on the same items, in points"
        gaps = raters["positive_rate"] - raters["others_positive_rate"]
        raters = raters.with_columns(shift=100 * gaps)
    if "shift" not in raters:  # classes have no order
        return None
    rated = raters.filter(pl.col("verdict") != "unclear").drop_nulls("shift")
    if rated.is_empty():
        return None
    rated = rated.sort("shift", descending=True)
    return by_rater(rated, "shift", "Strictness", label, {0: "as the others"})


@plot
def by_rater(
    raters: pl.DataFrame, column: str, title: str, label: str, guides: dict[float, str]
) -> "Axes":
    """Return a plot of each rater's `column` and any interval, marked by their verdict.

    `raters` is from `rater_table`. The y axis has their names if they are few, or else their
    numbers of votes. `label` is that of the x axis. `guides` names some values on it, which get a
    dashed line.
    """
    axes = new_axes(5.6, 4, xlabel=label)
    axes.set_title(title, pad=16)
    for level, name in guides.items():
        axes.axvline(level, color=GREY, lw=0.8, ls="--", zorder=1)
        axes.text(level, 1, name, transform=axes.get_xaxis_transform(), ha="center", va="bottom")
    heights = raters["n_votes"].to_numpy()
    if len(raters) <= _NAMED_RATERS:
        heights = -np.arange(len(raters))
        axes.set_yticks(heights, [shortened(name, 18) for name in raters["rater"]])
    else:
        _volume_axis(axes, heights)
    many = len(raters) > _FEW_RATERS
    if not many and f"{column}_low" in raters:
        axes.hlines(heights, raters[f"{column}_low"], raters[f"{column}_high"], color=GREY, lw=1)
    for name, (colour, marker) in _MARKS.items():
        chosen = raters["flagged"] if name == "flagged" else raters["verdict"] == name
        if chosen.any():
            size, opacity = (14, 0.6) if many and name not in ("suspect", "flagged") else (34, 0.9)
            x = raters[column].filter(chosen)
            y = heights[chosen.to_numpy()]
            axes.scatter(
                x, y, size, colour, marker=marker, alpha=opacity, lw=0, label=name, zorder=3
            )
    return legend_below(axes)


def _volume_axis(axes: "Axes", volume: np.ndarray) -> None:
    """Make the y axis one of votes, which is logarithmic if they differ widely."""
    if volume.max() > 100 * volume.min():
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter("")
    else:
        axes.set_ylim(0, 1.1 * volume.max())
        axes.locator_params(axis="y", integer=True, nbins=6)
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set_ylabel("Votes")
