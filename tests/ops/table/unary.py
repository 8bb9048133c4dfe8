"""Rows for the elementwise ops of one operand."""

import numpy as np
import scipy.special

from ops.arrays import BOOL, INTEGERS, NUMBERS, REALS, between, nonzero, ordinary, real_part, whole
from ops.row import Call, Op, X, arithmetic, boolean, floating

SHAPES = [(), (0,), (2, 0, 3), (1,), (19,), (3, 5), (2, 3, 1, 4)]
POSITIVE = between(0.1, 9)


def unary(name, oracle, values=ordinary, **fields):
    calls = [Call(X(*shape, values=values)) for shape in SHAPES]
    return Op(name, oracle, calls, sized=lambda n: Call(X(n, values=values)), **fields)


def transcendental(name, oracle, values=ordinary, **fields):
    return unary(name, oracle, values, result=floating, ulps=4, **fields)


def predicate(name, oracle):
    return unary(name, oracle, whole(-1, 1), result=boolean)


def rounding(name, oracle, **fields):
    # NumPy before 2.1 rounds integers through float64, which loses their low bits.
    return unary(name, lambda x: oracle(x) if x.dtype.kind in "fc" else x, **fields)


ROWS = [
    unary("abs", np.abs, result=real_part, complex_ulps=2),
    unary("negative", np.negative, dtypes=NUMBERS),
    unary("positive", np.positive, dtypes=NUMBERS),
    unary("sign", np.sign, dtypes=NUMBERS, signed_zeros=False, complex_ulps=2),
    unary("square", np.square, result=arithmetic, complex_ulps=2),
    unary("relu", lambda x: np.maximum(x, 0), dtypes=REALS, signed_zeros=False),
    unary("reciprocal", np.reciprocal, nonzero, result=floating, complex_ulps=3),
    unary("sqrt", np.sqrt, POSITIVE, result=floating, complex_ulps=2),
    unary("rsqrt", lambda x: 1 / np.sqrt(x), POSITIVE, result=floating, ulps=2, complex_ulps=4),
    transcendental("exp", np.exp),
    transcendental("expm1", np.expm1),
    transcendental("log", np.log, POSITIVE),
    transcendental("log1p", scipy.special.log1p, between(-0.9, 9)),
    transcendental("sin", np.sin),
    transcendental("cos", np.cos),
    transcendental("tanh", np.tanh),
    transcendental("erf", scipy.special.erf, dtypes=REALS),
    transcendental(
        "sigmoid", lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))), dtypes=REALS
    ),
    rounding("floor", np.floor, dtypes=REALS),
    rounding("ceil", np.ceil, dtypes=REALS),
    rounding("trunc", np.trunc, dtypes=REALS),
    rounding("round", np.rint),
    predicate("isnan", np.isnan),
    predicate("isinf", np.isinf),
    predicate("isfinite", np.isfinite),
    predicate("logical_not", np.logical_not),
    unary("bitwise_invert", np.invert, dtypes=(BOOL, *INTEGERS)),
    unary("stop_gradient", lambda x: x, differentiable=False),
]
