"""The command line. Each command is a public function, whose module is imported only when called.

`options.py` makes a command's options from the function's signature. If the function's result has
a `show()` method, that prints it.
"""

import importlib
import logging
import os
import pkgutil
import shlex
import sys
from collections.abc import Sequence
from typing import NamedTuple

from marginal_abuse import __version__
from marginal_abuse.errors import UserError
from marginal_abuse.files import checked_stdout

PROGRAM = "marginal-abuse"


class Command(NamedTuple):
    """A command's function, its line in `--help`, and how many arguments it takes with no flag."""

    function: str
    summary: str
    positional: int = 1


COMMANDS = {
    "demo": Command("cli.demo:demo", "Try it out: train and evaluate a model on simulated data", 0),
    "audit": Command("audit:audit", "Report on the quality of a label file and its raters"),
    "aggregate": Command("aggregation:aggregate_votes", "Turn votes into one label for each item"),
    "suggest": Command(
        "labelling:suggest", "List the texts to label next, and those to label again"
    ),
    "budget": Command(
        "labelling:budget", "Find out whether to pay for more items or for more votes on each"
    ),
    "compare": Command("study:compare", "Find out which method is best on your data"),
    "fit": Command("training:fit", "Train a model"),
    "validate": Command("training:validate", "Measure a trained model on the validation items"),
    "test": Command("training:test", "Measure a trained model on the test items"),
    "predict": Command(
        "training:predict", "Score texts with a trained model, before it is exported"
    ),
    "evaluate": Command(
        "shipping:evaluate",
        "Choose the threshold for flagging, and report whether a model is fit to use",
        2,
    ),
    "distil": Command(
        "shipping:distil", "Teach a small or standard classifier to give a run's scores"
    ),
    "export": Command(
        "shipping:export", "Write a trained model as a bundle, the folder that you deploy"
    ),
    "score": Command("serving:score", "Score a file of texts with a bundle", 2),
    "serve": Command(
        "serving:serve", "Score texts over HTTP, also as OpenAI's and Perspective's APIs do"
    ),
}
_LIGHTNING_COMMANDS = ("fit", "validate", "test", "predict")  # they also take LightningCLI's keys


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    name, *args = (sys.argv[1:] if argv is None else argv) or [""]
    try:
        with checked_stdout():
            return _run(name, args)
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        return 141
    except (UserError, OSError) as error:  # a library's own write may fail too
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130


def _run(name: str, args: list[str]) -> int:
    if name in ("-h", "--help", "--version"):
        print(f"{PROGRAM} {__version__}" if name == "--version" else _usage())
        return 0
    if name not in COMMANDS:
        problem = f"unknown command {name!r}" if name else "no command given"
        print(f"{_usage()}\n\nerror: {problem}", file=sys.stderr)
        return 2
    _log_to_stderr()
    if "" not in sys.path and (here := os.getcwd()) not in sys.path:  # noqa: PTH109
        sys.path.append(here)  # finds plug-ins, whichever way the program was started
    if name in _LIGHTNING_COMMANDS:
        importlib.import_module("marginal_abuse.cli.training").main(name, args)
        return 0

    from marginal_abuse.cli.options import CommandParser

    command = COMMANDS[name]
    function = pkgutil.resolve_name(f"marginal_abuse.{command.function}")
    keywords = CommandParser(name, function, command.positional).keywords(args)
    if name == "score":  # stream the rows, where Python would gather them in a frame
        keywords.setdefault("out", "-")
    if name == "compare":  # its page shows how to run the study again
        keywords["command"] = shlex.join([PROGRAM, name, *args])
    result = function(**keywords)
    if name == "serve":
        result.wait()
    elif hasattr(result, "show"):
        result.show()
    return getattr(result, "exit_status", 0)


def _usage() -> str:
    rows = "\n".join(f"  {name:<10} {command.summary}" for name, command in COMMANDS.items())
    return (
        f"usage: {PROGRAM} COMMAND [options]\n\n{rows}\n\n"
        f"`{PROGRAM} COMMAND --help` lists a command's options."
    )


class _StderrHandler(logging.Handler):
    """Looks standard error up for each record, because a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr)


def _log_to_stderr() -> None:
    logger = logging.getLogger("marginal_abuse")
    logger.handlers = [_StderrHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
