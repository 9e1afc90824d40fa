"""What version 2 stored opens whole.

The files come from a tiny model on simulated data, which reads a context and answers a yes/no
question, one with grades and one with classes. scores.parquet is what `score` gave for the texts
of test/predictions.parquet.
"""

import shutil
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from marginal_abuse import training
from marginal_abuse.evaluation import Predictions, compute_metrics
from marginal_abuse.files import read_json
from marginal_abuse.serving import Scorer, score
from marginal_abuse.shipping import export

STORED = Path(__file__).parent / "v2"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STORED, tmp_path / "run")


@pytest.fixture
def predictions():
    return Predictions.load(STORED / "test/predictions.parquet")


def assert_holds(found, stored):
    """Later versions may add columns."""
    assert_frame_equal(found[stored.columns], stored, rel_tol=0, abs_tol=1e-5)


def assert_scores_as_stored(scorer, predictions):
    found = score(scorer, predictions.table["item", "text", "post"])
    assert_holds(found, pl.read_parquet(STORED / "scores.parquet"))
    assert found["n_windows"].max() > 1
    assert all(0 < found[f"{name}.flagged"].sum() < len(found) for name in scorer.thresholds)


def test_predictions_give_the_figures_that_were_reported(predictions):
    assert [task.kind for task in predictions.tasks.values()] == ["binary", "grades", "classes"]
    figures, reported = (
        pl.json_normalize(found)
        for found in (compute_metrics(predictions), read_json(STORED / "test/metrics.json"))
    )
    assert_holds(figures, reported.drop("n_truncated", "simulated"))


def test_the_checkpoint_gives_its_stored_predictions(run, predictions):
    on_cpu = {"trainer.accelerator": "cpu"}
    again = training.test(run, long_texts="truncate", settings=on_cpu).predictions
    assert again.metadata["weights"] == predictions.metadata["weights"]
    assert_holds(again.table, predictions.table)
    whole = training.test(run, settings=on_cpu).predictions.table
    assert_holds(whole, pl.read_parquet(STORED / "scores.parquet").select(pl.col(r"^.*\.score$")))


@pytest.mark.parametrize("backend", ["torch", "onnx"])
def test_the_bundle_gives_its_stored_scores_and_the_checkpoints(predictions, backend):
    assert_scores_as_stored(Scorer.load(STORED / "bundle", backend=backend), predictions)
    scorer = Scorer.load(STORED / "bundle", backend=backend, long_texts="truncate")
    found = scorer.table(predictions.table["text"], predictions.table)
    assert_holds(found, predictions.table.select(pl.col(r"^.*\.(score|predicted|p_.*)$")))


def test_the_run_exports_again_with_its_stored_evaluation(run, predictions, tmp_path):
    stored = read_json(run / "evaluation/evaluation.json")
    exported = export(run, tmp_path / "bundle")
    assert exported.status == stored["verdict"]["status"]
    assert read_json(run / "evaluation/evaluation.json") == stored
    scorer = Scorer.load(exported)
    assert scorer.thresholds == Scorer.load(STORED / "bundle").thresholds
    assert_scores_as_stored(scorer, predictions)
