"""The errors that Burnish raises. The compiled core raises these same classes, by name."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

__all__ = [
    "ArgumentError",
    "BurnishError",
    "DTypeError",
    "DeviceError",
    "FileError",
    "FormatError",
    "IndexOutOfRange",
    "MissingExtra",
    "OutOfMemory",
    "Overloaded",
    "ShapeError",
    "TraceError",
]


class BurnishError(Exception):
    """Base of every error that Burnish raises.

    `op` names the operation, `reason` says what was wrong, and `details` is a dict of the
    values involved. The message is `"{op}: {reason}"`.
    """

    def __init__(self, op: str, reason: str, details: dict[str, Any] | None = None) -> None:
        super().__init__(f"{op}: {reason}")
        self.op = op
        self.reason = reason
        self.details = {} if details is None else details

    def __str__(self) -> str:
        # OSError would print its `errno` and `filename` in place of the message.
        return f"{self.op}: {self.reason}"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.op, self.reason, self.details), self.__dict__


class ShapeError(BurnishError, ValueError):
    """A shape or an axis does not suit the operation."""


class DTypeError(BurnishError, TypeError):
    """A dtype does not suit the operation, or a number does not fit its dtype."""


class IndexOutOfRange(BurnishError, IndexError):
    """An index lies outside its axis."""


class DeviceError(BurnishError, RuntimeError):
    """A device is missing or lost, or tensors are on different devices."""


class TraceError(BurnishError, RuntimeError):
    """Something that cannot be done under `jit` or a gradient transform."""

    def __init__(self, op: str, reason: str, details: dict[str, Any] | None = None) -> None:
        super().__init__(op, reason, details)
        if (raised := tracing.raised) is not None:
            raised.append(self)


class _Tracing(threading.local):
    # While `jit` traces on this thread: each `TraceError` so far, which the function may catch.
    raised: list[TraceError] | None = None


tracing = _Tracing()


class OutOfMemory(BurnishError, MemoryError):
    """An allocation does not fit on the device."""


class SizeOverflow(ShapeError, OutOfMemory):
    """A shape has more elements than can be counted."""


class FormatError(BurnishError, ValueError):
    """A file or a state dict is damaged, or is not what it should be."""


class ArgumentError(BurnishError, ValueError):
    """An argument has a value that the operation does not accept."""


class FileError(BurnishError, OSError):
    """A file cannot be read or written."""


class MissingExtra(BurnishError, ImportError):
    """A feature needs a package that is not installed."""


class Overloaded(BurnishError, RuntimeError):
    """A bounded queue is full."""


for _error in (BurnishError, *BurnishError.__subclasses__()):
    _error.__module__ = "burnish"


class AxisError(ShapeError, IndexError):
    """An axis is out of range. NumPy's error is an `IndexError` too, as the standard asks."""


class ExchangeError(DeviceError, BufferError):
    """Memory cannot be shared as asked. DLPack's callers catch `BufferError`."""


@contextmanager
def error_context(op: str, where: str = "") -> Iterator[None]:
    """Make Burnish's errors carry `op`, and begin their reason with `where`."""
    try:
        yield
    except BurnishError as error:
        error.op, error.reason = op, where + error.reason
        error.args = (str(error),)
        raise
