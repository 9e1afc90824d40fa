"""Make a command's options from its function's signature and docstring, so each is written once.

A parameter's annotation says how its option is read:

- `bool` is a switch: `--frozen`, `--no_onnx` or `--resume false`.
- A list takes `"[a,b]"` and `a,b`. A list of names also takes `a b`.
- A mapping takes YAML, as in `"{hate: 0.1}"`, or one key at a time, as in `--settings.n_iter 500`.
- A dataclass adds an option for each of its fields, and `**source` one for each field of `Source`.
- Text, paths and `Any` stay exactly as typed.
- `Annotated[..., "python only"]` has no option.

`fit`, `validate`, `test` and `predict` take LightningCLI's options beside their own.
"""

import argparse
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from inspect import Parameter, isclass, signature
from pkgutil import resolve_name
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, Union, get_args, get_origin

import yaml
from docstring_parser.google import parse

from marginal_abuse.data.source import AsTyped, Source, as_list
from marginal_abuse.errors import UserError

# What a function's `**NAME` is passed on to, and the title of those options in `--help`.
_PASSED_ON = {
    "source": ("marginal_abuse.data.source:Source", "How to read the labels"),
    "scoring": ("marginal_abuse.serving:Scorer.load", "How to score"),
}
_SOURCE_PREFIX = "data.source."
_FLAGS = {"configs": ["--config"], "dry_run": ["--dry-run", "--dry_run"]}  # the rest are as named
# How the options that LightningCLI reads begin.
_LIGHTNING = r"--(config|model|data|trainer|seed_everything|ckpt_path|checkpoint_minutes)\b"
_SWITCHES = {"--print_config": "print_config", "--help_all": "help"}
_EPILOG = (
    "Every other setting has a dotted name, such as --model.learning_rate, --model.max_length, "
    "--model.pooling, --data.batch_size, --trainer.precision or --trainer.devices, which by "
    "default takes every GPU. --help_all lists them. --config FILE reads them from YAML, and later "
    "ones override earlier ones. --print_config prints the result, and runs nothing."
)


class CommandParser(argparse.ArgumentParser):
    """The options of `marginal-abuse NAME`, which are the parameters of `function`.

    The first `positional` parameters are given without a flag.
    """

    def __init__(self, name: str, function: Callable[..., Any], positional: int = 1) -> None:
        super().__init__(
            f"marginal-abuse {name}",
            description=parse(function.__doc__).description,
            argument_default=argparse.SUPPRESS,  # the function has the defaults
            allow_abbrev=False,  # a later option could make an abbreviation ambiguous
        )
        self._positional = list(signature(function).parameters.values())[:positional]
        self._kinds: dict[str, list[Any]] = {}  # the types that each option allows
        self._name_lists: list[str] = []  # the options that take several words
        self._dataclasses: dict[str, Any] = {}
        self._add_parameters(function, self)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}\n`{self.prog} --help` lists the options.")

    def keywords(self, args: Sequence[str]) -> dict[str, Any]:
        """Return the function's keyword arguments for a command line: only those that are given."""
        words, dotted = self._split_dotted(args)
        arguments = vars(self.parse_intermixed_args(words))
        name_lists = list(filter(None, map(arguments.get, self._name_lists)))
        for parameter in self._positional:
            if parameter.name not in arguments and parameter.default is Parameter.empty:
                # In `audit --rater_groups age labels.csv`, the list has taken the file's name.
                longer_lists = [names for names in name_lists if len(names) > 1]
                if not longer_lists:
                    self.error(f"the following arguments are required: {parameter.name.upper()}")
                arguments[parameter.name] = longer_lists[-1].pop()
        for names in name_lists:
            names[:] = [entry for word in names for entry in as_list(word)]
        for key, text in dotted.items():
            name, _, inner = key.partition(".")
            if _generics(self._kinds.get(name, []), Mapping):
                try:
                    arguments.setdefault(name, {})[inner] = _numbers_in(yaml.load(text, AsTyped))
                except yaml.YAMLError:
                    self.error(f"--{key} cannot be {text!r}.")
                except TypeError:  # the option has a value that is no mapping
                    self.error(f"Give --{name} or --{key}, but not both.")
            elif name in ("model", "data", "trainer") and "settings" in self._kinds:
                arguments.setdefault("settings", {})[key] = text  # `fit` checks these
            else:
                self.error(f"unrecognized arguments: --{key}")
        for name, cls in self._dataclasses.items():
            fields = arguments.keys() & signature(cls).parameters
            arguments[name] = cls(**{field: arguments.pop(field) for field in fields})
        return arguments

    def lightning_keywords(self, args: Sequence[str], is_fit: bool) -> dict[str, Any]:
        """Return what `keywords` does, for a command that takes LightningCLI's options too.

        Each of those becomes a layer: a dict of one setting, which overrides the layers before it.
        The command's function gets them as `configs`.
        """
        self.epilog = _EPILOG
        words: list[str] = []
        layers: list[dict[str, Any]] = [{"trainer.devices": "auto"}]
        rest = list(args)
        while rest:
            word = rest.pop(0)
            flag, equals, value = re.sub("^-c(?==|$)", "--config", word).partition("=")
            if flag in _SWITCHES:
                layers.append({_SWITCHES[flag]: True})
            elif not re.match(_LIGHTNING, flag):
                words.append(word)
            elif not equals and (not rest or (value := rest.pop(0)).startswith("--")):
                self.error(f"{flag} needs a value.")
            elif flag == "--ckpt_path" and not is_fit:  # the same as RUN
                words.insert(0, value)
            else:
                layers.append({flag.removeprefix("--"): None if value == "null" else value})
        return self.keywords(words) | {"configs": layers}

    def _add_parameters(self, function: Callable[..., Any], group: Any, skip: int = 0) -> None:
        """Add an option to a group of `--help` for each parameter but the first `skip`.

        `group` is this parser, or one of its argument groups.
        """
        helps = {entry.arg_name: entry.description for entry in parse(function.__doc__).params}
        for name, parameter in list(signature(function).parameters.items())[skip:]:
            hint = parameter.annotation
            if name in self._kinds or "python only" in get_args(hint):
                continue
            if parameter.kind is Parameter.VAR_KEYWORD:
                if name in _PASSED_ON:  # whose first parameter is the command's positional one
                    path, title = _PASSED_ON[name]
                    self._add_parameters(resolve_name(path), self.add_argument_group(title), skip=1)
            elif isclass(hint) and is_dataclass(hint):
                self._dataclasses[name] = hint
                self._add_parameters(hint, self.add_argument_group(hint.__name__))
            else:
                # As YAML, a label such as `no` or `010` would be changed.
                self._kinds[name] = [str] if function is Source else _members(hint)
                self._add_option(parameter, helps.get(name) or "", group)

    def _add_option(self, parameter: Parameter, text: str, group: Any) -> None:
        """Add a parameter's option, with `text` as its help."""
        name = parameter.name
        default = parameter.default
        if isinstance(default, tuple):
            default = ",".join(map(str, default))
        if default not in (None, "", Parameter.empty) and default is not False:
            text += f" (default: {default})"
        add = partial(group.add_argument, help=text.replace("%", "%%"))
        if parameter in self._positional:
            add(name, nargs="?", metavar=name.upper())
            return
        flags = _FLAGS.get(name, [f"--{name}"])
        kinds = self._kinds[name]
        add = partial(add, *flags, dest=name, required=default is Parameter.empty)
        takes_names = any(str in _members(get_args(kind)[0]) for kind in _generics(kinds, Iterable))
        if kinds == [bool]:
            add(action="store_true")
            group.add_argument(
                f"--no_{name}", dest=name, action="store_false", help=argparse.SUPPRESS
            )
        elif takes_names and not _generics(kinds, Mapping):
            self._name_lists.append(name)
            add(nargs="+", action="extend", metavar="A,B")
        elif str in kinds or Any in kinds:
            add()
        else:
            add(type=partial(self._typed, parameter, text))

    def _split_dotted(self, args: Sequence[str]) -> tuple[list[str], dict[str, str]]:
        """Return the words that argparse can read, and the dotted flags, which it cannot.

        The flags are a dict such as `{"settings.n_iter": "500"}`. Among the words, `--resume false`
        becomes `--no_resume`, and `--data.source.label x` becomes `--label=x`.
        """
        words: list[str] = []
        dotted = {}
        rest = list(args)
        while rest:
            word = rest.pop(0)
            flag, equals, value = word.partition("=")
            name = flag.removeprefix("--")
            if rest and not equals:
                value = rest[0]
            is_switch = self._kinds.get(name) == [bool] and value.lower() in ("true", "false")
            # argparse would take `-1,-2` for a flag.
            is_negative = name in self._kinds and re.match(r"-\d", value)
            if name == flag or not ("." in name or is_switch or is_negative):
                words.append(word)
            elif not equals and (not rest or rest.pop(0).startswith("--")):
                self.error(f"{flag} needs a value.")
            elif is_switch:
                words.append(flag if value.lower() == "true" else f"--no_{name}")
            elif name == f"{_SOURCE_PREFIX}path":
                words.insert(0, value)
            elif is_negative or name.startswith(_SOURCE_PREFIX):
                words.append(f"--{name.removeprefix(_SOURCE_PREFIX)}={value}")
            else:
                dotted[name] = value
        return words, dotted

    def _typed(self, parameter: Parameter, described: str, text: str) -> Any:
        """Return an option's text as a value of its parameter's type.

        `described` is the option's help, which an error repeats.
        """
        from jsonargparse import ArgumentError, ArgumentParser  # it would slow `--help` down

        kinds = self._kinds[parameter.name]
        collections = _generics(kinds, Iterable)
        takes_list = collections != _generics(kinds, Mapping)
        takes_one = collections != kinds
        checker = ArgumentParser(exit_on_error=False)
        checker.add_argument("--value", type=parameter.annotation)
        try:
            value: Any = text
            if text.startswith("{"):
                value = yaml.load(text, AsTyped)
                if (str, Any) in map(get_args, kinds):
                    return _numbers_in(value)
            elif takes_list and (not takes_one or text.startswith("[") or "," in text):
                value = as_list(text)
            value = checker.parse_object({"value": value}).value
        except (ArgumentError, yaml.YAMLError):
            message = f"--{parameter.name} cannot be {text!r}."
            if re.match(r"{.*:\S", text):
                message += " Put a space after each colon."
            for kind in kinds:
                if get_origin(kind) is Literal:
                    message += f" It can be {', '.join(map(str, get_args(kind)))}."
            self.error(f"{message}\n  {' '.join(described.split())}")
        return value


def _members(hint: Any) -> list[Any]:
    """Return the types that a union allows, apart from None. Any other type comes back alone."""
    kinds = get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]
    return [kind for kind in kinds if kind is not NoneType]


def _generics(kinds: list[Any], base: type) -> list[Any]:
    """Return those of the types that are a `base` of something, as `list[int]` is an `Iterable`."""
    return [
        kind for kind in kinds if isclass(origin := get_origin(kind)) and issubclass(origin, base)
    ]


def _numbers_in(value: Any) -> Any:
    """Return a value with its numbers and booleans read as JSON does: `1:30:00` stays text."""
    if isinstance(value, dict):
        return {key: _numbers_in(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_numbers_in(entry) for entry in value]
    with suppress(TypeError, ValueError):
        return json.loads(value)
    return value
