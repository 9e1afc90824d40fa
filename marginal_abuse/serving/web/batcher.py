"""Score the texts of many requests together, on one thread beside the event loop."""

import asyncio
import logging
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from marginal_abuse.errors import UserError
from marginal_abuse.serving.web.limits import Refusal

logger = logging.getLogger(__name__)

Row = tuple[str, ...]
"""A text, and then the cells of its context."""
Result = dict[str, Any]
"""A row of `Scorer.table`."""

_USUAL_CHARACTERS = 128


@dataclass(eq=False)
class _Job:
    """One request's rows. `waiting` lacks those that the model has been given."""

    size: int
    waiting: deque[Row]
    answer: asyncio.Future[list[Result]]
    results: list[Result] = field(default_factory=list)


class Batcher:
    """A queue of bounded length before the model.

    It never waits for a batch to fill: a batch is what arrived while the last one was scored.
    Requests take turns to add a text to it, so a large one does not hold up the small ones.

    Attributes:
        queued: How many texts are waiting.
    """

    def __init__(
        self, score: Callable[[Sequence[Row]], list[Result]], batch_texts: int, capacity: int
    ) -> None:
        self.queued = 0
        self._score, self._batch_texts, self._capacity = score, batch_texts, capacity
        self._jobs: deque[_Job] = deque()
        self._thread = ThreadPoolExecutor(1, "scorer")
        self._worker: asyncio.Task[None] | None = None

    def submit(self, rows: Sequence[Row]) -> asyncio.Future[list[Result]]:
        """The results to come, for one row or more. Cancelling takes the rows off the queue."""
        if self.queued and self.queued + len(rows) > self._capacity:
            raise busy()
        job = _Job(len(rows), deque(rows), asyncio.get_running_loop().create_future())
        job.answer.add_done_callback(lambda _: self._withdraw(job))
        self._jobs.append(job)
        self.queued += len(rows)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return job.answer

    def close(self) -> None:
        """End the scoring thread, once it has finished its batch."""
        self._thread.shutdown(cancel_futures=True)

    def _withdraw(self, job: _Job) -> None:
        if job.waiting:
            self._jobs.remove(job)
            self.queued -= len(job.waiting)

    async def _work(self) -> None:
        while self._jobs:
            await self._answer(self._take())

    def _take(self) -> dict[_Job, list[Row]]:
        batch: dict[_Job, list[Row]] = {}
        room = self._batch_texts * _USUAL_CHARACTERS  # a long text counts as several
        while self._jobs and room > 0:
            job = self._jobs.popleft()
            batch.setdefault(job, []).append(row := job.waiting.popleft())
            room -= max(sum(map(len, row)), _USUAL_CHARACTERS)
            self.queued -= 1
            if job.waiting:
                self._jobs.append(job)
        return batch

    async def _answer(self, batch: dict[_Job, list[Row]]) -> None:
        rows = [row for own in batch.values() for row in own]
        results = await asyncio.wrap_future(self._thread.submit(self._try, rows))
        if isinstance(results, Refusal) and len(batch) > 1:  # one request may be to blame
            for job, own in batch.items():
                await self._answer({job: own})
            return
        start = 0
        for job, own in batch.items():
            start += len(own)
            if job.answer.done():  # it has run out of time, or its client has gone
                continue
            if isinstance(results, Refusal):
                job.answer.set_exception(results)
                continue
            job.results += results[start - len(own) : start]
            if len(job.results) == job.size:
                job.answer.set_result(job.results)

    def _try(self, rows: Sequence[Row]) -> list[Result] | Refusal:
        try:
            return self._score(rows)
        except BaseException as error:  # a panic in polars or tokenizers is not an Exception
            return failure(error)


def busy() -> Refusal:
    message = "The server's queue is full. Try again in a moment."
    return Refusal(429, message, "rate_limit_exceeded")


def failure(error: BaseException) -> Refusal:
    """Log an unforeseen error. A library's message may quote a text, so it is left out."""
    what = str(error) if isinstance(error, UserError) else type(error).__name__
    where = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    logger.error("A request failed: %s\n%s", what, where)
    return Refusal(500, "The server failed on this request. Its log says where.")
