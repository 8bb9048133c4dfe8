"""What the layers and their functions share: checks of dtypes and settings, and new parameters."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from burnish import _core, random
from burnish._array.common import cast, check_choice, named, tensors
from burnish._base import _arguments
from burnish._core import DType, Tensor
from burnish._errors import ArgumentError, DTypeError, ShapeError
from burnish.nn._parameter import Parameter

if TYPE_CHECKING:
    from burnish._core import _DeviceLike, _DTypeLike

_COUNTS = {1: "one int", 2: "one int or two", 3: "one int or three"}


def operands(input: object, *others: object) -> tuple[Tensor, list[Tensor | None]]:
    """Return the arguments as tensors on one device. Any of `others` may be `None`."""
    x, *rest = tensors(input, *(other for other in others if other is not None))
    given = iter(rest)
    return x, [None if other is None else next(given) for other in others]


def check_floats(x: Tensor, **others: Tensor | None) -> None:
    """Refuse an input that is not of floats, or not of the others' dtype.

    Under `autocast`, float32, float16 and bfloat16 may meet.
    """
    if x.dtype.kind != "f":
        reason = f"expected floats, got {x.dtype.name}; convert them with astype"
        raise DTypeError("", reason, {"dtype": x.dtype})
    for name, other in others.items():
        if other is None or other.dtype == x.dtype:
            continue
        can_meet = other.dtype.kind == "f" and _core.float64 not in (x.dtype, other.dtype)
        if not can_meet or _core.autocast_dtype() is None:
            raise DTypeError(
                "",
                f"the input is {x.dtype.name} but {name} is {other.dtype.name}; convert the "
                "input with astype, or the model with `to`",
                {"input": x.dtype, name: other.dtype},
            )


def check_shapes(shape: tuple[int, ...], **given: Tensor | None) -> None:
    """Refuse any of `given` that is not of `shape`."""
    for name, x in given.items():
        if x is not None and x.shape != shape:
            reason = f"expected {name} of shape {shape}, got {x.shape}"
            raise ShapeError("", reason, {"expected": shape, "got": x.shape})


def narrowed(result: Tensor, dtype: DType) -> Tensor:
    """Return a norm or a loss in its input's `dtype`, unless `autocast` keeps it wide."""
    return cast(result, dtype) if _core.autocast_dtype() is None else result


def sides(op: str, name: str, value: object, axes: int, *, low: int) -> tuple[int, ...]:
    """Return a size for each of `axes` spatial axes, given each or one int for all."""
    given = value if isinstance(value, tuple | list) else (value,) * axes
    if len(given) != axes:
        raise ArgumentError(op, f"{name} must be {_COUNTS[axes]}, got {value}", {name: value})
    return tuple(_arguments.integer(op, name, side, low=low) for side in given)


def layer_count(op: str, value: object) -> int:
    """Return `num_layers`. The bound stops a mistake before its layers fill the memory."""
    return _arguments.integer(op, "num_layers", value, low=1, high=2**16)


def number(op: str, name: str, value: object) -> float:
    """Return `value` as a `float`, of either sign but not NaN."""
    if math.isnan(result := _arguments.as_float(op, name, value)):
        raise ArgumentError(op, f"{name} must be a number, got nan", {name: value})
    return result


def check_option(op: str, name: str, value: object, choices: tuple[str, ...]) -> None:
    """Refuse a setting of the layer `op` that is none of `choices`."""
    named(op)(check_choice)(name, value, choices)


def settings(layer: object, *names: str) -> str:
    """Return some attributes of a layer as keyword arguments, for its `repr`."""
    return ", ".join(f"{name}={getattr(layer, name)!r}" for name in names)


_blank_dtype: ContextVar[DType | None] = ContextVar("blank_dtype", default=None)


@contextmanager
def blank_parameters(dtype: DType) -> Iterator[None]:
    """Give new layers parameters of `dtype` that take no memory and no draws, for loading into."""
    token = _blank_dtype.set(dtype)
    try:
        yield
    finally:
        _blank_dtype.reset(token)


class Maker:
    """Makes the parameters of one layer, in the dtype and on the device that it was given."""

    def __init__(self, op: str, device: _DeviceLike | None, dtype: _DTypeLike | None) -> None:
        self.device, self.is_blank = device, _blank_dtype.get() is not None
        default = _blank_dtype.get() or _core.float32
        self.dtype: DType = default if dtype is None else _core.as_dtype(dtype)
        if self.dtype.kind != "f":
            reason = f"dtype must be a float type, got {self.dtype.name}"
            raise DTypeError(op, reason, {"dtype": self.dtype})

    def buffer(self, shape: tuple[int, ...], value: float) -> Tensor:
        if self.is_blank:
            return _core.broadcast_to(_core.full((), value, self.dtype, device=self.device), shape)
        return _core.full(shape, value, self.dtype, device=self.device)

    def full(self, shape: tuple[int, ...], value: float) -> Parameter:
        return Parameter(self.buffer(shape, value))

    def normal(self, shape: tuple[int, ...], std: float) -> Parameter:
        if self.is_blank:
            return self.full(shape, 0.0)
        return Parameter(random.normal(shape, scale=std, dtype=self.dtype, device=self.device))

    def uniform(self, shape: tuple[int, ...], fan: float) -> Parameter:
        """Draw evenly from within 1 / sqrt(fan) of zero, which is PyTorch's usual default."""
        if self.is_blank:
            return self.full(shape, 0.0)
        bound = 1 / math.sqrt(fan) if fan else 0.0
        values = random.uniform(shape, low=-bound, high=bound, dtype=self.dtype, device=self.device)
        return Parameter(values)
