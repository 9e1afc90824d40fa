"""The unlabelled texts, in a temporary database, so that any number take the same memory.

Every order here follows from the texts themselves, never from their rows in the file.
"""

import hashlib
import json
import logging
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager

import polars as pl

from marginal_abuse.errors import UserError
from marginal_abuse.evaluation.exposure import text_keys
from marginal_abuse.labelling.head import Floats

logger = logging.getLogger(__name__)

# What a text may become: in a training group, only `new`; if reserved, only `test`.
_TRAINS, _FREE, _RESERVED = range(3)
KEY = " key"  # a hash of the text and its context
_PAGE = 512
_SECONDS_BETWEEN_REPORTS = 30


class Pool:
    """Distinct texts. Pages of them have `KEY`, `priority`, and the columns that were added.

    A share of the texts is reserved for testing, by a hash, and is never ranked. So later rounds
    still draw their test items from texts that no model has picked over.
    """

    def __init__(self, database: sqlite3.Connection, columns: Sequence[str]) -> None:
        self._database, self.columns, self.n_texts = database, list(columns), 0
        database.execute(
            "CREATE TABLE texts (key BLOB PRIMARY KEY, cells TEXT, side INT, lot REAL)"
        )
        database.execute("CREATE TABLE ranked (key BLOB, priority REAL)")

    @classmethod
    @contextmanager
    def empty(cls, columns: Sequence[str]) -> Iterator["Pool"]:
        try:
            with closing(sqlite3.connect("")) as database:  # on disk, and deleted when closed
                yield cls(database, columns)
        except sqlite3.OperationalError as error:
            raise UserError(
                f"Cannot keep the unlabelled texts in a temporary file: {error}. Set TMPDIR to a "
                "folder with room for twice the size of their file."
            ) from error

    def add(
        self,
        batches: Iterable[pl.DataFrame],
        labelled: pl.DataFrame,
        context: Sequence[str],
        group: str | None,
        test_share: float,
        seed: int,
    ) -> None:
        """Keep the texts that are not empty, labelled already, or in a group that validates."""
        known, counts = set(text_keys(labelled, context)), Counter[str]()
        splits = dict(labelled[group, "split"].rows()) if group else {}
        splits.pop("", None)  # texts without a group have nothing in common
        for batch in (part for whole in batches for part in whole.iter_slices(20_000)):
            rows, groups = [], batch[group] if group else [""] * len(batch)
            each = zip(text_keys(batch, context), batch[self.columns].rows(), groups, strict=True)
            for key, cells, own_group in each:
                if not cells[1].strip():
                    counts["are empty"] += 1
                elif key in known:
                    counts["are labelled already"] += 1
                elif (split := splits.get(own_group)) == "val":
                    counts["share a group with validation items"] += 1
                else:
                    drawn = _lot(own_group.encode() or key, seed) < test_share
                    side = _TRAINS if split == "train" else _RESERVED if split or drawn else _FREE
                    rows.append((key, json.dumps(cells, ensure_ascii=False), side, _lot(key, seed)))
            counts["repeat another"] += len(rows)
            self._database.executemany(
                "INSERT INTO texts VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE "
                "SET cells = excluded.cells, side = excluded.side WHERE excluded.cells < cells",
                rows,
            )
        (self.n_texts,) = self._database.execute("SELECT count(*) FROM texts").fetchone()
        counts["repeat another"] -= self.n_texts
        left = ", ".join(f"{n:,} {reason}" for reason, n in sorted((+counts).items()))
        if not self.n_texts:
            raise UserError(
                f"There are no new texts among the unlabelled ones: {left or 'no rows'}."
            )
        logger.info(
            f"Read {self.n_texts:,} unlabelled texts." + f" Of the other rows, {left}." * bool(left)
        )

    def no_rows(self) -> pl.DataFrame:
        schema = {KEY: pl.Binary, "priority": pl.Float64} | dict.fromkeys(self.columns, pl.String)
        return pl.DataFrame(schema=schema)

    def at_random(self, reserved_only: bool = False) -> Iterator[pl.DataFrame]:
        """The texts that may be tested, in the order of their lots. No model has a say."""
        least = _RESERVED if reserved_only else _FREE
        return self._pages(
            f"SELECT key, NULL, cells FROM texts WHERE side >= {least} ORDER BY side DESC, lot, key"
        )

    def rank(self, priority: Callable[[pl.DataFrame], Floats], most: int | None, seed: int) -> None:
        """Score the texts that may train, or `most` of them at random.

        Give each round its own `seed`, or it would rank what the last round left behind.
        """
        chosen = f"FROM texts WHERE side < {_RESERVED}"
        (n_texts,) = self._database.execute(f"SELECT count(*) {chosen}").fetchone()
        if most is not None and most < n_texts:
            logger.info(f"Ranking a random {most:,} of the texts, as `sample` asks.")
            self._database.create_function("drawn", 1, lambda key: _lot(b"sample" + key, seed))
            chosen = f"FROM (SELECT * {chosen} ORDER BY drawn(key) LIMIT {int(most)})"
            n_texts = most
        started = reported = time.monotonic()
        done = 0
        for page in self._pages(f"SELECT key, NULL, cells {chosen} ORDER BY lot, key"):
            scores = zip(page[KEY], priority(page).tolist(), strict=True)
            self._database.executemany("INSERT INTO ranked VALUES (?, ?)", scores)
            done += len(page)
            if (now := time.monotonic()) - reported > _SECONDS_BETWEEN_REPORTS:
                minutes, reported = (now - started) * (n_texts / done - 1) / 60, now
                advice = " --sample N ranks only N of them." * (minutes > 10)
                logger.info(
                    f"Ranked {done:,} of {n_texts:,} texts; {minutes:.0f} min left.{advice}"
                )

    def best_first(self) -> Iterator[pl.DataFrame]:
        return self._pages(
            "SELECT key, priority, cells FROM ranked JOIN texts USING (key) "
            "ORDER BY priority DESC, lot, key"
        )

    def _pages(self, query: str) -> Iterator[pl.DataFrame]:
        schema, cursor = self.no_rows().schema, self._database.execute(query)
        while rows := cursor.fetchmany(_PAGE):
            found = [(key, priority, *json.loads(cells)) for key, priority, cells in rows]
            yield pl.DataFrame(found, schema, orient="row")


def _lot(key: bytes, seed: int) -> float:
    """A number from 0 to 1 that is as good as random, and always the same for this key."""
    digest = hashlib.blake2b(b"%d:%b" % (seed, key), digest_size=6).digest()
    return int.from_bytes(digest) / 2**48
