"""Evenly spaced numbers, and grids."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from burnish import _core
from burnish._array.common import (
    NUMBERS,
    cast,
    check_choice,
    compiled,
    compiled_into,
    inexact,
    natural,
    operation,
    promoted,
    site,
    tensors,
    widened,
)
from burnish._base._devices import float64_device
from burnish._base._sizes import is_free, larger
from burnish._core import Tensor

if TYPE_CHECKING:
    from burnish._core import _DeviceLike, _DTypeLike, _TensorLike

__all__ = ["linspace", "meshgrid"]

# From this many points, it pays to look for the ends only at the ends.
_MANY = 4096


def _spaced(start: Tensor, stop: Tensor, num: int, endpoint: bool) -> list[Tensor]:
    """Return runs of the points between real bounds, which are exact at both ends."""
    steps = larger(num - 1 if endpoint else num, 1)
    span = stop - start
    # Halves, where the whole span would overflow.
    scale = cast(_core.where(_core.isinf(span), 2, 1), span.dtype)

    def indices(first: int, end: int) -> Tensor:
        index = _core.arange(first, end, device=start.device)
        return index.reshape(end - first, *[1] * max(start.ndim, stop.ndim))

    def points(index: Tensor) -> Tensor:
        return (index * ((stop / scale - start / scale) / steps) + start / scale) * scale

    def with_ends(index: Tensor) -> Tensor:
        return _core.where(index == 0, start, _core.where(index == steps, stop, points(index)))

    if is_free(num) or num < _MANY:
        return [with_ends(indices(0, num))]
    return [with_ends(indices(0, 1)), points(indices(1, num - 1)), with_ends(indices(num - 1, num))]


@compiled
def _points(
    start: _TensorLike,
    stop: _TensorLike,
    num: int,
    dtype: _DTypeLike | None,
    endpoint: bool,
    place: Tensor | None,
) -> Tensor:
    """Return the points of `linspace`. Those between numbers are on the device of `place`."""
    num = natural("num", num)
    if place is not None:
        default = _core.result_type(start, stop, _core.float32)
        work, maker = _core.result_type(default, _core.float64), float64_device(place.device)
        first, last = (_core.asarray(bound, work, device=maker) for bound in (start, stop))
    else:
        first, last = map(inexact, promoted(start, stop))
        default = first.dtype
    dtype = default if dtype is None else _core.as_dtype(dtype)
    first, last = widened(first), widened(last)
    runs = _spaced(first.real, last.real, num, endpoint)
    if first.dtype.kind == "c":
        runs = list(map(_core.complex, runs, _spaced(first.imag, last.imag, num, endpoint)))
    elif dtype.kind in "iu":
        runs = list(map(_core.floor, runs))
    runs = [cast(run, dtype) for run in runs]
    points = _core.concat(runs) if len(runs) > 1 else runs[0]
    return points.to((points if place is None else place).device)


@operation
def linspace(
    start: _TensorLike,
    stop: _TensorLike,
    /,
    num: int = 50,
    *,
    dtype: _DTypeLike | None = None,
    device: _DeviceLike | None = None,
    endpoint: bool = True,
) -> Tensor:
    """`num` evenly spaced numbers from `start` to `stop`, as float32 or complex64 by default.

    Bounds that are tensors broadcast, and the points lie along a new first axis.

    >>> bn.linspace(0, 1, 5).tolist(), bn.linspace(0, 1, 2, endpoint=False).tolist()
    ([0.0, 0.25, 0.5, 0.75, 1.0], [0.0, 0.5])
    """
    if isinstance(start, NUMBERS) and isinstance(stop, NUMBERS):
        return _points(start, stop, num, dtype, endpoint, site(device))
    return _core.asarray(_points(start, stop, num, dtype, endpoint, None), device=device)


@compiled_into(list)
def meshgrid(*arrays: _TensorLike, indexing: Literal["xy", "ij"] = "xy") -> list[Tensor]:
    """The coordinates of every point of a grid, from a vector for each axis.

    With "xy" the first vector runs along the second axis, and with "ij" along the first.

    >>> [grid.tolist() for grid in bn.meshgrid([1, 2], [7])]
    [[[1, 2]], [[7, 7]]]
    """
    check_choice("indexing", indexing, ("xy", "ij"))
    vectors, axes = tensors(*arrays), list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    shape = [vectors[axis].size for axis in axes]
    return [
        _core.broadcast_to(vector.reshape(vector.size, *[1] * (len(axes) - 1 - axis)), shape)
        for vector, axis in zip(vectors, axes, strict=True)
    ]
