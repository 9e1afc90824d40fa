"""The command table. A command's module is imported only when it is called."""

import importlib
import logging
import os
import sys
from collections.abc import Sequence

from marginal_abuse import __version__
from marginal_abuse.errors import UserError
from marginal_abuse.files import checked_stdout

PROGRAM = "marginal-abuse"
COMMANDS = {
    "demo": "Try it out: train and evaluate a model on simulated data",
    "audit": "Report on the quality of a label file and its raters",
    "aggregate": "Turn votes into one label for each item",
    "suggest": "List the texts to label next, and those to label again",
    "budget": "Find out whether to pay for more items or for more votes on each",
    "compare": "Find out which method is best on your data",
    "fit": "Train a model",
    "validate": "Measure a trained model on the validation items",
    "test": "Measure a trained model on the test items",
    "predict": "Score texts with a trained model, before it is exported",
    "evaluate": "Choose the threshold for flagging, and report whether a model is fit to use",
    "distil": "Teach a small or standard classifier to give a run's scores",
    "export": "Write a trained model as a bundle, the folder that you deploy",
    "score": "Score a file of texts with a bundle",
    "serve": "Score texts over HTTP, also as OpenAI's and Perspective's APIs do",
}
_LIGHTNING_COMMANDS = ("fit", "validate", "test", "predict")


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
        importlib.import_module("marginal_abuse.commands.train").main([name, *args])
    else:
        importlib.import_module(f"marginal_abuse.commands.{name}").main(args)
    return 0


def _usage() -> str:
    rows = "\n".join(f"  {name:<10} {summary}" for name, summary in COMMANDS.items())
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
