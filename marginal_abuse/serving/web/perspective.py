"""`POST /v1alpha1/comments:analyze`, in the shapes of the Perspective API."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Request, Response
from pydantic import BaseModel, BeforeValidator, Field
from pydantic.alias_generators import to_camel

from marginal_abuse.errors import listed
from marginal_abuse.serving.web.batcher import Result, busy
from marginal_abuse.serving.web.limits import Refusal
from marginal_abuse.serving.web.service import EXAMPLE, Service, Texts, documented, reply
from marginal_abuse.tasks import dotted

PATH, DISCOVERY = "/v1alpha1/comments:analyze", "/$discovery/rest"
_UNDETERMINED = ["und"]  # the language code for "not known": no language is detected here
_ERROR_TYPES = {"empty_text": "COMMENT_EMPTY", "text_too_long": "COMMENT_TOO_LONG"}
_STATUSES = {
    401: "UNAUTHENTICATED",
    404: "NOT_FOUND",
    408: "DEADLINE_EXCEEDED",
    429: "RESOURCE_EXHAUSTED",
    500: "INTERNAL",
    503: "UNAVAILABLE",
}


class _Message(BaseModel, alias_generator=to_camel, populate_by_name=True):
    """Google's APIs take a field's name in camel case or with underscores."""


class TextEntry(_Message):
    text: str = ""
    type: Literal["PLAIN_TEXT", "TEXT_TYPE_UNSPECIFIED"] | None = None


class ArticleAndParentComment(_Message):
    article: TextEntry = TextEntry()
    parent_comment: TextEntry = TextEntry()


class Context(_Message, extra="forbid"):
    entries: Annotated[list[TextEntry], Field(fail_fast=True)] = []
    article_and_parent_comment: ArticleAndParentComment | None = None

    def texts(self) -> list[str]:
        if not (pair := self.article_and_parent_comment):
            return [entry.text for entry in self.entries]
        if self.entries:
            raise Refusal(400, "Give `context` either entries or articleAndParentComment.")
        return [pair.article.text, pair.parent_comment.text]


class AttributeParameters(_Message):
    score_type: Literal["PROBABILITY", "SCORE_TYPE_UNSPECIFIED"] | None = None
    score_threshold: float | None = Field(None, allow_inf_nan=False)


class AnalyzeRequest(_Message):
    comment: TextEntry = TextEntry()
    requested_attributes: dict[str, AttributeParameters | None]
    context: Context | None = None
    languages: Annotated[Texts | None, BeforeValidator(lambda v: [v] if type(v) is str else v)] = (
        None
    )
    client_token: str | None = None
    drop_unsupported_attributes: bool | None = None


def error(refusal: Refusal) -> dict[str, Any]:
    status = _STATUSES.get(refusal.status, "INVALID_ARGUMENT")
    content: dict[str, Any] = {"code": refusal.status, "message": refusal.message, "status": status}
    if kind := _ERROR_TYPES.get(refusal.code or ""):
        address = "type.googleapis.com/google.commentanalyzer.v1alpha1.Error"
        content["details"] = [{"@type": address, "errorType": kind}]
    return {"error": content}


def routes(service: Service, attributes: Mapping[str, str]) -> APIRouter:
    router = APIRouter()
    example = {"comment": {"text": EXAMPLE}, "requestedAttributes": {a: {} for a in attributes}}
    sample = service.sample.to_dicts()[0]
    shown = _analysis(AnalyzeRequest.model_validate(example), sample, attributes)

    @router.post(
        PATH,
        summary="Analyse a comment, as the Perspective API does",
        responses=documented(shown, error(busy())),
    )
    async def analyze(
        body: Annotated[AnalyzeRequest, Body(examples=[example])], request: Request
    ) -> Response:
        """An attribute that the model was not trained on is refused, and never given a score."""
        _check(body, attributes)
        contexts = _contexts((body.context or Context()).texts(), service.scorer.context)
        (result,) = await service.score(request, [body.comment.text], contexts)
        return reply(_analysis(body, result, attributes))

    @router.get(DISCOVERY, include_in_schema=False)
    async def discovery(request: Request) -> Response:
        return reply(_discovery_document(str(request.base_url)))

    return router


def _check(body: AnalyzeRequest, attributes: Mapping[str, str]) -> None:
    offer = f"This server scores {listed(attributes, 30) or 'nothing'}; --attributes sets that."
    if not body.comment.text:
        raise Refusal(400, "Comment must be non-empty.", "empty_text")
    if not body.requested_attributes:
        raise Refusal(400, f"requestedAttributes must name an attribute. {offer}")
    unknown = [name for name in body.requested_attributes if name not in attributes]
    if unknown and not body.drop_unsupported_attributes:
        raise Refusal(400, f"The model has no score for {listed(unknown)}. {offer}")


def _contexts(entries: Sequence[str], columns: Sequence[str]) -> dict[str, list[str]] | None:
    """One entry for each column, in order. The last column takes any further ones, a line each."""
    if not columns:
        return None
    last = len(columns) - 1
    cells = [*entries, *[""] * last][:last]
    cells.append("\n".join(filter(None, entries[last:])))
    return {name: [cell] for name, cell in zip(columns, cells, strict=True)}


def _analysis(
    body: AnalyzeRequest, result: Result, attributes: Mapping[str, str]
) -> dict[str, Any]:
    end = len(body.comment.text.encode("utf-16-le", "surrogatepass")) // 2  # spans count in UTF-16
    scores = {}
    for name, asked in body.requested_attributes.items():
        if name in attributes:
            value = result[dotted(attributes[name], "probability")]
            if value >= ((asked and asked.score_threshold) or 0):
                score = {"value": value, "type": "PROBABILITY"}
                spans = [{"begin": 0, "end": end, "score": score}]
                scores[name] = {"spanScores": spans, "summaryScore": score}
    return {
        **({"attributeScores": scores} if scores else {}),  # Google's JSON omits what is empty
        "languages": body.languages or _UNDETERMINED,
        "detectedLanguages": _UNDETERMINED,
        **({"clientToken": body.client_token} if body.client_token else {}),
    }


def _discovery_document(root: str) -> dict[str, Any]:
    """What Google's client libraries read to learn a service's methods."""
    method = {
        "id": "commentanalyzer.comments.analyze",
        "path": PATH.removeprefix("/"),
        "httpMethod": "POST",
        "parameters": {},
        "parameterOrder": [],
        "request": {"$ref": "Request"},
        "response": {"$ref": "Response"},
    }
    return {
        "kind": "discovery#restDescription",
        "discoveryVersion": "v1",
        "name": "commentanalyzer",
        "version": "v1alpha1",
        "rootUrl": root,
        "baseUrl": root,
        "servicePath": "",
        "parameters": {"key": {"type": "string", "location": "query"}},
        "resources": {"comments": {"methods": {"analyze": method}}},
        "schemas": {name: {"type": "object", "properties": {}} for name in ("Request", "Response")},
    }
