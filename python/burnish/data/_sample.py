"""A bounded sample of an array that may be larger than memory, by which to tell it from another."""

import zlib
from typing import Any

import numpy as np
import numpy.typing as npt

from burnish import _core
from burnish._core import Tensor
from burnish.data._arrays import Array

# An array with no more values than this is read whole. Of a larger one, so many rows at most.
_VALUES, _ROWS, _FEWEST_ROWS = 2**20, 4096, 64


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
    total = 0
    if array.size:
        matrix = array if array.ndim else array.reshape(1)
        rows = len(matrix)
        if array.size > _VALUES:
            rows = min(max(_VALUES * rows // array.size, _FEWEST_ROWS), _ROWS)
        sample = spread(matrix, rows, _VALUES // rows)
        kind = sample.dtype.kind
        dtype = np.int64 if kind in "biu" else np.complex64 if kind == "c" else np.float32
        with np.errstate(over="ignore"):
            total = zlib.crc32(sample.astype(dtype).tobytes())
    return f"{tuple(array.shape)} with checksum {total:08x}"
