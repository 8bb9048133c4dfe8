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
