"""Loops over rows: their gradients, what those cost, and writes to a row."""

import math

import numpy as np
import pytest
import torch

import burnish as bn
from plans import Plan

WIDTH = 64


def writes(xp, x):
    out = xp.zeros_like(x)
    for at in range(len(x)):
        out[at] = xp.sin(x[at])
    return (out * out).sum()


def recurrence(xp, x):
    out = xp.zeros_like(x)
    for at in range(1, len(x)):
        out[at] = xp.tanh(out[at - 1] + x[at])
    return (out * out).sum()


def indexes(xp, x):
    return sum(xp.sin(x[at]).sum() for at in range(len(x)))


def iterates(xp, x):
    return sum(xp.sin(row).sum() for row in x)


def overwrites(xp, x):
    out = x * 1
    for at in range(1, len(x)):
        out[at] = xp.tanh((out[at] + 0) * (out[at - 1] + 0))
    return out.sum()


def gathers(xp, x):
    return sum(xp.sin(x[at]).sum() for at in xp.arange(len(x)) // 2)


def scatters(xp, x):
    out = xp.zeros_like(x)
    for at in xp.arange(1, len(x)):
        out[at] = xp.tanh(out[at - 1] + x[at])
    return (out * out).sum()


def scanned_reads(xp, x):
    if xp is torch:
        return indexes(xp, x)
    return bn.scan(lambda c, at: (c + bn.sin(x[at]).sum(), None), 0.0, bn.arange(len(x)))[0]


def scanned_writes(xp, x):
    def turn(out, at):
        out[at] = bn.sin(x[at])
        return out, None

    if xp is torch:
        return writes(xp, x)
    return (bn.scan(turn, bn.zeros_like(x), bn.arange(len(x)))[0] ** 2).sum()


UNROLLED = [writes, recurrence, indexes, iterates, overwrites, gathers, scatters]
each_loop = pytest.mark.parametrize("loop", [*UNROLLED, scanned_reads, scanned_writes])
each_mode = pytest.mark.parametrize("mode", [lambda f: f, bn.jit], ids=["eager", "jit"])


def rows(count):
    return np.random.default_rng(count).normal(size=(count, WIDTH))


@each_loop
@each_mode
def test_the_gradient_is_pytorch_s(loop, mode):
    x = torch.tensor(rows(20), requires_grad=True)
    (expected,) = torch.autograd.grad(loop(torch, x), x)
    got = mode(bn.grad(lambda x: loop(bn, x)))(rows(20))
    np.testing.assert_allclose(got.numpy(), expected.numpy(), rtol=1e-10, atol=1e-13)


def moved_eagerly(gradient, x):
    with bn.profile() as profile:
        gradient(x)
    return sum(kernel.bytes for kernel in profile.kernels)


def moved_by_the_plan(gradient, x):
    def moved(launch):
        # A scatter writes only as much as it reads, and a gather reads only as much as it writes.
        reads = [] if "gather" in launch.name else launch.reads
        return reads + ([] if launch.kind.startswith("scatter") else launch.writes)

    return sum(math.prod(y.shape) for each in Plan(gradient, x).launches for y in moved(each))


@pytest.mark.parametrize("loop", UNROLLED)
@pytest.mark.parametrize("moved", [moved_eagerly, moved_by_the_plan])
def test_what_the_gradient_moves_grows_as_the_rows_do(loop, moved):
    short, long = (moved(bn.grad(lambda x: loop(bn, x)), bn.asarray(rows(n))) for n in (40, 160))
    assert long < 1.25 * 4 * short


@each_loop
def test_the_recording_holds_a_few_copies_of_the_rows(loop):
    x = bn.asarray(rows(200))
    before = bn.memory_stats()["in_use"]
    recorded = bn.vjp(lambda x: loop(bn, x), x)
    assert bn.memory_stats()["in_use"] - before < 10 * x.nbytes
    del recorded


@each_mode
@pytest.mark.parametrize(
    "write",
    [
        lambda row: row.__iadd__(1),
        lambda row: row.assign(0),
        lambda row: row.__setitem__(0, 5),
    ],
    ids=["+=", "assign", "item"],
)
def test_a_write_to_a_loop_s_row_raises(mode, write):
    w = bn.ones((2, 2))
    with pytest.raises(bn.ArgumentError, match=r"w\[i\] \+= v"):
        mode(lambda: [write(row) for row in w])()
    assert w.tolist() == [[1, 1], [1, 1]]


def test_a_compiled_function_does_not_write_to_a_row_either():
    bump = bn.jit(lambda x: x.assign(x + 1))
    bump(bn.ones(2))
    with pytest.raises(bn.ArgumentError, match="looped over"):
        bump(next(iter(bn.ones((2, 2)))))


def test_a_copy_of_a_row_may_be_written():
    first, _ = bn.ones((2, 2))
    own = first.copy()
    own += 1
    assert own.tolist() == [2, 2]
