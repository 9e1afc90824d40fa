"""The texts that `suggest` chooses from.

`Pool` keeps the unlabelled ones in a temporary SQLite database, which sorts and deduplicates any
number of them in the same memory. Every order in it follows from the texts themselves, never from
their rows in the file. `SimilarityFilter` passes over those that add nothing new to the list.
"""

import hashlib
import json
import logging
import math
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from rich.console import Console
from rich.progress import track

from marginal_abuse.data.annotations import Input
from marginal_abuse.data.same_text import rows_at_once, skeleton, text_hashes
from marginal_abuse.data.source import Source
from marginal_abuse.data.splits import item_lots, split_by_lot
from marginal_abuse.errors import UserError
from marginal_abuse.tasks.kinds import Floats

logger = logging.getLogger(__name__)

KEY = " key"  # a hash of the text and its context
_PAGE = 512

SIMILAR = 0.8  # the cosine between two texts' sets of four characters in a row
_MOST_CHARACTERS = 2000  # more than a model reads; whole books would all look alike
_BLOCK = 10_000  # known texts compared at a time


class Pool:
    """Distinct texts. Pages of them have `schema`: `KEY`, `priority`, and the pool's `columns`.

    A text's side is the split that it would get as a labelled item, or `free` if that is training
    and no labelled group ties it there. Those of `val` and `test` are *reserved*: they are never
    ranked. So a picked text trains even if its mark is lost, and later rounds still draw their test
    items from texts that no model has picked over.

    In the database, `cells` is a text's row as JSON, and `lot` is its place in a random order. A
    page is a frame of up to `_PAGE` texts, and fewer if some are huge.
    """

    def __init__(self, database: sqlite3.Connection, columns: Sequence[str]) -> None:
        self._database = database
        self.columns = columns
        self.n_texts = 0
        self._page = _PAGE
        self.schema = {KEY: pl.Binary, "priority": pl.Float64} | dict.fromkeys(columns, pl.String)
        database.executescript(
            "CREATE TABLE texts (key BLOB PRIMARY KEY, cells TEXT, side TEXT, lot REAL);"
            "CREATE TABLE ranked (key BLOB, priority REAL);"
        )

    def add(
        self,
        batches: Iterable[pl.DataFrame],
        labelled: pl.DataFrame,
        context: Sequence[str],
        group: str | None,
        source: Source,
        seed: int,
    ) -> None:
        """Keep the texts, but for those that are empty, labelled, or in a group that validates.

        Args:
            batches: The new texts, with the pool's columns.
            labelled: The labelled items, with their `split`.
            context: The columns that are read before a text.
            group: The column whose values stay on one side of the split, if any.
            source: How the labels are split, which decides the texts' sides.
            seed: Decides their random order.
        """
        source = replace(source.with_defaults(), context=list(context), group=group)
        known = set(text_hashes(labelled, context))
        counts = Counter[str]()
        splits = dict(labelled[group, "split"].rows()) if group else {}
        splits.pop("", None)  # texts without a group have nothing in common
        for batch in batches:
            rows = []
            groups = batch[group] if group else [""] * len(batch)
            sides = np.take(["free", "val", "test"], split_by_lot(item_lots(batch, source), source))
            keys = text_hashes(batch, context)
            entries = zip(keys, batch[self.columns].iter_rows(), groups, sides, strict=True)
            for key, cells, name, drawn in entries:
                if not cells[1].strip():
                    counts["are empty"] += 1
                elif key in known:
                    counts["are labelled already"] += 1
                elif (side := splits.get(name)) == "val":
                    counts["share a group with validation items"] += 1
                else:
                    content = json.dumps(cells, ensure_ascii=False)
                    self._page = min(self._page, rows_at_once(len(content)))
                    rows.append((key, content, side or str(drawn), _lot(key, seed)))
            counts["repeat another"] += len(rows)
            self._database.executemany(
                "INSERT INTO texts VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE "
                "SET cells = excluded.cells, side = excluded.side WHERE excluded.cells < cells",
                rows,
            )
        self.n_texts = self._count("texts")
        counts["repeat another"] -= self.n_texts
        reasons = ", ".join(f"{n:,} {reason}" for reason, n in sorted(counts.items()) if n)
        if not self.n_texts:
            raise UserError(
                f"There are no new texts among the unlabelled ones: {reasons or 'no rows'}."
            )
        others = f" Of the other rows, {reasons}." if reasons else ""
        logger.info(f"Read {self.n_texts:,} unlabelled texts.{others}")

    def at_random(self, reserved_only: bool = False) -> Iterator[pl.DataFrame]:
        """Yield pages of the texts that may be tested, in a random order that no model affects.

        Those of the side `test` come first, then `val`, and then the free ones, unless
        `reserved_only`. `priority` is null.
        """
        sides = "side IN ('val', 'test')" if reserved_only else "side != 'train'"
        return self._pages(
            f"SELECT key, NULL, cells FROM texts WHERE {sides} "
            "ORDER BY side != 'test', side = 'free', lot, key"
        )

    def best_first(
        self, priority: Callable[[pl.DataFrame], Floats], most: int | None, seed: int
    ) -> Iterator[pl.DataFrame]:
        """Return pages of the texts that may train, with the highest priority first.

        Give each round its own `seed`, or it would rank what the last round left behind.

        `priority` gives a number for each row of a page. With `most`, only that many texts are
        ranked, drawn at random.
        """
        chosen = "texts WHERE side IN ('free', 'train')"
        if most:
            self._database.create_function("drawn", 1, lambda key: _lot(b"sample" + key, seed))
            chosen = f"(SELECT * FROM {chosen} ORDER BY drawn(key) LIMIT {most:d})"
        if n_texts := self._count(chosen):
            logger.info(f"Ranking {n_texts:,} texts. --sample N ranks only N, drawn at random.")
        pages = self._pages(f"SELECT key, NULL, cells FROM {chosen} ORDER BY lot, key")
        stderr = Console(stderr=True)
        n_pages = math.ceil(n_texts / self._page)
        hidden = n_pages < 2 or not stderr.is_terminal
        for page in track(pages, "Ranking", n_pages, console=stderr, disable=hidden):
            scores = zip(page[KEY], priority(page), strict=True)
            self._database.executemany("INSERT INTO ranked VALUES (?, ?)", scores)
        return self._pages(
            "SELECT key, priority, cells FROM ranked JOIN texts USING (key) "
            "ORDER BY priority DESC, lot, key"
        )

    def _count(self, rows: str) -> int:
        """Return the number of rows in a table or a subquery."""
        return self._database.execute(f"SELECT count(*) FROM {rows}").fetchone()[0]

    def _pages(self, query: str) -> Iterator[pl.DataFrame]:
        """Yield pages with `schema` for a query that selects a key, a priority and the cells."""
        cursor = self._database.execute(query)
        while rows := cursor.fetchmany(self._page):
            page = [(key, priority, *json.loads(cells)) for key, priority, cells in rows]
            yield pl.DataFrame(page, self.schema, orient="row")


def _lot(key: bytes, seed: int) -> float:
    """Return a number from 0 to 1 that is as good as random, and always the same for this key."""
    digest = hashlib.blake2b(b"%d:%b" % (seed, key), digest_size=6).digest()
    return int.from_bytes(digest) / 2**48


class SimilarityFilter:
    """Admits texts that are unlike those that are labelled or chosen already, in any script.

    It bars every near copy, as `data.same_text` defines them, and also texts that differ by a word
    or so, whose labels would teach little more. With context, both parts must be alike.

    It starts with the labelled `inputs`, each a text and any context.
    """

    def __init__(self, inputs: Sequence[Input]) -> None:
        self._blocks = [_grams(inputs[k : k + _BLOCK]) for k in range(0, len(inputs), _BLOCK)]

    def admit(self, inputs: Sequence[Input], most: int) -> list[int]:
        """Return the positions of the first `most` inputs that are unlike all known texts.

        Each becomes known as it is admitted, so they are unlike each other too.
        """
        grams = _grams(inputs)
        barred = set()
        for block in self._blocks:
            barred.update(_alike(grams, block).nonzero()[0])
        alike = _alike(grams, grams).toarray()
        admitted = list[int]()
        for place in range(len(inputs)):
            if len(admitted) < most and place not in barred and not alike[admitted, place].any():
                admitted.append(place)
        self._blocks.append([part[admitted] for part in grams])
        return admitted


def _grams(inputs: Sequence[Input]) -> list[Any]:
    """Return a sparse matrix of unit rows for the texts, and another for any contexts.

    A row marks an input's hashed runs of four characters, so the product of two rows is a cosine.
    """
    from sklearn.feature_extraction.text import HashingVectorizer  # it would slow `--help` down

    hasher = HashingVectorizer(
        analyzer="char",
        ngram_range=(4, 4),
        preprocessor=lambda text: f"\0\0{text}\0\0",  # so any text has a 4-gram
        binary=True,
        alternate_sign=False,
        dtype=np.float32,
    )
    parts = zip(*inputs, strict=True)
    starts = (skeleton(pl.Series(part)).fill_null("").str.head(_MOST_CHARACTERS) for part in parts)
    return [*map(hasher.transform, starts)]


def _alike(ours: list[Any], theirs: list[Any]) -> Any:
    """Return a sparse matrix [our rows, their rows] that marks the pairs that are too alike.

    `ours` and `theirs` are from `_grams`.
    """
    alike = ours[0] @ theirs[0].T >= SIMILAR
    if len(ours) > 1 and alike.nnz:
        return alike.multiply(ours[1] @ theirs[1].T >= SIMILAR)
    return alike
