import subprocess
import sys
from pathlib import Path

import pytest

from marginal_abuse.cli import COMMANDS

ROOT = Path(__file__).parent.parent


def loaded_after(code):
    report = "import sys; print(*sys.modules, file=sys.stderr)"
    result = subprocess.run(
        [sys.executable, "-c", f"{code}\n{report}"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return set(result.stderr.split())


def test_the_light_packages_never_import_torch():
    modules = [
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for package in ("data", "aggregation", "tasks", "stats", "reports", "evaluation", "audit")
        for path in (ROOT / "marginal_abuse" / package).rglob("*.py")
    ]
    loaded = loaded_after(f"import {', '.join(modules)}")
    assert set(modules) <= loaded
    assert not loaded & {"torch", "lightning", "transformers"}


def test_help_imports_nothing_heavy():
    loaded = loaded_after("from marginal_abuse.cli import main; main(['--help'])")
    assert not loaded & {"torch", "numpy", "polars", "jsonargparse"}


def test_a_wrong_flag_is_refused_before_torch_is_imported():
    lines = [[name, *["x"] * command.positional, "--wrong"] for name, command in COMMANDS.items()]
    loaded = loaded_after(
        f"from marginal_abuse.cli import main\nassert {{main(line) for line in {lines}}} == {{2}}"
    )
    assert "--wrong" in loaded  # the message is on standard error too
    assert not loaded & {"torch", "lightning", "transformers"}


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(cli, command):
    result = cli(command, "--help")
    assert result.status == 0
    assert f"marginal-abuse {command}" in result.out


@pytest.mark.parametrize(
    ("args", "start"),
    [
        (("distil", "run", "--epochs", "two"), "--epochs cannot be 'two'.\n"),
        (("serve", "bundle", "--port", "localhost:80"), "--port cannot be 'localhost:80'.\n"),
        (("serve", "bundle", "--threshold", "{a: b}"), "--threshold cannot be '{a: b}'.\n"),
        (
            ("serve", "bundle", "--threshold", "{a:0.3}"),
            "--threshold cannot be '{a:0.3}'. Put a space after each colon.\n",
        ),
    ],
)
def test_a_value_of_the_wrong_type_is_named_without_pythons_types(cli, args, start):
    result = cli(*args)
    assert result.status == 2
    assert result.err.startswith(f"error: {start}")
    assert "<class" not in result.err


def test_the_three_spellings_are_one_program():
    script = Path(sys.executable).with_name("marginal-abuse")
    programs = [
        [sys.executable, ROOT / "main.py"],
        [sys.executable, "-m", "marginal_abuse"],
        [script],
    ]
    results = [subprocess.run([*p, "fly"], capture_output=True, text=True) for p in programs]
    assert {(result.returncode, result.stderr) for result in results} == {(2, results[0].stderr)}
    assert "unknown command 'fly'" in results[0].stderr
