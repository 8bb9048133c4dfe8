"""The lists of code and of objects whose behaviour is known. Anything else may keep state."""

import builtins
import functools
import io
import operator
import os
import sys
import time
import types
import warnings
from typing import Any, Literal

import numpy as np

from burnish import _core
from burnish._base._sizes import original

# Burnish's code and a pure library's are trusted to read only what they are given, so their globals
# are not followed. Quiet code prints or imports, and nothing that it calls is looked at.
Trust = Literal["burnish", "pure", "quiet", "none"]


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_PURE_PACKAGES = _words(
    """_collections_abc abc annotationlib bisect collections contextlib copy copyreg dataclasses
    einops enum fnmatch fractions functools heapq importlib inspect json keyword numbers numpy
    operator re reprlib statistics textwrap types typing"""
)
_QUIET_MODULES = _words(
    """_frozen_importlib _frozen_importlib_external importlib._bootstrap
    importlib._bootstrap_external warnings _py_warnings"""
)
# The parts of those packages that draw from a global generator or read the file system.
_IMPURE_PARTS = ("importlib.", "numpy.matlib.", "statistics.samples")
_LOGGING = _words("debug info warning warn error exception critical log getLogger")

# The state that Burnish's own code keeps between calls and that bears on a trace, by module.
# With False, only the object's identity matters. The core guards devices, autocast and precision.
OWN_STATE = {
    "burnish.random": {"_local": True, "_global": True},
    "burnish.nn._common": {"_blank_dtype": True},
    "burnish.nn._summary": {"observer": True},
    "burnish.nn._training_flag": {"_local": True},
    "burnish.distributed._world": {"_place": True, "_world": False},
}

# Attributes of Burnish's objects that never shape a graph: they serve to check the data, once, or
# hold programs for plain code.
UNGUARDED = {"Targets": ("whole", "_checked"), "Optimizer": ("_update_programs",)}
# Private attributes that hold native state. Their class spells them wherever it uses them, so a
# name that is computed for some unknown object is not taken to reach them.
SPELLED = {"Tokenizer": ("_backend",)}

# Those that are filled at first use, with tensors from outside the trace.
OWN_CACHES = {"Optimizer": ("_slots",)}
# The search for parameters, all of whose reading the snapshots of modules cover.
SEARCH = "burnish._trees._names"
# The only attributes that matter, of classes whose others are caches or belong to printing.
ONLY = {
    ("logging", "Logger"): ("name", "level", "disabled"),
    ("dataclasses", "Field"): (),
    ("pathlib", "PurePath"): (),
    ("pathlib._local", "PurePath"): (),
}
OF_COMPILED = ("_function", "_jitted", "__wrapped__", "__self__")
# What these hold depends on the garbage collector.
WEAK_CONTAINERS = frozenset(
    {
        ("weakref", "WeakKeyDictionary"),
        ("weakref", "WeakValueDictionary"),
        ("_weakrefset", "WeakSet"),
    }
)

# Functions of trusted modules that read or change the state of the process.
_STATEFUL_FUNCTIONS = _words(
    """import_module reload seterr seterrcall geterr set_printoptions setbufsize fromfile
    datetime64 memmap"""
)
_STATEFUL_BUILTINS = _words(
    "__import__ breakpoint compile eval exec globals hash id input locals open"
)
_STATEFUL_CORE = _words(
    """counters device_info empty_cache get_num_threads kernel_cache memory_stats panic_count
    read_program read_safetensors read_safetensors_header set_default_device set_num_threads
    set_nvidia_folders start_profile stop_profile synchronize synchronize_all write_safetensors"""
)
_PURE_NATIVE_MODULES = _words(
    """_bisect _collections _contextvars _functools _heapq _operator _struct _typing _warnings
    _weakref binascii cmath collections functools itertools math numpy operator re typing
    unicodedata weakref"""
)
_FRESH_LOCKS = _words("RLock _local allocate_lock lock")
# With a computed name, these modules give nothing that has to be followed further.
OPEN_MODULES = _words("burnish cmath math operator")

# Attributes that lead from a harmless object to files or to the interpreter's insides.
ESCAPES = _words(
    """__builtins__ __closure__ __globals__ __subclasses__ ctypes f_back f_builtins f_globals
    f_locals tofile"""
)
# Attributes and callables that give access to attributes which no code spells.
REFLECTIVE_NAMES = _words(
    """__delattr__ __dict__ __dir__ __getattr__ __getattribute__ __getstate__ __reduce__
    __reduce_ex__ __setattr__"""
)
REFLECTIVE = (getattr, hasattr, setattr, delattr, vars, dir)
REFLECTIVE_CLASSES = (operator.attrgetter, operator.methodcaller)
# Attributes that native code reads from the objects that it is given.
NATIVE_NAMES = _words(
    """__array__ __array_interface__ __array_priority__ __array_struct__ __dlpack__ _trainable dtype
    items keys shape"""
)
# With these, code can use a random generator's state and leave it as it was.
RESEEDING_NAMES = _words(
    """__getstate__ __reduce__ __reduce_ex__ __setstate__ _bit_generator bit_generator
    get_bit_generator get_state getstate seed set_bit_generator set_state setstate spawn"""
)


_module_dict = vars(types.ModuleType)["__dict__"].__get__


def package_of(name: object) -> str:
    return name.partition(".")[0] if type(name) is str else ""


def module_name(namespace: dict[str, Any]) -> str:
    """Return the name of the imported module that has these globals, or else ""."""
    # Some, such as `_collections_abc`, give themselves the name of another.
    for name in (namespace.get("__name__"), getattr(namespace.get("__spec__"), "name", None)):
        module = sys.modules.get(name) if type(name) is str else None
        if issubclass(type(module), types.ModuleType) and _module_dict(module) is namespace:
            return str(name)
    return ""


@functools.lru_cache(maxsize=4096)
def trust_in(module: str, function: str = "") -> Trust:
    """Say how far the code of `module` is trusted."""
    package = package_of(module)
    if module in _QUIET_MODULES or (module == "logging" and function in _LOGGING):
        return "quiet"
    if package == "burnish":
        return "burnish"
    is_pure = package in _PURE_PACKAGES and not f"{module}.{function}".startswith(_IMPURE_PARTS)
    return "pure" if is_pure or module == "importlib" else "none"


def is_installed(module: object) -> bool:
    """Return whether a module is a library, whose caches are no concern of its caller."""
    found = sys.modules.get(module) if type(module) is str else None
    file = vars(found).get("__file__") if type(found) is types.ModuleType else None
    return package_of(module) in sys.stdlib_module_names or "-packages" in str(file)


def is_stateful(module: object, name: str) -> bool:
    """Return whether this is one of the few functions of a trusted library that keep state."""
    if module == "inspect":
        return not name.startswith(("is", "signature", "Signature", "Parameter", "_empty"))
    return name in _STATEFUL_FUNCTIONS and package_of(module) in ("numpy", "importlib")


def is_pure_native(value: Any) -> bool:
    """Return whether a function or a class that is not written in Python keeps no state."""
    name, module = value.__name__, getattr(value, "__module__", None)
    if original(vars(builtins).get(name)) is value and module == "builtins":
        return name not in _STATEFUL_BUILTINS
    if vars(_core).get(name) is value:
        return name not in _STATEFUL_CORE
    if package_of(module) in _PURE_NATIVE_MODULES:
        return not is_stateful(module, name)
    others = (*vars(types).values(), os.fspath, str.maketrans, sys.intern, sys.exc_info)
    return any(value is each for each in others) or (module == "_thread" and name in _FRESH_LOCKS)


# What a native call that the profiler reports amounts to. Trusted code makes such calls too.
Call = Literal["prints", "draws", "keeps state", "advances", "reflects"]


@functools.cache
def noted_calls() -> dict[int, Call]:
    """Return the native functions whose calls matter, by their ids."""
    modules = (sys.modules[os.name], time, sys.modules["_signal"])
    stateful = [each for module in modules for each in vars(module).values()]
    stateful += [getattr(_core, name, None) for name in _STATEFUL_CORE]
    threads = vars(sys.modules["_thread"])
    stateful += [each for name, each in threads.items() if name.startswith("start_")]
    stateful += [io.open, np.fromfile, sys.modules["_abc"]._abc_register]
    calls: dict[int, Call] = {
        id(each): "keeps state"
        for each in stateful
        if type(each) is types.BuiltinFunctionType and each is not os.fspath
    }
    calls[id(original(print))] = calls[id(warnings.warn)] = "prints"
    calls[id(os.urandom)], calls[id(next)] = "draws", "advances"
    return calls | dict.fromkeys(map(id, (*REFLECTIVE, id)), "reflects")
