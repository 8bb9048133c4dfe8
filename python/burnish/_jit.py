"""`jit`: the cache of traces. The compiler and the replay are in the core."""

import functools
import itertools
import os
import sys
import warnings
from collections.abc import Callable, Hashable
from typing import Any, Generic, ParamSpec, TypeVar, overload

from burnish import _core
from burnish._core import Tensor
from burnish._errors import TraceError
from burnish._locks import lock
from burnish._trace import Call, Trace

_P = ParamSpec("_P")
_R = TypeVar("_R")

# What one compiled function may keep. The trace that was used longest ago goes first.
MAX_ENTRIES = 64
MAX_BYTES = 256 << 20
TRACES_BEFORE_WARNING = 10

_clock = itertools.count()


def _runs_as_written() -> bool:
    return _core.in_transform() or os.environ.get("BURNISH_JIT") == "0"


class Jitted(Generic[_P, _R]):
    """A compiled function, as `jit` returns it."""

    _is_compiled = True

    def __init__(self, function: Callable[_P, _R]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        # Replaced whole and never changed, so calls read it without the lock.
        self._traces: dict[Hashable, list[Trace]] = {}
        self._misses = 0
        self._last_miss: dict[str, tuple[Hashable, str]] = {}

    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        call = Call(args, kwargs)
        if _runs_as_written():
            return call.run(self._function)
        cause = None
        for trace in self._traces.get(call.signature, ()):
            program = trace.check(call)
            outcome = program if isinstance(program, str) else program.call(call.inputs)
            if not isinstance(outcome, str):
                break
            cause = cause or outcome
        else:
            trace, program = self._add_trace(call)
            self._count_miss(args, kwargs, trace.single_use or cause)
            outcome = program.call(call.inputs)
            if isinstance(outcome, str):
                raise TraceError("jit", f"another thread interfered with tracing: {outcome}")
        trace.last_used = next(_clock)
        if outcome is None:
            return call.run(self._function)
        return trace.result(outcome)  # type: ignore[no-any-return]

    def explain(self, /, *args: _P.args, **kwargs: _P.kwargs) -> str:
        """Return the plan for these arguments as text. It may trace, but changes no tensor.

        >>> print(bn.jit(lambda x: bn.exp(x) + 1).explain(bn.ones(4)).splitlines()[-1].strip())
        1. fused[exp add]: in0 float32(4,) -> buf1 float32(4,)
        """
        if _core.in_transform():
            raise TraceError("explain", "call it outside jit and grad, where there is a plan")
        return self._find(Call(args, kwargs))[1].explain()

    def _bind(self, /, *args: _P.args, **kwargs: _P.kwargs) -> Callable[[list[Tensor]], _R]:
        """Check the guards on Python objects once, for a loop in which none of them changes.

        The result takes new tensors for those among these arguments, as one list in their order.
        The core still checks every tensor on each call. Traces made here count for no warning.
        """
        call = Call(args, kwargs)

        def checked(inputs: list[Tensor]) -> _R:
            args, kwargs = call.with_inputs(inputs)
            return self(*args, **kwargs)

        if _runs_as_written():
            return checked
        trace, program = self._find(call)
        trace.last_used = next(_clock)

        def direct(inputs: list[Tensor]) -> _R:
            outcome = program.call(inputs)
            return trace.result(outcome) if isinstance(outcome, list) else checked(inputs)

        return checked if trace.single_use else direct

    def _find(self, call: Call) -> "tuple[Trace, _core.Compiled]":
        """Return a trace that fits `call`, a new one if need be, without running it."""
        for trace in self._traces.get(call.signature, ()):
            program = trace.check(call)
            if not isinstance(program, str) and program.mismatch(call.inputs) is None:
                return trace, program
        return self._add_trace(call)

    def _add_trace(self, call: Call) -> "tuple[Trace, _core.Compiled]":
        new = Trace(call.signature)
        program = new.record(self._function, call)
        new.last_used = next(_clock)
        with lock("traces"):
            usable = [t for group in ([new], *self._traces.values()) for t in group if t.kept]
            traces: dict[Hashable, list[Trace]] = {}
            total = 0
            for trace in sorted(usable, key=lambda trace: -trace.last_used)[:MAX_ENTRIES]:
                total += trace.nbytes
                if total <= MAX_BYTES or trace is new:
                    traces.setdefault(trace.signature, []).append(trace)
            self._traces = traces
        return new, program

    def _count_miss(self, args: tuple[Any, ...], kwargs: dict[str, Any], cause: str | None) -> None:
        """Warn, once, when the function keeps being traced."""
        self._misses += 1
        if self._misses not in (TRACES_BEFORE_WARNING - 1, TRACES_BEFORE_WARNING):
            return
        before, self._last_miss = self._last_miss, _describe(self._function, args, kwargs)
        if self._misses < TRACES_BEFORE_WARNING:
            return
        changed = (
            f"the argument {name} changed from {before[name][1]} to {text} (each new value or "
            "object is a new trace; only tensors and arrays, such as bn.asarray(0.1), are inputs)"
            for name, (signature, text) in self._last_miss.items()
            if name in before and before[name][0] != signature
        )
        cause = cause or next(changed, "its arguments or a module that it uses changed")
        name = getattr(self, "__qualname__", type(self._function).__name__)
        message = (
            f"jit: {name} has been traced {self._misses} times, which is slow; this time {cause}"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=3)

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

    _is_compiled = True

    def __init__(self, jitted: Jitted[..., _R], instance: object) -> None:
        self._jitted, self._instance = jitted, instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> _R:
        return self._jitted(self._instance, *args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        return self._jitted.explain(self._instance, *args, **kwargs)


def _describe(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, tuple[Hashable, str]]:
    """Return each argument's signature and a short text, by its name or else its position."""
    import reprlib

    code = getattr(function, "__code__", None)
    names = code.co_varnames[hasattr(function, "__self__") : code.co_argcount] if code else ()
    named = {names[i] if i < len(names) else str(i): arg for i, arg in enumerate(args)} | kwargs
    return {name: (Call((arg,), {}).signature, reprlib.repr(arg)) for name, arg in named.items()}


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
