"""Rows for sorting, searching and sets."""

import math

import numpy as np

import burnish as bn
from ops.arrays import FLOATS, INT64, REALS, cast, ordinary, whole, widen
from ops.row import Bad, Call, Op, X, boolean
from ops.table.reductions import BAD_AXES
from ops.table.shapes import bad_shape

FEW = whole(-3, 3)
SHAPES = [(19,), (3, 5), (2, 3, 4), (1,), (0, 3)]


def indexing(dtype):
    return INT64


def with_indices(count):
    return lambda dtype: (dtype, *[INT64] * count)


def argsort(x, axis=-1, descending=False):
    if axis is None:
        x, axis = x.ravel(), 0
    if not descending:
        return np.argsort(x, axis, kind="stable")
    # Reversing it on the way in and on the way out leaves equal elements in their order.
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


def sort(x, axis=-1, descending=False):
    return np.take_along_axis(x, argsort(x, axis, descending), axis)


def topk(x, k, axis=-1, largest=True):
    indices = np.take(argsort(x, axis, largest), range(k), axis)
    return np.take_along_axis(x, indices, axis), indices


def apart(rng, shape, dtype):
    """Floats so far from each other that the step of a finite difference reorders none."""
    if dtype not in FLOATS:
        return ordinary(rng, shape, dtype)
    return cast(rng.permutation(np.linspace(-3, 3, math.prod(shape))).reshape(shape), dtype)


def sorting(name, oracle, values, **fields):
    calls = [
        *(Call(X(*shape, values=values)) for shape in [*SHAPES, (3, 0)]),
        *(Call(X(2, 7, 3, values=values), axis=axis) for axis in (0, -2, None)),
        *(Call(X(9, 5, values=values), axis=axis, descending=True) for axis in (0, 1)),
    ]
    bad = [*BAD_AXES, Bad(bn.ArgumentError, Call(X(3), kind="bubble"), ["bubble"])]
    return Op(name, oracle, calls, bad, lambda n: Call(X(n, values=values)), REALS, **fields)


def ascending(n, sorter=None):
    """A vector that is in order, or that `sorter` puts in order."""

    def draw(rng, shape, dtype):
        values = FEW(rng, shape, dtype)
        values = values[np.argsort(widen(values))]
        return values if sorter is None else values[np.argsort(sorter)]

    return X(n, values=draw, structured=True)


def few(*shape):
    return X(*shape, values=FEW)


def counting(name, oracle, shapes, bad=(), values=FEW, **fields):
    """An op whose result is as long as the values make it."""

    def call(*shape):
        return Call(X(*shape, values=values)).shaped_by_values()

    return Op(name, oracle, [call(*shape) for shape in shapes], bad, call, **fields)


def distinct(name, *flags):
    """Ties have no slope, so `unique` is the row that has the gradient checked."""

    def oracle(x):
        results = np.unique(x.ravel(), **{f"return_{flag}": True for flag in flags})
        if not flags:
            return results
        pairs = zip(("values", *flags), results, strict=True)
        return [part.reshape(x.shape) if flag == "inverse" else part for flag, part in pairs]

    return counting(
        name, oracle, [*SHAPES, ()], result=with_indices(len(flags)), differentiable=False
    )


def unique(x, return_index=False, return_inverse=False, return_counts=False, axis=None):
    results = np.unique(x, return_index, return_inverse, return_counts, axis)
    if not return_inverse:
        return results
    # NumPy 2.0.0 shapes the inverse in another way than later releases do.
    results, at = list(results), 1 + return_index
    results[at] = results[at].reshape(x.shape if axis is None else -1)
    return results


ORDER = [3, 0, 4, 1, 2]

ROWS = [
    sorting("sort", sort, apart),
    sorting("argsort", argsort, FEW, result=indexing),
    Op(
        "topk",
        topk,
        [
            *(Call(X(3, 7), k) for k in (2, 7, 0)),
            Call(X(19), 1),
            Call(X(2, 6, 3), 4, axis=1, largest=False),
            Call(X(0, 3), 2),
        ],
        [
            bad_shape(X(3), 4, mentions=["3", "4"]),
            bad_shape(X(2, 3), 1, axis=2),
            bad_shape(X(), 1),
            Bad(bn.ArgumentError, Call(X(3), -1), ["-1"]),
        ],
        sized=lambda n: Call(X(n), 5),
        dtypes=REALS,
        result=with_indices(1),
    ),
    Op(
        "searchsorted",
        np.searchsorted,
        [
            *(Call(ascending(9), few(3, 4), side=side) for side in ("left", "right")),
            *(Call(ascending(n), few(7)) for n in (0, 1, 8)),
            Call(ascending(70), few(), side="right"),
            Call(ascending(5), few(0)),
            Call(ascending(5, ORDER), few(7), sorter=ORDER),
        ],
        [
            bad_shape(X(2, 3), X(3), mentions=["(2, 3)"]),
            bad_shape(X(3), X(3), sorter=[0, 1]),
            Bad(bn.IndexOutOfRange, Call(X(2), X(3), sorter=[0, 5]), ["5"]),
            Bad(bn.ArgumentError, Call(X(3), X(3), side="middle"), ["middle"]),
        ],
        sized=lambda n: Call(ascending(n), few(n)),
        dtypes=REALS,
        result=indexing,
    ),
    counting("nonzero", np.nonzero, SHAPES, [bad_shape(X())], whole(0, 1), result=indexing),
    counting("argwhere", np.argwhere, [*SHAPES, ()], [], whole(0, 1), result=indexing),
    distinct("unique_values"),
    distinct("unique_counts", "counts"),
    distinct("unique_inverse", "inverse"),
    distinct("unique_all", "index", "inverse", "counts"),
    Op(
        "unique",
        unique,
        [
            *(Call(X(*shape)).shaped_by_values() for shape in [(3, 9), (), (0,)]),
            Call(X(3, 9), True, True, True).shaped_by_values(),
            Call(X(19), return_counts=True).shaped_by_values(),
            Call(X(2, 9), True, True, True, axis=-1).shaped_by_values(),
            Call(X(12, 2, 1, values=whole(0, 1), dtype=INT64), False, True, axis=0)
            .giving(INT64)
            .shaped_by_values(),
        ],
        [Bad(bn.ShapeError, Call(X(3), axis=1).shaped_by_values())],
        result=with_indices(3),
    ),
    Op(
        "isin",
        np.isin,
        [
            Call(few(3, 5), few(4)),
            Call(few(19), few(2, 2), invert=True),
            Call(few(), few(9)),
            Call(few(9), few()),
            Call(few(3), few(0)),
            Call(few(0), few(3)),
        ],
        sized=lambda n: Call(X(n, values=whole(-99, 99)), X(n // 8 + 1, values=whole(-99, 40))),
        result=boolean,
    ),
]
