"""Attention in both directions, over texts that are padded or else packed one after another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from burnish import nn
from burnish._core import Tensor
from burnish.models._blocks.attention import join_heads, split_heads


class Layout(NamedTuple):
    """How an encoder's activations hold a batch: as (batch, length, width), or as (tokens, width).

    Packed ones hold no padding, so only attention, for which they are spread out, pays for it.
    """

    # As `scaled_dot_product_attention` takes it.
    mask: Tensor | None
    # If they are packed: where each row lies in the flattened batch, and the row of each place.
    rows: Tensor | None = None
    places: Tensor | None = None
    # Whether a block computes only each text's first token, as (batch, 1, width).
    is_first_only: bool = False

    @classmethod
    def of(cls, visible: Tensor | None, rows: Tensor | None) -> Layout:
        """`visible` is what `visible_keys` gives."""
        if visible is None or rows is None:
            return cls(visible)
        real = visible[:, 0, 0].astype(rows.dtype)
        return cls(visible, rows, (real.reshape(-1).cumsum(0) - 1).reshape(real.shape))

    def packed(self, x: Tensor) -> Tensor:
        return x if self.rows is None else x.reshape(-1, x.shape[-1])[self.rows]

    def padded(self, x: Tensor) -> Tensor:
        return x if self.places is None else x[self.places]

    def queries(self, x: Tensor) -> Tensor:
        """Return those of a block's inputs for which it has to compute an output."""
        if not self.is_first_only:
            return x
        return x[..., :1, :] if self.places is None else x[self.places[:, :1]]

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        head_width: int,
        dropout: float,
        rotate: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Return the joined heads, in the layout of `q`, which is projected from the `queries`."""
        spread = q if self.is_first_only else self.padded(q), self.padded(k), self.padded(v)
        q, k, v = (split_heads(x, head_width) for x in spread)
        if rotate is not None:
            q, k = rotate(q), rotate(k)
        mask = self.mask[..., :1, :] if self.is_first_only and self.mask is not None else self.mask
        mixed = join_heads(nn.functional.scaled_dot_product_attention(q, k, v, mask, dropout))
        return mixed if self.is_first_only else self.packed(mixed)

    def through(self, blocks: Sequence[nn.Module], x: Tensor) -> Tensor:
        """Run padded `x` through blocks that take a layout. Only the last may leave out tokens."""
        x, whole = self.packed(x), self._replace(is_first_only=False)
        for block in blocks[:-1]:
            x = block(x, whole)
        x = blocks[-1](x, self)
        return x if self.is_first_only else self.padded(x)
