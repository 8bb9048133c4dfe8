"""Taking nested containers apart into leaves, and putting them together again."""

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from burnish._core import Tensor
from burnish._errors import ArgumentError
from burnish._grads import Grads, linked

MAX_DEPTH = 100


class Branch(NamedTuple):
    """A container without its leaves. It is hashable, so it can be part of a signature."""

    kind: type
    keys: tuple[Any, ...] | None
    extra: Any
    children: tuple["Structure", ...]


# `None` stands for a leaf.
Structure: TypeAlias = Branch | None


def split(node: Any) -> tuple[tuple[Any, ...] | None, Any, Iterable[Any]] | None:
    """Return a container's keys, what else rebuilds it, and its children; or None for a leaf."""
    kind = type(node)
    if kind is tuple or kind is list or (isinstance(node, tuple) and hasattr(node, "_make")):
        return None, None, node
    if kind is dict or kind is OrderedDict:
        return tuple(node), None, node.values()
    if kind is defaultdict:
        return tuple(node), node.default_factory, node.values()
    if kind is Grads:
        return tuple(node), tuple(node._names.items()), node.values()
    if node is None:
        return None, None, ()
    if dataclasses.is_dataclass(kind) and not hasattr(kind, "_is_watched"):
        fields = [f.name for f in dataclasses.fields(node) if hasattr(node, f.name)]
        # `__post_init__` may have set more than the fields.
        names = tuple(dict.fromkeys([*fields, *getattr(node, "__dict__", ())]))
        return names, None, [getattr(node, name) for name in names]
    return None


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves, 0)


def _flatten(node: Any, leaves: list[Any], depth: int) -> Structure:
    parts = None if type(node) is Tensor else split(node)
    if parts is None:
        leaves.append(node)
        return None
    if depth == MAX_DEPTH:
        raise ArgumentError("tree", f"containers nest deeper than {MAX_DEPTH}, or in a circle")
    keys, extra, children = parts
    return Branch(
        type(node), keys, extra, tuple([_flatten(c, leaves, depth + 1) for c in children])
    )


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _unflatten(structure, iter(leaves))


def _unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind: Any
    kind, keys, extra, shapes = structure
    children = [_unflatten(child, leaves) for child in shapes]
    if keys is None:
        return None if kind is type(None) else getattr(kind, "_make", kind)(children)
    items = zip(keys, children, strict=True)
    if kind is Grads:
        return linked(items, extra)
    if issubclass(kind, dict):
        return kind(extra, items) if kind is defaultdict else kind(items)
    # A dataclass's constructor may check or convert its fields, which here can be anything.
    instance = object.__new__(kind)
    for name, child in items:
        object.__setattr__(instance, name, child)
    return instance


def gradient_keys(structure: Structure) -> Iterator[int]:
    """Yield the key of each tensor that a `Grads` in `structure` has a gradient for."""
    if structure is not None:
        if structure.kind is Grads:
            yield from (key for key, _ in structure.extra)
        for child in structure.children:
            yield from gradient_keys(child)


def leaves_like(structure: Structure, tree: Any, op: str) -> list[Any]:
    """Return what `tree` holds at each leaf of `structure`. Dicts are matched by key."""
    if structure is None:
        return [tree]
    parts = split(tree)
    both_dicts = isinstance(tree, dict) and issubclass(structure.kind, dict)
    if parts is None or not (both_dicts or type(tree) is structure.kind):
        expected, got = structure.kind.__name__, type(tree).__name__
        raise ArgumentError(op, f"the trees differ: expected a {expected}, got a {got}")
    keys, children = parts[0], list(parts[2])
    if keys is not None and structure.keys is not None:
        if set(keys) != set(structure.keys):
            raise ArgumentError(op, f"the trees differ: expected keys {structure.keys}, got {keys}")
        by_key = dict(zip(keys, children, strict=True))
        children = [by_key[key] for key in structure.keys]
    if len(children) != len(structure.children):
        expected_count = len(structure.children)
        raise ArgumentError(
            op, f"the trees differ: expected {expected_count} items, got {len(children)}"
        )
    pairs = zip(structure.children, children, strict=True)
    return [leaf for shape, child in pairs for leaf in leaves_like(shape, child, op)]
