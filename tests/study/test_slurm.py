"""Against the real Slurm that scripts/slurm.sh starts, and never against any other cluster."""

import json
import os
import pickle
import subprocess
from pathlib import Path

import pytest

from marginal_abuse.errors import UserError
from marginal_abuse.study import compare
from marginal_abuse.study.launch import minutes

_conf = Path(os.environ.get("SLURM_CONF", ""))
needs_slurm = pytest.mark.skipif(
    not (_conf.is_file() and "ClusterName=loopback\n" in _conf.read_text()),
    reason='no test Slurm is running: eval "$(scripts/slurm.sh start)"',
)
SLURM = ("--slurm", "--sbatch.cpus_per_task", "1", "--sbatch.partition", "test")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@needs_slurm
def test_a_restarted_study_collects_its_array_and_equals_a_local_one(lab):
    for hold in (holds := [lab.folder / f"hold-seed-{seed}" for seed in (1, 2)]):
        hold.touch()
    process = lab.start(*SLURM)
    lab.wait_for(lambda: len(list(lab.out.glob("runs/*/slurm.json"))) == 4 and lab.trained())
    process.kill()
    process = lab.start(*SLURM)
    assert any("4 runs are still in the queue" in line for line in process.stderr)
    for hold in holds:
        hold.unlink()
    assert "Switch to better" in process.communicate()[0]
    [array] = {run["SLURM_ARRAY_JOB_ID"] for run in lab.trained()}
    assert array is not None
    assert len(lab.trained()) == 4

    # The folder may now go to someone else, who must not have to trust its pickles.
    for file in lab.out.rglob("*.pkl"):
        file.write_bytes(pickle.dumps(Trap(lab.folder / "unpickled")))
    (lab.folder / "raise-3.0").touch()
    assert lab.compare(*SLURM, "--seeds", 3).status == 1
    assert not (lab.folder / "unpickled").exists()
    on_slurm = lab.results()
    assert on_slurm["status"].to_list() == ["finished"] * 5 + ["failed"]

    lab.out = lab.folder / "local"
    (lab.folder / "raise-3.0").unlink()
    lab.compare("--seeds", 3)
    assert lab.results()[:5].drop("error").equals(on_slurm[:5].drop("error"))


@needs_slurm
def test_a_job_that_dies_is_shown_as_failed(lab, monkeypatch):
    monkeypatch.setattr("marginal_abuse.study.launch._SECONDS_TO_APPEAR", 0)
    (lab.folder / "die-3.0").touch()
    assert lab.compare(*SLURM, "--seeds", 1).status == 1
    assert "ended with no result" in lab.results()["error"][1]
    assert lab.summary()["verdict"].startswith("No verdict")


@needs_slurm
def test_a_job_at_its_time_limit_is_queued_again_and_resumes(lab):
    (hold := lab.folder / "hold-seed-1").touch()
    process = lab.start(*SLURM, "--seeds", "1")
    lab.wait_for(lambda: len(list(lab.out.glob("runs/*/slurm.json"))) == 2 and lab.trained())
    run = lab.out / "runs" / lab.trained()[0]["key"]
    job, _ = json.loads((run / "slurm.json").read_text())
    subprocess.run(["scancel", "--batch", "--signal=USR2", job], check=True)
    state = ["squeue", "--noheader", "--format=%T", f"--jobs={job}"]
    lab.wait_for(lambda: subprocess.check_output(state, text=True).strip() == "PENDING")
    hold.unlink()
    # Slurm holds a requeued job for two minutes unless told otherwise. It fails one that starts in
    # the second in which it was killed.
    subprocess.run(["scontrol", "update", f"JobId={job}", "StartTime=now+2"], check=True)
    lab.wait_for(lambda: any(record["resumed"] for record in lab.trained()))
    process.communicate()
    assert process.returncode == 0


@needs_slurm
def test_slurms_refusal_is_passed_on(lab):
    result = lab.compare("--slurm", "--sbatch.partition", "nowhere")
    assert result.status == 2
    assert "invalid partition" in result.err.lower()


def test_without_slurm_the_flag_is_refused(lab, monkeypatch):
    monkeypatch.setenv("PATH", str(lab.folder))
    result = lab.compare("--slurm")
    assert result.status == 2
    assert "`sbatch` is not on PATH" in result.err


@pytest.mark.parametrize(
    ("limit", "expected"),
    {
        "090": 90,
        "30:01": 31,
        "04:00:00": 240,
        "1-2": 1560,
        "1-2:30": 1590,
        "2-00:00:30": 2881,
    }.items(),
)
def test_a_time_limit_is_read_as_slurm_reads_it(limit, expected):
    assert minutes(limit) == expected


@pytest.fixture
def refusing_slurm(lab, monkeypatch):
    """Stand-ins for Slurm's commands, which take no job."""
    for name, script in {"sbatch": "exit 1", "squeue": "", "srun": ""}.items():
        (lab.folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (lab.folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(lab.folder), prepend=os.pathsep)


@pytest.mark.usefixtures("refusing_slurm")
@pytest.mark.parametrize(
    ("options", "line"),
    [
        ({"slurm": True, "sbatch": {"partition": "gpu"}}, "--partition=gpu"),
        ({"slurm": {"partition": "gpu"}}, "--partition=gpu"),
        ({"slurm": {"partition": "gpu"}, "sbatch": {"time": 5}}, "--time=5"),
        ({"slurm": {}}, "--time=240"),
    ],
)
def test_python_takes_the_jobs_settings_as_sbatch_or_as_slurm(lab, options, line):
    with pytest.raises(UserError, match="Slurm did not take the jobs"):
        compare(config=lab.config, out=lab.out, **options)
    [script] = lab.out.glob("slurm/*/*.sh")
    assert f"#SBATCH {line}\n" in script.read_text()
    assert not lab.trained()


@pytest.mark.usefixtures("refusing_slurm")
@pytest.mark.parametrize("option", ["--sbatch.time=4:00:00", "--sbatch={time: 4:00:00}"])
def test_a_job_gets_its_time_limit_and_can_be_queued_again(lab, option):
    assert "Slurm did not take the jobs" in lab.compare("--slurm", option).err
    [script] = lab.out.glob("slurm/*/*.sh")
    assert "#SBATCH --time=240\n" in script.read_text()
    delayed = pickle.loads(next(lab.out.glob("slurm/*/*.pkl")).read_bytes())
    assert delayed._timeout_min == 240  # submitit multiplies it when the job is preempted
    assert delayed.function.checkpoint().function is delayed.function
