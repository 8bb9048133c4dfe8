"""The gradient transforms themselves. Each operation's own rule is tested from the op table."""

import dataclasses
import threading

import numpy as np
import pytest
import torch

import burnish as bn
from burnish import nn, optim

X = np.array([0.3, -1.2, 2.0])


@pytest.fixture(params=[lambda f: f, bn.jit], ids=["eager", "jit"])
def mode(request):
    return request.param


def close(got, expected):
    np.testing.assert_allclose(got.numpy(), expected, rtol=1e-12, atol=1e-14)


def test_derivatives_of_any_order(mode):
    f = bn.sin
    for order in range(1, 6):
        f = bn.grad(f)
        close(mode(f)(np.array(0.7)), np.sin(0.7 + order * np.pi / 2))


def test_nested_gradients_keep_their_variables_apart(mode):
    # d/dx (x * d/dy (x + y)) is 1, and 2 if the two are confused.
    assert mode(bn.grad(lambda x: x * bn.grad(lambda y: x + y)(x)))(np.array(3.0)).item() == 1
    # d/dx (x * d/dy (x y)) = 2 x.
    assert mode(bn.grad(lambda x: x * bn.grad(lambda y: x * y)(x)))(np.array(3.0)).item() == 6


def test_a_closure_over_the_argument_is_a_constant(mode):
    close(mode(lambda x: bn.grad(lambda y: (y * x).sum())(x))(X), X)


def test_a_gradient_penalty_on_a_module_matches_pytorch(mode):
    peer = torch.nn.Linear(3, 4, dtype=torch.float64)
    model = nn.Linear(3, 4).to(bn.float64)
    model.load_state_dict({name: p.numpy() for name, p in peer.state_dict().items()})
    x = torch.tensor(X, requires_grad=True)
    torch.autograd.grad(peer(x).tanh().sum(), x, create_graph=True)[0].square().sum().backward()

    def penalty(model, x):
        return (bn.grad(lambda x: bn.tanh(model(x)).sum())(x) ** 2).sum()

    grads = mode(bn.grad(penalty))(model, X)
    close(grads["weight"], peer.weight.grad.numpy())
    close(grads[model.bias], peer.bias.grad.numpy())


def test_grad_of_a_compiled_function():
    model = nn.Linear(3, 1, bias=False).to(bn.float64)
    f = bn.jit(lambda x: model(x * x).sum())
    f(X)
    close(bn.grad(f)(X), 2 * X * model.weight.numpy()[0])
    close(bn.grad(lambda _: f(X))(model)["weight"], [X * X])


def test_trees_argnums_and_aux(mode):
    @dataclasses.dataclass(frozen=True)
    class Pair:
        first: object
        rest: object

    def f(pair, scale, other, *, shift):
        total = (pair.first * pair.rest["a"][0]).sum() * scale + shift
        return total, {"doubled": 2 * other, "label": "text"}

    transformed = mode(bn.value_and_grad(f, argnums=(0, -1), has_aux=True))
    (value, aux), (pair, unused) = transformed(Pair(X, {"a": [2 * X, None]}), 3, X, shift=1)
    close(value, 6 * (X * X).sum() + 1)
    close(pair.first, 6 * X)
    close(pair.rest["a"][0], 3 * X)
    close(unused, np.zeros(3))
    close(aux["doubled"], 2 * X)
    assert (aux["label"], pair.rest["a"][1], value.requires_grad) == ("text", None, False)


def test_a_pullback_can_be_called_again_and_differentiated():
    (squares, total), pull = bn.vjp(lambda x, y: (x * x, (x + y).sum()), X, X)
    close(squares, X * X)
    close(total, 2 * X.sum())
    for weight in (1.0, 5.0):
        by_x, by_y = pull((X, np.array(weight)))
        close(by_x, 2 * X * X + weight)
        close(by_y, np.full(3, weight))
    close(bn.grad(lambda c: pull((c, np.array(0.0)))[0].sum())(X), 2 * X)


def test_a_parameter_passed_by_itself_is_differentiated_through_its_module(mode):
    model = nn.Linear(3, 1, bias=False).to(bn.float64)
    close(mode(bn.grad(lambda p: model(X).sum() + p["w"].sum()))({"w": model.weight})["w"], [X + 1])


def test_a_parameter_that_two_modules_share_is_updated_once(mode):
    first, second = (nn.Linear(3, 1, bias=False).to(bn.float64) for _ in range(2))
    second.weight = first.weight
    before, opt = first.weight.numpy(), optim.SGD([first, second], lr=1.0)
    grad = bn.grad(lambda models: (models[0](X) + 2 * models[1](X)).sum())
    mode(lambda: opt.update(grad([first, second])))()
    close(first.weight, before - 3 * X)


def test_grads_keep_their_parameters_through_tree_map():
    model = nn.Linear(3, 1).to(bn.float64)
    grads = bn.tree.map(lambda g: 2 * g, bn.grad(lambda m: m(X).sum())(model))
    assert isinstance(grads, bn.Grads) and list(grads) == ["weight", "bias"]
    close(grads[model.weight], [2 * X])
    assert model.bias in grads and bn.zeros(1) not in grads


class TestState:
    def test_an_older_handle_is_assigned_once_and_carries_the_gradient(self, mode):
        running = bn.zeros(3, dtype=bn.float64)

        def f(x):
            running.assign(running + x)
            return (running * x).sum()

        close(mode(bn.grad(f))(X), 2 * X)
        close(running, X)
        assert not running.requires_grad

    def test_a_handle_made_inside_carries_the_gradient(self, mode):
        def f(x):
            total = bn.zeros(3, dtype=bn.float64)
            total += x * x
            total[0] = 5 * x[1]
            return total.sum()

        close(mode(bn.grad(f))(X), [0, 2 * X[1] + 5, 2 * X[2]])

    def test_an_inner_write_keeps_the_outer_gradient(self, mode):
        def outer(x):
            seen = bn.zeros_like(x)
            inner = bn.grad(lambda y: (seen.assign(y * y), (seen * y).sum())[1])(x)
            return seen.sum() + inner.sum()

        close(mode(bn.grad(outer))(X), 2 * X + 6 * X)

    def test_a_write_to_the_argument_reaches_the_caller(self, mode):
        def f(x):
            x *= 3
            return (x * x).sum()

        x = bn.asarray(X)
        close(mode(bn.grad(f))(x), 18 * X)
        close(x, 3 * X)

    def test_tensors_that_the_function_keeps_do_not_keep_the_recording(self):
        kept = {"state": bn.zeros(50_000), "losses": []}

        def f(w):
            kept["state"] = bn.tanh(w + kept["state"])
            kept["losses"].append(bn.exp(w).sum())
            return kept["losses"][-1]

        w, in_use = bn.ones(50_000), []
        for _ in range(10):
            bn.grad(f)(w)
            in_use.append(bn.memory_stats()["in_use"])
        assert in_use[-1] - in_use[1] < w.nbytes

    def test_another_thread_does_not_record(self):
        model, seen = nn.Linear(1, 1), []

        def f(model):
            other = threading.Thread(target=lambda: seen.append((model.weight * 2).requires_grad))
            other.start()
            other.join()
            seen.append((model.weight * 2).requires_grad)
            return model.weight.sum()

        bn.grad(f)(model)
        assert seen == [False, True]


class TestBackward:
    def test_each_leaf_gets_its_gradient(self):
        x, y, unused = (bn.asarray(X, requires_grad=True) for _ in range(3))
        grads = (x * bn.exp(y) + x).sum().backward()
        close(grads[x], np.exp(X) + 1)
        close(grads[y], X * np.exp(X))
        assert unused not in grads and not grads[x].requires_grad

    def test_a_descent_loop(self, mode):
        w = bn.asarray(X, requires_grad=True)
        step = mode(lambda: w.assign(w - 0.25 * (w * w).sum().backward()[w]))
        for _ in range(3):
            step()
        close(w, X / 8)
        assert w.requires_grad

    def test_an_optimizer_takes_its_result(self):
        w = bn.asarray(X, requires_grad=True)
        optim.SGD([w], lr=0.25).update((w * w).sum().backward())
        close(w, X / 2)

    def test_results_for_different_tensors_do_not_mix(self):
        a, b, c = (bn.asarray(X, requires_grad=True) for _ in range(3))
        first, second = (a + b).sum().backward(), (b + 2 * c).sum().backward()
        with pytest.raises(bn.ArgumentError, match="trees differ"):
            bn.tree.map(bn.add, first, second)
        with pytest.raises(bn.ArgumentError, match="2 gradients"):
            optim.SGD([a, b, c]).update([first, second])
        close(bn.tree.map(bn.add, second, (3 * c + b).sum().backward())[c], [5, 5, 5])

    def test_through_a_compiled_function(self):
        f = bn.jit(lambda x: (x * x).sum())
        f(X)
        for _ in range(2):
            x = bn.asarray(X, requires_grad=True)
            close(f(x).backward()[x], 2 * X)
            close(f(3 * x).backward()[x], 18 * X)
        assert f.explain(x).startswith("python: runs on each call")

    def test_of_a_gradient(self):
        x = bn.asarray(X, requires_grad=True)
        close(bn.grad(lambda y: (y**3).sum())(x).sum().backward()[x], 6 * X)

    def test_inside_grad(self):
        def f(x):
            leaf = bn.asarray(x, requires_grad=True)
            return (leaf**3).sum().backward()[leaf].sum()

        close(bn.grad(f)(X), 6 * X)

    def test_it_consumes_the_tape_and_frees_it(self, no_old_garbage):
        x = bn.asarray(np.ones(100_000), requires_grad=True)
        before = bn.memory_stats()["in_use"]
        loss = bn.exp(bn.sin(x)).sum()
        assert bn.memory_stats()["in_use"] > before + x.nbytes
        loss.backward()
        assert bn.memory_stats()["in_use"] < before + 1000
        with pytest.raises(bn.TraceError, match="consumed"):
            loss.backward()

    def test_with_nothing_recorded_it_names_value_and_grad(self):
        with pytest.raises(bn.TraceError, match="value_and_grad"):
            nn.Linear(3, 1)(bn.ones(3)).sum().backward()

    def test_a_very_long_history(self):
        x = bn.asarray(np.array(1.0), requires_grad=True)
        kept, dropped = x, x
        for _ in range(100_000):
            kept, dropped = kept + x, dropped * 1.0
        del dropped
        assert kept.backward()[x].item() == 100_001


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: bn.grad(bn.exp)(X), bn.ShapeError, r"scalar.*\(3,\)"),
        (lambda: bn.grad(bn.sum)(np.arange(3)), bn.DTypeError, "int64"),
        (lambda: bn.grad(bn.argmax)(X), bn.DTypeError, "int64"),
        (lambda: bn.grad(bn.sum)("text"), bn.DTypeError, "str"),
        (lambda: bn.grad(bn.sum, argnums=1)(X), bn.ArgumentError, "argnums=1"),
        (lambda: bn.grad(lambda x: (x.sum(), x))(X), bn.ArgumentError, "has_aux"),
        (lambda: bn.grad(bn.sum, has_aux=True)(X), bn.ArgumentError, "pair"),
        (lambda: bn.grad(lambda x: np.sin(x).sum())(X), bn.TraceError, "stop_gradient"),
        (lambda: bn.vjp(bn.exp, X)[1](X[:2]), bn.ShapeError, r"\(3,\), got \(2,\)"),
        (lambda: bn.vjp(lambda x: (x, x), X)[1]((X,)), bn.ArgumentError, "2 items"),
        (lambda: bn.asarray([1], requires_grad=True), bn.DTypeError, "int64"),
    ],
)
def test_bad_input_raises_and_leaves_no_tape_open(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert "fused[exp]" in bn.jit(bn.exp).explain(X)
