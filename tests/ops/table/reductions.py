"""Rows for the reductions."""

import warnings

import numpy as np
import scipy.special

import burnish as bn
from ops.arrays import COMPLEX128, FLOAT64, INT64, REALS, factors, ordinary, whole
from ops.row import Bad, Call, Op, X, accumulating, boolean, floating, of_terms, real_floating

ONE_AXIS = [
    ((), {}),
    ((1,), {"axis": 0}),
    ((19,), {}),
    ((3, 5), {"keepdims": True}),
    ((3, 5), {"axis": 0}),
    ((3, 5), {"axis": -1, "keepdims": True}),
    ((2, 3, 4), {"axis": 1}),
    ((0, 3), {"axis": 1}),
]
MANY_AXES = [
    ((2, 3, 4), {"axis": (2, 0)}),
    ((2, 3, 1, 4), {"axis": (1, -2), "keepdims": True}),
    ((3, 5), {"axis": ()}),
]
OVER_NOTHING = [((0,), {}), ((3, 0), {"axis": 1}), ((0, 2), {"axis": 0, "keepdims": True})]

BAD_AXES = [
    Bad(bn.ShapeError, Call(X(2, 3), axis=2), ["2"]),
    Bad(bn.ShapeError, Call(X(2, 3), axis=-3), ["-3"]),
]
REPEATED_AXIS = Bad(bn.ShapeError, Call(X(2, 3), axis=(1, -1)))
NOTHING_TO_PICK = [Bad(bn.ShapeError, Call(X(0))), Bad(bn.ShapeError, Call(X(3, 0), axis=1))]


def reduction(name, oracle, samples, bad, values=ordinary, **fields):
    calls = [Call(X(*shape, values=values), **kwargs) for shape, kwargs in samples]
    return Op(name, oracle, calls, BAD_AXES + bad, lambda n: Call(X(n, values=values)), **fields)


def total(name, oracle, extra=(), **fields):
    """A reduction that has an answer for no elements."""
    samples = [*ONE_AXIS, *MANY_AXES, *OVER_NOTHING, *extra]
    return reduction(name, oracle, samples, [REPEATED_AXIS], signed_zeros=False, **fields)


def extreme(name, oracle):
    bad = [REPEATED_AXIS, *NOTHING_TO_PICK]
    return reduction(name, oracle, ONE_AXIS + MANY_AXES, bad, dtypes=REALS, signed_zeros=False)


def position(name, oracle):
    return reduction(
        name, oracle, ONE_AXIS, NOTHING_TO_PICK, whole(-9, 9), dtypes=REALS, result=lambda _: INT64
    )


def quietly(oracle):
    """NumPy warns when it averages nothing, and gives NaN."""

    def quiet(x, correction=None, **kwargs):
        with warnings.catch_warnings(action="ignore"):
            return (
                oracle(x, **kwargs) if correction is None else oracle(x, ddof=correction, **kwargs)
            )

    return quiet


mean = quietly(np.mean)


def of_factors(result, x, **kwargs):
    """Each factor adds one rounding to a product."""
    return np.abs(result) * max(x.size // max(result.size, 1), 1)


def of_squares(result, x, correction=0, **kwargs):
    return np.abs(result) + mean(np.abs(x) ** 2, **kwargs)


def of_deviations(result, x, correction=0, **kwargs):
    return np.abs(result) + mean(np.abs(x), **kwargs)


def logsumexp(x, **kwargs):
    if x.size == 0:
        return np.log(np.sum(x, **kwargs))
    return np.reshape(scipy.special.logsumexp(x, **kwargs), np.sum(x, **kwargs).shape)


def of_logarithm(result, x, **kwargs):
    """A relative error in the sum is an absolute error in its logarithm."""
    return np.abs(result) + 1


WIDENED = [((3, 5), {"axis": 1, "dtype": wide}) for wide in (FLOAT64, COMPLEX128)]
CORRECTED = [((3, 5), {"axis": 1, "correction": 1}), ((19,), {"correction": 2.5})]
AVERAGING = {"result": floating, "sums": True}
SPREADING = {"result": real_floating, "sums": True}

ROWS = [
    total("sum", np.sum, WIDENED, result=accumulating, ulps=1, scale=of_terms(np.sum), sums=True),
    total(
        "prod",
        np.prod,
        WIDENED,
        values=factors,
        result=accumulating,
        ulps=1,
        complex_ulps=2,
        scale=of_factors,
    ),
    total("mean", mean, WIDENED, ulps=2, scale=of_terms(mean), **AVERAGING),
    total("var", quietly(np.var), CORRECTED, ulps=4, scale=of_squares, **SPREADING),
    total("std", quietly(np.std), CORRECTED, ulps=4, scale=of_deviations, **SPREADING),
    total("logsumexp", logsumexp, ulps=8, scale=of_logarithm, dtypes=REALS, **AVERAGING),
    total("any", np.any, values=whole(0, 1), result=boolean),
    total("all", np.all, values=whole(-3, 3), result=boolean),
    extreme("max", np.max),
    extreme("min", np.min),
    position("argmax", np.argmax),
    position("argmin", np.argmin),
]
