"""The forms of Burnish's own product kernel whose factors and results move in runs, against NumPy.

On CUDA, halves take the pipeline. Every size is a multiple of 8, and of no tile's.
"""

import numpy as np
import pytest

import burnish as bn
from burnish import _core
from gpu import products
from gpu.products import assert_close, draw, exact
from quantize.blocks import random_weight

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize(
    ("kind", "sizes", "layout"),
    [
        ("float32", (72, 88, 136), "right transposed"),
        ("float32", (72, 88, 136), "left transposed"),
        ("float16", (72, 88, 136), "plain"),
        ("float16", (136, 24, 72), "both transposed"),
        ("bfloat16", (72, 88, 136), "batched"),
        # The depth is cut into parts.
        ("bfloat16", (72, 1032, 40), "right transposed"),
    ],
)
def test_matmul(kind, sizes, layout):
    for non_finite in (False, True):
        products.check_matmul(kind, sizes, layout, non_finite)


@pytest.mark.parametrize(("rows", "columns"), [(136, 136), (136, 56), (56, 136)])
def test_each_shape_of_large_tile(rows, columns):
    """There are enough matrices to fill any device."""
    (a, exact_a), (b, exact_b) = draw("float16", (140, rows, 8)), draw("float16", (8, columns))
    b = bn.stack([b] * len(a))
    assert_close(a @ b, exact_a @ exact_b, "float16", "a batch")


@pytest.mark.parametrize("kind", ["float32", "bfloat16"])
def test_a_layer_keeps_nan_through_relu(kind):
    products.check_layer(kind, (72, 88, 136), bias=True, relu=True)


def test_operands_that_turn_out_not_to_be_aligned():
    (flat, a), (w, b) = draw("float16", (72 * 88 + 8,)), draw("float16", (88, 88))
    residual = bn.jit(lambda x, w: x @ w + x)
    for start in (8, 1, 8):
        x, c = (each[start:][: 72 * 88].reshape(72, 88) for each in (flat, a))
        assert_close(residual(x, w), c @ b + c, "float16", f"from {start}", slack=2)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("float32", {"padding": (1, 1)}),
        ("bfloat16", {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "non_finite": True}),
        ("float16", {"groups": 2, "channels_last": False}),
    ],
)
def test_convolution(kind, settings):
    groups = settings.get("groups", 1)
    shapes = (2, 48 * groups, 13, 9), (40 * groups, 48, 3, 2)
    products.check_convolution(kind, *shapes, **{"channels_last": True} | settings)


@pytest.mark.parametrize(("scheme", "kind"), [("q4_k", "float16"), ("q8_0", "bfloat16")])
@pytest.mark.parametrize("rows", [3, 20, 72])
def test_halves_times_a_quantized_weight(scheme, kind, rows):
    blocks, weight = random_weight(scheme, 40, 3)
    x, _ = draw(kind, (rows, weight.shape[1]))
    x = (x / np.abs(weight).max().item()).astype(kind)
    found = _core.quantized_linear(x, bn.asarray(blocks), scheme, None)
    assert_close(found, exact(x) @ weight.T, kind, scheme)
