"""Samples and checksums of an array that may be larger than memory."""

import mmap
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from burnish import _core
from burnish._core import Tensor
from burnish.data._arrays import Array

# The values that are read at once.
_VALUES = 2**20
# An array with more values, which is not in memory, is told by so many of its rows.
_MOST_MAPPED, _ROWS = 2**30, 4096


def spread(array: Array, rows: int, values: int) -> npt.NDArray[Any]:
    """Return about so many rows from all over an array, and about so many values of each."""
    taken = array[:: max(len(array) // rows, 1)]
    taken = taken.reshape(len(taken), -1)
    taken = taken[:, :: max(taken.shape[1] // values, 1)]
    if isinstance(taken, Tensor):
        taken = _core.stop_gradient(taken).to("cpu")
        taken = taken.astype(_core.float32) if taken.dtype == _core.bfloat16 else taken
    return np.asarray(taken)


def digest(array: Array) -> str:
    """Return the shape and a checksum of the values, as a model would get them."""
    total, parts = 0, _parts(array if array.ndim else array.reshape(1)) if array.size else ()
    for part in parts:
        kind = part.dtype.kind
        dtype: type = np.int64 if kind in "biu" else np.complex64 if kind == "c" else np.float32
        # Pixels would take eight times as long.
        if dtype is np.int64 and array.size > _VALUES and part.min() >= 0 and part.max() < 256:
            dtype = np.uint8
        with np.errstate(over="ignore"):
            total = zlib.crc32(np.ascontiguousarray(part, dtype).data, total)
    return f"{tuple(array.shape)} with checksum {total:08x}"


def _parts(array: Array) -> Iterator[npt.NDArray[Any]]:
    if array.size > _MOST_MAPPED and not _is_in_memory(array):
        yield spread(array, _ROWS, _ROWS)
        return
    rows = max(_VALUES * len(array) // array.size, 1)
    for start in range(0, len(array), rows):
        yield spread(array[start : start + rows], rows, array.size)


def _is_in_memory(array: Array) -> bool:
    """False for a mapped file, and for a view that repeats its values."""
    owner: Any = array
    while getattr(owner, "base", None) is not None:
        owner = owner.base
    return not isinstance(owner, mmap.mmap) and getattr(owner, "size", 0) >= array.size
