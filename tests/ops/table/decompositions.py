"""Rows for decompositions, and for the solves and inverses made from them.

Factors are unique only up to signs, so the rows compare their sizes. `test_linalg.py` multiplies
them back together.
"""

import numpy as np
import scipy.linalg

import burnish as bn
from ops.arrays import COMPLEX64, COMPLEX128, INT64, whole, widest
from ops.matrices import (
    CONDITION,
    diagonalisable,
    hermitian,
    positive_definite,
    regular,
    regular_triangles,
)
from ops.row import Bad, Call, Op, X, floating, real_floating

SQUARE = [(3, 3), (1, 1), (2, 1, 2, 2), (0, 0), (0, 2, 2)]
OBLONG = [(4, 2), (2, 2, 3), (3, 0), (0, 3)]
NO_MATRIX = [Bad(bn.ShapeError, Call(X(3)), ["(3,)"]), Bad(bn.ShapeError, Call(X()))]
NOT_SQUARE = [*NO_MATRIX, Bad(bn.ShapeError, Call(X(2, 3)), ["square", "(2, 3)"])]
ZEROS = X(2, 2, values=whole(0, 0))


def A(*shape, values=regular):
    return X(*shape, values=values, structured=True)


def calls(shapes, values=regular, **options):
    return [Call(A(*shape, values=values), **options) for shape in shapes]


def of_largest(result, *args, **kwargs):
    return np.max(np.abs(result), initial=0)


def of_largest_or_one(result, *args, **kwargs):
    return np.max(np.abs(result), initial=1)


def row(name, oracle, calls, bad, **fields):
    """A stable method errs by a few epsilons times the condition number, and so does the oracle."""
    usual = {"result": floating, "ulps": 4 * CONDITION, "scale": of_largest}
    return Op(f"linalg.{name}", oracle, calls, bad, complex_gradients=False, **usual | fields)


def sizes(xp, results):
    return [abs(result) for result in results]


def complex_result(dtype):
    return COMPLEX128 if floating(dtype) == widest(floating(dtype)) else COMPLEX64


def ordered(xp, values):
    return xp.take_along_axis(values, xp.argsort(values.real, axis=-1), axis=-1)


def ordered_pairs(xp, result):
    order = xp.argsort(result.eigenvalues.real, axis=-1)[..., None, :]
    vectors = xp.take_along_axis(abs(result.eigenvectors), order, axis=-1)
    return ordered(xp, result.eigenvalues), vectors


def solve_triangular(a, b, trans=0, lower=False, unit_diagonal=False):
    def solve(a, b):
        return scipy.linalg.solve_triangular(a, b, trans, lower, unit_diagonal)

    signature = "(n,n),(n)->(n)" if b.ndim == 1 else "(n,n),(n,k)->(n,k)"
    return np.vectorize(solve, [np.result_type(a, b)], signature=signature)(a, b)


def matrix_rank(x, rtol=None):
    return np.linalg.matrix_rank(x, rtol=rtol) if x.size else np.zeros(x.shape[:-2], int)


def lstsq_scale(result, a, b):
    """The solution is as large as `b` over the least singular value, and residuals are squares."""
    return max(of_largest(result), np.linalg.norm(b), np.linalg.norm(b) ** 2)


def T(*shape):
    return A(*shape, values=regular_triangles)


BAD_SYSTEMS = [
    Bad(bn.ShapeError, Call(X(2, 3), X(2)), ["square", "(2, 3)"]),
    Bad(bn.ShapeError, Call(X(3, 3), X(2)), ["(3, 3)", "(2,)"]),
    Bad(bn.ShapeError, Call(X(2, 3, 3), X(2, 3)), ["(2, 3)", "b[..., None]"]),
    Bad(bn.ShapeError, Call(X(2, 3, 3), X(4, 3, 1))),
    Bad(bn.ShapeError, Call(X(1, 1), X())),
    Bad(bn.ArgumentError, Call(ZEROS, X(2)), ["singular"]),
]
BAD_TOLERANCES = [
    Bad(bn.ShapeError, Call(X(2, 3, 3), rtol=[0.1, 0.2, 0.3]), ["(2, 3, 3)", "(3,)"]),
    Bad(bn.DTypeError, Call(X(3, 3), rtol=1j), ["complex"]),
]

ROWS = [
    row(
        "cholesky",
        np.linalg.cholesky,
        calls(SQUARE, positive_definite) + calls([(2, 3, 3)], positive_definite, upper=True),
        [*NOT_SQUARE, Bad(bn.ArgumentError, Call(ZEROS), ["positive definite"])],
        symmetric=True,
    ),
    row("det", np.linalg.det, calls(SQUARE), NOT_SQUARE),
    row(
        "slogdet",
        np.linalg.slogdet,
        calls(SQUARE),
        NOT_SQUARE,
        result=lambda dtype: (floating(dtype), real_floating(dtype)),
        scale=of_largest_or_one,
    ),
    row(
        "qr",
        np.linalg.qr,
        calls([*SQUARE, (4, 2), (3, 0), (0, 3)]) + calls([(2, 3, 3), (1, 3)], mode="complete"),
        [*NO_MATRIX, Bad(bn.ArgumentError, Call(X(2, 2), mode="raw"), ["'raw'", "'reduced'"])],
        result=real_floating,
        observe=sizes,
    ),
    row(
        "eigh",
        np.linalg.eigh,
        calls(SQUARE, hermitian),
        NOT_SQUARE,
        result=real_floating,
        observe=lambda xp, result: (result.eigenvalues, abs(result.eigenvectors)),
        symmetric=True,
    ),
    row(
        "eigvalsh",
        np.linalg.eigvalsh,
        calls(SQUARE, hermitian),
        NOT_SQUARE,
        result=real_floating,
        symmetric=True,
    ),
    row(
        "eig",
        np.linalg.eig,
        calls(SQUARE, diagonalisable),
        NOT_SQUARE,
        result=lambda dtype: (complex_result(dtype), real_floating(complex_result(dtype))),
        observe=ordered_pairs,
        differentiable=False,
    ),
    row(
        "eigvals",
        np.linalg.eigvals,
        calls(SQUARE, diagonalisable),
        NOT_SQUARE,
        result=complex_result,
        observe=ordered,
        differentiable=False,
    ),
    row(
        "svd",
        np.linalg.svd,
        calls(SQUARE) + calls(OBLONG, full_matrices=False),
        NO_MATRIX,
        result=real_floating,
        observe=sizes,
    ),
    row("svdvals", np.linalg.svdvals, calls(SQUARE + OBLONG), NO_MATRIX, result=real_floating),
    row(
        "solve",
        np.linalg.solve,
        [
            Call(A(3, 3), X(3, 2)),
            Call(A(3, 3), X(3)),
            Call(A(2, 2, 2), X(2)),
            Call(A(2, 1, 2, 2), X(3, 2, 1)),
            Call(A(2, 2), X(3, 2, 2)),
            Call(A(2, 2), X(2, 0)),
            Call(A(0, 0), X(0)),
        ],
        BAD_SYSTEMS,
    ),
    row(
        "solve_triangular",
        solve_triangular,
        [
            Call(T(3, 3), X(3, 2)),
            Call(T(3, 3), X(3), lower=True),
            Call(T(3, 3), X(3), "T"),
            Call(T(2, 3, 3), X(3, 2), 2, True),
            Call(T(3, 3), X(2, 3, 1), trans="C", unit_diagonal=True),
            Call(T(2, 2, 2), X(2), trans=1, lower=True, unit_diagonal=True),
            Call(T(2, 2), X(2, 0)),
        ],
        [*BAD_SYSTEMS, Bad(bn.ArgumentError, Call(X(2, 2), X(2), "H"), ["trans", "'H'"])],
    ),
    row(
        "inv",
        np.linalg.inv,
        calls(SQUARE),
        NOT_SQUARE,
    ),
    row(
        "pinv",
        np.linalg.pinv,
        calls(SQUARE + OBLONG) + calls([(2, 3, 2)], rtol=[0.01, 2.0]),
        NO_MATRIX + BAD_TOLERANCES,
    ),
    row(
        "matrix_rank",
        matrix_rank,
        [*calls(SQUARE + OBLONG), *calls([(2, 3, 3)], rtol=[0.43, 0.71]), Call(ZEROS)],
        NO_MATRIX + BAD_TOLERANCES,
        result=lambda dtype: INT64,
    ),
    row(
        "lstsq",
        np.linalg.lstsq,
        [
            Call(A(4, 2), X(4, 3)),
            Call(A(4, 2), X(4)),
            Call(A(2, 3), X(2)),
            Call(A(3, 3), X(3, 1)),
            Call(A(0, 2), X(0)),
            Call(A(3, 2), X(3, 0)),
        ],
        [
            Bad(bn.ShapeError, Call(X(2, 3, 3), X(3)), ["(2, 3, 3)"]),
            Bad(bn.ShapeError, Call(X(3, 2), X(2)), ["(3, 2)", "(2,)"]),
            Bad(bn.ShapeError, Call(X(3, 2), X(1, 3, 1)), ["(1, 3, 1)"]),
        ],
        result=lambda dtype: (floating(dtype), real_floating(dtype), INT64, real_floating(dtype)),
        scale=lstsq_scale,
    ),
]
