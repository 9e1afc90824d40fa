"""The names of the files in a run's folder. No other module spells them."""

import os
import shlex
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

from marginal_abuse.errors import UserError
from marginal_abuse.migrations import is_unfinished_unmarked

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
        self.unfinished = self.path / "unfinished"  # an empty file, there until training ends
        # Only the folder that `build` writes has these four.
        self.candidates = self.path / "candidates"
        self.bundle = self.path / "bundle"
        self.build = self.path / "build.json"
        self.report = self.path / "report.html"
        self.probes = self.path / "probes.parquet"  # the scores of disguised texts and HateCheck
        self.logs = self.path / "logs"
        self.evaluation = self.path / "evaluation" / EVALUATION  # its report is beside it
        # Predictions on which later verdicts rest too: HateCheck's, and the test items with the
        # gold labels that `evaluate` was given and the marks of those that it found to be new.
        self.hatecheck = self.evaluation.with_name("hatecheck.parquet")
        self.marked = self.evaluation.with_name("marked.parquet")

    @classmethod
    def of(cls, given: str | os.PathLike[str]) -> "RunFolder":
        """Return a run, given by its folder or by its best.ckpt, or refuse one that is unfinished.

        Whatever takes a run as a model opens it here, or through `checkpoint_of`.
        """
        path = Path(given)
        run = cls(path.parent if path.name == BEST and not path.is_dir() else path)
        if run.is_unfinished:
            raise UserError(
                f"{run} has not finished training. If its `fit` is still running, wait for it. If "
                "it was stopped, finish it from the folder that it was started in:\n"
                f"  marginal-abuse fit --config {shlex.quote(str(run.config))} "
                f"--out {shlex.quote(str(run))} --resume\n"
                "If it diverged, train a new run with a lower --model.learning_rate."
            )
        return run

    @classmethod
    def new(cls) -> "RunFolder":
        """Return a folder under runs/ that no other run has. It is not made yet."""
        return cls(Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"))

    @property
    def name(self) -> str:
        """The folder's name, which is what reports call the run."""
        return self.path.resolve().name

    @property
    def is_unfinished(self) -> bool:
        """Whether training has begun, and has not ended by its own rule, such as its last epoch."""
        return self.unfinished.exists() or is_unfinished_unmarked(self.config)

    @property
    def is_build(self) -> bool:
        """Whether `build` wrote this folder. It has finished once there is a build.json."""
        return self.build.is_file() or self.candidates.is_dir()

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


def checkpoint_of(given: str | os.PathLike[str]) -> Path:
    """Return a run folder's best.ckpt, or a checkpoint's own path. Refuse an unfinished run's."""
    path = Path(given)
    run = RunFolder.of(path.parent if path.name == LAST else path)
    return run.best if path.is_dir() else path
