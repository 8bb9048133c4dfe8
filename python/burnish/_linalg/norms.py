"""Norms of vectors and matrices."""

from __future__ import annotations

import math
import numbers
from typing import TYPE_CHECKING, Literal

from burnish import _core
from burnish._array.common import (
    axis_indices,
    cast,
    compiled,
    tensor,
    widened,
)
from burnish._base._arguments import as_float
from burnish._core import Tensor, where
from burnish._errors import ArgumentError, ShapeError
from burnish._linalg.matrices import decompose, matrices

if TYPE_CHECKING:
    from burnish._core import _Ints, _TensorLike

__all__ = ["matrix_norm", "norm", "vector_norm"]

Axes = tuple[int, ...]


def _extreme(sizes: Tensor, axes: Axes, largest: bool) -> Tensor:
    """Return the largest or smallest of `sizes`, keeping the axes. The largest of none is 0."""
    if all(sizes.shape[axis] for axis in axes):
        return (_core.max if largest else _core.min)(sizes, axes, keepdims=True)
    if not largest:
        raise ShapeError("", "this norm is a minimum, so it expected an element, and got none")
    return sizes.sum(axes, keepdims=True)


def _power_of_two_near(size: Tensor) -> Tensor:
    """Return a divisor that brings `size` near 1 with no rounding, and is far from overflow."""
    if size.dtype == _core.float64:
        bits, exponent, limit = _core.int64, 0x7FF << 52, 2.0**900
    else:
        bits, exponent, limit = _core.int32, 0xFF << 23, 2.0**100
    power = _core.bitcast(_core.bitcast(size, bits) & exponent, size.dtype)
    return power.clip(1 / limit, limit)


def _root_of_squares(x: Tensor, axes: Axes) -> Tensor:
    total = _core.square(x).sum(axes, keepdims=True)
    # The root is infinitely steep at 0, so it must not see one even in the branch not taken.
    vanishes = total == 0
    return where(vanishes, 0, _core.sqrt(where(vanishes, 1, total)))


def _euclidean(x: Tensor, axes: Axes) -> Tensor:
    if x.dtype.kind == "c":
        return _core.hypot(_euclidean(x.real, axes), _euclidean(x.imag, axes))
    if x.dtype == _core.float32 and x.device.kind == "cpu":
        # Float64 holds the square of every float32, which saves the pass that finds a scale.
        return cast(_root_of_squares(cast(x, _core.float64), axes), x.dtype)
    scale = _power_of_two_near(_extreme(abs(_core.stop_gradient(x)), axes, largest=True))
    return _root_of_squares(x / scale, axes) * scale


def _power_mean(sizes: Tensor, axes: Axes, p: float) -> Tensor:
    """Return `sum(sizes ** p) ** (1 / p)`, scaled so that the largest term is 1."""
    if not all(sizes.shape[axis] for axis in axes):
        return sizes.sum(axes, keepdims=True) + (0 if p > 0 else math.inf)

    def power(base: Tensor, exponent: float) -> Tensor:
        vanishes = base == 0
        return where(vanishes, 0 if p > 0 else math.inf, where(vanishes, 1, base) ** exponent)

    scale = _extreme(_core.stop_gradient(sizes), axes, largest=p > 0)
    scale = where(_core.isfinite(scale) & (scale > 0), scale, 1)
    return power(power(sizes / scale, p).sum(axes, keepdims=True), 1 / p) * scale


def _of_vectors(x: Tensor, axes: Axes, ord: object) -> Tensor:
    if not isinstance(ord, numbers.Real) or math.isnan(p := as_float("norm", "ord", ord)):
        raise ArgumentError("", f"ord must be a number for vectors, got {ord!r}", {"ord": ord})
    if p == 2:
        return _euclidean(x, axes)
    if p == 0:
        return cast((x != 0).sum(axes, keepdims=True), x.real.dtype)
    if p == 1:
        return abs(x).sum(axes, keepdims=True)
    return _extreme(abs(x), axes, p > 0) if math.isinf(p) else _power_mean(abs(x), axes, p)


def _of_matrices(x: Tensor, axes: Axes, ord: object) -> Tensor:
    choices = ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf)
    if not isinstance(ord, str | numbers.Real) or ord not in choices:
        reason = f"ord must be one of {', '.join(map(repr, choices))} for matrices, got {ord!r}"
        raise ArgumentError("", reason, {"ord": ord})
    if ord == "fro":
        return _euclidean(x, axes)
    if ord in ("nuc", 2, -2):
        (s,) = decompose("svdvals", _core.moveaxis(x, axes, (-2, -1)))
        size = s.sum(-1) if ord == "nuc" else _extreme(s, (-1,), largest=ord == 2)
        return size.reshape([1 if axis in axes else n for axis, n in enumerate(x.shape)])
    summed, compared = axes if ord in (1, -1) else axes[::-1]
    return _extreme(abs(x).sum(summed, keepdims=True), (compared,), ord in (1, math.inf))


def _finished(size: Tensor, x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    """Return the norm `size` of `x`, which has kept its axes, in its final shape and dtype."""
    size = cast(size, x.dtype) if x.dtype.kind == "f" else size
    return size if keepdims else size.squeeze(axes)


@compiled
def vector_norm(
    x: _TensorLike, /, *, axis: _Ints | None = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    """`sum(abs(x) ** ord) ** (1 / ord)` over `axis`, or over all of `x`.

    `inf` and `-inf` give the largest and smallest size, and 0 counts what is not zero. It overflows
    only if the result does, and its gradient at the origin is 0.

    >>> bn.linalg.vector_norm([[3.0, 4.0], [5.0, 12.0]], axis=1).tolist()
    [5.0, 13.0]
    """
    x = tensor(x)
    axes = axis_indices(axis, x.ndim)
    return _finished(_of_vectors(widened(x), axes, ord), x, axes, keepdims)


@compiled
def matrix_norm(
    x: _TensorLike,
    /,
    *,
    keepdims: bool = False,
    ord: float | Literal["fro", "nuc"] | None = "fro",
) -> Tensor:
    """A norm of each matrix in `(..., m, n)`.

    `ord` is "fro" for the root of the sum of squares, or "nuc" for the sum of singular values. 1,
    2 and `inf` give the largest column sum, singular value and row sum, and their negatives the
    smallest.

    >>> bn.linalg.matrix_norm([[1.0, -2.0], [3.0, 4.0]], ord=1).item()
    6.0
    """
    x = matrices(x)
    return norm(x, ord, (-2, -1), keepdims)


@compiled
def norm(
    x: _TensorLike,
    ord: float | Literal["fro", "nuc"] | None = None,
    axis: _Ints | None = None,
    keepdims: bool = False,
) -> Tensor:
    """NumPy's `norm`: a `vector_norm` over one axis, or a `matrix_norm` over two.

    With neither `ord` nor `axis`, it is the Euclidean norm of all of `x`, whatever its rank.

    >>> bn.linalg.norm([[1.0, 2.0], [2.0, 4.0]]).item()
    5.0
    """
    x = tensor(x)
    axes = axis_indices(axis, x.ndim)
    if len(axes) not in (1, 2) and not (ord is None and axis is None):
        reason = f"expected one axis or two, got {len(axes)} of {x.shape}; use vector_norm"
        raise ShapeError("", reason, {"shape": x.shape, "axes": axes})
    if ord is None:
        size = _euclidean(widened(x), axes)
    else:
        size = (_of_vectors if len(axes) == 1 else _of_matrices)(widened(x), axes, ord)
    return _finished(size, x, axes, keepdims)
