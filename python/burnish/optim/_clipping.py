"""Limiting the size of gradients: a tree of them goes in, and a tree of the same kind comes out."""

import math
from typing import Any, TypeVar

from burnish import _arguments, _core, _tree
from burnish._array.common import operation, tensor, widened
from burnish._core import Tensor
from burnish._errors import DTypeError, ShapeError

_T = TypeVar("_T")


@operation
def global_norm(grads: object) -> Tensor:
    """Return the L2 norm of all the gradients taken as one vector, in at least float32.

    >>> optim.global_norm({"a": bn.asarray([3.0]), "b": bn.asarray([4.0])}).item()
    5.0
    """
    return _norm(_gradients("global_norm", grads)[0])


@operation
def clip_by_global_norm(grads: _T, max_norm: float | Tensor) -> _T:
    """Return the gradients scaled by one factor, so that their `global_norm` is at most `max_norm`.

    The factor is PyTorch's, `min(1, max_norm / (norm + 1e-6))`. `grads` is left as it was.

    >>> clipped = optim.clip_by_global_norm({"w": bn.asarray([30.0, 40.0])}, 5)
    >>> [round(value, 4) for value in clipped["w"].tolist()]
    [3.0, 4.0]
    """
    limit = _limit("clip_by_global_norm", "max_norm", max_norm)
    leaves, structure = _gradients("clip_by_global_norm", grads)
    norm = _norm(leaves)
    factor = _core.minimum(_beside(limit, norm) / (norm + 1e-6), 1)
    scaled = [(widened(g) * _beside(factor, widened(g))).astype(g.dtype) for g in leaves]
    return _tree.unflatten(structure, scaled)  # type: ignore[no-any-return]


@operation
def clip_by_value(grads: _T, clip_value: float | Tensor) -> _T:
    """Return the gradients with each element limited to [-clip_value, clip_value]. NaN stays.

    >>> optim.clip_by_value({"w": bn.asarray([-3.0, 0.5, 2.0])}, 1)["w"].tolist()
    [-1.0, 0.5, 1.0]
    """
    limit = _limit("clip_by_value", "clip_value", clip_value)
    leaves, structure = _gradients("clip_by_value", grads)
    clipped = [_core.clip(g, -_beside(limit, g), _beside(limit, g)) for g in leaves]
    return _tree.unflatten(structure, clipped)  # type: ignore[no-any-return]


def _norm(leaves: list[Tensor]) -> Tensor:
    if not leaves:
        return _core.zeros(())
    total, *rest = (_core.square(widened(g)).sum() for g in leaves)
    for part in rest:
        total = total + part.to(total.device)
    return _core.sqrt(total)


def _gradients(op: str, grads: object) -> tuple[list[Tensor], _tree.Structure]:
    leaves, structure = _tree.flatten(grads)
    for leaf in leaves:
        if not (hasattr(leaf, "__array__") or isinstance(leaf, int | float)):
            raise TypeError(f"{op}: expected gradients from bn.grad, got {type(leaf).__name__}")
    tensors = [tensor(leaf) for leaf in leaves]
    for g in tensors:
        if g.dtype.kind != "f":
            reason = f"expected float gradients, got {g.dtype.name}"
            raise DTypeError(op, reason, {"dtype": g.dtype})
    return tensors, structure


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
