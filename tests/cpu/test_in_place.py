"""Arithmetic and assignment in a tensor's own memory, which nothing else may notice."""

import operator

import numpy as np
import pytest

import burnish as bn
from ops.arrays import FLOAT32, FLOAT64, HALVES, rng_for, whole
from ops.compare import assert_equal
from ops.layouts import LAYOUTS, lay_out

SHAPE = (131, 257)
UPDATES = [operator.iadd, operator.isub, operator.imul, operator.itruediv]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64, *HALVES], ids=str)
def test_each_operator_with_a_tensor_and_with_a_number(dtype, layout):
    rng = rng_for(layout.__name__)
    (expected, x), (other, y) = (lay_out(layout, whole(1, 7)(rng, SHAPE, dtype)) for _ in range(2))
    for update in UPDATES:
        update(update(x, y), 2)
        update(update(expected, other), np.array(2, dtype))
        assert_equal(x, expected)
    assert_equal(y, other)


def test_no_new_memory_is_taken():
    x, y = bn.ones((1 << 11, 1 << 11)), bn.ones((1 << 11, 1 << 11))
    bn.empty_cache()
    before = bn.memory_stats()["reserved"]
    x += y
    assert bn.memory_stats()["reserved"] - before < x.size
    assert x.sum().item() == 2 * x.size


def test_what_shares_the_memory_keeps_its_values():
    x = bn.ones(SHAPE)
    for share in bn.Tensor.copy, bn.Tensor.numpy, operator.itemgetter(slice(3)):
        before, shared = x[0, 0].item(), share(x)
        x += x
        x *= 3
        assert (shared == before).all() and (x == 6 * before).all()


def test_a_gradient_sees_the_values_from_before():
    def loss(w):
        scale = bn.full(SHAPE, 2.0)
        y = w * scale
        scale += 1.0
        y *= scale
        return y.sum()

    assert (bn.grad(loss)(bn.ones(SHAPE)) == 6).all()


def test_a_packed_weight_follows_an_update():
    x, w = bn.ones((64, SHAPE[1])), bn.ones(SHAPE)
    for turn in range(1, 4):
        for _ in range(8):
            assert (x @ w.T == turn * SHAPE[1]).all()
        w += 1


def test_one_kernel_serves_each_row_and_each_source():
    source = np.arange(60, dtype=FLOAT32).reshape(10, 6)
    x, given = bn.zeros((10, 6)), bn.asarray(source)
    for row in range(10):
        x[row] = given[9 - row]
    assert_equal(x, source[::-1])
