"""Sums, maxima and minima over sliding windows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from burnish import _core
from burnish._array.common import (
    along,
    check_choice,
    compiled,
    integers,
    natural,
    resized,
    tensor,
    widened,
)
from burnish._base._sizes import is_always, larger
from burnish._core import DType, Tensor
from burnish._errors import ArgumentError, DTypeError

if TYPE_CHECKING:
    from burnish._core import _Ints, _TensorLike

__all__ = ["reduce_window"]

Combine = Callable[[Tensor, Tensor], Tensor]

# Of equal elements the first wins, and so takes the whole gradient, as in pooling.
_COMBINE: dict[str, Combine] = {
    "sum": _core.add,
    "max": lambda a, b: _core.where((a >= b) | _core.isnan(a), a, b),
    "min": lambda a, b: _core.where((a <= b) | _core.isnan(a), a, b),
}


def _identity(op: str, dtype: DType) -> float:
    """Return the padding that leaves the result of `op` as it is."""
    if op == "sum":
        return 0
    if dtype.kind == "b":
        return op == "min"
    if dtype.kind == "f":
        return math.inf if op == "min" else -math.inf
    span = 1 << 8 * dtype.itemsize
    lowest = -span // 2 if dtype.kind == "i" else 0
    return lowest + span - 1 if op == "min" else lowest


def _per_axis(name: str, given: _Ints, ndim: int) -> list[int]:
    values = [natural(name, value, low=1) for value in integers(given)]
    if not isinstance(given, Sequence) and not getattr(given, "ndim", 0):
        return values * ndim
    if len(values) != ndim:
        reason = f"{name} must be one int, or one for each of {ndim} axes, got {given}"
        raise ArgumentError("", reason, {name: given})
    return values


def _margins(
    padding: int | str | Sequence[_Ints], shape: tuple[int, ...], reach: list[int], step: list[int]
) -> list[tuple[int, int]]:
    """Return the padding before and after each axis."""
    if isinstance(padding, str):
        check_choice("padding", padding.lower(), ("valid", "same"))
        if padding.lower() == "valid":
            return [(0, 0)] * len(shape)
        # The last of ceil(n / s) windows starts (n - 1) % s elements before the last element.
        totals = [
            larger(r - 1 - (n - 1) % s, 0) for n, r, s in zip(shape, reach, step, strict=True)
        ]
        return [(total // 2, total - total // 2) for total in totals]
    is_listed = isinstance(padding, Sequence) or getattr(padding, "ndim", 0) > 0
    entries: Any = padding if is_listed else [padding] * len(shape)
    pairs = [integers(entry) for entry in entries]
    if len(pairs) != len(shape) or any(len(pair) not in (1, 2) for pair in pairs):
        reason = f"padding must be an int, or an int or a pair for each of {len(shape)} axes"
        raise ArgumentError("", f"{reason}, got {padding}", {"padding": padding})
    return [(natural("padding", pair[0]), natural("padding", pair[-1])) for pair in pairs]


def _padded(x: Tensor, axis: int, margin: tuple[int, int], value: float) -> Tensor:
    if is_always(sum(margin), 0):
        return x
    before, after = (
        _core.full(resized(x.shape, axis, n), value, x.dtype, device=x.device) for n in margin
    )
    return _core.concat([before, x, after], axis)


def _slide(
    x: Tensor, axis: int, combine: Combine, count: int, size: int, step: int, gap: int
) -> Tensor:
    """Reduce `count` windows that start `step` apart, each of `size` elements `gap` apart.

    Each round combines neighbours, which halves the window, so there are log2(size) rounds.
    """

    def run(start: int, length: int, stride: int) -> Tensor:
        return x[along(axis, slice(start, start + (length - 1) * stride + 1, max(stride, 1)))]

    step = 0 if is_always(count, 1) else step
    rest = None
    while True:
        if size % 2:
            last = run((size - 1) * gap, count, step)
            rest = last if rest is None else combine(last, rest)
            if size == 1:
                return rest
        size //= 2
        # Pairs start only at multiples of `stride`, so windows that do not overlap cost one pass.
        stride = math.gcd(step, 2 * gap) if size > 1 else step or 1
        length = ((count - 1) * step + (size - 1) * 2 * gap) // stride + 1
        x = combine(run(0, length, stride), run(gap, length, stride))
        step, gap = step // stride, 2 * gap // stride


@compiled
def reduce_window(
    x: _TensorLike,
    op: Literal["sum", "max", "min"],
    window: _Ints,
    strides: _Ints | None = None,
    padding: int | Literal["valid", "same"] | Sequence[_Ints] = 0,
    dilation: _Ints = 1,
) -> Tensor:
    """The sum, maximum or minimum of each position of a sliding window, as in `jax.lax`.

    `window`, `strides` (1 by default) and the window's `dilation` are one int, or one for each
    axis. So is `padding`, which may also have `(low, high)` pairs, or be "valid" for none, or
    "same" for `ceil(size / stride)` results. Padding never affects a result, and an axis that the
    window does not fit comes out empty. The dtype stays, so a sum of bools is their `any`.

    >>> bn.reduce_window([1, 5, 2, 4, 3], "max", 2).tolist()
    [5, 5, 4, 4]
    >>> bn.reduce_window(bn.ones((2, 4)), "sum", (1, 3), (1, 2), padding=(0, 1)).tolist()
    [[2.0, 3.0], [2.0, 3.0]]
    """
    x = tensor(x)
    check_choice("op", op, tuple(_COMBINE))
    if x.dtype.kind == "c" and op != "sum":
        reason = f"expected real numbers, got {x.dtype.name}, which has no order; use abs or real"
        raise DTypeError("", reason, {"dtype": x.dtype})
    sizes, gaps = _per_axis("window", window, x.ndim), _per_axis("dilation", dilation, x.ndim)
    steps = _per_axis("strides", 1 if strides is None else strides, x.ndim)
    reach = [(size - 1) * gap + 1 for size, gap in zip(sizes, gaps, strict=True)]
    margins = _margins(padding, x.shape, reach, steps)
    counts = [
        larger((n + sum(margin) - r) // step + 1, 0)
        for n, margin, r, step in zip(x.shape, margins, reach, steps, strict=True)
    ]
    if 0 in counts:
        return _core.zeros(counts, x.dtype, device=x.device)
    y = widened(x) if op == "sum" and x.dtype.kind == "f" else x
    # From the last axis, so that the first of equal elements is the first in row-major order.
    for axis in reversed(range(x.ndim)):
        y = _padded(y, axis, margins[axis], _identity(op, x.dtype))
        y = _slide(y, axis, _COMBINE[op], counts[axis], sizes[axis], steps[axis], gaps[axis])
    return y.astype(x.dtype)
