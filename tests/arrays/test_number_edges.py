"""Numbers at the edges: 16-bit sums and roundings, the digits of lists, and infinities."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import burnish as bn
from burnish.nn import functional as F

each_half = pytest.mark.parametrize("half", ["float16", "bfloat16"])
# A 16-bit sum of ones stops at 2,048 or at 256.
TERMS = 2560


@pytest.fixture(params=[lambda f: f, bn.jit], ids=["eager", "jit"])
def mode(request):
    return request.param


def wide(x):
    return x.astype(bn.float64).numpy()


@each_half
@pytest.mark.parametrize(
    "uses",
    [
        lambda w: sum(w.astype(bn.float32).sum() for _ in range(TERMS)),
        lambda w: sum(w[0].astype(bn.float32) for _ in range(TERMS)),
        lambda w: bn.scan(lambda c, _: (c + w.astype(bn.float32).sum(), None), 0.0, length=TERMS)[
            0
        ],
        lambda w: w[bn.zeros(TERMS, bn.int64)].astype(bn.float32).sum(),
        lambda w: bn.broadcast_to(w, (TERMS, 8)).astype(bn.float32).sum(),
    ],
    ids=["loop", "element", "scan", "gather", "broadcast"],
)
def test_the_terms_of_a_16_bit_gradient_add_up(mode, half, uses):
    gradient = mode(bn.grad(uses))(bn.ones(8, half))
    assert (gradient.dtype.name, gradient[0].item()) == (half, TERMS)


@each_half
@pytest.mark.parametrize(
    "reader",
    [
        lambda xp, y, x: xp.isfinite(y),
        lambda xp, y, x: y > x * 300,
        lambda xp, y, x: y - x * 300,
        lambda xp, y, x: xp.floor(y),
        lambda xp, y, x: xp.asarray(y, dtype=xp.float32),
        lambda xp, y, x: y == xp.max(y),
    ],
    ids=["isfinite", "compare", "subtract", "floor", "widen", "maximum"],
)
def test_a_16_bit_value_is_the_same_to_every_reader(half, reader):
    def both(xp, x):
        y = x * x
        return y, reader(xp, y, x)

    values = [299.0, 300.0, 302.0, 1.0078125, 44.75, 3.0]
    got = bn.jit(lambda x: both(bn, x))(bn.asarray(values, half))
    for ours, theirs in zip(
        got, both(torch, torch.tensor(values, dtype=getattr(torch, half))), strict=True
    ):
        assert_array_equal(wide(ours), theirs.double().numpy())


@pytest.mark.parametrize(
    "use",
    [
        lambda xp, x, listed: x + listed,
        lambda xp, x, listed: listed - x,
        lambda xp, x, listed: x == listed,
        lambda xp, x, listed: xp.maximum(listed, x),
        lambda xp, x, listed: xp.where(x > 0.15, x, listed),
        lambda xp, x, listed: xp.concatenate([listed, x]),
        lambda xp, x, listed: xp.clip(x, listed, None),
        lambda xp, x, listed: xp.einsum("i,j->ij", listed, x),
        lambda xp, x, listed: xp.outer(x, listed),
        lambda xp, x, listed: xp.tensordot(x, listed, axes=0),
        lambda xp, x, listed: xp.diff(x, append=listed),
        lambda xp, x, listed: xp.hstack([x, listed]),
        lambda xp, x, listed: xp.linalg.solve(xp.eye(2, dtype=x.dtype), listed),
        lambda xp, x, listed: xp.isin(x, listed),
        lambda xp, x, listed: xp.searchsorted(x, listed),
        lambda xp, x, listed: xp.asarray([listed, [x[0], listed[1]]]),
        lambda xp, x, listed: (y := x.copy(), y.__setitem__(slice(None), listed))[0],
    ],
)
def test_a_list_beside_float64_keeps_its_digits(mode, use):
    x, listed = np.array([0.1, 0.2]), [0.1, 1 / 3]
    assert_array_equal(
        mode(lambda x: use(bn, x, listed))(bn.asarray(x)).numpy(), use(np, x, listed)
    )


def test_a_list_for_a_float64_cotangent_keeps_its_digits():
    _, pull = bn.vjp(bn.negative, bn.zeros(2, bn.float64))
    assert pull([0.1, 0.2])[0].tolist() == [-0.1, -0.2]


def test_a_list_beside_float32_is_float32():
    assert (bn.ones(1) + [0.1]).dtype == bn.float32  # noqa: RUF005


class TestCrossEntropyAtMinusInfinity:
    KEPT = np.array([[0.5, -1.0], [2.0, 0.25]])

    def check(self, mode, logits, target, their_target, kept):
        loss, gradient = mode(bn.value_and_grad(F.cross_entropy))(logits, target)
        theirs = torch.tensor(self.KEPT, requires_grad=True)
        expected = torch.nn.functional.cross_entropy(theirs, torch.tensor(their_target))
        expected.backward()
        whole = np.zeros_like(logits)
        whole[kept] = theirs.grad.numpy()
        assert loss.item() == pytest.approx(expected.item(), rel=1e-12)
        assert_allclose(gradient.numpy(), whole, rtol=1e-12, atol=1e-15)

    def test_a_class_whose_target_is_zero_adds_nothing(self, mode):
        logits = np.pad(self.KEPT, ((0, 0), (0, 1)), constant_values=-np.inf)
        shares = np.array([[0.25, 0.75], [1.0, 0.0]])
        self.check(mode, logits, np.pad(shares, ((0, 0), (0, 1))), shares, np.s_[:, :2])

    def test_an_ignored_row_adds_nothing(self, mode):
        logits = np.pad(self.KEPT, ((0, 1), (0, 0)), constant_values=-np.inf)
        self.check(mode, logits, np.array([1, 0, -100]), [1, 0], np.s_[:2])

    def test_a_masked_class_that_is_the_target_is_infinite(self, mode):
        assert mode(F.cross_entropy)(np.array([[0, -np.inf]]), np.array([1])).item() == np.inf


def test_atan2_has_no_slope_at_the_origin(mode):
    y, x = np.array([0.0, 3.0, 0.0]), np.array([0.0, 4.0, 2.0])
    by_y, by_x = mode(bn.grad(lambda y, x: bn.atan2(y, x).sum(), argnums=(0, 1)))(y, x)
    assert_allclose([by_y.numpy(), by_x.numpy()], [[0, 4 / 25, 1 / 2], [0, -3 / 25, 0]], rtol=1e-12)
