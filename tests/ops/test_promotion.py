"""The dtype of a result whose operands differ."""

import numpy as np
import pytest

import burnish as bn
from ops.arrays import (
    BFLOAT16,
    BOOL,
    COMPLEX64,
    COMPLEX128,
    COMPLEXES,
    DTYPES,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INEXACT,
    INT64,
    INTEGERS,
    NUMBERS,
    cast,
    ordinary,
    rng_for,
    special_values,
    widen,
)
from ops.compare import assert_equal, noting, raises
from ops.modes import in_both_modes
from ops.row import Call, X
from ops.sampling import cases, some
from ops.table import BY_NAME

pytestmark = pytest.mark.sampled(3)

COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]


def promoted(first, second):
    if {first, second} == {FLOAT16, BFLOAT16}:
        return FLOAT32
    if first in COMPLEXES or second in COMPLEXES:
        return COMPLEX128 if {first, second} & {FLOAT64, COMPLEX128} else COMPLEX64
    floats = [dtype for dtype in (first, second) if dtype in FLOATS]
    if floats:
        return max(floats, key=lambda dtype: dtype.itemsize)
    return np.promote_types(first, second)


@in_both_modes
@pytest.mark.parametrize("first", DTYPES, ids=str)
def test_two_tensors(first, run):
    mask = np.arange(70) % 3 == 0
    for second in some(DTYPES, 2):
        dtype = promoted(first, second)
        a, b = (ordinary(rng_for(first, second, i), 70, d) for i, d in enumerate((first, second)))
        x, y = widen(cast(a, dtype)), widen(cast(b, dtype))
        with noting(second):
            assert bn.result_type(first, second) == bn.result_type(bn.asarray(a), b) == dtype
            assert_equal(run(bn.add, a, b), x + y, dtype)
            assert_equal(run(bn.equal, a, b), x == y)
            if dtype not in COMPLEXES:
                assert_equal(run(bn.less, a, b), x < y)
            assert_equal(run(bn.where, mask, a, b), np.where(mask, x, y), dtype)
            assert_equal(run(lambda *xs: bn.concat(xs), a, b), np.concatenate([x, y]), dtype)


def test_matmul_promotes():
    for first, second in cases(NUMBERS, NUMBERS):
        with noting(first, second):
            product = bn.ones((2, 3), first) @ bn.ones((3, 2), second)
            assert_equal(product, np.full((2, 2), 3), promoted(first, second))


def test_a_tensor_of_rank_zero_promotes_like_any_other():
    assert (bn.ones(3, bn.int8) + bn.asarray(1)).dtype == bn.int64
    assert (bn.ones(3, bn.float16) + np.array(1.0)).dtype == bn.float64


@in_both_modes
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_number_takes_the_tensors_dtype_unless_it_is_of_a_higher_kind(dtype, run):
    array = np.array([0, 1, 1]).astype(dtype)
    results = [
        ([True, np.True_], dtype),
        ([3, np.int8(3), np.uint64(3)], INT64 if dtype == BOOL else dtype),
        ([2.5, np.float16(2.5), np.float64(2.5)], dtype if dtype in INEXACT else FLOAT32),
        ([2 + 1j, np.complex128(2 + 1j)], promoted(dtype, COMPLEX64)),
    ]
    for numbers, result in results:
        for number in numbers:
            with noting(repr(number)):
                for product in run(lambda x, n=number: (x * n, n * x), array):
                    assert_equal(product, [0, number, number], result)
                assert bn.result_type(dtype, number) == result


def test_numbers_alone():
    assert_equal(bn.add(1, 2), 3, INT64)
    assert_equal(bn.add(1, 0.5), 1.5, FLOAT32)
    assert_equal(bn.sqrt(4), 2, FLOAT32)
    assert_equal(bn.where(np.array([True, False]), 1, 0.5), [1, 0.5], FLOAT32)


@in_both_modes
def test_a_number_keeps_all_the_digits_that_the_dtype_holds(run):
    assert_equal(run(lambda x: x + 0.1, np.zeros(3)), np.full(3, 0.1))
    assert_equal(run(lambda x: x + (2**64 - 1), np.zeros(3, "u8")), np.full(3, 2**64 - 1, "u8"))
    assert_equal(run(lambda x: x + 2**70, np.zeros(3)), np.full(3, 2.0**70))
    assert_equal(run(lambda x: x == 0.1, np.full(3, 0.1, FLOAT32)), np.ones(3, bool))


@in_both_modes
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_an_integer_that_does_not_fit_is_refused_but_compares_exactly(dtype, run):
    values, limits = special_values(dtype), np.iinfo(dtype)
    for number in (limits.min - 1, limits.max + 1):
        with raises(bn.DTypeError, "add", [str(number), dtype.name]):
            run(bn.add, values, number)
        for name in some(COMPARISONS, 2):
            exact = getattr(np, name)(values.astype(object), number).astype(bool)
            with noting(name, number):
                assert_equal(run(getattr(bn, name), values, number), exact)


@in_both_modes
def test_integer_tensors_divide_as_float32(run):
    call, arrays = Call(X(), X()), [np.array([1, -7, 0, 5]), np.array([3, 2, 0, 0])]
    BY_NAME["divide"].check(run(lambda x, y: x / y, *arrays), call, arrays, INT64)
