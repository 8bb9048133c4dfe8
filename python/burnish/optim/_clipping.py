"""Limiting the size of gradients: a tree of them goes in, and a tree of the same kind comes out."""

import math
from typing import Any, TypeVar

from burnish import _core
from burnish._array.common import cast, compiled, operation, tensor, widened
from burnish._base import _arguments
from burnish._core import Tensor
from burnish._errors import DTypeError, ShapeError
from burnish._grads import settled
from burnish._trees import _tree

__all__ = ["clip_by_global_norm", "clip_by_value", "global_norm"]

_T = TypeVar("_T")


@operation
def global_norm(grads: object) -> Tensor:
    """Return the L2 norm of all the gradients taken as one vector, in at least float32.

    A parameter that several modules share counts once.

    >>> optim.global_norm({"a": bn.asarray([3.0]), "b": bn.asarray([4.0])}).item()
    5.0
    """
    norm, unit = _norm(_gradients("global_norm", grads))
    return norm * unit


@operation
def clip_by_global_norm(grads: _T, max_norm: float | Tensor) -> _T:
    """Return the gradients scaled by one factor, so that their `global_norm` is at most `max_norm`.

    The factor is PyTorch's, `min(1, max_norm / (norm + 1e-6))`. `grads` is left as it was.

    >>> clipped = optim.clip_by_global_norm({"w": bn.asarray([30.0, 40.0])}, 5)
    >>> [round(value, 4) for value in clipped["w"].tolist()]
    [3.0, 4.0]
    """
    limit = _limit("clip_by_global_norm", "max_norm", max_norm)
    norm, unit = _norm(_gradients("clip_by_global_norm", grads))
    factor = _core.minimum(_beside(limit, norm) / unit / (norm + 1e-6 / unit), 1)
    dtype, device = factor.dtype, factor.device

    def scaled(leaf: object) -> Tensor:
        g = tensor(leaf)
        if g.dtype == dtype and g.device == device:
            return g * factor
        return (widened(g) * _beside(factor, widened(g))).astype(g.dtype)

    return _tree.map_leaves("clip_by_global_norm", scaled, grads)  # type: ignore[no-any-return]


@operation
def clip_by_value(grads: _T, clip_value: float | Tensor) -> _T:
    """Return the gradients with each element limited to [-clip_value, clip_value]. NaN stays.

    >>> optim.clip_by_value({"w": bn.asarray([-3.0, 0.5, 2.0])}, 1)["w"].tolist()
    [-1.0, 0.5, 1.0]
    """
    limit = _limit("clip_by_value", "clip_value", clip_value)
    _gradients("clip_by_value", grads)

    def clipped(leaf: object) -> Tensor:
        g = tensor(leaf)
        return _core.clip(g, -_beside(limit, g), _beside(limit, g))

    return _tree.map_leaves("clip_by_value", clipped, grads)  # type: ignore[no-any-return]


def sum_of_squares(grads: object) -> Tensor:
    """Return the square of `global_norm`, which may overflow, and costs less."""
    return _total([_squares(g) for g in _gradients("fit", grads)])


@compiled
def _squares(g: Tensor) -> Tensor:
    return _core.square(widened(g)).sum()


def _norm(leaves: list[Tensor]) -> tuple[Tensor, Tensor | float]:
    """Return the norm as a product of two numbers, neither of which overflows.

    One pass sums the squares twice: as they are, and in a unit so large that none overflows.
    Scaling by the largest element would take a second pass, and some devices have no float64.
    """
    total = _total([_squares(g) for g in leaves])
    overflows = _core.isinf(total)
    # Eager code would make further passes, and on the CPU it can look at no cost.
    if total.device.kind == "cpu" and settled(overflows) is False:
        return _core.sqrt(total), 1.0
    # The shift keeps small squares from being subnormal, which is slow. Beside a sum that has
    # overflowed it is far below rounding.
    unit, shift = (2.0**560, 2.0**60) if total.dtype == _core.float64 else (2.0**80, 2.0**20)
    small = [(cast(g, total.dtype) + shift) * (1 / unit) for g in leaves]
    large = _total([_squares(g) for g in small])
    norm = _core.sqrt(_core.where(overflows, large, total))
    return norm, _core.where(overflows, unit, _core.ones_like(norm))


def _total(parts: list[Tensor]) -> Tensor:
    total, *rest = parts or [_core.zeros(())]
    for part in rest:
        total = total + part.to(total.device)
    return total


def _gradients(op: str, grads: object) -> list[Tensor]:
    """Check the gradients, and return each that is reached, once."""
    if _tree.is_flat_grads(grads) and all(g.dtype.kind == "f" for g in grads.values()):
        return [*grads.values()]
    found = []
    for place in _tree.places(_tree.flatten(grads)[1], grads, op):
        if not (hasattr(leaf := place.leaf, "__array__") or isinstance(leaf, int | float)):
            raise TypeError(f"{op}: expected gradients from bn.grad, got {type(leaf).__name__}")
        g, reached = tensor(leaf), place.reached()
        if g.dtype.kind != "f":
            reason = f"expected float gradients, got {g.dtype.name}"
            raise DTypeError(op, reason, {"dtype": g.dtype})
        if reached is not False and not place.is_repeat:
            found.append(g if reached is True else _core.where(reached.to(g.device), g, 0))
    return found


def _limit(op: str, name: str, value: Any) -> float | Tensor:
    if not isinstance(value, Tensor):
        unlimited = isinstance(value, float) and value == math.inf
        return math.inf if unlimited else _arguments.real(op, name, value)
    if value.ndim:
        reason = f"{name} must be one number, got shape {value.shape}"
        raise ShapeError(op, reason, {"shape": value.shape})
    # A negative limit would turn the gradients round.
    return value + _core.require(op, value >= 0, f"{name} must be at least 0")


def _beside(number: float | Tensor, like: Tensor) -> float | Tensor:
    if isinstance(number, Tensor):
        return _core.asarray(number, like.dtype, device=like.device)
    return number
