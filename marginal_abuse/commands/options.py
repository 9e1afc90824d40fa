"""Options that several commands share."""

import csv
import re
from dataclasses import fields
from textwrap import fill
from typing import Any, NoReturn

from docstring_parser import parse
from jsonargparse import ArgumentParser, Namespace

from marginal_abuse.data.source import Source
from marginal_abuse.errors import UserError

_HELPS = {
    param.arg_name: " ".join((param.description or "").split())
    for param in parse(Source.__doc__ or "").params
}


class _Parser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        # jsonargparse would list Python's types. The option's own help says more to a user.
        if found := re.match(r'Parser key "(\w+)".*(?:Got|Given) value: (.*)', message, re.S):
            name, value = found.groups()
            hint = " Put a space after each colon." * bool(re.match(r"{.*:\S", value))
            described = "".join(own.help or "" for own in self._actions if own.dest == name)
            message = f"--{name} cannot be {value!r}.{hint}\n  {described}"
        raise UserError(f"{message}\n`{self.prog} --help` lists the options.") from ex


def command_parser(name: str, description: str) -> ArgumentParser:
    """A parser for `marginal-abuse NAME` whose errors are `UserError`s."""
    return _Parser(prog=f"marginal-abuse {name}", description=description)


def add_source(parser: ArgumentParser, optional: bool = False, path_help: str = "") -> None:
    """Add the positional PATH, and an option for each other field of `Source`."""
    absent: dict[str, Any] = {"nargs": "?", "default": ""} if optional else {}
    parser.add_argument(
        "path",
        metavar="PATH",
        help=path_help
        or "The labels: a file, a folder of files, the name of a public data set, or a YAML "
        "config that describes them.",
        **absent,
    )
    group = parser.add_argument_group("How to read the labels")
    for field in fields(Source)[1:]:
        # With no type a value stays as typed: as YAML, `[no]` and `[010]` would be changed. With
        # no default, a value that was typed overrides a data config even if it is the usual one.
        usual = "" if field.default is None else f" (default: {field.default})"
        group.add_argument(f"--{field.name}", help=_HELPS[field.name] + usual)


def name_list(values: list[str]) -> list[str]:
    """`a b`, `a,b` and `[a, b]` are the same. Double quotes keep a name with a comma whole."""
    lines = (value[1:-1] if value[:1] + value[-1:] == "[]" else value for value in values)
    return [name for row in csv.reader(lines, skipinitialspace=True) for name in row]


def source_helps(prefix: str) -> str:
    """The fields of `Source` as lines of a help text."""
    return "\n".join(
        fill(text, 100, initial_indent=f"  {prefix + name:35}", subsequent_indent=" " * 37)
        for name, text in _HELPS.items()
    )


def source_fields(namespace: Namespace) -> dict[str, Any]:
    """The fields of `Source` that were typed, apart from PATH."""
    names = [field.name for field in fields(Source)[1:]]
    return {name: namespace[name] for name in names if namespace[name] is not None}


def source_from(namespace: Namespace) -> Source:
    """The `Source` that the options describe. They override a data config given as PATH."""
    return Source.of(namespace.path, **source_fields(namespace))
