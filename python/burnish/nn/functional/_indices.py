"""From integer indices to vectors."""

from __future__ import annotations

from typing import TYPE_CHECKING

from burnish import _core
from burnish._array.common import (
    cast,
    check_integers,
    check_rank,
    compiled,
    device_of,
    index_tensor,
    operation,
    tensor,
)
from burnish._base import _arguments
from burnish._core import Tensor
from burnish._errors import ArgumentError, TraceError

if TYPE_CHECKING:
    from burnish._core import _TensorLike

__all__ = ["embedding", "one_hot"]


def padding_row(op: str, padding_idx: int | None, rows: int) -> int | None:
    """Return `padding_idx`, which may count from the end, as a position among `rows`."""
    if padding_idx is None:
        return None
    row = _arguments.integer(op, "padding_idx", padding_idx)
    if not -rows <= row < rows:
        reason = f"padding_idx must be one of the {rows} rows, got {row}"
        raise ArgumentError(op, reason, {"padding_idx": row, "num_embeddings": rows})
    return row % rows


@operation
def embedding(input: _TensorLike, weight: _TensorLike, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` at the indices in `input`. The row `padding_idx` gets no gradient.

    An index that is negative or past the last row raises `IndexOutOfRange`.

    >>> nn.functional.embedding([1, 1, 0], [[1.0, 2.0], [3.0, 4.0]]).tolist()
    [[3.0, 4.0], [3.0, 4.0], [1.0, 2.0]]
    """
    if isinstance(input, Tensor) and isinstance(weight, Tensor):
        indices, table = input, weight
    else:
        device = device_of(input, weight)
        indices, table = index_tensor(input, device), tensor(weight, device)
    check_integers(indices, "indices")
    check_rank(table, 2, 2, name="a weight")
    if padding_idx is None:
        return _core.lookup("embedding", table, indices)
    padding = padding_row("embedding", padding_idx, table.shape[0])
    return _without_gradient(_core.lookup("embedding", table, indices), indices, padding)


@compiled
def _without_gradient(rows: Tensor, indices: Tensor, padding: int | None) -> Tensor:
    is_padding = cast(indices, _core.int64)[..., None] == padding
    return _core.where(is_padding, _core.stop_gradient(rows), rows)


@operation
def one_hot(tensor: _TensorLike, num_classes: int = -1) -> Tensor:
    """A new last axis of `num_classes` int64 values: 1 at each index, and 0 elsewhere.

    By default the largest index decides `num_classes`, which `jit` cannot trace.

    >>> nn.functional.one_hot([2, 0]).tolist()
    [[0, 0, 1], [1, 0, 0]]
    """
    count = _arguments.integer("one_hot", "num_classes", num_classes, low=-1)
    indices = index_tensor(tensor, None)
    check_integers(indices, "class indices")
    if count == -1:
        if indices.size == 0:
            raise ArgumentError("", "there is no index to count the classes by; give num_classes")
        if _core.is_traced(largest := indices.max()):
            raise TraceError("", "the shape would depend on traced values; give num_classes")
        count = max(largest.item(), 0) + 1
    return _one_hot(indices, count)


@compiled
def _one_hot(indices: Tensor, count: int) -> Tensor:
    classes = _core.arange(count, device=indices.device)
    # Looking each index up refuses those outside the classes.
    return (_core.lookup("one_hot", classes, indices)[..., None] == classes).astype(_core.int64)
