"""The command line. Each command is a public function, whose module is imported only when called.

`commands.yaml` lists them, and `options.py` makes a command's options from its function's
signature. If the function's result has a `show()` method, that prints it.
"""

import logging
import os
import pkgutil
import shlex
import signal
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from marginal_abuse import __version__
from marginal_abuse.errors import UserError
from marginal_abuse.files import checked_stdout, sole_writer

PROGRAM = "marginal-abuse"


class Command(NamedTuple):
    """A command's function, its line in `--help`, and how many arguments it takes with no flag."""

    function: str
    summary: str
    positional: int = 1


_CATALOGUE = yaml.safe_load(Path(__file__).with_name("commands.yaml").read_bytes())
COMMANDS = {name: Command(**entry) for name, entry in _CATALOGUE.items()}
_ROWS = "\n".join(f"  {name:<10} {COMMANDS[name].summary}" for name in COMMANDS)
_USAGE = (
    f"usage: {PROGRAM} COMMAND [options]\n\n{_ROWS}\n\n"
    f"`{PROGRAM} COMMAND --help` lists a command's options."
)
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
    """Run one command, and return its exit status. `main` handles the errors."""
    if name in ("-h", "--help", "--version"):
        print(f"{PROGRAM} {__version__}" if name == "--version" else _USAGE)
        return 0
    if name not in COMMANDS:
        problem = f"unknown command {name!r}" if name else "no command given"
        print(f"{_USAGE}\n\nerror: {problem}", file=sys.stderr)
        return 2
    hangups: list[object] = []
    if name == "serve" and hasattr(signal, "SIGHUP"):  # it asks for a reload, even while starting
        signal.signal(signal.SIGHUP, lambda number, _: hangups.append(number))
    logger = logging.getLogger("marginal_abuse")
    logger.handlers = [_StderrHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    threading.excepthook = _thread_failed
    if "" not in sys.path and (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)  # finds plug-ins, whichever way the program was started

    from marginal_abuse.cli.options import CommandParser

    command = COMMANDS[name]
    function = pkgutil.resolve_name(f"marginal_abuse.{command.function}")
    parser = CommandParser(name, function, command.positional)
    if name in _LIGHTNING_COMMANDS:
        keywords = parser.lightning_keywords(args, is_fit=name == "fit")
        if any(os.environ.get(rank, "0") != "0" for rank in ("RANK", "LOCAL_RANK", "SLURM_PROCID")):
            logger.setLevel(logging.ERROR)  # the first process says and writes it all
            function(**keywords)
            return 0
    else:
        keywords = parser.keywords(args)
    if name == "score":  # stream the rows, where Python would gather them in a frame
        keywords.setdefault("out", "-")
    if name == "compare":  # its page shows how to run the study again
        keywords["command"] = shlex.join([PROGRAM, name, *args])
    # Otherwise two commands could both succeed, and one's result would be lost. A study and a run
    # have locks of their own, which let a second `compare` wait, and several ranks train.
    out = None if name in ("compare", "distil", "fit") else keywords.get("out")
    with sole_writer(out, wait=False), sole_writer(keywords.get("rater_table"), wait=False):
        result = function(**keywords)
    if name == "serve":
        result.wait(hangups)
    elif hasattr(result, "show"):
        result.show()
    return getattr(result, "exit_status", 0)


def _thread_failed(failure: threading.ExceptHookArgs) -> None:
    """Print a thread's traceback, unless it met a full disk or the like, as TensorBoard's may."""
    if isinstance(failure.exc_value, OSError):
        print(f"warning: {failure.exc_value}", file=sys.stderr)
    else:
        threading.__excepthook__(failure)


class _StderrHandler(logging.Handler):
    """Prints log records to the current `sys.stderr`, which a progress bar may have replaced."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr)
