"""Gradients follow writes, and raise where they cannot follow."""

import cmath
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import burnish as bn
from burnish import nn

X = np.array([0.3, -1.2, 2.0])
W = np.array([0.5, 1.5, -0.4])

BODIES = {
    "plain": lambda f: f(),
    "checkpoint": lambda f: bn.checkpoint(f)(),
    "scan": lambda f: bn.scan(lambda *_: (f(), None), None, length=1),
    "cond": lambda f: bn.cond(bn.asarray(True), f, lambda: None),
}
each_body = pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)


@pytest.fixture(params=[lambda f: f, bn.jit], ids=["eager", "jit"])
def mode(request):
    return request.param


def close(got, expected):
    assert_allclose(got.numpy(), expected, rtol=1e-12, atol=1e-14)


def by_pytorch(loss, *arrays):
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    return [g.numpy() for g in torch.autograd.grad(loss(*leaves), leaves)]


class Cell(nn.Module):
    def __init__(self):
        self.weight = nn.Parameter(W)
        self.register_buffer("state", bn.asarray(X))


@each_body
class TestWrites:
    def test_to_an_input(self, mode, body):
        def loss(model, x):
            def shift():
                x[1:] *= model.weight[:2]
                x.assign(x + model.weight)

            body(shift)
            return (x**2).sum()

        def theirs(w):
            x = torch.tensor(X)
            return ((torch.cat([x[:1], x[1:] * w[:2]]) + w) ** 2).sum()

        model, gradient = Cell(), mode(bn.grad(loss))
        for _ in range(3):
            close(gradient(model, x := bn.asarray(X))["weight"], *by_pytorch(theirs, W))
            close(x, X * [1, *W[:2]] + W)
            assert not x.requires_grad

    def test_to_a_buffer_through_time_and_no_further_than_one_call(self, mode, body):
        def loss(model):
            for _ in range(3):
                body(lambda: model.state.assign(bn.tanh(model.state * model.weight)))
            return model.state.sum()

        model, gradient = Cell(), mode(bn.grad(loss))
        for _ in range(3):
            start = torch.tensor(model.state.numpy())
            expected = by_pytorch(
                lambda w, s=start: (((s * w).tanh() * w).tanh() * w).tanh().sum(), W
            )
            close(gradient(model)["weight"], *expected)

    def test_to_a_parameter_of_a_value_that_depends_on_it(self, mode, body):
        def loss(model):
            body(lambda: model.weight.assign(model.weight**2))
            return (model.weight * X).sum()

        model = Cell()
        close(mode(bn.grad(loss))(model)["weight"], 2 * W * X)
        close(model.weight, W**2)

    def test_to_a_parameter_of_a_constant_leaves_later_uses_counting(self, mode, body):
        def loss(model):
            before = model.weight.sum()
            body(lambda: model.weight.assign(bn.stop_gradient(model.weight.clip(-1, 1))))
            return before + (model.weight**2).sum()

        close(mode(bn.grad(loss))(Cell())["weight"], 1 + 2 * W.clip(-1, 1))

    def test_with_stop_gradient_carry_none(self, mode, body):
        running = bn.zeros(3, bn.float64)

        def loss(x):
            body(lambda: running.assign(bn.stop_gradient(x)))
            return (running * x).sum()

        close(mode(bn.grad(loss))(X), X)

    def test_under_two_orders(self, mode, body):
        held = bn.zeros(3, bn.float64)

        def loss(x):
            body(lambda: held.assign(x**3))
            return (held * x).sum()

        close(mode(bn.grad(lambda x: bn.grad(loss)(x).sum()))(X), 12 * X**2)
        assert not held.requires_grad


def test_a_write_to_a_tensor_that_requires_grad(mode):
    leaf = bn.asarray(W, requires_grad=True)

    def loss(x):
        leaf.assign(x * x)
        return (leaf * x).sum()

    close(mode(bn.grad(loss))(X), 3 * X**2)
    close((leaf * leaf).sum().backward()[leaf], 2 * X**2)


def test_backward_follows_a_write_to_a_plain_tensor():
    leaf, total = bn.asarray(W, requires_grad=True), bn.asarray(X)
    total *= leaf
    total[0] = leaf[2] ** 2
    close(total.sum().backward()[leaf], [0, X[1], X[2] + 2 * W[2]])


@pytest.mark.parametrize("is_clone", [False, True])
def test_weights_that_are_loaded_carry_an_inner_step_s_gradient(mode, is_clone):
    def inner(weight):
        return ((weight * X) ** 4).sum()

    def outer(model):
        fast = model.clone() if is_clone else spare
        step = bn.grad(lambda m: inner(m.weight))(model)["weight"]
        fast.load_state_dict({"weight": model.weight - 0.01 * step, "state": model.state})
        return inner(fast.weight)

    def theirs(w):
        x = torch.tensor(X)
        (step,) = torch.autograd.grad(((w * x) ** 4).sum(), w, create_graph=True)
        return (((w - 0.01 * step) * x) ** 4).sum()

    spare = Cell()
    close(mode(bn.grad(outer))(Cell())["weight"], *by_pytorch(theirs, W))


def test_a_written_tensor_does_not_keep_the_recording():
    state, w, in_use = bn.zeros(50_000), bn.ones(50_000), []
    for _ in range(6):
        bn.vjp(lambda w: (state.assign(bn.tanh(state + bn.exp(w))), state.sum())[1], w)
        in_use.append(bn.memory_stats()["in_use"])
    assert in_use[-1] - in_use[1] < w.nbytes


@pytest.mark.parametrize("wrap", [bn.checkpoint, lambda f: lambda *x: bn.cond(True, f, f, *x)])
def test_one_tensor_under_two_names_is_one_inside_a_body(mode, wrap):
    def bump(a, b):
        a *= a
        return (b * state).sum()

    def loss(x):
        state.assign(x)
        return wrap(bump)(state, state)

    state = bn.zeros(3, bn.float64)
    close(mode(bn.grad(loss))(X), 4 * X**3)
    close(state, X**2)


class TestAnotherThread:
    @staticmethod
    def elsewhere(function):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function).result()

    @pytest.mark.parametrize("of_module", [False, True])
    def test_its_work_raises_where_a_gradient_reaches_it(self, of_module):
        def loss(given):
            w = given.weight if of_module else given * 1
            return w.sum() + self.elsewhere(lambda: bn.sin(w) * 2).sum()

        with pytest.raises(bn.TraceError, match=r"another thread.*stop_gradient"):
            bn.grad(loss)(Cell() if of_module else X)

    def test_its_work_may_be_a_constant(self):
        def loss(x):
            scale = bn.stop_gradient(self.elsewhere(lambda: x * 2))
            self.elsewhere(lambda: x.sum())
            return (x * scale * self.elsewhere(lambda: bn.asarray(W))).sum()

        close(bn.grad(loss)(X), 2 * X * W)


class TestLeavingForPython:
    @pytest.mark.parametrize("leave", [float, complex, math.exp, cmath.exp, np.exp, np.asarray])
    def test_raises_with_the_remedy(self, leave):
        with pytest.raises(bn.TraceError, match="stop_gradient"):
            bn.grad(lambda x: x * abs(leave(x)))(2.0)

    def test_a_pickle_raises(self):
        with pytest.raises(bn.TraceError, match="stop_gradient"):
            bn.grad(lambda x: pickle.loads(pickle.dumps(x)))(2.0)

    @pytest.mark.parametrize(
        "read", [bn.Tensor.item, bn.Tensor.numpy, lambda x: math.fabs(bn.stop_gradient(x))]
    )
    def test_as_a_constant(self, read):
        assert bn.grad(lambda x: x * read(x))(2.0).item() == 2

    @pytest.mark.parametrize("leave", [float, math.exp, cmath.exp, np.exp, np.from_dlpack])
    def test_raises_until_backward(self, leave):
        loss = bn.asarray(0.0, requires_grad=True) * 2
        with pytest.raises(bn.TraceError, match="item"):
            leave(loss)
        loss.backward()
        assert leave(loss) == leave(np.array(0.0))

    def test_only_numpy_may_look_at_a_leaf(self):
        w = bn.asarray(2.0, requires_grad=True)
        assert np.asarray(w) == 2
        with pytest.raises(bn.TraceError, match="item"):
            math.exp(w)

    def test_a_result_is_a_plain_value(self):
        value, _ = bn.value_and_grad(lambda x: x * x)(3.0)
        assert math.sqrt(value) == 3
