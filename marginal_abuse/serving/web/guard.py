"""Checks before a request reaches its route: the key, and the body's size and time to arrive."""

import asyncio
import hmac
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from marginal_abuse.serving.web.batcher import busy, failure
from marginal_abuse.serving.web.limits import Refusal
from marginal_abuse.serving.web.service import CLIENT_GONE, Service

_BODIES_HELD = 32  # all open requests together may hold as many bytes as this many of the largest
_LINGER_SECONDS = 2


@dataclass
class Guard:
    """ASGI middleware, which also counts requests and keeps errors' messages out of the log.

    Attributes:
        app: What it guards.
        service: Has the limits and the metrics.
        key: The API key, if requests need one.
        private: The paths that need the key. They are counted by name, and the others together.
        refuse: Words a refusal as the API at some path does.
    """

    app: ASGIApp
    service: Service
    key: str | None
    private: Collection[str]
    refuse: Callable[[str, Refusal], Response]
    _held: int = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        clock, connection = asyncio.get_running_loop().time, HTTPConnection(scope)
        began, path, body = clock(), scope["path"], bytearray()
        connection.state.deadline = began + self.service.limits.timeout
        route, metrics = path if path in self.private else "other", self.service.metrics
        started = False

        async def counting(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                metrics.requests.labels(route, message["status"]).inc()
                metrics.seconds.labels(route).observe(clock() - began)
            await send(message)

        try:
            self._check(connection)
            if path in self.private:  # or clients without the key could use up the room for bodies
                await self._read(receive, body, connection.state.deadline)
                # So that `curl -d` works, which calls its body a form.
                MutableHeaders(scope=scope)["content-type"] = "application/json"
            await self.app(scope, _replay(body, receive), counting)
            return
        except Exception as error:
            refusal = error if isinstance(error, Refusal) else failure(error)
        finally:
            self._held -= len(body)
            body.clear()
        if not started:
            await _send_early(self.refuse(path, refusal), receive, counting)

    def _check(self, connection: HTTPConnection) -> None:
        headers = connection.headers
        if self.key and connection.scope["path"] in self.private:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            offered = [
                token.strip() if scheme.lower() == "bearer" else "",
                headers.get("x-goog-api-key", ""),
                connection.query_params.get("key", ""),
            ]
            if not any(hmac.compare_digest(own.encode(), self.key.encode()) for own in offered):
                message = "The API key is missing or wrong. Send `Authorization: Bearer KEY`."
                raise Refusal(401, message, "invalid_api_key")
        if headers.get("content-encoding", "identity").lower() != "identity":
            raise Refusal(415, "The body must not be compressed.")
        self._check_size(int(headers.get("content-length", 0)))

    def _check_size(self, size: int) -> None:
        if size > (most := self.service.limits.max_body_bytes):
            raise Refusal(
                413,
                f"The body is larger than the limit of {most:,} bytes (the server's "
                "--max_body_bytes). Send fewer texts at a time.",
                "body_too_large",
            )

    async def _read(self, receive: Receive, body: bytearray, deadline: float) -> None:
        """A chunked body states no length, so the bytes are counted as they come."""
        limits, more = self.service.limits, True
        try:
            async with asyncio.timeout_at(deadline):
                while more:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise Refusal(CLIENT_GONE, "The client has gone.")
                    chunk, more = message.get("body", b""), message.get("more_body", False)
                    self._check_size(len(body) + len(chunk))
                    if self._held + len(chunk) > _BODIES_HELD * limits.max_body_bytes:
                        raise busy()
                    body += chunk
                    self._held += len(chunk)
        except TimeoutError:
            raise Refusal(
                408, f"The body did not arrive within {limits.timeout:g} seconds."
            ) from None


def _replay(body: bytearray, receive: Receive) -> Receive:
    """Give the body again, and then whatever else the connection has to say."""
    pending = [{"type": "http.request", "body": bytes(body)}]

    async def again() -> Message:
        return pending.pop() if pending else await receive()

    return again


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
