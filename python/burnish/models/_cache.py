"""The keys and values that a language model has already computed, as one of its calls sees them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

from burnish import _core
from burnish._base._devices import autocast
from burnish._base._sizes import is_always
from burnish._core import Tensor
from burnish.nn.functional._attention import scaled_dot_product_attention

if TYPE_CHECKING:
    from burnish.models._blocks.memory import Memory

# The positions in a page.
PAGE = 32


class Paged:
    """The stores of some layers, and a `table` of (examples, count) with each example's pages.

    `stores` holds each layer's keys and then its values, as (heads * slots, width): with one row
    for each slot of each head, one scatter of whole rows writes a call's share.
    """

    def __init__(self, stores: Sequence[Tensor], heads: int, table: Tensor) -> None:
        self.stores, self.heads, self.table = stores, heads, table

    def rows(self, places: Tensor) -> Tensor:
        """From positions of (examples, length) to a store's rows, as (examples, heads, length)."""
        slots = _core.take_along_axis(self.table, places // PAGE, 1) * PAGE + places % PAGE
        return slots[:, None] + head_rows(self.stores[0], self.heads)[:, None]

    def attend(
        self,
        layer: int,
        q: Tensor,
        starts: Tensor,
        scale: float | None,
        window: int | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Let query `i` of each example see the positions up to its start plus `i`."""
        keys, values = (
            store.reshape(self.heads, -1, store.shape[1])
            for store in self.stores[2 * layer : 2 * layer + 2]
        )
        if bias is None:
            # The CPU reads a pool in place only in the pool's own dtype.
            with autocast(None) if q.device.kind == "cpu" else nullcontext():
                return _core.paged_attention(
                    q.astype(keys.dtype), keys, values, self.table, starts, PAGE, scale, window
                ).astype(q.dtype)
        # A bias needs the keys side by side. What others have left in a page may not be finite.
        places = _core.arange(self.table.shape[1] * PAGE, device=q.device)
        is_written = (places < (starts + q.shape[2])[:, None])[:, None, :, None]
        keys, values = (_core.where(is_written, self._gathered(x), 0) for x in (keys, values))
        return scaled_dot_product_attention(
            q.astype(keys.dtype),
            keys,
            values,
            bias.astype(keys.dtype),
            is_causal=True,
            scale=scale,
            enable_gqa=True,
            q_offset=starts,
            window=window,
        ).astype(q.dtype)

    def _gathered(self, store: Tensor) -> Tensor:
        heads, slots, width = store.shape
        firsts = _core.arange(heads, device=store.device)[:, None] * (slots // PAGE)
        pages = store.reshape(-1, PAGE * width)[self.table[:, None] + firsts]
        return pages.reshape(self.table.shape[0], heads, -1, width)


def head_rows(store: Tensor, heads: int) -> Tensor:
    """Return the first row of each head in a store."""
    return _core.arange(heads, device=store.device) * (store.shape[0] // heads)


class Cache:
    """What one call of a language model sees of the tokens before it.

    `layers` has each layer's pages and its number among those that share them. `starts` says how
    many tokens each example has had. Past its `counts`, an example's tokens are padding. They write
    zeros, into its own pages or into page 0, which so holds nothing of anyone's.
    """

    # For a model with a `_long_after`: whether each example is to grow longer than that.
    are_long: Tensor | None = None
    # For an encoder-decoder.
    memory: Memory

    def __init__(
        self,
        layers: Sequence[tuple[Paged, int]],
        starts: Tensor,
        counts: Tensor | None,
        context: int,
    ) -> None:
        self._layers, self._starts, self._counts, self._context = layers, starts, counts, context
        self._rows: dict[Paged, Tensor] = {}

    @property
    def capacity(self) -> int:
        """How many positions the tables have room for."""
        return self._layers[0][0].table.shape[1] * PAGE

    def positions(self, length: int) -> Tensor:
        """Return the positions of the next `length` tokens, as int64 (batch, length)."""
        places = self._places(length)
        return places if self._counts is None else _core.minimum(places, self._context - 1)

    def _places(self, length: int) -> Tensor:
        places = self._starts[:, None]
        if is_always(length, 1):
            return places
        return places + _core.arange(length, device=places.device)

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

        A `bias` of (batch, heads, length, capacity) adds to the scores.
        """
        (paged, layer), length = self._layers[layer_index], k.shape[2]
        if paged not in self._rows:
            self._rows[paged] = paged.rows(self._places(length))
        if self._counts is not None:
            is_real = _core.arange(length, device=k.device) < self._counts[:, None]
            k, v = (_core.where(is_real[:, None, :, None], x, 0) for x in (k, v))
        for store, new in zip(paged.stores[2 * layer : 2 * layer + 2], (k, v), strict=True):
            store[self._rows[paged]] = new.astype(store.dtype)
        return paged.attend(layer, q, self._starts, scale, window, bias)
