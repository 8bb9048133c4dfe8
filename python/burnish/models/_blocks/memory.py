"""Cross-attention: what a decoder sees of the encoder's output."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from burnish import nn
from burnish._core import Tensor
from burnish._errors import ShapeError
from burnish.models._blocks.attention import join_heads, split_heads
from burnish.models._cache import Paged


class Memory(Protocol):
    """The keys and values that each of a decoder's layers makes of a batch of sources."""

    def attend(
        self, layer: int, queries: Tensor, dropout: float, scale: float | None = None
    ) -> Tensor:
        """Return what `queries` of (sequences, length, heads * head width) find, in that shape."""


@dataclass(frozen=True)
class DenseMemory:
    # Each layer's keys and then its values, as (sources, heads, length, head width).
    stores: Sequence[Tensor]
    # Which of the sources' positions are no padding, as (sources, 1, 1, length).
    visible: Tensor | None = None

    def attend(
        self, layer: int, queries: Tensor, dropout: float, scale: float | None = None
    ) -> Tensor:
        (keys, values), shape = self.stores[2 * layer : 2 * layer + 2], queries.shape
        if shape[:-2] != keys.shape[:-3]:
            reason = f"expected decoder tokens with the batch {keys.shape[:-3]} of the source"
            raise ShapeError(
                "attention", f"{reason}, got shape {shape[:-1]}", {"shape": shape[:-1]}
            )
        q = split_heads(queries, keys.shape[-1])
        found = nn.functional.scaled_dot_product_attention(
            q, keys, values, self.visible, dropout, scale=scale
        )
        return join_heads(found)


@dataclass(frozen=True)
class PagedMemory:
    """That of decoding. Equally many neighbouring sequences share each source, as beams do."""

    paged: Paged
    # Each source's last position.
    lasts: Tensor

    def attend(
        self, layer: int, queries: Tensor, dropout: float, scale: float | None = None
    ) -> Tensor:
        sources, width = self.lasts.shape[0], self.paged.stores[0].shape[1]
        q = split_heads(queries.reshape(sources, -1, queries.shape[2]), width)
        # As more heads of one token, all of a source's queries see it whole, and read it once.
        found = self.paged.attend(layer, q.reshape(sources, -1, 1, width), self.lasts, scale)
        return join_heads(found.reshape(q.shape)).reshape(queries.shape)
