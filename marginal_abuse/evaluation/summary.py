"""An evaluation, as plain values: every question, and every yes/no view of each.

Named questions are listed under `questions`, and the views of classes or grades under `views`. A
level with one unnamed part is that part, so a yes/no run's evaluation is that of its one view.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from marginal_abuse.data.columns import kept_name
from marginal_abuse.errors import check_version
from marginal_abuse.evaluation.against import Rival, compare_means
from marginal_abuse.evaluation.experts import gold_distribution
from marginal_abuse.evaluation.following import followed_groups
from marginal_abuse.evaluation.intervals import metrics_with_intervals
from marginal_abuse.evaluation.metrics import LEAST_POSITIVES, compute_metrics
from marginal_abuse.evaluation.predictions import Key, Predictions
from marginal_abuse.evaluation.shipped import unlike_bundle
from marginal_abuse.evaluation.target import Target
from marginal_abuse.evaluation.verdict import overall_verdict
from marginal_abuse.evaluation.yes_no import evaluate_view, heading
from marginal_abuse.files import read_json
from marginal_abuse.tasks import Binary, dotted

FORMAT_VERSION = 2


def evaluate(
    validation: Predictions,
    test: Predictions,
    target: Target | None = None,
    *,
    slices: Sequence[str] | None = None,
    groups: Sequence[str] = (),
    hatecheck: Predictions | None = None,
    against: Mapping[Key, Rival] | None = None,
    backgrounds: pl.DataFrame | None = None,
) -> dict[str, Any]:
    """For each view, calibrate and choose a threshold on `validation`, and measure on `test`.

    Args:
        validation: Labelled predictions, which set the calibrators and the thresholds.
        test: Labelled predictions of the same model, which are only measured.
        target: What every threshold must achieve; by default, the best F1.
        slices: Columns of `test` to break the figures down by; by default, its categories.
        groups: Columns of `test` that name the groups an item is about, for fairness.
        hatecheck: The same model's predictions on HateCheck.
        against: Another scorer's scores for the test items, for the views that it has.
        backgrounds: `rater`, and the facts by which to ask whose votes the model follows.

    Returns:
        The content of `evaluation.json`.
    """
    target, rivals, questions = target or Target(), against or {}, {}
    if backgrounds is not None:  # such as a site, which an item and all of its raters may share
        private = [*test.backgrounds, *map(kept_name, backgrounds.columns[1:])]
        test = replace(test, metadata=test.metadata | {"backgrounds": private})
    for name, task in test.tasks.items():
        val, own, views = validation.question(name), test.question(name), {}
        for view in task.decisions:
            cases = hatecheck and hatecheck.question(name).view(view)
            rival = rivals.get((name, view.name))
            rival = rival and rival.select(test.answered(name))
            pair = val.view(view), own.view(view)
            views[view.name] = evaluate_view(*pair, target, slices, groups, cases, rival)
        found = views.get("") or _over("views", views, val, own, target) | _by_class(own)
        followed = followed_groups(own, found, backgrounds, target.confidence)
        questions[name] = found | {"task": task.state()} | followed
    found = questions.get("") or _over("questions", questions, validation, test, target)
    if rivals and list(test.views) != [("", "")]:
        found["against"] = compare_means(view_evaluations(found), test, rivals, target.confidence)
    if caution := unlike_bundle(validation, test):
        found["verdict"]["cautions"].append(caution)
    return {"format_version": FORMAT_VERSION, "as_shipped": not caution} | found


def question_evaluations(evaluation: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each question's part of an evaluation. A question that was asked alone has the empty name."""
    return evaluation.get("questions", {"": evaluation})


def view_evaluations(evaluation: dict[str, Any]) -> dict[Key, dict[str, Any]]:
    """Each view's own yes/no evaluation, by its question's name and its own."""
    return {
        (question, name): view
        for question, part in question_evaluations(evaluation).items()
        for name, view in part.get("views", {"": part}).items()
    }


def read_evaluation(path: Path) -> dict[str, Any]:
    """A stored evaluation of any version, in the present format."""
    stored = read_json(path)
    version = stored.get("format_version") if isinstance(stored, dict) else None
    for older in range(check_version(str(path), version, FORMAT_VERSION), FORMAT_VERSION):
        stored = _MIGRATIONS[older](stored) | {"format_version": older + 1}
    return stored


def _over(
    key: str, parts: dict[str, Any], validation: Predictions, test: Predictions, target: Target
) -> dict[str, Any]:
    """The verdict and the mean figures of several views or questions, with those under `key`."""
    views = {dotted(*names): view for names, view in view_evaluations({key: parts}).items()}
    figures = {
        "validation": compute_metrics(validation),
        "test": metrics_with_intervals(test, target.confidence),
    }
    return {
        "verdict": overall_verdict(views, target),
        **heading(test, target),
        **{split: {n: v for n, v in own.items() if n != key} for split, own in figures.items()},
        "against": None,
        key: parts,
    }


def _by_class(test: Predictions) -> dict[str, Any]:
    task = test.tasks[""]
    counts = np.zeros((len(task.classes),) * 2, dtype=int)
    np.add.at(counts, (test.positions, task.decide(test.probabilities)), 1)
    return {"confusion": counts.tolist(), "gold": gold_distribution(test)}


def _from_version_1(stored: dict[str, Any]) -> dict[str, Any]:
    """It knew one yes/no question."""
    n_items, n_positive = stored["test"]["n_items"], stored["test"]["n_positive"]
    added = {
        "task": Binary().state(),
        "judged": min(n_positive, n_items - n_positive) >= LEAST_POSITIVES,
        "frozen": False,
        "as_shipped": False,
        "private_groups": [],
        "rater_groups": {},
        "rater_group_findings": [],
    }
    return added | dict.fromkeys(("gold", "against", "mistakes", "survey_equivalence")) | stored


_MIGRATIONS = {1: _from_version_1}
