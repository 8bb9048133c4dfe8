"""`isin` and `searchsorted` compare values, not their roundings. Python is the oracle."""

import bisect
import itertools
import math

import numpy as np
import pytest

import burnish as bn

DTYPES = ["int8", "uint8", "int32", "int64", "uint64", "float16", "bfloat16", "float32", "float64"]
POWERS = (0, 7, 8, 11, 16, 24, 31, 53, 63, 64)
NEAR_POWERS = sorted({s * 2**p + d for p in POWERS for d in (-1, 0, 1) for s in (1, -1)})


def numbers(dtype):
    """Return a sorted tensor of values at the edges of all the dtypes."""
    if bn.isdtype(dtype, "integral"):
        limits = np.iinfo(dtype)
        return bn.asarray(
            np.array([n for n in NEAR_POWERS if limits.min <= n <= limits.max], dtype)
        )
    floats = sorted([*map(float, NEAR_POWERS), -0.5, 0.5, 127.5, -128.5, -math.inf, math.inf])
    return bn.asarray(np.array(floats)).astype(dtype)


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(DTYPES, 2)))
def test_every_pair_of_dtypes(first, second):
    def search(table, x):
        return [bn.isin(x, table), *(bn.searchsorted(table, x, side) for side in ("left", "right"))]

    table, x = numbers(first), numbers(second)
    known, wanted = table.tolist(), x.tolist()
    expected = [
        [f(known, value) for value in wanted]
        for f in (list.__contains__, bisect.bisect_left, bisect.bisect_right)
    ]
    for run in (search, bn.jit(search)):
        assert [each.tolist() for each in run(table, x)] == expected


def test_nan_is_after_every_integer_and_equals_none():
    table, nan = bn.asarray([0, 2**63 - 1]), bn.asarray(math.nan)
    assert (bn.searchsorted(table, nan).item(), bn.isin(nan, table).item()) == (2, False)
    assert bn.searchsorted(bn.asarray([1.0, math.nan]), 2**63 - 1, "right").item() == 1


def test_pythons_numbers_keep_their_digits():
    ids = bn.asarray(np.array([2**24, 2**24 + 1, 2**64 - 1], np.uint64))
    assert bn.isin(ids, [2**64 - 1, 3]).tolist() == [False, False, True]
    assert bn.isin(ids, [2.0**24 + 1]).tolist() == [False, True, False]
    assert bn.searchsorted(ids, [-1, 2**24 + 0.5]).tolist() == [0, 1]
    assert bn.isin([0.1, 0.2], bn.asarray([0.1], bn.float64)).tolist() == [True, False]
    assert bn.isin(bn.asarray([0.1]), [0.1]).tolist() == [True]
    assert bn.isin(ids, bn.asarray([2.0**24 + 0j])).tolist() == [True, False, False]
    with pytest.raises(bn.DTypeError, match=str(2**60 + 1)):
        bn.isin(ids, [0.5, 2**60 + 1])
