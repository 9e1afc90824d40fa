"""Real two-process runs over gloo."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from polars.testing import assert_frame_equal

from benchmarks import kills
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.models.checkpoint import read_checkpoint

ROOT = Path(__file__).parents[2]
MAIN = Path(__file__).with_name("counting_threads.py")
JOURNAL = "--trainer.callbacks+=benchmarks.kills.Journal"
NO_LOGS = "--trainer.logger=false"  # or each rank imports TensorBoard
METHODS = ["majority", "snorkel", "multi_label", "multi_task", "shared_rater"]
METHODS += ["multi_label_double_loss", "multi_task_two_step", "multi_label_label_model"]


def test_every_model_trains_and_evaluates_as_on_one_process(cli, fit_args, tmp_path):
    commands = []
    for method in METHODS:
        checkpoint = f"--ckpt_path={tmp_path / method / 'best.ckpt'}"
        fit = fit_args(tmp_path / method, method, JOURNAL, "--score=[]")
        commands += [fit, ["test", checkpoint]]
    commands.append(["predict", checkpoint, "--data.batch_size=500"])  # rank 1 gets nothing
    assert kills.wait(kills.start(commands, 2), 400) == [0, 0]

    for method in METHODS:
        run = tmp_path / method
        for epoch in (0, 1):
            batches = [entry for rank in (0, 1) for entry in kills.journal(run, rank)]
            rows = [row for at, _, batch in batches if at == epoch for row in batch]
            assert sorted(rows) == list(range(103))
        cli("test", "--ckpt_path", run / "best.ckpt", "--out", run / "alone")
        two, one = (
            json.loads((run / name / "metrics.json").read_text()) for name in ("test", "alone")
        )
        assert two == pytest.approx(one, abs=1e-9)
        assert two["n_items"] == 37
        assert_same_predictions(run / "test", run / "alone")
    cli("predict", checkpoint, "--data.batch_size=500", "--out", run / "alone")
    assert_same_predictions(run / "predict", run / "alone")


def assert_same_predictions(*folders):
    assert_frame_equal(*(Predictions.load(f / "predictions.parquet").table for f in folders))


@pytest.mark.parametrize("method", ["majority_soft", "shared_rater"])
def test_the_gradient_equals_one_processs_on_the_same_global_batch(
    cli, fit_args, votes, tmp_path, encoder_folder, method
):
    """After one step AdamW's first moment is a tenth of the gradient."""
    encoder = encoder_folder("bert", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    votes.sample(fraction=0.6, seed=0).write_csv(tmp_path / "uneven.csv")
    options = [f"--model.encoder={encoder}", f"--data.source.path={tmp_path / 'uneven.csv'}"]
    options += ["--trainer.max_steps=1", "--trainer.gradient_clip_val=0", NO_LOGS, "--score=[]"]
    split = ["--data.batch_size=4", "--trainer.accumulate_grad_batches=2"]
    assert kills.wait(kills.start([fit_args(tmp_path / "two", method, *options, *split)], 2)) == [
        0,
        0,
    ]
    assert cli(*fit_args(tmp_path / "one", method, *options)).status == 0
    two, one = (
        [state["exp_avg"] for state in checkpoint["optimizer_states"][0]["state"].values()]
        for checkpoint in (read_checkpoint(tmp_path / run / "last.ckpt") for run in ("two", "one"))
    )
    assert max(moment.abs().max() for moment in one) > 1e-3
    torch.testing.assert_close(two, one, rtol=1e-4, atol=1e-7)


def test_an_encoder_with_unused_weights_trains(fit_args, tmp_path, encoder_folder):
    encoder = encoder_folder("albert", embedding_size=8)  # has a pooler
    command = fit_args(tmp_path / "run", "majority", f"--model.encoder={encoder}", NO_LOGS)
    assert kills.wait(kills.start([command], 2)) == [0, 0]


def test_a_refusal_ends_every_rank(fit_args, trained):
    assert kills.wait(kills.start([fit_args(trained)], 2)) == [2, 2]


def assert_gloo_threads_ended(printed):
    counts = re.findall(r"gloo threads: (\d+), then (\d+)", printed)
    assert counts
    assert all(int(running) > 0 and int(left) == 0 for running, left in counts), counts


def test_sigterm_to_the_group_under_lightnings_own_launcher(fit_args, tmp_path, capfd):
    options = [JOURNAL, "--trainer.devices=2", "--trainer.max_epochs=500"]
    environment = {**os.environ, "MARGINAL_ABUSE_CACHE": str(tmp_path / "cache")}
    with (tmp_path / "log").open("w") as log:
        job = subprocess.Popen(
            [sys.executable, MAIN, *fit_args(tmp_path, "dawid_skene", *options)],
            cwd=ROOT,
            env=environment,
            stderr=log,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + 300
        while len(kills.journal(tmp_path)) < 6 and job.poll() is None:
            assert time.monotonic() < deadline, (tmp_path / "log").read_text()
            time.sleep(0.05)
        os.killpg(job.pid, signal.SIGTERM)
        assert job.wait(120) == 143, (tmp_path / "log").read_text()
    finally:
        if job.poll() is None:
            os.killpg(job.pid, signal.SIGKILL)
    assert_gloo_threads_ended(capfd.readouterr().out)
    saved = read_checkpoint(tmp_path / "last.ckpt")["RaterDataModule"]["batches_done"]
    assert saved == len(kills.journal(tmp_path, 0)) == len(kills.journal(tmp_path, 1))


def test_two_torchrun_nodes_train_and_test(fit_args, tmp_path, capfd):
    for command in (
        fit_args(tmp_path, "multi_label"),
        ["test", f"--ckpt_path={tmp_path}/best.ckpt"],
    ):
        launcher = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nnodes=2",
            "--nproc-per-node=1",
        ]
        launcher += ["--master-addr=127.0.0.1", f"--master-port={kills.free_port()}"]
        options = ["--trainer.num_nodes=2", "--trainer.devices=1", "--trainer.accelerator=cpu"]
        options.append("--trainer.strategy=ddp")
        agents = [
            subprocess.Popen(
                [*launcher, f"--node-rank={node}", MAIN, *command, *options],
                cwd=ROOT,
                env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
            )
            for node in (0, 1)
        ]
        try:
            assert [agent.wait(300) for agent in agents] == [0, 0]
        finally:
            for agent in agents:
                agent.terminate()
        assert_gloo_threads_ended(capfd.readouterr().out)
    plan = read_checkpoint(tmp_path / "last.ckpt")["marginal_abuse"]["plan"]
    assert plan["processes"] == 2
    assert json.loads((tmp_path / "test/metrics.json").read_text())["n_items"] == 37
