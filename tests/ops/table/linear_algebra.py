"""Rows for products and norms of vectors and matrices."""

import numpy as np

import burnish as bn
from ops.arrays import FLOAT64, NUMBERS, nonzero, whole
from ops.matrices import CONDITION, regular
from ops.row import Bad, Call, Op, X, accumulating, of_terms, real_floating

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

EINSUMS = [
    ("ij,jk->ik", (3, 4), (4, 2)),
    ("bij,bkj", (2, 3, 4), (2, 2, 4)),
    ("...ij,...j->...i", (2, 1, 3, 4), (3, 4)),
    ("ij,ij->i", (3, 4), (3, 4)),
    ("ij,ij->ji", (3, 1), (1, 4)),
    ("i,j", (3,), (2,)),
    ("ij,jk,kl->li", (2, 3), (3, 4), (4, 2)),
    ("iji->j", (3, 2, 3)),
    ("ii->i", (3, 3)),
    (",", (), ()),
    ("ij,jk", (2, 0), (0, 3)),
]


def einsum_terms(result, subscripts, *operands):
    return np.einsum(subscripts, *map(np.abs, operands))


def cross_terms(result, a, b, axis=-1):
    return np.abs(a).max(initial=0) * np.abs(b).max(initial=0)


def small(*shape):
    """Their products are exact even in the halves."""
    return X(*shape, values=whole(-1, 1))


def spectral(*shape):
    return X(*shape, values=regular, structured=True)


def sized_norm(n):
    return Call(X(n // 3 + 1, 3), axis=0)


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
    ),
    Op(
        "einsum",
        np.einsum,
        [Call(subscripts, *(X(*shape) for shape in shapes)) for subscripts, *shapes in EINSUMS],
        [
            Bad(bn.ShapeError, Call("ij,jk", X(2, 3), X(4, 5)), ["'j'", "3", "(4, 5)"]),
            Bad(bn.ShapeError, Call("ii", X(1, 3)), ["'i'", "(1, 3)"]),
            Bad(bn.ShapeError, Call("...,...", X(2), X(3)), ["...", "(3,)"]),
            Bad(bn.ShapeError, Call("i", X(2, 3)), ["'i'", "(2, 3)"]),
            Bad(bn.ShapeError, Call("ij...", X(2)), ["at least 2", "(2,)"]),
            Bad(bn.ArgumentError, Call("i,i", X(2)), ["2 operands", "got 1"]),
            Bad(bn.ArgumentError, Call("i->j", X(2)), ["'j'"]),
            Bad(bn.ArgumentError, Call("i->ii", X(2)), ["'ii'"]),
            Bad(bn.ArgumentError, Call("...i->i", X(2, 3)), ["..."]),
            Bad(bn.ArgumentError, Call("i1", X(2, 3)), ["'i1'"]),
            Bad(bn.ArgumentError, Call("......", X(2))),
            Bad(bn.ArgumentError, Call("i->i->i", X(2))),
            Bad(bn.ArgumentError, Call("")),
        ],
        sized=lambda n: Call("ij,ij->j", X(n // 9 + 1, 9), X(n // 9 + 1, 9)),
        ulps=2,
        scale=einsum_terms,
        sums=True,
    ),
    Op(
        "linalg.cross",
        np.linalg.cross,
        [
            Call(X(3), X(3)),
            Call(X(2, 1, 3), X(4, 3)),
            Call(X(2, 3, 1), X(3, 4), axis=-2),
            Call(X(3, 2), X(3), axis=0),
            Call(X(0, 3), X(3)),
        ],
        [
            Bad(bn.ShapeError, Call(X(2), X(2)), ["3", "(2,)"]),
            Bad(bn.ShapeError, Call(X(3), X(1)), ["(3,)", "(1,)"]),
            Bad(bn.ShapeError, Call(X(2, 3), X(4, 3)), ["(2, 3)", "(4, 3)"]),
            Bad(bn.ShapeError, Call(X(3), X(3), axis=1)),
        ],
        dtypes=NUMBERS,
        ulps=4,
        scale=cross_terms,
    ),
    Op(
        "linalg.matrix_power",
        np.linalg.matrix_power,
        [Call(small(2, 2, 2), n) for n in (5, 0, 1, 2)] + [Call(small(3, 3), 3), Call(X(0, 0), 2)],
        [
            Bad(bn.ShapeError, Call(X(2, 3), 1), ["square", "(2, 3)"]),
            Bad(bn.ShapeError, Call(X(3), 2), ["(3,)"]),
        ],
        signed_zeros=False,
    ),
    Op(
        "linalg.outer",
        np.linalg.outer,
        [Call(X(3), X(4)), Call(X(0), X(2))],
        [Bad(bn.ShapeError, Call(X(2, 2), X(3)), ["(2, 2)"]), Bad(bn.ShapeError, Call(X(2), X()))],
        complex_ulps=2,
        ulps=0.5,
    ),
    Op(
        "linalg.diagonal",
        np.linalg.diagonal,
        [Call(X(2, 3, 4), offset=offset) for offset in (0, 2, -1, 5)] + [Call(X(0, 2))],
        [Bad(bn.ShapeError, Call(X(3)), ["(3,)"])],
    ),
    Op(
        "linalg.trace",
        np.linalg.trace,
        [Call(X(2, 3, 4)), Call(X(4, 3), offset=-1), Call(X(2, 2), dtype=FLOAT64), Call(X(0, 2))],
        [Bad(bn.ShapeError, Call(X(3)), ["(3,)"])],
        result=accumulating,
        ulps=1,
        scale=of_terms(np.linalg.trace),
        sums=True,
    ),
    Op(
        "linalg.vector_norm",
        np.linalg.vector_norm,
        [
            Call(X(3, 4)),
            Call(X(2, 3, 4), axis=(2, 0), keepdims=True),
            *(Call(X(3, 4), axis=-1, ord=p) for p in (0, 1, 3, 0.5, np.inf, -np.inf)),
            Call(X(3, 4, values=nonzero), axis=0, ord=-2),
            Call(X()),
            *(Call(X(0, 2), axis=0, ord=p) for p in (2, 3, -1)),
        ],
        [
            Bad(bn.ShapeError, Call(X(3), axis=1)),
            Bad(bn.ShapeError, Call(X(3, 2), axis=(0, 0))),
            Bad(bn.ShapeError, Call(X(0), ord=-np.inf)),
            Bad(bn.ArgumentError, Call(X(3), ord="fro"), ["'fro'"]),
            Bad(bn.ArgumentError, Call(X(3), ord=np.nan), ["nan"]),
        ],
        sized=sized_norm,
        result=real_floating,
        # Two powers, of up to 4 ulps each.
        ulps=8,
        sums=True,
    ),
    Op(
        "linalg.matrix_norm",
        np.linalg.matrix_norm,
        [
            Call(X(2, 3, 4)),
            *(Call(X(2, 3, 4), ord=p) for p in (1, -1, np.inf, -np.inf)),
            *(Call(X(3, 2), ord=p, keepdims=True) for p in ("fro", 1)),
            Call(X(3, 0)),
        ],
        [
            Bad(bn.ShapeError, Call(X(3)), ["(3,)"]),
            Bad(bn.ArgumentError, Call(X(2, 2), ord=3), ["'nuc'", "got 3"]),
        ],
        result=real_floating,
        ulps=2,
        sums=True,
    ),
    Op(
        "linalg.norm",
        np.linalg.norm,
        [
            Call(X(2, 3, 4)),
            Call(X(4), 1),
            Call(X(2, 3, 4), np.inf, (2, 0), True),
            Call(X(3, 4), axis=0),
            *(Call(spectral(3, 2), p) for p in (2, -2, "nuc")),
            Call(spectral(2, 2, 3), 2, (2, 1), True),
            Call(X()),
            Call(X(0)),
        ],
        [
            Bad(bn.ShapeError, Call(X(2, 3, 4), 2), ["(2, 3, 4)", "vector_norm"]),
            Bad(bn.ArgumentError, Call(X(3), "nuc"), ["'nuc'"]),
            Bad(bn.ArgumentError, Call(X(3, 3), 0)),
        ],
        result=real_floating,
        ulps=4 * CONDITION,
        complex_gradients=False,
    ),
]
