"""What the compiler makes of gradients, with PyTorch's as the oracle."""

import re

import numpy as np
import pytest
import torch

import burnish as bn


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def check(f, *arrays):
    """Compare the gradients of `f(library, *arrays)`, and return the lines of their plan."""
    tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]
    chosen = tuple(at for at, x in enumerate(tensors) if x.requires_grad)
    y = f(torch, *tensors)
    cotangent = normal(*y.shape)
    expected = torch.autograd.grad(y, [tensors[at] for at in chosen], torch.tensor(cotangent))

    @bn.jit
    def gradients(g, *inputs):
        return bn.grad(lambda *inputs: (f(bn, *inputs) * g).sum(), argnums=chosen)(*inputs)

    for ours, theirs in zip(gradients(cotangent, *arrays), expected, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs, rtol=1e-11, atol=1e-12)
    return re.findall(r"^ +\d+\. (.*)", gradients.explain(cotangent, *arrays), re.MULTILINE)


def test_the_gradients_of_many_slices_are_written_once():
    plan = check(lambda xp, x: sum(xp.sin(x[:, t]) for t in range(40)), normal(3, 40, 2))
    assert not any("(3, 40, 2)" in line for line in plan)


@pytest.mark.parametrize(
    "f",
    [
        lambda xp, x: x[1:3] * x[4:6],
        lambda xp, x: x[:3] * x[2:5] * x[5:],
        lambda xp, x: x[:4, :].sum() * x[4:, :].sum() * x[:, 1:3].sum() * x[:, 5:].sum() * x,
        lambda xp, x: x[::2] * x[1::2],
        lambda xp, x: x[:2, :2] * x[2:4, 2:4],
    ],
    ids=["gaps", "overlapping", "two axes", "interleaved", "blocks"],
)
def test_other_arrangements_of_slices(f):
    check(f, normal(8, 8))


@pytest.mark.parametrize(
    "window",
    [(2,), (3, 2, 1), (2, 3, 1, 2), (8,)],
    ids=["apart", "overlapping", "dilated", "whole"],
)
def test_relu_and_bias_are_differentiated_before_unpooling(window):
    def block(xp, x, w, b):
        layers = xp.nn.functional
        return layers.max_pool2d(layers.relu(layers.conv2d(x, w, b)), *window)

    plan = check(block, normal(2, 3, 11, 10), normal(5, 3, 3, 3), normal(5) - 4)
    assert not any("where" in line and "(2, 5, 9, 8)" in line for line in plan)


def test_a_nan_passes_its_gradient_through_relu_and_a_pool():
    x = normal(1, 2, 4, 4) - 1
    x[0, 1, 2, 3] = np.nan
    check(lambda xp, x: xp.nn.functional.max_pool2d(xp.relu(x), 2), x)


def test_a_layer_norm_keeps_only_its_input_and_two_numbers_a_row():
    def block(xp, x, w):
        return xp.nn.functional.layer_norm(x, (6,)) @ w

    first, *_, last = (line for line in check(block, normal(5, 6), normal(6, 4)) if "fused" in line)
    assert sorted(re.findall(r"\(.*?\)", first.split("->")[1])) == ["(5, 1)", "(5, 1)", "(5, 6)"]
    assert last.count("reduce_sum") == 2


def test_cross_entropy_needs_no_scatter_and_still_checks_its_labels():
    labels = np.array([2, 0, -100, 3])
    plan = check(lambda xp, x, y: xp.nn.functional.cross_entropy(x, y), normal(4, 5), labels)
    assert not any("scatter" in line for line in plan)
    with pytest.raises(bn.IndexOutOfRange, match="index 7"):
        bn.jit(bn.grad(bn.nn.functional.cross_entropy))(normal(4, 5), np.array([2, 7, 1, 3]))


def test_one_index_a_line_may_count_from_the_end():
    def pick(xp, x, at):
        if xp is torch:
            return x.gather(1, at % 5)
        return xp.take_along_axis(x, at, axis=1)

    check(pick, normal(4, 5), np.array([[-1], [0], [-5], [3]]))
