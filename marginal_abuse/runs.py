"""The names of the files in a run's folder. No other module spells them."""

import os
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

BEST = "best.ckpt"
LAST = "last.ckpt"
PREDICTIONS = "predictions.parquet"
METRICS = "metrics.json"
EVALUATION = "evaluation.json"


@dataclass(unsafe_hash=True)
class RunFolder:
    """The folder that `fit` writes. It can be given wherever a path can.

    Its attributes are the paths of its files, which need not exist.
    """

    path: Path

    def __post_init__(self) -> None:
        self.best = self.path / BEST
        self.last = self.path / LAST
        self.config = self.path / "config.yaml"
        self.history = self.path / "history.safetensors"  # hashes of the items that the model saw
        self.logs = self.path / "logs"
        self.evaluation = self.path / "evaluation" / EVALUATION  # its report is beside it
        self.gold = self.evaluation.with_name("gold.parquet")  # what `evaluate --gold` was given
        self.new_items = self.evaluation.with_name("new_items.parquet")  # found by `--against`

    @classmethod
    def of(cls, given: str | os.PathLike[str]) -> "RunFolder":
        """Return a run, given by its folder or by its best.ckpt."""
        path = Path(given)
        return cls(path.parent if path.name == BEST and not path.is_dir() else path)

    @classmethod
    def new(cls) -> "RunFolder":
        """Return a folder under runs/ that no other run has. It is not made yet."""
        return cls(Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"))

    @property
    def name(self) -> str:
        """The folder's name, which is what reports call the run."""
        return self.path.resolve().name

    def predictions(self, split: str) -> Path:
        """Return the file of scores for `val`, `test` or `predict`."""
        return self.path / split / PREDICTIONS

    def metrics(self, split: str) -> Path:
        """Return the file of figures for `val` or `test`."""
        return self.path / split / METRICS

    def show(self) -> None:
        """Print the best checkpoint's path, as the commands that train a model do."""
        if self.best.is_file():
            print(self.best)

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__
