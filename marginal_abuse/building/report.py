"""What `monitor` returns: what to do, the sentences that say why, and the page with its chart."""

from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from marginal_abuse.building.checks import MOST_N, Check
from marginal_abuse.building.drift import Change, changes, mark, split_reference, trials
from marginal_abuse.data.columns import without
from marginal_abuse.errors import listed
from marginal_abuse.migrations import version_of
from marginal_abuse.presets import fixed_data
from marginal_abuse.reports import (
    COLOURS,
    GREY,
    Cell,
    Finding,
    Table,
    new_figure,
    percent,
    plot,
    print_findings,
    print_parts,
    render_page,
    shortened,
    titled,
)
from marginal_abuse.stats.metrics import Figures
from marginal_abuse.stats.thresholds import LEAST_RECALL

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_WORDS = fixed_data(__file__)
_RECALL_KEPT = 0.8  # of the recall at shipping
_VAGUE = 0.25  # a goal is not shown to be met by an interval that reaches this far below it


class Monitoring:
    """What one check shows, beside the others in its folder.

    Attributes:
        folder: Where it is written.
        status: What to do: `nothing`, `label` or `retrain`.
        findings: That in words, and then the reasons for it.
        changes: How the traffic differs from the reference, if it has one.
        decisions: Each decision's figures, by its name.
        summary: The content of monitor.json.
    """

    def __init__(self, folder: Path, name: str, checks: dict[str, Check]) -> None:
        """Judge the check called `name`. `checks` has all of the folder's, the earliest first."""
        self.folder = folder
        self._check = check = checks[name]
        self._history = {each: each.figures() for each in checks.values()}
        self.decisions = self._history[check]
        own = [each for key, each in checks.items() if key <= name and each.model == check.model]
        self._first = own[0]
        self._reference, later = split_reference(own[0].days)
        self.changes = changes(self._reference, check.days if own[1:] else later)
        alarms = [change for change in self.changes if change.alarm]
        lasting = [change for change in alarms if change.last_day == check.marks["day"][-1]]
        recent = [change.first_day for change in lasting if 2 * change.n_texts < check.n_texts]
        findings = []
        cause = "changed" if alarms else "unlabelled"
        if check.n_answered:
            findings = [*_shortfalls(self.decisions)]
            cause = _status(findings)
            if cause == "label" and check.n_answered < check.n:
                cause = "unanswered"
            elif cause == "label" and check.n == min(check.n_distinct, MOST_N):
                cause = "exhausted"
            elif cause == "nothing" and recent:
                cause = "recent"
        elif answered := [each for each in own if each.n_answered]:
            # The latest answers still speak, unless the traffic has changed since.
            earlier = [*_shortfalls(self._history[answered[-1]])]
            is_steady = not any(change.alarm for change in changes(answered[-1].days, check.days))
            if is_steady and _status(earlier) != "label":
                findings = [*earlier, _said("earlier answers", name=answered[-1].name)]
                cause = _status(earlier)
        self.status = cause if cause in ("nothing", "retrain") else "label"
        more = min(2 * check.n, MOST_N)
        advice = _said(cause, folder=folder, n=check.n, more=more, day=min(recent, default=""))
        self.findings = [advice, *findings, *self._facts(), *map(_alarm, alarms)]
        self.summary = {
            **version_of("monitor"),
            "verdict": {"status": self.status, "headline": advice.headline},
            "findings": [*map(str, self.findings)],
            "check": name,
            "model": check.model,
            "traffic": check.name,
            "n_texts": check.n_texts,
            "n_drawn": check.n,
            "n_answered": check.n_answered,
            "alarm": bool(alarms),
            "changes": [change._asdict() for change in self.changes],
            **self.decisions.get("", {"decisions": self.decisions}),
        }

    def __repr__(self) -> str:
        return "\n".join(map(str, self.findings))

    def show(self) -> None:
        """Print what to do and why, and the live figures."""
        print_parts(f"For {self._check.name}:", self.findings[0])
        print_findings(self.findings[1:])
        print_parts(_actions(self.decisions), f"Read {self.folder / 'report.html'} in a browser.")

    def write_page(self, out: Path) -> None:
        """Write the findings, the chart and the tables as one HTML page."""
        rows = [
            {
                "Aspect": change.aspect.capitalize(),
                "Texts that": _having(change),
                "#Reference": percent(change.before),
                "#Now": percent(change.now),
                "When": _when(change),
                "Status": Cell("changed", badge="warn")
                if change.alarm
                else Cell("no alarm", badge="plain"),
            }
            for change in self.changes
        ]
        checks = [
            {"Traffic": check.name, "Model": check.model, "#Texts": check.n_texts}
            | {"#Answers": check.n_answered}
            | {
                f"#{name or figure.capitalize()}": _shown(figures[figure])
                for name, figures in decisions.items()
                for figure in ("prevalence", "precision", "recall")[: 1 if name else 3]
            }
            for check, decisions in self._history.items()
        ]
        render_page(
            "monitor.html",
            out,
            result=self,
            check=self._check,
            actions=_actions(self.decisions),
            changes=Table.of("", rows),
            checks=Table.of("", checks).without_empty(),
            chart=self._chart(),
        )

    def _facts(self) -> Iterator[Finding]:
        """Yield the share of abuse, what it rests on, and what the traffic was compared with."""
        check = self._check
        answered = {name: each for name, each in self.decisions.items() if each["prevalence"]}
        for name, figures in answered.items():
            what = f"counts as {name!r}" if name else "is abusive"
            yield _said("prevalence", share=_shown(figures["prevalence"]), what=what)
        if missing := max((check.n - each["n_answered"] for each in answered.values()), default=0):
            yield _said("gaps", missing=missing, n=check.n)
        if check.single > 0.5:
            yield _said("single votes")
        if check.tied > 0.03:
            yield _said("ties", share=check.tied)
        if not self.changes:
            yield _said("reference")
        elif not any(change.alarm for change in self.changes):
            yield _said("steady", name=self._first.name, n=self._reference["texts"].sum())

    @plot
    def _chart(self) -> "Figure":
        """Return the chart of flags and abuse over time and, below it, of the changes' marks."""
        from matplotlib.ticker import MaxNLocator, PercentFormatter

        checks = list(self._history)
        days = pl.concat([check.days for check in checks], how="diagonal").fill_null(0)
        names = [day or shortened(check.name, 20) for check in checks for day in check.days["day"]]
        ends = dict(zip(checks, accumulate(len(check.days) for check in checks), strict=True))
        marks = [change for change in self.changes if change.aspect != "flags"]
        figure = new_figure(11, 6 if marks else 3.2)
        panels = figure.subplots(2 if marks else 1, sharex=True, squeeze=False)[:, 0]

        def line(panel: int, column: str, label: str, **style: str) -> None:
            """Draw each day's share of texts with a mark."""
            shares = np.zeros(len(days)) + days.get_column(column, default=0)
            shares /= trials(days, column).replace(0, None).to_numpy()
            panels[panel].plot(shares, marker=".", label=shortened(label, 70), **style)

        acting = [name for name, figures in self.decisions.items() if figures["actions"]]
        for name, colour in zip(acting or self.decisions, COLOURS, strict=False):
            line(0, mark("flags", "", name), titled(name, "flagged"), color=colour)
            label = f"{name or 'abusive'}, by the answers"
            for check, decisions in self._history.items():
                if share := decisions.get(name, {}).get("prevalence"):
                    span = ends[check] - len(check.days) - 0.4, ends[check] - 0.6
                    panels[0].fill_between(
                        span, share["low"], share["high"], color=colour, alpha=0.15, lw=0
                    )
                    panels[0].plot(span, [share["value"]] * 2, "--", color=colour, label=label)
                    label = ""
        for change in marks:
            line(1, mark(*change[:3]), _having(change))
        start = ends[self._first] - len(self._first.days) - 0.5
        for panel, title in zip(panels, _WORDS["panels"], strict=False):
            panel.axvspan(
                start, start + len(self._reference), color=GREY, alpha=0.12, lw=0, label="reference"
            )
            panel.set(title=title, ylim=(0, None), xlim=(-0.5, len(days) - 0.5))
            panel.yaxis.set_major_formatter(PercentFormatter(1))
            panel.xaxis.set_major_locator(MaxNLocator(7, integer=True, min_n_ticks=1))
            panel.xaxis.set_major_formatter(
                lambda x, _: names[int(x)] if 0 <= x < len(names) else ""
            )
            panel.legend(loc="center left", bbox_to_anchor=(1, 0.5))
        return figure


def _said(key: str, **values: object) -> Finding:
    """Return the finding that report.yaml words under this key."""
    level, headline, detail = _WORDS[key]
    return Finding(level, headline.format(**values), detail.format(**values), key)


def _status(shortfalls: list[Finding]) -> str:
    """Return what the gravest of them calls for: `retrain`, `label` or `nothing`."""
    levels = {finding.level for finding in shortfalls}
    return "retrain" if "problem" in levels else "label" if "note" in levels else "nothing"


def _shortfalls(decisions: dict[str, Figures]) -> Iterator[Finding]:
    """Yield a problem for each goal that the answers show to be missed, and a note for doubts."""
    acting = [name for name, figures in decisions.items() if figures["actions"]]
    unchecked = [name for name in acting if not decisions[name]["prevalence"]]
    if not acting:
        yield _said("no threshold")
    elif unchecked:
        said = _said("unchecked", names=listed(unchecked))
        yield said._replace(level="note") if unchecked == acting else said
    for name in without(acting, unchecked):
        for action in decisions[name]["actions"]:
            yield from _of_action(
                titled(name, repr(action["name"])), action, decisions[name]["prevalence"]
            )


def _of_action(title: str, action: Figures, prevalence: Figures) -> Iterator[Finding]:
    """Yield one action's shortfalls: from its target and, in the other figure, from its shipping.

    Precision falls where abuse is only rarer, so without a target the false flags stand for it.
    """
    recall, false_rate = action["shipped"].values()
    goals = {"recall": (LEAST_RECALL, "least")}
    if _RECALL_KEPT * (recall or 0) > LEAST_RECALL:
        goals["recall"] = _RECALL_KEPT * recall, "shipped"
    goals |= {figure: (goal, "target") for figure, goal in action["target"].items()}
    for figure, (goal, basis) in goals.items():
        live = action[figure]
        if (live["value"] or 0) < goal or live["low"] < max(goal - _VAGUE, goal / 2):
            yield _said(
                "short" if live["high"] < goal else "in doubt",
                action=title,
                figure=figure,
                live=_shown(live),
                goal=_WORDS["goals"][basis].format(goal=goal, shipped=recall),
            )
    least = action["share"] * (1 - action["precision"]["high"]) / max(1 - prevalence["low"], 1e-9)
    most = 0.5 if false_rate is None else false_rate + np.clip(false_rate, 0.02, 0.15)
    if "precision" not in goals and least > most:
        yield _said("false flags", action=title, least=least, shipped=percent(false_rate))


def _alarm(change: Change) -> Finding:
    """Return the finding on a change that matters."""
    return _said("alarm", having=_having(change), when=_when(change), **change._asdict())


def _having(change: Change) -> str:
    """Return the words that follow "texts that" for a change's mark."""
    return _WORDS["marks"][change.aspect].format(change.value) + (
        change.decision and f" for {change.decision}"
    )


def _when(change: Change) -> str:
    """Return a change's day or days, in words."""
    if change.first_day != change.last_day:
        return f"from {change.first_day} to {change.last_day}"
    return f"on {change.first_day}" if change.first_day else "in this traffic"


def _shown(estimate: Figures | None) -> Cell | None:
    """Return an `Estimate`'s dict as a share with its interval, or None before any answer."""
    if not estimate:
        return None
    value, low, high = map(percent, estimate.values())
    return Cell(value, f"{low} to {high}" if low != high else "")


def _actions(decisions: dict[str, Figures]) -> Table:
    """Return the table of each action's share of the traffic, and its live figures."""
    rows = [
        {
            "Decision": name or None,
            "Action": action["name"],
            "Target": ", ".join(f"{k} {v:.0%}" for k, v in action["target"].items()) or None,
            "#Applies to": percent(action["share"]),
            "#Precision": _shown(action.get("precision")),
            "#Recall": _shown(action.get("recall")),
            "#Recall at shipping": percent(action["shipped"]["recall"]),
        }
        for name, figures in decisions.items()
        for action in figures["actions"]
    ]
    return Table.of("Actions on this traffic", rows).without_empty()
