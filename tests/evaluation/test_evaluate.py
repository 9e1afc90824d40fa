import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import polars as pl
import pytest

from marginal_abuse import shipping
from marginal_abuse.evaluation import Target, evaluate
from marginal_abuse.runs import RunFolder
from marginal_abuse.shipping.run_predictions import current_evaluation
from marginal_abuse.stats.calibration import Calibrator
from tests.evaluation.synthetic import hatecheck, predictions, scored, write_run

V1 = Path(__file__).parents[1] / "compatibility" / "v1"


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "run")


def stored(run):
    return json.loads((run / "evaluation" / "evaluation.json").read_text(encoding="utf-8"))


def get_evaluation(run):
    return current_evaluation(RunFolder(run)).to_json()


def changed(run, **columns):
    return replace(run, table=run.table.with_columns(**columns))


def test_no_flags_give_a_threshold_that_reproduces_the_test_figures(cli, run):
    result = cli("evaluate", run)
    assert result.status == 0
    assert "No target was given" in result.out
    found, test = stored(run), predictions(seed=2)
    flagged = Calibrator.from_state(found["calibrator"])(test.scores) >= found["threshold"]["value"]
    assert found["threshold"]["test"]["precision"] == test.labels[flagged].mean()
    low, high = found["test"]["pr_auc_interval"]
    assert low < found["test"]["pr_auc"] < high
    assert (found["format_version"], found["weights"], found["hatecheck"]) == (3, "abc", None)
    assert get_evaluation(run) == found


@pytest.mark.parametrize("goal", [{}, {"precision": 0.5, "prevalence": 0.1}, {"recall": 0.8}])
def test_test_labels_change_no_threshold_and_no_calibrator(goal):
    val, test = predictions(seed=1), predictions(seed=2)
    flip = {name: 1 - pl.col(name) for name in ("label", "soft_label")}
    before, after = (evaluate(val, each, Target(**goal)) for each in (test, changed(test, **flip)))
    assert before["calibrator"] == after["calibrator"]
    assert before["threshold"]["value"] == after["threshold"]["value"] > 0
    assert before["threshold"]["test"] != after["threshold"]["test"]
    assert evaluate(changed(val, **flip), test)["calibrator"] != before["calibrator"]


def test_row_order_changes_no_decision_and_no_interval():
    pair = predictions(seed=1), predictions(seed=2)
    before = evaluate(*pair)
    after = evaluate(*(replace(each, table=each.table.reverse()) for each in pair))
    assert (before["calibrator"], before["threshold"]) == (after["calibrator"], after["threshold"])
    assert before["test"]["pr_auc_interval"] == pytest.approx(after["test"]["pr_auc_interval"])


@pytest.mark.parametrize(
    ("val_noise", "test", "precision", "status", "words"),
    [
        (0.8, predictions(seed=2), 0.8, "fit", "Fit to ship for 80% precision"),
        (0.8, predictions(seed=2, noise=4), 0.8, "unfit", "clearly falls short"),
        (0.8, scored([1] * 7 + [0] * 43, [0.99] * 10 + [0.01] * 40), 0.8, "unproven", "70.0%"),
        (0.8, predictions(seed=2, noise=100), 0.8, "unfit", "chance"),
        (0.8, scored([0, 0], [0.1, 0.9]), 0.8, "unproven", "cannot measure"),
        (0.8, predictions(seed=2), 0.1, "unfit", "flags most negatives"),
        (4, predictions(seed=2, noise=4), 0.75, "unproven", "not ruled out"),
        (4, predictions(seed=2, noise=4), 0.9, "unfit", "at every threshold"),
    ],
)
def test_the_verdict(val_noise, test, precision, status, words):
    found = evaluate(predictions(seed=1, noise=val_noise), test, Target(precision))["verdict"]
    assert found["status"] == status
    assert words in found["headline"]


def test_more_evidence_of_a_good_model_never_makes_it_unfit():
    def status(n_positive):
        labels = np.repeat([1, 0], [n_positive + 1, 100])
        labels[10] = 0
        items = scored(labels, np.linspace(0.99, 0.01, len(labels)))
        return evaluate(items, items, Target(precision=0.9))["verdict"]["status"]

    assert [status(n) for n in (35, 45, 150)] == ["unproven", "unproven", "fit"]


def test_a_group_is_held_against_the_rest_and_not_against_a_total_that_includes_it():
    def cautions(**columns):
        labels = np.repeat([0, 1], [1000, 200])
        scores = np.repeat([0.9, 0.1, 0.9, 0.1, 0.9], [80, 720, 2, 198, 200])
        items = scored(labels, scores, about=np.repeat(["a", "b"], [800, 400]), **columns)
        return " ".join(evaluate(items, items, groups=["about"])["verdict"]["cautions"])

    assert "more often for 'a' than for the rest" in cautions()
    assert "more often" not in cautions(unit=np.arange(1200) // 40)  # two threads hold all 80


def test_a_frozen_run_is_labelled_a_preview_and_a_reversed_scale_is_noticed():
    val, test = predictions(seed=1), predictions(seed=2, frozen=True)
    found = evaluate(val, test.with_columns(score=1 - test.scores))["verdict"]
    assert found["headline"].startswith("Preview")
    assert "reversed" in found["cautions"][1]


def test_hs_brexit_is_too_small_for_90_percent_precision_even_for_a_perfect_model(
    cli, real_data, tmp_path
):
    def oracle(split):
        items = json.loads((real_data / "hs_brexit" / f"HS-Brexit_{split}.json").read_bytes())
        shares = [item["annotations"].count("1") / 6 for item in items.values()]
        return scored([int(share >= 0.5) for share in shares], shares)

    write_run(tmp_path, oracle("dev"), oracle("test"))
    result = cli("evaluate", tmp_path, "--target_precision", 0.9)
    assert result.status == 0
    assert "Too few positives: the validation split has 23 among 168" in result.out
    assert stored(tmp_path)["threshold"]["value"] is None


def test_hatecheck_is_found_in_the_run_and_keeps_cases_with_no_group(cli, run):
    hatecheck().save(run / "predict" / "predictions.parquet")
    result = cli("evaluate", run, "--slices", "[forum, n_votes]", "--groups", "about")
    assert "harmless items are flagged more often for 'b'" in result.out
    assert "HateCheck by target group (overall AUC 0.833)" in result.out
    found = stored(run)
    assert (list(found["slices"]), list(found["groups"])) == (["forum", "n_votes"], ["about"])
    rates = {row["group"]: row["false_positive_rate"] for row in found["hatecheck"]["groups"]}
    assert rates == {"a": 0, "b": 1, None: 0}
    assert [row["accuracy"] for row in found["hatecheck"]["functionalities"]] == [1, 0.5, 1]


def test_another_models_hatecheck_is_never_used(cli, run):
    hatecheck("other").save(run / "predict" / "predictions.parquet")
    assert "different weights" in cli("evaluate", run).err
    assert stored(run)["hatecheck"] is None
    assert cli("evaluate", run, "--hatecheck", run / "predict").status == 2


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--target_precision 90", "such as 0.9"),
        ("--prevalence nan", "prevalence"),
        ("--confidence 1", "confidence"),
        ("--target_precision 0.9 --target_recall 0.5", "not both"),
        ("--slices froum", "'forum'"),
        ("--hatecheck {run}/test", "no column 'functionality'"),
    ],
)
def test_a_bad_flag_is_named_and_nothing_is_written(cli, run, flags, words):
    result = cli("evaluate", run, *(flag.format(run=run) for flag in flags.split()))
    assert result.status == 2
    assert words in result.err
    assert not (run / "evaluation").exists()


@pytest.mark.parametrize(
    ("val", "words"),
    [
        (predictions(weights="other"), "different weights"),
        (predictions(split="test"), "holds the split 'test'"),
        (predictions(0), "no labelled items"),
    ],
)
def test_unusable_predictions_name_the_command_to_run(cli, run, val, words):
    write_run(run, val)
    assert "marginal-abuse" not in cli("evaluate", run).err  # there is no checkpoint to name
    (run / "best.ckpt").touch()
    result = cli("evaluate", run)
    assert result.status == 2
    assert words in result.err
    assert f"marginal-abuse validate {run}" in result.err


def test_missing_predictions_are_made_from_the_checkpoint(cli, tmp_path):
    result = cli("evaluate", tmp_path)
    assert (result.status, "has no best.ckpt" in result.err) == (2, True)
    shutil.copy(V1 / "best.ckpt", tmp_path)
    assert cli("evaluate", tmp_path).status == 0
    released = stored(V1 / "evaluated")["test"]["pr_auc"]
    assert stored(tmp_path)["test"]["pr_auc"] == pytest.approx(released, abs=1e-4)


def test_the_function_writes_what_it_returns_and_shows_it_briefly(run):
    found = shipping.evaluate(str(run), target_precision=0.8)
    assert (found.status, found.summary) == ("fit", stored(run))
    assert f"{found.threshold:.4g} or more" in repr(found)
    assert [decision.threshold.value for decision in found.decisions] == [found.threshold]
    assert len(repr(found)) < 700
    assert len(repr(predictions())) < 100


def test_a_failed_write_leaves_the_earlier_results_whole(cli, run, monkeypatch):
    cli("evaluate", run)
    before = {path: path.read_bytes() for path in (run / "evaluation").iterdir()}
    monkeypatch.setattr(json, "dumps", Mock(side_effect=OSError(28, "No space left on device")))
    assert "No space left" in cli("evaluate", run, "--target_recall", 0.8).err
    assert {path: path.read_bytes() for path in (run / "evaluation").iterdir()} == before


def test_a_stale_evaluation_is_made_again_for_the_same_target(cli, run):
    assert get_evaluation(run)["verdict"]["status"] == "no_target"
    cli("evaluate", run, "--target_recall", 0.8)
    write_run(run, predictions(seed=3, weights="new"), predictions(seed=4, weights="new"))
    found = get_evaluation(run)
    assert found["target"]["recall"] == 0.8
    assert found["threshold"]["value"] != stored(run)["threshold"]["value"]
    assert found["weights"] == "new"
