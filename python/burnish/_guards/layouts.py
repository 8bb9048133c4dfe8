"""Where the instances of a class keep their state."""

import types
from typing import Any, Generic, NamedTuple

from burnish._guards import bytecode, known
from burnish._trees import _names

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_NATIVE_MEMBERS = (
    types.WrapperDescriptorType,
    types.MethodDescriptorType,
    types.GetSetDescriptorType,
)


def of_class(cls: type, name: str) -> Any:
    """Return one of the attributes that `type` gives a class, whatever its metaclass says."""
    return vars(type)[name].__get__(cls)


def module_of(cls: type) -> str:
    try:
        module = of_class(cls, "__module__")
    except AttributeError:
        return ""
    return module if type(module) is str else ""


def is_native(cls: type) -> bool:
    """Return whether a class was made by an extension, and so can have state that none can see."""
    if of_class(cls, "__flags__") & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE:
        return True
    members = of_class(cls, "__dict__")
    slots = 0
    for name, member in members.items():
        kind = type(member)
        if kind is types.FunctionType:
            continue
        if name in ("__dict__", "__weakref__") or kind is types.MemberDescriptorType:
            slots += 1
        elif any(kind is each for each in _NATIVE_MEMBERS) and member.__objclass__ is cls:
            return True
    if type(new := members.get("__new__")) is types.BuiltinFunctionType and new.__self__ is cls:
        return True
    # A class statement adds at most a dict and a list of weak references to the slots.
    added = of_class(cls, "__basicsize__") - of_class(of_class(cls, "__base__"), "__basicsize__")
    return bool(added > (slots + 2) * tuple.__itemsize__)


class Layout(NamedTuple):
    # The native class that the instances are built on, or None if their state cannot be found.
    base: type | None
    is_native: bool
    has_dict: bool
    # Each slot's class and name.
    slots: tuple[tuple[type, str], ...]
    # The module and the name of each class in the order of resolution.
    lineage: frozenset[tuple[str, str]]
    # The names of Burnish's classes among those.
    own: frozenset[str]
    is_module: bool
    is_compiled: bool
    is_callable: bool
    # Whether the search for parameters looks at all its attributes.
    is_record: bool
    unguarded: frozenset[str]
    spelled: frozenset[str]
    # The attributes that Burnish's own constructors set.
    settings: frozenset[str]


def layout_of(cls: type, natives: dict[int, bool]) -> Layout:
    """Describe a class. `natives` remembers `is_native`, by the ids of classes that stay alive."""
    order = of_class(cls, "__mro__")
    for each in order:
        if id(each) not in natives:
            natives[id(each)] = is_native(each)
    bases = [each for each in order if natives[id(each)] and each is not Generic]
    written = [(each, of_class(each, "__dict__")) for each in order if not natives[id(each)]]
    lineage = frozenset((module_of(each), of_class(each, "__name__")) for each in order)

    def has(name: str) -> bool:
        return any(name in members for _, members in written)

    hides_dict = any(type(members.get("__dict__")) is property for _, members in written)
    is_mixed = len(bases) > len(of_class(bases[0], "__mro__"))
    own = {name for module, name in lineage if known.package_of(module) == "burnish"}
    constructors = [
        constructor.__code__
        for owner, members in written
        if known.package_of(module_of(owner)) == "burnish"
        and type(constructor := members.get("__init__")) is types.FunctionType
    ]
    return Layout(
        base=None if hides_dict or is_mixed else bases[0],
        is_native=natives[id(cls)],
        has_dict=of_class(cls, "__dictoffset__") != 0,
        slots=tuple(
            (owner, name)
            for owner, members in written
            if "__slots__" in members
            for name, member in members.items()
            if type(member) is types.MemberDescriptorType
        ),
        lineage=lineage,
        own=frozenset(own),
        is_module="Module" in own,
        is_compiled=bool(own) and has("_is_compiled"),
        is_callable=any("__call__" in of_class(each, "__dict__") for each in order),
        is_record="Module" in own or module_of(cls) == "collections" or _names.is_record(cls),
        settings=frozenset(name for code in constructors for name in bytecode.stored(code) or ()),
        unguarded=frozenset(name for each in own for name in known.UNGUARDED.get(each, ())),
        spelled=frozenset(name for each in own for name in known.SPELLED.get(each, ())),
    )
