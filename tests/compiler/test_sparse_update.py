"""Plain gradient descent on a table, which touches only the rows that were looked up."""

import numpy as np
import pytest

import burnish as bn
from burnish import nn
from ops.arrays import FLOAT32, FLOAT64, rng_for, whole
from ops.compare import assert_equal, raises
from plans import Plan

ROWS, WIDTH = 1001, 19
FIRST, SECOND = np.array([[3, 1000, 3], [7, 3, 0]]), np.array([7, 7, 500])


class Training:
    """The entries are whole and the rate is a power of two, so each step is exact."""

    def __init__(self, dtype=FLOAT32, **options):
        self.array = whole(-9, 9)(rng_for(), (ROWS, WIDTH), dtype)
        self.table = nn.Embedding(ROWS, WIDTH).to(dtype)
        self.table.weight.assign(self.array)
        self.optimizer = bn.optim.SGD(self.table, lr=0.25, **options)

    def step(self, *lookups):
        self.step_with_gradients(*lookups)

    def step_with_gradients(self, *lookups):
        def loss(table):
            return sum((table(rows) ** 2).sum() for rows in lookups) / 2

        gradients = bn.grad(loss)(self.table)
        self.optimizer.update(gradients)
        return gradients

    def gradient(self, *lookups):
        gradient = np.zeros_like(self.array)
        for rows in lookups:
            np.add.at(gradient, rows, self.array[rows])
        return gradient

    def check(self, step, *lookups):
        for _ in range(4):
            step(*lookups)
            self.array -= 0.25 * self.gradient(*lookups)
            assert_equal(self.table.weight, self.array)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_repeated_rows_take_no_memory_for_the_gradient(dtype):
    training = Training(dtype)
    assert Plan(training.step, FIRST).bytes < training.array.nbytes / 10
    training.check(bn.jit(training.step), FIRST)


def test_two_lookups_of_one_table():
    training = Training()
    training.check(bn.jit(training.step), FIRST, SECOND)


def test_more_lookups_than_rows():
    training = Training()
    training.check(bn.jit(training.step), np.arange(1500) % ROWS)


def test_the_gradient_is_also_returned():
    training = Training()
    expected, step = training.gradient(FIRST), bn.jit(training.step_with_gradients)
    assert_equal(bn.tree.leaves(step(FIRST))[0], expected)
    training.array -= 0.25 * expected
    training.check(step, FIRST)


def test_the_old_table_is_still_read_and_held():
    training = Training()
    before, snapshot = training.array.copy(), training.table.weight.copy()

    @bn.jit
    def step(rows):
        old = training.table.weight.copy()
        training.step(rows)
        return training.table.weight[rows] - old[rows]

    assert_equal(step(FIRST), -0.25 * training.gradient(FIRST)[FIRST])
    assert_equal(snapshot, before)


def test_weight_decay_reaches_every_row():
    training = Training(weight_decay=2.0)
    bn.jit(training.step)(FIRST)
    assert_equal(training.table.weight, training.array / 2 - 0.25 * training.gradient(FIRST))


@pytest.mark.parametrize("at", [0, 1])
def test_a_bad_row_leaves_the_table_whole(at):
    training = Training()
    step, lookups = bn.jit(training.step), [FIRST, SECOND]
    training.check(step, *lookups)
    lookups[at] = lookups[at].copy()
    lookups[at].flat[-1] = ROWS
    with raises(IndexError, mentions=[str(ROWS)]):
        step(*lookups)
    assert_equal(training.table.weight, training.array)
    training.check(step, FIRST, SECOND)


@pytest.mark.parametrize("rate", [0.5, 0, -3])
def test_an_update_by_hand_with_a_finite_rate_is_that_of_eager_code(rate):
    def updated(table, rows, values, rate):
        return table - rate * bn.zeros_like(table).at[rows].add(values)

    arrays = (
        np.ones((9, 2), FLOAT32),
        np.array([1, -1, 1]),
        np.ones((3, 2), FLOAT32),
        FLOAT32.type(rate),
    )
    tensors = [bn.asarray(x) for x in arrays]
    assert_equal(bn.jit(updated)(*tensors), updated(*tensors).numpy())
    assert_equal(tensors[0], arrays[0])


@pytest.mark.parametrize("rate", [np.inf, np.nan])
def test_a_rate_that_would_reach_every_row_is_refused(rate):
    table = bn.ones((9, 2))

    @bn.jit
    def update(rate):
        table.assign(table - rate * bn.zeros_like(table).at[bn.asarray([1])].add(table[:1]))

    with raises(ValueError, mentions=["infinite or NaN"]):
        update(bn.asarray(rate, bn.float32))
    assert_equal(table, np.ones((9, 2), FLOAT32))
