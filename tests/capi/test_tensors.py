"""Making tensors and computing with them, against NumPy and SciPy."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

import burnish as bn
from capi.binding import BN, CODES, CONSTANTS, DTYPES, Failure, codes

pytestmark = pytest.mark.capi

LOWEST, HIGHEST = -(2**63), 2**63 - 1
each_dtype = pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)


def same(got, expected):
    np.testing.assert_array_equal(got, expected, strict=True)


def close(got, expected):
    """Floats may be a few roundings apart."""
    expected = np.asarray(expected)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    if got.dtype.kind != "f":
        return same(got, expected)
    error = 16 * np.finfo(got.dtype).eps
    np.testing.assert_allclose(got, expected, rtol=error, atol=error)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


@each_dtype
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (1,) * BN.MAX_RANK], ids=len)
def test_bytes_come_back_unchanged(lib, dtype, shape):
    size = int(np.prod(shape)) * dtype.itemsize
    data = np.random.default_rng(0).integers(2 if dtype.kind == "b" else 256, size=size)
    array = data.astype(np.uint8).view(dtype).reshape(shape)
    got = lib.get(lib.put(array))
    assert (got.dtype, got.shape, got.tobytes()) == (dtype, shape, array.tobytes())


def test_the_callers_bytes_are_copied_and_need_no_alignment(lib):
    expected = np.arange(4.0)
    data = np.frombuffer(bytearray(b"x" + expected.tobytes()), np.uint8)[1:]
    x = lib.tensor_from_bytes(data, 32, [4], 1, BN.FLOAT64, "cpu")
    data[:] = 0
    lib.tensor_to_bytes(x, data, 32)
    assert data.tobytes() == expected.tobytes()


def test_any_byte_but_zero_is_true(lib):
    x = lib.tensor_from_bytes(bytes([0, 1, 2, 255]), 4, [4], 1, BN.BOOL, "cpu")
    assert lib.get(x).tobytes() == bytes([0, 1, 1, 1])


@each_dtype
def test_casts_to_every_dtype(lib, dtype):
    array = np.array([0, 1, 2.75, 100]).astype(dtype)
    x = lib.put(array)
    for code, target in DTYPES.items():
        if dtype.kind == "c" and target.kind not in "bc":
            with pytest.raises(Failure) as raised:
                lib.cast(x, code)
            assert raised.value.status == BN.ERROR_DTYPE
        else:
            same(lib.get(lib.cast(x, code)), array.astype(target))


@each_dtype
def test_full_and_arange(lib, dtype):
    code = CODES[dtype]
    value = 1 if dtype.kind == "b" else 7 if dtype.kind in "iu" else -2.5
    same(lib.get(lib.full(value, [2, 3], 2, code, "cpu")), np.full((2, 3), value, dtype))
    same(lib.get(lib.full(value, None, 0, code, "cpu")), np.full((), value, dtype))
    if dtype.kind not in "bc":
        bounds = (3, 20, 4) if dtype.kind in "iu" else (2, -1, -0.75)
        same(lib.get(lib.arange(*bounds, code, "cpu")), np.arange(*bounds).astype(dtype))


@pytest.mark.parametrize(("name", "law"), [("uniform", stats.uniform), ("normal", stats.norm)])
def test_random_numbers_follow_their_law_and_pythons_stream(lib, place, name, law):
    draw = getattr(lib, f"random_{name}")
    for seed in (0, 2**64 - 1):
        got = lib.get(draw(seed, [50, 100], 2, BN.FLOAT32, place))
        assert stats.kstest(got.ravel(), law.cdf).pvalue > 1e-3
        close(got, getattr(bn.random.Generator(seed), name)((50, 100)).numpy())


UNARY = {
    **{
        name.upper(): getattr(np, name)
        for names in (
            "negative abs sign sqrt exp expm1 log log1p sin cos tanh",
            "floor ceil trunc round logical_not isnan isfinite",
        )
        for name in names.split()
    },
    "RSQRT": lambda x: 1 / np.sqrt(x),
    "ERF": special.erf,
    "SIGMOID": special.expit,
    "RELU": lambda x: np.maximum(x, 0),
}
BINARY = {
    name.upper(): getattr(np, name)
    for names in (
        "add subtract multiply divide floor_divide remainder pow maximum minimum",
        "equal not_equal less less_equal greater greater_equal",
        "logical_and logical_or bitwise_and bitwise_or bitwise_xor",
    )
    for name in names.split()
}
REDUCTIONS = {
    name.upper(): getattr(np, name)
    for name in ("sum", "prod", "mean", "var", "std", "max", "min", "any", "all")
} | {"LOGSUMEXP": special.logsumexp}


def test_every_code_has_an_oracle():
    assert (codes("NEGATIVE"), codes("ADD"), codes("SUM")) == (
        UNARY.keys(),
        BINARY.keys(),
        REDUCTIONS.keys(),
    )
    assert {dtype.name for dtype in DTYPES.values()} == {
        value.name for value in vars(bn).values() if isinstance(value, bn.DType)
    }


@pytest.mark.parametrize("name", UNARY)
def test_unary(lib, name):
    values = [-2.5, -1.25, -0.5, 0, 0.5, 0.75, 1.5, 3, np.inf, -np.inf, np.nan]
    for dtype in (np.float32, np.float64):
        x = np.array(values, dtype)
        with np.errstate(all="ignore"):
            close(lib.get(lib.unary(CONSTANTS[name], lib.put(x))), UNARY[name](x))


@pytest.mark.parametrize("name", BINARY)
def test_binary_broadcasts_and_promotes(lib, name):
    pairs = [(np.array([[-7], [0], [2], [6]], np.int16), np.array([1, 2, 3], np.int32))]
    if "BITWISE" not in name:
        pairs += [(np.float32([[-7.5], [0], [2], [6.25]]), np.float64([-2, 0, 2, 3]))]
    for a, b in pairs:
        with np.errstate(all="ignore"):
            expected = BINARY[name](a, b)
        # Here integers divide to float32.
        if name == "DIVIDE" and a.dtype.kind == "i":
            expected = expected.astype(np.float32)
        close(lib.get(lib.binary(CONSTANTS[name], lib.put(a), lib.put(b))), expected)


@each_dtype
def test_arithmetic_in_every_dtype(lib, dtype):
    a, b = np.array([0, 1, 5, 11]).astype(dtype), np.array([3, 0, 2, 11]).astype(dtype)
    names = ["LOGICAL_AND"] if dtype.kind == "b" else ["ADD", "MULTIPLY"]
    for name in (*names, "EQUAL"):
        same(lib.get(lib.binary(CONSTANTS[name], lib.put(a), lib.put(b))), BINARY[name](a, b))


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reduce(lib, name):
    array = normal(2, 3, 4)
    array[0, 1] = array[1, :, 2] = 0
    x = lib.put(array)
    for axes, keepdims in itertools.product([None, (), (1,), (-1,), (2, 0)], [False, True]):
        got = lib.reduce(CONSTANTS[name], x, axes, len(axes or ()), keepdims)
        close(lib.get(got), REDUCTIONS[name](array, axis=axes, keepdims=keepdims))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_operations_along_an_axis(lib, axis):
    # Rounding makes ties.
    array = normal(3, 4, 5).round()
    x, indices = lib.put(array), np.array([[2, 0], [-1, 2]], np.int32)
    same(lib.get(lib.argmax(x, axis)), array.argmax(axis))
    same(lib.get(lib.argmin(x, axis)), array.argmin(axis))
    close(lib.get(lib.softmax(x, axis)), special.softmax(array, axis))
    same(lib.get(lib.take(x, lib.put(indices), axis)), array.take(indices, axis))
    joined = lib.concat([x, lib.put(-array), x], 3, axis)
    same(lib.get(joined), np.concatenate([array, -array, array], axis))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_slices_are_pythons(lib, axis):
    array = normal(3, 4, 5)
    x, ends = lib.put(array), [LOWEST, -9, -2, 0, 1, 3, 9, HIGHEST]
    for start, stop, step in itertools.product(ends, ends, [1, 2, -1, -3, LOWEST, HIGHEST]):
        kept = range(array.shape[axis])[start:stop:step]
        same(lib.get(lib.slice(x, axis, start, stop, step)), array.take(list(kept), axis))


def test_shapes_and_where(lib):
    array, other = normal(2, 3, 4), normal(3, 1)
    x, y = lib.put(array), lib.put(other)
    permuted = lib.permute(x, [2, 0, -2], 3)
    same(lib.get(permuted), array.transpose(2, 0, 1))
    same(lib.get(lib.reshape(permuted, [-1, 6], 2)), array.transpose(2, 0, 1).reshape(-1, 6))
    same(lib.get(lib.broadcast_to(y, [2, 3, 5], 3)), np.broadcast_to(other, (2, 3, 5)))
    same(lib.get(lib.where(lib.put(array > 0), x, y)), np.where(array > 0, array, other))


@pytest.mark.parametrize(("left", "right"), [((2, 3), (3, 4)), ((3,), (3,)), ((5, 2, 3), (3,))])
def test_matmul(lib, place, left, right):
    a, b = normal(*left), normal(*right)
    product = lib.matmul(lib.put(a, place), lib.put(b, place))
    assert lib.text("tensor_device", product) == place
    close(lib.get(product), a @ b)


def test_a_result_outlives_its_inputs_and_may_replace_one(lib):
    array = normal(2, 3)
    slot = np.array([x := lib.put(array)])
    assert lib.raw("concat", slot, 1, 0, slot) == BN.OK
    lib.tensor_free(x)
    assert slot[0] != x
    same(lib.get(int(slot[0])), array)
    lib.tensor_free(int(slot[0]))


def test_devices_are_pythons_and_tensors_move_between_them(lib, place):
    names = [lib.text("device_name", at) for at in range(lib.device_count())]
    assert names == [str(device) for device in bn.devices()]
    array = normal(2, 3)
    # The tests set BURNISH_DEVICE to the CPU.
    x = lib.put(array, None)
    moved = lib.tensor_to_device(x, place)
    lib.synchronize(place)
    lib.release_resources()
    assert [lib.text("tensor_device", each) for each in (x, moved)] == ["cpu", place]
    same(lib.get(lib.unary(BN.NEGATIVE, moved)), -array)
    if place != "cpu":
        with pytest.raises(Failure, match=place) as raised:
            lib.binary(BN.ADD, x, moved)
        assert raised.value.status == BN.ERROR_DEVICE
