"""Rows for the ops that split, repeat and pad, and for windows at moving positions."""

import numpy as np

import burnish as bn
from ops.arrays import COMPLEX64, FLOAT32, INT32, INT64, whole
from ops.row import TESTED, Bad, Call, Op, X, floating
from ops.table.shapes import bad_shape, constant

ANY_RANK = [Call(X(*shape)) for shape in [(3, 4), (), (5,), (2, 3, 4), (0, 3)]]
PADDING_MODES = ["edge", "reflect", "symmetric", "wrap"]


def bad_argument(*args, mentions=(), **kwargs):
    return Bad(bn.ArgumentError, Call(*args, **kwargs), mentions)


def up_to(high, *shape, dtype=INT64):
    return X(*shape, values=whole(0, high), dtype=dtype)


def splitting(name, calls, bad):
    calls += [
        Call(X(6), 3),
        Call(X(2, 6, 3), 2, axis=-2),
        Call(X(3, 4), 1),
        Call(X(7, 2), [1, 1, 5]),
        Call(X(2, 5), (-2, 1, 9), axis=1),
        Call(X(0, 2), 2),
    ]
    bad += [bad_argument(X(6), 0), bad_shape(X(6), 2, axis=1), bad_shape(X(), 1)]
    return Op(name, getattr(np, name), calls, bad)


def window(x, starts, sizes):
    firsts = [int(start) + n * (start < 0) for start, n in zip(starts, x.shape, strict=True)]
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def dynamic_update_slice(x, v, starts):
    x = np.array(x)
    x[window(x, starts, v.shape)] = v
    return x


def of_bounds(result, start, stop, *args, **kwargs):
    return np.abs(start) + np.abs(stop)


ROWS = [
    Op("ravel", np.ravel, ANY_RANK),
    Op(
        "transpose",
        np.transpose,
        [*ANY_RANK, Call(X(2, 3, 4), (1, -1, 0))],
        [bad_shape(X(2, 3), (0, 0)), bad_shape(X(2, 3), (0,))],
    ),
    Op("atleast_1d", np.atleast_1d, [*ANY_RANK, Call(X(), X(2, 3))]),
    Op("atleast_2d", np.atleast_2d, [*ANY_RANK, Call(X(), X(3))]),
    Op(
        "broadcast_arrays",
        np.broadcast_arrays,
        [Call(X(3, 1), X(4)), Call(X()), Call(X(2, 1, 1), X(), X(3, 2)), Call(X(0), X(2, 1))],
        [bad_shape(X(2, 3), X(4), mentions=["(2, 3)", "(4,)"])],
    ),
    Op(
        "meshgrid",
        np.meshgrid,
        [
            Call(X(3), X(4)),
            Call(X(3)),
            *(Call(X(2), X(3), X(4), indexing=order) for order in ("xy", "ij")),
            Call(X(2, 2), X()),
            Call(X(0), X(2)),
        ],
        [bad_argument(X(2), X(2), indexing="yx", mentions=["yx"])],
    ),
    Op(
        "hstack",
        np.hstack,
        [Call([X(2, 3), X(2, 1)]), Call([X(3), X(), X(0)]), Call([X(2, 1, 2), X(2, 3, 2)])],
        [bad_shape([X(2, 3), X(3, 3)], mentions=["(2, 3)", "(3, 3)"]), bad_argument([])],
    ),
    Op(
        "vstack",
        np.vstack,
        [Call([X(2, 3), X(3), X(0, 3)]), Call([X(), X()]), Call([X(2, 1, 2), X(1, 1, 2)])],
        [bad_shape([X(2, 3), X(2, 4)], mentions=["(2, 3)", "(2, 4)"]), bad_argument([])],
    ),
    Op(
        "unstack",
        lambda x, axis=0: list(np.moveaxis(x, axis, 0)),
        [Call(X(3, 4)), Call(X(4)), Call(X(2, 3, 4), axis=-2), Call(X(2, 0))],
        [bad_shape(X(2, 3), axis=2), bad_shape(X())],
    ),
    splitting("split", [], [bad_shape(X(7), 2, mentions=["7", "2", "array_split"])]),
    splitting("array_split", [Call(X(7, 2), 3), Call(X(2), 4)], []),
    Op(
        "roll",
        np.roll,
        [
            *(Call(X(3, 4), shift) for shift in (5, 0, -1)),
            Call(X(3, 4), 9, axis=1),
            Call(X(2, 3, 4), (1, -2), axis=(-1, 1)),
            Call(X(3, 4), 1, axis=(0, 1)),
            Call(X(3, 4), (1, 2), axis=(1, 1)),
            Call(X(), 1),
            Call(X(0, 3), 1, axis=0),
        ],
        [bad_shape(X(2, 3), 1, axis=2), bad_shape(X(2, 3), (1, 2, 3), axis=(0, 1))],
        sized=lambda n: Call(X(n), n // 3),
    ),
    Op(
        "tile",
        np.tile,
        [
            *(Call(X(2, 3), counts) for counts in [2, (3, 1), (2, 1, 2), (), (0, 2)]),
            Call(X(), (2, 3)),
            Call(X(0, 2), (2, 2)),
        ],
        [bad_argument(X(2), -1, mentions=["-1"])],
        sized=lambda n: Call(X(n // 3), 3),
    ),
    Op(
        "repeat",
        np.repeat,
        [
            *(Call(X(2, 3), count) for count in (2, 0)),
            Call(X(2, 3, 2), 3, axis=-2),
            Call(X(2, 4), [0, 3, 0, 1], axis=1),
            Call(X(3, 2), [2], axis=0),
            Call(X(), 3),
            Call(X(0, 2), 2, axis=1),
            Call(X(9, 2), up_to(3, 9, dtype=INT32), axis=0).shaped_by_values(),
        ],
        [
            bad_argument(X(2), -1, mentions=["-1"]),
            bad_argument(X(2), [1, -1], mentions=["-1"]),
            bad_shape(X(3), [1, 2], mentions=["3", "2"]),
            bad_shape(X(3), 2, axis=1),
            Bad(bn.DTypeError, Call(X(2), [1.5, 2])),
        ],
        sized=lambda n: Call(X(n // 2), [*np.resize([3, 0, 1, 4], n // 2).tolist()]),
    ),
    Op(
        "pad",
        np.pad,
        [
            *(Call(X(2, 3), widths) for widths in [1, (2, 0), ((0, 1), (2, 3)), 0]),
            Call(X(2, 3), 2, constant_values=((1, 0), (0, 1))),
            Call(X(3), (1, 2), constant_values=X()),
            Call(X(0, 2), 1),
            *(Call(X(3, 4), ((1, 2), (3, 0)), mode) for mode in PADDING_MODES),
            *(Call(X(1, 3), ((2, 1), (7, 9)), mode) for mode in PADDING_MODES),
        ],
        [
            bad_argument(X(3), -1, mentions=["-1"]),
            bad_argument(X(3), 1, "mirror", mentions=["mirror"]),
            bad_argument(X(3), 1, "edge", constant_values=1),
            bad_shape(X(2, 3), ((1, 1),) * 3),
            bad_shape(X(0), 1, "edge"),
        ],
        sized=lambda n: Call(X(n // 2), (n // 4, n // 4), "reflect"),
    ),
    Op(
        "dynamic_slice",
        lambda x, starts, sizes: x[window(x, starts, sizes)],
        [
            Call(X(9), [up_to(6)], (3,)),
            Call(X(5, 6), up_to(2, 2, dtype=INT32), (3, 4)),
            Call(X(4, 3, 5), [up_to(2), 1, constant(-3)], (2, 2, 2)),
            Call(X(3, 4, 5), [-2, up_to(3), 0], (2, 1, 5)),
            Call(X(4, 5), (1, -2), (3, 2)),
            Call(X(4, 2), [up_to(4), 0], (0, 2)),
            Call(X(), (), ()),
        ],
        [
            Bad(bn.IndexOutOfRange, Call(X(5), (3,), (3,)), ["3", "5"]),
            Bad(bn.IndexOutOfRange, Call(X(5), [constant(3)], (3,))),
            Bad(bn.IndexOutOfRange, Call(X(5), [constant(-6)], (1,))),
            Bad(bn.DTypeError, Call(X(5), [X(dtype=FLOAT32)], (1,)), ["float32"]),
            bad_shape(X(5), (0,), (6,)),
            bad_shape(X(5, 2), (0,), (1, 1)),
        ],
        sized=lambda n: Call(X(n + 5), [up_to(5)], (n,)),
    ),
    Op(
        "dynamic_update_slice",
        dynamic_update_slice,
        [
            Call(X(9), X(3), [up_to(6)]),
            Call(X(5, 6), X(3, 4), up_to(2, 2, dtype=INT32)),
            Call(X(4, 3, 5), X(2, 2, 2), [up_to(2), 1, constant(-3)]),
            Call(X(3, 4, 5), X(3, 1, 5), [0, up_to(3), 0]),
            Call(X(4, 5), X(3, 2), (1, -2)),
            Call(X(4, 2), X(0, 2), [up_to(4), 0]),
            Call(X(), X(), ()),
        ],
        [
            Bad(bn.IndexOutOfRange, Call(X(5), X(3), (3,)), ["3", "5"]),
            Bad(bn.IndexOutOfRange, Call(X(5), X(3), [constant(3)])),
            bad_shape(X(5), X(6), (0,)),
            bad_shape(X(5, 2), X(2), (0, 0)),
        ],
        sized=lambda n: Call(X(n + 5), X(n), [up_to(5)]),
    ),
    Op(
        "linspace",
        np.linspace,
        [
            Call(X(3), X(2, 1), 5),
            Call(X(), X(), 4, endpoint=False),
            *(Call(X(2), X(), num) for num in (0, 1)),
            *(Call(0, 9, num, dtype=TESTED) for num in (0, 1, 5)),
            Call(-1, 0.5).giving(FLOAT32),
            Call(1j, 2, 7).giving(COMPLEX64),
        ],
        [bad_argument(0, 1, -1, mentions=["-1"]), bad_shape(X(2), X(3), 4)],
        sized=lambda n: Call(X(), X(), n),
        result=floating,
        ulps=3,
        scale=of_bounds,
    ),
]
