"""The page and the printed summary of `budget`."""

from itertools import groupby
from pathlib import Path

from marginal_abuse.reports.budget_sentences import WAYS, Json, cost, counts_votes, votes
from marginal_abuse.reports.page import COLOURS, GREY, embed, figure, render_page
from marginal_abuse.reports.terminal import print_text

_MARKERS = "os^Dv<"


def print_budget(summary: Json) -> None:
    for part in ("training", "testing", "doubling"):
        print_text(summary[part]["sentence"], style="bold")
        if part == "training" or summary[part]["reason"] != summary["training"]["reason"]:
            print_text(summary[part]["reason"])
        print_text()
    print_text(_prices(summary))


def write_budget_page(summary: Json, out: Path) -> None:
    words = {"ways": WAYS, "prices": _prices(summary), "cost": cost, "votes": votes}
    render_page("budget.html", out, summary=summary, chart=_chart(summary), **words)


def _prices(summary: Json) -> str:
    vote, item = summary["vote_cost"], summary["item_cost"]
    if item:
        return f"A vote costs {vote:,g}, and an item {item:,g} before any vote."
    return (
        "Only votes are counted as a cost. If finding or preparing an item costs something too, "
        "give --item_cost and --vote_cost: costly items favour more votes."
    )


def _chart(summary: Json) -> str:
    """PR AUC by cost: a line for each plan, and dashed ones for what is extrapolated."""
    from matplotlib.ticker import LogLocator, NullLocator

    drawing = figure(11, 4.4)
    axes = drawing.subplots()
    curves = groupby(summary["points"], lambda point: point["votes_per_item"])
    for (each, points), colour, marker in zip(curves, COLOURS, _MARKERS, strict=False):
        line = zip(*((point["cost"], point["pr_auc"]) for point in points), strict=True)
        axes.plot(*line, color=colour, marker=marker, label=f"{votes(each)} an item")
    axes.axvline(summary["training"]["cost"], color=GREY, linewidth=1, label="Plans compared here")
    doubling, last = summary["doubling"], summary["points"][-1]
    if doubling["ways"]:
        spent, now, end = summary["cost"], doubling["pr_auc_now"], doubling["cost"]
        axes.axvspan(last["cost"], end * 1.05, color=GREY, alpha=0.12, linewidth=0)
        axes.text(end, 0.02, "Extrapolated", ha="right", transform=axes.get_xaxis_transform())
        axes.plot([last["cost"], spent], [last["pr_auc"], now], "--", color="black", linewidth=1)
        axes.plot(spent, now, "*", color="black", markersize=11, label="Your labels now")
        for (name, way), style in zip(doubling["ways"].items(), ("--", "-.", ":"), strict=False):
            label = f"Doubled: {WAYS[name]}"
            axes.plot([spent, end], [now, now + way["gain"]], style, color="black", label=label)
    if not summary["learns"]:
        axes.axhline(summary["chance"], color="black", linestyle=":", label="Guessing")
    unit = "votes" if counts_votes(summary) else "your currency"
    axes.set(xscale="log", xlabel=f"Cost of the training labels, in {unit}", ylabel="PR AUC")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_locator=NullLocator())
    axes.xaxis.set_major_formatter("{x:,.10g}")
    drawing.legend(loc="outside right center")
    return embed(drawing)
