"""What the three APIs share: from a request's texts to the rows of `Scorer.table`."""

import asyncio
import json
from collections.abc import Sequence
from typing import Annotated, Any

from fastapi import Request, Response
from pydantic import Discriminator, Field, Tag

from marginal_abuse.errors import UserError
from marginal_abuse.serving.scorer import Scorer, context_cells
from marginal_abuse.serving.web.batcher import Batcher, Result, Row
from marginal_abuse.serving.web.limits import Limits, Refusal
from marginal_abuse.serving.web.metrics import Metrics

CLIENT_GONE = 499  # as nginx counts it; nobody reads the reply
EXAMPLE = "What a thoughtful comment."

Texts = Annotated[list[str], Field(fail_fast=True)]
_Cells = Annotated[list[str | None], Field(fail_fast=True)]
Contexts = Annotated[
    Annotated[_Cells, Tag("(list)")] | Annotated[dict[str, _Cells], Tag("(columns)")],
    Discriminator(lambda given: "(columns)" if isinstance(given, dict) else "(list)"),
    Field(
        description="For a model that reads a context: each context column's name, with a value "
        "for each text. With one such column, the list of its values will do."
    ),
]


class Service:
    """A scorer that many requests share.

    Attributes:
        sample: The result for `EXAMPLE`, which the API page shows.
    """

    def __init__(self, scorer: Scorer, limits: Limits) -> None:
        self.scorer, self.limits, self.metrics = scorer, limits, Metrics(scorer)
        self.sample = scorer.table([EXAMPLE], self.no_context(1))  # this warms the model up, too
        self._batcher = Batcher(self._score_rows, 2 * scorer.batch_size, limits.max_queue)
        self.metrics.queued.set_function(lambda: self._batcher.queued)

    def close(self) -> None:
        """Let go of the model. FastAPI caches the routes, so they and this object outlive it."""
        self._batcher.close()
        del self.scorer

    def no_context(self, n_texts: int) -> dict[str, list[str]] | None:
        """Contexts that say that the texts have none."""
        return {name: [""] * n_texts for name in self.scorer.context} or None

    async def score(self, request: Request, texts: Sequence[str], contexts: Any) -> list[Result]:
        """Each text's result. The work is dropped if the client goes or the time runs out."""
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
        texts, *cells = zip(*rows, strict=True)
        contexts = dict(zip(self.scorer.context, cells, strict=True)) or None
        results = self.scorer.table(texts, contexts).to_dicts()
        self.metrics.count(results)
        return results


def reply(content: Any, status: int = 200) -> Response:
    """JSON in ASCII, so that half an emoji in an echoed value is still valid."""
    return Response(json.dumps(content), status, media_type="application/json")


def documented(example: Any, refusal: Any, schema: Any = None) -> dict[int | str, dict[str, Any]]:
    """A route's replies, for the API page."""
    shown = {"example": example} | ({"schema": schema} if schema else {})
    errors = {"description": "Refused", "content": {"application/json": {"example": refusal}}}
    return {200: {"content": {"application/json": shown}}, "4XX": errors}
