"""Find the shipped configs and fixed data, in a checkout or in an installed package."""

from os import PathLike
from pathlib import Path
from typing import Any

import yaml

from marginal_abuse.errors import UserError, listed

_PACKAGE = Path(__file__).parent
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def preset(kind: str, name: str) -> Path:
    """Return the path of the shipped config `configs/<kind>/<name>.yaml`."""
    paths = {path.stem: path for path in sorted((CONFIGS / kind).glob("*.yaml"))}
    if name not in paths:
        raise UserError(f"There is no {kind} config {name!r}. There are {listed(paths, 40)}.")
    return paths[name]


def locate(config: str | PathLike[str]) -> Path:
    """Return a config's path. `configs/...` means the shipped file if there is none here."""
    path = Path(config)
    shipped = CONFIGS.parent / config
    is_absent = path.parts[:1] == ("configs",) and not path.exists()
    return shipped if is_absent and shipped.is_file() else path


def fixed_data(module_file: str) -> Any:
    """Return the content of the YAML file beside a module: labels.yaml for labels.py.

    `module_file` is the module's `__file__`. Numbers and booleans stay strings.
    """
    return yaml.load(Path(module_file).with_suffix(".yaml").read_bytes(), yaml.BaseLoader)
