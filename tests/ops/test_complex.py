"""Complex functions: across the range, on their branch cuts, and at infinities and NaN."""

import itertools

import numpy as np
import pytest

import burnish as bn
from ops.arrays import (
    COMPLEX64,
    COMPLEXES,
    cast,
    epsilon,
    from_parts,
    real_part,
    rng_for,
    special_values,
)
from ops.compare import agree, assert_all, assert_equal, assert_within, noting
from ops.modes import MODES, in_both_modes
from ops.row import spacing
from ops.sampling import some
from ops.table import BY_NAME

# C99 defines these everywhere, and NumPy takes them from the C library.
OF_C99 = ["sqrt", "exp", "log", "sin", "cos", "tan", "sinh", "cosh", "tanh"]
OF_C99 += ["asin", "acos", "atan", "asinh", "acosh", "atanh"]
WITH_CUTS = ["sqrt", "log", "log1p", "log2", "log10", *OF_C99[-6:]]
OTHERS = ["abs", "sign", "reciprocal", "rsqrt", "expm1", "log1p", "log2", "log10"]

each_dtype = pytest.mark.parametrize("dtype", COMPLEXES, ids=str)


def oracle(name, z):
    """In extended precision, where the platform has it and the function takes it."""
    wide = np.complex128 if name == "log1p" else np.clongdouble
    with np.errstate(all="ignore"):
        return BY_NAME[name].oracle(z.astype(wide))


def plane(dtype):
    """Parts of every size that is normal, and many close to the axes and the unit circle."""
    rng, info = rng_for(dtype), np.finfo(dtype)
    everywhere = np.exp2(rng.uniform(info.minexp + 2, info.maxexp - 2, 60))
    near_one = 1 + np.outer([-1, 1], np.geomspace(info.eps, 0.5, 8)).ravel()
    sizes = np.concatenate([everywhere, near_one, np.geomspace(1e-9, 1e9, 50), [1, 21, 85, 705]])
    parts = np.concatenate([sizes, -sizes])
    circle = np.exp(7j * rng.random(2000) + rng.standard_normal(2000) * 1e-3)
    return np.concatenate([from_parts(parts[:, None], parts, dtype).ravel(), cast(circle, dtype)])


def assert_accurate(result, exact, dtype, ulps):
    """Wherever the exact result is well within the range, its modulus bounds the error."""
    __tracebackhide__ = True
    info, size = np.finfo(dtype), np.abs(exact)
    inside = (size > info.smallest_normal / info.eps) & (size < info.max)
    assert inside.mean() > 0.25
    bound = ulps * spacing(dtype, size[inside])
    kept = bn.asarray(result.numpy()[inside], device="cpu")
    assert_within(kept, exact[inside], np.dtype(result.dtype.name), bound)


@each_dtype
@pytest.mark.parametrize("name", OF_C99 + OTHERS)
def test_accuracy_over_the_plane(name, dtype):
    z, op = plane(dtype), BY_NAME[name]
    assert_accurate(op.function(z), oracle(name, z), dtype, op.complex_ulps or op.ulps)


@each_dtype
def test_quotients_of_any_sizes_neither_overflow_nor_underflow(dtype):
    a = plane(dtype)
    b = rng_for("divisors").permutation(a)
    with np.errstate(all="ignore"):
        assert_accurate(bn.divide(a, b), a.astype(np.clongdouble) / b, dtype, 3)


@each_dtype
@pytest.mark.parametrize("name", WITH_CUTS)
def test_the_sign_of_zero_chooses_the_side_of_a_cut(name, dtype):
    along = np.outer([1, -1], [1e-20, 0.3, 0.999, 1.001, 2, 1e5, 1e12, 1e30]).reshape(-1, 1)
    zeros = np.array([0.0, -0.0])
    z = np.concatenate([from_parts(along, zeros, dtype), from_parts(zeros, along, dtype)]).ravel()
    exact = oracle(name, z)
    for run in some(MODES, 1):
        result = run(getattr(bn, name), z)
        assert_within(result, exact, dtype, 4 * epsilon(dtype) * np.abs(exact))
        for part in (np.real, np.imag) if name in OF_C99 else (np.imag,):
            actual = part(result.numpy())
            assert_all(np.signbit(actual) == np.signbit(part(exact)), result.numpy(), exact)


@each_dtype
@pytest.mark.parametrize("name", OF_C99)
def test_infinities_nan_and_zeros_are_those_of_c99(name, dtype):
    z = special_values(dtype)
    exact = cast(oracle(name, z), dtype)
    actual = getattr(bn, name)(z).numpy()
    # C99 leaves a sign open beside a NaN, and where it would be that of a sine at infinity.
    open_sign = np.isnan(exact) | np.isnan(z)
    if name in ("exp", "tan", "tanh"):
        open_sign |= np.isinf(z.real) & np.isinf(z.imag)
    good = np.ones(z.shape, bool)
    for part in (np.real, np.imag):
        ours, theirs = (np.where(open_sign, np.abs(part(x)), part(x)) for x in (actual, exact))
        with np.errstate(invalid="ignore"):
            close = np.abs(ours - theirs) <= 4 * epsilon(dtype) * np.abs(theirs)
        good &= agree(ours, theirs, signed_zeros=True) | (
            close & np.isfinite(theirs) & (theirs != 0)
        )
    with noting("operands", z[~good][:6]):
        assert_all(good, actual, exact)


@each_dtype
@pytest.mark.parametrize(
    "name",
    ["isnan", "isinf", "isfinite", "logical_not", "real", "imag", "conj", "negative", "round"],
)
def test_exact_functions_of_special_values(name, dtype):
    z = special_values(dtype)
    assert_equal(getattr(bn, name)(z), BY_NAME[name].oracle(z), signed_zeros=True)


@each_dtype
def test_an_infinite_part_makes_the_modulus_infinite(dtype):
    z = special_values(dtype)
    assert_within(bn.abs(z), np.abs(z), real_part(dtype), 2 * epsilon(dtype) * np.abs(z))


@each_dtype
@pytest.mark.parametrize("name", ["add", "subtract", "equal", "not_equal", "logical_and"])
def test_every_two_special_values(name, dtype):
    z = special_values(dtype)
    with np.errstate(invalid="ignore"):
        assert_equal(getattr(bn, name)(z[:, None], z), getattr(np, name)(z[:, None], z))


@in_both_modes
@each_dtype
def test_division_by_zero_and_by_infinity(dtype, run):
    a = np.array([[1 + 1j], [-2], [3j], [0]], dtype)
    b = from_parts([0, np.inf, 1, np.nan], [0, 1, -np.inf, 0], dtype)
    with np.errstate(all="ignore"):
        assert_equal(run(bn.divide, a, b), a / b)


@in_both_modes
def test_small_whole_powers_are_exact(run):
    parts = np.arange(-3, 4)
    z = from_parts(parts[:, None], parts, COMPLEX64)
    for exponent in some([0, 1, 2, 3, 7, 2.0], 2):
        with noting(exponent):
            assert_equal(run(lambda z, n=exponent: z**n, z), z.astype(complex) ** exponent, z.dtype)


@in_both_modes
def test_python_numbers_as_bases_and_exponents(run):
    z = np.array([1 + 2j, -0.5 + 0.25j, -2, 3j], COMPLEX64)
    numbers = [-1, -3, 0.5, 1.5, -0.5, 1j, 2 - 1j]
    for number, side in some(itertools.product(numbers, (1, -1)), 2):
        with noting(number, side):
            result = run(lambda z, n=number, side=side: bn.pow(*[z, n][::side]), z)
            operands = [z.astype(complex), complex(number)][::side]
            exact = np.power(*operands)
            scale = BY_NAME["pow"].scale(exact, *operands)
            assert_within(result, exact, COMPLEX64, 4 * spacing(COMPLEX64, scale))


def test_powers_of_zero():
    exponents = np.array([0, 2, 0.5, 1 + 1j], COMPLEX64)
    assert_equal(bn.pow(np.zeros(4, COMPLEX64), exponents), [1, 0, 0, 0], COMPLEX64)
