"""Rows for matrix products."""

import numpy as np

import burnish as bn
from ops.row import Bad, Call, Op, X, of_terms

SHAPES = [
    ((3, 4), (4, 5)),
    ((1, 1), (1, 1)),
    ((7,), (7,)),
    ((4,), (4, 3)),
    ((3, 4), (4,)),
    ((4,), (2, 4, 3)),
    ((2, 3, 4), (4,)),
    ((2, 3, 4), (4, 5)),
    ((3, 4), (2, 4, 5)),
    ((2, 3, 4), (2, 4, 2)),
    ((2, 1, 3, 4), (3, 4, 2)),
    ((2, 0), (0, 2)),
    ((0, 3), (3, 2)),
    ((0, 2, 3), (3, 2)),
    ((0,), (0,)),
]

ROWS = [
    Op(
        "matmul",
        np.matmul,
        [Call(X(*left), X(*right)) for left, right in SHAPES],
        [
            Bad(bn.ShapeError, Call(X(2, 3), X(4, 5)), ["(2, 3)", "(4, 5)"]),
            Bad(bn.ShapeError, Call(X(2, 3, 4), X(3, 4, 5)), ["(2, 3, 4)", "(3, 4, 5)"]),
            Bad(bn.ShapeError, Call(X(3), X(1))),
            Bad(bn.ShapeError, Call(X(), X(3))),
        ],
        sized=lambda n: Call(X(n // 9 + 1, 9), X(9, 5)),
        ulps=1,
        scale=of_terms(np.matmul),
        sums=True,
    )
]
