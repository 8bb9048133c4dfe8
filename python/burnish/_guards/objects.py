"""What leads from an instance, a class or a function to other objects."""

import abc
import contextvars
import functools
import gc
import operator
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

from burnish import _core
from burnish._core import Tensor
from burnish._guards import known, natives, reads
from burnish._guards.atoms import is_plain
from burnish._guards.layouts import Layout, module_of, of_class
from burnish._guards.reach import Reach
from burnish._guards.reads import COMPARED, NAMED, SEARCHED, Node, Read, real_vars

# The attributes that hold the whole state of a native class's instances.
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.CellType: ("cell_contents",),
    types.GenericAlias: ("__origin__",),
    slice: ("start", "stop", "step"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    defaultdict: ("default_factory",),
    deque: ("maxlen",),
}
# The functions that give the state of others.
_GETTERS: dict[type, Callable[[Any], Any]] = {
    int: int.__int__,
    float: float.__float__,
    str: str.__str__,
    bytes: bytes.__bytes__,
    weakref.ref: weakref.ref.__call__,
    contextvars.ContextVar: contextvars.ContextVar.get,
}
_HOLDERS = frozenset({types.MappingProxyType, operator.itemgetter, *known.REFLECTIVE_CLASSES})
_COLLECTIONS = frozenset({list, tuple, dict, OrderedDict, defaultdict, set, frozenset, deque})
_BASES = frozenset(
    {object, Tensor, types.SimpleNamespace, threading.local, *_PARTS, *_GETTERS}
    | _HOLDERS
    | _COLLECTIONS
)
# Any instance of these with the same parts will do for another.
_VALUES = frozenset({types.MethodType, types.CellType, slice, tuple, frozenset})
_WRAPPED = ("__wrapped__", "__self__")
_OF_A_CALL = ("__code__", "__defaults__", "__kwdefaults__")


def settle(reach: Reach) -> None:
    """Look inside each object that is pending, and inside those that it leads to."""
    while reach.pending:
        node = reach.pending.pop()
        kind = type(node.target)
        if kind is types.FunctionType:
            _function(reach, node)
            continue
        layout = reach.layout(kind)
        if layout.is_module:
            # Burnish hands out modules and parameters from wherever it finds them.
            node.use |= NAMED | SEARCHED
        elif layout.base is Tensor:
            node.use |= NAMED
        if issubclass(kind, type):
            if node.use & NAMED:
                _class(reach, node)
        elif issubclass(kind, types.ModuleType):
            if node.use & NAMED:
                reach.loose_modules.setdefault(node, set())
                reach.follow(node, node.read("type"))
        elif layout.base not in _BASES or kind is object or layout.lineage & known.WEAK_CONTAINERS:
            natives.look_at(reach, node, layout)
            if node.use & SEARCHED:
                _attributes(reach, node, layout, SEARCHED)
        elif node.use & (NAMED | SEARCHED):
            _instance(reach, node, layout)


def start(reach: Reach, code: types.CodeType) -> None:
    """Follow the closures and defaults of the functions with this code, which is about to run."""
    reach.has_run[id(code)] = code
    for node in reach.not_run.pop(id(code), ()):
        _enclosed(reach, node, NAMED)


def _follow_all(reach: Reach, node: Node, read: Read) -> None:
    for at in range(len(read.values)):
        reach.follow(node, read, at, node.use)


def _instance(reach: Reach, node: Node, layout: Layout) -> None:
    base: Any = layout.base
    if not layout.is_native:
        reach.follow(node, node.read("type"), use=NAMED if node.use & NAMED else COMPARED)
    if base in _VALUES and not layout.has_dict:
        node.hold = "value"
    for part in _PARTS.get(base, ()):
        _follow_all(reach, node, node.read("attribute", part))
    if base in _COLLECTIONS:
        _follow_all(reach, node, _collection(node, base))
    elif base in _GETTERS and node.use & NAMED:
        reach.follow(node, node.read("call", _GETTERS[base]))
        node.hold = "strong" if base is contextvars.ContextVar else node.hold
    elif base in _HOLDERS:
        # Each module's class has a proxy, for which a guard need run no Python.
        via = gc.get_referents if base is types.MappingProxyType else reads.held
        _follow_all(reach, node, node.read("elements", via=via))
        if base in known.REFLECTIVE_CLASSES and node.use & NAMED:
            reach.open_all()
    elif base is types.SimpleNamespace and node.use & NAMED:
        # Its `==` and its `repr` read every attribute.
        node.use |= SEARCHED | COMPARED

    only = next((known.ONLY[each] for each in layout.lineage & known.ONLY.keys()), None)
    if (only := known.OF_COMPILED if layout.is_compiled else only) is None:
        _attributes(reach, node, layout, node.use)
        return
    node.hold = "identity" if only else "strong"
    for name in only:
        _follow_all(reach, node, node.read("call", reads.attribute_reader(name), name=name))


def _collection(node: Node, base: type) -> Read:
    if node.use == SEARCHED and base is not tuple:
        # A history of losses may grow, for all that the search for parameters cares.
        atoms = node.read("call", reads.holds_only_atoms)
        if atoms.values[0] is True:
            atoms.uses[0] = COMPARED
            return atoms
    if base is list or base is tuple:
        return node.read("elements")
    if not issubclass(base, dict):
        return node.read("elements", via=reads.members)
    # A guard holds the keys of "items" strongly, and does not see an OrderedDict's own order.
    if base is OrderedDict or not all(map(is_plain, dict.keys(node.target))):
        return node.read("elements", via=reads.pairs)
    return node.read("items")


def _attributes(reach: Reach, node: Node, layout: Layout, use: int) -> None:
    """Follow what an instance keeps in its dict and its slots."""
    places = [
        (node.read("call", reads.slot_reader(owner, name), name=name), 0, name)
        for owner, name in (layout.slots if use & NAMED or layout.is_record else ())
    ]
    is_local = layout.base is threading.local
    if (layout.has_dict or is_local) and (use & NAMED or layout.is_record or layout.is_callable):
        read = node.read("items", via=reads.thread_vars if is_local else real_vars)
        places += [(read, at, str(key)) for at, key in enumerate(read.keys)]
    searched = SEARCHED if layout.is_module else use & ~NAMED
    for read, at, name in places:
        if name in layout.unguarded:
            continue
        if use & SEARCHED and (layout.is_record or name in _WRAPPED):
            # Comparing a layer's own setting is quicker than checking that it is still an atom.
            is_setting = name in layout.settings and is_plain(read.values[at])
            reach.follow(node, read, at, COMPARED if is_setting else searched)
        if use & NAMED and name in layout.spelled:
            reach.follow_if_spelled(node, read, at, name)
        elif use & NAMED:
            reach.follow_if_named(node, read, at, name)


def _class(reach: Reach, node: Node) -> None:
    cls = node.target
    module, name = module_of(cls), of_class(cls, "__name__")
    trust, layout = known.trust_in(module), reach.layout(cls)
    if known.is_stateful(module, name) or (layout.is_native and not known.is_pure_native(cls)):
        reach.doubt(f"it uses {module}.{name}, which may keep state")
    if layout.is_native and cls is not Tensor:
        if cls in known.REFLECTIVE_CLASSES:
            reach.open_all()
        return
    if trust != "none" or module == "logging":
        # `type` and `make_dataclass` leave the name of a library in a user's class.
        is_own = cls is Tensor or getattr(sys.modules.get(module), "__dict__", {}).get(name) is cls
        if is_own and not (trust == "burnish" and reach.is_proving):
            return
    node.is_foreign = node.is_foreign or (trust == "none" and known.is_installed(module))
    read = node.read("items", via=real_vars)
    for at, (key, member) in enumerate(zip(map(str, read.keys), read.values, strict=True)):
        kind = type(member)
        if key in ("__dict__", "__weakref__", "__annotations__"):
            continue
        if any(kind is each for each in natives.METHODS) and member.__name__ == key:
            # It does what the native base does, which has been judged with the instance.
            reach.follow(node, read, at, COMPARED)
        elif (trust != "burnish" and kind is types.FunctionType) or _is_special(key, member):
            # The interpreter and native code call methods that no Python code names.
            reach.follow(node, read, at)
        else:
            reach.follow_if_named(node, read, at, key)
    # An attribute is quicker to read, but a metaclass could answer for it.
    if type(cls) is type:
        reach.follow(node, node.read("attribute", "__bases__", name="__bases__"))
    else:
        reach.follow(node, node.read("call", _bases, name="__bases__"))
    if trust != "burnish":
        reach.follow(node, node.read("call", _class_name, name="__name__"))
        reach.follow(node, node.read("type"))
    if trust == "none" and "_abc_impl" in read.keys and not layout.own:
        reach.follow(node, node.read("call", _registrations))


_bases = vars(type)["__bases__"].__get__
_class_name = vars(type)["__name__"].__get__


def _registrations(_: type) -> object:
    """Return a number that changes when any abstract class gets a virtual subclass."""
    return abc.get_cache_token()


def _is_special(name: str, member: object) -> bool:
    """Return whether a class's member is a special method, or None in place of one."""
    if not name.startswith("__"):
        return False
    members = (real_vars(each) for each in of_class(type(member), "__mro__"))
    return member is None or any("__get__" in each or "__call__" in each for each in members)


def _function(reach: Reach, node: Node) -> None:
    function = node.target
    reach.functions_by_globals.setdefault(id(function.__globals__), function)
    if _is_fixed(function):
        return
    if id(function.__code__) in reach.has_run:
        _enclosed(reach, node, NAMED)
    else:
        reach.not_run.setdefault(id(function.__code__), []).append(node)
    is_trusted = known.trust_in(known.module_name(function.__globals__)) != "none"
    if function.__closure__ or not is_trusted:
        _attributes(reach, node, reach.layout(types.FunctionType), node.use)
    if node.use & SEARCHED:
        _enclosed(reach, node, SEARCHED)
    if node.use & NAMED:
        if known.is_stateful(function.__module__, function.__name__):
            reach.doubt(f"it calls {function.__module__}.{function.__name__}, which keeps state")
        for name in () if is_trusted else ("__name__", *_OF_A_CALL):
            reach.follow_if_named(node, node.read("attribute", name, name=name), 0, name)


def _is_fixed(value: Any, depth: int = 0) -> bool:
    """Return whether a value is a function of Burnish's that leads to nothing which could change.

    Such is one that a module or a class defines, with its decorators.
    """
    if type(value) is types.BuiltinFunctionType:
        return vars(_core).get(value.__name__) is value and known.is_pure_native(value)
    if type(value) is not types.FunctionType or "<locals>" in value.__qualname__ or depth > 8:
        return False
    if known.trust_in(known.module_name(value.__globals__)) != "burnish":
        return False
    names = value.__code__.co_freevars
    try:
        cells = zip(names, value.__closure__ or (), strict=True)
        # The cell `__class__` serves `super`, which finds all else through the instance.
        held = [cell.cell_contents for name, cell in cells if name != "__class__"]
    except ValueError:
        return False
    held += vars(value).values()
    return all(is_plain(each) or _is_fixed(each, depth + 1) for each in held)


def _enclosed(reach: Reach, node: Node, use: int) -> None:
    """Follow what a function's code sees besides its arguments and its globals."""
    function = node.target
    module = known.module_name(function.__globals__)
    is_trusted = known.trust_in(module) != "none"
    for name in () if is_trusted else _OF_A_CALL:
        reach.follow(node, node.read("attribute", name, name=name), use=use)
    if function.__closure__:
        is_foreign = not is_trusted and known.is_installed(module)
        read = node.read("elements", via=reads.closure)
        for at, name in enumerate(function.__code__.co_freevars):
            read.uses[at] |= use
            reach.add(read.values[at], f"the variable {name}", use, is_foreign)
