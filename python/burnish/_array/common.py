"""What the array functions share: naming errors, and reading tensors, axes and sizes."""

from __future__ import annotations

import functools
import opcode
import operator
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, SupportsIndex, TypeVar

import numpy as np

from burnish import _core
from burnish._base._arguments import as_float, whole
from burnish._core import Device, DType, Tensor
from burnish._errors import (
    ArgumentError,
    AxisError,
    BurnishError,
    DeviceError,
    DTypeError,
    ShapeError,
)

if TYPE_CHECKING:
    from burnish._core import _DeviceLike, _Ints

P = ParamSpec("P")
R = TypeVar("R")

NUMBERS = (bool, int, float, complex, np.generic)
_UNTYPED = (list, tuple, *NUMBERS)
_DOUBLES = (_core.float64, _core.complex128)
# Iterating over these would give axes or sizes that nobody meant.
_NO_SEQUENCES = (str, bytes, dict, set, frozenset)


def named(op: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make each error that leaves the decorated function carry `op`."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def run(*args: P.args, **kwargs: P.kwargs) -> R:
            try:
                return function(*args, **kwargs)
            except BurnishError as error:
                _rename(error, op)
                raise

        return run

    return decorate


def operation(function: Callable[P, R]) -> Callable[P, R]:
    """Make each error that leaves `function` carry its name, so code within may give `op` as ""."""
    return named(function.__name__)(function)


def compiled(
    function: Callable[P, R], gather: Callable[[list[Tensor]], R] | None = None
) -> Callable[P, R]:
    """As `operation`, for a function whose Python eager code need run only once for a kind of call.

    Later calls with the same types and other arguments run one compiled program, and so does their
    gradient. So `function` must have no effect, such as a warning or a draw, and may read nothing
    but its arguments. It returns one tensor, or several that `gather` makes of a list.
    """
    op = function.__name__
    call = _core.CompiledOp(op, function, gather).run

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return call(args, kwargs)  # type: ignore[no-any-return]
        except BurnishError as error:
            _rename(error, op)
            raise

    return run


def compiled_into(
    gather: Callable[[list[Tensor]], Any], by: Callable[..., Any] = compiled
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """As `compiled`, or the variant `by`, for a function of several results."""
    return lambda function: by(function, gather)


def _rename(error: BurnishError, op: str) -> None:
    error.op, error.args = op, (f"{op}: {error.reason}",)


# The count for an argument that nothing else refers to differs between versions of Python.
_UNSHARED = (lambda x: sys.getrefcount(x))(object())


def is_lost(x: object, caller: FrameType) -> bool:
    """Whether `caller` keeps neither the result of its call nor its unshared argument `x`."""
    following = caller.f_code.co_code[caller.f_lasti + 2 :: 2]
    if next(code for code in following if code != opcode.opmap["CACHE"]) != opcode.opmap["POP_TOP"]:
        return False
    # From Python 3.14, passing a local variable does not count as a reference.
    return id(x) not in map(id, caller.f_locals.values())


def in_place(
    function: Callable[Concatenate[Tensor, P], None],
) -> Callable[Concatenate[Tensor, P], None]:
    """As `operation`, for a function that writes to its first argument, which must outlast it."""
    op, write = function.__name__, operation(function)

    @functools.wraps(function)
    def run(x: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> None:
        if not isinstance(x, Tensor):
            raise TypeError(f"{op}: expected a tensor to write to, got {type(x).__name__}")
        # From Python 3.14, passing a local variable does not count as a reference.
        if sys.getrefcount(x) <= _UNSHARED and id(x) not in map(
            id, sys._getframe(1).f_locals.values()
        ):
            raise ArgumentError(
                op,
                "this write would vanish: a slice or a transpose is a new tensor, not a window on "
                "the old one; write to a named tensor, and store that with x[i] = part",
            )
        write(x, *args, **kwargs)

    return run


def tensor(x: object, device: Device | None = None) -> Tensor:
    """Return `x` if it is a tensor, and otherwise a tensor of it on `device`."""
    return x if isinstance(x, Tensor) else _core.asarray(x, device=device)


def site(device: _DeviceLike | None) -> Tensor:
    """Return a tensor that stands for `device` in a `compiled` call, which needs at least one."""
    return _core.zeros((), device=device)


def device_of(*arguments: object) -> Device | None:
    """Return the one device of the tensors among `arguments`, if there are any."""
    device = None
    for x in arguments:
        if not isinstance(x, Tensor):
            continue
        if device is None:
            device = x.device
        elif (other := x.device) != device:
            raise DeviceError(
                "",
                f"expected tensors on one device, got {device} and {other}; move one with `to`",
                {"devices": (str(device), str(other))},
            )
    return device


def tensors(*arguments: object) -> list[Tensor]:
    """Return the arguments as tensors on one device, each in its own dtype."""
    device = device_of(*arguments)
    given = [tensor(x, device) for x in arguments]
    wide = next((x for x in given if x.dtype in _DOUBLES), None)
    if wide is None:
        return given
    pairs = zip(arguments, given, strict=True)
    return [beside(x, wide) if isinstance(x, _UNTYPED) else own for x, own in pairs]


def promoted(*arguments: object) -> list[Tensor]:
    """Return the arguments as tensors on one device, in the dtype that arithmetic would give."""
    device = device_of(*arguments)
    others = iter(tensors(*(x for x in arguments if not isinstance(x, NUMBERS))))
    terms: list[Any] = [x if isinstance(x, NUMBERS) else next(others) for x in arguments]
    dtype = _core.result_type(*terms)
    return [_core.asarray(x, dtype, device=device) for x in terms]


def beside(values: object, x: Tensor) -> Tensor:
    """Return `values` on the device of `x`. Python's floats keep their digits if `x` has room."""
    result = tensor(values, device_of(x, values))
    if isinstance(values, _UNTYPED) and result.dtype.kind in "fc" and x.dtype in _DOUBLES:
        return _core.asarray(values, _core.result_type(result, _core.float64), device=x.device)
    return result


def index_tensor(indices: object, device: Device | None) -> Tensor:
    """Return `indices` as a tensor. An empty list has no dtype, so it counts as integers."""
    result = tensor(indices, device)
    is_untyped = result is not indices and isinstance(indices, list | tuple) and result.size == 0
    return cast(result, _core.int64) if is_untyped else result


def cast(x: Tensor, dtype: DType) -> Tensor:
    """Return `x` as `dtype`: itself, if that is its dtype."""
    return x.astype(dtype, copy=False)


def inexact(x: Tensor) -> Tensor:
    """Return `x` if it holds floats or complex numbers, and otherwise `x` as float32."""
    return x if x.dtype.kind in "fc" else x.astype(_core.float32)


def widened(x: Tensor) -> Tensor:
    """Return `x` as floats or complex numbers of at least single precision."""
    return x if x.dtype.kind in "fc" and x.dtype.itemsize > 2 else x.astype(_core.float32)


def axis_index(axis: SupportsIndex, ndim: int) -> int:
    """Return `axis`, which may count from the end, as a position among `ndim` axes."""
    axis = operator.index(axis)
    if not -ndim <= axis < ndim:
        expected = f"an axis from {-ndim} to {ndim - 1}" if ndim else "a tensor with an axis"
        reason = f"expected {expected}, got axis {axis} of a tensor with {ndim} axes"
        raise AxisError("", reason, {"axis": axis, "rank": ndim})
    return axis % ndim


def integers(given: _Ints) -> tuple[int, ...]:
    """Return one integer, or a sequence of them, as a tuple."""
    if isinstance(given, _NO_SEQUENCES):
        raise TypeError(f"expected an int or a sequence of ints, got {type(given).__name__}")
    if isinstance(given, Iterable) and getattr(given, "ndim", 1) > 0:
        return tuple(map(whole, given))
    return (whole(given),)


def axis_indices(axes: _Ints | None, ndim: int) -> tuple[int, ...]:
    """Return one axis or several, none repeated, as positions. `None` stands for all."""
    if axes is None:
        return tuple(range(ndim))
    given = integers(axes)
    positions = tuple(axis_index(axis, ndim) for axis in given)
    if len(set(positions)) < len(positions):
        raise ShapeError("", f"expected each axis at most once, got {given}", {"axes": given})
    return positions


def natural(name: str, value: SupportsIndex, low: int = 0) -> int:
    """Return `value` as an `int`, which must be at least `low`."""
    number = whole(value)
    if number < low:
        raise ArgumentError("", f"{name} must be at least {low}, got {number}", {name: number})
    return number


def scalar(op: str, name: str, value: object) -> float:
    """Return a real number, which may come as an array of one element, as a `float`."""
    return as_float(op, name, value if isinstance(value, NUMBERS) else tensor(value).item())


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    """Refuse a `value` that is none of `choices`."""
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ArgumentError("", f"{name} must be one of {listed}, got {value!r}", {name: value})


def check_rank(x: Tensor, low: int, high: int | None = None, name: str = "a tensor") -> None:
    """Refuse a tensor with fewer than `low` axes, or more than `high`."""
    if x.ndim < low or (high is not None and x.ndim > high):
        count = f"at least {low}" if high is None else low if low == high else f"{low} to {high}"
        unit = "axis" if (high or low) == 1 else "axes"
        reason = f"expected {name} with {count} {unit}, got shape {x.shape}"
        raise ShapeError("", reason, {"shape": x.shape})


def check_integers(x: Tensor, name: str) -> None:
    """Refuse a tensor that does not hold integers."""
    if x.dtype.kind not in "iu":
        reason = f"expected integers as {name}, got {x.dtype}; convert them with astype"
        raise DTypeError("", reason, {"got": x.dtype})


def along(axis: int, key: object) -> tuple[object, ...]:
    """Return the index that applies `key` to `axis`, which is not negative."""
    return (*[slice(None)] * axis, key)


def resized(shape: tuple[int, ...], axis: int, *sizes: int) -> tuple[int, ...]:
    """Return `shape` with `sizes` in place of `axis`, which is not negative."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
