"""The evaluation page's plots, each as a data URI."""

from typing import TYPE_CHECKING, Any

from marginal_abuse.reports.page import COLOURS, GREY, embed, figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_CHANCE: dict[str, Any] = {"color": GREY, "linestyle": ":", "linewidth": 1.2}
_MARK: dict[str, Any] = {"color": "black", "markerfacecolor": "white", "markeredgewidth": 1.6}
_DOUBTS = {"score": "Score near 0.5", "rater_variance": "Variance across rater heads"}


def curves_plot(evaluation: dict[str, Any]) -> str:
    """The PR and ROC curves on test, with the target and the threshold's point."""
    curves, target, test = evaluation["curves"], evaluation["target"], evaluation["test"]
    plot = figure(11, 4.2)
    pr, roc = plot.subplots(1, 2)
    for key in ("precision", "precision_at_prevalence"):
        if values := curves[key]:
            label = (
                "Test" if key == "precision" else f"At {100 * target['prevalence']:g}% prevalence"
            )
            pr.step([0, *curves["recall"]], [values[0], *values], where="pre", label=label)
    pr.axhline(test["n_positive"] / test["n_items"], label="Chance on test", **_CHANCE)
    for name, line in (("precision", pr.axhline), ("recall", pr.axvline)):
        if target[name]:
            line(target[name], color=COLOURS[2], linestyle="--", linewidth=1.2, label="Target")
    roc.plot([0, *curves["false_positive_rate"]], [0, *curves["recall"]], label="Test")
    roc.plot([0, 1], [0, 1], label="Chance", **_CHANCE)
    if (point := evaluation["threshold"]["test"]) and point["n_flagged"]:
        pr.plot(point["recall"], point["precision"], "o", label="Threshold", **_MARK)
        roc.plot(point["false_positive_rate"], point["recall"], "o", label="Threshold", **_MARK)
        if deployed := point["at_prevalence"]:
            pr.plot(point["recall"], deployed["precision"], "o", **_MARK)
    _unit_square(pr, "Precision against recall", "Recall", "Precision")
    _unit_square(roc, "ROC curve", "False-positive rate", "Recall")
    return embed(plot)


def reliability_plot(calibration: dict[str, Any]) -> str:
    """The share of positives against the mean score, before and after calibration."""
    plot = figure(5.4, 4.2)
    axes = plot.subplots()
    axes.plot([0, 1], [0, 1], label="Perfect", **_CHANCE)
    for name, colour in (("raw", COLOURS[1]), ("calibrated", COLOURS[0])):
        x, y, counts = (
            [row[key] for row in calibration[name]["bins"]]
            for key in ("mean_score", "positive_rate", "n_items")
        )
        axes.plot(x, y, color=colour, linewidth=1.2, label=name.capitalize())
        axes.scatter(x, y, [6 + 300 * n / sum(counts) for n in counts], color=colour, clip_on=False)
    _unit_square(axes, "Reliability on test", "Mean score", "Share of items that are positive")
    return embed(plot)


def uncertainty_plot(uncertainty: dict[str, Any]) -> str:
    """The raters' disagreement in each fifth of the items, from the model's surest."""
    plot = figure(5.4, 3.6)
    axes = plot.subplots()
    for name, measure in uncertainty["measures"].items():
        x, y = ([row[key] for row in measure["bins"]] for key in ("fifth", "disagreement"))
        axes.plot(x, y, "o-", label=_DOUBTS[name], clip_on=False)
    axes.set_xticks(range(1, 6), ["Surest", "2", "3", "4", "Least sure"])
    axes.set(title="Disagreement by the model's doubt", ylim=(0, None))
    axes.set(xlabel="Fifths of the test items", ylabel="Pairs of raters who disagree")
    axes.yaxis.set_major_formatter("{x:.0%}")
    _legend(axes)
    return embed(plot)


def _unit_square(axes: "Axes", title: str, xlabel: str, ylabel: str) -> None:
    axes.set(title=title, xlabel=xlabel, ylabel=ylabel, xlim=(-0.01, 1.01), ylim=(-0.01, 1.02))
    _legend(axes)


def _legend(axes: "Axes") -> None:
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=5, columnspacing=1.2)
