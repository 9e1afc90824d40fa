"""Kills, restarts, rival calls and worker slots."""

import signal
import threading

import psutil
import pytest

from marginal_abuse.study.launch import worker_slots

SPACE = {"model.learning_rate": {"low": 1e-6, "high": 1e-2, "log": True}, "data.soft": [0, 1]}


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_study_killed_twice_ends_like_an_undisturbed_one(lab):
    lab.configure(trials=4, space=SPACE)
    for seed in (0, 2):  # in the search, then in the last runs
        (hold := lab.folder / f"hold-seed-{seed}").touch()
        process = lab.start("--workers", "2")
        lab.wait_for(lambda seed=seed: sum(run["seed"] == seed for run in lab.trained()) == 2)
        assert "of 12 runs finished" in lab.compare("--status").out
        process.kill()
        lab.wait_for(lambda: not any(alive(run["pid"]) for run in lab.trained()))
        hold.unlink()
    assert lab.compare("--workers", 1).status == 0
    assert sum(run["resumed"] for run in lab.trained()) == 4
    assert len(lab.trained()) == 12 + 4

    def outcome():
        tables = [(lab.out / name).read_text() for name in ("results.csv", "trials.csv")]
        return tables, lab.summary() | {"command": None}, lab.checkpoints()

    disturbed = outcome()
    lab.out = lab.folder / "undisturbed"
    assert lab.compare("--workers", 3).status == 0
    assert outcome() == disturbed


def test_two_calls_at_once_train_each_run_once(lab):
    (hold := lab.folder / "hold-seed-1").touch()
    first = lab.start()
    lab.wait_for(lab.trained)
    second = lab.start()
    assert any("Waiting for it" in line for line in second.stderr)
    hold.unlink()
    assert first.communicate()[0] == second.communicate()[0]
    assert (first.returncode, second.returncode) == (0, 0)
    assert len(lab.trained()) == 4


def test_an_interrupt_stops_the_workers_and_marks_nothing_as_failed(lab):
    (lab.folder / "hold-seed-1").touch()
    process = lab.start("--workers", "1")
    lab.wait_for(lab.trained)

    def counts():  # finished, running, interrupted, waiting, failed
        [line] = (line for line in lab.compare("--status").out.splitlines() if "majority" in line)
        return line.split()[2:]

    assert counts() == ["0", "1", "0", "1", "0"]
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.communicate(timeout=120)[1]
    assert process.returncode == 130
    assert counts() == ["0", "0", "1", "1", "0"]


def test_a_file_edited_during_a_run_fails_it_and_leaves_no_checkpoint_to_resume(lab):
    (hold := lab.folder / "hold-seed-2").touch()

    def edit():
        lab.wait_for(lambda: len(lab.trained()) == 3)
        lab.votes[1:].write_csv(lab.labels)
        hold.unlink()

    (editor := threading.Thread(target=edit)).start()
    result = lab.compare("--workers", 1)
    editor.join()
    assert result.status == 1
    failed = lab.results().filter(seed=2)
    assert failed["error"].str.contains("changed while the study ran").to_list() == [True, True]
    assert not any(list((lab.out / run).glob("*.ckpt")) for run in failed["run"])


def test_a_small_gpu_trains_one_run_at_a_time(lab, monkeypatch):
    monkeypatch.setenv("FAKE_GPUS", "3")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7")
    assert lab.compare("--gpus", "[0,2]", "--seeds", 3).status == 0
    free_from = {"4": 0, "7": 0}
    for run in lab.trained():
        assert run["at"] >= free_from[run["CUDA_VISIBLE_DEVICES"]] - 0.05
        done = lab.out / "runs" / run["key"] / "done.json"
        free_from[run["CUDA_VISIBLE_DEVICES"]] = done.stat().st_mtime
    assert all(free_from.values())


@pytest.mark.parametrize(
    ("cores", "workers", "n_gpus", "expected"),
    [(2, None, 0, (2, 1)), (16, None, 0, (4, 4)), (16, None, 2, (2, 8)), (2, 5, 0, (5, 1))],
)
def test_threads_are_divided_among_the_workers(monkeypatch, cores, workers, n_gpus, expected):
    monkeypatch.setattr("joblib.cpu_count", lambda **_: cores)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    slots = worker_slots(workers, None, [16] * n_gpus)
    assert (len(slots), int(slots[0]["OMP_NUM_THREADS"])) == expected


@pytest.mark.parametrize(
    ("cores", "workers", "gpus", "run_memory", "expected"),
    [
        (16, None, [0], 10, "0000"),  # never more than four
        (3, None, [0], 10, "000"),
        (16, None, [0], 30, "00"),
        (16, None, None, 10, "0101"),  # the smaller GPU has room for two
        (1, None, None, 100, "01"),
        (16, 3, None, 10, "010"),
        (16, None, [], 10, ""),
    ],
)
def test_runs_share_a_gpu_that_has_room(monkeypatch, cores, workers, gpus, run_memory, expected):
    monkeypatch.setattr("joblib.cpu_count", lambda **_: cores)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    slots = worker_slots(workers, gpus, [79.1, 23.6], run_memory)
    assert "".join(slot["CUDA_VISIBLE_DEVICES"] for slot in slots) == expected


def test_a_run_on_a_full_gpu_says_to_use_fewer_workers(lab):
    (lab.folder / "full-3.0").touch()
    assert "Try fewer --workers" in lab.compare("--seeds", 1).err
