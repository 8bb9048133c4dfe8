"""The names that the networks use, in Burnish."""

# ruff: noqa: F401
from collections.abc import Callable
from typing import Any

import burnish as bn
from burnish import (
    Tensor,
    arange,
    asarray,
    clip,
    complex,
    complex64,
    concat,
    cos,
    einsum,
    exp,
    eye,
    fft,
    linalg,
    log,
    minimum,
    nn,
    rsqrt,
    sigmoid,
    sin,
    stack,
    stop_gradient,
    tanh,
    topk,
    zeros,
)
from burnish import max as amax
from burnish import permute_dims as permute

F = nn.functional


def normal_like(x: Tensor) -> Tensor:
    return bn.random.normal(x.shape)


def take_rows(x: Tensor, indices: Tensor) -> Tensor:
    return x[indices]


def sum_rows(x: Tensor, indices: Tensor, count: int) -> Tensor:
    """Return `count` rows, each the sum of the rows of `x` that have its index."""
    return zeros((count, *x.shape[1:])).at[indices].add(x)


def grouped_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def solve_lower(a: Tensor, b: Tensor) -> Tensor:
    return linalg.solve_triangular(a, b, lower=True)


def slope(f: Callable[[Tensor], tuple[Tensor, Any]], x: Tensor) -> tuple[Tensor, Any]:
    """Return the gradient of `f`'s first result, which is a scalar, and its second result."""
    return bn.grad(f, has_aux=True)(x)
