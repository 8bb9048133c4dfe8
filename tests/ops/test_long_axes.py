"""Sorts, running totals and scatters, on both sides of each length at which a GPU changes path.

The entries are small whole numbers, so keys tie, and sums are exact in any order.
"""

import numpy as np
import pytest

import burnish as bn
from ops.arrays import (
    COMPLEX64,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT32,
    INT64,
    REALS,
    cast,
    rng_for,
    special_values,
    whole,
    widen,
)
from ops.compare import assert_equal, noting, raises
from ops.layouts import LAYOUTS, lay_out
from ops.modes import MODES, in_both_modes
from ops.sampling import cases, some
from ops.table.ordering import argsort

LENGTHS = [n + step for n in (32, 64, 256, 4096, 16_384, 65_536) for step in (-1, 0, 1)]
each_length = pytest.mark.parametrize("n", LENGTHS)


def geometries(n):
    """Shapes with `n` along an axis: alone, innermost, outermost and in the middle."""
    return [((n,), 0), ((3, n), 1), ((n, 3), 0), ((2, n, 2), 1)]


@each_length
def test_sorting_is_stable(n):
    for (shape, axis), dtype, descending in cases(geometries(n), (FLOAT32, INT64), (False, True)):
        rng = rng_for(shape, dtype)
        x = whole(-(n // 8), n // 8)(rng, shape, dtype)
        if dtype in FLOATS:
            x[rng.random(shape) < 0.1] = np.nan
        order = argsort(x, axis, descending)
        with noting(shape, dtype, descending):
            assert_equal(bn.argsort(x, axis, descending=descending), order)
            assert_equal(
                bn.sort(x, axis, descending=descending), np.take_along_axis(x, order, axis)
            )


@pytest.mark.parametrize("n", [31, 100, 5000])
def test_sorting_runs_that_are_in_order_already(n):
    ramp = np.arange(n, dtype=INT32)
    for x in (ramp, ramp[::-1], 0 * ramp, np.minimum(ramp, n - ramp), ramp % 32, ramp << 18):
        assert_equal(bn.argsort(x), np.argsort(x, kind="stable"))


@pytest.mark.parametrize("dtype", REALS, ids=str)
def test_special_values_are_ordered_and_found(dtype):
    values = special_values(dtype)
    values = np.concatenate([values, -values]) if dtype in FLOATS else values
    for n, descending in cases((30, 3000), (False, True), keep=1):
        x = rng_for(dtype, n).choice(values, n)
        order = argsort(widen(x), descending=descending)
        assert_equal(bn.argsort(x, descending=descending), order)
        assert_equal(bn.sort(x, descending=descending), x[order], signed_zeros=True)
    ordered = values[argsort(widen(values))]
    for side in some(("left", "right"), 1):
        expected = np.searchsorted(widen(ordered), widen(values), side)
        assert_equal(bn.searchsorted(ordered, values, side), expected)


@each_length
def test_running_totals(n):
    for (shape, axis), dtype in cases(geometries(n), (FLOAT32, FLOAT64, INT64)):
        rng = rng_for(shape, dtype)
        terms = whole(-9, 9)(rng, shape, dtype)
        # Twos and halves take turns, and an odd factor never makes a wrapping product vanish.
        turns = np.where(np.indices(shape)[axis] % 2, 0.5, 2)
        factors = cast(rng.choice([-1, 1], shape) * (turns if dtype in FLOATS else 3), dtype)
        with noting(shape, dtype):
            assert_equal(bn.cumulative_sum(terms, axis=axis), np.cumsum(terms, axis))
            assert_equal(bn.cumulative_prod(factors, axis=axis), np.cumprod(factors, axis))


@each_length
def test_nan_spoils_a_running_total_from_its_place_on_and_no_other_line(n):
    for (shape, axis), place in cases(geometries(n)[1:], (0, n // 2, n - 1)):
        x = np.ones(shape, FLOAT32)
        np.moveaxis(x, axis, 0)[place, 0] = np.nan
        with noting(shape, place):
            assert_equal(bn.cumulative_sum(x, axis=axis), np.cumsum(x, axis))
            assert_equal(bn.cumulative_prod(x, axis=axis), np.cumprod(x, axis))


def scattered(x, key, values, adds):
    x = x.copy()
    if adds:
        np.add.at(x, key, values)
    else:
        x[key] = values
    return x


def scatter(x, key, values, adds):
    return x.at[key].add(values) if adds else x.at[key].set(values)


@each_length
@pytest.mark.parametrize("adds", [False, True], ids=["put", "add"])
def test_scattering_to_repeated_indices(n, adds):
    for (shape, axis), size, dtype in cases(geometries(n), (1, 7, n), (FLOAT32, INT64)):
        rng = rng_for(shape, size, dtype)
        x = whole(-9, 9)(rng, (*shape[:axis], size, *shape[axis + 1 :]), dtype)
        key = (*[slice(None)] * axis, rng.integers(-size, size, n))
        values = whole(-99, 99)(rng, shape, dtype)
        if dtype in FLOATS and size > 1:
            values.flat[rng.integers(values.size)] = np.nan
        with noting(shape, size, dtype):
            assert_equal(scatter(bn.asarray(x), key, values, adds), scattered(x, key, values, adds))


@pytest.mark.parametrize("dtype", [*REALS, COMPLEX64], ids=str)
def test_scattering_each_dtype_beside_untouched_neighbours(dtype):
    for n, adds, run in cases((64, 65), (False, True), MODES, keep=2):
        rng = rng_for(dtype, n)
        x, values = (whole(-2, 2)(rng, length, dtype) for length in (41, n))
        indices = 2 * rng.integers(0, 20, n)
        with noting(n, adds, run.__name__):
            result = run(lambda *args, adds=adds: scatter(*args, adds), x, indices, values)
            assert_equal(result, scattered(x, indices, values, adds))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_many_writes_in_place_through_strides(layout):
    rng = rng_for(layout.__name__)
    array, tensor = lay_out(layout, np.zeros((5, 6, 7), FLOAT32))
    key = (rng.integers(-5, 5, 300), slice(None, None, -2), rng.integers(0, 7, 300))
    array[key] = tensor[key] = whole(1, 999)(rng, (300, 3), FLOAT32)
    assert_equal(tensor, array)


@in_both_modes
@pytest.mark.parametrize("adds", [False, True], ids=["put", "add"])
@pytest.mark.parametrize("n", [64, 65, 5000])
def test_one_bad_index_among_many_is_reported(n, adds, run):
    indices = np.arange(n) % 9
    indices[n // 2] = 2**40
    with raises(bn.IndexOutOfRange, mentions=[str(2**40)]):
        run(lambda *args: scatter(*args, adds), np.zeros(9, FLOAT32), indices, np.ones(n, FLOAT32))
