"""What `suggest` and `budget` return, and the sentences and the chart that show it.

In `budget`, a *plan* is a number of votes an item, and the *quick model* is the linear head on
frozen features that measures it.
"""

import logging
from collections import Counter
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from marginal_abuse.files import as_json
from marginal_abuse.labelling.curves import PlanComparison, TestSet, Tradeoffs
from marginal_abuse.migrations import version_of
from marginal_abuse.reports import (
    GREY,
    Finding,
    new_axes,
    plot,
    print_findings,
    print_text,
    render_page,
)
from marginal_abuse.tables import write_table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

logger = logging.getLogger(__name__)

_KINDS = {
    "new": "new texts that the model is unsure of",
    "again": "labelled texts that need another vote",
    "test": "random texts to test on",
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
_NO_COMPARISON = {
    "training": "There are too few items to train on a part of them.",
    "testing": "Test sets are compared by how well they tell a good model from a weak one, and the "
    "models trained here are too much alike for that.",
}
_MARKERS = "os^Dv<"


@dataclass(frozen=True, eq=False)
class Suggestions:
    """What to label.

    Attributes:
        table: Best first: `item`, `kind`, `priority`, `text`, and any context or group columns.
        out: The file that it was written to, if any.
    """

    table: pl.DataFrame
    out: Path | None

    def __repr__(self) -> str:
        counts = Counter(self.table["kind"])
        parts = [f"{n:,} {_KINDS[kind]} ({kind})" for kind, n in counts.most_common()]
        return f"Suggested {', '.join(parts)}."

    def show(self) -> None:
        """Print the list, unless it went to a file, and say what to do with it."""
        if self.out is None:
            write_table(self.table, None)
        logger.info(
            f"{self}\nHave each row labelled, and give any that is marked `again` to a rater who "
            "has not seen it. Then put the new labels in one folder with the old, and give that "
            "folder to any command. Keep the columns `item`, `kind` and `text` if your tool can."
        )


class Budget:
    """What to spend on.

    Attributes:
        tradeoffs: The figures.
        summary: The content of budget.json.
        table: The chart's points: `votes_per_item`, `n_items`, `cost`, `pr_auc`, `low` and `high`.
        findings: The answers for training, testing and doubling. A reason is given only once.
    """

    def __init__(self, tradeoffs: Tradeoffs, encoder: str) -> None:
        self.tradeoffs = tradeoffs
        self.findings: list[Finding] = []
        self.summary = summary = {**version_of("budget"), "encoder": encoder, **as_json(tradeoffs)}
        summary["doubling"] = {"extrapolated": True} | (summary["doubling"] or {"ways": {}})
        points = pl.DataFrame(tradeoffs.points)
        self.table = points["votes_per_item", "n_items", "cost", "pr_auc", "low", "high"]
        for finding in (
            _advice("training", tradeoffs.training, tradeoffs),
            _advice("testing", tradeoffs.testing, tradeoffs),
            _doubling(tradeoffs),
        ):
            summary[finding.topic] |= {"sentence": f"{finding.headline}.", "reason": finding.detail}
            repeats = any(finding.detail == earlier.detail for earlier in self.findings)
            self.findings.append(finding._replace(detail="") if repeats else finding)

    def __repr__(self) -> str:
        return "\n".join(f"{finding.headline}." for finding in self.findings)

    def show(self) -> None:
        """Print the answers with their reasons, and what counted as a cost."""
        print_findings(self.findings)
        print_text(_prices(self.tradeoffs))

    def write_page(self, out: Path) -> None:
        """Write the answers, the chart and the tables as one HTML page."""
        render_page(
            "budget.html",
            out,
            budget=self,
            chart=_chart(self.tradeoffs),
            prices=_prices(self.tradeoffs),
            votes=_votes,
            ways=_WAYS,
        )


def _advice(purpose: str, comparison: PlanComparison, result: Tradeoffs) -> Finding:
    """Return the finding on whether more items or more votes are better for a `purpose`.

    That is `training` or `testing`, and `comparison` is the `result`'s for it.
    """
    if comparison.rival is None:
        reason = _NO_COMPARISON[purpose]
        if not result.learns:
            reason = _NO_MODEL
        elif len(result.testing.plans) == 1:
            reason = _NO_VOTES
        headline = f"For {purpose}, these labels cannot tell whether items or votes are better"
        return Finding("problem", headline, reason, purpose)
    first = comparison.plans[0]
    rival = comparison.plans[comparison.rival]
    each = _votes(rival.votes_per_item)
    is_unclear = comparison.decision == "unclear"
    if isinstance(rival, TestSet):
        doubt = ", which could be luck" if is_unclear else ""
        reason = (
            f"To tell two models apart equally surely, a test set with {each} an item costs "
            f"{rival.cost_ratio:.2g} times as much as one with single votes{doubt}. Compare only "
            f"scores from the same kind of test set: one model scores {first.pr_auc:.3f} against "
            f"single votes and {rival.pr_auc:.3f} against the majority of {each}."
        )
    else:
        luck = "could be luck" if is_unclear else "is more than luck"
        reason = (
            f"At equal cost, {first.n_items:,} items with {_votes(first.votes_per_item)} each gave "
            f"a PR AUC of {first.pr_auc:.3f}, and {rival.n_items:,} items with {each} each gave "
            f"{rival.pr_auc:.3f}. The difference {luck}."
        )
    headline = {
        "votes": f"For {purpose}, pay for more votes: {each} an item beat one, at equal cost",
        "items": f"For {purpose}, pay for more items, with one vote each",
        "unclear": f"For {purpose}, neither more items nor more votes is clearly better",
    }[comparison.decision]
    return Finding("note" if is_unclear else "good", headline, reason, purpose)


def _doubling(result: Tradeoffs) -> Finding:
    """Return the finding that says what twice the budget would gain, spent in the best way."""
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


def _votes(count: float) -> str:
    """Return `1 vote` or `3.2 votes`."""
    count = round(count, 1)
    return "1 vote" if count == 1 else f"{count:,g} votes"


def _prices(result: Tradeoffs) -> str:
    """Return the sentence that says what counted as a cost."""
    if result.item_cost:
        return (
            f"A vote costs {result.vote_cost:,g}, and an item {result.item_cost:,g} before any "
            "vote."
        )
    return (
        "Only votes are counted as a cost. If finding or preparing an item costs something too, "
        "give --item_cost and --vote_cost: costly items favour more votes."
    )


@plot
def _chart(result: Tradeoffs) -> "Axes":
    """Return the chart of PR AUC by cost, with a line for each plan, dashed if extrapolated.

    `@plot` turns it into the data URI of a PNG.
    """
    from matplotlib.ticker import LogLocator, NullLocator

    unit = "votes" if (result.vote_cost, result.item_cost) == (1, 0) else "your currency"
    xlabel = f"Cost of the training labels, in {unit}"
    axes = new_axes(11, 4.4, xscale="log", xlabel=xlabel, ylabel="PR AUC")
    curves = groupby(result.points, lambda point: point.votes_per_item)
    for (votes_per_item, points), marker in zip(curves, _MARKERS, strict=False):
        line = pl.DataFrame(points)["cost", "pr_auc"]
        axes.plot(*line, marker=marker, label=f"{_votes(votes_per_item)} an item")
    axes.axvline(result.training.cost, color=GREY, linewidth=1, label="Plans compared here")
    if doubling := result.doubling:
        last = result.points[-1]
        now = doubling.pr_auc_now
        axes.axvspan(last.cost, doubling.cost * 1.05, color=GREY, alpha=0.12, label="Extrapolated")
        axes.plot([last.cost, result.cost], [last.pr_auc, now], "k--", linewidth=1)
        axes.plot(result.cost, now, "k*", markersize=11, label="Your labels now")
        for (name, way), style in zip(doubling.ways.items(), ("k--", "k-.", "k:"), strict=False):
            costs = [result.cost, doubling.cost]
            axes.plot(costs, [now, now + way.gain], style, label=f"Doubled: {_WAYS[name]}")
    if not result.learns:
        axes.axhline(result.chance, color="black", linestyle=":", label="Guessing")
    axes.xaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)),
        minor_locator=NullLocator(),
        major_formatter="{x:,.10g}",
    )
    axes.figure.legend(loc="outside right center")
    return axes
