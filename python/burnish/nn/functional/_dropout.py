"""Dropout, of elements and of whole channels."""

from __future__ import annotations

from typing import TYPE_CHECKING

from burnish import random
from burnish._array.common import cast, check_rank, compiled, operation, tensor
from burnish._base import _arguments
from burnish._core import Tensor
from burnish.nn._common import check_floats
from burnish.nn.functional._inplace import takes_inplace

if TYPE_CHECKING:
    from burnish._core import _TensorLike

__all__ = ["dropout", "dropout2d"]


def _dropped(x: Tensor, p: float, shape: tuple[int, ...]) -> Tensor:
    check_floats(x)
    if p == 1:
        return x * 0
    return _masked(x, random.bernoulli(shape, p=1 - p, device=x.device), 1 / (1 - p))


@compiled
def _masked(x: Tensor, keep: Tensor, factor: float) -> Tensor:
    # A product, not a selection, so that a NaN in a dropped element still shows.
    # The result is laid out as the operand that is used first, which the negation makes `x`.
    return -x * cast(keep, x.dtype) * -factor


@takes_inplace
@operation
def dropout(
    input: _TensorLike, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Zero each element with probability `p`, and scale the rest by `1 / (1 - p)`.

    The mask comes from `bn.random`. With `training` false the values pass unchanged.

    >>> sorted(set(nn.functional.dropout(bn.ones(1000), p=0.75).tolist()))
    [0.0, 4.0]
    """
    p, x = _arguments.real("dropout", "p", p, at_most=1), tensor(input)
    return _dropped(x, p, x.shape) if training and p else x


@takes_inplace
@operation
def dropout2d(
    input: _TensorLike, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """As `dropout`, for whole channels of `(batch, channels, height, width)`.

    As in PyTorch, an input with three axes is `(batch, channels, length)`.

    >>> y = nn.functional.dropout2d(bn.ones((1, 100, 2, 2)))
    >>> sorted(set(y.sum(axis=(0, 2, 3)).tolist()))
    [0.0, 8.0]
    """
    p, x = _arguments.real("dropout2d", "p", p, at_most=1), tensor(input)
    check_rank(x, 3, 4, name="an input")
    return _dropped(x, p, x.shape[:2] + (1,) * (x.ndim - 2)) if training and p else x
