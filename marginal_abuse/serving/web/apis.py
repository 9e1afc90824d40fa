"""The APIs that score texts: our own, OpenAI's, Perspective's and text-embeddings-inference's.

Each has its request, its route, and its reply. `error_body` words a refusal as each does.

A `Result` is one text's row of `Scorer.table`, as a dict. OpenAI calls what it scores categories,
and Perspective calls them attributes. Each is answered by one of the model's decisions.
"""

import json
import math
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal, TypeVar

import pyjson5
from fastapi import APIRouter, Body, Request, Response
from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    model_validator,
)
from pydantic.alias_generators import to_camel

from marginal_abuse.errors import listed
from marginal_abuse.serving.explanations import Result, logit
from marginal_abuse.serving.scorer import as_rows
from marginal_abuse.serving.web.service import EXAMPLE, Model, Refusal, Service, busy
from marginal_abuse.serving.web.settings import PROTOCOLS
from marginal_abuse.tasks import dotted
from marginal_abuse.text import SENTENCE

SCORE = "/score"
MODERATIONS = "/v1/moderations"
ANALYZE = "/v1alpha1/comments:analyze"
PREDICT = "/predict"
_UNDETERMINED = ["und"]  # the language code for "not known": no language is detected here
_JSON_TYPES = {float: "number", int: "integer", str: "string"}

Json = dict[str, Any]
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


def _form(given: Any) -> str:
    """Return the form of an input, `(text)`, `(texts)` or `(parts)`, for errors to name."""
    if not isinstance(given, list):
        return "(text)"
    return "(parts)" if given and isinstance(given[0], dict | list) else "(texts)"


_Input = Annotated[
    Annotated[str, Tag("(text)")]
    | Annotated[_List[str], Tag("(texts)")]
    | Annotated[_List[_Item], Tag("(parts)")],
    Discriminator(_form),
]


def _parsed(body: bytes, json5: bool = False) -> Any:
    """Return the value in a body of JSON or, if allowed, of JSON5, where keys need no quotes."""
    try:
        return json.loads(body)
    except json.JSONDecodeError as error:
        if json5:
            with suppress(ValueError, RecursionError, pyjson5.Json5Exception):
                return pyjson5.decode(body.decode())
        message = f"The body is not valid JSON: {error.msg.lower()} (character {error.pos:,})."
    except (ValueError, RecursionError):
        message = "The body is not JSON in UTF-8, or it is nested too deeply."
    raise Refusal(400, message, "invalid_json")


# The guard has FastAPI hand each body over as bytes, for one of these to parse.
_JSON = BeforeValidator(_parsed)
_JSON5 = BeforeValidator(partial(_parsed, json5=True))


def _reply(content: Any) -> Response:
    """Return JSON in ASCII, so that half an emoji in an echoed value is still valid."""
    return Response(json.dumps(content), media_type="application/json")


def error_body(path: str, refusal: Refusal) -> Json:
    """Return the JSON body of a refusal, in the shape of the API that a URL's `path` belongs to.

    OpenAI's has an `error` with `message`, `type`, `param` and `code`. Perspective's has an `error`
    with `code`, `message`, `status` and perhaps `details`. That of /predict has `error` and
    `error_type`, and the server's own only `detail`.
    """
    status = refusal.status
    message = refusal.message
    version = path.removeprefix("/").partition("/")[0]
    if version == "v1":
        kind = "rate_limit_error" if status == 429 else "invalid_request_error"
        kind = "server_error" if status >= 500 else kind
        return {"error": {"message": message, "type": kind, "param": None, "code": refusal.code}}
    if path.startswith(PREDICT):
        return {"error": message, "error_type": PROTOCOLS["tei_errors"].get(status, "Validation")}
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


def _example_contexts(model: Model) -> Json:
    """Return the `contexts` field that an example of one text needs, if the model reads any."""
    columns = model.scorer.context
    return {"contexts": {name: [""] for name in columns}} if columns else {}


# The server's own API


class ScoreRequest(BaseModel, extra="forbid"):
    texts: _List[str]
    contexts: Contexts | None = None
    explain: bool = False


def add_score(router: APIRouter, service: Service) -> None:
    """Add the route that gives the columns of the `score` command, as JSON."""
    example = {"texts": [EXAMPLE], **_example_contexts(service.model)}
    sample = service.model.sample
    reply = {"model": service.model.id, "results": [sample]}

    @_post(router, SCORE, "Score texts", example=reply, schema=_schema(sample))
    async def score(
        body: Annotated[ScoreRequest, _JSON, Body(examples=[example])], request: Request
    ) -> Response:
        """One result for each text, in order, and the id of the `model` that gave them.

        `probability` is the calibrated chance that the raters' majority would say yes. `flagged`
        is whether it reaches the threshold, or null if the model has no threshold. `score` is the
        model's own score, before calibration. If the model has actions, `action` is the first that
        applies, or `allow`.

        With `explain`, a flagged text's `reason` has up to three words whose removal lowers its
        probability most, and `reason_spans` has their `start` and `end` in code points.
        """
        model = request.state.model
        rows = as_rows(body.texts, body.contexts, model.scorer.context)
        return _reply(
            {"model": model.id, "results": await service.score(request, rows, body.explain)}
        )


def _schema(sample: Result) -> Json:
    """Return the JSON schema of the reply to /score, whose results have the keys of `sample`."""
    columns = {}
    for name, value in sample.items():
        kind = _JSON_TYPES.get(type(value), "boolean")  # a flag is None if it has no threshold
        columns[name] = {"type": [kind, "null"] if name.endswith("flagged") else kind}
    result = {"type": "object", "properties": columns, "required": list(sample)}
    fields = {"model": {"type": "string"}, "results": {"type": "array", "items": result}}
    return {"type": "object", "properties": fields}


# OpenAI's moderations


class Part(BaseModel):
    type: str = Field(description="Only `text` is accepted.")
    text: str | None = None


class ModerationRequest(BaseModel):
    input: _Input[Part]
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


def add_moderations(router: APIRouter, service: Service) -> None:
    """Add OpenAI's route."""
    example = {"input": EXAMPLE, **_example_contexts(service.model)}
    example_reply = _moderations([service.model.sample], service.model)

    @_post(router, MODERATIONS, "Moderate texts, as OpenAI's API does", example=example_reply)
    async def moderations(
        body: Annotated[ModerationRequest, _JSON, Body(examples=[example])], request: Request
    ) -> Response:
        """A category that the model lacks is false, with a score of 0 and no input type."""
        model = request.state.model
        if reason := model.why_no_moderations():
            raise Refusal(400, f"This server is not set up for moderations. {reason}")
        rows = as_rows(body.texts(), body.contexts, model.scorer.context)
        return _reply(_moderations(await service.score(request, rows), model))


def _moderations(results: list[Result], model: Model) -> Json:
    """Return OpenAI's reply: an `id`, the `model`, and `results` with an entry for each text.

    An entry's `flagged` says whether any category is. Its `categories` (the flags),
    `category_scores` (the probabilities) and `category_applied_input_types` are keyed by category.
    Typed clients require all of OpenAI's own.
    """
    categories = model.categories
    names = [*PROTOCOLS["openai_categories"], *categories]
    types = {name: ["text"] if name in categories else [] for name in names}
    moderated = []
    for result in results:
        flags, scores = (
            dict.fromkeys(names, lacking)
            | {name: result[dotted(decision, column)] for name, decision in categories.items()}
            for column, lacking in (("flagged", False), ("probability", 0.0))
        )
        moderated.append(
            {
                "flagged": any(flags.values()),
                "categories": flags,
                "category_scores": scores,
                "category_applied_input_types": types,
            }
        )
    return {"id": f"modr-{uuid.uuid4().hex}", "model": model.id, "results": moderated}


# text-embeddings-inference


class PredictRequest(BaseModel):
    inputs: _Input[_List[str]]
    truncate: bool | None = Field(None, description="Cut a text that is past the server's limit.")
    raw_scores: bool | None = Field(None, description="Give log odds.")


def add_predict(router: APIRouter, service: Service) -> None:
    """Add text-embeddings-inference's route for classifiers."""
    example = {"inputs": [[*("" for _ in service.model.scorer.context), EXAMPLE]]}
    example_reply = [_predictions(service.model.sample, service.model, False)]

    @_post(router, PREDICT, "Classify, as text-embeddings-inference does", example=example_reply)
    async def predict(
        body: Annotated[PredictRequest, _JSON, Body(examples=[example])], request: Request
    ) -> Response:
        """Each label's probability, highest first. A list of inputs gives a list of those.

        An input is a text or, for a model that reads a context, `[context, text]`.
        """
        model = request.state.model
        columns = model.scorer.context
        form = _form(body.inputs)
        single = form == "(text)" or (form == "(texts)" and columns)
        given: Sequence[Any] = [body.inputs] if single else body.inputs
        inputs = [[each] if isinstance(each, str) else each for each in given]
        if any(len(each) != len(columns) + 1 for each in inputs):
            raise Refusal(
                400,
                f"This model reads {listed(columns, 30) or 'no context'} before each text, so each "
                f"input must be [{', '.join([*columns, 'text'])}].",
            )
        most = service.limits.max_characters if body.truncate else None
        results = await service.score(request, [(text[:most], *cells) for *cells, text in inputs])
        predictions = [_predictions(result, model, body.raw_scores) for result in results]
        return _reply(predictions[0] if single else predictions)


def _predictions(result: Result, model: Model, raw: bool | None) -> list[Json]:
    """Return a text's `label`s, highest first. A `score` is a probability, or `raw` log odds."""
    scores = [(result[dotted(by, "probability")], label) for label, by in model.labels.items()]
    return [
        {"label": label, "score": logit(score) if raw else score}
        for score, label in sorted(scores, reverse=True)
    ]


# Perspective


_OneOrMore = Annotated[_List[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


class _Message(BaseModel, alias_generator=to_camel, populate_by_name=True):
    """Google's APIs take a field's name in camel case or with underscores, and null for none."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


class TextEntry(_Message):
    text: str = ""
    type: Literal["PLAIN_TEXT", "TEXT_TYPE_UNSPECIFIED"] | None = None


class ArticleAndParentComment(_Message):
    article: TextEntry = TextEntry()
    parent_comment: TextEntry = TextEntry()


class Context(_Message, extra="forbid"):
    entries: _List[TextEntry] | None = None
    article_and_parent_comment: ArticleAndParentComment | None = None

    def cells(self, columns: Sequence[str]) -> list[str]:
        """Return a cell for each of a model's context `columns`.

        They take an entry each, in order, and the last takes any further ones, a line each. With an
        empty list of entries, all are empty.
        """
        entries = self.entries
        if pair := self.article_and_parent_comment:
            if entries:
                raise Refusal(400, "Give `context` either entries or articleAndParentComment.")
            entries = [pair.article, pair.parent_comment]
        if not columns:
            return []
        if entries is None or 0 < len(entries) < len(columns):
            raise Refusal(
                400,
                f"This model reads {listed(columns, 30)} before each text. Give an entry for each "
                'in `context.entries`, or send "context": {"entries": []} if there is none.',
            )
        texts = [entry.text for entry in entries] or [""] * len(columns)
        last = len(columns) - 1
        return [*texts[:last], "\n".join(filter(None, texts[last:]))]


class AttributeParameters(_Message):
    score_type: Literal["PROBABILITY", "SCORE_TYPE_UNSPECIFIED"] | None = None
    score_threshold: float | None = Field(None, allow_inf_nan=False)


class AnalyzeRequest(_Message):
    comment: TextEntry = TextEntry()
    requested_attributes: dict[str, AttributeParameters | None]
    context: Context = Context()
    languages: _OneOrMore | None = None
    client_token: str | None = None
    drop_unsupported_attributes: bool | None = None
    span_annotations: bool | None = None


def add_analyze(router: APIRouter, service: Service) -> None:
    """Add Perspective's routes."""
    example = {
        "comment": {"text": EXAMPLE},
        "requestedAttributes": {name: {} for name in service.model.attributes},
        "context": {"entries": []},
    }
    example_reply = _analysis(
        AnalyzeRequest.model_validate(example), service.model.sample, {}, service.model.attributes
    )

    @_post(router, ANALYZE, "Analyse a comment, as the Perspective API does", example=example_reply)
    async def analyze(
        body: Annotated[AnalyzeRequest, _JSON5, Body(examples=[example])], request: Request
    ) -> Response:
        """An attribute that the model was not trained on is refused, and never given a score."""
        attributes = request.state.model.attributes
        offer = f"This server scores {listed(attributes, 30) or 'nothing'}; --attributes sets that."
        if not body.comment.text:
            raise Refusal(400, "Comment must be non-empty.", "empty_text")
        if not body.requested_attributes:
            raise Refusal(400, f"requestedAttributes must name an attribute. {offer}")
        unknown = [name for name in body.requested_attributes if name not in attributes]
        if unknown and not body.drop_unsupported_attributes:
            raise Refusal(400, f"The model has no score for {listed(unknown)}. {offer}")
        text = body.comment.text
        row = text, *body.context.cells(request.state.model.scorer.context)
        limits = service.limits
        wanted = body.span_annotations and len(text) <= limits.max_characters
        spans = _sentences(text, limits.max_texts) if wanted else []
        sentences = [text[begin:end] for begin, end in spans]
        result, *parts = await service.score(request, [row], parts=sentences)
        return _reply(_analysis(body, result, dict(zip(spans, parts, strict=True)), attributes))

    @router.get("/$discovery/rest", include_in_schema=False)
    async def discovery(request: Request) -> Response:
        # Anyone may set these headers, since they change only that client's own reply.
        scheme, host, prefix = (
            request.headers.get(f"x-forwarded-{name}", usual).split(",")[0]
            for name, usual in (("proto", "http"), ("host", request.url.netloc), ("prefix", ""))
        )
        root = f"{scheme}://{host}{prefix.rstrip('/')}/"
        reply = _reply(PROTOCOLS["google_discovery"] | {"rootUrl": root, "baseUrl": root})
        reply.headers["cache-control"] = "no-store"
        return reply


def _sentences(text: str, most: int) -> list[_Span]:
    """Return where each sentence starts and ends. Past `most`, neighbours share a span."""
    spans = [sentence.span() for sentence in SENTENCE.finditer(text)]
    step = math.ceil(len(spans) / most) or 1
    return [(spans[k][0], spans[k : k + step][-1][1]) for k in range(0, len(spans), step)]


def _analysis(
    body: AnalyzeRequest, result: Result, parts: dict[_Span, Result], attributes: dict[str, str]
) -> Json:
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

    def score(value: float) -> Json:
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
