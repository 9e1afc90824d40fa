"""A bundle of version 3 opens whole, with each backend's own thresholds.

v3/best.ckpt went on from v2's by a warm start, on the same simulated data. v3/bundle was exported
from it with --int8. onnx.parquet and int8.parquet are what `score` gave for texts.parquet.
"""

import shutil
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from marginal_abuse import training
from marginal_abuse.evaluation import Predictions
from marginal_abuse.files import read_json
from marginal_abuse.serving import Scorer, score

STORED = Path(__file__).parent / "v3"


@pytest.mark.parametrize(
    ("backend", "name", "tolerance"),
    [("torch", "onnx", 1e-5), ("onnx", "onnx", 1e-5), ("int8", "int8", 0.03)],
)
def test_each_backend_gives_its_stored_scores(backend, name, tolerance):
    stored = pl.read_parquet(STORED / f"{name}.parquet")
    if backend == "int8":  # processors round it differently, which may tip a flag
        stored = stored.select(pl.col(pl.Float64))
    found = score(Scorer.load(STORED / "bundle", backend=backend), STORED / "texts.parquet")
    assert_frame_equal(found[stored.columns], stored, rel_tol=0, abs_tol=tolerance)


def test_int8_is_the_default_and_has_its_own_thresholds():
    manifest, scorer = read_json(STORED / "bundle/bundle.json"), Scorer.load(STORED / "bundle")
    name, own = next(iter(manifest["on_int8"]["questions"].items()))
    assert scorer.backend == "int8"
    assert scorer.thresholds[name] == own["threshold"] != manifest["questions"][name]["threshold"]


def test_the_checkpoint_agrees_with_the_bundle(tmp_path):
    shutil.copy(STORED / "best.ckpt", tmp_path)
    found = training.test(tmp_path, settings={"trainer.accelerator": "cpu"}).predictions.table
    whole, scores = ~found["truncated"], pl.col(r"^.*\.score$")
    stored = pl.read_parquet(STORED / "onnx.parquet").filter(whole).select(scores)
    assert_frame_equal(found.filter(whole)[stored.columns], stored, rel_tol=0, abs_tol=1e-5)


def test_a_warm_start_from_the_bundle_tests_only_what_it_never_learnt_from(tmp_path):
    data = "simulated:n_items=300,n_raters=6,prevalence=0.5,questions=3,context=1"
    settings = {"model.warm_start": str(STORED / "bundle"), "trainer.max_steps": 1}
    run = training.fit(
        data, out=tmp_path, context=["post"], split_seed=1, settings=settings, score=["test"]
    )
    tested = Predictions.load(run.predictions("test")).table["item"]
    assert set(tested) == set(pl.read_parquet(STORED / "texts.parquet")["item"])
