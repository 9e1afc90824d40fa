"""The three APIs that score texts: the server's own, OpenAI's moderations, and Perspective's.

Each has its request, its route, and its reply. `error_body` words a refusal as each does.

A `Result` is one text's row of `Scorer.table`, as a dict. OpenAI calls what it scores categories,
and Perspective calls them attributes. Each is answered by one of the model's decisions.
"""

import json
import math
import uuid
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from typing import Annotated, Any, Literal, TypeVar

from fastapi import APIRouter, Body, Request, Response
from pydantic import AliasChoices, BaseModel, BeforeValidator, Discriminator, Field, Tag
from pydantic.alias_generators import to_camel

from marginal_abuse.errors import listed
from marginal_abuse.serving.explanations import Result, variants
from marginal_abuse.serving.web.service import EXAMPLE, Refusal, Service, busy
from marginal_abuse.serving.web.settings import PROTOCOLS
from marginal_abuse.tasks import dotted
from marginal_abuse.text import SENTENCE

SCORE = "/score"
MODERATIONS = "/v1/moderations"
ANALYZE = "/v1alpha1/comments:analyze"
_UNDETERMINED = ["und"]  # the language code for "not known": no language is detected here
_JSON_TYPES = {float: "number", int: "integer", str: "string"}

_Span = tuple[int, int]
_Item = TypeVar("_Item")
_List = Annotated[list[_Item], Field(fail_fast=True)]  # or each bad item would cost an error
_Cells = _List[str | None]
Contexts = Annotated[
    Annotated[_Cells, Tag("(list)")] | Annotated[dict[str, _Cells], Tag("(columns)")],
    Discriminator(lambda given: "(columns)" if isinstance(given, dict) else "(list)"),
    Field(
        description="For a model that reads a context: each context column's name, with a value "
        "for each text. With one such column, the list of its values will do."
    ),
]


def _reply(content: Any) -> Response:
    """Return JSON in ASCII, so that half an emoji in an echoed value is still valid."""
    return Response(json.dumps(content), media_type="application/json")


def error_body(path: str, refusal: Refusal) -> dict[str, Any]:
    """Return the JSON body of a refusal, in the shape of the API that a URL's `path` belongs to.

    OpenAI's has an `error` with `message`, `type`, `param` and `code`. Perspective's has an `error`
    with `code`, `message`, `status` and perhaps `details`. The server's own has only `detail`.
    """
    status = refusal.status
    message = refusal.message
    version = path.removeprefix("/").partition("/")[0]
    if version == "v1":
        kind = "rate_limit_error" if status == 429 else "invalid_request_error"
        kind = "server_error" if status >= 500 else kind
        return {"error": {"message": message, "type": kind, "param": None, "code": refusal.code}}
    if version != "v1alpha1":
        return {"detail": message}
    name = PROTOCOLS["google_statuses"].get(status, "INVALID_ARGUMENT")
    error = {"code": status, "message": message, "status": name}
    if details := PROTOCOLS["google_details"].get(refusal.code):
        error["details"] = [details]
    return {"error": error}


def _post(router: APIRouter, path: str, summary: str, **shown: Any) -> Callable[..., object]:
    """Return the decorator that adds a POST route at `path`.

    The API page shows its `summary`, and what is `shown` of its reply: an `example` and perhaps a
    `schema`.
    """
    refused = {"application/json": {"example": error_body(path, busy())}}
    return router.post(
        path,
        summary=summary,
        responses={
            200: {"content": {"application/json": shown}},
            "4XX": {"description": "Refused", "content": refused},
        },
    )


# The server's own API


class ScoreRequest(BaseModel, extra="forbid"):
    texts: _List[str]
    contexts: Contexts | None = None
    explain: bool = False


def add_score(router: APIRouter, service: Service) -> None:
    """Add the route that gives the columns of the `score` command, as JSON."""
    example: dict[str, Any] = {"texts": [EXAMPLE]}
    if contexts := service.no_context(1):
        example["contexts"] = contexts
    results = {"results": [service.sample]}

    @_post(router, SCORE, "Score texts", example=results, schema=_schema(service.sample))
    async def score(
        body: Annotated[ScoreRequest, Body(examples=[example])], request: Request
    ) -> Response:
        """One result for each text, in order.

        `probability` is the calibrated chance that the raters' majority would say yes. `flagged`
        is whether it reaches the threshold, or null if the model has no threshold. `score` is the
        model's own score, before calibration. If the model has actions, `action` is the first that
        applies, or `allow`.

        With `explain`, a flagged text's `reason` has up to three words whose removal lowers its
        probability most, and `reason_spans` has their `start` and `end` in code points.
        """
        rows = service.rows(body.texts, body.contexts, body.explain)
        return _reply({"results": await service.score(request, rows, body.explain)})


def _schema(sample: Result) -> dict[str, Any]:
    """Return the JSON schema of the reply to /score, whose results have the keys of `sample`."""
    columns = {}
    for name, value in sample.items():
        kind = _JSON_TYPES.get(type(value), "boolean")  # a flag is None if it has no threshold
        columns[name] = {"type": [kind, "null"] if name.endswith("flagged") else kind}
    result = {"type": "object", "properties": columns, "required": list(sample)}
    return {"type": "object", "properties": {"results": {"type": "array", "items": result}}}


# OpenAI's moderations


class Part(BaseModel):
    type: str = Field(description="Only `text` is accepted.")
    text: str | None = None


def _form(given: Any) -> str:
    """Return the form that `input` takes, `(text)`, `(texts)` or `(parts)`, for errors to name."""
    if not isinstance(given, list):
        return "(text)"
    return "(parts)" if given and isinstance(given[0], dict) else "(texts)"


class ModerationRequest(BaseModel):
    input: Annotated[
        Annotated[str, Tag("(text)")]
        | Annotated[_List[str], Tag("(texts)")]
        | Annotated[_List[Part], Tag("(parts)")],
        Discriminator(_form),
    ]
    model: str | None = Field(None, description="Ignored: the server has one model.")
    # OpenAI's other fields are ignored, so a slip in this name would go unnoticed.
    contexts: Contexts | None = Field(None, validation_alias=AliasChoices("contexts", "context"))

    def texts(self) -> list[str]:
        """Return the texts to score: each string by itself, and typed parts as one message."""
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


def why_no_moderations(
    categories: Mapping[str, str], thresholds: Mapping[str, float | None]
) -> str | None:
    """Return None if moderations can flag texts, or else a message that says why they cannot.

    A null flag would pass for "harmless". `categories` names the decision behind each category, and
    `thresholds` has each decision's threshold, if any.
    """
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


def add_moderations(router: APIRouter, service: Service, categories: Mapping[str, str]) -> None:
    """Add OpenAI's route. `categories` names the decision that answers as each category."""
    example_reply = _moderations([service.sample], categories)

    @_post(router, MODERATIONS, "Moderate texts, as OpenAI's API does", example=example_reply)
    async def moderations(
        body: Annotated[ModerationRequest, Body(examples=[{"input": EXAMPLE}])], request: Request
    ) -> Response:
        """Categories that the model was not trained on are left out."""
        if reason := why_no_moderations(categories, service.scorer.thresholds):
            raise Refusal(400, f"This server is not set up for moderations. {reason}")
        texts = body.texts()
        contexts = service.no_context(len(texts)) if body.contexts is None else body.contexts
        results = await service.score(request, service.rows(texts, contexts))
        return _reply(_moderations(results, categories))


def _moderations(results: list[Result], categories: Mapping[str, str]) -> dict[str, Any]:
    """Return OpenAI's reply: an `id`, the `model`, and `results` with an entry for each text.

    An entry's `flagged` says whether any category is. Its `categories` (the flags),
    `category_scores` (the probabilities) and `category_applied_input_types` are keyed by category.
    """
    moderated = []
    for result in results:
        flags, scores = (
            {name: result[dotted(decision, column)] for name, decision in categories.items()}
            for column in ("flagged", "probability")
        )
        moderated.append(
            {
                "flagged": any(flags.values()),
                "categories": flags,
                "category_scores": scores,
                "category_applied_input_types": {name: ["text"] for name in categories},
            }
        )
    return {"id": f"modr-{uuid.uuid4().hex}", "model": "marginal-abuse", "results": moderated}


# Perspective


_OneOrMore = Annotated[_List[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


class _Message(BaseModel, alias_generator=to_camel, populate_by_name=True):
    """Google's APIs take a field's name in camel case or with underscores."""


class TextEntry(_Message):
    text: str = ""
    type: Literal["PLAIN_TEXT", "TEXT_TYPE_UNSPECIFIED"] | None = None


class ArticleAndParentComment(_Message):
    article: TextEntry = TextEntry()
    parent_comment: TextEntry = TextEntry()


class Context(_Message, extra="forbid"):
    entries: _List[TextEntry] = []
    article_and_parent_comment: ArticleAndParentComment | None = None

    def texts(self) -> list[str]:
        """Return the context's texts in order, from either of its two forms."""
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
    languages: _OneOrMore | None = None
    client_token: str | None = None
    drop_unsupported_attributes: bool | None = None
    span_annotations: bool | None = None


def add_analyze(router: APIRouter, service: Service, attributes: Mapping[str, str]) -> None:
    """Add Perspective's routes. `attributes` names the decision that answers as each attribute."""
    example = {"comment": {"text": EXAMPLE}, "requestedAttributes": {a: {} for a in attributes}}
    example_reply = _analysis(
        AnalyzeRequest.model_validate(example), service.sample, {}, attributes
    )
    offer = f"This server scores {listed(attributes, 30) or 'nothing'}; --attributes sets that."

    @_post(router, ANALYZE, "Analyse a comment, as the Perspective API does", example=example_reply)
    async def analyze(
        body: Annotated[AnalyzeRequest, Body(examples=[example])], request: Request
    ) -> Response:
        """An attribute that the model was not trained on is refused, and never given a score."""
        if not body.comment.text:
            raise Refusal(400, "Comment must be non-empty.", "empty_text")
        if not body.requested_attributes:
            raise Refusal(400, f"requestedAttributes must name an attribute. {offer}")
        unknown = [name for name in body.requested_attributes if name not in attributes]
        if unknown and not body.drop_unsupported_attributes:
            raise Refusal(400, f"The model has no score for {listed(unknown)}. {offer}")
        contexts = _contexts((body.context or Context()).texts(), service.scorer.context)
        text = body.comment.text
        (row,) = service.rows([text], contexts)
        (result,) = await service.score(request, [row])
        spans = _sentences(text, service.limits.max_texts) if body.span_annotations else []
        parts = await service.wait_for(request, variants(row, [text[a:b] for a, b in spans]))
        return _reply(_analysis(body, result, dict(zip(spans, parts, strict=True)), attributes))

    @router.get("/$discovery/rest", include_in_schema=False)
    async def discovery(request: Request) -> Response:
        root = str(request.base_url)
        return _reply(PROTOCOLS["google_discovery"] | {"rootUrl": root, "baseUrl": root})


def _contexts(entries: Sequence[str], columns: Sequence[str]) -> dict[str, list[str]] | None:
    """Return a request's context `entries` as `{column: [text]}`, or None with no `columns`.

    The model's context columns take an entry each, in order. The last takes any further ones, a
    line each.
    """
    if not columns:
        return None
    last = len(columns) - 1
    cells = [*entries[:last], "\n".join(filter(None, entries[last:]))]
    return {name: [cell] for name, cell in zip_longest(columns, cells, fillvalue="")}


def _sentences(text: str, most: int) -> list[_Span]:
    """Return where each sentence starts and ends. Past `most`, neighbours share a span."""
    spans = [sentence.span() for sentence in SENTENCE.finditer(text)]
    step = math.ceil(len(spans) / most) or 1
    return [(spans[k][0], spans[k : k + step][-1][1]) for k in range(0, len(spans), step)]


def _analysis(
    body: AnalyzeRequest, result: Result, parts: dict[_Span, Result], attributes: Mapping[str, str]
) -> dict[str, Any]:
    """Return Perspective's reply to the request `body`, from its text's `result`.

    It has `attributeScores`, `languages`, `detectedLanguages` and `clientToken`, less any that is
    empty. An attribute has the text's probability in `summaryScore`, and those of its `parts` in
    `spanScores`. With no parts, the one span is the whole text. Nothing below the attribute's
    `scoreThreshold` is given.
    """
    text = body.comment.text

    def units(position: int) -> int:
        """Return a position in the text in UTF-16 code units, as Perspective counts."""
        return len(text[:position].encode("utf-16-le", "surrogatepass")) // 2

    def score(value: float) -> dict[str, Any]:
        return {"value": value, "type": "PROBABILITY"}

    scores = {}
    for name, asked in body.requested_attributes.items():
        if name in attributes:
            column = dotted(attributes[name], "probability")
            least = (asked and asked.score_threshold) or 0
            spans = [
                {"begin": units(begin), "end": units(end), "score": score(part[column])}
                for (begin, end), part in (parts or {(0, len(text)): result}).items()
                if part[column] >= least
            ]
            if result[column] >= least:
                scores[name] = {"spanScores": spans, "summaryScore": score(result[column])}
    analysis = {
        "attributeScores": scores,
        "languages": body.languages or _UNDETERMINED,
        "detectedLanguages": _UNDETERMINED,
        "clientToken": body.client_token,
    }
    return {name: value for name, value in analysis.items() if value}  # Google omits what is empty
