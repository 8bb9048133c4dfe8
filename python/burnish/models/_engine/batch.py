"""The running requests, and what each step reads of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from burnish._errors import OutOfMemory
from burnish.models._cache import PAGE
from burnish.models._engine.choosing import Rules, choose
from burnish.models._engine.decoder import Decoder, Part, padded
from burnish.models._engine.drafts import Drafter
from burnish.models._engine.pages import pages_for
from burnish.models._engine.requests import Events, Request
from burnish.models._engine.sequences import LONGEST_CHUNK, Sequence

# The most tokens of prompts in a step. While others wait, that is a chunk and a short prompt.
_BETWEEN_STEPS, _AT_ONCE = LONGEST_CHUNK + 64, 2048


class Batch:
    """Only the thread that steps changes it. `running` starts with the oldest."""

    rules: Rules | None = None
    # Whether those that have read their prompts go on while others read.
    interleaves = True

    def __init__(self, decoder: Decoder, drafter: Drafter | None) -> None:
        self._decoder, self._cache, self._drafter = decoder, decoder.cache, drafter
        self.running: list[Request] = []
        # Those that have had to give up their pages, newest first, for the queue to take back.
        self.preempted: list[Request] = []
        self.counts: Counter[str] = Counter()

    def fitting(self, requests: list[Request]) -> list[Request]:
        """Return the first few, whose tokens fit beside the next page of each that is running."""
        cache = self._cache
        room = cache.available() - sum(map(self._missing, self.running))
        source_room = cache.limit - (cache.sources.used if cache.sources else 0)
        for at, request in enumerate(requests):
            room -= self._missing(request)
            source_room -= pages_for(request.source.length) if request.source else 0
            if (at or self.running) and min(room, source_room) < 0:
                return requests[:at]
        return requests

    def start(self, requests: list[Request], events: Events) -> None:
        """Begin with those that have just joined `running`."""
        for request in requests:
            request.is_reading = True
            for sequence in request.sequences:
                self._cache.add(sequence)
            if not request.limit:
                request.emit("length", events)
        if requests := [each for each in requests if not each.is_over]:
            self._guarded(requests, events, self._start, requests)
        self.retire()

    def step(self, events: Events) -> None:
        if self._decoder.long_after is not None:
            for request in self.running:
                request.is_reading |= any([self._decoder.lengthen(x) for x in request.sequences])
        ready = [each for each in self.running if not each.is_reading]
        if len(ready) < len(self.running):
            chunks = self._chunks(events)
            waits = chunks and not self.interleaves
            ready = [each for each in self.running if not (each.is_reading or waits)]
            for length, parts in chunks.items():
                self._guarded([request for request, _ in parts], events, self._read, parts, length)
        if ready:
            self._guarded(ready, events, self._decode, ready)
        self.retire()

    def _guarded(
        self, requests: list[Request], events: Events, work: Callable[..., None], *args: Any
    ) -> None:
        """Do work for some requests. If it fails as a whole, they alone do."""
        try:
            work(*args, events)
        except Exception as error:
            for request in requests:
                # Their pages may hold anything.
                for sequence in request.sequences if request in self.running else ():
                    self._cache.forget(sequence, 0)
                request.emit(error, events)

    def _release(self, request: Request) -> None:
        for sequence in request.sequences:
            self._cache.remove(sequence, may_go_on=request.search is None)
        if request.source is not None:
            self._cache.release_source(request.source)
        if self._drafter is not None:
            self._drafter.drop(request)

    def retire(self) -> None:
        for request in self.running[:]:
            if request.is_over:
                self._release(request)
                self.counts["new_tokens"] += request.new_tokens
                self.running.remove(request)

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
                self.counts["cached_tokens"] += skipped

    def _chunks(self, events: Events) -> dict[int, list[tuple[Request, Part]]]:
        """Return what to read of the prompts in this step, by the length that it is padded to."""
        chunks: dict[int, list[tuple[Request, Part]]] = {}
        left = _BETWEEN_STEPS if self.interleaves else _AT_ONCE
        begun: set[bytes] = set()
        for request in [each for each in self.running if each.is_reading]:
            if request not in self.running:
                break
            self._match(request)
            request.is_reading = any(len(x.tokens) - x.known > 1 for x in request.sequences)
            for sequence in request.sequences if request.is_reading else ():
                # Beams need their logits from one call, so they leave their last tokens to it.
                unread = len(sequence.tokens) - sequence.known - (len(request.sequences) > 1)
                count = min(unread, LONGEST_CHUNK)
                length = padded(count)
                # A page that another is about to fill will be at hand in the next step.
                name = sequence.names[sequence.known // PAGE : sequence.known // PAGE + 1]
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
            if len(self.running) == 1:
                reason = "the device has no memory for the cache; ask for fewer tokens"
                request.emit(OutOfMemory(request.op, reason), events)
                return False
            self._release(newest := self.running[-1])
            newest.is_reading = newest.was_preempted = True
            self.counts["preemptions"] += 1
            self.preempted.append(newest)
            self.running.pop()
            if newest is request:
                return False
        return True

    def _read(self, chunks: list[tuple[Request, Part]], length: int, events: Events) -> None:
        if not (chunks := [each for each in chunks if each[0] in self.running]):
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
        drafted = self._draft(self._drafter, ready, events) if self._drafter else ()
        parts = [(x, request.drafted + 1) for request in ready for x in request.sequences]
        choose(ready, *self._decoder.decode(parts), self._cache, self.rules, events)
        for request, count, before in drafted:
            accepted = max(request.new_tokens - before - 1, 0)
            assert self._drafter is not None
            self._drafter.note(request, count, accepted)
            self.counts["drafted_tokens"] += count
            self.counts["accepted_tokens"] += accepted

    def _draft(
        self, drafter: Drafter, ready: list[Request], events: Events
    ) -> list[tuple[Request, int, int]]:
        """Add drafts where there is room. Return how many each has, and its new tokens so far."""
        drafted = []
        for request, tokens in drafter.propose(ready, self._decoder).items():
            sequence = request.sequences[0]
            try:
                if request.matcher is not None:
                    del tokens[request.matcher.allowed_prefix(tokens) :]
            except Exception as error:
                request.emit(error, events)
                continue
            if tokens and self._cache.prepare(sequence, len(sequence.tokens) + len(tokens)):
                sequence.tokens.extend(tokens)
                request.drafted = len(tokens)
                drafted.append((request, len(tokens), request.new_tokens))
        return drafted
