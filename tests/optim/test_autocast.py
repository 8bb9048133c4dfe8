"""`autocast`: which results are narrow, which stay wide, and where the block holds."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import burnish as bn
from burnish import _core, nn, optim
from burnish.nn import functional
from optim.twins import assert_same, modes, twins

halves = pytest.mark.parametrize("half", [bn.float16, bn.bfloat16], ids=str)


def sample(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def product():
    return bn.ones((2, 2)) @ bn.ones((2, 2))


# Each takes a library's `nn.functional`, and two tensors of shape (2, 2, 4, 4).
PRODUCTS = {
    "matmul": lambda f, a, b: a @ b,
    "linear": lambda f, a, b: f.linear(a, b[0, 0], b[1, 0, 0]),
    "conv1d": lambda f, a, b: f.conv1d(a[0], b[0].swapaxes(1, 2)),
    "conv2d": lambda f, a, b: f.conv2d(a, b, b[0, 0, 0, :2], padding=1),
    "conv_transpose2d": lambda f, a, b: f.conv_transpose2d(a, b),
    "attention": lambda f, a, b: f.scaled_dot_product_attention(a, b, a),
}


@modes
@halves
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_is_that_of_its_rounded_factors(wrap, half, name):
    a, b, narrow = sample(2, 2, 4, 4), sample(2, 2, 4, 4, seed=1), getattr(torch, half.name)
    rounded = [torch.tensor(x).to(narrow).double() for x in (a, b)]
    expected = PRODUCTS[name](torch.nn.functional, *rounded).numpy()
    compute = wrap(lambda a, b: PRODUCTS[name](functional, a, b))
    with bn.autocast(half):
        got = compute(bn.asarray(a), bn.asarray(b))
    assert got.dtype == half
    error = torch.finfo(narrow).eps * np.abs(expected).max()
    assert_allclose(got.astype(bn.float32).numpy(), expected, atol=error)


def test_einsum_rounds_its_factors_and_keeps_their_dtype():
    with bn.autocast(bn.bfloat16):
        got = bn.einsum("ij,jk->ik", bn.ones((2, 2)), bn.full((2, 2), 1 + 2**-10))
    assert (got.dtype, got.tolist()) == (bn.float32, [[2, 2], [2, 2]])


@halves
def test_other_work_keeps_its_dtype(half):
    x, double, whole = bn.ones((2, 2)), bn.ones((2, 2), bn.float64), bn.ones((2, 2), bn.int32)
    with bn.autocast(half):
        results = [x * x, x.sum(), bn.exp(x), double @ double, x @ double, whole @ whole]
        mixed = x.astype(half) @ x
    assert [r.dtype for r in results] == [bn.float32] * 3 + [bn.float64] * 2 + [bn.int32]
    assert mixed.dtype == half


@halves
@pytest.mark.parametrize(
    "compute",
    [
        lambda x: nn.LayerNorm(4)(x),
        lambda x: nn.RMSNorm(4)(x),
        lambda x: nn.GroupNorm(2, 4)(x),
        lambda x: nn.BatchNorm1d(4)(x),
        lambda x: nn.BatchNorm1d(4).eval()(x),
        lambda x: functional.cross_entropy(x, bn.arange(3)),
        lambda x: functional.mse_loss(x, bn.ones((3, 4))),
        lambda x: functional.binary_cross_entropy_with_logits(x, bn.ones((3, 4))),
    ],
)
def test_norms_and_losses_are_float32_with_all_its_digits(half, compute):
    x = bn.asarray(sample(3, 4), half)
    with bn.autocast(half):
        got = compute(x)
    assert got.dtype == bn.float32
    assert_allclose(got.numpy(), compute(x.astype(bn.float32)).numpy(), rtol=1e-6, atol=1e-6)


@modes
@halves
def test_sums_accumulate_in_float32(wrap, half):
    # Counting in ones, float16 stops at 2048 and bfloat16 at 256.
    totals = wrap(lambda x: [x @ x, x.astype(half).sum(), x.astype(half).mean() * 4096])
    with bn.autocast(half):
        assert [total.item() for total in totals(bn.ones(4096))] == [4096] * 3


@modes
@halves
def test_a_sum_beyond_the_range_of_float16_is_kept(wrap, half):
    with bn.autocast(half):
        total = wrap(lambda x: (x @ bn.full((1, 100), 1024.0)).sum())(bn.ones((1, 1)))
    assert (total.dtype, total.item()) == (bn.float32, 102_400)


@modes
@halves
def test_training_follows_pytorch_with_float32_parameters_gradients_and_slots(device, wrap, half):
    if not _core.supports(device, half):
        with bn.autocast(half), pytest.raises(bn.DTypeError, match=half.name):
            wrap(product)()
        return
    ours, theirs = twins()
    x, y, narrow = sample(8, 13), np.arange(8) % 3, getattr(torch, half.name)
    opt = optim.SGD(ours, lr=0.1, momentum=0.5)
    reference = torch.optim.SGD(theirs.parameters(), lr=0.1, momentum=0.5)

    def loss_of(model):
        with bn.autocast(half):
            return functional.cross_entropy(model(x), y)

    @wrap
    def step():
        loss, grads = bn.value_and_grad(loss_of)(ours)
        opt.update(grads)
        return loss, grads

    for _ in range(3):
        loss, grads = step()
        reference.zero_grad()
        with torch.autocast("cpu", narrow):
            expected = torch.nn.functional.cross_entropy(theirs(torch.tensor(x)), torch.tensor(y))
        expected.backward()
        reference.step()
    slots = [entry["momentum_buffer"] for entry in opt.state_dict()["state"].values()]
    wide = [loss, *grads.values(), *ours.parameters().values(), *slots]
    assert {each.dtype for each in wide} == {bn.float32}
    assert_same(ours, theirs, torch.finfo(narrow).eps)


@modes
@pytest.mark.parametrize("recompute", [lambda f: f, bn.checkpoint], ids=["kept", "recomputed"])
def test_the_backward_pass_has_the_forward_passes_precision_wherever_it_runs(wrap, recompute):
    x, w = bn.ones((1, 1)), bn.full((1, 1), 1 + 2**-10)

    def gradient(forward, backward):
        with bn.autocast(forward):
            y, pull = bn.vjp(recompute(lambda x: (x @ w) ** 2), x)
        with bn.autocast(backward):
            return pull(bn.ones_like(y))[0]

    # bfloat16 rounds `w` to 1.
    assert wrap(gradient)("bfloat16", None).item() == 2
    assert wrap(gradient)(None, "bfloat16").item() == 2 * (1 + 2**-10) ** 2


def test_blocks_nest_and_end_also_on_an_error():
    with pytest.raises(ZeroDivisionError), bn.autocast("bfloat16"):
        with bn.autocast(None):
            assert product().dtype == bn.float32
        with bn.autocast(bn.float16), bn.precision(matmul="tf32"):
            assert product().dtype == bn.float16
        assert product().dtype == bn.bfloat16
        raise ZeroDivisionError
    assert product().dtype == bn.float32


@modes
def test_a_block_holds_only_for_its_thread(wrap):
    compute = wrap(product)
    with ThreadPoolExecutor(1) as other, bn.autocast(bn.bfloat16):
        assert compute().dtype == bn.bfloat16
        assert other.submit(compute).result().dtype == bn.float32


def test_a_compiled_function_has_one_trace_for_each_setting():
    compute = bn.jit(product)
    for half in [None, bn.float16, bn.bfloat16] * 2:
        with bn.autocast(half):
            assert compute().dtype == (half or bn.float32)
    assert compute._cache.programs.compilations == 3


@pytest.mark.parametrize("dtype", [bn.float32, bn.int8, "cuda"])
def test_only_a_half_dtype_is_accepted(dtype):
    with bn.autocast(bn.float16):
        with pytest.raises(bn.DTypeError, match=r"^autocast: "), bn.autocast(dtype):
            pass
        assert product().dtype == bn.float16
