"""Broadcasting, joining, splitting and repeating."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, overload

from burnish import _core
from burnish._array.common import (
    along,
    axis_index,
    check_integers,
    check_rank,
    compiled,
    compiled_into,
    device_of,
    index_tensor,
    integers,
    natural,
    operation,
    resized,
    tensor,
    tensors,
)
from burnish._array.statistics import extremes
from burnish._base._sizes import is_always, larger, smaller, stretches
from burnish._core import Tensor
from burnish._errors import OutOfMemory, ShapeError

if TYPE_CHECKING:
    from burnish._core import _Ints, _TensorLike

__all__ = [
    "array_split",
    "atleast_1d",
    "atleast_2d",
    "broadcast_arrays",
    "broadcast_shapes",
    "hstack",
    "ravel",
    "repeat",
    "roll",
    "split",
    "tile",
    "transpose",
    "unstack",
    "vstack",
]

# More handles than this would not fit in memory, and would take minutes to find that out.
_MOST_PARTS = 1 << 28


@operation
def broadcast_shapes(*shapes: _Ints) -> tuple[int, ...]:
    """The shape that tensors of these shapes broadcast to.

    >>> bn.broadcast_shapes((2, 1), (3,))
    (2, 3)
    """
    given = [integers(shape) for shape in shapes]
    common = []
    for sizes in itertools.zip_longest(*map(reversed, given), fillvalue=1):
        full = 1
        for size in sizes:
            if size < 0:
                raise ShapeError("", f"sizes must be at least 0, got {size}", {"shapes": given})
            if is_always(full, 1):
                full = size
            elif not stretches(size, full):
                if full != 1:
                    reason = f"shapes {' and '.join(map(str, given))} cannot be broadcast together"
                    pair = f"sizes {min(size, full)} and {max(size, full)} differ"
                    raise ShapeError("", f"{reason}: {pair}", {"shapes": given})
                full = size
        common.append(full)
    return tuple(reversed(common))


@compiled_into(list)
def broadcast_arrays(*arrays: _TensorLike) -> list[Tensor]:
    """The tensors broadcast to one shape, with no copy.

    >>> [x.tolist() for x in bn.broadcast_arrays([1, 2], 7)]
    [[1, 2], [7, 7]]
    """
    given = tensors(*arrays)
    shape = broadcast_shapes(*(x.shape for x in given))
    return [_core.broadcast_to(x, shape) for x in given]


@operation
def ravel(x: _TensorLike, /) -> Tensor:
    """The elements as a vector, in row-major order.

    >>> bn.ravel([[1, 2], [3, 4]]).tolist()
    [1, 2, 3, 4]
    """
    return tensor(x).ravel()


@operation
def transpose(x: _TensorLike, /, axes: _Ints | None = None) -> Tensor:
    """The axes in the order `axes`, or in reverse. To swap two, use `swapaxes`.

    >>> bn.transpose(bn.zeros((2, 3, 4))).shape
    (4, 3, 2)
    """
    return tensor(x).T if axes is None else _core.permute_dims(x, axes)


def _at_least(x: Tensor, ndim: int) -> Tensor:
    missing = ndim - x.ndim
    return x[(None,) * missing] if missing > 0 else x.copy()


def _each_at_least(arrays: tuple[_TensorLike, ...], ndim: int) -> Tensor | tuple[Tensor, ...]:
    if len(arrays) == 1:
        return _at_least(tensor(arrays[0]), ndim)
    return tuple(_at_least(tensor(x), ndim) for x in arrays)


@overload
def atleast_1d(x: _TensorLike, /) -> Tensor: ...
@overload
def atleast_1d(*arrays: _TensorLike) -> Tensor | tuple[Tensor, ...]: ...
@operation
def atleast_1d(*arrays: _TensorLike) -> Tensor | tuple[Tensor, ...]:
    """A scalar as a vector, and any other tensor as it is. Several arguments give a tuple.

    >>> bn.atleast_1d(3).shape
    (1,)
    """
    return _each_at_least(arrays, 1)


@overload
def atleast_2d(x: _TensorLike, /) -> Tensor: ...
@overload
def atleast_2d(*arrays: _TensorLike) -> Tensor | tuple[Tensor, ...]: ...
@operation
def atleast_2d(*arrays: _TensorLike) -> Tensor | tuple[Tensor, ...]:
    """A scalar or vector as a row, and any other tensor as it is. Several arguments give a tuple.

    >>> bn.atleast_2d([1, 2]).shape
    (1, 2)
    """
    return _each_at_least(arrays, 2)


@compiled
def hstack(arrays: Sequence[_TensorLike], /) -> Tensor:
    """Tensors joined along their second axis, or vectors end to end.

    >>> bn.hstack([[1, 2], [3]]).tolist()
    [1, 2, 3]
    """
    parts = [_at_least(x, 1) for x in tensors(*arrays)]
    return _core.concat(parts, axis=1 if parts and parts[0].ndim > 1 else 0)


@compiled
def vstack(arrays: Sequence[_TensorLike], /) -> Tensor:
    """Tensors joined along their first axis, where a vector counts as a row.

    >>> bn.vstack([[1, 2], [3, 4]]).tolist()
    [[1, 2], [3, 4]]
    """
    return _core.concat([_at_least(x, 2) for x in tensors(*arrays)])


def _parts(count: int) -> range:
    if count > _MOST_PARTS:
        reason = f"expected at most {_MOST_PARTS} parts, got {count}; index the tensor instead"
        raise OutOfMemory("", reason, {"count": count})
    return range(count)


@compiled_into(tuple)
def unstack(x: _TensorLike, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices of `x` along `axis`, each without that axis.

    >>> [column.tolist() for column in bn.unstack([[1, 2], [3, 4]], axis=1)]
    [[1, 3], [2, 4]]
    """
    x = tensor(x)
    axis = axis_index(axis, x.ndim)
    return tuple(map(_core.moveaxis(x, axis, 0).__getitem__, _parts(x.shape[axis])))


def _split(x: Tensor, where: _Ints, axis: int, is_even: bool) -> list[Tensor]:
    axis = axis_index(axis, x.ndim)
    size, cuts = x.shape[axis], integers(where)
    if not isinstance(where, Sequence) and not getattr(where, "ndim", 0):
        count = natural("the number of sections", cuts[0], 1)
        each, extra = divmod(size, count)
        if is_even and extra:
            reason = f"expected a number of sections that divides {size}, got {count}"
            raise ShapeError("", f"{reason}; array_split allows unequal ones", {"shape": x.shape})
        extra = 0 if is_even else extra
        cuts = tuple(part * each + smaller(part, extra) for part in _parts(count)[1:])
    return [x[along(axis, slice(*ends))] for ends in itertools.pairwise((0, *cuts, size))]


@compiled_into(list)
def split(x: _TensorLike, /, indices_or_sections: _Ints, axis: int = 0) -> list[Tensor]:
    """`x` cut into a number of equal sections, or at a list of positions, as in NumPy.

    >>> [part.tolist() for part in bn.split(bn.arange(4), [1, 3])]
    [[0], [1, 2], [3]]
    """
    return _split(tensor(x), indices_or_sections, axis, is_even=True)


@compiled_into(list)
def array_split(x: _TensorLike, /, indices_or_sections: _Ints, axis: int = 0) -> list[Tensor]:
    """As `split`, but the first sections are one longer if the number does not divide the axis.

    >>> [part.tolist() for part in bn.array_split(bn.arange(5), 2)]
    [[0, 1, 2], [3, 4]]
    """
    return _split(tensor(x), indices_or_sections, axis, is_even=False)


@compiled
def roll(x: _TensorLike, /, shift: _Ints, axis: _Ints | None = None) -> Tensor:
    """Elements moved on by `shift` along `axis`, or in row-major order, and around the end.

    >>> bn.roll([1, 2, 3], 1).tolist()
    [3, 1, 2]
    """
    x = tensor(x)
    if axis is None:
        return roll(x.ravel(), shift, 0).reshape(x.shape)
    shifts, axes = integers(shift), [axis_index(each, x.ndim) for each in integers(axis)]
    if len(shifts) == 1:
        shifts *= len(axes)
    elif len(axes) == 1:
        axes *= len(shifts)
    if len(shifts) != len(axes):
        reason = f"expected one shift, or one for each of the axes {axis}, got {shift}"
        raise ShapeError("", reason, {"shift": shifts, "axis": tuple(axes)})
    totals = dict.fromkeys(sorted(axes), 0)
    for by, each in zip(shifts, axes, strict=True):
        totals[each] += by
    every = ((each, -by % larger(x.shape[each], 1)) for each, by in totals.items())
    cuts = [(each, cut) for each, cut in every if not is_always(cut, 0)]
    if not cuts:
        return x.copy()
    last, cut = cuts.pop()
    parts = [x[along(last, slice(cut, None))], x[along(last, slice(cut))]]
    # Rows are gathered straight into the result, where a join for each axis would copy it all.
    for each, cut in cuts:
        rows = (_core.arange(x.shape[each], device=x.device) + cut) % larger(x.shape[each], 1)
        parts = [part.take(rows, each) for part in parts]
    return _core.concat(parts, last)


@compiled
def tile(x: _TensorLike, repetitions: _Ints, /) -> Tensor:
    """`x` laid side by side with itself, `repetitions` times along each of the last axes.

    >>> bn.tile([1, 2], (2, 2)).tolist()
    [[1, 2, 1, 2], [1, 2, 1, 2]]
    """
    counts = [natural("repetitions", count) for count in integers(repetitions)]
    x = _at_least(tensor(x), len(counts))
    counts = [1] * (x.ndim - len(counts)) + counts
    shape = tuple(map(operator.mul, counts, x.shape))
    if any(is_always(size, 0) for size in shape):
        return _core.broadcast_to(x.ravel()[:0].sum(dtype=x.dtype), shape)
    # Each axis gets a new one in front to be repeated. Those that stay 1 would only raise the rank.
    pairs = zip(counts, x.shape, strict=True)
    axes = [axis for count, size in pairs for axis in ((1, count), (size, size))]
    sizes = [(old, new) for old, new in axes if not is_always(new, 1)]
    spread = _core.broadcast_to(x.reshape([old for old, _ in sizes]), [new for _, new in sizes])
    return spread.reshape(shape)


def _total(counts: Tensor) -> int:
    """Read the sum of a vector of counts, none of which may be negative."""
    if counts.size == 0:
        return 0
    least, greatest = extremes(counts).tolist()
    natural("repeats", least)
    return int(sum(counts.tolist()) if greatest * counts.size >= 2**63 else counts.sum().item())


@compiled
def _repeated_evenly(x: Tensor, times: int, axis: int) -> Tensor:
    size = x.shape[axis]
    spread = _core.broadcast_to(_core.expand_dims(x, axis + 1), resized(x.shape, axis, size, times))
    return spread.reshape(resized(x.shape, axis, size * times))


@compiled
def _repeated(x: Tensor, counts: Tensor, total: int, axis: int) -> Tensor:
    # The source of each place is the number of runs that have ended by then.
    marks = _core.zeros(total + 1, _core.int64, device=x.device)
    marks = _core.assign_at(marks, _core.cumulative_sum(counts, 0, _core.int64), 1, True)
    return _core.take(x, _core.cumulative_sum(marks[:total], 0, None), axis)


@operation
def repeat(x: _TensorLike, repeats: _TensorLike, /, axis: int | None = None) -> Tensor:
    """Each entry of `axis`, or of the flattened tensor, `repeats` times in a row.

    `repeats` is one count, or one for each entry. Under `jit` it cannot be a tensor.

    >>> bn.repeat([1, 2], 2).tolist(), bn.repeat([1, 2, 3], [2, 0, 1]).tolist()
    ([1, 1, 2, 2], [1, 1, 3])
    """
    x = tensor(x, device_of(x, repeats))
    x, axis = (x.ravel(), 0) if axis is None else (x, axis_index(axis, x.ndim))
    if isinstance(repeats, int):
        return _repeated_evenly(x, natural("repeats", repeats), axis)
    counts, size = index_tensor(repeats, x.device), x.shape[axis]
    check_integers(counts, "repeats")
    check_rank(counts, 0, 1, "repeats")
    if counts.size not in (1, size):
        reason = f"expected 1 count or {size}, one for each entry, got {counts.size}"
        raise ShapeError("", reason, {"shape": x.shape, "repeats": counts.shape})
    if isinstance(repeats, Tensor):
        total = _total(counts.ravel())
    else:
        total = _core.untraced(lambda: _total(index_tensor(repeats, _core.Device("cpu"))))
    return (
        _repeated_evenly(x, total, axis) if counts.size == 1 else _repeated(x, counts, total, axis)
    )
