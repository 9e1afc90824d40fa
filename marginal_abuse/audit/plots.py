"""The plots of the audit page."""

from typing import TYPE_CHECKING, Any

import polars as pl

from marginal_abuse.audit.results import Summary
from marginal_abuse.reports import COLOURS, GREY, new_figure, plot

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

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


def draw(summary: Summary, raters: pl.DataFrame, brief: bool) -> dict[str, Any]:
    """Return a question's plots as data URIs, by name. `accuracy` has one for each aggregator.

    A plot with nothing to show is left out. So are all but `skill` and `lean` if `brief`, for a
    page that holds many questions.
    """
    label, guides = "How closely votes follow the others'", {1: "typical", 0: "random"}
    drawn: dict[str, Any] = {"skill": _by_rater(raters, "skill", "Skill", label, guides)}
    judged = raters.filter(pl.col("verdict") != "unclear")
    if summary.kind == "binary" and len(rated := judged.drop_nulls("others_positive_rate")):
        drawn["lean"] = _positive_rates(rated)
    if summary.kind == "grades" and len(rated := judged.drop_nulls("shift")):
        label, guides = "Grades above the others' on the same items", {0: "as the others"}
        rated = rated.sort("shift", descending=True)
        drawn["lean"] = _by_rater(rated, "shift", "Strictness", label, guides)
    if not brief:
        methods = [trial.method for trial in summary.aggregators if not trial.error]
        drawn["accuracy"] = {method: _accuracy(raters, method) for method in methods}
        if len(summary.items_by_votes) > 1:
            drawn["votes"] = _votes_per_item(pl.DataFrame(summary.items_by_votes))
    return drawn


@plot
def _by_rater(
    raters: pl.DataFrame, column: str, title: str, label: str, guides: dict[int, str]
) -> "Figure":
    """Return each rater's figure and interval: by name if they are few, or else by volume."""
    figure = new_figure(5.6, 4)
    axes = figure.subplots()
    low, high = raters[f"{column}_low"], raters[f"{column}_high"]
    if len(raters) <= _NAMED_RATERS:
        rows = raters.with_row_index("row")
        for level, name in guides.items():
            axes.axvline(level, **_GUIDE)
            axes.text(
                level, 1, name, transform=axes.get_xaxis_transform(), ha="center", va="bottom"
            )
        axes.hlines(rows["row"], low, high, color=GREY)
        _scatter(axes, rows, column, "row")
        axes.set_yticks(rows["row"], [_short(name) for name in rows["rater"]])
        axes.set(xlabel=f"{label}, with a 95% interval", ylim=(len(rows) - 0.5, -0.5))
        axes.set_title(title, pad=16)
        return _with_legend(figure)
    for level, name in guides.items():
        axes.axhline(level, **_GUIDE)
        axes.text(1.01, level, name, transform=axes.get_yaxis_transform(), va="center", size=8)
    if len(raters) <= _FEW_RATERS:
        axes.vlines(raters["n_votes"], low, high, color=GREY, linewidth=0.8, alpha=0.6)
    _scatter(axes, raters, "n_votes", column)
    _volume_axis(axes, raters)
    axes.set(title=title, ylabel=label)
    return _with_legend(figure)


@plot
def _positive_rates(raters: pl.DataFrame) -> "Figure":
    """Return each rater's share of positive votes against the others' on the same items."""
    figure = new_figure(5.6, 4)
    axes = figure.subplots()
    rates = "others_positive_rate", "positive_rate"
    _scatter(axes, raters, *rates)
    top = min(1, 1.2 * raters.select(rates).to_numpy().max())
    axes.plot([0, top], [0, top], **_GUIDE)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
    axes.set(
        title="Strictness",
        xlabel="The others' positive rate on the same items",
        ylabel="The rater's positive rate",
    )
    return _with_legend(figure)


@plot
def _accuracy(raters: pl.DataFrame, method: str) -> "Figure":
    """Return each rater's accuracy as an aggregator estimates it, against their volume."""
    figure = new_figure(3.7, 2.8)
    axes = figure.subplots()
    _scatter(axes, raters, "n_votes", f"accuracy_{method}")
    _volume_axis(axes, raters)
    # Every method gets the same scale, so that the plots can be compared.
    lowest = raters.select(pl.min_horizontal(pl.col("^accuracy_.*$").min(), 0.5)).item()
    axes.set(
        title=method.rpartition(".")[2], ylabel="Estimated accuracy", ylim=(lowest - 0.03, 1.03)
    )
    axes.yaxis.set_major_formatter("{x:.0%}")
    return figure


@plot
def _votes_per_item(sizes: pl.DataFrame) -> "Figure":
    """Return how many items have each number of votes."""
    figure = new_figure(5.6, 2.6)
    axes = figure.subplots()
    if sizes["n_votes"][-1] > 50:
        axes.vlines(sizes["n_votes"], 0, sizes["n_items"], linewidth=3)
        _volume_axis(axes, sizes)
    else:
        axes.bar(sizes["n_votes"], sizes["n_items"])
    axes.locator_params(axis="y" if axes.get_xscale() == "log" else "both", integer=True)
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set(title="Votes per item", xlabel="Votes", ylabel="Items")
    return figure


def _scatter(axes: "Axes", raters: pl.DataFrame, x: str, y: str) -> None:
    """Mark each rater, by their verdict."""
    for name, (colour, marker) in _MARKS.items():
        chosen = pl.col("flagged") if name == "flagged" else pl.col("verdict") == name
        if len(some := raters.filter(chosen)):
            crowded = len(raters) > _FEW_RATERS and name not in ("suspect", "flagged")
            size, opacity = (14, 0.6) if crowded else (34, 0.9)
            xs, ys = some.select(x, y).to_numpy().T
            axes.scatter(
                xs, ys, s=size, c=colour, marker=marker, alpha=opacity, lw=0, label=name, zorder=3
            )


def _with_legend(figure: "Figure") -> "Figure":
    figure.legend(loc="outside lower center", ncols=6, columnspacing=0.8, handletextpad=0.1)
    return figure


def _short(name: str) -> str:
    name = "".join(letter if letter.isprintable() else " " for letter in name)
    return name if len(name) <= 18 else f"{name[:10]}…{name[-7:]}"


def _volume_axis(axes: "Axes", table: pl.DataFrame) -> None:
    """Make the x axis one of votes, which is logarithmic if they differ widely."""
    volume = table["n_votes"].to_numpy()
    if volume.max() > 20 * volume.min():
        axes.set_xscale("log")
        axes.xaxis.set_minor_formatter("")
    else:
        axes.set_xlim(0, 1.1 * volume.max())
        axes.locator_params(axis="x", integer=True, nbins=6)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set_xlabel("Votes")
