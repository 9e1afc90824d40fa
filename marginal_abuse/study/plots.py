"""A study's plots: each method's gain, and its figures along an axis."""

from collections import defaultdict
from itertools import cycle
from typing import TYPE_CHECKING

from marginal_abuse.reports import COLOURS, GREY, new_figure, plot, shortened
from marginal_abuse.study.comparison import Comparison, MethodScores
from marginal_abuse.study.config import METRICS
from marginal_abuse.study.plan import cell_label

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@plot
def forest(scores: MethodScores) -> "Figure":
    """Return a plot of each method's gain over the baseline, with its interval, in two metrics."""
    study = scores.cell.study
    figure = new_figure(11, 1.1 + 0.25 * len(scores.gains))
    labels = [shortened(method, 40) for method in scores.gains]
    for axes, metric in zip(figure.subplots(1, 2, sharey=True), study.shown_metrics, strict=True):
        for position, gains in enumerate(scores.gains.values()):
            gain = gains[metric]
            colour = GREY
            if gain.low is not None and gain.high is not None:
                colour = COLOURS[2] if gain.low > 0 else COLOURS[1] if gain.high < 0 else GREY
                axes.hlines(position, gain.low, gain.high, colour, linewidth=2.5)
            axes.plot(gain.value, position, "o", color=colour, markeredgecolor="black")
        axes.axvline(0, color="black", linewidth=1)
        axes.locator_params("x", nbins=7)
        reach = max(map(abs, axes.get_xlim()))
        axes.set_yticks(range(len(labels)), labels)
        axes.set(
            xlim=(-reach, reach),
            ylim=(len(labels) - 0.4, -0.6),
            xlabel=f"←  worse than {shortened(study.baseline, 40)}        better  →",
            title=f"Gain in {METRICS[metric]}",
        )
    return figure


def along_longest_axis(comparisons: list[Comparison]) -> dict[str, str]:
    """Return a plot along the axis with most values, for each setting of the rest, by its label."""
    axes = comparisons[0].study.axes
    lines = defaultdict(list)
    longest = max(axes, key=lambda axis: len(axes[axis]))
    for each in comparisons:
        others = {axis: each.cell.axes[axis] for axis in axes if axis != longest}
        lines[cell_label(each.cell.data.name, others)].append(each.vote)
    return {label: _curves(cells, longest) for label, cells in lines.items()}


@plot
def _curves(cells: list[MethodScores], axis: str) -> "Figure":
    """Return a plot of each method's test figure in some cells that differ in one axis."""
    study = cells[0].cell.study
    figure = new_figure(11, 3.6)
    axes = figure.add_subplot(xlabel=axis, title=f"Test {METRICS[study.metric]}")
    for method, marker in zip(study.methods, cycle("os^Dv<>PX")):
        points = {
            position: scores.test[method][study.metric]
            for position, scores in enumerate(cells)
            if method in scores.test
        }
        axes.errorbar(
            list(points),
            [point.mean for point in points.values()],
            [point.sd or 0 for point in points.values()],
            marker=marker,
            capsize=3,
            label=shortened(method, 40),
        )
    axes.set_xticks(range(len(cells)), [shortened(each.cell.axes[axis], 40) for each in cells])
    figure.legend(loc="outside right center")
    return figure
