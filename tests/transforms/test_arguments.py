"""Trees, numbers, complex tensors and bad input, for each transform."""

import os
import queue
import signal
import threading
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
import pytest

import burnish as bn
from burnish import nn
from ops.compare import raises
from ops.modes import in_both_modes


@dataclass
class Pair:
    left: object
    right: object


@dataclass
class Output(OrderedDict):
    logits: object
    loss: object = None

    def __post_init__(self):
        self["logits"] = self.logits


@pytest.mark.parametrize("transform", [bn.jit, bn.vmap, bn.checkpoint])
def test_a_dataclass_that_is_a_dict_of_its_fields(transform):
    f = transform(lambda given: Output(given["logits"] + given.logits))
    for value in range(3):
        got = f(Output(bn.asarray([value])))
        assert got.logits.tolist() == [2 * value] and got.loss is None
        assert list(got) == ["logits"] and got["logits"] is got.logits


def test_one_tensor_under_two_names_is_one_in_a_custom_vjp():
    @bn.custom_vjp
    def f(a, b):
        a += 1
        return 2 * b

    f.defvjp(lambda a, b: (f(a, b), None), lambda _, g: (g, 2 * g))
    value, gradient = bn.value_and_grad(lambda x: f(x, x))(1.0)
    assert (value.item(), gradient.item()) == (4, 3)


def test_vmap_takes_and_gives_trees(device):
    a, b = np.arange(6).reshape(2, 3), np.arange(3)
    f = bn.vmap(
        lambda p, scale, *, shift: {"sum": p.left * scale + p.right["b"] + shift, "same": scale},
        in_axes=(Pair(1, {"b": 0}), None),
        out_axes={"sum": -1, "same": None},
    )
    got = f(Pair(a, {"b": b}), bn.asarray(10), shift=b)
    assert got["sum"].tolist() == (a * 10 + 2 * b).tolist() and got["same"].shape == ()
    assert bn.vmap(lambda: 7, axis_size=2)().tolist() == [7, 7]


@in_both_modes
def test_empty_loops_and_batches(run, device):
    def sums(xs):
        return bn.scan(lambda c, x: (c + x, c * x), bn.ones(2), xs)

    last, ys = run(sums, np.ones((0, 2), "float32"))
    assert last.tolist() == [1, 1] and ys.shape == (0, 2)
    gradient = bn.vmap(bn.grad(lambda x: bn.cond(x[0, 0] > 0, lambda: sums(x)[0].sum(), x.sum)))
    assert run(gradient, np.ones((0, 3, 2), "float32")).shape == (0, 3, 2)
    assert run(lambda x: bn.scan(lambda c, e: (c, e), 0, x)[1], np.ones((3, 0))).shape == (3, 0)


def test_a_number_takes_the_dtype_of_its_match(device):
    xs = bn.asarray([0.5, 0.25], bn.float16)
    total, _ = bn.scan(lambda c, x: (c + x, None), 0, xs)
    assert (total.item(), total.dtype) == (0.75, bn.float16)
    for branches in [(lambda: 1, xs.sum), (xs.sum, lambda: 1)]:
        assert bn.cond(True, *branches).dtype == bn.float16


@in_both_modes
def test_complex_tensors_pass_through(run, device):
    def escape_time(c):
        def step(state):
            return state[0] * state[0] + c, state[1] + 1

        return bn.while_loop(lambda s: (abs(s[0]) < 2) & (s[1] < 9), step, (c, 0))[1]

    points = np.array([0, 1j, 1, 0.5 + 0.5j], "complex64")
    assert run(bn.vmap(escape_time), points).tolist() == [9, 9, 1, 4]
    turned = run(lambda z: bn.scan(bn.checkpoint(lambda c, x: (c * 1j, c + x)), 1j, z)[1], points)
    assert turned.tolist() == [1j, -1 + 1j, 1 - 1j, 1.5 + 0.5j]


def test_only_the_chosen_branch_runs_for_each_example(device):
    table = bn.asarray([10.0, 20.0])

    def look_up(i):
        return bn.cond(i < 2, lambda: table[i], lambda: 0.0)

    assert bn.jit(look_up)(bn.asarray(5)).item() == 0
    assert bn.vmap(look_up)(bn.asarray([5, 1, 7])).tolist() == [0, 20, 0]
    assert bn.vmap(look_up)(bn.asarray([5, 7])).tolist() == [0, 0]
    roots = bn.vmap(lambda x: bn.cond(x > 0, bn.sqrt, bn.negative, x))
    assert bn.grad(lambda x: roots(x).sum())(bn.asarray([-1.0, 4.0])).tolist() == [-1, 0.25]


def test_results_survive_and_inputs_stay(device):
    @bn.jit
    def doubled(x):
        return bn.scan(lambda c, _: (2 * c, c), x, length=3)

    x = bn.ones(2)
    first, second = doubled(x), doubled(x + 1)
    assert (x.tolist(), first[0].tolist(), second[0].tolist()) == ([1, 1], [8, 8], [16, 16])
    assert first[1][:, 0].tolist() == [1, 2, 4]


def test_a_scan_is_not_unrolled_and_vmap_does_not_loop():
    def plan(length, batch):
        f = bn.grad(lambda x: bn.scan(lambda c, _: (bn.sin(c), None), x, length=length)[0])
        return bn.jit(bn.vmap(f)).explain(bn.ones(batch))

    assert "scan of 5000 turns" in plan(5000, 700)
    assert len(plan(5000, 700).splitlines()) == len(plan(3, 2).splitlines())


def test_jacobians_of_trees_and_modules(device):
    def f(p, scale):
        return {"product": p["a"] * p["b"] * scale}, "note"

    p = {"a": bn.asarray([1.0, 2.0]), "b": bn.asarray(3.0)}
    for jacobian in (bn.jacrev, bn.jacfwd):
        blocks, aux = jacobian(f, argnums=(0, 1), has_aux=True)(p, 2.0)
        by_p, by_scale = bn.tree.map(bn.Tensor.tolist, blocks["product"])
        assert (by_p, by_scale, aux) == ({"a": [[6, 0], [0, 6]], "b": [2, 4]}, [3, 6], "note")
    layer, x = nn.Linear(2, 1), bn.asarray([5.0, 7.0])
    tangents = {"bias": np.array([100.0]), "weight": np.array([[1.0, 10.0]])}
    (_, count), (slope, flat) = bn.jvp(lambda m: (m(x), x.argmax()), (layer,), (tangents,))
    assert (slope.tolist(), count.item(), flat.item()) == ([175], 1, 0)
    assert bn.jacfwd(lambda m: m(x))(layer)[layer.weight].tolist() == [[[5, 7]]]


def test_custom_vjp_takes_fixed_arguments_keywords_and_none(device):
    def scaled(name, pair, factor=2):
        return pair[0] * pair[1] * factor

    f = bn.custom_vjp(scaled, nondiff_argnums=(0,))
    f.defvjp(
        lambda name, pair, factor: (f(name, pair, factor), {"factor": factor}),
        lambda name, saved, g: ((g * len(name) * saved["factor"], None), None),
    )
    gradients = bn.grad(lambda pair: f("four", pair, factor=5))((1.0, 2.0))
    assert [g.item() for g in gradients] == [20, 0]


def with_rules(bwd, f=bn.sin):
    custom = bn.custom_vjp(f)
    custom.defvjp(lambda x: (custom(x), None), bwd)
    return custom


def closing_over(w):
    f = with_rules(lambda _, g: (g,), lambda x: x * w)
    return bn.scan(lambda c, _: (f(c), None), w, length=2)[0]


def leaking(x):
    # A change to a list would be refused at once. One to a queue cannot be seen.
    kept = queue.SimpleQueue()
    bn.scan(lambda c, row: (c, kept.put(row + 1)), None, x)
    return kept.get() * 2


def count_up(x):
    return bn.while_loop(lambda v: v < 5, lambda v: v + 1, x)


BAD = [
    (lambda x: bn.vmap(bn.add)(x, x[:2]), bn.ShapeError, "one size"),
    (lambda x: bn.vmap(bn.sin, in_axes=1)(x), bn.ShapeError, "axis 1"),
    (lambda x: bn.vmap(bn.sin, in_axes=None)(x), bn.ArgumentError, "nothing is mapped"),
    (lambda x: bn.vmap(bn.sin, in_axes=(0, 0))(x), bn.ArgumentError, "2 entries"),
    (lambda x: bn.vmap(bn.sin, out_axes=None)(x), bn.ArgumentError, "out_axes"),
    (lambda x: bn.vmap(lambda m, x: x)(nn.ReLU(), x), bn.ArgumentError, "None in in_axes"),
    (lambda x: bn.vmap(lambda e: e if e > 0 else -e)(x), bn.TraceError, "bn.cond"),
    (lambda x: bn.vmap(lambda e: x[x > e])(x), bn.TraceError, "depends on values"),
    (lambda x: bn.scan(lambda c, e: (c, e), 0), bn.ArgumentError, "length"),
    (lambda x: bn.scan(lambda c, e: (c, e), 0, x, length=2), bn.ShapeError, "agree"),
    (lambda x: bn.scan(lambda c, e: (c, e), 0, x[0]), bn.ShapeError, "first axis"),
    (lambda x: bn.scan(lambda c, e: c, 0, x), bn.ArgumentError, "pair"),
    (lambda x: bn.scan(lambda c, e: (x, e), 0.0, x), bn.ShapeError, "initial carry"),
    (lambda x: bn.scan(lambda c, e: (c > 0, e), x, x), bn.DTypeError, "astype"),
    (lambda x: bn.scan(lambda c, e: ((c, c), e), x, x), bn.ArgumentError, "trees differ"),
    (lambda x: bn.scan(lambda c, e: (c, e.item()), x, x), bn.TraceError, "not known"),
    (lambda x: bn.scan(lambda c, _: (c, x), x, length=2**50), bn.OutOfMemory, "bytes"),
    (lambda x: bn.scan(lambda c, _: (c, x), x, length=2**63), bn.OutOfMemory, "too many"),
    (lambda x: bn.scan(lambda c, _: (c, x), x, length=2**70), bn.ArgumentError, "at most"),
    (lambda x: bn.cond(x > 0, bn.sin, bn.cos, x), bn.ShapeError, "one element"),
    (lambda x: bn.cond(True, bn.sin, bn.sum, x), bn.ShapeError, "false branch"),
    (lambda x: bn.while_loop(bn.any, bn.sum, x), bn.ShapeError, "initial value"),
    (lambda x: bn.grad(count_up)(x[0]), bn.TraceError, "bn.scan"),
    (leaking, bn.TraceError, "escaped"),
    (lambda x: bn.custom_vjp(bn.sin)(x), bn.ArgumentError, "defvjp"),
    (lambda x: bn.jacrev(with_rules(lambda _, g: g))(x), bn.ArgumentError, "tuple of 1"),
    (lambda x: bn.jacrev(with_rules(lambda _, g: (g[0],)))(x), bn.ShapeError, "float32"),
    (lambda x: bn.grad(closing_over)(x[0]), bn.TraceError, "as an argument"),
    (lambda x: bn.jvp(bn.sin, (x,), (x[:2],)), bn.ShapeError, "tangent"),
    (lambda x: bn.jacfwd(bn.argmax)(x), bn.DTypeError, "float results"),
    (lambda x: bn.grad(lambda z: abs(z).sum())(x * 1j), bn.DTypeError, "complex"),
    (lambda x: bn.jvp(lambda x: x * 1j, (x,), (x,)), bn.DTypeError, "complex"),
]


@pytest.mark.parametrize(("call", "error", "words"), BAD, ids=[row[2] for row in BAD])
def test_bad_input(call, error, words):
    x = bn.ones(3)
    with raises(error) as caught:
        call(x)
    assert words in str(caught.value)
    assert bn.grad(lambda x: (x * x).sum())(x).tolist() == [2, 2, 2]


class Own(Exception):
    pass


def fail(*_):
    raise Own


@pytest.mark.parametrize(
    "call",
    [
        bn.vmap(fail),
        bn.checkpoint(fail),
        lambda x: bn.scan(fail, 0, x),
        lambda x: bn.cond(True, bn.sin, fail, x),
        lambda x: bn.while_loop(bn.any, fail, x),
        bn.jacrev(bn.checkpoint(with_rules(fail))),
    ],
)
def test_the_users_exception_comes_through(call):
    with pytest.raises(Own):
        call(bn.ones(2))
    assert (bn.ones(()) + 1).item() == 2


@pytest.mark.skipif(os.name != "posix", reason="it sends itself a signal")
def test_ctrl_c_ends_an_endless_loop_and_changes_no_state(interruptible):
    turns = bn.zeros(())

    def step(x):
        turns.assign(turns + 1)
        return x

    endless = bn.jit(lambda x: bn.while_loop(lambda x: x > 0, step, x))
    assert endless(bn.zeros(())).item() == 0
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        endless(bn.ones(()))
    assert turns.item() == 0
