"""Running a language model over a batch of sequences that grow, through one compiled function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from burnish import _core
from burnish._core import Tensor
from burnish._errors import ArgumentError
from burnish.models._cache import LONGEST_CHUNK
from burnish.models._compiled import compiled
from burnish.models._evaluating import evaluating

# The cache's length and a prompt's last chunk are rounded up, so that few programs serve all calls.
CAPACITY_STEP = 256
CHUNKS = (1, 16, 32, 64, 96, 128, 192, LONGEST_CHUNK)
# A large batch reads shorter chunks, to bound the activations.
MAX_CHUNK_TOKENS = 2048


@compiled
def advance(
    model: Any,
    capacity: int,
    stores: list[Tensor],
    tokens: Tensor,
    starts: Tensor,
    lasts: Tensor,
    are_long: Tensor | None,
) -> Tensor:
    """Read (batch, length) `tokens`, and return the float32 logits at each row's index in `lasts`.

    The cache is passed, so a trace holds none, and serves any number of sequences at once.
    One token for each row comes as (batch,), so that its trace is apart from that of chunks.
    """
    chunk = tokens if tokens.ndim == 2 else tokens[:, None]
    with evaluating(model):
        cache = model._cache(stores, starts, capacity)
        if are_long is not None:
            cache.are_long = are_long
        features = model._continued(chunk, cache)
        batch, length, width = features.shape
        if tokens.ndim == 2:
            rows = lasts + _core.arange(batch, device=lasts.device) * length
            features = features.reshape(-1, width)[rows][:, None]
        logits: Tensor = model.logits(features)
    return logits[:, 0].astype(_core.float32)


@compiled
def _copy(stores: list[Tensor], batch: int, heads: int, moves: Tensor) -> None:
    """Each of `moves` is a sequence to copy from, one to copy to, and a position."""
    sources, targets, positions = moves[:, :1], moves[:, 1:2], moves[:, 2:]
    each = _core.arange(heads, device=moves.device)
    for store in stores:
        slots = len(store) // (batch * heads)
        rows = each * slots + positions % slots
        store[targets * (heads * slots) + rows] = store[sources * (heads * slots) + rows]


class Decoder:
    """The cache of `batch` sequences, each of which stays shorter than `longest` tokens."""

    def __init__(self, op: str, model: Any, batch: int, longest: int) -> None:
        self._model = model
        self._capacity = min(longest + -longest % CAPACITY_STEP, model._context)
        example = activation_like(op, model)
        self._device = example.device
        self._stores = [
            _core.zeros(shape, example.dtype, device=self._device)
            for shape in model._cache_shapes(batch, self._capacity)
        ]
        # A subclass may add stores that no token changes.
        self._growing = len(self._stores)
        self._sequences: list[list[int]] = [[] for _ in range(batch)]
        self._long_after: int | None = model._long_after

    def read(self, rows: Sequence[Sequence[int]]) -> Tensor:
        """Add tokens to each sequence. Return the logits after each, unless it got none."""
        are_long = None
        if self._long_after is not None:
            rows, are_long = self._restarted(rows, self._long_after)
        longest = max(map(len, rows))
        if longest == 1:
            return self._run(rows, 1, are_long)
        chunk = max(n for n in CHUNKS if n <= max(MAX_CHUNK_TOKENS // len(rows), CHUNKS[1]))
        for first in range(0, longest, chunk):
            parts = [row[first : first + chunk] for row in rows]
            left = min(longest - first, chunk)
            newest = self._run(parts, min(n for n in CHUNKS if n >= left), are_long)
            if not first or all(parts):
                logits = newest
            else:
                goes_on = _core.asarray([[bool(part)] for part in parts], device=self._device)
                logits = _core.where(goes_on, newest, logits)
        return logits

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Make each of the sequences `targets` what its match in `sources` was."""
        moves = []
        for source, target in zip(sources, targets, strict=True):
            new, old = self._sequences[source], self._sequences[target]
            # A beginning that they share has the same keys, unless the length has a say in those.
            differing = (i for i, (a, b) in enumerate(zip(new, old, strict=False)) if a != b)
            same = next(differing, len(old)) if self._long_after is None else 0
            moves += [(source, target, position) for position in range(same, len(new))]
        if moves:
            # Repeats bring them to one of few lengths, so that few programs serve all steps.
            moves += moves[:1] * (max(16, 1 << (len(moves) - 1).bit_length()) - len(moves))
            batch, heads = len(self._sequences), self._model.config.kv_heads
            table = _core.asarray(moves, _core.int64, device=self._device)
            _copy(self._stores[: self._growing], batch, heads, table)
        copies = [list(self._sequences[source]) for source in sources]
        for target, sequence in zip(targets, copies, strict=True):
            self._sequences[target] = sequence

    def _restarted(
        self, rows: Sequence[Sequence[int]], limit: int
    ) -> tuple[list[list[int]], Tensor]:
        """Empty each sequence that is about to pass `limit`, and return all that it has to read."""
        whole, are_long = [], []
        for known, row in zip(self._sequences, rows, strict=True):
            are_long.append(len(known) + len(row) > limit)
            starts_again = are_long[-1] and len(known) <= limit
            whole.append([*known, *row] if starts_again else [*row])
            if starts_again:
                known.clear()
        return whole, _core.asarray(are_long, device=self._device)

    def _run(self, parts: Sequence[Sequence[int]], length: int, are_long: Tensor | None) -> Tensor:
        # Lists are quicker here: the weights have pushed NumPy out of the processor's caches.
        rows = [[*part] + [0] * (length - len(part)) for part in parts]
        tokens: Any = rows if length > 1 else [row[0] for row in rows]
        lasts = [max(len(part) - 1, 0) for part in parts]
        starts = [len(known) for known in self._sequences]
        for known, part in zip(self._sequences, parts, strict=True):
            known.extend(part)
        ids, firsts, ends = (
            _core.asarray(x, _core.int64, device=self._device) for x in (tokens, starts, lasts)
        )
        return advance(self._model, self._capacity, self._stores, ids, firsts, ends, are_long)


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
