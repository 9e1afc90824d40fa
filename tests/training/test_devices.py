"""What would go wrong on a GPU or in a Slurm job, tried without either."""

import inspect
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop
from lightning.pytorch.utilities import rank_zero_only
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks import kills
from marginal_abuse.errors import UserError
from marginal_abuse.models import Baseline
from marginal_abuse.presets import CONFIGS
from marginal_abuse.training import RaterDataModule
from marginal_abuse.training.parsing import RunCLI, resolve
from marginal_abuse.training.trainer import scoring_trainer


class OneDevice(TorchDispatchMode):
    """Refuses what CUDA refuses and `meta` lets pass. CUDA too takes a scalar from the CPU."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves([args, kwargs]) if isinstance(x, torch.Tensor) and x.ndim]
        if len({tensor.device for tensor in tensors}) > 1:
            raise RuntimeError(f"{function} mixes devices")
        return function(*args, **kwargs or {})


def step_on_meta(model, data):
    """`meta` holds no values, so this also fails wherever a GPU would have to be waited for."""
    data.attach(model, training=True)
    batch = tree_map_only(torch.Tensor, lambda x: x.to("meta"), data.batches("train")[np.arange(8)])
    model.to("meta")
    with OneDevice():
        model.training_step(batch, 0).backward()
    assert all(parameter.grad.is_meta for parameter in model.head.parameters())


@pytest.mark.parametrize("method", sorted(CONFIGS.glob("method/*.yaml")), ids=lambda p: p.stem)
def test_a_training_step_stays_on_its_device(method, labels):
    config = resolve([method, {"model.encoder": "scratch", "data.source.path": labels}])
    config |= {"data.sentences": False}  # picking among them needs values
    if method.stem == "with_text":
        config |= {"data.aggregator.encoder": "scratch"}
    cli = RunCLI(config.items())
    step_on_meta(cli.model, cli.datamodule)


def test_a_tensor_left_on_the_cpu_is_caught(votes):
    class Faulty(Baseline):
        def loss(self, logits, batch):
            return super().loss(logits[torch.arange(len(logits))], batch)

    with pytest.raises(RuntimeError, match="mixes devices"):
        step_on_meta(Faulty(encoder="scratch"), RaterDataModule.from_frame(votes, sentences=False))


def test_float16_leaves_the_choice_of_optimiser_to_torch(votes):
    model = Baseline(encoder="scratch")
    RaterDataModule.from_frame(votes).attach(model, training=True)
    model.trainer = SimpleNamespace(precision="16-mixed", estimated_stepping_batches=9)
    (optimizer,), _ = model.configure_optimizers()
    assert (optimizer.defaults["fused"], optimizer.defaults["foreach"]) == (None, None)


def test_batches_for_cuda_have_few_lengths_and_the_same_scores(votes):
    model, data = Baseline(encoder="scratch", max_length=40), RaterDataModule.from_frame(votes)
    data.attach(model, training=True)
    exact, rows = data.batches("train"), np.arange(103)[:, None]
    data.teardown("fit")
    data.attach(model, training=True, device="cuda")
    padded = data.batches("train")
    assert {padded[row].input_ids.shape[1] for row in rows} <= {16, 32, 40}
    assert len({exact[row].input_ids.shape[1] for row in rows}) > 10
    torch.testing.assert_close(
        *(model.eval()(*batches[rows[0]][:2]) for batches in (exact, padded))
    )


def test_lightning_still_polls_by_the_name_that_we_replace():
    assert "self._broadcast_sigterm_tensor()" in inspect.getsource(_TrainingEpochLoop.advance)


@pytest.fixture
def in_job(monkeypatch, tmp_path):
    """A trainer, made where Slurm has set these variables."""
    monkeypatch.setattr(rank_zero_only, "rank", 0)  # Lightning's own global, which a trainer sets

    def make(devices, **variables):
        variables = {"JOB_ID": 7, "NNODES": 1, "PROCID": 0, "LOCALID": 0, "NODEID": 0} | variables
        for name, value in variables.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))
        settings = {"accelerator": "cpu", "num_nodes": 1, "enable_progress_bar": False}
        return scoring_trainer(settings | {"devices": devices}, tmp_path)

    return make


@pytest.mark.parametrize(
    "job",
    [
        {"NTASKS": 1},
        {"NTASKS": 4},
        {"NTASKS": 1, "NTASKS_PER_NODE": 1},
        {"NTASKS": 1, "STEP_NUM_TASKS": 1},
    ],
)
def test_one_process_in_a_slurm_job_starts_its_own_ranks(in_job, job):
    trainer = in_job(4, **job)
    assert trainer.world_size == 4
    assert not trainer.strategy.cluster_environment.creates_processes_externally


def test_sruns_tasks_are_the_ranks(in_job):
    tasks = {"NTASKS": 4, "STEP_NUM_TASKS": 4, "PROCID": 2, "LOCALID": 2}
    with pytest.raises(UserError, match="--ntasks-per-node 4"):
        in_job(4, **tasks)
    with pytest.raises(UserError, match=r"--trainer\.devices 4"):
        in_job(2, **tasks, NTASKS_PER_NODE=4)
    trainer = in_job(4, **tasks, NTASKS_PER_NODE=4)
    assert (trainer.world_size, trainer.global_rank) == (4, 2)


def test_a_notebook_uses_one_device(in_job, monkeypatch):
    monkeypatch.setattr(sys, "ps1", "In :", raising=False)
    assert in_job(4).world_size == 1


def test_two_ranks_in_a_batch_job_make_one_folder_and_count_their_steps(fit_args, tmp_path):
    command = [arg for arg in fit_args("") if "default_root_dir" not in arg]
    job = {"SLURM_NTASKS": "4", "SLURM_PROCID": "0", "MASTER_PORT": str(kills.free_port())}
    done = subprocess.run(
        [sys.executable, CONFIGS.parent / "main.py", *command, "--trainer.devices=2"],
        cwd=tmp_path,
        env=os.environ | job | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=400,
    )
    (run,) = (tmp_path / "runs").iterdir()
    assert done.stdout.split() == [f"runs/{run.name}/best.ckpt"], done.stderr
    assert "8 steps of 32 items each, shared among 2 devices" in done.stderr
    assert len(re.findall("8 steps may be too few", done.stderr)) == 1
