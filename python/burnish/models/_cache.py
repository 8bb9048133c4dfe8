"""The keys and values that a language model has already computed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from burnish import _core
from burnish._base._sizes import is_always
from burnish._core import Tensor
from burnish.nn.functional._attention import scaled_dot_product_attention

# The most tokens of a sequence that one call reads.
LONGEST_CHUNK = 256


def slots(capacity: int, window: int | None) -> int:
    """Return how many positions a layer keeps. Beside a window, there is room for one chunk."""
    return capacity if window is None else min(capacity, window + LONGEST_CHUNK)


class Cache:
    """What one call of a language model sees of the tokens before it.

    `stores` holds each layer's keys and then its values, as (batch * kv_heads * slots, width):
    with one row for each position of each head, one scatter of whole rows writes a call's share.
    A layer with fewer slots than the `capacity` uses them as a ring.
    `starts` says how many tokens each example has had. The caller moves it on, so the padding
    after a short example is written like any token, and overwritten before a real one sees it.
    Padding that would pass the end lands on the last position, which must hold no real token.
    """

    # For a model with a `_long_after`: whether each example is to grow longer than that.
    are_long: Tensor | None = None

    def __init__(self, stores: Sequence[Tensor], starts: Tensor, capacity: int) -> None:
        self._stores, self._starts, self.capacity = stores, starts, capacity
        # Layers of one shape write to the same rows, and those with one window see the same slots.
        self._rows: dict[tuple[int, int], Tensor] = {}
        self._masks: dict[int, Tensor] = {}

    def positions(self, length: int) -> Tensor:
        """Return the positions of the next `length` tokens, as int64 (batch, length)."""
        positions = self._starts[:, None]
        if is_always(length, 1):
            return positions
        steps = _core.arange(length, device=positions.device)
        return _core.minimum(positions + steps, self.capacity - 1)

    def attend(
        self,
        layer_index: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float | None = None,
        *,
        window: int | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Keep `k` and `v`, and attend to all so far. Each is (batch, heads, length, width).

        A `bias` of (batch, heads, length, capacity) adds to the scores of a layer with no window.
        """
        batch, heads, length, _ = k.shape
        size = slots(self.capacity, window)
        is_ring = window is not None and size < self.capacity
        if (rows := self._rows.get(key := (heads, window if is_ring and window else 0))) is None:
            firsts = _core.arange(batch * heads, device=k.device).reshape(batch, heads, 1) * size
            places = self.positions(length)[:, None]
            rows = self._rows[key] = firsts + (places % size if is_ring else places)
        stores = self._stores[2 * layer_index : 2 * layer_index + 2]
        for store, new in zip(stores, (k, v), strict=True):
            store[rows] = new.astype(store.dtype)
        keys, values = (store.reshape(batch, heads, size, store.shape[1]) for store in stores)

        seen: dict[str, Any]
        if window and is_ring:
            filled = _core.minimum(self._starts + length, size)
            seen = {"attn_mask": self._ring_mask(length, window, size), "kv_lengths": filled}
        else:
            seen = {"is_causal": True, "q_offset": self._starts, "window": window}
            seen["attn_mask"] = None if bias is None else bias.astype(keys.dtype)
        return scaled_dot_product_attention(
            q.astype(keys.dtype), keys, values, scale=scale, enable_gqa=True, **seen
        ).astype(q.dtype)

    def _ring_mask(self, length: int, window: int, size: int) -> Tensor:
        """Return which slots each query sees, as (batch, 1, length, size)."""
        if window not in self._masks:
            places = self.positions(length)[:, None, :, None]
            ages = (places + size - _core.arange(size, device=places.device)) % size
            self._masks[window] = (ages < window) & (ages <= places)
        return self._masks[window]
