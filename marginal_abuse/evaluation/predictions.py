"""A model's scores for some items, stored as Parquet. Every reported figure comes from these."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from marginal_abuse.errors import UserError, check_version, listed
from marginal_abuse.files import replacing

FORMAT_VERSION = 1
_METADATA_KEY = "marginal_abuse"
COLUMNS = (
    "item",
    "score",
    "label",
    "soft_label",
    "n_votes",
    "raters",
    "votes",
    "vote_scores",
    "rater_variance",
    "rater_scores",
    "truncated",
)


@dataclass(frozen=True, eq=False)
class Predictions:
    """One row an item.

    Attributes:
        table: Always `item` and `score` (a float64 probability). From a checkpoint, `truncated`.
            With labels: `label` (the majority vote of all raters, ties positive), `soft_label`
            (the share of positive votes), `n_votes`, and the parallel lists `raters` and `votes`.
            From a model with a head for each rater: `rater_variance` (across heads),
            `vote_scores` (parallel to `votes`: that rater's head, or the item's score if the
            rater has none) and perhaps `rater_scores` (every head, in the order of
            `metadata["raters"]`). Then the data's own columns, such as `text`.
        metadata: Plain values: `split`, `method`, `encoder`, `weights` (a hash that tells two
            checkpoints apart), `data_fingerprint`, `simulated` and `raters`.
    """

    table: pl.DataFrame
    metadata: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if missing := [name for name in ("item", "score") if name not in self.table.columns]:
            raise UserError(f"The predictions have no column {listed(missing)}.")
        if bad := int(np.sum(~((self.scores >= 0) & (self.scores <= 1)))):
            raise UserError(f"{bad:,} of {len(self):,} scores are not numbers from 0 to 1.")

    def __len__(self) -> int:
        return len(self.table)

    @property
    def scores(self) -> NDArray[np.float64]:
        return self._numbers("score")

    @property
    def labels(self) -> NDArray[np.int64]:
        labels = self._numbers("label")
        if not np.isin(labels, (0, 1)).all():
            raise UserError("The predictions' `label` column holds values other than 0 and 1.")
        return labels.astype(np.int64)

    @property
    def soft_labels(self) -> NDArray[np.float64]:
        return self._numbers("soft_label")

    def save(self, path: Path) -> None:
        """Write a Parquet file atomically."""
        metadata = json.dumps({**self.metadata, "format_version": FORMAT_VERSION})
        with replacing(path) as scratch:
            self.table.write_parquet(scratch, metadata={_METADATA_KEY: metadata})

    @classmethod
    def load(cls, path: str | Path) -> "Predictions":
        """Read a file that `save` wrote."""
        try:
            with Path(path).open("rb") as file:
                stored = json.loads(pl.read_parquet_metadata(file).get(_METADATA_KEY, "{}"))
                file.seek(0)
                table = pl.read_parquet(file)
        except (OSError, ValueError, pl.exceptions.PolarsError) as error:
            raise UserError(f"Cannot read the predictions in {path}: {error}") from error
        check_version(str(path), stored.pop("format_version", None), FORMAT_VERSION)
        return cls(table, stored)

    def _numbers(self, name: str) -> NDArray[np.float64]:
        if name not in self.table.columns:
            raise UserError(f"The predictions have no column {name!r}: the texts had no labels.")
        return self.table[name].cast(pl.Float64, strict=False).to_numpy()
