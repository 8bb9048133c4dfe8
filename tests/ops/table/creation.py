"""Rows for the ops that make a tensor, or change its dtype."""

import numpy as np

import burnish as bn
from ops.arrays import (
    BOOL,
    COMPLEX64,
    COMPLEX128,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT32,
    INT64,
    INTEGERS,
    between,
)
from ops.row import TESTED, Bad, Call, Op, X

INT8 = np.dtype("int8")
SHAPES = [(), 5, (0,), (2, 0, 3), (3, 4), [2, 1, 3]]
BYTES = bytes(range(1, 65))


def bad_shapes(*rest):
    return [
        Bad(bn.ShapeError, Call((2, -3), *rest), ["-3"]),
        Bad(bn.DTypeError, Call(3, *rest, dtype="datetime64"), ["datetime64"]),
        Bad(bn.DeviceError, Call(3, *rest, device="abacus:0"), ["abacus"]),
    ]


def filled(name, **fields):
    calls = [Call(shape, dtype=TESTED) for shape in SHAPES] + [Call((2, 3)).giving(FLOAT32)]
    return Op(name, getattr(np, name), calls, bad_shapes(), lambda n: Call(n, TESTED), **fields)


def filled_like(name, *rest, **fields):
    calls = [Call(x, *rest) for x in (X(), X(0, 2), X(3, 4))] + [Call(X(5), *rest, dtype=INT32)]
    bad = [Bad(bn.DTypeError, Call(X(2), *rest, dtype="datetime64"), ["datetime64"])]
    return Op(name, getattr(np, name), calls, bad, **fields)


def arange(*args, dtype=None):
    return np.arange(*args)


def bitcast(x, dtype):
    if dtype.itemsize < x.itemsize:
        return np.array(x)[..., None].view(dtype)
    return (
        np.array(x, order="C")
        .view(dtype)
        .reshape(x.shape[: x.ndim - (dtype.itemsize > x.itemsize)])
    )


ROWS = [
    filled("zeros"),
    filled("ones"),
    filled("empty", initialises=False),
    filled_like("zeros_like"),
    filled_like("ones_like"),
    filled_like("empty_like", initialises=False, differentiable=False),
    filled_like("full_like", 1),
    Op(
        "full",
        np.full,
        [
            *(Call(shape, 1, dtype=TESTED) for shape in SHAPES),
            Call((2, 3), X()),
            Call((2, 3), 2**53 + 1).giving(INT64),
            Call((2, 3), -0.0).giving(FLOAT32),
            Call((2, 3), 0.1, dtype=FLOAT64),
            Call((2, 3), True).giving(BOOL),
        ],
        [*bad_shapes(1), Bad(bn.DTypeError, Call(3, 300, dtype=INT8), ["300", "int8"])],
        sized=lambda n: Call(n, X()),
    ),
    Op(
        "arange",
        arange,
        [
            *(Call(*args, dtype=TESTED) for args in [(7,), (0,), (2, 11, 3), (5, 2), (9, 0, -2)]),
            Call(-3, 4).giving(INT64),
            Call(2**53, 2**53 + 5).giving(INT64),
            Call(1, 2, 0.125).giving(FLOAT32),
            Call(4.0).giving(FLOAT32),
            *(Call(2, 5, step).giving(FLOAT32) for step in (np.inf, -np.inf)),
        ],
        [
            Bad(bn.ArgumentError, Call(0, 5, 0), ["step"]),
            Bad(bn.ArgumentError, Call(0.0, float("nan"))),
        ],
        sized=lambda n: Call(n).giving(INT64),
    ),
    Op(
        "eye",
        np.eye,
        [
            *(Call(n, dtype=TESTED) for n in (0, 1, 4)),
            *(Call(3, 5, k=k, dtype=TESTED) for k in (-3, -1, 0, 2, 9)),
            Call(2, 0).giving(FLOAT32),
        ],
        [Bad(bn.ShapeError, Call(-2), ["-2"])],
        sized=lambda n: Call(3, n // 3, k=1, dtype=TESTED),
    ),
    Op(
        "asarray",
        np.asarray,
        [
            *(Call(x) for x in (X(), X(0), X(3, 4))),
            Call(X(3, 4), copy=True),
            Call(X(3, 4), dtype=COMPLEX128),
            Call(X(3, 4, dtype=FLOAT32), dtype=FLOAT64),
            Call([1, 2.5, 1j]).giving(COMPLEX64),
            Call([[1, 0], [0, 1]], dtype=TESTED),
        ],
        [
            Bad(bn.DTypeError, Call("seven")),
            Bad(bn.ShapeError, Call([[1, 2], [3]])),
        ],
        sized=lambda n: Call(X(n), copy=True),
    ),
    Op(
        "frombuffer",
        np.frombuffer,
        [
            *(Call(BYTES, dtype) for dtype in (*INTEGERS, FLOAT32)),
            Call(BYTES, FLOAT64, count=3, offset=3),
            Call(BYTES, INT32, count=0),
            Call(bytes(16), TESTED),
        ],
        [
            Bad(bn.ShapeError, Call(BYTES[:7], INT32), ["7"]),
            Bad(bn.ShapeError, Call(BYTES, INT32, count=17), ["17"]),
            Bad(bn.ArgumentError, Call(BYTES, INT32, offset=68), ["68"]),
        ],
    ),
    Op(
        "bitcast",
        bitcast,
        [
            *(Call(x, INT8) for x in (X(3, 4), X(), X(0))),
            Call(X(5), TESTED),
            Call(X(5, dtype=FLOAT32), INT32),
            Call(X(3, 4, dtype=INT8), INT32),
            Call(X(2, dtype=FLOAT32, values=between(1, 2)), FLOAT64),
        ],
        [
            Bad(bn.ShapeError, Call(X(3), FLOAT64), ["(3,)"]),
            Bad(bn.DTypeError, Call(X(3), BOOL), ["bool"]),
        ],
        sized=lambda n: Call(X(n), INT8),
        dtypes=INTEGERS + FLOATS,
        differentiable=False,
        widens=False,
    ),
    Op(
        "astype",
        np.ndarray.astype,
        [
            *(Call(x, FLOAT64) for x in (X(), X(0), X(3, 4))),
            *(Call(X(3, 4, values=between(0, 100)), dtype) for dtype in (BOOL, INT8, INT64)),
            Call(X(5), TESTED),
            Call(X(5), COMPLEX128),
        ],
        [Bad(bn.DTypeError, Call(X(2), "datetime64"), ["datetime64"])],
        sized=lambda n: Call(X(n), FLOAT64),
    ),
]
