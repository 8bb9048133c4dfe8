"""A compiled function stays so inside `grad` and `vmap`, and a composite's gradient is fused."""

import numpy as np
import pytest
import torch

import burnish as bn
from burnish import nn
from counted import Counted

pytestmark = pytest.mark.usefixtures("device")
X = np.linspace(-1, 2, 12, dtype=np.float32).reshape(3, 4)


def energy(xp, x):
    return (xp.tanh(x) * xp.exp(-x * x) + x).sum()


TRANSFORMS = {
    "grad": lambda t, f: t.grad(f),
    "vmap": lambda t, f: t.vmap(f),
    "each": lambda t, f: t.vmap(t.grad(f)),
    "whole": lambda t, f: t.grad(lambda x: (t.vmap(f)(x) ** 2).sum()),
    "second": lambda t, f: t.grad(lambda x: (t.grad(f)(x) ** 2).sum()),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_its_python_runs_once(name):
    compiled = Counted(lambda x: energy(bn, x))
    ours = TRANSFORMS[name](bn, compiled)
    theirs = TRANSFORMS[name](torch.func, lambda x: energy(torch, x))
    for scale in (1, 2, 3):
        got, expected = ours(bn.asarray(X * scale)), theirs(torch.tensor(X * scale))
        np.testing.assert_allclose(got.numpy(), expected, atol=1e-5, rtol=1e-4)
    assert compiled.runs == 1


def test_parameters_and_state_count_as_they_are_at_each_call():
    def network(nn):
        return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 1))

    model, peer = network(nn), network(torch.nn)
    compiled = Counted(model)
    for step in range(3):
        model[3].weight.assign(model[3].weight + step)
        peer.load_state_dict({k: torch.tensor(v.numpy()) for k, v in model.state_dict().items()})
        grads = bn.grad(lambda _: (compiled(bn.asarray(X)) ** 2).sum())(model)
        peer.zero_grad()
        (peer(torch.tensor(X)) ** 2).sum().backward()
        for name, parameter in peer.named_parameters():
            np.testing.assert_allclose(grads[name].numpy(), parameter.grad, atol=1e-3, rtol=1e-3)
        np.testing.assert_allclose(model[1].running_mean.numpy(), peer[1].running_mean, atol=1e-5)
    assert compiled.runs == 1


def test_each_example_draws_numbers_of_its_own():
    draw = bn.jit(lambda x: x + bn.random.normal(()))
    for _ in range(2):
        bn.grad(draw)(bn.zeros(()))
        assert len(set(bn.vmap(draw)(bn.zeros(8)).tolist())) == 8


def test_effects_happen_in_each_call():
    kept = []

    @bn.jit
    def f(x):
        kept.append(x * 3)
        return x * x

    for x in (1.0, 2.0, 3.0):
        assert bn.grad(lambda x: f(x) + kept[-1])(bn.asarray(x)).item() == 2 * x + 3
    assert len(kept) == 3


def test_a_function_that_reads_its_values_runs_as_plain_code():
    f = bn.jit(lambda x: x * 2 if x > 0 else x * 5)
    assert [bn.grad(f)(bn.asarray(x)).item() for x in (1.0, -1.0, 1.0)] == [2, 5, 2]


def test_sizes_that_never_recur_are_seldom_compiled():
    f = bn.jit(lambda x: (x * x).sum())
    for n in range(1, 200):
        assert bn.grad(f)(bn.ones(n)).tolist() == [2] * n
    assert len(f._cache._replays) < 12


def test_a_half_gradient_is_summed_in_float32_across_the_call():
    def term(w):
        return (w.astype(bn.float32) * 60000).sum()

    twice = bn.jit(lambda w: term(w) + term(w))
    assert bn.grad(lambda w: twice(w) - term(w))(bn.ones(1, bn.float16)).tolist() == [60000]


def test_an_empty_batch_has_a_gradient_of_zeros():
    model = nn.Linear(4, 2)
    compiled = bn.jit(model)
    grads = bn.grad(lambda _: compiled(bn.ones((0, 4))).sum())(model)
    assert grads["weight"].tolist() == [[0] * 4] * 2


@pytest.mark.parametrize("compiled", [False, True])
def test_a_gradient_is_a_few_kernels(compiled):
    def launches(f):
        gradient = bn.grad(lambda x: f(x).sum())
        gradient(x)
        with bn.profile() as profile:
            gradient(x)
        return sum(kernel.calls for kernel in profile.kernels)

    x = bn.asarray(X)
    f = bn.jit(lambda x: energy(bn, x)) if compiled else lambda x: nn.functional.gelu(x, "tanh")
    assert launches(f) <= 4
