"""Runs that release 0.1 stored open, score alike and export.

v3-runs holds tiny models on simulated data, whose texts are longer than their length limit. `warm`
went on from another run by a warm start, and `pooling` has a label model over its heads. Each was
evaluated and exported, and `*_scores.csv` is what `score` gave for texts.csv. `study` is the
default study with two methods and three folds.
"""

import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal

from marginal_abuse.data import simulate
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


def test_a_run_that_left_several_labels_over_reads_its_own_again(cli, tmp_path):
    votes = simulate(120, votes_per_item=3).annotations
    words = np.where(votes.label_index, "toxic", np.resize(["fine", "unsure"], votes.n_votes))
    table = votes.items["item", "text"][votes.item_index].with_columns(votes.voters(), label=words)
    table.write_csv(labels := tmp_path / "labels.csv")
    table.write_csv(others := tmp_path / "others.csv")
    run = tmp_path / "run"
    quick = ["--encoder=scratch", "--frozen", "--method=majority", "--out", run]
    assert cli("fit", labels, "--positive=toxic", "--doubts=ignore", *quick).status == 0
    # Release 0.1 had no such setting.
    checkpoint = torch.load(run / "best.ckpt", weights_only=True)
    del checkpoint["datamodule_hyper_parameters"]["source"]["doubts"]
    torch.save(checkpoint, run / "best.ckpt")
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("doubts: ignore", ""))

    result = cli("test", run)
    assert (result.status, "'fine', 'unsure' as negative" in result.err) == (0, True)
    assert "--negative '[fine]'" in cli("test", run, others).err
