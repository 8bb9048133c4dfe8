"""Comparing numbers of two dtypes, where a common dtype would round one of them."""

from __future__ import annotations

from typing import Any

import numpy as np

from burnish import _core
from burnish._array.common import NUMBERS, beside, cast, device_of, tensor, widened
from burnish._array.dtypes import iinfo
from burnish._core import DType, Tensor
from burnish._errors import DTypeError


def operands(x1: object, x2: object) -> tuple[Tensor, Tensor]:
    """Return both as tensors. Python's numbers keep the digits that the other can tell apart."""
    device = device_of(x1, x2)
    a, b = (tensor(_unsigned(x), device) for x in (x1, x2))
    return _refined(x1, a, b), _refined(x2, b, a)


def _numbers(x: object) -> list[Any] | None:
    """Return the Python numbers that `x` consists of, or None if it has a dtype."""
    if isinstance(x, NUMBERS):
        return [x.item() if isinstance(x, np.generic) else x]
    if not isinstance(x, list | tuple):
        return None
    parts = [_numbers(item) for item in x]
    return None if None in parts else [number for part in parts for number in part or ()]


def _unsigned(x: object) -> object:
    """Python's integers are int64, which is too narrow for the upper half of uint64."""
    numbers = _numbers(x)
    is_unsigned = numbers and all(type(n) is int and 0 <= n < 2**64 for n in numbers)
    return np.asarray(x, np.uint64) if numbers and is_unsigned and max(numbers) >= 2**63 else x


def _refined(given: Any, rough: Tensor, other: Tensor) -> Tensor:
    if rough.dtype.kind not in "fc" or (numbers := _numbers(given)) is None:
        return rough
    if other.dtype.kind not in "iu" or rough.dtype.kind == "c":
        return beside(given, other)
    if lost := [n for n in numbers if isinstance(n, int) and float(n) != n]:
        reason = f"no dtype holds both floats and the integer {lost[0]}; search for them apart"
        raise DTypeError("", reason, {"value": lost[0]})
    wide = np.asarray(given, np.float64)
    with np.errstate(over="ignore"):
        narrow = wide.astype(np.float32)
    # Some devices have no float64, and to integers only the neighbouring integers matter.
    is_alike = all(np.array_equal(f(wide), f(narrow), equal_nan=True) for f in (np.floor, np.ceil))
    return rough if is_alike else tensor(wide, other.device)


def promotes_exactly(a: DType, b: DType) -> bool:
    """Whether the dtype of a sum of the two holds every value of both, or they are complex."""
    kinds = a.kind + b.kind
    if "c" in kinds or "b" in kinds or a.kind == b.kind:
        return True
    return "f" not in kinds and _core.uint64 not in (a, b)


def nearest(x: Tensor, dtype: DType) -> tuple[Tensor, Tensor, Tensor]:
    """Return a neighbour of `x` in `dtype`, where `x` is below it, and where it is above it.

    One of the two dtypes is of integers. NaN is above everything, as in a sort.
    """
    x = _core.stop_gradient(x)
    if dtype.kind == "f":
        near = cast(x, dtype)
        back, lower, higher = nearest(near, x.dtype)
        return near, higher | (x < back), lower | (x > back)
    limits = iinfo(dtype)
    if x.dtype.kind != "f":
        own = iinfo(x.dtype)
        clipped = _core.clip(x, max(limits.min, own.min), min(limits.max, own.max))
        return cast(clipped, dtype), x < clipped, x > clipped
    # Both ends are powers of two or zero, which floats hold exactly.
    x = widened(x)
    too_low, too_high = x < float(limits.min), ~(x < float(limits.max + 1))
    whole = _core.where(too_low | too_high, 0, _core.trunc(x))
    near = _core.where(too_low, limits.min, _core.where(too_high, limits.max, cast(whole, dtype)))
    return near, x < whole, too_high | (x > whole)
