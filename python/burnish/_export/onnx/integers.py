"""Functions of integers, with NumPy's results where ONNX has others or none."""

from __future__ import annotations

from burnish._export.onnx import dtypes, loops, views
from burnish._export.onnx.builder import Value
from burnish._export.onnx.shapes import common


def _divisor(b: Value) -> tuple[Value, Value]:
    """Return where a division by `b` could trap, and `b` with 1 there."""
    traps = b.equals(0) | b.equals(-1) if dtypes.is_signed(b.dtype) else b.equals(0)
    return traps, traps.select(1, b)


def remainder(a: Value, b: Value) -> Value:
    return a.apply("Mod", _divisor(b)[1])


def floor_divide(a: Value, b: Value) -> Value:
    traps, safe = _divisor(b)
    quotient = a / safe
    if dtypes.is_signed(a.dtype):
        was_rounded_up = ~(quotient * safe).equals(a) & ((a < 0) ^ (b < 0))
        quotient = quotient - was_rounded_up.cast(a.dtype)
    # By 0 and by -1, the quotient is the product.
    return traps.select(a * b, quotient)


def power(base: Value, exponent: Value) -> Value:
    """By squaring, since ONNX Runtime's Pow goes through float64 and loses digits."""
    b = base.builder
    if exponent.array is not None and not exponent.shape and exponent.array >= 0:
        result = base.like(1)
        for digit in f"{int(exponent.array):b}":
            result = result * result * base if digit == "1" else result * result
        return result
    if dtypes.is_signed(base.dtype):
        # A negative exponent is an error, and so is the index that it makes.
        inputs = [b.constant([0], base.dtype), (exponent < 0).cast("int64")]
        exponent = exponent + b.add("Gather", inputs, *exponent.type, axis=0)
    digits = dtypes.width(base.dtype) - dtypes.is_signed(base.dtype)
    places = b.constant([1 << k for k in reversed(range(digits))], base.dtype)

    def turn(result: Value, place: Value) -> list[Value]:
        return [result * result * (exponent & place).equals(0).select(1, base)]

    start = views.expand(base.like(1), common(base.shape, exponent.shape))
    return loops.scan([start], [places], turn)[0]


def _shift(x: Value, count: Value, direction: str) -> Value:
    """Shift zeros in. A count that is negative or too large shifts every bit out."""
    width = dtypes.width(x.dtype)
    count = count.cast(f"uint{width}")
    moved = x.cast(count.dtype).apply("BitShift", count, direction=direction)
    return (count < width).select(moved, 0).cast(x.dtype)


def shift_left(x: Value, count: Value) -> Value:
    return _shift(x, count, "LEFT")


def shift_right(x: Value, count: Value) -> Value:
    if not dtypes.is_signed(x.dtype):
        return _shift(x, count, "RIGHT")
    signs = -(x < 0).cast(x.dtype)
    return _shift(x ^ signs, count, "RIGHT") ^ signs
