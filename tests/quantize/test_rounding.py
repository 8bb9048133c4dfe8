"""`quantized_linear` on the CPU at the default precision, which rounds its input to 8 bits."""

import numpy as np
import pytest

import burnish as bn
from burnish import nn
from ops.arrays import FLOAT32, FLOAT64
from ops.compare import assert_equal, noting
from ops.modes import compiled, eagerly
from quantize.blocks import HALVES, SCALES, random_weight
from quantize.test_kernels import assert_product, normal, product

each_scheme = pytest.mark.parametrize("scheme", SCALES)


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with bn.use_device("cpu"):
        yield


def rounded(x, scheme):
    """Each span's largest size becomes 127, and the rest the nearest integers."""
    spans = x.reshape(*x.shape[:-1], -1, 16 if scheme == "q6_k" else 32)
    largest = abs(spans).max(axis=-1, keepdims=True)
    levels = np.rint(spans * (FLOAT32.type(127) / largest))
    return (levels * largest.astype(FLOAT64) / 127).reshape(x.shape).astype(FLOAT32)


@each_scheme
def test_products_are_those_of_the_rounded_rows(scheme):
    # These pass the rows that go together, a tile of them, a vector's columns, and a thread's work.
    for rows, outputs, count in [(1, 1, 1), (2, 16, 1), (7, 7, 2), (1, 531, 9), (261, 67, 3)]:
        blocks, weight = random_weight(scheme, outputs, count)
        x, bias = normal(rows, weight.shape[1]), normal(outputs)
        with noting(rows, weight.shape):
            result = eagerly(product(scheme), x, blocks, bias)
            assert_product(result, rounded(x, scheme), weight, bias)


@each_scheme
def test_a_row_gives_the_same_bits_alone_and_among_others(scheme):
    blocks, weight = random_weight(scheme, 37, 3)
    x = normal(135, weight.shape[1])
    x[5], x[6, 40], x[7, 0] = 0, np.nan, -np.inf
    together = compiled(product(scheme), x, blocks).numpy()
    assert not together[5].any() and np.isnan(together[6:8]).all()
    for rows in (slice(0, 1), slice(3, 9), slice(134, 135)):
        assert_equal(eagerly(product(scheme), x[rows], blocks), together[rows])


@each_scheme
@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_each_span_has_a_scale_of_its_own(scheme, size):
    blocks, weight = random_weight(scheme, 5, 2)
    x = normal(3, weight.shape[1]) * FLOAT32.type(size)
    x[:, :32] *= 1000
    assert_product(eagerly(product(scheme), x, blocks), rounded(x, scheme), weight)


@pytest.mark.parametrize("scheme", HALVES)
def test_halves_take_their_input_as_it_is(scheme):
    blocks, weight = random_weight(scheme, 5, 32)
    x = normal(3, weight.shape[1])
    assert_product(eagerly(product(scheme), x, blocks), x, weight)


def test_the_gradient_passes_through_the_rounding():
    blocks, weight = random_weight("q4_k", 7, 2)
    x, slope = normal(3, 512), normal(3, 7)
    by_x = bn.grad(lambda x, blocks: (product("q4_k")(x, blocks) * slope).sum())
    assert_product(eagerly(by_x, x, blocks), slope, weight.T)


def test_the_setting_reaches_compiled_and_exported_code(tmp_path):
    layer, x = bn.quantize(nn.Linear(64, 9, bias=False), "q8_0"), normal(3, 64)
    weight, step, given = layer.weight.numpy(), bn.jit(layer), bn.asarray(x)
    bn.export(layer, (given,), tmp_path / "rounded.burnish")
    assert_product(step(given), rounded(x, "q8_0"), weight)
    with bn.precision(quantized="exact"), bn.precision(conv="highest"):
        bn.export(layer, (given,), tmp_path / "exact.burnish")
        assert_product(step(given), x, weight)
        assert_product(
            bn.load_program(tmp_path / "rounded.burnish")(given), rounded(x, "q8_0"), weight
        )
    assert_product(bn.load_program(tmp_path / "exact.burnish")(given), x, weight)
    assert_product(layer(given), rounded(x, "q8_0"), weight)


def test_an_unknown_setting_raises():
    with pytest.raises(bn.ArgumentError, match="quantized"), bn.precision(quantized="int4"):
        pass


@pytest.mark.parametrize("rows", [1, 5, 150])
def test_products_of_the_same_rows_give_the_same_bits_together(rows):
    # Neighbours of one scheme share a launch. The copy of a reversed weight soon frees its memory.
    schemes = ["q4_0"] * 4 + ["q8_0", "q8_0", "q4_0"]
    weights = [random_weight(scheme, 333 - 47 * at, 9)[0] for at, scheme in enumerate(schemes)]
    x = normal(rows, 9 * 32)

    def of_copies(x, *weights):
        return [product(scheme)(x, w[::-1]) for scheme, w in zip(schemes, weights, strict=True)]

    def in_place(x, *weights):
        return [product(scheme)(x, w) for scheme, w in zip(schemes, weights, strict=True)]

    for function in (in_place, of_copies):
        pairs = zip(compiled(function, x, *weights), eagerly(function, x, *weights), strict=True)
        for together, alone in pairs:
            assert_equal(together, alone.numpy())
