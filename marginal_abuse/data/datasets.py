"""Public data sets by name: downloaded once, checked, and read with the right settings."""

import gzip
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from marginal_abuse.data.source import MAPPING, Source, as_list
from marginal_abuse.errors import UserError
from marginal_abuse.files import cache_folder
from marginal_abuse.presets import fixed_data

logger = logging.getLogger(__name__)


class DataSet(NamedTuple):
    """Where a set's files are, their SHA-256 sums, and the `Source` fields that read them."""

    url: str
    credit: str
    files: dict[str, str]
    settings: Mapping[str, Any] = {}


DATA_SETS = {name: DataSet(**entry) for name, entry in fixed_data(__file__).items()}


def is_simulated(path: str | None) -> bool:
    """Return whether a path names the simulator, as `simulated` and `simulated:seed=1` do."""
    return path is not None and path.partition(":")[0] == "simulated"


def fetch(source: Source, timeout: float = 30) -> Source:
    """Return the `Source` that reads a named set, after downloading any file that it lacks.

    The set's own settings fill in those that `source` does not give. A download is given up after
    `timeout` seconds of silence.
    """
    name = str(source.path)
    data_set = DATA_SETS[name]
    root = os.environ.get("MARGINAL_ABUSE_DATA")
    folder = (Path(root).expanduser() if root else cache_folder() / "data") / name
    for file, checksum in data_set.files.items():
        _retrieve(data_set, folder / file, checksum, timeout)

    settings = {
        key: value for key, value in data_set.settings.items() if getattr(source, key) is None
    }
    asked = settings.pop("questions", {})
    mapped = any(getattr(source, key) for key in MAPPING)  # the user's reading replaces the set's
    if mapped or source.label or source.questions:
        settings = {key: settings[key] for key in settings if key not in MAPPING}
    if source.questions:
        settings.pop("label", None)
    elif {*as_list(source.label)} <= asked.keys():
        settings["questions"] = (
            {q: {"label": asked[q]["label"]} for q in asked} if mapped else asked
        )
    if "texts" in settings:
        settings["texts"] = folder / settings["texts"]
    return Source.of(source, path=folder / data_set.settings.get("path", ""), **settings)


def germs_records(folder: Path) -> list[dict[str, Any]]:
    """Return a record for each item of the data set `germs`, whose files are in `folder`.

    Each has the item's own fields, its votes under `annotations`, and a `split` of train or test.
    The test items' labels are in a file of their own, in the order of their raters.
    """

    def read(name: str) -> list[Any]:
        """Return the records of the gzipped JSON Lines file whose name ends so."""
        with gzip.open(next(folder.glob(f"*-{name}.*gz"))) as lines:
            return list(map(json.loads, lines))

    labels = {target["id"]: target["labels"] for target in read("targets")[0]}
    records = [item | {"split": "train"} for item in read("traindev")]
    for item in read("test"):
        votes = {"user": item.pop("annotators"), "label": labels[item["id"]]}
        records.append(item | {"annotations": votes, "split": "test"})
    return records


def _retrieve(data_set: DataSet, path: Path, checksum: str, timeout: float) -> None:
    """Download one of a set's files, unless it is there already and has this SHA-256."""
    import pooch

    url = f"{data_set.url}/{path.name}"
    state = "does not match its checksum" if os.path.exists(path) else "is missing"  # noqa: PTH110 (Path's may raise)

    def download(*arguments: Any) -> None:
        if os.environ.get("MARGINAL_ABUSE_OFFLINE"):
            raise OSError("MARGINAL_ABUSE_OFFLINE is set.")
        logger.info(f"Downloading {path.name} ({data_set.credit}).")
        pooch.HTTPDownloader(timeout=timeout)(*arguments)

    pooch.get_logger().setLevel(logging.WARNING)
    try:
        pooch.retrieve(url, f"sha256:{checksum}", path.name, path.parent, downloader=download)
    except (OSError, ValueError) as error:
        raise UserError(
            f"{path} {state}, and it cannot be downloaded from {url}: {error}\n"
            "Put the file there yourself, or set MARGINAL_ABUSE_DATA to another folder."
        ) from error
