"""Pooling to a given size. Window `i` of `n` over `size` values runs from `floor(i * size / n)`
to `ceil((i + 1) * size / n)`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from burnish import _core
from burnish._array.common import along, cast, check_rank, compiled, resized, tensor, widened
from burnish._base import _arguments
from burnish._base._sizes import is_always, is_free
from burnish._core import Tensor
from burnish._errors import ArgumentError, ShapeError
from burnish.nn._common import check_floats
from burnish.nn.functional._channels import resampled, take_rows

if TYPE_CHECKING:
    from burnish._core import _TensorLike

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
]

OutputSize: TypeAlias = int | Sequence[int | None]

# Up to this many windows along each axis, or its square in all, are sliced out. More are gathered.
_FEW_WINDOWS = 4
# A window up to this wide is a sum of gathers, which is one loop with no fold over a short axis.
_NARROW = 5
# A pool adds one value after another, so a larger window is left to the more accurate `mean`.
_MAX_POOLED = 256


def output_sizes(op: str, given: OutputSize, axes: int) -> tuple[int | None, ...]:
    """Return a size for each axis. `None` stands for the input's."""
    sizes = given if isinstance(given, Sequence) else (given,) * axes
    if len(sizes) != axes:
        reason = f"output_size must be one int or {axes} of them, got {given}"
        raise ArgumentError(op, reason, {"output_size": given})
    return tuple(n if n is None else _arguments.integer(op, "output_size", n, low=1) for n in sizes)


def _read(
    op: str, input: _TensorLike, given: OutputSize, axes: int
) -> tuple[Tensor, dict[int, int]]:
    """Return the input, and the number of windows on each of its spatial axes."""
    x = tensor(input)
    check_floats(x)
    check_rank(x, axes + 1, axes + 2, name="an input")
    if 0 in x.shape[-axes:]:
        reason = f"expected values on each of the last {axes} axes, got shape {x.shape}"
        raise ShapeError("", reason, {"shape": x.shape})
    sizes = enumerate(output_sizes(op, given, axes), x.ndim - axes)
    return x, {axis: size or x.shape[axis] for axis, size in sizes}


def _windows(x: Tensor, axis: int, count: int) -> tuple[Tensor, Tensor | None]:
    """Split `axis` into (count, width). Return also which entries are real, unless all are.

    A window that is shorter than the widest repeats its last value.
    """
    size = x.shape[axis]
    if is_always(size % count, 0):
        return x.reshape(resized(x.shape, axis, count, size // count)), None
    indices, is_real = _places(x, size, count)
    return take_rows(x, indices, axis), is_real


def _width(size: int, count: int) -> int:
    """Return the number of values in the widest window."""
    # The fractional parts of i * size / count are multiples of gcd / count.
    gcd = 1 if is_free(size) or is_free(count) else math.gcd(size, count)
    return (size + 2 * count - gcd - 1) // count


def _places(x: Tensor, size: int, count: int) -> tuple[Tensor, Tensor]:
    """Return the indices of each window, as (count, width), and which of them are real."""
    window = _core.arange(count, device=x.device)[:, None]
    last = ((window + 1) * size - 1) // count
    indices = window * size // count + _core.arange(_width(size, count), device=x.device)
    return _core.minimum(indices, last), indices <= last


def average(op: str, input: _TensorLike, output_size: OutputSize, axes: int) -> Tensor:
    """Average over the last `axes` axes."""
    x, counts = _read(op, input, output_size, axes)
    y = widened(x)
    if all(is_always(count, 1) for count in counts.values()):
        return cast(y.mean(tuple(counts), keepdims=True), x.dtype)
    widths = [divmod(x.shape[axis], count) for axis, count in counts.items()]
    window = [width for width, rest in widths if is_always(rest, 0) and not is_free(width)]
    if len(window) == axes and math.prod(window) <= _MAX_POOLED:
        return (_core.avg_pool1d, _core.avg_pool2d, _core.avg_pool3d)[axes - 1](x, window)
    sizes = [*counts.values()]
    if _is_sliced(x.shape[-axes:], sizes):
        for axis, count in counts.items():
            y = _sliced_means(y, axis, count)
    else:
        y = resampled(y, [*range(axes)], lambda y, at, axis: _means(y, axis, sizes[at]))
    return cast(y, x.dtype)


def _is_sliced(shape: Sequence[int], counts: Sequence[int]) -> bool:
    if any(map(is_free, (*shape, *counts))):
        return False
    if max(counts) <= _FEW_WINDOWS:
        return True
    return math.prod(counts) <= _FEW_WINDOWS**2 and max(map(_width, shape, counts)) > _NARROW


def _sliced_means(x: Tensor, axis: int, count: int) -> Tensor:
    size = x.shape[axis]
    spans = (slice(i * size // count, -(-(i + 1) * size // count)) for i in range(count))
    return _core.concat([x[along(axis, span)].mean(axis, keepdims=True) for span in spans], axis)


def _means(x: Tensor, axis: int, count: int) -> Tensor:
    size = x.shape[axis]
    if not (is_free(size) or is_free(count)) and size % count and _width(size, count) <= _NARROW:
        return _narrow_means(x, axis, count)
    windows, is_real = _windows(x, axis, count)
    if is_real is None:
        return windows.mean(axis + 1)
    is_real = is_real.reshape(is_real.shape + (1,) * (x.ndim - axis - 1))
    return _core.where(is_real, windows, 0.0).sum(axis + 1) / is_real.sum(1)


def _narrow_means(x: Tensor, axis: int, count: int) -> Tensor:
    indices, is_real = _places(x, x.shape[axis], count)
    is_real = is_real.reshape(is_real.shape + (1,) * (x.ndim - axis - 1))
    # The widths differ by one at most, so only the last entry may be a repeat.
    *sure, last = (take_rows(x, column, axis) for column in indices.T)
    return sum(sure, _core.where(is_real[:, -1], last, 0.0)) / is_real.sum(1)


def maximum(op: str, input: _TensorLike, output_size: OutputSize, axes: int) -> Tensor:
    """Lay the windows side by side, so that plain pooling settles ties and NaN as it does."""
    x, counts = _read(op, input, output_size, axes)
    if any(is_free(x.shape[axis]) or is_free(count) for axis, count in counts.items()):
        # A pool's window has a fixed size. From the last axis, so that the first of equals wins.
        for axis, count in reversed(counts.items()):
            windows, _ = _windows(x, axis, count)
            best = windows.argmax(axis + 1, keepdims=True)
            x = _core.take_along_axis(windows, best, axis + 1).squeeze(axis + 1)
        return x
    sizes = [*counts.values()]

    def side_by_side(y: Tensor, at: int, axis: int) -> Tensor:
        windows, _ = _windows(y, axis, sizes[at])
        return windows.reshape(resized(y.shape, axis, sizes[at] * windows.shape[axis + 1]))

    x = resampled(x, [*range(axes)], side_by_side)
    widths = [x.shape[axis] // count for axis, count in counts.items()]
    return (_core.max_pool1d, _core.max_pool2d, _core.max_pool3d)[axes - 1](x, widths)


@compiled
def adaptive_avg_pool1d(input: _TensorLike, output_size: OutputSize) -> Tensor:
    """The means of `output_size` windows that cover `(batch, channels, length)`.

    >>> nn.functional.adaptive_avg_pool1d([[1.0, 2.0, 3.0, 4.0, 5.0]], 3).tolist()
    [[1.5, 3.0, 4.5]]
    """
    return average("adaptive_avg_pool1d", input, output_size, 1)


@compiled
def adaptive_avg_pool2d(input: _TensorLike, output_size: OutputSize) -> Tensor:
    """The means of `output_size` windows that cover `(batch, channels, height, width)`.

    >>> nn.functional.adaptive_avg_pool2d(bn.ones((2, 3, 7, 9)), (2, None)).shape
    (2, 3, 2, 9)
    """
    return average("adaptive_avg_pool2d", input, output_size, 2)


@compiled
def adaptive_avg_pool3d(input: _TensorLike, output_size: OutputSize) -> Tensor:
    """The means of `output_size` windows that cover `(batch, channels, depth, height, width)`.

    >>> nn.functional.adaptive_avg_pool3d(bn.ones((2, 3, 4, 5, 6)), 1).shape
    (2, 3, 1, 1, 1)
    """
    return average("adaptive_avg_pool3d", input, output_size, 3)


@compiled
def adaptive_max_pool1d(input: _TensorLike, output_size: OutputSize) -> Tensor:
    """The maxima of `output_size` windows that cover `(batch, channels, length)`.

    >>> nn.functional.adaptive_max_pool1d([[1.0, 2.0, 3.0, 4.0, 5.0]], 3).tolist()
    [[2.0, 4.0, 5.0]]
    """
    return maximum("adaptive_max_pool1d", input, output_size, 1)


@compiled
def adaptive_max_pool2d(input: _TensorLike, output_size: OutputSize) -> Tensor:
    """The maxima of `output_size` windows that cover `(batch, channels, height, width)`.

    >>> nn.functional.adaptive_max_pool2d(bn.ones((2, 3, 7, 9)), (2, None)).shape
    (2, 3, 2, 9)
    """
    return maximum("adaptive_max_pool2d", input, output_size, 2)


@compiled
def adaptive_max_pool3d(input: _TensorLike, output_size: OutputSize) -> Tensor:
    """The maxima of `output_size` windows that cover `(batch, channels, depth, height, width)`.

    >>> nn.functional.adaptive_max_pool3d(bn.ones((2, 3, 4, 5, 6)), 1).shape
    (2, 3, 1, 1, 1)
    """
    return maximum("adaptive_max_pool3d", input, output_size, 3)
