"""Calls that run their Python again: what compiles and how often, and `backward` across them."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import burnish as bn
from burnish import optim
from burnish.nn import functional as F
from counted import Counted

X = np.array([[0.3, -1.2, 2.0], [0.5, 0.1, -0.7]])
# A zero and a one are among them, which the compiler folds where they are constants.
# The first five and the last have formulas of their own, as factors or as exponents.
NUMBERS = [1.0, 0.5, 0.0, 2.0, 3.0, *np.linspace(0.1, 2.9, 12).tolist(), 1.0]

PLACES = {
    "plain": lambda f, x: f(x),
    "checkpoint": lambda f, x: bn.checkpoint(f)(x),
    "scan": lambda f, x: bn.scan(lambda c, _: (f(c), None), x, length=1)[0],
    "cond": lambda f, x: bn.cond(x.sum() > 0, f, lambda x: x, x),
    "while_loop": lambda f, x: bn.while_loop(
        lambda c: c[0] < 1, lambda c: (c[0] + 1, f(c[1])), (0, x)
    )[1],
}
each_place = pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)


def with_state(function):
    """A small function that assigns to nothing would soon run as plain code."""
    calls = bn.zeros(())
    return lambda *args: (calls.assign(calls + 1), function(*args))[1]


def normalised(x, eps):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)


@each_place
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x, c: x * c + (1 - c), lambda x, c: x * c + (1 - c)),
        (lambda x, c: abs(x) ** c, lambda x, c: abs(x) ** c),
        (lambda x, c: x.clip(-c, c), lambda x, c: x.clip(-c, c)),
        (lambda x, c: F.leaky_relu(x, c), lambda x, c: np.where(x > 0, x, c * x)),
        (lambda x, c: F.layer_norm(x, (3,), eps=c + 1e-3), lambda x, c: normalised(x, c + 1e-3)),
        (lambda x, c: x + np.array([c, 1, -c]), lambda x, c: x + np.array([c, 1, -c])),
    ],
    ids=["operand", "exponent", "bounds", "slope", "eps", "array"],
)
def test_a_changing_value_compiles_no_more_than_twice(place, ours, theirs):
    f = Counted(with_state(lambda x, c: place(lambda x: ours(x, c), x)))
    for c in NUMBERS[5:-1]:
        assert_allclose(f(X, c).numpy(), theirs(X, c), rtol=1e-12)
    assert f.compilations <= 2
    for c in NUMBERS:
        assert_allclose(f(X, c).numpy(), theirs(X, c), rtol=1e-12)


@each_place
def test_host_randomness_is_drawn_anew_and_compiles_no_more_than_twice(place):
    ours, theirs = np.random.default_rng(1), np.random.default_rng(1)

    def noisy(x):
        noise, scale = ours.normal(size=3), ours.random()
        return place(lambda x: x * scale + noise, x)

    f = Counted(with_state(noisy))
    for _ in range(12):
        noise = theirs.normal(size=3)
        assert_allclose(f(X).numpy(), X * theirs.random() + noise, rtol=1e-12)
    assert f.compilations <= 2


@pytest.mark.parametrize(
    ("size", "wrap", "stays_traced"),
    [(4, lambda f: f, False), (4, with_state, True), (50_000, lambda f: f, True)],
    ids=["light", "with state", "large"],
)
def test_only_a_light_function_without_state_comes_to_run_as_plain_code(size, wrap, stays_traced):
    traced = []
    f = bn.jit(wrap(lambda x: (traced.append("traced" in repr(x)), x * len(traced))[1]))
    assert [f(bn.ones(size))[0].item() for _ in range(60)] == list(range(1, 61))
    assert all(traced) if stays_traced else sum(traced) < 15


def test_numbers_that_were_equal_by_chance_may_part():
    f = bn.jit(lambda x, a, b: x * a + b)
    for a, b in [(2.0, 2.0), (3.0, 3.0), (4.0, 4.0), (5.0, 6.0), (7.0, 7.0), (2.0, 8.0)]:
        assert_allclose(f(X, a, b).numpy(), X * a + b, rtol=1e-12)


def test_a_step_with_an_annealed_weight_follows_pytorch():
    w, theirs = bn.asarray(X), torch.tensor(X, requires_grad=True)
    opt, peer, weight = optim.Adam([w], lr=0.1), torch.optim.Adam([theirs], lr=0.1), 0.0
    step = Counted(lambda: opt.update([bn.grad(lambda w: (w.sum() - weight) ** 2 * weight)(w)]))
    for weight in NUMBERS[5:-1]:
        step()
        peer.zero_grad()
        ((theirs.sum() - weight) ** 2 * weight).backward()
        peer.step()
    assert_allclose(w.numpy(), theirs.detach().numpy(), rtol=1e-6)
    assert step.compilations <= 2


class TestStructuresThatNeverRecur:
    def test_a_changing_index(self):
        table, total = np.arange(200.0) ** 2, bn.zeros((), bn.float64)
        f = Counted(lambda x, at: (total.assign(total + x[at]), x[:at].sum())[1])
        assert [f(table, at).item() for at in range(200)] == [0, *table.cumsum()[:-1]]
        assert (total.item(), f.runs) == (table.sum(), 200)
        assert f.compilations <= 2

    def test_a_changing_attention_scale(self):
        x = X.reshape(1, 1, 2, 3)
        f = Counted(lambda x, scale: F.scaled_dot_product_attention(x, x, x, scale=scale))
        for scale in np.linspace(0.1, 2, 30).tolist():
            expected = torch.nn.functional.scaled_dot_product_attention(
                *[torch.tensor(x)] * 3, scale=scale
            )
            assert_allclose(f(x, scale).numpy(), expected.numpy(), rtol=1e-9)
        assert f.compilations <= 2

    def test_stored_tensors_and_written_arrays_are_right_throughout(self):
        kept, array = [], np.zeros(40)

        @bn.jit
        def mark(x):
            x[len(kept)] = len(kept)
            kept.append(x.sum())

        for _ in array:
            mark(array)
        assert array.tolist() == list(range(40))
        assert [x.item() for x in kept] == array.cumsum().tolist()

    def test_a_few_that_take_turns_are_each_compiled_once(self):
        turns = []
        f = Counted(lambda x: (turns.append(0), x[len(turns) % 5] * 2)[1])
        assert [f(np.arange(5)).item() for _ in range(30)] == [2, 4, 6, 8, 0] * 6
        assert f.compilations == 5


@bn.custom_vjp
def cube(x):
    return x**3


cube.defvjp(lambda x: (x**3, 3 * x**2), lambda slope, g: (g * slope,))


class TestBackwardAcrossACall:
    @pytest.mark.parametrize(
        ("ours", "theirs"),
        [
            (lambda x: bn.tanh(x @ x.T), lambda x: torch.tanh(x @ x.T)),
            (lambda x: F.layer_norm(x, (3,)), lambda x: torch.nn.functional.layer_norm(x, (3,))),
            (lambda x: cube(x + 1), lambda x: (x + 1) ** 3),
            (lambda x: bn.checkpoint(bn.sin)(2 * x), lambda x: torch.sin(2 * x)),
            (lambda x: bn.scan(lambda c, r: (c * r, c), x[0], x)[0], lambda x: x[0] * x.prod(0)),
        ],
        ids=["matmul", "layer_norm", "custom_vjp", "checkpoint", "scan"],
    )
    @pytest.mark.parametrize("is_passed", [True, False])
    def test_gradients_follow_pytorch_with_the_python_run_once(self, ours, theirs, is_passed):
        leaf, peer = bn.asarray(X, requires_grad=True), torch.tensor(X, requires_grad=True)
        f = Counted(lambda x: ours(leaf * 1.5 if x is None else x))
        for n in range(1, 7):
            gradient = bn.exp(f(leaf * 1.5 if is_passed else None)).sum().backward()[leaf]
            (expected,) = torch.autograd.grad(theirs(peer * 1.5).exp().sum(), peer)
            assert_allclose(gradient.numpy(), expected.numpy(), rtol=1e-9)
            assert (f.runs, f.compilations) == (n, 1)
            leaf *= 0.5
            peer.data *= 0.5

    def test_through_state_that_a_call_assigns(self):
        leaf, state = bn.asarray(X, requires_grad=True), bn.asarray(np.ones_like(X))
        advance = bn.jit(lambda: state.assign(state * leaf))
        for _ in range(3):
            advance()
        assert_allclose(state.sum().backward()[leaf].numpy(), 3 * X**2, rtol=1e-12)

    def test_a_leaf_that_is_updated_and_returned_stays_itself(self):
        @bn.jit
        def descend(w):
            w -= 0.25 * (w * w).sum().backward()[w]
            return w

        w = first = bn.asarray(X, requires_grad=True)
        for _ in range(3):
            w = descend(w)
        assert w is first
        assert_allclose(w.numpy(), X / 8, rtol=1e-12)


CAPPED = """
import os, resource, sys
import burnish as bn

def chain(x, length):
    for n in range(length):
        x = bn.sin(x) + n if n % 4 else x - x.mean()
    return x

x = bn.ones(4) + 1
for length, room in [(200000, 10), (200000, 120), (40000, 30), (40000, 90), (8000, 8), (99, 90)]:
    if not os.fork():
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_AS, (used + (room << 20),) * 2)
        try:
            print(bn.jit(chain)(x, length).shape, flush=True)
        except bn.OutOfMemory as error:
            print("bn.scan" in str(error) and bn.jit(chain)(x, 1).tolist(), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0, (length, room)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_compilation_that_cannot_fit_raises_and_the_process_goes_on():
    lines = subprocess.check_output([sys.executable, "-c", CAPPED], text=True).splitlines()
    refused, done = str([0.0] * 4), "(4,)"
    assert (lines[0], lines[-1], len(lines)) == (refused, done, 6)
    assert set(lines) == {refused, done}
