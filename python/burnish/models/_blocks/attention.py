"""Splitting features into heads, and causal attention with or without a cache."""

from burnish import nn
from burnish._core import Tensor
from burnish.models._cache import Cache


def split_heads(x: Tensor, width: int) -> Tensor:
    """From (batch, length, heads * width) to (batch, heads, length, width)."""
    return x.reshape(*x.shape[:-1], x.shape[-1] // width, width).swapaxes(-3, -2)


def join_heads(x: Tensor) -> Tensor:
    """Undo `split_heads`."""
    *batch, heads, length, width = x.shape
    return x.swapaxes(-3, -2).reshape(*batch, length, heads * width)


def attend(
    layer: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: Cache | None,
    dropout: float,
    *,
    scale: float | None = None,
    window: int | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Let each query see the keys up to its own, those in the cache included.

    With a `window`, it sees only that many. A `bias` adds to the scores.
    """
    if cache is not None:
        return cache.attend(layer, q, k, v, scale, window=window, bias=bias)
    return nn.functional.scaled_dot_product_attention(
        q, k, v, bias, dropout, is_causal=True, scale=scale, enable_gqa=True, window=window
    )
