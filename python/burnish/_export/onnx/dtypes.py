"""Dtypes by name, and the arrays that hold them. NumPy has no bfloat16, so that is kept as bits."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

HALVES = ("float16", "bfloat16")

# ONNX's TensorProto.DataType.
CODES = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "uint16": 4,
    "int16": 5,
    "int32": 6,
    "int64": 7,
    "bool": 9,
    "float16": 10,
    "float64": 11,
    "uint32": 12,
    "uint64": 13,
    "bfloat16": 16,
}


def is_float(dtype: str) -> bool:
    return "float" in dtype


def is_signed(dtype: str) -> bool:
    return dtype.startswith("int")


def storage(dtype: str) -> np.dtype[Any]:
    return np.dtype("uint16" if dtype == "bfloat16" else dtype)


def width(dtype: str) -> int:
    """Return its size in bits."""
    return 8 * storage(dtype).itemsize


def widened(dtype: str) -> str:
    return "float32" if dtype in HALVES else dtype


def stored(values: Any, dtype: str) -> Array:
    """Return an array of `dtype` with the nearest to each of `values`."""
    with np.errstate(all="ignore"):
        if dtype != "bfloat16":
            return np.asarray(values, dtype)
        single = np.asarray(values, np.float32)
        bits = single.view(np.uint32)
        rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
        return np.where(np.isnan(single), 0x7FC0, rounded).astype(np.uint16)


def numbers(array: Array, dtype: str) -> Array:
    """Undo `stored`."""
    if dtype != "bfloat16":
        return array
    return np.asarray(array.astype(np.uint32) << 16).view(np.float32)
