"""What the APIs share: from a request's texts, through one queue, to rows of `Scorer.table`."""

import asyncio
import logging
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from fastapi import Request
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

from marginal_abuse import __version__
from marginal_abuse.errors import UserError
from marginal_abuse.serving.scorer import Scorer, context_cells
from marginal_abuse.serving.web.settings import Limits
from marginal_abuse.tasks import dotted

logger = logging.getLogger(__name__)

CLIENT_GONE = 499  # as nginx counts it; nobody reads the reply
EXAMPLE = "What a thoughtful comment."
_USUAL_CHARACTERS = 128
_PROBABILITIES = [step / 20 for step in range(1, 21)]
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)

Row = tuple[str, ...]
"""A text, and then the cells of its context."""
Result = dict[str, Any]
"""A row of `Scorer.table`."""


@dataclass(eq=False)
class Refusal(Exception):
    """A request that gets an error. Each API words the reply in its own shape.

    Attributes:
        status: The HTTP status.
        message: What the caller should change. It never quotes a text.
        code: A name for the cause, for programs.
    """

    status: int
    message: str
    code: str | None = None


def busy() -> Refusal:
    """Return the reply to a request for which there is no room."""
    message = "The server's queue is full. Try again in a moment."
    return Refusal(429, message, "rate_limit_exceeded")


def failure(error: BaseException) -> Refusal:
    """Log an unforeseen error and return its reply. A library's message may quote a text."""
    what = str(error) if isinstance(error, UserError) else type(error).__name__
    where = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    logger.error("A request failed: %s\n%s", what, where)
    return Refusal(500, "The server failed on this request. Its log says where.")


class Service:
    """A scorer that many requests share.

    Attributes:
        sample: The result for `EXAMPLE`, which the API page shows.
    """

    def __init__(self, scorer: Scorer, limits: Limits) -> None:
        self.scorer, self.limits, self.metrics = scorer, limits, Metrics(scorer)
        # This warms the model up, too.
        (self.sample,) = scorer.table([EXAMPLE], self.no_context(1)).to_dicts()
        self._batcher = Batcher(self._score_rows, 2 * scorer.batch_size, limits.max_queue)
        self.metrics.queued.set_function(lambda: self._batcher.queued)

    def close(self) -> None:
        """Let go of the model. FastAPI caches the routes, so they and this object outlive it."""
        self._batcher.close()
        del self.scorer

    def no_context(self, n_texts: int) -> dict[str, list[str]] | None:
        """Return contexts that say that the texts have none."""
        return {name: [""] * n_texts for name in self.scorer.context} or None

    async def score(self, request: Request, texts: Sequence[str], contexts: Any) -> list[Result]:
        """Return each text's result. The work is dropped if the client goes or time runs out."""
        if not (rows := self._rows(texts, contexts)):
            return []
        answer = self._batcher.submit(rows)
        # After the body, the only message that can come is a disconnection.
        gone: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
        left = request.state.deadline - asyncio.get_running_loop().time()
        try:
            await asyncio.wait([answer, gone], timeout=left, return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                return answer.result()
            if gone.done():
                raise Refusal(CLIENT_GONE, "The client has gone.")
            raise Refusal(
                503,
                f"The request was not scored within {self.limits.timeout:g} seconds (the server's "
                "--timeout). Try again, or send fewer texts at a time.",
            )
        finally:
            answer.cancel()
            gone.cancel()

    def _rows(self, texts: Sequence[str], contexts: Any) -> list[Row]:
        """Return each text with its context, once they are known to be within the limits."""
        limits = self.limits
        if len(texts) > limits.max_texts:
            raise Refusal(
                400,
                f"The request has {len(texts):,} texts, and the limit is {limits.max_texts:,} "
                "(the server's --max_texts). Send them in several requests.",
                "too_many_texts",
            )
        try:
            cells = context_cells(contexts, self.scorer.context, len(texts))
        except UserError as error:
            raise Refusal(400, str(error)) from None
        rows = list(zip(texts, *cells, strict=True))
        for position, row in enumerate(rows):
            if (longest := max(map(len, row))) > limits.max_characters:
                raise Refusal(
                    400,
                    f"The {'text' if len(row[0]) == longest else 'context'} at position {position} "
                    f"has {longest:,} characters, and the limit is {limits.max_characters:,} (the "
                    "server's --max_characters).",
                    "text_too_long",
                )
        return rows

    def _score_rows(self, rows: Sequence[Row]) -> list[Result]:
        """Return a batch's results, and count them in the metrics."""
        texts, *cells = zip(*rows, strict=True)
        contexts = dict(zip(self.scorer.context, cells, strict=True)) or None
        results = self.scorer.table(texts, contexts).to_dicts()
        self.metrics.count(results)
        return results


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
        """Return the future results of one row or more. Cancelling takes them off the queue."""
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
        """Take a request's waiting rows off the queue."""
        if job.waiting:
            self._jobs.remove(job)
            self.queued -= len(job.waiting)

    async def _work(self) -> None:
        while self._jobs:
            await self._answer(self._take())

    def _take(self) -> dict[_Job, list[Row]]:
        """Return the next batch, by request."""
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
        """Score a batch, and complete the requests that it finishes or fails."""
        rows = list(chain.from_iterable(batch.values()))
        outcome = await asyncio.wrap_future(self._thread.submit(self._try, rows))
        for job, part in batch.items():
            if isinstance(outcome, Refusal):
                if len(batch) > 1:  # one request may be to blame
                    await self._answer({job: part})
                elif not job.answer.done():
                    job.answer.set_exception(outcome)
                continue
            job.results += islice(outcome, len(part))
            # A job is done already if it has run out of time, or its client has gone.
            if len(job.results) == job.size and not job.answer.done():
                job.answer.set_result(job.results)

    def _try(self, rows: Sequence[Row]) -> Iterator[Result] | Refusal:
        """Return the rows' results, or the reply to their failure."""
        try:
            return iter(self._score(rows))
        except BaseException as error:  # a panic in polars or tokenizers is not an Exception
            return failure(error)


class Metrics:
    """One server's metrics, in a registry of their own. No label's value comes from a request."""

    def __init__(self, scorer: Scorer) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        Info("marginal_abuse", "The release and the backend.", registry=self.registry).info(
            {"version": __version__, "backend": scorer.backend}
        )
        shared: dict[str, Any] = {"namespace": "marginal_abuse", "registry": self.registry}
        each = {**shared, "labelnames": ["decision"]}
        self.requests = Counter("requests", "Requests answered.", ["route", "status"], **shared)
        self.seconds = Histogram(
            "request_seconds", "The time to answer.", ["route"], buckets=_SECONDS, **shared
        )
        self.queued = Gauge("queued_texts", "Texts that wait for the model.", **shared)
        self._texts = Counter("texts", "Texts scored.", **shared)
        self._batches = Histogram(
            "batch_texts", "Texts scored together.", buckets=_BATCH_SIZES, **shared
        )
        self._probability = Histogram(
            "probability", "The texts' calibrated scores.", buckets=_PROBABILITIES, **each
        )
        self._flagged = Counter("flagged", "Texts flagged.", **each)
        self._share = Gauge("flagged_share", "The share of texts flagged since the start.", **each)
        thresholds = Gauge("threshold", "The least probability that is flagged.", **each)
        for name, threshold in scorer.thresholds.items():
            if threshold is not None:
                thresholds.labels(name).set(threshold)
                self._flagged.labels(name)  # from zero, so that a rate counts the first flag
        self._n_flagged, self._n_texts = dict.fromkeys(scorer.thresholds, 0), 0

    def count(self, results: Sequence[Result]) -> None:
        """Add one batch."""
        self._n_texts += len(results)
        self._texts.inc(len(results))
        self._batches.observe(len(results))
        for name in self._n_flagged:
            histogram = self._probability.labels(name)
            for result in results:
                histogram.observe(result[dotted(name, "probability")])
            flags = [result[dotted(name, "flagged")] for result in results]
            if None not in flags:
                self._n_flagged[name] += sum(flags)
                self._flagged.labels(name).inc(sum(flags))
                self._share.labels(name).set(self._n_flagged[name] / self._n_texts)
