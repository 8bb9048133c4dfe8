"""What can be asked of dtypes and devices."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from burnish import _core
from burnish._array.common import check_choice, named, operation
from burnish._core import Device, DType, Tensor
from burnish._errors import DTypeError

if TYPE_CHECKING:
    from burnish._core import _DeviceLike, _DTypeLike, _TensorLike

__all__ = ["__array_namespace_info__", "can_cast", "finfo", "iinfo", "isdtype"]

_Kind: TypeAlias = "DType | str | tuple[DType | str, ...]"

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")

_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}
# The bits of the fraction, and the greatest exponent.
_FORMATS = {"float16": (10, 15), "bfloat16": (7, 127), "float32": (23, 127), "float64": (52, 1023)}
_STANDARD = (
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float32", "float64", "complex64", "complex128"),
)


def _dtype_of(given: _DTypeLike | _TensorLike) -> DType:
    described: Any = given.dtype if isinstance(given, Tensor | np.ndarray | np.generic) else given
    return _core.as_dtype(described)


def real_dtype(dtype: DType) -> DType:
    """Return the dtype of the parts of a complex dtype, and any other as it is."""
    return _core.as_dtype(f"float{4 * dtype.itemsize}") if dtype.kind == "c" else dtype


@dataclass(frozen=True)
class FloatInfo:
    """The limits of a float dtype."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType

    @property
    def tiny(self) -> float:
        """NumPy's other name for `smallest_normal`."""
        return self.smallest_normal


@dataclass(frozen=True)
class IntegerInfo:
    """The limits of an integer dtype."""

    bits: int
    max: int
    min: int
    dtype: DType


@operation
def finfo(type: _DTypeLike | _TensorLike, /) -> FloatInfo:
    """The `bits`, `eps`, `max`, `min` and `smallest_normal` of a float dtype, or of complex parts.

    >>> bn.finfo(bn.float16).max, bn.finfo(bn.complex64).dtype
    (65504.0, burnish.float32)
    """
    dtype = real_dtype(_dtype_of(type))
    if dtype.kind != "f":
        reason = f"expected a float or complex dtype, got {dtype}; for integers use iinfo"
        raise DTypeError("", reason, {"got": dtype})
    fraction, exponent = _FORMATS[dtype.name]
    eps = 2.0**-fraction
    largest = math.ldexp(2 - eps, exponent)
    return FloatInfo(8 * dtype.itemsize, eps, largest, -largest, 2.0 ** (1 - exponent), dtype)


@operation
def iinfo(type: _DTypeLike | _TensorLike, /) -> IntegerInfo:
    """The `bits`, `max` and `min` of an integer dtype.

    >>> bn.iinfo(bn.int8).min, bn.iinfo(bn.uint8).max
    (-128, 255)
    """
    dtype = _dtype_of(type)
    if dtype.kind not in "iu":
        reason = f"expected an integer dtype, got {dtype}; for floats use finfo"
        raise DTypeError("", reason, {"got": dtype})
    bits = 8 * dtype.itemsize
    least = -(1 << bits - 1) if dtype.kind == "i" else 0
    return IntegerInfo(bits, least + (1 << bits) - 1, least, dtype)


@operation
def isdtype(dtype: _DTypeLike, kind: _Kind) -> bool:
    """Whether `dtype` is of a kind, is a given dtype, or matches any in a tuple of these.

    The kinds are "bool", "signed integer", "unsigned integer", "integral", "real floating",
    "complex floating" and "numeric".

    >>> bn.isdtype(bn.bfloat16, "real floating"), bn.isdtype(bn.int8, ("bool", bn.uint8))
    (True, False)
    """
    dtype = _core.as_dtype(dtype)

    def matches(one: DType | str) -> bool:
        if not isinstance(one, str):
            return dtype == _core.as_dtype(one)
        check_choice("kind", one, tuple(_KINDS))
        return dtype.kind in _KINDS[one]

    return True in [matches(one) for one in (kind if isinstance(kind, tuple) else (kind,))]


@operation
def can_cast(from_: _DTypeLike | _TensorLike, to: _DTypeLike, /) -> bool:
    """Whether a cast is safe by NumPy's rule: it keeps every value, or takes an integer to float64.

    >>> bn.can_cast(bn.int16, bn.float32), bn.can_cast(bn.int32, bn.float32)
    (True, False)
    """
    source, target = _dtype_of(from_), _core.as_dtype(to)
    if source.kind in "iu" and target.kind in "fc":
        return real_dtype(target).itemsize >= min(2 * source.itemsize, 8)
    return _core.result_type(source, target) == target


class NamespaceInfo:
    """The inspection namespace of the Array API standard."""

    def capabilities(self) -> dict[str, Any]:
        """What the standard leaves optional. Under `jit`, no shape may depend on values."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 32}

    def default_device(self) -> Device:
        """The device that new tensors go to."""
        return _core.default_device()

    def devices(self) -> list[Device]:
        """The usable devices, best first."""
        return _core.devices()

    @named("default_dtypes")
    def default_dtypes(self, *, device: _DeviceLike | None = None) -> dict[str, DType]:
        """The dtypes that Python's numbers and indices get. They are the same on every device."""
        if device is not None:
            _core.device_info(device)
        return {
            "real floating": _core.float32,
            "complex floating": _core.complex64,
            "integral": _core.int64,
            "indexing": _core.int64,
        }

    @named("dtypes")
    def dtypes(
        self, *, device: _DeviceLike | None = None, kind: _Kind | None = None
    ) -> dict[str, DType]:
        """The standard's dtypes that a device has, by name. `device_info` also lists the others."""
        device = _core.default_device() if device is None else device
        return {
            name: _core.as_dtype(name)
            for name in _STANDARD
            if _core.supports(device, name) and (kind is None or isdtype(name, kind))
        }


def __array_namespace_info__() -> NamespaceInfo:
    """The standard's way to ask for capabilities, devices and dtypes.

    >>> bn.__array_namespace_info__().default_dtypes()["real floating"]
    burnish.float32
    """
    return NamespaceInfo()
