"""The docs' benchmarks parse, and their harness measures what it says. Nothing here is timed."""

import importlib
import re
import shlex
import sys
from functools import wraps

import pytest

from benchmarks.harness import ROOT, command_line, measure, print_table, remembered

NAMES = sorted({path.stem for path in ROOT.glob("benchmarks/*.py")} - {"harness"})
CITED = re.findall(
    r"python -m benchmarks\.(\w+)([^`\n]*)",
    "".join(page.read_text() for page in sorted(ROOT.glob("docs/*.md"))),
)
GRANDCHILD = """
import os, subprocess, sys
print(os.environ["GREETING"], flush=True)
subprocess.run([sys.executable, "-c", "import time; held = b'x' * 10**8; time.sleep(1)"])
sys.exit(3)
"""


@pytest.mark.parametrize("name", NAMES)
def test_each_experiment_is_cited_by_a_command_that_parses(name, monkeypatch):
    experiments, called = importlib.import_module(f"benchmarks.{name}").EXPERIMENTS, set()

    def stand_in(experiment):
        return wraps(experiment)(lambda *args, **kwargs: called.add(experiment))

    for arguments in (arguments for cited, arguments in CITED if cited == name):
        monkeypatch.setattr(sys, "argv", [name, *shlex.split(arguments, comments=True)])
        command_line(*map(stand_in, experiments))
    assert called == set(experiments)


def test_each_cited_benchmark_exists():
    assert {name for name, _ in CITED} == set(NAMES)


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
