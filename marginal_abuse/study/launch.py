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

from marginal_abuse.errors import UserError
from marginal_abuse.files import read_json, write_json
from marginal_abuse.plugins import import_class
from marginal_abuse.study.plan import Snapshot
from marginal_abuse.study.store import StoredRun
from marginal_abuse.training.config import RunConfig

_SECONDS_TO_SAVE = 30
_SBATCH_DEFAULTS: dict[str, Any] = {"time": 240, "cpus_per_task": 2}
_LARGEST_ARRAY = 1000  # Slurm's default MaxArraySize is 1001
_LONGEST_PAUSE = 30
# A network file system can show a job's files some time after the job has left the queue.
_SECONDS_TO_APPEAR = 60
logger = logging.getLogger(__name__)


class Fitter:
    """All that a study asks of torch. It is used only in workers. Tests have a quick stand-in."""

    # Workers are forked from a process that has imported these, which saves seconds on each run.
    preload: tuple[str, ...] = (
        "marginal_abuse.training.fitting",
        "transformers.models.bert.modeling_bert",
        "torch._dynamo",
    )

    def resolve(self, layers: list[Any]) -> tuple[RunConfig, tuple[str, ...]]:
        """Return every setting of `fit`, and the names of those that the method ignores."""
        from marginal_abuse.models import MultiRater
        from marginal_abuse.training.parsing import resolve

        # Not `fit`'s default method, which an axis or a trial that sets targets would switch off.
        config = resolve([{"model": "Baseline"}, *layers])
        if config.get("model.rater_scores", False) is None:
            config |= {"model.rater_scores": False}  # items × raters, for every run, is too much
        if issubclass(import_class(config["model"], object), MultiRater):
            return config, ("data.soft", "data.aggregator")  # it learns from the votes themselves
        return config, ()

    def count_gpus(self) -> int:
        import torch

        return torch.cuda.device_count()

    def train(self, run: StoredRun, splits: tuple[str, ...]) -> None:
        """Fit or resume, and leave predictions for these splits."""
        import torch

        from marginal_abuse.training import fit

        if threads := os.environ.get("OMP_NUM_THREADS"):
            torch.set_num_threads(int(threads))  # torch read it before the fork
        fit(
            configs=[run.settings],
            settings={"trainer.enable_progress_bar": False, "trainer.devices": 1},
            out=run,
            resume=True,
            score=splits,
            long_texts="truncate",  # in windows, even a frozen run would encode them again
        )


@dataclass(frozen=True)
class Job(submitit.helpers.Checkpointable):
    """One run's work. On Slurm, it is queued again at its time limit or when it is preempted."""

    fitter: Fitter
    folder: StoredRun
    data: Snapshot
    splits: tuple[str, ...]
    keep_best: bool

    def __call__(self) -> None:
        with self.folder.lock():
            if self.folder.finished:  # by the worker of an earlier call, while this one waited
                return
            _send_output_to(self.folder.log)
            try:
                self._train()
            except UserError as error:
                print(f"error: {error}", file=sys.stderr)
                self.folder.fail(error)
            except Exception as error:
                traceback.print_exc()
                self.folder.fail(f"{type(error).__name__}: {error}")
            sys.stdout.flush()

    @property
    def has_outcome(self) -> bool:
        return self.folder.finished or self.folder.error is not None

    def _train(self) -> None:
        started = time.monotonic()
        self.data.check_unchanged()
        if not self.folder.last.is_file():
            self.folder.reset()  # a best.ckpt alone cannot be resumed
        try:
            self.fitter.train(self.folder, self.splits)
        finally:
            try:
                self.data.check_unchanged()
            except UserError:
                self.folder.reset()  # its checkpoints may have learnt from other data
                raise
        self.folder.finish(self.splits, time.monotonic() - started)
        self.folder.prune(self.keep_best)


Launcher = Callable[[list[Job]], Generator[Job, None, None]]


def _send_output_to(log: Path) -> None:
    """Append all that this process prints from now on to a file, compiled code's output too."""
    package = logging.getLogger("marginal_abuse")
    package.handlers, package.propagate = [logging.StreamHandler()], False
    package.setLevel(logging.INFO)
    with log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(file.fileno(), stream.fileno())


class LocalLauncher:
    """Runs jobs on this machine, a few at a time.

    By default there is one worker for each GPU. Without GPUs there are two, or one for every four
    cores. `slots` holds each worker's environment: its GPU and its share of the threads.
    """

    def __init__(self, workers: int | None, gpus: Sequence[int] | None, n_gpus: int) -> None:
        from joblib import cpu_count  # unlike the standard library's, it knows a container's quota

        if unknown := [gpu for gpu in gpus or [] if not 0 <= gpu < n_gpus]:
            raise UserError(f"There is no GPU {unknown[0]}: PyTorch sees {n_gpus} here.")
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = visible.split(",") if visible else range(n_gpus)
        devices = [str(names[gpu]) for gpu in (range(n_gpus) if gpus is None else gpus)]
        cores = cpu_count()
        workers = workers or len(devices) or max(min(cores, 2), cores // 4)
        limit = os.environ.get("OMP_NUM_THREADS", "")
        threads = max(1, min(cores // workers, int(limit) if limit.isdecimal() else cores))
        pools = ("OMP_NUM_THREADS", "POLARS_MAX_THREADS", "RAYON_NUM_THREADS")
        self.slots = [
            dict.fromkeys(pools, str(threads))
            | {"CUDA_VISIBLE_DEVICES": devices[slot % len(devices)] if devices else ""}
            for slot in range(workers)
        ]

    def __call__(self, jobs: list[Job]) -> Generator[Job, None, None]:
        waiting, free = jobs[::-1], self.slots[::-1]
        running: dict[Any, Any] = {}
        try:
            while waiting or running:
                while waiting and free:
                    job, slot = waiting.pop(), free.pop()
                    # A process for each run: no state, memory or crash passes to the next.
                    process = _context(job.fitter).Process(
                        target=_be_worker, args=(os.environ | slot, job)
                    )
                    _without_main(process.start)
                    running[process.sentinel] = process, job, slot
                for sentinel in wait(list(running)):
                    process, job, slot = running.pop(sentinel)
                    process.join()
                    if not job.has_outcome:
                        job.folder.fail(_ending(process.exitcode))
                    free.append(slot)
                    yield job
        finally:
            for process, _, _ in running.values():
                process.terminate()  # `fit` saves where it is
            for process, _, _ in running.values():
                process.join(_SECONDS_TO_SAVE)
                process.kill()


def _ending(status: int) -> str:
    """Return the error of a process that ended with no outcome."""
    if status == -9:
        return "The process was killed, perhaps for want of memory. Try fewer --workers."
    return f"The process ended with status {status} and left no result."


@contextmanager
def worker_process(fitter: Fitter) -> Iterator[Callable[..., Any]]:
    """Yield `call(function, *args)`, which returns a worker's answer, and remembers it."""
    answers = {}

    def call(function: Callable[..., Any], *args: Any) -> Any:
        if (question := repr((function, args))) not in answers:
            answers[question] = _without_main(pool.submit, function, *args).result()
        return answers[question]

    with ProcessPoolExecutor(1, _context(fitter), _be_worker, (dict(os.environ),)) as pool:
        yield call


def _context(fitter: Fitter) -> Any:
    """Return the multiprocessing context that starts workers."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    # This process has used thread pools, so it is unsafe to fork. The server has only imported.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, *fitter.preload])
    return context


def _without_main(start: Callable[..., Any], *args: Any) -> Any:
    """Return `start(*args)`, with the caller's script hidden: a new worker would run it again."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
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
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


class SlurmLauncher:
    """Runs jobs as Slurm job arrays, which outlive this process.

    Outcomes are read from the run folders and the queue. submitit's own `result()` would unpickle a
    file in the study folder, and its `state` needs an accounting database.

    Args:
        folder: Where submitit keeps its scripts and logs.
        sbatch: Parameters of submitit's `SlurmExecutor`, such as `partition` and `time`.
    """

    def __init__(self, folder: Path, sbatch: Mapping[str, Any]) -> None:
        self.folder, self.sbatch = folder, {**_SBATCH_DEFAULTS, **sbatch}
        self.sbatch["time"] = minutes(self.sbatch["time"])  # submitit calculates with it

    def __call__(self, jobs: list[Job]) -> Generator[Job, None, None]:
        if not all(map(shutil.which, ("sbatch", "squeue", "srun"))):
            raise UserError("--slurm needs Slurm's commands, and `sbatch` is not on PATH.")
        queue = _queue()
        if queue is None:
            raise UserError("Slurm does not answer `squeue`. Is the cluster up?")
        if "gpu" not in str(self.sbatch):
            logger.info("The jobs ask for no GPU. --sbatch.gpus_per_node 1 asks for one.")
        new = [job for job in jobs if _ticket(job) not in queue]
        if n_queued := len(jobs) - len(new):
            logger.info("%d runs are still in the queue from an earlier call.", n_queued)
        for start in range(0, len(new), _LARGEST_ARRAY):
            self._submit(new[start : start + _LARGEST_ARRAY])
        try:
            yield from self._watch(jobs)
        except KeyboardInterrupt:
            names = sorted({name for job in jobs for name in _ticket(job)[1:]})
            logger.info(
                "The jobs keep running, and the same command collects their results. To end them "
                "instead:\n  scancel --name %s",
                shlex.quote(",".join(names)),
            )
            raise

    def _submit(self, jobs: list[Job]) -> None:
        # A new folder for each array, so that a job can only load the pickle written for it here.
        name = f"compare-{uuid.uuid4().hex[:12]}"
        # A run is one process, so it takes the batch shell's place, and its signals, with no srun.
        python = f"exec {shlex.quote(sys.executable)}"
        executor = submitit.SlurmExecutor(self.folder / name, python=python)
        flags = {"signal": f"B:USR2@{self.sbatch.get('signal_delay_s', 90)}"}
        flags |= self.sbatch.get("additional_parameters", {})
        fixed = {"job_name": name, "use_srun": False, "additional_parameters": flags}
        try:
            executor.update_parameters(**self.sbatch | fixed)
            submitted = executor.submit_array(jobs)
        except (ValueError, submitit.core.utils.FailedJobError) as error:
            raise UserError(f"Slurm did not take the jobs: {error}") from error
        for job, handle in zip(jobs, submitted, strict=True):
            write_json(job.folder.path / "slurm.json", [handle.job_id, name])
        logger.info("Submitted %d runs to Slurm as %s.", len(jobs), name)

    def _watch(self, jobs: list[Job]) -> Generator[Job, None, None]:
        last_seen = {job.folder: time.monotonic() for job in jobs}
        pause = 0.5
        while jobs := [job for job in jobs if job.folder in last_seen]:
            time.sleep(pause)
            pause = min(pause * 1.2, _LONGEST_PAUSE)
            queue, now = _queue(), time.monotonic()
            for job in jobs:
                ticket = _ticket(job)
                if queue is None or ticket in queue:
                    last_seen[job.folder] = now
                if not job.has_outcome:
                    if now - last_seen[job.folder] <= _SECONDS_TO_APPEAR:
                        continue
                    job.folder.fail(
                        f"Slurm job {ticket[0]} ended with no result: it was cancelled, or ran out "
                        f"of time or memory. See {self.folder / ticket[1]}."
                    )
                del last_seen[job.folder]
                yield job


def minutes(limit: object) -> int:
    """Return a time limit in any of Slurm's forms as minutes, rounded up. 0 is no limit."""
    text = re.sub("(?i)^(unlimited|infinite)$", "0", str(limit).strip())
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
        raise UserError(f"--sbatch.time is {limit!r}. Give minutes, HH:MM:SS or DAYS-HH:MM:SS.")
    days, parts = found[1], found[2].split(":")
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    seconds = sum(int(part) * unit for part, unit in zip(parts, units, strict=False))
    return int(days or 0) * 1440 + (seconds + 59) // 60


def _ticket(job: Job) -> tuple[str, ...]:
    """Return the id and name of the Slurm job that was last submitted for this run, if any."""
    with suppress(UserError):
        return tuple(map(str, read_json(job.folder.path / "slurm.json")))
    return ()


def _queue() -> set[tuple[str, ...]] | None:
    """Return the id and name of each of the user's jobs, or None if Slurm does not answer."""
    command = ["squeue", "--noheader", "--array", "--all", "--format=%i %j"]
    done = subprocess.run([*command, f"--user={getpass.getuser()}"], capture_output=True, text=True)
    return None if done.returncode else {tuple(line.split()) for line in done.stdout.splitlines()}
