"""What a run has changed outside itself, told from the snapshots."""

import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any

from burnish._guards import known, streams
from burnish._guards.atoms import same
from burnish._guards.layouts import of_class
from burnish._guards.reach import Reach
from burnish._guards.reads import ABSENT, NAMED, Node, describe, real_vars


def effects(reach: Reach, namespaces: Iterable[Node]) -> Iterator[tuple[str, bool]]:
    """Yield each effect in words, and whether it is certainly more than a cache being filled."""
    for node, state in reach.generators.items():
        source = streams.generator_source(node.target)
        if streams.generator_state(node.target) != state:
            yield f"it draws from {source}", True
        elif reach.names & known.RESEEDING_NAMES:
            yield f"it may read or set the state of a generator of {source}", False
    for node, position in reach.iterators.items():
        if streams.position(node.target) != position:
            yield advances(node), not node.is_foreign
    for node in (*namespaces, *reach.nodes.values()):
        for read in node.reads.values():
            if (difference := read.difference(node.target)) is not None:
                key, value = difference
                # Only another thread changes what is merely searched.
                is_cache = node.is_foreign or (node.role == "object" and not node.use & NAMED)
                is_cache = is_cache or type(value) is types.ModuleType
                is_new = read.via is real_vars and key not in read.keys
                is_cache = is_cache or (is_new and _is_cache(node.target, key, value))
                yield f"it changes {describe((node, read, key))}", not is_cache


def advances(node: Node) -> str:
    return f"it advances {describe(node.origin)}, an iterator"


def _is_cache(target: Any, name: object, value: object) -> bool:
    """Return whether a new attribute reads as it did before it was stored."""
    if issubclass(type(target), type):
        return str(name).startswith("__")
    classes = of_class(type(target), "__mro__")
    shared = next((real_vars(each)[name] for each in classes if name in real_vars(each)), ABSENT)
    return type(shared) is functools.cached_property or (
        shared is not ABSENT and same(shared, value)
    )
