"""Tensors as the Open Inference Protocol writes them: its datatypes, and `data` in JSON."""

import itertools
import math
from typing import Any

import numpy as np

from burnish import _core
from burnish._core import DType, Tensor
from burnish.serve._refusal import Refusal, quoted

DATATYPES = {
    _core.bool: "BOOL",
    _core.int8: "INT8",
    _core.int16: "INT16",
    _core.int32: "INT32",
    _core.int64: "INT64",
    _core.uint8: "UINT8",
    _core.uint16: "UINT16",
    _core.uint32: "UINT32",
    _core.uint64: "UINT64",
    _core.float16: "FP16",
    _core.bfloat16: "BF16",
    _core.float32: "FP32",
    _core.float64: "FP64",
}

# JSON has no such numbers. As strings they get past any parser, and Python, NumPy and JavaScript
# all turn them into floats.
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")


def from_json(where: str, data: object, dtype: DType, shape: list[int]) -> Tensor:
    """Read `data`, which is flat or nested as `shape` is. No value is truncated or wrapped."""
    values = _flattened(where, data, shape)
    if dtype.kind == "f":
        vector = _floats(where, values, dtype)
    else:
        kind, expected = (bool, "true or false") if dtype.kind == "b" else (int, "integers")
        if set(map(type, values)) - {kind}:
            bad = next(value for value in values if type(value) is not kind)
            raise Refusal(f"{where}: expected {expected} for {DATATYPES[dtype]}, got {quoted(bad)}")
        try:
            vector = _core.asarray(np.array(values, dtype.name), device="cpu")
        except OverflowError:
            limits = np.iinfo(dtype.name)
            bad = next(value for value in values if not limits.min <= value <= limits.max)
            expected = f"integers from {limits.min} to {limits.max} for {DATATYPES[dtype]}"
            raise Refusal(f"{where}: expected {expected}, got {quoted(bad)}") from None
    return vector.reshape(shape)


def to_json(x: Tensor) -> list[Any]:
    """Return the elements in row-major order, as values that strict JSON can hold."""
    values: list[Any] = x.reshape(-1).tolist()
    if x.dtype.kind == "f" and not all(map(math.isfinite, values)):
        nan, above, below = _NOT_FINITE
        return [nan if v != v else {math.inf: above, -math.inf: below}.get(v, v) for v in values]
    return values


def _flattened(where: str, data: object, shape: list[int]) -> list[Any]:
    if not isinstance(data, list):
        raise Refusal(f"{where}: expected data to be a list, got {quoted(data)}")
    if len(shape) > 1 and data and isinstance(data[0], list):
        level = [data]
        for size in shape:
            if not all(isinstance(item, list) and len(item) == size for item in level):
                raise Refusal(f"{where}: expected data to be flat, or nested as the shape {shape}")
            level = list(itertools.chain.from_iterable(level))
        return level
    if len(data) != (count := math.prod(shape)):
        raise Refusal(f"{where}: expected {count} values for the shape {shape}, got {len(data)}")
    return data


def _floats(where: str, values: list[Any], dtype: DType) -> Tensor:
    named = 0
    if set(map(type, values)) - {int, float}:
        for value in values:
            if value in _NOT_FINITE:
                named += 1
            elif type(value) not in (int, float):
                expected = f"numbers for {DATATYPES[dtype]}"
                raise Refusal(f"{where}: expected {expected}, got {quoted(value)}")
    too_large = (
        f'{where}: a number is too large for {DATATYPES[dtype]}; for infinity, send "Infinity"'
    )
    try:
        vector = _core.asarray(np.array(values, np.float64), device="cpu").astype(dtype)
    except OverflowError:
        raise Refusal(too_large) from None
    if np.count_nonzero(np.asarray(_core.isfinite(vector))) + named != len(values):
        raise Refusal(too_large)
    return vector
