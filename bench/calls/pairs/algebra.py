"""Products, norms, decompositions and Fourier transforms."""

import numpy as np

from calls.operands import Array
from calls.pair import Pair, alike, first, unlike


def _qr(results: list[Array]) -> list[Array]:
    q, r = results
    return [q @ r, np.abs(r)]


def _svd(results: list[Array]) -> list[Array]:
    u, s, vh = results
    return [s, u * s[..., None, :] @ vh]


def _eigh(results: list[Array]) -> list[Array]:
    values, vectors = results
    return [values, vectors * values[..., None, :] @ vectors.mT]


def _eigvals(results: list[Array]) -> list[Array]:
    return [np.sort(results[0].real), np.sort(results[0].imag)]


def _eig(results: list[Array]) -> list[Array]:
    values, vectors = (result.astype(complex) for result in results)
    return [*_eigvals(results), vectors * values @ np.linalg.inv(vectors)]


PAIRS = [
    *alike("bn.matmul(a, b)", "a @ weight.T", "a @ depth", "depth @ b", "query @ key.mT"),
    *alike("fours @ other_fours", "points @ threes[0]", "bn.dot(u, v)", "bn.outer(vector, row)"),
    *alike("bn.einsum('ij,jk->ik', a, b)", "bn.einsum('ij,ij->i', x, y)", "bn.trace(x)"),
    *alike("bn.einsum('bhqd,bhkd->bhqk', query, key)", "bn.einsum('ij,jk,j->ik', a, b, depth)"),
    *alike("bn.tensordot(a, b, 1)", "bn.linalg.cross(points, normals)", "bn.linalg.diagonal(x)"),
    *alike("bn.linalg.matrix_power(square, 5)", "bn.linalg.norm(x)", "bn.linalg.norm(x, axis=1)"),
    *alike("bn.linalg.vector_norm(points, axis=1)", "bn.linalg.vector_norm(x, ord=1, axis=0)"),
    *alike("bn.linalg.matrix_norm(x)", "bn.linalg.cholesky(definite)", "bn.linalg.det(square)"),
    *alike("bn.linalg.slogdet(square)", "bn.linalg.inv(square)", "bn.linalg.pinv(tall)"),
    *alike("bn.linalg.solve(square, sides)", "bn.linalg.matrix_rank(tall)"),
    *alike("bn.linalg.eigvalsh(definite)", "bn.linalg.svdvals(general)"),
    *alike("bn.linalg.inv(threes)", "bn.linalg.det(threes)", "bn.linalg.cholesky(definite_threes)"),
    Pair("bn.linalg.qr(tall)", observe=_qr),
    Pair("bn.linalg.svd(general)", observe=_svd),
    Pair("bn.linalg.eigh(definite)", observe=_eigh),
    Pair("bn.linalg.eigh(definite_threes)", observe=_eigh),
    Pair("bn.linalg.eig(general)", observe=_eig),
    Pair("bn.linalg.eigvals(general)", observe=_eigvals),
    # Of PyTorch's drivers, this one also gives the singular values.
    Pair(
        "bn.linalg.lstsq(tall, targets)", "torch.linalg.lstsq(tall, targets, driver='gelsd')", first
    ),
    *unlike(
        {
            "bn.vecdot(x, y)": "torch.linalg.vecdot(x, y)",
            "bn.linalg.outer(vector, row)": "torch.outer(vector, row)",
            "bn.linalg.trace(x)": "torch.trace(x)",
            "bn.linalg.solve_triangular(square, sides)": (
                "torch.linalg.solve_triangular(square, sides, upper=True)"
            ),
        }
    ),
    *alike(*(f"bn.fft.{name}(z)" for name in ("fft", "ifft", "fftn", "ifftn"))),
    *alike(*(f"bn.fft.{name}(z, c)" for name in ("irfft", "hfft"))),
    *alike(*(f"bn.fft.{name}(x)" for name in ("rfft", "rfftn", "ihfft", "fftshift", "ifftshift"))),
    *alike("bn.fft.rfft(radix2)", "bn.fft.fft(signal)"),
    Pair("bn.fft.irfftn(z, (r, c), (0, 1))"),
    *alike("bn.fft.fftfreq(n, dtype=dtype)", "bn.fft.rfftfreq(n, dtype=dtype)"),
]
