"""Public data sets by name: downloaded once, checked, and read with the right settings."""

import gzip
import json
import logging
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from marginal_abuse.data.source import MAPPING, Source, as_list
from marginal_abuse.errors import UserError
from marginal_abuse.files import cache_folder, sha256

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataSet:
    """Where a set's files are, their SHA-256 sums, and the `Source` fields that read them."""

    url: str
    credit: str
    files: dict[str, str]
    settings: dict[str, Any] = field(default_factory=dict)


_CATALOGUE = yaml.load(Path(__file__).with_suffix(".yaml").read_bytes(), yaml.BaseLoader)
DATA_SETS = {name: DataSet(**entry) for name, entry in _CATALOGUE.items()}


def is_simulated(path: str | None) -> bool:
    return path is not None and path.partition(":")[0] == "simulated"


def fetch(source: Source) -> Source:
    """Make sure that a named set is in the cache, and return the `Source` that reads it."""
    name = str(source.path)
    data_set = DATA_SETS[name]
    root = os.environ.get("MARGINAL_ABUSE_DATA")
    folder = (Path(root).expanduser() if root else cache_folder() / "data") / name
    for file, checksum in data_set.files.items():
        if not _is_intact(folder / file, checksum):
            logger.info(f"Downloading {file} ({data_set.credit}).")
            _download(f"{data_set.url}/{file}", checksum, folder / file)

    settings = dict(data_set.settings)
    if "texts" in settings:
        settings["texts"] = str(folder / settings["texts"])
    path = str(folder / settings.pop("path", ""))
    declared = settings.pop("questions", {})
    asked = declared if {*as_list(source.label)} <= {*declared} else {}
    mapped = any(getattr(source, key) for key in MAPPING)  # the user's reading replaces the set's
    if mapped or source.label or source.questions:
        settings = {key: settings[key] for key in settings if key not in MAPPING}
    settings["questions"] = (
        {name: {"label": asked[name]["label"]} for name in asked} if mapped else asked
    )
    if source.questions:
        settings.pop("label", None)
    unset = {key: value for key, value in settings.items() if getattr(source, key) is None}
    return replace(source, path=path, **unset)


def germs_records(folder: Path) -> list[dict[str, Any]]:
    """GerMS's items. The test items' labels are in a file of their own, in their raters' order."""
    train, test, (targets,) = (
        [
            *map(
                json.loads,
                gzip.decompress(next(folder.glob(f"*-{name}.*gz")).read_bytes()).splitlines(),
            )
        ]
        for name in ("traindev", "test", "targets")
    )
    labels = {target["id"]: target["labels"] for target in targets}
    for item in test:
        votes = zip(item.pop("annotators"), labels[item["id"]], strict=True)
        item["annotations"] = [{"user": rater, "label": label} for rater, label in votes]
    return [item | {"split": "train"} for item in train] + [
        item | {"split": "test"} for item in test
    ]


def _is_intact(path: Path, checksum: str) -> bool:
    try:
        return sha256(path) == checksum
    except OSError:
        return False


def _download(url: str, checksum: str, path: Path) -> None:
    import pooch

    pooch.get_logger().setLevel(logging.WARNING)
    state = "does not match its checksum" if path.exists() else "is missing"
    try:
        pooch.retrieve(url, f"sha256:{checksum}", fname=path.name, path=path.parent)
    except (OSError, ValueError) as error:
        raise UserError(
            f"{path} {state}, and it cannot be downloaded from {url}: {error}\n"
            "Put the file there yourself, or set MARGINAL_ABUSE_DATA to another folder."
        ) from error
