"""Make a command's options from its function's signature and docstring, so each is written once.

A parameter's annotation says how its option is read:

- `bool` is a switch: `--frozen`, `--no_onnx` or `--resume false`.
- A list takes `"[a,b]"` and `a,b`. A list of names also takes `a b`.
- A mapping takes YAML, as in `"{hate: 0.1}"`, or one key at a time, as in `--settings.n_iter 500`.
- A dataclass adds an option for each of its fields, and `**source` one for each field of `Source`.
- Text, paths and `Any` stay exactly as typed.
- `Annotated[..., "python only"]` has no option.
"""

import argparse
import inspect
import json
import pkgutil
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, Union, get_args, get_origin

import yaml
from docstring_parser import DocstringStyle, parse

from marginal_abuse.data.source import AsTyped, Source, as_list
from marginal_abuse.errors import UserError

# What a function's `**NAME` is passed on to, and the title of those options in `--help`.
_PASSED_ON = {
    "source": ("marginal_abuse.data.source:Source", "How to read the labels"),
    "scoring": ("marginal_abuse.serving:Scorer.load", "How to score"),
}
_SOURCE_PREFIX = "data.source."
_FLAGS = {"configs": ["--config"], "dry_run": ["--dry-run", "--dry_run"]}  # the rest are as named


class CommandParser(argparse.ArgumentParser):
    """The options of `marginal-abuse NAME`, which are the parameters of `function`.

    The first `positional` parameters are given without a flag.
    """

    def __init__(self, name: str, function: Callable[..., Any], positional: int = 1) -> None:
        docstring = parse(function.__doc__ or "", DocstringStyle.GOOGLE)
        super().__init__(f"marginal-abuse {name}", description=docstring.description)
        self.allow_abbrev = False  # a later option could make an abbreviation ambiguous
        self.parameters: dict[str, inspect.Parameter] = {}
        self._positional = list(inspect.signature(function).parameters)[:positional]
        self._dataclasses: dict[str, Any] = {}
        self._add_parameters(function, self)

    def error(self, message: str) -> NoReturn:
        raise self._refusal(message)

    def _refusal(self, message: str) -> UserError:
        return UserError(f"{message}\n`{self.prog} --help` lists the options.")

    def keywords(self, args: Sequence[str]) -> dict[str, Any]:
        """Return the function's keyword arguments for a command line: only those that are given."""
        words, dotted = self._split_dotted(args)
        given = {
            name: value
            for name, value in vars(self.parse_intermixed_args(words)).items()
            if value is not None
        }
        name_lists = [name for name, value in given.items() if self._takes_words(name)]
        for name in self._positional:
            if name not in given and self.parameters[name].default is inspect.Parameter.empty:
                # In `audit --rater_groups age labels.csv`, the list has taken the file's name.
                takers = [given[other] for other in name_lists if len(given[other]) > 1]
                if not takers:
                    self.error(f"the following arguments are required: {name.upper()}")
                given[name] = takers[-1].pop()
        for name in name_lists:
            given[name] = [entry for word in given[name] for entry in as_list(word)]
        for key, text in dotted.items():
            name, _, inner = key.partition(".")
            if any(_is_generic(kind, Mapping) for kind in self._kinds(name)):
                given[name] = given.get(name, {}) | {inner: self._plain(key, text)}
            elif name in ("model", "data", "trainer") and "settings" in self.parameters:
                given["settings"] = given.get("settings", {}) | {key: text}  # `fit` checks these
            else:
                self.error(f"unrecognized arguments: --{key}")
        for name, cls in self._dataclasses.items():
            fields = given.keys() & inspect.signature(cls).parameters
            given[name] = cls(**{field: given.pop(field) for field in fields})
        return given

    def _add_parameters(self, function: Callable[..., Any], group: Any, skip: int = 0) -> None:
        docstring = parse(function.__doc__ or "", DocstringStyle.GOOGLE)
        helps = {entry.arg_name: entry.description or "" for entry in docstring.params}
        for parameter in list(inspect.signature(function).parameters.values())[skip:]:
            name, hint = parameter.name, parameter.annotation
            if name in self.parameters or "python only" in getattr(hint, "__metadata__", ()):
                continue
            if parameter.kind is parameter.VAR_KEYWORD:
                if name in _PASSED_ON:  # whose first parameter is the command's positional one
                    path, title = _PASSED_ON[name]
                    self._add_parameters(
                        pkgutil.resolve_name(path), self.add_argument_group(title), skip=1
                    )
            elif isinstance(hint, type) and is_dataclass(hint):
                self._dataclasses[name] = hint
                self._add_parameters(hint, self.add_argument_group(hint.__name__))
            else:
                if function is Source:  # as YAML, a label such as `no` or `010` would be changed
                    parameter = parameter.replace(annotation=str)
                self._add_option(parameter, helps.get(name, ""), group)

    def _add_option(self, parameter: inspect.Parameter, text: str, group: Any) -> None:
        name, default, kinds = parameter.name, parameter.default, _members(parameter.annotation)
        self.parameters[name] = parameter
        if isinstance(default, tuple):
            default = ",".join(map(str, default))
        if default not in (None, "", parameter.empty) and default is not False:
            text += f" (default: {default})"
        add = partial(group.add_argument, help=text.replace("%", "%%"))
        if name in self._positional:
            add(name, nargs="?", metavar=name.upper())
            return
        flags = _FLAGS.get(name, [f"--{name}"])
        add = partial(add, *flags, dest=name, required=default is parameter.empty)
        if kinds == [bool]:
            add(action="store_const", const=True)
            group.add_argument(
                f"--no_{name}", dest=name, action="store_const", const=False, help=argparse.SUPPRESS
            )
        elif self._takes_words(name):
            add(nargs="+", action="extend", metavar="A,B")
        elif (str in kinds and not {int, float} & set(kinds)) or Any in kinds:
            add()
        else:
            add(type=partial(self._typed, parameter, text))

    def _kinds(self, name: str) -> list[Any]:
        """Return the types that an option allows, or none if there is no such option."""
        return _members(self.parameters[name].annotation) if name in self.parameters else []

    def _takes_words(self, name: str) -> bool:
        """Return whether an option is a list of names, and nothing more than that."""
        kinds = self._kinds(name)
        if name in self._positional or any(_is_generic(kind, Mapping) for kind in kinds):
            return False
        return any(
            _is_generic(kind, Iterable) and str in _members(get_args(kind)[0]) for kind in kinds
        )

    def _split_dotted(self, args: Sequence[str]) -> tuple[list[str], dict[str, str]]:
        """Return the words that argparse can read, and the values of the flags that hold a dot."""
        words: list[str] = []
        dotted, rest = {}, list(args)
        while rest:
            word = rest.pop(0)
            flag, equals, value = word.partition("=")
            name = flag.removeprefix("--")
            if not equals:
                value = rest[0] if rest else "--"
            if name in self.parameters and not equals and re.match(r"-\d", value):
                words.append(f"{flag}={rest.pop(0)}")  # argparse would take `-1,-2` for a flag
                continue
            is_switch = self._kinds(name) == [bool]
            if not flag.startswith("--") or not (
                "." in name or (is_switch and value.lower() in ("true", "false"))
            ):
                words.append(word)
                continue
            if not equals and (not rest or rest.pop(0).startswith("--")):
                self.error(f"{flag} needs a value.")
            if is_switch:
                words.append(flag if value.lower() == "true" else f"--no_{name}")
            elif name == f"{_SOURCE_PREFIX}path":
                words.insert(0, value)
            elif name.startswith(_SOURCE_PREFIX):
                words.append(f"--{name.removeprefix(_SOURCE_PREFIX)}={value}")
            else:
                dotted[name] = value
        return words, dotted

    def _typed(self, parameter: inspect.Parameter, described: str, text: str) -> Any:
        """Return an option's text as a value of its parameter's type."""
        from jsonargparse import ArgumentError, ArgumentParser  # it would slow `--help` down

        kinds = _members(parameter.annotation)
        takes_list = any(_is_generic(k, Iterable) and not _is_generic(k, Mapping) for k in kinds)
        takes_one = any(not _is_generic(kind, Iterable) for kind in kinds)
        checker = ArgumentParser(exit_on_error=False)
        checker.add_argument("--value", type=parameter.annotation)
        try:
            value: Any = text
            if text.startswith("{"):
                value = yaml.load(text, AsTyped)
                if any(get_args(kind) == (str, Any) for kind in kinds):
                    return _numbers_in(value)
            elif takes_list and (not takes_one or text.startswith("[") or "," in text):
                value = as_list(text)
            return checker.parse_object({"value": value}).value
        except (ArgumentError, yaml.YAMLError):
            message = f"--{parameter.name} cannot be {text!r}."
        if re.match(r"{.*:\S", text):
            message += " Put a space after each colon."
        if choices := [str(c) for k in kinds if get_origin(k) is Literal for c in get_args(k)]:
            message += f" It can be {', '.join(choices)}."
        raise self._refusal(f"{message}\n  {' '.join(described.split())}")

    def _plain(self, flag: str, text: str) -> Any:
        """Return the value of one key of a mapping."""
        try:
            return _numbers_in(yaml.load(text, AsTyped))
        except yaml.YAMLError:
            self.error(f"--{flag} cannot be {text!r}.")


def _members(hint: Any) -> list[Any]:
    """Return the types that a union allows, apart from None."""
    kinds = get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]
    return [kind for kind in kinds if kind is not NoneType]


def _is_generic(kind: Any, base: type) -> bool:
    origin = get_origin(kind)
    return isinstance(origin, type) and issubclass(origin, base)


def _numbers_in(value: Any) -> Any:
    """Return a value with its numbers and booleans read as JSON does: `1:30:00` stays text."""
    if isinstance(value, dict):
        return {key: _numbers_in(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_numbers_in(entry) for entry in value]
    with suppress(TypeError, ValueError):
        return json.loads(value)
    return value
