"""The op table: one row for each public op, in one file for each family."""

import pytest

from ops.table import binary, creation, layers, linear_algebra, reductions, shapes, unary

ELEMENTWISE = [*unary.ROWS, *binary.ROWS]
TABLE = [
    *creation.ROWS,
    *ELEMENTWISE,
    *reductions.ROWS,
    *shapes.ROWS,
    *linear_algebra.ROWS,
    *layers.ROWS,
]
BY_NAME = {op.name: op for op in TABLE}


def each(rows):
    return pytest.mark.parametrize("op", rows, ids=str)
