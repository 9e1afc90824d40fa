"""`fit`, `validate`, `test` and `predict`, which take LightningCLI's options beside their own."""

import re
from collections.abc import Sequence
from typing import Any

from marginal_abuse.cli.options import CommandParser

# How the options that LightningCLI reads begin.
_LIGHTNING = r"--(config|model|data|trainer|seed_everything|ckpt_path|checkpoint_minutes)\b"
_SWITCHES = {"--print_config": "print_config", "--help_all": "help"}
_EPILOG = (
    "Every other setting has a dotted name, such as --model.learning_rate, --model.max_length, "
    "--model.pooling, --data.batch_size, --trainer.precision or --trainer.devices, which by "
    "default takes every GPU. --help_all lists them. --config FILE reads them from YAML, and later "
    "ones override earlier ones. --print_config prints the result, and runs nothing."
)


def lightning_keywords(name: str, parser: CommandParser, args: Sequence[str]) -> dict[str, Any]:
    """Return the keyword arguments of `name`, which is one of the four, from the words in `args`.

    Each of LightningCLI's options becomes a layer: a dict of one setting, which overrides the
    layers before it. The command's function gets them as `configs`.
    """
    parser.epilog = _EPILOG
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
        else:
            if not equals and (not rest or (value := rest.pop(0)).startswith("--")):
                parser.error(f"{flag} needs a value.")
            if flag == "--ckpt_path" and name != "fit":  # the same as RUN
                words.insert(0, value)
            else:
                layers.append({flag.removeprefix("--"): None if value == "null" else value})
    return parser.keywords(words) | {"configs": layers}
