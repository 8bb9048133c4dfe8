"""The routes of OpenAI's API, for one pretrained model."""

import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from burnish._errors import ArgumentError
from burnish.models._language import Generative
from burnish.models._transcribe import hears
from burnish.serve._app import Limits, Service, json_response
from burnish.serve._exchange import Exchange
from burnish.serve._openai.calls import OP, Call, events
from burnish.serve._openai.chat import ChatCompletions
from burnish.serve._openai.completions import TextCompletions
from burnish.serve._openai.jobs import JobRunner
from burnish.serve._openai.search import Search
from burnish.serve._openai.speech import Speech
from burnish.serve._openai.stepper import Stepper
from burnish.serve._refusal import Refusal
from burnish.serve._scheduler import Scheduler

Handler = Callable[[Call], Awaitable[None]]

# With two, one long text or recording does not hold up every other request.
_READERS = 2
_NEEDS = {
    "chat": "a language model with a chat template",
    "completions": "a language model",
    "embeddings": "a model with features of texts",
    "rerank": "a cross-encoder",
    "audio": "a model of speech",
}


def writes_text(model: Any) -> bool:
    return isinstance(model, Generative) and not hears(model)


class ModelService(Service):
    """Offers whichever routes the model can serve. Requests may also call it `alias`."""

    _usage = "this server has OpenAI's API, for which a client's base URL ends in /v1"

    def __init__(
        self,
        name: str,
        model: Any,
        limits: Limits,
        token: str | None,
        *,
        alias: str | None = None,
        cache_bytes: int | None = None,
        draft: Any = None,
    ) -> None:
        super().__init__(name, limits, token)
        self._alias, self._kind, self._created = alias, type(model).__name__, int(time.time())
        if getattr(model, "tokenizer", None) is None:
            reason = f"expected a model of text or speech, and this {self._kind} has no tokenizer"
            raise ArgumentError(OP, f"{reason}; export it, and serve the program")
        self._pool = ThreadPoolExecutor(_READERS, "burnish-reader")
        runner = JobRunner(limits.max_batch_size, self._metrics.batch_rows.observe)
        wait, bound = limits.max_wait_ms, limits.max_queue_size
        self.scheduler = Scheduler(OP, runner, wait, bound, lambda results: results)
        self.stepper: Stepper | None = None
        self._handlers: dict[str, Handler] = {}
        if hears(model):
            speech = Speech(model, self.scheduler)
            runner.size = min(runner.size, speech.batch_size)
            self._handlers["audio/transcriptions"] = partial(speech.answer, "transcribe")
            self._handlers["audio/translations"] = partial(speech.answer, "translate")
        if writes_text(model):
            self.stepper = stepper = Stepper(model, limits, self._metrics, cache_bytes, draft)
            self._handlers["completions"] = partial(TextCompletions.answer, stepper)
        if self.stepper and model.tokenizer._templates():
            self._handlers["chat/completions"] = partial(ChatCompletions.answer, self.stepper)
        search = Search(model, self.scheduler, limits)
        if search.embeds:
            self._handlers["embeddings"] = search.embeddings
        if search.reranks:
            self._handlers["rerank"] = search.rerank
        self._metrics.queued.set_function(self._count_waiting)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        if self.stepper:
            self.stepper.close()
        super().close()

    def _routes(self) -> list[Route]:
        return [
            Route("/v1/chat/completions", self._job("chat/completions"), methods=["POST"]),
            Route("/v1/completions", self._job("completions"), methods=["POST"]),
            Route("/v1/embeddings", self._job("embeddings"), methods=["POST"]),
            Route("/v1/rerank", self._job("rerank"), methods=["POST"]),
            Route("/v1/audio/transcriptions", self._job("audio/transcriptions"), methods=["POST"]),
            Route("/v1/audio/translations", self._job("audio/translations"), methods=["POST"]),
            Route("/v1/models", self._list_models),
            Route("/v1/models/{name:path}", self._get_model),
        ]

    def _job(self, route: str) -> Callable[[Request], Any]:
        async def answer(exchange: Exchange) -> None:
            if route not in self._handlers:
                routes = ", ".join(f"/v1/{each}" for each in self._handlers)
                need = _NEEDS[route.partition("/")[0]]
                reason = f"/v1/{route} needs {need}, and this {self._kind} serves only {routes}"
                raise Refusal(reason, param="model", code="model_not_supported")
            limit = self.limits.max_body_bytes
            await self._handlers[route](
                Call(exchange, self.name, limit, self._pool, self._check_name)
            )

        return self._inference(answer)

    async def _list_models(self, request: Request) -> Response:
        self._admit(request)
        return json_response({"object": "list", "data": [self._card()]})

    async def _get_model(self, request: Request) -> Response:
        self._admit(request)
        return json_response(self._card())

    def _card(self) -> dict[str, Any]:
        return {"id": self.name, "object": "model", "created": self._created, "owned_by": "burnish"}

    def _check_name(self, name: str) -> None:
        if name != self._alias:
            super()._check_name(name)

    def _count_waiting(self) -> int:
        generating = self.stepper.engine.stats()["waiting"] if self.stepper else 0
        return self.scheduler.count_waiting() + generating

    def _described(self, refusal: Refusal) -> object:
        kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
        where = {"param": refusal.param, "code": refusal.code}
        return {"error": {"message": str(refusal), "type": kind, **where}}

    async def _break_off(self, exchange: Exchange, refusal: Refusal) -> None:
        await exchange.end(events([self._described(refusal)]))
