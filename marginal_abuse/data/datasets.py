"""Public data sets by name: downloaded once, checked, and read with the right settings."""

import logging
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from marginal_abuse.data.source import Source
from marginal_abuse.errors import UserError
from marginal_abuse.files import cache_folder, sha256

logger = logging.getLogger(__name__)

_GITHUB = "https://raw.githubusercontent.com"
_LEWIDI = (
    f"{_GITHUB}/Le-Wi-Di/le-wi-di.github.io/45d7b06e4c36b59472d6bdf9281f7f1e395eb0e0/LeWiDi_2-2023"
)


@dataclass(frozen=True)
class DataSet:
    """Where a set's files are, their SHA-256 sums, and the `Source` fields that read them."""

    url: str
    credit: str
    files: dict[str, str]
    settings: dict[str, Any] = field(default_factory=dict)


DATA_SETS = {
    "md_agreement": DataSet(
        f"{_LEWIDI}/MD-Agreement_dataset",
        "Leonardelli et al., EMNLP 2021; for non-commercial research only",
        {
            "MD-Agreement_dev.json": (
                "b42b6b54015589504de259241e14c17ff605baab4eb146effcb17a95fbfd69f5"
            ),
            "MD-Agreement_test.json": (
                "a30f185ece8bc99a45ce50e0311593ee1a6882a816c93f6915cabd368f3fad53"
            ),
            "MD-Agreement_train.json": (
                "0b100595f7d10fd9b4624c647af2888597472b2dea90643dc788278714f57a6d"
            ),
        },
    ),
    "convabuse": DataSet(
        f"{_LEWIDI}/ConvAbuse_dataset",
        "Cercas Curry et al., EMNLP 2021; CC BY 4.0",
        {
            "ConvAbuse_dev.json": (
                "d95f9e740b07076e070ed47a8e010894d7cdbacb3246c89a000c26a17c61a04e"
            ),
            "ConvAbuse_test.json": (
                "4a88c6cf2530eb3610bd1e9e7291916ad7fdaedc01dca4e68bcc3e846310afd9"
            ),
            "ConvAbuse_train.json": (
                "f68d9c1e234afaf7e582103daac4e0f362da6418be3ff38e6cce76cfa3b674fc"
            ),
        },
    ),
    "hs_brexit": DataSet(
        f"{_LEWIDI}/HS-Brexit_dataset",
        "Akhtar, Basile and Patti, 2021; no stated terms",
        {
            "HS-Brexit_dev.json": (
                "77c17f95985cbb6db47ffcda637e717a9074f2660e15b5c0c1f9006f50da60a7"
            ),
            "HS-Brexit_test.json": (
                "24e5e1615818ff6e3b96e50245cfe10636ef8ec0ea51f2c2a60acb68858fd195"
            ),
            "HS-Brexit_train.json": (
                "d204d83c7b1a73f037b3aff36aac61357c08a96f96292a37ac7655eb562d81fb"
            ),
        },
    ),
    "hatecheck": DataSet(
        f"{_GITHUB}/paul-rottger/hatecheck-data/d84302298ceeb34f4b0dde2d8a1f4932c2caa612",
        "Röttger et al., ACL 2021; CC BY 4.0",
        {
            "test_suite_annotations.csv": (
                "93aa6f760f2d311cfbce26881f0e5eea3ad8b4e095e1916f9f14a6c749f15231"
            ),
            "test_suite_cases.csv": (
                "ecf0dc1e93fccc90b6f880e632b19e635c0f0a68b3157915a9e20b6938f121cf"
            ),
        },
        {
            "path": "test_suite_annotations.csv",
            "texts": "test_suite_cases.csv",
            "raters": "label_[0-9]*",
            "positive": ["hateful"],
            "negative": ["non-hateful"],
        },
    ),
    "toxic_spans": DataSet(
        f"{_GITHUB}/ipavlopoulos/toxic_spans/beaf170538df8275c3447b2e26070f2f82e55272/data",
        "Pavlopoulos et al., SemEval 2021; CC0",
        {
            "annotations.csv": ("f67725aa9de73cd4ef9050222f6ae985ef0e33e8da89cb8137ffeb9a1d0fc32b"),
            "comments.csv": ("76cd6ebd10a890d269c0a7e5e451f3da12375219906f314fd9cfb1e18b1a905f"),
        },
        {
            "path": "annotations.csv",
            "texts": "comments.csv",
            "label": "not toxic",
            "positive": ["false"],
            "negative": ["true"],
        },
    ),
}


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
    if source.positive or source.negative or source.label:  # the user maps the labels
        settings = {key: settings[key] for key in settings.keys() - {"positive", "negative"}}
    unset = {key: value for key, value in settings.items() if getattr(source, key) is None}
    return replace(source, path=path, **unset)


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
