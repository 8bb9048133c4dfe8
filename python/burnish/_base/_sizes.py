"""What keeps sizes free in traced Python, and what makes plain numbers of them afterwards."""

import builtins
import contextlib
import math
import sys
from collections.abc import Iterator
from typing import Any

from burnish import _core

_print, _sqrt = print, math.sqrt


def _free_sqrt(x: Any, /) -> Any:
    root = _core.free_sqrt(x)
    return _sqrt(x) if root is None else root


def _free_print(*values: Any, **options: Any) -> None:
    # Text that the function could read back has to be that of the plain number.
    is_shown = any(options.get("file") is each for each in (None, sys.stdout, sys.stderr))
    outer = _core.show_formulas(is_shown)
    try:
        _print(*values, **options)
    finally:
        _core.show_formulas(outer)


class _AsType(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return args[0].__class__ if len(args) == 1 and is_free(args[0]) else type(*args, **kwargs)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, type)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, type)


class FreeType(type, metaclass=_AsType):
    """Stands in for `type` in the globals of code that may ask `type(n) is int`."""


# CPython makes an `int` of what `__len__` returns, and `math` a `float` of what it is given.
_STAND_INS = (
    (vars(builtins), "len", len, _core.free_len),
    (vars(builtins), "print", _print, _free_print),
    (vars(math), "sqrt", _sqrt, _free_sqrt),
)
_ORIGINALS: dict[int, Any] = {id(stand_in): function for _, _, function, stand_in in _STAND_INS}
_ORIGINALS[id(FreeType)] = type
# One entry for each trace with free sizes that is under way, on any thread.
_traces: list[None] = []


def original(value: Any) -> Any:
    """Return the function that `value` stands in for, or else `value`."""
    return _ORIGINALS.get(id(value), value)


@contextlib.contextmanager
def keeping_sizes_free() -> Iterator[None]:
    """Replace `len`, `print` and `math.sqrt` by functions that differ only for free sizes."""
    _traces.append(None)
    try:
        for namespace, name, function, stand_in in _STAND_INS:
            if namespace.get(name) is function:
                namespace[name] = stand_in
        yield
    finally:
        _traces.pop()
        for namespace, name, function, stand_in in () if _traces else _STAND_INS:
            if namespace.get(name) is stand_in:
                namespace[name] = function


def may_be_free() -> bool:
    return bool(_traces)


def is_free(value: object) -> bool:
    return type(value) is _core.Size


def settled(value: Any) -> Any:
    """Return the plain number of a size whose trace has ended, or else `value`."""
    return value.real if is_free(value) else value


def is_always(size: float, value: float) -> bool:
    """Whether `size` is `value` in every call. It records no condition, so it suits a shortcut."""
    return type(size) is not _core.Size and size == value


def smaller(a: int, b: int) -> int:
    """As `min`, but of a free size it is a formula, and records no condition."""
    return _core.min_size(a, b) if _core.Size in (type(a), type(b)) else min(a, b)


def larger(a: int, b: int) -> int:
    """As `max`, but of a free size it is a formula, and records no condition."""
    return _core.max_size(a, b) if _core.Size in (type(a), type(b)) else max(a, b)


def example(size: int) -> int:
    """Return `size` as it is in this call, with no condition, for a choice that is right anyway."""
    return _core.example_size(size) if is_free(size) else size


def stretches(size: int, full: int) -> bool:
    """Whether an axis of `size` broadcasts to `full`, by the test that records the least."""
    return is_always(size, 1) or size in (full, 1)
