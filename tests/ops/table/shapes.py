"""Rows for the ops that rearrange, join and pick elements."""

import numpy as np

import burnish as bn
from ops.arrays import FLOAT32, INT32, INT64, whole
from ops.row import Bad, Call, Op, X

UINT8 = np.dtype("uint8")


def indices(*shape, below, dtype=INT64):
    return X(*shape, values=whole(-below, below - 1), dtype=dtype)


def constant(value, *shape):
    return X(*shape, values=whole(value, value), dtype=INT64)


def bad_shape(*args, mentions=(), **kwargs):
    return Bad(bn.ShapeError, Call(*args, **kwargs), mentions)


ROWS = [
    Op(
        "reshape",
        np.reshape,
        [
            Call(X(3, 4), (2, 6)),
            Call(X(2, 3, 4), (-1, 4)),
            Call(X(2, 3, 4), (2, 1, 3, 2, 2)),
            Call(X(4, 6), -1),
            Call(X(), (1, 1)),
            Call(X(1, 1), ()),
            Call(X(0, 3), (3, 0, 2)),
            Call(X(0, 3), (-1, 3)),
        ],
        [
            bad_shape(X(2, 3), (4, 2), mentions=["(2, 3)", "(4, 2)"]),
            bad_shape(X(2, 3), (-1, 4)),
            bad_shape(X(2, 3), (-1, -1)),
            bad_shape(X(2, 3), (-2, -3)),
            bad_shape(X(0, 3), (-1, 0)),
            bad_shape(X(0), (2**32, 2**32)),
        ],
    ),
    Op(
        "permute_dims",
        np.transpose,
        [
            Call(X(3, 4), (1, 0)),
            Call(X(2, 3, 4), (2, 0, 1)),
            Call(X(2, 3, 1, 4), (-1, 0, 2, 1)),
            Call(X(), ()),
            Call(X(0, 3), (1, 0)),
        ],
        [bad_shape(X(2, 3), axes) for axes in [(0,), (0, 0), (0, 2), (0, 1, 2)]],
        sized=lambda n: Call(X(n // 37 + 1, 37), (1, 0)),
    ),
    Op(
        "swapaxes",
        np.swapaxes,
        [Call(X(2, 3, 4), 0, -1), Call(X(2, 3, 4), 1, 1), Call(X(0, 3), 0, 1)],
        [bad_shape(X(2, 3), 0, 5, mentions=["5"]), bad_shape(X(), 0, 0)],
    ),
    Op(
        "moveaxis",
        np.moveaxis,
        [
            Call(X(2, 3, 4), 0, -1),
            Call(X(2, 3, 4), 2, 1),
            Call(X(2, 3, 4, 5), (0, 1), (3, 1)),
            Call(X(2, 3, 4, 5), (3, 0), (1, 0)),
            Call(X(2, 0), 0, 1),
        ],
        [
            bad_shape(X(2, 3), 5, 0, mentions=["5"]),
            bad_shape(X(2, 3), (0, 1), (0,)),
            bad_shape(X(2, 3), (0, 1), (1, 1)),
        ],
    ),
    Op(
        "matrix_transpose",
        lambda x: np.swapaxes(x, -1, -2),
        [Call(X(3, 4)), Call(X(2, 3, 4)), Call(X(0, 2))],
        [bad_shape(X(3)), bad_shape(X())],
        sized=lambda n: Call(X(2, 8, n // 16 + 1)),
    ),
    Op(
        "broadcast_to",
        np.broadcast_to,
        [
            Call(X(), (2, 3)),
            Call(X(), ()),
            Call(X(3, 1), (2, 3, 4)),
            Call(X(1, 4), (3, 4)),
            Call(X(1, 2), (0, 2)),
        ],
        [
            bad_shape(X(2, 3), (2, 4), mentions=["(2, 3)", "(2, 4)"]),
            bad_shape(X(2, 3), (3,)),
            bad_shape(X(3), (1,)),
            bad_shape(X(1), (-2,)),
        ],
        sized=lambda n: Call(X(3, 1), (3, n // 3)),
    ),
    Op(
        "expand_dims",
        lambda x, axis=0: np.expand_dims(x, axis),
        [Call(X()), Call(X(0), axis=1), *(Call(X(3, 4), axis=axis) for axis in (-3, -1, 1, 2))],
        [bad_shape(X(2, 3), axis=3), bad_shape(X(2, 3), axis=-4, mentions=["-4"])],
    ),
    Op(
        "squeeze",
        np.squeeze,
        [
            *(Call(X(1, 3, 1, 2), axis=axis) for axis in (None, 0, -2, (0, 2), ())),
            Call(X(1)),
            Call(X(0, 1), axis=1),
        ],
        [bad_shape(X(2, 3), axis=1, mentions=["3"]), bad_shape(X(1, 1), axis=2)],
    ),
    Op(
        "flip",
        np.flip,
        [
            *(Call(X(2, 3, 4), axis=axis) for axis in (None, 0, -1, (0, 2), ())),
            Call(X()),
            Call(X(0, 3)),
        ],
        [bad_shape(X(2, 3), axis=2), bad_shape(X(2, 3), axis=(0, 0))],
        sized=lambda n: Call(X(n)),
    ),
    Op(
        "concat",
        np.concatenate,
        [
            Call([X(3)]),
            Call([X(2, 3), X(1, 3), X(4, 3)]),
            Call([X(2, 3), X(2, 0), X(2, 1)], axis=1),
            Call([X(2, 1, 4), X(2, 3, 4)], axis=-2),
            Call([X(2, 3), X(), X(4)], axis=None),
            Call([X(0, 2), X(0, 3)], axis=1),
            Call([X(2, 1) for _ in range(20)], axis=1),
        ],
        [
            bad_shape([X(2, 3), X(2, 4)], mentions=["(2, 3)", "(2, 4)"]),
            bad_shape([X(2, 3), X(3)]),
            bad_shape([X(2, 3), X(2, 3)], axis=2),
            bad_shape([X(), X()]),
            Bad(bn.ArgumentError, Call([])),
        ],
        sized=lambda n: Call([X(2, n // 3), X(2, 1), X(2, n // 6)], axis=1),
    ),
    Op(
        "stack",
        np.stack,
        [
            Call([X(), X(), X()]),
            *(Call([X(2, 3), X(2, 3)], axis=axis) for axis in (0, 1, -1)),
            Call([X(0), X(0)], axis=1),
        ],
        [
            bad_shape([X(2, 3), X(1, 3)], mentions=["(2, 3)", "(1, 3)"]),
            bad_shape([X(2), X(2)], axis=2),
            Bad(bn.ArgumentError, Call([])),
        ],
        sized=lambda n: Call([X(n // 2), X(n // 2)], axis=1),
    ),
    Op(
        "take",
        np.take,
        [
            Call(X(5), indices(9, below=5)),
            Call(X(3, 4), indices(2, 3, below=12, dtype=INT32)),
            Call(X(4, 3), indices(2, 5, below=4), axis=0),
            Call(X(2, 4, 3), indices(6, below=4, dtype=UINT8), axis=1),
            Call(X(3, 4), indices(below=4), axis=-1),
            Call(X(3, 4), [2, 0, -1], axis=1),
            Call(X(3, 4), indices(0, below=3), axis=0),
            Call(X(0, 4), indices(2, below=4), axis=1),
        ],
        [
            Bad(bn.IndexOutOfRange, Call(X(5), constant(7, 2)), ["7", "5"]),
            Bad(bn.IndexOutOfRange, Call(X(2, 5), constant(-3, 1), axis=0), ["-3"]),
            Bad(bn.IndexOutOfRange, Call(X(5, 2), constant(2**62, 1), axis=0)),
            Bad(bn.IndexOutOfRange, Call(X(0), constant(0, 1))),
            Bad(bn.DTypeError, Call(X(5), X(2, dtype=FLOAT32)), ["float32"]),
            bad_shape(X(5), constant(0, 1), axis=1),
        ],
        sized=lambda n: Call(X(50, 3), indices(n // 3, below=50), axis=0),
    ),
    Op(
        "take_along_axis",
        lambda x, indices, axis=-1: np.take_along_axis(x, indices, axis),
        [
            Call(X(5), indices(9, below=5)),
            Call(X(3, 4), indices(3, 1, below=4)),
            Call(X(3, 4), indices(7, 4, below=3, dtype=INT32), axis=0),
            Call(X(2, 4, 3), indices(1, 5, 3, below=4), axis=1),
            Call(X(1, 4), indices(3, 2, below=4), axis=1),
            Call(X(3, 4), indices(3, 0, below=4)),
        ],
        [
            Bad(bn.IndexOutOfRange, Call(X(2, 5), constant(7, 2, 1)), ["7", "5"]),
            Bad(bn.IndexOutOfRange, Call(X(2, 5), constant(-6, 2, 1)), ["-6"]),
            Bad(bn.DTypeError, Call(X(5), X(2, dtype=FLOAT32)), ["float32"]),
            bad_shape(X(2, 5), constant(0, 2)),
            bad_shape(X(2, 5), constant(0, 3, 1)),
        ],
        sized=lambda n: Call(X(n // 4, 5), indices(n // 4, 4, below=5)),
    ),
]
