"""The methods of `Tensor` that are written in Python. `_core.pyi` declares them."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from burnish import _core
from burnish._array import bits, elementwise, indexing, matrices, shapes, sorting, statistics
from burnish._array.common import (
    NUMBERS,
    beside,
    check_choice,
    check_rank,
    compiled,
    in_place,
    named,
    operation,
)
from burnish._array.dtypes import API_VERSIONS
from burnish._core import Tensor
from burnish._errors import ArgumentError, DTypeError

if TYPE_CHECKING:
    from burnish._core import _DeviceLike, _DTypeLike, _TensorLike

_F = TypeVar("_F", bound=Callable[..., Any])


def _method(function: _F) -> _F:
    function.__qualname__ = f"Tensor.{function.__name__}"
    setattr(Tensor, function.__name__, function)
    return function


def _property(function: _F) -> _F:
    setattr(Tensor, function.__name__, property(function))
    return function


def _refuse_out(out: None) -> None:
    """`np.cumsum(x)` and the like call the method with `out=None`."""
    if out is not None:
        raise ArgumentError("", "`out` is not supported; use the result, or `assign` it")


# These take the same arguments as methods.
for _function in (
    matrices.diagonal,
    matrices.trace,
    shapes.repeat,
    sorting.argsort,
    sorting.nonzero,
):
    setattr(Tensor, _function.__name__, _function)


@_method
@operation
def __array_namespace__(self: Tensor, /, *, api_version: str | None = None) -> ModuleType:
    """The module `burnish`, which is the namespace of the Array API standard.

    >>> bn.ones(2).__array_namespace__() is bn
    True
    """
    if api_version is not None:
        check_choice("api_version", api_version, API_VERSIONS)
    return sys.modules["burnish"]


@_method
@operation
def to_device(self: Tensor, device: _DeviceLike, /, *, stream: None = None) -> Tensor:
    """The tensor on `device`: itself, if it is there.

    >>> str(bn.ones(2).to_device("cpu").device)
    'cpu'
    """
    if stream is not None:
        raise ArgumentError("", f"Burnish has no streams, got {stream!r}; pass stream=None")
    return self.to(_core.Device(device))


@_method
@named("divmod")
def __divmod__(self: Tensor, other: _TensorLike, /) -> tuple[Tensor, Tensor]:
    quotient = self.__floordiv__(other)
    return NotImplemented if quotient is NotImplemented else (quotient, self % other)


@_method
@named("divmod")
def __rdivmod__(self: Tensor, other: _TensorLike, /) -> tuple[Tensor, Tensor]:
    quotient = self.__rfloordiv__(other)
    return NotImplemented if quotient is NotImplemented else (quotient, self.__rmod__(other))


@_property
def itemsize(self: Tensor) -> int:
    """The number of bytes in one element."""
    return self.dtype.itemsize


@_property
def at(self: Tensor) -> indexing.Indexer:
    """`x.at[key].set(v)` and `.add(v)` return a changed tensor, and `.get()` reads, as in JAX.

    With a repeated index, every `add` counts and the last `set` stays. One out of range raises.

    >>> bn.zeros(3).at[[0, 2, 2]].add(1).tolist()
    [1.0, 0.0, 2.0]
    """
    return indexing.Indexer(self)


@_method
@compiled
def cumsum(
    self: Tensor, axis: int | None = None, dtype: _DTypeLike | None = None, *, out: None = None
) -> Tensor:
    """As `bn.cumsum`."""
    _refuse_out(out)
    return statistics.cumsum(self, axis, dtype)


@_method
@compiled
def cumprod(
    self: Tensor, axis: int | None = None, dtype: _DTypeLike | None = None, *, out: None = None
) -> Tensor:
    """As `bn.cumprod`."""
    _refuse_out(out)
    return statistics.cumprod(self, axis, dtype)


@_method
@compiled
def round(self: Tensor, decimals: int = 0, *, out: None = None) -> Tensor:
    """As `bn.round`."""
    _refuse_out(out)
    return elementwise.round(self, decimals)


@_method
def dot(self: Tensor, other: _TensorLike, /) -> Tensor:
    """As `bn.dot`."""
    return matrices.dot(self, other)


@_method
def searchsorted(
    self: Tensor,
    v: _TensorLike,
    side: Literal["left", "right"] = "left",
    sorter: _TensorLike | None = None,
) -> Tensor:
    """As `bn.searchsorted`."""
    return sorting.searchsorted(self, v, side, sorter)


@_method
@operation
def conjugate(self: Tensor) -> Tensor:
    """As `bn.conj`."""
    return self.conj()


@_method
@operation
def view(self: Tensor, dtype: _DTypeLike, *sizes: Any) -> Tensor:
    """The same bytes as another dtype, as in NumPy: the last axis takes up a change in size.

    The result is a new tensor, and no write shows through it.

    >>> bn.asarray([1 + 2j]).view(bn.float32).tolist()
    [1.0, 2.0]
    """
    if sizes or isinstance(dtype, int | tuple | list):
        raise DTypeError("", "expected a dtype, as in NumPy, got a shape; use reshape")
    return bits.reinterpret(self, _core.as_dtype(dtype))


@_method
@in_place
def sort(
    self: Tensor,
    /,
    axis: int = -1,
    *,
    descending: bool = False,
    stable: bool = True,
    kind: str | None = None,
) -> None:
    """Gives this handle its elements in order, as in NumPy. `bn.sort` returns them instead.

    >>> x = bn.asarray([3, 1, 2])
    >>> x.sort()
    >>> x.tolist()
    [1, 2, 3]
    """
    self.assign(sorting.sort(self, operator.index(axis), descending=descending, kind=kind))


@_method
@in_place
def fill(self: Tensor, value: _TensorLike, /) -> None:
    """Gives this handle one value everywhere.

    >>> x = bn.zeros(2)
    >>> x.fill(7)
    >>> x.tolist()
    [7.0, 7.0]
    """
    if not isinstance(value, NUMBERS):
        check_rank(beside(value, self), 0, 0, "a value")
    self[...] = value
