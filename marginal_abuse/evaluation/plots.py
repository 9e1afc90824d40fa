"""The evaluation page's plots. `@plot` makes each function return a data URI of its figure.

The `draw_` functions draw one decision on some axes, for a plot of its own or for `panels`.
"""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from marginal_abuse.evaluation.summary import DecisionResult
from marginal_abuse.reports import (
    COLOURS,
    GREY,
    legend_below,
    new_axes,
    new_figure,
    plot,
    shortened,
)
from marginal_abuse.stats.metrics import Figures
from marginal_abuse.stats.thresholds import Target, share

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Draw = Callable[["Axes", DecisionResult, Target], None]

_CHANCE: dict[str, Any] = {"color": GREY, "linestyle": ":"}
_MARK: dict[str, Any] = {"color": "black", "markerfacecolor": "white", "markeredgewidth": 1.6}
_UNIT = {"xlim": (-0.01, 1.01), "ylim": (-0.01, 1.02)}
_N_COLUMNS = 4  # of `panels`
_TICKS = [0, 0.5, 1]
_MOST_COUNTED = 25  # with more classes, the counts do not fit in the cells
_DOUBTS = {"score": "Score near 0.5", "rater_variance": "Variance across rater heads"}


@plot
def single(decision: DecisionResult, target: Target, draw: Draw, **labels: str) -> "Axes":
    """Return one decision's plot, with its legend. `labels` are its title and axis labels."""
    axes = new_axes(5.4, 4.2, **_UNIT, **labels)
    draw(axes, decision, target)
    return legend_below(axes)


@plot
def panels(
    decisions: Sequence[DecisionResult], target: Target, draw: Draw, xlabel: str, ylabel: str
) -> "Figure":
    """Return one figure with a small plot for each decision, which `draw` fills."""
    n_rows = math.ceil(len(decisions) / _N_COLUMNS)
    height = 2.3 * n_rows + 0.3
    figure = new_figure(11, height)
    figure.set_layout_engine(None)  # fitting so many axes takes longer than drawing them
    figure.subplots_adjust(0.06, 0.5 / height, 0.99, 1 - 0.3 / height, hspace=0.3)
    for place, decision in enumerate(decisions, 1):
        axes = figure.add_subplot(n_rows, _N_COLUMNS, place, xticks=_TICKS, yticks=_TICKS, **_UNIT)
        axes.set_title(shortened(decision.name, 30), y=1)
        draw(axes, decision, target)
    figure.supxlabel(xlabel, size=9)
    figure.supylabel(ylabel, size=9)
    return figure


def draw_precision(axes: "Axes", decision: DecisionResult, target: Target) -> None:
    """Draw precision against recall, with chance, the target and the threshold's point."""
    points = decision.curves or {}
    test = decision.test
    deployed = f"At {share(target.prevalence or 0)} prevalence"
    for key, label in (("precision", "Test"), ("precision_at_prevalence", deployed)):
        if values := points[key]:
            axes.step([0, *points["recall"]], [values[0], *values], label=label)
    axes.axhline(test["n_positive"] / test["n_items"], label="Chance on test", **_CHANCE)
    if target.least:
        line = axes.axhline if target.precision else axes.axvline
        line(target.least, color=COLOURS[2], linestyle="--", label="Target")
    if (point := decision.threshold.test) and point["n_flagged"]:
        axes.plot(point["recall"], point["precision"], "o", label="Threshold", **_MARK)
        if moved := point["at_prevalence"]:
            axes.plot(point["recall"], moved["precision"], "o", **_MARK)


def draw_roc(axes: "Axes", decision: DecisionResult, _target: Target) -> None:
    """Draw the ROC curve, with chance and the threshold's point."""
    points = decision.curves or {}
    axes.plot([0, *points["false_positive_rate"]], [0, *points["recall"]], label="Test")
    axes.plot([0, 1], label="Chance", **_CHANCE)
    if point := decision.threshold.test:
        axes.plot(point["false_positive_rate"], point["recall"], "o", label="Threshold", **_MARK)


def draw_reliability(axes: "Axes", decision: DecisionResult, _target: Target) -> None:
    """Draw the share of positives against the mean score, before and after calibration."""
    axes.plot([0, 1], label="Perfect", **_CHANCE)
    for name in ("calibrated", "raw"):  # lines and dots each take the colours in turn
        counts, x, y = pl.DataFrame(decision.calibration[name]["bins"])
        axes.plot(x, y, label=name.capitalize())
        axes.scatter(x, y, 6 + 300 * counts / counts.sum(), clip_on=False)


@plot
def confusion(classes: Sequence[str], counts: list[list[int]]) -> "Axes":
    """Return a plot of `counts`, as [the raters' class, the model's], shaded within each row."""
    cells = np.array(counts)
    names = [shortened(name, 18) for name in classes]
    shares = cells / cells.sum(axis=1, keepdims=True).clip(1)
    side = np.clip(0.4 * len(names), 3.6, 10)
    axes = new_axes(side + 1.8, side, xlabel="The model's answer", ylabel="The raters' answer")
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    if len(names) <= _MOST_COUNTED:
        for (row, column), count in np.ndenumerate(cells):
            ink = "white" if shares[row, column] > 0.6 else "black" if count else GREY
            axes.text(column, row, f"{count:,}", ha="center", va="center", color=ink)
    axes.set_xticks(range(len(names)), names, rotation=40, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(names)), names)
    axes.grid(visible=False)
    return axes


@plot
def doubt(uncertainty: Figures, **labels: Any) -> "Axes":
    """Return a plot of the raters' disagreement in each fifth of the items, the surest first.

    `uncertainty` is from `raters.uncertainty`. `labels` are the title and axis labels.
    """
    axes = new_axes(5.4, 3.6, **labels)
    for name, measure in uncertainty["measures"].items():
        bins = pl.DataFrame(measure["bins"])
        axes.plot(bins["fifth"], bins["disagreement"], "o-", label=_DOUBTS[name], clip_on=False)
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter("{x:.0%}")
    return legend_below(axes)
