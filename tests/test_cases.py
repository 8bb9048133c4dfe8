"""Kinds of input that broke other tensor libraries: on every device, eager and compiled."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import burnish as bn
from ops.arrays import FLOAT32, FLOAT64, FLOATS, INT64, epsilon
from ops.compare import assert_close, assert_equal, assert_within, raises
from ops.modes import everywhere
from ops.sampling import thinned

F = bn.nn.functional
nan, inf = np.nan, np.inf

at_each_size = pytest.mark.parametrize("n", [3, 64, 513])
eager_and_jit = pytest.mark.parametrize("transform", [lambda f: f, bn.jit], ids=["eager", "jit"])


def floats(values):
    return np.array(values, FLOAT32)


def ones(*shape):
    return np.ones(shape, FLOAT32)


def ints(values, dtype=INT64):
    return np.array(values, dtype)


# Each is a function, its operands and its result, all repeated to the size under test.
ELEMENTWISE = {
    "relu keeps nan": (bn.relu, [floats([nan, -1, 2])], floats([nan, 0, 2])),
    "maximum keeps nan": (bn.maximum, [floats([nan, 1]), floats([1, nan])], floats([nan, nan])),
    "clip keeps nan": (lambda x: x.clip(0, 1), [floats([nan, 5, -5])], floats([nan, 1, 0])),
    "nan is not itself": (lambda x: x == x, [floats([nan, 1, inf])], [False, True, True]),
    "nan is not ordered": (lambda x: ~(x < 1), [floats([nan, 0, 2])], [True, False, True]),
    "x - x is not zero": (lambda x: x - x, [floats([nan, inf, 1])], floats([nan, nan, 0])),
    "x / x is not one": (lambda x: x / x, [floats([0, inf, 2])], floats([nan, nan, 1])),
    "where drops nan": (lambda x: bn.where(x > 0, x, 0), [floats([nan, 2])], floats([0, 2])),
    "tanh saturates": (bn.tanh, [floats([44, 50, -1e30])], floats([1, 1, -1])),
    "sigmoid saturates": (bn.sigmoid, [floats([200, -200, -inf])], floats([1, 0, 0])),
    "exp leaves the range": (bn.exp, [floats([89, -200, -inf])], floats([inf, 0, 0])),
    "log at its edge": (bn.log, [floats([0, -1, inf])], floats([-inf, nan, inf])),
    "log1p of little": (bn.log1p, [floats([1e-20, -1])], floats([1e-20, -inf])),
    "expm1 of little": (bn.expm1, [floats([1e-20, -inf])], floats([1e-20, -1])),
    "round to even": (bn.round, [floats([0.5, 1.5, -2.5])], floats([0, 2, -2])),
    "floor division": (lambda x: x // 3, [ints([-7, 7, -6])], [-3, 2, -2]),
    "remainder": (lambda x: x % 3, [ints([-7, 7, -6])], [2, 1, 0]),
    "remainder of a negative divisor": (lambda x: x % -3, [ints([-7, 7, 6])], [-1, -2, 0]),
    "float remainder": (lambda x: x % 5, [floats([-1, 6, -5])], floats([4, 1, 0])),
    "division by zero": (lambda x, y: x // y + x % y, [ints([7, -7]), ints([0])], [0]),
    "overflowing division": (lambda x: x // -1, [ints([-(2**63), 4])], [-(2**63), -4]),
    "int64 stays exact": (lambda x: x + 0, [ints([2**53 + 1])], [2**53 + 1]),
    "int64 compares exactly": (lambda x: x > 2**53, [ints([2**53, 2**53 + 1])], [False, True]),
    "uint64 is unsigned": (lambda x: x > 1, [ints([2**63, 1], "u8")], [True, False]),
    "uint8 wraps": (lambda x: (x + 200) // 2, [ints([100, 1], "u1")], ints([22, 100], "u1")),
    "odd power": (lambda x: x**3, [floats([-2, 2, -1])], floats([-8, 8, -1])),
    "odd float power": (bn.pow, [floats([-2]), floats([3, 2, -1])], floats([-8, 4, -0.5])),
    "root of a negative": (lambda x: x**0.2, [floats([-1, 1, 0])], floats([nan, 1, 0])),
    "zeroth power": (lambda x: x**0, [floats([0, nan, inf])], floats([1])),
    "integer power stays exact": (lambda x: x**39, [ints([3, -1, 0])], [3**39, -1, 0]),
    "huge integer power ends": (lambda x: x ** (2**62 + 1), [ints([1, -1, 2])], [1, -1, 0]),
}


@everywhere
@at_each_size
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise(name, n, run):
    function, operands, expected = ELEMENTWISE[name]
    assert_equal(run(function, *(np.resize(x, n) for x in operands)), np.resize(expected, n))


@everywhere
@at_each_size
def test_empty_tensors(n, run):
    assert_equal(run(lambda *xs: bn.concat(xs, axis=1), ones(2, n), ones(2, 0)), ones(2, n))
    assert_equal(run(lambda x: x.sum(axis=1), ones(n, 0)), 0 * ones(n))
    assert_equal(run(lambda x: x.prod(axis=1), ones(n, 0)), ones(n))
    assert_equal(run(lambda x: x.mean(axis=1), ones(n, 0)), nan * ones(n))
    assert_equal(run(lambda x: x.max(axis=0), ones(n, 0)), ones(0))
    assert_equal(run(bn.multiply, ones(0), ones(1)), ones(0))
    assert_equal(run(bn.matmul, ones(2, 0), ones(0, n)), 0 * ones(2, n))
    assert_equal(run(lambda x: x[n:].sum() + x, ones(n)), ones(n))
    assert_equal(run(bn.grad(lambda x, y: (x * y).sum()), ones(n), ones(0, n)), 0 * ones(n))
    with raises(bn.ShapeError, "max"):
        run(lambda x: x.max(axis=1), ones(n, 0))


@everywhere
@at_each_size
def test_nan_wins_reductions(n, run):
    x = np.resize(floats([1, nan, 3]), n)
    for reduce in (bn.max, bn.min, bn.sum, bn.logsumexp):
        assert_equal(run(reduce, x), nan, FLOAT32)
    for find in (bn.argmax, bn.argmin):
        assert_equal(run(find, x), 1, INT64)


@everywhere
@at_each_size
@pytest.mark.parametrize("place", range(4))
def test_nan_wins_max_pooling(place, n, run):
    image = np.tile(np.roll(floats([nan, 1, 5, 6]), place).reshape(2, 2), (1, n, 1, 1))
    assert_equal(run(lambda x: F.max_pool2d(x, 2), image), nan * ones(1, n, 1, 1))


@everywhere
@at_each_size
def test_extreme_logits(n, run):
    logits = np.tile(floats([1e4, 0, -inf]), (n, 1))
    assert_equal(run(F.softmax, logits), np.tile(floats([1, 0, 0]), (n, 1)))
    assert_equal(run(F.log_softmax, logits), logits - 1e4)
    assert_equal(run(lambda x: bn.logsumexp(x, axis=1), logits), 1e4 * ones(n))

    def loss(logits, targets):
        return F.cross_entropy(logits, targets, reduction="sum")

    for target, gradient in [(0, [0, 0, 0]), (1, [1, -1, 0])]:
        value, grads = run(bn.value_and_grad(loss), logits, np.full(n, target))
        assert_equal(value, target * 1e4 * n, FLOAT32)
        assert_equal(grads, np.tile(floats(gradient), (n, 1)))


@everywhere
@pytest.mark.parametrize("n", [2, 3, 64, 513])
@pytest.mark.parametrize("pair", [(-0.8212978, -0.8214609), (10_000, 10_001)])
def test_the_spread_of_close_values(pair, n, run):
    x = np.resize(floats(pair), n)
    exact = x.astype(FLOAT64).std()
    # An error d in the mean adds d**2 to the variance. The mean of squares would lose every digit.
    mean_error = np.log2(n) * epsilon(FLOAT32) * abs(pair[0])
    bound = mean_error**2 / exact + 16 * epsilon(FLOAT32) * exact
    assert_within(run(bn.std, x), exact, FLOAT32, bound)


@everywhere
@at_each_size
def test_float64_stays_float64(n, run):
    x = np.full(n, 1 + 2.0**-40)
    assert_equal(run(lambda x: (x * 0.1 + 0).max(), x), x[0] * 0.1)
    assert_equal(run(lambda x: x @ bn.ones_like(x), x), n * x[0])
    assert_close(run(bn.log, x), np.log(x), FLOAT64, 4)


@everywhere
@at_each_size
@pytest.mark.parametrize("dtype", ["int32", "uint32"])
def test_the_remainder_of_a_range(dtype, n, run):
    result = run(lambda: bn.arange(1, n + 1, dtype=dtype) % 3)
    assert_equal(result, np.resize([1, 2, 0], n), dtype)


@everywhere
@at_each_size
def test_integer_reductions(n, run):
    assert_equal(run(bn.argmax, np.resize(ints([1, 5, 3], "u1"), n)), 1, INT64)
    assert_equal(run(bn.argmax, np.resize(ints([1, 200, 3], "u1"), n)), 1, INT64)
    assert_equal(run(bn.argmax, np.resize(ints([2**53, 2**53 + 1]), n)), 1, INT64)
    assert_equal(run(bn.sum, np.full(n, 255, "u1")), 255 * n, "uint64")
    assert_equal(run(bn.sum, np.full(n, 2**53 + 1)), (2**53 + 1) * n, INT64)


@everywhere
@at_each_size
def test_a_negative_integer_power_is_an_error(n, run):
    exponents = np.ones(n, INT64)
    exponents[-1] = -1
    with raises(bn.ArgumentError, "pow"):
        run(lambda x: x**-1, np.full(n, 2))
    with raises(bn.ArgumentError, "pow"):
        run(lambda y: 2**y, exponents)


@everywhere
@at_each_size
def test_indices_out_of_range(n, run):
    tokens = np.arange(n)
    tokens[-1] = n
    attempts = [
        (lambda x: x[0, n + 2], ones(2, n)),
        (lambda x: x[[0, 2]], ones(2, n)),
        (lambda table, tokens: table[tokens], ones(n, 4), tokens),
        (lambda table, tokens: table[-tokens - 1], ones(n, 4), tokens),
        (bn.grad(lambda table, tokens: table[tokens].sum()), ones(n, 4), tokens),
        (F.cross_entropy, ones(n, n), tokens),
        (bn.grad(F.cross_entropy), ones(n, n), tokens),
    ]
    for attempt in attempts:
        with raises(bn.IndexOutOfRange):
            run(*attempt)


VIEWS = {
    "sum of a slice of a transpose": lambda x: x.T[:2].sum(axis=0),
    "reshape of a transpose": lambda x: x.T.reshape(2, -1),
    "slice of a reversal": lambda x: x[::-1, ::-1][1:, ::2] + 1,
    "argmax of a reversal": lambda x: x[::-1].argmax(axis=0),
    "product of overlapping slices": lambda x: x[1:] * x[:-1],
    "matmul of offset views": lambda x: x[1:, 1:3].T @ x[:-1, ::3],
    "cast of a column": lambda x: x[:, 2].astype("int16"),
}


@everywhere
@at_each_size
@pytest.mark.parametrize("name", VIEWS)
def test_views(name, n, run):
    x = np.arange(4 * n).reshape(n, 4)
    assert_equal(run(VIEWS[name], x), VIEWS[name](x))


@everywhere
@at_each_size
def test_gradients_undo_broadcasting_and_count_repeats(n, run):
    left, right = run(bn.grad(lambda x, y: (x + y).sum(), argnums=(0, 1)), ones(2, 1), ones(1, n))
    assert_equal(left, n * ones(2, 1))
    assert_equal(right, 2 * ones(1, n))
    picked = run(bn.grad(lambda x, i: x[i].sum()), ones(3), np.ones(n, INT64))
    assert_equal(picked, floats([0, n, 0]))
    assert_equal(run(bn.grad(lambda x: (x * x + x).sum()), ones(n)), 3 * ones(n))


@everywhere
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_average_pooling_with_a_partial_last_window(dtype, run):
    def pool(x):
        return F.avg_pool2d(x.reshape(1, 1, 1, 5), (1, 2), ceil_mode=True).ravel()

    x = np.arange(1, 6).astype(dtype)
    assert_equal(run(pool, x), [1.5, 3.5, 5], dtype)
    assert_equal(run(bn.grad(lambda x: pool(x).sum()), x), [0.5, 0.5, 0.5, 0.5, 1], dtype)


@eager_and_jit
def test_forward_calls_keep_memory_flat(transform, device):
    x, weight = (bn.asarray(ones(*shape), device=device) for shape in [(2, 8), (8, 8)])
    weight = bn.nn.Parameter(weight)
    forward = transform(lambda x: bn.relu(x @ weight))

    def usage_after(calls):
        for _ in range(calls):
            forward(x)
        stats = bn.memory_stats(device)
        return np.array([stats["in_use"], stats["reserved"], sys.getallocatedblocks()])

    before = usage_after(100)
    growth = usage_after(3000 if thinned() else 100_000) - before
    assert (growth < 1000).all()


@eager_and_jit
@pytest.mark.parametrize("n", [3, 64, 513, 70_000])
def test_eight_threads_get_serial_results(n, transform, device):
    shared = bn.asarray(np.arange(n), device=device)
    step = transform(lambda x: (x * 3 + shared) % 1009 + x.max() % 7)
    start = threading.Barrier(8)

    def work(seed):
        x = shared + seed
        start.wait(60)
        for _ in range(20):
            x = step(x)
        return x

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(work, range(8)))
    for seed, result in enumerate(results):
        x = np.arange(n) + seed
        for _ in range(20):
            x = (x * 3 + np.arange(n)) % 1009 + x.max() % 7
        assert_equal(result, x)


FORKING = """
import os, signal, threading
import burnish as bn

bn.set_num_threads(2)
x = bn.ones((600, 600), device="cpu")
work = lambda x: ((x * 2 + 1) @ x).max()
compiled = bn.jit(work)

def check():
    return work(x).item() == compiled(x).item() == 1800

def keep_busy():
    while not done.is_set():
        work(x)

assert check()
done = threading.Event()
busy = threading.Thread(target=keep_busy, daemon=True)
if {busy}:
    busy.start()
for _ in range(5):
    child = os.fork()
    if child == 0:
        signal.alarm(60)
        os._exit(0 if check() else 1)
    assert os.waitpid(child, 0)[1] == 0
done.set()
if {busy}:
    busy.join()
assert check()
"""


if hasattr(os, "fork"):

    @pytest.mark.parametrize("busy", [False, True], ids=["idle", "while another thread computes"])
    def test_parallel_work_goes_on_after_a_fork(busy):
        command = [sys.executable, "-c", FORKING.format(busy=busy)]
        finished = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
        assert finished.returncode == 0, finished.stderr


TOO_LARGE = {
    "creation": lambda x: bn.ones(2**50) + x[0],
    "broadcasting": lambda x: bn.broadcast_to(x[:, None], (2**18, 2**16, 1)) + x,
    "a product": lambda x: bn.broadcast_to(x[0], (2**25, 1)) @ bn.broadcast_to(x[0], (1, 2**25)),
}


@everywhere
@pytest.mark.parametrize("name", TOO_LARGE)
def test_an_allocation_that_cannot_fit_leaves_the_device_working(name, run):
    with raises(bn.OutOfMemory):
        run(TOO_LARGE[name], ones(2**16))
    assert_equal(run(lambda x: x + 1, ones()), 2, FLOAT32)
