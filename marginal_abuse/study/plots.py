"""A study's plots: each method's gain, and its figures along an axis.

An axis is a setting that the study varies, and a cell is one data set with one value on each axis.
`@plot` turns the figure that a function returns into the data URI of a PNG.
"""

from collections import defaultdict
from typing import TYPE_CHECKING

from marginal_abuse.reports import COLOURS, GREY, new_figure, plot, shortened
from marginal_abuse.study.comparison import Comparison, MethodScores
from marginal_abuse.study.config import METRICS
from marginal_abuse.study.plan import cell_label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MARKERS = "os^Dv<>PX"


@plot
def forest(scores: MethodScores) -> "Figure":
    """Return a plot of each method's gain over the baseline, with its interval, in two metrics."""
    study, figure = scores.cell.study, new_figure(11, 1.1 + 0.25 * len(scores.gains))
    labels = {method: shortened(method, 40) for method in scores.gains}
    if scores.verdict.recommended in labels:
        labels[scores.verdict.recommended] += " (recommended)"
    panels = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])
    for axes, metric in zip(panels, study.shown_metrics, strict=True):
        for position, gains in enumerate(scores.gains.values()):
            gain, colour = gains[metric], GREY
            if gain.low is not None and gain.high is not None:
                colour = COLOURS[2] if gain.low > 0 else COLOURS[1] if gain.high < 0 else GREY
                axes.hlines(position, gain.low, gain.high, colour, linewidth=2.5)
            axes.plot(gain.value, position, "o", color=colour, markeredgecolor="black")
        axes.axvline(0, color="black", linewidth=1)
        axes.locator_params("x", nbins=7)
        reach = max(map(abs, axes.get_xlim()))
        axes.set_yticks(range(len(labels)), labels.values())
        axes.set(
            xlim=(-reach, reach),
            ylim=(len(labels) - 0.4, -0.6),
            xlabel=f"←  worse than {shortened(study.baseline, 40)}        better  →",
            title=f"Gain in {METRICS[metric]}",
        )
    return figure


def along_longest_axis(comparisons: list[Comparison]) -> dict[str, str]:
    """Return plots of the methods' test figures along the axis that has most values.

    There is one for each data set and combination of the other axes' values. The key is a label
    such as `tickets, data.soft=true`, and the value is the data URI of a PNG.
    """
    axes, lines = comparisons[0].study.axes, defaultdict(list)
    longest = max(axes, key=lambda axis: len(axes[axis]))
    for comparison in comparisons:
        others = {axis: comparison.cell.axes[axis] for axis in axes if axis != longest}
        lines[cell_label(comparison.cell.data.name, others)].append(comparison.vote)
    return {label: _curves(cells, longest) for label, cells in lines.items()}


@plot
def _curves(cells: list[MethodScores], axis: str) -> "Figure":
    """Return a plot of each method's test figures in some cells that differ in one axis."""
    methods, figure = cells[0].cell.study.methods, new_figure(11, 3.6)
    ticks = [shortened(scores.cell.axes[axis], 40) for scores in cells]
    for axes, metric in zip(figure.subplots(1, 3), METRICS, strict=True):
        for number, method in enumerate(methods):
            shift = 0.2 * ((number + 0.5) / len(methods) - 0.5)  # keeps the error bars apart
            points = {
                position + shift: scores.test[method][metric]
                for position, scores in enumerate(cells)
                if method in scores.test
            }
            axes.errorbar(
                list(points),
                [point.mean for point in points.values()],
                [point.sd or 0 for point in points.values()],
                color=COLOURS[number % len(COLOURS)] if number else "black",
                marker=_MARKERS[number % len(_MARKERS)],
                markersize=4,
                elinewidth=0.8,
                label=shortened(method, 40),
            )
        axes.set_xticks(range(len(ticks)), ticks)
        axes.set(xlabel=axis, title=f"Test {METRICS[metric]}")
    figure.legend(handles=axes.containers, loc="outside right center")
    return figure
