"""`burnish.linalg`, where a row of the op table cannot tell: factors multiplied back together,
rank-deficient and extreme matrices, and the fallback from a GPU."""

import itertools
import math
import warnings

import numpy as np
import pytest
import scipy.linalg

import burnish as bn
from burnish import linalg
from burnish._array import fallback
from ops.arrays import (
    COMPLEX64,
    COMPLEX128,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    HALVES,
    INEXACT,
    epsilon,
    ordinary,
    real_part,
    rng_for,
    widen,
)
from ops.compare import assert_close, assert_equal, noting, raises
from ops.matrices import CONDITION, regular
from ops.modes import eagerly, in_both_modes
from ops.sampling import cases

pytestmark = pytest.mark.filterwarnings("ignore:.* runs on the CPU")

SQUARE = [(1, 1), (2, 5, 5), (0, 0), (0, 3, 3), (70, 70)]
SHAPES = [*SQUARE, (2, 6, 3), (3, 7), (4, 0), (0, 4), (150, 40), (40, 150)]


def drawn(shapes, *options):
    """Each shape in each dtype, with each of the options."""
    for shape, dtype, *chosen in cases(shapes, INEXACT, *options):
        yield ordinary(rng_for(shape, dtype), shape, dtype), *chosen


def wide(result):
    return [widen(tensor.numpy()) for tensor in result]


def assert_rebuilds(product, expected, like):
    """A stable method is exact for a matrix that is a few epsilons a row from the one given."""
    __tracebackhide__ = True
    # The halves are rounded once, from a far better answer.
    steps = 1 if like.dtype in HALVES else max(like.shape[-2:])
    size = np.linalg.norm(expected, axis=(-2, -1)).max(initial=0)
    with noting(like.shape, like.dtype):
        assert product.shape == expected.shape
        assert np.all(np.abs(product - expected) <= 4 * steps * epsilon(like.dtype) * size)


def assert_orthonormal(columns, like):
    gram = columns.conj().mT @ columns
    assert_rebuilds(gram, np.broadcast_to(np.eye(gram.shape[-1]), gram.shape), like)


def test_qr_multiplies_back(device):
    for a, mode in drawn(SHAPES, ["reduced", "complete"]):
        result = linalg.qr(a, mode=mode)
        q, r = wide((result.Q, result.R))
        assert [q.shape, r.shape] == [x.shape for x in np.linalg.qr(widen(a), mode)]
        assert_rebuilds(q @ r, widen(a), a)
        assert_orthonormal(q, a)
        assert not np.tril(r, -1).any()


def test_svd_multiplies_back(device):
    for a, full in drawn(SHAPES, [True, False]):
        result = linalg.svd(a, full_matrices=full)
        u, s, vh = wide((result.U, result.S, result.Vh))
        assert [u.shape, s.shape, vh.shape] == [x.shape for x in np.linalg.svd(widen(a), full)]
        k = s.shape[-1]
        assert_rebuilds(u[..., :k] * s[..., None, :] @ vh[..., :k, :], widen(a), a)
        assert_orthonormal(u, a)
        assert_orthonormal(vh.mT, a)
        assert np.all(np.diff(s) <= 0) and np.all(s >= 0)


def test_eigh_multiplies_back_to_the_lower_triangle(device):
    for (a,) in drawn(SQUARE):
        below = np.tril(widen(a), -1)
        expected = below + below.conj().mT + widen(a).real * np.eye(a.shape[-1])
        result = linalg.eigh(np.where(np.tri(a.shape[-1], dtype=bool), a, a.dtype.type(np.nan)))
        values, vectors = wide((result.eigenvalues, result.eigenvectors))
        assert_rebuilds(vectors * values[..., None, :] @ vectors.conj().mT, expected, a)
        assert_orthonormal(vectors, a)
        assert np.all(np.diff(values) >= 0)


def test_eig_gives_pairs_that_the_matrix_scales(device):
    for (a,) in drawn(SQUARE):
        values, vectors = wide(linalg.eig(a))
        assert_rebuilds(vectors * values[..., None, :], widen(a) @ vectors, a)
        assert np.allclose(np.linalg.norm(vectors, axis=-2), 1, rtol=0, atol=1e-6)
        assert np.all(np.linalg.slogdet(vectors).sign != 0)


AWKWARD = {
    "zeros": np.zeros((3, 3)),
    "identity": np.eye(4),
    "ones": np.ones((5, 5)),
    "a Jordan block": np.eye(4) + np.eye(4, k=1),
    "nilpotent": np.eye(4, k=-1),
    "a cycle": np.roll(np.eye(6), 1, 0),
    "a zero column": np.array([[0.0, 1, 2], [0, 3, 4], [0, 5, 7]]),
    "graded": np.diag(10.0 ** np.arange(-150, 151, 50)) + np.eye(7, k=1),
    "large ones": np.ones((140, 140)),
    "large identity": np.eye(140),
    "large zeros": np.zeros((140, 140)),
    "large cycle": np.roll(np.eye(140), 1, 0),
}


@pytest.mark.parametrize("dtype", [FLOAT64, COMPLEX128], ids=str)
@pytest.mark.parametrize("name", AWKWARD)
def test_matrices_with_repeated_or_vanishing_values(name, dtype):
    a = AWKWARD[name].astype(dtype)
    q, r = wide(linalg.qr(a))
    assert_rebuilds(q @ r, a, a)
    assert_orthonormal(q, a)
    u, s, vh = wide(linalg.svd(a))
    assert_rebuilds(u * s @ vh, a, a)
    assert_orthonormal(u, a)
    values, vectors = wide(linalg.eigh(a + a.T))
    assert_rebuilds(vectors * values @ vectors.conj().T, a + a.T, a)
    values, vectors = wide(linalg.eig(a))
    assert_rebuilds(a @ vectors - vectors * values + a, a, a)
    assert linalg.matrix_rank(a).item() == np.linalg.matrix_rank(a)


@pytest.mark.parametrize("upper", [False, True])
def test_cholesky_reads_one_triangle_and_a_real_diagonal(upper, device):
    a = np.array([[4 + 3j, 2 - 2j], [2 + 2j, 11]], COMPLEX64)
    expected = np.linalg.cholesky(a, upper=upper)
    a[(1, 0) if upper else (0, 1)] = np.nan
    assert_equal(linalg.cholesky(a, upper=upper), expected)


@pytest.mark.parametrize("dtype", [FLOAT64, COMPLEX128], ids=str)
def test_large_systems(dtype):
    a, b = (ordinary(rng_for(shape), shape, dtype) for shape in [(200, 200), (200, 3)])
    positive = a @ a.conj().T + np.eye(200)
    factor = linalg.cholesky(positive).numpy()
    assert_rebuilds(factor @ factor.conj().T, positive, a)
    assert not np.triu(factor, 1).any()
    ulps = 4 * np.linalg.cond(a)
    assert_close(linalg.solve(a, b), np.linalg.solve(a, b), dtype, ulps)
    assert_close(linalg.inv(a), np.linalg.inv(a), dtype, ulps)
    assert_close(linalg.det(a / 20), np.linalg.det(a / 20), dtype, ulps)
    expected = scipy.linalg.solve_triangular(factor, b, lower=True)
    assert_close(linalg.solve_triangular(factor, b, lower=True), expected, dtype, ulps)


def test_negative_powers_invert(device):
    a = regular(rng_for(), (2, 3, 3), FLOAT32)
    expected = np.linalg.matrix_power(widen(a), -3)
    assert_close(linalg.matrix_power(a, -3), expected, FLOAT32, 4 * CONDITION)
    assert_equal(linalg.matrix_power([[1, 1], [0, 1]], -2), [[1, -2], [0, 1]], FLOAT32)


def test_integer_powers_are_exact_and_take_few_steps(device):
    n = 2**61 + 1
    assert linalg.matrix_power([[1, 1], [0, 1]], n).tolist() == [[1, n], [0, 1]]


@pytest.mark.parametrize("dtype", [FLOAT32, COMPLEX64, FLOAT64], ids=str)
def test_deficient_rank(dtype, device):
    left, right = np.array([[1, 0], [2, 1], [0, 3], [1, 1]]), np.array([[1, 2, 0], [0, 1, 1]])
    a = (left @ right * (1 + 1j if dtype.kind == "c" else 1)).astype(dtype)
    b = np.arange(4).astype(dtype)
    inverse = np.linalg.pinv(widen(a), rtol=1e-9)
    assert linalg.matrix_rank(a).item() == 2
    assert_close(linalg.pinv(a), inverse, dtype, 16)
    x, residuals, rank, _ = linalg.lstsq(a, b)
    assert_close(x, inverse @ b, dtype, 16)
    squares = np.linalg.norm(a @ inverse @ b - b) ** 2
    assert_close(residuals, [squares], real_part(dtype), 16, floor=np.sum(np.abs(b) ** 2))
    assert rank.item() == 2


def test_tolerances(device):
    a = np.diag([1, 1e-3, 1e-60])
    assert linalg.matrix_rank(a, rtol=bn.asarray([1e-2, 1e-4, 0.0])).tolist() == [1, 2, 3]
    assert linalg.matrix_rank(a, rtol=1e-50).item() == 2
    assert_close(linalg.pinv(a, rtol=1e-2), np.diag([1.0, 0, 0]), FLOAT64, 1)
    assert_equal(linalg.pinv(np.zeros((2, 3))), np.zeros((3, 2)))
    for rcond in (None, -1, 1e-2):
        assert linalg.lstsq(a, np.ones(3), rcond)[2].item() == np.linalg.lstsq(a, a[0], rcond)[2]
    assert linalg.matrix_rank(bn.eye(200, dtype=bn.bfloat16)).item() == 200


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_decompositions_of_tiny_and_huge_matrices(scale):
    a = regular(rng_for(), (3, 3), FLOAT64)
    for name in ("svdvals", "eigvalsh"):
        expected = getattr(np.linalg, name)(a) * scale
        assert_close(getattr(linalg, name)(a * scale), expected, FLOAT64, 16)
    assert_close(abs(linalg.qr(a * scale).R), abs(np.linalg.qr(a).R) * scale, FLOAT64, 16)
    assert_close(linalg.pinv(a * scale), np.linalg.inv(a) / scale, FLOAT64, 4 * CONDITION)
    z = a * (1 + 1j)
    assert_close(linalg.inv(z * scale), np.linalg.inv(z) / scale, COMPLEX128, 4 * CONDITION)
    assert_close(linalg.slogdet(a * scale)[1], np.linalg.slogdet(a * scale)[1], FLOAT64, 4)
    assert_close(linalg.det(np.diag([scale, scale, 1 / scale, 1 / scale])), 1.0, FLOAT64, 4)


def test_singular_determinants(device):
    a = np.array([[[1, 2, 3], [2, 4, 6], [1, 0, 1]], np.zeros((3, 3))], FLOAT32)
    assert_equal(linalg.det(a), [0, 0], FLOAT32)
    result = linalg.slogdet(a)
    assert (result.sign.tolist(), result.logabsdet.tolist()) == ([0, 0], [-math.inf] * 2)


@in_both_modes
def test_a_failure_names_its_matrix_in_the_stack(run, device):
    stack = np.array([np.eye(2), [[1, 2], [2, 4]], np.eye(2)], FLOAT32)
    # A compiled program fails after `inv` has returned, in the step that `explain` calls a solve.
    with raises(bn.ArgumentError, "inv" if run is eagerly else "solve", ["matrix 1", "singular"]):
        run(linalg.inv, stack)
    with raises(bn.ArgumentError, "cholesky", ["matrix 1", "positive definite"]):
        run(linalg.cholesky, stack)


ITERATIVE = ["eigh", "eigvalsh", "eig", "eigvals", "svd", "svdvals", "pinv", "matrix_rank"]
NOT_FINITE = list(itertools.product([np.nan, np.inf], [FLOAT32, COMPLEX128], [1, 3, 40]))


def spoiled(value, dtype, n):
    a = (np.eye(n) + 0.01).astype(dtype)
    a[-1, 0] = value
    return a


@pytest.mark.parametrize("name", ITERATIVE)
def test_iterations_refuse_what_is_not_finite(name):
    for case in NOT_FINITE:
        with noting(case), raises(bn.ArgumentError, name, ["NaN or infinity"]):
            getattr(linalg, name)(spoiled(*case))


@pytest.mark.parametrize("name", ["det", "slogdet", "inv", "qr"])
def test_nan_spreads_through_direct_methods(name):
    for dtype, n in itertools.product([FLOAT32, COMPLEX128], [1, 3, 40]):
        result = getattr(linalg, name)(spoiled(np.nan, dtype, n))
        with noting(dtype, n):
            assert np.isnan(bn.tree.leaves(result)[-1].numpy()).any()


def test_cholesky_of_nan_raises():
    with raises(bn.ArgumentError, "cholesky"):
        linalg.cholesky(spoiled(np.nan, FLOAT32, 3))


@pytest.mark.parametrize("name", ["inv", "det", "cholesky", "qr", "svd", "eigh", "eig", "pinv"])
def test_huge_matrices_are_refused(name):
    with raises(bn.OutOfMemory, name):
        getattr(linalg, name)(bn.broadcast_to(bn.ones(()), (2**24, 2**24)))


@in_both_modes
def test_norms_overflow_only_with_their_result(run, device):
    sizes = {FLOAT16: [1e-4, 1e4], FLOAT32: [1e-36, 5e37], COMPLEX64: [1e-36, 5e37]}
    sizes |= {FLOAT64: [1e-305, 3e307]}
    for dtype, p in cases(sizes, [2, 3, -2], keep=4):
        x = np.outer(sizes[dtype], [3, -4j if dtype.kind == "c" else -4]).astype(dtype)
        largest = np.abs(widen(x)).max(axis=1)
        expected = np.linalg.norm(widen(x) / largest[:, None], p, axis=1) * largest
        result = run(lambda x, p=p: linalg.vector_norm(x, axis=1, ord=p), x).numpy()
        with noting(dtype, p):
            np.testing.assert_allclose(widen(result), expected, rtol=8 * epsilon(dtype))


@pytest.mark.parametrize("p", [2, 1, 3, 0.5, 0, -1, np.inf, -np.inf])
def test_norms_of_special_values(p, device):
    x = np.array([[0, 0], [0, 2], [np.inf, 2], [np.nan, 2], [np.inf, -np.inf], [np.nan, np.inf]])
    with np.errstate(all="ignore"):
        expected = np.linalg.vector_norm(x, axis=1, ord=p)
    assert_close(linalg.vector_norm(x.astype(FLOAT32), axis=1, ord=p), expected, FLOAT32, 8)


def test_a_high_order_does_not_overflow():
    assert_close(linalg.vector_norm([3.0, 7.0], ord=1000), 7, FLOAT32, 1)


def test_results_are_new_handles():
    x = bn.ones((1, 1))
    results = [
        linalg.matrix_power(x, 1),
        linalg.diagonal(x),
        bn.einsum("ij", x),
        bn.reduce_window(x, "max", 1),
        bn.fft.fftshift(x),
        bn.fft.fftshift(x, axes=()),
    ]
    for result in results:
        result += 1
    assert x.tolist() == [[1.0]]


def test_operands_on_two_devices_are_refused(gpu):
    for function in (linalg.solve, linalg.solve_triangular, linalg.lstsq, linalg.cross):
        with raises(bn.DeviceError, function.__name__, ["cpu", str(gpu)]):
            function(bn.eye(3), bn.ones(3, device="cpu"))


@pytest.fixture
def heard(monkeypatch):
    """The warnings of a process that has not yet announced anything."""
    monkeypatch.setattr(fallback, "_announced", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


def test_eager_code_announces_each_kind_of_fallback_once(device, heard):
    x = bn.eye(2)
    for function in [linalg.svd, linalg.pinv, linalg.det, bn.fft.fft, bn.fft.irfft] * 2:
        assert all(y.device == device for y in bn.tree.leaves(function(x)))
    kinds = [] if device.kind == "cpu" else ["svd", "det", "fft"]
    assert [str(warning.message).split()[0] for warning in heard] == kinds
    assert all((w.category, w.filename) == (RuntimeWarning, __file__) for w in heard)


def test_jit_shows_the_fallback_in_its_plan(gpu, heard):
    program = bn.jit(lambda x: bn.fft.rfft(linalg.inv(x * 2)).real + 1)
    assert program(bn.eye(2)).device == gpu
    plan = program.explain(bn.eye(2))
    stages = [stage.splitlines() for stage in plan.split("\nstage ")[1:]]
    on_cpu = "\n".join(line for stage in stages if stage[0].endswith("on cpu") for line in stage)
    assert ". solve:" in on_cpu and ". rfft:" in on_cpu
    assert not heard
