"""Triangles, diagonals and products. The rest of linear algebra is in `burnish.linalg`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from burnish import _core
from burnish._array.common import (
    axis_index,
    axis_indices,
    cast,
    check_rank,
    compiled,
    natural,
    promoted,
    tensor,
    widened,
)
from burnish._base._arguments import whole
from burnish._base._sizes import is_always, is_free, larger, smaller
from burnish._core import Tensor
from burnish._errors import ArgumentError, ShapeError

if TYPE_CHECKING:
    from burnish._core import _DTypeLike, _Ints, _TensorLike

__all__ = ["diag", "diagonal", "dot", "outer", "tensordot", "trace", "tril", "triu", "vecdot"]


def _triangle(x: Tensor, k: int, upper: bool) -> Tensor:
    check_rank(x, 2)
    rows, columns = x.shape[-2:]
    k = larger(-rows, smaller(whole(k), columns))
    if is_always(x.size, 0):
        return x.copy()
    edge = _core.arange(k, k + rows, device=x.device)[:, None]
    column = _core.arange(columns, device=x.device)
    if not any(map(is_free, (rows, columns))) and rows + columns <= 1 << 24:
        # Float32 holds these exactly, and a kernel compares it several times as fast as int64.
        edge, column = cast(edge, _core.float32), cast(column, _core.float32)
    return _core.where(column >= edge if upper else column <= edge, x, False)


@compiled
def tril(x: _TensorLike, /, k: int = 0) -> Tensor:
    """Matrices with zeros above the diagonal that is `k` places above the main one.

    >>> bn.tril([[1, 2], [3, 4]]).tolist()
    [[1, 0], [3, 4]]
    """
    return _triangle(tensor(x), k, upper=False)


@compiled
def triu(x: _TensorLike, /, k: int = 0) -> Tensor:
    """Matrices with zeros below the diagonal that is `k` places above the main one.

    >>> bn.triu([[1, 2], [3, 4]], k=1).tolist()
    [[0, 2], [0, 0]]
    """
    return _triangle(tensor(x), k, upper=True)


@compiled
def diagonal(x: _TensorLike, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The diagonal of two axes, as a new last axis. `linalg.diagonal` takes the last two.

    >>> bn.diagonal([[1, 2, 3], [4, 5, 6]], offset=1).tolist()
    [2, 6]
    """
    x, offset = tensor(x), whole(offset)
    check_rank(x, 2)
    x = _core.moveaxis(x, axis_indices((axis1, axis2), x.ndim), (-2, -1))
    (*batch, rows, columns), down, right = x.shape, larger(-offset, 0), larger(offset, 0)
    # The step of a slice cannot be free, and the reshape would copy all of a large strided matrix.
    if any(map(is_free, (rows, columns, offset))) or rows * columns > 1 << 14:
        x = x[..., down:, right:]
        length = smaller(*x.shape[-2:])
        index = _core.arange(length, device=x.device).reshape(*[1] * len(batch), length, 1)
        return _core.take_along_axis(x[..., :length, :], index, axis=-1)[..., 0]
    steps = x.reshape(*batch, rows * columns)[..., down * columns + right :: columns + 1]
    return steps[..., : max(columns - right, 0)]


@compiled
def trace(
    x: _TensorLike,
    /,
    offset: int = 0,
    axis1: int = 0,
    axis2: int = 1,
    dtype: _DTypeLike | None = None,
) -> Tensor:
    """The sum along the diagonal of two axes. `linalg.trace` takes the last two.

    >>> bn.trace([[1, 2], [3, 4]]).item()
    5
    """
    return diagonal(x, offset, axis1, axis2).sum(-1, dtype)


@compiled
def diag(x: _TensorLike, /, k: int = 0) -> Tensor:
    """A square matrix with a vector on its diagonal `k`, or that diagonal of a matrix.

    >>> bn.diag([1, 2]).tolist(), bn.diag([[1, 2], [3, 4]]).tolist()
    ([[1, 0], [0, 2]], [1, 4])
    """
    x, k = tensor(x), whole(k)
    check_rank(x, 1, 2)
    if x.ndim == 2:
        return diagonal(x, k)
    down, right = larger(-k, 0), larger(k, 0)
    size = x.size + down + right
    zeros = _core.zeros((size, size), x.dtype, device=x.device)
    index = _core.arange(x.size, device=x.device)
    return _core.assign_at(zeros, (index + down, index + right), x, False)


def _check_contracted(x1: Tensor, first: Sequence[int], x2: Tensor, second: Sequence[int]) -> None:
    sizes = tuple(x1.shape[axis] for axis in first), tuple(x2.shape[axis] for axis in second)
    if sizes[0] != sizes[1]:
        raise ShapeError(
            "",
            f"the summed axes must have equal sizes: {x1.shape} has {sizes[0]}, "
            f"{x2.shape} has {sizes[1]}",
            {"first": x1.shape, "second": x2.shape},
        )


@compiled
def tensordot(x1: _TensorLike, x2: _TensorLike, /, axes: int | Sequence[_Ints] = 2) -> Tensor:
    """Sums of products over the last `axes` axes of `x1` and the first of `x2`.

    `axes` may also be a pair, of the axes of `x1` and their partners in `x2`.

    >>> bn.tensordot(bn.ones((2, 3, 4)), bn.ones((5, 3)), axes=([1], [1])).shape
    (2, 4, 5)
    """
    x1, x2 = promoted(x1, x2)
    if not isinstance(axes, Sequence):
        count = natural("axes", axes)
        check_rank(x1, count)
        check_rank(x2, count)
        axes = range(-count, 0), range(count)
    if len(axes) != 2:
        reason = f"axes must be a number or a pair of lists of axes, got {axes}"
        raise ArgumentError("", reason, {"axes": axes})
    first, second = axis_indices(axes[0], x1.ndim), axis_indices(axes[1], x2.ndim)
    _check_contracted(x1, first, x2, second)
    x1 = _core.moveaxis(x1, first, range(-len(first), 0))
    x2 = _core.moveaxis(x2, second, range(len(second)))
    rows, columns = x1.shape[: x1.ndim - len(first)], x2.shape[len(second) :]
    inner = math.prod(x2.shape[: len(second)])
    product = x1.reshape(math.prod(rows), inner) @ x2.reshape(inner, math.prod(columns))
    return product.reshape(rows + columns)


def _inner(x1: Tensor, x2: Tensor) -> Tensor:
    if x1.ndim == x2.ndim and x1.shape == x2.shape and x1.dtype.kind in "fc":
        # A sum is pairwise, and so rounds less than a matrix product.
        return cast((widened(x1) * x2).sum(-1), x1.dtype)
    return (x1[..., None, :] @ x2[..., None])[..., 0, 0]


@compiled
def vecdot(x1: _TensorLike, x2: _TensorLike, /, *, axis: int = -1) -> Tensor:
    """The sum of `conj(x1) * x2` along `axis`. The other axes broadcast.

    >>> bn.vecdot([[1, 2], [3, 4]], [1, 1]).tolist()
    [3, 7]
    """
    x1, x2 = promoted(x1, x2)
    _check_contracted(x1, [axis_index(axis, x1.ndim)], x2, [axis_index(axis, x2.ndim)])
    return _inner(_core.moveaxis(x1, axis, -1).conj(), _core.moveaxis(x2, axis, -1))


@compiled
def dot(x1: _TensorLike, x2: _TensorLike, /) -> Tensor:
    """Sums of products over the last axis of `x1` and the last but one, or only, of `x2`.

    For vectors and matrices it is `x1 @ x2`, and with a scalar `x1 * x2`.

    >>> bn.dot([1, 2], [3, 4]).item()
    11
    """
    x1, x2 = promoted(x1, x2)
    if x1.ndim == 0 or x2.ndim == 0:
        return x1 * x2
    if x1.ndim == x2.ndim == 1 and x1.shape == x2.shape:
        return _inner(x1, x2)
    return tensordot(x1, x2, (-1, max(x2.ndim - 2, 0)))


@compiled
def outer(x1: _TensorLike, x2: _TensorLike, /) -> Tensor:
    """The matrix of products of each element of `x1` with each of `x2`.

    >>> bn.outer([1, 2], [3, 4]).tolist()
    [[3, 4], [6, 8]]
    """
    x1, x2 = promoted(x1, x2)
    return x1.reshape(x1.size, 1) * x2.ravel()
