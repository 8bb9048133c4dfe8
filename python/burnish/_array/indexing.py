"""Reading and writing at positions that may be traced."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from burnish import _core
from burnish._array.common import (
    NUMBERS,
    axis_index,
    beside,
    cast,
    check_integers,
    check_rank,
    compiled,
    compiled_into,
    device_of,
    in_place,
    index_tensor,
    integers,
    named,
    tensor,
)
from burnish._base._arguments import whole
from burnish._base._sizes import example, is_always
from burnish._core import Tensor
from burnish._errors import IndexOutOfRange, ShapeError

if TYPE_CHECKING:
    from burnish._core import _Ints, _TensorLike

__all__ = ["dynamic_slice", "dynamic_update_slice", "put", "put_along_axis"]

# A copy of this many elements costs less than another call.
_SMALL = 4096


class Indexer:
    """`x.at`, which takes any index that `x` does."""

    __slots__ = ("_x",)
    # Python would otherwise iterate by indexing, for ever.
    __iter__ = None

    def __init__(self, x: Tensor) -> None:
        self._x = x

    def __getitem__(self, key: object) -> Selection:
        return Selection(self._x, key)


class Selection:
    """`x.at[key]`. Its methods return new tensors, and leave `x` as it is."""

    __slots__ = ("_key", "_x")

    def __init__(self, x: Tensor, key: object) -> None:
        self._x, self._key = x, key

    @named("at")
    def get(self) -> Tensor:
        """Return `x[key]`."""
        return self._x[self._key]

    @named("at")
    def set(self, values: _TensorLike) -> Tensor:
        """Return `x` with `values` at `key`. Of several for one element, the last stays."""
        return _core.assign_at(self._x, self._key, values, False)

    @named("at")
    def add(self, values: _TensorLike) -> Tensor:
        """Return `x` with `values` added at `key`. Several for one element all count."""
        return _core.assign_at(self._x, self._key, values, True)


def _positions(indices: Tensor, name: str) -> Tensor:
    """Return integers as int64. A huge unsigned one stays out of range, and does not wrap."""
    check_integers(indices, name)
    if indices.dtype == _core.uint64:
        indices = _core.minimum(indices, 2**63 - 1)
    return cast(indices, _core.int64)


def _checked(op: str, positions: Tensor, size: int) -> Tensor:
    """Return `positions`. One that is not from 0 to `size - 1` is a bad index of `op`."""
    zero = _core.zeros((), _core.int64, device=positions.device)
    return positions + _core.lookup(op, _core.broadcast_to(zero, size), positions)


def _from_front(op: str, indices: Tensor, size: int) -> Tensor:
    """Return `indices`, which may count from the end, as checked positions among `size`."""
    indices = _positions(indices, "indices")
    wraps = (indices < 0) & (indices >= -size)
    return _checked(op, _core.where(wraps, indices + size, indices), size)


def _is_dense(x: Tensor, indices: Tensor) -> bool:
    """Whether a write reaches so much of `x` that a new tensor costs no more than one in place."""
    return (size := example(x.size)) <= _SMALL or size <= 4 * example(indices.size)


def _late_name(op: str, x: Tensor) -> str | None:
    """Return `op` if a write to `x` reports a bad index too late for its caller to name it."""
    return op if _core.is_tracing() or x.device.kind != "cpu" else None


def _to_write(op: str | None, indices: Tensor, size: int) -> Tensor:
    """Return indices for a write, which checks them itself unless that has to be in `op`'s name."""
    return _positions(indices, "indices") if op is None else _from_front(op, indices, size)


def _repeated(values: _TensorLike, count: int) -> _TensorLike:
    """Return a number as it is, and a tensor as a vector of `count`."""
    if not isinstance(values, Tensor):
        return values
    if is_always(values.size - count, 0):
        return values.ravel()
    return values.ravel()[_core.arange(count, device=values.device) % values.size]


def _with_flat(op: str | None, x: Tensor, indices: Tensor, values: _TensorLike) -> Tensor:
    positions = _to_write(op, indices.ravel(), x.size)
    return _core.assign_at(x.ravel(), positions, values, False).reshape(x.shape)


@compiled
def _with_repeated(op: str | None, x: Tensor, indices: Tensor, values: _TensorLike) -> Tensor:
    return _with_flat(op, x, indices, _repeated(values, indices.size))


@compiled_into(tuple)
def _flat_key(op: str, shape: tuple[int, ...], indices: Tensor) -> tuple[Tensor, ...]:
    """Return an index for each axis, so that a write costs no more than its values."""
    indices, key = _from_front(op, indices.ravel(), math.prod(shape)), []
    for size in reversed(shape[1:]):
        key.append(indices % size)
        indices = indices // size
    return (indices, *reversed(key))


@in_place
def put(x: Tensor, indices: _TensorLike, values: _TensorLike, /) -> None:
    """Writes `values`, repeated as needed, to `x` at row-major `indices`. The last write stays.

    >>> x = bn.zeros((2, 2))
    >>> bn.put(x, [0, 3], 7)
    >>> x.tolist()
    [[7.0, 0.0], [0.0, 7.0]]
    """
    indices = index_tensor(indices, device_of(x, indices, values))
    if not isinstance(values, (Tensor, *NUMBERS)):
        is_exact = isinstance(values, list | tuple) and x.dtype.kind in "iu"
        given, values = values, beside(values, x)
        if is_exact and values.dtype.kind == "i":
            # Python's integers must fit, and do not wrap.
            values = _core.asarray(given, x.dtype, device=x.device)
    if isinstance(values, Tensor) and values.size == 0:
        return
    if _is_dense(x, indices):
        x.assign(_with_repeated(_late_name("put", x), x, indices, values))
    else:
        x[_flat_key("put", x.shape, indices)] = _repeated(values, indices.size)


@in_place
def put_along_axis(
    x: Tensor, indices: _TensorLike, values: _TensorLike, /, axis: int | None
) -> None:
    """Writes `values` to the elements of `x` that `take_along_axis` would read.

    >>> x = bn.zeros((2, 2))
    >>> bn.put_along_axis(x, [[1], [0]], 7, axis=1)
    >>> x.tolist()
    [[0.0, 7.0], [7.0, 0.0]]
    """
    indices = index_tensor(indices, device_of(x, indices, values))
    if axis is None:
        check_rank(indices, 1, 1, "indices")
    op = _late_name("put_along_axis", x)
    if _is_dense(x, indices):
        x.assign(_with_along(op, x, indices, values, axis))
    elif axis is None:
        x[_flat_key("put_along_axis", x.shape, indices)] = values
    else:
        x[_key_along(op, x.shape, indices, axis)] = values


@compiled_into(tuple)
def _key_along(
    op: str | None, shape: tuple[int, ...], indices: Tensor, axis: int
) -> tuple[Tensor, ...]:
    ndim, device = len(shape), indices.device
    axis = axis_index(axis, ndim)
    check_rank(indices, ndim, ndim, "indices")
    indices = _to_write(op, indices, shape[axis])
    return tuple(
        indices if each == axis else _core.arange(size, device=device)[_before(ndim - each)]
        for each, size in enumerate(shape)
    )


@compiled
def _with_along(
    op: str | None, x: Tensor, indices: Tensor, values: _TensorLike, axis: int | None
) -> Tensor:
    if axis is None:
        return _with_flat(op, x, indices, values)
    return _core.assign_at(x, _key_along(op, x.shape, indices, axis), values, False)


def _before(ndim: int) -> tuple[Any, ...]:
    """Return the index that makes a vector the first of `ndim` axes."""
    return (slice(None), *[None] * (ndim - 1))


def _first(op: str, start: Any, length: int, x: Tensor, axis: int) -> int | Tensor:
    """Return where a window begins on `axis`, counted from the front."""
    size = x.shape[axis]

    def refusal(start: int) -> IndexOutOfRange:
        reason = f"a window of {length} from {start} does not fit axis {axis}, of size {size}"
        return IndexOutOfRange(
            "", f"{reason}; starts are not clamped", {"index": start, "size": size}
        )

    if not isinstance(start, Tensor):
        place = whole(start)
        first = place + size if place < 0 else place
        if not 0 <= first <= size - length:
            raise refusal(place)
        return first
    check_rank(start, 0, 0, "each start")
    start = _positions(start, "starts")
    position = _core.where(start < 0, start + size, start)
    try:
        return _checked(op, position, size - length + 1)
    except IndexOutOfRange:
        if _core.in_transform():
            reason = f"a window of {length} does not fit axis {axis}, of size {size}, at its start"
            raise IndexOutOfRange("", f"{reason}; starts are not clamped", {"size": size}) from None
        raise refusal(start.item()) from None


def _window(op: str, x: Tensor, starts: Sequence[Any], sizes: tuple[int, ...]) -> tuple[Any, ...]:
    """Return the index of a window: slices, but arrays from the first tensor start to the last."""
    if len(starts) != x.ndim:
        reason = f"expected a start for each axis of {x.shape}, got {len(starts)}"
        raise ShapeError("", reason, {"shape": x.shape})
    if len(sizes) != x.ndim or not all(0 <= n <= m for n, m in zip(sizes, x.shape, strict=True)):
        reason = f"expected a window with the rank of {x.shape} and no larger, got {sizes}"
        raise ShapeError("", reason, {"shape": x.shape, "window": sizes})
    firsts = [_first(op, start, sizes[axis], x, axis) for axis, start in enumerate(starts)]
    moving = [axis for axis, first in enumerate(firsts) if isinstance(first, Tensor)]
    return tuple(
        _core.arange(length, device=x.device)[_before(moving[-1] + 1 - axis)] + first
        if moving and moving[0] <= axis <= moving[-1]
        else slice(first, first + length)
        for axis, (first, length) in enumerate(zip(firsts, sizes, strict=True))
    )


def _listed(starts: Any) -> list[Any]:
    return (
        list(starts) if isinstance(starts, Sequence) or getattr(starts, "ndim", 0) > 0 else [starts]
    )


@compiled
def dynamic_slice(x: _TensorLike, starts: _TensorLike, sizes: _Ints) -> Tensor:
    """The window of shape `sizes` at `starts`: a vector, or an int or scalar tensor for each axis.

    A negative start counts from the end. A window that does not fit raises, where JAX moves it.

    >>> bn.dynamic_slice(bn.arange(5), [bn.asarray(1)], [3]).tolist()
    [1, 2, 3]
    """
    each = _listed(starts)
    x = tensor(x, device_of(x, *each))
    return x[_window("dynamic_slice", x, each, integers(sizes))]


@compiled
def dynamic_update_slice(x: _TensorLike, v: _TensorLike, starts: _TensorLike) -> Tensor:
    """A new tensor: `x` with `v`, of the same rank, at `starts`, which are as in `dynamic_slice`.

    >>> bn.dynamic_update_slice(bn.arange(4), [8, 9], [bn.asarray(-2)]).tolist()
    [0, 1, 8, 9]
    """
    each = _listed(starts)
    x = tensor(x, device_of(x, v, *each))
    key = _window("dynamic_update_slice", x, each, beside(v, x).shape)
    return _core.assign_at(x, key, v, False)
