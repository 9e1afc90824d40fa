"""A model's scores for some items, stored as Parquet. Every reported figure comes from these."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from marginal_abuse.data import Questions
from marginal_abuse.data.columns import matching_columns
from marginal_abuse.data.source import Source
from marginal_abuse.data.splits import split_units
from marginal_abuse.errors import UserError, listed
from marginal_abuse.migrations import upgraded, version_of
from marginal_abuse.stats.bootstrap import Resampler, Truth
from marginal_abuse.stats.metrics import Labels, Mask, Scores
from marginal_abuse.tables import write_parquet
from marginal_abuse.tasks import Binary, Decision, Task, decisions_of, dotted
from marginal_abuse.tasks.windows import WindowScores

Outputs = Mapping[str, NDArray[Any]]  # a model's arrays for one question, by name
_NOT_COLUMNS = ("score", "row", "majority", "answered", "windows")
_OF_HEADS = ("vote_scores", "rater_variance", "rater_scores")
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
    "unscored",
    "long_text",
    "windows",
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
            expert's label or null. `unscored` marks the items that a file of scores left out, which
            count as not flagged. Then the data's own columns, such as `text`.
            For classes or grades, `label`, `votes` and `gold` are positions among the classes,
            `share_<class>` takes the place of `soft_label`, and there are `predicted` and
            `p_<class>`. Classes of which none was named harmless have no `score`.
            With named questions, each one's columns start with `<name>.`.
        metadata: Plain values: `split`, `method`, `encoder`, `weights` (a hash that tells two
            checkpoints apart), `data_fingerprint`, `simulated`, `frozen`, `raters`, `context` (the
            columns the model read beside the text), `backgrounds` (the columns that describe an
            item's raters), `gold_sample` (as in `Source`) and `questions` (each one's `Task`, by
            name).
            `shipped` says that each named decision has `<decision>.score`, from its own highest
            window, as in a bundle.
            `out_of_fold` says that the model learnt from these items, and that each score is from
            a model like it that did not. The column `windows` then has what `WindowScores.by_text`
            gives, so that models can be blended.
    """

    table: pl.DataFrame
    metadata: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        scores = [dotted(name, "score") for name, task in self.tasks.items() if not task.presumed]
        if missing := [name for name in ("item", *scores) if name not in self.table]:
            raise UserError(f"The predictions have no column {listed(missing)}.")
        for values in map(self._numbers, scores):
            if bad := int(np.sum(~((values >= 0) & (values <= 1)))):
                raise UserError(f"{bad:,} of {len(self):,} scores are not numbers from 0 to 1.")

    def __len__(self) -> int:
        return len(self.table)

    def __repr__(self) -> str:
        return f"Predictions({len(self):,} items; the rows are in .table)"

    @property
    def tasks(self) -> dict[str, Task]:
        """Each question's kind, by its name. A question that was asked alone has the empty name."""
        stored = self.metadata.get("questions") or {"": Binary().state()}
        return {name: Task.from_state(state) for name, state in stored.items()}

    @property
    def context(self) -> list[str]:
        """The columns that the model read beside the text."""
        return self.metadata.get("context") or []

    @property
    def is_out_of_fold(self) -> bool:
        return bool(self.metadata.get("out_of_fold"))

    @property
    def decisions(self) -> dict[str, tuple[str, Decision]]:
        """Each yes/no decision with its question's name, by a name such as `topic.is_race`."""
        return decisions_of(self.tasks)

    @property
    def decision_scores(self) -> Scores:
        """The probability of yes as [items, decisions], also where no rater answered."""
        return np.column_stack([self._yes(*decision) for decision in self.decisions.values()])

    @property
    def probabilities(self) -> Scores:
        """The model's distribution for every question, side by side, as [items, classes]."""
        return np.hstack([self.distribution("p", "score", name) for name in self.tasks])

    def resampler(self, n_resamples: int = 1000, gold: bool = False) -> Resampler:
        """Return a `Resampler` of these items, which gives any scores' figures with intervals.

        It judges by the raters' votes or, with `gold`, by the experts' labels.
        """
        questions = []
        for name, task in self.tasks.items():
            question = self.question(name)
            rows = np.flatnonzero(self.answered(name))
            if gold:
                rows = rows[question.has_gold]
                question = question.by_experts()
            questions.append(Truth(task, rows, question.positions, question.shares))
        return Resampler(questions, self.units, n_resamples)

    def inputs(self, context: Sequence[str] | None = None) -> pl.DataFrame:
        """Return `text` and the `context` columns, by default those that this model reads."""
        names = self.context if context is None else context
        # A column of the data whose name the predictions use themselves is stored under `data.`.
        stored = {name: f"data.{name}" if f"data.{name}" in self.table else name for name in names}
        return self.table.select("text", **stored)

    def answered(self, name: str) -> Mask:
        """Return a mask of the items that have a vote on a question. Without labels, all count."""
        label = dotted(name, "label")
        if name and label in self.table:
            return self.table[label].is_not_null().to_numpy()
        return np.ones(len(self), dtype=bool)

    def question(self, name: str) -> "Predictions":
        """Return one question's predictions, as if it were asked alone, on the `answered` items."""
        if not name:
            return self
        prefix = f"{name}."
        prefixes = tuple(f"{other}." for other in self.tasks)
        # A longer name wins, as `type.sexist` does over `type`.
        longer = tuple(other for other in prefixes if other.startswith(prefix) and other != prefix)
        renamed = {
            column.removeprefix(prefix): column
            for column in self.table.columns
            if column.startswith(prefix) and not column.startswith(longer)
        }
        shared = [c for c in self.table.columns if not c.startswith(prefixes) and c not in renamed]
        metadata = self.metadata | {
            "questions": {"": self.tasks[name].state()},
            "raters": (self.metadata.get("raters") or {}).get(name),
        }
        table = self.table.select(*shared, **renamed).filter(self.answered(name))
        return Predictions(table, metadata)

    def decision(self, name: str) -> "Predictions":
        """Return one of the `decisions` as the predictions for a yes/no question."""
        question_name, side = self.decisions[name]
        question = self.question(question_name)
        if not side.name:
            return question
        classes = question.tasks[""].classes
        dropped_columns = [f"{kind}_{name}" for kind in ("p", "share") for name in classes]
        dropped_columns += ["predicted", *_OF_HEADS]
        table = question.table.drop(dropped_columns, strict=False).with_columns(
            pl.col("^(label|gold)$").is_in(side.classes).cast(pl.Int8),
            pl.col("^votes$").list.eval(pl.element().is_in(side.classes).cast(pl.Int8)),
            score=question._yes("", side),
        )
        if "votes" in table:
            table = table.with_columns(soft_label=side.scores(question.shares))
        return Predictions(table, question.metadata | {"questions": None, "raters": None})

    def select(self, rows: Mask) -> "Predictions":
        """Return the predictions for some of the items."""
        return Predictions(self.table.filter(rows), self.metadata)

    def by_experts(self) -> "Predictions":
        """Return one question's items that have an expert's label, with that as their only vote."""
        task = self.tasks[""]
        gold = self._gold[self.has_gold].astype(np.int64)
        shares = _share_columns(task, np.eye(len(task.classes))[gold])
        return self.select(self.has_gold).with_columns(label=gold, **shares)

    def flags(self, threshold: float | None) -> Mask:
        """Return which items have a score that reaches the threshold, or 0.5 if there is none."""
        return (self.scores >= (0.5 if threshold is None else threshold)) & self.is_scored

    def rows_to_rescore(self) -> Labels:
        """Return the row numbers of the items that a bundle would score differently.

        A bundle reads texts whole and in float32. So these are the truncated texts, or all rows if
        they were scored at a lower precision.
        """
        if self.metadata.get("precision", "32-true") not in ("32-true", "64-true"):
            return np.arange(len(self))
        is_known = self.table.schema.get("truncated") == pl.Boolean
        return np.flatnonzero(self.table["truncated"] if is_known else [])

    @property
    def shares(self) -> Scores:
        """The share of the votes that each class has, as [items, classes]."""
        return self.distribution("share", "soft_label" if "soft_label" in self.table else "label")

    @property
    def positions(self) -> Labels:
        """The position of each item's majority class or median grade."""
        return self._numbers("label").astype(np.int64)

    @property
    def scores(self) -> Scores:
        """Each item's `score`."""
        return self._numbers("score")

    @property
    def labels(self) -> Labels:
        """Each item's majority vote on a yes/no question, as 0 or 1."""
        if not np.isin(self._numbers("label"), (0, 1)).all():
            raise UserError("The predictions' `label` column holds values other than 0 and 1.")
        return self.positions

    @property
    def soft_labels(self) -> Scores:
        """Each item's share of positive votes, or its label if the shares are not known."""
        return self.shares[:, 1]

    @property
    def is_scored(self) -> Mask:
        """Which items the scorer gave a score. No threshold flags any other."""
        return self.scored_on("")

    def scored_on(self, question: str) -> Mask:
        """Return which items the scorer gave a score on a question, answered by raters or not."""
        if self.table.schema.get(column := dotted(question, "unscored")) == pl.Boolean:
            return ~self.table[column].to_numpy()
        return np.ones(len(self), dtype=bool)

    @property
    def has_gold(self) -> Mask:
        """Which items have an expert's label."""
        return ~np.isnan(self._gold)

    @property
    def _gold(self) -> Scores:
        """Each item's label by an expert, or NaN."""
        return self._numbers("gold") if "gold" in self.table else np.full(len(self), np.nan)

    @property
    def units(self) -> Labels:
        """A number for each set of items that belong together. Without `unit`, equal texts do."""
        if "unit" in self.table:
            return _numbered(self.table.select("item", "unit"), Source(group="unit"))
        return _numbered(self.table, Source(context=[*self.context]))

    def with_columns(self, **columns: Any) -> "Predictions":
        """Return a copy in which these columns are set, each from an array."""
        table = self.table.with_columns(pl.Series(name, cells) for name, cells in columns.items())
        return Predictions(table, dict(self.metadata))

    def windows(self, question: str) -> WindowScores:
        """Return one question's out-of-fold probabilities for every window of every item."""
        lists = self.table[dotted(question, "windows")].to_numpy()
        return WindowScores.from_lists(self.tasks[question], lists)

    def with_windows(self, probabilities: Mapping[str, Scores]) -> "Predictions":
        """Return the same items with other probabilities for the `windows` of each question.

        The raters' heads are left out.
        """
        table = self.table
        for name, task in self.tasks.items():
            windows = replace(self.windows(name), probabilities=probabilities[name])
            columns = task.columns(windows.distribution) | windows.decision_scores()
            table = table.drop((dotted(name, key) for key in _OF_HEADS), strict=False).with_columns(
                pl.Series(dotted(name, "windows"), windows.by_text().tolist()),
                *(pl.Series(dotted(name, key), cells) for key, cells in columns.items()),
            )
        return Predictions(table, self.metadata)

    def save(self, path: Path) -> None:
        """Write a Parquet file atomically."""
        metadata = self.metadata | version_of("predictions")
        write_parquet(self.table, path, {_METADATA_KEY: json.dumps(metadata)})

    @classmethod
    def load(cls, path: str | Path, group: str | None = None) -> "Predictions":
        """Return the predictions that `save` wrote.

        `group` is the column by which their run was split, for an early file that has no `unit`.
        """
        try:
            content = Path(path).read_bytes()
            metadata = json.loads(pl.read_parquet_metadata(content).get(_METADATA_KEY, "{}"))
            table = pl.read_parquet(content)
        except (OSError, ValueError, pl.exceptions.PolarsError) as error:
            raise UserError(f"Cannot read the predictions in {path}: {error}") from error
        metadata = upgraded("predictions", metadata, path)
        del metadata["format_version"]
        # An early file may hold columns of the data under names that are now the predictions'.
        renamed = table.rename({n: f"data.{n}" for n in metadata.pop("foreign", ())}, strict=False)
        if group and "unit" not in renamed and matching_columns(table.columns, group):
            renamed = renamed.with_columns(unit=_numbered(table, Source(group=group)))
        return cls(renamed, metadata)

    def _yes(self, question: str, side: Decision) -> Scores:
        """Return each item's probability of yes on one decision."""
        if self.metadata.get("shipped"):
            return self._numbers(dotted(question, side.name, "score"))
        return side.scores(self.distribution("p", "score", question))

    def distribution(self, prefix: str, of_yes: str, question: str = "") -> Scores:
        """Return one question's probabilities or vote shares, as [items, classes].

        They are the columns `<prefix>_<class>`. For yes or no, the column named `of_yes` has the
        yes side, and the no side is 1 less that.
        """
        task = self.tasks.get(question, Binary())
        if isinstance(task, Binary):
            return task.expand(self._numbers(dotted(question, of_yes)))
        columns = (dotted(question, f"{prefix}_{name}") for name in task.classes)
        return np.column_stack([self._numbers(column) for column in columns])

    def _numbers(self, name: str) -> Scores:
        """Return a column as float64, with NaN for what is no number."""
        if name in self.table:
            return self.table[name].cast(pl.Float64, strict=False).to_numpy()
        if "" not in self.tasks:
            raise UserError(
                f"These predictions answer the questions {listed(self.tasks)}. Take one of them "
                "with `.question(name)`."
            )
        raise UserError(f"The predictions have no column {name!r}: the texts had no labels.")


def pooled(first: Predictions, second: Predictions) -> Predictions:
    """Return the labels, scores and units of one decision's two splits, which share no unit.

    Out-of-fold test items are the validation items, and count once.
    """
    if second.is_out_of_fold:
        return second
    parts = (split.table["item", "score", "label"] for split in (first, second))
    both = Predictions(pl.concat(parts, how="vertical_relaxed"))
    return both.with_columns(unit=np.r_[first.units, second.units + len(first)])


def prediction_table(
    items: pl.DataFrame,
    questions: Questions | None,
    tasks: Mapping[str, Task],
    outputs: Mapping[str, Outputs],
    **columns: Any,
) -> pl.DataFrame:
    """Return the table of a `Predictions`: a scorer's outputs beside the items and their votes.

    Args:
        items: One row an item.
        questions: The votes on those items, if they have any.
        tasks: Each question's kind.
        outputs: For each question, the `row` of each scored item, its `score` as `Task.compact`
            gives it, and any further columns.
        **columns: Columns that all questions share, with a value for every item. None is skipped.
    """
    rows = next(iter(outputs.values()))["row"]
    table = items[rows].select("item")
    for name, task in tasks.items():
        scored = outputs[name]
        further_columns = {
            k: v for k, v in scored.items() if k not in _NOT_COLUMNS and not k.startswith("vote_")
        }
        part = pl.DataFrame(
            {"row": scored["row"], **task.columns(task.expand(scored["score"])), **further_columns}
        )
        if questions is not None:
            labels = _labels(questions, name, task, scored)
            part = part.join(labels, "row", "left", maintain_order="left")
        order = [n for n in (*COLUMNS, *part.columns) if n in part and n != "row"]
        table = table.with_columns(**{dotted(name, n): part[n] for n in order})
    table = table.with_columns(
        **{n: cells[rows] for n, cells in columns.items() if cells is not None}
    )
    extra = items.drop("item")[rows]
    taken = {*COLUMNS, *table.columns}
    prefixes = tuple(f"{name}." for name in tasks)
    clashes = [name for name in extra.columns if name in taken or name.startswith(prefixes)]
    return table.hstack(extra.rename({name: f"data.{name}" for name in clashes}))


def _labels(questions: Questions, name: str, task: Task, outputs: Outputs) -> pl.DataFrame:
    """Return a row for each scored item that has votes on this question.

    The columns are `row` (its position among all items), the lists `raters` and `votes`, `label`,
    the `_share_columns`, `n_votes` and, where they exist, `vote_scores` and `gold`.
    """
    votes = questions.votes[name]
    places = questions.rows[name]
    label_dtype = pl.Int8 if votes.n_classes < 128 else pl.Int32
    vote_rows = pl.DataFrame(
        {
            "row": places[votes.item_index],
            "raters": votes.voters(),
            "votes": pl.Series(votes.label_index, dtype=label_dtype),
        }
    ).filter(np.isin(places[votes.item_index], outputs["row"]))
    if "vote_scores" in outputs:
        vote_rows = vote_rows.with_columns(vote_scores=outputs["vote_scores"])
    item_columns = {
        "row": places,
        "label": pl.Series(votes.majority(), dtype=label_dtype),
        **_share_columns(task, votes.class_shares()),
        "n_votes": votes.votes_per_item().astype(np.int32),
    }
    if votes.has_gold:
        item_columns["gold"] = votes.items["gold"]
    return vote_rows.group_by("row").agg(pl.all()).join(pl.DataFrame(item_columns), "row")


def _share_columns(task: Task, shares: Scores) -> dict[str, Scores]:
    """Return [items, classes] vote shares as `soft_label` for yes or no, or `share_<class>`."""
    if isinstance(task, Binary):
        return {"soft_label": shares[:, 1]}
    return {f"share_{name}": shares[:, k] for k, name in enumerate(task.classes)}


def _numbered(items: pl.DataFrame, source: Source) -> Labels:
    """Return each item's split unit, numbered from 0 whatever the order of the rows."""
    order = items["item"].arg_sort()
    return split_units(items[order], source)[order.arg_sort()]
