"""A study's plots: each method's gain, and its figures along an axis."""

import textwrap

from marginal_abuse.reports.page import COLOURS, GREY, embed, figure
from marginal_abuse.reports.study_tables import NAMES, Json, second_metric

_MARKERS = "os^Dv<>PX"


def forest(summary: Json, cell: Json) -> str | None:
    """Each method's gain over the baseline with its interval, in the metric and one other."""
    gold = cell["verdict"]["judged_on"] == "gold"
    gains = {
        row["method"]: (row["gold"] if gold else row)["versus_baseline"] for row in cell["methods"]
    }
    gains = {method: found for method, found in gains.items() if found}
    if not gains:
        return None
    drawing = figure(11, 1.1 + 0.25 * len(gains))
    panels = drawing.subplots(1, 2, sharey=True, width_ratios=[3, 2])
    for axes, metric in zip(panels, (summary["metric"], second_metric(summary)), strict=True):
        for position, found in enumerate(versus[metric] for versus in gains.values()):
            colour = GREY
            if found["low"] is not None:
                colour = (
                    COLOURS[2] if found["low"] > 0 else COLOURS[1] if found["high"] < 0 else GREY
                )
                axes.hlines(position, found["low"], found["high"], color=colour, linewidth=2.5)
            axes.plot(found["value"], position, "o", color=colour, markeredgecolor="black")
        axes.axvline(0, color="black", linewidth=1)
        reach = max(map(abs, axes.get_xlim()))
        axes.set(xlim=(-reach, reach), ylim=(len(gains) - 0.4, -0.6))
        axes.locator_params(axis="x", nbins=7)
        axes.set_xlabel(f"←  worse than {_short(summary['baseline'])}        better  →")
        notes = " on gold items" * gold + " (frozen preview)" * cell["verdict"]["preview"]
        axes.set_title(f"Gain in {NAMES[metric]}{notes}")
    chosen = cell["verdict"]["recommended"]
    labels = [_short(method) + " (recommended)" * (method == chosen) for method in gains]
    panels[0].set_yticks(range(len(gains)), labels)
    return embed(drawing)


def curves(summary: Json) -> list[tuple[str, str]]:
    """A caption and a plot along the longest axis, for each data set and value of the others."""
    if not summary["axes"]:
        return []
    axis = max(summary["axes"], key=lambda name: len(summary["axes"][name]))
    panels: dict[str, list[Json]] = {}
    for cell in summary["cells"]:
        others = (f"{name}={value}" for name, value in cell["axes"].items() if name != axis)
        panels.setdefault(", ".join([cell["data"], *others]), []).append(cell)
    return [(label, _curve(summary["methods"], axis, cells)) for label, cells in panels.items()]


def _curve(methods: list[str], axis: str, cells: list[Json]) -> str:
    drawing = figure(11, 3.6)
    for axes, (metric, name) in zip(drawing.subplots(1, 3), NAMES.items(), strict=True):
        lines = []
        for number, method in enumerate(methods):
            shift = 0.2 * ((number + 0.5) / len(methods) - 0.5)  # keeps the error bars apart
            points = {
                position + shift: row["test"][metric]
                for position, cell in enumerate(cells)
                for row in cell["methods"]
                if row["method"] == method
            }
            line = axes.errorbar(
                list(points),
                [point["mean"] for point in points.values()],
                [point["sd"] or 0 for point in points.values()],
                color=COLOURS[number % len(COLOURS)] if number else "black",
                marker=_MARKERS[number % len(_MARKERS)],
                markersize=4,
                elinewidth=0.8,
            )
            lines.append(line)
        axes.set_xticks(range(len(cells)), [_short(cell["axes"][axis]) for cell in cells])
        axes.set(xlabel=axis, title=f"Test {name}")
    drawing.legend(lines, map(_short, methods), loc="outside right center")
    return embed(drawing)


def _short(label: str) -> str:
    return label if len(label) <= 40 else textwrap.wrap(label, 39)[0] + "…"
