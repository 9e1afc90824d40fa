"""Put the routes together, and turn every error into the shape of the API that was called."""

import json
from collections.abc import Mapping

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from marginal_abuse import __version__
from marginal_abuse.serving.web import moderations, perspective, scores
from marginal_abuse.serving.web.guard import Guard
from marginal_abuse.serving.web.limits import Refusal
from marginal_abuse.serving.web.service import Service, reply

_SCORING = (scores.PATH, moderations.PATH, perspective.PATH)
_METRICS = "/metrics"
_RETRY = {"retry-after": "1"}
_HEADERS = {401: {"www-authenticate": 'Bearer realm="marginal-abuse"'}, 429: _RETRY, 503: _RETRY}


def create_app(
    service: Service, categories: Mapping[str, str], attributes: Mapping[str, str], key: str | None
) -> FastAPI:
    app = FastAPIOffline(  # its API page loads no script from another host
        title="marginal-abuse",
        version=__version__,
        redoc_url=None,
        telemetry={"logs": False, "tracing": False},  # they would record texts and keys
        exception_handlers=dict.fromkeys((Refusal, HTTPException, RequestValidationError), _handle),
    )
    app.state.service = service
    # `Guard` checks the key. This only gives the API page a box to type it in.
    keyed = [Depends(HTTPBearer(auto_error=False))] if key else []
    app.include_router(scores.routes(service), dependencies=keyed)
    app.include_router(moderations.routes(service, categories), dependencies=keyed)
    app.include_router(perspective.routes(service, attributes), dependencies=keyed)

    @app.get("/healthz", summary="Whether the server is up")
    @app.head("/healthz", include_in_schema=False)
    async def healthz() -> dict[str, str]:
        return {"status": "ok"}

    @app.get(_METRICS, summary="Prometheus metrics", response_class=Response, dependencies=keyed)
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    private = (*_SCORING, _METRICS)
    app.add_middleware(Guard, service=service, key=key, private=private, refuse=_refuse)
    return app


def _refuse(path: str, refusal: Refusal) -> Response:
    shapes = {"v1": moderations.error, "v1alpha1": perspective.error}
    shape = shapes.get(path.removeprefix("/").partition("/")[0], scores.error)
    response = reply(shape(refusal), refusal.status)
    response.headers.update(_HEADERS.get(refusal.status, {}))
    return response


async def _handle(request: Request, error: Exception) -> Response:
    response = _refuse(request.scope["path"], _as_refusal(error))
    response.headers.update(getattr(error, "headers", None) or {})
    return response


def _as_refusal(error: Exception) -> Refusal:
    """FastAPI's own replies would quote the input."""
    if isinstance(error, Refusal):
        return error
    if isinstance(cause := error.__cause__, json.JSONDecodeError):
        message = f"The body is not valid JSON: {cause.msg.lower()} (character {cause.pos:,})."
        return Refusal(400, message, "invalid_json")
    if isinstance(error, HTTPException):
        if error.status_code == 400:
            message = "The body is not JSON in UTF-8, or it is nested too deeply."
            return Refusal(400, message, "invalid_json")
        routes = f"This server takes POST at {', '.join(_SCORING)}, and /docs describes them."
        return Refusal(error.status_code, f"{error.detail}. {routes}")
    assert isinstance(error, RequestValidationError)
    first = error.errors()[0]
    # A name in brackets is the tag of one form that a field may take.
    names = [str(name)[:40] for name in first["loc"][1:] if not str(name).startswith("(")]
    if not names:
        return Refusal(400, "The body must be a JSON object. /docs shows examples.")
    return Refusal(400, f"`{'.'.join(names)}`: {first['msg']}. /docs shows examples.")
