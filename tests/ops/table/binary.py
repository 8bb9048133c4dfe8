"""Rows for the elementwise ops of two or three operands."""

import numpy as np

import burnish as bn
from ops.arrays import (
    BOOL,
    COMPLEX128,
    FLOATS,
    INEXACT,
    INTEGERS,
    NUMBERS,
    REALS,
    between,
    from_parts,
    nonzero,
    ordinary,
    whole,
)
from ops.row import Bad, Call, Op, X, arithmetic, boolean, complex_floating, floating

SHAPES = [
    ((), ()),
    ((19,), (19,)),
    ((3, 5), (3, 5)),
    ((3, 5), ()),
    ((1,), (3, 5)),
    ((4, 1), (1, 3)),
    ((2, 3, 4), (4,)),
    ((3, 1), (2, 3, 4)),
    ((2, 1, 3, 1), (2, 1, 2)),
    ((0,), (1,)),
    ((2, 0, 3), (3,)),
]
MISMATCHES = [
    Bad(bn.ShapeError, Call(X(2, 3), X(4)), ["(2, 3)", "(4,)"]),
    Bad(bn.ShapeError, Call(X(0), X(2))),
]
TIES = whole(-2, 2)
BITS = (BOOL, *INTEGERS)


def binary(name, oracle, left=ordinary, right=ordinary, bad=(), options=(), **fields):
    def call(first, second, **option):
        return Call(X(*first, values=left), X(*second, values=right), **option)

    calls = [call(*pair) for pair in SHAPES] + [call((19,), (19,), **o) for o in options]
    return Op(name, oracle, calls, [*MISMATCHES, *bad], lambda n: call((n,), (n,)), **fields)


def predicate(name, **fields):
    return binary(name, getattr(np, name), TIES, TIES, result=boolean, **fields)


def bases(rng, shape, dtype):
    return (between(0.2, 3) if dtype in INEXACT else whole(-5, 5))(rng, shape, dtype)


def exponents(rng, shape, dtype):
    return (between(-3, 3) if dtype in INEXACT else whole(0, 9))(rng, shape, dtype)


def of_power(result, x, y):
    """A complex power is `exp(y log x)`, which turns the error of that product into its own."""
    return np.abs(result) * (1 + np.abs(y * np.log(x)) if np.iscomplexobj(result) else 1)


def of_logaddexp(result, x, y):
    """A negative larger operand cancels against the logarithm that is added to it."""
    return np.abs(result) + np.abs(np.maximum(x, y))


def nextafter(x, y):
    """C gives `y` for two zeros, as NumPy does in every dtype but float16."""
    return np.where(x == y, y, np.nextafter(x, y))


def of_reals(name, oracle, **fields):
    return binary(name, oracle, nonzero, nonzero, dtypes=REALS, **{"result": floating, **fields})


def mask(*shape):
    return X(*shape, dtype=BOOL)


def clip(x, min=None, max=None):
    x = x if min is None else np.maximum(x, min)
    return x if max is None else np.minimum(x, max)


def low(*shape):
    return X(*shape, values=between(-2, 0.9))


def high(*shape):
    return X(*shape, values=between(1, 2))


ROWS = [
    binary("add", np.add),
    binary("subtract", np.subtract, dtypes=NUMBERS),
    binary("multiply", np.multiply, complex_ulps=2),
    binary("divide", np.divide, right=nonzero, result=floating, complex_ulps=3),
    # The quotient comes of a subtraction and a division, each rounded.
    binary("floor_divide", np.floor_divide, right=nonzero, dtypes=REALS, result=arithmetic, ulps=2),
    binary("remainder", np.remainder, right=nonzero, dtypes=REALS, result=arithmetic),
    binary(
        "pow",
        np.power,
        bases,
        exponents,
        [Bad(bn.ArgumentError, Call(X(3, dtype=INTEGERS[2]), -1), ["negative"])],
        result=arithmetic,
        ulps=4,
        scale=of_power,
        defined_for=lambda x, y: (y >= 0) | (y.dtype in FLOATS),
    ),
    of_reals("atan2", np.arctan2, ulps=4),
    of_reals("hypot", np.hypot, ulps=2),
    of_reals("logaddexp", np.logaddexp, ulps=4, scale=of_logaddexp),
    of_reals("copysign", np.copysign),
    of_reals("nextafter", nextafter, widens=False),
    of_reals("complex", lambda x, y: from_parts(x, y, COMPLEX128), result=complex_floating),
    binary("maximum", np.maximum, dtypes=REALS, signed_zeros=False),
    binary("minimum", np.minimum, dtypes=REALS, signed_zeros=False),
    *map(predicate, ["equal", "not_equal"]),
    *(predicate(name, dtypes=REALS) for name in ["less", "less_equal", "greater", "greater_equal"]),
    *map(predicate, ["logical_and", "logical_or", "logical_xor"]),
    predicate("isclose", options=[{"rtol": 0.5}, {"rtol": 0, "atol": 1.5}]),
    binary("bitwise_and", np.bitwise_and, dtypes=BITS),
    binary("bitwise_or", np.bitwise_or, dtypes=BITS),
    binary("bitwise_xor", np.bitwise_xor, dtypes=BITS),
    binary("bitwise_left_shift", np.left_shift, right=whole(0, 9), dtypes=BITS, result=arithmetic),
    binary(
        "bitwise_right_shift", np.right_shift, right=whole(0, 9), dtypes=BITS, result=arithmetic
    ),
    Op(
        "where",
        np.where,
        [
            *(Call(mask(*first), X(*first), X(*second)) for first, second in SHAPES),
            Call(mask(2, 1, 1), X(3, 1), X(4)),
            Call(mask(3, 5), X(), X()),
        ],
        [Bad(bn.ShapeError, Call(mask(2), X(3), X(3)), ["(2,)", "(3,)"])],
        sized=lambda n: Call(mask(n), X(n), X(n)),
    ),
    Op(
        "clip",
        clip,
        [
            *(Call(X(*shape), low(), high()) for shape in [(), (0,), (3, 5)]),
            Call(X(3, 5), low(3, 1), high(5)),
            Call(X(19), min=low(19)),
            Call(X(19), max=high()),
            Call(X(4)),
        ],
        [Bad(bn.ShapeError, Call(X(2, 3), low(4)), ["(2, 3)", "(4,)"])],
        sized=lambda n: Call(X(n), low(n), high(n)),
        dtypes=REALS,
        signed_zeros=False,
        defined_for=lambda x, min, max: ~(min > max),
    ),
]
