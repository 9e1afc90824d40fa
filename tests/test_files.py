import errno
import os
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

from marginal_abuse.cli import main
from marginal_abuse.errors import UserError
from marginal_abuse.files import replacing_files, write_text

OLD = {"a.json": "old", "b.html": "old", "extra.csv": "old", "notes.txt": "mine"}
NEW = {"a.json": "new", "b.html": "new", "deep/c.csv": "new"}
VOTES = "simulated:n_items=400"


def fill(folder, files):
    for name, text in files.items():
        write_text(folder / name, text)


def content(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def test_results_replace_their_own_files_and_what_a_killed_run_left(tmp_path):
    left = ["out/.a.json.0123abcd.partial", "out/..0123abcd.partial/a", ".out.0123abcd.partial/a"]
    fill(tmp_path / "out", OLD | {".mine.partial": "mine"})
    fill(tmp_path, dict.fromkeys(left, "half"))
    with replacing_files(tmp_path / "out", outdated=["extra.csv"]) as scratch:
        fill(scratch, NEW)
    assert content(tmp_path / "out") == NEW | {"notes.txt": "mine", ".mine.partial": "mine"}
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("stop", [KeyboardInterrupt(), OSError(errno.EIO, "I/O error")])
@pytest.mark.parametrize("step", range(6))
def test_a_stop_at_any_move_mixes_nothing_and_is_undone(tmp_path, monkeypatch, step, stop):
    fill(tmp_path, OLD)
    replace, seen = Path.replace, []

    def stopping(source, target):
        replace(source, target)
        seen.append({text for name, text in content(tmp_path).items() if name in OLD | NEW})
        if len(seen) == step + 1:
            raise stop

    def write():
        with replacing_files(tmp_path, outdated=["extra.csv"]) as scratch:
            fill(scratch, NEW)
            monkeypatch.setattr(Path, "replace", stopping)

    with pytest.raises((KeyboardInterrupt, UserError)):
        write()
    assert content(tmp_path) == OLD
    assert not [texts for texts in seen if {"old", "new"} <= texts]


def test_a_folder_in_the_way_of_a_result_is_kept(tmp_path):
    fill(tmp_path, before := {"a.json": "old", "b.html/mine.txt": "mine"})
    with pytest.raises(UserError, match="Is a directory"), replacing_files(tmp_path) as scratch:
        fill(scratch, NEW)
    assert content(tmp_path) == before


INPUTS = {
    "votes.csv": "item,rater,label\n1,a,1\n1,b,0\n2,a,1\n2,b,1\n3,a,0\n3,b,0\n",
    "raters.csv": "rater,age\na,20\nb,30\n",
    "changed.csv": "item,label\n1,1\n",
    "run/config.yaml": "data: {source: {path: votes.csv}}\n",
    "lists/next.csv": "item,kind,text\n4,test,hello\n",
}
INPUTS |= dict.fromkeys(["labels/raters.csv", "splits/train/a.csv"], INPUTS["votes.csv"])


@pytest.mark.parametrize(
    "command",
    [
        "aggregate votes.csv --backgrounds raters.csv --rater_table raters.csv",
        "aggregate votes.csv --method bayesian --gold changed.csv --out changed.csv",
        "aggregate labels --out labels/raters.csv",
        "aggregate splits --out splits/train/a.csv",
        "aggregate ~/votes.csv --out labels/../votes.csv",
        "audit labels --out labels",
        "suggest votes.csv --n 5 --suggestions lists/next.csv --out lists/next.csv",
        "suggest votes.csv --n 5 --suggestions lists --out lists/next.csv",
        "suggest votes.csv --n 5 --unlabelled lists --out lists/next.csv",
        "evaluate run --gold changed.csv --out .",
        "evaluate votes.csv --scores changed.csv --out .",
    ],
)
def test_no_command_writes_over_a_file_that_it_reads(cli, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    fill(tmp_path, INPUTS)
    result = cli(*command.split())
    assert (result.status, content(tmp_path)) == (2, INPUTS)
    assert "would overwrite its input" in result.err


@pytest.mark.parametrize(("data", "is_read"), [("splits", True), ("simulated", False)])
def test_an_earlier_result_is_replaced_unless_it_is_read(cli, tmp_path, monkeypatch, data, is_read):
    monkeypatch.chdir(tmp_path)
    fill(tmp_path, INPUTS | {f"{data}/labels.csv": "earlier"})
    assert cli("aggregate", data, "--out", f"{data}/labels.csv").status == (2 if is_read else 0)
    assert ("earlier" if is_read else ",label,n_votes,") in Path(data, "labels.csv").read_text()


def test_an_interrupted_audit_changes_nothing(cli, tmp_path, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    fill(tmp_path, before := {"audit.json": "old", "report.html": "old"})
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", interrupt)
    for out in (tmp_path, tmp_path / "new"):
        assert cli("audit", VOTES, "--out", out, "--methods", "majority").status == 130
    assert content(tmp_path) == before
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("args", "unbuffered", "named"),
    [
        (["aggregate", VOTES], "1", "to standard output"),
        (["aggregate", VOTES], "", "to standard output"),
        (["--help"], "1", "to standard output"),
        (["audit", VOTES, "--methods", "majority"], "1", "to standard output"),
        (["audit", VOTES, "--methods", "majority", "--out", "out"], "", "out/audit.json"),
        (["aggregate", VOTES, "--out", "labels.parquet"], "", "labels.parquet"),
    ],
)
def test_a_write_that_stops_short_is_status_2_with_the_cause(tmp_path, args, unbuffered, named):
    with (tmp_path / "printed").open("wb") as printed:
        result = subprocess.run(
            [sys.executable, "-B", "-m", "marginal_abuse", *args],
            stdout=printed,
            stderr=subprocess.PIPE,
            text=True,
            cwd=tmp_path,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300)),
        )
    assert result.returncode == 2
    assert result.stderr.endswith(f"{named}: File too large.\n")
    assert "Traceback" not in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["printed"]


def in_another_thread(action):
    """A lock belongs to its thread, so this stands for a second process."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(action).result()


@pytest.mark.parametrize(
    "command",
    [
        "aggregate votes.csv --out new/labels.csv",
        "aggregate votes.csv --rater_table new/raters.csv",
        "audit votes.csv --methods majority --out new/audit",
    ],
)
def test_of_two_commands_with_one_output_only_the_first_succeeds(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    fill(tmp_path, {"votes.csv": INPUTS["votes.csv"]})
    second, open_file = [], Path.open

    def overtaken(path, *args, **kwargs):  # the first is reading, and has written nothing yet
        if path.name == "votes.csv" and not second:
            second.append("started")
            second.append(in_another_thread(lambda: main(command.split())))
        return open_file(path, *args, **kwargs)

    monkeypatch.setattr(Path, "open", overtaken)
    assert (main(command.split()), second) == (0, ["started", 2])
    assert [*map(str, Path("new").iterdir())] == command.split()[-1:]


def test_a_second_writer_in_python_waits_and_removes_nothing_of_the_first(tmp_path):
    def second():
        with replacing_files(tmp_path / "out") as scratch:
            fill(scratch, {"a.json": "second"})

    with ThreadPoolExecutor(1) as pool, replacing_files(tmp_path / "out") as scratch:
        fill(scratch, NEW)
        wait([pool.submit(second)], timeout=0.2)  # time enough to do harm; it must not matter
    assert content(tmp_path) == {f"out/{k}": v for k, v in (NEW | {"a.json": "second"}).items()}


def test_caches_are_private_also_those_of_an_earlier_release(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("MARGINAL_ABUSE_CACHE", str(tmp_path))
    fill(tmp_path, {f"{kind}/old.npz": "" for kind in ("tokens", "labels", "scores", "mine")})
    for folder in (tmp_path, *tmp_path.iterdir()):
        folder.chmod(0o755)
    assert cli("aggregate", VOTES, "--method=with_text", "--settings.encoder=scratch").status == 0
    modes = {path.name: path.stat().st_mode & 0o777 for path in (tmp_path, *tmp_path.iterdir())}
    private = dict.fromkeys(("tokens", "features", "labels", "scores"), 0o700)
    assert modes == private | {"mine": 0o755, tmp_path.name: 0o755}
    new = [path for path in tmp_path.glob("*/*") if path.name != "old.npz"]
    assert [path.stat().st_mode & 0o777 for path in new] == [0o600] * 2
