"""The benchmarks still start, and their harness measures what it says. Nothing here is timed."""

import importlib
import sys

import pytest

from benchmarks.harness import ROOT, command_line, measure, print_table, remembered

NAMES = sorted(
    {path.stem for path in ROOT.glob("benchmarks/*.py")} - {"harness", "build", "questions"}
)
GRANDCHILD = """
import os, subprocess, sys
print(os.environ["GREETING"], flush=True)
subprocess.run([sys.executable, "-c", "import time; held = b'x' * 10**8; time.sleep(1)"])
sys.exit(3)
"""


@pytest.mark.parametrize("name", NAMES)
def test_a_benchmark_imports_and_each_experiment_has_help(name, monkeypatch, capsys):
    experiments = importlib.import_module(f"benchmarks.{name}").EXPERIMENTS
    for experiment in experiments:
        words = [experiment.__name__] if len(experiments) > 1 else []
        monkeypatch.setattr(sys, "argv", [name, *words, "--help"])
        with pytest.raises(SystemExit, match=r"^0$"):
            command_line(*experiments)
        assert capsys.readouterr().out.startswith("usage:")


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_measure_counts_children_and_checks_the_status():
    cost = measure([sys.executable, "-c", GRANDCHILD], {"GREETING": "hello"}, status=3)
    assert cost.output == "hello\n"
    assert min(cost.seconds, cost.cpu_seconds) > 0
    assert 0.1 < cost.gigabytes < 0.2
    with pytest.raises(RuntimeError, match="status 1:\nbroken"):
        measure([sys.executable, "-c", "raise SystemExit('broken')"])


def test_a_remembered_result_is_computed_once(tmp_path):
    path = tmp_path / "new" / "result.json"
    assert remembered(path, lambda: {"interval": (1, 2)}) == {"interval": [1, 2]}
    assert remembered(path, pytest.fail) == {"interval": [1, 2]}


def test_a_table_has_every_column_of_its_rows(capsys):
    print_table([{"Set": "a", "Share": 0.25}, {"Set": "b", "Items": 3}], ".0%")
    assert capsys.readouterr().out.strip().splitlines() == [
        "| Set | Share | Items |",
        "| --- | --- | --- |",
        "| a | 25% | – |",
        "| b | – | 3 |",
    ]
