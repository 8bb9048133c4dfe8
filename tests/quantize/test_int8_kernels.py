"""The core's products with a weight of int8, against NumPy and PyTorch on the rounded input."""

import numpy as np
import pytest
import torch

import burnish as bn
from burnish import _core, nn
from ops.arrays import FLOAT32, FLOAT64, epsilon, rng_for
from ops.compare import assert_equal, assert_within, noting, raises
from ops.modes import compiled, eagerly, in_both_modes
from quantize.test_kernels import assert_product, normal


@pytest.fixture
def on_the_cpu():
    with bn.use_device("cpu"):
        yield


def weight_of(*shape):
    rng = rng_for(*shape)
    return rng.integers(-128, 128, shape, np.int8), rng.uniform(0.01, 1, shape[0]).astype(FLOAT32)


def rounded(x, axis=-1):
    """In each 128 along `axis`, the largest size becomes 127, and the rest the nearest integers."""
    spans = np.split(x, range(128, x.shape[axis], 128), axis)
    for at, span in enumerate(spans):
        largest = abs(span).max(axis, keepdims=True)
        spans[at] = np.rint(span * (FLOAT32.type(127) / largest)) * largest.astype(FLOAT64) / 127
    return np.concatenate(spans, axis).astype(FLOAT32)


# These pass a run of bytes, a span, a tile, a panel, a band of rows, and a thread's work.
SIZES = [(1, 3, 1), (2, 16, 64), (5, 40, 7), (7, 384, 130), (1, 600, 531), (401, 136, 300)]


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize(("rows", "depth", "outputs"), SIZES)
def test_a_linear_layer_multiplies_the_rounded_rows(rows, depth, outputs):
    (weight, scales), x, bias = weight_of(outputs, depth), normal(rows, depth), normal(outputs)
    result = eagerly(_core.int8_linear, x, weight, scales, bias)
    assert_product(result, rounded(x), weight * scales[:, None].astype(FLOAT64), bias)
    # Neither layouts, nor panels that have come to be kept, nor other rows change a bit.
    turned = [bn.asarray(each.T.copy()).T for each in (x, weight)]
    for _ in range(6):
        assert_equal(_core.int8_linear(*turned, scales, bias), result.numpy())
    assert_equal(eagerly(_core.int8_linear, x[-1], weight, scales, bias), result.numpy()[-1])


@pytest.mark.usefixtures("on_the_cpu")
def test_an_epilogue_reaches_every_result_once():
    def layer(x, weight, scales, residual):
        return nn.functional.gelu(_core.int8_linear(x, weight, scales) / 100) + residual

    for rows, depth, outputs in SIZES:
        arguments = (normal(rows, depth), *weight_of(outputs, depth), normal(rows, outputs))
        expected = eagerly(layer, *arguments).numpy()
        np.testing.assert_allclose(compiled(layer, *arguments), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.usefixtures("on_the_cpu")
def test_a_bad_value_spoils_only_its_own_row():
    x = normal(4, 200)
    x[0], x[1, 150], x[2, 0] = 0, np.nan, np.inf
    result = eagerly(_core.int8_linear, x, *weight_of(20, 200)).numpy()
    assert not result[0].any() and np.isnan(result[1:3]).all() and np.isfinite(result[3]).all()


@pytest.mark.usefixtures("on_the_cpu")
def test_a_weight_that_is_written_is_packed_again():
    (weight, scales), x = weight_of(64, 32), normal(3, 32)
    handle = bn.asarray(weight)
    for _ in range(6):
        _core.int8_linear(x, handle, scales)
    handle[5] = weight[5] = 3
    assert_product(_core.int8_linear(x, handle, scales), rounded(x), weight * scales[:, None])


@pytest.mark.usefixtures("on_the_cpu")
def test_a_constant_weight_is_not_widened():
    weight, scales = weight_of(8, 32)
    step = bn.jit(lambda x: _core.int8_linear(x, weight, scales))
    assert "int8(32, 8)" in step.explain(bn.asarray(normal(2, 32)))


CONVOLUTIONS = [
    # The input, the weight, the stride, the padding and the dilation.
    ((2, 16, 9), (5, 16, 3), 2, 1, 1),
    ((1, 80, 50), (70, 80, 3), 1, "same", 2),
    ((2, 24, 7, 6), (1, 24, 2, 3), 1, (0, 2), 1),
    ((3, 144, 9, 10), (66, 144, 3, 3), (2, 1), 1, 1),
    ((1, 64, 8, 8), (32, 64, 1, 1), 3, 0, 1),
    ((1, 16, 4, 5, 3), (4, 16, 2, 3, 1), 1, 1, 1),
]


def assert_convolution(result, x, weight, scales, bias, *options):
    __tracebackhide__ = True
    conv = getattr(torch.nn.functional, f"conv{weight.ndim - 2}d")
    weight = (weight.T * scales.astype(FLOAT64)).T
    operands = [torch.tensor(each, dtype=torch.float64) for each in (x, weight, bias)]
    exact, terms = conv(*operands, *options), conv(*map(abs, operands), *options)
    bound = (weight[0].size + 2) * epsilon(FLOAT32) / 2 * terms.numpy()
    assert_within(result, exact.numpy(), FLOAT32, bound)


@pytest.mark.usefixtures("on_the_cpu")
@in_both_modes
def test_a_convolution_multiplies_the_rounded_positions(run):
    for sizes, shape, *options in CONVOLUTIONS:
        (weight, scales), x, bias = weight_of(*shape), normal(*sizes), normal(shape[0])
        last = [bn.moveaxis(bn.asarray(np.moveaxis(a, 1, -1).copy()), -1, 1) for a in (x, weight)]
        for factors in ((x, weight), last):
            with noting(sizes, shape):
                result = run(
                    lambda *a, o=options: _core.int8_conv(*a, *o, 1), *factors, scales, bias
                )
                assert_convolution(result, rounded(x, 1), weight, scales, bias, *options, 1)


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (32, 2), (32, 32)])
def test_few_channels_and_groups_are_not_rounded(channels, groups):
    (weight, scales), x = weight_of(32, channels // groups, 3, 3), normal(2, channels, 5, 5)
    result = _core.int8_conv(x, weight, scales, normal(32), 1, 1, 1, groups)
    assert_convolution(result, x, weight, scales, normal(32), 1, 1, 1, groups)


@pytest.mark.usefixtures("device", "unrounded")
def test_every_device_gives_the_exact_products():
    (weight, scales), x = weight_of(9, 40), normal(2, 3, 40)
    assert_product(compiled(_core.int8_linear, x, weight, scales), x, weight * scales[:, None])
    (weight, scales), x = weight_of(6, 16, 3), normal(2, 16, 9)
    result = _core.int8_conv(x, weight, scales, normal(6), 1, 1, 1, 1)
    assert_convolution(result, x, weight, scales, normal(6), 1, 1, 1, 1)


@pytest.mark.usefixtures("device")
@in_both_modes
def test_gradients_pass_the_rounding_and_are_not_rounded(run):
    (weight, scales), x, cotangent = weight_of(24, 40), normal(5, 40), normal(5, 24)
    found = run(bn.grad(lambda x: (_core.int8_linear(x, weight, scales) * cotangent).sum()), x)
    assert_product(found, cotangent, (weight * scales[:, None]).T)


@pytest.mark.usefixtures("on_the_cpu")
def test_vmap_over_inputs_rounds_and_over_weights_is_exact():
    (weight, scales), x = weight_of(6, 32), normal(3, 4, 32)
    of_inputs = bn.vmap(lambda x: _core.int8_linear(x, weight, scales))(bn.asarray(x))
    assert_product(of_inputs, rounded(x), weight * scales[:, None])
    weights = bn.asarray(np.stack([weight, weight]))
    of_weights = bn.vmap(lambda weight: _core.int8_linear(x[0], weight, scales))(weights)
    assert_product(of_weights[1], x[0], weight * scales[:, None])


def test_wrong_operands_are_refused():
    (weight, scales), x = weight_of(6, 32), normal(2, 32)
    with raises(bn.DTypeError, "linear", ["int8"]):
        _core.int8_linear(x, weight.astype(np.uint8), scales)
    with raises(bn.ShapeError, "linear", ["a scale for each"]):
        _core.int8_linear(x, weight, scales[:5])
    with raises(bn.ShapeError, "linear"):
        _core.int8_linear(x[:, :8], weight, scales)
