"""Which texts a model has met, and in which split. It holds hashes, and no text."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import safetensors.numpy
from numpy.typing import NDArray

from marginal_abuse.data.annotations import SPLITS
from marginal_abuse.evaluation.exposure import text_keys, used_keys
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.runs import RunFolder

Keys = NDArray[np.int64]
UNKNOWN = len(SPLITS)


@dataclass(frozen=True, eq=False)
class History:
    """The `text_keys` of each split, as numbers. They cover the models that one went on from."""

    keys: Mapping[str, Keys]

    @classmethod
    def of_items(cls, splits: Mapping[str, pl.DataFrame], context: Iterable[str]) -> "History":
        names = list(context)

        def keys(items: pl.DataFrame) -> Keys:
            # A later model that reads no context can only ask about the bare text.
            bare = [_numbers(text_keys(items)) ^ 1] if names else []
            return np.unique(np.concatenate([_numbers(text_keys(items, names)), *bare]))

        return cls({name: keys(items) for name, items in splits.items()})

    @classmethod
    def of_run(cls, run: RunFolder, record: Mapping[str, Any]) -> "History | None":
        """From the data record of the run's checkpoint or, for an older one, from its files."""
        if "texts" in record:
            return cls({name: keys.numpy() for name, keys in record["texts"].items()})
        if (used := used_keys(run, record["fingerprint"])) is None:
            return None
        keys = dict.fromkeys(SPLITS, np.zeros(0, dtype=np.int64))
        for name in SPLITS[1:]:
            path = run.predictions(name)
            stored = Predictions.load(path) if path.is_file() else None
            if stored and stored.metadata.get("data_fingerprint") == record["fingerprint"]:
                keys[name] = _numbers(text_keys(stored.inputs(), stored.context))
        return cls(keys | {"train": np.setdiff1d(_numbers(used), keys["val"])})

    @classmethod
    def load(cls, path: Path) -> "History":
        return cls(safetensors.numpy.load(path.read_bytes()))

    def save(self, path: Path) -> None:
        path.write_bytes(safetensors.numpy.save(dict(self.keys)))

    def __or__(self, other: "History") -> "History":
        return History({name: np.union1d(self.keys[name], other.keys[name]) for name in SPLITS})

    def splits_of(self, items: pl.DataFrame, context: Iterable[str]) -> NDArray[np.int64]:
        """For each item, the position in `SPLITS` of the first that held its text, or `UNKNOWN`."""
        bare, names = _numbers(text_keys(items)), list(context)
        forms = np.stack([bare, _numbers(text_keys(items, names)) if names else bare ^ 1])
        return first_split(forms, self.keys)

    def held_out(self, items: pl.DataFrame, context: Iterable[str]) -> NDArray[np.bool_]:
        """Which items have the text of a validation or test item, after whatever context."""
        bare = _numbers(text_keys(items))
        forms = np.stack([bare, bare ^ 1, _numbers(text_keys(items, list(context)))])
        held = np.union1d(self.keys["val"], self.keys["test"])
        return np.asarray(np.isin(forms, held).any(axis=0))

    def used(self) -> pl.Series:
        """The `text_keys` of what trained the model, stopped it or set its threshold."""
        keys = np.union1d(self.keys["train"], self.keys["val"]).astype("<i8")
        return pl.Series("key", [key.tobytes() for key in keys], dtype=pl.Binary).sort()


def first_split(forms: Keys, keys: Mapping[str, Keys]) -> NDArray[np.int64]:
    """For each item, the position in `SPLITS` of the first that holds its hash, or `UNKNOWN`.

    `forms` is [forms, items], since an item may have been hashed in several ways.
    """
    found = [np.isin(forms, keys[name]).any(axis=0) for name in SPLITS]
    return np.select(found, range(len(SPLITS)), UNKNOWN)


def _numbers(keys: pl.Series) -> Keys:
    return np.frombuffer(b"".join(keys), dtype="<i8").copy()
