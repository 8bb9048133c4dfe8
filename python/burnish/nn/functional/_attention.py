"""Attention, and the rotary encoding of positions."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from burnish import _core, random
from burnish._array.common import (
    cast,
    check_integers,
    check_rank,
    compiled,
    operation,
    tensors,
    widened,
)
from burnish._base import _arguments
from burnish._base._sizes import is_always, larger, stretches
from burnish._core import Tensor
from burnish._errors import ArgumentError, ShapeError
from burnish.nn._common import check_floats, number

if TYPE_CHECKING:
    from burnish._core import _TensorLike

__all__ = ["rope", "scaled_dot_product_attention"]

# Dropout draws one of this many numbers for each probability.
_DRAWS = 2**32


@operation
def scaled_dot_product_attention(
    query: _TensorLike,
    key: _TensorLike,
    value: _TensorLike,
    attn_mask: _TensorLike | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    q_offset: _TensorLike | None = None,
    kv_lengths: _TensorLike | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """`softmax(query @ key.mT * scale) @ value`, for (.., L, E), (.., S, E) and (.., S, V).

    A bool `attn_mask` is true where a key takes part, and a float one adds to the scores. A query
    that sees no key gives zeros. With `enable_gqa`, groups of query heads share a key head.

    With `is_causal`, query `i` sees the keys up to `q_offset + i`; unequal lengths need that
    offset. Keys from `kv_lengths` on are ignored, whatever they hold. Each of the two is an
    integer or a tensor of them along the first axes, such as one for each example.

    With `window`, a query sees only the keys that are fewer than that many positions from its own.
    With `softcap`, a score `s` becomes `softcap * tanh(s / softcap)`, before the mask is added.

    >>> q, v = bn.zeros((2, 4)), bn.asarray([[2.0], [6.0]])
    >>> nn.functional.scaled_dot_product_attention(q, q, v, is_causal=True).tolist()
    [[2.0], [4.0]]
    """
    # A draw is an effect, and a decoder's offset or length would make each call a new kind.
    is_pure = type(dropout_p) is float and not dropout_p and q_offset is kv_lengths is None
    options = dropout_p, is_causal, scale, enable_gqa, q_offset, kv_lengths, window, softcap
    return (_attend_compiled if is_pure else _attend)(query, key, value, attn_mask, *options)


def _attend(
    query: _TensorLike,
    key: _TensorLike,
    value: _TensorLike,
    attn_mask: _TensorLike | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    q_offset: _TensorLike | None,
    kv_lengths: _TensorLike | None,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    op = "scaled_dot_product_attention"
    p = _arguments.real(op, "dropout_p", dropout_p, at_most=1)
    scale = None if scale is None else number(op, "scale", scale)
    q, k, v = tensors(query, key, value)
    for name, x in (("a query", q), ("a key", k), ("a value", v)):
        check_rank(x, 2, name=name)
    check_floats(q, key=k, value=v)
    if window is not None:
        window = _arguments.integer(op, "window", window, low=1)
    if softcap is not None and not 1e-30 < (softcap := number(op, "softcap", softcap)) < 1e30:
        reason = f"softcap must be positive and finite, got {softcap}"
        raise ArgumentError("", reason, {"softcap": softcap})
    if q_offset is not None and not is_causal and window is None:
        raise ArgumentError("", "q_offset places the causal mask, so it needs is_causal=True")
    heads, shared = (x.shape[-3] if x.ndim > 2 else 1 for x in (q, k))
    if not (enable_gqa or is_always(shared, 1)) and heads > shared > 1:
        raise ShapeError(
            "",
            f"the query has {heads} heads but the key has {shared}; pass enable_gqa=True if groups "
            "of query heads share a key head",
            {"query": q.shape, "key": k.shape},
        )
    dropout = None
    if p:
        seeds = random.integers(_seeds_shape(q, k, v), high=_DRAWS, device=q.device)
        dropout = seeds, _core.asarray(p * _DRAWS, dtype=_core.int64, device=q.device)
    options = bool(is_causal), scale, q_offset, kv_lengths, window, softcap, dropout
    output = _core.attention(q, k, v, attn_mask, *options)
    return output * (0.0 if p == 1 else 1 / (1 - p)) if p else output


_attend_compiled = compiled(_attend)


def _seeds_shape(q: Tensor, k: Tensor, v: Tensor) -> tuple[int, ...]:
    """Return a shape with one for each query. Whether the three agree is for the core to check."""
    rank = max(q.ndim, k.ndim, v.ndim)
    stacks = [(1,) * (rank - x.ndim) + x.shape[:-2] for x in (q, k, v)]
    sizes = (
        0 if 0 in axis else functools.reduce(larger, axis) for axis in zip(*stacks, strict=True)
    )
    return (*sizes, q.shape[-2], 1)


def rope_settings(op: str, dims: int | None, base: float) -> tuple[int | None, float]:
    """Return the checked `dims` and `base` of a rotary encoding."""
    if dims is not None and _arguments.integer(op, "dims", dims, low=2) % 2:
        reason = f"dims must be even, since features turn in pairs, got {dims}"
        raise ArgumentError(op, reason, {"dims": dims})
    if _arguments.real(op, "base", base) < 1:
        raise ArgumentError(op, f"base must be at least 1, got {base}", {"base": base})
    return dims, float(base)


@operation
def rope(
    input: _TensorLike,
    offset: _TensorLike = 0,
    *,
    dims: int | None = None,
    base: float = 10000.0,
    interleaved: bool = False,
) -> Tensor:
    """Rotary position encoding of (.., L, E): row `t` is at position `offset + t`.

    Pair `i` of the first `dims` features, by default all, turns by `base ** (-2 * i / dims)` for
    each position. It is features `i` and `i + dims / 2`, or with `interleaved` `2 * i` and the
    next. `offset` is an integer or a tensor of them along the first axes.

    >>> y = nn.functional.rope([[1.0, 0.0], [1.0, 0.0]])
    >>> [round(value, 4) for value in y.flatten().tolist()]
    [1.0, 0.0, 0.5403, 0.8415]
    """
    x, start = tensors(input, offset)
    if type(offset) is int and offset:
        # A constant would be compiled in, and a decoder has another offset in each call.
        start = start + _core.arange(1, device=x.device).reshape(())
    return _rotated(x, start, dims, base, interleaved)


@compiled
def _rotated(x: Tensor, start: Tensor, dims: int | None, base: float, interleaved: bool) -> Tensor:
    dims, base = rope_settings("rope", dims, base)
    check_floats(x)
    check_integers(start, "offsets")
    check_rank(x, 2, name="an input")
    *stack, length, width = x.shape
    turned = width if dims is None else dims
    if turned > width or turned % 2:
        expected = "an even number of" if dims is None else f"at least {dims}"
        reason = f"expected {expected} features on the last axis, got shape {x.shape}"
        raise ShapeError("", reason, {"shape": x.shape, "dims": dims})
    sizes = zip(start.shape, stack, strict=False)
    if start.ndim > len(stack) or not all(stretches(size, full) for size, full in sizes):
        reason = f"expected one offset, or one along the first axes of {tuple(stack)}, got shape"
        raise ShapeError("", f"{reason} {start.shape}", {"input": x.shape, "offset": start.shape})

    wide, half = widened(x), turned // 2
    rates = [base ** (-i / half) for i in range(half)]
    start = start.reshape(start.shape + (1,) * (x.ndim - start.ndim))
    positions = cast(start, _core.int64) + _core.arange(length, device=x.device)[:, None]
    angles = cast(positions, wide.dtype) * _core.asarray(rates, wide.dtype, device=x.device)
    cos, sin = _core.cos(angles), _core.sin(angles)
    if interleaved:
        a, b = wide[..., 0:turned:2], wide[..., 1:turned:2]
    else:
        a, b = wide[..., :half], wide[..., half:turned]
    pairs = _core.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2)
    y = cast(pairs.reshape((*stack, length, turned)), x.dtype)
    return y if turned == width else _core.concat([y, x[..., turned:]], -1)
