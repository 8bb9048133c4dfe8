"""Rows for the convolutions and their transposes, with PyTorch as the oracle."""

import burnish as bn
from ops.arrays import FLOAT64
from ops.row import Bad, Call, X
from ops.table.layers import weighted_sum

# For each number of spatial axes: an input, a window, and options that differ by axis.
GEOMETRY = {
    1: ((7,), (3,), (2,), (1,)),
    2: ((7, 6), (3, 2), (2, 1), (1, 2)),
    3: ((5, 4, 6), (3, 2, 2), (2, 1, 3), (1, 2, 0)),
}


def bad_options(image, filters):
    wide = X(*image.shape, dtype=FLOAT64)
    return [
        Bad(bn.ShapeError, Call(X(5), filters), ["(5,)"]),
        Bad(bn.ShapeError, Call(X(1, 3, *image.shape[2:]), filters), ["3", "4"]),
        Bad(bn.ShapeError, Call(image, X(*filters.shape[:-1]))),
        Bad(bn.ShapeError, Call(image, filters, X(5))),
        Bad(bn.ArgumentError, Call(image, filters, stride=0)),
        Bad(bn.ArgumentError, Call(image, filters, stride=(1, 1, 1, 1))),
        Bad(bn.ArgumentError, Call(image, filters, dilation=0)),
        Bad(bn.ArgumentError, Call(image, filters, groups=0)),
        Bad(bn.ArgumentError, Call(image, filters, padding=-1)),
        Bad(bn.DTypeError, Call(wide, filters), ["float64"]),
    ]


def convolution(rank):
    size, window, stride, padding = GEOMETRY[rank]
    image, filters = X(1, 4, *[5] * rank), X(6, 4, *[3] * rank)
    calls = [
        Call(X(2, 3, *size), X(4, 3, *window), X(4)),
        Call(X(2, *size), X(3, 2, *[1] * rank)),
        Call(X(1, 2, *size), X(3, 2, *window), X(3), stride=stride, padding=padding),
        Call(X(1, 2, *size), X(2, 2, *window), dilation=2, padding="same"),
        Call(X(2, 4, *size), X(6, 2, *window), X(6), groups=2, padding="valid"),
        Call(X(0, 2, *size), X(3, 2, *window), X(3)),
    ]
    bad = [
        *bad_options(image, filters),
        Bad(bn.ShapeError, Call(image, filters, dilation=3)),
        Bad(bn.ShapeError, Call(image, X(5, 2, *window), groups=2)),
        Bad(bn.ArgumentError, Call(image, filters, padding="full"), ["full"]),
        Bad(bn.ArgumentError, Call(image, filters, padding="same", stride=2)),
    ]
    return weighted_sum(f"conv{rank}d", calls, bad)


def transposed(rank):
    size, window, stride, padding = GEOMETRY[rank]
    size, extra = [n - 2 for n in size], tuple(step - 1 for step in stride)
    image, filters = X(1, 4, *[3] * rank), X(4, 6, *[3] * rank)
    calls = [
        Call(X(2, 3, *size), X(3, 4, *window), X(4)),
        Call(X(2, *size), X(2, 3, *[1] * rank), stride=2),
        Call(X(1, 2, *size), X(2, 3, *window), X(3), stride, 1, extra),
        Call(X(1, 2, *size), X(2, 2, *window), padding=padding, output_padding=1, dilation=2),
        Call(X(2, 4, *size), X(4, 3, *window), X(6), stride=2, groups=2),
        Call(X(0, 2, *size), X(2, 3, *window), X(3)),
    ]
    bad = [
        *bad_options(image, filters),
        Bad(bn.ShapeError, Call(image, filters, padding=3)),
        Bad(bn.ShapeError, Call(image, filters, groups=3)),
        Bad(bn.ArgumentError, Call(image, filters, stride=2, output_padding=2), ["output_padding"]),
        Bad(bn.ArgumentError, Call(image, filters, output_padding=-1), ["output_padding"]),
    ]
    return weighted_sum(f"conv_transpose{rank}d", calls, bad)


ROWS = [row(rank) for row in (convolution, transposed) for rank in GEOMETRY]
