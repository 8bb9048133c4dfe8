"""Rows for the ops that put or add values at indices, which may repeat."""

import numpy as np

import burnish as bn
from ops.arrays import FLOAT32, INT32
from ops.row import Bad, Call, Op, X
from ops.table.shapes import bad_shape, constant, indices


def tensor(x):
    return x if isinstance(x, bn.Tensor) else bn.asarray(x)


def on_a_copy(write, convert):
    def function(x, *args, **kwargs):
        x = convert(x).copy()
        write(x, *args, **kwargs)
        return x

    return function


def writing(name, calls, bad, sized):
    oracle, spelling = on_a_copy(getattr(np, name), np.array), on_a_copy(getattr(bn, name), tensor)
    return Op(name, oracle, calls, bad, sized, spelling=spelling)


def at(method, write, **fields):
    """The operands between the first and the last are the key."""

    def spelling(x, *rest):
        return getattr(tensor(x).at[rest[:-1]], method)(rest[-1])

    return Op(
        f"at.{method}",
        on_a_copy(lambda x, *rest: write(x, rest[:-1], rest[-1]), np.array),
        [
            Call(X(5), indices(9, below=5), X(9)),
            Call(X(4, 3), indices(2, 3, below=4, dtype=INT32), X(3)),
            Call(X(2, 4, 3), slice(None), indices(6, below=4), X(2, 6, 1)),
            Call(X(3, 2, 4), indices(5, 1, below=3), ..., indices(2, below=4), X(5, 2, 2)),
            Call(X(3, 4), 1, slice(None, None, -2), X()),
            Call(X(3, 4), indices(0, below=3), X(4)),
        ],
        [
            Bad(bn.IndexOutOfRange, Call(X(5), constant(7, 2), X(2)), ["7", "5"], "index"),
            Bad(bn.IndexOutOfRange, Call(X(5), constant(-6, 2), X(2)), ["-6"], "index"),
            bad_shape(X(5), constant(0, 2), X(3), mentions=["(2,)", "(3,)"]),
        ],
        lambda n: Call(X(n // 4 + 1), indices(n, below=n // 4 + 1), X(n)),
        spelling=spelling,
        **fields,
    )


def of_addends(result, x, *rest):
    """As in `np.add.at`, terms are added one by one, each with a rounding of half an epsilon."""
    total, count = np.abs(x), np.zeros(x.shape)
    np.add.at(total, rest[:-1], np.abs(rest[-1]))
    np.add.at(count, rest[:-1], 1)
    return total * count


ROWS = [
    at("set", np.ndarray.__setitem__),
    at("add", np.add.at, ulps=0.5, scale=of_addends),
    writing(
        "put",
        [
            Call(X(5), indices(9, below=5), X(9)),
            Call(X(3, 4), indices(2, 4, below=12, dtype=INT32), X(3)),
            Call(X(2, 3, 2), [7, -1, 7], X()),
            Call(X(), indices(3, below=1), X(3)),
            Call(X(4), indices(0, below=4), X(2)),
        ],
        [
            Bad(bn.IndexOutOfRange, Call(X(2, 3), constant(6, 2), X(2)), ["6"]),
            Bad(bn.IndexOutOfRange, Call(X(2, 3), constant(-7, 2), X(2)), ["-7"]),
            Bad(bn.DTypeError, Call(X(5), X(2, dtype=FLOAT32), X(2)), ["float32"]),
        ],
        lambda n: Call(X(n // 8 + 1, 2), indices(n, below=n // 8 * 2 + 2), X(n)),
    ),
    writing(
        "put_along_axis",
        [
            Call(X(3, 4), indices(3, 6, below=4), X(3, 6), 1),
            Call(X(3, 4), indices(5, 1, below=3, dtype=INT32), X(4), axis=0),
            Call(X(2, 4, 3), indices(2, 2, 3, below=4), X(), axis=-2),
            Call(X(3, 4), indices(3, 0, below=4), X(), 1),
        ],
        [
            Bad(bn.IndexOutOfRange, Call(X(2, 5), constant(7, 2, 1), X(), 1), ["7", "5"]),
            Bad(bn.DTypeError, Call(X(5), X(2, dtype=FLOAT32), X(), 0), ["float32"]),
            bad_shape(X(2, 5), constant(0, 2), X(), 1),
            bad_shape(X(2, 5), constant(0, 2, 1), X(), 2),
        ],
        lambda n: Call(X(n // 4, 5), indices(n // 4, 4, below=5), X(n // 4, 4), 1),
    ),
]
