"""Snapshots: objects, what was read from each, and the words for where that was."""

import gc
import operator
import threading
import weakref
import zlib
from collections import OrderedDict, deque
from collections.abc import Callable
from itertools import chain
from typing import Any, Literal

import numpy as np

from burnish._base._sizes import original
from burnish._guards.atoms import PLAIN, is_plain, same
from burnish._guards.layouts import of_class

# The reads of `_core.Checks`.
How = Literal["self", "type", "attribute", "key", "items", "elements", "call"]
# What to read from, if not from the object: its `vars`, or what a function makes of it.
Via = Callable[[Any], Any] | None

# The ways in which a value is used, as bits. Any code may do anything with one that is named.
# Burnish's search for parameters looks inside one that is searched, but does nothing else with it.
# Of one that is compared, only the identity matters, or an atom's value.
NAMED, SEARCHED, COMPARED = 1, 2, 4

ABSENT: Any = type("Absent", (), {})()


def real_vars(target: Any) -> Any:
    if issubclass(type(target), type):
        return of_class(target, "__dict__")
    return object.__getattribute__(target, "__dict__")


def thread_vars(local: threading.local) -> Any:
    return threading.local.__getattribute__(local, "__dict__")


def pairs(mapping: dict[Any, Any]) -> list[Any]:
    ordered = issubclass(type(mapping), OrderedDict)
    return list(chain.from_iterable((OrderedDict if ordered else dict).items(mapping)))


def members(collection: Any) -> list[Any]:
    if type(collection) is np.ndarray:
        return list(collection.flat)
    bases = (each for each in (set, frozenset, deque, list) if issubclass(type(collection), each))
    return list(next(bases, type(collection)).__iter__(collection))


def holds_only_atoms(collection: Any) -> bool:
    is_dict = issubclass(type(collection), dict)
    items = (
        chain(dict.keys(collection), dict.values(collection)) if is_dict else members(collection)
    )
    return PLAIN.issuperset(map(type, items))


def held(holder: object) -> list[Any]:
    """Return what an immutable native object refers to."""
    return [each for each in gc.get_referents(holder) if each is not type(holder)]


closure = operator.attrgetter("__closure__")


def contents(array: np.ndarray[Any, Any]) -> tuple[Any, ...]:
    return array.dtype.str, array.shape, array.strides, array.tobytes()


def checksum(memory: Any) -> int:
    """Return the CRC of an array or another buffer, without copying it whole."""
    total, flags = 0, ("external_loop", "buffered", "refs_ok", "zerosize_ok")
    for part in np.nditer(np.asarray(memory), flags, buffersize=1 << 15):  # type: ignore[arg-type]
        total = zlib.crc32(part.tobytes(), total)  # type: ignore[attr-defined]
    return total


def attribute_reader(name: str) -> Callable[[Any], Any]:
    return lambda target: object.__getattribute__(target, name)


def slot_reader(owner: type, name: str) -> Callable[[Any], Any]:
    # A class can hold a model through the closures of its methods.
    weak = weakref.ref(owner)
    return lambda target: real_vars(weak())[name].__get__(target)


def _perform(target: Any, via: Via, how: How, key: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Return the keys, if it is a dict that is read, and the values."""
    if via is not None:
        target = via(target)
    if how == "items":
        items = tuple(dict.items(target) if issubclass(type(target), dict) else target.items())
        return tuple(zip(*items, strict=True)) or ((), ())  # type: ignore[return-value]
    if how == "elements":
        return (), tuple((list if issubclass(type(target), list) else tuple).__iter__(target))
    if how == "type":
        return (), (type(target),)
    if how == "key":
        return (), (original(dict.get(target, key, ABSENT)),)
    if how == "self":
        return (), (target,)
    try:
        return (), (getattr(target, key) if how == "attribute" else key(target),)
    except (AttributeError, LookupError, ValueError):
        return (), (ABSENT,)


class Read:
    """Values as they were first seen. Those that have a use are followed, and guarded."""

    __slots__ = ("how", "key", "keys", "name", "uses", "values", "via")

    def __init__(self, target: Any, via: Via, how: How, key: Any, name: str | None) -> None:
        self.via, self.how, self.key, self.name = via, how, key, name
        self.keys, self.values = _perform(target, via, how, key)
        self.uses = [0] * len(self.values)

    def is_loose(self, at: int) -> bool:
        """Return whether a value only has to stay an atom, which holds no parameter."""
        value = self.values[at]
        return self.uses[at] == SEARCHED and type(value) is not tuple and is_plain(value)

    def added(self, target: Any) -> list[Any]:
        """Return the keys and the values that were not there at first."""
        old = {*map(id, self.keys + self.values)}
        return [
            x for x in chain(*_perform(target, self.via, self.how, self.key)) if id(x) not in old
        ]

    def difference(self, target: Any) -> tuple[Any, Any] | None:
        """Return the key and the present value of something that has changed, if anything has."""
        keys, values = _perform(target, self.via, self.how, self.key)
        now, then = keys + values, self.keys + self.values
        if len(now) == len(then) and (
            all(map(operator.is_, now, then)) or all(map(same, now, then))
        ):
            return None
        if self.how != "items":
            return (self.name, values[0] if values else ABSENT) if all(self.uses) else None
        new = dict(zip(keys, values, strict=True))
        for at, (key, value) in enumerate(zip(self.keys, self.values, strict=True)):
            # What no code could get at, another thread has changed.
            is_used = self.uses[at] and not self.is_loose(at)
            if key not in new or (is_used and not same(value, new[key])):
                return key, new.get(key, ABSENT)
        if len(keys) == len(self.keys) and all(map(same, keys, self.keys)):
            return None
        old = set(self.keys)
        key = next((key for key in keys if key not in old), None)
        return key, new.get(key, ABSENT)


class Node:
    """An object that the traced code can get at."""

    __slots__ = ("hold", "is_foreign", "origin", "reads", "role", "target", "use")

    def __init__(self, target: Any, origin: "Origin", is_foreign: bool) -> None:
        self.target, self.origin = target, origin
        # Whether it was found in a library's own state.
        self.is_foreign = is_foreign
        self.use = 0
        # How a guard knows it again: as this very object, the same but held strongly, or by its
        # type and parts alone.
        self.hold: Literal["identity", "strong", "value"] = "identity"
        self.role: Literal["object", "globals", "modules"] = "object"
        self.reads: dict[Any, Read] = {}

    def read(self, how: How, key: Any = None, via: Via = None, name: str | None = None) -> Read:
        """Take a snapshot, unless there is one. With a `name`, it is one of that attribute."""
        found = self.reads.get(index := (how, name or key, via))
        if found is None:
            found = self.reads[index] = Read(self.target, via, how, key, name)
        return found


# Words, or the node and the read that an object was first found by, with its key there.
Origin = str | tuple[Node, Read, Any]


def describe(origin: Origin) -> str:
    """Name a place, such as "an item of the attribute Net.history"."""
    prefix = ""
    while not isinstance(origin, str):
        node, read, key = origin
        target, is_class = node.target, issubclass(type(node.target), type)
        if node.role != "object":
            return f"{prefix}the {'global' if node.role == 'globals' else 'module'} {read.key}"
        if read.name or read.via is real_vars or read.via is thread_vars:
            owner = of_class(target if is_class else type(target), "__name__")
            owner = target.__name__ if type(target) is type(describe) else owner
            if (name := read.name or key) is None:
                return f"{prefix}an attribute of {owner}"
            return f"{prefix}the attribute {owner}.{name}"
        if read.how == "type":
            prefix = prefix or "the class of "
        elif read.how in ("items", "elements") or read.key in (contents, checksum):
            prefix = prefix or "an item of "
        origin = node.origin
    return prefix + origin
