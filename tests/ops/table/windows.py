"""The row for `reduce_window`. `test_windows.py` compares many more settings with JAX."""

import numpy as np

import burnish as bn
from ops.arrays import REALS, whole
from ops.row import Bad, Call, Op, X


def reduce_window(x, op, window, strides=1, padding=0, dilation=1):
    """Each window on its own, from the elements that lie inside `x`."""
    window, strides, dilation = (np.broadcast_to(n, x.ndim) for n in (window, strides, dilation))
    low, high = np.broadcast_to(padding, (x.ndim, 2)).T
    reach = (window - 1) * dilation + 1
    shape = np.maximum((x.shape + low + high - reach) // strides + 1, 0).astype(int)
    places = [
        np.arange(count)[:, None] * step + np.arange(size) * gap - before
        for count, step, size, gap, before in zip(
            shape, strides, window, dilation, low, strict=True
        )
    ]
    # The axes of `windows` are (position, element) for each axis of `x`.
    windows, inside = x, np.True_
    for axis in reversed(range(x.ndim)):
        windows = windows.take(places[axis], axis, mode="clip")
        within = (places[axis] >= 0) & (places[axis] < x.shape[axis])
        inside = within.reshape(within.shape + (1,) * inside.ndim) & inside
    start = 0 if op == "sum" or not x.size else x.min() if op == "max" else x.max()
    axes = tuple(range(1, 2 * x.ndim, 2))
    return getattr(np, op)(windows, axes, where=inside, initial=start)


def small(*shape):
    """Their sums are exact in every dtype."""
    return X(*shape, values=whole(-3, 3))


ROWS = [
    Op(
        "reduce_window",
        reduce_window,
        [
            Call(X(5, 6), "max", (2, 3), (1, 2), padding=1),
            Call(X(13), "min", 5, dilation=2, padding=((3, 0),)),
            Call(X(2, 4, 6), "max", (1, 2, 2), (1, 2, 2)),
            Call(small(9, 4), "sum", (3, 2), (2, 1), ((1, 2), (0, 1)), (2, 1)),
            Call(small(12), "sum", 7),
            Call(X(), "min", ()),
            Call(X(3), "max", 4),
            Call(X(0, 3), "max", 1),
        ],
        [
            Bad(bn.ArgumentError, Call(X(4), "mean", 2), ["'mean'", "'sum'"]),
            Bad(bn.ArgumentError, Call(X(4), "sum", 0), ["window", "0"]),
            Bad(bn.ArgumentError, Call(X(4, 4), "sum", (2,)), ["window", "2 axes"]),
            Bad(bn.ArgumentError, Call(X(4), "sum", 2, 0), ["strides"]),
            Bad(bn.ArgumentError, Call(X(4), "sum", 2, dilation=-1), ["dilation"]),
            Bad(bn.ArgumentError, Call(X(4), "sum", 2, padding=-1), ["padding", "-1"]),
            Bad(bn.ArgumentError, Call(X(4), "sum", 2, padding=(1, 2)), ["padding", "(1, 2)"]),
            Bad(bn.ArgumentError, Call(X(4), "sum", 2, padding="full"), ["'full'", "'same'"]),
        ],
        sized=lambda n: Call(X(n), "max", 3),
        dtypes=REALS,
        signed_zeros=False,
    )
]
