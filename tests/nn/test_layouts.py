"""A convolution's result has its channels last in memory, and the layers after it keep them so."""

import numpy as np
import pytest
import torch

import burnish as bn
from burnish import nn
from burnish.nn import functional as F
from nn.twins import assert_close, rng, to_torch
from plans import Plan

SHAPE = (2, 12, 7, 6)
KEEPERS = {
    "group_norm": lambda F, x: F.group_norm(x, 4, x[0, :, 0, 0], x[1, :, 0, 0]),
    "instance_norm": lambda F, x: F.instance_norm(x, weight=x[0, :, 0, 0], bias=x[1, :, 0, 0]),
    "repeated": lambda F, x: F.interpolate(x, scale_factor=(2, 5)),
    "nearest": lambda F, x: F.interpolate(x, (10, 4)),
    "bilinear": lambda F, x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "bilinear, far": lambda F, x: F.interpolate(x, (28, 48), mode="bilinear"),
    "bicubic": lambda F, x: F.interpolate(x, (9, 5), mode="bicubic", align_corners=True),
    "padded": lambda F, x: F.pad(x, (2, 1, 0, 3), "reflect"),
    "even means": lambda F, x: F.adaptive_avg_pool2d(x, (7, 2)),
    "uneven means": lambda F, x: F.adaptive_avg_pool2d(x, (5, 4)),
    "uneven maxima": lambda F, x: F.adaptive_max_pool2d(x, (3, 4)),
}


def channels_last(array):
    return bn.moveaxis(bn.asarray(np.moveaxis(array, 1, -1).copy()), -1, 1)


def has_channels_last(x):
    return np.from_dlpack(x).strides[1] == x.dtype.itemsize


def draw(shape=SHAPE):
    return rng().normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("wrap", [lambda f: f, bn.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("laid_out", [bn.asarray, channels_last])
@pytest.mark.parametrize("name", KEEPERS)
def test_values_and_gradients_in_either_layout(name, laid_out, wrap, device):
    x = draw()
    expected = KEEPERS[name](torch.nn.functional, theirs := to_torch(x).requires_grad_())
    expected.backward(to_torch(cotangent := np.sin(100 * draw(expected.shape))))

    def both(x, cotangent):
        y, pull = bn.vjp(lambda x: KEEPERS[name](F, x), x)
        return y, *pull(cotangent)

    y, gradient = wrap(both)(laid_out(x), laid_out(cotangent))
    assert_close(y, expected)
    assert_close(gradient, theirs.grad)


@pytest.mark.parametrize("name", KEEPERS)
def test_what_is_not_finite_spreads_as_in_pytorch(name):
    x = draw()
    x[0, 1, 3, 2], x[1, 7, 4, 4] = np.nan, np.inf
    expected = KEEPERS[name](torch.nn.functional, to_torch(x)).isfinite()
    assert_close(bn.isfinite(KEEPERS[name](F, channels_last(x))), expected)


@pytest.mark.parametrize("factor", [2, 4, 8, 2.25])
@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_linear_blends_of_an_infinity_at_each_place(size, factor, device):
    x = np.where(np.eye(size + 1, size), np.inf, draw((1, size + 1, size)))
    expected = torch.nn.functional.interpolate(to_torch(x), None, factor, "linear")
    np.testing.assert_allclose(F.interpolate(x.astype("f"), None, factor, "linear"), expected, 1e-5)


@pytest.mark.parametrize("name", [*KEEPERS, "dropout"])
def test_the_channels_stay_last(name):
    function = KEEPERS.get(name, lambda F, x: F.dropout(x))
    assert has_channels_last(function(F, channels_last(draw())))


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_a_convolution_pads_with_the_channels_last(mode):
    plan = Plan(nn.Conv2d(12, 4, 3, padding=1, padding_mode=mode), channels_last(draw()))
    assert "float32(2, 12, 9, 8) channels-last" in plan.text
