"""Elementwise functions that take settings, or that NumPy has and the standard lacks."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING

from burnish import _core
from burnish._array.common import (
    cast,
    compiled,
    inexact,
    operation,
    promoted,
    tensor,
    tensors,
    widened,
)
from burnish._array.dtypes import finfo, iinfo, real_dtype
from burnish._core import Tensor

if TYPE_CHECKING:
    from burnish._core import _TensorLike

__all__ = ["allclose", "angle", "array_equal", "exp2", "isclose", "nan_to_num", "round"]


def _round_floats(x: Tensor, decimals: int) -> Tensor:
    # The power of ten is applied in two parts where it would overflow.
    limit = int(math.log10(finfo(x).max))
    first = min(abs(decimals), limit)
    factors = [10.0**first, 10.0 ** min(abs(decimals) - first, limit)]
    there, back = (operator.mul, operator.truediv)[:: 1 if decimals > 0 else -1]
    scaled = there(there(x, factors[0]), factors[1])
    rounded = back(back(_core.round(scaled), factors[1]), factors[0])
    # A number this large has no digits that far down.
    return _core.where(_core.abs(scaled) < 1 / finfo(x).eps, rounded, x)


def _round_integers(x: Tensor, digits: int) -> Tensor:
    wide = cast(x, _core.uint64 if x.dtype.kind == "u" else _core.int64)
    unit = 10 ** min(digits, 20)
    if unit > iinfo(wide).max:
        return _core.zeros_like(x)
    whole, rest = wide // unit, wide % unit
    goes_up = (rest > unit // 2) | ((rest == unit // 2) & (whole % 2 == 1))
    return _core.multiply(whole + goes_up, unit).astype(x.dtype)


@operation
def round(x: _TensorLike, /, decimals: int = 0) -> Tensor:
    """Rounds to `decimals` places, and a half to the even side. Negative ones give tens and so on.

    >>> bn.round([1.5, 2.5]).tolist(), bn.round([1250, 1350], -2).tolist()
    ([2.0, 2.0], [1200, 1400])
    """
    decimals = operator.index(decimals)
    return _core.round(x) if decimals == 0 else _to_decimals(tensor(x), decimals)


@compiled
def _to_decimals(x: Tensor, decimals: int) -> Tensor:
    if x.dtype.kind == "c":
        return _core.complex(round(x.real, decimals), round(x.imag, decimals))
    if x.dtype.kind == "f":
        return cast(_round_floats(widened(x), decimals), x.dtype)
    return _core.round(x) if decimals > 0 else _round_integers(x, -decimals)


@compiled
def exp2(x: _TensorLike, /) -> Tensor:
    """`2 ** x`, as floats.

    >>> bn.exp2([-1, 3]).tolist()
    [0.5, 8.0]
    """
    return _core.pow(2.0, inexact(tensor(x)))


@compiled
def angle(x: _TensorLike, /, deg: bool = False) -> Tensor:
    """The angle of a complex number, from -pi to pi, or in degrees.

    >>> bn.angle([1j, -1], deg=True).tolist()
    [90.0, 180.0]
    """
    x = inexact(tensor(x))
    wide = widened(x)
    radians = _core.atan2(wide.imag, wide.real)
    return cast(radians * (180 / math.pi) if deg else radians, real_dtype(x.dtype))


@compiled
def nan_to_num(
    x: _TensorLike, /, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """`x` with numbers in place of NaN and the infinities: by default 0 and the dtype's extremes.

    >>> bn.nan_to_num([np.nan, np.inf, 2], posinf=9).tolist()
    [0.0, 9.0, 2.0]
    """
    x = tensor(x)
    if x.dtype.kind not in "fc":
        return x.copy()
    high = finfo(x).max if posinf is None else posinf
    low = finfo(x).min if neginf is None else neginf

    def mend(part: Tensor) -> Tensor:
        if posinf is None and neginf is None:
            bounded = _core.clip(part, low, high)
        else:
            bounded = _core.where(part == math.inf, high, _core.where(part == -math.inf, low, part))
        return _core.where(_core.isnan(part), nan, bounded).astype(part.dtype, copy=False)

    return _core.complex(mend(x.real), mend(x.imag)) if x.dtype.kind == "c" else mend(x)


@compiled
def isclose(
    x1: _TensorLike,
    x2: _TensorLike,
    /,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = False,
) -> Tensor:
    """Where `abs(x1 - x2) <= atol + rtol * abs(x2)`. An infinity is close only to itself.

    >>> bn.isclose([1.0, 1.1, np.inf], [1.000001, 1.0, np.inf]).tolist()
    [True, False, True]
    """
    x1, x2 = map(_core.stop_gradient, promoted(x1, x2))
    if x1.dtype.kind in "fc":
        distance = abs(widened(x1) - x2)
    else:
        # Exact in uint64, whatever the signs.
        distance = cast(_core.maximum(x1, x2), _core.uint64)
        distance = widened(distance - cast(_core.minimum(x1, x2), _core.uint64))
    is_near = distance <= atol + rtol * abs(widened(x2))
    close = (is_near & _core.isfinite(x2)) | (x1 == x2)
    return close | (_core.isnan(x1) & _core.isnan(x2)) if equal_nan else close


@compiled
def allclose(
    x1: _TensorLike,
    x2: _TensorLike,
    /,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = False,
) -> Tensor:
    """Whether `isclose` holds everywhere: a scalar tensor, where NumPy gives a `bool`.

    >>> bool(bn.allclose([1.0, 2.0], [1.0, 2.000001]))
    True
    """
    return isclose(x1, x2, rtol, atol, equal_nan).all()


@compiled
def array_equal(x1: _TensorLike, x2: _TensorLike, /, equal_nan: bool = False) -> Tensor:
    """Whether the shapes and all elements are equal: a scalar tensor, where NumPy gives a `bool`.

    >>> bool(bn.array_equal([1, 2], [1, 2])), bool(bn.array_equal([1, 1], [1]))
    (True, False)
    """
    first, second = tensors(x1, x2)
    if first.shape != second.shape:
        return _core.asarray(False, device=first.device)
    same = _core.equal(x1, x2)
    return (same | (_core.isnan(first) & _core.isnan(second)) if equal_nan else same).all()
