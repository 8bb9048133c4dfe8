"""The routes of the server: who may call them, and the status that each error gets."""

import asyncio
import hashlib
import hmac
import time
from collections.abc import Mapping
from dataclasses import dataclass

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from burnish import _core
from burnish._errors import (
    ArgumentError,
    DTypeError,
    IndexOutOfRange,
    OutOfMemory,
    Overloaded,
    ShapeError,
)
from burnish._export.program import Program
from burnish.serve import _bodies, _runner
from burnish.serve._metrics import Metrics
from burnish.serve._models import ProgramModel
from burnish.serve._protocol import JSON_LENGTH, Inference, Protocol, dumps
from burnish.serve._refusal import CLIENT_LEFT, Refusal, quoted
from burnish.serve._scheduler import Scheduler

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
    """One program behind the Open Inference Protocol."""

    def __init__(
        self,
        name: str,
        program: Program,
        limits: Limits,
        token: str | None,
        *,
        independent_rows: bool = False,
    ) -> None:
        self.limits = limits
        self._protocol = Protocol(name, program, limits.max_rows)
        self._budget = _bodies.Budget(_bodies.BODIES_HELD * limits.max_body_bytes)
        self._token = None if token is None else _digest(token)
        self._metrics = metrics = Metrics()
        model = ProgramModel(program)
        runner = _runner.Runner(
            model,
            limits.max_batch_size,
            independent_rows=independent_rows,
            observe=metrics.batch_rows.observe,
        )
        self.scheduler = Scheduler(
            "serve", runner, limits.max_wait_ms, limits.max_queue_size, lambda out: out.leaves
        )
        metrics.queued.set_function(self.scheduler.count_waiting)

    def app(self) -> ASGIApp:
        """Return the ASGI application."""
        routes = [
            Route("/v2/models/{name}/infer", self._infer, methods=["POST"]),
            Route("/v2/models/{name}/ready", self._model_ready),
            Route("/v2/models/{name}", self._model_metadata),
            Route("/v2/health/live", self._live),
            Route("/v2/health/ready", self._ready),
            Route("/v2", self._server_metadata),
            Route("/metrics", self._scrape),
        ]
        app = Starlette(
            routes=routes, exception_handlers={Refusal: _on_error, HTTPException: _on_error}
        )
        # A redirect would copy the request's own text into a header.
        app.router.redirect_slashes = False
        return _bodies.lingering(app)

    async def _live(self, request: Request) -> Response:
        return _json({"live": True})

    async def _ready(self, request: Request) -> Response:
        # The port opens once the program is loaded, and closes when the server starts to stop.
        return _json({"ready": True})

    async def _server_metadata(self, request: Request) -> Response:
        self._admit(request)
        extensions = ["binary_tensor_data"]
        return _json({"name": "burnish", "version": _core.__version__, "extensions": extensions})

    async def _model_ready(self, request: Request) -> Response:
        self._admit(request)
        return _json({"name": self._protocol.name, "ready": True})

    async def _model_metadata(self, request: Request) -> Response:
        self._admit(request)
        return _json(self._protocol.metadata())

    async def _scrape(self, request: Request) -> Response:
        self._admit(request)
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _infer(self, request: Request) -> Response:
        start = time.perf_counter()
        try:
            self._admit(request)
            self.scheduler.check_room()
            with self._budget.account() as charge:
                response = await self._answer(request, await self._read(request, charge))
            self._metrics.seconds.observe(time.perf_counter() - start)
        except Exception as error:
            response = await _on_error(request, error)
        self._metrics.requests.labels(response.status_code).inc()
        return response

    async def _read(self, request: Request, charge: _bodies.Charge) -> Inference:
        limit = self.limits.max_body_bytes
        body = await _bodies.read(request, limit, charge)
        inference = self._protocol.decode(body, request.headers.get(JSON_LENGTH))
        size = inference.output_bytes
        if inference.can_shrink and size > limit:
            raise Refusal(
                f"the outputs for {inference.rows} rows would have {size} bytes, and the limit is "
                f"{limit}; send fewer or shorter rows, or raise --max-body-mb",
                413,
            )
        charge(size + sum(x.nbytes for x in inference.inputs))
        return inference

    async def _answer(self, request: Request, inference: Inference) -> Response:
        names = tuple(range(len(inference.inputs)))
        work = _runner.Request(names, inference.inputs, inference.rows)
        answer = self.scheduler.submit(work)
        waits = asyncio.ensure_future(answer), asyncio.create_task(_bodies.departure(request))
        try:
            done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            # A request that waits leaves the queue, and one that runs in pieces stops at the next.
            work.is_abandoned = True
            for each in (answer, *waits):
                each.cancel()
        if waits[0] not in done:
            raise Refusal("the client left before its answer", CLIENT_LEFT)
        body, json_length = self._protocol.encode(inference, waits[0].result())
        if json_length is None:
            return Response(body, media_type="application/json")
        return Response(body, 200, {JSON_LENGTH: str(json_length)}, "application/octet-stream")

    def _admit(self, request: Request) -> None:
        """Check the token, and then the model's name if the route has one."""
        if self._token is not None:
            scheme, _, token = request.headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(_digest(token.strip()), self._token)
            if not matches or scheme.lower() != "bearer":
                raise Refusal("expected the server's token, as Authorization: Bearer TOKEN", 401)
        own = self._protocol.name
        if (name := request.path_params.get("name", own)) != own:
            raise Refusal(f"no model has the name {quoted(name)}; this server has {own!r}", 404)


def _digest(token: str) -> bytes:
    # Digests have one length, so the time that a comparison takes does not tell the token's.
    return hashlib.sha256(token.encode()).digest()


def _json(message: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(dumps(message), status, headers, "application/json")


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        reason = (
            f"no route for {quoted(request.method)} at {quoted(request.scope['path'])}; "
            "inference is POST /v2/models/NAME/infer, and models have no versions"
        )
        return _json({"error": reason}, error.status_code, error.headers)
    reason = str(error)
    if isinstance(error, Refusal):
        status = error.status
    elif isinstance(error, ShapeError | DTypeError | IndexOutOfRange | ArgumentError):
        status = 400
    elif isinstance(error, Overloaded | OutOfMemory):
        status = 503
    else:
        _runner.log.error("an inference failed", exc_info=error)
        status, reason = 500, f"the server failed with {type(error).__name__}; its log has more"
    return _json({"error": reason}, status, _HEADERS.get(status))
