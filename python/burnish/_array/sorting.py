"""Sorting and searching. Every sort is stable, and takes NaN as the greatest value."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NamedTuple

from burnish import _core
from burnish._array import exact
from burnish._array.common import (
    axis_index,
    cast,
    check_choice,
    check_rank,
    compiled,
    compiled_into,
    device_of,
    index_tensor,
    natural,
    operation,
    tensor,
)
from burnish._core import Tensor
from burnish._errors import ShapeError

if TYPE_CHECKING:
    from burnish._core import _Ints, _TensorLike

__all__ = ["argsort", "argwhere", "count_nonzero", "nonzero", "searchsorted", "sort", "topk"]


class TopK(NamedTuple):
    """What `topk` returns."""

    values: Tensor
    indices: Tensor


def _to_sort(x: _TensorLike, axis: int | None, kind: str | None) -> tuple[Tensor, int]:
    if kind is not None:
        check_choice("kind", kind, ("stable", "quicksort", "mergesort", "heapsort"))
    return (tensor(x).ravel(), 0) if axis is None else (tensor(x), axis)


@compiled
def sort(
    x: _TensorLike,
    /,
    axis: int | None = -1,
    *,
    descending: bool = False,
    stable: bool = True,
    kind: str | None = None,
) -> Tensor:
    """`x` in order along `axis`, with NaN as the greatest. `axis=None` flattens it first.

    The sort is stable whatever `stable` and NumPy's `kind` say.

    >>> bn.sort([1, np.nan, 2, 0]).tolist()
    [0.0, 1.0, 2.0, nan]
    """
    return _core.sort(*_to_sort(x, axis, kind), bool(descending))


@compiled
def argsort(
    x: _TensorLike,
    /,
    axis: int | None = -1,
    *,
    descending: bool = False,
    stable: bool = True,
    kind: str | None = None,
) -> Tensor:
    """The indices that `sort` takes its elements from. Equal ones always keep their order.

    >>> bn.argsort([5, 9, 5], descending=True).tolist()
    [1, 0, 2]
    """
    return _core.argsort(*_to_sort(x, axis, kind), bool(descending))


@compiled_into(TopK._make)
def topk(x: _TensorLike, /, k: int, axis: int = -1, *, largest: bool = True) -> TopK:
    """The `values` and `indices` of the `k` largest, or smallest, elements along `axis`, in order.

    Of equal elements the first comes first, and NaN is the largest.

    >>> values, indices = bn.topk([1, 9, 5], 2)
    >>> values.tolist(), indices.tolist()
    ([9, 5], [1, 2])
    """
    x, k = tensor(x), natural("k", k)
    axis = axis_index(axis, x.ndim)
    if k > x.shape[axis]:
        reason = f"k must be at most {x.shape[axis]}, the size of axis {axis}, got {k}"
        raise ShapeError("", reason, {"k": k, "shape": x.shape})
    # The compiler selects in place of sorting if only the start of the last axis is read.
    first = _core.argsort(_core.moveaxis(x, axis, -1), -1, bool(largest))[..., :k]
    indices = _core.moveaxis(first, -1, axis)
    return TopK(_core.take_along_axis(x, indices, axis), indices)


@compiled
def searchsorted(
    x1: _TensorLike,
    x2: _TensorLike,
    /,
    side: Literal["left", "right"] = "left",
    sorter: _TensorLike | None = None,
) -> Tensor:
    """Where each of `x2` would go in the ascending vector `x1`: before its equals, or after them.

    `sorter` gives the indices that put `x1` in order, if it is not. Integers and floats are
    compared exactly, whatever their dtypes.

    >>> bn.searchsorted([1, 2, 2, 4], [2, 3]).tolist()
    [1, 3]
    """
    check_choice("side", side, ("left", "right"))
    device = device_of(x1, x2, sorter)
    x1, x2 = (x.to(device or x.device) for x in exact.operands(x1, x2))
    check_rank(x1, 1, 1, "sorted values")
    if sorter is not None:
        sorter = index_tensor(sorter, x1.device)
        if sorter.shape != x1.shape:
            reason = f"expected a sorter of shape {x1.shape}, got {sorter.shape}"
            raise ShapeError("", reason, {"shape": x1.shape, "sorter": sorter.shape})
        x1 = _core.lookup("searchsorted", x1, sorter)
    if exact.promotes_exactly(x1.dtype, x2.dtype):
        return _core.searchsorted(x1, x2, side == "right")
    near, is_below, is_above = exact.nearest(x2, x1.dtype)
    before, after = (_core.searchsorted(x1, near, right) for right in (False, True))
    return _core.where(~is_below if side == "right" else is_above, after, before)


@operation
def nonzero(x: _TensorLike, /) -> tuple[Tensor, ...]:
    """For each axis, the indices of the elements that are not zero. It raises under `jit`.

    >>> [indices.tolist() for indices in bn.nonzero([[0, 5], [7, 0]])]
    [[0, 1], [1, 0]]
    """
    x = tensor(x)
    check_rank(x, 1)
    return tuple(_core.nonzero(x))


@compiled
def _as_columns(vectors: list[Tensor]) -> Tensor:
    return _core.stack(vectors, axis=1)


@operation
def argwhere(x: _TensorLike, /) -> Tensor:
    """A row of indices for each element that is not zero. It raises under `jit`.

    >>> bn.argwhere([[0, 5], [7, 0]]).tolist()
    [[0, 1], [1, 0]]
    """
    x = tensor(x)
    return _as_columns(_core.nonzero(x)) if x.ndim else argwhere(x[None])[:, :0]


@compiled
def count_nonzero(
    x: _TensorLike, /, axis: _Ints | None = None, *, keepdims: bool = False
) -> Tensor:
    """How many elements are not zero.

    >>> bn.count_nonzero([[0, 5], [7, 1]], axis=1).tolist()
    [1, 2]
    """
    return cast(tensor(x), _core.bool).sum(axis, keepdims=keepdims)
