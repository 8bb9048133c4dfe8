"""`jit`: signatures, the cache of traces, and the guards on Python objects.

The guards on tensors, the compiler and the replay are in the core.
"""

import functools
import itertools
import os
import sys
import threading
import warnings
from collections.abc import Callable, Hashable
from typing import Any, Generic, ParamSpec, TypeVar, overload

import numpy as np

from burnish import _core, _tree, _watch
from burnish._core import Tensor
from burnish._errors import TraceError
from burnish._fingerprint import fingerprint

_P = ParamSpec("_P")
_R = TypeVar("_R")

# What one compiled function may keep. The trace that was used longest ago goes first.
MAX_ENTRIES = 64
MAX_BYTES = 256 << 20
TRACES_BEFORE_WARNING = 10

_clock = itertools.count()


class _Call:
    """A call's arguments, as the tensors that are inputs and the signature of the rest."""

    __slots__ = ("has_keywords", "inputs", "leaves", "signature", "structure")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.has_keywords = bool(kwargs)
        leaves, self.structure = _tree.flatten((args, kwargs) if kwargs else args)
        self.leaves = [_core.asarray(x) if isinstance(x, np.ndarray) else x for x in leaves]
        # A parameter has to stay itself, for gradients and optimizers to know it. It goes into
        # the signature, and the trace captures it like any other handle.
        self.inputs = [x for x in self.leaves if type(x) is Tensor]
        rest = [Tensor if type(x) is Tensor else fingerprint(x) for x in self.leaves]
        self.signature: Hashable = (self.has_keywords, self.structure, *rest)

    def run(self, function: Callable[..., _R], inputs: list[Tensor]) -> _R:
        """Call `function` as plain code, with `inputs` in place of this call's own."""
        by_id = dict(zip(map(id, self.inputs), inputs, strict=True))
        arguments = _tree.unflatten(self.structure, [by_id.get(id(x), x) for x in self.leaves])
        args, kwargs = arguments if self.has_keywords else (arguments, {})
        return function(*args, **kwargs)


class _Entry:
    """One trace: its program, its guards, and the shape of its result."""

    def trace(self, function: Callable[..., Any], call: _Call) -> "_core.Compiled":
        """Fill the entry in, and return its program."""

        def traced(stand_ins: list[Tensor]) -> tuple[list[Tensor], Any]:
            leaves, structure = _tree.flatten(call.run(function, stand_ins))
            template = [Tensor if isinstance(x, Tensor) else (x,) for x in leaves]
            return [x for x in leaves if isinstance(x, Tensor)], (template, structure)

        # The program holds the tensors of the modules that it used, so it goes when one of them
        # does. The callback sees only this list, to keep the entry out of a cycle.
        program: list[_core.Compiled] = []
        with _watch.recording(lambda _: program.clear()) as guards:
            compiled, (self._template, self._structure) = _core.compile(traced, call.inputs)
        program.append(compiled)
        self.program = program
        self.guards = [guard for guard in guards.values() if guard.target() is not None]
        self.signature = call.signature
        self.nbytes = compiled.nbytes
        self.last_used = next(_clock)
        return compiled

    def check(self) -> "_core.Compiled | str":
        """Return the program, or the reason that a guard on a Python object fails."""
        program = self.program[:1]
        for guard in self.guards:
            if reason := guard.mismatch():
                return reason
        return program[0] if program else "a module that it used is gone"

    def result(self, tensors: list[Tensor]) -> Any:
        fresh = iter(tensors)
        leaves = [next(fresh) if x is Tensor else x[0] for x in self._template]
        return _tree.unflatten(self._structure, leaves)


class Jitted(Generic[_P, _R]):
    """A compiled function, as `jit` returns it."""

    def __init__(self, function: Callable[_P, _R]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        # Replaced whole and never changed, so calls read it without the lock.
        self._entries: dict[Hashable, list[_Entry]] = {}
        self._lock = threading.Lock()
        self._traces = 0
        self._last_traced: dict[str, tuple[Hashable, str]] = {}

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        call = _Call(args, kwargs)
        if _core.in_transform() or os.environ.get("BURNISH_JIT") == "0":
            return call.run(self._function, call.inputs)
        cause = None
        for entry in self._entries.get(call.signature, ()):
            program = entry.check()
            outcome = program if isinstance(program, str) else program.call(call.inputs)
            if not isinstance(outcome, str):
                break
            cause = cause or outcome
        else:
            entry, program = self._trace(call, args, kwargs, cause)
            outcome = program.call(call.inputs)
            if isinstance(outcome, str):
                raise TraceError("jit", f"another thread interfered with tracing: {outcome}")
        entry.last_used = next(_clock)
        if outcome is None:
            return call.run(self._function, call.inputs)
        return entry.result(outcome)  # type: ignore[no-any-return]

    def explain(self, *args: _P.args, **kwargs: _P.kwargs) -> str:
        """Return the plan for these arguments as text. Nothing runs, and no state changes.

        >>> print(bn.jit(lambda x: bn.exp(x) + 1).explain(bn.ones(4)).splitlines()[-1].strip())
        1. fused[exp add]: in0 float32(4,) -> buf1 float32(4,)
        """
        if _core.in_transform():
            raise TraceError("explain", "call it outside jit and grad, where there is a plan")
        call = _Call(args, kwargs)
        for entry in self._entries.get(call.signature, ()):
            program = entry.check()
            if not isinstance(program, str) and program.mismatch(call.inputs) is None:
                return program.explain()
        return self._trace(call, args, kwargs, None)[1].explain()

    def _trace(
        self, call: _Call, args: tuple[Any, ...], kwargs: dict[str, Any], cause: str | None
    ) -> "tuple[_Entry, _core.Compiled]":
        self._count_trace(args, kwargs, cause)
        entry = _Entry()
        program = entry.trace(self._function, call)
        with self._lock:
            alive = [old for group in self._entries.values() for old in group if old.program]
            entries, total = {call.signature: [entry]}, entry.nbytes
            for old in sorted(alive, key=lambda old: -old.last_used)[: MAX_ENTRIES - 1]:
                total += old.nbytes
                if total <= MAX_BYTES:
                    entries.setdefault(old.signature, []).append(old)
            self._entries = entries
        return entry, program

    def _count_trace(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], cause: str | None
    ) -> None:
        """Warn, once, when the function keeps being traced."""
        self._traces += 1
        if self._traces not in (TRACES_BEFORE_WARNING - 1, TRACES_BEFORE_WARNING):
            return
        before, self._last_traced = self._last_traced, _describe(self._function, args, kwargs)
        if self._traces < TRACES_BEFORE_WARNING:
            return
        changed = (
            f"the argument {name} changed from {before[name][1]} to {text} (only tensors and "
            "arrays are inputs, so pass a changing number as bn.asarray(number))"
            for name, (signature, text) in self._last_traced.items()
            if name in before and before[name][0] != signature
        )
        cause = cause or next(changed, "it was called with other arguments than before")
        name = getattr(self, "__qualname__", type(self._function).__name__)
        message = (
            f"jit: {name} has been traced {self._traces} times, which is slow; this time {cause}"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=4)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> "Jitted[_P, _R]": ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> "_Method[_R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        # A decorated function has replaced its original under its name, so it is pickled by name.
        name = getattr(self, "__qualname__", "")
        found: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (jit, (self._function,))


class _Method(Generic[_R]):
    """A compiled method, bound to its instance."""

    def __init__(self, jitted: Jitted[..., _R], instance: object) -> None:
        self._jitted, self._instance = jitted, instance

    def __call__(self, *args: Any, **kwargs: Any) -> _R:
        return self._jitted(self._instance, *args, **kwargs)

    def explain(self, *args: Any, **kwargs: Any) -> str:
        return self._jitted.explain(self._instance, *args, **kwargs)


def _describe(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, tuple[Hashable, str]]:
    """Return each argument's signature and a short text, by its name or else its position."""
    import reprlib

    code = getattr(function, "__code__", None)
    names = code.co_varnames[hasattr(function, "__self__") : code.co_argcount] if code else ()
    named = {names[i] if i < len(names) else str(i): arg for i, arg in enumerate(args)} | kwargs
    return {name: (_Call((arg,), {}).signature, reprlib.repr(arg)) for name, arg in named.items()}


def jit(f: Callable[_P, _R]) -> Jitted[_P, _R]:
    """Compile a function: trace it once for each signature, fuse it, and replay it.

    Tensors and NumPy arrays are inputs, and other arguments are part of the signature. Tensors
    that `f` reaches by itself, such as parameters and optimizer state, are read and assigned on
    every call. Closed-over Python and NumPy values are fixed at trace time, and so is which tensor
    a name refers to. `BURNISH_JIT=0` turns compilation off.

    >>> total = bn.zeros(())
    >>> @bn.jit
    ... def add(x):
    ...     total.assign(total + x.sum())
    >>> add(bn.ones(3)), add(bn.ones(3)), total.item()
    (None, None, 6.0)
    """
    if not callable(f):
        raise TypeError(f"jit expected a function, got {type(f).__name__}")
    return Jitted(f)
