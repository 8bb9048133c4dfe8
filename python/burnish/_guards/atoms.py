"""Immutable values, which are compared by value and hold no other object alive."""

import struct
from collections.abc import Hashable
from typing import Any

import numpy as np

from burnish._core import Device, DType

# The core's test "equal" tells apart any two values of these types that code could.
PLAIN = frozenset({int, float, bool, str, bytes, type(None), type(...), DType, Device})

# A deeper tuple is no atom, and so is guarded element by element, without recursion.
_MAX_DEPTH = 16

_bits = struct.Struct("d").pack


def atom_key(value: Any, depth: int = 0) -> Hashable | None:
    """Return a key that is equal only for interchangeable values, or None if `value` is no atom."""
    kind: Any = type(value)
    if kind is int or kind is str:
        return value  # type: ignore[no-any-return]
    if kind is float:
        # 0.0 == -0.0, but nan != nan.
        return kind, value if value and value == value else _bits(value)
    # A metaclass can make its classes unhashable.
    if type(kind) is type and kind in PLAIN:
        return kind, value
    if kind is tuple or kind is frozenset:
        parts = value
    elif kind is slice or kind is range:
        parts = value.start, value.stop, value.step
    elif kind is complex:
        parts = value.real, value.imag
    elif issubclass(kind, np.generic):
        # A structured scalar is a view of its array, and a subclass may have attributes.
        is_own = kind is value.dtype.type and kind is not np.void
        return (kind, value.dtype, value.tobytes()) if is_own else None
    elif issubclass(kind, np.dtype):
        return (kind, value) if value.names is None and value.metadata is None else None
    else:
        return None
    if depth == _MAX_DEPTH:
        return None
    keys = [atom_key(part, depth + 1) for part in parts]
    return None if any(key is None for key in keys) else (kind, *keys)


def is_plain(value: Any) -> bool:
    """Return whether the core can compare `value` by itself."""
    kind = type(value)
    if kind is tuple:
        return all(type(type(part)) is type and type(part) in PLAIN for part in value)
    return type(kind) is type and kind in PLAIN


def same(first: object, second: object) -> bool:
    """Return whether these are one object, or equal atoms."""
    return first is second or ((key := atom_key(first)) is not None and key == atom_key(second))
