"""Sums and maxima in explicit vectors, at each width. Small whole numbers add exactly."""

import itertools

import numpy as np
import pytest

import burnish as bn
from ops.arrays import FLOAT32, FLOAT64, rng_for, whole
from ops.compare import assert_close, assert_equal, noting
from ops.layouts import contiguous, cropped, lay_out, transposed
from ops.modes import compiled

pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
in_both_floats = pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
WIDTHS = [*range(1, 131), 255, 257, 1031]


@pytest.mark.parametrize("layout", [contiguous, cropped])
@pytest.mark.parametrize("height", [1, 3, 4, 37])
@in_both_floats
def test_each_element_counts_once(dtype, height, layout):
    rng = rng_for(height)
    for width in WIDTHS:
        # All are negative, so a lane of zeros would be the largest.
        array, x = lay_out(layout, whole(-99, -1)(rng, (height, width), dtype))
        for axis in 0, 1, None:
            with noting(width, axis):
                assert_equal(x.sum(axis), array.sum(axis))
                assert_equal(x.max(axis), array.max(axis))


@pytest.mark.parametrize("needle", [np.nan, np.inf, -np.inf, 5])
@in_both_floats
def test_one_value_in_any_lane_decides_its_own_row_and_column(dtype, needle):
    for width in WIDTHS[:-1]:
        array = np.full((width + 1, width), -1, dtype)
        np.fill_diagonal(array, needle)
        with noting(width):
            assert_equal(bn.max(array, 1), array.max(1))
            assert_equal(bn.sum(array, 1), array.sum(1))
            assert_equal(bn.sum(array.T.copy(), 0), array.sum(1))


@pytest.mark.parametrize("layout", [contiguous, cropped, transposed])
@in_both_floats
def test_short_rows_of_a_tall_matrix(dtype, layout):
    def program(x, y):
        centred = x * y[:, None] - x.max(1, keepdims=True)
        return centred, centred.sum(1), centred.min(1), x.argmax(1), (x * x).sum(0), x + x[::-1]

    for height, width in itertools.product([32, 1037], range(2, 17)):
        rng = rng_for(height, width)
        array, x = lay_out(layout, whole(-9, 9)(rng, (height, width), dtype))
        y = whole(-9, 9)(rng, (height,), dtype)
        for result, expected in zip(compiled(program, x, y), program(array, y), strict=True):
            with noting(height, width):
                assert_equal(result, expected)


@pytest.mark.parametrize("shape", [(301, 3, 13), (2, 157, 5, 2), (70, 2, 3, 7)], ids=str)
def test_a_long_axis_outside_several_short_ones(shape):
    def program(x, y, rows):
        scaled = x[rows] * y[:, None] + x[..., :1, :]
        return scaled, scaled.sum(-1), (x * y[:, None]).sum((0, -1)), (x - y[:, None]).max(-2)

    rng = rng_for(shape)
    x, y = (whole(-9, 9)(rng, s, FLOAT32) for s in (shape, (shape[0], *shape[2:])))
    rows = rng.permutation(shape[0])
    for result, expected in zip(compiled(program, x, y, rows), program(x, y, rows), strict=True):
        assert_equal(result, expected)


@pytest.mark.parametrize("height", [1, 5])
@in_both_floats
def test_sums_of_products(dtype, height):
    def program(x, y):
        wide = x.astype(FLOAT64)
        return (x * y).sum(1), (x * x).sum(), (wide * wide).sum(1), x * y

    for width in [*WIDTHS[::7], 1031, 9001]:
        x, y = whole(-9, 9)(rng_for(width), (2, height, width), dtype)
        x[0, -1] = np.inf if width == 1031 else x[0, -1]
        for result, expected in zip(compiled(program, x, y), program(x, y), strict=True):
            with noting(width):
                assert_equal(result, expected)


def test_a_norm_whose_squares_float32_cannot_hold():
    for size in 1e-30, 1e30:
        x = np.full((3, 100), size, FLOAT32)
        assert_close(bn.linalg.norm(x, axis=1), np.full(3, 10 * float(x[0, 0])), FLOAT32, 1)
