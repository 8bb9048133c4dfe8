"""The scheduler: which requests run, and what each step reads."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Self

from burnish._base import _arguments
from burnish._errors import ArgumentError, OutOfMemory, Overloaded
from burnish.models._cache import PAGE
from burnish.models._engine.choosing import Rules, choose
from burnish.models._engine.decoder import CHUNKS, Decoder, Part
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
from burnish.models._engine.sequences import LONGEST_CHUNK, Sequence
from burnish.models._options import Options, read_options
from burnish.models._replies import Completion

# With no budget given: its share of the device's memory, and the bytes of idle pages to grow for.
_BUDGET, _SPARE = 1 / 4, 256 << 20
# The most tokens of prompts in a step. While others wait, that is a chunk and a short prompt.
_BETWEEN_STEPS, _AT_ONCE = LONGEST_CHUNK + 64, 2048
# The most sequences that one call of `generate` decodes together.
_SEQUENCES = 256
_COUNTERS = (
    "prompt_tokens cached_tokens new_tokens drafted_tokens accepted_tokens steps preemptions"
)


class Engine:
    """Decodes up to `max_running` requests together, with a cache of at most `memory` bytes.

    It has no thread of its own. One thread at a time calls `step`, and any may call the rest.
    """

    rules: Rules | None = None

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
        self._decoder, self._drafter = Decoder.of(op, model), None
        self._decoders, self._cache = [self._decoder], self._decoder.cache
        if draft is not None:
            self._decoders += [] if isinstance(draft, str) else [Decoder.of(op, draft)]
            self._drafter = Drafter(*self._decoders[1:] or [None])
        self._page_bytes = sum(each.cache.page_bytes for each in self._decoders)
        budget = int(_BUDGET * self._decoder.memory) if memory is None else memory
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
        # Whether those that have read their prompts go on while others read.
        self._interleaves = True
        # The lock guards the queue, and each move between it and the running, oldest first.
        self._lock = threading.Lock()
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []
        self._counts = dict.fromkeys(_COUNTERS.split(), 0)
        self._is_stepping = False

    @classmethod
    def for_call(cls, op: str, model: Any, options: Options, draft: Any = None) -> Self:
        """Return an engine for `run`, which takes no memory for the sake of later calls."""
        most = max(_SEQUENCES // options.num_beams, 1)
        engine = cls(model, max_running=most, max_waiting=None, draft=draft, op=op)
        engine._allow(engine._cache.limit, 0)
        engine._interleaves = False
        return engine

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """Leave the cache to the model's next engine, unless a step was cut short."""
        if not self._is_stepping:
            for request in self._running:
                self._release(request)
            for decoder in self._decoders:
                decoder.keep()

    def requests(
        self, op: str, prompt: Any, n: int = 1, chat: bool = False, **keywords: Any
    ) -> list[Request]:
        """Return `n` checked requests for a prompt. With `chat`, it is a rendered chat."""
        model, n = self._model, _arguments.integer(op, "n", n, low=1)
        options = seeded(read_options(op, model, keywords))
        ids, chat = prompt_ids(op, model, prompt, is_rendered=chat), chat or is_chat(prompt)
        room = max(self._cache.limit // options.num_beams - 1, 0) * PAGE
        return [request_for(op, model, options, ids, i, True, chat, room) for i in range(n)]

    def submit(self, requests: list[Request]) -> None:
        """Queue all of the requests, or raise `Overloaded`."""
        with self._lock:
            held = [each for each in (*self._running, *self._waiting) if not each.is_over]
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
            self._counts["prompt_tokens"] += sum(each.prompt_tokens for each in requests)

    def cancel(self, request: Request) -> None:
        with self._lock:
            request.is_over = True
            if request in self._waiting:
                self._waiting.remove(request)

    @property
    def busy(self) -> bool:
        with self._lock:
            return bool(self._waiting or self._running)

    def stats(self) -> dict[str, int]:
        pools = [pool for each in self._decoders for pool in each.cache.all]
        return self._counts | {
            "running": len(self._running),
            "waiting": len(self._waiting),
            "cache_bytes": sum(pool.size * pool.page_bytes for pool in pools),
            "cache_used_bytes": sum(max(pool.used, 0) * pool.page_bytes for pool in pools),
            "cache_budget_bytes": self._cache.limit * self._page_bytes,
        }

    def run(self, requests: list[Request]) -> Iterator[tuple[Request, Completion]]:
        """Yield the pieces of requests until all have ended, and raise the first error."""
        largest = max((each.most_pages for each in requests), default=0)
        self._allow(max(self._cache.limit, largest), self._cache.spare)
        self.submit(requests)
        while self._waiting or self._running:
            for request, piece in self.step():
                if isinstance(piece, Exception):
                    raise piece
                yield request, piece

    def step(self) -> Events:
        """Read some of the new prompts, and find the next tokens of the other requests."""
        events: Events = []
        self._is_stepping = True
        self._retire()
        if self._waiting:
            self._admit(events)
        if self._decoder.long_after is not None:
            for request in self._running:
                request.is_reading |= any([self._decoder.lengthen(x) for x in request.sequences])
        ready = [each for each in self._running if not each.is_reading]
        if len(ready) < len(self._running):
            chunks = self._chunks(events)
            waits = chunks and not self._interleaves
            ready = [each for each in self._running if not (each.is_reading or waits)]
            for length, parts in chunks.items():
                self._guarded([request for request, _ in parts], events, self._read, parts, length)
        if ready:
            self._guarded(ready, events, self._decode, ready)
        self._retire()
        self._counts["steps"] += 1
        self._is_stepping = False
        return events

    def _allow(self, limit: int, spare: int) -> None:
        for each in self._decoders:
            each.cache.limit, each.cache.spare = limit, spare

    def _guarded(
        self, requests: list[Request], events: Events, work: Callable[..., None], *args: Any
    ) -> None:
        """Do work for some requests. If it fails as a whole, they alone do."""
        try:
            work(*args, events)
        except Exception as error:
            for request in requests:
                # Their pages may hold anything.
                for sequence in request.sequences if request in self._running else ():
                    self._cache.forget(sequence, 0)
                request.emit(error, events)

    def _release(self, request: Request) -> None:
        for sequence in request.sequences:
            self._cache.remove(sequence)
        if request.source is not None:
            self._cache.release_source(request.source)
        if self._drafter is not None:
            self._drafter.drop(request)

    def _retire(self) -> None:
        for request in self._running[:]:
            if request.is_over:
                self._release(request)
                self._counts["new_tokens"] += request.new_tokens
                with self._lock:
                    self._running.remove(request)

    def _admit(self, events: Events) -> None:
        """Start those at the head of the queue whose tokens fit beside the others' next page."""
        if len(self._running) >= self._max_running:
            return
        cache, new = self._cache, []
        room = cache.available() - sum(map(self._missing, self._running))
        source_room = cache.limit - (cache.sources.used if cache.sources else 0)
        with self._lock:
            while self._waiting and len(self._running) < self._max_running:
                request = self._waiting[0]
                room -= self._missing(request)
                source_room -= pages_for(request.source.length) if request.source else 0
                if self._running and min(room, source_room) < 0:
                    break
                self._running.append(self._waiting.popleft())
                new.append(request)
        for request in new:
            request.is_reading = True
            for sequence in request.sequences:
                cache.add(sequence)
            if not request.limit:
                request.emit("length", events)
        if new := [each for each in new if not each.is_over]:
            self._guarded(new, events, self._start, new)
        self._retire()

    def _missing(self, request: Request) -> int:
        return sum(map(self._cache.missing, request.sequences)) + request.options.num_beams - 1

    def _start(self, requests: list[Request], events: Events) -> None:
        if sources := [each.source for each in requests if each.source]:
            self._decoder.remember(sources)
        for request in requests:
            self._match(request)
        self._cache.expect()

    def _match(self, request: Request) -> None:
        for sequence in request.sequences:
            self._decoder.lengthen(sequence)
            skipped = self._cache.match(sequence)
            if len(sequence.tokens) == request.prefix and not request.was_preempted:
                request.cached_tokens += skipped
                self._counts["cached_tokens"] += skipped

    def _chunks(self, events: Events) -> dict[int, list[tuple[Request, Part]]]:
        """Return what to read of the prompts in this step, by the length that it is padded to."""
        chunks: dict[int, list[tuple[Request, Part]]] = {}
        left, begun = _BETWEEN_STEPS if self._interleaves else _AT_ONCE, set()
        for request in [each for each in self._running if each.is_reading]:
            if request not in self._running:
                break
            self._match(request)
            request.is_reading = any(len(x.tokens) - x.known > 1 for x in request.sequences)
            for sequence in request.sequences if request.is_reading else ():
                # Beams need their logits from one call, so they leave their last tokens to it.
                unread = len(sequence.tokens) - sequence.known - (len(request.sequences) > 1)
                count = min(unread, LONGEST_CHUNK)
                length = min(n for n in CHUNKS if n >= count)
                # A page that another is about to fill will be at hand in the next step.
                name = sequence.names[sequence.known // PAGE :][:1]
                if not count or length > left or begun.intersection(name):
                    continue
                if not self._prepared(request, sequence, count, events):
                    break
                begun.update(name)
                chunks.setdefault(length, []).append((request, (sequence, count)))
                left -= length
        return chunks

    def _prepared(self, request: Request, sequence: Sequence, count: int, events: Events) -> bool:
        """Make room to read tokens, by sending the newest requests back to the queue if need be."""
        while not self._cache.prepare(sequence, sequence.known + count):
            if len(self._running) == 1:
                reason = "the device has no memory for the cache; ask for fewer tokens"
                request.emit(OutOfMemory(request.op, reason), events)
                return False
            self._release(newest := self._running[-1])
            newest.is_reading = newest.was_preempted = True
            self._counts["preemptions"] += 1
            with self._lock:
                self._running.pop()
                self._waiting.extendleft(() if newest.is_over else [newest])
            if newest is request:
                return False
        return True

    def _read(self, chunks: list[tuple[Request, Part]], length: int, events: Events) -> None:
        if not (chunks := [each for each in chunks if each[0] in self._running]):
            return
        logits, likeliest = self._decoder.read([part for _, part in chunks], length)
        rows = [at for at, (_, (x, _)) in enumerate(chunks) if x.known == len(x.tokens)]
        if not (requests := [chunks[row][0] for row in rows]):
            return
        if len(rows) < len(chunks):
            logits, likeliest = logits[rows], likeliest[rows]
        for request in requests:
            request.is_reading = False
        choose(requests, logits, likeliest, self._cache, self.rules, events)

    def _decode(self, ready: list[Request], events: Events) -> None:
        for request in ready:
            for sequence in () if request.is_reading else request.sequences:
                if sequence.known >= sequence.room and not self._prepared(
                    request, sequence, 1, events
                ):
                    break
        if not (ready := [x for x in ready if not (x.is_reading or x.is_over)]):
            return
        drafted = self._draft(self._drafter, ready) if self._drafter else ()
        parts = [(x, request.drafted + 1) for request in ready for x in request.sequences]
        choose(ready, *self._decoder.decode(parts), self._cache, self.rules, events)
        for request, count, before in drafted:
            accepted = max(request.new_tokens - before - 1, 0)
            self._drafter.note(request, count, accepted)  # type: ignore[union-attr]
            self._counts["drafted_tokens"] += count
            self._counts["accepted_tokens"] += accepted

    def _draft(self, drafter: Drafter, ready: list[Request]) -> list[tuple[Request, int, int]]:
        """Add drafts where there is room. Return how many each has, and its new tokens so far."""
        drafted = []
        for request, tokens in drafter.propose(ready, self._decoder).items():
            sequence = request.sequences[0]
            if request.matcher is not None:
                del tokens[request.matcher.allowed_prefix(tokens) :]
            if tokens and self._cache.prepare(sequence, len(sequence.tokens) + len(tokens)):
                sequence.tokens.extend(tokens)
                request.drafted = len(tokens)
                drafted.append((request, len(tokens), request.new_tokens))
        return drafted
