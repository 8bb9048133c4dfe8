"""Cross-attention: what a decoder sees of the encoder's output."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from burnish import nn
from burnish._core import Tensor
from burnish._errors import ShapeError
from burnish.models._blocks.attention import join_heads, split_heads


@dataclass(frozen=True)
class Memory:
    """The keys and values that each of a decoder's layers makes of a batch of sources."""

    # Each layer's keys and then its values, as (sources, heads, length, head width).
    stores: Sequence[Tensor]
    # Which of the sources' positions are no padding, as (sources, 1, 1, length).
    visible: Tensor | None = None
    # Or, where the padding is on the right, how many are. Several sequences in a row may then
    # share each source, as the beams of a search do.
    lengths: Tensor | None = None

    def attend(
        self, layer: int, queries: Tensor, dropout: float, scale: float | None = None
    ) -> Tensor:
        """Return what `queries` of (sequences, length, heads * head width) find, in that shape."""
        (keys, values), shape = self.stores[2 * layer : 2 * layer + 2], queries.shape
        if self.lengths is not None:
            # Sequences with one source are as one long sequence, for which its keys are read once.
            queries = queries.reshape(keys.shape[0], -1, shape[2])
        elif shape[:-2] != keys.shape[:-3]:
            reason = f"expected decoder tokens with the batch {keys.shape[:-3]} of the source"
            raise ShapeError(
                "attention", f"{reason}, got shape {shape[:-1]}", {"shape": shape[:-1]}
            )
        q = split_heads(queries, keys.shape[-1])
        found = nn.functional.scaled_dot_product_attention(
            q, keys, values, self.visible, dropout, scale=scale, kv_lengths=self.lengths
        )
        return join_heads(found).reshape(shape)
