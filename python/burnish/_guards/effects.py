"""What a run has changed outside itself, told from the snapshots."""

import functools
import operator
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from burnish._guards import bytecode, known, reads, streams
from burnish._guards.atoms import same
from burnish._guards.layouts import of_class
from burnish._guards.reach import Reach
from burnish._guards.reads import ABSENT, NAMED, Node, Read, describe, real_vars


class Effect(NamedTuple):
    words: str
    # False if it may be no more than a cache being filled, or the work of another thread.
    is_certain: bool
    # The snapshot of a user's value that has changed.
    place: tuple[Node, Read] | None = None


def effects(reach: Reach, namespaces: Iterable[Node]) -> Iterator[Effect]:
    for node, state in reach.generators.items():
        source = streams.generator_source(node.target)
        if streams.generator_state(node.target) != state:
            yield Effect(f"it draws from {source}", True)
        elif reach.names & known.RESEEDING_NAMES:
            yield Effect(f"it may read or set the state of a generator of {source}", False)
    for node, position in reach.iterators.items():
        if streams.position(node.target) != position:
            yield Effect(advances(node), not node.is_foreign)
    for node in (*namespaces, *reach.nodes.values()):
        for read in node.reads.values():
            if (difference := read.difference(node.target)) is not None:
                key, value = difference
                words = f"it changes {describe((node, read, key))}"
                is_own_work = type(value) is not types.ModuleType and _can_store(
                    reach, node, read, key
                )
                if not is_own_work or not _is_the_users(reach, node):
                    yield Effect(words, False)
                else:
                    is_new = read.via is real_vars and key not in read.keys
                    is_cache = is_new and _is_cache(node.target, key, value)
                    yield Effect(words, not is_cache, (node, read))


def advances(node: Node) -> str:
    return f"it advances {describe(node.origin)}, an iterator"


def _can_store(reach: Reach, node: Node, read: Read, key: Any) -> bool:
    """Return whether the code that has run could have made a change, and not only other threads."""
    name = read.key if read.how == "key" else key if read.via is real_vars else None
    if name is None or reach.is_open(node.target):
        return True
    stores = map(bytecode.stored, reach.has_run.values())
    return any(names is None or name in names for names in stores)


def _is_the_users(reach: Reach, node: Node) -> bool:
    """Return whether an object is neither a library's cache nor out of the function's reach."""
    if node.is_foreign or (node.role == "object" and not node.use & NAMED):
        return False
    if isinstance(node.origin, str):
        return True
    owner, _, name = node.origin
    classes = reach.layout(type(owner.target)).own
    return not any(name in known.OWN_CACHES.get(each, ()) for each in classes)


def _is_cache(target: Any, name: object, value: object) -> bool:
    """Return whether a new attribute reads as it did before it was stored."""
    if issubclass(type(target), type):
        return str(name).startswith("__")
    classes = of_class(type(target), "__mro__")
    shared = next((real_vars(each)[name] for each in classes if name in real_vars(each)), ABSENT)
    return type(shared) is functools.cached_property or same(shared, value)


def undo(node: Node, read: Read) -> None:
    """Put back what a snapshot saw, in any place that can hold a tensor."""
    _store(node.target, read, read.keys, read.values)


def rewrite(node: Node, read: Read, replace: Callable[[Any], Any]) -> None:
    """Apply `replace` to what a place holds now."""
    now = Read(node.target, read.via, read.how, read.key, read.name)
    values = tuple(map(replace, now.values))
    if not all(map(operator.is_, values, now.values)):
        _store(node.target, read, now.keys, values)


def _store(target: Any, read: Read, keys: tuple[Any, ...], values: tuple[Any, ...]) -> None:
    if read.how == "key":
        target.pop(read.key) if values[0] is ABSENT else target.update({read.key: values[0]})
    elif read.how == "items" and issubclass(type(target), type):
        then, now = dict(zip(keys, values, strict=True)), real_vars(target)
        for name in now.keys() - then.keys():
            type.__delattr__(target, name)
        for name in [name for name in then if then[name] is not now.get(name, ABSENT)]:
            type.__setattr__(target, name, then[name])
    elif read.how == "items":
        _refill(read.via(target) if read.via else target, zip(keys, values, strict=True))
    elif read.via is reads.pairs:
        _refill(target, zip(values[::2], values[1::2], strict=True))
    elif read.how == "elements" and issubclass(type(target), list | deque | set):
        _refill(target, values)
    elif type(target) is types.CellType or (read.how == "call" and read.name):
        name = read.name or read.key
        if values[0] is ABSENT:
            object.__delattr__(target, name)
        elif not name.startswith("__"):
            object.__setattr__(target, name, values[0])


def _refill(collection: Any, items: Iterable[Any]) -> None:
    collection.clear()
    if isinstance(collection, dict):
        for key, value in items:
            collection[key] = value
    else:
        (collection.update if isinstance(collection, set) else collection.extend)(items)
