"""A pool of pages: their memory, who uses them, and what those that nobody uses still hold."""

from __future__ import annotations

import heapq
from collections import OrderedDict
from collections.abc import Iterable

from burnish import _core
from burnish._core import Device, DType, Tensor
from burnish._errors import OutOfMemory
from burnish.models._cache import PAGE, head_rows
from burnish.models._compiled import compiled

# Pages are evicted this many at a time, so that neighbours are taken together.
_RUN = 8
# With page 0, a pool has a multiple of this many, so that few programs serve all calls.
_STEP = 4


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class Pool:
    """The pages of `layers` layers whose queries see the same `window`. They are numbered from 1.

    A page may have a name, which stands for all the tokens up to its last one. It is then never
    written again. When its last user leaves it is idle, and can be found until it is evicted.
    """

    def __init__(
        self, layers: int, heads: int, width: int, dtype: DType, device: Device, window: int | None
    ) -> None:
        self._layers, self._heads, self._width, self.window = layers, heads, width, window
        self._dtype, self._device = dtype, device
        self.page_bytes = 2 * layers * heads * PAGE * width * dtype.itemsize
        self.clear()

    def clear(self) -> None:
        """Give back all memory. No page may be in use."""
        self.stores: list[Tensor] = []
        self.size = 0
        self._users = [0]
        # A heap, since attention is faster on pages that follow each other.
        self._free: list[int] = []
        # From the one that was used longest ago.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._names: dict[int, bytes] = {}
        self.named: dict[bytes, int] = {}
        # The page that each of these has yet to be filled from.
        self.copies: dict[int, int] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def used(self) -> int:
        return self.size - len(self._free) - len(self._idle)

    def take(self) -> int:
        """Return a page with one user. One must be free or idle."""
        for _ in range(0 if self._free else min(_RUN, len(self._idle))):
            page, _ = self._idle.popitem(last=False)
            del self.named[self._names.pop(page)]
            heapq.heappush(self._free, page)
        page = heapq.heappop(self._free)
        self._users[page] = 1
        return page

    def hold(self, pages: Iterable[int]) -> None:
        """Add a user to each page. Here and in `release`, 0 stands for none."""
        for page in filter(None, pages):
            self._users[page] += 1
            self._idle.pop(page, None)

    def release(self, pages: Iterable[int]) -> None:
        for page in filter(None, pages):
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self._names:
                self._idle[page] = None
            else:
                heapq.heappush(self._free, page)

    def publish(self, page: int, name: bytes) -> None:
        if page and name not in self.named and page not in self._names:
            self.named[name], self._names[page] = page, name

    def is_writable(self, page: int) -> bool:
        return self._users[page] == 1 and page not in self._names

    def copy(self) -> None:
        """Carry out the `copies`."""
        pairs = list(self.copies.items())
        # Repeats bring them to one of few lengths, so that few programs serve all steps.
        pairs += pairs[:1] * ((1 << (len(pairs) - 1).bit_length()) - len(pairs))
        _copy(self.stores, self._heads, _core.asarray(pairs, _core.int64, device=self._device))
        self.copies.clear()

    def grow(self, size: int, limit: int) -> None:
        """Have at least `size` pages, or else `limit`. If it raises, it stays as it is."""
        size = min(size + -(size + 1) % _STEP, limit)
        try:
            self._resize(size)
        except OutOfMemory:
            self._resize(self.size)
            raise
        self._free += range(self.size + 1, size + 1)
        self._users += [0] * (size - self.size)
        self.size = size

    def _resize(self, size: int) -> None:
        """Replace one store at a time, so that only one is there twice."""
        heads, slots, width = self._heads, (size + 1) * PAGE, self._width
        if not (size and self.size):
            shape, count = (heads * slots, width), 2 * self._layers if size else 0
            self.stores = [
                _core.zeros(shape, self._dtype, device=self._device) for _ in range(count)
            ]
            return
        for at, store in enumerate(self.stores):
            if len(store) != heads * slots:
                new = _core.zeros((heads, slots, width), self._dtype, device=self._device)
                kept = (self.size + 1) * PAGE
                new[:, :kept] = store.reshape(heads, -1, width)[:, :kept]
                self.stores[at] = new.reshape(-1, width)


@compiled
def _copy(stores: list[Tensor], heads: int, pairs: Tensor) -> None:
    """Each of `pairs` is a page to copy to, and one to copy from."""
    rows = head_rows(stores[0], heads)[:, None] + _core.arange(PAGE, device=pairs.device)
    targets, sources = (pairs[:, at, None, None] * PAGE + rows for at in (0, 1))
    for store in stores:
        store[targets] = store[sources]
