"""Dotted names, such as `layers.0.weight`, for the things that containers and objects hold."""

import enum
import functools
import gc
import itertools
import sys
import types
from collections import ChainMap, OrderedDict, UserDict, UserList, deque
from collections.abc import Iterable, Iterator, ValuesView
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from burnish._core import Tensor
from burnish._errors import ArgumentError
from burnish._trees import _tree

_T = TypeVar("_T")
_Seen = dict[tuple[int, int], object]
# How many items of a collection inside an object are each looked into.
MAX_ITEMS = 1024
_ATOMS = frozenset({bool, int, float, complex, str, bytes, type(None)})
_MAPPINGS = (dict, UserDict, ChainMap, types.MappingProxyType)
_OPEN_CLASSES = (types.FunctionType, functools.partial, OrderedDict)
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
    # In a class, an iterator or an attribute of a parameter, where it has no name either.
    HIDDEN = 4


class Held(NamedTuple):
    name: str
    item: Any
    hold: Hold


# The key is `None` for what takes the name of its holder, as a wrapped layer does.
_Step = tuple[Any, Any, Hold]


def join(prefix: str, key: object) -> str:
    """Return the name of `key` inside the thing called `prefix`."""
    return f"{prefix}.{key}" if prefix else str(key)


def is_part(item: object) -> bool:
    """Whether `item` is a module or a parameter."""
    return hasattr(item, "_trainable") if isinstance(item, Tensor) else _tree.is_member(item)


def walk(
    root: object,
    *,
    loosest: Hold = Hold.UNORDERED,
    stop: tuple[type, ...] = (),
    seen: _Seen | None = None,
    hold: Hold = Hold.DIRECT,
) -> Iterator[Held]:
    """Yield `root` and all that it holds, depth first. Modules and `stop` are not entered.

    A container that is held directly appears under each of its names. Anything else is entered
    once, also over several walks that share `seen`.
    """
    seen = {} if seen is None else seen
    waiting: list[tuple[str, Any, Hold, tuple[int, ...]]] = [("", root, hold, ())]
    while waiting:
        name, item, hold, above = waiting.pop()
        yield Held(name, item, hold)
        kind = type(item)
        if issubclass(kind, Tensor):
            # A parameter's one attribute of its own says whether it is trainable.
            if (
                loosest is not Hold.HIDDEN
                or kind is Tensor
                or len(getattr(item, "__dict__", ())) < 2
            ):
                continue
        elif issubclass(kind, stop) or kind in _ATOMS or _tree.is_sealed(kind) or id(item) in above:
            continue
        is_plain = issubclass(kind, dict | list | tuple) or hasattr(kind, "_is_compiled")
        # Meeting it in a set must not hide a later place that has a name.
        mark = id(item), max(hold, Hold.INDIRECT)
        if hold is Hold.DIRECT and is_plain:
            above = (*above, id(item))
        elif loosest is Hold.DIRECT or mark in seen:
            continue
        else:
            seen[mark] = item
            if _is_data(item, seen):
                continue
        steps = _steps(item, loosest > Hold.DIRECT)
        for key, child, how in reversed(steps + _hidden(item) if loosest is Hold.HIDDEN else steps):
            if how <= loosest:
                path = name if key is None else join(name, key)
                waiting.append((path, child, how if how > hold else hold, above))


def _is_data(node: Any, seen: _Seen) -> bool:
    """Whether `node` is a long collection, such as a replay buffer, with no sign of a layer.

    Looking inside each of a million records would take longer than a step. So the first of
    each class and the last stand for the rest.
    """
    if type(node) not in (list, tuple, dict, deque) or len(node) <= MAX_ITEMS:
        return False
    items = list(node.values() if isinstance(node, dict) else node)
    kinds = list(map(type, items))
    samples = [items[-1], *(items[kinds.index(kind)] for kind in set(kinds))]
    return not any(is_part(x) for _, x, _ in walk(samples, seen=dict(seen), hold=Hold.INDIRECT))


def named_leaves(value: object, *, stop: tuple[type, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield what lists, tuples and dicts hold, by name. Instances of `stop` are not entered."""
    for name, item, _ in walk(value, loosest=Hold.DIRECT, stop=stop):
        if not isinstance(item, dict | list | tuple) or isinstance(item, stop):
            yield name, item


def _steps(node: Any, skip_atoms: bool) -> list[_Step]:
    """Return what `node` itself holds. It runs none of a user's properties or iterators."""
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
    if type(node) is not dict and is_record(type(node)):
        steps += [(key, x, Hold.INDIRECT) for key, x in _tree.attributes(node).items()]
    return steps


def _hidden(node: Any) -> list[_Step]:
    """Return what `node` holds where a copy of it, or a name, could not follow."""
    kind = type(node)
    if kind is dict or kind is list or kind is tuple:
        return []
    if isinstance(node, Tensor):
        return [(key, x, Hold.HIDDEN) for key, x in _tree.attributes(node).items()]
    if issubclass(kind, type):
        members = (vars(each).items() for each in node.__mro__ if is_users(each))
        return [
            (key, x, Hold.HIDDEN)
            for key, x in itertools.chain(*members)
            if not key.startswith("__") and type(x) is not types.FunctionType
        ]
    # A generator's frame holds whatever its code uses, such as a teacher that labels the data.
    is_native = kind.__module__ in (
        "builtins",
        "itertools",
        "collections",
        "_collections",
        "_queue",
    )
    if is_native and kind is not types.GeneratorType and not callable(node):
        is_holder = hasattr(kind, "__next__") or hasattr(kind, "qsize")
        return [(None, x, Hold.HIDDEN) for x in gc.get_referents(node)] if is_holder else []
    return [(None, kind, Hold.HIDDEN)] if is_users(kind) else []


def _items(node: Any, hold: Hold, skip_atoms: bool) -> list[_Step]:
    is_mapping = isinstance(node, _MAPPINGS)
    # A copy, since another thread may be filling it.
    pairs = list(node.items() if is_mapping else enumerate(node))
    steps: list[_Step] = [
        (str(key), x, hold) for key, x in pairs if not (skip_atoms and type(x) in _ATOMS)
    ]
    if is_mapping:
        steps += [(None, key, Hold.UNORDERED) for key, _ in pairs if type(key) not in _ATOMS]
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
    return kind in _OPEN_CLASSES or kind.__module__ == "queue" or is_users(kind)


def is_users(kind: type) -> bool:
    """Whether a class is the user's own, as far as its package tells."""
    return str(kind.__module__).partition(".")[0] not in _OPAQUE_PACKAGES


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
