"""The Python values that a model, a loss or a schedule computes with.

One that a run leaves alone is a setting, by which runs are told apart. One that it changes, as by
annealing, is state to resume. Only what the code names is looked at: a loss that reads
`config.beta` does not depend on `config.epochs`.
"""

import dataclasses
import inspect
import sys
import zlib
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping, Set
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from burnish import random
from burnish._core import Device, Tensor
from burnish._errors import BurnishError
from burnish._guards.bytecode import names_in, stored
from burnish._trees import _names
from burnish.data._arrays import is_dataset
from burnish.data._sample import digest
from burnish.nn._module import Module
from burnish.nn._parameter import Parameter

# How many functions and objects deep values are followed, and the longest sequence that is one.
_DEPTH, _ITEMS = 4, 256
# Longer text may be a secret, so only its checksum is kept.
_SHOWN_LETTERS = 16
# A run may move to another device. The checkpoint has the rest as flags, or with the model.
_PASSED_OVER = frozenset({"device", "training", "_frozen", "_buffers", "_schema"})


class Attribute(NamedTuple):
    text: str
    # Whether another text in another process means another run. Rounding alone may change a table
    # that a model computes, and Burnish's private attributes change with its releases.
    is_setting: bool = True
    value: Any = None
    # Binds the name to another value, if `bn.save` can store this one.
    bind: Callable[[Any], None] | None = None

    def saved(self, first: object) -> list[Any]:
        """Return the arguments of `restore`, or none if it cannot be saved. It began as `first`."""
        is_in_place = self.value is first and isinstance(first, Tensor | list)
        return [self.value, is_in_place] if is_in_place or self.bind else []

    def restore(self, device: Device, saved: Any, is_in_place: bool) -> None:
        """Take a saved value in the way that the run did, since other names may share this one."""
        now = self.value
        saved = _placed(saved, now.device if isinstance(now, Tensor) else device)
        if is_in_place and isinstance(now, Tensor):
            now.assign(saved)
        elif is_in_place and isinstance(now, list):
            now[:] = saved
        elif self.bind is not None:
            self.bind(saved)


class Walk:
    """Collects attributes in `found`, by dotted name. The model's are there from the start."""

    def __init__(self, model: Module) -> None:
        self.found: dict[str, Attribute] = {}
        # Those outside the model, such as a teacher's, which take long to describe.
        self.parameters: dict[str, Parameter] = {}
        # The checkpoint has these anyway.
        self._seen = set(map(id, (*model._saved("fit").values(), *generators(model).values())))
        self._modules("model", model, _DEPTH, is_model=True)

    def add(self, name: str, value: object) -> None:
        """Collect a value, and all that it computes with."""
        self._visit(name, value, None, frozenset(), _DEPTH)

    def _modules(self, name: str, root: Module, depth: int, *, is_model: bool = False) -> None:
        modules = {path: m for path, m in root._walk() if id(m) not in self._seen}
        self._seen.update(map(id, modules.values()))
        names = frozenset().union(*map(named_by_class, {type(m) for m in modules.values()}))
        for path, module in modules.items():
            where, is_ours = _names.join(name, path) if path else name, _is_ours(type(module))
            self.found[f"the class of {where}"] = Attribute(type(module).__name__)
            if not is_model:
                self._code(where, type(module).forward)
            for key, value in list(vars(module).items()):
                if key in names or key in module._buffers:
                    is_own = is_model and _holds_arrays(value)
                    is_setting = not (is_own or (is_ours and key.startswith("_")))
                    bind = partial(setattr, module, key)
                    self._visit(f"{where}.{key}", value, bind, names, depth - 1, is_setting)

    def _visit(
        self,
        name: str,
        value: Any,
        bind: Callable[[Any], None] | None,
        names: frozenset[str],
        depth: int,
        is_setting: bool = True,
    ) -> None:
        handle = value._state if isinstance(value, random.Generator) else value
        is_passed_over = name.rpartition(".")[2] in _PASSED_OVER
        if id(handle) in self._seen or is_passed_over:
            return
        if isinstance(value, Parameter):
            self.parameters[name] = value
        elif isinstance(value, random.Generator):
            self.found[name] = Attribute(text_of(handle), False, handle)
        elif _is_plain(value):
            # A freed tensor has no value.
            with suppress(BurnishError):
                self.found[name] = Attribute(text_of(value), is_setting, value, bind)
        elif isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            self.found[name] = Attribute(digest(value), is_setting)
        elif not depth or not is_setting:
            return
        elif isinstance(value, Module):
            self._modules(name, value, depth)
        else:
            self._enter(name, value, names, depth - 1)

    def _enter(self, name: str, value: Any, names: frozenset[str], depth: int) -> None:
        if isinstance(value, partial):
            self._visit(name, value.func, None, names, depth + 1)
            for key, item in (*enumerate(value.args), *value.keywords.items()):
                self._visit(f"{name}.{key}", item, None, names, depth)
        elif isinstance(value, MethodType):
            self._function(name, value.__func__, depth)
            self._object(f"{name}.self", value.__self__, depth)
        elif isinstance(value, list | tuple):
            for position, item in enumerate(value[:_ITEMS]):
                self._visit(f"{name}.{position}", item, None, names, depth)
        elif isinstance(value, dict):
            for key in sorted(key for key in names if key in value):
                self._visit(
                    f"{name}.{key}", value[key], partial(value.__setitem__, key), names, depth
                )
        elif hasattr(type(value), "_is_compiled") and hasattr(value, "__wrapped__"):
            self._visit(name, value.__wrapped__, None, names, depth + 1)
        elif inspect.isroutine(value):
            self._function(name, value, depth)
        elif _holds_settings(value):
            self._object(name, value, depth, names)

    def _object(
        self, name: str, owner: Any, depth: int, names: frozenset[str] = frozenset()
    ) -> None:
        if isinstance(owner, Module):
            self._visit(name, owner, None, names, depth)
        elif _holds_settings(owner):
            self._code(name, type(owner).__call__)
            names |= named_by_class(type(owner))
            for key, item in list(vars(owner).items()):
                if key in names and not (_is_ours(type(owner)) and key.startswith("_")):
                    bind = partial(object.__setattr__, owner, key)
                    self._visit(f"{name}.{key}", item, bind, names, depth)

    def _function(self, name: str, function: Any, depth: int) -> None:
        if not isinstance(function, FunctionType) or _is_ours(function):
            self.found[name] = Attribute(getattr(function, "__name__", "a function"))
            return
        self.found[name] = Attribute("a function")
        self._code(name, function)
        code, scope = function.__code__, function.__globals__
        names = _named_by(code)
        for key, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            # A cell is empty until its variable is assigned.
            with suppress(ValueError):
                bind = partial(setattr, cell, "cell_contents")
                self._visit(f"{name}.{key}", cell.cell_contents, bind, names, depth)
        for key in sorted(_globals_read(code) & scope.keys()) if _is_users(function) else ():
            self._visit(f"{name}.{key}", scope[key], partial(scope.__setitem__, key), names, depth)
        for key, parameter in inspect.signature(function, follow_wrapped=False).parameters.items():
            if parameter.default is not parameter.empty:
                self._visit(f"{name}.{key}", parameter.default, None, names, depth)

    def _code(self, name: str, function: object) -> None:
        self.found |= {key: Attribute(text) for key, text in _code_facts(name, function).items()}


def hyperparameters_of(
    name: str, data: object, depth: int = _DEPTH - 1, own: Set[str] = frozenset()
) -> dict[str, Attribute]:
    """Return the numbers that a callback may set on a dataset or a loader, or on their parts.

    What their own methods set goes with other state, as a shard's number does with its rows. The
    exception is the epoch.
    """
    if not depth or isinstance(data, type | Module | ModuleType) or not hasattr(data, "__dict__"):
        return {}
    kinds = type(data).__mro__
    methods = (f for kind in kinds for key, f in vars(kind).items() if key != "__init__")
    own = own | {
        n for f in methods if isinstance(f, FunctionType) for n in stored(f.__code__) or ()
    }
    found: dict[str, Attribute] = {}
    for key, value in list(vars(data).items()):
        if type(value) not in (bool, int, float):
            is_part = not key.startswith("_") or is_dataset(value)
            found |= hyperparameters_of(f"{name}.{key}", value, depth - 1, own) if is_part else {}
        elif key.lstrip("_") == "epoch" or not (key in own or key.startswith("_")):
            bind = partial(vars(data).__setitem__, key)
            found[f"{name}.{key}"] = Attribute(text_of(value), False, value, bind)
    return found


def code_of(model: Module) -> dict[str, str]:
    """Return a checksum of each `forward` in the model that is not Burnish's, by its class."""
    kinds = dict.fromkeys(type(module) for _, module in model._walk())
    facts = (_code_facts(f"{kind.__name__}.forward", kind.forward) for kind in kinds)
    return {key: text for each in facts for key, text in each.items()}


def _code_facts(name: str, function: object) -> dict[str, str]:
    if not isinstance(function, FunctionType) or _is_ours(function):
        return {}
    # Another version of Python has other bytecode, which is then not compared.
    key = f"the code of {name} on {sys.implementation.cache_tag}"
    return {key: f"of checksum {_code_checksum(function.__code__):08x}"}


def generators(model: Module) -> dict[str, Tensor]:
    """Return the live states of the generators that are attributes of the model."""
    return {
        f"generator.{_names.join(path, name)}": leaf._state
        for path, module in model._walk()
        for name, leaf, _ in _names.walk(vars(module))
        if isinstance(leaf, random.Generator)
    }


def text_of(value: Any) -> str:
    """Return a plain value as text that is the same in every process."""
    if isinstance(value, Tensor | np.ndarray):
        return digest(value)
    if isinstance(value, list | tuple):
        return f"({', '.join(map(text_of, value))})"
    if isinstance(value, str) and len(value) > _SHOWN_LETTERS:
        return f"text of checksum {zlib.crc32(value.encode(errors='replace')):08x}"
    value = value.item() if isinstance(value, np.generic) else value
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def _is_plain(value: object, depth: int = 2) -> bool:
    if type(value) in (list, tuple):
        items: Any = value
        return depth > 0 and len(items) <= _ITEMS and all(_is_plain(x, depth - 1) for x in items)
    is_scalar = type(value) in (bool, int, float, str, type(None))
    return is_scalar or type(value) is Tensor or isinstance(value, np.integer | np.floating)


def _holds_arrays(value: object) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    # `None` is where a table goes that is computed at first use.
    return value is None or any(isinstance(item, Tensor | np.ndarray) for item in items)


def _placed(value: Any, device: Device) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_placed(item, device) for item in value)
    return value.to(device) if isinstance(value, Tensor) else value


def _is_ours(thing: Any) -> bool:
    return str(thing.__module__).partition(".")[0] == "burnish"


def _holds_settings(value: object) -> bool:
    """False for the likes of loggers, progress bars and frames, whose insides are their affair."""
    kind = type(value)
    if isinstance(value, type) or not hasattr(value, "__dict__"):
        return False
    if isinstance(value, SimpleNamespace | Namespace) or dataclasses.is_dataclass(kind):
        return True
    is_standard = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    return not (_is_ours(kind) or is_standard) and (callable(value) or _is_users(kind))


def _is_users(thing: Any) -> bool:
    """Tell whether a class or a function is from a script, and not from an installed package."""
    file = getattr(sys.modules.get(thing.__module__), "__file__", None) or ""
    return {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def _nested(code: CodeType) -> Iterable[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _named_by(code: CodeType) -> frozenset[str]:
    """Return the attributes, globals and keys that code may use."""
    words = (word for each in _nested(code) for word in (*each.co_names, *each.co_consts))
    return frozenset(word for word in words if isinstance(word, str))


def _globals_read(code: CodeType) -> set[str]:
    return {chain[0] for each in _nested(code) for chain in names_in(each).chains}


def named_by_class(kind: type) -> frozenset[str]:
    """Return what a class's methods name. What only `__init__` sets, such as a date, is inert."""
    members: Mapping[str, Any] = {
        f"{base.__name__}.{key}": member
        for base in kind.__mro__
        if base not in Module.__mro__
        for key, member in vars(base).items()
        if key not in ("__init__", "__post_init__", "__repr__", "__eq__", "__hash__", "extra_repr")
    }
    functions = (getattr(member, "fget", member) for member in members.values())
    names: set[str] = set()
    for function in map(inspect.unwrap, filter(callable, functions)):
        if isinstance(code := getattr(function, "__code__", None), CodeType):
            # The words in Burnish's code, such as "name", are for errors, and are no one's keys.
            attributes = (name for each in _nested(code) for name in each.co_names)
            names.update(attributes if _is_ours(function) else _named_by(code))
    return frozenset(names)


def _code_checksum(code: CodeType) -> int:
    total = 0
    for each in _nested(code):
        # The order of a set differs from process to process.
        constants = [
            sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant
            for constant in each.co_consts
            if not isinstance(constant, CodeType)
        ]
        total = zlib.crc32(each.co_code + ascii((each.co_names, constants)).encode(), total)
    return total
