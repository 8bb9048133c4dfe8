"""What every server does: who may call it, what it counts, and the status that each error gets."""

import hashlib
import hmac
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from burnish._errors import (
    ArgumentError,
    DTypeError,
    IndexOutOfRange,
    OutOfMemory,
    Overloaded,
    ShapeError,
)
from burnish.serve import _bodies
from burnish.serve._exchange import Exchange
from burnish.serve._json import dumps
from burnish.serve._metrics import Metrics
from burnish.serve._refusal import Refusal, quoted
from burnish.serve._runner import log
from burnish.serve._scheduler import Scheduler

Answering = Callable[[Exchange], Awaitable[None]]

JSON = {"content-type": "application/json"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


@dataclass(frozen=True)
class Limits:
    """What the command's flags set."""

    max_batch_size: int
    max_wait_ms: float
    max_queue_size: int
    max_rows: int
    max_body_bytes: int
    max_connections: int


class Service:
    """One model behind HTTP. A subclass has the routes and the errors of its protocol."""

    scheduler: Scheduler
    # What a client is told when it asks for a route that is not there.
    _usage: ClassVar[str]

    def __init__(self, name: str, limits: Limits, token: str | None) -> None:
        self.name, self.limits = name, limits
        self._budget = _bodies.Budget(_bodies.BODIES_HELD * limits.max_body_bytes)
        self._token = None if token is None else _digest(token)
        self._metrics = Metrics()

    def app(self) -> ASGIApp:
        """Return the ASGI application."""
        routes = [
            *self._routes(),
            Route("/v2/health/live", self._live),
            Route("/v2/health/ready", self._ready),
            Route("/health", self._ready),
            Route("/metrics", self._scrape),
        ]
        handlers = dict.fromkeys((Refusal, HTTPException), self._on_error)
        app = Starlette(routes=routes, exception_handlers=handlers)
        # A redirect would copy the request's own text into a header.
        app.router.redirect_slashes = False
        return _bodies.lingering(app)

    def close(self) -> None:
        """End the threads, once no connection is left."""
        self.scheduler.close()

    def _routes(self) -> list[Route]:
        raise NotImplementedError

    def _described(self, refusal: Refusal) -> object:
        """Return the JSON of an error."""
        raise NotImplementedError

    async def _break_off(self, exchange: Exchange, refusal: Refusal) -> None:
        """End an answer whose status has been sent already."""

    async def _live(self, request: Request) -> Response:
        return json_response({"live": True})

    async def _ready(self, request: Request) -> Response:
        # The port opens once the model is loaded, and closes when the server starts to stop.
        return json_response({"ready": True})

    async def _scrape(self, request: Request) -> Response:
        self._admit(request)
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def _inference(self, answer: Answering) -> Callable[[Request], Awaitable[ASGIApp]]:
        """Return the endpoint of a route that runs the model."""

        async def endpoint(request: Request) -> ASGIApp:
            return partial(self._exchange, answer, request)

        return endpoint

    async def _exchange(
        self, answer: Answering, request: Request, scope: Scope, receive: Receive, send: Send
    ) -> None:
        start, exchange = time.perf_counter(), Exchange(request, send, self._budget)
        try:
            async with exchange.held:
                self._admit(request)
                await answer(exchange)
        except Exception as error:
            refusal = _as_refusal(error)
        else:
            self._metrics.seconds.observe(time.perf_counter() - start)
            self._metrics.requests.labels(200).inc()
            return
        self._metrics.requests.labels(refusal.status).inc()
        if exchange.has_begun:
            await self._break_off(exchange, refusal)
        else:
            await self._refused(refusal)(scope, receive, send)

    def _admit(self, request: Request) -> None:
        """Check the token, and then the model's name if the route has one."""
        if self._token is not None:
            scheme, _, token = request.headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(_digest(token.strip()), self._token)
            if not matches or scheme.lower() != "bearer":
                reason = "expected the server's token, as Authorization: Bearer TOKEN"
                raise Refusal(reason, 401, code="invalid_api_key")
        self._check_name(request.path_params.get("name", self.name))

    def _check_name(self, name: str) -> None:
        if name != self.name:
            reason = f"no model has the name {quoted(name)}; this server has {self.name!r}"
            raise Refusal(reason, 404, param="model", code="model_not_found")

    async def _on_error(self, request: Request, error: Exception) -> Response:
        if not isinstance(error, HTTPException):
            return self._refused(_as_refusal(error))
        where = f"{quoted(request.method)} at {quoted(request.scope['path'])}"
        refusal = Refusal(f"no route for {where}; {self._usage}", error.status_code)
        return json_response(self._described(refusal), refusal.status, error.headers)

    def _refused(self, refusal: Refusal) -> Response:
        return json_response(self._described(refusal), refusal.status, _HEADERS.get(refusal.status))


def json_response(
    message: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """Return a short answer."""
    return Response(dumps(message), status, headers, "application/json")


def _digest(token: str) -> bytes:
    # Digests have one length, so the time that a comparison takes does not tell the token's.
    return hashlib.sha256(token.encode()).digest()


def _as_refusal(error: Exception) -> Refusal:
    """The result has no traceback, which would keep the request's frames alive in a cycle."""
    if isinstance(error, Refusal):
        return Refusal(str(error), error.status, param=error.param, code=error.code)
    if isinstance(error, ShapeError | DTypeError | IndexOutOfRange | ArgumentError):
        return Refusal(str(error))
    if isinstance(error, Overloaded | OutOfMemory):
        return Refusal(str(error), 503, code="overloaded")
    log.error("an inference failed", exc_info=error)
    return Refusal(f"the server failed with {type(error).__name__}; its log has more", 500)
