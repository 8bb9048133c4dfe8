"""The engine as its owners see it: its limits, its queue, and its steps."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any, Self

from burnish._base import _arguments
from burnish._errors import ArgumentError, Overloaded
from burnish.models._cache import PAGE
from burnish.models._engine.batch import Batch
from burnish.models._engine.choosing import Rules
from burnish.models._engine.decoder import Decoder
from burnish.models._engine.drafts import Drafter, check_draft
from burnish.models._engine.pages import pages_for
from burnish.models._engine.requests import (
    Events,
    Request,
    check_model,
    is_chat,
    prompt_ids,
    request_for,
    seeded,
)
from burnish.models._options import Options, read_options
from burnish.models._replies import Completion

# With no budget given: its share of the device's memory, and the bytes of idle pages to grow for.
_BUDGET, _SPARE = 1 / 4, 256 << 20
# The most sequences that one call of `generate` decodes together.
_SEQUENCES = 256
_COUNTERS = (
    "prompt_tokens cached_tokens new_tokens drafted_tokens accepted_tokens steps preemptions"
)


class Engine:
    """Decodes up to `max_running` requests together, with a cache of at most `memory` bytes.

    It has no thread of its own. One thread at a time calls `step`, and any may call the rest.
    """

    def __init__(
        self,
        model: Any,
        *,
        max_running: int = 16,
        max_waiting: int | None = 256,
        memory: int | None = None,
        draft: Any = None,
        op: str = "serve",
    ) -> None:
        check_model(op, model)
        check_draft(op, model, draft)
        self._op, self._model, self._max_waiting = op, model, max_waiting
        self._max_running = _arguments.integer(op, "max_running", max_running, low=1)
        decoder, drafter = Decoder.of(op, model), None
        self._decoders, self._cache = [decoder], decoder.cache
        if draft is not None:
            self._decoders += [] if isinstance(draft, str) else [Decoder.of(op, draft)]
            drafter = Drafter(None if isinstance(draft, str) else self._decoders[1])
        self._batch = Batch(decoder, drafter)
        self._page_bytes = sum(each.cache.page_bytes for each in self._decoders)
        budget = int(_BUDGET * decoder.memory) if memory is None else memory
        limit = _arguments.integer(op, "memory", budget, low=0) // self._page_bytes
        if memory is not None and limit < 2:
            reason = (
                f"the cache needs at least {2 * self._page_bytes} bytes, and memory is {memory}"
            )
            raise ArgumentError(op, reason, {"memory": memory})
        for each in self._decoders:
            if memory is not None and any(pool.size > limit for pool in each.cache.all):
                each.cache.clear()
        self._allow(limit, limit if memory else _SPARE // self._page_bytes)
        # It guards the queue, and each move from or to it.
        self._lock = threading.Lock()
        self._waiting: deque[Request] = deque()
        self._is_stepping = False

    @classmethod
    def for_call(cls, op: str, model: Any, options: Options, draft: Any = None) -> Self:
        """Return an engine for `run`, which takes no memory for the sake of later calls."""
        most = max(_SEQUENCES // options.num_beams, 1)
        engine = cls(model, max_running=most, max_waiting=None, draft=draft, op=op)
        engine._allow(engine._cache.limit, 0)
        engine._batch.interleaves = False
        return engine

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """Leave the cache to the model's next engine, unless a step was cut short."""
        if not self._is_stepping:
            for request in self._batch.running:
                request.is_over = True
            self._batch.retire()
            for decoder in self._decoders:
                decoder.keep()

    def requests(
        self, op: str, prompt: Any, n: int = 1, chat: bool = False, **keywords: Any
    ) -> list[Request]:
        """Return `n` checked requests for a prompt. With `chat`, it is the tokens of a chat."""
        model, n = self._model, _arguments.integer(op, "n", n, low=1)
        options = seeded(read_options(op, model, keywords))
        ids, chat = prompt_ids(op, model, prompt), chat or is_chat(prompt)
        room = max(self._cache.limit // options.num_beams - 1, 0) * PAGE
        return [request_for(op, model, options, ids, i, True, chat, room) for i in range(n)]

    def submit(self, requests: list[Request]) -> None:
        """Queue all of the requests, or raise `Overloaded`."""
        with self._lock:
            known = *self._batch.running, *self._batch.preempted, *self._waiting
            held = [each for each in known if not each.is_over]
            if self._max_waiting is not None:
                if len(requests) > (most := self._max_running + self._max_waiting):
                    reason = f"expected at most {most} requests at once, got {len(requests)}"
                    raise ArgumentError(self._op, f"{reason}; ask for fewer", {"most": most})
                if len(held) + len(requests) > most:
                    reason = f"the queue is full, at {most} requests; try again later"
                    raise Overloaded(self._op, reason, {"limit": "queue"})
                pages = sum(pages_for(each.prompt_tokens) for each in (*held, *requests))
                if held and pages > self._cache.limit:
                    reason = f"the cache is full, at {self._cache.limit * PAGE} tokens"
                    raise Overloaded(self._op, f"{reason}; try again later", {"limit": "cache"})
            self._waiting += requests
            self._batch.counts["prompt_tokens"] += sum(each.prompt_tokens for each in requests)

    def cancel(self, request: Request) -> None:
        with self._lock:
            request.is_over = True
            if request in self._waiting:
                self._waiting.remove(request)

    @property
    def busy(self) -> bool:
        with self._lock:
            return bool(self._waiting or self._batch.running or self._batch.preempted)

    def stats(self) -> dict[str, int]:
        pools = [pool for each in self._decoders for pool in each.cache.all]
        return {name: self._batch.counts[name] for name in _COUNTERS.split()} | {
            "running": len(self._batch.running),
            "waiting": len(self._waiting),
            "cache_bytes": sum(each.cache.nbytes for each in self._decoders),
            "cache_used_bytes": sum(max(pool.used, 0) * pool.page_bytes for pool in pools),
            "cache_budget_bytes": self._cache.limit * self._page_bytes,
        }

    def run(
        self, requests: list[Request], rules: Rules | None = None
    ) -> Iterator[tuple[Request, Completion]]:
        """Yield the pieces of requests until all have ended, and raise the first error."""
        largest = max((each.most_pages for each in requests), default=0)
        self._allow(max(self._cache.limit, largest), self._cache.spare)
        self._batch.rules = rules
        self.submit(requests)
        while self._waiting or self._batch.running:
            for request, piece in self.step():
                if isinstance(piece, Exception):
                    raise piece
                yield request, piece

    def step(self) -> Events:
        """Read some of the new prompts, and find the next tokens of the other requests."""
        events: Events = []
        batch, self._is_stepping = self._batch, True
        batch.retire()
        if self._waiting:
            self._admit(events)
        batch.step(events)
        if batch.preempted:
            with self._lock:
                self._waiting.extendleft(each for each in batch.preempted if not each.is_over)
                batch.preempted.clear()
        batch.counts["steps"] += 1
        self._is_stepping = False
        return events

    def _allow(self, limit: int, spare: int) -> None:
        for each in self._decoders:
            each.cache.limit, each.cache.spare = limit, spare

    def _admit(self, events: Events) -> None:
        batch = self._batch
        with self._lock:
            places = self._max_running - len(batch.running)
            new = batch.fitting(list(itertools.islice(self._waiting, places))) if places else []
            batch.running += [self._waiting.popleft() for _ in new]
        if new:
            batch.start(new, events)
