"""Reading what users call data: arrays, tensors, lists, frames and series, alone or in a tuple."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from burnish._core import Tensor
from burnish._errors import ArgumentError, DTypeError, ShapeError
from burnish.data import _frames

Array = Tensor | npt.NDArray[Any]
Rows = npt.NDArray[np.int64]


def as_array(op: str, what: str, value: object) -> Array:
    """Return a tensor as it is, and anything else as a numeric array, uncopied where possible."""
    if isinstance(value, Tensor):
        return value
    if type(value) is not np.ndarray and (_frames.is_frame(value) or _frames.is_series(value)):
        return _frames.to_array(op, what, value)
    if isinstance(value, np.ma.MaskedArray) and np.any(value.mask):
        raise DTypeError(op, f"{what} has masked values; replace them with its `filled` method")
    _refuse_sparse(op, what, value)
    try:
        array = np.asarray(value)
    except ValueError as error:
        reason = f"{what} has rows of unequal shapes; pad them with bn.data.pad_sequence"
        raise ShapeError(op, reason) from error
    if array.dtype.kind == "O":
        # As `frame.to_numpy()` gives for columns of bools and floats.
        return _frames.from_object_array(op, what, array)
    if array.dtype.kind not in "biufc" and array.dtype.name != "bfloat16":
        raise DTypeError(
            op,
            f"{what} must hold real numbers, got dtype {array.dtype}; encode it first",
            {"dtype": array.dtype},
        )
    return array


def _refuse_sparse(op: str, what: str, value: object) -> None:
    if hasattr(type(value), "toarray"):
        raise DTypeError(op, f"{what} is a sparse matrix; make it dense with its `toarray` method")


def is_dataset(data: object) -> bool:
    """Tell whether `data` gives samples by position."""
    indexable = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    return indexable and not isinstance(data, Mapping | str | bytes)


def parts(data: object) -> dict[str, Any]:
    """Return the items of a tuple, or else `data` alone, by the names that messages use."""
    if isinstance(data, tuple):
        return {f"data[{position}]": item for position, item in enumerate(data)}
    return {"data": data}


def refuse_nesting(op: str, data: object) -> None:
    """Refuse `((a, b), y)`, whose inner tuple would be read as two rows."""
    for what, item in parts(data).items():
        if isinstance(item, tuple) and any(getattr(each, "shape", ()) for each in item):
            reason = f"{what} is a tuple of arrays; put them side by side, as in (a, b, y)"
            raise ShapeError(op, reason)


def count_rows(op: str, named: dict[str, Any]) -> int:
    """Return the length that the arrays share, which is not 0."""
    if not named:
        raise ArgumentError(op, "expected at least one array, got an empty tuple")
    for what, item in named.items():
        _refuse_sparse(op, what, item)
        if not is_dataset(item) or getattr(item, "ndim", 1) == 0:
            found = "a scalar" if np.ndim(item) == 0 else type(item).__name__
            raise ShapeError(
                op,
                f"{what} must have an axis of rows, got {found}; "
                "a tuple holds whole arrays, and a list holds samples",
            )
    lengths = [len(item) for item in named.values()]
    if len(set(lengths)) > 1:
        reason = f"{' and '.join(named)} must be equally long, got {lengths}"
        raise ShapeError(op, reason, {"lengths": lengths})
    if not lengths[0]:
        raise ShapeError(
            op, "expected at least one row, but the data is empty", {"lengths": lengths}
        )
    return lengths[0]
