"""`POST /score`: the columns of the `score` command, as JSON."""

from typing import Annotated, Any

import polars as pl
from fastapi import APIRouter, Body, Request, Response
from pydantic import BaseModel

from marginal_abuse.serving.web.batcher import busy
from marginal_abuse.serving.web.limits import Refusal
from marginal_abuse.serving.web.service import EXAMPLE, Contexts, Service, Texts, documented, reply

PATH = "/score"
_JSON_TYPES = {
    pl.Float64: "number",
    pl.Int64: "integer",
    pl.Boolean: "boolean",
    pl.String: "string",
}


class ScoreRequest(BaseModel, extra="forbid"):
    texts: Texts
    contexts: Contexts | None = None


def error(refusal: Refusal) -> dict[str, Any]:
    return {"detail": refusal.message}


def routes(service: Service) -> APIRouter:
    router, contexts = APIRouter(), service.no_context(1)
    example = {"texts": [EXAMPLE]} | ({"contexts": contexts} if contexts else {})
    results = {"results": service.sample.to_dicts()}

    @router.post(
        PATH,
        summary="Score texts",
        responses=documented(results, error(busy()), _schema(service.sample)),
    )
    async def score(
        body: Annotated[ScoreRequest, Body(examples=[example])], request: Request
    ) -> Response:
        """One result for each text, in order.

        `probability` is the calibrated chance that the raters' majority would say yes. `flagged`
        is whether it reaches the threshold, or null if the model has no threshold. `score` is the
        model's own score, before calibration.
        """
        return reply({"results": await service.score(request, body.texts, body.contexts)})

    return router


def _schema(sample: pl.DataFrame) -> dict[str, Any]:
    """The columns depend on the bundle's questions."""
    columns = {
        name: {"type": [own, "null"] if name.endswith("flagged") else own}
        for name, dtype in sample.schema.items()
        for own in [_JSON_TYPES[dtype.base_type()]]
    }
    result = {"type": "object", "properties": columns, "required": sample.columns}
    return {"type": "object", "properties": {"results": {"type": "array", "items": result}}}
