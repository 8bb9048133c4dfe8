"""Functions of floats that ONNX lacks, or that ONNX Runtime works out too roughly."""

from __future__ import annotations

import math

from burnish._export.onnx import loops, views
from burnish._export.onnx.builder import Value

# From here on, erf is 1 in float64, and up to here its series has converged after so many terms.
_ERF_LIMIT, _ERF_TERMS = 6.0, 110


def expm1(x: Value) -> Value:
    """The quotient of `x` and `log(exp(x))` cancels the rounding of `exp`."""
    grown = x.apply("Exp")
    rough = grown - 1
    is_far = abs(x) > 1
    return (~grown.equals(1)).select(is_far.select(rough, rough * (x / grown.apply("Log"))), x)


def log1p(x: Value) -> Value:
    """The quotient of `x` and `(x + 1) - 1` cancels the rounding of the sum."""
    total = x + 1
    is_itself = total.equals(1) | x.equals(math.inf)
    return (~is_itself).select(total.apply("Log") * (x / (total - 1)), x)


def sigmoid(x: Value) -> Value:
    """ONNX Runtime's Sigmoid is off by up to 2e-7, which leaves no digit of a small probability."""
    return -1 / (x.like(-1) - (-x).apply("Exp"))


def trunc(x: Value) -> Value:
    return (x > 0).select(x.apply("Floor"), x.apply("Ceil"))


def erf(x: Value) -> Value:
    """ONNX Runtime has no Erf of float64. The series that stands in has only positive terms."""
    if x.dtype != "float64":
        return x.apply("Erf")
    square = x * x
    factors = x.builder.constant([2 / (2 * k + 1) for k in range(_ERF_TERMS, 0, -1)], x.dtype)
    start = views.expand(x.like(1), x.shape)
    (series,) = loops.scan([start], [factors], lambda rest, factor: [rest * square * factor + 1])
    near = x * (series * (-square).apply("Exp") * (2 / math.sqrt(math.pi)))
    return (abs(x) > _ERF_LIMIT).select(x.apply("Sign"), near.apply("Max", -1).apply("Min", 1))


def signbit(x: Value) -> Value:
    """Whether `x` is below zero or is -0. No operator tells the sign of a NaN."""
    return (x < 0) | (1 / x < 0)


def _truncated_rest(a: Value, b: Value) -> tuple[Value, Value]:
    """Return the remainder that has the sign of `a`, and where that of `b` needs one `b` more."""
    rest = a.apply("Mod", b, fmod=1)
    return rest, ~rest.equals(0) & ((b < 0) ^ (rest < 0))


def remainder(a: Value, b: Value) -> Value:
    rest, wraps = _truncated_rest(a, b)
    return abs(wraps.select(rest + b, rest)) * (b < 0).select(b.like(-1), 1)


def floor_divide(a: Value, b: Value) -> Value:
    """Python's `//`. The floor of `a / b` would be one too high where the quotient rounds up."""
    rest, wraps = _truncated_rest(a, b)
    quotient = (a - rest) / b - wraps.cast(a.dtype)
    below = quotient.apply("Floor")
    return b.equals(0).select(a / b, below + (quotient - below > 0.5).cast(a.dtype))
