"""Losses on extreme, empty, ignored and wrong targets."""

import numpy as np
import pytest
import torch

import burnish as bn
from burnish import nn
from burnish.nn import functional as F
from nn.function_table import FUNCTIONS, REDUCTIONS, oracle
from nn.twins import Call, X, assert_close, assert_twins, constant, exactly, rng, to_torch
from ops.modes import everywhere

BY_CLASS = ["cross_entropy", "nll_loss"]
LOSSES = [name for name in F.__all__ if name.endswith(("_loss", "_div")) or "entropy" in name]
BY_ELEMENT = [name for name in LOSSES if name not in BY_CLASS]
HUGE = np.float32([-1e30, -1e4, -100, -20, 0, 20, 100, 1e4, 1e30])


def value_and_slope(run, name, x, target, **options):
    """Return our losses and their gradient, and then PyTorch's."""

    def total(x, target):
        losses = getattr(F, name)(x, target, **options)
        return losses.sum(), losses

    slope, losses = run(bn.grad(total, has_aux=True), x, target)
    given = to_torch(x).requires_grad_()
    expected = oracle(name)(given, to_torch(target), **options)
    expected.sum().backward()
    return (losses.numpy(), slope.numpy()), (expected.detach().numpy(), given.grad.numpy())


@everywhere
@pytest.mark.parametrize(
    ("name", "x", "target"),
    [
        *(("binary_cross_entropy_with_logits", HUGE, np.full(9, y, "f4")) for y in (0, 1)),
        *(
            (
                "binary_cross_entropy",
                np.float32([0, 1e-30, 1e-8, 1 - 2**-24, 1]),
                np.full(5, y, "f4"),
            )
            for y in (0, 1)
        ),
        ("cross_entropy", np.stack([HUGE, 0 * HUGE], 1), np.zeros(9, int)),
        ("cross_entropy", np.float32([[-np.inf, 1, 2], [0, -np.inf, 0]]), np.array([1, 2])),
        ("nll_loss", np.float32([[-np.inf, 0], [-np.inf, -np.inf]]), np.array([1, -100])),
        *((name, HUGE, 0 * HUGE) for name in ("huber_loss", "smooth_l1_loss", "l1_loss")),
    ],
)
def test_each_extreme_input_has_pytorchs_loss_and_slope(name, x, target, run):
    for ours, theirs in zip(*value_and_slope(run, name, x, target, reduction="none"), strict=True):
        assert np.isfinite(ours).all()
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=2**-23)


@everywhere
@pytest.mark.parametrize("name", BY_CLASS)
def test_with_every_target_ignored_the_mean_is_nan_and_the_gradient_zero(name, run):
    x, target = np.ones((3, 4), np.float32), np.full(3, -100)
    for reduction in REDUCTIONS:
        ours, theirs = value_and_slope(run, name, x, target, reduction=reduction)
        np.testing.assert_equal(ours, theirs)
        assert not ours[1].any()


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_an_empty_batch(name, reduction, device):
    target = exactly(np.zeros(0, int)) if name in BY_CLASS else constant(X(0, 4))
    assert_twins(getattr(F, name), oracle(name), Call(X(0, 4), target, reduction=reduction))


@pytest.mark.parametrize("name", LOSSES)
def test_nan_reaches_the_loss(name, device):
    x, target = FUNCTIONS[name][0].arrays(rng(), np.float32)
    x[0] = np.nan
    assert np.isnan(getattr(F, name)(x, target).item())


@pytest.mark.parametrize("name", BY_ELEMENT)
@pytest.mark.parametrize("shapes", [((4, 1), (4,)), ((4,), (4, 1)), ((4, 3), (3,)), ((4,), ())])
def test_a_loss_never_broadcasts(name, shapes):
    with pytest.raises(bn.ShapeError, match=f"{name}: .*never broadcasts") as caught:
        getattr(F, name)(*map(bn.ones, shapes))
    assert all(str(shape) in str(caught.value) for shape in shapes)


@pytest.mark.parametrize("name", BY_ELEMENT)
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64])
def test_a_target_may_be_bools_or_integers(name, dtype):
    x, target = np.float32([0.25, 0.5, 0.75]), np.array([1, 0, 1], dtype)
    result = getattr(F, name)(x, target)
    assert result.dtype == bn.float32
    assert_close(result, oracle(name)(to_torch(x), to_torch(target).double()))


@pytest.mark.parametrize("name", BY_CLASS)
@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32, np.uint64])
def test_labels_may_be_any_integers(name, dtype):
    # As uint8, the default ignore_index would be 156.
    x, target = rng().normal(size=(3, 200)).astype(np.float32), np.array([3, 156, 100])
    target = np.minimum(target, min(np.iinfo(dtype).max, 199))
    expected = oracle(name)(to_torch(x), to_torch(target))
    assert_close(getattr(F, name)(x, target.astype(dtype)), expected)


@everywhere
@pytest.mark.parametrize("bad", [4, -1, 2**32 + 1])
@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("cross_entropy", F.cross_entropy),
        ("nll_loss", F.nll_loss),
        ("embedding", lambda x, labels: F.embedding(labels, x.T)),
        ("one_hot", lambda x, labels: F.one_hot(labels, 4)),
    ],
)
def test_an_index_outside_the_classes_or_the_vocabulary_raises(name, call, bad, run):
    x = np.ones((3, 4), np.float32)
    with pytest.raises(bn.IndexOutOfRange, match=f"{name}: index {bad} .* 4"):
        run(call, x, np.array([0, bad, 1]))
    assert np.isfinite(run(call, x, np.array([0, 3, 1])).numpy()).all()


@pytest.mark.parametrize("layer", [nn.CrossEntropyLoss(), nn.NLLLoss()], ids=repr)
def test_a_bad_label_raises_when_only_the_gradient_is_kept(layer, device):
    with pytest.raises(bn.IndexOutOfRange, match="index 4"):
        bn.jit(bn.grad(layer))(bn.ones((2, 4)), bn.asarray([0, 4])).numpy()


@everywhere
@pytest.mark.parametrize(("p", "target"), [(1.5, 1), (-0.5, 0), (0.5, 2), (0.5, -1)])
def test_binary_cross_entropy_refuses_logits_and_other_labels(p, target, run):
    x, y = np.float32([0.5, p]), np.float32([1, target])
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        torch.nn.functional.binary_cross_entropy(to_torch(x), to_torch(y))
    with pytest.raises(bn.ArgumentError, match=r"binary_cross_entropy: .*from 0 to 1"):
        run(F.binary_cross_entropy, x, y)


@pytest.mark.parametrize("name", LOSSES)
def test_a_mean_of_float16_does_not_overflow(name, device):
    x = np.full((40_000, 2), 0.001 if name == "binary_cross_entropy" else -4, np.float16)
    x[:, 1] = 0.001
    target = np.zeros(40_000, int) if name in BY_CLASS else np.ones_like(x)
    result = getattr(F, name)(x, target)
    assert result.dtype == bn.float16
    assert_close(result, oracle(name)(to_torch(x), to_torch(target)), roundings=1)
