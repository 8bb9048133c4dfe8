"""Accepting connections, within limits on their number and on the time that they sit idle."""

import asyncio
import os
import socket
import sys
import time
from contextlib import suppress
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from burnish.serve._runner import log

# Longer than the minute for which proxies commonly keep an idle connection.
IDLE_SECONDS = 75
# A connection that has been idle for less may have a request on its way, and is never displaced.
GRACE_SECONDS = 1.0
# For what the process opens later: a GPU's kernel cache, the metrics' files, lazy imports.
_SPARE_FILES = 24


class Connections:
    """The open connections. uvicorn's own limit counts one only once it has sent a request."""

    def __init__(self, limit: int) -> None:
        self._limit = max(1, min(limit, _free_files() - _SPARE_FILES))
        self._open: set[_Connection] = set()
        self._starting: set[asyncio.Task[Any]] = set()
        self._closed_one = asyncio.Event()
        self._is_crowded = False

    async def accept(self, listener: socket.socket, **settings: Any) -> None:
        """Give each client to uvicorn's protocol, which takes `settings`, until cancelled."""
        loop = asyncio.get_running_loop()
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
            except OSError as error:
                log.warning("cannot accept a connection: %s", error)
                await asyncio.sleep(0.1)
                continue
            try:
                await self._make_room()
            except asyncio.CancelledError:
                client.close()
                raise
            connection = _Connection(self, **settings)
            self._open.add(connection)
            # As a task, so that a burst of clients does not take a turn of the loop for each.
            task = loop.create_task(connection.start(client))
            self._starting.add(task)
            task.add_done_callback(self._starting.discard)

    async def _make_room(self) -> None:
        """Wait for a free place, and take that of the connection that has been idle longest."""
        if len(self._open) < self._limit:
            return
        log.warning("all %d connections are in use, so new clients wait for one", self._limit)
        while len(self._open) >= self._limit:
            self._is_crowded = True
            self._closed_one.clear()
            idlest = max(self._open, key=_Connection.idle_seconds)
            if idlest.idle_seconds() > GRACE_SECONDS:
                idlest.transport.close()
            with suppress(TimeoutError):
                async with asyncio.timeout(GRACE_SECONDS / 10):
                    await self._closed_one.wait()
        self._is_crowded = False

    def forget(self, connection: "_Connection") -> None:
        """Free the place of a connection that has closed."""
        self._open.discard(connection)
        self._closed_one.set()

    def taking_turns(self, app: ASGIApp) -> ASGIApp:
        """While a client waits for a place, end each connection with its answer."""

        async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
            async def closing(message: Message) -> None:
                if self._is_crowded and message["type"] == "http.response.start":
                    message["headers"] = [*message["headers"], (b"connection", b"close")]
                await send(message)

            await app(scope, receive, closing)

        return wrapped


class _Connection(H11Protocol):
    """From its start and from each answer, the client has `IDLE_SECONDS` to read and to ask again.

    uvicorn's own timer starts only with an answer, is stopped by any byte, and then waits for ever
    on a client that does not read.
    """

    def __init__(self, owner: Connections, **settings: Any) -> None:
        super().__init__(**settings)
        self._owner = owner
        self._since = time.monotonic()
        self._timer = self.loop.call_later(IDLE_SECONDS, self._expire)

    async def start(self, client: socket.socket) -> None:
        await self.loop.connect_accepted_socket(lambda: self, client)

    def idle_seconds(self) -> float:
        """Return how long closing it would have lost nothing."""
        if self.transport is None or self._is_working() or self.transport.get_write_buffer_size():
            return 0
        return time.monotonic() - self._since

    def on_response_complete(self) -> None:
        self._restart()
        super().on_response_complete()

    def pause_writing(self) -> None:
        self._restart()
        super().pause_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._owner.forget(self)
        super().connection_lost(exc)

    def _is_working(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _restart(self) -> None:
        self._since = time.monotonic()
        self._timer.cancel()
        if self in self.connections:
            self._timer = self.loop.call_later(IDLE_SECONDS, self._expire)

    def _expire(self) -> None:
        if self._is_working() and not self.flow.write_paused:
            self._restart()
        else:
            self.transport.abort()


def _free_files() -> int:
    """Return how many more files the process may open."""
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit - len(os.listdir("/dev/fd"))
