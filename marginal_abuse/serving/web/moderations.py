"""`POST /v1/moderations`, in the shapes of OpenAI's API."""

import uuid
from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import APIRouter, Body, Request, Response
from pydantic import AliasChoices, BaseModel, Discriminator, Field, Tag

from marginal_abuse.errors import listed
from marginal_abuse.serving.web.batcher import Result, busy
from marginal_abuse.serving.web.limits import Refusal
from marginal_abuse.serving.web.service import EXAMPLE, Contexts, Service, Texts, documented, reply
from marginal_abuse.tasks import dotted

PATH = "/v1/moderations"
_MODEL = "marginal-abuse"


class Part(BaseModel):
    type: str = Field(description="Only `text` is accepted.")
    text: str | None = None


def _form(given: Any) -> str:
    if not isinstance(given, list):
        return "(text)"
    return "(parts)" if given and isinstance(given[0], dict) else "(texts)"


class ModerationRequest(BaseModel):
    input: Annotated[
        Annotated[str, Tag("(text)")]
        | Annotated[Texts, Tag("(texts)")]
        | Annotated[list[Part], Field(fail_fast=True), Tag("(parts)")],
        Discriminator(_form),
    ]
    model: str | None = Field(None, description="Ignored: the server has one model.")
    # OpenAI's other fields are ignored, so a slip in this name would go unnoticed.
    contexts: Contexts | None = Field(None, validation_alias=AliasChoices("contexts", "context"))

    def texts(self) -> list[str]:
        """Each string is a text of its own, while typed parts make up one message."""
        if isinstance(self.input, str):
            return [self.input]
        if not (parts := [part for part in self.input if isinstance(part, Part)]):
            return [*map(str, self.input)]
        if any(part.type != "text" or part.text is None for part in parts):
            raise Refusal(
                400,
                'This model reads no images. Each part of `input` must be {"type": "text", '
                '"text": "..."}.',
                "unsupported_input",
            )
        return ["\n".join(part.text or "" for part in parts)]


def error(refusal: Refusal) -> dict[str, Any]:
    kind = "rate_limit_error" if refusal.status == 429 else "invalid_request_error"
    kind = "server_error" if refusal.status >= 500 else kind
    return {
        "error": {"message": refusal.message, "type": kind, "param": None, "code": refusal.code}
    }


def obstacle(categories: Mapping[str, str], thresholds: Mapping[str, float | None]) -> str | None:
    """Why `flagged` cannot be given. A null there would pass for "harmless"."""
    if not categories:
        return "None of the model's decisions answers as a category. --categories chooses them."
    lacking = [name for name, decision in categories.items() if thresholds[decision] is None]
    if len(lacking) == len(categories):
        return "The model has no threshold, so it cannot flag texts. --threshold sets one."
    if lacking:
        return (
            f"The model has no threshold for {listed(lacking, 30)}, so such texts would pass as "
            f"harmless. Set one, as in --threshold '{{{categories[lacking[0]]}: 0.5}}', or name "
            "only the other categories in --categories."
        )
    return None


def routes(service: Service, categories: Mapping[str, str]) -> APIRouter:
    router = APIRouter()

    def answer(results: list[Result]) -> dict[str, Any]:
        moderated = [_moderation(result, categories) for result in results]
        return {"id": f"modr-{uuid.uuid4().hex}", "model": _MODEL, "results": moderated}

    @router.post(
        PATH,
        summary="Moderate texts, as OpenAI's API does",
        responses=documented(answer(service.sample.to_dicts()), error(busy())),
    )
    async def moderations(
        body: Annotated[ModerationRequest, Body(examples=[{"input": EXAMPLE}])], request: Request
    ) -> Response:
        """Categories that the model was not trained on are left out."""
        if reason := obstacle(categories, service.scorer.thresholds):
            raise Refusal(400, f"This server is not set up for moderations. {reason}")
        texts = body.texts()
        contexts = service.no_context(len(texts)) if body.contexts is None else body.contexts
        return reply(answer(await service.score(request, texts, contexts)))

    return router


def _moderation(result: Result, categories: Mapping[str, str]) -> dict[str, Any]:
    flags, scores = (
        {name: result[dotted(decision, column)] for name, decision in categories.items()}
        for column in ("flagged", "probability")
    )
    return {
        "flagged": any(flags.values()),
        "categories": flags,
        "category_scores": scores,
        "category_applied_input_types": {name: ["text"] for name in categories},
    }
