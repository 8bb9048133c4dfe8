"""Reductions over every subset of axes and every layout, with long and short rows."""

import itertools

import numpy as np
import pytest

import burnish as bn
from ops.arrays import BOOL, FLOAT32, FLOAT64, HALVES, INT32, epsilon, rng_for, whole
from ops.compare import assert_equal, assert_within, noting
from ops.layouts import LAYOUTS, contiguous, lay_out, transposed
from ops.modes import MODES, in_both_modes
from ops.row import Call, X
from ops.sampling import cases, some
from ops.table import BY_NAME, each, reductions

SMALL = [(5, 7), (3, 1, 18), (2, 3, 4, 5), (17, 2, 65)]
LARGE = [(3, 50_001), (50_001, 3), (389, 401), (2, 9000, 9), (37, 65, 67), (16, 33, 17, 17)]


def axis_subsets(rank):
    sizes = range(1, rank + 1)
    return [axes for size in sizes for axes in itertools.combinations(range(rank), size)]


def axis_arguments(op, rank):
    return [None, *range(rank)] if op.name.startswith("arg") else axis_subsets(rank)


def check_reductions(op, shape, dtype, layouts):
    rng = rng_for(op.name, shape)
    drawn = op.sized(1).operands[0].values(rng, shape, dtype)
    for layout in some(layouts, 1):
        array, tensor = lay_out(layout, drawn)
        for axis in some(axis_arguments(op, len(shape)), 2):
            call = Call(X(*shape), axis=axis, keepdims=bool(rng.integers(2)))
            run = MODES[rng.integers(2)]
            with noting(call, dtype, layout.__name__, run.__name__):
                op.check(run(op.bind(call, dtype), tensor), call, [array], dtype)


@each(reductions.ROWS)
def test_every_axis_subset_in_every_layout(op):
    for shape, dtype in cases(SMALL, (FLOAT32, INT32)):
        check_reductions(op, shape, dtype, LAYOUTS)


@each([BY_NAME[name] for name in ("sum", "var", "max", "argmin")])
@pytest.mark.parametrize("shape", LARGE, ids=str)
def test_large_reductions(op, shape):
    check_reductions(op, shape, FLOAT32, (contiguous, transposed))


@pytest.mark.parametrize("shape", LARGE, ids=str)
def test_large_sums_count_each_element_once(shape):
    """Whole numbers add exactly, so one element missed or counted twice cannot hide."""
    for dtype, layout in some(zip(itertools.cycle((FLOAT32, INT32, FLOAT64)), LAYOUTS), 3):
        array, tensor = lay_out(layout, whole(1, 9)(rng_for(shape), shape, dtype))
        for axes in some(axis_subsets(len(shape)), 3):
            with noting(dtype, layout.__name__, axes):
                assert_equal(tensor.sum(axes), array.sum(axes))


@in_both_modes
@pytest.mark.parametrize("n", [2, 17, 65, 513, 4097, 140_001])
def test_a_single_deciding_element_is_found_wherever_it_is(n, run):
    def search(x, flags):
        return x.max(), x.argmax(), (-x).min(), (-x).argmin(), flags.any(), (~flags).all()

    for place in {0, 1, n // 3, n // 2, n - 2, n - 1}:
        for needle in (5, np.nan):
            array = np.ones(n, FLOAT32)
            array[place] = needle
            found = [result.item() for result in run(search, array, array != 1)]
            np.testing.assert_array_equal(found, [needle, place, -needle, place, True, False])


@in_both_modes
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", [BOOL, *HALVES], ids=str)
def test_narrow_types_accumulate_in_wider_ones(dtype, axis, run):
    ones = np.ones((4096, 3) if axis == 0 else (3, 4096), dtype)
    total, mean = run(lambda x: (x.sum(axis), x.mean(axis)), ones)
    assert total.tolist() == [4096] * 3
    assert mean.tolist() == [1] * 3


@in_both_modes
@pytest.mark.parametrize("half", HALVES, ids=str)
def test_the_mean_of_halves_survives_a_sum_that_would_overflow(half, run):
    assert_equal(run(bn.mean, np.full(513, 32768, half)), 32768, half)


@in_both_modes
@pytest.mark.parametrize(("shape", "axis"), [((2**21,), 0), ((2, 2**20), 1), ((2**20, 2), 0)])
def test_long_float32_sums_do_not_drift(shape, axis, run):
    """A running sum of a million tenths is 1% off. Blocks of 1,000 would leave 1e-5."""
    tenths = np.full(shape, 0.1, FLOAT32)
    exact = tenths.sum(axis, FLOAT64)
    bound = np.sqrt(shape[axis]) / 4 * epsilon(FLOAT32) * exact
    assert_within(run(lambda x: x.sum(axis), tenths), exact, FLOAT32, bound)


@each([BY_NAME["softmax"], BY_NAME["log_softmax"]])
@pytest.mark.parametrize("shape", [(33, 10), (9, 700), (3, 50_001), (20_001, 3), (7, 33, 130)])
def test_reductions_that_are_broadcast_back(op, shape):
    drawn = X(*shape).draw(rng_for(shape), FLOAT32)
    for dim, layout in cases(range(len(shape)), (contiguous, transposed)):
        (array, tensor), call = lay_out(layout, drawn), Call(X(*shape), dim=dim)
        with noting(call, layout.__name__):
            op.check(op.function(tensor, dim=dim), call, [array], FLOAT32)
