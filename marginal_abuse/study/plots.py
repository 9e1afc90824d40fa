"""A study's plots: each method's gain, and its figures along an axis."""

import textwrap
from typing import TYPE_CHECKING

from marginal_abuse.reports import COLOURS, GREY, new_figure, plot
from marginal_abuse.study.comparison import Comparison
from marginal_abuse.study.config import METRICS, spell

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MARKERS = "os^Dv<>PX"


@plot
def forest(comparison: Comparison, metrics: list[str]) -> "Figure":
    """Return a plot of each method's gain over the baseline, with its interval, in two metrics."""
    scores = comparison.deciding
    notes = " on gold items" if scores is comparison.gold else ""
    if comparison.frozen:
        notes += " (frozen preview)"
    figure = new_figure(11, 1.1 + 0.25 * len(scores.gains))
    panels = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])
    for axes, metric in zip(panels, metrics, strict=True):
        for position, gain in enumerate(gains[metric] for gains in scores.gains.values()):
            colour = GREY
            if gain.low is not None and gain.high is not None:
                colour = COLOURS[2] if gain.low > 0 else COLOURS[1] if gain.high < 0 else GREY
                axes.hlines(position, gain.low, gain.high, color=colour, linewidth=2.5)
            axes.plot(gain.value, position, "o", color=colour, markeredgecolor="black")
        axes.axvline(0, color="black", linewidth=1)
        axes.locator_params(axis="x", nbins=7)
        reach = max(map(abs, axes.get_xlim()))
        axes.set(
            xlim=(-reach, reach),
            ylim=(len(scores.gains) - 0.4, -0.6),
            xlabel=f"←  worse than {_short(scores.evidence.baseline)}        better  →",
            title=f"Gain in {METRICS[metric]}{notes}",
        )
    labels = [
        f"{_short(method)} (recommended)"
        if method == scores.verdict.recommended
        else _short(method)
        for method in scores.gains
    ]
    panels[0].set_yticks(range(len(labels)), labels)
    return figure


@plot
def curves(comparisons: list[Comparison], axis: str) -> "Figure":
    """Return a plot of each method's test figures in some cells that differ in one axis."""
    methods = [method.name for method in comparisons[0].cell.study.methods]
    ticks = [_short(spell(each.cell.axes[axis])) for each in comparisons]
    figure = new_figure(11, 3.6)
    for axes, (metric, name) in zip(figure.subplots(1, 3), METRICS.items(), strict=True):
        for number, method in enumerate(methods):
            shift = 0.2 * ((number + 0.5) / len(methods) - 0.5)  # keeps the error bars apart
            points = {
                position + shift: each.vote.test[method][metric]
                for position, each in enumerate(comparisons)
                if method in each.runs
            }
            axes.errorbar(
                list(points),
                [point.mean for point in points.values()],
                [point.sd or 0 for point in points.values()],
                color=COLOURS[number % len(COLOURS)] if number else "black",
                marker=_MARKERS[number % len(_MARKERS)],
                markersize=4,
                elinewidth=0.8,
            )
        axes.set_xticks(range(len(ticks)), ticks)
        axes.set(xlabel=axis, title=f"Test {name}")
    figure.legend(axes.containers, map(_short, methods), loc="outside right center")
    return figure


def _short(label: str) -> str:
    return label if len(label) <= 40 else textwrap.wrap(label, 39)[0] + "…"
