"""The thread that steps the generation engine, and hands its pieces to the event loop."""

import asyncio
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from prometheus_client import Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from burnish.models._engine import Engine, Request
from burnish.models._replies import Completion
from burnish.serve._app import Limits
from burnish.serve._metrics import SECONDS, Metrics
from burnish.serve._openai.calls import OP
from burnish.serve._refusal import Refusal

Event = tuple[Request, Completion | Exception]

# The most pieces that wait on the engine's thread while no client needs them yet.
_MOST_HELD = 256
# About what a token adds to an answer, and what each log-probability adds.
_TOKEN_BYTES, _LOGPROB_BYTES = 8, 80

_GAUGES = {
    "running": ("running_replies", "The replies that are being generated."),
    "cache_bytes": ("cache_bytes", "The size of the cache of keys and values."),
    "cache_used_bytes": ("cache_used_bytes", "The part of the cache that running replies hold."),
    "cache_budget_bytes": ("cache_budget_bytes", "The most that the cache may grow to."),
}
_COUNTERS = {
    "prompt_tokens": ("prompt_tokens", "The tokens of prompts."),
    "cached_tokens": ("cached_tokens", "The tokens of prompts that were found in the cache."),
    "new_tokens": ("generated_tokens", "The tokens that were generated."),
    "drafted_tokens": ("drafted_tokens", "The tokens that were drafted."),
    "accepted_tokens": ("accepted_tokens", "The drafted tokens that were accepted."),
    "steps": ("steps", "The steps of the batch of replies."),
    "preemptions": ("preemptions", "The replies that a full cache sent back to the queue."),
}


class Replies:
    """The text of one call's choices that is not yet sent. Only the event loop changes it."""

    def __init__(self, count: int, streams: bool, limit: int) -> None:
        self.streams, self.unfinished = streams, count
        # When the call was queued, until its first token comes.
        self.since: float | None = time.perf_counter()
        self._limit, self._size = limit, 0
        self._unsent: dict[int, Completion] = {}
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    async def take(self) -> dict[int, Completion]:
        """Wait for some more of a stream, or else for the end. Return it by the choices' index."""
        await self._changed.wait()
        self._changed.clear()
        if self._error is not None:
            raise self._error
        unsent, self._unsent, self._size = self._unsent, {}, 0
        return unsent

    def add(self, index: int, piece: Completion | Exception) -> bool:
        """Keep a piece of one choice, and return whether more are wanted."""
        if isinstance(piece, Exception):
            self._error = piece
        else:
            self._join(index, piece)
        if self.streams or not self.unfinished or self._error:
            self._changed.set()
        return self._error is None

    def _join(self, index: int, piece: Completion) -> None:
        if (whole := self._unsent.setdefault(index, piece)) is not piece:
            whole.text += piece.text
            whole.tokens += piece.tokens
            whole.logprobs += piece.logprobs
            whole.top_logprobs += piece.top_logprobs
            whole.finish_reason = piece.finish_reason
        self.unfinished -= piece.finish_reason is not None
        scores = len(piece.logprobs) + sum(map(len, piece.top_logprobs))
        self._size += _TOKEN_BYTES + _LOGPROB_BYTES * scores
        if self._size > self._limit:
            reason = f"the unread part of the answer is over the limit of {self._limit} bytes"
            remedy = "read a stream as it comes, ask for less, or raise --max-body-mb"
            self._error = Refusal(f"{reason}; {remedy}", 413)


class Stepper:
    """Runs one model's engine. It wakes the event loop at most once a step, and only if needed."""

    def __init__(
        self, model: Any, limits: Limits, metrics: Metrics, cache_bytes: int | None, draft: Any
    ) -> None:
        self.model, self.limits = model, limits
        self.engine = Engine(
            model,
            max_running=limits.max_batch_size,
            max_waiting=limits.max_queue_size,
            memory=cache_bytes,
            draft=draft,
        )
        self._warm_up()
        metrics.registry.register(self)
        self._first_token = Histogram(
            "burnish_first_token_seconds",
            "The time from a request's place in the queue to its first token.",
            buckets=SECONDS,
            registry=metrics.registry,
        )
        # Each request that is wanted, with its call's replies and its index among them.
        self._owners: dict[Request, tuple[Replies, int]] = {}
        self._due, self._is_closed = threading.Event(), False
        self._thread = threading.Thread(target=self._work, name="burnish-engine", daemon=True)
        self._thread.start()

    @contextmanager
    def running(self, requests: list[Request], streams: bool) -> Iterator[Replies]:
        """Submit requests, and at the end of the block cancel what is left of them."""
        self._loop = asyncio.get_running_loop()
        replies = Replies(len(requests), streams, self.limits.max_body_bytes)
        self._owners.update((request, (replies, i)) for i, request in enumerate(requests))
        try:
            self.engine.submit(requests)
            self._due.set()
            yield replies
        finally:
            for request in requests:
                self._cancel(request)

    def close(self) -> None:
        self._is_closed = True
        self._due.set()
        self._thread.join()

    def collect(self) -> Iterator[Metric]:
        """Give the engine's figures to Prometheus's registry."""
        stats = self.engine.stats()
        for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for key, (name, meaning) in table.items():
                yield kind(f"burnish_{name}", meaning, stats[key])

    def _warm_up(self) -> None:
        """Compile the steps before the port opens, and fail now if the model cannot generate."""
        requests = self.engine.requests(
            OP, [0, 0], max_new_tokens=2, temperature=1.0, stop_tokens=[], num_beams=1
        )
        self.engine.submit(requests)
        while self.engine.busy:
            for _, piece in self.engine.step():
                if isinstance(piece, Exception):
                    raise piece

    def _cancel(self, request: Request) -> None:
        if self._owners.pop(request, None):
            self.engine.cancel(request)
            self._due.set()

    def _work(self) -> None:
        held: list[Event] = []
        while self._due.wait():
            self._due.clear()
            if self._is_closed:
                return
            try:
                while self.engine.busy and not self._is_closed:
                    held += (events := self.engine.step())
                    if len(held) > _MOST_HELD or any(map(self._is_awaited, events)):
                        self._hand_over(held)
                        held = []
            except BaseException as error:
                # The engine gives each request its own errors, so this is a fault of its own.
                fault = RuntimeError("the engine failed")
                fault.__cause__ = error
                self._hand_over([(request, fault) for request in self._owners.copy()])
            held = []

    def _is_awaited(self, event: Event) -> bool:
        request, piece = event
        if (owner := self._owners.get(request)) is None:
            return False
        has_ended = isinstance(piece, Exception) or piece.finish_reason is not None
        return has_ended or owner[0].streams or owner[0].since is not None

    def _hand_over(self, events: list[Event]) -> None:
        # The loop is closed if the server stopped without waiting for its clients.
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._deliver, events)

    def _deliver(self, events: list[Event]) -> None:
        for request, piece in events:
            if (owner := self._owners.get(request)) is None:
                continue
            replies, index = owner
            if replies.since is not None:
                self._first_token.observe(time.perf_counter() - replies.since)
                replies.since = None
            if not replies.add(index, piece):
                self._cancel(request)
            elif isinstance(piece, Completion) and piece.finish_reason is not None:
                del self._owners[request]
