"""The elementary functions, swept densely against a wider dtype."""

import numpy as np
import pytest

import burnish as bn
from ops.arrays import FLOAT32, FLOAT64, cast, rng_for
from ops.compare import assert_equal, assert_within
from ops.subnormals import check_or_flushed
from ops.table import BY_NAME
from ops.test_special_values import check_elementwise

ULPS = 4
FUNCTIONS = ["exp", "expm1", "log", "log1p", "tanh", "erf", "sigmoid", "sin", "cos"]
FUNCTIONS += ["tan", "sinh", "cosh", "asin", "acos", "atan", "asinh", "acosh", "atanh"]
FUNCTIONS += ["log2", "log10", "cbrt", "erfc", "erfinv"]
# These have no oracle in extended precision, so the float64 one may be this far off itself.
ORACLE_ULPS = {"erf": 2, "erfc": 2, "erfinv": 2, "log1p": 1}


def neighbours(points, reach):
    bits = cast(points, FLOAT32).view(np.int32)[:, None] + np.arange(-reach, reach + 1)
    return bits.astype(np.int32).view(FLOAT32).ravel()


@pytest.fixture(scope="module")
def points():
    every_binade = np.arange(0, 0x7F80_0000, 16_411, dtype=np.int32).view(FLOAT32)
    usual_range = np.linspace(0, 12, 100_003, dtype=FLOAT32)
    to_underflow = np.linspace(12, 105, 30_011, dtype=FLOAT32)
    zeros_of_sin_and_cos = neighbours(np.arange(1, 20_000) * (np.pi / 2), 1)
    branch_points = neighbours(
        [1, np.sqrt(0.5), np.sqrt(2), np.log(2) / 2, 88.72284, 89.415985, 0.5, 0.6], 500
    )
    magnitudes = np.concatenate(
        [every_binade, usual_range, to_underflow, zeros_of_sin_and_cos, branch_points]
    )
    return np.concatenate([magnitudes, -magnitudes])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_float32_functions_are_within_four_ulps(name, points):
    result = getattr(bn, name)(points)

    def check(arrays, finish):
        with np.errstate(all="ignore"):
            exact = finish(BY_NAME[name].oracle(arrays[0].astype(FLOAT64)), FLOAT32)
            ulp = np.spacing(np.abs(cast(exact, FLOAT32))).astype(FLOAT64)
        assert_within(result, exact, FLOAT32, ULPS * ulp)

    check_or_flushed(check, [points])


def doubles():
    rng = rng_for("doubles")
    every_binade = np.exp2(rng.uniform(-1022, 1024, 20_000))
    near_one = 1 + np.outer([-1, 1], np.geomspace(2.0**-53, 0.5, 3000)).ravel()
    ranges = [rng.uniform(0, high, 20_000) for high in (1, 4, 30, 750)]
    magnitudes = np.concatenate([every_binade, near_one, *ranges])
    return np.concatenate([magnitudes, -magnitudes])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_float64_functions_are_within_four_ulps(name):
    points = doubles()
    result = getattr(bn, name)(points)

    def check(arrays, finish):
        with np.errstate(all="ignore"):
            wide = arrays[0].astype(FLOAT64 if name in ORACLE_ULPS else np.longdouble)
            exact = finish(BY_NAME[name].oracle(wide).astype(FLOAT64), FLOAT64)
            bound = (ULPS + ORACLE_ULPS.get(name, 0)) * np.spacing(np.abs(exact))
        assert_within(result, exact, FLOAT64, bound)

    check_or_flushed(check, [points])


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("name", ["atan2", "hypot", "logaddexp"])
def test_functions_of_two_operands_of_any_sizes(name, dtype):
    rng, info, op = rng_for(name), np.finfo(dtype), BY_NAME[name]
    sizes = np.exp2(rng.uniform(info.minexp, info.maxexp, 50_000))
    first = np.concatenate([sizes, sizes, rng.uniform(0, 30, 50_000)])
    with np.errstate(over="ignore"):
        alike = sizes * rng.uniform(0, 3, 50_000)
    second = np.concatenate([rng.permutation(sizes), alike, rng.uniform(0, 30, 50_000)])
    arrays = [cast(x * rng.choice([-1, 1], x.shape), dtype) for x in (first, second)]
    check_elementwise(op, op.function(*arrays), op.sized(1), arrays, dtype)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_logarithms_and_cube_roots_of_whole_powers_are_exact(dtype):
    info = np.finfo(dtype)
    twos, tens, roots = np.arange(info.minexp, info.maxexp), np.arange(11), np.arange(-255, 256)
    assert_equal(bn.log2(cast(np.exp2(twos), dtype)), twos, dtype)
    assert_equal(bn.log10(cast(10**tens, dtype)), tens, dtype)
    assert_equal(bn.cbrt(cast(roots**3, dtype)), roots, dtype)
