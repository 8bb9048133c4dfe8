"""Padding the ends of axes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from burnish import _core
from burnish._array.common import (
    NUMBERS,
    along,
    beside,
    check_choice,
    compiled,
    device_of,
    natural,
    resized,
    tensor,
)
from burnish._base._sizes import is_always, is_free, larger
from burnish._core import Tensor
from burnish._errors import ArgumentError, DTypeError, ShapeError

if TYPE_CHECKING:
    from burnish._core import _TensorLike

__all__ = ["pad"]

Mode = Literal["constant", "edge", "reflect", "symmetric", "wrap"]
_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def _for_each_end(name: str, given: Any, ndim: int) -> list[tuple[Any, Any]]:
    """Return a pair for each axis, from one entry, one pair, or either for each axis."""

    def is_listed(entry: Any) -> bool:
        return isinstance(entry, list | tuple) or getattr(entry, "ndim", 0) > 0

    rows = list(given) if is_listed(given) else [given]
    rows = rows if all(map(is_listed, rows)) else [rows]
    is_flat = all(len(row) in (1, 2) and not any(map(is_listed, row)) for row in rows)
    if len(rows) not in (1, ndim) or not is_flat:
        reason = f"{name} must be a number, a pair, or a pair for each of {ndim} axes, got {given}"
        raise ShapeError("", reason, {"ndim": ndim})
    return [(row[0], row[-1]) for row in (rows * ndim if len(rows) == 1 else rows)]


def _sources(places: Tensor, size: int, mode: Mode) -> Tensor:
    """Return the entry of an axis of `size` that each of `places`, inside it or not, copies."""
    if mode == "edge":
        return places.clip(0, size - 1)
    if mode == "wrap":
        return places % size
    repeated = int(mode == "symmetric")
    period = larger(2 * (size - 1 + repeated), 1)
    phase = places % period
    return _core.minimum(phase, period - repeated - phase)


def _constant(x: Tensor, shape: tuple[int, ...], value: Any) -> Tensor:
    if isinstance(value, int) or (isinstance(value, np.generic) and value.dtype.kind in "iu"):
        fill = _core.asarray(value, x.dtype, device=x.device)
    elif isinstance(value, float | np.floating) and x.dtype.kind in "iu" and not np.isfinite(value):
        raise DTypeError("", f"cannot pad {x.dtype.name} with {value}; convert it to floats first")
    else:
        fill = beside(value, x).astype(x.dtype)
    return _core.broadcast_to(fill, shape)


def padded(
    x: Tensor, axis: int, widths: tuple[int, int], mode: Mode, fills: tuple[Any, Any] = (0, 0)
) -> Tensor:
    """Return `x` with `widths` more entries before and after `axis`.

    A free width gets no tensor of its own, since one that is empty in a trace has to stay empty.
    """
    (before, after), size = widths, x.shape[axis]
    total, spare = before + size + after, int(is_free(before) or is_free(after))
    if mode == "constant":
        left, right = (
            _constant(x, resized(x.shape, axis, width + spare), fill)
            for width, fill in zip(widths, fills, strict=True)
        )
        x = _core.concat([left, x, right], axis)
        return x[along(axis, slice(1, 1 + total))] if spare else x

    def copied(first: int, count: int) -> Tensor:
        return x.take(_sources(_core.arange(count, device=x.device) + first, size, mode), axis)

    if spare:
        return copied(-before, total)
    return _core.concat([copied(-before, before), x, copied(size, after)], axis)


def suits_a_frame(x: Tensor, widths: list[tuple[int, int]]) -> bool:
    """Whether a fill and one copy cost less than a copy for each axis."""
    is_fixed = not any(is_free(n) for sizes in (x.shape, *widths) for n in sizes)
    return is_fixed and sum(map(any, widths)) > 1


def framed(x: Tensor, widths: list[tuple[int, int]], value: Any) -> Tensor:
    """Return `x` with `value` all round it, to `widths` before and after each axis."""
    pairs = list(zip(x.shape, widths, strict=True))
    frame = _constant(x, tuple(size + sum(ends) for size, ends in pairs), value)
    return _core.assign_at(frame, tuple(slice(at, at + size) for size, (at, _) in pairs), x, False)


@compiled
def pad(
    x: _TensorLike, /, pad_width: Any, mode: Mode = "constant", *, constant_values: Any = None
) -> Tensor:
    """`x` with `pad_width` more entries before and after each axis, first axis first, as in NumPy.

    `pad_width` and `constant_values`, which is 0 by default, are each a number, a pair, or a pair
    for each axis. The other modes copy entries: "edge" the last, "wrap" those at the far end, and
    "reflect" and "symmetric" a mirror image without and with the last.

    >>> bn.pad([1, 2, 3], (1, 0)).tolist(), bn.pad([1, 2, 3], 2, "reflect").tolist()
    ([0, 1, 2, 3], [3, 2, 1, 2, 3, 2, 1])
    """
    x = tensor(x, device_of(x, constant_values))
    check_choice("mode", mode, _MODES)
    if mode != "constant" and constant_values is not None:
        reason = f"constant_values needs the mode 'constant', got {mode!r}; leave one out"
        raise ArgumentError("", reason, {"mode": mode})
    widths = [
        (natural("pad_width", before), natural("pad_width", after))
        for before, after in _for_each_end("pad_width", pad_width, x.ndim)
    ]
    values = 0 if constant_values is None else constant_values
    if mode == "constant" and isinstance(values, NUMBERS) and suits_a_frame(x, widths):
        return framed(x, widths, values)
    for axis, fills in enumerate(_for_each_end("constant_values", values, x.ndim)):
        if is_always(sum(widths[axis]), 0):
            continue
        if mode != "constant" and x.shape[axis] == 0:
            reason = f"the mode {mode!r} needs entries to copy, and axis {axis} is empty"
            raise ShapeError("", f"{reason}; use the mode 'constant'", {"shape": x.shape})
        x = padded(x, axis, widths[axis], mode, fills)
    return x.copy()
