"""The web application around the routes: its guard, its errors, and how it stops."""

import asyncio
import hmac
import json
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from marginal_abuse import __version__
from marginal_abuse.serving.web import apis
from marginal_abuse.serving.web.service import CLIENT_GONE, Refusal, Service, busy, failure

_SCORING = (apis.SCORE, apis.MODERATIONS, apis.ANALYZE)
_METRICS = "/metrics"
_PRIVATE = (*_SCORING, _METRICS)  # these need the key, and are counted by name
_BODIES_HELD = 32  # all open requests together may hold as many bytes as this many of the largest
_LINGER_SECONDS = 2
_HANDOVER_SECONDS = 0.01  # asyncio drops a connection that it is still setting up when it closes
_NOTICE_SECONDS = 1  # open connections may send one more request for this long
_RETRY = {"retry-after": "1"}
_HEADERS = {401: {"www-authenticate": 'Bearer realm="marginal-abuse"'}, 429: _RETRY, 503: _RETRY}


def create_app(
    service: Service, categories: Mapping[str, str], attributes: Mapping[str, str], key: str | None
) -> FastAPI:
    """Return the application, with the routes of all three APIs, /healthz and /metrics.

    Args:
        service: Scores the texts.
        categories: The decision that answers as each of OpenAI's categories.
        attributes: The decision that answers as each of Perspective's attributes.
        key: The API key that the scoring routes and /metrics need, if any.
    """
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
    router = APIRouter(dependencies=keyed)
    apis.add_score(router, service)
    apis.add_moderations(router, service, categories)
    apis.add_analyze(router, service, attributes)
    app.include_router(router)

    @app.get("/healthz", summary="Whether the server is up")
    @app.head("/healthz", include_in_schema=False)
    async def healthz() -> dict[str, str]:
        return {"status": "ok"}

    @app.get(_METRICS, summary="Prometheus metrics", response_class=Response, dependencies=keyed)
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    app.add_middleware(Guard, service=service, key=key)
    return app


def _refuse(path: str, refusal: Refusal) -> Response:
    """Return a refusal as the HTTP response that the API at this URL `path` would give."""
    body = json.dumps(apis.error_body(path, refusal))
    return Response(body, refusal.status, _HEADERS.get(refusal.status), "application/json")


async def _handle(request: Request, error: Exception) -> Response:
    """Return the response to an error that a route, or FastAPI itself, raised."""
    response = _refuse(request.scope["path"], _as_refusal(error))
    response.headers.update(getattr(error, "headers", None) or {})
    return response


def _as_refusal(error: Exception) -> Refusal:
    """Return an error as a `Refusal` in our own words, since FastAPI's would quote the input."""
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


@dataclass
class Guard:
    """ASGI middleware that checks a request's key, and its body's size and time to arrive.

    It also counts requests, and keeps errors' messages out of the log.

    Attributes:
        app: What it guards.
        service: Has the limits and the metrics.
        key: The API key, if requests need one.
    """

    app: ASGIApp
    service: Service
    key: str | None
    _held: int = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        clock = asyncio.get_running_loop().time
        connection = HTTPConnection(scope)
        began = clock()
        path = scope["path"]
        body = bytearray()
        deadline = connection.state.deadline = began + self.service.limits.timeout
        route = path if path in _PRIVATE else "other"
        metrics = self.service.metrics
        started = replayed = False

        async def replaying() -> Message:
            """Return the body that was read here, and after it what else the connection says."""
            nonlocal replayed
            if replayed:
                return await receive()
            replayed = True
            return {"type": "http.request", "body": bytes(body)}

        async def counting(message: Message) -> None:
            """Send part of the reply, and count the request as its reply starts."""
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                metrics.requests.labels(route, message["status"]).inc()
                metrics.seconds.labels(route).observe(clock() - began)
            await send(message)

        try:
            self._check(connection)
            if path in _PRIVATE:  # or clients without the key could use up the room for bodies
                await self._read(receive, body, deadline)
                # So that `curl -d` works, which calls its body a form.
                MutableHeaders(scope=scope)["content-type"] = "application/json"
            await self.app(scope, replaying, counting)
            return
        except Exception as error:
            refusal = error if isinstance(error, Refusal) else failure(error)
        finally:
            self._held -= len(body)
            body.clear()
        if not started:
            await _send_early(_refuse(path, refusal), receive, counting)

    def _check(self, connection: HTTPConnection) -> None:
        """Refuse a request whose key, compression or stated size is wrong."""
        headers = connection.headers
        if self.key and connection.scope["path"] in _PRIVATE:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            offered = [
                token.strip() if scheme.lower() == "bearer" else "",
                headers.get("x-goog-api-key", ""),
                connection.query_params.get("key", ""),
            ]
            if not any(hmac.compare_digest(key.encode(), self.key.encode()) for key in offered):
                message = "The API key is missing or wrong. Send `Authorization: Bearer KEY`."
                raise Refusal(401, message, "invalid_api_key")
        if headers.get("content-encoding", "identity").lower() != "identity":
            raise Refusal(415, "The body must not be compressed.")
        self._check_size(int(headers.get("content-length", 0)))

    def _check_size(self, size: int) -> None:
        """Refuse a body of more bytes than the limit."""
        if size > (most := self.service.limits.max_body_bytes):
            raise Refusal(
                413,
                f"The body is larger than the limit of {most:,} bytes (the server's "
                "--max_body_bytes). Send fewer texts at a time.",
                "body_too_large",
            )

    async def _read(self, receive: Receive, body: bytearray, deadline: float) -> None:
        """Read into `body`. A chunked one states no length, so bytes are counted as they come.

        `deadline` is the time on the event loop's clock by which it must have arrived.
        """
        limits = self.service.limits
        more = True
        try:
            async with asyncio.timeout_at(deadline):
                while more:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise Refusal(CLIENT_GONE, "The client has gone.")
                    chunk = message.get("body", b"")
                    more = message.get("more_body", False)
                    self._check_size(len(body) + len(chunk))
                    if self._held + len(chunk) > _BODIES_HELD * limits.max_body_bytes:
                        raise busy()
                    body += chunk
                    self._held += len(chunk)
        except TimeoutError:
            raise Refusal(
                408, f"The body did not arrive within {limits.timeout:g} seconds."
            ) from None


async def _send_early(response: Response, receive: Receive, send: Send) -> None:
    """Reply at once, and then discard for a moment what the client is still sending.

    Most clients read nothing until they have sent all, and would only see a broken connection.
    """
    headers = [*response.raw_headers, (b"connection", b"close")]
    await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    with suppress(TimeoutError):
        async with asyncio.timeout(_LINGER_SECONDS):
            while (await receive()).get("more_body"):
                pass
    await send({"type": "http.response.body"})


class GentleServer(uvicorn.Server):
    """Stops without cutting off a client that has already connected.

    uvicorn alone would reset the connections whose first request it has not yet read.
    """

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        (listener,) = sockets or []
        loop = asyncio.get_running_loop()
        waiting = []
        with suppress(NotImplementedError):  # on Windows
            loop.remove_reader(listener)
        await asyncio.sleep(_HANDOVER_SECONDS)
        with suppress(OSError):  # no more are waiting
            for _ in range(self.config.backlog):
                waiting.append(listener.accept()[0])
        for server in self.servers:
            server.close()
        protocol = partial(H11Protocol, self.config, self.server_state, self.lifespan.state)
        for connection in waiting:
            await loop.connect_accepted_socket(protocol, connection)
        self.config.timeout_lame_duck = _NOTICE_SECONDS if self.server_state.connections else 0
        await super().shutdown(sockets)
