"""The kernels that a GPU takes for many elements, against NumPy.

They move runs of elements, turn tiles, and combine within subgroups. Operands are made and results
are widened on the CPU, so that the device compiles only the kernels under test.
"""

import contextlib
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import burnish as bn
from burnish.nn import functional as F
from gpu import products
from gpu.products import assert_close, draw, exact
from ops.arrays import BFLOAT16, FLOAT16, rng_for

# The fewest elements that take these kernels.
LARGE = 2**18


def on_cpu(x):
    return x.to("cpu").numpy()


def require(dtype):
    if getattr(bn, np.dtype(dtype).name) not in bn.device_info()["dtypes"]:
        pytest.skip(f"the device has no {dtype}")


def integers(shape, dtype):
    require(dtype)
    return rng_for(*shape).integers(0, 11, shape).astype(dtype)


@pytest.mark.parametrize("dtype", ["uint8", "int16", BFLOAT16, "float32", "int64"], ids=str)
def test_a_map_of_operands_that_are_aligned_or_not(gpu, dtype):
    a = integers((LARGE + 16,), dtype)
    x = bn.asarray(a)
    both = bn.jit(lambda x, y: (x * y, x > y))
    for first, second in [(0, 8), (8, 1)]:
        parts = [np.s_[start : start + LARGE] for start in (first, second)]
        product, is_greater = both(*(x[part] for part in parts))
        assert_array_equal(on_cpu(product), a[parts[0]] * a[parts[1]], strict=True)
        assert_array_equal(on_cpu(is_greater), a[parts[0]] > a[parts[1]], strict=True)


@pytest.mark.parametrize("dtype", ["uint8", FLOAT16, "int64"], ids=str)
@pytest.mark.parametrize("start", [0, 3])
def test_a_write_in_place_leaves_its_neighbours(gpu, dtype, start):
    a, b = integers((LARGE + 16,), dtype), integers((LARGE,), dtype)
    x, y = bn.asarray(a.copy()), bn.asarray(b)
    for target, term in [(x, y), (a, b)]:
        target[start : start + LARGE] += term
        target[8 - start : 8 - start + LARGE] = term * target[-1]
    assert_array_equal(on_cpu(x), a)


@pytest.mark.parametrize("shape", [(1001, 264), (1001, 268), (1001, 263), (8200, 264)])
def test_rows_and_columns_that_are_broadcast_stepped_and_gathered(gpu, shape):
    rows, columns = shape
    shapes = shape, (2 * columns,), (rows, 1), (5, columns)
    arrays = [integers(each, FLOAT16) for each in shapes]
    arrays.append(rng_for(rows).integers(5, size=rows))

    def mix(x, row, column, table, picks):
        return x * row[::-2] + column - table[picks]

    assert_array_equal(on_cpu(bn.jit(mix)(*map(bn.asarray, arrays))), mix(*arrays))
    assert_array_equal(on_cpu(-bn.asarray(arrays[0])), -arrays[0])


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_every_half_widens_and_every_tie_rounds_to_even(gpu, dtype):
    require(dtype)
    halves = np.tile(np.arange(2**16, dtype=np.uint16), 4).view(dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        wide = halves.astype(np.float32)
        assert_array_equal(on_cpu(bn.asarray(halves).astype("float32")), wide)
        ties = wide / 2 + np.roll(wide, 1) / 2
        near = np.concatenate([np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf)])
        for values in (ties, near):
            found, expected = on_cpu(bn.asarray(values).astype(dtype)), values.astype(dtype)
            is_number = ~np.isnan(values)
            assert_array_equal(*(x.view(np.uint16)[is_number] for x in (found, expected)))
            assert np.isnan(found[~is_number].astype(np.float32)).all()
    copied = bn.asarray(halves)[::-1].copy()[::-1].copy()
    assert_array_equal(on_cpu(copied).view(np.uint16), halves.view(np.uint16))


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("count", [4, LARGE])
def test_a_half_that_is_nan_keeps_its_sign(gpu, dtype, count):
    require(dtype)
    bits = np.resize(np.uint16([0x7FC0, 0xFFC0, 0xFFC0, 0x7FC0]), count)
    moves = bn.jit(lambda x, order: (-x, x[order], x.astype("float32")))
    found = moves(bn.asarray(bits.view(dtype)), bn.asarray(np.arange(count) ^ 1))
    is_negative = bits > 0x8000
    for result, expected in zip(found, (~is_negative, ~is_negative, is_negative), strict=True):
        assert_array_equal(np.signbit(on_cpu(result)), expected)


@pytest.mark.parametrize("dtype", ["bool", FLOAT16, "float32", "int64"], ids=str)
def test_inputs_that_lie_across_the_output(gpu, dtype):
    a, b = integers((3, 17, 75, 77), dtype), integers((3, 75, 77, 17), dtype)
    turned = bn.asarray(a).transpose(0, 2, 3, 1)
    assert_array_equal(on_cpu(turned.reshape(-1)), a.transpose(0, 2, 3, 1).reshape(-1))

    def mix(a, b):
        return b * a.transpose(0, 2, 3, 1) > a[::-1, :, :, ::-1].transpose(0, 2, 3, 1)

    assert_array_equal(on_cpu(bn.jit(mix)(bn.asarray(a), bn.asarray(b))), mix(a, b))


@pytest.mark.parametrize(
    ("kind", "length"),
    [
        *[("float32", length) for length in (3, 12, 77, 4096, 50_257)],
        *[("bfloat16", length) for length in (40, 768, 1284, 50_304)],
    ],
)
def test_softmax_and_layer_norm_of_rows(gpu, kind, length):
    require(BFLOAT16 if kind == "bfloat16" else kind)
    (x, a), (gain, g) = draw(kind, (LARGE // length + 3, length)), draw(kind, (length,))
    odds = np.exp(a - a.max(1, keepdims=True))
    assert_close(F.softmax(x, -1), odds / odds.sum(1, keepdims=True), kind, "softmax")
    normal = (a - a.mean(1, keepdims=True)) / np.sqrt(a.var(1, keepdims=True) + 1e-5)
    assert_close(F.layer_norm(x, (length,), gain), normal * g, kind, "layer norm")


@pytest.mark.parametrize("dtype", ["bool", "int8", "float32", "int64"])
@pytest.mark.parametrize("shape", [(1001, 264), (65, 4120), (1, 2**19 + 8)])
def test_sums_and_extremes_of_rows(gpu, dtype, shape):
    a = integers(shape, dtype)
    if dtype == "float32":
        a[1::2, -3] = np.nan
    a[0, -1] = 100

    def both(x):
        return x.sum(axis=1), x.max(axis=1)

    for found, expected in zip(bn.jit(both)(bn.asarray(a)), both(a), strict=True):
        assert_array_equal(on_cpu(found), expected)


@pytest.mark.parametrize(
    ("kind", "shape"),
    [("float32", (21_900, 12)), ("bfloat16", (1001, 264)), ("float16", (3, 87_400))],
)
def test_columns_that_are_normalised_and_summed(gpu, kind, shape):
    require(BFLOAT16 if kind == "bfloat16" else kind)
    (x, a), (gain, g) = draw(kind, shape), draw(kind, shape[1:])

    def normalise(x, gain):
        centred = x - x.mean(axis=0)
        return centred / ((centred * centred).mean(axis=0) + 1) ** 0.5 * gain, x.max(axis=0) + gain

    for pair in zip(bn.jit(normalise)(x, gain), normalise(a, g), strict=True):
        assert_close(*pair, kind, "columns", slack=2)


def test_a_row_agrees_on_the_sign_of_a_zero_that_is_its_greatest(gpu):
    zeros = np.where(rng_for().random((1001, 264)) < 0.5, 0.0, -0.0).astype(np.float32)
    spread = bn.jit(lambda x: bn.where(x == 0, x.max(axis=1, keepdims=True), x))
    signs = np.signbit(on_cpu(spread(bn.asarray(zeros))))
    assert (signs == signs[:, :1]).all()


@pytest.mark.parametrize(
    ("kind", "channels", "settings"),
    [
        ("float32", 12, {"padding": (1, 1), "non_finite": True}),
        ("float32", 7, {"stride": (2, 3), "padding": (2, 0), "dilation": (2, 1)}),
        ("bfloat16", 24, {"stride": (2, 2), "padding": (1, 1)}),
    ],
)
def test_depthwise_convolution(gpu, kind, channels, settings):
    require(BFLOAT16 if kind == "bfloat16" else kind)
    shapes = (3, channels, 19, 17), (channels, 1, 3, 3)
    products.check_convolution(kind, *shapes, groups=channels, channels_last=True, **settings)


@pytest.mark.parametrize(
    ("kind", "queries", "keys", "settings"),
    [
        ("float32", (2, 4, 1, 32), (2, 2, 2500, 32), {"lengths": [2500, 3]}),
        ("float32", (2, 2, 3, 20), (2, 2, 77, 20), {"masked": True, "lengths": [70, 0]}),
        ("float32", (1, 2, 1, 7), (1, 1, 300, 7), {}),
        ("bfloat16", (1, 6, 4, 64), (1, 2, 1111, 64), {"causal": True}),
        ("float32", (1, 2, 3, 16), (1, 1, 900, 16), {"causal": True, "window": 300, "softcap": 1}),
    ],
)
def test_attention_of_few_queries(gpu, kind, queries, keys, settings):
    require(BFLOAT16 if kind == "bfloat16" else kind)
    products.check_attention(kind, contextlib.nullcontext, queries, keys, **settings)


def test_keys_past_the_length_are_never_read_into_the_result(gpu):
    (q, a), (k, b) = draw("float32", (1, 2, 1, 16)), draw("float32", (1, 2, 900, 16))
    k[:, :, 700:] = np.nan
    found = F.scaled_dot_product_attention(q * 30, k, k, kv_lengths=bn.asarray([700]))
    scores = a * 30 @ b[:, :, :700].swapaxes(2, 3) / 4
    odds = np.exp(scores - scores.max(3, keepdims=True))
    assert_allclose(exact(found), odds / odds.sum(3, keepdims=True) @ b[:, :, :700], atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "queries", "keys", "settings"),
    [
        ("bfloat16", (2, 4, 150, 64), (2, 2, 300, 64), {"causal": True, "lengths": [300, 131]}),
        ("float16", (2, 1, 131, 40), (2, 1, 83, 40), {"masked": True, "lengths": [0, 83]}),
        ("float16", (1, 1, 17, 128), (1, 1, 140, 128), {}),
        ("float16", (1, 2, 260, 32), (1, 1, 330, 32), {"causal": True, "window": 37, "softcap": 1}),
        # These are enough heads for the larger groups.
        ("float16", (2, 140, 70, 8), (2, 140, 20, 8), {}),
    ],
)
def test_attention_on_halves_over_several_tiles(gpu, kind, queries, keys, settings):
    require(BFLOAT16 if kind == "bfloat16" else kind)
    products.check_attention(kind, contextlib.nullcontext, queries, keys, **settings)


@pytest.mark.parametrize(("kind", "queries"), [("float16", 90), ("float32", 90), ("float32", 2)])
def test_attention_drops_what_the_cpu_drops(gpu, kind, queries):
    drawn = [draw(kind, (1, 2, length, 16)) for length in (queries, queries, 150, 150)]

    def both(dy, *operands):
        bn.random.seed(3)
        attend = partial(F.scaled_dot_product_attention, dropout_p=0.4)
        y = attend(*operands)
        bn.random.seed(3)
        return y, *products.gradients(attend, dy, *operands)

    found = both(*(x for x, _ in drawn))
    with bn.use_device("cpu"):
        expected = both(*(bn.asarray(a, "float32") for _, a in drawn))
    for name, ours, theirs in zip(("y", "dq", "dk", "dv"), found, expected, strict=True):
        assert_close(ours, theirs.numpy(), kind, name, slack=2)


def test_a_map_whose_every_group_is_full(gpu):
    a = integers((2**23,), "int8")
    assert_array_equal(on_cpu(-bn.asarray(a)), -a)


def test_attention_on_halves_with_huge_biases_a_nan_and_other_widths(gpu):
    require(BFLOAT16)
    shapes = (70, 2, 24), (90, 2, 24), (90 * 2 * 56 + 1,)
    (q, a), (k, b), (v, c) = (draw("bfloat16", shape) for shape in shapes)
    bias = np.where(rng_for().random((70, 90)) < 0.5, 0, -(2.0**100))
    bias[5], q[7, 0, 0], a[7, 0, 0] = -(2.0**100), np.nan, np.nan
    # The heads lie inside the positions, and the values are not aligned.
    q, a, k, b, v, c = (
        x.swapaxes(0, 1) for x in (q, a, k, b, *(x[1:].reshape(90, 2, 56) for x in (v, c)))
    )
    found = F.scaled_dot_product_attention(q, k, v, bn.asarray(bias.astype(BFLOAT16)))
    scores = a @ b.swapaxes(1, 2) / 24**0.5 + bias
    odds = np.exp(scores - scores.max(2, keepdims=True))
    assert_close(found, odds / odds.sum(2, keepdims=True) @ c, "bfloat16", "attention", slack=2)
