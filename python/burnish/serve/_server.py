"""Listening on a port, until a signal says to finish."""

import asyncio
import signal
import socket

import uvicorn

from burnish._errors import ArgumentError
from burnish.serve._app import Service
from burnish.serve._connections import IDLE_SECONDS, Connections

# How long stopping may take, since a client that never reads its answer would hold it up for ever.
STOP_SECONDS = 120


class _Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        self._connections = Connections(service.limits.max_connections)
        config = uvicorn.Config(
            self._connections.taking_turns(service.app()),
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=STOP_SECONDS,
        )
        super().__init__(config)
        self._service = service

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn gets no socket, since it would accept until the process ran out of files.
        await super().startup([])
        assert sockets is not None
        (listener,) = sockets
        listener.setblocking(False)
        listener.listen(self.config.backlog)
        settings = {"config": self.config, "server_state": self.server_state, "app_state": {}}
        self._accepting = asyncio.create_task(self._connections.accept(listener, **settings))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.scheduler.hurry()
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        await super().shutdown(sockets)


def serve(service: Service, host: str, port: int) -> None:
    """Print the address, and answer requests until SIGTERM or Ctrl-C."""
    server = _Server(service)
    # uvicorn takes these over only once it runs, and then raises the signal again as it ends.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        address = f"[{address}]" if ":" in address else address
        print(f"Serving {service.name!a} at http://{address}:{port}", flush=True)
        server.run([listener])
    service.close()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        reason = f"cannot listen on {host!r}, port {port}: {error}; choose another --host or --port"
        raise ArgumentError("serve", reason, {"host": host, "port": port}) from error
    # Only for a socket that names TCP does asyncio turn off Nagle's delay, of 40 ms an answer.
    return socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP, listener.detach())
