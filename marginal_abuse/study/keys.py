"""A run's key: a hash of what decides its result, and of nothing else."""

import hashlib
import json
from functools import lru_cache
from pathlib import Path
from typing import Any

from marginal_abuse.files import sha256
from marginal_abuse.study.backend import Resolved

_NO_EFFECT = (
    *("seed_everything", "resume", "data.source", "data.num_workers", "trainer.default_root_dir"),
    *("trainer.enable_model_summary", "trainer.enable_progress_bar", "trainer.log_every_n_steps"),
    *("trainer.logger", "trainer.profiler"),
)
_FILES = ("encoder", "first_step", "gold")


def run_key(resolved: Resolved, fingerprint: str, seed: int, trial: bool) -> str:
    """The fingerprint stands for the data source, so a file may be moved, renamed or reordered."""
    settings = {
        name: _content(value) if name.rpartition(".")[2] in _FILES else value
        for name, value in flatten(resolved.settings).items()
        if not any(f"{name}.".startswith(f"{skip}.") for skip in (*_NO_EFFECT, *resolved.unused))
    }
    text = json.dumps([settings, fingerprint, seed, trial], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under the dotted names that flags use."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat |= flatten(value, prefix if name == "init_args" else f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def _content(value: Any) -> Any:
    """A local encoder or checkpoint counts by its bytes, not by its path."""
    if not isinstance(value, str):
        return value
    path = Path(value)
    found = sorted(path.glob("[!.]*")) if (path / "config.json").is_file() else [path]
    digests = [_digest(file.resolve(), file.stat().st_mtime_ns) for file in found if file.is_file()]
    return digests or value


@lru_cache
def _digest(path: Path, modified: int) -> str:
    return sha256(path)
