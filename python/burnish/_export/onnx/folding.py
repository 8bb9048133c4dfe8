"""Working out operators whose inputs are all known. What is left, a runtime folds as it loads."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from burnish._export.onnx import dtypes
from burnish._export.onnx.dtypes import Array
from burnish._export.onnx.shapes import Shape

if TYPE_CHECKING:
    from burnish._export.onnx.builder import Value

# A result of up to this many elements is stored whatever it came from.
SMALL = 1 << 13

# Each of these is exact or correctly rounded, so no result depends on who works it out.
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Equal": np.equal,
    "Floor": np.floor,
    "IsNaN": np.isnan,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Where": np.where,
    "Xor": np.logical_xor,
}


def fold(
    op: str, inputs: Sequence[Value], dtype: str, shape: Shape, attributes: dict[str, Any]
) -> Array | None:
    """Return the operator's result, if that is known and takes no more room than its inputs."""
    arrays = [x.array for x in inputs if x.array is not None]
    sizes = tuple(size for size in shape if isinstance(size, int))
    if len(arrays) < len(inputs) or len(sizes) < len(shape):
        return None
    count, room = math.prod(sizes), max(array.nbytes for array in arrays)
    if count > SMALL and count * dtypes.storage(dtype).itemsize > room:
        return None
    with np.errstate(all="ignore"):
        if op == "Cast":
            values = dtypes.numbers(arrays[0], inputs[0].dtype)
            return dtypes.stored(values, dtype)
        result = _result(op, arrays, sizes, attributes)
    return None if result is None else np.asarray(result)


def _result(op: str, arrays: list[Array], shape: tuple[int, ...], keys: dict[str, Any]) -> Any:
    x, *rest = arrays
    match op:
        case "Div" if x.dtype.kind == "f":
            return x / rest[0]
        case "Reshape":
            return x.reshape(shape)
        case "Expand":
            return np.broadcast_to(x, shape)
        case "Transpose":
            return x.transpose(keys["perm"])
        case "Concat":
            return np.concatenate(arrays, keys["axis"])
        case "Range":
            return np.arange(*map(int, arrays), dtype=np.int64)
        case "ReduceMax" if x.dtype.kind != "f":
            return x.max(tuple(rest[0]), keepdims=True)
        case "Slice":
            spans = zip(*(array.tolist() for array in rest), strict=True)
            return functools.reduce(_sliced, spans, x)
        # A bad index is left to fail when the model runs, since its branch may never be taken.
        case "Gather" if ((-(size := x.shape[keys["axis"]]) <= rest[0]) & (rest[0] < size)).all():
            return x.take(rest[0], keys["axis"])
    return _ELEMENTWISE[op](*arrays) if op in _ELEMENTWISE else None


def _sliced(x: Array, span: tuple[int, ...]) -> Array:
    start, end, axis, step = span
    return x[(slice(None),) * axis + (slice(start, end, step),)]
