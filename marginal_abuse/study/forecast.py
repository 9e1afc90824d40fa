"""What to expect of a study, before anything is trained."""

import math
from collections.abc import Callable
from typing import Any

from marginal_abuse.reports.study_tables import NAMES, PREVIEW
from marginal_abuse.study.data import Data, count
from marginal_abuse.study.keys import by_option
from marginal_abuse.study.plan import Plan, Run

# On the public data sets, half of a gain's interval is about this figure over the square root of
# the number of items (for PR AUC and ROC AUC, of the items in the rarer class).
_WIDTHS = {"pr_auc": 0.5, "roc_auc": 0.25, "cross_entropy": 0.3}
_SECONDS_TO_START = 3  # a run reads the data, loads the encoder and writes its files
_SECONDS_TO_SOLVE = 1e-3  # a frozen head, for each training item
Pace = Callable[[dict[str, Any], list[str]], tuple[float, float] | None]


def forecast(
    plan: Plan, runs: list[Run], waiting: list[Run], pace: Pace, workers: int
) -> list[str]:
    """Say what the study can find out, and how long it will take.

    `pace` gives the seconds to train on a text and to score one, if it can.
    """
    encoders = sorted({str(by_option(run.settings).get("model.encoder")) for run in runs})
    lines = [f"Encoder: {', '.join(encoders)}."]
    if any(run.frozen for run in runs):
        lines.append(PREVIEW)
    for data in dict.fromkeys(cell.data for cell in plan.cells):
        lines.append(_reach(data, plan.study.metric))
    if waiting:
        seconds = _seconds(waiting, pace)
        lines.append(
            "Expected time: known when the first run ends."
            if seconds is None
            else f"Expected time: about {duration(seconds / min(workers, len(waiting)))}."
        )
    return lines


def _reach(data: Data, metric: str) -> str:
    size = count(data.tested)
    what = f"one split, which tests {size['n_items']:,} items"
    if data.folds:
        what = f"{len(data.folds)} folds, which test all {size['n_items']:,} items"
    if len(data.gold):
        size = count(data.gold, gold=True)
        what += f", {size['n_items']:,} of them with gold labels"
    if size["n_positive"] is not None:
        what += f" ({size['n_positive']:,} positive)"
    evidence = size["n_items" if metric == "cross_entropy" else "n_rarer"]
    gain = min(_WIDTHS[metric] / math.sqrt(max(evidence, 1)), 1)
    return (
        f"{data.label}: {what}. With this much data, a gain smaller than about {gain:.1g} "
        f"{NAMES[metric]} cannot be told from luck."
    )


def _seconds(runs: list[Run], pace: Pace) -> float | None:
    paces: dict[tuple[Any, ...], tuple[float, float] | None] = {}
    total, encoded = 0.0, set()
    for run in runs:
        settings, data = by_option(run.settings), run.cell.data
        kind = (data.name, settings.get("model.encoder"), run.frozen)
        if kind not in paces:
            paces[kind] = pace(settings, data.texts)
        if (found := paces[kind]) is None:
            return None
        sizes = {name: size["n_items"] for name, size in data.division(run.fold).sizes.items()}
        n_train = sizes["train"] * settings["data.train_fraction"]
        total += _SECONDS_TO_START
        if run.frozen:
            total += (
                n_train * _SECONDS_TO_SOLVE + (kind not in encoded) * sum(sizes.values()) * found[1]
            )
            encoded.add(kind)
            continue
        seen = (settings["trainer.max_epochs"] or math.inf) * n_train
        if settings.get("trainer.max_steps", -1) > 0:
            seen = min(seen, settings["trainer.max_steps"] * settings["data.batch_size"])
        total += seen * found[0] + ((seen / n_train + 1) * sizes["val"] + sizes["test"]) * found[1]
    return total if 0 < total < math.inf else None


def duration(seconds: float) -> str:
    minutes = math.ceil(seconds / 60)
    return f"{minutes / 60:.1f} hours" if minutes > 90 else f"{minutes} minute{'s' * (minutes > 1)}"
