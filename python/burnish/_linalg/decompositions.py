"""Decompositions and determinants."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NamedTuple

from burnish._array.common import check_choice, compiled_into
from burnish._array.fallback import compiled_on_cpu
from burnish._core import Tensor
from burnish._linalg.matrices import adjoint, decompose, matrices

if TYPE_CHECKING:
    from burnish._core import _TensorLike

__all__ = [
    "cholesky",
    "det",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "qr",
    "slogdet",
    "svd",
    "svdvals",
]


class EigResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


@compiled_on_cpu
def cholesky(x: _TensorLike, /, *, upper: bool = False) -> Tensor:
    """The lower or upper Cholesky factor of each positive definite matrix in `(..., n, n)`.

    It reads that triangle alone. A matrix that is not positive definite raises `ArgumentError`.

    >>> bn.linalg.cholesky([[4.0, 2.0], [2.0, 10.0]]).tolist()
    [[2.0, 0.0], [1.0, 3.0]]
    """
    x = matrices(x, square=True)
    if upper:
        return adjoint(decompose("cholesky", adjoint(x))[0])
    return decompose("cholesky", x)[0]


@compiled_on_cpu
def det(x: _TensorLike, /) -> Tensor:
    """The determinant of each matrix in `(..., n, n)`.

    >>> bn.linalg.det([[1.0, 2.0], [3.0, 4.0]]).item()
    -2.0
    """
    return decompose("det", matrices(x, square=True))[0]


@compiled_into(SlogdetResult._make, compiled_on_cpu)
def slogdet(x: _TensorLike, /) -> SlogdetResult:
    """Each determinant as `(sign, logabsdet)`, which cannot overflow. Zero gives `(0, -inf)`.

    >>> [part.item() for part in bn.linalg.slogdet([[0.0, 1.0], [1.0, 0.0]])]
    [-1.0, 0.0]
    """
    return SlogdetResult(*decompose("slogdet", matrices(x, square=True)))


@compiled_into(QRResult._make, compiled_on_cpu)
def qr(x: _TensorLike, /, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    """`(Q, R)`, with orthonormal columns and upper triangular, whose product is `x`.

    For `(..., m, n)` they are `(..., m, k)` and `(..., k, n)`, where `k` is `min(m, n)`, or `m` if
    `mode` is "complete". The complete factors of a tall matrix have no gradient.

    >>> q, r = bn.linalg.qr([[3.0], [4.0]])
    >>> q.shape, abs(r).tolist()
    ((2, 1), [[5.0]])
    """
    check_choice("mode", mode, ("reduced", "complete"))
    return QRResult(*decompose("qr" if mode == "reduced" else "qr_complete", matrices(x)))


@compiled_into(EigResult._make, compiled_on_cpu)
def eigh(x: _TensorLike, /) -> EigResult:
    """`(eigenvalues, eigenvectors)` of symmetric or Hermitian matrices, from the lower triangle.

    The values are real and ascend, and the vectors are columns. The vectors have a gradient only
    where the values are distinct.

    >>> values, vectors = bn.linalg.eigh([[2.0, 1.0], [1.0, 2.0]])
    >>> values.tolist(), vectors.shape
    ([1.0, 3.0], (2, 2))
    """
    return EigResult(*decompose("eigh", matrices(x, square=True)))


@compiled_on_cpu
def eigvalsh(x: _TensorLike, /) -> Tensor:
    """The ascending eigenvalues of symmetric or Hermitian matrices, from the lower triangle.

    >>> bn.linalg.eigvalsh([[2.0, 1.0], [1.0, 2.0]]).tolist()
    [1.0, 3.0]
    """
    return decompose("eigvalsh", matrices(x, square=True))[0]


@compiled_into(EigResult._make, compiled_on_cpu)
def eig(x: _TensorLike, /) -> EigResult:
    """`(eigenvalues, eigenvectors)` of any square matrices, in no set order and with no gradient.

    The vectors are columns of length 1. Both are complex, even if every value is real.

    >>> values, vectors = bn.linalg.eig([[0.0, -1.0], [1.0, 0.0]])
    >>> sorted(values.imag.tolist()), vectors.shape
    ([-1.0, 1.0], (2, 2))
    """
    return EigResult(*decompose("eig", matrices(x, square=True)))


@compiled_on_cpu
def eigvals(x: _TensorLike, /) -> Tensor:
    """The complex eigenvalues of any square matrices, in no set order and with no gradient.

    >>> sorted(bn.linalg.eigvals([[1.0, 5.0], [0.0, 2.0]]).real.tolist())
    [1.0, 2.0]
    """
    return decompose("eig", matrices(x, square=True))[0]


@compiled_into(SVDResult._make, compiled_on_cpu)
def svd(x: _TensorLike, /, full_matrices: bool = True) -> SVDResult:
    """`(U, S, Vh)`: the singular values `S`, descending, and the vectors on each side.

    For `(..., m, n)` and `k = min(m, n)`, `S` is `(..., k)`. `U` and `Vh` are square, or without
    `full_matrices`, `(..., m, k)` and `(..., k, n)`. The vectors have a gradient only in those
    shapes, and where the values are distinct.

    >>> u, s, vh = bn.linalg.svd([[3.0, 0.0, 0.0], [0.0, -4.0, 0.0]], full_matrices=False)
    >>> u.shape, s.tolist(), vh.shape
    ((2, 2), [4.0, 3.0], (2, 3))
    """
    s, u, vh = decompose("svd_full" if full_matrices else "svd", matrices(x))
    return SVDResult(u, s, vh)


@compiled_on_cpu
def svdvals(x: _TensorLike, /) -> Tensor:
    """The singular values of each matrix, descending.

    >>> bn.linalg.svdvals([[3.0, 0.0], [0.0, -4.0]]).tolist()
    [4.0, 3.0]
    """
    return decompose("svdvals", matrices(x))[0]
