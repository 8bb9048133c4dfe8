"""Dtypes, and seeded NumPy arrays to test with.

A domain is a function of `(rng, shape, dtype)` that draws an array.
"""

import math
import zlib

import ml_dtypes
import numpy as np

BOOL = np.dtype(bool)
INT32, INT64, UINT64 = map(np.dtype, ("int32", "int64", "uint64"))
FLOAT16, FLOAT32, FLOAT64 = map(np.dtype, ("float16", "float32", "float64"))
COMPLEX64, COMPLEX128 = map(np.dtype, ("complex64", "complex128"))
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

SIGNED = tuple(np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
UNSIGNED = tuple(np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
INTEGERS = SIGNED + UNSIGNED
HALVES = (FLOAT16, BFLOAT16)
FLOATS = (*HALVES, FLOAT32, FLOAT64)
COMPLEXES = (COMPLEX64, COMPLEX128)
INEXACT = FLOATS + COMPLEXES
NUMBERS = INTEGERS + INEXACT
REALS = (BOOL, *INTEGERS, *FLOATS)
DTYPES = (BOOL, *NUMBERS)


def rng_for(*labels):
    """A generator that depends on the labels alone, so no test depends on those before it."""
    return np.random.default_rng(zlib.crc32(repr(labels).encode()))


def real_part(dtype):
    return {COMPLEX64: FLOAT32, COMPLEX128: FLOAT64}.get(dtype, dtype)


def epsilon(dtype):
    return float(ml_dtypes.finfo(real_part(dtype)).eps)


def widest(dtype):
    """The dtype in which the oracles compute."""
    return FLOAT64 if dtype in FLOATS else COMPLEX128 if dtype in COMPLEXES else dtype


def widen(array):
    return array.astype(widest(array.dtype)) if array.dtype in INEXACT else array


def cast(values, dtype):
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(dtype)


def from_parts(real, imag, dtype):
    """Unlike `real + 1j * imag`, this keeps infinities and the signs of zeros."""
    array = np.empty(np.broadcast_shapes(np.shape(real), np.shape(imag)), dtype)
    array.real, array.imag = real, imag
    return array


def in_both_parts(domain):
    """Extends a real domain: each part of a complex number is drawn from it."""

    def draw(rng, shape, dtype):
        if dtype not in COMPLEXES:
            return domain(rng, shape, dtype)
        return from_parts(*(domain(rng, shape, real_part(dtype)) for _ in range(2)), dtype)

    return draw


def whole(low, high):
    """Whole numbers from `low` to `high`. They tie often, and add up exactly in any order."""

    def draw(rng, shape, dtype):
        if dtype == BOOL:
            return cast(rng.integers(low > 0, 2, shape), dtype)
        return cast(rng.integers(max(low, 0) if dtype in UNSIGNED else low, high + 1, shape), dtype)

    return in_both_parts(draw)


def between(low, high):
    def draw(rng, shape, dtype):
        if dtype in FLOATS:
            return cast(rng.uniform(low, high, shape), dtype)
        return whole(math.ceil(low), math.floor(high))(rng, shape, dtype)

    return in_both_parts(draw)


@in_both_parts
def ordinary(rng, shape, dtype):
    """Floats of a few units, and integers large enough for 8-bit products to wrap."""
    return (between(-3, 3) if dtype in FLOATS else whole(-40, 40))(rng, shape, dtype)


@in_both_parts
def nonzero(rng, shape, dtype):
    magnitudes = between(0.5, 7)(rng, shape, dtype)
    if dtype == BOOL or dtype in UNSIGNED:
        return magnitudes
    return np.where(rng.random(shape) < 0.5, magnitudes, -magnitudes)


def factors(rng, shape, dtype):
    """Numbers whose product neither vanishes nor overflows: of size near 1, or else odd."""
    if dtype not in INEXACT:
        return cast(2 * whole(-2, 1)(rng, shape, dtype) + 1, dtype)
    spread = min(0.5, 1 / math.sqrt(math.prod(shape) + 1))
    signs = rng.choice([-1, 1], shape) if dtype in FLOATS else np.exp(7j * rng.random(shape))
    return cast(signs * np.exp(rng.uniform(-spread, spread, shape)), dtype)


def special_values(dtype):
    """The values of `dtype` at which kernels tend to go wrong."""
    if dtype == BOOL:
        return np.array([False, True])
    if dtype in COMPLEXES:
        parts = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 0.5, -0.5, 1, -1, 2, -2])
        return from_parts(parts[:, None], parts, dtype).ravel()
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        near_zero = [-7, -2, -1, 0, 1, 2, 3, 7, info.bits - 1, info.bits, info.bits + 1]
        extremes = [info.min, info.min + 1, info.max // 2 + 1, info.max - 1, info.max]
        return np.array(sorted({n for n in near_zero + extremes if n >= info.min}), dtype)
    info = ml_dtypes.finfo(dtype)
    limits = [info.smallest_subnormal, info.smallest_normal, info.eps, info.max]
    halfway = [0.5 - float(info.eps) / 4, 0.5, 1.5, 2.5, 1 / float(info.eps) + 1]
    large = [44, 88.5, 89, 104, 709.5, 746, 1e5, 1e10, 1e22]
    magnitudes = cast([0, 1, 2, 3, np.pi, np.inf, *map(float, limits), *halfway, *large], dtype)
    magnitudes = np.unique(magnitudes.astype(FLOAT64))
    return cast([np.nan, *magnitudes, *-magnitudes], dtype)
