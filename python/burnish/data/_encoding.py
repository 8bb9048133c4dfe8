"""Turning labels and sequences into rectangular tensors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from burnish import _core
from burnish._array.common import NUMBERS, check_choice, device_of, operation
from burnish._base import _arguments
from burnish._core import Tensor
from burnish._errors import ArgumentError, DTypeError, IndexOutOfRange, ShapeError
from burnish.data import _frames
from burnish.data._arrays import Array, as_array

if TYPE_CHECKING:
    from burnish._core import _DTypeLike

__all__ = ["one_hot", "pad_sequence"]


@operation
def one_hot(
    labels: Any, num_classes: int | None = None, *, dtype: _DTypeLike | None = None
) -> Tensor:
    """Give integer labels a new last axis that is 1 at the label and 0 elsewhere, as float32.

    Without `num_classes`, a categorical series gets a column for each of its categories. For other
    labels it is the largest plus one, which `jit` cannot know. A label outside the classes raises.

    >>> bn.data.one_hot([2, 0]).tolist()
    [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """
    array = as_array("", "labels", labels)
    if num_classes is None and (categories := _frames.categories(labels)):
        num_classes = len(categories)
        if not isinstance(categories[0], str):
            order = np.argsort(categories)
            array = order[np.searchsorted(categories, array, sorter=order)]
    if array.dtype.kind not in "biu" and array.size:
        reason = f"expected integer labels, got {array.dtype.name}; convert them with astype"
        raise DTypeError("", reason, {"dtype": array.dtype})
    indices = _core.asarray(array, _core.int64)
    if num_classes is None and array.dtype.kind == "b":
        num_classes = 2
    if num_classes is None:
        if not indices.size or (isinstance(array, Tensor) and _core.is_tracing()):
            why = "traced labels" if indices.size else "empty labels"
            raise ArgumentError("", f"cannot count the classes of {why}; pass num_classes")
        num_classes = max(int(array.max()) + 1, 1)
    count = _arguments.integer("one_hot", "num_classes", num_classes, low=1)
    if isinstance(array, np.ndarray) and (outside := array[(array < 0) | (array >= count)]).size:
        reason = f"expected labels from 0 to {count - 1}, got {outside[0]}"
        raise IndexOutOfRange("", reason, {"index": int(outside[0]), "size": count})
    classes = _core.arange(count, device=indices.device)
    # Looking a label up checks it without waiting for the device.
    hot = _core.lookup("one_hot", classes, indices)[..., None] == classes
    return hot.astype(_core.float32 if dtype is None else dtype)


@operation
def pad_sequence(
    sequences: Iterable[Any],
    batch_first: bool = False,
    padding_value: float = 0,
    padding_side: Literal["right", "left"] = "right",
    *,
    length: int | None = None,
) -> Tensor:
    """Stack sequences of shape (steps, ...) as (length, batch, ...), or (batch, length, ...).

    `length` defaults to the longest; a fixed one spares a compiled step from retracing. As in
    `Loader`, float64 becomes float32 unless it comes in tensors.

    >>> bn.data.pad_sequence([[1, 2, 3], [4]], batch_first=True).tolist()
    [[1, 2, 3], [4, 0, 0]]
    """
    check_choice("padding_side", padding_side, ("right", "left"))
    if not isinstance(batch_first, bool):
        raise TypeError(f"pad_sequence: batch_first must be a bool, got {batch_first!r}")
    if not isinstance(padding_value, NUMBERS):
        raise TypeError(f"pad_sequence: padding_value must be a number, got {padding_value!r}")
    items = _frames.to_list(sequences) if _frames.is_series(sequences) else list(sequences)
    arrays = [as_array("", f"sequences[{i}]", item) for i, item in enumerate(items)]
    steps = _concatenated(arrays, items)
    lengths = np.array([len(array) for array in arrays])
    longest = int(lengths.max())
    length = longest if length is None else _arguments.integer("pad_sequence", "length", length)
    if length < longest:
        raise ShapeError(
            "",
            f"sequences[{lengths.argmax()}] has {longest} steps, more than length={length}; "
            "cut it first, or raise length",
            {"length": length, "longest": longest},
        )

    # One gather from all the steps, whose extra last row is the padding.
    table = _core.concat([steps, _padding(padding_value, steps)])
    bounds = _core.asarray(np.stack([lengths.cumsum() - lengths, lengths]), device=steps.device)
    starts, counts = bounds[..., None] if batch_first else bounds
    place = _core.arange(length, device=steps.device)
    place = place if batch_first else place[:, None]
    if padding_side == "left":
        place = place - (length - counts)
    return table[_core.where((place >= 0) & (place < counts), starts + place, len(steps))]


def _concatenated(arrays: list[Array], items: list[Any]) -> Tensor:
    """Return the steps of all the sequences, end to end."""
    if not arrays:
        raise ArgumentError("", "expected at least one sequence, got none")
    # An empty list has neither a dtype nor further axes.
    typed = {i: a for i, a in enumerate(arrays) if a.size or not isinstance(items[i], list | tuple)}
    typed = typed or {0: arrays[0]}
    first, like = next(iter(typed.items()))
    for i, array in typed.items():
        if not array.ndim:
            reason = f"sequences[{i}] must have an axis of steps, got a scalar; pass a list of them"
            raise ShapeError("", reason)
        if array.shape[1:] != like.shape[1:]:
            raise ShapeError(
                "",
                f"only the first axis may differ, but sequences[{first}] has shape {like.shape} "
                f"and sequences[{i}] has shape {array.shape}",
                {"shapes": [like.shape, array.shape]},
            )
    device = device_of(*typed.values())
    if device is None:
        return _from_host(np.concatenate(list(typed.values())), None)
    return _core.concat([_from_host(a, device) for a in typed.values()])


def _from_host(array: Array, device: _core.Device | None) -> Tensor:
    if isinstance(array, Tensor):
        return array
    return _core.asarray(array, _core.float32 if array.dtype == np.float64 else None, device=device)


def _padding(value: float, steps: Tensor) -> Tensor:
    kind = steps.dtype.kind
    if (kind in "iu" and value % 1 != 0) or (kind == "b" and value not in (0, 1)):
        reason = f"cannot pad {steps.dtype.name} with {value}; convert the sequences first"
        raise DTypeError("", reason, {"dtype": steps.dtype, "padding_value": value})
    return _core.full((1, *steps.shape[1:]), value, steps.dtype, device=steps.device)
