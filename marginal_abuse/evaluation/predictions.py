"""A model's scores for some items, stored as Parquet. Every reported figure comes from these."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from marginal_abuse.data.columns import matching_columns
from marginal_abuse.data.source import Source
from marginal_abuse.data.splits import split_units
from marginal_abuse.errors import UserError, check_version, listed
from marginal_abuse.runs import RunFolder
from marginal_abuse.stats.bootstrap import Resampler, Truth
from marginal_abuse.stats.metrics import Labels, Scores
from marginal_abuse.tables import write_parquet
from marginal_abuse.tasks import Binary, Decision, Task, dotted

FORMAT_VERSION = 2  # version 1 knew one yes/no question, which is what no `questions` means
Key = tuple[str, str]  # a question's name and a view's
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
    "unit",
    "gold",
    "predicted",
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
            `metadata["raters"]`). `unit` names the items that belong together, and `gold` is an
            expert's label or null. Then the data's own columns, such as `text`.
            For classes or grades, `label`, `votes` and `gold` are positions among the classes,
            `share_<class>` takes the place of `soft_label`, and there are `predicted` and
            `p_<class>`. With named questions, each one's columns start with `<name>.`.
        metadata: Plain values: `split`, `method`, `encoder`, `weights` (a hash that tells two
            checkpoints apart), `data_fingerprint`, `simulated`, `frozen`, `raters`, `context` (the
            columns the model read beside the text) and `questions` (each one's `Task`, by name).
    """

    table: pl.DataFrame
    metadata: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        scores = [dotted(name, "score") for name in self.tasks]
        if missing := [name for name in ("item", *scores) if name not in self.table.columns]:
            raise UserError(f"The predictions have no column {listed(missing)}.")
        for values in map(self._numbers, scores):
            if bad := int(np.sum(~((values >= 0) & (values <= 1)))):
                raise UserError(f"{bad:,} of {len(self):,} scores are not numbers from 0 to 1.")

    def __len__(self) -> int:
        return len(self.table)

    def __repr__(self) -> str:
        about = [self.metadata[key] for key in ("split", "method") if self.metadata.get(key)]
        return f"Predictions({', '.join([f'{len(self):,} items', *about])}; the rows are in .table)"

    @property
    def tasks(self) -> dict[str, Task]:
        """Each question's kind, by its name. A question that was asked alone has the empty name."""
        stored = self.metadata.get("questions") or {"": Binary().state()}
        return {name: Task.from_state(state) for name, state in stored.items()}

    @property
    def context(self) -> list[str]:
        """The columns that the model read beside the text."""
        return list(self.metadata.get("context") or ())

    @property
    def backgrounds(self) -> list[str]:
        """The columns that describe an item's raters, and must stay out of a bundle."""
        return list(self.metadata.get("backgrounds") or ())

    @property
    def views(self) -> dict[Key, Decision]:
        """Every yes/no side of every question, by the names of both."""
        return {
            (name, view.name): view for name, task in self.tasks.items() for view in task.decisions
        }

    @property
    def decision_scores(self) -> NDArray[np.float64]:
        """The probability of yes as [items, views], also where no rater answered the question."""
        return np.column_stack([self._yes(view, name) for (name, _), view in self.views.items()])

    view_scores = decision_scores  # SHIM

    @property
    def class_probabilities(self) -> Scores:
        """Every question's distribution, side by side, as [items, classes]."""
        return np.hstack([self._distribution("p", "score", name) for name in self.tasks])

    def labelled_scores(self) -> list[list[tuple[Labels, Scores]]]:
        """Return each decision's labels and scores, by question, as `mean_aucs` takes them."""
        questions = [self.question(name) for name in self.tasks]
        return [
            [(side.labels(q.positions), q._yes(side)) for side in q.tasks[""].decisions]
            for q in questions
        ]

    def resampler(self, n_resamples: int = 1000, gold: bool = False) -> Resampler:
        """Return what judges scorers on these items: by the votes, or by the experts' labels."""
        questions = []
        for name, task in self.tasks.items():
            question, rows = self.question(name), np.flatnonzero(self.answered(name))
            if gold:
                known, positions = question.gold
                truth = Truth(task, rows[known], positions, np.eye(len(task.classes))[positions])
            else:
                truth = Truth(task, rows, question.positions, question.shares)
            questions.append(truth)
        return Resampler(questions, self.units, n_resamples)

    def inputs(self, context: Sequence[str] | None = None) -> pl.DataFrame:
        """The text and the context columns that this model reads, or that another does."""
        names = self.context if context is None else context
        # A column of the data whose name the predictions use themselves is stored under `data.`.
        stored = {name: f"data.{name}" if f"data.{name}" in self.table else name for name in names}
        return self.table.select("text", **stored)

    def answered(self, name: str) -> NDArray[np.bool_]:
        """The items that `question` keeps: those with a vote on it, or all if none has labels."""
        label = dotted(name, "label")
        if name and label in self.table:
            return self.table[label].is_not_null().to_numpy()
        return np.ones(len(self), dtype=bool)

    def question(self, name: str) -> "Predictions":
        """One question's predictions, as if it had been asked alone, on the items that it has."""
        prefix, columns = f"{name}.", self.table.columns
        if not name:
            return self
        # A longer name wins, as `type.sexist` does over `type`.
        longer = tuple(f"{other}." for other in self.tasks if other.startswith(prefix))
        own = {
            c: c.removeprefix(prefix)
            for c in columns
            if c.startswith(prefix) and not c.startswith(longer)
        }
        others = tuple(f"{other}." for other in self.tasks)
        shared = [c for c in columns if not c.startswith(others) and c not in own.values()]
        table = self.table.select(*shared, *own).rename(own)
        raters = (self.metadata.get("raters") or {}).get(name)
        metadata = self.metadata | {"questions": {"": self.tasks[name].state()}, "raters": raters}
        counts = self.metadata.get("n_gold") or {}
        metadata["n_gold"] = {"": counts[name]} if name in counts else None
        return Predictions(table.filter(self.answered(name)), metadata)

    def view(self, view: Decision) -> "Predictions":
        """One yes/no side of a question that stands alone, as ordinary yes/no predictions."""
        if not view.name:
            return self
        classes = self.tasks[""].classes
        gone = [f"{kind}_{name}" for kind in ("p", "share") for name in classes]
        gone += ["predicted", "vote_scores", "rater_variance", "rater_scores"]
        changed = [pl.Series("score", self._yes(view))]
        yes = pl.element().is_in(view.classes).cast(pl.Int8)
        labels = [
            pl.col(n).is_in(view.classes).cast(pl.Int8) for n in ("label", "gold") if self.has(n)
        ]
        if self.has("votes"):
            labels.append(pl.col("votes").list.eval(yes))
            changed.append(pl.Series("soft_label", view.scores(self.shares)))
        table = self.table.drop(gone, strict=False).with_columns(*changed, *labels)
        return Predictions(table, self.metadata | {"questions": None, "raters": None})

    @property
    def probabilities(self) -> NDArray[np.float64]:
        """The model's distribution for a question that stands alone, as [items, classes]."""
        return self._distribution("p", "score")

    @property
    def shares(self) -> NDArray[np.float64]:
        """The share of the votes that each class has, as [items, classes]."""
        return self._distribution("share", "soft_label" if "soft_label" in self.table else "label")

    @property
    def positions(self) -> NDArray[np.int64]:
        """The position of each item's majority class or median grade."""
        return self._numbers("label").astype(np.int64)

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
        return self.shares[:, 1]

    @property
    def gold(self) -> tuple[NDArray[np.bool_], NDArray[np.int64]]:
        """Which items have an expert's label, and those labels."""
        gold = self._numbers("gold") if self.has("gold") else np.full(len(self), np.nan)
        return ~np.isnan(gold), gold[~np.isnan(gold)].astype(np.int64)

    @property
    def units(self) -> NDArray[np.int64]:
        """Number the items that belong together, from 0 and whatever the order of the rows.

        Without a `unit` column, they are equal texts and the column that `metadata["group"]` names.
        """
        rows = self.table["item"].arg_sort().to_numpy()
        group = "unit" if self.has("unit") else self.metadata.get("group")
        items = self.table.select("unit") if self.has("unit") else self.table
        units = np.empty(len(rows), dtype=np.int64)
        units[rows] = split_units(items[rows], Source(group=group, context=[*self.context] or None))
        return units

    def with_columns(self, **columns: Any) -> "Predictions":
        """A copy in which these columns of our own are set, each from an array."""
        table = self.table.with_columns(pl.Series(name, cells) for name, cells in columns.items())
        foreign = [name for name in self.metadata.get("foreign", ()) if name not in columns]
        return Predictions(table, self.metadata | {"foreign": foreign})

    def has(self, column: str) -> bool:
        """Whether one of our own columns is there, and is not the data's column of that name."""
        return column in self.table.columns and column not in self.metadata.get("foreign", ())

    def save(self, path: Path) -> None:
        """Write a Parquet file atomically."""
        metadata = {"foreign": [], **self.metadata, "format_version": FORMAT_VERSION}
        write_parquet(self.table, path, {_METADATA_KEY: json.dumps(metadata)})

    @classmethod
    def of_run(cls, run: RunFolder, split: str) -> "Predictions":
        """A run's predictions for a split. If they have no units, its config names the group."""
        found = cls.load(run.predictions(split))
        if not found.has("unit") and run.config.is_file():
            group = Source.from_config(run.config).group
            if group and matching_columns(found.table.columns, group):
                found.metadata["group"] = group
        return found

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
        # Version 0.1 wrote no `unit` or `gold` of its own, so there such a column is the data's.
        if foreign := stored.pop("foreign", [n for n in ("unit", "gold") if n in table.columns]):
            stored["foreign"] = foreign
        return cls(table, stored)

    def _yes(self, view: Decision, question: str = "") -> NDArray[np.float64]:
        if self.metadata.get("shipped"):  # each view has its own highest window of a long text
            return self._numbers(dotted(question, view.name, "score"))
        return view.scores(self._distribution("p", "score", question))

    def _distribution(self, prefix: str, of_yes: str, question: str = "") -> NDArray[np.float64]:
        task = self.tasks.get(question, Binary())
        if isinstance(task, Binary):
            return task.expand(self._numbers(dotted(question, of_yes)))
        columns = (dotted(question, f"{prefix}_{name}") for name in task.classes)
        return np.column_stack([self._numbers(column) for column in columns])

    def _numbers(self, name: str) -> NDArray[np.float64]:
        if name not in self.table.columns and "" not in self.tasks:
            raise UserError(
                f"These predictions answer the questions {listed(self.tasks)}. Take one of them "
                "with `.question(name)`."
            )
        if name not in self.table.columns:
            raise UserError(f"The predictions have no column {name!r}: the texts had no labels.")
        return self.table[name].cast(pl.Float64, strict=False).to_numpy()
