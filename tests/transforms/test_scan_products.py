"""The gradient of a scan that multiplies by a shared weight, against a Python loop in PyTorch."""

import functools

import numpy as np
import pytest
import torch

import burnish as bn
from export.onnx.runtime import Exported
from ops.arrays import BFLOAT16, FLOAT32, FLOAT64, cast, rng_for, whole, widen
from ops.compare import assert_close, assert_equal, noting

WIDTH = 5
# From the library, the state, a row of the sequence and two weights, to the next state.
BODIES = {
    "plain": lambda xp, h, x, w, u: xp.tanh(h @ w + x),
    "transposed": lambda xp, h, x, w, u: xp.tanh(h @ w.T + x @ u),
    "twice": lambda xp, h, x, w, u: xp.tanh(xp.tanh(h @ w) @ w.T + x @ w),
    "also elsewhere": lambda xp, h, x, w, u: xp.tanh(h @ w + x * w[0] + (w * u).sum(0)),
    "sliced": lambda xp, h, x, w, u: xp.tanh(h[:, :2] @ w[:2] + x[:, 1:4] @ w[:, 2:].T),
    "reshaped": lambda xp, h, x, w, u: xp.tanh(h @ w.T.reshape(-1).reshape(WIDTH, WIDTH) + x),
    "broadcast": lambda xp, h, x, w, u: xp.tanh(h @ xp.broadcast_to(w[1], w.shape) + x),
    "on the left": lambda xp, h, x, w, u: xp.tanh(w @ h.T).T + x,
    "by itself": lambda xp, h, x, w, u: xp.tanh(h @ (w @ w) + x @ (u @ w.T)),
    "computed": lambda xp, h, x, w, u: xp.tanh(h @ (w * x[0]) + x),
    "the state itself": lambda xp, h, x, w, u: (h + x) @ w,
    "one after another": lambda xp, h, x, w, u: (h @ w) @ u + x,
    "with further axes": lambda xp, h, x, w, u: xp.tanh(xp.stack([h, x]) @ w).prod(0) + x[0] @ u,
    "too many to save": lambda xp, h, x, w, u: sum(xp.sin((h + n * x) @ w) for n in range(10)) / 9,
}
every_body = pytest.mark.parametrize("name", BODIES)


def unrolled(turn, state, rows, reverse=False):
    outputs = [None] * len(rows)
    for at in range(len(rows))[:: -1 if reverse else 1]:
        state, outputs[at] = turn(state, rows[at])
    return state, torch.stack(outputs) if outputs else rows * 0


def loss(xp, name, h, xs, w, u, reverse=False):
    def turn(h, x):
        return BODIES[name](xp, h, x, w, u), h @ u.T

    last, outputs = (bn.scan if xp is bn else unrolled)(turn, h, xs, reverse=reverse)
    return xp.sin(last).sum() + xp.sin(outputs).sum()


def draw(length=4, batch=3, more=(), dtype=FLOAT64):
    shapes = (batch, WIDTH), (length, batch, WIDTH), (WIDTH, WIDTH), (WIDTH, WIDTH)
    rng = rng_for(length, batch, more)
    return [cast(rng.normal(size=(*more, *shape)) / 2, dtype) for shape in shapes]


def check(transform, name, arrays, **options):
    """`transform(library, f)` is a function of the arrays. A library has `grad` and `vmap`."""
    theirs = transform(torch.func, functools.partial(loss, torch, name, **options))
    expected = bn.tree.leaves(theirs(*(torch.tensor(widen(x)) for x in arrays)))
    ours = transform(bn, functools.partial(loss, bn, name, **options))
    for function in ours, bn.jit(ours):
        got = bn.tree.leaves(function(*map(bn.asarray, arrays)))
        for at, (result, exact) in enumerate(zip(got, expected, strict=True)):
            with noting(f"result {at}", options):
                assert_close(result, exact.numpy(), arrays[0].dtype, 256, floor=1)


def by_all(library, f):
    return library.grad(f, (0, 1, 2, 3))


@every_body
def test_gradients(name):
    check(by_all, name, draw())
    check(by_all, name, draw(), reverse=True)


def test_on_each_device(device):
    check(by_all, "twice", draw(dtype=FLOAT32))


@pytest.mark.parametrize("wanted", [0, 1, 2, 3, (0, 3)], ids=str)
@pytest.mark.parametrize("name", ["transposed", "also elsewhere"])
def test_the_others_are_frozen(name, wanted):
    check(lambda library, f: library.grad(f, wanted), name, draw())


@pytest.mark.parametrize(("length", "batch"), [(0, 3), (1, 3), (1, 1), (3, 0)])
def test_short_and_empty_loops(length, batch):
    check(by_all, "twice", draw(length, batch))


@every_body
def test_second_derivatives(name):
    def of_the_norm(library, f):
        return by_all(library, lambda *x: sum((g * g).sum() for g in by_all(library, f)(*x)))

    check(of_the_norm, name, draw(3))


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("name", ["transposed", "also elsewhere", "by itself"])
def test_forward_derivatives(name):
    def along_the_inputs(library, f):
        return lambda *x: (library.jvp(f, x, x), library.jvp(by_all(library, f), x, x))

    check(along_the_inputs, name, draw(3))


@pytest.mark.parametrize("axes", [(0, 0, None, None), (None, None, 0, None), (0, 0, 0, 0)], ids=str)
@pytest.mark.parametrize("name", ["transposed", "twice"])
def test_vmap_within_and_around_the_gradient(name, axes):
    arrays = [x[0] if axis is None else x for x, axis in zip(draw(more=(2,)), axes, strict=True)]
    check(lambda library, f: library.vmap(by_all(library, f), axes), name, arrays)
    check(lambda it, f: by_all(it, lambda *x: it.vmap(f, axes)(*x).sum()), name, arrays)


def test_nested_loops_share_a_weight():
    def nested(xp, h, xs, w, u):
        loop = bn.scan if xp is bn else unrolled

        def outer(h, x):
            inner = loop(lambda h, row: (xp.tanh(h @ w + row), h @ u), xp.tanh(h @ w.T), xs * x)
            return inner[0] @ u, inner[1].sum(0)

        return sum(xp.sin(y).sum() for y in loop(outer, h, xs))

    arrays = draw(3)
    expected = by_all(torch.func, functools.partial(nested, torch))(*map(torch.tensor, arrays))
    gradient = by_all(bn, functools.partial(nested, bn))
    for function in gradient, bn.jit(gradient):
        for result, exact in zip(function(*map(bn.asarray, arrays)), expected, strict=True):
            assert_close(result, exact.numpy(), FLOAT64, 256)


def test_a_stopped_gradient_does_not_reach_the_weight():
    h, xs, w, _ = map(bn.asarray, draw())

    def total(w, stop):
        return bn.scan(lambda h, x: (bn.tanh(h @ stop(w) + x @ w), None), h, xs)[0].sum()

    frozen = bn.asarray(w.numpy())
    constant = bn.grad(total)(w, lambda _: frozen)
    assert_close(bn.grad(total)(w, bn.stop_gradient), constant.numpy(), FLOAT64, 16)


@pytest.mark.parametrize("state", [FLOAT32, BFLOAT16], ids=str)
def test_the_gradient_of_a_bfloat16_weight_is_rounded_once(state):
    xs = whole(0, 2)(rng_for(), (700, 3, WIDTH), state)

    def total(w):
        return bn.scan(lambda h, x: (h + x @ w, None), bn.zeros((3, WIDTH), state), xs)[0].sum()

    exact = np.broadcast_to(widen(xs).sum((0, 1))[:, None], (WIDTH, WIDTH))
    for gradient in bn.grad(total), bn.jit(bn.grad(total)):
        assert_equal(gradient(bn.zeros((WIDTH, WIDTH), BFLOAT16)), exact, BFLOAT16)


@pytest.mark.parametrize("name", ["transposed", "also elsewhere"])
def test_files_with_a_free_length_and_batch(name, tmp_path):
    gradient, examples = by_all(bn, functools.partial(loss, bn, name)), draw(dtype=FLOAT32)
    axes = {"h": {0: "batch"}, "xs": {0: "length", 1: "batch"}}
    options = {"input_names": ["h", "xs", "w", "u"], "dynamic_batch": False, "dynamic_axes": axes}
    bn.export(gradient, tuple(examples), tmp_path / "a.burnish", **options)
    program = bn.load_program(tmp_path / "a.burnish")
    for form in program, Exported(gradient, examples, tmp_path, **options):
        for sizes in (1, 1), (7, 2):
            arrays = draw(*sizes, dtype=FLOAT32)
            oracle = by_all(torch.func, functools.partial(loss, torch, name))
            expected = oracle(*(torch.tensor(widen(x)) for x in arrays))
            for result, exact in zip(form(*arrays), expected, strict=True):
                assert_close(bn.asarray(result), exact.numpy(), FLOAT32, 256, floor=1)


@pytest.mark.parametrize("reverse", [False, True])
def test_outputs_that_are_a_row_of_the_sequence_or_repeat(reverse):
    def loop(xp, h, xs, w, u):
        def turn(h, x):
            y = xp.tanh(h @ w + x)
            return y, (x, y, y, h, w)

        if xp is bn:
            return bn.scan(turn, h, xs, reverse=reverse)[1]
        return [
            unrolled(lambda *it, at=at: (turn(*it)[0], turn(*it)[1][at]), h, xs, reverse)[1]
            for at in range(5)
        ]

    def both(xp, library, *inputs):
        def total(*inputs):
            return sum(xp.sin(y * at).sum() for at, y in enumerate(loop(xp, *inputs), 1))

        return *loop(xp, *inputs), *by_all(library, total)(*inputs)

    arrays, ours = draw(), functools.partial(both, bn, bn)
    expected = both(torch, torch.func, *map(torch.tensor, arrays))
    for function in ours, bn.jit(ours):
        tensors = [bn.asarray(x) for x in arrays]
        results = function(*tensors)
        for result, exact in zip(results, expected, strict=True):
            assert_close(result, exact.numpy(), FLOAT64, 256, floor=1)
        results[0][0], results[1][0] = 0, 0
        assert_equal(tensors[1], arrays[1])
        assert_close(results[2], expected[2].numpy(), FLOAT64, 256)


@pytest.mark.parametrize("name", ["Linear", "GRUCell"])
def test_a_layer_in_the_loop(name):
    ours, theirs = getattr(bn.nn, name)(WIDTH, WIDTH), getattr(torch.nn, name)(WIDTH, WIDTH)
    theirs.load_state_dict({key: torch.tensor(x.numpy()) for key, x in ours.state_dict().items()})
    h, xs = draw(dtype=FLOAT32)[:2]

    def total(xp, loop, layer, h, xs):
        def turn(h, x):
            h = xp.tanh(layer(h) + x) if name == "Linear" else layer(x, h)
            return h, h

        return xp.sin(loop(turn, h, xs)[1]).sum()

    total(torch, unrolled, theirs, torch.tensor(h), torch.tensor(xs)).backward()
    gradient = bn.grad(functools.partial(total, bn, bn.scan))
    for function in gradient, bn.jit(gradient):
        gradients = function(ours, bn.asarray(h), bn.asarray(xs))
        for key, parameter in theirs.named_parameters():
            assert_close(gradients[key], parameter.grad.numpy(), FLOAT32, 32)
