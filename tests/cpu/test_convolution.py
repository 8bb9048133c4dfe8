"""Convolutions whose shapes have paths of their own, and the layout of their weights' updates."""

import itertools

import numpy as np
import pytest
import torch

import burnish as bn
from burnish import nn
from cpu.common import thread_count
from ops.arrays import FLOAT32, FLOAT64, rng_for, whole
from ops.compare import assert_close, assert_equal
from ops.layouts import channels_last, contiguous, cropped
from ops.modes import compiled, in_both_modes
from ops.test_convolution import check, check_op, pick, variation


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


@pytest.mark.parametrize("group", [(1, 1), (1, 2), (2, 1), (3, 3), (4, 4), (2, 5), (8, 8)], ids=str)
@pytest.mark.parametrize("taps", [1, 2, 3, 4, 5, 7, 11])
def test_groups_that_share_a_vector(taps, group):
    rng = rng_for(taps, group)
    for stride, dilation in (1, 1), (2, 1), (1, 2), (3, 2):
        groups, padding = pick(rng, [5, 16, 19]), pick(rng, [0, taps // 2, taps + 1])
        width = dilation * taps + pick(rng, [0, 3, 8, 21])
        shapes = [(2, groups * group[0], 5, width), (groups * group[1], group[0], 2, taps)]
        options = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
        check_op("conv2d", [*shapes, shapes[1][:1]], options, **variation(rng))


@in_both_modes
def test_small_groups_on_long_lines_and_in_volumes(run):
    for stride in 1, 3:
        options = {"stride": stride, "padding": 2, "groups": 9}
        check_op("conv1d", [(2, 18, 1031), (27, 2, 31), (27,)], options, run)
        check_op("conv3d", [(2, 9, 4, 7, 10), (9, 1, 3, 2, 3), (9,)], options, run)
    # Threads share these, and the weight's gradient is summed in slices.
    check_op("conv2d", [(3, 37, 45, 51), (37, 1, 3, 3)], {"padding": 1, "groups": 37}, run)


@pytest.mark.parametrize("needle", [np.nan, np.inf])
@pytest.mark.parametrize("group", [1, 3])
def test_what_is_not_finite_stays_in_its_group_and_its_windows(group, needle):
    x = np.ones((1, 7 * group, 6, 11), FLOAT32)
    x[0, 2 * group, 2, -1] = needle
    weight, options = np.ones((7 * group, group, 3, 3), FLOAT32), {"stride": 2, "groups": 7}
    ours = bn.nn.functional.conv2d(x, weight, padding=1, **options)
    expected = np.isfinite(np.ones(ours.shape))
    expected[0, 2 * group : 3 * group, 1, -1] = False
    assert_equal(bn.isfinite(ours), expected)


@in_both_modes
@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("conv2d", [(3, 1, 20, 33), (25, 1, 5, 33)], {}),
        ("conv2d", [(1, 6, 41, 14), (16, 6, 5, 5)], {"padding": (2, 0)}),
        ("conv2d", [(5, 9, 12, 12), (20, 9, 9, 9)], {"stride": 2, "padding": 1}),
        ("conv2d", [(1, 2, 70, 45), (40, 2, 4, 7)], {"stride": (3, 2), "dilation": (2, 1)}),
        ("conv1d", [(2, 1, 700), (34, 1, 64)], {"stride": 16, "padding": 70}),
        ("conv3d", [(1, 1, 19, 9, 12), (12, 1, 3, 3, 3)], {"padding": 1}),
        ("conv_transpose2d", [(2, 24, 9, 7), (24, 3, 4, 4), (3,)], {"stride": 2, "padding": 1}),
    ],
)
def test_an_inputs_gradient_with_large_windows_or_few_channels(name, shapes, options, run):
    for dtype, layout in (FLOAT32, contiguous), (FLOAT32, cropped), (FLOAT64, channels_last):
        for count in 1, 3:
            with thread_count(count):
                check_op(name, shapes, options, run, dtype=dtype, layout=layout)


@pytest.mark.parametrize(
    "channels", [(1, 1, 1), (3, 3, 3), (3, 2, 1), (8, 4, 2), (2, 7, 1)], ids=str
)
@pytest.mark.parametrize("width", [16, 37, 130])
def test_long_lines_of_few_channels(width, channels):
    rng, (read, made, groups) = rng_for(width, channels), channels
    for window, options in [
        ((1, 1), {}),
        ((3, 3), {"padding": 1}),
        ((2, 11), {"padding": (0, 9), "stride": (2, 1)}),
        ((3, 2), {"padding": 3, "dilation": 3}),
    ]:
        shapes = [(2, read, 21, width), (made, read // groups, *window), (made,)]
        check_op("conv2d", shapes, options | {"groups": groups}, **variation(rng))


@pytest.mark.parametrize("precision", ["highest", "tf32"])
@pytest.mark.parametrize(
    ("image", "weight"),
    [
        ((2, 19, 9, 11), (37, 19, 1, 1)),
        ((2, 32, 17, 18), (35, 32, 3, 3)),
        ((2, 21, 9, 11), (21, 1, 3, 3)),
        ((2, 36, 9, 11), (40, 18, 3, 3)),
        ((2, 33, 9, 11), (3, 33, 3, 3)),
        ((1, 2100, 2, 2), (18, 2100, 1, 1)),
    ],
)
def test_a_frozen_norm_and_a_clamp_after_a_convolution(image, weight, precision):
    rng, groups = rng_for(image), image[1] // weight[1]
    x, w = (bn.asarray(whole(-2, 2)(rng, shape, FLOAT32)) for shape in (image, weight))
    x[0, 0, 0, 0] = np.nan if precision == "highest" else 1
    bias, scale, shift = whole(-3, 3)(rng, (3, weight[0], 1, 1), FLOAT32)
    for tail, oracle in [
        (lambda y: y * scale, None),
        (lambda y: (y + bias) * scale + shift, None),
        (lambda y: bn.relu(y * scale + shift), lambda y: np.maximum(y * scale + shift, 0)),
        (lambda y: nn.functional.relu6(y + bias) - 1, lambda y: np.clip(y + bias, 0, 6) - 1),
        (lambda y: bn.where(y >= 6, 5, y), lambda y: np.where(y >= 6, 5, y)),
        (lambda y: bn.where(y >= 6, 6, y) + y, lambda y: np.minimum(y, 6) + y),
    ]:
        with bn.precision(conv=precision):
            sums = nn.functional.conv2d(x, w, groups=groups).numpy()
            result = compiled(lambda x, f=tail: f(nn.functional.conv2d(x, w, groups=groups)), x)
        assert_equal(result, (oracle or tail)(sums).astype(FLOAT32))


@in_both_modes
@pytest.mark.parametrize("channels", [1, 3, 4, 5])
def test_pooling_of_few_channels(channels, run):
    for batch, (window, stride, padding) in itertools.product([1, 7], [(7, 1, 3), (2, 3, 1)]):
        options = {"kernel_size": window, "stride": stride, "padding": padding}
        for name in "avg_pool2d", "max_pool2d":
            check_op(name, [(batch, channels, 12, 19)], options, run, ulps=8)
