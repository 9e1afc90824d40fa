"""Turn class paths into classes, and back."""

import importlib
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from marginal_abuse.errors import UserError


def class_path(cls: type) -> str:
    """Return the dotted path that names a class."""
    return f"{cls.__module__}.{cls.__qualname__}"


def import_class(path: str, base: type) -> Any:
    """Return the subclass of `base` at a dotted `path`, such as `my_votes.AtLeast`."""
    module, _, name = path.rpartition(".")
    try:
        cls = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UserError(
            f"Cannot import {path!r}: {error}. Install its package or add it to PYTHONPATH."
        ) from error
    if not (isinstance(cls, type) and issubclass(cls, base)):
        raise UserError(f"{path!r} is not a subclass of {base.__name__}.")
    return cls


def import_stored_class(path: str, base: type) -> Any:
    """Return the subclass of `base` that a checkpoint or bundle names.

    Importing runs code, and the file may come from anyone. So a module that is not yet loaded
    is imported only if its source mentions this package, as a plug-in's does.
    """
    module = path.rpartition(".")[0]
    if module not in sys.modules and not _is_plugin(module):
        raise UserError(
            f"The file names the class {path!r}, and no marginal_abuse plug-in here provides it. "
            "Install its package or add it to PYTHONPATH."
        )
    return import_class(path, base)


def _is_plugin(module: str) -> bool:
    """Return whether a module is ours or mentions this package, without importing any of it."""
    top, *inner = module.split(".")
    if not all(part.isidentifier() and part != "__main__" for part in (top, *inner)):
        return False
    spec = find_spec(top)
    for part in inner:  # find_spec would import the parent packages
        folders = list(spec.submodule_search_locations or []) if spec else []
        spec = PathFinder.find_spec(part, folders)
    if not (spec and spec.has_location and spec.origin):
        return False
    return top == "marginal_abuse" or b"marginal_abuse" in Path(spec.origin).read_bytes()
