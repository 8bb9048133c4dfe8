"""Stacking samples into a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from burnish import _core
from burnish._core import Tensor
from burnish._errors import ArgumentError, ShapeError
from burnish._trees import _names
from burnish.data._arrays import as_array


def collate(samples: Sequence[Any], path: str = "sample") -> Any:
    """Stack samples on a new first axis. Tuples and dicts go field by field; strings are listed."""
    first = samples[0]
    fields = _fields(first)
    for sample in samples:
        if _fields(sample) != fields:
            raise ArgumentError(
                "Loader",
                f"{path} is {fields or 'an array'} in one row and {_fields(sample) or 'an array'} "
                "in another; make them alike, or pass a collate_fn",
            )
    if isinstance(first, str):
        return list(samples)
    if isinstance(first, Mapping):
        return {key: collate([s[key] for s in samples], _names.join(path, key)) for key in first}
    if isinstance(first, tuple):
        items = [collate([s[i] for s in samples], _names.join(path, i)) for i in range(len(first))]
        return first._make(items) if hasattr(first, "_make") else tuple(items)

    arrays = [as_array("Loader", path, sample) for sample in samples]
    for array in arrays:
        if array.shape != arrays[0].shape:
            raise ShapeError(
                "Loader",
                f"cannot stack {path}, which has shapes {arrays[0].shape} and {array.shape}; pad "
                "in a collate_fn, or, if these are whole arrays, give the Loader a tuple of them",
                {"shapes": [arrays[0].shape, array.shape]},
            )
    return _core.stack(arrays) if isinstance(arrays[0], Tensor) else np.stack(arrays)


def _fields(sample: object) -> str | None:
    """Describe a sample's outer structure, for comparison and for messages."""
    if isinstance(sample, Mapping):
        return f"a dict with keys {sorted(sample, key=str)}"
    if isinstance(sample, tuple):
        return f"a tuple of {len(sample)}"
    return "a string" if isinstance(sample, str) else None
