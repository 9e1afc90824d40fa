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
from marginal_abuse.files import cache_folder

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
    """Return whether a path names the simulator, as `simulated` and `simulated:seed=1` do."""
    return path is not None and path.partition(":")[0] == "simulated"


def fetch(source: Source) -> Source:
    """Return the `Source` that reads a named set, after downloading any file that it lacks.

    The set's own settings fill in those that `source` does not give.
    """
    name = str(source.path)
    data_set = DATA_SETS[name]
    root = os.environ.get("MARGINAL_ABUSE_DATA")
    folder = (Path(root).expanduser() if root else cache_folder() / "data") / name
    for file, checksum in data_set.files.items():
        if not os.path.exists(folder / file):  # noqa: PTH110 (Path's may raise)
            logger.info(f"Downloading {file} ({data_set.credit}).")
        _retrieve(f"{data_set.url}/{file}", checksum, folder / file)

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
    """Return GerMS's items as records that hold their votes.

    The test items' labels are in a file of their own, in the order of their raters.
    """

    def read(name: str) -> list[Any]:
        with gzip.open(next(folder.glob(f"*-{name}.*gz"))) as lines:
            return [json.loads(line) for line in lines]

    labels = {target["id"]: target["labels"] for target in read("targets")[0]}
    records = [item | {"split": "train"} for item in read("traindev")]
    for item in read("test"):
        votes = zip(item.pop("annotators"), labels[item["id"]], strict=True)
        annotations = [{"user": rater, "label": label} for rater, label in votes]
        records.append(item | {"annotations": annotations, "split": "test"})
    return records


def _retrieve(url: str, checksum: str, path: Path) -> None:
    """Download a file, unless it is there already and has this SHA-256."""
    import pooch

    pooch.get_logger().setLevel(logging.WARNING)
    try:
        pooch.retrieve(url, f"sha256:{checksum}", fname=path.name, path=path.parent)
    except (OSError, ValueError) as error:
        state = "does not match its checksum" if os.path.exists(path) else "is missing"  # noqa: PTH110
        raise UserError(
            f"{path} {state}, and it cannot be downloaded from {url}: {error}\n"
            "Put the file there yourself, or set MARGINAL_ABUSE_DATA to another folder."
        ) from error
