"""Gathers and scatters of whole rows, and scatters that threads share, against NumPy."""

import numpy as np
import pytest

import burnish as bn
from cpu.common import thread_count
from ops.arrays import BFLOAT16, BOOL, COMPLEX64, FLOAT32, FLOAT64, INT64, cast, ordinary, rng_for
from ops.compare import assert_equal, noting, raises
from ops.layouts import LAYOUTS, contiguous, flipped, lay_out, stepped, transposed
from ops.modes import in_both_modes

WIDTHS = [1, 4, 5, 16, 33, 2500]


def rows_of(rng, count, size):
    """Indices that repeat, of which half count from the end."""
    return rng.integers(-size, size, count)


@in_both_modes
@pytest.mark.parametrize("dtype", [BOOL, BFLOAT16, FLOAT32, INT64, COMPLEX64], ids=str)
def test_gathered_rows_of_each_width(dtype, run):
    rng = rng_for("gather", dtype)
    for width in WIDTHS:
        table = ordinary(rng, (37, width), dtype)
        for shape in (1,), (3,), (131,), (5, 7):
            rows = rows_of(rng, shape, 37)
            with noting(width, shape):
                assert_equal(run(lambda x, i: x[i], table, rows), table[rows])


@in_both_modes
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gathers_along_each_axis_of_a_strided_table(layout, run):
    rng = rng_for("strided gather")
    array, table = lay_out(layout, ordinary(rng, (11, 9, 21), FLOAT32))
    for axis in range(3):
        for of_indices in contiguous, flipped, stepped:
            rows, indices = lay_out(of_indices, rows_of(rng, 67, array.shape[axis]))
            with noting(axis, of_indices.__name__):
                taken = run(lambda x, i, axis=axis: bn.take(x, i, axis), table, indices)
                assert_equal(taken, array.take(rows, axis))


def test_gathered_rows_within_a_fused_loop():
    rng = rng_for("edges")
    nodes, (first, second) = rng.integers(-9, 9, (301, 37)), rows_of(rng, (2, 4001), 301)

    def messages(x, i, j):
        products = x[i] * x[j]
        return products - x[j[::-1]], products.sum(0), (x[i] + 1).sum(1), x[abs(i) // 2]

    results = bn.jit(messages)(nodes, first, second)
    for result, expected in zip(results, messages(nodes, first, second), strict=True):
        assert_equal(result, expected)


@in_both_modes
@pytest.mark.parametrize("bad", [37, -38, 2**62, -(2**63)])
def test_a_bad_row_is_refused_wherever_it_is(bad, run):
    table, values = np.ones((37, 48), FLOAT32), np.ones((3001, 48), FLOAT32)
    calls = [
        lambda x, i, v: x[i],
        lambda x, i, v: x.at[i].add(v),
        lambda x, i, v: x.at[i].set(v),
    ]
    for place in 0, 1500, 3000:
        rows = rows_of(rng_for("bad"), 3001, 37)
        rows[place] = bad
        for at, call in enumerate(calls):
            with thread_count(3), noting(place, at), raises(IndexError, mentions=[str(bad)]):
                run(call, table, rows, values)


@in_both_modes
def test_a_write_with_a_bad_index_changes_nothing(run):
    rng = rng_for("unchanged")
    before = ordinary(rng, (301, 400), FLOAT32)
    rows, columns = rows_of(rng, 301, 301), rows_of(rng, before.shape, 400)
    rows[-1] = columns[-1, -1] = 999
    state = bn.asarray(before) * 1

    def by_rows(rows, values):
        state[rows] = values

    def within_rows(columns, values):
        bn.put_along_axis(state, columns, values, 1)

    for write, indices in (by_rows, rows), (within_rows, columns):
        with thread_count(3), raises(IndexError, mentions=["999"]):
            run(write, indices, before + 1)
        assert_equal(state, before)


def check_scatters(run, array, key, values, tensors):
    """The floats are arbitrary, so the sums show any other order than that of the indices."""
    added, written = array.copy(), array.copy()
    np.add.at(added, key(tensors[1].numpy()), values)
    written[key(tensors[1].numpy())] = values
    for count in 1, 2, 5:
        with thread_count(count), noting(count):
            assert_equal(run(lambda x, i, v: x.at[key(i)].add(v), *tensors), added)
            assert_equal(run(lambda x, i, v: x.at[key(i)].set(v), *tensors), written)


@in_both_modes
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64, INT64], ids=str)
@pytest.mark.parametrize("shape", [(3, 15), (3, 16), (101, 33), (1, 70), (17, 3, 7)], ids=str)
def test_repeated_rows_are_written_in_order_by_any_number_of_threads(shape, dtype, run):
    rng = rng_for("scatter", shape)
    array, values = (ordinary(rng, (n, *shape[1:]), dtype) for n in (shape[0], 4001))
    tensors = [bn.asarray(it) for it in (array, rows_of(rng, 4001, shape[0]), values)]
    check_scatters(run, array, lambda rows: rows, values, tensors)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_scatters_of_strided_values_along_each_axis(axis, layout):
    rng, shape = rng_for("strided scatter", axis), [13, 18, 19]
    array, table = lay_out(transposed if axis == 1 else contiguous, ordinary(rng, shape, FLOAT32))
    rows, shape[axis] = bn.asarray(rows_of(rng, 301, shape[axis])), 301
    values, tensor = lay_out(layout, ordinary(rng, shape, FLOAT32))
    check_scatters(
        lambda function, *tensors: function(*tensors),
        array,
        lambda rows: (*[slice(None)] * axis, rows),
        values,
        [table, rows, tensor],
    )


@in_both_modes
@pytest.mark.parametrize("layout", [contiguous, transposed])
@pytest.mark.parametrize("axis", [0, 1])
def test_the_gradient_of_an_index_for_each_element(axis, layout, run):
    rng = rng_for("along", axis)
    indices, tensor = lay_out(layout, rng.integers(0, 23, (263, 257)))
    cotangent, cotangent_tensor = lay_out(layout, ordinary(rng, indices.shape, FLOAT32))
    key, shape = list(np.indices(indices.shape)), list(indices.shape)
    key[axis], shape[axis] = indices, 23
    expected = np.zeros(shape, FLOAT32)
    np.add.at(expected, tuple(key), cotangent)

    def gradient(x, indices, cotangent):
        return bn.vjp(lambda x: bn.take_along_axis(x, indices, axis), x)[1](cotangent)[0]

    for count in 1, 3:
        with thread_count(count), noting(count):
            assert_equal(run(gradient, expected, tensor, cotangent_tensor), expected)


def test_special_values_stay_in_their_own_rows():
    values, rows = np.ones((4001, 32), FLOAT32), np.arange(4001) % 7
    values[[7, 15, 22], [0, 31, 31]] = np.nan, np.inf, -np.inf
    expected = np.zeros((8, 32), FLOAT32)
    with np.errstate(invalid="ignore"):
        np.add.at(expected, rows, values)
    with thread_count(3):
        assert_equal(bn.zeros((8, 32)).at[rows].add(values), cast(expected, FLOAT32))
