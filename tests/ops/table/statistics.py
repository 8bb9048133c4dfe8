"""Rows for running totals, differences, counts and quantiles."""

import numpy as np

import burnish as bn
from ops.arrays import (
    COMPLEX128,
    FLOAT32,
    FLOAT64,
    INT64,
    REALS,
    between,
    factors,
    whole,
)
from ops.row import Bad, Call, Op, X, accumulating, boolean, floating, of_terms
from ops.table.reductions import BAD_AXES, MANY_AXES, ONE_AXIS, REPEATED_AXIS, reduction, total
from ops.table.shapes import bad_shape, constant

RUNNING = [
    ((19,), {}),
    ((), {}),
    ((1,), {"axis": 0}),
    *(((3, 5), {"axis": axis}) for axis in (0, -1)),
    ((2, 3, 4), {"axis": 1}),
    *(((3, 5), {"axis": 1, "dtype": wide}) for wide in (FLOAT64, COMPLEX128)),
    *(((0, 3), {"axis": axis}) for axis in (0, 1)),
]
FLATTENED = [((3, 5), {})]
WITH_INITIAL = [(shape, {"axis": 0, "include_initial": True}) for shape in [(3, 5), (0, 2)]]


def standard(function, initial):
    """The standard's form of NumPy's function, which NumPy has only from 2.1."""

    def oracle(x, axis=0, dtype=None, include_initial=False):
        y = function(np.atleast_1d(x), axis, dtype)
        widths = [(int(include_initial and at == axis % y.ndim), 0) for at in range(y.ndim)]
        return np.pad(y, widths, constant_values=initial)

    return oracle


def running_sum(name, oracle, extra, bad):
    fields = {"ulps": 1, "scale": of_terms(oracle), "sums": True}
    return reduction(name, oracle, RUNNING + extra, bad, result=accumulating, **fields)


def running_product(name, oracle, extra, bad):
    def of_factors(result, x, axis=None, **kwargs):
        """Each factor adds one rounding to a product."""
        return np.abs(result) * (x.size if axis is None else max(x.shape[axis], 1))

    fields = {"ulps": 1, "complex_ulps": 2, "scale": of_factors}
    return reduction(name, oracle, RUNNING + extra, bad, factors, result=accumulating, **fields)


def of_differences(result, x, n=1, axis=-1, **ends):
    return 2**n * max(np.max(np.abs(part), initial=0) for part in (x, *ends.values()))


def bincount(x, weights=None, minlength=0):
    sums = np.zeros(
        max(x.max(initial=-1) + 1, minlength), INT64 if weights is None else weights.sum().dtype
    )
    np.add.at(sums, x, 1 if weights is None else weights)
    return sums


def of_weights(result, x, weights, minlength=0):
    return bincount(x, np.abs(weights), minlength)


def bins(n, below=6):
    return X(n, values=whole(0, below - 1), dtype=INT64)


def of_neighbours(result, x, *args, **kwargs):
    """An interpolated value errs in proportion to the two that it lies between."""
    return np.max(np.abs(x), initial=0)


def few(*shape):
    return X(*shape, values=whole(1, 2))


def likeness(name, calls):
    shapes = [(1,), (), (2,), (3, 5), (0,)]
    calls += [Call(few(*shape), few(*shape)) for shape in shapes]
    calls += [Call(X(70, values=whole(1, 1)), X(70, values=whole(1, 1)))]
    return Op(name, getattr(np, name), calls, result=boolean)


NO_AXIS = [bad_shape(X(2, 3), mentions=["(2, 3)", "axis"])]
ORDERED = {"dtypes": REALS, "result": floating, "scale": of_neighbours}

ROWS = [
    running_sum("cumulative_sum", standard(np.cumsum, 0), WITH_INITIAL, NO_AXIS),
    running_product("cumulative_prod", standard(np.cumprod, 1), WITH_INITIAL, NO_AXIS),
    running_sum("cumsum", np.cumsum, FLATTENED, []),
    running_product("cumprod", np.cumprod, FLATTENED, []),
    total("count_nonzero", np.count_nonzero, values=whole(0, 1), result=lambda _: INT64),
    Op(
        "diff",
        np.diff,
        [
            *(Call(X(3, 5), n) for n in (1, 0, 3, 7)),
            Call(X(2, 4, 3), axis=-2),
            Call(X(3, 4), axis=0, prepend=X(), append=X(2, 4)),
            Call(X(0)),
        ],
        [
            *BAD_AXES,
            bad_shape(X()),
            bad_shape(X(2, 3), prepend=X(3, 1)),
            Bad(bn.ArgumentError, Call(X(3), -1), ["-1"]),
        ],
        sized=lambda n: Call(X(n)),
        ulps=1,
        scale=of_differences,
    ),
    Op(
        "bincount",
        bincount,
        [
            Call(bins(19), X(19)).shaped_by_values(),
            Call(bins(5), weights=X(5), minlength=9).shaped_by_values(),
            Call(bins(19)).giving(INT64).shaped_by_values(),
            Call(bins(0), minlength=3).giving(INT64).shaped_by_values(),
        ],
        [
            Bad(bn.ArgumentError, Call(constant(-2, 3)).shaped_by_values(), ["-2"]),
            Bad(bn.ShapeError, Call(bins(3), X(4)).shaped_by_values(), ["(3,)", "(4,)"]),
            Bad(bn.DTypeError, Call(X(3, dtype=FLOAT32)), ["float32"]),
            bad_shape(constant(0, 2, 2)),
        ],
        sized=lambda n: Call(bins(n, below=n // 4), X(n)).shaped_by_values(),
        result=accumulating,
        ulps=1,
        scale=of_weights,
        sums=True,
    ),
    reduction(
        "median",
        np.median,
        [*ONE_AXIS[:-1], *MANY_AXES[:2], ((3, 4), {"axis": 1})],
        [REPEATED_AXIS],
        ulps=1,
        **ORDERED,
    ),
    Op(
        "quantile",
        np.quantile,
        [
            *(Call(X(19), q) for q in (0.3, 0, 1, [0.5, 0.95])),
            Call(X(3, 6), [[0.1], [0.7]], axis=1),
            Call(X(2, 3, 4), 0.45, axis=(0, -1), keepdims=True),
            Call(X(5, 3), X(2, values=between(0, 1)), axis=0),
            Call(X(), 0.5),
        ],
        [
            Bad(bn.ArgumentError, Call(X(3), 50), ["50"]),
            Bad(bn.ArgumentError, Call(X(3), float("nan")), ["nan"]),
            bad_shape(X(2, 3), 0.5, axis=2),
        ],
        sized=lambda n: Call(X(n), 0.37),
        ulps=8,
        **ORDERED,
    ),
    likeness("array_equal", [Call(few(2), few(1, 2)), Call(few(), few(1))]),
    likeness("allclose", [Call(few(3, 5), few(5), atol=1.5), Call(few(2, 1), few(), 0.25, 0.5)]),
]
