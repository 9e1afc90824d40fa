"""`Annotations` and `Questions`: who gave which label to which item.

`Annotations` holds the votes on one question. `Questions` holds several of those over one table
of items. Every reader produces them, and everything else in the package starts from them.

An item's context is what a model reads beside its text, such as the post that it replies to.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from marginal_abuse.errors import UserError, counted, listed

if TYPE_CHECKING:
    import pandas as pd

BINARY = ("0", "1")
SPLITS = ("train", "val", "test")
MOST_RATERS = 1_000_000
Mask = NDArray[np.bool_]
Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Index = NDArray[np.integer]  # positions in another array, of any width
Input = tuple[str, ...]  # a text, and perhaps its context


@dataclass(frozen=True, eq=False)
class ReadReport:
    """What a reader did on the way from a file to votes.

    Attributes:
        dropped: Rows that became no vote, counted by reason.
        mapping: The class that each label value was read as.
        repeats: For each rater who saw an item more than once: `rater`, `repeated` (such items)
            and `consistent` (those on which all of the answers agree).
        simulated: Whether the simulator made the data.
        columns: For the item, rater, label and text: the column taken, and one of its values.
        anonymous: Whether nobody knows who gave the votes, so that the rater ids are made up.
        subject: What the question is about, such as `spam`, if its names say so.
    """

    dropped: Mapping[str, int] = field(default_factory=dict)
    mapping: Mapping[str, str] = field(default_factory=dict)
    repeats: pl.DataFrame | None = None
    simulated: bool = False
    columns: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    anonymous: bool = False
    subject: str | None = None


@dataclass(frozen=True, eq=False)
class Annotations:
    """Items, raters and their votes. Immutable, and never a dense items × raters matrix.

    `build` puts everything in an order that does not depend on the order of a file's rows.

    Attributes:
        items: One row an item: `item` (a string id), and perhaps `split` (train, val or test),
            `text` and further columns. An item is identified by its split and id.
        raters: The rater ids, sorted. Each has at least one vote.
        classes: The class names; `("0", "1")` for binary labels.
        item_index: For each vote, its item's row in `items`. Ascending.
        rater_index: For each vote, its rater's position in `raters`.
        label_index: For each vote, its class's position in `classes`.
        report: What the reader dropped and mapped.
        ordered: Whether the classes are grades, from lowest to highest.
        context: The columns of `items` that a model reads beside the text.
        backgrounds: Facts about the raters, if there are any: `rater`, and a column of strings
            for each fact. It may also list raters who have no vote here.
        harmless: Among unordered classes, the one that needs no flag, if the user named it. It is
            the first, so a tie goes against it, as it does against no.
    """

    items: pl.DataFrame
    raters: tuple[str, ...]
    classes: tuple[str, ...]
    item_index: Index
    rater_index: Index
    label_index: Index
    report: ReadReport = field(default_factory=ReadReport)
    ordered: bool = False
    context: tuple[str, ...] = ()
    backgrounds: pl.DataFrame | None = None
    harmless: str | None = None

    def __post_init__(self) -> None:
        for array in (self.item_index, self.rater_index, self.label_index):
            array.setflags(write=False)

    @classmethod
    def build(
        cls,
        items: pl.DataFrame,
        raters: Sequence[str],
        classes: Sequence[str],
        item_index: Index,
        rater_index: Index,
        label_index: Index,
        **attributes: Any,
    ) -> "Annotations":
        """Return the votes as `Annotations`, with their items, raters and votes sorted.

        The arguments are the class's attributes, in any order of rows, and `attributes` are the
        others, such as `ordered`. Each pair of item and rater must occur at most once. Raters with
        no vote are left out.
        """
        by_item = _item_order(items)
        by_name = sorted(_occurring(rater_index), key=raters.__getitem__)
        rows = _positions(by_item, len(items))[item_index]
        columns = _positions(by_name, len(raters))[rater_index]
        order = np.argsort(rows.astype(np.int64) * len(raters) + columns)
        return cls(
            items[by_item],
            tuple(str(raters[position]) for position in by_name),
            tuple(classes),
            rows[order],
            columns[order],
            label_index[order].astype(np.int32),
            **attributes,
        )

    def __repr__(self) -> str:
        return (
            f"Annotations({self.n_votes:,} votes by {counted(self.n_raters, 'rater')} on "
            f"{self.n_items:,} items; classes {listed(self.classes)})"
        )

    @property
    def n_items(self) -> int:
        return len(self.items)

    @property
    def n_raters(self) -> int:
        return len(self.raters)

    @property
    def n_classes(self) -> int:
        return len(self.classes)

    @property
    def n_votes(self) -> int:
        return len(self.item_index)

    @property
    def is_binary(self) -> bool:
        return self.classes == BINARY and not self.ordered

    @property
    def has_gold(self) -> bool:
        """Whether `items` has a `gold` column of class positions. The data's own would be text."""
        return self.items.schema.get("gold") == pl.Int64

    def require_binary(self, purpose: str) -> None:
        """Refuse labels that are not yes/no. `purpose` names what needs them, for the message."""
        if not self.is_binary:
            raise UserError(
                f"{purpose} needs binary labels, and these are {listed(self.classes)}. "
                "Name the positive values with the `positive` setting."
            )

    def class_counts(self) -> Ints:
        """Return the number of votes for each class, as [items, classes]."""
        cells = self.item_index.astype(np.int64) * self.n_classes + self.label_index
        counts = np.bincount(cells, minlength=self.n_items * self.n_classes)
        return counts.reshape(self.n_items, self.n_classes)

    def votes_per_item(self) -> Ints:
        """Return each item's number of votes, in the order of `items`."""
        return np.bincount(self.item_index, minlength=self.n_items)

    def votes_per_rater(self) -> Ints:
        """Return each rater's number of votes, in the order of `raters`."""
        return np.bincount(self.rater_index, minlength=self.n_raters)

    def sum_by_rater(self, values: np.ndarray) -> Floats:
        """Return the sum of `values`, which has a number for each vote, over each rater's votes."""
        return np.bincount(self.rater_index, values).astype(float)

    def class_shares(self) -> Floats:
        """Return the share of each item's votes that each class has, as [items, classes]."""
        return self.class_counts() / self.votes_per_item()[:, None]

    def positive_share(self) -> Floats:
        """Return each item's share of positive votes."""
        return self.class_shares()[:, 1]

    def majority(self) -> Ints:
        """Return the position in `classes` of each item's most frequent class or median grade.

        A tie goes to the later one.
        """
        return hard_labels(self.class_counts(), self.ordered)

    def voters(self) -> pl.Series:
        """Return the id of each vote's rater."""
        return pl.Series("rater", self.raters, pl.String).gather(self.rater_index)

    def rater_positions(self, vocabulary: Sequence[str]) -> Ints:
        """Return each rater's position in `vocabulary`, a list of ids, or -1 if it is absent."""
        positions = {rater: position for position, rater in enumerate(vocabulary)}
        return np.array([positions.get(rater, -1) for rater in self.raters], dtype=np.int64)

    def dealt_at_random(self) -> "Annotations":
        """Return each item's votes shuffled among its rater ids if those are made up, else itself.

        Made-up ids follow the labels, so the middle one would always seem to be right. They cannot
        be dealt when they are read, since stored runs know their votes by them.
        """
        if not self.report.anonymous:
            return self
        lots = np.random.default_rng(0).random(self.n_votes)
        return replace(self, label_index=self.label_index[np.lexsort((lots, self.item_index))])

    def select_split(self, split: str) -> "Annotations":
        """Return the items of one split, with their votes and raters."""
        if "split" not in self.items:
            raise UserError("These labels have no splits yet; `assign_splits` makes them.")
        return self.select_items(self.items["split"].eq_missing(split).to_numpy())

    def select_items(self, keep: Mask) -> "Annotations":
        """Return the items that a mask over items keeps, with their votes and raters."""
        return self.select_votes(keep[self.item_index])

    def select_votes(self, keep: Mask) -> "Annotations":
        """Return the votes that a mask keeps, without the items and raters left with none."""
        item_index = self.item_index[keep]
        rater_index = self.rater_index[keep]
        items = _occurring(item_index)
        raters = _occurring(rater_index)
        return replace(
            self,
            items=self.items[items],
            raters=tuple(self.raters[position] for position in raters),
            item_index=_positions(items, self.n_items)[item_index],
            rater_index=_positions(raters, self.n_raters)[rater_index],
            label_index=self.label_index[keep],
        )

    def select_raters(self, keep: Mask) -> "Annotations":
        """Return the votes of the raters that a mask keeps. Items left with none are removed."""
        return self.select_votes(keep[self.rater_index])

    def with_items(self, items: pl.DataFrame) -> "Annotations":
        """Return the same votes with `items` as their item table, sorted again.

        Its rows must be the same items as those of the present table, in the same order.
        """
        return self.build(**vars(replace(self, items=items)))

    def with_classes(self, classes: tuple[str, ...], **attributes: Any) -> "Annotations":
        """Return the same votes and gold labels, numbered by their positions in `classes`.

        Those must include the present ones. `attributes` are others to change, such as `ordered`.
        """
        places = [classes.index(label) for label in self.classes]
        items = self.items
        if self.has_gold:
            items = items.with_columns(pl.col("gold").replace(dict(enumerate(places))))
        label_index = np.take(places, self.label_index)
        return replace(self, items=items, classes=classes, label_index=label_index, **attributes)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the ids, splits, texts, context and votes, whatever the file's layout.

        Runs store it to recognise their data, so it must never change.
        """
        digest = hashlib.sha256(json.dumps([self.raters, self.classes]).encode())
        if self.ordered:
            digest.update(b"ordered")
        if self.harmless:
            digest.update(b"harmless")
        for name in ("item", "split", "text", *self.context):
            if name in self.items:
                column = self.items[name].fill_null("")
                digest.update(column.str.len_bytes().to_numpy().astype("<u4").tobytes())
                for part in column.to_frame().iter_slices(len(column) // 16 + 1):  # to save memory
                    digest.update(part[name].str.join("").item().encode())
        for array in (self.item_index, self.rater_index, self.label_index):
            digest.update(array.astype("<i4").tobytes())
        return digest.hexdigest()

    def to_crowdkit(self) -> "pd.DataFrame":
        """Return the `task, worker, label` frame that crowd-kit takes; `load` reads it back.

        Where ids restart in each split, a task is `split/id`.

        It has a row for each vote, with the item's id, the rater's id and the class's name.
        """
        columns = {
            "task": with_unique_ids(self.items)["item"].gather(self.item_index),
            "worker": self.voters(),
            "label": pl.Series(self.classes).gather(self.label_index),
        }
        return pl.DataFrame(columns).to_pandas()


@dataclass(frozen=True, eq=False)
class Questions:
    """The votes on each question, over one table of items that is split once.

    Attributes:
        items: Every item with a vote on some question, as in `Annotations`.
        votes: Each question's votes, by its name. They hold only the items that were answered.
            A question that is asked alone has the empty name.
        rows: For each question, where its items lie in `items`.
    """

    items: pl.DataFrame
    votes: Mapping[str, Annotations]
    rows: Mapping[str, Ints]

    @classmethod
    def of(cls, votes: "Questions | Annotations | Mapping[str, Annotations]") -> "Questions":
        """Return one question's votes, or several by name, as `Questions`.

        The questions' items are joined by their ids and splits.
        """
        if isinstance(votes, Questions):
            return votes
        votes = {"": votes} if isinstance(votes, Annotations) else dict(votes)
        tables = [
            question.items.drop("gold") if question.has_gold else question.items
            for question in votes.values()
        ]
        if len(tables) == 1:  # its items are in order already
            return cls(tables[0], votes, dict.fromkeys(votes, np.arange(len(tables[0]))))
        keys = [name for name in ("item", "split") if name in tables[0]]
        items = tables[0]
        for table in tables[1:]:  # one at a time, since all together may not fit in memory
            items = pl.concat([items, table], how="diagonal").unique(keys, keep="first")
        items = items[_item_order(items)]
        places = items[keys].with_row_index()
        rows = {}
        for name, question in votes.items():
            placed = question.items[keys].join(
                places, keys, "left", nulls_equal=True, maintain_order="left"
            )
            rows[name] = placed["index"].to_numpy().astype(np.int64)
        return cls(items, votes, rows)

    def __repr__(self) -> str:
        return f"Questions({listed(self.votes, 20)} on {self.n_items:,} items)"

    @property
    def first(self) -> Annotations:
        """The first question. All have the same `context`, and all are simulated or none is."""
        return next(iter(self.votes.values()))

    @property
    def only(self) -> Annotations:
        """The votes on the only question. It is an error if there are several."""
        if len(self.votes) > 1:
            raise UserError(
                f"These labels answer several questions, {listed(self.votes)}, but only one can "
                "be used here. Name one as `label`, or read them all with `load_questions`."
            )
        return self.first

    @property
    def n_items(self) -> int:
        return len(self.items)

    @property
    def n_votes(self) -> int:
        return sum(question.n_votes for question in self.votes.values())

    @property
    def raters(self) -> list[str]:
        """The ids of those who voted on any question, sorted."""
        return sorted({rater for question in self.votes.values() for rater in question.raters})

    @property
    def n_raters(self) -> int:
        return len(self.raters)

    @cached_property
    def backgrounds(self) -> pl.DataFrame | None:
        """The facts about every question's raters, as in `Annotations`."""
        tables = [
            votes.backgrounds for votes in self.votes.values() if votes.backgrounds is not None
        ]
        if not tables:
            return None
        raters = pl.concat(tables, how="diagonal").group_by("rater")
        return raters.agg(pl.all().drop_nulls().first()).sort("rater")

    @cached_property
    def fingerprint(self) -> str:
        """A hash of every question's name and `Annotations.fingerprint`. It must never change."""
        if "" in self.votes:
            return self.first.fingerprint
        named = [[name, question.fingerprint] for name, question in self.votes.items()]
        return hashlib.sha256(json.dumps(named).encode()).hexdigest()

    def gold_items(self) -> Mask:
        """Return a mask over `items`: those that have a gold label on some question."""
        is_gold = np.zeros(self.n_items, dtype=bool)
        for name, question in self.votes.items():
            if question.has_gold:
                is_gold[self.rows[name]] |= question.items["gold"].is_not_null().to_numpy()
        return is_gold

    def select_split(self, split: str) -> "Questions":
        """Return the items of one split, with their votes on every question."""
        return self.of({name: votes.select_split(split) for name, votes in self.votes.items()})

    def select_items(self, keep: Mask) -> "Questions":
        """Return the items that a mask over `items` keeps."""
        return self.of(
            {name: votes.select_items(keep[self.rows[name]]) for name, votes in self.votes.items()}
        )

    def with_items(self, items: pl.DataFrame) -> "Questions":
        """Return the same votes with `items` as their item table, sorted again.

        Its rows must be the same items as those of the present table, in the same order.
        """
        changed = {}
        for name, question in self.votes.items():
            gold = [question.items["gold"]] if question.has_gold else []
            changed[name] = question.with_items(items[self.rows[name]].with_columns(gold))
        return self.of(changed)


def with_unique_ids(items: pl.DataFrame) -> pl.DataFrame:
    """Return the items, with `split/id` as their ids if ids restart in each split."""
    if items["item"].n_unique() < len(items):
        return items.with_columns(item=pl.col("split") + "/" + pl.col("item"))
    return items


def hard_labels(probabilities: Floats | Ints, ordered: bool = False) -> Ints:
    """Return the position of each item's likeliest class or, if `ordered`, its median grade.

    `probabilities` is [items, classes], and counts of votes will do as well. Ties go to the later.
    """
    if ordered:
        return median(probabilities)
    return probabilities.shape[1] - 1 - leading(probabilities)[::-1].argmax(axis=0)


def leading(scores: Floats | Ints) -> Mask:
    """Return a mask [classes, items] of each item's top classes, from scores [items, classes]."""
    by_class = np.ascontiguousarray(scores.T)  # NumPy is slow to reduce many short rows
    # The margin keeps the order of a floating-point sum from deciding a tie.
    return by_class >= by_class.max(axis=0) - 1e-12


def median(weights: Floats | Ints) -> Ints:
    """Return the position of each item's median grade. A tie goes to the higher.

    `weights` are counts or probabilities, as [items, grades].
    """
    below = weights.cumsum(axis=1)
    return (below[:, :-1] <= below[:, -1:] * (0.5 + 1e-9)).sum(axis=1)


def joined_context(items: pl.DataFrame, columns: Sequence[str]) -> pl.Series | None:
    """Return a string for each item: its cells in the context `columns`, one to a line.

    Empty cells are left out. Return None if `columns` is empty.
    """
    if not columns:
        return None
    cells = pl.col(columns).cast(pl.String).replace("", None)
    return items.select(pl.concat_str(cells, separator="\n", ignore_nulls=True)).to_series()


def has_text(items: pl.DataFrame) -> Mask:
    """Return which items have a text that is more than spaces."""
    return items["text"].fill_null("").str.contains(r"\S").to_numpy()


def text_inputs(items: pl.DataFrame, context: Sequence[str]) -> list[Input]:
    """Return what an encoder reads of each item: `(text,)`, or `(text, joined context)`.

    `context` names the context columns. If it names any, every item gets a pair.
    """
    texts = items["text"].fill_null("")
    before = joined_context(items, context)
    return list(zip(texts) if before is None else zip(texts, before, strict=True))


def _item_order(items: pl.DataFrame) -> Ints:
    """Return the row numbers that sort the items by split and id, with 9 before 10."""
    keys = [pl.col("item").str.len_bytes(), pl.col("item")]
    if "split" in items:
        keys.insert(0, pl.col("split").replace_strict(SPLITS, range(3), default=3))
    return items.select(pl.arg_sort_by(keys)).to_series().to_numpy()


def _occurring(index: Index) -> Index:
    """Return the distinct positions in an index, ascending. It is quicker than `np.unique`."""
    return np.flatnonzero(np.bincount(index))


def _positions(order: Index | list[int], size: int) -> Index:
    """Return where each number from 0 to `size` − 1 lies in `order`, or -1 if it is absent."""
    positions = np.full(size, -1, dtype=np.int32)
    positions[order] = np.arange(len(order))
    return positions
