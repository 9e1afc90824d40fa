"""Options that several commands share."""

from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

import yaml
from docstring_parser import parse
from jsonargparse import ArgumentParser, Namespace

from marginal_abuse.data.source import Source
from marginal_abuse.errors import UserError, listed
from marginal_abuse.presets import locate

_NUMBERS = {"val_fraction": float, "test_fraction": float, "split_seed": int}
_FIELDS = [field.name for field in fields(Source)]


class _Parser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UserError(f"{message}\n`{self.prog} --help` lists the options.") from ex


def command_parser(name: str, description: str) -> ArgumentParser:
    """A parser for `marginal-abuse NAME` whose errors are `UserError`s."""
    return _Parser(prog=f"marginal-abuse {name}", description=description)


def add_source(parser: ArgumentParser, optional: bool = False) -> None:
    """Add the positional PATH, and an option for each other field of `Source`."""
    helps = {
        param.arg_name: " ".join((param.description or "").split())
        for param in parse(Source.__doc__ or "").params
    }
    absent: dict[str, Any] = {"nargs": "?", "default": ""} if optional else {}
    parser.add_argument(
        "path",
        metavar="PATH",
        help="A label file, a folder of split files, the name of a data set, or a data config.",
        **absent,
    )
    group = parser.add_argument_group("How to read the labels")
    for field in fields(Source)[1:]:
        # An option with no type stays as typed: as YAML, `[no]` and `[010]` would be changed.
        typed: dict[str, Any] = {"type": _NUMBERS[field.name]} if field.name in _NUMBERS else {}
        group.add_argument(
            f"--{field.name}", default=field.default, help=helps.get(field.name), **typed
        )


def source_from(namespace: Namespace) -> Source:
    """The `Source` that the options describe. They override a data config given as PATH."""
    given = {
        field.name: namespace[field.name]
        for field in fields(Source)
        if namespace[field.name] != field.default
    }
    if Path(given["path"]).suffix in (".yaml", ".yml"):
        given = _configured(locate(given.pop("path"))) | given
    return Source(**given)


def _configured(path: Path) -> dict[str, Any]:
    try:
        config = yaml.load(path.read_bytes(), yaml.BaseLoader)  # every scalar stays a string
        settings = {
            name: _NUMBERS[name](value) if name in _NUMBERS else value
            for name, value in config["data"]["source"].items()
            if value not in ("null", "~", "")
        }
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not a data config: it has no `data.source`.") from error
    if unknown := [name for name in settings if name not in _FIELDS]:
        raise UserError(f"{path}: `data.source` has no setting {listed(unknown)}.")
    return settings
