"""Rows for the elementwise ops of one operand."""

import math

import ml_dtypes
import numpy as np
import scipy.special

from ops.arrays import (
    BFLOAT16,
    BOOL,
    INTEGERS,
    NUMBERS,
    REALS,
    UNSIGNED,
    between,
    from_parts,
    nonzero,
    ordinary,
    real_part,
    whole,
)
from ops.row import Call, Op, X, arithmetic, boolean, floating, real_floating

SHAPES = [(), (0,), (2, 0, 3), (1,), (19,), (3, 5), (2, 3, 1, 4)]
POSITIVE = between(0.1, 9)


def unary(name, oracle, values=ordinary, options=(), **fields):
    calls = [Call(X(*shape, values=values)) for shape in SHAPES]
    calls += [Call(X(3, 5, values=values), **option) for option in options]
    return Op(name, oracle, calls, sized=lambda n: Call(X(n, values=values)), **fields)


def transcendental(name, oracle, values=ordinary, **fields):
    return unary(name, oracle, values, result=floating, ulps=4, **fields)


def predicate(name, oracle):
    return unary(name, oracle, whole(-1, 1), result=boolean)


def rounding(name, oracle, **fields):
    # NumPy before 2.1 rounds integers through float64, which loses their low bits.
    return unary(name, lambda x: oracle(x) if x.dtype.kind in "fc" else x, **fields)


def of_bits(name, count):
    """`count` takes the bits as an unsigned number, and how many there are."""

    def oracle(x):
        width = 8 * x.itemsize
        return np.reshape([count(n % 2**width, width) for n in x.ravel().tolist()], x.shape)

    return unary(name, oracle, any_bits, dtypes=INTEGERS)


def any_bits(rng, shape, dtype):
    if dtype not in INTEGERS:
        return ordinary(rng, shape, dtype)
    bits = rng.integers(0, 2**64, shape, "u8") >> rng.integers(0, 64, shape, "u8")
    return np.asarray(bits).astype(dtype)


def sign(x):
    """NumPy before 2.0 gives a complex number the sign of its real part."""
    if x.dtype.kind != "c":
        return np.sign(x)
    size = np.where(x == 0, 1, np.hypot(x.real, x.imag))
    return from_parts(x.real / size, x.imag / size, x.dtype)


def round_to(x, decimals=0):
    if x.dtype == BOOL:
        return x & (decimals >= 0)
    return np.round(x, decimals) if x.dtype.kind in "fc" or decimals < 0 else x


def nan_to_num(x):
    """NumPy's does not know bfloat16 for a float."""
    if x.dtype != BFLOAT16:
        return np.nan_to_num(x)
    largest = float(ml_dtypes.finfo(BFLOAT16).max)
    return np.nan_to_num(x.astype(float), posinf=largest, neginf=-largest)


def log1p(x):
    """For complex numbers, NumPy's loses digits near zero, and SciPy's the sign of a zero."""
    y = scipy.special.log1p(x)
    return from_parts(y.real, np.copysign(y.imag, x.imag), y.dtype) if x.dtype.kind == "c" else y


WITHIN_ONE = between(-0.95, 0.95)


def erfc(x):
    """SciPy's loses digits in the tail, where the C library's does not."""
    return np.vectorize(math.erfc, otypes=[float])(x)


ROWS = [
    unary("abs", np.abs, result=real_part, complex_ulps=2),
    unary("negative", np.negative, dtypes=NUMBERS),
    unary("positive", np.positive, dtypes=NUMBERS),
    unary("sign", sign, dtypes=NUMBERS, signed_zeros=False, complex_ulps=2),
    unary("square", np.square, result=arithmetic, complex_ulps=2),
    unary("relu", lambda x: np.maximum(x, 0), dtypes=REALS, signed_zeros=False),
    unary("reciprocal", np.reciprocal, nonzero, result=floating, complex_ulps=3),
    unary("sqrt", np.sqrt, POSITIVE, result=floating, complex_ulps=2),
    unary("rsqrt", lambda x: 1 / np.sqrt(x), POSITIVE, result=floating, ulps=2, complex_ulps=4),
    transcendental("exp", np.exp),
    transcendental("exp2", np.exp2, complex_ulps=8),
    transcendental("expm1", np.expm1),
    transcendental("log", np.log, POSITIVE),
    transcendental("log1p", log1p, between(-0.9, 9)),
    transcendental("sin", np.sin),
    transcendental("cos", np.cos),
    # Its slope grows without bound towards a pole, and so do the errors of differences.
    transcendental("tan", np.tan, between(-1.3, 1.3)),
    transcendental("sinh", np.sinh),
    transcendental("cosh", np.cosh),
    transcendental("tanh", np.tanh),
    transcendental("asin", np.arcsin, WITHIN_ONE),
    transcendental("acos", np.arccos, WITHIN_ONE),
    transcendental("atan", np.arctan),
    transcendental("asinh", np.arcsinh),
    transcendental("acosh", np.arccosh, between(1.1, 9)),
    transcendental("atanh", np.arctanh, WITHIN_ONE),
    unary("deg2rad", np.deg2rad, result=floating, ulps=2, dtypes=REALS),
    unary("rad2deg", np.rad2deg, result=floating, ulps=2, dtypes=REALS),
    transcendental("log2", np.log2, POSITIVE),
    transcendental("log10", np.log10, POSITIVE),
    transcendental("cbrt", np.cbrt, nonzero, dtypes=REALS),
    transcendental("erfc", erfc, dtypes=REALS),
    transcendental("erfinv", scipy.special.erfinv, WITHIN_ONE, dtypes=REALS),
    transcendental("erf", scipy.special.erf, dtypes=REALS),
    transcendental(
        "sigmoid", lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))), dtypes=REALS
    ),
    rounding("floor", np.floor, dtypes=REALS),
    rounding("ceil", np.ceil, dtypes=REALS),
    rounding("trunc", np.trunc, dtypes=REALS),
    unary("round", round_to, options=[{"decimals": n} for n in (1, -1)]),
    unary("nan_to_num", nan_to_num, widens=False),
    unary("angle", np.angle, nonzero, [{"deg": True}], result=real_floating, ulps=4),
    unary(
        "bitwise_count",
        np.bitwise_count,
        any_bits,
        dtypes=(BOOL, *INTEGERS),
        result=lambda _: UNSIGNED[0],
    ),
    predicate("isnan", np.isnan),
    predicate("isinf", np.isinf),
    predicate("isfinite", np.isfinite),
    unary("signbit", np.signbit, dtypes=REALS, result=boolean),
    unary("real", np.real, result=real_part),
    unary("imag", np.imag, result=real_part),
    unary("conj", np.conj),
    of_bits("population_count", lambda bits, width: bits.bit_count()),
    of_bits("clz", lambda bits, width: width - bits.bit_length()),
    predicate("logical_not", np.logical_not),
    unary("bitwise_invert", np.invert, dtypes=(BOOL, *INTEGERS)),
    unary("stop_gradient", lambda x: x, differentiable=False),
]
