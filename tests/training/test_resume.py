import os
import signal
from pathlib import Path

import pytest
import torch
from lightning import Callback

from benchmarks import kills
from marginal_abuse.models.checkpoint import read_checkpoint

JOURNAL = "--trainer.callbacks+=benchmarks.kills.Journal"


class SignalAfter(Callback):
    def __init__(self, batches: int):
        self.batches = batches

    def on_train_batch_end(self, trainer, *args):
        if len(kills.journal(trainer.default_root_dir)) == self.batches:
            os.kill(os.getpid(), signal.SIGTERM)


class OutOfTime(Callback):
    """Asks to stop inside an accumulation window, as Lightning's timer may."""

    def on_train_batch_end(self, trainer, *args):
        trainer.should_stop = trainer.should_stop or args[-1] == 0


@pytest.mark.parametrize(
    ("batches", "option"),
    [
        (7, "--data.num_workers=0"),  # the last batch of an epoch
        (8, "--data.num_workers=1"),
        (9, "--trainer.accumulate_grad_batches=3"),
        (10, "--trainer.val_check_interval=3"),
        (6, "--trainer.limit_train_batches=4"),
    ],
)
def test_a_stopped_run_goes_on_with_the_next_batch(cli, fit_args, tmp_path, batches, option):
    def fit(name, *options):
        return cli(*fit_args(tmp_path / name, "multi_task", JOURNAL, option, *options))

    stopper = [
        f"--trainer.callbacks+={__name__}.SignalAfter",
        f"--trainer.callbacks.batches={batches}",
    ]
    assert fit("calm", "--trainer.max_epochs=3").status == 0
    assert fit("stopped", "--trainer.max_epochs=3", *stopper).status == 143
    assert fit("stopped", "--trainer.max_epochs=3", "--resume").status == 0
    assert kills.journal(tmp_path / "stopped") == kills.journal(tmp_path / "calm")
    for name in ("last.ckpt", "best.ckpt"):
        weights = [
            read_checkpoint(tmp_path / run / name)["state_dict"] for run in ("stopped", "calm")
        ]
        torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_run_that_ended_on_max_steps_can_be_extended(cli, fit_args, tmp_path):
    assert (
        cli(*fit_args(tmp_path / "calm", "majority", JOURNAL, "--trainer.max_epochs=3")).status == 0
    )
    assert cli(*fit_args(tmp_path, "majority", JOURNAL, "--trainer.max_steps=3")).status == 0
    assert (
        cli("fit", "--ckpt_path", tmp_path / "last.ckpt", JOURNAL, "--trainer.max_steps=21").status
        == 0
    )
    assert kills.journal(tmp_path) == kills.journal(tmp_path / "calm")


def test_a_checkpoint_alone_resumes_with_its_own_schedule(cli, fit_args, tmp_path):
    options = ["--trainer.max_epochs=4", "--trainer.accumulate_grad_batches=3"]
    assert (
        cli(
            *fit_args(tmp_path, "majority", *options, f"--trainer.callbacks+={__name__}.OutOfTime")
        ).status
        == 0
    )
    assert read_checkpoint(tmp_path / "last.ckpt")["global_step"] == 1
    assert cli("fit", "--ckpt_path", tmp_path / "last.ckpt").status == 0
    assert read_checkpoint(tmp_path / "last.ckpt")["global_step"] == 4 * 3


def test_a_resumed_run_keeps_a_better_best(cli, fit_args, trained):
    best = read_checkpoint(trained / "best.ckpt")
    best["marginal_abuse"]["val_pr_auc"] = 1.0
    torch.save(best, trained / "best.ckpt")
    assert cli(*fit_args(trained, "multi_label", "--resume", "--trainer.max_epochs=3")).status == 0
    assert read_checkpoint(trained / "best.ckpt")["global_step"] == best["global_step"]


def test_last_is_the_latest_and_a_finished_run_trains_no_more(cli, fit_args, trained):
    before = (trained / "last.ckpt").read_bytes()
    assert read_checkpoint(trained / "last.ckpt")["global_step"] == 2 * 7
    assert cli(*fit_args(trained, "multi_label", "--resume", JOURNAL)).status == 0
    assert kills.journal(trained) == []
    assert (trained / "last.ckpt").read_bytes() == before


@pytest.mark.parametrize("world_size", [1, 2])
def test_real_kills(tmp_path: Path, world_size):
    calm = tmp_path / "calm"
    assert kills.wait(kills.start([kills.fit_command(calm)], world_size)) == [0] * world_size
    kills.kill_and_resume(tmp_path / "term", calm, world_size, signal.SIGTERM, False, seed=1)
    kills.kill_and_resume(tmp_path / "kill", calm, world_size, signal.SIGKILL, True, seed=2)
