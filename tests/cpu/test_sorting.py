"""Long rows, which are sorted by their leading bits, and the first few, which are only selected."""

import numpy as np
import pytest

import burnish as bn
from cpu.common import thread_count
from ops.arrays import (
    BFLOAT16,
    FLOAT32,
    FLOAT64,
    INT64,
    REALS,
    cast,
    rng_for,
    special_values,
    widen,
)
from ops.compare import assert_equal, noting
from ops.layouts import STRIDED, lay_out
from ops.modes import compiled, in_both_modes


def order(array, axis=-1, descending=False):
    """Of equal elements the first comes first, and NaN is the largest."""
    ranks = np.unique(widen(array), return_inverse=True)[1].reshape(array.shape)
    return np.argsort(-ranks if descending else ranks, axis, kind="stable")


def hard_rows(size, dtype):
    rng = rng_for(size)
    rising = np.arange(size) - size // 2
    rows = [rng.permutation(rising), rising, -rising, rising // 7, -rising // 19, abs(rising)]
    rows += [rng.integers(0, 3, size), rng.random(size) < 0.02, 0 * rising]
    return np.stack([*cast(rows, dtype), *rng.choice(special_values(dtype), (2, size))])


def check_topk(run, array, tensor, k, axis=-1):
    for largest in True, False:
        with noting(array.shape, k, axis, largest):
            values, indices = run(lambda x, it=largest: bn.topk(x, k, axis, largest=it), tensor)
            expected = order(array, axis, largest).take(range(k), axis)
            assert_equal(indices, expected)
            assert_equal(values, np.take_along_axis(array, expected, axis), signed_zeros=True)


@in_both_modes
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32, FLOAT64, np.dtype("uint8"), INT64], ids=str)
def test_topk_of_ties_special_values_and_ordered_rows(dtype, run):
    for size, counts in (
        (2, [1]),
        (11, [1, 4, 5, 6]),
        (37, [2, 5, 9, 18]),
        (1001, [1, 3, 5, 50, 500]),
    ):
        array = hard_rows(size, dtype)
        for k in counts:
            check_topk(run, array, array, k)


@pytest.mark.parametrize("layout", STRIDED)
def test_topk_along_each_axis_of_a_strided_tensor(layout):
    array, tensor = lay_out(layout, cast(rng_for("axes").integers(0, 9, (13, 35, 21)), FLOAT32))
    for axis, k in enumerate([2, 7, 5]):
        check_topk(compiled, array, tensor, k, axis)


@pytest.mark.parametrize("count", [1, 3])
def test_rows_that_threads_share(count):
    array = np.tile(hard_rows(1001, FLOAT32), (5, 1))
    with thread_count(count):
        for k in 2, 20:
            check_topk(compiled, array, array, k)


SLICES = [np.s_[:, :3], np.s_[:, 2:9], np.s_[1::2, 4], np.s_[:, 8:0:-1], np.s_[:, :20:3]]
SLICES += [np.s_[:3], np.s_[:, -3:], np.s_[:, :0], np.s_[::-1, 49:50]]


@pytest.mark.parametrize("key", SLICES, ids=str)
def test_slices_of_an_order_beside_its_other_readers(key):
    array = hard_rows(101, FLOAT32)
    expected = order(array)
    assert_equal(compiled(lambda x: bn.argsort(x)[key], array), expected[key])
    assert_equal(compiled(lambda x: bn.sort(x)[key], array), np.sort(array)[key])

    def readers(x):
        positions = bn.argsort(x)
        return positions[key], positions[:, :2], positions

    wanted = expected[key], expected[:, :2], expected
    for result, exact in zip(compiled(readers, array), wanted, strict=True):
        assert_equal(result, exact)


def test_topk_under_vmap_and_its_gradient():
    array = hard_rows(101, FLOAT64)[:-2]
    expected = np.zeros_like(array)
    np.put_along_axis(expected, order(array, descending=True)[:, :6], np.arange(6.0), -1)
    weighted = bn.grad(lambda row: (bn.topk(row, 6).values * bn.arange(6)).sum())
    assert_equal(compiled(bn.vmap(weighted), array), expected)


@pytest.mark.parametrize("dtype", REALS, ids=str)
def test_long_rows_are_sorted_stably(dtype):
    for size in 256, 257, 1031:
        array = hard_rows(size, dtype)
        for descending in False, True:
            with noting(size, descending):
                assert_equal(bn.argsort(array, descending=descending), order(array, -1, descending))
    assert_equal(bn.sort(array), np.take_along_axis(array, order(array), -1), signed_zeros=True)
    assert_equal(bn.argsort(array.T, 0), order(array.T, 0))


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64, INT64], ids=str)
def test_one_long_row_of_skewed_keys_that_threads_share(dtype):
    rng, size = rng_for("skewed"), 20_011
    small, high = rng.integers(0, 50, size), 2.0**62
    rows = [
        rng.normal(size=size) * 1e6,
        np.exp2(rng.uniform(0, 62, size)),
        np.where(rng.random(size) < 0.001, high, small),
        np.where(rng.random(size) < 0.5, -high, 2**20 + small),
    ]
    for at, row in enumerate(cast(rows, dtype)):
        for count in 1, 3:
            with thread_count(count), noting(at, count):
                assert_equal(bn.argsort(row), order(row))
                check_topk(compiled, row, row, 700)


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 1])
@pytest.mark.parametrize("shape", [(1,), (7,), (70_001,), (67, 131), (5, 1, 33, 9)], ids=str)
def test_nonzero(shape, share):
    rng = rng_for(shape)
    values = cast(rng.choice([np.nan, 1, -1e-40], shape), FLOAT32)
    array = np.where(rng.random(shape) < share, values, np.float32(-0.0))
    for layout in STRIDED[0], STRIDED[4]:
        for given, tensor in lay_out(layout, array), (array != 0, bn.asarray(array != 0)):
            for found, expected in zip(bn.nonzero(tensor), np.nonzero(given), strict=True):
                assert_equal(found, expected)
