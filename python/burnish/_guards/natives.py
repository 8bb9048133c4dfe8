"""Objects whose state is in native memory. Those that are not known may keep any."""

import abc
import functools
import itertools
import re
import sys
import types
from typing import Any

import numpy as np

from burnish import _core
from burnish._guards import known, reads, streams
from burnish._guards.layouts import Layout, module_of, of_class
from burnish._guards.reach import Reach
from burnish._guards.reads import NAMED, SEARCHED, Node, describe

# What a replay may spend on comparing arrays.
MAX_ARRAY_BYTES = 256 << 10

METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)
_DESCRIPTORS = (*METHODS, types.ClassMethodDescriptorType, types.GetSetDescriptorType)
# The instances of these have nothing to change and nothing to follow.
_INERT = (
    *(object, re.Pattern, types.CodeType, types.UnionType, types.NotImplementedType),
    *(type(np.concatenate), type(vars(abc.ABC)["_abc_impl"]), _core.CompiledOp),
)
_INERT_NAMES = frozenset({"_tuplegetter", "TypeVar", "ParamSpec", "Union", "Struct"})
_LRU_CACHE = type(functools.cache(len))
_VALUES_VIEW: type = type({}.values())


def look_at(reach: Reach, node: Node, layout: Layout) -> None:
    value = node.target
    kind = type(value)
    if layout.is_native and (kind in _DESCRIPTORS or _is_inert(node)):
        node.hold = "strong"
    if node.use & SEARCHED and (
        kind is _VALUES_VIEW or (kind is np.ndarray and value.dtype == "O")
    ):
        read = node.read("elements", via=reads.members)
        for at in range(len(read.values)):
            reach.follow(node, read, at, SEARCHED)
    if not node.use & NAMED:
        return
    if reach.has_checksums and _is_writable_memory(value):
        reach.follow(node, node.read("call", reads.checksum))
    if streams.generator_source(value):
        reach.generators.setdefault(node, streams.generator_state(value))
    elif not layout.is_native:
        _opaque(reach, node)
    elif kind is np.ndarray:
        _array(reach, node)
    elif _is_from_numpy_random(value):
        _method(reach, value.__name__)
        # These, such as `seed` and `sample`, use the global generator without being bound to it.
        if vars(np.random.mtrand).get(value.__name__) is value:
            reach.add(np.random.mtrand._rand, "numpy.random")
    elif kind is types.BuiltinFunctionType or kind is types.MethodWrapperType:
        _builtin(reach, node)
    elif kind in _DESCRIPTORS or kind is types.MemberDescriptorType:
        _method(reach, value.__name__)
        reach.add(value.__objclass__, node.origin)
    elif node.hold != "strong":
        _opaque(reach, node)


def _is_writable_memory(value: Any) -> bool:
    """A mapped file is left out, since reading all of it could take minutes."""
    kind = type(value)
    if issubclass(kind, np.ndarray):
        return value.flags.writeable and not issubclass(kind, np.memmap)
    return kind is bytearray or module_of(kind) == "array" == kind.__name__


def _is_from_numpy_random(function: Any) -> bool:
    """Return whether this is one of its functions or unbound methods, which Cython has made."""
    kind = type(function)
    is_builtin = kind is types.BuiltinFunctionType and "." not in function.__qualname__
    is_function = is_builtin or kind.__name__ == "cython_function_or_method"
    return is_function and str(function.__module__).startswith("numpy.random")


def _is_inert(node: Node) -> bool:
    value = node.target
    kind, module = type(value), module_of(type(value))
    return (
        kind in _INERT
        or (
            kind.__name__ in _INERT_NAMES
            and module.strip("_") in ("collections", "typing", "struct")
        )
        or (module == "sys" and issubclass(kind, tuple))
        # One of `frompyfunc` has only a loop for objects, and hides a Python function.
        or (kind is np.ufunc and any("O" not in each for each in value.types))
        or (kind is _LRU_CACHE and known.trust_in(str(value.__module__)) != "none")
    )


def _array(reach: Reach, node: Node) -> None:
    array = node.target
    if ("call", reads.contents, None) in node.reads:
        return
    if array.dtype.hasobject or array.dtype.names:
        reach.doubt(f"it reads {describe(node.origin)}, an array of objects or records")
    elif reach.array_bytes + array.nbytes > MAX_ARRAY_BYTES:
        reach.doubt(f"it reads {describe(node.origin)}, an array too large to compare")
    else:
        reach.array_bytes += array.nbytes
        reach.follow(node, node.read("call", reads.contents))
        if array.base is not None:
            reach.follow_if_named(node, node.read("attribute", "base"), 0, "base")


def _builtin(reach: Reach, node: Node) -> None:
    function = node.target
    owner = function.__self__
    if owner is not None and not issubclass(type(owner), types.ModuleType):
        node.hold = "value"
        reach.follow(node, node.read("attribute", "__qualname__"))
        reach.follow(node, node.read("attribute", "__self__"))
        _method(reach, function.__name__)
    elif any(function is each for each in known.REFLECTIVE):
        reach.open_all()
    elif not known.is_pure_native(function):
        name = f"{function.__module__}.{function.__name__}".removeprefix("builtins.")
        reach.doubt(f"it calls {name}, which may keep state")
        if function.__module__ == "torch":
            reach.add(sys.modules["torch"].default_generator, "torch")


def _method(reach: Reach, name: str) -> None:
    """Treat a native method that is held as a value as if code had named it."""
    reach.name([name])
    if name in ("format", "format_map") or name in known.REFLECTIVE_NAMES:
        reach.open_all()
    if name in known.ESCAPES:
        reach.doubt(f"it uses {name}, which cannot be followed")


def _opaque(reach: Reach, node: Node) -> None:
    value = node.target
    kind = f"{module_of(type(value))}.{of_class(type(value), '__name__')}".removeprefix("builtins.")
    reach.doubt(f"it uses {describe(node.origin)} (of type {kind}), which may keep state")
    if type(value) is types.GeneratorType:
        if value.gi_frame is not None:
            reach.suspended[value.gi_frame] = node
    elif streams.is_iterator(value):
        reach.iterators.setdefault(node, streams.position(value))
        if type(value) is itertools.cycle:
            reach.cycles.append(node)
        for source in streams.sources(value):
            reach.add(source, node.origin, is_foreign=node.is_foreign)
