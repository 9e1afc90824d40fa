"""The evaluation page's plots. `@plot` makes each function return a data URI of its figure."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from marginal_abuse.evaluation.summary import DecisionResult, Figures
from marginal_abuse.reports import COLOURS, GREY, new_figure, plot
from marginal_abuse.stats.thresholds import Target, share

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


_CHANCE: dict[str, Any] = {"color": GREY, "linestyle": ":", "linewidth": 1.2}
_MARK: dict[str, Any] = {"color": "black", "markerfacecolor": "white", "markeredgewidth": 1.6}
_UNIT = {"xlim": (-0.01, 1.01), "ylim": (-0.01, 1.02)}
_MOST_COUNTED = 25  # with more classes, the counts do not fit in the cells
_DOUBTS = {"score": "Score near 0.5", "rater_variance": "Variance across rater heads"}


@plot
def curves(decision: DecisionResult, target: Target) -> "Figure":
    """Return the PR and ROC curves on test, with the target and the threshold's point."""
    points, figure = decision.curves or {}, new_figure(11, 4.2)
    pr, roc = figure.subplots(1, 2)
    draw_precision(pr, decision, target)
    roc.plot([0, *points["false_positive_rate"]], [0, *points["recall"]], label="Test")
    roc.plot([0, 1], [0, 1], label="Chance", **_CHANCE)
    if (point := decision.threshold.test) and point["n_flagged"]:
        roc.plot(point["false_positive_rate"], point["recall"], "o", label="Threshold", **_MARK)
    _unit_square(pr, "Precision against recall", "Recall", "Precision")
    _unit_square(roc, "ROC curve", "False-positive rate", "Recall")
    return figure


@plot
def reliability(decision: DecisionResult, target: Target) -> "Figure":
    """Return the share of positives against the mean score, before and after calibration."""
    figure = new_figure(5.4, 4.2)
    axes = figure.subplots()
    draw_reliability(axes, decision, target)
    _unit_square(axes, "Reliability on test", "Mean score", "Share of items that are positive")
    return figure


@plot
def panels(
    decisions: Sequence[DecisionResult],
    target: Target,
    draw: Callable[..., None],
    xlabel: str,
    ylabel: str,
) -> "Figure":
    """Return a small plot for each decision, by `draw_precision` or `draw_reliability`."""
    n_columns = min(max(len(decisions), 3), 4)
    n_rows = math.ceil(len(decisions) / n_columns)
    height = 2.3 * n_rows + 0.3
    figure = new_figure(11, height)
    figure.set_layout_engine("none")  # fitting so many axes takes longer than drawing them
    grid = figure.add_gridspec(n_rows, n_columns, wspace=0.16, hspace=0.3, left=0.06, right=0.99)
    grid.update(top=1 - 0.3 / height, bottom=0.5 / height)
    for place, decision in enumerate(decisions):
        axes = figure.add_subplot(grid[place])
        draw(axes, decision, target)
        axes.set(xticks=[0, 0.5, 1], yticks=[0, 0.5, 1], **_UNIT)
        axes.set_title(_short(decision.name, 30), y=1)
        axes.set_xlabel(xlabel if place + n_columns >= len(decisions) else "")
        axes.set_ylabel("" if place % n_columns else ylabel)
    return figure


@plot
def confusion(classes: Sequence[str], counts: list[list[int]]) -> "Figure":
    """Return the items by the raters' class and the predicted one, shaded within each row."""
    cells, names = np.array(counts), [_short(name, 18) for name in classes]
    shares = cells / np.maximum(cells.sum(axis=1, keepdims=True), 1)
    side = min(max(3.6, 0.4 * len(names)), 10)
    figure = new_figure(side + 1.8, side)
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (row, column), count in np.ndenumerate(cells) if len(names) <= _MOST_COUNTED else ():
        ink = "white" if shares[row, column] > 0.6 else "black" if count else GREY
        axes.text(column, row, f"{count:,}", ha="center", va="center", color=ink)
    slant: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
    crowded = len(names) * max(map(len, names)) > 45
    axes.set_xticks(range(len(names)), names, **(slant if crowded else {}))
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="The model's answer", ylabel="The raters' answer")
    axes.grid(visible=False)
    return figure


def draw_precision(axes: "Axes", decision: DecisionResult, target: Target) -> None:
    """Draw precision against recall, with chance, the target and the threshold's point."""
    points, test = decision.curves or {}, decision.test
    deployed = f"At {share(target.prevalence or 0)} prevalence"
    for key, label in (("precision", "Test"), ("precision_at_prevalence", deployed)):
        if values := points[key]:
            axes.step([0, *points["recall"]], [values[0], *values], where="pre", label=label)
    axes.axhline(test["n_positive"] / test["n_items"], label="Chance on test", **_CHANCE)
    if target.least:
        line = axes.axhline if target.precision else axes.axvline
        line(target.least, color=COLOURS[2], linestyle="--", linewidth=1.2, label="Target")
    if (point := decision.threshold.test) and point["n_flagged"]:
        axes.plot(point["recall"], point["precision"], "o", label="Threshold", **_MARK)
        if moved := point["at_prevalence"]:
            axes.plot(point["recall"], moved["precision"], "o", **_MARK)


def draw_reliability(axes: "Axes", decision: DecisionResult, _target: Target) -> None:
    """Draw the reliability diagram of the raw and the calibrated scores."""
    axes.plot([0, 1], [0, 1], label="Perfect", **_CHANCE)
    for name, colour in (("raw", COLOURS[1]), ("calibrated", COLOURS[0])):
        x, y, counts = (
            [row[key] for row in decision.calibration[name]["bins"]]
            for key in ("mean_score", "positive_rate", "n_items")
        )
        axes.plot(x, y, color=colour, linewidth=1.2, label=name.capitalize())
        axes.scatter(x, y, [6 + 300 * n / sum(counts) for n in counts], color=colour, clip_on=False)


@plot
def doubt(uncertainty: Figures) -> "Figure":
    """Return the raters' disagreement in each fifth of the items, from the model's surest."""
    figure = new_figure(5.4, 3.6)
    axes = figure.subplots()
    for name, measure in uncertainty["measures"].items():
        x, y = ([row[key] for row in measure["bins"]] for key in ("fifth", "disagreement"))
        axes.plot(x, y, "o-", label=_DOUBTS[name], clip_on=False)
    axes.set_xticks(range(1, 6), ["Surest", "2", "3", "4", "Least sure"])
    axes.set(title="Disagreement by the model's doubt", ylim=(0, None))
    axes.set(xlabel="Fifths of the test items", ylabel="Pairs of raters who disagree")
    axes.yaxis.set_major_formatter("{x:.0%}")
    _legend(axes)
    return figure


def _unit_square(axes: "Axes", title: str, xlabel: str, ylabel: str) -> None:
    axes.set(title=title, xlabel=xlabel, ylabel=ylabel, **_UNIT)
    _legend(axes)


def _legend(axes: "Axes") -> None:
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=5, columnspacing=1.2)


def _short(name: str, most: int) -> str:
    return name if len(name) <= most else f"{name[: most // 2]}…{name[-(most // 2) :]}"
