"""Train a study's runs, each in a process of its own: on this machine, or as Slurm job arrays.

A launcher takes `Job`s, and yields each once it has ended. A job's outcome is a file in its run's
folder, never a return value. The calling process imports no torch.
"""

import getpass
import logging
import multiprocessing
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from types import ModuleType
from typing import Any

import submitit

from marginal_abuse.data import Source
from marginal_abuse.encoding import chosen_threads
from marginal_abuse.errors import UserError
from marginal_abuse.files import read_json, write_json
from marginal_abuse.plugins import import_class
from marginal_abuse.study.plan import Resolved, checksums
from marginal_abuse.study.store import StoredRun

_MOST_RUNS_ON_A_GPU = 4
# How torch, CUDA and cuBLAS say so. A GPU is "busy" if it is set to take one process only.
_GPU_IS_FULL = "CUDA.*out of memory|STATUS_ALLOC_FAILED|busy or unavailable"
_SECONDS_TO_SAVE = 30
_LARGEST_ARRAY = 1000  # Slurm's default MaxArraySize is 1001
_LONGEST_PAUSE = 30
# A network file system can show a job's files some time after the job has left the queue.
_SECONDS_TO_APPEAR = 60
# This process has used thread pools, so it is unsafe to fork. A fork server has only imported.
_CONTEXT: Any = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")
logger = logging.getLogger(__name__)


class Fitter:
    """All that a study asks of torch. It is used only in workers. Tests have a quick stand-in."""

    # Workers are forked from a process that has imported these, which saves seconds on each run.
    preload: tuple[str, ...] = (
        "marginal_abuse.training.fitting",
        "transformers.models.bert.modeling_bert",
        "torch._dynamo",
        "torch.utils.tensorboard",
    )

    def resolve(self, layers: list[Any]) -> Resolved:
        """Return every setting of `fit`, and the names of those that the method ignores.

        `layers` are paths of configs and dicts of settings. A later one overrides an earlier.
        """
        from marginal_abuse.models import MultiRater
        from marginal_abuse.training.parsing import resolve

        # Not `fit`'s default method, which an axis or a trial that sets targets would switch off.
        config = resolve([{"model": "Baseline"}, *layers])
        if config.get("model.rater_scores", False) is None:
            config |= {"model.rater_scores": False}  # items × raters, for every run, is too much
        learns_from_votes = issubclass(import_class(config["model"], object), MultiRater)
        return config, ("data.soft", "data.aggregator") if learns_from_votes else ()

    def gpu_memories(self) -> list[float]:
        """Return the memory of each GPU that torch sees, in GiB."""
        from torch import cuda

        gpus = map(cuda.get_device_properties, range(cuda.device_count()))
        return [gpu.total_memory / 2**30 for gpu in gpus]

    def train(self, run: StoredRun, splits: tuple[str, ...]) -> None:
        """Fit or resume, and leave predictions for these splits."""
        import torch

        from marginal_abuse.training import fit

        torch.set_num_threads(chosen_threads())  # torch read it before the fork
        fit(
            configs=[run.settings],
            settings={"trainer.enable_progress_bar": False, "trainer.devices": 1},
            out=run,
            resume=True,
            score=splits,
        )


@dataclass(eq=False)
class Job(submitit.helpers.Checkpointable):
    """One run's work. On Slurm, it is queued again at its time limit or when it is preempted.

    Attributes:
        fitter: What trains it.
        folder: The run's folder, which holds its settings and gets its outcome.
        source: Its labels.
        checksums: Those that the source's files had when the study read them.
        splits: The splits to leave predictions for.
        keep_best: Whether best.ckpt stays once the run has finished.
    """

    fitter: Fitter
    folder: StoredRun
    source: Source
    checksums: list[str]
    splits: tuple[str, ...]
    keep_best: bool

    def __call__(self) -> None:
        folder = self.folder
        with folder.lock():
            if folder.finished:  # by the worker of an earlier call, while this one waited
                return
            _send_output_to(folder.log)
            started = time.monotonic()
            try:
                self._train()
                folder.finish(self.splits, time.monotonic() - started)
                folder.prune(self.keep_best)
            except UserError as error:
                print(f"error: {error}")
                folder.fail(error)
            except Exception as error:
                traceback.print_exc()
                is_full = re.search(_GPU_IS_FULL, str(error))
                advice = "The GPU has no room. Try fewer --workers, or a lower --data.batch_size."
                folder.fail(advice if is_full else f"{type(error).__name__}: {error}")
            sys.stdout.flush()

    def _train(self) -> None:
        """Train or resume the run, on the data that the study read and on no other."""
        self._check_data()
        if not self.folder.last.is_file():
            self.folder.reset()  # a best.ckpt alone cannot be resumed
        try:
            self.fitter.train(self.folder, self.splits)
        finally:
            self._check_data()

    def _check_data(self) -> None:
        """Refuse data that has changed, and remove any checkpoint that may have learnt from it."""
        if checksums(self.source) != self.checksums:
            self.folder.reset()
            raise UserError(f"{self.source.path} changed while the study ran. Start it again.")


Ended = Generator[Job, None, None]  # jobs, each as it ends
Launcher = Callable[[list[Job]], Ended]


def _send_output_to(log: Path) -> None:
    """Append all that this process prints from now on to a file, compiled code's output too."""
    package = logging.getLogger("marginal_abuse")
    package.handlers = [logging.StreamHandler()]
    package.propagate = False
    package.setLevel(logging.INFO)
    with log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(file.fileno(), stream.fileno())


def worker_slots(
    workers: int | None, gpus: Sequence[int] | None, memories: list[float], run_memory: float = 10
) -> list[dict[str, str]]:
    """Return each local worker's environment variables: its GPU, and its share of the threads.

    A small run leaves most of a GPU idle. So by default each GPU gets up to four workers, as far as
    the cores and the smallest GPU's memory allow. Without GPUs there are two workers, or one for
    every four cores.

    Args:
        workers: How many runs to train at a time.
        gpus: The numbers of the GPUs to use. None is all of them.
        memories: What `Fitter.gpu_memories` returned.
        run_memory: The GiB of GPU memory that a run needs. The default is meant for RoBERTa-base.
    """
    from joblib import cpu_count  # unlike the standard library's, it knows a container's quota

    seen = range(len(memories))
    gpus = seen if gpus is None else gpus
    if unknown := set(gpus) - set(seen):
        raise UserError(f"There is no GPU {min(unknown)}: PyTorch sees {len(seen)} here.")
    visible = os.getenv("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else seen
    devices = [str(names[gpu]) for gpu in gpus]
    cores = cpu_count()
    if gpus and not workers:
        room = int(min(memories[gpu] for gpu in gpus) / run_memory)
        workers = len(gpus) * max(1, min(room, cores // len(gpus), _MOST_RUNS_ON_A_GPU))
    workers = workers or max(min(cores, 2), cores // 4)
    threads = max(1, min(cores // workers, chosen_threads()))
    pools = dict.fromkeys(
        ("OMP_NUM_THREADS", "POLARS_MAX_THREADS", "RAYON_NUM_THREADS"), str(threads)
    )
    return [pools | {"CUDA_VISIBLE_DEVICES": gpu} for gpu in (devices or [""]) * workers][:workers]


def run_locally(slots: list[dict[str, str]], jobs: list[Job]) -> Ended:
    """Run jobs on this machine, one at a time in each slot, and yield each as it ends.

    `slots` is from `worker_slots`.
    """
    waiting = jobs[::-1]
    free = slots[::-1]
    running: dict[Any, Any] = {}
    try:
        while waiting or running:
            while waiting and free:
                job = waiting.pop()
                slot = free.pop()
                # A process for each run: no state, memory or crash passes to the next.
                process = _CONTEXT.Process(target=_be_worker, args=(os.environ | slot, job))
                _without_main(process.start)
                running[process.sentinel] = process, job, slot
            for sentinel in wait(running):
                process, job, slot = running.pop(sentinel)
                process.join()
                if not job.folder.has_outcome:
                    job.folder.fail(
                        "The process was killed, perhaps for want of memory. Try fewer --workers."
                        if process.exitcode == -9
                        else f"The process ended with status {process.exitcode} and left no result."
                    )
                free.append(slot)
                yield job
    finally:
        for process, *_ in running.values():
            process.terminate()  # `fit` saves where it is
        for process, *_ in running.values():
            process.join(_SECONDS_TO_SAVE)
            process.kill()


@contextmanager
def worker_process(fitter: Fitter) -> Iterator[Callable[..., Any]]:
    """Yield `call(function, *args)`, which returns that function's result from a worker process.

    This worker and all later ones start with the fitter's modules loaded.

    A repeated call gets the first one's result.
    """
    answers: dict[str, Any] = {}

    def call(function: Callable[..., Any], *args: Any) -> Any:
        if (key := repr((function, args))) not in answers:
            answers[key] = _without_main(pool.submit, function, *args).result()
        return answers[key]

    _CONTEXT.set_forkserver_preload([__name__, *fitter.preload])
    with ProcessPoolExecutor(1, _CONTEXT, _be_worker, (dict(os.environ),)) as pool:
        yield call


def _without_main(start: Callable[..., Any], *args: Any) -> Any:
    """Return `start(*args)`, with the caller's script hidden: a new worker would run it again."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        return start(*args)
    finally:
        sys.modules["__main__"] = main


def _be_worker(environment: dict[str, str], job: Job | None = None) -> None:
    """Give a new process its environment, tie its life to its parent's, and do its job."""
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides how to stop
    threading.Thread(target=_die_with_parent, daemon=True).start()
    if job:
        job()


def _die_with_parent() -> None:
    """Wait for the parent process to end, and then end this one."""
    _CONTEXT.parent_process().join()
    os._exit(1)


def sbatch_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parameters of submitit's `SlurmExecutor`: the user's, over the defaults.

    `given` is what `--sbatch` set. In the result, `time` is in minutes.
    """
    signalled = {"signal": f"B:USR2@{given.get('signal_delay_s', 90)}"}
    return {
        "cpus_per_task": 2,
        **given,
        "time": minutes(given.get("time", 240)),  # submitit calculates with it
        # A run is one process, so it takes the batch shell's place, and its signals, with no srun.
        "use_srun": False,
        "additional_parameters": signalled | given.get("additional_parameters", {}),
    }


def minutes(limit: object) -> int:
    """Return a time limit in any of Slurm's forms as minutes, rounded up. 0 is no limit."""
    text = re.sub("(?i)^(unlimited|infinite)$", "0", str(limit).strip())
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", text)):
        raise UserError(f"--sbatch.time is {limit!r}. Give minutes, HH:MM:SS or DAYS-HH:MM:SS.")
    days, hours, whole_minutes, seconds = map(int, match.groups("0"))
    if not (match[1] or match[4]):  # with no days, one or two numbers are minutes and seconds
        hours, whole_minutes, seconds = 0, hours, whole_minutes
    return days * 1440 + hours * 60 + whole_minutes + (seconds + 59) // 60


def run_on_slurm(folder: Path, sbatch: dict[str, Any], jobs: list[Job]) -> Ended:
    """Run jobs as Slurm job arrays, which outlive this process, and yield each as it ends.

    Outcomes are read from the run folders and the queue. submitit's own `result()` would unpickle a
    file in the study folder, and its `state` needs an accounting database.

    Args:
        folder: Where submitit keeps its scripts and logs.
        sbatch: What `sbatch_settings` returned.
        jobs: The jobs. Those that an earlier call submitted are only waited for.
    """
    if not all(map(shutil.which, ("sbatch", "squeue", "srun"))):
        raise UserError("--slurm needs Slurm's commands, and `sbatch` is not on PATH.")
    if (queue := _queue()) is None:
        raise UserError("Slurm does not answer `squeue`. Is the cluster up?")
    if "gpu" not in str(sbatch):
        logger.info("The jobs ask for no GPU. --sbatch.gpus_per_node 1 asks for one.")
    new = [job for job in jobs if _ticket(job) not in queue]
    if n_queued := len(jobs) - len(new):
        logger.info("%d runs are still in the queue from an earlier call.", n_queued)
    for start in range(0, len(new), _LARGEST_ARRAY):
        _submit(folder, sbatch, new[start : start + _LARGEST_ARRAY])
    try:
        yield from _watch(folder, jobs)
    except KeyboardInterrupt:
        names = {name for job in jobs for name in _ticket(job)[1:]}
        logger.info(
            "The jobs keep running, and the same command collects their results. To end them "
            "instead:\n  scancel --name %s",
            shlex.quote(",".join(names)),
        )
        raise


def _submit(folder: Path, sbatch: dict[str, Any], jobs: list[Job]) -> None:
    """Submit one array, and record each job's Slurm id and name in its run's slurm.json."""
    # A new folder for each array, so that a job can only load the pickle written for it here.
    name = f"compare-{uuid.uuid4().hex[:12]}"
    executor = submitit.SlurmExecutor(folder / name, python=f"exec {shlex.quote(sys.executable)}")
    try:
        executor.update_parameters(**sbatch | {"job_name": name})
        submitted = executor.submit_array(jobs)
    except (ValueError, submitit.core.utils.FailedJobError) as error:
        raise UserError(f"Slurm did not take the jobs: {error}") from error
    for job, handle in zip(jobs, submitted, strict=True):
        write_json(job.folder.path / "slurm.json", [handle.job_id, name])
    logger.info("Submitted %d runs to Slurm as %s.", len(jobs), name)


def _watch(folder: Path, jobs: list[Job]) -> Ended:
    """Yield each job once it has an outcome. One that leaves the queue without any has failed.

    `folder` holds submitit's logs, to which the message of such a failure points.
    """
    last_seen = dict.fromkeys(jobs, time.monotonic())
    pause = 0.5
    while last_seen:
        time.sleep(pause)
        pause = min(pause * 1.2, _LONGEST_PAUSE)
        queue = _queue()
        now = time.monotonic()
        for job in list(last_seen):
            ticket = _ticket(job)
            if queue is None or ticket in queue:
                last_seen[job] = now
            if not job.folder.has_outcome:
                if now - last_seen[job] <= _SECONDS_TO_APPEAR:
                    continue
                job.folder.fail(
                    f"Slurm job {ticket[0]} ended with no result: it was cancelled, or ran out of "
                    f"time or memory. See {folder / ticket[1]}."
                )
            del last_seen[job]
            yield job


def _ticket(job: Job) -> tuple[str, ...]:
    """Return the id and name of the Slurm job that was last submitted for this run, or `()`."""
    with suppress(UserError):
        return tuple(map(str, read_json(job.folder.path / "slurm.json")))
    return ()


def _queue() -> set[tuple[str, ...]] | None:
    """Return the id and name of each of the user's jobs, or None if Slurm does not answer."""
    command = ["squeue", "--noheader", "--array", "--all", "--format=%i %j"]
    squeue = subprocess.run(
        [*command, f"--user={getpass.getuser()}"], capture_output=True, text=True
    )
    return (
        None if squeue.returncode else {tuple(line.split()) for line in squeue.stdout.splitlines()}
    )
