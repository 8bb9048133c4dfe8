"""What the functions on stacks of matrices share."""

from burnish import _core
from burnish._array.common import device_of, tensor
from burnish._array.fallback import on_cpu
from burnish._core import Tensor
from burnish._errors import ShapeError

# A variant is announced as the decomposition that it belongs to.
_FAMILIES = {
    "eigvalsh": "eigh",
    "qr_complete": "qr",
    "svd_full": "svd",
    "svdvals": "svd",
    **dict.fromkeys(("lower", "unit_lower", "upper", "unit_upper"), "solve_triangular"),
}


def matrices(given: object, *, square: bool = False) -> Tensor:
    """Return `given` as a tensor, which must be a matrix or a stack of them."""
    x = tensor(given)
    if x.ndim < 2:
        reason = f"expected a matrix or a stack of them, got shape {x.shape}"
        raise ShapeError("", reason, {"shape": x.shape})
    if square and x.shape[-2] != x.shape[-1]:
        raise ShapeError("", f"expected square matrices, got shape {x.shape}", {"shape": x.shape})
    return x


def adjoint(x: Tensor) -> Tensor:
    """Return the conjugate transpose of each matrix."""
    return _core.conj(x.mT) if x.dtype.kind == "c" else x.mT


def decompose(kind: str, *operands: Tensor) -> list[Tensor]:
    """Return the core's results for `kind`, on the device of the operands."""
    device_of(*operands)
    hosted = [on_cpu(_FAMILIES.get(kind, kind), x) for x in operands]
    return [y.to(operands[0].device) for y in _core.decompose(kind, *hosted)]
