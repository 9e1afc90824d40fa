"""Run jobs as Slurm job arrays.

Outcomes are read from the run folders and the queue. submitit's own `result()` would unpickle a
file in the study folder, and its `state` needs an accounting database.
"""

import getpass
import logging
import re
import shlex
import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import Generator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import submitit

from marginal_abuse.errors import UserError
from marginal_abuse.files import read_json, write_json
from marginal_abuse.study.job import Job

_DEFAULTS: dict[str, Any] = {"time": 240, "cpus_per_task": 2}
_LARGEST_ARRAY = 1000  # Slurm's default MaxArraySize is 1001
_LONGEST_PAUSE = 30
# A network file system can show a job's files some time after the job has left the queue.
_SECONDS_TO_APPEAR = 60
logger = logging.getLogger(__name__)


class _Requeued(Job, submitit.helpers.Checkpointable):
    """A job that is queued again at its time limit or when preempted, and then resumes."""


class SlurmPool:
    """`parameters` are those of submitit's `SlurmExecutor`, such as `partition` and `time`."""

    def __init__(self, folder: Path, parameters: Mapping[str, Any]) -> None:
        self.folder, self.parameters = folder, {**_DEFAULTS, **parameters}
        self.parameters["time"] = minutes(self.parameters["time"])  # submitit calculates with it

    def run(self, jobs: list[Job]) -> Generator[Job, None, None]:
        """Yield each job once it has finished or failed. Jobs outlive this process."""
        if not all(map(shutil.which, ("sbatch", "squeue", "srun"))):
            raise UserError("--slurm needs Slurm's commands, and `sbatch` is not on PATH.")
        queue = _queue()
        if queue is None:
            raise UserError("Slurm does not answer `squeue`. Is the cluster up?")
        if not any("gpu" in f"{name} {value}" for name, value in self.parameters.items()):
            logger.info("The jobs ask for no GPU. --sbatch.gpus_per_node 1 asks for one.")
        new = [job for job in jobs if _ticket(job) not in queue]
        if len(new) < len(jobs):
            logger.info(
                "%d runs are still in the queue from an earlier call.", len(jobs) - len(new)
            )
        for start in range(0, len(new), _LARGEST_ARRAY):
            self._submit(new[start : start + _LARGEST_ARRAY])
        try:
            yield from self._watch(jobs)
        except KeyboardInterrupt:
            names = sorted({name for job in jobs for name in _ticket(job)[1:]})
            logger.info(
                "The jobs keep running, and the same command collects their results. To end them "
                "instead:"
            )
            logger.info("  scancel --name %s", shlex.quote(",".join(names)))
            raise

    def _submit(self, jobs: list[Job]) -> None:
        # A new folder for each array, so that a job can only load the pickle written for it here.
        name = f"compare-{uuid.uuid4().hex[:12]}"
        # A run is one process, so it takes the batch shell's place, and its signals, with no srun.
        python = f"exec {shlex.quote(sys.executable)}"
        executor = submitit.SlurmExecutor(self.folder / name, python=python)
        parameters = dict(self.parameters)
        flags = {"signal": f"B:USR2@{parameters.get('signal_delay_s', 90)}"}
        parameters["additional_parameters"] = flags | parameters.get("additional_parameters", {})
        try:
            executor.update_parameters(**parameters | {"job_name": name, "use_srun": False})
            submitted = executor.submit_array([_Requeued(**vars(job)) for job in jobs])
        except (ValueError, submitit.core.utils.FailedJobError) as error:
            raise UserError(f"Slurm did not take the jobs: {error}") from error
        for job, handle in zip(jobs, submitted, strict=True):
            write_json(job.folder.path / "slurm.json", [handle.job_id, name])
        logger.info("Submitted %d runs to Slurm as %s.", len(jobs), name)

    def _watch(self, jobs: list[Job]) -> Generator[Job, None, None]:
        seen = {job.folder: time.monotonic() for job in jobs}
        pause = 0.5
        while seen:
            time.sleep(pause)
            pause = min(pause * 1.2, _LONGEST_PAUSE)
            queue, now = _queue(), time.monotonic()
            for job in [job for job in jobs if job.folder in seen]:
                ticket = _ticket(job)
                if queue is None or ticket in queue:
                    seen[job.folder] = now
                if not job.folder.finished and job.folder.error is None:
                    if now - seen[job.folder] <= _SECONDS_TO_APPEAR:
                        continue
                    job.folder.fail(
                        f"Slurm job {ticket[0]} ended with no result: it was cancelled, or ran out "
                        f"of time or memory. See {self.folder / ticket[1]}."
                    )
                del seen[job.folder]
                yield job


def minutes(limit: object) -> int:
    """A time limit in any of Slurm's forms, rounded up as Slurm rounds it. 0 is no limit."""
    text = re.sub("(?i)^(unlimited|infinite)$", "0", str(limit).strip())
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
        raise UserError(f"--sbatch.time is {limit!r}. Give minutes, HH:MM:SS or DAYS-HH:MM:SS.")
    parts = list(map(int, found[2].split(":")))
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    seconds = sum(part * unit for part, unit in zip(parts, units, strict=False))
    return int(found[1] or 0) * 1440 + -(-seconds // 60)


def _ticket(job: Job) -> tuple[str, ...]:
    """The id and name of the Slurm job last submitted for this run."""
    with suppress(UserError):
        return tuple(map(str, read_json(job.folder.path / "slurm.json")))
    return ()


def _queue() -> set[tuple[str, ...]] | None:
    """The user's waiting and running jobs, or None while the controller does not answer."""
    command = ["squeue", "--noheader", "--array", "--all", "--format=%i %j"]
    done = subprocess.run([*command, f"--user={getpass.getuser()}"], capture_output=True, text=True)
    return None if done.returncode else {tuple(line.split()) for line in done.stdout.splitlines()}
