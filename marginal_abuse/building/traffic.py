"""Read a file of traffic of any size, score each distinct text once, and draw texts to label.

The rows wait in a temporary database, so memory stays flat. No result depends on their order.

A *mark* is something that a text has or lacks, such as a probability of 0.1 or more, or the action
`remove`. `drift.py` compares how many texts have it.
"""

import json
import logging
import sqlite3
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
from rich.console import Console
from rich.progress import track

from marginal_abuse.building.checks import BINS, COUNT, LOT, PRIORITY, WEIGHT, Check, Scale
from marginal_abuse.building.drift import mark
from marginal_abuse.data import stream_texts
from marginal_abuse.data.annotations import has_text
from marginal_abuse.data.same_text import hashed, rows_at_once
from marginal_abuse.data.splits import date_readings
from marginal_abuse.encoding.languages import language_of
from marginal_abuse.errors import UserError, listed
from marginal_abuse.serving import Scorer
from marginal_abuse.tasks import dotted
from marginal_abuse.tasks.actions import ALLOW

logger = logging.getLogger(__name__)

_TIMES = "date timestamp datetime created_at created_utc posted_at sent_at created time day".split()  # noqa: SIM905
_LENGTHS = [10, 20, 40, 80, 160, 320, 640, 1280, 2560]
_SURE = 0.8  # below this, the detector takes much short English for other languages
_PAGE = 4096
_DAY = 86_400_000_000  # in microseconds
_YEARS = 7305 * _DAY, 47_482 * _DAY  # 1990 to 2100: any other date has been misread


class Traffic:
    """The rows of a file that have a text.

    Args:
        database: An empty one, to keep them in.
        data: What `stream_texts` reads.
        time: The column of times, `none`, or None for one with a usual name.
        **fields: Fields of `Source`.

    Attributes:
        digest: A hash of the texts and how often each occurs.
        days: The days that it covers, as in 2027-01-31. Texts with no time have the day "".
    """

    def __init__(
        self, database: sqlite3.Connection, data: Any, time: str | None, **fields: Any
    ) -> None:
        self._database = database
        self._page = _PAGE
        database.execute("CREATE TABLE rows (key, day_first, month_first, item, cells)")
        wanted = [] if time == "none" else [time] if time else _TIMES
        total = n_empty = 0
        column = None
        for batch in stream_texts(data, lines=True, beside=wanted, numbered=False, **fields):
            n_empty += len(batch) - len(rows := batch.filter(has_text(batch)))
            column = column or next((name for name in wanted if name in rows), None)
            if wanted == [time] and not column:
                raise UserError(f"The traffic has no column {time!r}, which --time names.")
            words = rows[:, 1 : 2 + len(fields.get("context", ()))].iter_rows()
            cells = pl.Series(
                [json.dumps(row, ensure_ascii=False) for row in words], dtype=pl.String
            )
            self._page = min(self._page, rows_at_once(cells.str.len_bytes().max()))
            keys = np.frombuffer(b"".join(hashed(cells)), "<i8")
            total += int(keys.sum())
            days: list[Any] = [[""] * len(rows)] * 2
            if column and column in rows:
                days = [*_days(rows[column])]
            entries = zip(keys.tolist(), *days, rows["item"], cells, strict=True)
            database.executemany("INSERT INTO rows VALUES (?, ?, ?, ?, ?)", entries)
        self.digest = f"{total % 2**64:016x}"
        pairs = database.execute("SELECT DISTINCT day_first, month_first FROM rows").fetchall()
        if not pairs:
            raise UserError("The traffic has no texts. Name the right column with --text.")
        readings = dict(zip(("day_first", "month_first"), zip(*pairs, strict=True), strict=True))
        whole = {order: days for order, days in readings.items() if None not in days}
        if len(set(whole.values())) != 1:
            raise UserError(
                f"The dates in the column {column!r} do not show whether the day or the month "
                "comes first. Write them as 2027-01-31, or give --time none."
            )
        self._day = next(iter(whole))
        self.days = sorted(set(whole[self._day]))
        if column:
            logger.info(f"The times are from {column!r}, and the last day is {self.days[-1]}.")
        elif wanted:
            logger.info("The traffic has no times, so it counts as one day. --time names a column.")
        if n_empty:
            logger.info(f"{n_empty:,} rows have no text, and are left out.")

    def check(self, scorer: Scorer, name: str, n_kept: int) -> Check:
        """Return what the model makes of the traffic, with the first `n_kept` texts to label.

        `name` is what reports call the traffic.
        """
        scales = {decision: Scale.of(scorer, decision) for decision in scorer.decisions}
        marks = self._score(scorer, scales)
        weights = [scale.weights() for scale in scales.values()]
        # Each check has lots of its own, or it would draw what the last one taught the model.
        salt = self.digest + scorer.model_id
        kept = []
        for page in self._pages("SELECT key, count, bins FROM texts", COUNT, BINS):
            bins = page[BINS].str.json_decode(pl.List(pl.Int64))
            by_decision = [w[bins.list.get(k)] for k, w in enumerate(weights)]
            lots = np.frombuffer(b"".join(hashed(salt + page["key"].cast(str))), "<u4")
            lots = (lots.reshape(-1, 2) + 0.5) / 2**32
            weight = np.mean(by_decision, axis=0) * page[COUNT].to_numpy()
            drawn = {BINS: bins, WEIGHT: weight, PRIORITY: lots[:, 0] / weight, LOT: lots[:, 1]}
            kept.append(page.with_columns(**drawn))
            kept = [pl.concat(kept).sort(PRIORITY, "key").head(n_kept)]
        # Only now, since a frame that keeps one text of a page keeps all of them in memory.
        query = "SELECT item, cells FROM texts WHERE key = ?"
        rows = [self._database.execute(query, [key]).fetchone() for key in kept[0]["key"]]
        texts = kept[0].hstack(pl.DataFrame(rows, ["item", "cells"], orient="row"))
        item = pl.col("item").str.strip_chars()
        code = "text-" + pl.col("key").reinterpret(signed=False).cast(str)
        texts = texts.with_columns(
            pl.when((item != "") & item.is_unique()).then(item).otherwise(code),
            *_words(texts, scorer.context),
        )
        return Check(
            name=name,
            digest=self.digest,
            model=scorer.model_id,
            tasks={question: task.state() for question, task in scorer.tasks.items()},
            context=scorer.context,
            n_distinct=self._database.execute("SELECT count(*) FROM texts").fetchone()[0],
            least_weight=np.mean([w.min() for w in weights]),
            marks=marks.to_dict(as_series=False),
            scales=scales,
            texts=texts.drop("key", "cells"),
        )

    def _score(self, scorer: Scorer, scales: dict[str, Scale]) -> pl.DataFrame:
        """Fill the table `texts` and the scales' sizes, and return how many texts have each mark.

        That has a row for each `day`, with its number of `texts` and a column for each mark.
        """
        database = self._database
        database.execute("CREATE TABLE texts (key INTEGER PRIMARY KEY, count, item, cells, bins)")
        query = f"SELECT key, count(*), min(item), cells, {self._day} FROM rows GROUP BY key, 5"
        (n_rows,) = database.execute("SELECT count(*) FROM rows").fetchone()
        logger.info(f"Scoring {n_rows:,} texts.")
        stderr = Console(stderr=True)
        pages = self._pages(query, "texts", "item", "cells", "day")
        totals = pl.DataFrame()
        for page in track(
            pages, "Scoring", n_rows / self._page, console=stderr, disable=not stderr.is_terminal
        ):
            words = _words(page.unique("key", maintain_order=True), scorer.context)
            languages = [
                code if sure > _SURE else None for code, sure in map(language_of, words["text"])
            ]
            table = scorer.table(words["text"], words if scorer.context else None).with_columns(
                length=words["text"].str.len_chars(),
                language=pl.Series(languages, dtype=pl.String),
            )[page["key"].rle_id()]
            marks = {mark("lengths", least): table["length"] >= least for least in _LENGTHS}
            for aspect in {"action", "language"}.intersection(table.columns):
                values = set(table[aspect]) - {None, ALLOW}
                marks |= {mark(f"{aspect}s", value): table[aspect] == value for value in values}
            bins = []
            for name, scale in scales.items():
                probabilities = table[dotted(name, "probability")]
                marks[mark("flags", "", name)] = table[dotted(name, "flagged")].fill_null(False)
                marks |= {mark("scores", p, name): probabilities >= p for p in Scale.STEPS}
                bins.append(scale.count(probabilities.to_numpy(), page["texts"].to_numpy()))
            counts = page["day", "texts"].with_columns(
                **{name: has * page["texts"] for name, has in marks.items()}
            )
            totals = pl.concat([totals, counts], how="diagonal").group_by("day").sum()
            database.executemany(
                "INSERT INTO texts VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE "
                "SET count = count + excluded.count, item = min(item, excluded.item)",
                zip(*page[:, :4], map(json.dumps, np.transpose(bins).tolist()), strict=True),
            )
        return totals.sort("day").select(sorted(totals.columns))

    def _pages(self, query: str, *columns: str) -> Iterator[pl.DataFrame]:
        """Yield the rows of a query, some at a time, under the names `key` and `columns`."""
        cursor = self._database.execute(query)
        while rows := cursor.fetchmany(self._page):
            yield pl.DataFrame(rows, ["key", *columns], orient="row")


def _words(rows: pl.DataFrame, context: list[str]) -> pl.DataFrame:
    """Return `text` and the `context` columns, which the rows hold as JSON in `cells`."""
    return pl.DataFrame([*map(json.loads, rows["cells"])], ["text", *context], orient="row")


def _days(column: pl.Series) -> list[pl.Series]:
    """Return each time's day in UTC or null, twice: read with the day first, and the month first.

    A number is a Unix time, in seconds or in smaller units.
    """
    text = column.str.strip_chars()
    seconds = text.str.extract(r"^([0-9]{10})(?:[0-9]{3})*(?:[.,][0-9]*)?$").cast(pl.Int64)
    readings = []
    for times in date_readings(text.str.replace(r"^([0-9]{4})([0-9]{2})([0-9]{2})$", "$1-$2-$3")):
        times = times.fill_null(seconds * 10**6)
        days = times.set(~times.is_between(*_YEARS), None).cast(pl.Datetime("us"))
        readings.append(days.dt.to_string("%F").set(text == "", ""))
    if len(unread := text.filter(readings[0].is_null() & readings[1].is_null())):
        raise UserError(
            f"The time column {column.name!r} holds {listed(unread[:1])}, which is no date. Write "
            "dates as 2027-01-31 or 2027-01-31 14:05:00, or give --time another column or none."
        )
    return readings
