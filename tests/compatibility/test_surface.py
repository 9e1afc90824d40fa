"""Names that programs may rely on never go away."""

import importlib
import inspect
import re
from pathlib import Path

from marginal_abuse.cli import COMMANDS
from marginal_abuse.presets import CONFIGS

PACKAGES = (
    "",
    ".data",
    ".aggregation",
    ".audit",
    ".evaluation",
    ".models",
    ".training",
    ".serving",
)


def python_names():
    for package in (importlib.import_module(f"marginal_abuse{name}") for name in PACKAGES):
        for name in package.__all__:
            found = getattr(package, name)
            found = getattr(found, "load", found) if name == "Scorer" else found
            arguments = [] if name == "UserError" else inspect.signature(found).parameters
            yield f"{package.__name__}.{name}", set(arguments) - {"kwargs"}


def surface(cli):
    """Each public name, with its arguments, options or members."""
    found = dict(python_names())
    for command in COMMANDS:
        options = re.findall(
            r"^  (?:-\w.*?, )?(--[\w.-]+)", cli(command, "--help").out, re.MULTILINE
        )
        found[command] = {option for option in options if not option.startswith("--trainer")}
    for kind in ("data", "method", "study", "trainer"):
        found[f"configs/{kind}"] = {path.stem for path in (CONFIGS / kind).glob("*.yaml")}
    return found


def test_the_public_surface_only_grows(cli):
    lines = (Path(__file__).parent / "surface.txt").read_text().splitlines()
    promised, found = {name: set(parts) for name, *parts in map(str.split, lines)}, surface(cli)
    assert promised.keys() == found.keys(), "a new public name belongs in surface.txt"
    assert not {name: lost for name in promised if (lost := promised[name] - found[name])}
