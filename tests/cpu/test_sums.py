"""Sums and maxima in explicit vectors, at each width. Small whole numbers add exactly."""

import numpy as np
import pytest

import burnish as bn
from ops.arrays import FLOAT32, FLOAT64, rng_for, whole
from ops.compare import assert_equal, noting
from ops.layouts import contiguous, cropped, lay_out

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
