"""A `Scorer` takes a run as it takes its bundle, and can be pickled. The data is simulated."""

import multiprocessing
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor
from operator import methodcaller
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal

from marginal_abuse.encoding.features import Batching, TextFeatures
from marginal_abuse.errors import UserError
from marginal_abuse.migrations import upgraded
from marginal_abuse.serving import Scorer
from marginal_abuse.shipping import export
from marginal_abuse.tasks import Binary
from marginal_abuse.tasks.pooling import Pooling

RELEASED = Path(__file__).parent.parent / "compatibility"
TEXTS = ["you are a fool", "", "have a good day", "so rude " * 40]
ITEMS = pl.DataFrame({"text": TEXTS, "post": TEXTS[::-1]})


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("state", ["validated", "evaluated", "outdated"])
def test_a_run_scores_as_its_bundle_and_stays_as_it_was(cli, run, tmp_path, state):
    if state != "validated":
        assert cli("evaluate", run, "--target_recall", 0.5).status == 0
    if state == "outdated":
        for command in ("validate", "test"):
            cli(command, "--ckpt_path", run / "best.ckpt", "--model.pooling", "vote")
    ITEMS.write_csv(texts := tmp_path / "texts.csv")
    before, result = snapshot(run), cli("score", run, texts)
    assert (result.status, snapshot(run) == before) == (0, True)
    bundle = export(run, tmp_path / "bundle", onnx=False)
    found, expected = (
        pl.read_csv(r.out.encode()) for r in (result, cli("score", bundle.path, texts))
    )
    assert_frame_equal(found, expected, rel_tol=0, abs_tol=1e-9)
    assert Scorer.load(run / "best.ckpt").threshold == pytest.approx(bundle.threshold)


def test_the_evaluations_pooling_outlasts_the_predictions(cli, run):
    for command in ("validate", "test"):
        cli(command, "--ckpt_path", run / "best.ckpt", "--model.pooling", "vote")
    assert cli("evaluate", run).status == 0
    expected = Scorer.load(run).table(TEXTS)
    for split in ("val", "test"):
        shutil.rmtree(run / split)
    assert Scorer.load(run).bundle.heads[""].pooling.kind == "vote"
    assert_frame_equal(Scorer.load(run).table(TEXTS), expected)


def test_a_run_that_cannot_be_calibrated_gives_raw_scores_only(cli, run, tmp_path):
    shutil.rmtree(run / "val")
    ITEMS.write_csv(texts := tmp_path / "texts.csv")
    result = cli("score", run, texts, "--threshold", 0.5)
    assert (result.status, "marginal-abuse evaluate" in result.err, result.out) == (2, True, "")
    scorer = pickle.loads(pickle.dumps(Scorer.load(run)))
    assert scorer.predict(ITEMS).columns == ["score", "truncated", "n_windows"]
    with pytest.raises(UserError, match="evaluate"):
        scorer.probabilities(TEXTS)


def test_other_weights_never_get_the_runs_calibration(run):
    shutil.copy(RELEASED / "v1/best.ckpt", run / "other.ckpt")
    with pytest.raises(UserError, match="other weights"):
        Scorer.load(run / "other.ckpt").probabilities(TEXTS)


def test_an_old_run_scores_as_its_stored_bundle():
    run, bundle = Scorer.load(RELEASED / "v2"), Scorer.load(RELEASED / "v2/bundle", backend="torch")
    assert_frame_equal(run.table(TEXTS, ITEMS), bundle.table(TEXTS, ITEMS), abs_tol=1e-6)
    raw, table = run.predict(ITEMS), run.table(TEXTS, ITEMS)
    for name, calibrator in run.bundle.calibrators.items():
        assert np.allclose(calibrator(raw[f"{name}.score"]), table[f"{name}.probability"])
    with pytest.raises(UserError, match="`thresholds`"):
        _ = run.threshold


@pytest.mark.parametrize(("name", "chosen"), [("cpu", "cpu"), ("auto", "cuda"), ("gpu", "cuda")])
def test_scores_and_features_are_on_the_device_that_is_named(run, monkeypatch, name, chosen):
    moves = []
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr(torch.nn.Module, "to", lambda self, device: (moves.append(device), self)[1])
    assert Scorer.load(run, device=name).device == chosen
    TextFeatures.load("scratch", device=name)
    assert moves == [chosen, chosen]


def test_runs_bundles_and_features_share_one_loop(run, bundle, monkeypatch):
    scorers, sizes, loop = [Scorer.load(run), Scorer.load(bundle)], [], Batching.run

    def counted(self, backend, tokens, *padding):
        sizes.append(len(tokens.lengths))
        return loop(self, backend, tokens, *padding)

    monkeypatch.setattr(Batching, "run", counted)
    windows = [scorer.predict(ITEMS)["n_windows"].sum() for scorer in scorers]
    TextFeatures.load("scratch", device="cpu").computed([(text,) for text in TEXTS])
    assert sizes == [*windows, len(TEXTS)]


def test_a_spawned_pool_takes_a_method_with_its_settings_and_context():
    scorer = Scorer.load(RELEASED / "v3/bundle", long_texts="truncate", threshold={"rude": 0})
    halves = [(TEXTS[:2], TEXTS[2:]), (TEXTS[2:], TEXTS[:2])]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        tables = pool.starmap_async(scorer.table, halves).get(120)
    for table, half in zip(tables, halves, strict=True):
        assert_frame_equal(table, scorer.table(*half))
    assert (tables[1]["truncated"][1], tables[1]["rude.flagged"].all()) == (True, True)
    assert scorer.history is not None
    assert pickle.loads(pickle.dumps(scorer)).history is None


@pytest.mark.parametrize("kind", ["bundle", "checkpoint"])
def test_a_pooling_of_version_1_gains_its_task(kind):
    pooling = {"kind": "dense", "weights": [1.0], "bias": 0.0, "label_model": None}
    stored = {"pooling": pooling, "tokenizer": {}, "crowd": {"positive_rate": 0.5}}
    state = upgraded(kind, stored | {"format_version": 1})["pooling"]
    assert state == Pooling.from_state(state).state() == pooling | {"task": Binary().state()}


def test_a_pickle_scores_alike_in_another_process_without_the_files(run, bundle):
    scorers = [Scorer.load(bundle, backend=name) for name in ("torch", "onnx", "int8")]
    scorers.append(Scorer.load(run))
    for scorer in scorers:
        scorer.threshold = float(np.median(scorer.probabilities(TEXTS)))
    copies = [pickle.loads(pickle.dumps(scorer)) for scorer in scorers]
    for folder in (run, bundle):
        shutil.rmtree(folder)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        found = list(pool.map(methodcaller("table", TEXTS), copies))
    for scorer, table in zip(scorers, found, strict=True):
        assert_frame_equal(table, scorer.table(TEXTS))
        assert table["flagged"].sum() == 2
