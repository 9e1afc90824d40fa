"""A study's data sets, with the items that each run is validated and tested on."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from marginal_abuse.data import Questions, Source, assign_splits, load_questions
from marginal_abuse.data.splits import holds_gold_out, keeps_own_splits, unit_names
from marginal_abuse.data.tables import input_files
from marginal_abuse.errors import UserError
from marginal_abuse.evaluation.predictions import Predictions
from marginal_abuse.evaluation.tabulate import prediction_table
from marginal_abuse.study.config import AUTO, Study
from marginal_abuse.tasks import Binary, Task

AUTO_FOLDS = 3  # about as much training as three seeds on one split
MOST_ITEMS_FOR_FOLDS = 20_000
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Snapshot:
    """Enough of a data set to tell whether it has changed."""

    source: Source
    fingerprint: str
    stamp: list[tuple[int, int]]

    def check_unchanged(self) -> None:
        """The files are read again only if their sizes or times have changed."""
        if _stamp(self.source) == self.stamp:
            return
        if assign_splits(load_questions(self.source), self.source).fingerprint != self.fingerprint:
            raise UserError(f"{self.source.path} changed while the study ran. Start it again.")


@dataclass(frozen=True, eq=False)
class Division:
    """One way to divide the items into train, val and test: the ordinary one, or a fold's.

    `blank` has the val and test items, as a model that has learnt nothing would score them.
    """

    fingerprint: str
    sizes: dict[str, dict[str, Any]]
    blank: dict[str, Predictions]


@dataclass(frozen=True, eq=False)
class Data:
    """A data set as the study found it.

    `label` adds to its name the axis values that change the data itself. `groups` holds the tested
    items' ids and group columns, and `texts` a sample of texts to time the encoder on.
    """

    name: str
    label: str
    snapshot: Snapshot
    facts: dict[str, Any]
    ordinary: Division
    folds: list[Division]
    groups: pl.DataFrame
    texts: list[str]

    def division(self, fold: int | None) -> Division:
        return self.ordinary if fold is None else self.folds[fold]

    @cached_property
    def tested(self) -> Predictions:
        """Each tested item once. Its `fold` is null if every run tests it."""
        blank = self.ordinary.blank["test"]
        table = blank.table.with_columns(fold=pl.lit(None, pl.Int64))
        if self.folds:
            parts = [d.blank["test"].table.with_columns(fold=k) for k, d in enumerate(self.folds)]
            own_fold = pl.when(pl.col("item").is_unique()).then("fold").cast(pl.Int64)
            table = pl.concat(parts).with_columns(fold=own_fold).unique("item", maintain_order=True)
        return Predictions(table, blank.metadata)

    @cached_property
    def gold(self) -> Predictions:
        """The tested items that have a gold label on some question."""
        known = [
            self.tested.table[n].is_not_null() for n in self.tested.table.columns if _is_gold(n)
        ]
        return Predictions(
            self.tested.table.filter(pl.any_horizontal(False, *known)), self.tested.metadata
        )


def count(items: Predictions, gold: bool = False) -> dict[str, Any]:
    """`n_items`, `n_positive` for a lone yes/no question, and `n_rarer`.

    That is how many items the best-supported yes/no side has in its rarer class.
    """
    sides = []
    for (name, _), view in items.views.items():
        own = items.question(name)
        sides.append(view.labels(own.gold[1] if gold else own.positions))
    return {
        "n_items": len(items),
        "n_positive": int(sides[0].sum()) if items.tasks == {"": Binary()} else None,
        "n_rarer": max(int(min(side.sum(), len(side) - side.sum())) for side in sides),
    }


def _is_gold(column: str) -> bool:
    return column.rpartition(".")[2] == "gold"


def read_data(name: str, label: str, source: Source, study: Study) -> Data:
    stamp, loaded = _stamp(source), load_questions(source)
    if "text" not in loaded.items.columns:
        raise UserError(
            f"{source.path} has no texts to train on. Name them with --text or --texts."
        )
    split = assign_splits(loaded, source)
    ordinary, folded = _division(split, source), _folds(loaded, source, study)
    tested = [each.select_split("test").items for each in [s for s, _ in folded] or [split]]
    items = pl.concat(tested).unique("item", keep="first", maintain_order=True)
    columns = dict.fromkeys(["item", *(column for column in study.groups if column in items)])
    facts = {
        "simulated": loaded.first.report.simulated,
        "n_items": loaded.n_items,
        "n_raters": loaded.n_raters,
        "n_votes": loaded.n_votes,
        "questions": ordinary.blank["test"].metadata["questions"],
    }
    return Data(
        name,
        label,
        Snapshot(source, split.fingerprint, stamp),
        facts,
        ordinary,
        [division for _, division in folded],
        items.select(list(columns)),
        loaded.items["text"].fill_null("").gather_every(loaded.n_items // 500 + 1).to_list(),
    )


def _folds(loaded: Questions, source: Source, study: Study) -> list[tuple[Questions, Division]]:
    def cut(n_folds: int) -> list[tuple[Questions, Division]]:
        splits = [assign_splits(loaded, source, (k, n_folds)) for k in range(n_folds)]
        return [(split, _division(split, source, k)) for k, split in enumerate(splits)]

    if study.folds != AUTO:
        return cut(int(study.folds))
    if (
        keeps_own_splits(loaded, source)
        or source.time
        or source.test_fraction != Source.test_fraction
        or loaded.n_items > MOST_ITEMS_FOR_FOLDS
        or study.trials
        # Gold items judge the methods, and a few of them are all tested as it is.
        or holds_gold_out(loaded, source)
    ):
        return []
    try:
        return cut(AUTO_FOLDS)
    except UserError as error:
        logger.warning("%s So the methods are tested on one split instead of on folds.", error)
        return []


def _division(split: Questions, source: Source, fold: int | None = None) -> Division:
    tasks, usual = {name: Task.of(own) for name, own in split.votes.items()}, {}
    for name, own in split.select_split("train").votes.items():
        rates = np.bincount(own.majority(), minlength=own.n_classes) / max(own.n_items, 1)
        scores = tasks[name].compact(np.tile(rates, (split.n_items, 1)))
        usual[name] = {"row": np.arange(split.n_items), "score": scores}
    units = unit_names(split.items, source)
    table = prediction_table(split.items.select("item"), split, tasks, usual, unit=units)
    metadata = {"questions": {name: task.state() for name, task in tasks.items()}}
    parts, sizes = {}, {}
    for name in ("train", "val", "test"):
        parts[name] = Predictions(table.filter(split.items["split"] == name), metadata)
        sizes[name] = size = count(parts[name])
        # The folds' test items are judged together, so one fold's may lack a class.
        if not size["n_rarer"] and (fold is None or name != "test"):
            where = source.path if fold is None else f"fold {fold + 1} of {source.path}"
            found = (
                f"all {size['n_items']:,} {name} items have the same label"
                if size["n_positive"] is None
                else f"{size['n_positive']:,} of the {size['n_items']:,} {name} items are positive"
            )
            raise UserError(
                f"In {where}, {found} by majority vote. A study needs both classes in every split."
            )
    return Division(split.fingerprint, sizes, {name: parts[name] for name in ("val", "test")})


def _stamp(source: Source) -> list[tuple[int, int]]:
    return [(found.st_size, found.st_mtime_ns) for found in map(Path.stat, input_files(source))]
