"""Functions of the bits of numbers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from burnish import _core
from burnish._array.common import cast, compiled, tensor
from burnish._array.dtypes import real_dtype
from burnish._core import DType, Tensor
from burnish._errors import DTypeError, ShapeError

if TYPE_CHECKING:
    from burnish._core import _DTypeLike, _TensorLike

__all__ = ["bitcast", "bitwise_count"]


def _unsigned(dtype: DType) -> DType:
    return _core.as_dtype(f"uint{8 * dtype.itemsize}")


@compiled
def bitcast(x: _TensorLike, dtype: _DTypeLike, /) -> Tensor:
    """The same bits as another integer or float dtype, as in `jax.lax.bitcast_convert_type`.

    A narrower dtype adds a last axis of pieces, lowest first, and a wider one takes it away.

    >>> bn.bitcast([1.0], bn.uint32).tolist(), bn.bitcast([1.0], bn.uint8).tolist()
    ([1065353216], [[0, 0, 128, 63]])
    """
    x, dtype = tensor(x), _core.as_dtype(dtype)
    if x.dtype != dtype and not {x.dtype.kind, dtype.kind} <= set("iuf"):
        reason = f"expected integer or real float dtypes, got {x.dtype} and {dtype}; use x.view"
        raise DTypeError("", reason, {"got": x.dtype, "target": dtype})
    if x.dtype.itemsize == dtype.itemsize:
        return _core.bitcast(x, dtype)
    narrow, wide = sorted(map(_unsigned, (x.dtype, dtype)), key=lambda each: each.itemsize)
    shifts = _core.arange(0, 8 * wide.itemsize, 8 * narrow.itemsize, dtype=wide, device=x.device)
    bits = _core.bitcast(x, _unsigned(x.dtype))
    if bits.dtype == wide:
        return _core.bitcast((bits[..., None] >> shifts).astype(narrow), dtype)
    if x.shape[-1:] != shifts.shape:
        raise ShapeError(
            "",
            f"expected a last axis of {shifts.size}, the number of {x.dtype} in one {dtype}, "
            f"got shape {x.shape}; reshape first",
            {"shape": x.shape},
        )
    return _core.bitcast((bits << shifts).sum(-1, wide), dtype)


def reinterpret(x: Tensor, dtype: DType) -> Tensor:
    """Return the bytes of `x` as `dtype`. The last axis takes up a change in size."""
    if x.dtype == dtype:
        return x.copy()
    shape = x.shape
    if x.dtype.itemsize != dtype.itemsize:
        if not shape or shape[-1] * x.dtype.itemsize % dtype.itemsize:
            raise ShapeError(
                "",
                f"expected a last axis whose bytes make a whole number of {dtype}, "
                f"got shape {shape} of {x.dtype}; reshape first",
                {"shape": shape},
            )
        shape = (*shape[:-1], shape[-1] * x.dtype.itemsize // dtype.itemsize)
    if x.dtype.kind == "c":
        x = _core.stack([x.real, x.imag], axis=-1)
    elif x.dtype.kind == "b":
        x = x.astype(_core.uint8)
    plain = _core.uint8 if dtype.kind == "b" else real_dtype(dtype)
    pieces = plain.itemsize // x.dtype.itemsize
    x = bitcast(x.reshape(x.size // pieces, pieces) if pieces > 1 else x, plain)
    if dtype.kind == "c":
        x = x.reshape(*shape, 2)
        return _core.complex(x[..., 0], x[..., 1])
    return cast(x.reshape(shape), dtype)


@compiled
def bitwise_count(x: _TensorLike, /) -> Tensor:
    """How many bits of an integer's absolute value are set, as uint8.

    >>> bn.bitwise_count([7, -1]).tolist()
    [3, 1]
    """
    x = tensor(x)
    if x.dtype.kind == "b":
        return x.astype(_core.uint8)
    return _core.population_count(abs(x) if x.dtype.kind == "i" else x).astype(_core.uint8)
