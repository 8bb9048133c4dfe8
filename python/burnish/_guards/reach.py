"""Everything that the code which has run so far could get at, snapshotted before it could."""

import abc
import contextvars
import functools
import itertools
import operator
import re
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from burnish._core import Tensor
from burnish._guards import known, reads, streams
from burnish._guards.atoms import atom_key, is_plain
from burnish._guards.layouts import Layout, layout_of, module_of, of_class
from burnish._guards.reads import ABSENT, Node, Origin, Read, describe, real_vars

# What a replay may spend on comparing arrays.
MAX_ARRAY_BYTES = 256 << 10

# Native classes whose instances have nothing to change and nothing to follow.
_INERT = frozenset(
    {object, re.Pattern, types.CodeType, types.UnionType, type(NotImplemented)}
    | {type(np.concatenate), type(abc.ABC._abc_impl)}  # type: ignore[attr-defined]
)
_INERT_NAMES = frozenset({"_tuplegetter", "TypeVar", "ParamSpec", "Union", "Struct"})
_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)
_DESCRIPTORS = frozenset(
    {
        *_METHODS,
        types.ClassMethodDescriptorType,
        types.GetSetDescriptorType,
        types.MemberDescriptorType,
    }
)
# The attributes that hold the whole state of a native class, and whether they are all there is to
# an instance, so that another with the same parts will do.
_PARTS: dict[type, tuple[tuple[str, ...], bool]] = {
    types.MethodType: (("__func__", "__self__"), True),
    types.CellType: (("cell_contents",), True),
    slice: (("start", "stop", "step"), True),
    functools.partial: (("func", "args", "keywords"), False),
    property: (("fget", "fset", "fdel"), False),
    staticmethod: (("__func__",), False),
    classmethod: (("__func__",), False),
    defaultdict: (("default_factory",), False),
    deque: (("maxlen",), False),
    types.GenericAlias: (("__origin__",), False),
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
# What a module's search for parameters looks into, besides dataclasses and Burnish's wrappers.
_SEARCHED = _COLLECTIONS | {
    Tensor,
    types.SimpleNamespace,
    types.MappingProxyType,
    types.MethodType,
    functools.partial,
}
# Classes whose other attributes are caches or belong to printing.
_ONLY = {
    ("logging", "Logger"): ("name", "level", "disabled"),
    ("dataclasses", "Field"): (),
    ("pathlib", "PurePath"): (),
    ("pathlib._local", "PurePath"): (),
}
_COMPILED = ("_function", "_jitted", "_instance")
# What these hold depends on the garbage collector.
_WEAK = frozenset(
    {
        ("weakref", "WeakKeyDictionary"),
        ("weakref", "WeakValueDictionary"),
        ("_weakrefset", "WeakSet"),
    }
)
_OF_A_CALL = ("__code__", "__defaults__", "__kwdefaults__")
_LRU_CACHE = type(functools.cache(len))


class Reach:
    """The objects that are reachable from some roots through the attributes that code has named."""

    def __init__(self, *, is_proving: bool) -> None:
        # Without a proof, only effects are looked for, and Burnish's classes have none.
        self._is_proving = is_proving
        self.nodes: dict[int, Node] = {}
        self.unproved: str | None = None
        self.names: set[str] = set(known.NATIVE_NAMES)
        self._computes_names = False
        # Each generator and iterator, with its position.
        self.generators: list[tuple[Node, Hashable]] = []
        self.iterators: list[tuple[Node, Hashable]] = []
        self.suspended: dict[types.FrameType, Node] = {}
        self.cycles: list[Node] = []
        # The Python modules that code holds as values, so that any name may be read from them.
        self.loose_modules: list[Node] = []
        # A function for each set of globals, through which a guard can find them.
        self.functions_by_globals: dict[int, types.FunctionType] = {}
        self._pending: list[Node] = []
        # The attributes that no code has named yet, by their names and by their owners' ids.
        self._unnamed: dict[str, list[tuple[Node, Read, int]]] = {}
        self._unnamed_of: dict[int, list[tuple[Node, Read, int]]] = {}
        self._opened: dict[int, object] = {}
        self._not_run: dict[int, list[Node]] = {}
        self._run: dict[int, types.CodeType] = {}
        self._layouts: dict[int, tuple[type, Layout]] = {}
        self._natives: dict[int, bool] = {}
        self._array_bytes = 0

    def doubt(self, reason: str) -> None:
        self.unproved = self.unproved or reason

    def add(self, value: Any, origin: Origin, is_named: bool, is_foreign: bool = False) -> None:
        """Note a way to `value`. `settle` then looks inside it."""
        node = self.nodes.get(id(value))
        if node is None:
            if value is ABSENT or is_plain(value) or atom_key(value) is not None:
                return
            node = self.nodes[id(value)] = Node(value, origin, is_foreign)
        elif node.is_named or not is_named:
            return
        node.is_named = is_named
        if type(value) is not Tensor:
            self._pending.append(node)

    def follow(self, node: Node, read: Read, at: int = 0, is_named: bool = True) -> None:
        read.followed[at] = True
        key = read.keys[at] if read.keys else None
        self.add(read.values[at], (node, read, key), is_named, node.is_foreign)

    def name(self, names: Iterable[str]) -> None:
        """Follow these attributes, of the objects so far and of those to come."""
        for name in set(names) - self.names:
            self.names.add(name)
            for place in self._unnamed.pop(name, ()):
                self.follow(*place)

    def name_all(self) -> None:
        self._computes_names = True
        while self._unnamed:
            for place in self._unnamed.popitem()[1]:
                self.follow(*place)

    def open(self, value: Any) -> None:
        """Follow every attribute of one object, or of all if it is `ABSENT`, and so unknown."""
        kind = type(value)
        is_known = id(value) in self.nodes
        # A copy has the attributes of an original that cannot be told, and a method its function's.
        is_copy = not is_known and "__reduce_ex__" in self.names and kind is not Tensor
        if value is ABSENT or is_copy or kind is types.MethodType or kind is super:
            return self.name_all()
        if is_known:
            self.add(value, self.nodes[id(value)].origin, True)
            self.settle()
        inherited = of_class(value, "__mro__") if issubclass(kind, type) else ()
        for each in (value, *inherited, *of_class(kind, "__mro__")):
            if id(each) not in self._opened:
                self._opened[id(each)] = each
                for place in self._unnamed_of.pop(id(each), ()):
                    self.follow(*place)
        return None

    def is_open(self, value: object) -> bool:
        return self._computes_names or id(value) in self._opened

    def run(self, code: types.CodeType) -> None:
        """Follow the closures and defaults of the functions that have this code."""
        self._run[id(code)] = code
        for node in self._not_run.pop(id(code), ()):
            self._enter(node)

    def settle(self) -> None:
        while self._pending:
            self._expand(self._pending.pop())

    def _layout(self, cls: type) -> Layout:
        if id(cls) not in self._layouts:
            self._layouts[id(cls)] = cls, layout_of(cls, self._natives)
        return self._layouts[id(cls)][1]

    def _follow_all(self, node: Node, read: Read) -> None:
        for at in range(len(read.values)):
            self.follow(node, read, at, node.is_named)

    def _follow_if_named(self, node: Node, read: Read, at: int, name: Any) -> None:
        # The interpreter calls special methods without naming them.
        is_special = name[:2] == "__" and name != "__wrapped__" and _acts(read.values[at])
        if is_special or name in self.names or self.is_open(node.target):
            self.follow(node, read, at)
        else:
            self._unnamed.setdefault(name, []).append((node, read, at))
            self._unnamed_of.setdefault(id(node.target), []).append((node, read, at))

    def _expand(self, node: Node) -> None:
        value = node.target
        kind = type(value)
        if kind is types.FunctionType:
            return self._function(node)
        layout = self._layout(kind)
        base = layout.base
        if layout.is_module or base is Tensor:
            # Burnish hands these out from wherever it finds them.
            node.is_named = True
        if layout.is_native and kind in _DESCRIPTORS and kind is not types.MemberDescriptorType:
            node.hold = "strong"
        is_searched = base in _SEARCHED or layout.is_dataclass or layout.is_wrapper
        if not node.is_named and not is_searched:
            return None
        if issubclass(kind, type):
            return self._class(node)
        if issubclass(kind, types.ModuleType):
            self.loose_modules.append(node)
            return None if layout.is_native else self.follow(node, node.read("type"))
        if base in _BASES and kind is not object and not layout.lineage & _WEAK:
            return self._instance(node, layout)
        return self._native(node, layout) if node.is_named else None

    def _instance(self, node: Node, layout: Layout) -> None:
        base: Any = layout.base
        if not layout.is_native:
            self.follow(node, node.read("type"))
        parts, is_value = _PARTS.get(base, ((), base is tuple or base is frozenset))
        if is_value and (layout.is_native or not layout.has_dict):
            node.hold = "value"
        for part in parts:
            self._follow_all(node, node.read("attribute", part))
        if base in _COLLECTIONS:
            self._follow_all(node, _collection(node, base))
        elif base in _GETTERS:
            self.follow(node, node.read("call", _GETTERS[base]))
            node.hold = "strong" if base is contextvars.ContextVar else node.hold
        elif base in _HOLDERS:
            self._follow_all(node, node.read("elements", via=reads.held))
            if base in known.REFLECTIVE_CLASSES:
                node.hold = "strong"
                self.name_all()

        only = next((_ONLY[each] for each in layout.lineage & _ONLY.keys()), None)
        if (only := _COMPILED if layout.is_compiled else only) is not None:
            node.hold = "identity" if only else "strong"
            for name in only:
                self._follow_all(node, node.read("call", _reader(name), name=name))
            return
        found = [
            (node.read("call", reads.slot_reader(owner, name), name=name), 0, name)
            for owner, name in layout.slots
        ]
        if layout.has_dict or base is threading.local:
            read = node.read(
                "items", via=reads.thread_vars if base is threading.local else real_vars
            )
            found += zip(itertools.repeat(read), itertools.count(), map(str, read.keys))
        # A tree's walk hands a dataclass's fields to any function, and never names them.
        gives_all = layout.is_dataclass and not layout.is_module and node.is_named
        is_whole = layout.is_module or base is types.SimpleNamespace or not node.is_named
        skipped = [name for each in layout.own for name in known.OWN_CHECKS.get(each, ())]
        for read, at, name in found:
            if name in skipped:
                continue
            if gives_all:
                self.follow(node, read, at)
                continue
            if is_whole:
                self.follow(node, read, at, is_named=False)
            if node.is_named and not (is_whole and is_plain(read.values[at])):
                self._follow_if_named(node, read, at, name)

    def _class(self, node: Node) -> None:
        cls = node.target
        module, name = module_of(cls), of_class(cls, "__name__")
        trust = known.trust_in(module)
        if self._layout(cls).is_native and cls is not Tensor:
            if any(cls is each for each in known.REFLECTIVE_CLASSES):
                self.name_all()
            elif not known.is_pure_native(cls):
                self.doubt(f"it uses {module}.{name}, which may keep state")
            return
        if known.is_stateful(module, name):
            self.doubt(f"it uses {module}.{name}, which may keep state")
        if trust != "none" or module == "logging":
            # `type` and `make_dataclass` leave the name of a library in a user's class.
            is_own = getattr(sys.modules.get(module), "__dict__", {}).get(name) is cls
            if (is_own or cls is Tensor) and not (trust == "burnish" and self._is_proving):
                return
        node.is_foreign = node.is_foreign or (trust == "none" and known.is_installed(module))
        read = node.read("items", via=real_vars)
        for at, key in enumerate(read.keys):
            member = read.values[at]
            if member is None and key == "__hash__":
                self.follow(node, read, at)
            elif any(type(member) is each for each in _METHODS) and member.__name__ == key:
                # It does what the native base does, which has been judged with the instance.
                self.follow(node, read, at, is_named=False)
            elif trust != "burnish" and type(member) is types.FunctionType:
                # Native code may call a method by a name of its own.
                self.follow(node, read, at)
            elif key not in ("__dict__", "__weakref__", "__annotations__"):
                self._follow_if_named(node, read, at, str(key))
        self.follow(node, node.read("call", _bases, name="__bases__"))
        if trust != "burnish":
            self.follow(node, node.read("call", _class_name, name="__name__"))
            self.follow(node, node.read("type"))
        if trust == "none" and "_abc_impl" in read.keys and not self._layout(cls).own:
            self.follow(node, node.read("call", _registrations))

    def _function(self, node: Node) -> None:
        function = node.target
        self.functions_by_globals.setdefault(id(function.__globals__), function)
        if node.is_named and known.is_stateful(function.__module__, function.__name__):
            self.doubt(f"it calls {function.__module__}.{function.__name__}, which keeps state")
        if id(function.__code__) in self._run:
            self._enter(node)
        else:
            self._not_run.setdefault(id(function.__code__), []).append(node)
        is_trusted = known.trust_in(known.module_name(function.__globals__)) != "none"
        if (function.__closure__ or not is_trusted) and (node.is_named or function.__dict__):
            read = node.read("items", via=real_vars)
            for at, key in enumerate(read.keys):
                if key == "__wrapped__":
                    self.follow(node, read, at, is_named=False)
                self._follow_if_named(node, read, at, str(key))
        if node.is_named and not is_trusted:
            for name in ("__name__", *_OF_A_CALL):
                self._follow_if_named(node, node.read("attribute", name, name=name), 0, name)

    def _enter(self, node: Node) -> None:
        """Follow what a function's code sees besides its arguments and its globals."""
        function = node.target
        module = known.module_name(function.__globals__)
        is_trusted = known.trust_in(module) != "none"
        if not is_trusted:
            for name in _OF_A_CALL:
                self.follow(node, node.read("attribute", name, name=name))
        if function.__closure__:
            is_foreign = not is_trusted and known.is_installed(module)
            read = node.read("elements", via=reads.closure)
            for at, name in enumerate(function.__code__.co_freevars):
                read.followed[at] = True
                self.add(read.values[at], f"the variable {name}", True, is_foreign)

    def _native(self, node: Node, layout: Layout) -> None:
        value = node.target
        kind = type(value)
        module, name = module_of(kind), of_class(kind, "__name__")
        if source := streams.generator_source(value):
            self.generators.append((node, streams.generator_state(value)))
            node.hold = "strong" if source == "numpy.random" else "identity"
        elif not layout.is_native:
            self._opaque(node)
        elif kind is np.ndarray:
            self._array(node)
        elif kind is types.BuiltinFunctionType or kind is types.MethodWrapperType:
            self._builtin(node)
        elif kind in _DESCRIPTORS:
            self._method_name(value.__name__)
            self.add(value.__objclass__, node.origin, True)
        elif name == "cython_function_or_method" and value.__module__.startswith("numpy.random"):
            self._method_name(value.__name__)
            if value.__module__.endswith("mtrand") and "." not in value.__qualname__:
                self.add(np.random.mtrand._rand, "numpy.random", True)
        elif not (
            kind in _INERT
            or (name in _INERT_NAMES and module.lstrip("_") in ("collections", "typing", "struct"))
            or (module == "sys" and issubclass(kind, tuple))
            # One of `frompyfunc` has only a loop for objects, and hides a Python function.
            or (kind is np.ufunc and any("O" not in each for each in value.types))
            or (kind is _LRU_CACHE and known.trust_in(str(value.__module__)) != "none")
        ):
            self._opaque(node)
        else:
            node.hold = "strong"

    def _array(self, node: Node) -> None:
        array = node.target
        self._array_bytes += array.nbytes
        if array.dtype.hasobject or array.dtype.names:
            self.doubt(f"it reads {describe(node.origin)}, an array of objects or records")
        elif self._array_bytes > MAX_ARRAY_BYTES:
            self._array_bytes -= array.nbytes
            self.doubt(f"it reads {describe(node.origin)}, an array too large to compare")
        else:
            self.follow(node, node.read("call", reads.contents))
            if array.base is not None:
                self._follow_if_named(node, node.read("attribute", "base"), 0, "base")

    def _builtin(self, node: Node) -> None:
        function = node.target
        owner = function.__self__
        if owner is not None and not issubclass(type(owner), types.ModuleType):
            node.hold = "value"
            self.follow(node, node.read("attribute", "__qualname__"))
            self.follow(node, node.read("attribute", "__self__"))
            self._method_name(function.__name__)
            return
        node.hold = "strong"
        if any(function is each for each in known.REFLECTIVE):
            self.name_all()
        elif not known.is_pure_native(function):
            name = f"{function.__module__}.{function.__name__}".removeprefix("builtins.")
            self.doubt(f"it calls {name}, which may keep state")

    def _method_name(self, name: str) -> None:
        """Treat a native method that is held as a value as if code had named it."""
        self.name([name])
        if name in ("format", "format_map") or name in known.REFLECTIVE_NAMES:
            self.name_all()
        if name in known.ESCAPES:
            self.doubt(f"it uses {name}, which cannot be followed")

    def _opaque(self, node: Node) -> None:
        value = node.target
        name = f"{module_of(type(value))}.{of_class(type(value), '__name__')}"
        what = f"{describe(node.origin)} (of type {name.removeprefix('builtins.')})"
        self.doubt(f"it uses {what}, which may keep state")
        if type(value) is types.GeneratorType:
            if value.gi_frame is not None:
                self.suspended[value.gi_frame] = node
        elif streams.is_iterator(value):
            self.iterators.append((node, streams.position(value)))
            if type(value) is itertools.cycle:
                self.cycles.append(node)
            for source in streams.sources(value):
                self.add(source, node.origin, True, node.is_foreign)


def _collection(node: Node, base: type) -> Read:
    if base is list or base is tuple:
        return node.read("elements")
    if not issubclass(base, dict):
        return node.read("elements", via=reads.members)
    if node.reads.get(index := ("items", None, None)) is not None:
        return node.reads[index]
    # A guard holds the keys of "items" strongly, and does not see an OrderedDict's own order.
    if base is OrderedDict or not all(map(is_plain, dict.keys(node.target))):
        return node.read("elements", via=reads.pairs)
    return node.read("items")


def _acts(member: object) -> bool:
    """Return whether a class's member is a method or a descriptor."""
    orders = of_class(type(member), "__mro__")
    found = (of_class(each, "__dict__") for each in orders)
    return any("__get__" in each or "__call__" in each for each in found)


def _reader(name: str) -> Callable[[Any], Any]:
    return lambda target: object.__getattribute__(target, name)


def _registrations(_: type) -> object:
    """Return a number that changes when any abstract class gets a virtual subclass."""
    return abc.get_cache_token()


_bases = vars(type)["__bases__"].__get__
_class_name = vars(type)["__name__"].__get__
