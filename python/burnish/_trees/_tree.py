"""Taking nested containers apart into leaves, and putting them together again.

`split` alone knows the containers, and `_names.walk` builds on it to look into other objects. A
module is a leaf to both, and joins trees through `Member`.
"""

import dataclasses
import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from types import MemberDescriptorType
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeGuard

from burnish import _core
from burnish._core import Tensor
from burnish._errors import ArgumentError
from burnish._grads import Grads, Notes, Reached, Unreached, either, linked, with_mark
from burnish._trees._state_dict import StateDict

MAX_DEPTH = 100


class Member(Protocol):
    """A leaf with parameters of its own, such as a module."""

    def _trainable_parameters(self) -> dict[str, Tensor]: ...


def is_member(node: object) -> TypeGuard[Member]:
    return hasattr(type(node), "_trainable_parameters")


def is_sealed(kind: type) -> bool:
    """Whether a class keeps walkers out of its instances, even as a dataclass."""
    return hasattr(kind, "_is_tree_leaf")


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
    if kind is StateDict:
        return tuple(node), tuple(node.schemas.items()), node.values()
    if kind is Grads:
        return tuple(node), Notes(tuple(node._names.items())), node.values()
    if node is None:
        return None, None, ()
    if dataclasses.is_dataclass(kind) and not is_sealed(kind):
        fields = [f.name for f in dataclasses.fields(node) if hasattr(node, f.name)]
        # `__post_init__` may have set more than the fields.
        values = {name: getattr(node, name) for name in (*fields, *attributes(node))}
        if not isinstance(node, dict | list | tuple | set | deque):
            return tuple(values), None, values.values()
        # Like the output of a Hugging Face model, it may be a dict of some of its fields too.
        if isinstance(node, dict) and all(values.get(k, node) is x for k, x in dict.items(node)):
            return tuple(values), tuple(node), values.values()
    return None


def has_own_attributes(container: Any) -> bool:
    """Whether an `OrderedDict` or a named tuple has been given attributes, which `split` omits."""
    is_open = type(container) is OrderedDict or isinstance(container, tuple)
    return is_open and bool(getattr(container, "__dict__", None))


def attributes(node: object) -> dict[str, Any]:
    """Return what an object keeps in its `__dict__` and its slots."""
    found: dict[str, Any] = {}
    with suppress(AttributeError):
        found.update(object.__getattribute__(node, "__dict__"))
    for kind in type(node).__mro__:
        if "__slots__" in vars(kind):
            for name, slot in vars(kind).items():
                if isinstance(slot, MemberDescriptorType):
                    with suppress(AttributeError):
                        found[name] = slot.__get__(node)
    return found


def flatten(tree: Any, *, flags: bool = False) -> tuple[list[Any], Structure]:
    """Return the leaves and the structure.

    Inside a trace, a tensor may say whether a gradient was reached. With `flags` that tensor is a
    leaf too, and without, the gradient counts as reached.
    """
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves, 0, {}, flags)


def _flatten(
    node: Any, leaves: list[Any], depth: int, gradients: dict[int, Any], flags: bool
) -> Structure:
    parts = None if type(node) is Tensor else split(node)
    if parts is None:
        leaves.append(node)
        return None
    if depth == MAX_DEPTH:
        raise ArgumentError("tree", f"containers nest deeper than {MAX_DEPTH}, or in a circle")
    keys, extra, children = parts
    if type(node) is Grads:
        extra, hidden = node._notes(gradients, flags)
        children = [*children, *hidden]
    shapes = [_flatten(child, leaves, depth + 1, gradients, flags) for child in children]
    return Branch(type(node), keys, extra, tuple(shapes))


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _unflatten(structure, iter(leaves), {})


def _unflatten(
    structure: Structure, leaves: Iterator[Any], gradients: dict[int, Any] | None
) -> Any:
    """Without `gradients`, a `Grads` gets its links and none of its other notes."""
    if structure is None:
        return next(leaves)
    kind: Any
    kind, keys, extra, shapes = structure
    children = [_unflatten(child, leaves, gradients) for child in shapes]
    if keys is None:
        return None if kind is type(None) else getattr(kind, "_make", kind)(children)
    items = zip(keys, children, strict=False)
    if kind is Grads:
        grads = linked(items, extra.links)
        if gradients is not None:
            grads._restore(extra, children[len(keys) :], gradients)
        return grads
    if kind is StateDict:
        return StateDict(items, dict(extra))
    if kind in (dict, OrderedDict, defaultdict):
        return kind(extra, items) if kind is defaultdict else kind(items)
    # A dataclass's constructor may check or convert its fields, which here can be anything.
    base: Any = next(each for each in (OrderedDict, dict, object) if issubclass(kind, each))
    instance = base.__new__(kind)
    for name, child in items:
        object.__setattr__(instance, name, child)
    for name in extra or ():
        base.__setitem__(instance, name, getattr(instance, name))
    return instance


def replaced(tree: Any, leaves: Iterable[Any], *, flags: bool = True) -> Any:
    """Return `tree` with other leaves. A container whose leaves are the same stays itself."""
    return _replaced(tree, iter(leaves), flags)


def _replaced(node: Any, leaves: Iterator[Any], flags: bool) -> Any:
    if (parts := split(node)) is None:
        return next(leaves)
    structure: Structure
    if type(node) is Grads:
        old, structure = flatten(node, flags=flags)
        new = [next(leaves) for _ in old]
    else:
        old = list(parts[2])
        new = [_replaced(child, leaves, flags) for child in old]
        structure = Branch(type(node), parts[0], parts[1], (None,) * len(new))
    return node if all(map(operator.is_, old, new)) else unflatten(structure, new)


def gradient_keys(structure: Structure) -> Iterator[int]:
    """Yield the key of each tensor that a `Grads` in `structure` has a gradient for."""
    if structure is not None:
        if structure.kind is Grads:
            yield from (key for key, _ in structure.extra.links)
        for child in structure.children:
            yield from gradient_keys(child)


def paths(structure: Structure, above: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """Yield the keys, fields and positions that lead to each leaf."""
    if structure is None:
        yield above
        return
    # The keys of a result of `backward` are numbers of handles, which differ from run to run.
    links = structure.extra.links if structure.kind is Grads else ()
    unnamed = {key for key, name in links if key == name}
    keys = structure.keys or getattr(structure.kind, "_fields", ())
    for position, child in enumerate(structure.children):
        is_named = position < len(keys) and keys[position] not in unnamed
        yield from paths(child, (*above, keys[position] if is_named else position))


class Place(NamedTuple):
    """A leaf, and for a gradient, the `Grads` that holds it and its name there."""

    leaf: Any
    grads: Grads | None = None
    name: Any = None
    # Whether the structure has this very gradient at an earlier place.
    is_repeat: bool = False

    def reached(self) -> Reached:
        if self.grads is not None:
            return self.grads._reached(self.name)
        return self.leaf._mark.on(self.leaf) if type(self.leaf) is Unreached else True

    def mark(self, reached: Reached) -> None:
        if self.grads is not None:
            self.grads._mark(self.name, reached)


def places(structure: Structure, tree: Any, op: str) -> Iterator[Place]:
    """Yield what `tree` holds at each leaf of `structure`. Dicts are matched by key."""
    if structure is None:
        yield Place(tree)
        return
    children = _children_like(structure, tree, op)
    notes = structure.extra if structure.kind is Grads else Notes(())
    grads = tree if type(tree) is Grads else None
    names = structure.keys or range(len(children))
    for name, shape, child in zip(names, structure.children, children, strict=False):
        if shape is None:
            yield Place(child, grads, name, name in notes.repeats)
        else:
            yield from places(shape, child, op)
    for name in notes.flagged:
        device = _core.asarray(tree[name]).device
        yield Place(_core.asarray(Place(None, grads, name).reached(), device=device))


def leaves_like(structure: Structure, tree: Any, op: str) -> list[Any]:
    """Return the leaves of `places`."""
    return [place.leaf for place in places(structure, tree, op)]


def _children_like(structure: Branch, tree: Any, op: str) -> list[Any]:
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
        return [by_key[key] for key in structure.keys]
    if len(children) != (count := len(structure.children)):
        raise ArgumentError(op, f"the trees differ: expected {count} items, got {len(children)}")
    return children


def covering(structure: Structure, other: Structure) -> Structure:
    """Return `structure` with notes on its gradients that also hold for `other`, which fits it."""
    if structure is None or other is None:
        return structure
    keys = structure.keys or ()
    if structure.kind is Grads:
        notes = structure.extra.covering(other.extra if other.kind is Grads else Notes(()))
        children = structure.children[: len(keys)] + (None,) * len(notes.flagged)
        return structure._replace(extra=notes, children=children)
    by_key = dict(zip(other.keys or (), other.children, strict=False))
    theirs = [by_key[key] for key in keys] or other.children
    return structure._replace(children=tuple(map(covering, structure.children, theirs)))


def is_flat_grads(tree: Any) -> TypeGuard[Grads]:
    """Whether `tree` is one `Grads` of plain tensors, all reached, as most gradients are."""
    return type(tree) is Grads and not tree._marks and {*map(type, tree.values())} <= {Tensor}


def map_leaves(op: str, f: Callable[..., Any], tree: Any, rest: Sequence[Any] = ()) -> Any:
    """Do `tree.map`. A gradient stays unreached if all its terms are, and a shared one shared."""
    if is_flat_grads(tree) and all(type(x) is Grads and [*x] == [*tree] for x in rest):
        names, links = [*tree], [*tree._names.items()]
        values = [*zip(tree.values(), *[x.values() for x in rest], strict=True)]
        return linked(zip(names, [f(*row) for row in values], strict=True), links)
    structure = flatten(tree)[1]
    rows = list(zip(*(places(structure, each, op) for each in (tree, *rest)), strict=True))
    # Before `f`, which may write to the leaves.
    reached = [_is_reached(row) for row in rows]
    results: list[Any] = []
    done: dict[tuple[int, ...], Any] = {}
    for row, flag in zip(rows, reached, strict=True):
        leaves = [place.leaf for place in row]
        ids = tuple(map(id, leaves))
        if not (row[0].is_repeat and ids in done):
            done[ids] = f(*leaves)
        results.append(with_mark(done[ids], flag) if row[0].grads is None else done[ids])
    mapped = _unflatten(structure, iter(results), None)
    if any(each is not True for each in reached):
        for place, each in zip(places(structure, mapped, op), reached, strict=True):
            place.mark(each)
    return mapped


def _is_reached(row: tuple[Place, ...]) -> Reached:
    first = row[0]
    if not (type(first.leaf) is Unreached if first.grads is None else first.grads._marks):
        return True
    return either(place.reached() for place in row if _is_term(place))


def _is_term(place: Place) -> bool:
    """Whether a leaf may be a gradient. A parameter, as in weight decay, or a number is none."""
    is_array = hasattr(place.leaf, "__array__") and not hasattr(place.leaf, "_trainable")
    return is_array or place.grads is not None
