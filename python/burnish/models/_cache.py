"""The keys and values that a language model has already computed."""

from __future__ import annotations

from collections.abc import Sequence

from burnish import _core
from burnish._base._sizes import is_always
from burnish._core import Tensor
from burnish.nn.functional._attention import scaled_dot_product_attention


class Cache:
    """What one call of a language model sees of the tokens before it.

    `stores` holds each layer's keys and then its values, as (batch * kv_heads * capacity, width):
    with one row for each position of each head, one scatter of whole rows writes a call's share.
    `starts` says how many tokens each example has had. The caller moves it on, so the padding
    after a short example is written like any token, and overwritten before a real one sees it.
    Padding that would pass the end lands on the last position, which must hold no real token.
    """

    def __init__(self, stores: Sequence[Tensor], starts: Tensor, capacity: int) -> None:
        self._stores, self._starts, self._capacity = stores, starts, capacity
        # Every layer with as many heads writes to the same rows.
        self._rows: dict[int, Tensor] = {}

    def positions(self, length: int) -> Tensor:
        """Return the positions of the next `length` tokens, as int64 (batch, length)."""
        positions = self._starts[:, None]
        if is_always(length, 1):
            return positions
        steps = _core.arange(length, device=positions.device)
        return _core.minimum(positions + steps, self._capacity - 1)

    def attend(
        self, layer_index: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None
    ) -> Tensor:
        """Keep `k` and `v`, and attend to all so far. Each is (batch, heads, length, width)."""
        batch, heads, length, _ = k.shape
        if (rows := self._rows.get(heads)) is None:
            firsts = _core.arange(batch * heads, device=k.device).reshape(batch, heads, 1)
            rows = self.positions(length)[:, None] + firsts * self._capacity
            self._rows[heads] = rows
        stores = self._stores[2 * layer_index : 2 * layer_index + 2]
        for store, new in zip(stores, (k, v), strict=True):
            store[rows] = new.astype(store.dtype)
        keys, values = (
            store.reshape(batch, heads, self._capacity, store.shape[1]) for store in stores
        )
        return scaled_dot_product_attention(
            q.astype(keys.dtype),
            keys,
            values,
            is_causal=True,
            scale=scale,
            enable_gqa=True,
            q_offset=self._starts,
        ).astype(q.dtype)
