"""Padding and interpolation."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from burnish import _core
from burnish._array.common import (
    along,
    cast,
    check_choice,
    check_rank,
    compiled,
    resized,
    tensor,
    widened,
)
from burnish._array.padding import Mode, framed, padded, suits_a_frame
from burnish._base import _arguments
from burnish._base._sizes import example, is_always, is_free, larger
from burnish._core import Tensor
from burnish._errors import ArgumentError, ShapeError
from burnish.nn._common import check_floats, sides
from burnish.nn.functional._adaptive import average
from burnish.nn.functional._channels import are_many, as_rows, resampled, take_rows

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
_NUMPY_MODES: dict[str, Mode] = {
    "constant": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}
# Up to this many repeats are stacked, since a sum over so short an axis is slower than additions.
_FEW_REPEATS = 4
# Factors whose samples lie at exactly the same fractions between each two values, and are few.
_PHASED = (2, 4, 8)


@compiled
def pad(
    input: _TensorLike, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """Pad the last axes by `(before, after)` each, the last axis first. A negative amount crops.

    `mode` is "constant", which fills with `value` or 0, "reflect", "replicate" or "circular".
    `bn.pad` takes NumPy's arguments instead.

    >>> nn.functional.pad([[1, 2, 3]], (2, 1), "reflect").tolist()
    [[3, 2, 1, 2, 3, 2]]
    """
    check_choice("mode", mode, tuple(_NUMPY_MODES))
    x, amounts = tensor(input), [_arguments.integer("pad", "each amount", n) for n in pad]
    if len(amounts) % 2 or len(amounts) > 2 * x.ndim:
        reason = f"expected two amounts for each of at most {x.ndim} axes, got {tuple(amounts)}"
        raise ArgumentError("", reason, {"pad": tuple(amounts), "shape": x.shape})
    if not isinstance(value, numbers.Number | None):
        raise TypeError(f"pad: value must be a number, got {type(value).__name__}")
    if value and mode != "constant":
        reason = f"only mode 'constant' takes a value, got {value} with {mode!r}"
        raise ArgumentError("", reason, {"mode": mode, "value": value})
    widths = [*zip(amounts[::2], amounts[1::2], strict=True), *[(0, 0)] * x.ndim][: x.ndim][::-1]
    if mode == "constant" and suits_a_frame(x, widths) and min(amounts) >= 0:
        fill = _core.full((), 0 if value is None else value, x.dtype, device=x.device)
        return framed(x, widths, fill)
    y = x.copy()
    for axis, before, after in zip(
        reversed(range(x.ndim)), amounts[::2], amounts[1::2], strict=False
    ):
        if not (is_always(before, 0) and is_always(after, 0)):
            y = _padded(y, axis, before, after, mode, 0 if value is None else value)
    return y


def _padded(x: Tensor, axis: int, before: int, after: int, mode: str, value: float) -> Tensor:
    start, cut = larger(-before, 0), larger(-after, 0)
    stop = x.shape[axis] - cut
    if start > stop:
        reason = f"cannot crop {(before, after)} from axis {axis}, of size {x.shape[axis]}"
        raise ShapeError("", reason, {"axis": axis, "pad": (before, after)})
    kept = x[along(axis, slice(start, stop))]
    # As in PyTorch, a circle closes after the crop, and a mirror shows what was there before it.
    source = x if mode in ("reflect", "replicate") else kept
    size, before, after = source.shape[axis], before + start, after + cut
    limit = size - 1 if mode == "reflect" else size
    is_limited = mode in ("reflect", "circular") or (mode == "replicate" and size == 0)
    if is_limited and larger(before, after) > limit:
        raise ShapeError(
            "",
            f"mode {mode!r} can pad axis {axis}, of size {size}, by at most "
            f"{max(limit, 0)}, got {max(before, after)}",
            {"axis": axis, "size": size, "pad": (before, after)},
        )

    if is_free(before) or is_free(after):
        y = padded(source, axis, (before, after), _NUMPY_MODES[mode], (value, value))
        return y if source is kept else y[along(axis, slice(start, y.shape[axis] - cut))]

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


@compiled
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
    # Shrinking first keeps what lies between no larger than the input or the result.
    grown = [at for at in range(axes) if example(counts[at]) > example(x.shape[2 + at])]
    order = [at for at in range(axes) if at not in grown]
    # The innermost axis goes element by element, so it is best done while there are fewest.
    order += grown if are_many(x.shape[1]) else grown[::-1]
    if MODES[mode] is None:
        centre = 0.0 if mode == "nearest" else 0.5
        return resampled(
            x, order, lambda y, at, axis: _nearest(y, axis, counts[at], steps[at], centre)
        )
    check_floats(x)

    def blend(y: Tensor, at: int, axis: int) -> Tensor:
        return _blended(y, axis, counts[at], steps[at], bool(align_corners), mode)

    # For one axis, a gather across the channels costs more than it saves.
    y = blend(widened(x), 0, 2) if axes == 1 else resampled(widened(x), order, blend)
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
        counts = tuple(map(_scaled, shape, factors))
    if 0 in shape or 0 in counts:
        reason = f"expected spatial sizes above 0, got {shape} to be resized to {counts}"
        raise ShapeError(op, reason, {"input": shape, "output": counts})
    if factors and not recompute:
        return counts, [1 / factor for factor in factors]
    return counts, list(map(_step, shape, counts))


def _scaled(size: int, factor: float) -> int:
    """Return `floor(size * factor)`, in integers where it can be, since such formulas simplify."""
    if is_free(size) and not is_free(factor):
        numerator, denominator = factor.as_integer_ratio()
        if max(numerator, denominator) <= 1024:
            return size * numerator // denominator
    return math.floor(size * factor)


def _step(size: int, count: int) -> float:
    """Return `size / count`, which is a plain number if `count` is a fixed multiple of `size`."""
    times = count // size
    return 1 / times if is_always(count % size, 0) and not is_free(times) else size / count


def _nearest(x: Tensor, axis: int, count: int, step: float, centre: float) -> Tensor:
    size = x.shape[axis]
    times, rest = divmod(count, size)
    if is_always(size, 1) or (is_always(rest, 0) and _repeats(times, step)):
        # Plain repeats, whose gradient is a sum and not a scatter.
        if not is_free(times) and times <= _FEW_REPEATS:
            repeats = _core.stack([x] * times, axis + 1)
        else:
            spread = resized(x.shape, axis, size, times)
            repeats = _core.broadcast_to(_core.expand_dims(x, axis + 1), spread)
        return repeats.reshape(resized(x.shape, axis, count))
    # PyTorch rounds these products to float32, which decides some of the neighbours.
    places = (_core.arange(count, dtype=_core.float32, device=x.device) + centre) * step
    return take_rows(x, _core.minimum(places.astype(_core.int64), size - 1), axis)


def _repeats(times: int, step: float) -> bool:
    """Whether each value comes `times` times. In float32, 41 steps of 1 / 41 fall short of 1."""
    if is_free(times) or not is_always(step, 1 / times):
        return False
    return bool(np.float32(times) * np.float32(step) >= 1)


def _blended(x: Tensor, axis: int, count: int, step: float, aligned: bool, mode: str) -> Tensor:
    size = x.shape[axis]
    # As in PyTorch, an axis that keeps its size is copied, but for a cubic with another step.
    may_copy = mode != "bicubic" or is_free(step) or step == 1
    if may_copy and is_always(count - size, 0):
        return x.copy()
    if mode != "bicubic" and not (aligned or is_free(size) or is_free(count) or is_free(step)):
        times = count // size
        if size > 1 and times in _PHASED and count == times * size and step == 1 / times:
            return _interleaved(x, axis, times)
    places = _core.arange(count, dtype=x.dtype, device=x.device)
    if aligned:
        places = places * ((size - 1) / larger(count - 1, 1))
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
        weight * take_rows(x, _core.clip(below.astype(_core.int64) + shift, 0, size - 1), axis)
        for shift, weight in weights.items()
    )
    y = sum(rest, first)
    if not (may_copy and is_free(count - size)):
        return y
    own = x.take(_core.minimum(_core.arange(count, device=x.device), size - 1), axis)
    is_copy = _core.asarray(count, device=x.device) == size
    if mode == "bicubic":
        is_copy &= _core.asarray(step, x.dtype, device=x.device) == 1
    return _core.where(is_copy, own, y)


def _interleaved(x: Tensor, axis: int, times: int) -> Tensor:
    """Blend linearly from shifted slices, whose gradient is a sum and not a scatter."""
    size, rows = x.shape[axis], as_rows(x, axis)
    # A sample before the first value takes that whole, and the second with a weight of zero.
    second, last = rows[along(axis, slice(1, 2))], rows[along(axis, slice(-1, None))]
    extended = _core.concat([second, rows, last], axis)
    before, after = extended[along(axis, slice(-2))], extended[along(axis, slice(2, None))]
    has_before = cast(_core.arange(size, device=x.device)[:, None] > 0, x.dtype)
    shifts = [(phase + 0.5) / times - 0.5 for phase in range(times)]
    terms = [(-t * has_before, before) if t < 0 else (t, after) for t in shifts]
    phases = [(1 - weight) * rows + weight * other for weight, other in terms]
    return _core.stack(phases, axis + 1).reshape(resized(x.shape, axis, size * times))


def _near(distance: Tensor) -> Tensor:
    """Keys's cubic kernel with a = -0.75, up to a distance of 1."""
    return (1.25 * distance - 2.25) * distance * distance + 1


def _far(distance: Tensor) -> Tensor:
    """The same kernel, from 1 to 2."""
    return -0.75 * (distance - 1) * (distance - 2) * (distance - 2)
