"""The names of `in_burnish`, in PyTorch. Rows are taken and summed as PyTorch Geometric does it."""

# ruff: noqa: F401
from collections.abc import Callable
from typing import Any

import torch
from torch import (
    Tensor,
    amax,
    arange,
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
    permute,
    rsqrt,
    sigmoid,
    sin,
    stack,
    tanh,
    topk,
    zeros,
)
from torch import detach as stop_gradient
from torch import randn_like as normal_like
from torch import tensor as asarray

F = nn.functional


def take_rows(x: Tensor, indices: Tensor) -> Tensor:
    return x.index_select(0, indices)


def sum_rows(x: Tensor, indices: Tensor, count: int) -> Tensor:
    spread = indices.reshape(-1, *[1] * (x.ndim - 1)).expand_as(x)
    return x.new_zeros((count, *x.shape[1:])).scatter_add_(0, spread, x)


def grouped_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    # The exporter has no form for `enable_gqa`.
    if torch.jit.is_tracing():
        k, v = (x.repeat_interleave(int(q.shape[1] // x.shape[1]), 1) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def solve_lower(a: Tensor, b: Tensor) -> Tensor:
    return linalg.solve_triangular(a, b, upper=False)


def slope(f: Callable[[Tensor], tuple[Tensor, Any]], x: Tensor) -> tuple[Tensor, Any]:
    x = x if x.requires_grad else x.detach().requires_grad_()
    value, rest = f(x)
    return torch.autograd.grad(value, x, create_graph=True)[0], rest
