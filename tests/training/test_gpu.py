"""These skip without a CUDA device. `pytest -m gpu` runs them alone."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from lightning import Callback

from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.models.checkpoint import KEY, read_checkpoint
from marginal_abuse.serving import Scorer

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
GPU = ["--trainer.accelerator=gpu", "--trainer.devices=1"]


def scores(folder):
    return Predictions.load(folder / "predictions.parquet").scores


@pytest.mark.parametrize(
    "option",
    ["--trainer.precision=bf16-mixed", "--trainer.precision=16-mixed", "--model.compile=true"],
)
def test_a_model_trained_on_a_gpu_scores_alike_on_the_cpu(cli, fit_args, tmp_path, option):
    assert cli(*fit_args(tmp_path, "shared_rater", *GPU, option)).status == 0
    test = ["test", "--ckpt_path", tmp_path / "best.ckpt"]
    cli(*test, *GPU)
    cli(
        *test, "--trainer.accelerator=cpu", "--trainer.precision=32-true", "--out", tmp_path / "cpu"
    )
    np.testing.assert_allclose(scores(tmp_path / "test"), scores(tmp_path / "cpu"), atol=0.02)


def test_bf16_is_the_default_and_thresholds_rest_on_float32(cli, fit_args, tmp_path):
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("needs a GPU with bf16")
    assert cli(*fit_args(tmp_path, "shared_rater", *GPU)).status == 0
    assert read_checkpoint(tmp_path / "best.ckpt")[KEY]["precision"] == "bf16-mixed"
    items = Predictions.load(tmp_path / "val/predictions.parquet").table
    exact = Scorer.load(tmp_path).predict(items)["score"]
    scorer = Scorer.load(tmp_path, device="cuda")
    for judged in (items, scorer.predict(items)):
        np.testing.assert_allclose(judged["score"], exact, atol=1e-5)
    assert 1e-6 < (scorer.table(items["text"])["score"] - exact).abs().max() < 0.02


class ForbidSync(Callback):
    """From the start of the third batch to the end of the fifth, a wait for the GPU raises."""

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        torch.cuda.set_sync_debug_mode("error" if 2 <= batch_idx < 5 else "default")


def test_the_training_step_never_waits_for_the_gpu(cli, fit_args, tmp_path):
    options = ["--trainer.precision=bf16-mixed", f"--trainer.callbacks+={__name__}.ForbidSync"]
    try:
        assert cli(*fit_args(tmp_path, "multi_label", *GPU, *options)).status == 0
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("devices", [1, 2])
def test_nccl(cli, fit_args, tmp_path, devices):
    if torch.cuda.device_count() < devices:
        pytest.skip(f"needs {devices} CUDA devices")
    ddp = [*GPU, f"--trainer.devices={devices}", "--trainer.strategy=ddp"]
    test = ["test", f"--ckpt_path={tmp_path}/best.ckpt"]
    for command in (fit_args(tmp_path, "multi_task"), test):
        subprocess.run(
            [sys.executable, "-m", "marginal_abuse", *command, *ddp], check=True, timeout=300
        )
    cli(*test, *GPU, "--out", tmp_path / "alone")
    np.testing.assert_allclose(scores(tmp_path / "test"), scores(tmp_path / "alone"), atol=1e-5)
