"""The web application around the routes: its guard, errors and connections, and how it stops."""

import asyncio
import hmac
import json
import os
import socket
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from marginal_abuse import UserError, __version__
from marginal_abuse.serving.web import apis
from marginal_abuse.serving.web.service import CLIENT_GONE, Refusal, Service, busy, failure

_SCORING = (apis.SCORE, apis.MODERATIONS, apis.ANALYZE, apis.PREDICT)
_MODEL_HEADER = "x-model-id"
_METRICS = "/metrics"
_PRIVATE = (*_SCORING, _METRICS)  # these need the key, and are counted by name
_BODIES_HELD = 32  # all open requests together may hold as many bytes as this many of the largest
_ENCODINGS = ("identity", "gzip", "x-gzip")
_GZIP = 31  # zlib's `wbits` for gzip
_BACKLOG = 2048
_LINGER_SECONDS = 2
_WRITING_SECONDS = 5  # for clients that do not read their last reply
_HANDOVER_SECONDS = 0.01  # asyncio drops a connection that it is still setting up when it closes
_NOTICE_SECONDS = 1  # open connections may send one more request for this long
_RETRY = {"retry-after": "1"}
_HEADERS = {401: {"www-authenticate": 'Bearer realm="marginal-abuse"'}, 429: _RETRY, 503: _RETRY}


def create_app(service: Service, key: str | None, origins: Sequence[str]) -> FastAPI:
    """Return the application, with the routes of all the APIs, /healthz and /metrics.

    Args:
        service: Scores the texts.
        key: The API key that the scoring routes and /metrics need, if any.
        origins: The sites whose pages may call it from a browser.
    """
    app = FastAPIOffline(  # its API page loads no script from another host
        title="marginal-abuse",
        version=__version__,
        redoc_url=None,
        telemetry={"logs": False, "tracing": False},  # they would record texts and keys
        exception_handlers=dict.fromkeys(
            (Refusal, UserError, HTTPException, RequestValidationError), _handle
        ),
    )
    # `Guard` checks the key. This only gives the API page a box to type it in.
    keyed = [Depends(HTTPBearer(auto_error=False))] if key else []
    router = APIRouter(dependencies=keyed)
    apis.add_score(router, service)
    apis.add_moderations(router, service)
    apis.add_analyze(router, service)
    apis.add_predict(router, service)
    app.include_router(router)

    @app.get("/healthz", summary="Whether the server wants requests, and its model")
    @app.head("/healthz", include_in_schema=False)
    async def healthz(request: Request, response: Response) -> dict[str, str]:
        response.status_code, status = (503, "draining") if service.draining else (200, "ok")
        return {"status": status, "model": request.state.model.id}

    @app.get(_METRICS, summary="Prometheus metrics", response_class=Response, dependencies=keyed)
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    app.add_middleware(Guard, service=service, key=key)
    if origins:  # outside the guard, since a browser's preflight request has no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=[_MODEL_HEADER, *_RETRY],
        )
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
    if isinstance(error, UserError):  # from `as_rows`, since a failure to score is a `Refusal`
        return Refusal(400, str(error))
    if isinstance(error, HTTPException):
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

    It also gives each request its model, counts requests, and keeps errors' messages out of the
    log.

    Attributes:
        app: What it guards.
        service: Has the limits and the metrics.
        key: The API key, if requests need one.
        _held: The bytes in all open requests' bodies.
        _uploads: The unfinished bodies by their timers. The longest silent is the first.
    """

    app: ASGIApp
    service: Service
    key: str | None
    _held: int = 0
    _uploads: dict[asyncio.Timeout, bytearray] = field(default_factory=dict)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        clock = asyncio.get_running_loop().time
        request = Request(scope, receive)
        began = clock()
        path = scope["path"]
        body = bytearray()
        model = None
        route = path if path in _PRIVATE else "other"
        metrics = self.service.metrics
        started = False
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replaying() -> Message:
            """Return the body that was read here, and after it what else the connection says."""
            return unread.pop() if unread else await receive()

        async def counting(message: Message) -> None:
            """Send part of the reply, and count the request as its reply starts."""
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                MutableHeaders(scope=message)[_MODEL_HEADER] = (model or self.service.model).id
                metrics.requests.labels(route, message["status"]).inc()
                metrics.seconds.labels(route).observe(clock() - began)
            await send(message)

        try:
            self._check(request)
            if path in _PRIVATE:  # or clients without the key could use up the room for bodies
                await self._read(request, body)
                if "gzip" in request.headers.get("content-encoding", "").lower():
                    self._decompress(body)
                # The routes parse it as JSON, even if it is called a form, as by `curl -d`.
                MutableHeaders(scope=scope)["content-type"] = "application/octet-stream"
            model = request.state.model = self.service.model
            model.requests += 1
            await self.app(scope, replaying, counting)
            return
        except Exception as error:
            refusal = error if isinstance(error, Refusal) else failure(error)
        finally:
            self._held -= len(body)
            body.clear()
            if model:  # an idle connection keeps its last scope, and must not keep an old model
                del request.state.model
                model.requests -= 1
        if not started:
            await _send_early(_refuse(path, refusal), receive, counting)

    def _check(self, request: Request) -> None:
        """Refuse a request whose key, compression or stated size is wrong."""
        headers = request.headers
        if self.key and request.scope["path"] in _PRIVATE:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            offered = [
                token.strip() if scheme.lower() == "bearer" else "",
                headers.get("x-goog-api-key", ""),
                request.query_params.get("key", ""),
            ]
            if not any(hmac.compare_digest(key.encode(), self.key.encode()) for key in offered):
                message = "The API key is missing or wrong. Send `Authorization: Bearer KEY`."
                raise Refusal(401, message, "invalid_api_key")
        if headers.get("content-encoding", "identity").lower() not in _ENCODINGS:
            raise Refusal(415, "Send the body as it is, or compressed with gzip.")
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

    async def _read(self, request: Request, body: bytearray) -> None:
        """Read into `body`. A chunked one states no length, so bytes are counted as they come."""
        timeout = self.service.limits.timeout
        timer = asyncio.timeout(timeout)
        try:
            async with timer:
                async for chunk in request.stream():
                    self._uploads.pop(timer, None)
                    self._add(body, chunk)
                    self._uploads[timer] = body
        except ClientDisconnect:
            raise Refusal(CLIENT_GONE, "The client has gone.") from None
        except TimeoutError:
            raise Refusal(
                408,
                f"The body did not arrive within {timeout:g} seconds, or it stalled while other "
                "requests needed its room.",
            ) from None
        finally:
            self._uploads.pop(timer, None)

    def _add(self, body: bytearray, chunk: bytes) -> None:
        """Add to a body. To make room, end the uploads that have been silent the longest."""
        self._check_size(len(body) + len(chunk))
        excess = self._held + len(chunk) - _BODIES_HELD * self.service.limits.max_body_bytes
        for timer, stalled in self._uploads.items():
            if excess <= 0:
                break
            excess -= len(stalled)
            if not timer.expired():
                timer.reschedule(0)
        if excess > 0:
            raise busy()
        body += chunk
        self._held += len(chunk)

    def _decompress(self, body: bytearray) -> None:
        """Replace a gzip body by its content, of which nothing past the limit is made."""
        stream = zlib.decompressobj(_GZIP)
        with suppress(zlib.error):
            content = stream.decompress(body, self.service.limits.max_body_bytes + 1)
            self._held -= len(body)
            body.clear()
            self._add(body, content)
        if not stream.eof or stream.unused_data:
            raise Refusal(400, "The body is not one whole gzip stream, as its header says it is.")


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


class _Connection(H11Protocol):
    """A connection that is closed if it keeps the server waiting, or if its place is needed.

    uvicorn alone would wait for ever for a request's headers.

    Attributes:
        most: How many may be open.
        timeout: The seconds in which a request's headers must arrive.
        heard: When it last sent something, or was answered.
    """

    most: int
    timeout: float

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._expect(self.timeout)
        if len(self.connections) > self.most:
            others = cast(set[_Connection], self.connections)
            waiting = [each for each in others if each._is_idle() or each.cycle.more_body]
            # With no other to close, that is this one.
            min(waiting, key=lambda c: (c.transport.is_closing(), c.heard)).transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self.heard = self.loop.time()
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._timer.cancel()
        self._expect(self.timeout_keep_alive + self.timeout)
        super().on_response_complete()

    def _unsupported_upgrade_warning(self) -> None:
        """Log nothing, since Java's client offers HTTP/2 with every request."""

    def _is_idle(self) -> bool:
        """Return whether it has no request under way, or does not read its reply."""
        return not self.cycle or self.cycle.response_complete or self.flow.write_paused

    def _expect(self, seconds: float) -> None:
        """Close it if it is idle so many seconds from now."""
        self.heard = self.loop.time()
        self._timer = self.loop.call_later(seconds, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self._is_idle():
            self.transport.abort()


class GentleServer(uvicorn.Server):
    """Stops without cutting off a client that has already connected.

    uvicorn alone would reset the connections whose first request it has not yet read.
    """

    def __init__(self, service: Service, key: str | None, origins: Sequence[str]) -> None:
        """Prepare to run the application that `create_app` makes of these."""
        self.service = service
        limits = service.limits
        most = limits.max_connections
        with suppress(AttributeError):  # on Windows
            most = min(most, os.sysconf("SC_OPEN_MAX") * 3 // 4)
        self._protocol = type(
            "Connection", (_Connection,), {"most": most, "timeout": limits.timeout}
        )
        config = uvicorn.Config(
            create_app(service, key, origins),
            http=self._protocol,  # h11 limits the size of the headers
            loop="asyncio",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,  # an address may hold the key
            server_header=False,
            backlog=most // 32 + 1,  # asyncio accepts so many at once, before any can be closed
            timeout_keep_alive=limits.keep_alive,
            timeout_graceful_shutdown=int(limits.timeout) + _WRITING_SECONDS,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or []:
            listener.listen(_BACKLOG)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        service = self.service
        service.draining = service.limits.drain > 0
        self.server_state.lame_duck = True  # from now on, each reply closes its connection
        for each in self.server_state.connections:
            each.retire(within=0)
        await asyncio.sleep(service.limits.drain)
        (listener,) = sockets or []
        loop = asyncio.get_running_loop()
        waiting = []
        with suppress(NotImplementedError):  # on Windows
            loop.remove_reader(listener)
        await asyncio.sleep(_HANDOVER_SECONDS)
        with suppress(OSError):  # no more are waiting
            for _ in range(_BACKLOG):
                waiting.append(listener.accept()[0])
        for server in self.servers:
            server.close()
        protocol = partial(self._protocol, self.config, self.server_state, self.lifespan.state)
        for connection in waiting:
            await loop.connect_accepted_socket(protocol, connection)
        while any(queue.accepted for queue in service.queues):  # however long they take
            await asyncio.sleep(_HANDOVER_SECONDS)
        self.config.timeout_lame_duck = _NOTICE_SECONDS if self.server_state.connections else 0
        await super().shutdown(sockets)
