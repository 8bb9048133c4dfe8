"""Checks of plain Python arguments, shared by the layers, optimizers and loader."""

import math
import numbers
import operator
from collections.abc import Iterable
from typing import Any

from burnish._core import Size
from burnish._errors import ArgumentError


def whole(value: Any) -> int:
    """As `operator.index`, but a free size stays free."""
    return value if type(value) is Size and isinstance(value, int) else operator.index(value)


def integer(
    op: str, name: str, value: object, *, low: int | None = None, high: int = 2**64 - 1
) -> int:
    """Return `value` as an `int`, which must be at least `low` and at most `high`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{op}: {name} must be an int, got {type(value).__name__}")
    result = whole(value)
    if low is not None and result < low:
        raise ArgumentError(op, f"{name} must be at least {low}, got {result}", {name: result})
    # No free size comes near the default bound, and to compare one with it would fix it.
    if (type(result) is int or high < 2**62) and result > high:
        raise ArgumentError(op, f"{name} must be at most {high}, got {result}", {name: result})
    return result


def as_float(op: str, name: str, value: object) -> float:
    """Return a real number as a `float`. An `int` beyond every float counts as infinite."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{op}: {name} must be a number, got {type(value).__name__}")
    if type(value) is Size:
        return value * 1.0  # type: ignore[return-value]
    try:
        return float(value)
    except OverflowError:
        return -math.inf if value < 0 else math.inf


def real(
    op: str, name: str, value: object, *, at_most: float = math.inf, below: float = math.inf
) -> float:
    """Return `value` as a `float`, which must be finite, not negative and within the bound."""
    result = as_float(op, name, value)
    if not (0 <= result <= at_most and result < below):
        bound = f"{at_most:g}]" if at_most < below else f"{below:g})"
        raise ArgumentError(op, f"{name} must be in [0, {bound}, got {result}", {name: result})
    return result


def pair(op: str, name: str, value: object, *, low: int) -> tuple[int, int]:
    """Return a height and a width, given both or one int for both."""
    sides = value if isinstance(value, tuple | list) else (value, value)
    if len(sides) != 2:
        raise ArgumentError(op, f"{name} must be one int or two, got {value}", {name: value})
    return integer(op, name, sides[0], low=low), integer(op, name, sides[1], low=low)


def listed(names: Iterable[object], limit: int = 8) -> str:
    """Quote names for a message, cutting a long list short."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + rest
