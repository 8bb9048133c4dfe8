"""Snapshots of Python values, which are equal exactly when a trace would see no difference."""

import functools
import sys
import weakref
from collections import deque
from collections.abc import Hashable, Iterator
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from burnish._core import Tensor
from burnish._tree import MAX_DEPTH

# How many objects deep attributes are followed, and the largest array compared by its elements.
# Both bound what every call of a compiled function pays.
OBJECT_DEPTH = 3
ARRAY_ELEMENTS = 4096

_PLAIN = frozenset({int, str, bytes, type(None)})
_CONTAINERS = (tuple, list, deque, set, frozenset)


class _Identity:
    """Equal only for the same object, which it keeps alive only if it has to."""

    __slots__ = ("_id", "target")

    def __init__(self, target: object) -> None:
        self._id = id(target)
        self.target: Any
        try:
            self.target = weakref.ref(target)
        except TypeError:
            self.target = lambda: target

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        # An id can be used again, but then the old reference is dead.
        return isinstance(other, _Identity) and self.target() is other.target() is not None


def fingerprint(value: Any, opened: tuple[int, ...] = (), depth: int = OBJECT_DEPTH) -> Hashable:
    """Describe data by value, and other objects by their identity and their attributes.

    `opened` holds the ids of what `value` is inside.
    """
    kind: Any = type(value)
    if kind in _PLAIN:
        return value  # type: ignore[no-any-return]
    if kind is bool or kind is float:
        # True == 1 == 1.0 and 0.0 == -0.0, but nan != nan.
        return kind, value if value and value == value else repr(value)
    if isinstance(value, Tensor):
        # Quicker than `_Identity`. With equal ids, the references are the same one or one is dead,
        # so comparing them never reaches the elementwise `==`.
        return id(value), weakref.ref(value), getattr(value, "_trainable", None)
    watched = kind not in _CONTAINERS and hasattr(kind, "_is_watched")
    if watched or id(value) in opened or len(opened) == MAX_DEPTH:
        return _Identity(value)

    opened += (id(value),)
    if isinstance(value, dict):
        return kind, tuple(value), tuple([fingerprint(v, opened, depth) for v in value.values()])
    if isinstance(value, _CONTAINERS):
        return kind, tuple([fingerprint(item, opened, depth) for item in value])
    if isinstance(value, np.ndarray | np.generic):
        small = value.size <= ARRAY_ELEMENTS
        return (value.dtype, value.shape, value.tobytes()) if small else _Identity(value)
    if kind is slice:
        return kind, fingerprint((value.start, value.stop, value.step), opened, depth)
    if kind is MethodType:
        return _Identity(value.__func__), _Identity(value.__self__)

    if hasattr(kind, "__array__"):
        # Another library's array, whose `==` is elementwise.
        return _Identity(value)

    attributes = _attributes(value) if depth and _holds_settings(kind) else {}
    state = fingerprint(attributes, opened, depth - 1)
    if attributes and (kind is SimpleNamespace or hasattr(kind, "__dataclass_fields__")):
        return kind, state
    by_value = kind.__eq__ is not object.__eq__ and isinstance(value, Hashable)
    return kind, value if by_value else _Identity(value), state


@functools.lru_cache(maxsize=256)
def _holds_settings(kind: type) -> bool:
    """False for code and for the likes of loggers and locks, whose insides are their own affair."""
    if issubclass(kind, type | FunctionType | ModuleType) or hasattr(kind, "_is_compiled"):
        return False
    package = kind.__module__.partition(".")[0]
    return package not in sys.stdlib_module_names or package in ("types", "argparse", "collections")


def _attributes(value: object) -> dict[str, Any]:
    """Return what an object keeps in its `__dict__` and its slots."""
    state: Any = object.__getstate__(value)
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}


def referents(snapshot: object) -> Iterator[Any]:
    """Yield each object that a fingerprint knows by identity alone, and does not keep alive."""
    if isinstance(snapshot, _Identity):
        snapshot = snapshot.target
    if isinstance(snapshot, weakref.ref):
        yield snapshot()
    elif isinstance(snapshot, tuple):
        for part in snapshot:
            yield from referents(part)
