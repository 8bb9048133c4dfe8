"""The routes of the Open Inference Protocol, for one program."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from burnish import _core
from burnish._export.program import Program
from burnish.serve import _runner
from burnish.serve._app import JSON, Limits, Service, json_response
from burnish.serve._exchange import Exchange
from burnish.serve._models import ProgramModel
from burnish.serve._protocol import JSON_LENGTH, Inference, Protocol
from burnish.serve._refusal import Refusal
from burnish.serve._scheduler import Scheduler


class ProgramService(Service):
    """One program behind the Open Inference Protocol."""

    _usage = "inference is POST /v2/models/NAME/infer, and models have no versions"

    def __init__(
        self,
        name: str,
        program: Program,
        limits: Limits,
        token: str | None,
        *,
        independent_rows: bool = False,
    ) -> None:
        super().__init__(name, limits, token)
        self._protocol = Protocol(name, program, limits.max_rows)
        runner = _runner.Runner(
            ProgramModel(program),
            limits.max_batch_size,
            independent_rows=independent_rows,
            observe=self._metrics.batch_rows.observe,
        )
        self.scheduler = Scheduler(
            "serve", runner, limits.max_wait_ms, limits.max_queue_size, lambda out: out.leaves
        )
        self._metrics.queued.set_function(self.scheduler.count_waiting)

    def _routes(self) -> list[Route]:
        return [
            Route("/v2/models/{name}/infer", self._inference(self._infer), methods=["POST"]),
            Route("/v2/models/{name}/ready", self._model_ready),
            Route("/v2/models/{name}", self._model_metadata),
            Route("/v2", self._server_metadata),
        ]

    def _described(self, refusal: Refusal) -> object:
        return {"error": str(refusal)}

    async def _server_metadata(self, request: Request) -> Response:
        self._admit(request)
        about = {"name": "burnish", "version": _core.__version__}
        return json_response({**about, "extensions": ["binary_tensor_data"]})

    async def _model_ready(self, request: Request) -> Response:
        self._admit(request)
        return json_response({"name": self.name, "ready": True})

    async def _model_metadata(self, request: Request) -> Response:
        self._admit(request)
        return json_response(self._protocol.metadata())

    async def _infer(self, exchange: Exchange) -> None:
        self.scheduler.check_room()
        inference = await self._read(exchange)
        names = tuple(range(len(inference.inputs)))
        work = _runner.Request(names, inference.inputs, inference.rows)
        try:
            outputs = await self.scheduler.submit(work)
        finally:
            # A request that waits leaves the queue, and one that runs in pieces stops at the next.
            work.is_abandoned = True
        body, json_length = self._protocol.encode(inference, outputs)
        binary = {"content-type": "application/octet-stream", JSON_LENGTH: str(json_length)}
        await exchange.respond(body, JSON if json_length is None else binary)

    async def _read(self, exchange: Exchange) -> Inference:
        limit = self.limits.max_body_bytes
        body = await exchange.read(limit)
        inference = self._protocol.decode(body, exchange.request.headers.get(JSON_LENGTH))
        size = inference.output_bytes
        if inference.can_shrink and size > limit:
            raise Refusal(
                f"the outputs for {inference.rows} rows would have {size} bytes, and the limit is "
                f"{limit}; send fewer or shorter rows, or raise --max-body-mb",
                413,
            )
        exchange.charge(size + sum(x.nbytes for x in inference.inputs))
        return inference
