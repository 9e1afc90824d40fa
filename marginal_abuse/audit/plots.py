"""The audit page's plots. `@plot` makes each function return a data URI of its figure."""

from typing import TYPE_CHECKING, Any

import polars as pl

from marginal_abuse.audit.agreement import Row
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
_GUIDE: dict[str, Any] = {"color": GREY, "linewidth": 0.8, "linestyle": "--", "zorder": 1}
_NAMED_RATERS = 20  # up to here, there is room for names
_FEW_RATERS = 60  # and up to here for intervals


def strictness(raters: pl.DataFrame) -> str | None:
    """Return the plot of how far above the others each judged rater votes, if that is known."""
    judged = raters.filter(pl.col("verdict") != "unclear")
    if "shift" in raters and len(rated := judged.drop_nulls("shift")):
        label, guides = "Grades above the others' on the same items", {0: "as the others"}
        return by_rater(rated.sort("shift", descending=True), "shift", "Strictness", label, guides)
    if "positive_rate" in raters and len(rated := judged.drop_nulls("others_positive_rate")):
        return _positive_rates(rated)
    return None


@plot
def by_rater(
    raters: pl.DataFrame, column: str, title: str, label: str, guides: dict[int, str]
) -> "Axes":
    """Return each rater's `column` and its interval: by name if they are few, or else by volume.

    `guides` names some values of that column, which get a dashed line.
    """
    axes = new_axes(5.6, 4, xlabel=label)
    axes.set_title(title, pad=16)
    for level, name in guides.items():
        axes.axvline(level, **_GUIDE)
        axes.text(level, 1, name, transform=axes.get_xaxis_transform(), ha="center", va="bottom")
    if len(raters) <= _NAMED_RATERS:
        heights = -pl.int_range(len(raters), eager=True)
        axes.set_yticks(heights, [shortened(name, 18) for name in raters["rater"]])
    else:
        heights = raters["n_votes"]
        _volume_axis(axes, heights)
    if len(raters) <= _FEW_RATERS:
        axes.hlines(heights, raters[f"{column}_low"], raters[f"{column}_high"], color=GREY, lw=1)
    _scatter(axes, raters, raters[column], heights)
    return legend_below(axes)


@plot
def _positive_rates(raters: pl.DataFrame) -> "Axes":
    """Return each rater's share of positive votes against the others' on the same items."""
    axes = new_axes(
        5.6,
        4,
        title="Strictness",
        xlabel="The others' positive rate on the same items, in %",
        ylabel="The rater's positive rate, in %",
    )
    _scatter(axes, raters, 100 * raters["others_positive_rate"], 100 * raters["positive_rate"])
    axes.axline((0, 0), slope=1, **_GUIDE)
    return legend_below(axes)


@plot
def accuracy(raters: pl.DataFrame, method: str) -> "Axes":
    """Return each rater's accuracy as an aggregator estimates it, against their volume."""
    # Every method gets the same scale, so that the plots can be compared.
    lowest = raters.select(pl.min_horizontal(pl.col("^accuracy_.*$").min(), 0.5)).item()
    title = method.rpartition(".")[2]
    axes = new_axes(3.7, 2.8, title=title, xlabel="Estimated accuracy", xlim=(lowest - 0.03, 1.03))
    axes.xaxis.set_major_formatter("{x:.0%}")
    _volume_axis(axes, raters["n_votes"])
    _scatter(axes, raters, raters[f"accuracy_{method}"], raters["n_votes"])
    return axes


@plot
def votes_per_item(items_by_votes: list[Row]) -> "Axes":
    """Return how many items have each number of votes."""
    sizes = pl.DataFrame(items_by_votes)
    axes = new_axes(5.6, 2.6, title="Votes per item", xlabel="Items")
    _volume_axis(axes, sizes["n_votes"])
    axes.hlines(sizes["n_votes"], 0, sizes["n_items"], linewidth=5)
    axes.locator_params(axis="x", integer=True)
    return axes


def _scatter(axes: "Axes", raters: pl.DataFrame, xs: pl.Series, ys: pl.Series) -> None:
    """Mark each rater, by their verdict."""
    for name, (colour, marker) in _MARKS.items():
        chosen = raters["flagged"] if name == "flagged" else raters["verdict"] == name
        if chosen.any():
            crowded = len(raters) > _FEW_RATERS and name not in ("suspect", "flagged")
            size, opacity = (14, 0.6) if crowded else (34, 0.9)
            x, y = xs.filter(chosen), ys.filter(chosen)
            axes.scatter(
                x, y, size, colour, marker=marker, alpha=opacity, lw=0, label=name, zorder=3
            )


def _volume_axis(axes: "Axes", n_votes: pl.Series) -> None:
    """Make the y axis one of votes, which is logarithmic if they differ widely."""
    volume = n_votes.to_numpy()
    if volume.max() > 100 * volume.min():
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter("")
    else:
        axes.set_ylim(0, 1.1 * volume.max())
        axes.locator_params(axis="y", integer=True, nbins=6)
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set_ylabel("Votes")
