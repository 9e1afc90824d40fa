"""What the APIs share: from a request's texts, through a queue, to rows of `Scorer.table`.

A text's result is its row, as a dict with keys such as `score`, `probability` and `flagged`. A
context is the columns that some models read before each text. A request's `state.model` is the one
`Model` that answers all of it, even if another takes over meanwhile.
"""

import asyncio
import logging
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import prometheus_client
import yaml
from fastapi import Request

from marginal_abuse import __version__
from marginal_abuse.errors import UserError, listed
from marginal_abuse.serving.explanations import Result, Row, reason, variants
from marginal_abuse.serving.scorer import Scorer
from marginal_abuse.serving.web.settings import ATTRIBUTES, CATEGORIES, PROTOCOLS, Limits, Names
from marginal_abuse.tasks import dotted
from marginal_abuse.tasks.actions import can_flag

logger = logging.getLogger(__name__)

CLIENT_GONE = 499  # as nginx counts it; nobody reads the reply
EXAMPLE = "What a thoughtful comment."
_USUAL_CHARACTERS = 128
_EXPLAINING_COST = 32  # a text to explain counts as this many
_SMALL_TOKENS = 1024
_SHARE_OF_TIMEOUT = 1 / 3  # the rest is for the other queue's work, and for a wrong estimate
_MEMORY = 0.9  # how much of the earlier batches' times each new one leaves
_LEAST_DENSITY = 1 / 8  # tokens a character, in case the sample fell on blanks
_SLICES = 8  # so many pieces of a request are tokenised, to estimate its size
_LONG_EXAMPLE = " ".join(f"Comment {n} was kind, and it made my day." for n in range(30))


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


class Model:
    """A scorer that is warmed up and timed, and the names that its decisions answer under.

    Attributes:
        id: Its `Scorer.model_id`.
        categories: The decision that answers as each of OpenAI's categories.
        attributes: The same for Perspective's attributes.
        labels: The same for the labels of /predict: the categories, and every other decision.
        sample: The result for `EXAMPLE`, which the API page shows.
        token_seconds: How long it took for each token of a long text, when it was loaded.
        requests: How many requests it is answering.
    """

    def __init__(self, scorer: Scorer, categories: Names, attributes: Names) -> None:
        self.scorer = scorer
        self.id = scorer.model_id
        self.categories = CATEGORIES.decisions(scorer.tasks, categories, scorer.subject)
        self.attributes = ATTRIBUTES.decisions(scorer.tasks, attributes, scorer.subject)
        others = [name for name in scorer.decisions if name not in self.categories.values()]
        self.labels = {name or "positive": name for name in others} | self.categories
        self.requests = 0
        context = [""] * len(scorer.context)
        (self.sample,) = scorer.table_of([(EXAMPLE, *context)]).to_dicts()
        rows = [(_LONG_EXAMPLE, *context)]
        began = time.monotonic()
        scorer.table_of(rows)
        self.token_seconds = (time.monotonic() - began) / sum(self.tokens(rows))

    def tokens(self, rows: Sequence[Row]) -> list[float]:
        """Return about how many tokens the encoder will read for each row.

        Only a sample is tokenised, so that it costs little to refuse a large request.
        """
        tokenizer = self.scorer.bundle.tokenizer
        window = self.scorer.bundle.max_length
        whole = " ".join(chain.from_iterable(rows)) or " "
        starts = range(0, len(whole), max(len(whole) // _SLICES, _USUAL_CHARACTERS))
        sample = "".join(whole[start : start + _USUAL_CHARACTERS] for start in starts)
        density = len(tokenizer.split([tokenizer.normalised(sample)])[0]) / len(sample)
        density = max(density, _LEAST_DENSITY)
        sizes = []
        for text, *context in rows:
            size = density * len(text)
            if size > window:  # windows overlap by a quarter
                size = window if self.scorer.long_texts == "truncate" else size * 4 / 3
            size *= 1 + tokenizer.sentences  # each is read again alone
            sizes.append(2 + size + min(density * sum(map(len, context)), window))
        return sizes

    def why_no_moderations(self) -> str | None:
        """Return None if OpenAI's route can flag texts, or else a message that says why not.

        A null flag would pass for "harmless", and so would one that no client looks for.
        """
        categories = self.categories
        thresholds = self.scorer.thresholds
        if categories.keys().isdisjoint(usual := PROTOCOLS["openai_categories"]):
            return (
                f"The model answers {CATEGORIES.describe(categories)}, so a client that reads "
                f"OpenAI's categories would pass every text. With --categories, choose from "
                f"{listed(usual, 30)}."
            )
        lacking = [name for name, by in categories.items() if thresholds[by] is None]
        if len(lacking) == len(categories):
            return "The model has no threshold, so it cannot flag texts. --threshold sets one."
        if lacking:
            return (
                f"The model has no threshold for {listed(lacking, 30)}, so such texts would pass "
                f"as harmless. Set one, as in --threshold '{{{categories[lacking[0]]}: 0.5}}', or "
                "name only the other categories in --categories."
            )
        if not any(can_flag(thresholds[by]) for name, by in categories.items() if name in usual):
            return "Its flags are unfit, so every text would pass. --allow_unfit overrides this."
        return None

    def names(self) -> set[str]:
        """Return every column, action, label, attribute and route that a client may rely on."""
        scorer = self.scorer
        off = [dotted(n, "flagged") for n, at in scorer.thresholds.items() if not can_flag(at)]
        actions = [each["name"] for each in scorer.action_thresholds if can_flag(each["threshold"])]
        route = [] if self.why_no_moderations() else ["/v1/moderations"]
        return {*self.sample.keys() - off, *actions, *self.labels, *self.attributes, *route}


@dataclass(eq=False)
class _Job:
    """Rows that a request waits for.

    Attributes:
        waiting: Those that the model has not yet been given, each with its estimated tokens.
        begun: Whether the model has been given any of the request's rows.
    """

    model: Model
    waiting: deque[tuple[Row, float]]
    begun: bool
    answer: asyncio.Future[list[Result]] = field(default_factory=asyncio.Future)
    results: list[Result] = field(default_factory=list)


class _Queue:
    """Requests in the order of their arrival, and a thread that scores them.

    It never waits for a batch to fill: a batch is what arrived while the last one was scored.

    Attributes:
        accepted: The seconds that each unanswered request would take, at `Model.token_seconds`.
    """

    def __init__(self, limits: Limits, batches: prometheus_client.Histogram) -> None:
        self.accepted: dict[Request, float] = {}
        self.thread = ThreadPoolExecutor(1, "scorer")
        self._limits = limits
        self._batches = batches
        self._jobs: deque[_Job] = deque()
        self._worker: asyncio.Task[None] | None = None
        self._spent = self._expected = 0.1  # seconds, for the recent batches

    def n_texts(self) -> int:
        """Return how many texts wait for the model."""
        return sum(len(job.waiting) for job in self._jobs)

    def admit(self, request: Request, n_texts: int, seconds: float) -> None:
        """Add to `accepted`, or refuse what could not be done in time. Alone, any size will do."""
        limits = self._limits
        slowdown = max(self._spent / self._expected, 1)  # repeated texts only make it seem faster
        wait = slowdown * sum(self.accepted.values(), seconds)
        queued = self.n_texts()
        if (queued and queued + n_texts > limits.max_queue) or (
            self.accepted and wait > _SHARE_OF_TIMEOUT * limits.timeout
        ):
            raise busy()
        self.accepted[request] = seconds

    async def wait_for(
        self, request: Request, rows: list[Row], tokens: list[float], begun: bool = False
    ) -> list[Result]:
        """Return the results of rows that have so many `tokens`, or raise a `Refusal`.

        The work is dropped if the client goes, or if it has not `begun` in time. A request that has
        begun goes before the others.
        """
        if not rows:
            return []
        job = _Job(request.state.model, deque(zip(rows, tokens, strict=True)), begun)
        self._jobs.insert(0 if begun else len(self._jobs), job)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        answer = job.answer
        # After the body, the only message that can come is a disconnection.
        gone: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
        timeout = self._limits.timeout
        try:
            while True:
                await asyncio.wait([answer, gone], timeout=timeout, return_when="FIRST_COMPLETED")
                if answer.done():
                    return answer.result()
                if gone.done():
                    raise Refusal(CLIENT_GONE, "The client has gone.")
                if not job.begun:
                    raise Refusal(
                        503,
                        f"The request did not have its turn within {timeout:g} seconds (the "
                        "server's --timeout). Try again.",
                    )
        finally:
            answer.cancel()
            gone.cancel()
            if job.waiting:
                self._jobs.remove(job)

    async def _work(self) -> None:
        """Take batches from the queue and score them, until it is empty."""
        while jobs := self._jobs:
            batch: dict[_Job, list[Row]] = {}
            model = jobs[0].model
            room = 2 * model.scorer.batch_size * _USUAL_CHARACTERS  # a long text counts as several
            expected = 0.0
            while jobs and room > 0 and (job := jobs[0]).model is model:
                row, tokens = job.waiting.popleft()
                batch.setdefault(job, []).append(row)
                job.begun = True
                room -= max(sum(map(len, row)), _USUAL_CHARACTERS)
                expected += tokens * model.token_seconds
                if not job.waiting:
                    jobs.popleft()
            began = time.monotonic()
            await self._answer(model.scorer, batch)
            self._spent = _MEMORY * self._spent + time.monotonic() - began
            self._expected = _MEMORY * self._expected + expected

    async def _answer(self, scorer: Scorer, batch: dict[_Job, list[Row]]) -> None:
        """Score a batch, and complete the jobs that it finishes or fails."""
        rows = list(chain.from_iterable(batch.values()))
        self._batches.observe(len(rows))
        outcome = await asyncio.wrap_future(self.thread.submit(_results, scorer, rows))
        for job, part in batch.items():
            if isinstance(outcome, Refusal):
                if len(batch) > 1:  # one request may be to blame
                    await self._answer(scorer, {job: part})
                elif not job.answer.done():
                    job.answer.set_exception(outcome)
                continue
            job.results += islice(outcome, len(part))
            if not job.waiting and not job.answer.done():  # it is done if its client has gone
                job.answer.set_result(job.results)


def _results(scorer: Scorer, rows: Sequence[Row]) -> Iterator[Result] | Refusal:
    """Return an iterator of the rows' results, or a `Refusal` if scoring them fails."""
    try:
        return iter(scorer.table_of(rows).to_dicts())
    except BaseException as error:  # a panic in polars or tokenizers is not an Exception
        return failure(error)


class Service:
    """A model that many requests share.

    One long text can take seconds, so small and large requests each have a queue and a thread.

    Attributes:
        model: What answers the next request.
        queues: That of the small requests, and that of the large ones.
        draining: Whether load balancers should send no more.
    """

    def __init__(self, model: Model, limits: Limits) -> None:
        self.limits = limits
        self.metrics = Metrics()
        self.queues = queues = [_Queue(limits, self.metrics.batches) for _ in range(2)]
        self.draining = False
        self.metrics.queued.set_function(lambda: sum(queue.n_texts() for queue in queues))
        self.use(model)

    def use(self, model: Model) -> None:
        """Answer with this model from now on."""
        self.metrics.describe(model)
        self.model = model

    def close(self) -> None:
        """End the scoring threads, once they have finished their batches, and drop the model."""
        for queue in self.queues:
            queue.thread.shutdown(cancel_futures=True)
        vars(self).pop("model", None)  # FastAPI caches the routes, so this outlives the server

    async def score(
        self, request: Request, given: list[Row], explain: bool = False, parts: Sequence[str] = ()
    ) -> list[Result]:
        """Return the results of a request's rows and then of any `parts`, or raise a `Refusal`.

        Args:
            request: What they came in.
            given: Its rows. The metrics count only these, since parts would distort the share
                flagged.
            explain: Add the values of `Scorer.explain`.
            parts: Pieces of the first text, to read alone.
        """
        model: Model = request.state.model
        self._check(given, explain)
        rows = given + variants(given[0], parts) if parts else given
        tokens = model.tokens(rows)
        size = sum(tokens) * (_EXPLAINING_COST if explain else 1)
        queue = self.queues[size > _SMALL_TOKENS]

        async def further(rows: list[Row]) -> list[Result]:
            return await queue.wait_for(request, rows, model.tokens(rows), begun=True)

        queue.admit(request, len(rows), size * model.token_seconds)
        try:
            results = await queue.wait_for(request, rows, tokens)
            self.metrics.count(model, results[: len(given)])
            if explain:
                for row, result in zip(rows, results, strict=True):
                    result |= await reason(model.scorer, row, result, further)
            return results
        finally:
            del queue.accepted[request]

    def _check(self, rows: list[Row], explain: bool) -> None:
        """Refuse rows that are past the limits. Fewer are allowed if they are to `explain`."""
        limits = self.limits
        most = max(limits.max_texts // _EXPLAINING_COST, 1) if explain else limits.max_texts
        if len(rows) > most:
            why = f", with each text to explain counted as {_EXPLAINING_COST}" if explain else ""
            raise Refusal(
                400,
                f"The request has {len(rows):,} texts, and the limit is {most:,} (the server's "
                f"--max_texts{why}). Send them in several requests.",
                "too_many_texts",
            )
        for position, row in enumerate(rows):
            if (longest := max(map(len, row))) > limits.max_characters:
                raise Refusal(
                    400,
                    f"The {'text' if len(row[0]) == longest else 'context'} at position {position} "
                    f"has {longest:,} characters, and the limit is {limits.max_characters:,} (the "
                    "server's --max_characters).",
                    "text_too_long",
                )


class Metrics(SimpleNamespace):
    """One server's Prometheus metrics, which metrics.yaml describes, in a registry of their own.

    Each is an attribute. No label's value comes from a request.
    """

    def __init__(self) -> None:
        self.registry = prometheus_client.CollectorRegistry()
        prometheus_client.ProcessCollector(registry=self.registry)
        entries = yaml.safe_load(Path(__file__).with_name("metrics.yaml").read_bytes())
        for name, entry in entries.items():
            kind = getattr(prometheus_client, entry.pop("kind"))
            setattr(self, name, kind(**entry, registry=self.registry))
        for outcome in ("ok", "failed"):
            self.reloads.labels(outcome)  # from zero, so that a rate counts the first

    def describe(self, model: Model) -> None:
        """Show a new model's id and thresholds, and start the shares flagged again."""
        self._totals: dict[str | None, int] = defaultdict(int)  # flags by decision; None: texts
        self.info.info({"model": model.id, "version": __version__, "backend": model.scorer.backend})
        self.share.clear()
        self.threshold.clear()
        for name, threshold in model.scorer.thresholds.items():
            if can_flag(threshold):
                self.threshold.labels(name).set(threshold)
                self.flagged.labels(name)

    def count(self, model: Model, results: Sequence[Result]) -> None:
        """Count some texts, and their probabilities, flags and actions."""
        totals = self._totals
        for result in results:
            totals[None] += 1
            self.texts.inc()
            if "action" in result:
                self.actions.labels(result["action"]).inc()
            for name in model.scorer.decisions:
                self.probability.labels(name).observe(result[dotted(name, "probability")])
                if (flagged := result[dotted(name, "flagged")]) is not None:
                    totals[name] += flagged
                    self.flagged.labels(name).inc(flagged)
                    self.share.labels(name).set(totals[name] / totals[None])
