"""Stop without cutting off a client that has already connected."""

import asyncio
import socket
from contextlib import suppress

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

_HANDOVER_SECONDS = 0.01  # asyncio drops a connection that it is still setting up when it closes
_NOTICE_SECONDS = 1  # open connections may send one more request for this long


class GentleServer(uvicorn.Server):
    """uvicorn alone would reset the connections whose first request it has not yet read."""

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        (listener,) = sockets or []
        loop, waiting = asyncio.get_running_loop(), []
        with suppress(NotImplementedError):  # on Windows
            loop.remove_reader(listener)
        await asyncio.sleep(_HANDOVER_SECONDS)
        with suppress(OSError):  # no more are waiting
            for _ in range(self.config.backlog):
                waiting.append(listener.accept()[0])
        for server in self.servers:
            server.close()
        for connection in waiting:
            await loop.connect_accepted_socket(self._protocol, connection)
        self.config.timeout_lame_duck = _NOTICE_SECONDS if self.server_state.connections else 0
        await super().shutdown(sockets)

    def _protocol(self) -> asyncio.Protocol:
        return H11Protocol(self.config, self.server_state, self.lifespan.state)
