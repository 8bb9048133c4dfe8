"""Each elementwise primitive, on every dtype and at the values where implementations part."""

import itertools

import numpy as np
import pytest

import burnish as bn
from ops.arrays import BFLOAT16, BOOL, FLOATS, INTEGERS, REALS, special_values

from .runtime import Exported

EXACT = "negative abs sign relu floor ceil trunc round add subtract multiply floor_divide remainder"
EXACT += " maximum minimum equal not_equal less less_equal"
BITWISE = "bitwise_invert bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"
# Each side is within two roundings of the truth, and a formula for ONNX adds up to four.
ROUNDED = dict.fromkeys(["sqrt", "exp", "expm1", "log", "log1p", "tanh", "sigmoid", "pow"], 8)
# The series for float64 has a hundred terms.
ROUNDED |= {"erf": 32}
OF_ONE = {"negative", "abs", "sign", "relu", "floor", "ceil", "trunc", "round", "bitwise_invert"}
OF_ONE |= set(ROUNDED) - {"pow"}


def values(dtype):
    """Special values, and ordinary ones of every size."""
    random = np.random.default_rng(0)
    if dtype == BOOL:
        return np.array([False, True])
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        drawn = random.integers(info.min, info.max, 12, dtype) >> (
            np.arange(12) * info.bits // 12
        ).astype(dtype)
        counts = np.array([3, 7, info.bits - 1, info.bits, -3, -7]).astype(dtype)
        return np.concatenate([special_values(dtype), drawn, counts])
    sizes = np.concatenate([np.geomspace(1e-9, 80, 24), [0.1, 2.5, 5.9, 6.1]])
    return np.concatenate([special_values(dtype), sizes.astype(dtype), -sizes.astype(dtype)])


def run(functions, arrays, folder):
    """Return each function's results from ONNX Runtime and from Burnish, by name."""
    dtype = bn.asarray(arrays[0]).dtype
    # NumPy has no bfloat16 to feed ONNX Runtime with, so that is cast inside the graph.
    arrays = [x.astype(np.float32) if x.dtype == BFLOAT16 else x for x in arrays]

    def every(*tensors):
        results = (f(*(x.astype(dtype) for x in tensors)) for f in functions.values())
        return tuple(y.astype(bn.float32) if y.dtype == bn.bfloat16 else y for y in results)

    got = Exported(every, arrays, folder, dynamic_batch=False)(*arrays)
    expected = map(np.asarray, every(*map(bn.asarray, arrays)))
    return dict(zip(functions, zip(got, expected, strict=True), strict=True))


def by_name(name):
    function = getattr(bn.nn.functional if name in ("relu", "sigmoid") else bn, name)
    return (lambda a, _: function(a)) if name in OF_ONE else function


def pairs(dtype):
    return [
        np.array(side, dtype)
        for side in zip(*itertools.product(values(dtype), repeat=2), strict=True)
    ]


def assert_equal(results):
    for name, (got, expected) in results.items():
        np.testing.assert_array_equal(got, expected, name, strict=True)


@pytest.mark.parametrize("dtype", REALS, ids=str)
def test_exact_functions(dtype, tmp_path):
    names = EXACT.split() + (["divide", "copysign"] if dtype in FLOATS else BITWISE.split())
    names = [n for n in names if dtype != BOOL or n not in ("negative", "sign", "subtract")]
    functions = {name: by_name(name) for name in names}
    functions["where"] = lambda a, b: bn.where(a < 1, a, b)
    if dtype in INTEGERS:
        functions["pow"] = lambda a, b: bn.pow(a, bn.maximum(b, 0))
        functions["fixed pow"] = lambda a, _: a**11
        functions["fixed division"] = lambda a, _: a // 7 + a % 5
    assert_equal(run(functions, pairs(dtype), tmp_path))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_rounded_functions_keep_their_relative_accuracy(dtype, tmp_path):
    info = bn.finfo(bn.asarray(values(dtype)).dtype)
    results = run({name: by_name(name) for name in ROUNDED}, pairs(dtype), tmp_path)
    for name, (got, expected) in results.items():
        roundings = ROUNDED[name] if dtype.itemsize > 2 else 1
        limits = {"rtol": roundings * info.eps, "atol": info.smallest_normal}
        np.testing.assert_allclose(got, expected, **limits, err_msg=name, strict=True)


@pytest.mark.parametrize("dtype", REALS, ids=str)
def test_casts(dtype, tmp_path):
    x = values(dtype)
    if dtype in FLOATS:
        # What a float that no integer is near becomes is undefined.
        x = np.abs(x[np.abs(x.astype(np.float64)) < 2**62])
    targets = {str(to): bn.asarray(np.zeros(1, to)).dtype for to in REALS}
    functions = {name: lambda x, to=to: x.astype(to) for name, to in targets.items()}
    assert_equal(run(functions, [x], tmp_path))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_bitcasts(dtype, tmp_path):
    """Halves are checked in full, and wider floats at and beside every power of two."""
    unsigned, own = np.dtype(f"uint{8 * dtype.itemsize}"), bn.asarray(values(dtype)).dtype
    tops = np.arange(1 << 16, dtype=unsigned if dtype.itemsize > 2 else int).astype(unsigned)
    tops <<= 8 * dtype.itemsize - 16
    bits = np.concatenate([tops, tops + 1, tops - 1])
    assert_equal(run({"to float": lambda x: bn.bitcast(x, own)}, [bits], tmp_path))
    with np.errstate(invalid="ignore"):
        numbers = bits.view(dtype)[~np.isnan(bits.view(dtype))]
    functions = {"to bits": lambda x: bn.bitcast(x, str(unsigned)), "signbit": bn.signbit}
    assert_equal(run(functions, [numbers], tmp_path))


@pytest.mark.parametrize("dtype", REALS, ids=str)
def test_reductions_and_order_with_ties_nans_and_extremes(dtype, tmp_path):
    x = np.random.default_rng(0).choice(values(dtype), (40, 19))
    names = ["max", "min", "argmax", "argmin", "sort", "argsort", "any", "all"]
    names += [] if dtype in FLOATS else ["sum", "prod", "cumulative_sum", "cumulative_prod"]
    functions = {
        f"{name} along {axis}": lambda x, name=name, axis=axis: getattr(bn, name)(x, axis=axis)
        for name in names
        for axis in (0, 1)
    }
    functions["descending"] = lambda x: bn.argsort(x, descending=True)
    functions["rearranged"] = lambda x: bn.concat([x.T[::-2], bn.broadcast_to(x[:, 0], (2, 40))])
    if dtype not in FLOATS:
        functions |= {"whole sum": bn.sum, "product": lambda x: x @ x.T}
    assert_equal(run(functions, [x], tmp_path))
