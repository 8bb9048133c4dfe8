"""Derivatives of decompositions against PyTorch, and at matrices where the usual formulas fail."""

import numpy as np
import pytest
import torch

import burnish as bn
from burnish import linalg
from ops.arrays import COMPLEX128, FLOAT32, FLOAT64, rng_for
from ops.compare import assert_close, assert_equal, raises
from ops.matrices import CONDITION, hermitian, positive_definite, regular
from ops.modes import in_both_modes

pytestmark = pytest.mark.filterwarnings("ignore:.* runs on the CPU")

# Each derivative may divide by a gap or a singular value once more.
ULPS = 4 * CONDITION**3


def squared(results):
    """Squares do not depend on the signs that a factorisation chooses."""
    return [result * result for result in results]


def cholesky(xp, a):
    return [xp.linalg.cholesky(a), xp.linalg.cholesky(a, upper=True)]


def qr(xp, a):
    return squared(xp.linalg.qr(a))


def eigh(xp, a):
    return squared(xp.linalg.eigh(a))


def svd(xp, a):
    u, s, vh = xp.linalg.svd(a, full_matrices=False)
    return [*squared([u, s, vh]), u @ vh]


def pinv(xp, a):
    return [xp.linalg.pinv(a, rtol=1e-9)]


def inverses(xp, a):
    return [xp.linalg.inv(a), xp.linalg.solve(a, a.mT), xp.linalg.det(a), xp.linalg.slogdet(a)[1]]


def norms(xp, a):
    return [xp.linalg.matrix_norm(a, ord=p) for p in ("fro", "nuc", 2, -2)]


def draw(domain, *shape):
    return domain(rng_for(shape), shape, FLOAT64)


OBLONG = {
    "tall": draw(regular, 2, 5, 3),
    "square": draw(regular, 3, 3),
    "wide": draw(regular, 2, 3, 5),
}
CASES = {
    "cholesky": (cholesky, draw(positive_definite, 2, 3, 3)),
    "eigh": (eigh, draw(hermitian, 2, 3, 3)),
    "inverses": (inverses, draw(regular, 2, 3, 3)),
    **{f"{f.__name__}, {k}": (f, a) for f in (qr, svd, pinv, norms) for k, a in OBLONG.items()},
    "pinv, equal singular values": (pinv, np.eye(4, 3) * 2),
    "pinv, deficient rank": (pinv, np.outer([1.0, 2, -1], [2, 1, 0, 1])),
    "eigvalsh, equal values": (lambda xp, a: [xp.exp(xp.linalg.eigvalsh(a)).sum()], np.eye(3)),
}


def loss(xp, function, a):
    """A weighted sum of the results, with the same random weights in either library."""
    results = enumerate(function(xp, a))
    return sum((y * xp.asarray(rng_for(i).normal(size=y.shape or ()))).sum() for i, y in results)


@in_both_modes
@pytest.mark.parametrize("name", CASES)
def test_two_orders_match_pytorch(name, run):
    function, a = CASES[name]
    direction = rng_for(name).standard_normal(a.shape)
    theirs = torch.tensor(a, requires_grad=True)
    (first,) = torch.autograd.grad(loss(torch, function, theirs), theirs, create_graph=True)
    gradient = bn.grad(lambda a: loss(bn, function, a))
    assert_close(run(gradient, a), first.detach().numpy(), FLOAT64, ULPS)
    if name != "eigvalsh, equal values":
        (second,) = torch.autograd.grad(first, theirs, torch.tensor(direction))
        curvature = bn.grad(lambda a: (gradient(a) * direction).sum())
        assert_close(run(curvature, a), second.numpy(), FLOAT64, ULPS)


def leibniz(a):
    """A determinant of 3 by 3 as a polynomial, which is smooth at singular matrices too."""
    return (a[0] * torch.linalg.cross(a[1], a[2])).sum()


SINGULAR = {
    "rank 2": np.array([[1.0, 2, 3], [2, 4, 6], [1, 0, 1]]),
    "rank 2 but for rounding": np.arange(1.0, 10).reshape(3, 3) / 10,
    "rank 1": np.outer([1.0, 2, 4], [1, -1, 2]),
    "rank 0": np.zeros((3, 3)),
}


@pytest.mark.parametrize("name", SINGULAR)
def test_det_has_two_derivatives_at_singular_matrices(name):
    a = SINGULAR[name]
    first = torch.func.grad(leibniz)(torch.tensor(a)).numpy()
    second = torch.autograd.functional.hessian(leibniz, torch.tensor(a)).numpy()
    assert_close(bn.grad(linalg.det)(a), first, FLOAT64, 64, floor=np.sum(a * a))
    assert_close(bn.hessian(linalg.det)(a), second, FLOAT64, 64)


@pytest.mark.parametrize("p", [2, 1, 3, 1.5, 0.5, -1, np.inf])
def test_a_norm_has_gradient_zero_at_the_origin(p, device):
    gradient = bn.grad(lambda x: linalg.vector_norm(x, ord=p))
    assert_equal(gradient(bn.zeros(3)), np.zeros(3, FLOAT32))
    assert_close(gradient(bn.asarray([0.0, -2.0, 0.0])), [0, -(p > 0), 0], FLOAT32, 8)


@pytest.mark.parametrize("scale", [1e-36, 1e37])
def test_the_gradient_of_a_tiny_or_huge_norm(scale, device):
    x = np.array([3 * scale, -4 * scale], FLOAT32)
    assert_close(bn.grad(linalg.norm)(x), [0.6, -0.8], FLOAT32, 4)


def test_the_euclidean_norm_curves_along_a_zero_element():
    assert_close(bn.hessian(linalg.norm)(np.array([2.0, 0])), [[0, 0], [0, 0.5]], FLOAT64, 4)


def test_the_gradient_of_pinv_needs_no_square_of_the_longer_side():
    for shape in [(200_000, 1), (1, 200_000)]:
        gradient = bn.grad(lambda a: linalg.pinv(a).sum())(np.ones(shape))
        assert_close(gradient, np.full(shape, -1 / 200_000), FLOAT64, 200_000)


@pytest.mark.parametrize(
    ("function", "error", "mention"),
    [
        (lambda a: linalg.svd(a).U, bn.ArgumentError, "full_matrices=False"),
        (lambda a: linalg.qr(a, mode="complete").Q, bn.ArgumentError, "reduced"),
        (lambda a: linalg.eigvals(a[:2]).real, bn.DTypeError, "complex"),
        (lambda a: linalg.svdvals(a.astype(COMPLEX128)), bn.DTypeError, "complex"),
        (lambda a: linalg.pinv(a * 1j).imag, bn.DTypeError, "complex"),
    ],
)
def test_a_gradient_that_does_not_exist_raises(function, error, mention):
    with raises(error, mentions=[mention]):
        bn.grad(lambda a: function(a).sum())(draw(regular, 3, 2))


def test_singular_values_have_a_gradient_beside_full_factors():
    a = draw(regular, 4, 2)
    u, _, vh = np.linalg.svd(a, full_matrices=False)
    assert_close(bn.grad(lambda a: linalg.svd(a).S.sum())(a), u @ vh, FLOAT64, 4 * CONDITION)
