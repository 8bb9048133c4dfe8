"""Tiny matrices, blocked ones, and stacks and transforms that threads share, against NumPy."""

from functools import partial

import numpy as np
import pytest
import torch

import burnish as bn
from cpu.common import thread_count
from ops.arrays import COMPLEX64, COMPLEX128, FLOAT32, FLOAT64, cast, ordinary, rng_for
from ops.compare import assert_close, assert_equal, assert_within, noting, raises

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
TINY = [1, 2, 3, 5, 8, 9]


def well_conditioned(shape, dtype=FLOAT64):
    """The rows of a matrix with a strong diagonal are shuffled, so it needs its pivots."""
    rng, n = rng_for(shape), shape[-1]
    strong = ordinary(rng, (*shape, n), dtype) + 8 * np.sqrt(n) * np.diag(rng.choice([-1, 1], n))
    return np.take_along_axis(strong, rng.random((*shape, 1)).argsort(-2), -2)


def positive_definite(shape, dtype=FLOAT64):
    a = well_conditioned(shape, dtype)
    return a @ a.conj().swapaxes(-1, -2)


def in_any_threads(function, *arrays):
    """The result, which has the same bits whatever their number."""
    with thread_count(1):
        alone = function(*arrays)
    for count in 2, 5:
        with thread_count(count), noting(count):
            assert_equal(function(*arrays), alone.numpy())
    return alone


@pytest.mark.parametrize("n", TINY)
def test_stacks_of_tiny_matrices(n):
    a, spd = well_conditioned((401, n)), positive_definite((401, n))
    for name, operands in [
        ("inv", [a]),
        ("det", [a]),
        ("cholesky", [spd]),
        *(("solve", [a, ordinary(rng_for(n), (401, n, k), FLOAT64)]) for k in (1, 3, 20)),
    ]:
        with noting(name):
            result = in_any_threads(getattr(bn.linalg, name), *operands)
            assert_close(result, getattr(np.linalg, name)(*operands), FLOAT64, 64)
    (sign, size), exact = bn.linalg.slogdet(a), np.linalg.slogdet(a)
    assert_equal(sign, exact.sign)
    assert_close(size, exact.logabsdet, FLOAT64, 16)


@pytest.mark.parametrize("n", TINY)
@pytest.mark.parametrize("scale", [1e-300, 1e-100, 1e-32, 1e-30, 1e28, 1e31, 1e100, 1e300])
def test_tiny_matrices_of_extreme_size(n, scale):
    plain = well_conditioned((3, n))
    a, (sign, size) = plain * scale, np.linalg.slogdet(plain)
    assert_close(bn.linalg.inv(a), np.linalg.inv(plain) / scale, FLOAT64, 64)
    assert_equal(bn.linalg.slogdet(a)[0], sign)
    assert_close(bn.linalg.slogdet(a)[1], size + n * np.log(scale), FLOAT64, 16)
    exact = cast(np.linalg.det(plain) * np.longdouble(scale) ** n, FLOAT64)
    assert_within(bn.linalg.det(a), exact, FLOAT64, 1e-12 * np.abs(exact))
    spd = positive_definite((3, n))
    assert_close(bn.linalg.cholesky(spd * scale), np.linalg.cholesky(spd) * scale**0.5, FLOAT64, 64)


@pytest.mark.parametrize("n", TINY)
def test_a_singular_or_nan_matrix_leaves_the_others_alone(n):
    a = well_conditioned((4, n))
    a[1, :, -1], a[2, 0, 0] = 0, np.nan
    exact = np.linalg.det(a)
    exact[2] = np.nan
    assert_close(bn.linalg.det(a), exact, FLOAT64, 64)
    sign, size = bn.linalg.slogdet(a)
    assert (sign[1].item(), size[1].item()) == (0, -np.inf) and np.isnan(size[2].item())


@pytest.mark.parametrize("n", [3, 12])
@pytest.mark.parametrize("name", ["inv", "cholesky"])
def test_the_error_names_the_first_bad_matrix(name, n):
    a = positive_definite((1000, n))
    a[[457, 500, 750, 999]] = 0
    for count in 1, 2, 5:
        with thread_count(count), raises(bn.ArgumentError, mentions=["457"]):
            getattr(bn.linalg, name)(a)


@pytest.mark.parametrize("dtype", [FLOAT64, COMPLEX128], ids=str)
@pytest.mark.parametrize("n", [5, 192, 193, 301])
def test_cholesky_in_blocks_reads_one_triangle(n, dtype):
    a = positive_definite((n,), dtype)
    lower = in_any_threads(bn.linalg.cholesky, np.tril(a) + np.triu(np.full_like(a, 77), 1))
    assert_close(lower, np.linalg.cholesky(a), dtype, 64)
    assert not np.triu(lower.numpy(), 1).any()
    for at in 0, n // 2, n - 1:
        spoiled = a.copy()
        spoiled[at, at] = -1
        with raises(bn.ArgumentError):
            bn.linalg.cholesky(spoiled)


@pytest.mark.parametrize("dtype", [FLOAT64, COMPLEX128], ids=str)
@pytest.mark.parametrize("columns", [96, 97, 203])
def test_solves_with_many_columns(columns, dtype):
    a, b = well_conditioned((2, 101), dtype), ordinary(rng_for(), (2, 101, columns), dtype)
    for left, right in (a, b), (a[0], b[0]):
        assert_close(
            in_any_threads(bn.linalg.solve, left, right), np.linalg.solve(left, right), dtype, 128
        )
    upper = np.triu(positive_definite((101,), dtype))
    result = in_any_threads(bn.linalg.solve_triangular, upper, b[0])
    assert_close(result, np.linalg.solve(upper, b[0]), dtype, 64)
    assert_close(in_any_threads(bn.linalg.inv, a[0]), np.linalg.inv(a[0]), dtype, 128)


@pytest.mark.parametrize("name", ["eigvalsh", "svdvals"])
def test_other_decompositions_of_a_shared_stack(name):
    a = positive_definite((37, 21))
    result = in_any_threads(getattr(bn.linalg, name), a)
    assert_close(result, getattr(np.linalg, name)(a), FLOAT64, 64)


@pytest.mark.parametrize("dtype", [COMPLEX64, COMPLEX128], ids=str)
@pytest.mark.parametrize("shape", [(1, 30_000), (3, 10_007), (101, 256), (7001, 3), (50_001, 1)])
def test_fourier_transforms_of_rows_that_threads_share(shape, dtype):
    x = ordinary(rng_for(shape), shape, dtype)
    for name in "fft", "ifft":
        exact = getattr(np.fft, name)(x.astype(COMPLEX128))
        assert_close(in_any_threads(getattr(bn.fft, name), x), exact, dtype, 16)
    real = cast(x.real, FLOAT32)
    assert_close(
        in_any_threads(bn.fft.rfft, real), np.fft.rfft(real.astype(FLOAT64)), COMPLEX64, 16
    )


@pytest.mark.parametrize("n", [1, 2, 3, 4, 9, 64, 101, 250])
def test_real_fourier_transforms_and_their_gradients(n):
    rng = rng_for(n)
    signal, spectrum = ordinary(rng, (67, n), FLOAT64), ordinary(rng, (67, n // 2 + 1), COMPLEX128)
    for name, x in [("rfft", signal), ("ihfft", signal), ("irfft", spectrum), ("hfft", spectrum)]:
        exact = getattr(np.fft, name)(x, n)
        assert_close(in_any_threads(partial(getattr(bn.fft, name), n=n), x), exact, exact.dtype, 16)

    def loss(xp, x, weights):
        return (xp.fft.irfft(xp.fft.rfft(x) ** 2 * weights, n) ** 3).sum()

    theirs = torch.tensor(signal, requires_grad=True)
    loss(torch, theirs, torch.tensor(spectrum)).backward()
    ours = bn.grad(partial(loss, bn))(bn.asarray(signal), bn.asarray(spectrum))
    np.testing.assert_allclose(ours, theirs.grad, atol=1e-13 * float(theirs.grad.abs().max()))
