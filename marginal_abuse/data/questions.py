"""Several questions about the same items. One question is the ordinary case of that."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

from marginal_abuse.data.annotations import Annotations, item_order
from marginal_abuse.errors import UserError, listed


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
    rows: Mapping[str, NDArray[np.int64]]

    @classmethod
    def of(cls, votes: "Questions | Annotations | Mapping[str, Annotations]") -> "Questions":
        """Join some questions' items by their ids and splits."""
        if isinstance(votes, Questions):
            return votes
        votes = {"": votes} if isinstance(votes, Annotations) else dict(votes)
        tables = [own.items.drop("gold") if own.has_gold else own.items for own in votes.values()]
        if len(tables) == 1:  # its items are in order already
            return cls(tables[0], votes, dict.fromkeys(votes, np.arange(len(tables[0]))))
        keys = [name for name in ("item", "split") if name in tables[0].columns]
        items = pl.concat(tables, how="diagonal").unique(keys, keep="first")
        items = items[item_order(items)]
        places = items.select(keys).with_row_index("row")
        rows = (
            table.select(keys).join(places, keys, "left", nulls_equal=True, maintain_order="left")
            for table in tables
        )
        found = (table["row"].to_numpy().astype(np.int64) for table in rows)
        return cls(items, votes, dict(zip(votes, found, strict=True)))

    def __repr__(self) -> str:
        return f"Questions({listed(self.votes, 20)} on {self.n_items:,} items)"

    @property
    def first(self) -> Annotations:
        """The first question. All have the same `context`, and all are simulated or none is."""
        return next(iter(self.votes.values()))

    @property
    def only(self) -> Annotations:
        """The one question, where several would make no sense."""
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
        return sum(own.n_votes for own in self.votes.values())

    @property
    def n_raters(self) -> int:
        return len({rater for own in self.votes.values() for rater in own.raters})

    @cached_property
    def backgrounds(self) -> pl.DataFrame | None:
        """The facts about every question's raters, as in `Annotations`."""
        known = [own.backgrounds for own in self.votes.values() if own.backgrounds is not None]
        if not known:
            return None
        raters = pl.concat(known, how="diagonal").group_by("rater")
        return raters.agg(pl.all().drop_nulls().first()).sort("rater")

    @cached_property
    def fingerprint(self) -> str:
        named = [[name, own.fingerprint] for name, own in self.votes.items()]
        if "" in self.votes:
            return self.first.fingerprint
        return hashlib.sha256(json.dumps(named).encode()).hexdigest()

    def gold_items(self) -> NDArray[np.bool_]:
        """Which items have a gold label on some question."""
        known = np.zeros(self.n_items, dtype=bool)
        for name, own in self.votes.items():
            if own.has_gold:
                known[self.rows[name]] |= own.items["gold"].is_not_null().to_numpy()
        return known

    def select_split(self, split: str) -> "Questions":
        return self.of({name: own.select_split(split) for name, own in self.votes.items()})

    def select_items(self, keep: NDArray[np.bool_]) -> "Questions":
        """The items that a mask over `items` keeps."""
        return self.of({n: own.select_items(keep[self.rows[n]]) for n, own in self.votes.items()})

    def with_items(self, items: pl.DataFrame) -> "Questions":
        """The same votes with a changed item table, row for row, sorted again."""
        changed = {}
        for name, own in self.votes.items():
            gold = [own.items["gold"]] if own.has_gold else []
            changed[name] = own.with_items(items[self.rows[name]].with_columns(gold))
        return self.of(changed)


Labels = TypeVar("Labels", Annotations, Questions)
