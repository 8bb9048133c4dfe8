"""Rows for triangles, diagonals, and the products other than `matmul`."""

import numpy as np

import burnish as bn
from ops.arrays import COMPLEX128
from ops.row import Bad, Call, Op, X, accumulating, of_terms
from ops.table.shapes import bad_shape

DIAGONALS = [
    *(Call(X(3, 4), offset) for offset in (0, 2, -1, 9)),
    Call(X(2, 3, 4)),
    Call(X(3, 2, 4), offset=1, axis1=-1, axis2=0),
    Call(X(0, 3)),
]
BAD_DIAGONALS = [bad_shape(X(3)), bad_shape(X(3, 3), 0, 1, -1), bad_shape(X(3, 3), axis2=2)]


def triangle(name):
    calls = [*(Call(X(3, 4), k=k) for k in (0, 2, -1, 9, -9)), Call(X(2, 4, 3)), Call(X(2, 0))]
    return Op(name, getattr(np, name), calls, [bad_shape(X(3))], lambda n: Call(X(7, n // 7)))


def dot(a, b):
    """BLAS adds terms in order, and so errs by more than a pairwise sum may."""
    if a.ndim == b.ndim == 1:
        return np.sum(a * b, dtype=np.result_type(a, b))
    return np.dot(a, b)


def summed(name, calls, bad, sized, oracle=None, **fields):
    oracle = oracle or getattr(np, name)
    fields |= {"ulps": 1, "complex_ulps": 2, "scale": of_terms(oracle), "sums": True}
    return Op(name, oracle, calls, bad, sized, **fields)


ROWS = [
    triangle("tril"),
    triangle("triu"),
    Op("diagonal", np.diagonal, DIAGONALS, BAD_DIAGONALS),
    Op(
        "diag",
        np.diag,
        [*(Call(x, k) for x in (X(3), X(3, 4)) for k in (0, 2, -1)), Call(X(0)), Call(X(0), 2)],
        [bad_shape(X()), bad_shape(X(2, 2, 2))],
    ),
    summed(
        "trace",
        [*DIAGONALS, Call(X(3, 3), dtype=COMPLEX128)],
        BAD_DIAGONALS,
        None,
        result=accumulating,
    ),
    summed(
        "tensordot",
        [
            Call(X(2, 3, 4), X(3, 4, 5)),
            *(Call(X(2, 3), X(3, 2), axes=axes) for axes in (0, 1, (0, -1), ((1, 0), (0, 1)))),
            Call(X(4, 2, 3), X(3, 5, 4), axes=((-1, 0), (0, 2))),
            Call(X(), X(3), axes=0),
            Call(X(2, 0), X(0, 3), axes=1),
        ],
        [
            bad_shape(X(2, 3), X(4, 5), axes=1, mentions=["(2, 3)", "(4, 5)"]),
            bad_shape(X(2, 1), X(3, 2), axes=1),
            bad_shape(X(3), X(3)),
            bad_shape(X(3, 3), X(3, 3), axes=((0, 0), (0, 1))),
            bad_shape(X(3, 3), X(3, 3), axes=((0, 1), (0,))),
            Bad(bn.ArgumentError, Call(X(3), X(3), axes=-1), ["-1"]),
        ],
        lambda n: Call(X(3, n // 9 + 1, 3), X(3, 3, 2), axes=((0, 2), (1, 0))),
    ),
    summed(
        "vecdot",
        [
            Call(X(3, 4), X(3, 4)),
            Call(X(7), X(7)),
            Call(X(2, 1, 4), X(3, 4)),
            Call(X(2, 4, 3), X(4, 1), axis=-2),
            Call(X(2, 0), X(2, 0)),
            Call(X(0, 3), X(3)),
        ],
        [
            bad_shape(X(2, 3), X(2, 4), mentions=["(2, 3)", "(2, 4)"]),
            bad_shape(X(3), X(1)),
            bad_shape(X(2, 3), X(4, 3)),
            bad_shape(X(), X()),
        ],
        lambda n: Call(X(2, n // 2), X(2, n // 2)),
    ),
    summed(
        "dot",
        [
            *(Call(X(2, 4), X(*shape)) for shape in [(4, 3), (4,), (), (2, 4, 3)]),
            Call(X(7), X(7)),
            Call(X(2, 3, 4), X(2, 4, 2)),
            Call(X(0), X(0)),
        ],
        [bad_shape(X(2, 3), X(4, 5), mentions=["(2, 3)", "(4, 5)"]), bad_shape(X(3), X(1))],
        lambda n: Call(X(n), X(n)),
        oracle=dot,
    ),
    Op(
        "outer",
        np.outer,
        [Call(X(3), X(4)), Call(X(2, 2), X()), Call(X(0), X(2))],
        sized=lambda n: Call(X(7), X(n // 7)),
        complex_ulps=2,
    ),
]
