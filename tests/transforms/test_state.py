"""Assignments and random numbers under the transforms."""

import numpy as np
import pytest

import burnish as bn
from burnish import nn, optim
from ops.compare import raises
from ops.modes import in_both_modes

maybe_compiled = pytest.mark.parametrize("wrap", [lambda f: f, bn.jit], ids=["eager", "jit"])


@maybe_compiled
def test_a_loop_assigns_in_each_turn_and_a_branch_only_if_taken(wrap, device):
    total, taken = bn.zeros(()), bn.zeros(2, bn.int32)

    def count(side):
        taken[side] += 1

    def turn(carry, x):
        total.assign(2 * total + x)
        bn.cond(x > 1, lambda: count(0), lambda: count(1))
        return carry, total

    run = wrap(lambda xs: bn.scan(turn, None, xs)[1])
    assert run(bn.asarray([1.0, 2.0, 3.0])).tolist() == [1, 4, 11]
    assert run(bn.asarray([0.0, 0.0, 5.0])).tolist() == [22, 44, 93]
    assert (total.item(), taken.tolist()) == (93, [3, 3])


@maybe_compiled
@pytest.mark.parametrize(
    "transform",
    [
        bn.checkpoint,
        lambda f: lambda x: bn.scan(lambda c, _: (f(c), None), x, length=1)[0],
        lambda f: lambda x: bn.cond(x > 0, f, bn.sin, x),
    ],
    ids=["checkpoint", "scan", "cond"],
)
def test_an_assignment_happens_once_and_carries_its_gradient(transform, wrap, device):
    calls, seen = bn.zeros(()), bn.zeros(())

    def f(x):
        calls.assign(calls + 1)
        seen.assign(x)
        return 3 * x * seen

    x = bn.asarray(2.0)
    assert wrap(bn.grad(transform(f)))(x).item() == 12
    assert (calls.item(), seen.item(), x.item()) == (1, 2, 2)


@maybe_compiled
@pytest.mark.parametrize(
    "call", [lambda f, *xs: bn.checkpoint(f)(*xs), lambda f, *xs: bn.cond(True, f, f, *xs)]
)
def test_an_argument_is_the_callers_own_handle(call, wrap):
    x = bn.asarray(2.0)

    def f(a, b):
        a *= 3
        return b + x

    assert (wrap(lambda x: call(f, x, x))(x).item(), x.item()) == (12, 6)


def test_a_tensor_that_is_mapped_twice_is_one_handle():
    def f(a, b):
        a *= 3
        return b

    x = bn.asarray([1.0, 2.0])
    assert bn.vmap(f)(x, x).tolist() == [3, 6]


def noisy(x):
    return x * bn.random.uniform(x.shape)


NOISY = {
    "checkpoint": bn.checkpoint(noisy),
    "scan": lambda x: bn.scan(lambda c, _: (noisy(c), None), x, length=3)[0],
    "cond": lambda x: bn.cond(x[0] > 0, noisy, lambda v: noisy(noisy(v)), x),
}


@maybe_compiled
@pytest.mark.parametrize("name", NOISY)
@pytest.mark.parametrize("order", ["vmap of grad", "grad of vmap"])
def test_the_gradient_sees_the_same_random_numbers(name, order, wrap, device):
    f, x = NOISY[name], bn.asarray([[1.0, 1.0], [-1.0, -1.0], [1.0, 1.0]])

    def with_gradient(f):
        return bn.grad(lambda x: (lambda y: (y.sum(), y))(f(x)), has_aux=True)

    run = wrap(bn.vmap(with_gradient(f)) if order == "vmap of grad" else with_gradient(bn.vmap(f)))
    seen = []
    for _ in range(2):
        gradient, y = run(x)
        np.testing.assert_allclose(gradient.numpy(), (y / x).numpy(), rtol=1e-6)
        seen += gradient.flatten().tolist()
    assert len(set(seen)) == 12


def test_loops_draw_what_plain_code_draws(device):
    bn.random.seed(5)
    expected = [bn.random.uniform(2).tolist() for _ in range(6)]
    bn.random.seed(5)
    scanned = bn.scan(lambda c, _: (c, bn.random.uniform(2)), None, length=3)[1].tolist()
    looped = bn.while_loop(
        lambda s: s[0] < 2, lambda s: (s[0] + 1, bn.random.uniform(2)), (0, bn.zeros(2))
    )
    assert (scanned, looped[1].tolist()) == (expected[:3], expected[4])
    assert bn.random.uniform(2).tolist() == expected[5]


@in_both_modes
def test_each_example_draws_its_own_numbers(run, device):
    def rejection(bound):
        return bn.while_loop(lambda u: u > bound, lambda _: bn.random.uniform(()), 1.0)

    bounds = np.full((20, 30), 0.5, "float32")
    bounds[0] = 0.25
    bn.random.seed(0)
    drawn = run(bn.vmap(bn.vmap(rejection)), bounds).numpy()
    assert (drawn <= bounds).all() and len(np.unique(drawn)) == drawn.size
    assert abs(drawn[1:].mean() - 0.25) < 0.02


def test_a_batched_value_cannot_leave_by_assignment(device):
    outer, kept = bn.zeros(()), []

    def add(x):
        total = outer
        total += x

    def add_in_branch(x):
        bn.cond(x > 0, lambda: outer.assign(outer + 1), lambda: None)

    for write in (outer.assign, add, add_in_branch, lambda x: outer.__setitem__(..., x)):
        with raises(bn.TraceError) as caught:
            bn.vmap(write)(bn.ones(3))
        assert "cannot be assigned" in str(caught.value)
    bn.vmap(lambda x: (kept.append(x), outer.assign(outer + 1))[1])(bn.ones(3))
    assert outer.item() == 1
    with pytest.raises(bn.TraceError, match="escaped"):
        kept[0] + 1


def test_per_example_gradients_of_a_model(device):
    bn.random.seed(0)
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(0), nn.Linear(16, 3)
    )
    x, y = bn.random.normal((5, 2, 6, 6)), bn.asarray([0, 1, 2, 1, 0])
    gradient = bn.grad(lambda m, x, y: nn.functional.cross_entropy(m(x), y))
    batched = bn.jit(bn.vmap(gradient, in_axes=(None, 0, 0)))(model, x, y)
    for i in range(5):
        for name, expected in gradient(model, x[i], y[i]).items():
            np.testing.assert_allclose(batched[name][i].numpy(), expected.numpy(), atol=1e-5)
    assert batched[model[0].weight] is batched["0.weight"]


def test_whole_training_steps_run_in_a_scan(device):
    def trained(loop):
        bn.random.seed(0)
        model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.2), nn.Linear(8, 1))
        optimizer = optim.Adam(model, lr=optim.cosine(0.1, steps=5))

        def step(x):
            loss, grads = bn.value_and_grad(lambda m: bn.checkpoint(m)(x).var())(model)
            optimizer.update(grads)
            return loss

        return loop(step, bn.random.normal((5, 4, 3))).numpy(), model[0].weight.numpy()

    plain = trained(lambda step, xs: bn.stack([step(x) for x in xs]))
    scanned = trained(lambda step, xs: bn.scan(lambda _, x: (None, step(x)), None, xs)[1])
    for got, expected in zip(scanned, plain, strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-6)


def test_backward_goes_through_every_transform(device):
    w = bn.asarray([1.0, 2.0], requires_grad=True)
    cubes = bn.scan(lambda c, _: (bn.checkpoint(lambda v: v * w)(c), None), bn.ones(2), length=3)[0]
    total = bn.vmap(lambda c: bn.cond(c > 2, lambda: 2 * c, lambda: c))(cubes).sum()
    assert total.backward()[w].tolist() == [3, 24]


@maybe_compiled
def test_checkpoint_does_not_keep_what_it_computes(wrap, no_old_garbage):
    x, weight, live = bn.ones((256, 64)), bn.eye(64), {}

    def block(x):
        for _ in range(8):
            x = bn.tanh(x @ weight)
        return x

    for name, f in {"plain": block, "checkpoint": bn.checkpoint(block)}.items():
        before = bn.memory_stats()["in_use"]
        y, pull = bn.vjp(wrap(f), x)
        live[name] = (bn.memory_stats()["in_use"] - before) / x.nbytes
        del y, pull
    assert live["plain"] >= 8 and live["checkpoint"] < 1.5
