"""Convolutions whose shapes have paths of their own, and the layout of their weights' updates."""

import itertools

import numpy as np
import pytest
import torch

import burnish as bn
from burnish import nn
from ops.arrays import FLOAT32, FLOAT64, rng_for, whole
from ops.compare import assert_close
from ops.layouts import channels_last, contiguous
from ops.modes import compiled, in_both_modes
from ops.test_convolution import check, check_op


@pytest.fixture(autouse=True)
def exactly():
    with bn.precision(conv="highest"):
        yield


@pytest.mark.parametrize("layout", [contiguous, channels_last])
@pytest.mark.parametrize("image", [(1, 3, 5, 7), (2, 16, 9, 9), (3, 35, 37, 21)], ids=str)
@pytest.mark.parametrize("stride", [1, 2])
def test_a_tail_after_a_depthwise_convolution(stride, image, layout):
    channels = image[1]

    def block(f, x, weight, bias):
        y = f.conv2d(x, weight, bias, stride=stride, padding=1, groups=channels)
        return f.leaky_relu(y * bias[:, None, None] + x[..., ::stride, ::stride] + 0.5, 0.5)

    for dtype in FLOAT32, FLOAT64:
        check(block, [image, (channels, 1, 3, 3), (channels,)], compiled, dtype, layout)


@in_both_modes
@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize("stride", [1, 2, 5])
def test_a_transposed_convolution_of_one_position(stride, groups, run):
    for padding, extra, dilation in itertools.product([0, 1, (1, 0)], [0, 1], [1, 2]):
        if extra < max(stride, dilation):
            options = {"stride": stride, "groups": groups, "dilation": dilation}
            options |= {"padding": padding, "output_padding": extra}
            shapes = [(5, 21, 1, 1), (21, 18 // groups, 4, 3), (18,)]
            check_op("conv_transpose2d", shapes, options, run)
    check_op("conv_transpose1d", [(1, 21, 1), (21, 19, 4)], {"stride": stride}, run)
    check_op("conv_transpose2d", [(2, 21, 1, 3), (21, 19, 4, 4)], {"stride": stride}, run)
    check_op("conv_transpose3d", [(2, 21, 1, 1, 1), (21, 19, 2, 3, 4)], {"stride": stride}, run)


@in_both_modes
@pytest.mark.parametrize("image", [(1, 1), (2, 2), (3, 4), (4, 4), (7, 7)], ids=str)
@pytest.mark.parametrize("batch", [1, 3])
def test_few_positions_and_many_channels(batch, image, run):
    for window, options in (1, {}), (3, {"padding": 1}), (3, {"padding": 1, "stride": 2}):
        shapes = [(batch, 131, *image), (147, 131, window, window), (147,)]
        check_op("conv2d", shapes, options, run)
    check_op("conv2d", [(batch, 131, *image), (147, 131, *image)], {}, run)


@pytest.mark.parametrize("sizes", [(3, 5, 3), (19, 35, 3), (67, 131, 1), (33, 130, 4)], ids=str)
def test_adam_on_a_weight_whose_gradient_lies_transposed(sizes):
    rng, ours, theirs = rng_for(sizes), nn.Conv2d(*sizes), torch.nn.Conv2d(*sizes)
    theirs.load_state_dict({name: torch.tensor(x.numpy()) for name, x in ours.state_dict().items()})
    optimizer, oracle = bn.optim.Adam(ours, lr=0.01), torch.optim.Adam(theirs.parameters(), lr=0.01)

    @bn.jit
    def step(x, g):
        optimizer.update(bn.grad(lambda layer: (layer(x) * g).sum())(ours))

    for _ in range(4):
        x = whole(-2, 2)(rng, (2, sizes[0], 5, 6), FLOAT32)
        y = theirs(torch.tensor(x))
        g = whole(-2, 2)(rng, tuple(y.shape), FLOAT32)
        oracle.zero_grad()
        y.backward(torch.tensor(g))
        oracle.step()
        step(x, g)
    assert_close(ours.weight, np.asarray(theirs.weight.detach()), FLOAT32, 16)


@in_both_modes
@pytest.mark.parametrize("layout", [contiguous, channels_last])
@pytest.mark.parametrize("few", [1, 2, 3, 4, 5])
def test_few_channels_on_either_side(few, layout, run):
    for many, window, options in [
        (33, 1, {}),
        (16, 3, {"padding": 1}),
        (19, 5, {"padding": (3, 0), "stride": 2}),
        (70, 3, {"padding": 2, "dilation": 2}),
    ]:
        for read, made in (few, many), (many, few):
            shapes = [(2, read, 11, 13), (made, read, window, window), (made,)]
            check_op("conv2d", shapes, options, run, layout=layout)
