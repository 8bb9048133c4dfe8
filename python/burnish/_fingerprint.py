"""Snapshots of Python values, which are equal exactly when a trace would see no difference."""

import dataclasses
import weakref
from collections import deque
from collections.abc import Hashable
from types import MethodType, ModuleType
from typing import Any

import numpy as np

from burnish._core import Tensor, gradient_key
from burnish._tree import MAX_DEPTH

_PLAIN = frozenset({int, str, bytes, type(None)})


class _Identity:
    """Equal only for the same object, which it keeps alive only if it has to."""

    __slots__ = ("_id", "_target")

    def __init__(self, target: object) -> None:
        self._id = id(target)
        self._target: Any
        try:
            self._target = weakref.ref(target)
        except TypeError:
            self._target = lambda: target

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        # An id can be used again, but then the old reference is dead.
        return isinstance(other, _Identity) and self._target() is other._target() is not None


def fingerprint(value: Any, opened: tuple[int, ...] = (), *, deep: bool = True) -> Hashable:
    """Describe numbers, strings and containers by value, and anything else by identity.

    A plain object, such as a configuration, is also described by its attributes, though the
    objects among those only by identity. `opened` holds the containers that `value` is inside.
    """
    kind: Any = type(value)
    if kind in _PLAIN:
        return value  # type: ignore[no-any-return]
    if kind is bool or kind is float:
        # As text, since True == 1 == 1.0 and 0.0 == -0.0, but nan != nan.
        return kind, repr(value)
    if isinstance(value, Tensor):
        return Tensor, gradient_key(value), getattr(value, "_trainable", None)
    if hasattr(kind, "_is_watched") or id(value) in opened or len(opened) == MAX_DEPTH:
        return _Identity(value)

    opened += (id(value),)
    if isinstance(value, dict):
        return (
            kind,
            tuple(value),
            tuple([fingerprint(v, opened, deep=deep) for v in value.values()]),
        )
    if isinstance(value, tuple | list | deque | set | frozenset):
        return kind, tuple([fingerprint(item, opened, deep=deep) for item in value])
    if hasattr(kind, "__dataclass_fields__"):
        fields = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        return kind, fingerprint(fields, opened, deep=deep)
    if isinstance(value, np.generic):
        return kind, value.tobytes()
    if kind is slice:
        return kind, fingerprint((value.start, value.stop, value.step), opened)
    if kind is MethodType:
        return _Identity(value.__func__), _Identity(value.__self__)
    if isinstance(value, Hashable) and kind.__eq__ is not object.__eq__:
        return kind, value
    if deep and hasattr(value, "__dict__") and not (callable(value) or kind is ModuleType):
        return _Identity(value), fingerprint(vars(value), opened, deep=False)
    return _Identity(value)
