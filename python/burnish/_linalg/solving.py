"""Linear systems, inverses and least squares."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from burnish import _core
from burnish._array.common import (
    cast,
    check_rank,
    compiled_into,
    inexact,
    promoted,
    scalar,
    tensors,
    widened,
)
from burnish._array.fallback import compiled_on_cpu, on_cpu
from burnish._base._sizes import example, larger, stretches
from burnish._core import Tensor
from burnish._errors import ArgumentError, DTypeError, ShapeError
from burnish._linalg.matrices import adjoint, decompose, matrices
from burnish._transforms.custom import custom_vjp

if TYPE_CHECKING:
    from burnish._core import _TensorLike

__all__ = ["inv", "lstsq", "matrix_rank", "pinv", "solve", "solve_triangular"]


def _columns(a: Tensor, b: Tensor) -> Tensor:
    """Return the right-hand sides `b` as matrices, in which a vector is one column."""
    check_rank(b, 1, name="a right-hand side")
    if b.shape[-min(b.ndim, 2)] != a.shape[-2]:
        reason = (
            f"matrices of shape {a.shape} take right-hand sides of {a.shape[-2]} rows, "
            f"got shape {b.shape}"
        )
        if b.shape[-1] == a.shape[-2]:
            reason += "; for a stack of vectors, pass b[..., None]"
        raise ShapeError("", reason, {"left": a.shape, "right": b.shape})
    return b[:, None] if b.ndim == 1 else b


def _solve(kind: str, a: Tensor, b: Tensor) -> Tensor:
    (x,) = decompose(kind, a, _columns(a, b))
    return x.squeeze(-1) if b.ndim == 1 else x


@compiled_on_cpu
def solve(x1: _TensorLike, x2: _TensorLike, /) -> Tensor:
    """The `x` for which `x1 @ x` is `x2`. A singular matrix raises `ArgumentError`.

    `x1` is `(..., n, n)`, and `x2` is one vector `(n,)` or matrices `(..., n, k)`.

    >>> bn.linalg.solve([[2.0, 1.0], [1.0, 3.0]], [4.0, 7.0]).tolist()
    [1.0, 2.0]
    """
    a, b = tensors(x1, x2)
    return _solve("solve", matrices(a, square=True), b)


@compiled_on_cpu
def solve_triangular(
    a: _TensorLike,
    b: _TensorLike,
    trans: Literal[0, 1, 2, "N", "T", "C"] = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Tensor:
    """As `solve`, from the upper or `lower` triangle of `a`, with SciPy's arguments.

    `trans` solves for the transpose (1 or "T") or the conjugate transpose (2 or "C"), and
    `unit_diagonal` takes the diagonal for ones. `overwrite_b` and `check_finite` have no effect.

    >>> bn.linalg.solve_triangular([[2.0, 9.0], [1.0, 3.0]], [2.0, 7.0], lower=True).tolist()
    [1.0, 2.0]
    """
    if not isinstance(trans, int | str) or trans not in (0, 1, 2, "N", "T", "C"):
        reason = f"trans must be one of 0, 1, 2, 'N', 'T', 'C', got {trans!r}"
        raise ArgumentError("", reason, {"trans": trans})
    a, b = tensors(a, b)
    a = matrices(a, square=True)
    if trans not in (0, "N"):
        a, lower = a.mT if trans in (1, "T") else adjoint(a), not lower
    return _solve(("unit_" if unit_diagonal else "") + ("lower" if lower else "upper"), a, b)


@compiled_on_cpu
def inv(x: _TensorLike, /) -> Tensor:
    """The inverse of each matrix in `(..., n, n)`. A singular one raises `ArgumentError`.

    >>> bn.linalg.inv([[2.0, 1.0], [1.0, 1.0]]).tolist()
    [[1.0, -1.0], [-1.0, 2.0]]
    """
    x = matrices(x, square=True)
    a = on_cpu("solve", x)
    identity = _core.eye(a.shape[-1], dtype=a.dtype, device=a.device)
    return decompose("solve", a, identity)[0].to(x.device)


def _epsilon(x: Tensor) -> float:
    return 2.0**-52 if x.dtype in (_core.float64, _core.complex128) else 2.0**-23


def _significant(s: Tensor, shape: tuple[int, ...], rtol: _TensorLike | None) -> Tensor:
    """Return which of the singular values `s`, of matrices of `shape`, count as more than zero."""
    if rtol is None:
        rtol = larger(*shape[-2:]) * _epsilon(s)
    tolerance = _core.asarray(rtol, device=s.device)
    if tolerance.dtype.kind == "c":
        raise DTypeError("", f"expected a real tolerance, got {tolerance.dtype.name}")
    # Read again, so that a Python number does not pass through float32.
    tolerance = _core.asarray(rtol, s.dtype, device=s.device)
    sizes = zip(tolerance.shape[::-1], s.shape[-2::-1], strict=False)
    if not all(stretches(m, n) or n == 1 for m, n in sizes):
        reason = f"expected a tolerance for each matrix of {shape}, got shape {tolerance.shape}"
        raise ShapeError("", reason, {"shape": shape, "tolerance": tolerance.shape})
    return s > tolerance[..., None] * s[..., :1]


@compiled_on_cpu
def matrix_rank(x: _TensorLike, /, *, rtol: _TensorLike | None = None) -> Tensor:
    """How many singular values of each matrix exceed `rtol` times the largest.

    For `(..., m, n)`, `rtol` defaults to `max(m, n)` times the dtype's epsilon, or float32's for
    float16 and bfloat16.

    >>> bn.linalg.matrix_rank([[1.0, 2.0], [2.0, 4.0]]).item()
    1
    """
    x = matrices(x)
    (s,) = decompose("svdvals", widened(on_cpu("svd", _core.stop_gradient(x))))
    return _significant(s, x.shape, rtol).sum(axis=-1).to(x.device)


@custom_vjp
def _as_function_of(a: Tensor, inverse: Tensor) -> Tensor:
    """Return `inverse`, with the derivative of a pseudo-inverse of `a` at constant rank.

    The SVD's own derivative would divide by the gaps between singular values.
    """
    return inverse


def _forward(a: Tensor, inverse: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    inverse = _as_function_of(a, inverse)
    return inverse, (a, inverse)


def _backward(saved: tuple[Tensor, Tensor], g: Tensor) -> tuple[Tensor, None]:
    a, p = saved
    if example(a.shape[-2]) < example(a.shape[-1]):
        return _backward((a.mT, p.mT), g.mT)[0].mT, None
    # -p' g p' + (1 - a p) g' p p' + p' p g' (1 - p a), with no square of the longer side.
    left, right = g.mT @ (p @ p.mT), p.mT @ (p @ g.mT)
    return (left - a @ (p @ left)) + (right - right @ (p @ a)) - p.mT @ (g @ p.mT), None


_as_function_of.defvjp(_forward, _backward)


def _pseudo_inverse(a: Tensor, rtol: _TensorLike | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return the pseudo-inverse, the singular values, and which of those it inverts."""
    values, *vectors = decompose("svd", a)
    s, u, vh = map(_core.stop_gradient, (values, *vectors))
    kept = _significant(s, a.shape, rtol)
    weights = _core.where(kept & (s > 0), 1 / s, 0)
    inverse = adjoint(vh) @ (weights[..., None] * adjoint(u))
    spread = _core.broadcast_to(a, (*inverse.shape[:-2], *a.shape[-2:]))
    return _as_function_of(spread, inverse), values, kept


@compiled_on_cpu
def pinv(x: _TensorLike, /, *, rtol: _TensorLike | None = None) -> Tensor:
    """The Moore-Penrose pseudo-inverse `(..., n, m)` of each matrix in `(..., m, n)`.

    Singular values that `matrix_rank` would not count are taken for zero. The gradient is that at
    constant rank.

    >>> bn.linalg.pinv([[2.0, 0.0]]).tolist()
    [[0.5], [0.0]]
    """
    x = inexact(matrices(x))
    inverse, _, _ = _pseudo_inverse(widened(on_cpu("svd", x)), rtol)
    return cast(inverse, x.dtype).to(x.device)


@compiled_into(tuple, compiled_on_cpu)
def lstsq(
    a: _TensorLike, b: _TensorLike, rcond: float | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`(x, residuals, rank, s)`, where `x` is the shortest of those that bring `a @ x` nearest `b`.

    `a` is `(m, n)` with singular values `s`, and `b` is `(m,)` or `(m, k)`. `rcond` is the `rtol`
    of `matrix_rank`; a negative one means epsilon. `residuals` has the squared error of each
    column, and is empty unless `m > n`. NumPy also leaves it empty if the rank is below `n`.

    >>> x, residuals, rank, s = bn.linalg.lstsq([[2.0], [0.0]], [4.0, 3.0])
    >>> x.tolist(), residuals.tolist(), rank.item(), s.tolist()
    ([2.0], [9.0], 1, [2.0])
    """
    a, b = map(inexact, promoted(a, b))
    check_rank(a, 2, 2, "a matrix")
    check_rank(b, 1, 2, "a right-hand side")
    matrix, sides = (widened(on_cpu("svd", x)) for x in (a, _columns(a, b)))
    if rcond is not None and scalar("lstsq", "rcond", rcond) < 0:
        rcond = _epsilon(matrix)
    inverse, s, kept = _pseudo_inverse(matrix, rcond)
    x = inverse @ sides
    errors = matrix @ x - sides if a.shape[0] > a.shape[1] else sides[:, :0]
    residuals = (errors * errors.conj()).real.sum(axis=0)
    real = a.real.dtype
    return (
        cast(x.squeeze(-1) if b.ndim == 1 else x, a.dtype).to(a.device),
        cast(residuals, real).to(a.device),
        kept.sum().to(a.device),
        cast(s, real).to(a.device),
    )
