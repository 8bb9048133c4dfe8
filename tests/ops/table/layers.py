"""Rows for `burnish.nn.functional`, with PyTorch as the oracle."""

import numpy as np

import burnish as bn
from ops.arrays import FLOAT64, FLOATS, INT32, INT64, REALS, between, whole
from ops.pytorch import functional, on_arrays
from ops.row import Bad, Call, Op, X, floating, of_terms

REDUCTIONS = ("mean", "sum", "none")


def weighted_sum(name, calls, bad, **fields):
    oracle = on_arrays(getattr(functional, name))
    return Op(
        name, oracle, calls, bad, dtypes=FLOATS, ulps=2, scale=of_terms(oracle), sums=True, **fields
    )


def normaliser(name, scale):
    oracle = on_arrays(getattr(functional, name))
    return Op(
        name,
        lambda x, dim=-1: oracle(x, dim),
        [
            *(Call(X(*shape)) for shape in [(1,), (19,), (3, 5), (0, 3), (3, 0)]),
            *(Call(X(2, 3, 4), dim=dim) for dim in (0, 1, -1)),
        ],
        [Bad(bn.ShapeError, Call(X(2, 3), dim=2), ["2"])],
        sized=lambda n: Call(X(n)),
        dtypes=REALS,
        result=floating,
        ulps=8,
        scale=scale,
        sums=True,
    )


def spread(logits):
    """Subtracting the largest logit leaves an error in proportion to this."""
    finite = logits[np.isfinite(logits)]
    return 1 + (np.ptp(finite) if finite.size else 0)


def of_probability(result, logits, dim=-1):
    return result * spread(logits)


def of_logits(result, logits, *args, **kwargs):
    return np.abs(result) + spread(logits)


def classes(*shape, below, dtype=INT64):
    return X(*shape, values=whole(0, below - 1), dtype=dtype)


def only_class(value, *shape):
    return X(*shape, values=whole(value, value), dtype=INT64)


def weights(*shape):
    return X(*shape, values=between(0.1, 1))


def cross_entropy(logits, target, *args, **kwargs):
    target = target if target.dtype == FLOAT64 else target.astype(INT64)
    return on_arrays(functional.cross_entropy)(logits, target, *args, **kwargs)


def bad_windows():
    return [
        Bad(bn.ShapeError, Call(X(4, 4), 2), ["(4, 4)"]),
        Bad(bn.ShapeError, Call(X(1, 1, 2, 2), 3)),
        Bad(bn.ArgumentError, Call(X(1, 1, 4, 4), 0)),
        Bad(bn.ArgumentError, Call(X(1, 1, 4, 4), 2, stride=0)),
        Bad(bn.ArgumentError, Call(X(1, 1, 4, 4), 2, padding=-1)),
        Bad(bn.ArgumentError, Call(X(1, 1, 4, 4), 2, padding=2)),
        Bad(bn.ArgumentError, Call(X(1, 1, 4, 4), (2, 2, 2))),
    ]


def windows():
    return [
        Call(X(2, 3, 4, 6), 2),
        Call(X(3, 5, 5), 3, stride=1),
        Call(X(1, 2, 6, 5), (3, 2), stride=(2, 1), padding=1),
        Call(X(1, 2, 5, 7), 2, ceil_mode=True),
        Call(X(0, 2, 4, 4), 2),
    ]


IMAGE = X(1, 4, 5, 5)

ROWS = [
    weighted_sum(
        "linear",
        [
            Call(X(3, 4), X(5, 4), X(5)),
            Call(X(3, 4), X(5, 4)),
            Call(X(4), X(5, 4), X(5)),
            Call(X(3, 4), X(1, 4), X(1)),
            Call(X(2, 3, 4), X(2, 4), bias=X(2)),
            Call(X(0, 4), X(5, 4), X(5)),
            Call(X(3, 0), X(5, 0), X(5)),
        ],
        [
            Bad(bn.ShapeError, Call(X(3, 4), X(5, 6)), ["(3, 4)", "(5, 6)"]),
            Bad(bn.ShapeError, Call(X(3, 4), X(5, 4), X(4))),
            Bad(bn.ShapeError, Call(X(), X(5, 1))),
            Bad(bn.DTypeError, Call(X(3, 4, dtype=FLOAT64), X(5, 4)), ["float64", "float32"]),
            Bad(bn.DTypeError, Call(X(3, 4), X(5, 4), X(5, dtype=FLOAT64))),
        ],
        sized=lambda n: Call(X(n // 9 + 1, 6), X(9, 6), X(9)),
    ),
    weighted_sum(
        "avg_pool2d",
        [*windows(), Call(X(1, 2, 5, 5), 3, 2, 1, ceil_mode=True, count_include_pad=False)],
        bad_windows(),
    ),
    Op(
        "max_pool2d",
        on_arrays(functional.max_pool2d),
        [*windows(), Call(X(1, 2, 7, 7), 2, stride=1, dilation=(2, 3))],
        [*bad_windows(), Bad(bn.ArgumentError, Call(IMAGE, 2, dilation=0))],
        dtypes=FLOATS,
        signed_zeros=False,
    ),
    normaliser("softmax", of_probability),
    normaliser("log_softmax", of_logits),
    Op(
        "cross_entropy",
        cross_entropy,
        [
            *(Call(X(6, 4), classes(6, below=4), reduction=r) for r in REDUCTIONS),
            *(Call(X(6, 4), classes(6, below=4), weights(4), reduction=r) for r in REDUCTIONS),
            *(Call(X(6, 4), weights(6, 4), reduction=r) for r in REDUCTIONS),
            Call(X(4), classes(below=4)),
            Call(X(2, 4, 3, 2), classes(2, 3, 2, below=4, dtype=INT32), reduction="none"),
            Call(X(12, 3), classes(12, below=3), ignore_index=1),
            Call(X(3, 4), only_class(-100, 3), reduction="sum"),
            Call(X(6, 4), classes(6, below=4), label_smoothing=0.25),
            Call(X(12, 3), classes(12, below=3), weights(3), ignore_index=0, label_smoothing=0.25),
            Call(X(2, 4, 3), weights(2, 4, 3), weights(4), label_smoothing=0.25),
            Call(X(0, 4), classes(0, below=4), reduction="sum"),
        ],
        [
            Bad(bn.IndexOutOfRange, Call(X(3, 4), only_class(7, 3)), ["7", "4"]),
            Bad(bn.IndexOutOfRange, Call(X(3, 4), only_class(-1, 3)), ["-1"]),
            Bad(bn.ShapeError, Call(X(3, 4), classes(5, below=4)), ["(3, 4)", "(5,)"]),
            Bad(bn.ShapeError, Call(X(3, 4), classes(3, 1, below=4))),
            Bad(bn.ShapeError, Call(X(3, 4), classes(3, below=4), weights(3))),
            Bad(bn.ArgumentError, Call(X(3, 4), classes(3, below=4), reduction="max"), ["max"]),
            Bad(bn.ArgumentError, Call(X(3, 4), classes(3, below=4), label_smoothing=1.5), ["1.5"]),
        ],
        sized=lambda n: Call(X(n // 10 + 1, 10), classes(n // 10 + 1, below=10)),
        dtypes=FLOATS,
        ulps=8,
        scale=of_logits,
        sums=True,
    ),
    Op(
        "mse_loss",
        on_arrays(functional.mse_loss),
        [
            *(Call(X(3, 5), X(3, 5), reduction=r) for r in REDUCTIONS),
            Call(X(), X()),
            Call(X(0), X(0), reduction="sum"),
        ],
        [
            Bad(bn.ShapeError, Call(X(3, 1), X(3)), ["(3, 1)", "(3,)"]),
            Bad(bn.ArgumentError, Call(X(3), X(3), reduction="max"), ["max"]),
        ],
        sized=lambda n: Call(X(n), X(n)),
        dtypes=REALS,
        result=floating,
        ulps=3,
        sums=True,
    ),
]
