"""Layers and losses as functions, with PyTorch's arguments."""

from __future__ import annotations

from typing import TYPE_CHECKING

from burnish import _arguments, _core, random
from burnish._core import (
    avg_pool2d,
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    cross_entropy,
    linear,
    log_softmax,
    max_pool2d,
    mse_loss,
    relu,
    softmax,
)
from burnish._errors import DTypeError

if TYPE_CHECKING:
    from burnish._core import Tensor, _TensorLike

__all__ = [
    "avg_pool2d",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cross_entropy",
    "dropout",
    "linear",
    "log_softmax",
    "max_pool2d",
    "mse_loss",
    "relu",
    "softmax",
]


def dropout(input: _TensorLike, p: float = 0.5, training: bool = True) -> Tensor:
    """Zero each element with probability `p`, and scale the rest by `1 / (1 - p)`.

    The mask comes from `bn.random`. With `training` false the values pass unchanged.

    >>> sorted(set(nn.functional.dropout(bn.ones(1000), p=0.75).tolist()))
    [0.0, 4.0]
    """
    p = _arguments.real("dropout", "p", p, at_most=1)
    x = input if isinstance(input, _core.Tensor) else _core.asarray(input)
    if not training or p == 0:
        return x
    if x.dtype.kind != "f":
        raise DTypeError(
            "dropout", f"expected floats, got {x.dtype.name}; use astype", {"dtype": x.dtype}
        )
    if p == 1:
        return x * 0
    keep = random.bernoulli(x.shape, p=1 - p, dtype=x.dtype, device=x.device)
    # A product, not a selection, so that a NaN in a dropped element still shows.
    return x * keep * (1 / (1 - p))
