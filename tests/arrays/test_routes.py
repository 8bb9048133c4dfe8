"""Array functions that choose a method by their sizes, on both sides of each choice."""

import itertools

import numpy as np
import pytest

import burnish as bn
from ops.compare import assert_equal, raises

pytestmark = pytest.mark.usefixtures("device")
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0]


def tied(*shape):
    rng = np.random.default_rng(0)
    return rng.choice(np.array([*range(-20, 20), *SPECIAL], np.float32), shape)


@pytest.mark.parametrize("count", [5, 3000])
def test_put_writes_few_or_many_elements_of_a_large_tensor(count):
    rng, expected = np.random.default_rng(0), tied(71, 3, 29)
    x = bn.asarray(expected.T.copy()).T
    indices, values = rng.integers(-x.size, x.size, count), rng.random(count, np.float32)
    bn.put(x, bn.asarray(indices), values)
    np.put(expected, indices, values)
    assert_equal(x, expected)
    with raises(bn.IndexOutOfRange, "put"):
        bn.put(x, np.full(count, x.size), 1)
        x.tolist()


@pytest.mark.parametrize("count", [2, 50])
def test_put_along_axis_writes_few_or_many_elements_of_a_large_tensor(count):
    rng, expected = np.random.default_rng(0), tied(71, 89)
    x = bn.asarray(expected.T.copy()).T
    indices, values = rng.integers(-89, 89, (71, count)), rng.random(count, np.float32)
    bn.put_along_axis(x, indices, values, -1)
    np.put_along_axis(expected, indices, values, -1)
    assert_equal(x, expected)


@pytest.mark.parametrize("count", [3, 16, 17])
@pytest.mark.parametrize("unit", [1, 1j], ids=["real", "complex"])
def test_isin_compares_with_few_values_and_searches_many(count, unit):
    x, wanted = tied(7, 31), np.array([np.nan, np.inf, -0.0, *range(1, count - 2)], np.float32)
    if unit == 1j:
        x, wanted = x + np.complex64(1j), wanted + np.complex64(1j)
    assert_equal(bn.isin(x, wanted), (x[..., None] == wanted).any(-1))


@pytest.mark.parametrize("k", [1, 4, 5, 50, 51])
def test_topk_selects_what_a_stable_sort_puts_first(k):
    x = tied(101, 3)
    order = np.argsort(x, 0, stable=True)[:k]
    values, indices = bn.topk(x, k, 0, largest=False)
    assert_equal(indices, order)
    assert_equal(values, np.take_along_axis(x, order, 0))


def test_every_diagonal_of_strided_matrices():
    array = tied(4, 2, 3)
    x = bn.asarray(array.T.copy()).T
    for offset, (first, second) in itertools.product(range(-5, 6), [(0, 2), (2, 1)]):
        assert_equal(bn.diagonal(x, offset, first, second), array.diagonal(offset, first, second))


@pytest.mark.parametrize("q", [0, 0.3, [0.1, 0.45], 0.5, [0.55, 0.9], 1, [0.2, 0.8]], ids=str)
def test_quantile_selects_what_a_stable_sort_puts_at_its_ranks(q):
    array = np.random.default_rng(0).integers(-9, 9, (101, 4)).astype(np.float32)
    array[5, 0], array[7, 1], array[9, 1] = np.nan, np.inf, -np.inf
    x, ranks = bn.asarray(array), np.rint(np.multiply(q, 100)).astype(int)
    expected = np.sort(array, 0)[ranks]
    expected[..., 0] = np.nan
    np.testing.assert_allclose(bn.quantile(x, q, axis=0).tolist(), expected, atol=1e-5)
    gradient = bn.grad(lambda x: bn.quantile(x, q).sum())(x[:, 2])
    wanted = np.isin(np.arange(101), np.argsort(array[:, 2], stable=True)[ranks])
    np.testing.assert_allclose(gradient.tolist(), wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("int8", -128, 127),
        ("int32", -400, 300),
        ("int32", -400, 9000),
        ("int64", -(2**63), -(2**63)),
        ("uint64", 2**63 - 200, 2**63 + 312),
    ],
)
def test_unique_counts_integers_of_a_narrow_range_and_sorts_others(dtype, low, high):
    array = np.random.default_rng(0).integers(low, high, (31, 29), dtype, endpoint=True)
    array[3, 4], array[5, 6] = low, high
    for pair in zip(bn.unique_all(bn.asarray(array).T), np.unique_all(array.T), strict=True):
        assert_equal(*pair)


@pytest.mark.parametrize(
    ("shift", "axis"), [((3, -2), (2, 0)), (1, (0, 1, 2)), ((4, 2, 1), (1, 2, 1)), ((3, 4), (0, 0))]
)
def test_roll_along_several_axes(shift, axis):
    array = tied(7, 5, 9)
    for each in (array, array[:0], array[..., :0]):
        assert_equal(bn.roll(bn.asarray(each.T.copy()).T, shift, axis), np.roll(each, shift, axis))


@pytest.mark.parametrize("widths", [2, ((0, 0), (1, 0), (0, 3)), ((0, 0), (0, 0), (1, 2))], ids=str)
def test_pad_with_one_value_along_one_axis_or_several(widths):
    array = tied(7, 5, 9)
    for each in (array, array[:, :0]):
        got = bn.pad(bn.asarray(each.T.copy()).T, widths, constant_values=-np.inf)
        assert_equal(got, np.pad(each, widths, constant_values=-np.inf))


@pytest.mark.parametrize("endpoint", [True, False])
def test_a_long_linspace_is_exact_at_its_ends(endpoint):
    start, stop = np.float32([0.1, -3e38]), np.float32([0.7, 3e38])
    got = np.float64(bn.linspace(bn.asarray(start), stop, 5003, endpoint=endpoint).tolist())
    expected = np.linspace(np.float64(start), stop, 5003, endpoint=endpoint)
    np.testing.assert_allclose(got / stop, expected / stop, atol=1e-6)
    assert (got[0] == start).all()
    assert (got[-1] == stop).all() == endpoint
