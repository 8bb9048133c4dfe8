"""Dotted names, such as `layers.0.weight`, for the things that containers and objects hold."""

import enum
import functools
import sys
import types
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Iterable, Iterator, ValuesView
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from burnish import _tree
from burnish._core import Tensor
from burnish._errors import ArgumentError

_T = TypeVar("_T")
_ATOMS = frozenset({bool, int, float, complex, str, bytes, type(None)})
_MAPPINGS = (dict, UserDict, ChainMap, types.MappingProxyType)
# Their objects, such as loggers and tokenizers, are no holders of a user's layers.
_OPAQUE_PACKAGES = frozenset({*sys.stdlib_module_names, "burnish", "numpy", "pandas", "torch"})


class Hold(enum.IntEnum):
    """How something is held. A path is as loose as its loosest step."""

    # In a list, a tuple or a dict, or under `jit`.
    DIRECT = 0
    # Under another transform, a decorator or a partial.
    WRAPPED = 1
    # In any other object, behind a bound method, or in a closure.
    INDIRECT = 2
    # In a set or as a key, where it has no name.
    UNORDERED = 3


class Held(NamedTuple):
    name: str
    item: Any
    hold: Hold


# The key is `None` for what takes the name of its holder, as a wrapped layer does.
_Step = tuple[Any, Any, Hold]


def join(prefix: str, key: object) -> str:
    """Return the name of `key` inside the thing called `prefix`."""
    return f"{prefix}.{key}" if prefix else str(key)


def walk(
    root: object,
    *,
    loosest: Hold = Hold.UNORDERED,
    stop: tuple[type, ...] = (),
    seen: dict[tuple[int, bool], object] | None = None,
) -> Iterator[Held]:
    """Yield `root` and all that it holds, depth first. Modules and `stop` are not entered.

    A container that is held directly appears under each of its names. Anything else is entered
    once, also over several walks that share `seen`.
    """
    seen = {} if seen is None else seen
    waiting: list[tuple[Held, tuple[int, ...]]] = [(Held("", root, Hold.DIRECT), ())]
    while waiting:
        held, above = waiting.pop()
        yield held
        name, item, hold = held
        if type(item) in _ATOMS or isinstance(item, (Tensor, *stop)) or id(item) in above:
            continue
        steps = [step for step in _steps(item, loosest > Hold.DIRECT) if step[2] <= loosest]
        if hold is Hold.DIRECT and all(step[2] is Hold.DIRECT for step in steps[:1]):
            above = (*above, id(item))
        elif (id(item), hold is Hold.UNORDERED) in seen:
            continue
        else:
            # Meeting it in a set must not hide a later place that has a name.
            seen[id(item), hold is Hold.UNORDERED] = item
        for key, child, how in reversed(steps):
            path = name if key is None else join(name, key)
            waiting.append((Held(path, child, max(hold, how)), above))


def named_leaves(value: object, *, stop: tuple[type, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield what lists, tuples and dicts hold, by name. Instances of `stop` are not entered."""
    for name, item, _ in walk(value, loosest=Hold.DIRECT, stop=stop):
        if not isinstance(item, dict | list | tuple) or isinstance(item, stop):
            yield name, item


def _steps(node: Any, skip_atoms: bool) -> list[_Step]:
    """Return what `node` itself holds. It runs none of a user's properties or iterators."""
    if _tree.is_sealed(type(node)):
        return []
    if isinstance(node, dict | list | tuple):
        steps = _items(node, Hold.DIRECT, skip_atoms)
    elif isinstance(node, (deque, ValuesView, UserList, *_MAPPINGS)):
        steps = _items(node, Hold.INDIRECT, skip_atoms)
    elif isinstance(node, set | frozenset):
        steps = [(None, x, Hold.UNORDERED) for _, x, _ in _items(node, Hold.UNORDERED, True)]
    elif isinstance(node, np.ndarray):
        steps = _items(node.ravel(), Hold.INDIRECT, True) if node.dtype == object else []
    else:
        steps = list(_behind(node)) if callable(node) else []
    if is_record(type(node)):
        steps += [(key, x, Hold.INDIRECT) for key, x in _attributes(node).items()]
    return steps


def _items(node: Any, hold: Hold, skip_atoms: bool) -> list[_Step]:
    is_mapping = isinstance(node, _MAPPINGS)
    steps: list[_Step] = []
    # A vocabulary or a table of numbers is passed over at the speed of `map`.
    if not (skip_atoms and _ATOMS.issuperset(map(type, node.values() if is_mapping else node))):
        pairs = node.items() if is_mapping else enumerate(node)
        steps = [(str(k), x, hold) for k, x in pairs if not (skip_atoms and type(x) in _ATOMS)]
    if is_mapping and not _ATOMS.issuperset(map(type, node)):
        steps += [(None, key, Hold.UNORDERED) for key in node]
    return steps


def _behind(function: Any) -> Iterator[_Step]:
    """Yield what a callable holds."""
    own = getattr(function, "__dict__", {})
    if isinstance(function, type):
        return
    if isinstance(function, types.MethodType) or "__self__" in own:
        yield None, function.__self__, Hold.INDIRECT
        return
    if "__wrapped__" in own:
        is_compiled = hasattr(function, "_is_compiled")
        yield None, own["__wrapped__"], Hold.DIRECT if is_compiled else Hold.WRAPPED
    if isinstance(function, functools.partial):
        yield None, function.func, Hold.WRAPPED
        yield "args", function.args, Hold.INDIRECT
        yield "keywords", function.keywords, Hold.INDIRECT
    elif isinstance(function, types.FunctionType):
        cells = function.__closure__ or ()
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            # A cell is empty until its variable is bound.
            with suppress(ValueError):
                yield name, cell.cell_contents, Hold.INDIRECT
        yield "defaults", function.__defaults__, Hold.INDIRECT
        yield "defaults", function.__kwdefaults__, Hold.INDIRECT


def is_record(kind: type) -> bool:
    """Whether the attributes of a class's instances are the user's to fill."""
    if issubclass(kind, type | types.ModuleType):
        return False
    if hasattr(kind, "__dataclass_fields__") or kind.__name__.endswith("Namespace"):
        return True
    return str(kind.__module__).partition(".")[0] not in _OPAQUE_PACKAGES


def _attributes(node: object) -> dict[str, Any]:
    """Return what an object keeps in its `__dict__` and its slots."""
    found: dict[str, Any] = {}
    with suppress(AttributeError):
        found.update(object.__getattribute__(node, "__dict__"))
    for kind in type(node).__mro__:
        if "__slots__" in vars(kind):
            for name, slot in vars(kind).items():
                if isinstance(slot, types.MemberDescriptorType):
                    with suppress(AttributeError):
                        found[name] = slot.__get__(node)
    return found


def by_name(op: str, named: Iterable[tuple[str, _T]]) -> dict[str, _T]:
    """Gather pairs into a dict, refusing to let one object hide another of the same name."""
    result: dict[str, _T] = {}
    for name, item in named:
        if result.setdefault(name, item) is not item:
            raise ArgumentError(
                op, f"two tensors are both named {name!r}; rename one of them", {"name": name}
            )
    return result


def distinct(named: dict[str, _T]) -> dict[str, _T]:
    """Keep each object once, under its first name."""
    first: dict[int, tuple[str, _T]] = {}
    for name, item in named.items():
        first.setdefault(id(item), (name, item))
    return dict(first.values())
