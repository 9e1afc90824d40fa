"""Runs that release 0.1 stored open, score alike and export.

v3-runs holds tiny models on simulated data, whose texts are longer than their length limit. `warm`
went on from another run by a warm start, and `pooling` has a label model over its heads. Each was
evaluated and exported, and `*_scores.csv` is what `score` gave for texts.csv. `study` is the
default study with two methods and three folds.
"""

import shutil
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from marginal_abuse.files import read_json

STORED = Path(__file__).parent / "v3-runs"


@pytest.fixture(params=["warm", "pooling"])
def run(request, tmp_path):
    return shutil.copytree(STORED / request.param, tmp_path / request.param)


def assert_scores_as_stored(cli, model, name):
    result = cli("score", model, STORED / "texts.csv")
    assert result.status == 0, result.err
    stored = pl.read_csv(STORED / f"{name}_scores.csv")
    assert_frame_equal(pl.read_csv(result.out.encode())[stored.columns], stored, abs_tol=1e-5)


def test_the_bundle_gives_its_stored_scores(cli, run):
    assert_scores_as_stored(cli, STORED / f"{run.name}_bundle", run.name)


def test_the_run_exports_the_same_bundle_again(cli, run, tmp_path):
    result = cli("export", run, "--out", tmp_path / "bundle")
    assert result.status == 0, result.err
    assert_scores_as_stored(cli, tmp_path / "bundle", run.name)


@pytest.mark.parametrize("keep_predictions", [True, False])
def test_the_run_evaluates_as_it_did(cli, run, keep_predictions):
    stored = read_json(run / "evaluation/evaluation.json")
    if not keep_predictions:
        shutil.rmtree(run / "val")
        shutil.rmtree(run / "test")
    result = cli("evaluate", run, "--target_recall", 0.5)
    assert result.status == 0, result.err
    found = read_json(run / "evaluation/evaluation.json")
    assert found["verdict"]["status"] == stored["verdict"]["status"]
    now, then = (each["threshold"]["validation"] for each in (found, stored))
    assert now["false_positives"] == then["false_positives"]
    assert now["true_positives"] >= then["true_positives"]
    for figure in ("n_items", "pr_auc", "cross_entropy"):
        assert found["test"][figure] == pytest.approx(stored["test"][figure], abs=1e-4)


def test_looking_at_the_run_keeps_its_threshold(cli, run):
    stored = read_json(run / "evaluation/evaluation.json")
    assert cli("evaluate", run).status == 0
    found = read_json(run / "evaluation/evaluation.json")
    assert found["target"] == stored["target"]
    assert found["threshold"]["value"] == stored["threshold"]["value"]


def test_the_studys_recommended_run_exports(cli, tmp_path):
    study = shutil.copytree(STORED / "study", tmp_path / "study")
    assert "finished" in cli("compare", "--out", study, "--status").out
    [checkpoint] = study.glob("runs/*/best.ckpt")
    result = cli("export", checkpoint.parent, "--out", tmp_path / "bundle")
    assert result.status == 0, result.err
    assert cli("score", tmp_path / "bundle", STORED / "texts.csv").out.count("\n") == 31
