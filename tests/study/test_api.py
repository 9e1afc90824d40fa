"""`compare` as a Python function."""

import subprocess
import sys

from marginal_abuse.study import compare

SCRIPT = """
import sys
import fake_trainer
from marginal_abuse.study import compare, launch

print("the script ran")
launch.Fitter = fake_trainer.FakeTrainer
print(compare(config="study.yaml", seeds=1).run.is_dir(), "torch" in sys.modules)
"""


def test_a_frame_gives_the_runs_of_its_file(lab):
    frame = lab.votes.rename({"label": "answer"}).to_pandas()
    found = compare(frame, config=lab.config, out=lab.out, label="answer")
    assert found.verdict.startswith("Switch to better")
    assert found.table["method"].to_list() == ["majority", "better"]
    assert (found.run / "best.ckpt").is_file()
    assert all(part in repr(found) for part in (found.verdict, "pr_auc", str(found.run)))
    assert len(repr(found)) < 1500
    assert lab.compare().status == 0
    assert len(lab.trained()) == 4


def test_a_script_needs_no_main_guard(lab):
    (lab.folder / "script.py").write_text(SCRIPT)
    command = [sys.executable, "script.py"]
    done = subprocess.run(command, cwd=lab.folder, capture_output=True, text=True)
    assert done.stdout == "the script ran\nTrue False\n", done.stderr
    assert not any("the script ran" in log.read_text() for log in lab.folder.rglob("log.txt"))


def test_the_function_has_the_commands_names(lab):
    options = {"config": lab.config, "out": lab.out}
    assert compare(**options, status=True).verdict.startswith("No study has been started")
    plan = compare(**options, encoder="mine", frozen=True, dry_run=True)
    assert plan.table["To train"].to_list() == [2, 2]
    assert compare(**options, encoder="mine", frozen=True).summary["encoders"] == ["mine"]
    assert compare(**options, status=True).table["finished"].to_list() == [2, 2]
    for flags in (
        ["--encoder", "mine", "--frozen"],
        ["--model.encoder=mine", "--model.frozen=true"],
    ):
        assert lab.compare(*flags, "--dry-run").out.startswith("0 runs to train")
