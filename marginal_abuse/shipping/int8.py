"""Keep a bundle's int8 model if it ranks texts about as well, and give it thresholds of its own."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from marginal_abuse.evaluation import summary
from marginal_abuse.evaluation.metrics import aucs, can_be_judged, judged_means
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.evaluation.run import load_run
from marginal_abuse.evaluation.shipped import with_scores
from marginal_abuse.evaluation.target import Target
from marginal_abuse.evaluation.verdict import public_groups
from marginal_abuse.runs import RunFolder
from marginal_abuse.serving.bundle import GRAPHS, Bundle
from marginal_abuse.shipping.predictions import bundle_scores
from marginal_abuse.tasks import dotted

logger = logging.getLogger(__name__)


def try_int8(
    bundle: Bundle, run: RunFolder, evaluation: dict[str, Any], tolerance: float
) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """What was measured on validation, and the int8 model's own evaluation for the same target.

    If it loses more than `tolerance` of PR AUC, its files are removed and it has no evaluation.
    """

    def scored(items: Predictions) -> Predictions:
        return with_scores(items, bundle_scores(bundle, "int8", items))

    validation, test, cases = load_run(run, None)
    logger.info("Measuring int8 on %s validation texts.", f"{len(validation):,}")
    rounded = scored(validation)
    record = _compare(validation, rounded, tolerance)
    if not record["accepted"]:
        remove_graphs(bundle.folder, "int8")
        return record, None
    logger.info("Choosing int8's own threshold, and testing it on %s texts.", f"{len(test):,}")
    first, *_ = summary.view_evaluations(evaluation).values()
    own = summary.evaluate(
        rounded,
        scored(test),
        Target(**evaluation["target"]),
        slices=(),
        groups=list(public_groups(first)),
        hatecheck=cases and scored(cases),
    )
    if lack := _lack(evaluation, own):
        logger.warning("int8 is the bundle's default, but %s. Consider leaving --int8 out.", lack)
    return record, own


def remove_graphs(folder: Path, *backends: str) -> None:
    for backend in backends:
        for path in folder.glob(f"{GRAPHS[backend]}*"):  # a large graph has a second file
            path.unlink()


def _lack(evaluation: dict[str, Any], of_int8: dict[str, Any]) -> str | None:
    """What float32's evaluation has and int8's does not. No test figure has a say in it."""
    views = summary.view_evaluations(of_int8)
    for key, before in summary.view_evaluations(evaluation).items():
        after = views[key]
        if after["threshold"]["value"] is None and before["threshold"]["value"] is not None:
            return "none of its thresholds meets the target on validation"
        if (before["gold"] or {}).get("n_items") != (after["gold"] or {}).get("n_items"):
            return "it cannot be tested on the labels of `evaluate --gold`"
        if before["hatecheck"] and not after["hatecheck"]:
            return "it cannot be tested on the cases of `evaluate --hatecheck`"
    return None


def _compare(before: Predictions, after: Predictions, tolerance: float) -> dict[str, Any]:
    (mean, views), (new_mean, new_views) = _pr_aucs(before), _pr_aucs(after)
    record: dict[str, Any] = {
        "accepted": mean is not None and mean - (new_mean or 0) <= tolerance,
        "tolerance": tolerance,
        "n_texts": len(before),
        "mean_difference": float(np.abs(after.view_scores - before.view_scores).mean()),
        "float32": {"pr_auc": mean},
        "int8": {"pr_auc": new_mean},
    }
    change = f"by {(new_mean or 0) - mean:+.4f}" if mean else "by an amount that cannot be measured"
    if losses := {name: value - new_views[name] for name, value in views.items() if name}:
        name = max(losses, key=losses.__getitem__)
        record["worst"] = {"name": name, "figure": "PR AUC", "loss": losses[name]}
        change += f" on average (at worst by {0 - losses[name]:+.4f}, for {name})"
    if record["accepted"]:
        logger.info("On validation, int8 changes PR AUC %s, which is allowed.", change)
    else:
        logger.warning(
            "int8 is left out: on validation it changes PR AUC %s, and --int8_tolerance is %g.",
            change,
            tolerance,
        )
    return record


def _pr_aucs(scored: Predictions) -> tuple[float | None, dict[str, float]]:
    """The mean over views and then questions, and the figure of each view that can be judged."""
    questions, views = [], {}
    for name, task in scored.tasks.items():
        own, parts = scored.question(name), []
        for view in task.views:
            found = own.view(view)
            parts.append(aucs(found.labels, found.scores) | {"judged": can_be_judged(found.labels)})
            if parts[-1]["judged"]:
                views[dotted(name, view.name)] = parts[-1]["pr_auc"] or 0.0
        questions.append(judged_means(parts) | {"judged": any(p["judged"] for p in parts)})
    return judged_means(questions)["pr_auc"], views
