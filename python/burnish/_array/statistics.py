"""Running sums and products, differences, counts and quantiles."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from burnish import _core
from burnish._array.common import (
    along,
    axis_index,
    axis_indices,
    cast,
    check_integers,
    check_rank,
    compiled,
    device_of,
    index_tensor,
    natural,
    operation,
    promoted,
    resized,
    tensor,
    widened,
)
from burnish._base._devices import float64_device
from burnish._base._sizes import is_always, is_free
from burnish._core import Tensor
from burnish._errors import ArgumentError, DTypeError, ShapeError

if TYPE_CHECKING:
    from burnish._core import _DTypeLike, _Ints, _TensorLike

__all__ = [
    "bincount",
    "cumprod",
    "cumsum",
    "cumulative_prod",
    "cumulative_sum",
    "diff",
    "median",
    "quantile",
]


def _running_axis(x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    if axis is None and x.ndim > 1:
        reason = f"expected an axis for a tensor of shape {x.shape}; give one, or flatten it"
        raise ShapeError("", reason, {"shape": x.shape})
    x = x if x.ndim else x[None]
    return x, axis_index(0 if axis is None else axis, x.ndim)


def _after(initial: int, x: Tensor, axis: int) -> Tensor:
    first = _core.full(resized(x.shape, axis, 1), initial, x.dtype, device=x.device)
    return _core.concat([first, x], axis)


@compiled
def cumulative_sum(
    x: _TensorLike,
    /,
    *,
    axis: int | None = None,
    dtype: _DTypeLike | None = None,
    include_initial: bool = False,
) -> Tensor:
    """Running sums along `axis`, which a vector may leave out. The dtype is that of `sum`.

    >>> bn.cumulative_sum([1, 2, 3], include_initial=True).tolist()
    [0, 1, 3, 6]
    """
    x, axis = _running_axis(tensor(x), axis)
    sums = _core.cumulative_sum(x, axis, dtype)
    return _after(0, sums, axis) if include_initial else sums


@compiled
def cumulative_prod(
    x: _TensorLike,
    /,
    *,
    axis: int | None = None,
    dtype: _DTypeLike | None = None,
    include_initial: bool = False,
) -> Tensor:
    """Running products along `axis`, which a vector may leave out. The dtype is that of `prod`.

    >>> bn.cumulative_prod([2, 3, 4]).tolist()
    [2, 6, 24]
    """
    x, axis = _running_axis(tensor(x), axis)
    products = _core.cumulative_prod(x, axis, dtype)
    return _after(1, products, axis) if include_initial else products


@compiled
def cumsum(x: _TensorLike, /, axis: int | None = None, dtype: _DTypeLike | None = None) -> Tensor:
    """Running sums along `axis`; by default, of the flattened tensor.

    >>> bn.cumsum([[1, 2], [3, 4]]).tolist()
    [1, 3, 6, 10]
    """
    return cumulative_sum(tensor(x).ravel() if axis is None else x, axis=axis, dtype=dtype)


@compiled
def cumprod(x: _TensorLike, /, axis: int | None = None, dtype: _DTypeLike | None = None) -> Tensor:
    """Running products along `axis`; by default, of the flattened tensor.

    >>> bn.cumprod([[1, 2], [3, 4]], axis=1).tolist()
    [[1, 2], [3, 12]]
    """
    return cumulative_prod(tensor(x).ravel() if axis is None else x, axis=axis, dtype=dtype)


@compiled
def diff(
    x: _TensorLike,
    /,
    n: int = 1,
    axis: int = -1,
    prepend: _TensorLike | None = None,
    append: _TensorLike | None = None,
) -> Tensor:
    """Each entry of `axis` less the one before, `n` times over. Bools give where they differ.

    `prepend` and `append` are joined on first, unless `n` is 0. A scalar there fills one entry.

    >>> bn.diff([1, 4, 9], prepend=0).tolist()
    [1, 3, 5]
    """
    x, n = tensor(x, device_of(x, prepend, append)), natural("n", n)
    axis = axis_index(axis, x.ndim)
    parts = promoted(*(part for part in (prepend, x, append) if part is not None))
    if len(parts) > 1 and n > 0:
        entry = resized(x.shape, axis, 1)
        x = _core.concat([p if p.ndim else _core.broadcast_to(p, entry) for p in parts], axis)
    if (not is_free(x.shape[axis]) and n >= x.shape[axis]) or is_always(x.size, 0):
        return x[along(axis, slice(n, None))]
    step = _core.not_equal if x.dtype.kind == "b" else _core.subtract
    for _ in range(n):
        x = step(x[along(axis, slice(1, None))], x[along(axis, slice(-1))])
    return x.copy()


@compiled
def extremes(x: Tensor) -> Tensor:
    """Return the least element and the greatest as one vector, so that one read gives both."""
    return _core.stack([x.min(), x.max()])


@operation
def bincount(x: _TensorLike, /, weights: _TensorLike | None = None, minlength: int = 0) -> Tensor:
    """How often each of 0, 1, 2 and so on occurs in a vector, or the sum of its `weights`.

    Sums have the dtype that `sum` gives, where NumPy's are float64. It raises under `jit`.

    >>> bn.bincount([0, 2, 2]).tolist()
    [1, 0, 2]
    """
    x, size = index_tensor(x, device_of(x, weights)), natural("minlength", minlength)
    x = cast(x, _core.uint8) if x.dtype.kind == "b" else x
    check_integers(x, "the values to count")
    check_rank(x, 1, 1)
    if x.size:
        least, greatest = extremes(x).tolist()
        natural("each value", least)
        size = max(size, greatest + 1)
    return _counted(x, weights, size)


@compiled
def _counted(x: Tensor, weights: _TensorLike | None, size: int) -> Tensor:
    if weights is None:
        return _core.assign_at(_core.zeros(size, _core.int64, device=x.device), x, 1, True)
    weights = tensor(weights, x.device)
    if weights.shape != x.shape:
        reason = f"expected weights of shape {x.shape}, got {weights.shape}"
        raise ShapeError("", reason, {"shape": x.shape, "weights": weights.shape})
    dtype = wide = weights[:0].sum().dtype
    if dtype.kind in "fc" and _core.supports(x.device, _core.float64):
        # A bin adds its terms one by one, and in float32 would stop counting at 2**24.
        wide = _core.float64 if dtype.kind == "f" else _core.complex128
    zeros = _core.zeros(size, wide, device=x.device)
    return cast(_core.assign_at(zeros, x, cast(weights, wide), True), dtype)


def _rows(x: Tensor, axis: _Ints | None, keepdims: bool) -> tuple[Tensor, tuple[int, ...]]:
    """Return a matrix with `axis` merged into its last axis, and the shape of a statistic."""
    axes = axis_indices(axis, x.ndim)
    kept = [size for each, size in enumerate(x.shape) if each not in axes]
    shape = [1 if each in axes else size for each, size in enumerate(x.shape)] if keepdims else kept
    count = math.prod(x.shape[each] for each in axes)
    rows = _core.moveaxis(x, axes, range(-len(axes), 0)).reshape(math.prod(kept), count)
    # The statistic of nothing is NaN, as the mean of nothing is.
    return rows.mean(1, keepdims=True) if count == 0 else rows, tuple(shape)


def _picked(rows: Tensor, positions: Tensor) -> Tensor:
    return widened(_core.take_along_axis(rows, positions, 1))


def _statistic(values: Tensor, rows: Tensor, x: Tensor) -> Tensor:
    """Return `values` in the dtype of the result, with NaN in each row that holds one."""
    if x.dtype.kind != "f":
        return values
    return cast(_core.where(_core.isnan(rows).any(1, keepdims=True), math.nan, values), x.dtype)


@compiled
def median(x: _TensorLike, /, axis: _Ints | None = None, *, keepdims: bool = False) -> Tensor:
    """The middle element, or the mean of the middle two. Integers give float32.

    >>> bn.median([7, 1, 2, 4]).item()
    3.0
    """
    x = tensor(x)
    rows, shape = _rows(x, axis, keepdims)
    count = rows.shape[1]
    # One slice, so that the compiler can select its positions in place of sorting.
    pair = _picked(rows, _core.argsort(rows, 1, False)[:, (count - 1) // 2 : count // 2 + 1])
    below, middle = pair[:, :1], pair[:, -1:]
    if not is_always(count % 2, 1):
        total = below + middle
        middle = _core.where(_core.isinf(total), below / 2 + middle / 2, total / 2)
    return _statistic(middle, rows, x).reshape(shape)


def _places(q: _TensorLike, rows: Tensor) -> tuple[Tensor, Tensor, list[float]]:
    """Return the index below each quantile, and the fraction of the way to the next.

    After them come numbers whose range covers `q`.
    """
    reason, given = "q must be from 0 to 1; divide a percentage by 100", [0.0, 1.0]
    if isinstance(q, Tensor):
        if q.dtype.kind == "c":
            raise DTypeError("", f"expected a real q, got {q.dtype}", {"got": q.dtype})
        q = cast(q, _core.result_type(q, rows))
        zero: Tensor | int = _core.require("quantile", (q >= 0) & (q <= 1), reason)
    else:
        given = _core.untraced(
            lambda: _core.asarray(q, _core.float64, device="cpu").ravel().tolist()
        )
        if bad := [each for each in given if not 0 <= each <= 1]:
            raise ArgumentError("", reason.replace(";", f", got {bad[0]};"), {"q": bad[0]})
        # In float32, the place in a long axis would be off by whole elements.
        q, zero = _core.asarray(q, _core.float64, device=float64_device(rows.device)), 0
    last = rows.shape[1] - 1
    place = q * last
    below = _core.floor(place).astype(_core.int64).clip(0, last) + zero
    return below.to(rows.device), cast(place - below, rows.dtype).to(rows.device), given


def _ranked(rows: Tensor, ranks: list[Tensor], q: list[float]) -> list[Tensor]:
    """Return the elements of `ranks` in each row, which are those beside the quantiles `q`.

    The compiler selects in place of sorting if only the start of an order is read.
    """
    last = rows.shape[1] - 1
    if is_free(last) or not q:
        order = _core.argsort(rows, 1, False)
    elif min(q) < 0.5:
        order = _core.argsort(rows, 1, False)[:, : int(max(q) * last) + 2]
    else:
        # The flip makes this the exact reverse of the stable order, so gradients go the same way.
        rows, ranks = _core.flip(rows, 1), [last - rank for rank in ranks]
        order = _core.argsort(rows, 1, True)[:, : last + 1 - int(min(q) * last)]
    return [_picked(rows, order.take(rank, 1)) for rank in ranks]


@compiled
def quantile(
    x: _TensorLike, q: _TensorLike, /, axis: _Ints | None = None, *, keepdims: bool = False
) -> Tensor:
    """The value a fraction `q` of the way through the sorted elements, by linear interpolation.

    The axes of `q` come first in the result. Integers give float32.

    >>> bn.quantile([0, 10, 20], [0.25, 1]).tolist()
    [5.0, 20.0]
    """
    x = tensor(x, device_of(x, q))
    rows, shape = _rows(x, axis, keepdims)
    index, fraction, span = _places(q, widened(rows))
    shape, index, fraction = index.shape + shape, index.ravel(), fraction.ravel()
    below, above = _ranked(rows, [index, _core.minimum(index + 1, rows.shape[1] - 1)], span)
    gap = above - below
    # From the nearer end, so that both ends are exact. An infinite gap needs the weighted form.
    near = _core.where(fraction < 0.5, below + gap * fraction, above - gap * (1 - fraction))
    far = _core.where(fraction == 0, below, below * (1 - fraction) + above * fraction)
    return _statistic(_core.where(_core.isfinite(gap), near, far), rows, x).T.reshape(shape)
