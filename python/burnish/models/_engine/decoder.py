"""Running a language model over sequences that grow, and keeping its cache between calls."""

from __future__ import annotations

import itertools
import weakref
from array import array
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from burnish import _core
from burnish._base._devices import CACHE_CLEARERS
from burnish._core import Tensor
from burnish._errors import ArgumentError
from burnish._jit.steady import Steady
from burnish.models._compiled import compiled_for
from burnish.models._engine import steps
from burnish.models._engine.pages import Pool, pages_for
from burnish.models._engine.sequences import LONGEST_CHUNK, PagedCache, Sequence, Source

# A prompt's last chunk is padded to one of these, so that few programs serve all calls.
_CHUNKS = (16, 32, 48, 64, 96, 128, 192, LONGEST_CHUNK)
# The share of a device's memory that a model's cache may keep between calls.
_KEPT = 1 / 16
# About how many rows of a step take as long as compiling it.
_COMPILATION = 16
# The CPU's attention reads only the pages in use, so one wide table serves most lengths.
_WIDE_TABLE = 256

# A sequence, and how many of its unread tokens to read.
Part = tuple[Sequence, int]

_kept: weakref.WeakKeyDictionary[Any, Decoder] = weakref.WeakKeyDictionary()
CACHE_CLEARERS.append(_kept.clear)


class Decoder:
    """A model's compiled steps, and their cache. One engine uses it at a time."""

    def __init__(self, op: str, model: Any) -> None:
        like, config = activation_like(op, model), model.config
        self.model, self.device = model, like.device
        self.memory: int = _core.device_info(like.device)["memory"]
        self.long_after: int | None = model._long_after
        shape = config.kv_heads, config.head_width, like.dtype, like.device
        groups = steps.layers_by_window(model).items()
        self.cache = PagedCache(
            [Pool(len(layers), *shape, window) for window, layers in groups],
            Pool(config.layers, *shape, None) if model._has_source else None,
        )
        # Whether attention may copy all that a table lists.
        self._gathers = self.device.kind != "cpu" or like.dtype.itemsize < 4 or model._biases_scores
        self._steady = Steady()
        # Each function, and the axes of its tensors that vary: the rows of all, and the columns of
        # tokens and tables.
        functions: list[Callable[..., Any]] = [steps.decode, steps.read]
        self._functions = {
            function: (compiled_for(model, function), [1, *[3] * (chunks + len(self.cache.all)), 1])
            for chunks, function in enumerate(functions)
        }
        # Each pool's last table, which most steps use again, after its contents and its width.
        self._tables: dict[Pool, tuple[bytes, int, Tensor]] = {}
        # The batches that have been compiled for these other shapes, and the padding of the rest.
        self._shapes: Hashable = None
        self._batches: set[int] = set()
        self._padding: Counter[int] = Counter()

    @staticmethod
    def of(op: str, model: Any) -> Decoder:
        """Return the one that was kept, if the model would still fill its cache alike."""
        decoder = _kept.pop(model, None)
        if decoder is None or not decoder._steady.holds(model):
            del decoder
            return Decoder(op, model)
        decoder.model = model
        return decoder

    def keep(self) -> None:
        """Leave it, with no sequence, for the model's next engine. It goes when the model does."""
        # No guard here watches an encoder.
        if self.cache.sources or self.cache.nbytes > _KEPT * self.memory:
            self.cache.clear()
        model, self.model = self.model, None
        _kept[model] = self

    def lengthen(self, sequence: Sequence) -> bool:
        """Empty a sequence that has just become long, as all its keys change. Say if it has."""
        is_long = self.long_after is not None and len(sequence.tokens) > self.long_after
        if is_long == sequence.is_long:
            return False
        self.cache.forget(sequence, 0)
        sequence.is_long = is_long
        return True

    def ahead(self, sequence: Sequence) -> int:
        """Return how many tokens may be added to a sequence and read with the keys that it has."""
        most = sequence.most - 1
        if self.long_after is not None and not sequence.is_long:
            most = min(most, self.long_after)
        return most - len(sequence.tokens)

    def decode(self, parts: list[Part]) -> tuple[Tensor, Tensor]:
        """Return the logits after each token, and the likeliest. Rows of padding may follow."""
        # Lists are quicker here: the weights have pushed NumPy out of the processor's caches.
        rows, owners, longest = [], [], 0
        for sequence, count in parts:
            for at in range(sequence.known, end := sequence.known + count):
                rows.append([sequence.tokens[at], at, int(sequence.is_long)])
                owners.append(sequence)
            longest = max(longest, end)
        width, copies = self._width(longest), self._copies(owners) if self.cache.sources else 1
        if len(owners) > 1 and (spare := self._spare(len(owners) // copies, (width, copies))):
            # A repeated row writes what the first does, to the same place.
            rows += rows[:copies] * spare
            owners += owners[:copies] * spare
        scored = self._run(steps.decode, [self._ids(rows)], owners, 1, width, copies)
        for sequence, count in parts:
            sequence.known += count
        return scored

    def read(self, parts: list[Part], length: int) -> tuple[Tensor, Tensor]:
        """Return the logits after each part, of up to `length` tokens, and the likeliest."""
        rows = [[count, each.known, int(each.is_long)] for each, count in parts]
        tokens = [[*x.tokens[x.known : x.known + n], *[0] * (length - n)] for x, n in parts]
        owners = [sequence for sequence, _ in parts]
        width = self._width(max(each.known for each in owners) + length)
        scored = self._run(steps.read, [self._ids(rows), self._ids(tokens)], owners, length, width)
        for sequence, count in parts:
            sequence.known += count
            self.cache.publish(sequence)
        return scored

    def remember(self, sources: list[Source]) -> None:
        """Give sources their pages, through the encoder unless the cache has them."""
        cache, model = self.cache, self.model
        pool = cache.sources
        assert pool is not None
        distinct = {each.name: each for each in sources if not cache.find_source(each)}
        cache.place_sources(new := list(distinct.values()))
        for indices, states in model._encoded_sources([each.given for each in new], self.device):
            batch = [new[at] for at in indices]
            lengths = self._ids([each.length for each in batch])
            table = self._table(pool, [each.pages for each in batch], pages_for(states.shape[1]))
            compiled_for(model, steps.remember)(model, states, lengths, table, *pool.stores)
            for source in batch:
                for page, name in zip(source.pages, source.names(), strict=True):
                    pool.publish(page, name)
        for source in sources:
            if not source.pages:
                source.pages = distinct[source.name].pages[:]
                pool.hold(source.pages)

    def _run(
        self,
        function: Callable[..., Any],
        tensors: list[Tensor],
        owners: list[Sequence],
        length: int,
        width: int,
        copies: int = 1,
    ) -> tuple[Tensor, Tensor]:
        cache = self.cache
        kind: list[Hashable] = [function, len(owners), length, width]
        for at, pool in enumerate(cache.pools):
            tensors.append(self._table(pool, [each.pages[at] for each in owners], width))
        if cache.sources:
            sources = [each.source for each in owners[::copies] if each.source]
            width = _rounded(max(len(each.pages) for each in sources))
            tensors.append(self._table(cache.sources, [each.pages for each in sources], width))
            tensors.append(self._ids([each.length - 1 for each in sources]))
            kind += copies, width
        for pool in cache.all:
            if pool.copies:
                pool.copy()
            tensors += pool.stores
            kind.append(pool.size)
        jitted, free = self._functions[function]
        return self._steady(jitted, tuple(kind), self.model, tensors, free)  # type: ignore[no-any-return]

    def _width(self, length: int) -> int:
        count = pages_for(length)
        if self._gathers:
            return _rounded(count)
        width = _WIDE_TABLE
        while width < count:
            width *= 4
        return width

    def _copies(self, owners: list[Sequence]) -> int:
        """Return how many neighbours share each source, if that is the same for all."""
        runs = {len(list(run)) for _, run in itertools.groupby(x.source for x in owners)}
        return runs.pop() if len(runs) == 1 else 1

    def _spare(self, batch: int, shapes: Hashable) -> int:
        """Return how far to pad a batch: to one that is compiled, until that has cost as much."""
        if self._shapes != (shapes := (shapes, self.cache.nbytes)):
            self._shapes, self._batches, self._padding = shapes, set(), Counter()
        if batch in self._batches:
            return 0
        spare = min((each for each in self._batches if each > batch), default=batch) - batch
        self._padding[batch] += spare
        if spare and self._padding[batch] <= _COMPILATION:
            return spare
        self._batches.add(batch)
        return 0

    def _ids(self, numbers: list[Any]) -> Tensor:
        return _core.asarray(numbers, _core.int64, device=self.device)

    def _table(self, pool: Pool, pages: list[array[int]], width: int) -> Tensor:
        contents = b"".join([each.tobytes().ljust(8 * width, b"\0") for each in pages])
        if (last := self._tables.get(pool)) is None or last[0] != contents or last[1] != width:
            table = np.frombuffer(contents, np.int64).reshape(-1, width)
            last = self._tables[pool] = contents, width, _core.asarray(table, device=self.device)
        return last[2]


def padded(count: int) -> int:
    """Return the length at which a chunk of `count` tokens is read."""
    return min(length for length in _CHUNKS if length >= count)


def _rounded(count: int) -> int:
    """Return the next of 1, 2, 4, 8, 12, 16, 24, 32, 48 and so on."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if 8 < count <= power * 3 // 4 else power


def activation_like(op: str, model: Any) -> Tensor:
    """Return a tensor with the activations' dtype and device: a norm's weight, if there is one."""
    found = None
    for _, tensor in model._tensors(unsaved=False):
        if tensor.dtype.kind == "f":
            found = tensor
            if tensor.ndim == 1:
                break
    if found is None:
        raise ArgumentError(op, f"expected a model with float weights, got {type(model).__name__}")
    return found  # type: ignore[no-any-return]
