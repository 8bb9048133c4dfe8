"""Distinct elements, and membership. All but `isin` raise under `jit`: values decide the shapes."""

from __future__ import annotations

import functools
import math
import operator
from typing import TYPE_CHECKING, Any, NamedTuple

from burnish import _core
from burnish._array import exact
from burnish._array.common import (
    axis_index,
    cast,
    compiled,
    compiled_into,
    operation,
    promoted,
    tensor,
)
from burnish._array.statistics import extremes
from burnish._base._sizes import is_free
from burnish._core import Tensor

if TYPE_CHECKING:
    from burnish._core import _TensorLike

__all__ = ["isin", "unique", "unique_all", "unique_counts", "unique_inverse", "unique_values"]

# To compare with each of this many values is quicker than a search among them.
_FEW = 16
# From this many integers, it pays to look at their range.
_MANY = 512


class UniqueAll(NamedTuple):
    """What `unique_all` returns."""

    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    """What `unique_counts` returns."""

    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    """What `unique_inverse` returns."""

    values: Tensor
    inverse_indices: Tensor


@compiled_into(tuple)
def _runs(x: Tensor, equal_nan: bool) -> tuple[Tensor, Tensor]:
    """Return the order that sorts the first axis, and where each run of equal entries starts."""
    size = x.shape[0]
    keys = _core.stop_gradient(x).reshape(size, math.prod(x.shape[1:]))
    if keys.dtype.kind == "c":
        parts = [keys.real, keys.imag]
        # A number with NaN in either part is NaN, and sorts last.
        parts = [_core.where(_core.isnan(keys), math.nan, part) for part in parts]
        keys = _core.stack(parts, axis=-1).reshape(size, 2 * keys.shape[1])
    # Stable sorts from the last column to the first give the order of a dictionary.
    if size > 1 and keys.shape[1]:
        order = _core.argsort(keys[:, -1], 0, False)
        for column in reversed(range(keys.shape[1] - 1)):
            order = order[_core.argsort(keys[:, column][order], 0, False)]
    else:
        order = _core.arange(size, device=x.device)
    keys = keys[order]
    before = _core.concat([keys[:1], keys[:-1]])
    differs = keys != before
    if equal_nan:
        differs &= ~(_core.isnan(keys) & _core.isnan(before))
    return order, differs.any(1) | (_core.arange(size, device=x.device) == 0)


@compiled
def _taken(x: Tensor, order: Tensor, starts: Tensor) -> Tensor:
    return x[order[starts]]


@compiled
def _numbered(order: Tensor, is_start: Tensor) -> Tensor:
    numbers = _core.cumulative_sum(is_start, 0, None) - 1
    return _core.assign_at(numbers, order, numbers, False)


@compiled
def _lengths(starts: Tensor, size: int) -> Tensor:
    end = _core.full(min(size, 1), size, device=starts.device)
    return _core.concat([starts[1:], end]) - starts


class _Groups:
    """The entries of the first axis of `x`, sorted into runs of equal ones."""

    def __init__(self, x: Tensor, equal_nan: bool = False) -> None:
        self.x, self.size = x, x.shape[0]
        self.order, self.is_start = _runs(x, equal_nan)
        (self.starts,) = _core.nonzero(self.is_start)

    def indices(self) -> Tensor:
        return self.order[self.starts]

    def values(self) -> Tensor:
        return _taken(self.x, self.order, self.starts)

    def inverse(self) -> Tensor:
        return _numbered(self.order, self.is_start)

    def counts(self) -> Tensor:
        return _lengths(self.starts, self.size)


@compiled
def _tallied(x: Tensor, ends: Tensor, bins: int) -> Tensor:
    return _core.assign_at(_core.zeros(bins, _core.int64, device=x.device), _bin(x, ends), 1, True)


def _bin(x: Tensor, ends: Tensor) -> Tensor:
    return cast(x, _core.int64) - cast(ends[0], _core.int64)


@compiled
def _firsts(x: Tensor, ends: Tensor, tallies: Tensor) -> Tensor:
    # Of several writes to one bin the last stays, so they go backwards.
    places = _core.arange(x.size, device=x.device)
    return _core.assign_at(tallies, _bin(x[::-1], ends), places[::-1], False)


@compiled
def _ranks(x: Tensor, ends: Tensor, tallies: Tensor) -> Tensor:
    return (_core.cumulative_sum(tallies > 0, 0, None) - 1).take(_bin(x, ends))


class _Bins:
    """As `_Groups`, for a vector of integers in a range so narrow that counting beats sorting."""

    def __init__(self, x: Tensor, ends: Tensor, span: int) -> None:
        self.x, self.size, self.ends = x, x.size, ends
        # A power of two, so that few programs serve every range.
        self.tallies = _tallied(x, ends, 1 << span.bit_length())
        (self.used,) = _core.nonzero(self.tallies)

    def indices(self) -> Tensor:
        return _firsts(self.x, self.ends, self.tallies)[self.used]

    def values(self) -> Tensor:
        return self.used.astype(self.x.dtype) + self.ends[0]

    def inverse(self) -> Tensor:
        return _ranks(self.x, self.ends, self.tallies)

    def counts(self) -> Tensor:
        return self.tallies[self.used]


def _grouped(x: Tensor, equal_nan: bool = False) -> _Groups | _Bins:
    if x.dtype.kind in "iu" and not _core.in_transform() and x.ndim == 1 and x.size >= _MANY:
        least, greatest = (ends := extremes(x)).tolist()
        if greatest - least <= x.size:
            return _Bins(x, ends, greatest - least)
    return _Groups(x, equal_nan)


@operation
def unique_values(x: _TensorLike, /) -> Tensor:
    """The distinct elements, in order. Each NaN is distinct.

    >>> bn.unique_values([3, 1, 3]).tolist()
    [1, 3]
    """
    return _grouped(tensor(x).ravel()).values()


@operation
def unique_counts(x: _TensorLike, /) -> UniqueCounts:
    """The distinct `values`, in order, and their `counts`.

    >>> bn.unique_counts([3, 1, 3]).counts.tolist()
    [1, 2]
    """
    groups = _grouped(tensor(x).ravel())
    return UniqueCounts(groups.values(), groups.counts())


@operation
def unique_inverse(x: _TensorLike, /) -> UniqueInverse:
    """The distinct `values`, in order, and the `inverse_indices` that make `x` from them.

    >>> bn.unique_inverse([3, 1, 3]).inverse_indices.tolist()
    [1, 0, 1]
    """
    x = tensor(x)
    groups = _grouped(x.ravel())
    return UniqueInverse(groups.values(), groups.inverse().reshape(x.shape))


@operation
def unique_all(x: _TensorLike, /) -> UniqueAll:
    """The distinct `values`, their first flat `indices`, the `inverse_indices` and the `counts`.

    >>> bn.unique_all([3, 1, 3]).indices.tolist()
    [1, 0]
    """
    x = tensor(x)
    groups = _grouped(x.ravel())
    inverse = groups.inverse().reshape(x.shape)
    return UniqueAll(groups.values(), groups.indices(), inverse, groups.counts())


@operation
def unique(
    x: _TensorLike,
    /,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
) -> Any:
    """The distinct elements, or slices along `axis`, in order. Each flag adds a result to a tuple.

    As in NumPy, NaN elements count as one by default, and slices that hold NaN are distinct.

    >>> [part.tolist() for part in bn.unique([3, 1, 3], return_counts=True)]
    [[1, 3], [1, 2]]
    """
    x = tensor(x)
    entries = x.ravel() if axis is None else _core.moveaxis(x, axis_index(axis, x.ndim), 0)
    groups = _grouped(entries, equal_nan and entries.ndim == 1)
    results = [_core.moveaxis(groups.values(), 0, axis) if axis else groups.values()]
    if return_index:
        results.append(groups.indices())
    if return_inverse:
        results.append(groups.inverse().reshape(x.shape if axis is None else groups.size))
    if return_counts:
        results.append(groups.counts())
    return results[0] if len(results) == 1 else tuple(results)


@compiled
def isin(x1: _TensorLike, x2: _TensorLike, /, *, invert: bool = False) -> Tensor:
    """Where an element of `x1` equals any of `x2`, or with `invert` none. Dtypes may differ.

    >>> bn.isin([1, 2, 3], [3, 1]).tolist()
    [True, False, True]
    """
    x1, x2 = exact.operands(x1, x2)
    if x1.dtype.kind == "c" and x2.dtype.kind in "iu":
        found = isin(x1.real, x2) & (x1.imag == 0)
    elif x2.dtype.kind == "c" and x1.dtype.kind in "iu":
        found = isin(x1, _core.where(x2.imag == 0, x2.real, math.nan))
    elif exact.promotes_exactly(x1.dtype, x2.dtype):
        found = _is_among(*promoted(x1, x2.ravel()))
    else:
        near, is_below, is_above = exact.nearest(x1, x2.dtype)
        found = _is_among(near, x2.ravel()) & ~(is_below | is_above)
    return ~found if invert else found


def _is_among(x1: Tensor, x2: Tensor) -> Tensor:
    if x2.size == 0:
        return _core.full(x1.shape, False, device=x1.device)
    if not is_free(x2.size) and x2.size <= _FEW:
        return functools.reduce(operator.or_, (x1 == each for each in x2))
    if x1.dtype.kind == "c":
        # Complex numbers have no order to search by, but the numbers of their groups do.
        numbers = _numbered(*_runs(_core.concat([x1.ravel(), x2]), False))
        x1, x2 = numbers[: x1.size].reshape(x1.shape), numbers[x1.size :]
    x2 = _core.sort(x2, 0, False)
    nearest = x2.take(_core.searchsorted(x2[:-1], x1, False))
    return nearest == x1
