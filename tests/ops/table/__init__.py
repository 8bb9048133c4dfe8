"""The op table: one row for each public op, in one file for each family."""

import pytest

from ops.table import (
    arranging,
    binary,
    convolutions,
    creation,
    decompositions,
    fourier,
    layers,
    linear_algebra,
    ordering,
    products,
    reductions,
    shapes,
    statistics,
    unary,
    windows,
    writes,
)

ELEMENTWISE = [*unary.ROWS, *binary.ROWS]
TABLE = [
    *creation.ROWS,
    *ELEMENTWISE,
    *reductions.ROWS,
    *shapes.ROWS,
    *linear_algebra.ROWS,
    *decompositions.ROWS,
    *fourier.ROWS,
    *windows.ROWS,
    *layers.ROWS,
    *convolutions.ROWS,
    *arranging.ROWS,
    *ordering.ROWS,
    *products.ROWS,
    *statistics.ROWS,
    *writes.ROWS,
]
BY_NAME = {op.name: op for op in TABLE}


def each(rows):
    return pytest.mark.parametrize("op", rows, ids=str)
