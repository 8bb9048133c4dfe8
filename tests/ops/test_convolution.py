"""Convolution and pooling against PyTorch: values and every gradient.

The entries are small whole numbers, so sums are exact in any order, and pooling windows tie often.
"""

import functools

import numpy as np
import pytest

import burnish as bn
from ops.arrays import FLOAT32, FLOAT64, HALVES, cast, rng_for, whole
from ops.compare import assert_close, assert_equal, noting
from ops.layouts import LAYOUTS, channels_last, contiguous, lay_out
from ops.modes import MODES, compiled, in_both_modes
from ops.pytorch import burnish_vjp, functional, on_arrays, torch_vjp
from ops.sampling import some
from plans import Plan

ENTRIES = whole(-2, 2)
CHANNELS = [1, 2, 3, 5, 8, 15, 16, 17, 32, 33, 48, 65, 70]


def check(network, shapes, run, dtype=FLOAT32, layout=contiguous, ulps=0):
    """Compares `network(functional, *inputs)` between the two libraries."""
    rng = rng_for(shapes)
    arrays, tensors = zip(*(lay_out(layout, ENTRIES(rng, s, dtype)) for s in shapes), strict=True)
    cotangent, expected = torch_vjp(
        functools.partial(network, functional), arrays, lambda shape: ENTRIES(rng, shape, dtype)
    )
    results = run(burnish_vjp(functools.partial(network, bn.nn.functional)), cotangent, *tensors)
    for index, (result, exact) in enumerate(zip(results, expected, strict=True)):
        name = f"gradient {index - 1}" if index else "output"
        with noting(name, shapes, dtype, layout.__name__, run.__name__):
            assert_close(result, exact, dtype, ulps, floor=2)


def check_op(name, shapes, options, run, **how):
    with noting(options):
        check(lambda f, *inputs: getattr(f, name)(*inputs, **options), shapes, run, **how)


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def pair(rng, low, high):
    """Mostly square, since that is what fast paths are written for."""
    first, second = rng.integers(low, high + 1, 2).tolist()
    return (first, first) if rng.random() < 0.6 else (first, second)


def image_shape(rng, channels, kernel, dilation, padding):
    """An image that holds at least one window, sometimes without a batch axis."""
    least = [
        max(d * (k - 1) + 1 - 2 * p, 1) for k, d, p in zip(kernel, dilation, padding, strict=True)
    ]
    batch = pick(rng, [(), (1,), (2,), (3,)])
    return (*batch, channels, *(n + pick(rng, [0, 1, 2, 5, 8, 15]) for n in least))


def variation(rng):
    return {
        "run": pick(rng, MODES),
        "dtype": pick(rng, [FLOAT32, FLOAT32, FLOAT32, FLOAT64]),
        "layout": pick(rng, [contiguous, contiguous, channels_last, pick(rng, LAYOUTS)]),
    }


@pytest.mark.sampled(2)
@pytest.mark.parametrize("channels", CHANNELS)
def test_random_convolutions(channels):
    rng = rng_for("conv2d", channels)
    for _ in some(range(12), 2):
        kernel, padding = pair(rng, 1, 5), pair(rng, 0, 3)
        stride, dilation = (pair(rng, 1, pick(rng, [1, 3])) for _ in range(2))
        groups = pick(rng, [1, 1, 2, 3]) if channels < 20 else 1
        filters = groups * pick(rng, CHANNELS if groups == 1 else CHANNELS[:8])
        image = image_shape(rng, channels * groups, kernel, dilation, padding)
        shapes = [image, (filters, channels, *kernel), (filters,)][: pick(rng, [2, 3])]
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        check_op("conv2d", shapes, options, **variation(rng))


def per_axis(rng, rank, low, high):
    return tuple(rng.integers(low, high + 1, rank).tolist())


def random_geometry(rng, rank):
    """The channels in and out of one group, the window, and the options."""
    options = {
        "stride": per_axis(rng, rank, 1, pick(rng, [1, 3])),
        "padding": per_axis(rng, rank, 0, 2),
        "dilation": per_axis(rng, rank, 1, pick(rng, [1, 2])),
        "groups": pick(rng, [1, 1, 2, 3]),
    }
    inputs, outputs = (pick(rng, CHANNELS[: 12 - 2 * rank]) for _ in range(2))
    return inputs, outputs, per_axis(rng, rank, 1, 4), options


@pytest.mark.parametrize("rank", [1, 3])
def test_random_convolutions_of_other_ranks(rank):
    rng = rng_for("conv", rank)
    for _ in some(range(60), 5):
        inputs, outputs, kernel, options = random_geometry(rng, rank)
        groups = options["groups"]
        image = image_shape(rng, inputs * groups, kernel, options["dilation"], options["padding"])
        shapes = [image, (outputs * groups, inputs, *kernel), (outputs * groups,)]
        check_op(f"conv{rank}d", shapes[: pick(rng, [2, 3])], options, **variation(rng))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_random_transposed_convolutions(rank):
    rng = rng_for("conv_transpose", rank)
    for _ in some(range(60), 5):
        inputs, outputs, kernel, options = random_geometry(rng, rank)
        stride, padding, dilation, groups = options.values()
        options["output_padding"] = tuple(rng.integers(np.maximum(stride, dilation)).tolist())
        size = [2 * p + pick(rng, [1, 2, 9 // rank]) for p in padding]
        image = (*pick(rng, [(), (1,), (3,)]), inputs * groups, *size)
        shapes = [image, (inputs * groups, outputs, *kernel), (outputs * groups,)]
        check_op(f"conv_transpose{rank}d", shapes[: pick(rng, [2, 3])], options, **variation(rng))


CONVOLUTIONS = {
    "first layer": ((16, 1, 28, 28), (32, 1, 3, 3), {"padding": 1}),
    "second layer": ((9, 32, 14, 14), (64, 32, 3, 3), {"padding": 1}),
    "odd sizes": ((3, 35, 13, 15), (67, 35, 3, 3), {}),
    "stem": ((2, 3, 45, 47), (24, 3, 7, 7), {"stride": 2, "padding": 3}),
    "pointwise": ((4, 70, 9, 9), (33, 70, 1, 1), {}),
    "strided pointwise": ((2, 16, 9, 8), (32, 16, 1, 1), {"stride": 2}),
    "depthwise": ((2, 33, 12, 12), (33, 1, 3, 3), {"groups": 33, "padding": 1}),
    "depthwise with a multiplier": ((2, 8, 9, 9), (24, 1, 3, 3), {"groups": 8, "stride": 2}),
    "patches": ((2, 3, 16, 16), (17, 3, 4, 4), {"stride": 4}),
    "kernel as large as the image": ((5, 6, 5, 5), (18, 6, 5, 5), {}),
    "padding beyond the kernel": ((1, 2, 3, 3), (3, 2, 2, 2), {"padding": 4}),
    "one long row": ((1, 4, 1, 3001), (5, 4, 1, 9), {"padding": (0, 4)}),
    "one large image": ((1, 3, 130, 131), (4, 3, 3, 3), {"padding": "same"}),
    "same with an even kernel": ((2, 3, 6, 7), (4, 3, 2, 4), {"padding": "same"}),
}


@pytest.mark.sampled(2)
@in_both_modes
@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_kinds_of_convolution(name, run):
    image, weight, options = CONVOLUTIONS[name]
    check_op("conv2d", [image, weight, weight[:1]], options, run)


# The image, the window and the options. The CPU puts channels in a vector's lanes, takes 4
# positions and 64 taps at a time, and slices the weight's gradient from 2048 positions on.
DEPTHWISE = [
    ((1, 2, 3, 3), (3, 3), {}),
    ((2, 16, 5, 7), (3, 3), {"padding": 1}),
    ((3, 17, 9, 8), (3, 2), {"stride": 2, "padding": (1, 0)}),
    ((1, 35, 11, 13), (2, 3), {"stride": (3, 1), "dilation": 2}),
    ((2, 7, 9, 10), (8, 8), {}),
    ((2, 9, 9, 10), (9, 9), {"padding": 4}),
    ((2, 5, 4, 4), (1, 1), {}),
    ((1, 19, 23, 89), (3, 3), {"padding": 1}),
    ((3, 19, 37, 39), (3, 3), {"padding": 1}),
]


def test_depthwise_convolutions():
    rng = rng_for("depthwise")
    for image, window, options in some(DEPTHWISE, 1):
        channels = image[1]

        def layer(f, x, weight, bias, options=options | {"groups": channels}):
            return f.relu(f.conv2d(x, weight, bias, **options))

        shapes = [image, (channels, 1, *window), (channels,)]
        for layout in some([contiguous, channels_last, pick(rng, LAYOUTS[3:])], 1):
            check(layer, shapes, compiled, pick(rng, [FLOAT32, FLOAT64]), layout)


@pytest.mark.parametrize(("channels", "groups"), [(19, 1), (18, 3), (19, 19)])
def test_a_tail_and_special_values_after_a_convolution(channels, groups):
    def block(f, x, weight, bias):
        return f.conv2d(x, weight, bias, padding=1, groups=groups) * bias[:, None, None] - x

    shapes = [(2, channels, 13, 11), (channels, channels // groups, 3, 3), (channels,)]
    arrays = [ENTRIES(rng_for(shape), shape, FLOAT32) for shape in shapes]
    arrays[0][0, -1, 0, 0], arrays[0][1, 0, -1, -1] = np.nan, np.inf
    exact = on_arrays(functools.partial(block, functional))(*(cast(x, FLOAT64) for x in arrays))
    ours = functools.partial(block, bn.nn.functional)
    for layout in some([contiguous, channels_last], 1):
        tensors = [lay_out(layout, array)[1] for array in arrays]
        assert Plan(ours, *tensors).kinds == ["conv+bias+fused"]
        assert_equal(compiled(ours, *tensors), exact, FLOAT32)


def test_tails_after_both_gradients():
    """A weight's gradient lies in memory with the filters innermost, and may be a single row."""
    weights = [((5, 1, 1, 1), 1), ((6, 1, 1, 1), 2), ((5, 5, 3, 3), 1), ((19, 3, 2, 3), 1)]
    for weight, groups in some(weights, 1):
        rng, shapes = rng_for(weight), [(2, weight[1] * groups, 5, 4), weight]
        x, w = (ENTRIES(rng, shape, FLOAT32) for shape in shapes)
        cotangent, (_, dx, dw) = torch_vjp(
            functools.partial(functional.conv2d, groups=groups),
            (x, w),
            functools.partial(ENTRIES, rng, dtype=FLOAT32),
        )

        def decayed(x, w, cotangent, groups=groups):
            convolve = functools.partial(bn.nn.functional.conv2d, groups=groups)
            dx, dw = bn.vjp(convolve, x, w)[1](cotangent)
            return dx * 2 + x[::-1], dw * 2 + w[::-1]

        with noting(weight, groups):
            kinds = Plan(decayed, x, w, cotangent).kinds
            assert sorted(kinds) == ["conv_input_grad+fused", "conv_weight_grad+fused"]
            results = compiled(decayed, x, w, cotangent)
            assert_equal(results[0], dx * 2 + x[::-1], FLOAT32)
            assert_equal(results[1], dw * 2 + w[::-1], FLOAT32)


@in_both_modes
@pytest.mark.parametrize("half", HALVES, ids=str)
def test_half_convolutions_round_once(half, run):
    check_op("conv2d", [(4, 33, 9, 9), (17, 33, 3, 3)], {"padding": 1}, run, dtype=half)


@pytest.mark.parametrize("channels", CHANNELS)
@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
def test_random_pooling(name, channels):
    rng = rng_for(name, channels)
    for _ in some(range(16), 2):
        kernel = pair(rng, 1, 4)
        padding = tuple(pick(rng, [0, k // 2]) for k in kernel)
        options = {"kernel_size": kernel, "padding": padding, "ceil_mode": pick(rng, [False, True])}
        options["stride"] = pick(rng, [None, pair(rng, 1, 3)])
        if name == "max_pool2d":
            options["dilation"] = pair(rng, 1, 1 if any(padding) else 2)
        else:
            options["count_include_pad"] = pick(rng, [False, True])
        image = image_shape(rng, channels, kernel, options.get("dilation", (1, 1)), padding)
        # An input's gradient adds one rounded quotient for each window that covers it.
        ulps = 0 if name == "max_pool2d" else np.prod(kernel)
        check_op(name, [image], options, ulps=ulps, **variation(rng))


@in_both_modes
@pytest.mark.parametrize("layout", [contiguous, channels_last])
@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
def test_pooling_a_large_batch(name, layout, run):
    check_op(name, [(9, 33, 28, 27)], {"kernel_size": 2}, run, layout=layout)


@in_both_modes
@pytest.mark.parametrize("channels", [1, 17])
def test_max_pooling_never_picks_the_padding(channels, run):
    for value in (-5, -np.inf):
        image = np.full((1, channels, 3, 3), value, FLOAT32)
        assert_equal(run(lambda x: bn.nn.functional.max_pool2d(x, 3, 1, 1), image), image)


def classifier(f, x, w1, b1, w2, b2, w3):
    x = f.max_pool2d(f.relu(f.conv2d(x, w1, b1, padding=1)), 2)
    x = f.max_pool2d(f.relu(f.conv2d(x, w2, b2, padding=1)), 2)
    return f.linear(x.reshape(x.shape[0], -1), w3)


def residual_block(f, x, w1, b1, w2, b2, w3):
    hidden = f.conv2d(x, w1, b1, padding=1)
    x = f.conv2d(f.relu(hidden), w2, b2, padding=1)[:, : hidden.shape[1]] + hidden
    return f.avg_pool2d(x, 2) + hidden.sum((0, 2, 3))[:, None, None] + w3[0, 0]


@in_both_modes
@pytest.mark.parametrize("network", [classifier, residual_block])
@pytest.mark.parametrize(("a", "b", "c"), [(1, 4, 6), (3, 16, 19)])
def test_chains_of_layers(network, a, b, c, run):
    shapes = [(3, a, 8, 12), (b, a, 3, 3), (b,), (c, b, 3, 3), (c,), (5, c * 6)]
    check(network, shapes, run)
