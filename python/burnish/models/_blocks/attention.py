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
    layer: int, q: Tensor, k: Tensor, v: Tensor, cache: Cache | None, dropout: float
) -> Tensor:
    """Let each query see the keys up to its own, those in the cache included."""
    if cache is not None:
        return cache.attend(layer, q, k, v)
    return nn.functional.scaled_dot_product_attention(
        q, k, v, dropout_p=dropout, is_causal=True, enable_gqa=True
    )
