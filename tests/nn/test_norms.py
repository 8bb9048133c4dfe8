"""Running statistics, and norms of values that are hard to add up."""

import numpy as np
import pytest
import torch

import burnish as bn
from burnish import nn, optim
from burnish.nn import functional as F
from nn.layer_table import Made
from nn.twins import assert_close, rng, to_torch, twin_layers
from ops.modes import everywhere

eager_and_jit = pytest.mark.parametrize("wrap", [lambda f: f, bn.jit], ids=["eager", "jit"])
NORMS = {
    "layer_norm": lambda F, x: F.layer_norm(x, x.shape[1:]),
    "rms_norm": lambda F, x: F.rms_norm(x, x.shape[1:], eps=1e-6),
    "group_norm": lambda F, x: F.group_norm(x, 2),
    "batch_norm": lambda F, x: F.batch_norm(x, None, None, training=True),
    "normalize": lambda F, x: F.normalize(x, dim=-1),
}


def batches(count, *shape):
    return rng().normal(2, 3, size=(count, *shape)).astype(np.float32)


def assert_same_state(ours, theirs):
    for name, value in theirs.state_dict().items():
        assert_close(ours.state_dict()[name], value, name)


@eager_and_jit
@pytest.mark.parametrize("inner", [lambda f: f, bn.checkpoint], ids=["plain", "checkpoint"])
def test_statistics_move_once_in_each_training_step(wrap, inner, device):
    ours, theirs = twin_layers(Made("BatchNorm1d", 3))
    opt, their_opt = optim.SGD(ours, lr=0.1), torch.optim.SGD(theirs.parameters(), lr=0.1)

    @wrap
    def step(x):
        _, grads = bn.value_and_grad(lambda layer: bn.sin(inner(layer)(x)).mean())(ours)
        opt.update(grads)

    for x in batches(3, 8, 3):
        step(x)
        their_opt.zero_grad()
        theirs(to_torch(x)).sin().mean().backward()
        their_opt.step()
        assert_same_state(ours, theirs)


@eager_and_jit
def test_freezing_and_evaluation_stop_the_statistics_until_they_end(wrap, device):
    ours, theirs = twin_layers(Made("Sequential", Made("BatchNorm1d", 3, momentum=None)))
    call = wrap(lambda x: ours(x))
    switches = ["train", "freeze", "train", "unfreeze", "eval", "train"]
    moving = [True, False, False, True, False, True]
    for x, switch, moves in zip(batches(6, 8, 3), switches, moving, strict=True):
        getattr(ours, switch)()
        assert_close(call(x), theirs.train(moves)(to_torch(x)), switch)
        assert_same_state(ours, theirs)
    assert ours[0].num_batches_tracked.item() == 3


def test_a_layer_that_is_called_twice_moves_twice():
    (ours, theirs), (x, y) = twin_layers(Made("BatchNorm1d", 3)), batches(2, 8, 3)
    bn.jit(bn.grad(lambda layer: (layer(x) * layer(y)).sum()))(ours)
    theirs(to_torch(x)), theirs(to_torch(y))
    assert_same_state(ours, theirs)


@pytest.mark.parametrize(
    "x", [np.ones((1, 3), np.float32), np.ones((4, 2), np.float32), np.ones((4, 3))]
)
def test_a_refused_batch_leaves_the_statistics(x):
    ours, theirs = twin_layers(Made("BatchNorm1d", 3))
    with pytest.raises(bn.BurnishError):
        ours(x)
    assert_same_state(ours, theirs)


def test_an_empty_batch_leaves_the_mean_and_the_variance():
    ours, theirs = twin_layers(Made("BatchNorm1d", 3))
    assert ours(bn.zeros((0, 3))).shape == theirs(torch.zeros(0, 3).double()).shape
    assert_same_state(ours, theirs)


def test_statistics_stay_float32_under_autocast(device):
    ours, theirs = twin_layers(Made("BatchNorm1d", 3))
    x = (batches(1, 8, 3)[0] * 1000).astype(np.float16)
    with bn.autocast(bn.float16):
        y = ours(x)
    assert y.dtype == ours.running_var.dtype == bn.float32
    assert_close(y, theirs(to_torch(x)))
    assert_same_state(ours, theirs)


@everywhere
@pytest.mark.parametrize("name", NORMS)
def test_a_large_mean_does_not_swamp_the_spread(name, run):
    x = batches(1, 4, 4, 33)[0] + 3000
    # The mean is a thousand spreads, and so is its rounding. Squaring first would lose a million.
    expected = NORMS[name](torch.nn.functional, to_torch(x))
    assert_close(run(lambda x: NORMS[name](F, x), x), expected, roundings=1000)


@everywhere
@pytest.mark.parametrize("name", NORMS)
def test_squares_of_float16_do_not_overflow(name, run):
    x = (batches(1, 4, 4, 33)[0] * 1000).astype(np.float16)
    expected = NORMS[name](torch.nn.functional, to_torch(x))
    assert_close(run(lambda x: NORMS[name](F, x), x), expected, roundings=1)


@pytest.mark.parametrize("name", NORMS)
def test_zeros_give_zeros_and_pytorchs_gradient(name):
    x, (cotangent,) = torch.zeros(2, 4, 3).double().requires_grad_(), batches(1, 2, 4, 3)
    NORMS[name](torch.nn.functional, x).backward(to_torch(cotangent))
    y, pull = bn.vjp(lambda x: NORMS[name](F, x), bn.zeros((2, 4, 3)))
    assert not y.any()
    assert_close(pull(bn.asarray(cotangent))[0], x.grad)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_default_eps_of_rms_norm_is_pytorchs(dtype):
    x = (batches(1, 2, 8)[0] * {"float64": 1e-8}.get(dtype, 1e-4)).astype(dtype)
    assert_close(F.rms_norm(x, 8), torch.nn.functional.rms_norm(torch.tensor(x), (8,)), roundings=4)


def test_normalize_has_its_curvature_at_an_element_of_zero():
    x = np.float32([0, 3, 4])
    ours = bn.hessian(lambda x: F.normalize(x, dim=0)[1])(bn.asarray(x))
    assert_close(ours, torch.func.hessian(lambda x: (x / (x * x).sum().sqrt())[1])(torch.tensor(x)))


@everywhere
def test_group_norm_of_channels_whose_means_lie_far_apart(run):
    x = batches(1, 2, 6, 33)[0] + np.float32([3000, 0, -500, 7, 7, 7])[:, None]
    assert_close(run(lambda x: F.group_norm(x, 2), x), torch.group_norm(to_torch(x), 2))


def test_group_norm_has_its_second_derivatives():
    x = batches(1, 1, 4, 3)[0].astype(np.float64)
    ours = bn.hessian(lambda x: bn.sin(F.group_norm(x, 2)).sum())(bn.asarray(x))
    theirs = torch.autograd.functional.hessian(
        lambda x: torch.group_norm(x, 2).sin().sum(), to_torch(x)
    )
    assert_close(ours, theirs)


def test_group_norm_of_no_positions_gives_its_weights_no_gradient():
    grads = bn.grad(lambda layer: layer(bn.ones((2, 4, 0))).sum())(nn.GroupNorm(2, 4))
    assert [grad.tolist() for grad in grads.values()] == [[0] * 4] * 2
