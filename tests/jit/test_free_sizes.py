"""An axis that has been seen to change is free: a new size runs no Python, and is as right."""

import builtins
import copy
import json
import math
import pickle
import threading

import numpy as np
import pytest
import torch

import burnish as bn
from burnish import nn, optim
from counted import Counted

pytestmark = pytest.mark.usefixtures("device")
SIZES = (3, 4, 9, 2, 1, 17, 4100)


def rows(n, width=6):
    return np.random.default_rng(n).standard_normal((n, width)).astype(np.float32)


def check(f, sizes=SIZES):
    """Compare `f(bn, tensor)`, compiled, with `f(np, array)`. Return how often its Python ran."""
    compiled = Counted(lambda x: f(bn, x))
    for n in sizes:
        got, expected = compiled(bn.asarray(rows(n))), f(np, rows(n))
        assert got.shape == expected.shape
        np.testing.assert_allclose(got.numpy(), expected, rtol=1e-4, atol=1e-4)
    return compiled.runs


FORMULAS = {
    "len": lambda xp, x: x.reshape(len(x), 2, -1).max(1),
    "root": lambda xp, x: x.sum(0) / math.sqrt(len(x)),
    "power": lambda xp, x: x * len(x) ** -0.5 + x.size**2 % 7,
    "ceil": lambda xp, x: x[: math.ceil(len(x) * 0.3)],
    "cut": lambda xp, x: x[:2048],
    "last": lambda xp, x: x[len(x) - 1] + x[len(x) // 2],
    "emptied": lambda xp, x: xp.concatenate([x[2:], x[:1] * 2]).sum(0),
    "stepped": lambda xp, x: x[::-3],
    "positions": lambda xp, x: x * xp.arange(len(x))[:, None] / len(x),
    "made": lambda xp, x: xp.full((len(x) + 1, 2), len(x)),
    "type": lambda xp, x: x * (2 if type(x.shape[0]) is int and isinstance(int, type) else 3),
    "listed": lambda xp, x: xp.asarray(x.shape),
    "copied": lambda xp, x: x * copy.deepcopy(x.shape)[0] if isinstance(len(x), int) else x,
}


@pytest.mark.parametrize("name", FORMULAS)
def test_arithmetic_on_a_size_needs_no_more_python(name):
    assert check(FORMULAS[name]) == 2


def test_a_branch_on_a_size_is_traced_once_each_way():
    def f(xp, x):
        return x + 1 if len(x) > 8 else x * 2

    assert check(f, (3, 4, 9, 5, 20, 8, 2, 300)) == 3


NUMBERS = {
    "range": lambda xp, x: sum(x[i] * i for i in range(len(x))),
    "rows": lambda xp, x: sum(row for row in x),
    "int": lambda xp, x: x[: int(len(x) * 0.7) + 1],
    "numpy": lambda xp, x: x * np.linspace(0, 1, len(x), dtype=np.float32)[:, None],
    "log": lambda xp, x: x * math.log(len(x)),
    "key": lambda xp, x: x * {4: 2.0, 9: 3.0}.get(len(x), 1.0),
    "text": lambda xp, x: x * len(f"{x.shape}"),
    "json": lambda xp, x: x * len(json.dumps(x.shape)),
    "bits": lambda xp, x: x * len(x).bit_length() + (len(x) & 3),
    "repeat": lambda xp, x: xp.stack([x[0]] * len(x)),
    "weak": lambda xp, x: x + np.float32(1) / len(x),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_code_that_needs_the_plain_number_gets_it(name):
    check(NUMBERS[name], (3, 4, 9, 12, 4, 1, 9))


def test_only_the_axis_that_is_needed_is_fixed():
    f = Counted(lambda x: sum(x[:, at] for at in range(x.shape[1])))
    for n in range(2, 12):
        for width in (2, 3):
            np.testing.assert_allclose(f(rows(n, width)), rows(n, width).sum(1), atol=1e-5)
    assert f.runs <= 5


def test_returned_sizes_are_plain_numbers():
    f = Counted(lambda x: (x.shape, {"half": len(x) / 2}, x + 1))
    for n in SIZES:
        shape, named, _ = f(bn.ones((n, 2)))
        assert json.dumps([shape, named]) == json.dumps([(n, 2), {"half": n / 2}])
    assert f.runs == 2


def test_stored_sizes_are_plain_numbers():
    seen = []

    @bn.jit
    def f(x):
        if len(x) > 3:
            seen.append({"shape": x.shape})
        return x * 2, len(x)

    assert [type(f(bn.ones(n))[1]) for n in (2, 5, 6)] == [int] * 3
    assert json.dumps(seen) == '[{"shape": [5]}, {"shape": [6]}]'


def test_a_size_that_escapes_unseen_acts_as_its_number():
    @bn.jit
    def f(x):
        n = len(x)
        return (lambda: n) if n > 3 else None

    f(bn.ones(2))
    n = f(bn.ones(5))()
    assert (n + 1, n * 0.5, list(range(n))[-1], {5: "a"}[n], f"{n}") == (6, 2.5, 4, "a", "5")
    assert type(pickle.loads(pickle.dumps(n))) is int


def test_sizes_that_do_not_fit_raise_as_in_plain_code():
    f = bn.jit(lambda x, y: bn.zeros(len(x) - 3).sum() + (x + y).sum() / (len(x) - 7))
    for n in (4, 5):
        f(bn.ones(n), bn.ones(n))
    with pytest.raises(bn.ShapeError, match=r"\(5,\) and \(6,\)"):
        f(bn.ones(5), bn.ones(6))
    with pytest.raises(bn.ShapeError, match="negative"):
        f(bn.ones(2), bn.ones(2))
    assert f(bn.ones(9), bn.ones(1)).item() == 9
    assert f(bn.ones(8), bn.ones(8)).item() == 16


def test_a_size_that_overflows_raises():
    f = bn.jit(lambda x: bn.broadcast_to(x[0], (len(x),) * 4))
    assert [f(bn.ones(n)).size for n in (2, 3)] == [16, 81]
    with pytest.raises(bn.ShapeError):
        f(bn.ones(1 << 20))


def test_an_empty_argument_is_no_free_size():
    f = bn.jit(lambda x: x.sum() + len(x))
    assert [f(bn.ones(n)).item() for n in (2, 3, 0, 4, 0)] == [4, 6, 0, 8, 0]


def test_an_argument_of_any_size_is_written():
    def double(x):
        x += x

    f = Counted(double)
    for n in SIZES:
        f(x := bn.asarray(rows(n)))
        assert np.array_equal(x.numpy(), rows(n) * 2)
    assert f.runs == 2


def test_len_and_sqrt_are_themselves_afterwards_and_work_on_other_threads():
    before, found = (len, math.sqrt), []
    f = bn.jit(lambda x: x / math.sqrt(len(x)))

    def other():
        found.extend(f(bn.ones(n * n)).sum().item() for n in (1, 2, 4, 8))

    threads = [threading.Thread(target=other) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(found) == sorted([1, 2, 4, 8] * 4)
    assert (builtins.len, math.sqrt) == before and "type" not in globals()


def network(nn):
    return nn.Sequential(
        *(nn.Conv1d(6, 8, 3, stride=2, padding=1), nn.BatchNorm1d(8), nn.ReLU()),
        *(nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(8, 3)),
    )


def test_training_on_changing_sizes_is_pytorchs():
    model, peer = network(nn), network(torch.nn)
    peer.load_state_dict({k: torch.tensor(v.numpy()) for k, v in model.state_dict().items()})
    ours = optim.SGD(model, lr=0.1, momentum=0.9, weight_decay=0.01)
    theirs = torch.optim.SGD(peer.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)

    def loss(model, x, y):
        return nn.functional.cross_entropy(model(x), y)

    step = Counted(lambda x, y: ours.update(bn.grad(loss)(model, x, y)))
    for batch, length in [(4, 9), (5, 12), (2, 30), (7, 3), (3, 8), (6, 21), (2, 5)]:
        x, y = rows(batch * length).reshape(batch, 6, length), np.arange(batch) % 3
        step(x, y)
        theirs.zero_grad()
        torch.nn.functional.cross_entropy(peer(torch.tensor(x)), torch.tensor(y)).backward()
        theirs.step()
    assert step.runs == 2
    for name, value in model.state_dict().items():
        np.testing.assert_allclose(value.numpy(), peer.state_dict()[name], atol=2e-3, rtol=2e-3)


def test_a_bad_index_at_a_new_size_leaves_all_state():
    table = nn.Embedding(5, 4)
    model = nn.Sequential(table, nn.Linear(4, 4), nn.Linear(4, 1))
    optimizer = optim.Adam(model)
    step = bn.jit(lambda ids: optimizer.update(bn.grad(lambda m: m(ids).sum())(model)))
    for n in (2, 3):
        step(np.arange(n))
    before = {name: x.tolist() for name, x in model.state_dict().items()}
    with pytest.raises(bn.IndexOutOfRange):
        step(np.arange(6))
        bn.synchronize()
    assert {name: x.tolist() for name, x in model.state_dict().items()} == before
