"""Kinds of input that broke other tensor libraries: on every device, eager and compiled."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import burnish as bn
from arrays.case_table import ELEMENTWISE, FORKING, TOO_LARGE, VIEWS, floats, ints, ones
from ops.arrays import FLOAT32, FLOAT64, FLOATS, INT64, between, epsilon, ordinary, rng_for
from ops.compare import assert_close, assert_equal, assert_within, raises
from ops.modes import everywhere
from ops.sampling import thinned

F = bn.nn.functional
nan, inf = np.nan, np.inf

at_each_size = pytest.mark.parametrize("n", [3, 64, 513])
eager_and_jit = pytest.mark.parametrize("transform", [lambda f: f, bn.jit], ids=["eager", "jit"])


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
    assert_equal(run(lambda x: F.max_pool1d(x, 4), image.reshape(1, n, 4)), nan * ones(1, n, 1))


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


@pytest.mark.sampled(3)
@everywhere
@at_each_size
@pytest.mark.parametrize("hidden", [False, -inf], ids=["bool mask", "float mask"])
def test_attention_with_a_query_that_sees_nothing(hidden, n, run):
    mask = np.full((n, n), True if hidden is False else np.float32(0))
    mask[1] = hidden
    q, k, v, sees = ones(n, 4), ones(n, 4), ones(n, 2), np.arange(n) != 1

    def attend(q, k, v, mask):
        y, pull_back = bn.vjp(lambda *qkv: F.scaled_dot_product_attention(*qkv, mask), q, k, v)
        return y, *pull_back(bn.ones_like(y))

    y, by_q, by_k, by_v = run(attend, q, k, v, mask)
    assert y[1].tolist() == [0, 0]
    assert by_q[1].tolist() == [0] * 4
    # Each of these is a sum of n rounded weights.
    for result, exact in [(y, v * sees[:, None]), (by_k, 0 * k), (by_v, v * (n - 1) / n)]:
        assert_close(result, exact, FLOAT32, n + 4, floor=1)


@everywhere
@at_each_size
def test_binary_cross_entropy_of_extreme_logits(n, run):
    def losses(logits, targets):
        return F.binary_cross_entropy_with_logits(logits, targets, reduction="none")

    logits = np.resize(floats([100, 100, -100, -100, 1e30]), n)
    targets = np.resize(floats([1, 0, 0, 1, 0]), n)
    exact = np.logaddexp(0, np.where(targets, -logits, logits).astype(FLOAT64))
    bound = epsilon(FLOAT32) * exact + np.finfo(FLOAT32).smallest_normal
    assert_within(run(losses, logits, targets), exact, FLOAT32, bound)
    slopes = run(bn.grad(lambda *pair: losses(*pair).sum()), logits, targets)
    assert_close(slopes, (logits > 0) - targets, FLOAT32, 1)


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
        (lambda table, tokens: table.at[tokens].set(0), ones(n, 4), tokens),
        (bn.vmap(lambda row, token: row[token]), ones(n, n), tokens),
        (F.cross_entropy, ones(n, n), tokens),
        (bn.grad(F.cross_entropy), ones(n, n), tokens),
    ]
    for attempt in attempts:
        with raises(bn.IndexOutOfRange):
            run(*attempt)


@everywhere
@at_each_size
@pytest.mark.parametrize("name", VIEWS)
def test_views(name, n, run):
    x = np.arange(4 * n).reshape(n, 4)
    assert_equal(run(VIEWS[name], x), VIEWS[name](x))


@everywhere
@pytest.mark.parametrize("n", [3, 48, 64, 513])
def test_a_quantized_linear_whose_block_may_not_divide_its_inputs(n, run):
    x, weight = ordinary(rng_for(n), (2, 5, n), FLOAT32)
    plain = bn.nn.Linear(n, 5, bias=False)
    plain.weight.assign(weight)
    small = bn.quantize(plain, "q8_0").to(run(lambda x: x, x).device)
    # A weight is off by half of a step of its block, and by the rounding of a float16.
    error = (0 if n % 32 else abs(weight).max() / 254) + 2.0**-11 * abs(weight)
    bound = abs(x) @ (error + n * epsilon(FLOAT32) * abs(weight)).T
    assert_within(run(small, x), x.astype(FLOAT64) @ weight.T, FLOAT32, bound)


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
@pytest.mark.parametrize("n", [3, 5, 64, 513])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_average_pooling_with_a_partial_last_window(dtype, n, run):
    def pool(x):
        return F.avg_pool1d(x[None], 2, 2, ceil_mode=True)[0]

    x = np.resize(np.arange(1.0, 6), n)
    means = [x[i : i + 2].mean() for i in range(0, n, 2)]
    shares = [0.5] * (n - n % 2) + [1] * (n % 2)
    assert_equal(run(pool, x.astype(dtype)), means, dtype)
    assert_equal(run(bn.grad(lambda x: pool(x).sum()), x.astype(dtype)), shares, dtype)


@everywhere
@at_each_size
def test_sorting_puts_nan_last(n, run):
    x = np.resize(floats([1, nan, 2, 0, -nan, inf, -0.0, -inf]), n + 1)
    order = np.argsort(x, kind="stable")
    assert_equal(run(bn.argsort, x), order)
    assert_equal(run(bn.sort, x), x[order], signed_zeros=True)
    assert_equal(run(lambda x: bn.sort(x, descending=True), x), x[order][::-1])
    assert_equal(run(lambda x: bn.topk(x, 1)[0], x), floats([nan]))
    assert_equal(run(bn.searchsorted, x[order], x), np.searchsorted(x[order], x))


@everywhere
@at_each_size
def test_nan_stays_in_running_totals_from_where_it_enters(n, run):
    x = ones(n)
    x[n // 2] = nan
    assert_equal(run(bn.cumulative_sum, x), np.cumsum(x))
    assert_equal(run(bn.cumulative_prod, x), np.cumprod(x))


@everywhere
@at_each_size
def test_large_integers_are_sorted_and_accumulated_exactly(n, run):
    x = 2**53 + np.arange(n)[::-1]
    assert_equal(run(bn.sort, x), x[::-1])
    assert_equal(run(bn.cumulative_sum, x), np.cumsum(x))
    assert_equal(run(bn.cumulative_sum, np.full(n, 255, "u1")), 255 * np.arange(1, n + 1), "u8")
    assert_equal(run(bn.argsort, np.resize(ints([2**63, 1], "u8"), n))[0], 1, INT64)


@everywhere
@at_each_size
def test_ordering_and_accumulating_nothing(n, run):
    for function in (bn.sort, lambda x: bn.cumulative_sum(x, axis=1)):
        assert_equal(run(function, ones(n, 0)), ones(n, 0))
        assert_equal(run(function, ones(0, n)), ones(0, n))
    assert_equal(run(bn.searchsorted, ones(0), ones(n)), np.zeros(n, INT64))


@everywhere
@at_each_size
@pytest.mark.parametrize("extra", [0, 1, 2])
def test_the_gradient_of_a_transposed_convolution_with_output_padding(extra, n, run):
    def spread(x):
        return F.conv_transpose1d(x, floats([[[1, 2]]]), stride=3, output_padding=extra)

    expected = floats([1, 2, 0] * (n - 1) + [1, 2] + [0] * extra)
    assert_equal(run(spread, ones(1, 1, n)), expected[None, None])
    assert_equal(run(bn.grad(lambda x: spread(x).sum()), ones(1, 1, n)), 3 * ones(1, 1, n))


@everywhere
@at_each_size
def test_gradients_at_zeros_and_ties(n, run):
    x = ones(n)
    x[1] = 0
    through_zero = run(bn.grad(lambda x: bn.cumulative_prod(x).sum()), x)
    assert_equal(through_zero, floats([1, n - 1] + [0] * (n - 2)))
    ranks = np.arange(n, dtype=FLOAT32)
    assert_equal(run(bn.grad(lambda x: (bn.sort(x) * ranks).sum()), ones(n)), ranks)
    assert_equal(run(bn.grad(lambda x: bn.hypot(x, x).sum()), 0 * x), 0 * x)


@eager_and_jit
@at_each_size
def test_batch_norm_moves_its_statistics_once_for_each_gradient(n, transform, device):
    norm, mean, var = bn.nn.BatchNorm1d(2), np.zeros(2), np.ones(2)
    step = transform(lambda x: bn.value_and_grad(lambda norm: (norm(x) ** 3).sum())(norm))
    for calls in (1, 2, 3):
        x = ordinary(rng_for(n, calls), (n, 2), FLOAT32)
        step(x)
        mean = 0.9 * mean + 0.1 * x.mean(0, FLOAT64)
        var = 0.9 * var + 0.1 * x.var(0, FLOAT64, ddof=1)
        assert_close(norm.running_mean, mean, FLOAT32, 16, floor=0.3)
        assert_close(norm.running_var, var, FLOAT32, 16)
        assert norm.num_batches_tracked.item() == calls


def trainer(n, transform, optimizer, **settings):
    """A linear model, its optimizer, and a step that lowers the square of its one output."""
    model = bn.nn.Linear(n, 1, bias=False)
    model.weight.assign(1)
    opt = optimizer(model, **settings)

    def step(x):
        loss, grads = bn.value_and_grad(lambda model: (model(x) ** 2).sum())(model)
        opt.update(grads)
        return loss

    return model, opt, transform(step)


@eager_and_jit
@at_each_size
def test_adam_goes_on_from_a_file_as_if_unbroken(n, transform, device, tmp_path):
    first, second = between(1, 2)(rng_for(n), (2, n), FLOAT32)
    model, opt, step = trainer(n, transform, bn.optim.Adam, lr=0.25)
    step(first)
    bn.save(tmp_path / "run", {"model": model, "opt": opt})
    step(second)

    fresh, fresh_opt, step = trainer(n, transform, bn.optim.Adam, lr=0.25)
    saved = bn.load(tmp_path / "run")
    fresh.load_state_dict(saved["model"])
    fresh_opt.load_state_dict(saved["opt"])
    step(second)
    assert_equal(fresh.weight, model.weight.numpy())
    assert (fresh.weight < 0.7).all()


@eager_and_jit
@at_each_size
def test_ten_losses_are_ten_values_and_the_schedule_moves(n, transform, device):
    schedule = bn.optim.cosine(0.05 / n, steps=10)
    _, _, step = trainer(n, transform, bn.optim.SGD, lr=schedule)
    losses = [step(ones(n)) for _ in range(10)]
    shrinking = 1 - 0.05 * (1 + np.cos(np.pi * np.arange(9) / 10))
    for loss, output in zip(losses, np.cumprod([n, *shrinking]), strict=True):
        # A sum of n weights, each rounded a few times in every step, and then squared.
        assert_close(loss, output**2, FLOAT32, 2 * (n + 40))


@eager_and_jit
@at_each_size
def test_a_float_argument_that_changes(n, transform, device):
    scale = transform(lambda x, factor: x * factor)
    for factor in (2.0, 0.5, 2.0, 0.0, -0.0, nan):
        assert_equal(scale(bn.ones(n), factor), factor * ones(n), signed_zeros=True)


@eager_and_jit
@at_each_size
def test_one_method_on_two_models_whose_modes_change(n, transform, device):
    class Gain(bn.nn.Module):
        def __init__(self, gain):
            self.gain, self.dropout = bn.nn.Parameter(bn.full(n, gain)), bn.nn.Dropout(1.0)

        @transform
        def forward(self, x):
            return self.dropout(x) + self.gain

    models = {gain: Gain(gain) for gain in (2.0, -3.0)}
    for gain, training in [(2, True), (-3, True), (2, False), (-3, False), (2, True), (2, False)]:
        models[gain].train(training)
        assert_equal(models[gain](bn.ones(n)), (gain + (not training)) * ones(n))


@eager_and_jit
@at_each_size
def test_dropout_draws_a_new_mask_for_each_call(n, transform, device):
    bn.random.seed(0)
    drop = transform(bn.nn.Dropout(0.5))
    masks = [drop(bn.ones((n, 32))) for _ in range(10)]
    assert len({mask.tobytes() for mask in masks}) == 10
    assert np.unique(masks).tolist() == [0, 2]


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


if hasattr(os, "fork"):

    @pytest.mark.parametrize("busy", [False, True], ids=["idle", "while another thread computes"])
    def test_parallel_work_goes_on_after_a_fork(busy):
        command = [sys.executable, "-c", FORKING.format(busy=busy)]
        finished = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
        assert finished.returncode == 0, finished.stderr


@everywhere
@pytest.mark.parametrize("name", TOO_LARGE)
def test_an_allocation_that_cannot_fit_leaves_the_device_working(name, run):
    with raises(bn.OutOfMemory):
        run(TOO_LARGE[name], ones(2**16))
    assert_equal(run(lambda x: x + 1, ones()), 2, FLOAT32)
