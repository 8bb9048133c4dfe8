"""The float32 vector functions, swept densely against float64."""

import numpy as np
import pytest

import burnish as bn
from ops.arrays import FLOAT32, FLOAT64, cast
from ops.compare import assert_within
from ops.subnormals import check_or_flushed
from ops.table import BY_NAME

ULPS = 4
FUNCTIONS = ["exp", "expm1", "log", "log1p", "tanh", "erf", "sigmoid", "sin", "cos"]


def neighbours(points, reach):
    bits = cast(points, FLOAT32).view(np.int32)[:, None] + np.arange(-reach, reach + 1)
    return bits.astype(np.int32).view(FLOAT32).ravel()


@pytest.fixture(scope="module")
def points():
    every_binade = np.arange(0, 0x7F80_0000, 16_411, dtype=np.int32).view(FLOAT32)
    usual_range = np.linspace(0, 12, 100_003, dtype=FLOAT32)
    to_underflow = np.linspace(12, 105, 30_011, dtype=FLOAT32)
    zeros_of_sin_and_cos = neighbours(np.arange(1, 20_000) * (np.pi / 2), 1)
    branch_points = neighbours([1, np.sqrt(0.5), np.sqrt(2), np.log(2) / 2, 88.72284], 500)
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
