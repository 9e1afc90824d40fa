"""Kill training at random moments, resume it, and compare with an undisturbed run.

The kills are SIGTERM and SIGKILL, on one process and on two, after a random batch or in the middle
of a save. The data is simulated. A resumed run must skip and repeat no batch, and end with the
undisturbed run's weights: exactly on one process, and within 1e-5 on two.
"""

import json
import multiprocessing
import os
import random
import secrets
import signal
import socket
import sys
import tempfile
import time
from contextlib import suppress
from itertools import product
from pathlib import Path

import torch
from lightning import Callback

from benchmarks.harness import command_line
from marginal_abuse.cli import main
from marginal_abuse.models.checkpoint import read_checkpoint

# Forking from a server that has imported torch saves ten seconds a process.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "benchmarks.kills",
        "marginal_abuse.training.fitting",
        "transformers.models.bert.modeling_bert",
    ]
)


class Journal(Callback):
    """Appends each training batch's rows to RUN/journal.RANK, and waits where it is told to."""

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        path = Path(trainer.default_root_dir, f"journal.{trainer.global_rank}")
        with path.open("a") as file:
            print(json.dumps([trainer.current_epoch, batch_idx, batch.row.tolist()]), file=file)
        while _hold(trainer.default_root_dir, trainer.current_epoch, batch_idx).exists():
            time.sleep(0.01)


def _hold(run, epoch, batch):
    return Path(f"{run}.hold-{epoch}-{batch}")


def journal(run, rank=0):
    path = Path(run, f"journal.{rank}")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def _rank_main(commands, environment):
    os.environ.update(environment)
    torch.set_num_threads(1)
    for command in commands:
        if status := main([str(arg) for arg in command]):
            sys.exit(status)


def free_port():
    """It is below the ports that Linux hands out, so no other connection takes it meanwhile."""
    while True:
        with socket.socket() as listener, suppress(OSError):
            listener.bind(("127.0.0.1", port := 20_000 + secrets.randbelow(12_000)))
            return port


def start(commands, world_size):
    """Run command lines in turn, as `world_size` ranks that an outside launcher started."""
    shared = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    options = ["--trainer.accelerator=cpu", f"--trainer.devices={world_size}"]
    commands = [[*command, *options, "--trainer.enable_progress_bar=false"] for command in commands]
    processes = []
    for rank in range(world_size):
        own = {"LOCAL_RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"} if world_size > 1 else {}
        processes.append(CONTEXT.Process(target=_rank_main, args=(commands, shared | own)))
        processes[-1].start()
    return processes


def wait(processes, seconds=240):
    """The exit statuses. A process that hangs is killed, and its status is None."""
    deadline = time.monotonic() + seconds
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
    statuses = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return statuses


def fit_command(run, every_step=False):
    return [
        "fit",
        "--config=configs/method/shared_rater.yaml",
        "--data.source.path=simulated:n_items=250,n_raters=8",
        "--model.encoder=scratch",
        "--data.batch_size=6",
        "--trainer.accumulate_grad_batches=2",
        "--trainer.max_epochs=3",
        "--trainer.logger=false",
        "--trainer.callbacks+=benchmarks.kills.Journal",
        f"--trainer.default_root_dir={run}",
        f"--checkpoint_minutes={0 if every_step else 0.003}",
        "--resume",
    ]


def kill_and_resume(run, undisturbed, world_size, number, during_save, seed):
    """Assert that the resumed run saw the right batches and ended with the right weights."""
    chance = random.Random(seed)
    expected = [journal(undisturbed, rank) for rank in range(world_size)]
    after = chance.randrange(1, (latest := len(expected[0]) - 6) - 4)
    # On a busy machine, the run could otherwise finish before the signal is sent.
    (hold := _hold(run, *expected[0][latest - 1][:2])).touch()
    command = fit_command(run, every_step=during_save)
    processes = start([command], world_size)
    while len(journal(run)) < after and processes[0].is_alive():
        time.sleep(0.002)
    while during_save and not list(run.glob(".*.ckpt.*.partial")):
        if len(journal(run)) >= latest or not processes[0].is_alive():
            break
    time.sleep(0 if during_save else chance.uniform(0, 0.02))
    # SIGTERM goes to one rank only, which is the hard case; SIGKILL takes the whole job.
    if number == signal.SIGTERM:
        os.kill(chance.choice(processes).pid, number)
    else:  # stopped first, or one rank could fail over the other's death before its own
        for sent, process in product((signal.SIGSTOP, number), processes):
            os.kill(process.pid, sent)
    hold.unlink()
    assert wait(processes) == [143 if number == signal.SIGTERM else -9] * world_size

    saved = 0
    if (run / "last.ckpt").exists():
        saved = read_checkpoint(run / "last.ckpt")["RaterDataModule"]["batches_done"]
    for rank in range(world_size):
        seen = journal(run, rank)
        assert seen == expected[rank][: len(seen)]
        assert len(seen) == saved if number == signal.SIGTERM else len(seen) >= saved
        (run / f"journal.{rank}").unlink(missing_ok=True)
    assert wait(start([command], world_size)) == [0] * world_size
    for rank in range(world_size):
        assert journal(run, rank) == expected[rank][saved:]
    for name in ("last.ckpt", "best.ckpt"):
        ours, theirs = (
            read_checkpoint(folder / name)["state_dict"] for folder in (run, undisturbed)
        )
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0 if world_size == 1 else 1e-5)
    assert not list(run.glob(".*.partial"))
    return after, saved


def kills(times: int = 20):
    """Kill training so many times, and check each resumed run."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for world_size in (1, 2):
            statuses = wait(start([fit_command(folder / f"calm{world_size}")], world_size))
            assert statuses == [0] * world_size
        for seed in range(times):
            world_size, during_save = 1 + seed % 2, seed // 4 % 2 == 1
            number = (signal.SIGTERM, signal.SIGKILL)[seed // 2 % 2]
            runs = folder / str(seed), folder / f"calm{world_size}"
            after, saved = kill_and_resume(*runs, world_size, number, during_save, seed)
            moment = "in the next save" if during_save else "at once"
            print(f"ok: {number.name}, {world_size} ranks, batch {after}, {moment}; kept {saved}")
    print(f"{times} of {times} kills resumed exactly")


EXPERIMENTS = [kills]

if __name__ == "__main__":
    command_line(*EXPERIMENTS)
