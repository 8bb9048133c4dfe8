"""The bits of floats, by exact arithmetic. Every NaN has those of the usual quiet one."""

from __future__ import annotations

import math

from burnish._export.onnx import dtypes, floats, integers
from burnish._export.onnx.builder import Value
from burnish._export.onnx.source import Node

# The bits of the fraction, and the largest exponent.
_LAYOUTS = {"float16": (10, 15), "bfloat16": (7, 127), "float32": (23, 127), "float64": (52, 1023)}


def bitcast(node: Node, x: Value) -> Value:
    if x.array is not None:
        array = x.array.view(dtypes.storage(node.dtype))
        return Value(x.builder, node.dtype, x.shape, array=array, name=x.name)
    bits = _of_float(x) if dtypes.is_float(x.dtype) else x
    if dtypes.is_float(node.dtype):
        return _to_float(bits.cast(f"int{dtypes.width(x.dtype)}").cast("int64"), node.dtype)
    return bits.cast(node.dtype)


def _power(place: Value, dtype: str) -> Value:
    """Return the powers of two at `place`, which is 0 for the least normal number of `dtype`."""
    b, top = place.builder, _LAYOUTS[dtype][1]
    table = b.constant([2.0**k for k in range(1 - top, top + 1)], dtypes.widened(dtype))
    return b.add("Gather", [table, place], table.dtype, place.shape, axis=0)


def _of_float(x: Value) -> Value:
    """Return the bits as a signed integer, widened to int64."""
    dtype, (digits, top) = x.dtype, _LAYOUTS[x.dtype]
    x = x.cast(dtypes.widened(dtype))
    is_finite = abs(x) < math.inf
    size = is_finite.select(abs(x), 0)
    normal = size.apply("Max", 2.0 ** (1 - top))
    # The logarithm is close enough that this is the exponent, or one less.
    guess = (normal.apply("Log") / math.log(2) - 0.5).apply("Floor").cast("int64")
    place = (guess + (top - 1)).apply("Max", 0)
    place = place + (normal / _power(place, dtype) >= 2).cast("int64")
    # A normal number's leading 1 carries into the exponent's field, which is then `place + 1`.
    finite = place * (1 << digits) + (size / _power(place, dtype) * 2.0**digits).cast("int64")
    special = x.apply("IsNaN").cast("int64") * (1 << digits - 1) + (2 * top + 1 << digits)
    sign = floats.signbit(x).cast("int64") * -(1 << dtypes.width(dtype) - 1)
    return is_finite.select(finite, special) + sign


def _to_float(bits: Value, dtype: str) -> Value:
    (digits, top), work = _LAYOUTS[dtype], dtypes.widened(dtype)
    fraction = bits & (1 << digits) - 1
    field = integers.shift_right(bits, bits.like(digits)) & 2 * top + 1
    leading = (field > 0).cast("int64") * (1 << digits)
    place = (field - 1).apply("Max", 0).apply("Min", 2 * top - 1)
    size = (fraction + leading).cast(work) * 2.0**-digits * _power(place, dtype)
    special = fraction.equals(0).select(size.like(math.inf), math.nan)
    sign = (bits < 0).select(size.like(-1), 1)
    return (field.equals(2 * top + 1).select(special, size) * sign).cast(dtype)
