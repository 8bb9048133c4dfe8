"""Padding and interpolation."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING

from burnish import _core
from burnish._array.common import (
    along,
    cast,
    check_choice,
    check_rank,
    operation,
    resized,
    tensor,
    widened,
)
from burnish._base import _arguments
from burnish._core import Tensor
from burnish._errors import ArgumentError, ShapeError
from burnish.nn._common import check_floats, sides
from burnish.nn.functional._adaptive import average

if TYPE_CHECKING:
    from burnish._core import _TensorLike

__all__ = ["interpolate", "pad"]

# The number of spatial axes that each mode is for, if it is for only one.
MODES = {
    "nearest": None,
    "nearest-exact": None,
    "area": None,
    "linear": 1,
    "bilinear": 2,
    "bicubic": 2,
    "trilinear": 3,
}


@operation
def pad(
    input: _TensorLike, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """Pad the last axes by `(before, after)` each, the last axis first. A negative amount crops.

    `mode` is "constant", which fills with `value` or 0, "reflect", "replicate" or "circular".
    `bn.pad` takes NumPy's arguments instead.

    >>> nn.functional.pad([[1, 2, 3]], (2, 1), "reflect").tolist()
    [[3, 2, 1, 2, 3, 2]]
    """
    check_choice("mode", mode, ("constant", "reflect", "replicate", "circular"))
    x, amounts = tensor(input), [_arguments.integer("pad", "each amount", n) for n in pad]
    if len(amounts) % 2 or len(amounts) > 2 * x.ndim:
        reason = f"expected two amounts for each of at most {x.ndim} axes, got {tuple(amounts)}"
        raise ArgumentError("", reason, {"pad": tuple(amounts), "shape": x.shape})
    if not isinstance(value, numbers.Number | None):
        raise TypeError(f"pad: value must be a number, got {type(value).__name__}")
    if value and mode != "constant":
        reason = f"only mode 'constant' takes a value, got {value} with {mode!r}"
        raise ArgumentError("", reason, {"mode": mode, "value": value})
    y = x.copy()
    for axis, before, after in zip(
        reversed(range(x.ndim)), amounts[::2], amounts[1::2], strict=False
    ):
        if before or after:
            y = _padded(y, axis, before, after, mode, 0 if value is None else value)
    return y


def _padded(x: Tensor, axis: int, before: int, after: int, mode: str, value: float) -> Tensor:
    start, stop = max(-before, 0), x.shape[axis] + min(after, 0)
    if start > stop:
        reason = f"cannot crop {(before, after)} from axis {axis}, of size {x.shape[axis]}"
        raise ShapeError("", reason, {"axis": axis, "pad": (before, after)})
    kept = x[along(axis, slice(start, stop))]
    # As in PyTorch, a circle closes after the crop, and a mirror shows what was there before it.
    source = kept if mode == "circular" else x
    size, before, after = source.shape[axis], max(before, 0), max(after, 0)
    limit = {"reflect": size - 1, "circular": size, "replicate": math.inf if size else 0}
    if max(before, after) > limit.get(mode, math.inf):
        raise ShapeError(
            "",
            f"mode {mode!r} can pad axis {axis}, of size {size}, by at most "
            f"{max(limit[mode], 0)}, got {max(before, after)}",
            {"axis": axis, "size": size, "pad": (before, after)},
        )

    def part(first: int, count: int) -> Tensor:
        return source[along(axis, slice(first, first + count))]

    shapes = [resized(x.shape, axis, count) for count in (before, after)]
    if mode == "constant":
        ends = [_core.full(shape, value, x.dtype, device=x.device) for shape in shapes]
    elif mode == "replicate":
        ends = [_core.broadcast_to(part(0, 1), shapes[0])]
        ends.append(_core.broadcast_to(part(size - 1, 1), shapes[1]))
    elif mode == "reflect":
        ends = [_core.flip(end, axis) for end in (part(1, before), part(size - 1 - after, after))]
    else:
        ends = [part(size - before, before), part(0, after)]
    return _core.concat([ends[0], kept, ends[1]], axis)


@operation
def interpolate(
    input: _TensorLike,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Tensor:
    """Resample the one to three spatial axes of `(batch, channels, ..)` to a size or by a factor.

    `mode` is "nearest", "nearest-exact", "area", "linear", "bilinear", "trilinear" or "bicubic".
    With `align_corners` the first and last samples keep their places.

    >>> x = bn.asarray([[[0.0, 4.0]]])
    >>> nn.functional.interpolate(x, scale_factor=2, mode="linear").tolist()
    [[[0.0, 1.0, 3.0, 4.0]]]
    """
    check_choice("mode", mode, tuple(MODES))
    x = tensor(input)
    check_rank(x, 3, 5, name="an input")
    axes = x.ndim - 2
    if MODES[mode] not in (None, axes):
        reason = f"mode {mode!r} is for {MODES[mode]} axes after the batch and the channels"
        raise ShapeError("", f"{reason}, got shape {x.shape}", {"shape": x.shape, "mode": mode})
    if align_corners is not None and MODES[mode] is None:
        reason = f"align_corners is for the linear and cubic modes, got it with {mode!r}"
        raise ArgumentError("", reason, {"mode": mode})
    counts, steps = _grid(x.shape[2:], size, scale_factor, bool(recompute_scale_factor))
    if mode == "area":
        return average("interpolate", x, counts, axes)
    if MODES[mode] is None:
        for axis, (count, step) in enumerate(zip(counts, steps, strict=True), 2):
            x = _nearest(x, axis, count, step, 0.0 if mode == "nearest" else 0.5)
        return x
    check_floats(x)
    y = widened(x)
    # Shrinking first keeps what lies between no larger than the input or the result.
    for axis in sorted(range(2, x.ndim), key=lambda axis: counts[axis - 2] / x.shape[axis]):
        y = _blended(y, axis, counts[axis - 2], steps[axis - 2], bool(align_corners), mode)
    return cast(y, x.dtype)


def _grid(
    shape: tuple[int, ...],
    size: int | Sequence[int] | None,
    scale_factor: float | Sequence[float] | None,
    recompute: bool,
) -> tuple[tuple[int, ...], list[float]]:
    """Return the number of samples on each axis, and how far apart they lie in the input."""
    op = "interpolate"
    if (size is None) == (scale_factor is None):
        got = "neither" if size is None else "both"
        raise ArgumentError(op, f"expected either size or scale_factor, got {got}")
    factors: list[float] = []
    if scale_factor is None:
        counts = sides(op, "size", size, len(shape), low=1)
    else:
        given = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * len(shape)
        factors = [_arguments.real(op, "scale_factor", f, at_most=2.0**63) for f in given]
        if len(factors) != len(shape):
            reason = f"scale_factor must be one number or {len(shape)} of them, got {scale_factor}"
            raise ArgumentError(op, reason, {"scale_factor": scale_factor})
        counts = tuple(math.floor(n * f) for n, f in zip(shape, factors, strict=True))
    if 0 in shape or 0 in counts:
        reason = f"expected spatial sizes above 0, got {shape} to be resized to {counts}"
        raise ShapeError(op, reason, {"input": shape, "output": counts})
    if factors and not recompute:
        return counts, [1 / factor for factor in factors]
    return counts, [n / count for n, count in zip(shape, counts, strict=True)]


def _nearest(x: Tensor, axis: int, count: int, step: float, centre: float) -> Tensor:
    size = x.shape[axis]
    if count % size == 0 and step == size / count:
        # Plain repeats, whose gradient is a sum and not a scatter.
        spread = resized(x.shape, axis, size, count // size)
        repeats = _core.broadcast_to(_core.expand_dims(x, axis + 1), spread)
        return repeats.reshape(resized(x.shape, axis, count))
    # PyTorch rounds these products to float32, which decides some of the neighbours.
    places = (_core.arange(count, dtype=_core.float32, device=x.device) + centre) * step
    return x.take(_core.minimum(places.astype(_core.int64), size - 1), axis)


def _blended(x: Tensor, axis: int, count: int, step: float, aligned: bool, mode: str) -> Tensor:
    size = x.shape[axis]
    if count == size and (mode != "bicubic" or step == 1):
        return x.copy()
    places = _core.arange(count, dtype=x.dtype, device=x.device)
    if aligned:
        places = places * ((size - 1) / (count - 1) if count > 1 else 0.0)
    else:
        places = (places + 0.5) * step - 0.5
        places = places if mode == "bicubic" else _core.maximum(places, 0.0)
    below = _core.floor(places)
    t = (places - below).reshape((count,) + (1,) * (x.ndim - axis - 1))
    if mode == "bicubic":
        weights = {-1: _far(1 + t), 0: _near(t), 1: _near(1 - t), 2: _far(2 - t)}
    else:
        weights = {0: 1 - t, 1: t}
    first, *rest = (
        weight * x.take(_core.clip(below.astype(_core.int64) + shift, 0, size - 1), axis)
        for shift, weight in weights.items()
    )
    return sum(rest, first)


def _near(distance: Tensor) -> Tensor:
    """Keys's cubic kernel with a = -0.75, up to a distance of 1."""
    return (1.25 * distance - 2.25) * distance * distance + 1


def _far(distance: Tensor) -> Tensor:
    """The same kernel, from 1 to 2."""
    return -0.75 * (distance - 1) * (distance - 2) * (distance - 2)
