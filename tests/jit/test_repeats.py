"""A call like the last one takes a short way to its replay, on which no guard may be lost."""

import gc
import weakref

import numpy as np
import pytest

import burnish as bn
from burnish import nn
from burnish._jit.call import Call
from counted import Counted


def warmed(function, *args):
    compiled = bn.jit(function)
    for _ in range(12):
        compiled(*args)
    assert compiled._cache.recent is not None
    return compiled


def test_a_repeated_call_is_not_taken_apart(monkeypatch):
    model, x = nn.Linear(2, 2), np.ones(2, np.float32)
    compiled = warmed(lambda m, x, y, n, word: (m(x) * n + y, x), model, x, bn.ones(2), 2.5, "a")
    monkeypatch.setattr(Call, "__init__", None)
    for given in (3 * x, bn.asarray(3 * x)):
        got, same = compiled(model, given, x, 2.5, "a")
        assert got.tolist() == pytest.approx((model(3 * x) * 2.5 + 1).tolist())
        assert same.tolist() == [3, 3]
    assert same is given


def describing(x, y, n=1):
    return x * 2, x is y, repr(n), type(x).__name__, y


X, Y = np.arange(2, dtype=np.float32), np.ones(2, np.float32)


@pytest.mark.parametrize(
    "make",
    [
        lambda: (X, X, 0.0),
        lambda: (*[bn.ones(2)] * 2, 0.0),
        lambda: (X, Y, -0.0),
        lambda: (X, Y, 0),
        lambda: (X, Y, False),
        lambda: (X, Y, np.float64(0)),
        lambda: (X, Y, [0.0]),
        lambda: (X, Y),
        lambda: (X, None, 0.0),
        lambda: (X.astype(np.int32), Y, 0.0),
        lambda: (X[None], Y, 0.0),
        lambda: (np.arange(5, dtype=np.float32), Y, 0.0),
        lambda: (nn.Parameter(X), Y, 0.0),
        lambda: ([1], Y, 0.0),
    ],
)
def test_other_arguments_get_their_own_answer(make):
    def shown(result):
        return [(x.dtype, x.tolist()) if isinstance(x, bn.Tensor) else x for x in result]

    assert shown(warmed(describing, X, Y, 0.0)(*make())) == shown(bn.jit(describing)(*make()))


def test_an_argument_by_name_is_seen():
    compiled = warmed(lambda x, n=1: x * n, X)
    assert compiled(X, n=3).tolist() == [0, 3]


def test_a_changed_or_another_model_is_seen():
    model, x = nn.Sequential(nn.ReLU()), bn.asarray([-1.0])
    compiled = warmed(lambda m, x: m(x), model, x)
    assert compiled(nn.Sequential(nn.Identity()), x).item() == -1
    assert [compiled(model, x).item() for _ in range(12)] == [0] * 12
    model[0] = nn.Identity()
    assert compiled(model, x).item() == -1


def test_a_tensor_that_the_function_also_reaches_is_told_apart():
    own = bn.ones(2)
    compiled = warmed(lambda x: x + (x is own), bn.ones(2))
    assert compiled(own).tolist() == [2, 2]


def test_an_array_gets_what_is_written_to_it():
    def bump(x):
        x += 1

    array = np.zeros(2, np.float32)
    warmed(bump, bn.zeros(2))(array)
    assert array.tolist() == [1, 1]


def test_transforms_and_the_switch_are_obeyed(monkeypatch):
    counted, x = Counted(lambda x: (x * x).sum()), bn.asarray([3.0])
    for inside in (bn.grad, lambda f: bn.jit(bn.grad(f))):
        for _ in range(12):
            counted(x)
        assert inside(lambda x: counted.jitted(x))(x).tolist() == [6]
    for _ in range(12):
        counted(x)
    runs = counted.runs
    monkeypatch.setenv("BURNISH_JIT", "0")
    counted(x)
    assert counted.runs == runs + 1


def test_it_keeps_no_weight_alive():
    model = nn.Linear(2, 2)
    compiled = warmed(lambda m, x: m(x), model, X)
    replay = weakref.ref(compiled._cache.recent)
    del model
    gc.collect()
    assert replay() is None
