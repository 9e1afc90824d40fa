"""A GPU's default precision, tried on made-up cards. The CPU's autocast stands in for CUDA's."""

import pickle

import numpy as np
import polars as pl
import pytest
import torch

from marginal_abuse.encoding.features import Batching, TextFeatures, has_bf16
from marginal_abuse.models.checkpoint import KEY, read_checkpoint
from marginal_abuse.serving import Scorer
from marginal_abuse.training.config import RunConfig

TEXTS = ["you are a fool", "", "have a good day", "so rude " * 40]


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Call it, and whatever asks about the device is told of a GPU that has bf16."""

    def pretend():
        on, autocast = Batching.on, torch.autocast
        monkeypatch.setattr(Batching, "on", lambda _, *limits: on("cuda", *limits))
        monkeypatch.setattr("torch.autocast", lambda _, *a, **k: autocast("cpu", *a, **k))
        for module in ("encoding.features", "training.trainer"):
            monkeypatch.setattr(f"marginal_abuse.{module}.has_bf16", lambda _: True)

    return pretend


@pytest.mark.parametrize(
    ("cards", "expected"),
    [([], False), ([(7, 5)], False), ([(8, 0), (9, 0)], True), ([(9, 0), (7, 0)], False)],
)
def test_bf16_needs_ampere_or_later(monkeypatch, cards, expected):
    monkeypatch.setattr("torch.cuda.device_count", lambda: len(cards))
    monkeypatch.setattr("torch.cuda.get_device_capability", cards.__getitem__)
    assert Batching.on("cuda", None, 384).bf16 == expected
    assert not has_bf16("cpu")


def test_a_gpus_passes_are_sized_by_tokens():
    lengths = np.array([250] * 64 + [20] * 600)
    assert [*map(len, Batching.on("cuda", None, 384).split(lengths))] == [64, 512, 88]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], "bf16-mixed"),
        (["--trainer.precision=32-true"], "32-true"),
        (["--trainer.plugins+=lightning.pytorch.plugins.Precision"], "32-true"),
        (["--model.frozen=true"], "32-true"),
    ],
)
def test_training_is_in_bf16_unless_told(cli, fit_args, tmp_path, as_on_a_gpu, options, expected):
    as_on_a_gpu()
    assert cli(*fit_args(tmp_path, "majority", "--trainer.max_steps=1", *options)).status == 0
    assert read_checkpoint(tmp_path / "best.ckpt")[KEY]["precision"] == expected
    assert RunConfig.of(tmp_path / "config.yaml")["trainer.precision"] != "bf16-mixed"
    stored = pl.read_parquet(tmp_path / "val/predictions.parquet")
    np.testing.assert_allclose(
        Scorer.load(tmp_path).predict(stored)["score"], stored["score"], atol=1e-5
    )


def test_a_float32_run_goes_on_in_bf16(cli, fit_args, trained, as_on_a_gpu):
    as_on_a_gpu()
    longer = "--trainer.max_epochs=3", "--resume=true"
    assert cli(*fit_args(trained, "multi_label", *longer)).status == 0
    assert read_checkpoint(trained / "last.ckpt")[KEY]["precision"] == "bf16-mixed"


def test_scores_are_in_bf16_but_not_those_that_judge(trained, as_on_a_gpu):
    exact = Scorer.load(trained).table(TEXTS)["score"]
    as_on_a_gpu()
    scorer, asked = Scorer.load(trained), Scorer.load(trained, float32=True)
    assert 1e-6 < (scorer.table(TEXTS)["score"] - exact).abs().max() < 0.02
    judged = scorer.predict(pl.DataFrame({"text": TEXTS}))
    for table in (judged, asked.table(TEXTS), pickle.loads(pickle.dumps(asked)).table(TEXTS)):
        np.testing.assert_allclose(table["score"], exact, atol=1e-6)


def test_the_cache_keeps_features_of_each_precision_apart(as_on_a_gpu):
    def features(**options):
        return TextFeatures.load("scratch", texts=TEXTS, **options).cached([*zip(TEXTS)])

    exact = features()
    as_on_a_gpu()
    rounded = features()
    assert rounded.dtype == np.float32
    assert 1e-6 < np.abs(rounded - exact).max() < 0.05
    assert (features(float32=True) == exact).all()
