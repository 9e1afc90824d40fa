"""Arrays that are computed once and shared by all processes and later runs.

Users' texts and labels can be rebuilt from them, so only their owner can read them.
"""

import hashlib
import json
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from marginal_abuse import __version__
from marginal_abuse.errors import UserError
from marginal_abuse.files import cache_folder, replacing, sole_writer

logger = logging.getLogger(__name__)

Arrays = dict[str, Any]
_KINDS = ("features", "labels", "scores", "tokens")  # earlier releases left them open to all


def cached_arrays(
    kind: str, names: list[str], key: Any, compute: Callable[[], Arrays]
) -> tuple[Arrays, bool]:
    """Return the arrays that `compute` gives, by name, and whether they were in the cache.

    `kind` is the cache's subfolder, one of `_KINDS`, and `names` are the keys of what `compute`
    returns. `key` is a JSON value that holds everything that the arrays depend on. The first
    process to take the lock computes. The others wait, then read.
    """
    digest = hashlib.sha256()
    for piece in json.JSONEncoder().iterencode([__version__, key]):  # which may hold every text
        digest.update(piece.encode())
    name = digest.hexdigest()[:32]
    path = cache_folder() / kind / f"{name}.npz"
    with sole_writer(path):
        for subfolder in _KINDS:  # not the cache's own folder, which may be /tmp
            with suppress(OSError):
                (cache_folder() / subfolder).chmod(0o700)
        # Damage can surface as any error of zipfile's, zlib's or NumPy's header parser.
        with suppress(Exception), path.open("rb") as file, np.load(file) as stored:
            if stored.zip.testzip():  # NumPy skips the checksum of an array that it reads in part
                raise OSError
            return {name: stored[name] for name in names}, True
        arrays = compute()
        try:
            with replacing(path) as scratch, scratch.open("wb") as output:
                scratch.chmod(0o600)  # the subfolder may be another user's
                np.savez(output, **arrays)
        except UserError as error:
            logger.warning(f"{error} Going on without the cache; MARGINAL_ABUSE_CACHE moves it.")
        return arrays, False
