"""`dequantize` against the `gguf` package, and the exact `quantized_linear` against NumPy."""

import numpy as np
import pytest

import burnish as bn
from burnish import _core
from ops.arrays import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, epsilon, rng_for
from ops.compare import assert_equal, assert_within, noting, raises
from ops.modes import compiled, eagerly
from ops.sampling import cases, some
from quantize.blocks import SCALES, SCHEMES, dequantized, random_weight

pytestmark = pytest.mark.usefixtures("device", "unrounded")

each_scheme = pytest.mark.parametrize("scheme", SCHEMES)


def normal(*shape, dtype=FLOAT32):
    return rng_for(*shape).standard_normal(shape).astype(dtype)


def product(scheme):
    return lambda x, blocks, bias=None: _core.quantized_linear(x, blocks, scheme, bias)


def assert_product(result, x, weight, bias=0.0):
    """The result is a float32 sum in some order, rounded once to the dtype of `x`."""
    __tracebackhide__ = True
    wide, weight, bias = (np.asarray(each, FLOAT64) for each in (x, weight, bias))
    with np.errstate(invalid="ignore"):
        exact, terms = wide @ weight.T + bias, abs(wide) @ abs(weight.T) + abs(bias)
    bound = (x.shape[-1] + 2) * epsilon(FLOAT32) / 2 * terms + epsilon(x.dtype) * abs(exact)
    assert_within(result, exact, x.dtype, bound)


@pytest.mark.parametrize("scheme", SCALES)
def test_dequantized_blocks_have_the_bits_that_gguf_gives(scheme):
    blocks, weight = random_weight(scheme, 37, 3)
    assert_equal(_core.dequantize(bn.asarray(blocks), scheme), weight, signed_zeros=True)
    extremes = [0.0, -0.0, 6e-8, -3e-5, 65504, -65504, np.inf, np.nan]
    blocks, weight = random_weight(scheme, 37, 3, extremes)
    assert_equal(_core.dequantize(bn.asarray(blocks), scheme), weight)


def test_dequantizing_views_batches_and_nothing():
    for scheme in some(SCALES, keep=1):
        blocks, weight = random_weight(scheme, 6, 2)
        blocks, weight = blocks.reshape(2, 3, -1), weight.reshape(2, 3, -1)

        def unpack(blocks, scheme=scheme):
            return _core.dequantize(blocks, scheme)

        half = blocks.shape[-1] // 2
        second = weight[:, ::-2, weight.shape[-1] // 2 :]
        for run in (eagerly, compiled):
            with noting(scheme, run.__name__):
                assert_equal(run(unpack, blocks[0, 0]), weight[0, 0])
                assert_equal(run(lambda b, half=half: unpack(b[:, ::-2, half:]), blocks), second)
                assert_equal(run(bn.vmap(unpack, in_axes=1), blocks), weight.swapaxes(0, 1))
                assert_equal(run(unpack, blocks[:0]), weight[:0])


@each_scheme
def test_products_of_any_number_of_rows(scheme):
    for rows, (outputs, count) in cases([1, 2, 3, 5, 9, 17, 70], [(1, 1), (7, 2), (67, 9)], keep=2):
        blocks, weight = random_weight(scheme, outputs, count)
        x, bias = normal(rows, weight.shape[1]), normal(outputs)
        with noting(rows, weight.shape):
            assert_product(eagerly(product(scheme), x, blocks, bias), x, weight, bias)


def test_each_weight_meets_its_own_input_exactly():
    for scheme, step in cases(SCHEMES, [1, 3, 1000], keep=1):
        blocks, weight = random_weight(scheme, 5, 2)
        x, table = np.eye(weight.shape[1], dtype=FLOAT32), bn.asarray(blocks)
        for start in some(range(0, len(x), step), keep=2):
            rows = slice(start, start + step)
            with noting(scheme, rows):
                assert_equal(product(scheme)(bn.asarray(x[rows]), table), weight.T[rows])


def test_products_large_enough_to_share_between_threads():
    for scheme, rows in cases(SCHEMES, [1, 70], keep=1):
        blocks, weight = random_weight(scheme, 531, 5 if scheme.endswith("k") else 41)
        x = normal(rows, weight.shape[1])
        with noting(scheme, rows):
            assert_product(eagerly(product(scheme), x, blocks), x, weight)


def test_the_result_has_the_dtype_of_the_input():
    for scheme, dtype, rows in cases(SCHEMES, [FLOAT16, BFLOAT16], [1, 17], keep=2):
        blocks, weight = random_weight(scheme, 7, 2)
        x, bias = normal(rows, weight.shape[1], dtype=dtype), normal(7)
        with noting(scheme, dtype, rows):
            assert_product(eagerly(product(scheme), x, blocks, bias), x, weight, bias)


VIEWS = {
    "a vector": lambda x: x[0, 0, ::2],
    "strided columns": lambda x: x[..., 1::2],
    "reversed rows": lambda x: x[:, ::-1, : x.shape[-1] // 2],
    "swapped batches": lambda x: x.swapaxes(0, 1)[..., x.shape[-1] // 2 :],
    "no rows": lambda x: x[:, :0, ::2],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_strided_operands(view):
    for scheme, run in cases(SCHEMES, [eagerly, compiled], keep=1):
        blocks, weight = random_weight(scheme, 14, 2)
        x, bias = normal(2, 3, 2 * weight.shape[1]), normal(14)

        def layer(x, blocks, bias, scheme=scheme):
            return product(scheme)(view(x), blocks[1::2], bias[::-2])

        with noting(scheme, run.__name__):
            assert_product(run(layer, x, blocks, bias), view(x), weight[1::2], bias[::-2])


def test_an_input_that_is_not_finite_spoils_only_its_row():
    for scheme, rows, value in cases(SCHEMES, [1, 3, 17], [np.nan, np.inf], keep=2):
        blocks, weight = random_weight(scheme, 7, 2)
        x = normal(rows, weight.shape[1])
        x[rows // 2, -3] = value
        with noting(scheme, rows, value):
            assert_product(eagerly(product(scheme), x, blocks), x, weight)


def test_gradients():
    for scheme, rows, run in cases(SCHEMES, [1, 9], [eagerly, compiled], keep=2):
        blocks, weight = random_weight(scheme, 7, 2)
        x, bias, slope = normal(2, rows, weight.shape[1]), normal(7), normal(2, rows, 7)

        def loss(x, bias, blocks, scheme=scheme, slope=slope):
            return (product(scheme)(x, blocks, bias) * slope).sum()

        with noting(scheme, rows, run.__name__):
            by_x, by_bias = run(bn.grad(loss, argnums=(0, 1)), x, bias, blocks)
            assert_product(by_x, slope, weight.T)
            assert_product(by_bias, np.ones(2 * rows, FLOAT32), slope.reshape(-1, 7).T)


def test_forward_derivatives():
    for scheme in some(SCHEMES, keep=1):
        blocks, weight = random_weight(scheme, 7, 2)
        x, tangent = normal(2, 3, weight.shape[1])

        def layer(x, scheme=scheme, blocks=blocks):
            return product(scheme)(x, bn.asarray(blocks), bn.ones(7))

        with noting(scheme):
            assert_product(
                bn.jvp(layer, (bn.asarray(x),), (bn.asarray(tangent),))[1], tangent, weight
            )


def test_vmap_over_each_operand():
    axes = [(1, None, None), (None, 0, None), (None, None, 0), (1, 0, 0)]
    for scheme, in_axes in cases(SCHEMES, axes, keep=2):
        blocks = random_weight(scheme, 14, 1)[0].reshape(2, 7, -1)
        operands = normal(3, 2, dequantized(blocks, scheme).shape[-1]), blocks, normal(2, 7)
        picks = [
            [
                a.take(i * (axis is not None), at)
                for a, axis, at in zip(operands, in_axes, (1, 0, 0), strict=True)
            ]
            for i in range(2)
        ]
        given = [
            first if axis is None else a
            for a, axis, first in zip(operands, in_axes, picks[0], strict=True)
        ]
        with noting(scheme, in_axes):
            results = eagerly(bn.vmap(product(scheme), in_axes=in_axes), *given)
            for result, (x, own, bias) in zip(results, picks, strict=True):
                assert_product(result, x, dequantized(own, scheme), bias)


def test_bad_operands():
    blocks, x = bn.asarray(random_weight("q8_0", 7, 2)[0]), bn.ones((3, 64))
    for error, attempt in [
        (bn.ShapeError, lambda: _core.dequantize(blocks[:, :-1], "q8_0")),
        (bn.ShapeError, lambda: _core.dequantize(blocks[0, 0], "q8_0")),
        (bn.DTypeError, lambda: _core.dequantize(blocks.astype(bn.int32), "q8_0")),
        (bn.ArgumentError, lambda: _core.dequantize(blocks, "q3_k")),
        (bn.ShapeError, lambda: product("q8_0")(x[:, :32], blocks)),
        (bn.ShapeError, lambda: product("q8_0")(x[0, 0], blocks)),
        (bn.ShapeError, lambda: product("q8_0")(x, blocks[0])),
        (bn.ShapeError, lambda: product("q4_0")(x, blocks)),
        (bn.ShapeError, lambda: product("q8_0")(x, blocks, bn.ones(6))),
        (bn.DTypeError, lambda: product("q8_0")(x.astype(bn.int32), blocks)),
        (bn.DTypeError, lambda: product("float16")(x, bn.ones((7, 64)))),
        (bn.ArgumentError, lambda: product("q3_k")(x, blocks)),
    ]:
        with raises(error):
            attempt()
