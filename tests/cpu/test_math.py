"""The vector loops of float functions and casts, where they branch or do a lane again.

The oracles are NumPy's, in extended precision where rounding matters.
"""

import numpy as np
import pytest
import scipy.special

import burnish as bn
from ops.arrays import (
    COMPLEXES,
    FLOAT32,
    FLOAT64,
    HALVES,
    INTEGERS,
    UINT64,
    cast,
    rng_for,
    special_values,
    whole,
)
from ops.compare import assert_all, assert_equal, noting
from ops.modes import in_both_modes

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
in_both_floats = pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)


def assert_ulps(tensor, exact, dtype, ulps):
    """Zeros, infinities and NaN are exact, with their signs."""
    __tracebackhide__ = True
    assert tensor.dtype == dtype
    actual, rounded = tensor.numpy(), cast(exact, dtype)
    good = (actual == rounded) | (np.abs(actual - exact) <= ulps * np.spacing(np.abs(rounded)))
    good &= np.signbit(actual) == np.signbit(rounded)
    assert_all(good | (np.isnan(actual) & np.isnan(rounded)), actual, exact)


def extended(array):
    return np.asarray(array).astype(np.longdouble)


def beside(points, reach):
    """Each float, and so many neighbours on either side."""
    points = np.asarray(points)
    bits = points.view(f"int{8 * points.itemsize}")
    return (
        (bits[:, None] + np.arange(-reach, reach + 1, dtype=bits.dtype)).view(points.dtype).ravel()
    )


def with_any_sign(rng, sizes, dtype):
    return cast(sizes * rng.choice([-1, 1], sizes.shape), dtype)


def of_any_size(rng, count, dtype):
    info = np.finfo(dtype)
    return cast(np.exp2(rng.uniform(info.minexp - info.nmant, info.maxexp, count)), dtype)


LN_2 = np.log(2)
EXPONENTS = [*(np.arange(-1075, 1025) + 0.5) * LN_2, 1024 * LN_2, -1022 * LN_2, -60, 2.0**-55]
SEAMS = {
    "exp": EXPONENTS,
    "expm1": EXPONENTS,
    "sigmoid": EXPONENTS,
    "tanh": [*(np.arange(60) + 0.5) * LN_2 / 2, 20, 2.0**-1022, 2.0**-1060],
    "log": np.outer([1, np.sqrt(2)], np.exp2(np.arange(-1068.0, 1024))).ravel(),
    "log1p": [*np.exp2(np.arange(-60.0, 60)), np.sqrt(2) - 1, np.sqrt(0.5) - 1, -1, 2.0**-1060],
    "erf": [1, 6, 5.92, 2.0**-1022],
}
ORACLES = {
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "erf": lambda x: scipy.special.erf(x.astype(FLOAT64)),
}


@pytest.mark.parametrize("name", SEAMS)
def test_float64_functions_where_their_formulas_meet(name):
    points = beside(np.array(SEAMS[name], FLOAT64), 3)
    points = np.concatenate([points, -points, special_values(FLOAT64)])
    exact = (ORACLES.get(name) or getattr(np, name))(extended(points))
    assert_ulps(getattr(bn, name)(points), exact, FLOAT64, 4)


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_float64_sines_beside_their_zeros_and_among_huge_angles(name):
    rng = rng_for("sines")
    quarters = np.concatenate([np.arange(1, 3000), np.exp2(rng.uniform(11, 34, 6000)).round()])
    # The denominators of the continued fraction of pi / 2 come closest to its multiples.
    closest = [29, 204551, 1081409, 6381956, 9206271, 14461176, 131002976, 262005952, 358682241]
    angles = cast(extended([*quarters, *closest]) * np.arccos(extended(0)), FLOAT64)
    points = np.concatenate([beside(angles, 1), beside([1e9], 3), of_any_size(rng, 500, FLOAT64)])
    points = with_any_sign(rng, rng.permutation(points), FLOAT64)
    assert_ulps(getattr(bn, name)(points), getattr(np, name)(extended(points)), FLOAT64, 4)


@in_both_floats
def test_powers_of_every_size(dtype):
    rng, info, count = rng_for("pow"), np.finfo(dtype), 10_001
    near_one = 1 + with_any_sign(rng, np.exp2(rng.uniform(-info.nmant, -1, count)), dtype)
    for bases in of_any_size(rng, count, dtype), near_one, cast(rng.uniform(0.5, 2, count), dtype):
        # The results run from beyond underflow to beyond overflow.
        binades = rng.uniform(info.minexp - info.nmant - 3, info.maxexp + 3, count)
        exponents = cast(binades / np.log2(bases), dtype)
        for x, y in (bases, exponents), (-bases, exponents.round()), (bases, exponents / 300):
            assert_ulps(bn.pow(x, y), extended(x) ** extended(y), dtype, 1)


@in_both_floats
def test_powers_that_a_float_holds_are_exact(dtype):
    x, y = np.meshgrid(np.arange(-40.0, 41), np.arange(34.0))
    fits = np.abs(x) ** y < 2.0 ** np.finfo(dtype).nmant
    x, y = x[fits], y[fits]
    exact = [int(base) ** int(exponent) for base, exponent in zip(x, y, strict=True)]
    assert_equal(bn.pow(cast(x, dtype), cast(y, dtype)), exact, dtype)
    info, roots = np.finfo(dtype), np.arange(2000.0)
    twos = np.arange(info.minexp - info.nmant, info.maxexp)
    assert_equal(2 ** bn.asarray(twos, dtype), np.ldexp(1.0, twos), dtype)
    assert_equal(bn.pow(cast(roots**2, dtype), np.full(2000, 0.5, dtype)), roots, dtype)


@in_both_floats
def test_powers_of_special_values_are_those_of_c(dtype):
    x, y = np.meshgrid(*[special_values(dtype)] * 2)
    assert_ulps(bn.pow(x, y), extended(x) ** extended(y), dtype, 1)


@in_both_floats
@in_both_modes
@pytest.mark.parametrize("exponent", [3, 4, -2, -0.5, 5, 1.7])
def test_constant_exponents(exponent, run, dtype):
    rng = rng_for("constant")
    x = with_any_sign(rng, of_any_size(rng, 5001, dtype), dtype)
    x = np.concatenate([x, special_values(dtype)])
    exact = extended(x) ** extended(cast(exponent, dtype))
    assert_ulps(run(lambda x: x**exponent, x), exact, dtype, 4)


def check_division(a, b):
    assert_equal(bn.remainder(a, b), np.remainder(a, b), signed_zeros=True)
    assert_equal(bn.floor_divide(a, b), np.floor_divide(a, b), signed_zeros=True)


@in_both_floats
def test_remainders_and_floored_quotients_are_numpys_to_the_bit(dtype):
    rng, digits, count = rng_for("remainder"), np.finfo(dtype).nmant, 7001
    for sizes in of_any_size(rng, count, dtype), rng.uniform(0, 10, count):
        b = with_any_sign(rng, sizes, dtype)
        quotients = with_any_sign(rng, np.exp2(rng.uniform(-3, digits + 3, count)), dtype)
        check_division(b * quotients, b)
        # Here a rounded quotient is an integer, which the true one may fall short of.
        check_division(beside(b * quotients.round(), 1), b.repeat(3))
        check_division(with_any_sign(rng, of_any_size(rng, count, dtype), dtype), b)


@in_both_floats
@pytest.mark.parametrize("number", [0.1, -3.0, 1e30, 0.0, np.inf])
def test_remainders_with_one_number_on_either_side(number, dtype):
    rng = rng_for("one number")
    x = with_any_sign(rng, of_any_size(rng, 1001, dtype), dtype)
    x = np.concatenate([x, special_values(dtype)])
    check_division(x, number)
    check_division(number, x)


@in_both_floats
def test_a_lane_that_is_done_again_reads_its_own_operands_in_a_fused_loop(dtype):
    x = cast(rng_for("fused").uniform(1, 9, 3001), dtype)
    x[::97] *= 1e25

    def chain(xp, x):
        return xp.remainder(xp.remainder(x * 2, x[::-1] * 4) * 8, 3)

    assert_equal(bn.jit(lambda x: chain(bn, x))(x), chain(np, x))
    assert_ulps(bn.jit(lambda x: -bn.sin(x * 2))(x), -np.sin(extended(x * 2)), dtype, 4)


@in_both_floats
@pytest.mark.parametrize("target", [it for it in INTEGERS if it != UINT64], ids=str)
def test_floats_wrap_into_integers_by_way_of_int64(dtype, target):
    rng = rng_for("wrap")
    edges = beside(cast([1, 128, 256, 2**15, 2**16, 2e9, 2**31, 2**32], dtype), 2)
    sizes = np.concatenate([edges, edges, np.exp2(rng.uniform(-2, 62, 1001))])
    x = with_any_sign(rng, sizes, dtype)
    for values in x, x[np.abs(x) < 2e9]:
        assert_equal(bn.astype(values, target), values.astype(np.int64).astype(target))


@pytest.mark.parametrize("half", HALVES, ids=str)
def test_halves_convert_alike_in_a_vector_and_after_the_last(half):
    # Rounding must not carry a NaN's low bits into an infinity, or into the sign.
    nans = np.uint32([0x7F80_0001, 0x7FFF_FFFF, 0xFFFF_FFFF, 0xFF80_8000]).view(FLOAT32)
    values = np.concatenate([nans, special_values(FLOAT32), cast(special_values(half), FLOAT32)])
    values = rng_for("halves").permutation(values)
    for count in range(1, 36):
        for start in range(0, len(values), count):
            singles = values[start : start + count]
            with noting(count, start):
                halves = cast(singles, half)
                assert_equal(bn.astype(singles, half), halves)
                assert_equal(bn.astype(halves, FLOAT32), halves, FLOAT32)


@in_both_floats
@in_both_modes
def test_clip_between_numbers(run, dtype):
    x = special_values(dtype)
    for bounds in (
        (np.nan, 1.0),
        (-1.0, np.nan),
        (np.nan, None),
        (None, np.nan),
        (2.0, -1.0),
        (-1, 2),
    ):
        with noting(bounds):
            assert_equal(run(lambda x, it=bounds: bn.clip(x, *it), x), np.clip(x, *bounds))


@pytest.mark.parametrize("dtype", COMPLEXES, ids=str)
def test_complex_results_of_each_length(dtype):
    rng = rng_for("complex")
    for shape in *((n,) for n in range(1, 36)), (37, 19), (5003,):
        a, b = whole(-9, 9)(rng, (2, *shape), dtype)
        x, y = bn.asarray(a), bn.asarray(b)
        with noting(shape):
            assert_equal(x * y + x[::-1], a * b + a[::-1])
            assert_equal(x.real.astype(dtype) - bn.conj(y), a.real - b.conj())


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32, np.int64])
def test_integer_division_on_both_sides_of_what_floats_hold(dtype):
    info = np.iinfo(dtype)
    near = [
        sign * 2**bits + step for sign in (1, -1) for bits in (0, 7, 31, 53) for step in (-1, 0, 1)
    ]
    numbers = [n for n in [*near, 7, -7, 46341, info.min, info.max] if info.min <= n <= info.max]
    a, b = np.meshgrid(*[np.array(numbers, dtype)] * 2)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(bn.floor_divide(a, b), a // b)
        np.testing.assert_array_equal(bn.remainder(a, b), a % b)


@pytest.mark.parametrize("name", ["exp", "tanh", "sin", "log1p"])
def test_a_function_gives_the_same_in_a_run_of_any_length(name):
    x = np.linspace(0, 9, 70, dtype=np.float32)
    x[5] = 1e7
    whole = getattr(bn, name)(x).numpy()
    for length in range(1, len(x)):
        np.testing.assert_array_equal(getattr(bn, name)(x[:length]), whole[:length])
