"""Sequences of tokens, and the pages that hold their keys and values."""

from __future__ import annotations

import copy
import os

# It is what `hashlib` gives, without the megabytes of OpenSSL.
from _blake2 import blake2b
from array import array
from collections.abc import Callable, Iterable
from contextlib import suppress

from burnish._core import Tensor
from burnish._errors import OutOfMemory
from burnish.models._cache import PAGE
from burnish.models._engine.pages import Pool, pages_for

# The most tokens of a sequence that one call reads.
LONGEST_CHUNK = 256
# A pool that has to grow makes room for this many more tokens of each sequence, if they may come.
_LIKELY = 256
# The fewest tokens for which copying a page that is not full beats reading them again.
_SHORTEST_TAIL = 8


def digest(*parts: bytes | array[int]) -> bytes:
    """Return a name that nobody can find other contents for. Only the last part's size may vary."""
    return blake2b(b"".join(parts), digest_size=32).digest()


class Source:
    """What an encoder-decoder attends to: tokens, or the encoder's states of (1, length, width)."""

    def __init__(self, given: list[int] | Tensor) -> None:
        self.given = given
        if isinstance(given, Tensor):
            self.length, self.name = given.shape[1], os.urandom(32)
        else:
            self.length, self.name = len(given), digest(array("q", given))
        self.pages = array("q")

    def names(self) -> list[bytes]:
        return [b"%b%d" % (self.name, at) for at in range(pages_for(self.length))]


class Sequence:
    """Tokens, of which the first `known` have been read. It will have at most `most`."""

    __slots__ = (
        "is_long",
        "known",
        "most",
        "names",
        "pages",
        "published",
        "room",
        "source",
        "tokens",
    )

    def __init__(self, tokens: Iterable[int], most: int, source: Source | None = None) -> None:
        self.tokens, self.most, self.source = array("q", tokens), most, source
        self.known = 0
        # For each pool, the page of each stretch of positions, or 0 once a window has left it.
        self.pages: list[array[int]] = []
        # The positions from `known` up to this one can be written.
        self.room = 0
        # The names of its first full pages, and how many of those the pools have been told.
        self.names: list[bytes] = []
        self.published = 0
        # Whether its keys are those of a text past the model's `_long_after`.
        self.is_long = False

    def name(self, count: int) -> None:
        """Have `names` for at least `count` pages."""
        for at in range(len(self.names), count):
            self.names.append(self.name_up_to((at + 1) * PAGE))

    def name_up_to(self, end: int) -> bytes:
        """Return the name of the page that ends with token `end`. Those before it have theirs."""
        if at := (end - 1) // PAGE:
            before = self.names[at - 1]
        else:
            before = digest(bytes([self.is_long]), self.source.name if self.source else b"")
        return digest(before, self.tokens[at * PAGE : end])


class PagedCache:
    """Gives sequences their pages. Each pool has at most `limit`.

    A pool grows for the pages in use and for `spare` idle ones. Past that, idle ones are evicted.
    """

    def __init__(self, pools: list[Pool], sources: Pool | None) -> None:
        self.pools, self.sources = pools, sources
        self.all = [*pools, sources] if sources else pools
        self.page_bytes = sum(pool.page_bytes for pool in self.all)
        self.limit = self.spare = 0
        self._live: set[Sequence] = set()

    @property
    def nbytes(self) -> int:
        return sum(pool.size * pool.page_bytes for pool in self.all)

    def clear(self) -> None:
        for pool in self.all:
            pool.clear()

    def add(self, sequence: Sequence) -> None:
        sequence.pages = [array("q") for _ in self.pools]
        self._live.add(sequence)

    def remove(self, sequence: Sequence, *, may_go_on: bool = False) -> None:
        """Take its pages, if it has any. It keeps its tokens, and may be added again.

        If a later text `may_go_on` from its end, that finds its last page too, full or not.
        """
        if sequence not in self._live:
            return
        self.publish(sequence)
        if may_go_on and sequence.known % PAGE >= _SHORTEST_TAIL:
            for pool, pages in zip(self.pools, sequence.pages, strict=True):
                pool.publish(pages[sequence.known // PAGE], sequence.name_up_to(sequence.known))
        self.forget(sequence, 0)
        self._live.remove(sequence)

    def fork(self, sequence: Sequence) -> Sequence:
        """Return a twin that shares its pages. Whichever writes to one first gets a copy."""
        sequence.room = 0
        twin = copy.copy(sequence)
        twin.tokens, twin.names = sequence.tokens[:], sequence.names[:]
        twin.pages = [pages[:] for pages in sequence.pages]
        for pool, pages in zip(self.pools, twin.pages, strict=True):
            pool.hold(pages)
        self._live.add(twin)
        return twin

    def forget(self, sequence: Sequence, length: int) -> None:
        """Have the tokens past `length` count as unread, so that the caller may replace them."""
        sequence.known = min(sequence.known, length)
        full, count = length // PAGE, pages_for(sequence.known)
        if len(sequence.names) > full or len(sequence.pages[0]) > count:
            del sequence.names[full:]
            sequence.published, sequence.room = min(sequence.published, full), 0
        for pool, pages in zip(self.pools, sequence.pages, strict=True):
            # The end of a text is evicted before its beginning, which more texts share.
            pool.release(reversed(pages[count:]))
            del pages[count:]

    def publish(self, sequence: Sequence) -> None:
        """Let others find the pages that it has filled."""
        sequence.name(full := sequence.known // PAGE)
        for at in range(sequence.published, full):
            for pool, pages in zip(self.pools, sequence.pages, strict=True):
                pool.publish(pages[at], sequence.names[at])
        sequence.published = full

    def match(self, sequence: Sequence) -> int:
        """Skip the tokens, short of the last, whose pages are at hand. Return how many."""
        known = sequence.known
        self._match_pages(sequence)
        if sequence.known > known or not known:
            self._match_tail(sequence)
        return sequence.known - known

    def _match_tail(self, sequence: Sequence) -> None:
        first = sequence.known
        for end in range(
            min(first + PAGE, len(sequence.tokens)) - 1, first + _SHORTEST_TAIL - 1, -1
        ):
            name = sequence.name_up_to(end)
            if all(name in pool.named for pool in self.pools):
                for pool, pages in zip(self.pools, sequence.pages, strict=True):
                    pages.append(pool.named[name])
                    pool.hold(pages[-1:])
                sequence.known, sequence.room = end, 0
                return

    def _match_pages(self, sequence: Sequence) -> None:
        first, last = sequence.known // PAGE, (len(sequence.tokens) - 1) // PAGE
        sequence.name(last)
        count, usable = first, first
        for at in range(first, last):
            for pool in self.pools:
                if sequence.names[at] not in pool.named:
                    # A page that is missing does no harm once the window has left it.
                    usable = max(usable, at + 2 + pages_for(pool.window or last * PAGE))
            if usable > last:
                break
            count = at + 1 if at + 1 >= usable else count
        if count == first:
            return
        self.publish(sequence)
        for pool, pages in zip(self.pools, sequence.pages, strict=True):
            seen = _first_seen(pool, count * PAGE)
            found = [pool.named[sequence.names[i]] if i >= seen else 0 for i in range(first, count)]
            pool.hold(found)
            pool.release([*pages[: min(seen, first)], *pages[first:]])
            pages[:] = array("q", [0] * min(seen, first) + [*pages[seen:first], *found])
        sequence.known, sequence.published, sequence.room = count * PAGE, count, 0

    def prepare(self, sequence: Sequence, end: int) -> bool:
        """Make the positions from `known` to `end` writable. Return whether there was room."""
        if end <= sequence.room:
            return True
        self.publish(sequence)
        first, count = sequence.known // PAGE, pages_for(end)
        for pool, pages in zip(self.pools, sequence.pages, strict=True):
            left = _first_seen(pool, sequence.known)
            while left and pages[left - 1]:
                left -= 1
                pool.release([pages[left]])
                pages[left] = 0
            is_shared = first < len(pages) and not pool.is_writable(pages[first])
            if not self._has_room(pool, max(count - len(pages), 0) + is_shared):
                return False
            if is_shared:
                old, pages[first] = pages[first], pool.take()
                pool.copies[pages[first]] = old
                pool.release([old])
            pages.extend([pool.take() for _ in range(len(pages), count)])
        sequence.room = count * PAGE
        return True

    def expect(self) -> None:
        """Grow at once to what the sequences are likely to need, since each size is compiled."""
        for pool in self.pools:
            self._grow(pool, 0)

    def missing(self, sequence: Sequence) -> int:
        """Return how many more pages of a pool it may take to read its tokens, and one more."""
        return pages_for(len(sequence.tokens) + 1) - sequence.known // PAGE

    def available(self) -> int:
        return self.limit - max(pool.used for pool in self.pools)

    def find_source(self, source: Source) -> bool:
        """Give a source the pages that hold it, if all are still at hand."""
        assert self.sources is not None
        found = [self.sources.named.get(name, 0) for name in source.names()]
        if all(found):
            self.sources.hold(found)
            source.pages = array("q", found)
        return all(found)

    def place_sources(self, sources: list[Source]) -> None:
        """Give them new pages, of which the `limit` must leave enough."""
        pool = self.sources
        assert pool is not None
        counts = [pages_for(source.length) for source in sources]
        if (size := pool.used + sum(counts)) > pool.size:
            pool.grow(max(size, min(2 * pool.size, self.spare)), self.limit)
        for source, count in zip(sources, counts, strict=True):
            source.pages = array("q", [pool.take() for _ in range(count)])

    def release_source(self, source: Source) -> None:
        assert self.sources is not None
        self.sources.release(source.pages)
        source.pages = array("q")

    def _has_room(self, pool: Pool, count: int) -> bool:
        if count > pool.free:
            self._grow(pool, count)
        return count <= pool.free + pool.idle

    def _grow(self, pool: Pool, count: int) -> None:
        """Grow if `count` more pages, or those that are likely, would not leave the spare ones."""
        at, held = self.pools.index(pool), pool.used
        widest = self.limit if pool.window is None else pages_for(pool.window + LONGEST_CHUNK) + 2

        def coming(length: Callable[[Sequence], int]) -> int:
            total = 0
            for each in self._live:
                own = len(each.pages[at]) - _first_seen(pool, each.known)
                total += max(min(pages_for(length(each)) - len(each.pages[at]), widest - own), 0)
            return max(total, count)

        likely = held + coming(lambda each: min(each.most, len(each.tokens) + _LIKELY))
        if pool.size >= min(likely + min(pool.idle, self.spare), self.limit):
            return
        size = min(max(2 * pool.size, likely), held + coming(lambda each: each.most) + self.spare)
        # A device that is full is as a budget that is reached.
        with suppress(OutOfMemory):
            pool.grow(size, self.limit)


def _first_seen(pool: Pool, known: int) -> int:
    """Return the first page that the next tokens may see, even if a page of drafts is forgotten."""
    return 0 if pool.window is None else max((known - pool.window) // PAGE - 1, 0)
