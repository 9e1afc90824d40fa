"""What the APIs share: from a request's texts, through one queue, to rows of `Scorer.table`.

A text's result is its row, as a dict with keys such as `score`, `probability` and `flagged`. A
context is the columns that some models read before each text.
"""

import asyncio
import logging
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import yaml
from fastapi import Request
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

from marginal_abuse import __version__
from marginal_abuse.errors import UserError
from marginal_abuse.serving.explanations import Result, Row, reason, table_of
from marginal_abuse.serving.scorer import Scorer, context_cells
from marginal_abuse.serving.web.settings import Limits
from marginal_abuse.tasks import dotted

logger = logging.getLogger(__name__)

CLIENT_GONE = 499  # as nginx counts it; nobody reads the reply
EXAMPLE = "What a thoughtful comment."
_USUAL_CHARACTERS = 128
_EXPLAINING_COST = 32  # a text to explain counts as this many towards `max_texts`
_METRICS = yaml.safe_load(Path(__file__).with_name("metrics.yaml").read_bytes())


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
    """Return the refusal, with status 429, of a request for which there is no room."""
    message = "The server's queue is full. Try again in a moment."
    return Refusal(429, message, "rate_limit_exceeded")


def failure(error: BaseException) -> Refusal:
    """Log an unforeseen error, and return a refusal with status 500.

    A library's message may quote a text, so only a `UserError`'s is logged.
    """
    what = str(error) if isinstance(error, UserError) else type(error).__name__
    where = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    logger.error(f"A request failed: {what}\n{where}")
    return Refusal(500, "The server failed on this request. Its log says where.")


@dataclass(eq=False)
class _Job:
    """One request's rows.

    Attributes:
        waiting: Those that the model has not yet been given.
        counted: Whether they are a client's own texts, which the metrics describe.
    """

    waiting: deque[Row]
    counted: bool
    answer: asyncio.Future[list[Result]] = field(default_factory=asyncio.Future)
    results: list[Result] = field(default_factory=list)


class Service:
    """A scorer that many requests share, behind a queue of bounded length.

    It never waits for a batch to fill: a batch is what arrived while the last one was scored.
    Requests take turns to add a text to it, so a large one does not hold up the small ones.

    Attributes:
        sample: The result for `EXAMPLE`, which the API page shows.
    """

    def __init__(self, scorer: Scorer, limits: Limits) -> None:
        self.scorer = scorer
        self.limits = limits
        self.metrics = Metrics(scorer)
        # This warms the model up, too.
        (self.sample,) = scorer.table([EXAMPLE], self.no_context(1)).to_dicts()
        self._jobs: deque[_Job] = deque()
        self._thread = ThreadPoolExecutor(1, "scorer")
        self._worker: asyncio.Task[None] | None = None
        self.metrics.queued.set_function(self._queued)

    def close(self) -> None:
        """End the scoring thread, once it has finished its batch, and let go of the model."""
        self._thread.shutdown(cancel_futures=True)
        del self.scorer  # FastAPI caches the routes, so they and this object outlive the server

    def no_context(self, n_texts: int) -> dict[str, list[str]] | None:
        """Return an empty string for each text under each context column, or None if none."""
        return {name: [""] * n_texts for name in self.scorer.context} or None

    async def score(self, request: Request, rows: list[Row], explain: bool = False) -> list[Result]:
        """Return the results of a request's own rows, and count them in the metrics.

        To `explain` them adds the values of `Scorer.explain`. Texts are explained one at a time,
        and each step waits in the queue again.
        """
        results = await self.wait_for(request, rows, counted=True)
        if explain:
            for row, result in zip(rows, results, strict=True):
                result |= await reason(self.scorer, row, result, partial(self.wait_for, request))
        return results

    async def wait_for(
        self, request: Request, rows: list[Row], counted: bool = False
    ) -> list[Result]:
        """Return each row's result, once it has had its turn in the queue, or raise a `Refusal`.

        The work is dropped if the client goes or time runs out. Parts and variants of a text are
        not `counted`, or they would distort the share flagged.
        """
        if not rows:
            return []
        if (queued := self._queued()) and queued + len(rows) > self.limits.max_queue:
            raise busy()
        job = _Job(deque(rows), counted)
        self._jobs.append(job)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        answer = job.answer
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
            if job.waiting:
                self._jobs.remove(job)

    def rows(self, texts: Sequence[str], contexts: Any, explain: bool = False) -> list[Row]:
        """Return (text, *its context's cells) for each text. Refuse a request past the limits.

        `contexts` is as in `Scorer.table`. Fewer texts are allowed if they are to `explain`.
        """
        limits = self.limits
        most = max(limits.max_texts // _EXPLAINING_COST, 1) if explain else limits.max_texts
        if len(texts) > most:
            why = f", with each text to explain counted as {_EXPLAINING_COST}" if explain else ""
            raise Refusal(
                400,
                f"The request has {len(texts):,} texts, and the limit is {most:,} (the server's "
                f"--max_texts{why}). Send them in several requests.",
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

    def _queued(self) -> int:
        """Return how many texts wait for the model."""
        return sum(len(job.waiting) for job in self._jobs)

    async def _work(self) -> None:
        """Take batches from the queue and score them, until it is empty."""
        while self._jobs:
            batch: dict[_Job, list[Row]] = {}
            room = 2 * self.scorer.batch_size * _USUAL_CHARACTERS  # a long text counts as several
            while self._jobs and room > 0:
                job = self._jobs.popleft()
                batch.setdefault(job, []).append(row := job.waiting.popleft())
                room -= max(sum(map(len, row)), _USUAL_CHARACTERS)
                if job.waiting:
                    self._jobs.append(job)
            await self._answer(batch)

    async def _answer(self, batch: dict[_Job, list[Row]]) -> None:
        """Score a batch, and complete the requests that it finishes or fails."""
        rows = list(chain.from_iterable(batch.values()))
        outcome = await asyncio.wrap_future(self._thread.submit(self._results, rows))
        for job, part in batch.items():
            if isinstance(outcome, Refusal):
                if len(batch) > 1:  # one request may be to blame
                    await self._answer({job: part})
                elif not job.answer.done():
                    job.answer.set_exception(outcome)
                continue
            job.results += islice(outcome, len(part))
            if job.counted:
                self.metrics.count(job.results[-len(part) :])
            # A job is done already if it has run out of time, or its client has gone.
            if not job.waiting and not job.answer.done():
                job.answer.set_result(job.results)

    def _results(self, rows: Sequence[Row]) -> Iterator[Result] | Refusal:
        """Return an iterator of the rows' results, or a `Refusal` if scoring them fails."""
        self.metrics.batches.observe(len(rows))
        try:
            return iter(table_of(self.scorer, rows).to_dicts())
        except BaseException as error:  # a panic in polars or tokenizers is not an Exception
            return failure(error)


class Metrics:
    """One server's Prometheus metrics, which metrics.yaml describes, in a registry of their own.

    No label's value comes from a request.
    """

    def __init__(self, scorer: Scorer) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        settings = {name: entry | {"registry": registry} for name, entry in _METRICS.items()}
        about = {"version": __version__, "backend": scorer.backend}
        Info(**settings["info"]).info(about)
        self.requests = Counter(**settings["requests"])
        self.seconds = Histogram(**settings["seconds"])
        self.queued = Gauge(**settings["queued"])
        self._texts = Counter(**settings["texts"])
        self.batches = Histogram(**settings["batches"])
        self._probability = Histogram(**settings["probability"])
        self._flagged = Counter(**settings["flagged"])
        self._share = Gauge(**settings["share"])
        self._actions = Counter(**settings["actions"])
        thresholds = Gauge(**settings["threshold"])
        for name, threshold in scorer.thresholds.items():
            if threshold is not None:
                thresholds.labels(name).set(threshold)
                self._flagged.labels(name)  # from zero, so that a rate counts the first flag
        self._n_flagged = dict.fromkeys(scorer.thresholds, 0)
        self._n_texts = 0

    def count(self, results: Sequence[Result]) -> None:
        """Count some texts, and their probabilities, flags and actions."""
        self._n_texts += len(results)
        self._texts.inc(len(results))
        for result in results:
            if "action" in result:
                self._actions.labels(result["action"]).inc()
        for name in self._n_flagged:
            histogram = self._probability.labels(name)
            for result in results:
                histogram.observe(result[dotted(name, "probability")])
            flags = [result[dotted(name, "flagged")] for result in results]
            if None not in flags:
                self._n_flagged[name] += sum(flags)
                self._flagged.labels(name).inc(sum(flags))
                self._share.labels(name).set(self._n_flagged[name] / self._n_texts)
