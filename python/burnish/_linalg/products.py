"""Cross products and powers, and the diagonals of stacks of matrices."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

from burnish import _core
from burnish._array import matrices as _numpy_forms
from burnish._array.common import (
    axis_index,
    cast,
    check_rank,
    compiled,
    promoted,
    tensors,
    widened,
)
from burnish._array.fallback import compiled_on_cpu
from burnish._base._sizes import stretches
from burnish._core import Tensor
from burnish._errors import DTypeError, ShapeError
from burnish._linalg.matrices import matrices
from burnish._linalg.solving import inv

if TYPE_CHECKING:
    from burnish._core import _DTypeLike, _TensorLike

__all__ = ["cross", "diagonal", "matrix_power", "outer", "trace"]


@compiled
def cross(x1: _TensorLike, x2: _TensorLike, /, *, axis: int = -1) -> Tensor:
    """The cross products of the vectors of three along `axis`. The other axes broadcast.

    >>> bn.linalg.cross([1, 0, 0], [0, 1, 0]).tolist()
    [0, 0, 1]
    """
    x1, x2 = promoted(x1, x2)
    if x1.dtype.kind == "b":
        raise DTypeError("", "expected numbers, got bool; convert with astype")
    a, b = (_core.moveaxis(x, axis_index(axis, x.ndim), -1) for x in (x1, x2))
    sizes = zip(a.shape[::-1], b.shape[::-1], strict=False)
    can_meet = all(stretches(m, n) or n == 1 for m, n in sizes)
    if not (a.shape[-1] == b.shape[-1] == 3 and can_meet):
        reason = (
            f"expected shapes that have 3 along axis {axis} and broadcast together, "
            f"got {x1.shape} and {x2.shape}"
        )
        raise ShapeError("", reason, {"left": x1.shape, "right": x2.shape})
    if a.dtype.kind == "f":
        a, b = widened(a), widened(b)
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return cast(_core.stack(parts, axis), x1.dtype)


@compiled_on_cpu
def matrix_power(x: _TensorLike, n: int, /) -> Tensor:
    """Each matrix in `(..., m, m)` to the integer power `n`, which inverts it if negative.

    >>> bn.linalg.matrix_power([[1, 1], [1, 0]], 10).tolist()
    [[89, 55], [55, 34]]
    """
    x, n = matrices(x, square=True), operator.index(n)
    if n == 0:
        return _core.broadcast_to(_core.eye(x.shape[-1], dtype=x.dtype, device=x.device), x.shape)
    base = inv(x) if n < 0 else x
    power = base.copy()
    for bit in f"{abs(n):b}"[1:]:
        power = power @ power
        if bit == "1":
            power = power @ base
    return power


@compiled
def outer(x1: _TensorLike, x2: _TensorLike, /) -> Tensor:
    """The `(m, n)` products of the elements of two vectors. `bn.outer` flattens other shapes.

    >>> bn.linalg.outer([1, 2], [3, 4]).tolist()
    [[3, 4], [6, 8]]
    """
    x1, x2 = tensors(x1, x2)
    check_rank(x1, 1, 1)
    check_rank(x2, 1, 1)
    return _numpy_forms.outer(x1, x2)


@compiled
def diagonal(x: _TensorLike, /, *, offset: int = 0) -> Tensor:
    """The diagonal of each matrix in `(..., m, n)`, or the one `offset` places above it.

    >>> bn.linalg.diagonal([[[1, 2], [3, 4]]]).tolist()
    [[1, 4]]
    """
    return _numpy_forms.diagonal(matrices(x), offset=offset, axis1=-2, axis2=-1)


@compiled
def trace(x: _TensorLike, /, *, offset: int = 0, dtype: _DTypeLike | None = None) -> Tensor:
    """The sum of each `diagonal`, in the dtype that `sum` would give.

    >>> bn.linalg.trace([[[1, 2], [3, 4]]]).tolist()
    [5]
    """
    return diagonal(x, offset=offset).sum(-1, dtype)
