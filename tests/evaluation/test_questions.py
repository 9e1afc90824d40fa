"""Classes, grades and several questions, evaluated view by view."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, confusion_matrix

from marginal_abuse.errors import UserError
from marginal_abuse.evaluation import (
    Assessment,
    EvaluationResult,
    Target,
    compute_metrics,
    evaluate,
)
from marginal_abuse.evaluation.metrics import metrics_with_intervals
from marginal_abuse.evaluation.report import outcome
from marginal_abuse.evaluation.summary import view_evaluations
from marginal_abuse.files import write_json
from marginal_abuse.stats.bootstrap import FIGURES
from marginal_abuse.tasks import Binary, dotted
from tests.evaluation.synthetic import SEVERITY, TOPIC, asked, predictions, scored

V1 = Path(__file__).parents[1] / "compatibility" / "v1"
TASKS = {"severity": SEVERITY, "topic": TOPIC, "hate": Binary(), "threat": Binary()}
ODD = {"shifts": {"threat": -7.5}, "skipped": {"topic": 0.25}}
VAL, TEST = (asked(TASKS, 400, seed, **ODD) for seed in (1, 2))


def test_each_view_is_evaluated_as_the_yes_no_question_that_it_is(tmp_path):
    def at_least_low(each):
        table = each.table
        scores = (table["severity.p_low"] + table["severity.p_high"]).clip(0, 1)
        return scored((table["severity.label"] > 0).cast(int), scores)

    result = Assessment(VAL, TEST, Target(0.7)).result()
    found, outcomes = result.to_json(), {d.name: outcome(d) for d in result.decisions}
    write_json(tmp_path / "evaluation.json", found)
    assert EvaluationResult.read(tmp_path / "evaluation.json") == result
    views, alone = view_evaluations(found), evaluate(*map(at_least_low, (VAL, TEST)), Target(0.7))
    assert [dotted(*key) for key in views] == list(TEST.decisions) == list(outcomes)
    for key in ("calibrator", "threshold"):
        assert views["severity", "at_least_low"][key] == alone[key]
    assert view_evaluations(alone) == {("", ""): alone}
    topic, answered = found["questions"]["topic"], TEST.table[100:]
    predicted = answered["topic.predicted"].replace_strict(TOPIC.classes, range(3))
    assert topic["confusion"] == confusion_matrix(answered["topic.label"], predicted).tolist()
    assert topic["views"]["is_race"]["test"]["pr_auc"] == pytest.approx(
        average_precision_score(answered["topic.label"] == 1, answered["topic.p_race"])
    )
    assert outcomes["threat"] == "too few to judge"
    assert outcomes["hate"] == "fit"
    assert found["verdict"]["status"] == "unproven"
    assert "'threat'" in found["verdict"]["grounds"][-1]


@pytest.mark.parametrize(
    ("noise", "goal", "status", "words"),
    [
        (0.8, {"recall": 0.7}, "fit", "Fit to ship for 70% recall on each of the 2"),
        (0.8, {}, "no_target", "No target"),
        (6, {"precision": 0.95}, "unfit", "Not fit to ship for 95% precision on any"),
    ],
)
def test_the_overall_verdict(noise, goal, status, words):
    pair = (asked({"": SEVERITY}, seed=seed, noise=noise) for seed in (1, 2))
    found = evaluate(*pair, Target(**goal))["verdict"]
    assert (found["status"], words in found["headline"]) == (status, True)


@pytest.mark.parametrize("shares", [(1, 0), (0, 1), (1, 1)])
@pytest.mark.parametrize("goal", [{}, {"precision": 0.6, "prevalence": 0.2}])
def test_a_question_that_a_split_never_answers_does_not_stop_the_rest(shares, goal):
    tasks = {"hate": Binary(), "severity": SEVERITY}
    pair = (asked(tasks, 150, k, skipped={"severity": share}) for k, share in enumerate(shares))
    result = Assessment(*pair, Target(**goal), slices=["forum"], groups=["about"]).result()
    json.dumps(result.to_json(), allow_nan=False)
    hate, at_least_low, _ = result.decisions
    assert hate.test["pr_auc"] > 0.7
    assert outcome(at_least_low).startswith("too few")


def test_a_released_evaluation_gains_the_keys_that_it_lacks():
    path = V1 / "evaluated/evaluation/evaluation.json"
    stored, found = json.loads(path.read_text()), EvaluationResult.read(path).to_json()
    stored["threshold"] |= {"ruled_out": False, "by_experts": False, "recall_by_target": {}}
    assert found | stored == found | {"format_version": 1}
    assert set(found) == {*evaluate(predictions(50), predictions(50)), "predictions_sha256"}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ([], "has no format version"),
        ({"format_version": 2}, "damaged"),
        ({"format_version": 1, "test": 3}, "damaged"),
    ],
)
def test_a_damaged_evaluation_is_refused(content, words, tmp_path):
    write_json(tmp_path / "evaluation.json", content)
    with pytest.raises(UserError, match=words):
        EvaluationResult.read(tmp_path / "evaluation.json")


@pytest.mark.parametrize("task", [SEVERITY, TOPIC])
def test_a_figure_and_its_interval_share_their_scores_if_windows_differ(task):
    """Each decision has its own highest window, which here ranks far better than the best one."""
    blurred, sharp = (asked({"": task}, 400, 2, noise) for noise in (6, 0.5))
    windows = np.maximum(blurred.decision_scores, sharp.decision_scores)
    columns = {f"{name}.score": windows[:, k] for k, name in enumerate(blurred.decisions)}
    test = replace(blurred.with_columns(**columns), metadata=blurred.metadata | {"shipped": True})
    figures = metrics_with_intervals(test, 0.95)
    assert figures["pr_auc"] == pytest.approx(
        np.mean([decision["pr_auc"] for decision in figures["views"].values()])
    )
    assert figures["cross_entropy"] == compute_metrics(blurred)["cross_entropy"]
    for name in FIGURES:
        low, high = figures[f"{name}_interval"]
        assert low < figures[name] < high


@pytest.mark.parametrize(
    "test", [TEST, TEST.question("topic"), TEST.question("threat"), asked(TASKS, 8)]
)
def test_the_resampled_mean_is_the_stated_one(test):
    found, stated = test.resampler(50).estimates(test.decision_scores), compute_metrics(test)
    for name in FIGURES:
        assert found[name].value == pytest.approx(stated[name])


def test_a_mean_over_questions_is_resampled_by_shared_units():
    items, worse = TEST.resampler(200), asked(TASKS, 400, 2, noise=3, **ODD)
    one, other = items.estimates(TEST.decision_scores), items.estimates(worse.decision_scores)
    both = items.estimates([TEST.decision_scores, worse.decision_scores])
    for name, sign in zip(FIGURES, (1, 1, -1), strict=True):
        assert (sign * np.array((one[name] - other[name]).interval()) > 0).all()
        np.testing.assert_allclose(both[name].draws, (one[name].draws + other[name].draws) / 2)
    grouped = TEST.with_columns(unit=np.arange(400) // 200).resampler(200)
    assert grouped.estimates(TEST.decision_scores)["pr_auc"].interval() is None
