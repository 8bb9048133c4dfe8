"""Random numbers: their distributions, and the state behind them."""

import copy
import itertools
import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import burnish as bn
from burnish.random import Generator

pytestmark = pytest.mark.usefixtures("device")

N = 50_000
LEVEL = 1e-3

DRAWS = {
    "uniform": lambda source, shape: source.uniform(shape),
    "normal": lambda source, shape: source.normal(shape),
    "integers": lambda source, shape: source.integers(shape, low=-5, high=2**40),
    "bernoulli": lambda source, shape: source.bernoulli(shape, p=0.5),
    "permutation": lambda source, shape: source.permutation(int(np.prod(shape))).reshape(shape),
    "categorical": lambda source, shape: source.categorical(
        logits=bn.zeros((*np.atleast_1d(shape), 3))
    ),
}
draws = pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)


@pytest.mark.parametrize("dtype", [bn.float32, bn.float64])
def test_float_distributions(dtype):
    g = Generator(0)
    uniform, normal = (
        g.uniform(N, low=-2, high=3, dtype=dtype),
        g.normal(N, loc=1, scale=2, dtype=dtype),
    )
    assert uniform.dtype == normal.dtype == dtype
    assert stats.kstest(uniform.numpy(), stats.uniform(-2, 5).cdf).pvalue > LEVEL
    assert stats.kstest(normal.numpy(), stats.norm(1, 2).cdf).pvalue > LEVEL


@pytest.mark.parametrize("dtype", [bn.float16, bn.bfloat16])
def test_rounding_never_reaches_the_upper_bound(dtype):
    x = Generator(0).uniform(N, dtype=dtype).astype(bn.float32).numpy()
    assert 0 <= x.min() < 0.01
    assert 0.99 < x.max() < 1


@pytest.mark.parametrize(
    ("low", "high", "dtype"), [(-3, 4, bn.int64), (0, 256, bn.uint8), (-128, 128, bn.int8)]
)
def test_integers_cover_their_range_evenly(low, high, dtype):
    x = Generator(0).integers(N, low=low, high=high, dtype=dtype)
    found, counts = np.unique(x.numpy(), return_counts=True)
    assert (x.dtype, found.tolist()) == (dtype, list(range(low, high)))
    assert stats.chisquare(counts).pvalue > LEVEL


def test_a_wide_integer_range_has_no_modulo_bias():
    x = Generator(0).integers(N, low=-(2**62), high=2**63 - 1).numpy()
    assert stats.kstest(x / 2**62, stats.uniform(-1, 3).cdf).pvalue > LEVEL


def test_bernoulli_follows_its_probabilities():
    counts = Generator(0).bernoulli((N, 3), p=np.array([0, 0.2, 1])).numpy().sum(axis=0)
    assert (counts[0], counts[2]) == (0, N)
    assert stats.binomtest(counts[1], N, 0.2).pvalue > LEVEL


def test_every_order_is_as_likely_and_each_example_draws_its_own():
    g = Generator(0)
    orders = bn.vmap(lambda _: g.permutation(4, dtype=bn.uint8))(bn.zeros(N // 10))
    found, counts = np.unique(orders.numpy(), axis=0, return_counts=True)
    assert orders.dtype == bn.uint8
    assert list(map(tuple, found)) == list(itertools.permutations(range(4)))
    assert stats.chisquare(counts).pvalue > LEVEL


@pytest.mark.parametrize("n", [1, 3, 513, 100_003])
def test_a_permutation_is_the_same_on_every_device(n, device):
    order = Generator(2).permutation(n)
    assert order.device == device
    assert_array_equal(np.sort(order.numpy()), np.arange(n))
    assert_array_equal(order.numpy(), Generator(2).permutation(n, device="cpu").numpy())


def test_a_permutation_of_a_tensor_moves_whole_rows():
    rows = np.arange(40, dtype=np.float32).reshape(20, 2)
    order = Generator(2).permutation(20).numpy()
    assert_array_equal(Generator(2).permutation(rows).numpy(), rows[order], strict=True)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    ("dtype", "offset"), [(bn.float32, 0), (bn.float32, 2**23), (bn.bfloat16, -9), (bn.float64, 0)]
)
def test_classes_follow_the_softmax(dtype, offset, batched):
    logits, g = np.array([0, -np.inf, 2, -3, 1]) + offset, Generator(0)
    rows = bn.broadcast_to(bn.asarray(logits, dtype), (N, 5))

    def draw(logits):
        return g.categorical(logits=logits)

    counts = np.bincount((bn.vmap(draw) if batched else draw)(rows).numpy(), minlength=5)
    assert counts[1] == 0
    expected = N * special.softmax(np.delete(logits, 1))
    assert stats.chisquare(np.delete(counts, 1), expected).pvalue > LEVEL


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("row", [[0, np.nan], [0, np.inf], [-np.inf, -np.inf]], ids=str)
def test_logits_with_no_distribution_raise(row, compiled, device):
    def draw(logits):
        return bn.random.categorical(logits=logits)

    with pytest.raises(bn.ArgumentError, match="categorical: expected a finite logit"):
        (bn.jit(draw) if compiled else draw)(bn.asarray([[0.0, 1.0], row])).tolist()


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_default_dtypes_and_shapes(shape):
    drawn = [draw(bn.random, shape) for draw in DRAWS.values()]
    assert [x.dtype for x in drawn] == [
        bn.float32,
        bn.float32,
        bn.int64,
        bn.bool,
        bn.int64,
        bn.int64,
    ]
    assert {x.shape for x in drawn} == {shape}


def test_streams_are_uncorrelated():
    parent = Generator(0)
    sources = [parent, parent, Generator(1), *parent.spawn(2), *parent.spawn(1)]
    rows = [source.uniform(N).numpy() for source in sources]
    rows.append(np.roll(rows[0], 1))
    assert_allclose(np.corrcoef(rows), np.eye(len(rows)), atol=4.5 / N**0.5)
    assert len(np.unique(np.stack(rows)[:, :4])) > 4 * (len(rows) - 1)


@draws
def test_a_seed_or_a_state_repeats_the_stream(draw):
    bn.random.seed(2**64 - 1)
    first, state, second = draw(bn.random, 64), bn.random.get_state(), draw(bn.random, 64)
    assert first.tolist() != second.tolist()
    assert draw(Generator(2**64 - 1), 64).tolist() == first.tolist()
    bn.random.set_state(state.numpy())
    assert draw(bn.random, 64).tolist() == second.tolist()


@draws
@pytest.mark.parametrize("size", [3, 64, 513, 100_003])
def test_jit_draws_what_eager_code_draws(draw, size):
    eager = Generator(5)

    @bn.jit
    def compiled():
        return draw(bn.random, size)

    for _ in range(2):
        bn.random.seed(5)
        eager.seed(5)
        for _ in range(3):
            got, expected = compiled().numpy(), draw(eager, size).numpy()
            if draw is DRAWS["normal"]:
                assert_allclose(got, expected, rtol=1e-5, atol=1e-6)
            else:
                assert_array_equal(got, expected)
    assert compiled._cache.programs.compilations == 1


def test_a_generator_passed_to_a_compiled_function_advances_itself():
    compiled = bn.jit(lambda g: g.uniform(4))
    ours, eager = [Generator(1), Generator(2)], [Generator(1), Generator(2)]
    for i in (0, 1, 1, 0, 0):
        assert compiled(ours[i]).tolist() == eager[i].uniform(4).tolist()


def test_the_thread_count_does_not_change_the_numbers():
    threads = bn.get_num_threads()
    try:
        results = []
        for n in (1, 3):
            bn.set_num_threads(n)
            results.append(Generator(0).uniform(300_001).tobytes())
    finally:
        bn.set_num_threads(threads)
    assert results[0] == results[1]


def test_spawning_is_repeatable_and_leaves_the_global_stream():
    state = bn.random.get_state().tolist()
    a, b = ([g.uniform(3).tolist() for g in Generator(9).spawn(3)] for _ in range(2))
    assert a == b
    assert Generator(9).spawn(0) == []
    assert bn.random.get_state().tolist() == state


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda g: pickle.loads(pickle.dumps(g))])
def test_a_copy_carries_on_from_the_same_place(duplicate):
    g = Generator(0)
    g.normal(5)
    assert duplicate(g).uniform(5).tolist() == g.uniform(5).tolist()


def test_unseeded_streams_differ():
    assert Generator().uniform(4).tolist() != Generator().uniform(4).tolist()
    command = [sys.executable, "-c", "import burnish as bn; print(bn.random.uniform(4).tolist())"]
    assert subprocess.check_output(command) != subprocess.check_output(command)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda g: g.seed(-1), bn.ArgumentError),
        (lambda g: g.seed(2**64), bn.ArgumentError),
        (lambda g: g.seed(1.5), TypeError),
        (lambda g: g.set_state(np.zeros(1, np.uint64)), bn.ShapeError),
        (lambda g: g.set_state(np.zeros(2)), bn.DTypeError),
        (lambda g: g.spawn(-1), bn.ArgumentError),
        (lambda g: g.uniform(-1), bn.ShapeError),
        (lambda g: g.uniform(3, dtype=bn.int32), bn.DTypeError),
        (lambda g: g.uniform(3, low=np.zeros(2)), bn.ShapeError),
        (lambda g: g.normal(3, scale=-1), bn.ArgumentError),
        (lambda g: g.integers(3, low=2, high=2), bn.ArgumentError),
        (lambda g: g.integers(3, high=2, dtype=bn.float32), bn.DTypeError),
        (lambda g: g.integers(3, high=257, dtype=bn.uint8), (bn.DTypeError, bn.ArgumentError)),
        (lambda g: g.bernoulli(3, p=1.5), bn.ArgumentError),
        (lambda g: g.permutation(-1), bn.ArgumentError),
        (lambda g: g.permutation(2.5), TypeError),
        (lambda g: g.permutation(bn.asarray(3)), bn.ShapeError),
        (lambda g: g.permutation(257, dtype=bn.uint8), bn.DTypeError),
        (lambda g: g.permutation(3, dtype=bn.float32), bn.DTypeError),
        (lambda g: g.categorical(logits=1.0), bn.ShapeError),
        (lambda g: g.categorical(logits=np.zeros((2, 0), np.float32)), bn.ShapeError),
        (lambda g: g.categorical(logits=[1j, 2j]), bn.DTypeError),
        (lambda g: g.categorical(logits=[0.0] * 129, dtype=bn.int8), bn.DTypeError),
    ],
)
def test_bad_input_raises_and_leaves_the_stream(call, error):
    g = Generator(4)
    with pytest.raises(error):
        call(g)
    assert g.uniform(3).tolist() == Generator(4).uniform(3).tolist()


def test_the_generator_is_philox():
    """Philox-4x32-10's authors publish 6627e8d5 e169c58d .. for a zero key and counter."""
    generator = Generator(0)
    generator.set_state(bn.zeros(2, bn.uint64))
    assert generator.integers((), high=2**64, dtype=bn.uint64).item() == 0xE169C58D_6627E8D5
