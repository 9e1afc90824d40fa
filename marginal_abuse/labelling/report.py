"""What `budget` and `suggest` say: their findings, and the tables, chart and page of `budget`."""

import shlex
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from marginal_abuse.data.suggested_rows import AGAIN, NEW, TEST
from marginal_abuse.labelling.curves import Forecast, Interval, PlanComparison, Purchase, Tradeoffs
from marginal_abuse.reports import (
    COLOURS,
    GREY,
    Finding,
    Table,
    new_figure,
    number,
    plot,
    print_text,
    render_page,
    signed,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_KINDS = {
    NEW: "new texts that the model is unsure of",
    AGAIN: "labelled texts that need another vote",
    TEST: "random texts to test on",
}
_WAYS = {
    "items": "new items, labelled as now",
    "items_with_one_vote": "new items with one vote each",
    "votes": "more votes on the same items",
}
_NO_MODEL = (
    "The quick model does no better than guessing on these labels. Check the text column, and "
    "that --encoder reads their language. If both are right, label more items."
)
_NO_VOTES = (
    "Too few items have a second vote. Have a second rater label a random fifth of them or more, "
    "and ask again."
)
_MARKERS = "os^Dv<"


def suggestion_counts(table: pl.DataFrame) -> str:
    """Return a sentence that counts the list's rows by kind."""
    counts = {kind: (table["kind"] == kind).sum() for kind in _KINDS}
    parts = [f"{n:,} {_KINDS[kind]} ({kind})" for kind, n in counts.items() if n]
    return f"Suggested {', '.join(parts)}."


def suggestion_steps(table: pl.DataFrame, out: Path | None) -> str:
    """Return what to do with the list, which was written to `out` or printed."""
    file = shlex.quote(str(out or "THIS_LIST.csv"))
    again = ""
    if AGAIN in table["kind"]:
        again = ", and give those marked `again` to raters who have not seen them"
    return (
        f"Have each row labelled{again}. Then put the new labels in one folder with the old, and "
        "give that folder to any command.\n"
        "The columns `item` and `kind` must come back with the labels, so that the random texts "
        "are only tested on and the others only train. If your tool drops them, add "
        f"--suggestions {file}."
    )


def budget_findings(result: Tradeoffs) -> list[Finding]:
    """Return the answers for `training`, `testing` and `doubling`, which are their topics."""
    return [
        _answer("training", result.training, _training_reason(result)),
        _answer("testing", result.testing, _testing_reason(result)),
        _doubling(result),
    ]


def print_budget(result: Tradeoffs) -> None:
    """Print the answers, and what counted as a cost."""
    for finding in _without_repeats(result):
        print_text(f"{finding.headline}.", style="bold")
        if finding.detail:
            print_text(finding.detail)
        print_text()
    print_text(_prices(result))


def write_budget_page(result: Tradeoffs, encoder: str, out: Path) -> None:
    """Write the answers, the chart and the tables as one HTML page."""
    render_page(
        "budget.html",
        out,
        result=result,
        encoder=encoder,
        findings=_without_repeats(result),
        chart=_chart(result),
        tables=_tables(result),
        prices=_prices(result),
        cost=_cost,
        votes=_votes,
    )


def _without_repeats(result: Tradeoffs) -> list[Finding]:
    """Return the findings, giving a cause that stops several of them only once."""
    training, testing, doubling = budget_findings(result)
    if _obstacle(result):
        testing = testing._replace(detail="")
    if not result.learns:
        doubling = doubling._replace(detail="")
    return [training, testing, doubling]


def _answer(purpose: str, comparison: PlanComparison[Any], reason: str) -> Finding:
    if comparison.rival is None:
        headline = "these labels cannot tell whether items or votes are better"
        return Finding("problem", f"For {purpose}, {headline}", reason, purpose)
    each = _votes(comparison.plans[comparison.rival].votes_per_item)
    headline = {
        "votes": f"pay for more votes: {each} an item beat one, at equal cost",
        "items": "pay for more items, with one vote each",
        "unclear": "neither more items nor more votes is clearly better",
    }[comparison.decision]
    unclear = comparison.decision == "unclear"
    return Finding("note" if unclear else "good", f"For {purpose}, {headline}", reason, purpose)


def _obstacle(result: Tradeoffs) -> str | None:
    """Return why the plans cannot be compared for either purpose, if they cannot."""
    if not result.learns:
        return _NO_MODEL
    return _NO_VOTES if len(result.testing.plans) == 1 else None


def _training_reason(result: Tradeoffs) -> str:
    training = result.training
    if training.rival is None:
        return _obstacle(result) or "There are too few items to train on a part of them."
    first, rival = training.plans[0], training.plans[training.rival]
    return (
        f"At equal cost, {_bought(first)} gave a PR AUC of {first.pr_auc:.3f}, and "
        f"{_bought(rival)} gave {rival.pr_auc:.3f}. The difference "
        f"{'could be' if training.decision == 'unclear' else 'is more than'} luck."
    )


def _testing_reason(result: Tradeoffs) -> str:
    testing = result.testing
    if testing.rival is None:
        return _obstacle(result) or (
            "Test sets are compared by how well they tell a good model from a weak one, and the "
            "models trained here are too much alike for that."
        )
    first, rival = testing.plans[0], testing.plans[testing.rival]
    each = _votes(rival.votes_per_item)
    doubt = ", which could be luck" if testing.decision == "unclear" else ""
    return (
        f"To tell two models apart equally surely, a test set with {each} an item costs "
        f"{rival.cost_ratio:.2g} times as much as one with single votes{doubt}. Compare only "
        f"scores from the same kind of test set: one model scores {first.pr_auc:.3f} against "
        f"single votes and {rival.pr_auc:.3f} against the majority of {each}."
    )


def _doubling(result: Tradeoffs) -> Finding:
    if result.doubling is None:
        headline = "What doubling the budget would bring cannot be estimated"
        reason = "The learning curves are too short to extend." if result.learns else _NO_MODEL
        return Finding("note", headline, reason, "doubling")
    (name, best), *others = sorted(result.doubling.ways.items(), key=lambda way: -way[1].gain)
    rest = "".join(f" On {_WAYS[other]}, about {way.gain:.3f}." for other, way in others)
    return Finding(
        "good",
        f"Doubling the budget may add about {best.gain:.3f} of PR AUC ({best.low:.3f} to "
        f"{best.high:.3f}). This is an extrapolation",
        f"That is for spending as much again on {_WAYS[name]}.{rest}",
        "doubling",
    )


def _tables(result: Tradeoffs) -> dict[str, Table]:
    """Return the page's tables, by topic."""
    bought = ["#Votes an item", "#Items"]
    training = Table(
        "",
        [*bought, "#PR AUC", "#Difference from one vote", "#Range that luck allows (95%)"],
        [
            [*_cells(p), p.gain and signed(p.gain.value), p.gain and _range(p.gain)]
            for p in result.training.plans
        ],
    )
    testing = Table(
        "",
        [*bought, "#The model's PR AUC", "#Its margin (95%)", "#Cost of being equally sure"],
        [
            [*_cells(p), f"± {p.margin:.3f}", f"{number(p.cost_ratio, 2)} ×"]
            for p in result.testing.plans
        ],
    )
    doubling = Table(
        "",
        [
            "Spend as much again on",
            "#Items in all",
            "#Votes an item",
            "#Gain in PR AUC",
            "#Likely range",
        ],
        [
            [
                _WAYS[name].capitalize(),
                way.n_items,
                number(way.votes_per_item, 1),
                signed(way.gain),
                _range(way),
            ]
            for name, way in (result.doubling.ways if result.doubling else {}).items()
        ],
    )
    return {"training": training, "testing": testing, "doubling": doubling}


def _cells(purchase: Purchase) -> list[object]:
    return [number(purchase.votes_per_item, 1), purchase.n_items, purchase.pr_auc]


def _range(figure: Interval | Forecast) -> str:
    return f"{signed(figure.low)} to {signed(figure.high)}"


def _bought(purchase: Purchase) -> str:
    return f"{purchase.n_items:,} items with {_votes(purchase.votes_per_item)} each"


def _votes(count: float) -> str:
    """Return `1 vote` or `3.2 votes`."""
    count = round(count, 1)
    return "1 vote" if count == 1 else f"{count:,g} votes"


def _counts_votes(result: Tradeoffs) -> bool:
    """Return whether a cost is simply a number of votes."""
    return (result.vote_cost, result.item_cost) == (1, 0)


def _cost(result: Tradeoffs, amount: float) -> str:
    """Return `1,200 votes`, or `a cost of 60` if prices were given."""
    shown = f"{amount:,.0f}" if amount >= 100 else f"{amount:.3g}"
    return f"{shown} votes" if _counts_votes(result) else f"a cost of {shown}"


def _prices(result: Tradeoffs) -> str:
    if result.item_cost:
        vote, item = result.vote_cost, result.item_cost
        return f"A vote costs {vote:,g}, and an item {item:,g} before any vote."
    return (
        "Only votes are counted as a cost. If finding or preparing an item costs something too, "
        "give --item_cost and --vote_cost: costly items favour more votes."
    )


@plot
def _chart(result: Tradeoffs) -> "Figure":
    """Return the chart of PR AUC by cost: a line for each plan, dashed where extrapolated."""
    from matplotlib.ticker import LogLocator, NullLocator

    drawing = new_figure(11, 4.4)
    axes = drawing.subplots()
    curves = groupby(result.points, lambda point: point.votes_per_item)
    for (each, points), colour, marker in zip(curves, COLOURS, _MARKERS, strict=False):
        line = zip(*((point.cost, point.pr_auc) for point in points), strict=True)
        axes.plot(*line, color=colour, marker=marker, label=f"{_votes(each)} an item")
    axes.axvline(result.training.cost, color=GREY, linewidth=1, label="Plans compared here")
    if doubling := result.doubling:
        last, spent, now, end = result.points[-1], result.cost, doubling.pr_auc_now, doubling.cost
        axes.axvspan(last.cost, end * 1.05, color=GREY, alpha=0.12, linewidth=0)
        axes.text(end, 0.02, "Extrapolated", ha="right", transform=axes.get_xaxis_transform())
        axes.plot([last.cost, spent], [last.pr_auc, now], "--", color="black", linewidth=1)
        axes.plot(spent, now, "*", color="black", markersize=11, label="Your labels now")
        for (name, way), style in zip(doubling.ways.items(), ("--", "-.", ":"), strict=False):
            label = f"Doubled: {_WAYS[name]}"
            axes.plot([spent, end], [now, now + way.gain], style, color="black", label=label)
    if not result.learns:
        axes.axhline(result.chance, color="black", linestyle=":", label="Guessing")
    unit = "votes" if _counts_votes(result) else "your currency"
    axes.set(xscale="log", xlabel=f"Cost of the training labels, in {unit}", ylabel="PR AUC")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_locator=NullLocator())
    axes.xaxis.set_major_formatter("{x:,.10g}")
    drawing.legend(loc="outside right center")
    return drawing
